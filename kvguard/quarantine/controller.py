"""Decides which of the collectors' suspects to take out of rotation."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

from kvguard.collector.peers import http_get
from kvguard.events.rate import LogThrottle
from kvguard.quarantine.pods import Pod, Pods

log = logging.getLogger("kvguard")

# A link's two workers are healthy with others, and no pod is a store or a version.
KINDS = "sender", "receiver", "worker", "node"
SPARED_AFTER_RELEASE = timedelta(minutes=15)  # by when the findings that named it are forgotten


class _Accused(NamedTuple):
    reason: str
    latest: datetime  # the time of its latest finding


class Quarantine:
    def __init__(self, collectors: Sequence[str], pods: Pods, max_share: float) -> None:
        self._collectors, self._pods, self._max_share = collectors, pods, max_share
        self._decided: dict[str, str | None] = {}  # each worker's obstacle, so that it is told only once
        self._throttle = LogThrottle()

    def run_once(self) -> bool:
        """Returns False if a collector could not be read."""
        accused, is_complete = dict[str, _Accused](), True
        for address in self._collectors:
            try:
                accused |= _accused(address)
            except (OSError, ValueError, LookupError) as error:
                self._throttle.log(logging.WARNING, "%s/suspects cannot be read: %r", address, str(error))
                is_complete = False
        pods = self._pods.with_label() if accused else {}
        self._decided = {worker: own for worker, own in self._decided.items() if worker in accused}
        for worker, own in accused.items():
            if (pod := pods.get(worker)) and pod.is_out:
                self._decided.pop(worker, None)
            elif pod and pod.has_record:  # somebody has put it back by hand
                self._pods.release(pod)
            else:
                self._decide(worker, pod, own, obstacle := self._obstacle(pod, own, pods))
                if pod and not obstacle:
                    pods[worker] = pod._replace(is_out=True)
        return is_complete

    def _decide(self, worker: str, pod: Pod | None, accused: _Accused, obstacle: str | None) -> None:
        if self._decided.get(worker, "") == obstacle and (obstacle or self._pods.dry_run):
            return
        if obstacle:
            outcome = f"stays in rotation, because {obstacle}"
            if pod:
                self._pods.note(pod, "Warning", "KVGuardNotQuarantined", f"It {outcome}. {accused.reason}")
        else:
            assert pod
            self._pods.quarantine(pod, accused.reason)
            outcome = "would be taken out of rotation" if self._pods.dry_run else "is out of rotation"
        log.warning("%r %s. %r", worker, outcome, accused.reason)
        self._decided[worker] = obstacle

    def _obstacle(self, pod: Pod | None, accused: _Accused, pods: Mapping[str, Pod]) -> str | None:
        if not pod:
            return "no pod with that name has the label"
        if pod.created > accused.latest:
            return "the findings are of an earlier pod with the same name"
        if pod.released and datetime.now(timezone.utc) - pod.released < SPARED_AFTER_RELEASE:
            return "it was released only just now"
        others = [each for each in pods.values() if each.pool == pod.pool and each.name != pod.name]
        out, size = 1 + sum(each.is_out or not each.is_ready for each in others), 1 + len(others)
        if out == size or out > self._max_share * size:
            return f"{out} of its pool's {size} pods would be out, and the cap is {self._max_share:.0%}"
        return None


def _accused(address: str) -> Iterator[tuple[str, _Accused]]:
    """Yields the workers, worst first."""
    now = datetime.now(timezone.utc)
    for suspect in json.loads(http_get(f"{address}/suspects"))["suspects"]:
        own = _Accused(suspect["reason"], now - timedelta(seconds=suspect["quiet_seconds"]))
        yield from ((worker, own) for worker in suspect["workers"] if suspect["kind"] in KINDS)
