"""A namespace with pods behind a Service, in which `kvguard quarantine` has only the chart's rights."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import yaml

from tests.deploy.files import CHART, run
from tests.servers import KVGUARD, running

LABEL = "llm-d.ai/inference-serving"


class Namespace:
    def __init__(self, cluster, name, pods, has_service=True):
        """A pod's pool is its name up to the last dash."""
        self._cluster, self._name = cluster, name
        self.kubectl("create", "namespace", name)
        self.kubectl("create", "serviceaccount", "default")
        values = "--namespace", name, "--set", "quarantine.enabled=true", "-s", "templates/quarantine.yaml"
        self.kubectl("apply", "-f", "-", text=run("helm", "template", "kvguard", CHART, *values))
        spec = {"selector": {LABEL: "true"}, "ports": [{"port": 8000}]}
        service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "model"}, "spec": spec}
        if has_service:
            self.kubectl("create", "-f", "-", text=yaml.dump(service))
        self.create(pods)
        config = json.loads((admin := Path(cluster["KUBECONFIG"])).read_text())
        config["users"][0]["user"]["token"] = self.kubectl("create", "token", "kvguard-quarantine").strip()
        (own := admin.with_name(f"config-{name}")).write_text(json.dumps(config))
        self._environment = {**cluster, "KUBECONFIG": os.fspath(own)}

    def kubectl(self, *arguments, **options):
        return run("kubectl", "--namespace", self._name, *arguments, env=self._cluster, **options)

    def create(self, pods, labels=None, arguments=(), **status):
        described = [_pod(name, labels or {LABEL: "true"}, arguments) for name in pods]
        if described:
            self.kubectl("create", "-f", "-", text=yaml.dump_all(described))
        for pod in pods:
            self.set_ready(pod, True, **status)

    def set_ready(self, pod, is_ready, **more):
        status = {"status": {"conditions": [{"type": "Ready", "status": str(is_ready)}], **more}}
        self.kubectl("patch", "pod", pod, "--subresource=status", "--patch", json.dumps(status))

    def listed(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))["items"]

    def in_service(self):
        (service,) = self.listed("services")
        selector = ",".join(map("=".join, service["spec"]["selector"].items()))
        return [each["metadata"]["name"] for each in self.listed("pods", "--selector", selector)]

    def events(self):
        return sorted((each["involvedObject"]["name"], each["reason"]) for each in self.listed("events"))

    def kvguard(self, *arguments):
        return subprocess.run(
            self._command(*arguments), env=self._environment, capture_output=True, text=True
        )

    @contextmanager
    def quarantining(self, collector, *flags):
        with running(self._command("quarantine", "--collector", collector, *flags), env=self._environment):
            yield

    def _command(self, *arguments):
        return [*KVGUARD, *arguments, "--namespace", self._name]


def _pod(name, labels, arguments):
    metadata = {"name": name, "generateName": name.rstrip("0123456789"), "labels": labels}
    spec = {"containers": [{"name": "server", "image": "server", "args": list(arguments)}]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
