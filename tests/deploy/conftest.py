"""Starts a real kube-apiserver, with no node.

Custom resources get a schema that takes anything, unless CRDS names a folder of their makers' definitions.
"""

import json
import os
import subprocess
from functools import partial

import pytest
import yaml

from tests.deploy.files import run
from tests.servers import eventually, free_port, running

CUSTOM = [
    *(("monitoring.coreos.com", kind) for kind in ("PrometheusRule", "PodMonitor", "ServiceMonitor")),
    ("disaggregatedset.x-k8s.io", "DisaggregatedSet"),
    ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"),
    ("inference.networking.k8s.io", "InferencePool"),
]


def definition(group, kind):
    names = {"kind": kind, "plural": f"{kind.lower()}s"}
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    own = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    spec = {"group": group, "names": names, "scope": "Namespaced", "versions": versions}
    metadata = {
        "name": f"{names['plural']}.{group}",
        "annotations": {"api-approved.kubernetes.io": "unapproved"},
    }
    return {**own, "metadata": metadata, "spec": spec}


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The environment in which kubectl and helm reach it."""
    folder, (clients, peers, port) = tmp_path_factory.mktemp("cluster"), (free_port() for _ in range(3))
    run("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
    (folder / "tokens").write_text(f"{(token := os.urandom(16).hex())},test,1,system:masters\n")
    store, peer = (f"http://127.0.0.1:{each}" for each in (clients, peers))
    etcd = (
        f"etcd --listen-client-urls {store} --advertise-client-urls {store} --listen-peer-urls {peer} "
        f"--initial-advertise-peer-urls {peer} --initial-cluster default={peer}"
    )
    server = (
        f"kube-apiserver --etcd-servers {store} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 "
        f"--secure-port {port} --cert-dir . --token-auth-file tokens --endpoint-reconciler-type none "
        "--service-account-key-file accounts.key --service-account-signing-key-file accounts.key "
        "--service-account-issuer test --service-cluster-ip-range 10.96.0.0/24 --authorization-mode RBAC"
    )
    own = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    config = {"clusters": [{"name": "a", "cluster": own}], "users": [{"name": "a", "user": {"token": token}}]}
    config |= {"contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}], "current-context": "a"}
    (folder / "config").write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "KUBECONFIG": str(folder / "config")}
    with (folder / "log").open("w") as log:
        start = partial(running, cwd=folder, stdout=log, stderr=log, env=environment)
        with start(etcd.split()), start(server.split()):
            ready = partial(
                subprocess.run, ["kubectl", "get", "--raw", "/readyz"], env=environment, capture_output=True
            )
            eventually(lambda: ready().returncode == 0, 180)
            kubectl = partial(run, "kubectl", env=environment)
            kubectl(
                "apply", "--server-side", "-f", "-", text=yaml.dump_all(definition(*each) for each in CUSTOM)
            )
            if real := os.environ.get("CRDS"):
                kubectl("apply", "--server-side", "-f", real)
            kubectl("wait", "--for=condition=Established", "crd", "--all")
            kubectl("create", "namespace", "strict")
            kubectl("label", "namespace", "strict", "pod-security.kubernetes.io/warn=restricted")
            yield environment
