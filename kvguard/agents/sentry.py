"""From a step's token flags and logits guard to a verdict on each of its requests."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate

from kvguard.agents.checks import FORWARD, LOGITS
from kvguard.agents.reporter import Reporter
from kvguard.agents.verdict import Action, Verdict
from kvguard.engine.flags import Hits
from kvguard.events import Identity
from kvguard.events.metrics import PADDING_FLAGS
from kvguard.events.tally import CheckType

_REMEMBERED = 4096  # a bad request stays bad, and is one finding
_OK = Verdict(status="ok")
_DETAILS = {
    "non_finite": "its logits have NaN or +Inf",
    "all_masked": "all of its logits are -Inf",
    "bad_token_id": "a token was sampled that is not in the vocabulary",
}


class Sentry:
    """A healthy step is one check. In a bad one, each newly flagged request is."""

    def __init__(
        self,
        checks: Sequence[CheckType],
        action: Action,
        identity: Identity | None = None,
        collector: str | None = None,
    ) -> None:
        self._reporter, self._action = Reporter(checks, identity, collector, ""), action
        self._reported: dict[tuple[str, str], None] = {}
        if FORWARD in checks:
            self._reporter.count(PADDING_FLAGS, (), 0)

    def forward(self, hits: Hits, spans: Mapping[str, range], seconds: float = 0) -> dict[str, Verdict]:
        """`spans` are each request's positions, in the order of the batch. Only a hit needs them."""
        if hits.padding:
            self._reporter.count(PADDING_FLAGS, (), hits.padding)
        names, starts = list(spans), [0, *accumulate(map(len, spans.values()))]
        verdicts: dict[str, Verdict] = {}
        for hit in hits:
            for token in hit.tokens:
                if (name := names[place := bisect_right(starts, token) - 1]) not in verdicts:
                    position = spans[name][token - starts[place]]
                    detail = f"NaN or Inf, first at {hit.checkpoint!r} in token {position}"
                    verdicts[name] = self._corrupt("non_finite", detail, hit.checkpoint, position)
        if hits.unchecked and not verdicts:
            self.unchecked(FORWARD, "not_covered")
        else:
            self._report(FORWARD, verdicts, seconds)
        return verdicts

    def logits(
        self, reasons: Mapping[int, str], names: Sequence[str], seconds: float = 0
    ) -> dict[str, Verdict]:
        verdicts = {names[place]: self._corrupt(kind, _DETAILS[kind]) for place, kind in reasons.items()}
        self._report(LOGITS, verdicts, seconds)
        return verdicts

    def unchecked(self, check: CheckType, reason: str) -> None:
        self._reporter.report(check, "", Verdict(status="unverified", reason=reason), 0)

    def _corrupt(self, kind: str, detail: str, layer: str | None = None, token: int | None = None) -> Verdict:
        return Verdict(
            status="corrupt",
            kind=kind,
            blame="worker",
            action=self._action,
            detail=detail,
            layer=layer,
            token=token,
        )

    def _report(self, check: CheckType, verdicts: dict[str, Verdict], seconds: float) -> None:
        if not verdicts:
            self._reporter.report(check, "", _OK, seconds)
        for name, verdict in verdicts.items():
            if (check.name, name) not in self._reported:
                self._reported[check.name, name] = None
                self._reporter.report(check, name, verdict, seconds)
        while len(self._reported) > _REMEMBERED:
            del self._reported[next(iter(self._reported))]
