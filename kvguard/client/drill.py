"""Has a server damage one block of our own request, and follows the finding to the collector."""

import json
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from prometheus_client.parser import text_string_to_metric_families

from kvguard.client.differences import differences
from kvguard.client.paths import ANSWER_TOKENS
from kvguard.client.prompts import new_prompt
from kvguard.client.server import Answer, Server, ServerError
from kvguard.collector.peers import http_get
from kvguard.drill_salts import new_drill_salt
from kvguard.events.metrics import LAST_FINDING

_SENTENCES = 40, 400  # A hybrid model's block can have 2,000 tokens.
_TRIES = 4  # with one salt. A router may send them to several workers, and only a second visit is a hit.
_WAIT_SECONDS = 10  # for the collector, which hears from a server at least every four
_FAR_OFF = 1.0  # nats
_NOT_DAMAGED = (
    "no server damaged a block. One does that only if its control file has this `drill_secret`, its clock is "
    "within five minutes of this one, the router passes `cache_salt` on, and it checks a transfer or a hit"
)

Found = TypeVar("Found")


class Stage(NamedTuple):
    name: str
    is_passed: bool
    detail: str


class _Damaged(NamedTuple):
    right: Answer
    answer: Answer | None  # unless the request was failed
    receipt: dict[str, Any]


def drill(server: Server, secret: str, page: str) -> Iterator[Stage]:
    """`page` is the collector's HTTP address. It raises if the drill could not take place."""
    began = _alert_times(page)
    server.connect(new_prompt(Random(), 1).text)
    if not server.dialect.has_salts:
        raise ServerError("it refuses the field `cache_salt`, which marks a request as a drill")
    right, answer, receipt = _damage(server, secret, page)
    worker, request_id = receipt["agent"]["worker"], receipt["request_id"]
    yield Stage("damage", True, f"{worker} zeroed one block of the request {request_id}")
    is_found = receipt["state"] == "hurt"
    yield Stage(
        "detection", is_found, "its check found that" if is_found else f"its KV was {receipt['state']}"
    )
    yield _text_stage(right, answer, receipt["detail"])
    incidents = _soon(lambda: _listed(page, "incidents", request_id))
    if incidents:
        yield Stage("incident", True, f"{page}/incidents/{quote(incidents[0]['id'], safe='')}")
    else:
        yield Stage("incident", False, "the collector has none for this request")
    is_raised = bool(_soon(lambda: _alert_times(page) - began))
    what = "has the new finding, so KVGuardDrill fires within a minute" if is_raised else "has not changed"
    yield Stage("alert", is_raised, f'{LAST_FINDING.name}{{check="drill"}} {what}')


def _damage(server: Server, secret: str, page: str) -> _Damaged:
    """A pair's receipts come apart, so an earlier request may turn out to be the damaged one."""
    asked: dict[str, tuple[Answer, Answer | None]] = {}

    def damaged() -> _Damaged | None:
        receipts = ((name, receipt) for name in asked for receipt in _listed(page, "receipts", name))
        return next(
            (_Damaged(*asked[name], receipt) for name, receipt in receipts if receipt["is_drill"]), None
        )

    for sentences in _SENTENCES:
        prompt, salt = new_prompt(Random(), sentences).text, new_drill_salt(secret)
        try:
            right = server.complete(prompt, ANSWER_TOKENS)
        except ServerError:
            if not asked:
                raise
            break  # it is too long for this server
        for _ in range(_TRIES):
            answer, request_id = _ask(server, prompt, salt)
            asked[request_id] = right, answer
            if not _soon(partial(_listed, page, "receipts", request_id)):
                raise ServerError(f"{page} has no receipt for {request_id}: does its server publish there?")
            if found := damaged():
                return found
    if found := _soon(damaged):
        return found
    raise ServerError(_NOT_DAMAGED)


def _ask(server: Server, prompt: str, salt: str) -> tuple[Answer | None, str]:
    """Returns the answer, unless kvguard has failed the request, and an id that finds its receipts."""
    try:
        answer = server.complete(prompt, ANSWER_TOKENS, salt)
    except ServerError as error:
        if not (reference := re.search(r"kvguard failed this request.*?(kvg-[0-9a-f]+)", str(error))):
            raise
        return None, reference[1]
    if not answer.id:
        raise ServerError("its answer has no id")
    return answer, answer.id


def _text_stage(right: Answer, answer: Answer | None, action: str) -> Stage:
    if answer is None:
        return Stage("text", True, "the client got an error, and no text")
    if action != "recompute":
        return Stage("text", False, f"the request was not stopped, and got {answer.text!r}: see the policy")
    is_near_tie = bool(answer.positions) and max(differences(right, answer, "")) < _FAR_OFF
    if answer.text == right.text or is_near_tie:
        but = "" if answer.text == right.text else ", up to a near-tie"
        return Stage(
            "text", True, f"it was computed again, and is the undamaged request's{but}: {answer.text!r}"
        )
    return Stage("text", False, f"it got {answer.text!r}, and the undamaged request got {right.text!r}")


def _read(page: str, path: str) -> bytes:
    try:
        return http_get(page + path)
    except OSError as error:
        raise OSError(f"the collector's page at {page} cannot be read ({error}): set --page") from None


def _listed(page: str, what: str, request_id: str) -> list[dict[str, Any]]:
    return list(json.loads(_read(page, f"/{what}?request_id={quote(request_id, safe='')}"))[what])


def _alert_times(page: str) -> set[float]:
    lines = _read(page, "/metrics").decode().splitlines()
    own = [line for line in lines if line.startswith(LAST_FINDING.name) and 'check="drill"' in line]
    return {
        sample.value for family in text_string_to_metric_families("\n".join(own)) for sample in family.samples
    }


def _soon(look: Callable[[], Found]) -> Found:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not (found := look()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return found
