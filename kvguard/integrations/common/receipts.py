"""Keeps account of where each request's prompt came from, and of what the checks said of it.

A source is ok only if every rank has said so. Silence is never taken for that.
"""

import os
from collections.abc import Iterable
from typing import Any

import msgspec

from kvguard import server_status
from kvguard.agents.execution import Op
from kvguard.agents.reporter import Reporter
from kvguard.check_types import CheckType, Reason
from kvguard.events.metrics import PROMPT_TOKENS
from kvguard.events.receipts import SOURCES, STATUSES, Receipt, Source
from kvguard.events.record import to_label
from kvguard.integrations.common.request import Decision

# A request's id, a source, and one of the next three or a reason. With no id, it holds for all requests.
Outcome = tuple[str, Source, str]
OK, CORRUPT = "ok", "corrupt"
SHARED = "shared"  # another request of the same step reads the blocks, or computes them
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
        self.results: dict[Source, list[str]] = {}
        self.of_its_step: list[str] = []


class Receipts:
    """Runs in an engine's scheduler. Of several for the same requests, only one may count."""

    def __init__(self, reporter: Reporter, num_ranks: int, counts: bool = True) -> None:
        self._reporter = reporter
        self._num_ranks = num_ranks
        self._counts = counts
        self._accounts: dict[str, _Account] = {}
        self._of_computing: list[str] = []  # from each rank
        self._of_this_step: list[str] = []  # the results of its hits and loads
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

    def next_step(self) -> None:
        self._of_this_step = []

    def began_again(self, request_id: str) -> None:
        """No token has come from the KV that the request had so far."""
        if account := self._accounts.get(request_id):
            account.results = {}

    def admitted(self, request_id: str, tokens: dict[Source, int], is_enabled: bool) -> None:
        """The request begins to compute its first token."""
        account = self._account(request_id)
        account.tokens = tokens
        account.was_enabled = is_enabled
        account.of_its_step = self._of_this_step

    def take(self, outcomes: Iterable[Outcome]) -> None:
        for request_id, source, result in outcomes:
            if not request_id:
                self._of_computing.append(result)
            elif result == DRILLED:
                self._account(request_id).is_drill = True
            else:
                account = self._account(request_id)
                account.results.setdefault(source, []).append(result)
                if source != "transfer" and result != SHARED:
                    account.of_its_step.append(result)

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
        results = {source: self._result(account, source) for source in tokens}
        action = account.action or ("continue" if CORRUPT in results.values() else "")
        reason = next((result for result in results.values() if result != OK), "")
        if self._counts:
            for source, result in results.items():
                status = CORRUPT if action in ("continue", "fail") else result
                self._count(source, status if status in STATUSES else "unverified", tokens[source])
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

    def _result(self, account: _Account, source: Source) -> str:
        if not account.was_enabled and source not in account.results:
            return str(Reason.TURNED_OFF)
        results = self._of_computing if source == "computed" else account.results.get(source, [])
        if SHARED in results:
            shared = account.of_its_step or self._of_computing
            results = [result for result in (*results, *shared) if result != SHARED]
        for result in results:
            if result != OK:
                return CORRUPT if CORRUPT in results else result
        return OK if len(results) >= self._num_ranks else NO_RESULT

    def _count(self, source: Source, status: str, count: int) -> None:
        self._totals[source][status] += count
        server_status.update()
        self._reporter.count(PROMPT_TOKENS, (source, status), count)
        if self._engines_counter:
            self._engines_counter.labels(source, status).inc(count)
