"""The chart and the Components, against a real kube-apiserver."""

import json
import re
import shutil
from base64 import b64decode
from functools import partial

import pytest
import yaml
from typer.main import get_command

from kvguard.cli import app
from kvguard.events.keys import read_keys
from kvguard.events.sockets import answers
from kvguard.integrations.common.controls import Controls, parse_controls
from kvguard.sidecar.address import POD_FOLDER
from tests.deploy import llm_d
from tests.deploy.files import CHART, DASHBOARDS, ROOT, RULES, run
from tests.servers import collector_at

EVERYTHING = (
    "collector.keySecret=kvguard-keys,collector.persistence.enabled=true,collector.persistence.storageClass=fast,"
    "collector.keepIncidents=1000000,monitoring.labels.release=stack,monitoring.runbookUrl=/wiki/runbook,"
    "monitoring.pageUrl=https://kv.example/,collector.peers={b:9742,c:9742},networkPolicy.nodeNetworks={10.1.0.0/16}"
)
VALUES = ["", EVERYTHING, "collector.enabled=false", "monitoring.enabled=false,collector.user=null"]


def accept(cluster, resources, namespace):
    flags = "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--namespace", namespace
    run("kubectl", "create", *flags, "-f", "-", text=yaml.dump_all(resources), env=cluster)


def chart(values=""):
    text = run("helm", "template", "kvguard", CHART, "--namespace", "strict", "--set", values)
    return list(filter(None, yaml.safe_load_all(text)))


def of_kind(resources, kind):
    return [each for each in resources if each["kind"] == kind]


def parse(arguments):
    """As `kvguard` would, without running."""
    name, *flags = arguments
    return get_command(app).commands[name].make_context(name, flags).params


@pytest.mark.parametrize("values", VALUES)
def test_the_chart_is_linted_and_accepted_under_restricted_pod_security(cluster, values):
    run("helm", "lint", "--strict", CHART, "--set", values)
    accept(cluster, resources := chart(values), "strict")
    deployments = of_kind(resources, "Deployment")
    assert len(deployments) == ("collector.enabled=false" not in values)
    for deployment in deployments:
        (container,) = deployment["spec"]["template"]["spec"]["containers"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert parse(container["args"])["key_file"]
        assert of_kind(resources, "PersistentVolumeClaim")
    assert bool(of_kind(resources, "Secret")) == ("keySecret" not in values)


def test_the_chart_runs_a_probe_and_allows_a_drill(cluster):
    values = "probe.urls={dns+http://decode:8000,router:80},probe.apiKeySecret=key,controls.drill_secret=0123456789abcdefg"
    accept(cluster, resources := chart(values), "strict")
    (probe,) = (
        each for each in of_kind(resources, "Deployment") if each["metadata"]["name"] == "kvguard-probe"
    )
    given = parse(probe["spec"]["template"]["spec"]["containers"][0]["args"])
    assert (list(given["url"]), given["every"]) == (["dns+http://decode:8000", "router:80"], 300)
    (text,) = (
        each["data"]["controls"] for each in of_kind(resources, "ConfigMap") if "controls" in each["data"]
    )
    assert parse_controls(text, Controls()).drill_secret == "0123456789abcdefg"


def test_the_example_for_sglang_is_accepted_and_guards_both_servers(cluster):
    accept(
        cluster,
        resources := list(yaml.safe_load_all((ROOT / "deploy/sglang/pair.yaml").read_text())),
        "default",
    )
    containers = [
        each["spec"]["template"]["spec"]["containers"][0] for each in of_kind(resources, "Deployment")
    ]
    attach = {"name": "KVGUARD_ATTACH", "value": "true"}
    assert [attach in each.get("env", ()) for each in containers] == [True, True, False]


def test_the_packed_chart_installs_and_upgrades(cluster, tmp_path):
    run("helm", "package", CHART, "--destination", tmp_path)
    helm = partial(run, "helm", "upgrade", "--install", "kvguard", *tmp_path.glob("*.tgz"), env=cluster)
    assert "KVGUARD_COLLECTOR=tcp://kvguard.default:9741" in helm()
    read_secret = partial(
        run, "kubectl", "get", "secret", "kvguard-keys", "-o", "jsonpath={.data}", env=cluster
    )
    for name, text in json.loads(secret := read_secret()).items():
        (tmp_path / name).write_bytes(b64decode(text))
    keys = read_keys(tmp_path / "agent.key", "agent")
    with collector_at("tcp://127.0.0.1:0", "--key-file", tmp_path / "collector.key") as collector:
        assert [answers(collector.events, each) for each in (keys, None)] == [True, False]
    helm()
    assert read_secret() == secret
    helm("--set", EVERYTHING.replace("storageClass=fast", "size=1Gi"))
    stored = json.loads(run("kubectl", "get", "prometheusrule", "kvguard", "-o", "json", env=cluster))
    shipped = json.dumps(RULES, sort_keys=True).replace("docs/runbook.md", "/wiki/runbook")
    shipped = shipped.replace("http://localhost:9742", "https://kv.example")
    assert json.dumps(stored["spec"], sort_keys=True) == shipped


def test_workers_on_the_hosts_network_and_other_collectors_are_let_through():
    (policy,) = (each["spec"] for each in of_kind(chart(EVERYTHING), "NetworkPolicy"))
    assert {"from": [{"ipBlock": {"cidr": "10.1.0.0/16"}}], "ports": [{"port": "events"}]} in policy[
        "ingress"
    ]
    assert {"port": 9742} in policy["egress"][0]["ports"]
    assert "egress" not in of_kind(chart(), "NetworkPolicy")[0]["spec"]


def test_the_chart_ships_the_dashboards_and_scrapes_nothing_twice():
    maps = [
        each for each in of_kind(chart(), "ConfigMap") if "grafana_dashboard" in each["metadata"]["labels"]
    ]
    assert [json.loads(text) for each in maps for text in each["data"].values()] == list(DASHBOARDS.values())
    for values, central in (("", True), ("collector.enabled=false", False)):
        ((sidecars,),) = (
            each["spec"]["podMetricsEndpoints"] for each in of_kind(chart(values), "PodMonitor")
        )
        assert ("metricRelabelings" in sidecars) == bool(of_kind(chart(values), "ServiceMonitor")) == central


@pytest.mark.parametrize(
    ("values", "changed"),
    [
        ("", {}),
        ("controls.enabled=false,controls.share=0", {"enabled": False, "share": 0}),
        ("controls.policy=recompute,controls.share=0.25", {"policy": "recompute", "share": 0.25}),
    ],
)
def test_the_charts_control_file_is_one_that_servers_take(values, changed):
    (own,) = (
        each for each in of_kind(chart(values), "ConfigMap") if each["metadata"]["name"] == "kvguard-controls"
    )
    at_start = Controls(policy="fail")
    assert parse_controls(own["data"]["controls"], at_start) == at_start.model_copy(update=changed)


@pytest.mark.parametrize(
    "values", ["collector.keepday=3", "collector.user=0", "monitoring.interval=soon", "controls.share=1.5"]
)
def test_the_schema_refuses_a_mistake(values):
    with pytest.raises(AssertionError, match="schema"):
        chart(values)


def built(folder, resources, components):
    shutil.copytree(ROOT / "deploy/kustomize", folder, dirs_exist_ok=True)
    (folder / "pods.yaml").write_text("---\n".join(map(yaml.safe_dump, json.loads(json.dumps(resources)))))
    (folder / "kustomization.yaml").write_text(
        json.dumps({"resources": ["pods.yaml"], "components": components})
    )
    return {each["metadata"]["name"]: each for each in yaml.safe_load_all(run("kustomize", "build", folder))}


@pytest.mark.parametrize(
    "components",
    [
        ["connector"],
        ["connector", "sidecar"],
        ["connector", "controls", "keys"],
        ["connector", "sidecar", "sidecar-rdma", "keys", "sidecar-keys"],
    ],
    ids="+".join,
)
def test_the_components_add_the_same_to_either_shape_and_take_nothing_away(cluster, tmp_path, components):
    before = [*map(llm_d.deployment, ("prefill", "decode", "encode")), llm_d.disaggregated_set()]
    before += llm_d.wide_ep()
    after = built(tmp_path, before, components)
    accept(cluster, after.values(), "default")
    assert after.pop("encode") == before[2]
    pods = [pod for name in ("prefill", "decode", "pd", "wide", "lws") for pod in llm_d.pods_of(after[name])]
    for containers in (pod["spec"]["containers"] for pod in pods[4:]):
        assert (containers[0]["name"], containers.pop()) == ("vllm", llm_d.EXPORTER)
        containers[0]["name"] = "modelserver"
    for spec in (pod["spec"] for pod in pods):
        for listed in (
            spec["volumes"],
            *(each.get(key, []) for each in spec["containers"] for key in ("env", "volumeMounts")),
        ):
            listed.sort(key=str)
    assert pods == [*pods[:2] * 3, pods[0]]
    server, *others = pods[0]["spec"]["containers"]
    names = {each["name"].removeprefix("KVGUARD_") for each in server["env"]}
    assert (server["args"], names >= {"OWN", "ATTACH", "COLLECTOR", "NODE"}) == (
        llm_d.pod("")["spec"]["containers"][0]["args"],
        True,
    )
    assert ("CONTROL_FILE" in names) == ("controls" in components)
    assert ("SIDECAR" in names) == bool(others) == ("sidecar" in components)
    for container in (server, *others):
        assert ("agent.key" in str(container["env"])) == ("keys" in components)
    for sidecar in others:
        can_lock = sidecar["securityContext"]["capabilities"].get("add") == ["IPC_LOCK"]
        assert (
            can_lock == (sidecar["securityContext"].get("runAsUser") == 0) == ("sidecar-rdma" in components)
        )
        (monitor,) = (each["spec"] for each in of_kind(chart(), "PodMonitor"))
        assert monitor["selector"]["matchLabels"].items() <= pods[0]["metadata"]["labels"].items()
        assert monitor["podMetricsEndpoints"][0]["port"] in [port["name"] for port in sidecar["ports"]]
        assert re.fullmatch(r"tcp://\$\(POD_IP\):9744", parse(sidecar["args"])["seals"])
        sockets = [
            [each["name"] for each in container["volumeMounts"] if each["mountPath"] == str(POD_FOLDER)]
            for container in (server, sidecar)
        ]
        assert sockets == [["kvguard-socket"]] * 2


def test_sglangs_pair_takes_the_sidecar_too(cluster, tmp_path):
    pair = yaml.safe_load_all((ROOT / "deploy/sglang/pair.yaml").read_text())
    after = built(tmp_path, of_kind(pair, "Deployment"), ["sidecar", "sidecar-keys"])
    accept(cluster, after.values(), "default")
    names = {
        name: [each["name"] for each in llm_d.pods_of(own)[0]["spec"]["containers"]]
        for name, own in after.items()
    }
    both = ["modelserver", "kvguard"]
    assert names == {"sglang-prefill": both, "sglang-decode": both, "sglang-router": ["router"]}
