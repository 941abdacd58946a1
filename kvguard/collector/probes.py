"""Names the servers that `kvguard probe --every` has found wrong."""

import time
from collections.abc import Iterable, Iterator

from kvguard.collector.fleet import AgentState
from kvguard.collector.suspects import Suspect
from kvguard.collector.totals import sum_series
from kvguard.events.metrics import LAST_FINDING, WRONG_PROBES

WRONG_IN_A_ROW = 2


def probe_suspects(states: Iterable[AgentState]) -> Iterator[Suspect]:
    """A probe publishes under the name of the server that it has asked."""
    for state in states:
        count = (
            int(sum_series(WRONG_PROBES, state.running).get((), 0)) if state.identity.role == "probe" else 0
        )
        if count >= WRONG_IN_A_ROW:
            worker, model = state.identity.worker, state.identity.model_name
            quiet = max(
                int(time.time() - max(sum_series(LAST_FINDING, state.running).values(), default=0)), 0
            )
            reason = f"{worker} has given wrong answers to each of the last {count} probes."
            yield Suspect("worker", worker, worker, "", [worker], model, count, count, 0, 0, 0, quiet, reason)
