"""The drill, receipts, the doctor and the benchmark, on real servers and behind the real router."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.client import in_an_engine
from tests.client.commands import SECRET, drill, passed_stages, run
from tests.client.in_an_engine import PROMPTS, client, counted, receipts
from tests.client.models import saved_talker
from tests.servers import eventually, get
from tests.vllm.servers import Plan, attached, router, stock

CONTROLS = f"drill_secret: {SECRET}\n"


@pytest.fixture(scope="module")
def fleet(start_fleet, tmp_path_factory):
    model = saved_talker(folder := tmp_path_factory.mktemp("models"))
    (controls := folder / "controls").write_text(CONTROLS)
    own = attached(KVGUARD_CONTROL_FILE=str(controls))
    with (
        start_fleet(
            # Its scheduler has a process of its own, as by default.
            alone=Plan(None, "", model, attached(KVGUARD_COLLECTOR="", VLLM_ENABLE_V1_MULTIPROCESSING="1")),
            prefill=Plan(stock("kv_producer"), "", model, own),
            decode=Plan(stock("kv_consumer"), "", model, own),
        ) as fleet,
        router(fleet.prefill, fleet.decode) as fleet.router,
    ):
        fleet.controls = controls
        fleet.alone.call("warm_up")
        yield fleet


@pytest.fixture
def control(fleet):
    def is_taken(words):
        servers = fleet.prefill, fleet.decode
        return all(any(words in each.controls for each in client(own.url).status()) for own in servers)

    def write(text, words):
        fleet.controls.write_text(text)
        eventually(lambda: is_taken(words))

    yield write
    write(f"{CONTROLS}policy: recompute", "policy recompute")


@pytest.mark.parametrize("through", ["the router", "a prefix hit"])
def test_a_drill_passes_beside_traffic_whose_text_stays(fleet, through):
    url = fleet.router if through == "the router" else fleet.prefill.url
    in_an_engine.a_drill_passes_beside_traffic_whose_text_stays(url, fleet.collector)


def test_a_drill_with_another_secret_does_nothing(fleet):
    in_an_engine.a_drill_with_another_secret_does_nothing(fleet.router, fleet.collector)


@pytest.mark.parametrize(
    ("policy", "status", "text"), [("observe", 1, "not stopped"), ("fail", 0, "got an error")]
)
def test_a_drill_shows_what_the_policy_does(fleet, control, policy, status, text):
    control(f"{CONTROLS}policy: {policy}", f"policy {policy}")
    own_status, output = drill(fleet.router, fleet.collector)
    assert (own_status, text in output, len(passed_stages(output))) == (status, True, 5 - status), output
    assert {each["kind"] for each in fleet.collector.incidents()} == {"drill"}


def test_the_id_that_the_routers_client_has_finds_a_receipt_from_each_side(fleet, control):
    def ask():
        answer = client(fleet.router).complete(PROMPTS[0], 4)
        by_worker = {each["agent"]["worker"]: each for each in receipts(fleet.collector, answer.id, 2)}
        assert sum(by_worker["decode"]["tokens"].values()) == answer.prompt_tokens
        return {worker: (each["state"], each["detail"]) for worker, each in by_worker.items()}

    assert ask() == {"prefill": ("intact", ""), "decode": ("intact", "")}
    fleet.decode.call("spoil_next_arrival", "finite")
    assert ask() == {"prefill": ("intact", ""), "decode": ("hurt", "recompute")}
    control("share: 0", "0.00%")
    assert ask()["decode"] == ("unchecked", "not_sampled")
    control("enabled: false", "turned off")
    assert ask() == dict.fromkeys(("prefill", "decode"), ("unchecked", "turned_off"))


def test_receipts_add_up_to_vllms_own_count(fleet):
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda prompt: client(fleet.router).complete(prompt, 4, "salt"), PROMPTS * 4))
    metrics = fleet.collector.settled()
    for server in (fleet.prefill, fleet.decode):
        assert counted(metrics, worker=server.name) == server.metric("vllm:prompt_tokens_total") > 0
        assert not server.metric("kvguard_prompt_tokens_total"), "Prometheus would count them twice"
    assert all(
        counted(metrics, source=each, status="ok") for each in ("computed", "prefix_cache", "transfer")
    )


def test_with_no_collector_the_counts_are_on_vllms_own_metrics(fleet):
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda prompt: client(fleet.alone.url).complete(prompt, 4, "salt"), PROMPTS * 4))
    total, url = fleet.alone.metric("vllm:prompt_tokens_total"), f"{fleet.alone.url}/metrics"
    eventually(lambda: counted(get(url)) == total)
    assert counted(get(url), status="ok") == total
    assert counted(get(url), source="prefix_cache") == fleet.alone.tokens_from("local_cache_hit") > 0


def test_the_doctor_tells_a_protected_server_from_one_that_only_observes(fleet, control):
    status, output = run("doctor", fleet.alone.url)
    print(output)
    assert (status, output.splitlines()[-1].split()[:2]) == (0, ["protected", "yes"]), output
    control(f"{CONTROLS}policy: observe", "observe")
    status, output = run("doctor", fleet.decode.url)
    assert (status, "policy observe stops no garbage" in output) == (1, True)
    assert (
        SECRET.lower() not in (get(f"{fleet.decode.url}/v1/kvguard") + fleet.decode.log.read_text()).lower()
    )
    status, output = run("doctor", fleet.router)
    assert (status, "Either this is a router" in output) == (1, True), output


@pytest.mark.long
def test_the_benchmark_switches_the_checks_and_restores_the_file(fleet):
    load = "--control-file", fleet.controls, "--clients=2", "--rounds=5", "--prompt-tokens=128", "--json"
    before = counted(fleet.collector.settled(), worker="prefill", status="unverified")
    text = fleet.controls.read_text()
    status, output = run("bench", fleet.prefill.url, *load)
    print(output)
    assert (status, json.loads(output)["is_confirmed"], fleet.controls.read_text()) == (0, True, text)
    assert counted(fleet.collector.settled(), worker="prefill", status="unverified") > before + 20 * 100
    status, output = run("bench", fleet.alone.url, *load)
    assert (status, "its checks stay on: its control file is not set" in output) == (2, True), output
    assert fleet.controls.read_text() == text


@pytest.mark.long
@pytest.mark.parametrize("ranks", ["--tensor-parallel-size 2", "--pipeline-parallel-size 2"])
def test_a_drill_and_receipts_with_two_ranks(start_fleet, tmp_path, ranks):
    (controls := tmp_path / "controls").write_text(CONTROLS)
    plan = Plan(None, ranks, saved_talker(tmp_path), attached(KVGUARD_CONTROL_FILE=str(controls)))
    with start_fleet(one=plan) as fleet:
        in_an_engine.a_drill_passes_beside_traffic_whose_text_stays(fleet.one.url, fleet.collector)
        assert counted(fleet.collector.settled(), status="ok") == fleet.one.metric("vllm:prompt_tokens_total")
        assert run("doctor", fleet.one.url)[0] == 0
