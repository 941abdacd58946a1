"""Decides which of the collectors' suspects to take out of rotation, and confirms that they are out."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

from kvguard.collector.peers import http_get
from kvguard.events.rate import LogThrottle
from kvguard.quarantine.pods import QUARANTINED, Pod, Pods, Quarantined, now
from kvguard.quarantine.rotation import Rotation, Routes

log = logging.getLogger("kvguard")

# A link's two workers are healthy with others, and no pod is a store or a version.
KINDS = "sender", "receiver", "worker", "node"
SPARED_AFTER_RELEASE = timedelta(minutes=15)  # by when the findings that named it are forgotten
STOPPED_AFTER = timedelta(seconds=12)  # with no request, which is three heartbeats
DRAINED_AFTER = timedelta(minutes=2)  # by when the requests that it had should have ended


class _Accused(NamedTuple):
    reason: str
    latest: datetime  # the time of its latest finding


class Quarantine:
    def __init__(
        self, collectors: Sequence[str], pods: Pods, max_share: float, label: str, routers: Sequence[str]
    ) -> None:
        self._collectors = collectors
        self._pods = pods
        self._max_share = max_share
        self._label = label
        self._routers = routers
        self._told: dict[str, str] = {}  # of each worker, so that it is told only once
        self._throttle = LogThrottle()

    def run_once(self) -> bool:
        """Returns False if a collector could not be read."""
        accused, traffic, is_complete = dict[str, _Accused](), dict[str, int](), True
        has_quarantined = bool(self._pods.listed(QUARANTINED))
        for address in self._collectors:
            try:
                accused |= _accused(address)
                if has_quarantined:
                    traffic |= json.loads(http_get(f"{address}/traffic"))
            except (OSError, ValueError, LookupError) as error:
                self._throttle.log(logging.WARNING, "%s/suspects cannot be read: %r", address, str(error))
                is_complete = False
        if not (accused or has_quarantined):
            self._told.clear()
            return is_complete
        pods = self._pods.listed()
        rotation = Rotation(self._pods, pods, self._routers)
        for pod in pods.values():
            if pod.is_out:
                self._watch(pod, rotation, traffic.get(pod.name))
            elif pod.record and not pod.released:  # somebody has put a label back by hand
                rotation.put_back(pod)
        for worker, own in accused.items():
            if worker not in pods:
                self._tell(worker, None, "", "stays in rotation, because no pod has that name", own.reason)
            elif not pods[worker].record and self._decide(pods[worker], own, pods, rotation):
                pods[worker] = pods[worker]._replace(is_out=True)
        return is_complete

    def _decide(self, pod: Pod, accused: _Accused, pods: Mapping[str, Pod], rotation: Rotation) -> bool:
        routes = rotation.routes(pod)
        if obstacle := self._obstacle(pod, accused, pods, routes):
            outcome = f"stays in rotation, because {obstacle}"
            self._tell(pod.name, pod, "KVGuardNotQuarantined", outcome, accused.reason)
            return False
        problems = rotation.take_out(pod, routes, accused.reason, self._label)
        outcome = f"{'would be' if self._pods.dry_run else 'is being'} taken from {', '.join(routes.names)}"
        self._tell(pod.name, pod, "KVGuardQuarantined", ", but ".join([outcome, *problems]), accused.reason)
        return True

    def _obstacle(self, pod: Pod, accused: _Accused, pods: Mapping[str, Pod], routes: Routes) -> str | None:
        if pod.created > accused.latest:
            return "the findings are of an earlier pod with the same name"
        if pod.released and now() - pod.released < SPARED_AFTER_RELEASE:
            return "it was released only just now"
        if not routes.names:
            unknown = "no Service, InferencePool or router is known to send it requests"
            return ", and ".join([unknown, *routes.problems])
        others = [each for each in pods.values() if each.pool == pod.pool and each.name != pod.name]
        out, size = 1 + sum(each.is_out or not each.is_ready for each in others), 1 + len(others)
        if out == size or out > self._max_share * size:
            return f"{out} of its pool's {size} pods would be out, and the cap is {self._max_share:.0%}"
        return None

    def _watch(self, pod: Pod, rotation: Rotation, traffic: int | None) -> None:
        assert pod.record
        record = with_traffic(pod.record, traffic, now())
        problems = rotation.keep_out(pod, rotation.routes(pod), record)
        if problems or record.requests == "going on":
            causes = ", and ".join(problems or ["it still gets requests, by a way that is not known"])
            self._tell(pod.name, pod, "KVGuardStillServing", f"may not be out of rotation: {causes}")
        elif traffic is None:
            self._tell(
                pod.name, None, "", "reports to no collector, so nothing shows whether it gets requests"
            )
        elif record.requests == "stopped" != pod.record.requests:
            self._tell(
                pod.name, pod, "KVGuardRequestsStopped", "is out of rotation: its requests have stopped"
            )

    def _tell(self, worker: str, pod: Pod | None, event: str, outcome: str, reason: str = "") -> None:
        if self._told.get(worker) != outcome:
            self._told[worker] = outcome
            log.warning("%r %s. %s", worker, outcome, reason and repr(reason))
            if pod:
                self._pods.note(pod, "Warning", event, f"It {outcome}. {reason}".strip())


def with_traffic(record: Quarantined, traffic: int | None, time: datetime) -> Quarantined:
    """Takes the collector's count of the pod's requests, or None if it does not report."""
    if traffic is None:
        return record
    if traffic == record.traffic and record.traffic_since:
        has_stopped = time - record.traffic_since >= STOPPED_AFTER
        return record.model_copy(update={"requests": "stopped"}) if has_stopped else record
    is_late = record.traffic is not None and time - record.time > DRAINED_AFTER
    requests = "going on" if is_late else "unconfirmed"
    return record.model_copy(update={"traffic": traffic, "traffic_since": time, "requests": requests})


def _accused(address: str) -> Iterator[tuple[str, _Accused]]:
    """Yields the workers, worst first."""
    asked = datetime.now(timezone.utc)
    for suspect in json.loads(http_get(f"{address}/suspects"))["suspects"]:
        own = _Accused(suspect["reason"], asked - timedelta(seconds=suspect["quiet_seconds"]))
        yield from ((worker, own) for worker in suspect["workers"] if suspect["kind"] in KINDS)
