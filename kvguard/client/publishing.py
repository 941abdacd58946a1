"""Tells the collectors what each probe has found, under the names of the servers that it has asked."""

from collections import Counter
from collections.abc import Sequence

from kvguard.client.probe import Probed
from kvguard.events import Identity, Incident, Publisher, publisher_for
from kvguard.events.keys import Keys
from kvguard.events.messages import MAX_DETAIL_LENGTH
from kvguard.events.metrics import WRONG_PROBES
from kvguard.events.record import to_label


class ProbePublisher:
    def __init__(self, endpoints: Sequence[str], keys: Keys | None) -> None:
        self._endpoints = endpoints
        self._keys = keys
        self._identities: dict[str, Identity] = {}  # by URL
        self._publishers: dict[Identity, list[Publisher]] = {}
        self._wrong_in_a_row = Counter[Identity]()

    def publish(self, servers: Sequence[Probed]) -> None:
        """A server that is no longer among them leaves the collector's fleet."""
        earlier, self._publishers = self._publishers, {}
        self._identities = {probed.server.url: self._identity(probed) for probed in servers}
        for probed in servers:
            identity = self._identities[probed.server.url]
            if identity not in self._publishers:  # a server that has moved may be here by both addresses
                self._publishers[identity] = earlier.pop(identity, []) or [
                    publisher_for(endpoint, identity, self._keys) for endpoint in self._endpoints
                ]
            if probed.status == "wrong":
                self._wrong_in_a_row[identity] += 1
            elif probed.status == "right":  # a probe that could not tell clears nobody
                del self._wrong_in_a_row[identity]
            for publisher in self._publishers[identity]:
                _record(publisher, probed)
                publisher.set(WRONG_PROBES, (), self._wrong_in_a_row[identity])
        for identity, publishers in earlier.items():
            del self._wrong_in_a_row[identity]
            for publisher in publishers:
                publisher.close()

    def _identity(self, probed: Probed) -> Identity:
        """A server that gave no answers could not name itself or its model, and stays who it was."""
        if not probed.sample and probed.server.url in self._identities:
            return self._identities[probed.server.url]
        return Identity(model_name=to_label(probed.server.model), role="probe", worker=to_label(probed.name))


def _record(publisher: Publisher, probed: Probed) -> None:
    if probed.status == "wrong" or probed.is_disputed:
        publisher.record("probe", "corrupt", cost=None, incident=_incident(probed))
    elif probed.status == "right":
        publisher.record("probe", "ok", cost=None)
    else:
        publisher.record("probe", "unverified", "inconclusive" if probed.sample else "peer_lost", cost=None)


def _incident(probed: Probed) -> Incident:
    found = [f"{result.path}: {result.detail}" for result in probed.results if result.status == probed.status]
    return Incident(
        check="probe",
        kind="wrong_answer",
        blame="worker" if probed.status == "wrong" else "unknown",
        action="continue",
        request_id="",
        detail="; ".join(found).encode(errors="replace").decode()[:MAX_DETAIL_LENGTH],
        seal_ids=[],
        num_bad_blocks=0,
        bad_blocks=[],
        places=[],
    )
