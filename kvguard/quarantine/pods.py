"""Reads and changes the pods of a namespace. All that undoes a quarantine is kept on its pod."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from typing import Any, Literal, NamedTuple

from kubernetes import client
from pydantic import AwareDatetime, Field

from kvguard.events.record import Record

QUARANTINED = "kvguard/quarantined"  # a label to list them by, and an annotation with the record
RELEASED = "kvguard/released"  # an annotation, with the time
OUT = "quarantined"  # the value of a changed label meanwhile
TIMEOUT = {"_request_timeout": 30}

Labels = Mapping[str, str]


def now() -> datetime:
    return datetime.now(timezone.utc).replace(microsecond=0)


class Quarantined(Record):
    reason: str
    time: AwareDatetime
    labels: dict[str, str] = Field(default_factory=dict)  # as they were
    routers: dict[str, list[dict[str, Any]]] = Field(default_factory=dict)  # what each listed for it
    requests: Literal["unconfirmed", "stopped", "going on"] = "unconfirmed"
    traffic: int | None = None  # the collector's latest count for it
    traffic_since: AwareDatetime | None = None


class Pod(NamedTuple):
    name: str
    labels: Labels  # when it is in rotation
    is_ready: bool
    is_out: bool
    record: Quarantined | None  # which is left behind if somebody puts a label back by hand
    created: datetime
    released: datetime | None
    raw: dict[str, Any]

    @property
    def pool(self) -> tuple[object, ...]:
        """Pods that can stand in for each other come from one template."""
        template = self.raw["metadata"].get("generateName") or sorted(self.labels.items())
        return template, self.labels.get("llm-d.ai/model"), self.labels.get("llm-d.ai/role")

    def matches(self, selector: Labels) -> bool:
        return bool(selector) and selector.items() <= self.labels.items()


class Pods:
    """With `dry_run`, the API server checks each change and makes none."""

    def __init__(self, namespace: str, dry_run: bool) -> None:
        self.api = client.CoreV1Api()
        self.namespace = namespace
        self.dry_run = dry_run
        self._options = {**TIMEOUT, "dry_run": "All"} if dry_run else TIMEOUT

    def listed(self, label: str = "") -> dict[str, Pod]:
        """Leaves out the pods that have ended or are being deleted."""
        own = {"label_selector": label, "_preload_content": False, **TIMEOUT}
        listed = json.loads(self.api.list_namespaced_pod(self.namespace, **own).data)["items"]
        live = (
            each
            for each in listed
            if "deletionTimestamp" not in each["metadata"]
            and each["status"].get("phase") not in ("Failed", "Succeeded")
        )
        return {pod.name: pod for pod in map(_described, live)}

    def keep_out(self, pod: Pod, record: Quarantined) -> None:
        labels = {**dict.fromkeys(record.labels, OUT), QUARANTINED: "true"}
        self._patch(pod, labels, {QUARANTINED: record.model_dump_json(), RELEASED: None}, is_exclusive=True)

    def restore_labels(self, pod: Pod) -> None:
        assert pod.record
        self._patch(pod, pod.record.labels, {RELEASED: now().isoformat()})

    def forget(self, pod: Pod) -> None:
        self._patch(pod, {QUARANTINED: None}, {QUARANTINED: None})

    def note(self, pod: Pod, kind: str, reason: str, message: str) -> None:
        """Adds an event to the pod."""
        event = {
            "metadata": {"generateName": f"{pod.name[:200]}."},
            "involvedObject": {**_reference(pod), "namespace": self.namespace},
            "type": kind,
            "reason": reason,
            "message": message[:1000],
            "source": {"component": "kvguard"},
            "firstTimestamp": now(),
            "lastTimestamp": now(),
            "count": 1,
        }
        self.api.create_namespaced_event(self.namespace, event, **self._options)

    @contextmanager
    def stand_in(self, pod: Pod, labels: Labels) -> Iterator[None]:
        """Shows those who watch pods one more, with this pod's address. No scheduler takes it.

        It loses its labels before it is deleted, or a router would drop that address again.
        """
        safe = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        spec = {
            "schedulerName": "kvguard-never",
            "automountServiceAccountToken": False,
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{"name": "none", "image": "none", "securityContext": safe}],
        }
        ports = {key: port for key, port in _annotations(pod.raw).items() if key.endswith("/bootstrap-port")}
        metadata = {
            "generateName": "kvguard-stand-in-",
            "labels": labels,
            "annotations": ports,
            "ownerReferences": [{**_reference(pod), "controller": True}],  # so no ReplicaSet adopts it
        }
        made = self.api.create_namespaced_pod(self.namespace, {"metadata": metadata, "spec": spec}, **TIMEOUT)
        where = made.metadata.name, self.namespace
        ready = [{"type": "Ready", "status": "True"}]
        status = {"phase": "Running", "podIP": pod.raw["status"]["podIP"], "conditions": ready}
        try:
            self.api.patch_namespaced_pod_status(*where, {"status": status}, **TIMEOUT)
            yield
        finally:
            self.api.patch_namespaced_pod(*where, {"metadata": {"labels": dict.fromkeys(labels)}}, **TIMEOUT)
            self.api.delete_namespaced_pod(*where, **TIMEOUT)

    def _patch(
        self,
        pod: Pod,
        labels: Mapping[str, str | None],
        notes: Mapping[str, str | None],
        is_exclusive: bool = False,
    ) -> None:
        """An exclusive patch fails if the pod has changed since it was listed."""
        key = "resourceVersion" if is_exclusive else "uid"
        metadata = {key: pod.raw["metadata"][key], "labels": labels, "annotations": notes}
        self.api.patch_namespaced_pod(pod.name, self.namespace, {"metadata": metadata}, **self._options)


def _described(pod: dict[str, Any]) -> Pod:
    metadata, conditions = pod["metadata"], pod["status"].get("conditions", ())
    labels, notes = metadata.get("labels", {}), _annotations(pod)
    record, released = None, None
    with suppress(KeyError, TypeError, ValueError):  # anyone may have edited these
        record = _record(json.loads(notes[QUARANTINED]), labels)
    with suppress(KeyError, ValueError):
        released = _time(notes[RELEASED])
    own = {key: value for key, value in labels.items() if key != QUARANTINED}
    return Pod(
        name=metadata["name"],
        labels=own | (record.labels if record else {}),
        is_ready=any(each["type"] == "Ready" and each["status"] == "True" for each in conditions),
        is_out=bool(record and not released and all(labels.get(key) == OUT for key in record.labels)),
        record=record,
        created=_time(metadata["creationTimestamp"]),
        released=released,
        raw=pod,
    )


def _record(stored: dict[str, Any], labels: Labels) -> Quarantined:
    """The first form of a record has the value of its one label, and not the key."""
    if "value" in stored:
        stored["labels"] = {key: stored["value"] for key, value in labels.items() if value == OUT}
    return Quarantined.model_validate(stored)


def _annotations(pod: dict[str, Any]) -> dict[str, str]:
    return dict(pod["metadata"].get("annotations", {}))


def _reference(pod: Pod) -> dict[str, str]:
    return {"kind": "Pod", "apiVersion": "v1", "name": pod.name, "uid": pod.raw["metadata"]["uid"]}


def _time(text: str) -> datetime:
    return datetime.strptime(text, "%Y-%m-%dT%H:%M:%S%z")
