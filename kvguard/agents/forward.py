"""Turns a step's token flags and logits guard into a verdict on each of its requests."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Protocol

from kvguard.agents.blame import local_finding
from kvguard.agents.reporter import Reporter
from kvguard.agents.verdict import Action, Verdict
from kvguard.check_types import CheckType, FindingKind, Reason
from kvguard.engine.flags import Hits
from kvguard.events import Identity
from kvguard.events.metrics import PADDING_FLAGS

_REMEMBERED = 4096  # a bad request stays bad, and is one finding
_DETAILS = {
    FindingKind.NON_FINITE: "its logits have NaN or +Inf",
    FindingKind.ALL_MASKED: "all of its logits are -Inf",
    FindingKind.BAD_TOKEN_ID: "a token was sampled that is not in the vocabulary",
}


class Outcomes(Protocol):
    """Says what becomes of the requests that are flagged in one step."""

    def action(self, request_id: str) -> Action: ...

    def is_explained(self, request_id: str) -> bool:
        """Says whether another check has found the request's KV corrupt, so that its NaN is no news."""


class ForwardChecker:
    """A healthy step is one check. In a bad step, each newly flagged request is one."""

    def __init__(
        self, checks: Sequence[CheckType], identity: Identity | None = None, collector: str | None = None
    ) -> None:
        self.reporter = Reporter(checks, identity, collector)
        self._reported: dict[tuple[str, str, Action], None] = {}
        if CheckType.FORWARD in checks:
            self.reporter.count(PADDING_FLAGS, (), 0)

    def forward(
        self, hits: Hits, spans: Mapping[str, range], seconds: float, outcomes: Outcomes
    ) -> list[str]:
        """Reports the token flags, and names the flagged requests. `spans` are their positions in a batch."""
        if hits.padding:
            self.reporter.count(PADDING_FLAGS, (), hits.padding)
        request_ids, starts = list(spans), [0, *accumulate(map(len, spans.values()))]
        verdicts: dict[str, Verdict] = {}
        for hit in hits:
            for token in hit.tokens:
                if (request_id := request_ids[place := bisect_right(starts, token) - 1]) not in verdicts:
                    position = spans[request_id][token - starts[place]]
                    detail = f"NaN or Inf, first at {hit.checkpoint!r} in token {position}"
                    verdicts[request_id] = local_finding(
                        CheckType.FORWARD,
                        FindingKind.NON_FINITE,
                        detail=detail,
                        layer=hit.checkpoint,
                        token=position,
                    )
        if hits.unchecked and not verdicts:
            self.reporter.unverified(CheckType.FORWARD, Reason.NOT_COVERED)
        else:
            self._report(CheckType.FORWARD, verdicts, seconds, outcomes)
        return list(verdicts)

    def logits(
        self,
        reasons: Mapping[int, FindingKind],
        request_ids: Sequence[str],
        seconds: float,
        outcomes: Outcomes,
    ) -> list[str]:
        if not reasons:
            self.reporter.passed(CheckType.LOGITS, 0, 0, seconds)
            return []
        verdicts = {
            request_ids[place]: local_finding(CheckType.LOGITS, kind, detail=_DETAILS[kind])
            for place, kind in reasons.items()
        }
        self._report(CheckType.LOGITS, verdicts, seconds, outcomes)
        return list(verdicts)

    def _report(
        self, check: CheckType, verdicts: dict[str, Verdict], seconds: float, outcomes: Outcomes
    ) -> None:
        if not verdicts:
            self.reporter.passed(check, 0, 0, seconds)
        for request_id, verdict in verdicts.items():
            action = outcomes.action(request_id)
            if (check, request_id, action) not in self._reported and not outcomes.is_explained(request_id):
                self._reported[check, request_id, action] = None
                self.reporter.report(check, request_id, replace(verdict, action=action), seconds)
        while len(self._reported) > _REMEMBERED:
            del self._reported[next(iter(self._reported))]
