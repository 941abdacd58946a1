"""Prefill and decode pods in the shapes of llm-d's guides, cut down to what the Components meet."""

EXPORTER = {"name": "exporter", "image": "exporter"}


def pod(role):
    transfer = '{"kv_connector":"NixlConnector","kv_role":"kv_both"}'
    server = {"name": "modelserver", "image": "vllm", "args": ["model", "--kv-transfer-config", transfer]}
    server |= {
        "env": [{"name": "OWN", "value": "kept"}],
        "ports": [{"name": "modelserver", "containerPort": 8000}],
    }
    server["volumeMounts"] = [{"name": "shm", "mountPath": "/dev/shm"}]
    spec = {"containers": [server], "volumes": [{"name": "shm", "emptyDir": {}}]}
    return {"metadata": {"labels": {"llm-d.ai/role": role}}, "spec": spec}


def deployment(role):
    labels = pod(role)["metadata"]["labels"]
    spec = {"selector": {"matchLabels": labels}, "template": pod(role)}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": role, "labels": labels},
        "spec": spec,
    }


def disaggregated_set():
    roles = [
        {"name": role, "spec": {"leaderWorkerTemplate": {"workerTemplate": pod(role)}}}
        for role in ("prefill", "decode")
    ]
    kind = {"apiVersion": "disaggregatedset.x-k8s.io/v1", "kind": "DisaggregatedSet"}
    return {**kind, "metadata": {"name": "pd"}, "spec": {"roles": roles}}


def wide_ep():
    """Their server is called `vllm`, and has an exporter after it."""
    whole = disaggregated_set() | {"metadata": {"name": "wide"}}
    kind = {"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet"}
    metadata = {"name": "lws", "labels": {"llm-d.ai/role": "prefill"}}
    one = {**kind, "metadata": metadata, "spec": disaggregated_set()["spec"]["roles"][0]["spec"]}
    for containers in (each["spec"]["containers"] for each in (*pods_of(whole), *pods_of(one))):
        containers[0]["name"] = "vllm"
        containers.append(EXPORTER)
    return [whole, one]


def pods_of(resource):
    if resource["kind"] == "LeaderWorkerSet":
        return [resource["spec"]["leaderWorkerTemplate"]["workerTemplate"]]
    if resource["kind"] == "Deployment":
        return [resource["spec"]["template"]]
    return [role["spec"]["leaderWorkerTemplate"]["workerTemplate"] for role in resource["spec"]["roles"]]
