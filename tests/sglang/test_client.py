"""The drill, receipts, the doctor and the probe, on real servers and behind the real router."""

from functools import partial

import pytest

from tests.client import in_an_engine
from tests.client.commands import SECRET, are_all_right, run
from tests.client.in_an_engine import PROMPTS, client, counted, receipts
from tests.client.models import saved_talker
from tests.servers import eventually, get, samples
from tests.sglang.servers import Pair, Plan, router, together

METRICS = "--enable-metrics"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_talker(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def fleet(start_fleet, model, tmp_path_factory):
    with (
        start_fleet(
            one=Plan(arguments=METRICS, kind=model),
            alone=Plan("null", "", METRICS, model, (("KVGUARD_COLLECTOR", ""),)),
            prefill=Plan("prefill", arguments=f"{METRICS} --page-size 16", kind=model),
            decode=Plan("decode", arguments=f"{METRICS} --page-size 16", kind=model),
        ) as fleet,
        router(Pair(fleet.prefill, fleet.decode), tmp_path_factory.mktemp("router") / "log") as fleet.router,
    ):
        for server in (fleet.one, fleet.prefill, fleet.decode):
            server.control("recompute", drill_secret=SECRET)
        yield fleet


def own_count(server):
    return sum(each.value for each in samples(get(f"{server.url}/metrics"), "sglang:prompt_tokens_total"))


@pytest.mark.parametrize("through", ["the router", "a prefix hit"])
def test_a_drill_passes_beside_traffic_whose_text_stays(fleet, through):
    url = fleet.router if through == "the router" else fleet.one.url
    in_an_engine.a_drill_passes_beside_traffic_whose_text_stays(url, fleet.collector)


def test_a_drill_with_another_secret_does_nothing(fleet):
    in_an_engine.a_drill_with_another_secret_does_nothing(fleet.router, fleet.collector)


def test_the_id_that_the_routers_client_has_finds_its_receipt(fleet):
    answer = client(fleet.router).complete(PROMPTS[0], 4)
    found = next(each for each in receipts(fleet.collector, answer.id) if each["agent"]["worker"] == "decode")
    assert (found["state"], found["tokens"]) == ("intact", {"transfer": answer.prompt_tokens})


def test_receipts_add_up_to_sglangs_own_count(fleet):
    for url in (fleet.one.url, fleet.router):
        together([partial(client(url).complete, prompt, 4, "salt") for prompt in PROMPTS * 4])
    metrics = fleet.collector.settled()
    servers = fleet.one, fleet.prefill, fleet.decode
    assert [counted(metrics, worker=each.name) for each in servers] == list(map(own_count, servers))
    assert all(
        counted(metrics, source=each, status="ok") for each in ("computed", "prefix_cache", "transfer")
    )


def test_with_no_collector_the_counts_are_on_sglangs_own_metrics(fleet):
    for prompt in PROMPTS * 2:
        client(fleet.alone.url).complete(prompt, 4, "salt")
    metrics = get(f"{fleet.alone.url}/metrics")
    assert (
        counted(metrics, status="ok") == own_count(fleet.alone) > counted(metrics, source="prefix_cache") > 0
    )


def test_the_doctor_tells_a_protected_server_from_one_that_only_observes(fleet):
    status, output = run("doctor", fleet.alone.url)
    assert (status, output.splitlines()[-1].split()[:2]) == (0, ["protected", "yes"]), output
    fleet.one.control("observe")
    eventually(lambda: "policy observe stops no garbage" in run("doctor", fleet.one.url)[1])


@pytest.mark.long
@pytest.mark.parametrize("ranks", ["--tp-size 2", "--pp-size 2"])
def test_a_drill_and_receipts_with_two_ranks(start_fleet, model, ranks):
    with start_fleet(one=Plan(arguments=f"{METRICS} {ranks}", kind=model)) as fleet:
        fleet.one.control("recompute", drill_secret=SECRET)
        in_an_engine.a_drill_passes_beside_traffic_whose_text_stays(fleet.one.url, fleet.collector)
        metrics = fleet.collector.settled()
        assert counted(metrics) == own_count(fleet.one)
        assert counted(metrics, status="ok") > 0.9 * own_count(fleet.one)
        assert run("doctor", fleet.one.url)[0] == 0


@pytest.mark.long
@pytest.mark.timeout(14_400)
def test_the_probe_finds_unlike_tp_sizes_and_a_routed_pair_right(start_fleet, model, tmp_path):
    flags = "--dtype bfloat16 --max-total-tokens 32768 --max-running-requests 64"
    plans = {
        "two_ranks": Plan("null", None, f"{flags} --tp-size 2", model),
        "prefill": Plan("prefill", "", flags, model),
        "decode": Plan("decode", "", flags, model),
    }
    with start_fleet(**plans) as fleet, router(Pair(fleet.prefill, fleet.decode), tmp_path / "log") as url:
        assert are_all_right(fleet.two_ranks.url, url)
        assert not fleet.collector.incidents()
