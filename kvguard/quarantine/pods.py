"""Takes a pod out of rotation and puts it back, by the label that its Service or InferencePool selects.

All that is needed to undo it is kept on the pod, so the command itself has no state.
"""

import json
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any, NamedTuple

from kubernetes import client

QUARANTINED = "kvguard/quarantined"  # a label to list them by, and an annotation that says why
RELEASED = "kvguard/released"  # an annotation, with the time
OUT = "quarantined"  # the selected label's value meanwhile
_TIMEOUT = {"_request_timeout": 30}


class Pod(NamedTuple):
    name: str
    uid: str
    resource_version: str
    pool: tuple[str | None, ...]
    value: str  # of the selected label, when it is in rotation
    is_ready: bool
    is_out: bool
    has_record: bool  # of its quarantine, which is left behind if somebody puts the label back by hand
    created: datetime
    released: datetime | None


class Pods:
    """With `dry_run`, the API server checks each change and makes none."""

    def __init__(self, namespace: str, label: str, dry_run: bool) -> None:
        self._api, self._namespace, self._label = client.CoreV1Api(), namespace, label
        self.dry_run, self._options = dry_run, {**_TIMEOUT, "dry_run": "All"} if dry_run else _TIMEOUT

    def with_label(self) -> dict[str, Pod]:
        """Leaves out the pods that have ended or are being deleted."""
        own = {"label_selector": self._label, "_preload_content": False, **_TIMEOUT}
        listed = json.loads(self._api.list_namespaced_pod(self._namespace, **own).data)["items"]
        live = (
            each
            for each in listed
            if "deletionTimestamp" not in each["metadata"]
            and each["status"].get("phase") not in ("Failed", "Succeeded")
        )
        return {pod.name: pod for pod in map(self._described, live)}

    def quarantine(self, pod: Pod, reason: str) -> None:
        record = json.dumps({"value": pod.value, "time": _now(), "reason": reason})
        self._patch(pod, {self._label: OUT, QUARANTINED: "true"}, {QUARANTINED: record, RELEASED: None})
        self.note(pod, "Warning", "KVGuardQuarantined", reason)

    def release(self, pod: Pod) -> None:
        self._patch(pod, {self._label: pod.value, QUARANTINED: None}, {QUARANTINED: None, RELEASED: _now()})
        self.note(pod, "Normal", "KVGuardReleased", "It is back in rotation.")

    def note(self, pod: Pod, kind: str, reason: str, message: str) -> None:
        """Adds an event to the pod."""
        subject = {
            "kind": "Pod",
            "apiVersion": "v1",
            "name": pod.name,
            "namespace": self._namespace,
            "uid": pod.uid,
        }
        event = {
            "metadata": {"generateName": f"{pod.name[:200]}."},
            "involvedObject": subject,
            "type": kind,
            "reason": reason,
            "message": message[:1000],
            "source": {"component": "kvguard"},
            "firstTimestamp": _now(),
            "lastTimestamp": _now(),
            "count": 1,
        }
        self._api.create_namespaced_event(self._namespace, event, **self._options)

    def _patch(self, pod: Pod, labels: dict[str, str | None], annotations: dict[str, str | None]) -> None:
        """It fails if the pod has changed since it was listed."""
        metadata = {"resourceVersion": pod.resource_version, "labels": labels, "annotations": annotations}
        self._api.patch_namespaced_pod(pod.name, self._namespace, {"metadata": metadata}, **self._options)

    def _described(self, pod: dict[str, Any]) -> Pod:
        metadata, conditions = pod["metadata"], pod["status"].get("conditions", ())
        labels, notes = metadata["labels"], metadata.get("annotations", {})
        record, released = None, None
        with suppress(KeyError, TypeError, ValueError):  # anyone may have edited these
            record = {key: str(json.loads(notes[QUARANTINED])[key]) for key in ("value", "reason")}
        with suppress(KeyError, ValueError):
            released = _time(notes[RELEASED])
        is_out = labels[self._label] == OUT
        value = record["value"] if record and is_out else labels[self._label]
        # Pods that can stand in for each other come from one template.
        template = metadata.get("generateName"), labels.get("llm-d.ai/model"), labels.get("llm-d.ai/role")
        return Pod(
            name=metadata["name"],
            uid=metadata["uid"],
            resource_version=metadata["resourceVersion"],
            pool=(value, *template),
            value=value,
            is_ready=any(each["type"] == "Ready" and each["status"] == "True" for each in conditions),
            is_out=is_out,
            has_record=bool(record),
            created=_time(metadata["creationTimestamp"]),
            released=released,
        )


def _time(text: str) -> datetime:
    return datetime.strptime(text, "%Y-%m-%dT%H:%M:%S%z")


def _now() -> str:
    return f"{datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%SZ}"
