"""Turns a step's token flags and logits guard into a verdict on each of its requests."""

from bisect import bisect_right
from collections import deque
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from kvguard.agents.blame import local_finding
from kvguard.agents.reporter import Reporter
from kvguard.agents.verdict import Action, Verdict
from kvguard.check_types import CheckType, FindingKind, Reason
from kvguard.engine.flags import Hits
from kvguard.events import Identity
from kvguard.events.metrics import PADDING_FLAGS

_REMEMBERED = 4096  # a bad request stays bad, and is one finding
_OK = Verdict(status="ok")
_DETAILS = {
    FindingKind.NON_FINITE: "its logits have NaN or +Inf",
    FindingKind.ALL_MASKED: "all of its logits are -Inf",
    FindingKind.BAD_TOKEN_ID: "a token was sampled that is not in the vocabulary",
}


class ForwardChecker:
    """A healthy step is one check. In a bad step, each newly flagged request is one."""

    def __init__(
        self,
        checks: Sequence[CheckType],
        action: Action,
        identity: Identity | None = None,
        collector: str | None = None,
    ) -> None:
        self.reporter, self.action = Reporter(checks, identity, collector), action
        self.recomputed = deque[str](maxlen=_REMEMBERED)  # requests whose KV another check has rejected
        self._reported: dict[tuple[str, str], None] = {}
        if CheckType.FORWARD in checks:
            self.reporter.count(PADDING_FLAGS, (), 0)

    def forward(
        self, hits: Hits, spans: Mapping[str, range], seconds: float = 0, goes_on: Container[str] = ()
    ) -> dict[str, Verdict]:
        """Reports the token flags. `spans` are each request's positions in batch order, if it has hits.

        The requests in `goes_on` do not end here, whatever the action.
        """
        if hits.padding:
            self.reporter.count(PADDING_FLAGS, (), hits.padding)
        request_ids, starts = list(spans), [0, *accumulate(map(len, spans.values()))]
        verdicts: dict[str, Verdict] = {}
        for hit in hits:
            for token in hit.tokens:
                if (request_id := request_ids[place := bisect_right(starts, token) - 1]) not in verdicts:
                    position = spans[request_id][token - starts[place]]
                    detail = f"NaN or Inf, first at {hit.checkpoint!r} in token {position}"
                    verdicts[request_id] = self._finding(
                        CheckType.FORWARD, FindingKind.NON_FINITE, detail, hit.checkpoint, position
                    )
        if hits.unchecked and not verdicts:
            self.reporter.unverified(CheckType.FORWARD, Reason.NOT_COVERED)
        else:
            self._report(CheckType.FORWARD, verdicts, seconds, goes_on)
        return verdicts

    def logits(
        self,
        reasons: Mapping[int, FindingKind],
        request_ids: Sequence[str],
        seconds: float = 0,
        goes_on: Container[str] = (),
    ) -> dict[str, Verdict]:
        verdicts = {
            request_ids[place]: self._finding(CheckType.LOGITS, kind, _DETAILS[kind])
            for place, kind in reasons.items()
        }
        self._report(CheckType.LOGITS, verdicts, seconds, goes_on)
        return verdicts

    def _finding(
        self,
        check: CheckType,
        kind: FindingKind,
        detail: str,
        layer: str | None = None,
        token: int | None = None,
    ) -> Verdict:
        return local_finding(check, kind, action=self.action, detail=detail, layer=layer, token=token)

    def _report(
        self, check: CheckType, verdicts: dict[str, Verdict], seconds: float, goes_on: Container[str]
    ) -> None:
        if not verdicts:
            self.reporter.report(check, "", _OK, seconds)
        for request_id, verdict in verdicts.items():
            if (check, request_id) not in self._reported:
                self._reported[check, request_id] = None
                if request_id in self.recomputed or request_id in goes_on:
                    verdict = replace(
                        verdict, action="recompute" if request_id in self.recomputed else "continue"
                    )
                self.reporter.report(check, request_id, verdict, seconds)
        while len(self._reported) > _REMEMBERED:
            del self._reported[next(iter(self._reported))]
