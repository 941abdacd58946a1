"""Answers each route of the collector from its state."""

import json
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from kvguard.check_types import CheckType
from kvguard.collector import page, receipts
from kvguard.collector.fleet import AgentState
from kvguard.collector.incidents import Fields, Incidents
from kvguard.collector.query import Query
from kvguard.collector.selection import Selection
from kvguard.collector.situation import RECENT, situation
from kvguard.collector.state import State
from kvguard.collector.suspects import Suspect
from kvguard.collector.totals import sum_series
from kvguard.collector.web import NotFound, Unavailable
from kvguard.events.metrics import CHECKS, PROMPT_TOKENS

_DEFAULT_LIMIT = 100
_ONE_END = "blamed", "sender", "found_by"


def health(state: State) -> str:
    try:
        state.read(lambda incidents: incidents.find(Selection(Query()), 1))
    except sqlite3.Error as error:
        raise Unavailable(f"the incidents cannot be read: {error}") from None
    return "ok\n"


def suspects(state: State) -> str:
    named = [{**each._asdict(), "is_quiet": each.is_quiet} for each in state.named(state.states())]
    return json.dumps({"suspects": named, "unconfirmed": state.unconfirmed()})


def peer(state: State, text: str = "") -> str:
    return msgspec.json.encode(state.suspects.summary(with_links=text == "links")).decode()


def traffic(state: State) -> str:
    """Gives each worker that reports a number, which rises while it gets requests.

    A transfer is counted as its request begins, and a prompt's tokens only as it ends.
    """
    transfers, tokens = Counter[str](), Counter[str]()
    states = _servers(state.states())
    for each in states:
        checks = sum_series(CHECKS, each.parts).items()
        own = sum(count for (check, _), count in checks if check in (CheckType.SEAL, CheckType.VERIFY))
        transfers[each.identity.worker] += int(own)
        tokens[each.identity.worker] += int(sum(sum_series(PROMPT_TOKENS, each.parts).values()))
    up = {each.identity.worker for each in states if each.up}
    return json.dumps({name: transfers[name] or tokens[name] for name in sorted(up)})


def incidents(state: State, text: str = "") -> str:
    states = state.states()
    selection = _selection(state, Query.parse(text), states, state.named(states))
    found = state.read(lambda own: own.find(selection, _DEFAULT_LIMIT))
    return json.dumps({"total": found.total, "next": found.next, "incidents": found.incidents})


def receipt_list(state: State, text: str = "") -> str:
    if not (query := Query.parse(text)).request_id:
        raise ValueError("give the id that the client has, as /receipts?request_id=ID")
    found, oldest = _receipts(state, query.request_id)
    return json.dumps({"receipts": found, "oldest": oldest})


def incident(state: State, name: str) -> Fields:
    if found := state.read(lambda own: own.by_name(name)):
        return found
    raise NotFound("there is no such incident here: it may be too old, or on another collector")


def incident_page(state: State, name: str) -> Iterator[str]:
    found, named = incident(state, name), state.named(state.states())
    own = [each for each in named if each.model_name == found["agent"]["model_name"]]
    return page.incident_page(found, own, depth=1 + name.count("/"))


def fleet_page(state: State, query: Query, mistakes: Sequence[str] = (), events: str = "") -> Iterator[str]:
    """`events` is the address that the page tells servers to publish to."""
    states = state.states()
    named, servers = state.named(states), _servers(states)
    selection = _selection(state, query, states, named)
    now = situation(
        state.read(lambda own: own.alike(Selection(Query(since=RECENT)))), named, servers, time.time()
    )
    lead = state.read(lambda own: own.by_number(now.faults[0].newest.number)) if now.faults else None
    ends = {getattr(query, name) for name in _ONE_END} - {""}

    def is_wanted(model: str, worker: str) -> bool:
        is_selected = selection.workers is None or worker in selection.workers
        return query.model in ("", model) and is_selected and (not ends or worker in ends)

    found_receipts, oldest_receipt = _receipts(state, query.request_id or query.search)
    wanted = [each for each in servers if is_wanted(each.identity.model_name, each.identity.worker)]
    minutes = state.minutes(is_wanted)

    def select(own: Incidents) -> page.Selected:
        rows = own.rows(selection, groups := own.alike(selection), page.ROWS_SHOWN)
        return page.Selected(query, wanted, rows, groups, own.blamed(selection), minutes, found_receipts)

    selected = state.read(select)
    notices = page.Notices(
        watched=state.watched,
        unconfirmed=state.unconfirmed(),
        peers_up=state.suspects.peers_up(),
        set_aside=state.storage.set_aside,
        oldest=state.read(lambda own: own.oldest()),
        removed={**state.storage.removed, "not_stored": state.refusals.counts["not_stored"]},
        events=events,
        oldest_receipt=oldest_receipt,
        mistakes=mistakes,
    )
    return page.page(now, lead, servers, selected, notices)


def _servers(states: Sequence[AgentState]) -> list[AgentState]:
    return [each for each in states if each.identity.role not in ("drill", "probe")]


def _selection(
    state: State, query: Query, states: Sequence[AgentState], named: Sequence[Suspect]
) -> Selection:
    sets = []
    if query.worker:
        known = state.read(lambda own: own.workers()) | {each.identity.worker for each in states}
        sets.append(
            known & {query.worker} or {name for name in known if query.worker.lower() in name.lower()}
        )
    if query.node:
        sets.append({each.identity.worker for each in states if each.about.node == query.node})
    if query.version:
        sets.append({each.identity.worker for each in states if each.about.versions == query.version})
    accused = {name for each in named if each.kind not in ("link", "store") for name in each.workers}
    return Selection(query, set.intersection(*sets) if sets else None, accused)


def _receipts(state: State, text: str) -> tuple[list[dict[str, Any]], float | None]:
    """Gives the time of the oldest that is kept too. A finding can come after its request has ended."""
    if not text:
        return [], None
    batches = state.receipt_batches()
    listed = state.read(lambda own: own.find(Selection(Query(request_id=text)), _DEFAULT_LIMIT)).incidents
    actions = {(each["request_id"], each["agent"]["worker"]): each["action"] for each in listed}
    # The reference in a client's error is known only to its incident.
    if named := next((each["request_id"] for each in listed if each["reference"] == text), None):
        found = [each for each in receipts.find(batches, named) if each["request_id"] == named]
    else:
        found = receipts.find(batches, text)
    for receipt in found:
        action = actions.get((receipt["request_id"], receipt["agent"]["worker"]))
        if action and receipt["state"] != "hurt":
            receipt |= {"state": "hurt", "detail": action}
    return found, batches[0].time if batches else None
