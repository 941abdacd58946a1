"""Keeps account of where each request's prompt came from, and of what the checks said of it.

A source is ok only if every rank has said so. Silence is never taken for that.
"""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from kvguard import server_status
from kvguard.agents.execution import Op
from kvguard.agents.reporter import Reporter
from kvguard.check_types import CheckType, Reason
from kvguard.events.metrics import PROMPT_TOKENS
from kvguard.events.receipts import SOURCES, STATUSES, Receipt, Source
from kvguard.events.record import to_label
from kvguard.integrations.common.request import Decision


class ReadBy(NamedTuple):
    """Another request of the same step has some blocks of a hit read. With no id, the step computes them."""

    request_id: str


# A request's id, a source, and one of the next four, a reason or a `ReadBy`. With no id, it holds for all.
Outcome = tuple[str, Source, str | ReadBy]
_Results = dict[Source, list["str | _Results"]]  # with those of the requests that it relies on
OK, CORRUPT = "ok", "corrupt"
NOTHING_TO_READ = "nothing_to_read"  # for any rank, because others read all of it
DRILLED = "drilled"  # which comes before the outcome of the check
NO_RESULT = "no_result"

_SOURCES: dict[CheckType | None, Source] = {
    CheckType.VERIFY: "transfer",
    CheckType.STORE_LOAD: "store",
    CheckType.KEPT_DIGEST: "prefix_cache",
}
_MAX_ACCOUNTS = 1 << 16  # An engine ends some requests with no word to us.
_HARM = {"": 0, "recompute": 1, "fail": 2, "continue": 3}


def note_outcome(outcomes: list[Outcome], op: Op) -> None:
    """Takes any check that is over."""
    if source := _SOURCES.get(op.check.type):
        result = (op.verdict.reason or op.verdict.status) if op.verdict else OK
        outcomes.append((op.check.request_id, source, str(result)))


class _Account:
    action = ""  # the worst that a finding has led to
    is_drill = False
    was_enabled = True

    def __init__(self) -> None:
        self.tokens: dict[Source, int] = {}
        self.results: _Results = {}


class Receipts:
    """Runs in an engine's scheduler. Of several for the same requests, only one may count."""

    def __init__(self, reporter: Reporter, num_ranks: int, counts: bool = True) -> None:
        self._reporter = reporter
        self._num_ranks = num_ranks
        self._counts = counts
        self._accounts: dict[str, _Account] = {}
        self._of_computing: _Results = {"computed": []}  # from each rank
        self._totals = {source: dict.fromkeys(STATUSES, 0) for source in SOURCES}
        self._engines_counter: Any = None
        if counts:
            server_status.update(prompt_tokens=self._totals)
            for labels in ((source, status) for source in SOURCES for status in STATUSES):
                reporter.count(PROMPT_TOKENS, labels, 0)

    def count_in_engines_registry(self) -> None:
        """For an engine that gathers its processes' metrics through prometheus-client's folder."""
        if self._counts and not self._reporter.publishers and "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            from prometheus_client import Counter

            metric = PROMPT_TOKENS
            self._engines_counter = Counter(metric.name, metric.help, metric.labels, registry=None)

    def began_again(self, request_id: str) -> None:
        """No token has come from the KV that the request had so far."""
        if account := self._accounts.get(request_id):
            account.results = {}

    def admitted(self, request_id: str, tokens: dict[Source, int], is_enabled: bool) -> None:
        """The request begins to compute its first token."""
        account = self._account(request_id)
        account.tokens = tokens
        account.was_enabled = is_enabled

    def take(self, outcomes: Iterable[Outcome]) -> None:
        for request_id, source, result in outcomes:
            if result == DRILLED:
                self._account(request_id).is_drill = True
                continue
            results = self._results_of(request_id).setdefault(source, [])
            if isinstance(result, ReadBy):
                results.append(self._results_of(result.request_id))
            elif result == NOTHING_TO_READ:
                results += [OK] * self._num_ranks
            else:
                results.append(result)

    def decided(self, decision: Decision) -> None:
        if decision.is_proved and decision.cause not in ("sender", "media") and decision.request_id:
            account = self._account(decision.request_id)
            action = "recompute" if decision.cause == "verdict" else decision.action
            account.action = max(account.action, action, key=_HARM.__getitem__)

    def drop(self, request_id: str) -> None:
        self._accounts.pop(request_id, None)

    def finished(self, request_id: str, is_served: bool, trace_id: str | None = None) -> None:
        """The engine counts the prompt of a request that `is_served`."""
        account = self._accounts.pop(request_id, None) or _Account()
        tokens = {source: count for source, count in account.tokens.items() if count and is_served}
        # A source with no tokens has results if the request was preempted, and went on from a hit or a load.
        sources = tokens | account.results if is_served else {}
        results = {source: self._result(account, source) for source in sources}
        action = account.action or ("continue" if CORRUPT in results.values() else "")
        reason = next((result for result in results.values() if result != OK), "")
        if self._counts:
            for source, count in tokens.items():
                status = OK if results[source] == OK else "unverified"
                self._count(source, CORRUPT if action in ("continue", "fail") else status, count)
        if self._reporter.publishers and (action or reason or (tokens and self._counts)):
            state = "hurt" if action else "unchecked" if reason else "intact"
            own = to_label(request_id), state, action or reason, tokens, trace_id or "", account.is_drill
            self._reporter.receipt(msgspec.json.encode(Receipt(*own)))  # type: ignore[arg-type]

    def _account(self, request_id: str) -> _Account:
        if not (account := self._accounts.get(request_id)):
            account = self._accounts[request_id] = _Account()
            if len(self._accounts) > _MAX_ACCOUNTS:
                del self._accounts[next(iter(self._accounts))]
        return account

    def _results_of(self, request_id: str) -> _Results:
        return self._account(request_id).results if request_id else self._of_computing

    def _result(self, account: _Account, source: Source) -> str:
        results = (self._of_computing if source == "computed" else account.results).get(source, [])
        if account.action == "recompute":  # no token has come from what was corrupt
            results = [result for result in results if result != CORRUPT]
        if CORRUPT in results:
            return CORRUPT
        if not account.was_enabled and source != "transfer":
            return str(Reason.TURNED_OFF)
        return self._worst(results, set())

    def _worst(self, results: list["str | _Results"], seen: set[int]) -> str:
        """Another request's corrupt blocks need not be those that it shares."""
        for result in results:
            if isinstance(result, str):
                if result != OK:
                    return str(Reason.INCONCLUSIVE) if result == CORRUPT else result
            elif id(result) not in seen:
                seen.add(id(result))
                for theirs in [own for source, own in result.items() if source != "transfer"] or [[]]:
                    if (worst := self._worst(theirs, seen)) != OK:
                        return worst
        return OK if results.count(OK) >= self._num_ranks else NO_RESULT

    def _count(self, source: Source, status: str, count: int) -> None:
        self._totals[source][status] += count
        server_status.update()
        self._reporter.count(PROMPT_TOKENS, (source, status), count)
        if self._engines_counter:
            self._engines_counter.labels(source, status).inc(count)
