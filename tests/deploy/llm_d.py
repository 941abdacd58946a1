"""Prefill and decode pods in the two shapes of llm-d's guides, cut down to what the Components meet."""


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


def pods_of(resource):
    if resource["kind"] == "Deployment":
        return [resource["spec"]["template"]]
    return [role["spec"]["leaderWorkerTemplate"]["workerTemplate"] for role in resource["spec"]["roles"]]
