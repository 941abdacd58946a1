"""The examples of docs/deploying.md, against a real kube-apiserver."""

import yaml

from tests.deploy import llm_d
from tests.deploy.files import ROOT, run
from tests.examples import examples


def test_the_chart_is_installed_and_quarantine_turned_on(cluster):
    run("kubectl", "create", "namespace", "serving", env=cluster)
    install, _ = examples("docs/deploying.md", "On Kubernetes")
    (quarantine,) = examples("docs/deploying.md", "Quarantine")
    run("bash", "-ec", install + quarantine, cwd=ROOT, env=cluster)
    deployed = run(
        "kubectl", "get", "deploy", "kvguard-quarantine", "-n", "serving", "-o", "json", env=cluster
    )
    assert "registry.example/kvguard-collector" in deployed
    assert "--dry-run" in deployed


def test_the_overlay_guards_a_worker(tmp_path):
    worker = yaml.dump(llm_d.deployment("decode")).replace("image: vllm", "image: vllm/vllm-openai")
    files = {
        "your-llm-d-overlay/worker.yaml": worker,
        "your-llm-d-overlay/kustomization.yaml": "resources: [worker.yaml]",
        "guarded/kustomization.yaml": examples("docs/deploying.md", "On Kubernetes")[1],
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "kvguard").symlink_to(ROOT)
    (pod,) = llm_d.pods_of(yaml.safe_load(run("kustomize", "build", tmp_path / "guarded")))
    (server,) = pod["spec"]["containers"]
    assert server["image"] == "registry.example/vllm-kvguard:0.36.0"
    assert {"KVGUARD_ATTACH", "KVGUARD_KEY_FILE"} <= {each["name"] for each in server["env"]}
