"""`make campaign-probe`: healthy servers and pairs are right, and each fault is put where it belongs."""

import pytest
from huggingface_hub import snapshot_download

from tests.client.commands import are_all_right, probe
from tests.client.models import changed, saved_talker
from tests.vllm.servers import Plan, attached, router, stock

pytestmark = [pytest.mark.long, pytest.mark.timeout(14_400)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved_talker(tmp_path_factory.mktemp("models"))


def plan(model, transfer=None, arguments="", variables=()):
    return Plan(transfer, f"--dtype bfloat16 --max-model-len 2048 {arguments}", model, variables)


def test_healthy_servers_with_unlike_tp_sizes_and_a_routed_pair_are_right(start_fleet, model):
    plans = {
        "two_ranks": plan(model, arguments="--tensor-parallel-size 2"),
        "prefill": plan(model, stock("kv_producer"), variables=attached()),
        "decode": plan(model, stock("kv_consumer"), variables=attached()),
    }
    with start_fleet(**plans) as fleet, router(fleet.prefill, fleet.decode) as url:
        assert are_all_right(fleet.two_ranks.url, url)
        assert not fleet.collector.incidents()


@pytest.fixture(scope="module")
def fleet(start_fleet, model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("changed")
    with start_fleet(
        one=plan(model),
        lost=plan(changed(model, folder / "lost", 1 / 8)),
        rope=plan(changed(model, folder / "rope", rope_base=50_000.0)),
        prefill=plan(model, stock("kv_producer")),
        decode=plan(model, stock("kv_consumer")),
    ) as fleet:
        fleet.baseline = folder / "baseline.json"
        assert probe(fleet.one.url, "--save", fleet.baseline)[:2] == (0, [{}])
        yield fleet


def test_a_fault_in_prefix_hits(fleet):
    fleet.one.call("plant", "keys_know_only_the_place")
    try:
        assert probe(fleet.one.url)[:2] == (1, [{"hit": "wrong"}])
    finally:
        fleet.one.call("plant")


def test_a_fault_only_in_mixed_batches(fleet):
    fleet.one.call("spoil_mixed_batches")
    try:
        assert probe(fleet.one.url)[:2] == (1, [{"batch": "wrong"}])
    finally:
        fleet.one.call("multiply_mlp", 1)


def test_a_fault_in_an_eighth_of_one_mlp_names_its_worker(fleet):
    assert probe(fleet.one.url, fleet.lost.url, fleet.prefill.url)[:2] == (1, [{}, {"peers": "wrong"}, {}])


def test_a_fault_in_the_rope_base_shows_against_a_baseline(fleet):
    assert probe(fleet.rope.url, "--against", fleet.baseline)[:2] == (1, [{"baseline": "wrong"}])


def test_a_fault_in_every_transfer(fleet):
    fleet.decode.call("spoil_all_arrivals", "finite")
    with router(fleet.prefill, fleet.decode) as url:
        status, (routed, decode), _ = probe(url, fleet.decode.url, "--against", fleet.baseline)
    assert (status, routed["baseline"], routed["decode"], decode) == (1, "wrong", "wrong", {})


def test_a_fault_that_leaks_text_on_a_model_that_can_repeat_it(start_fleet):
    model = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    with start_fleet(one=Plan(None, "", model)) as fleet:
        fleet.one.call("plant", "keys_know_only_the_place")
        assert probe(fleet.one.url)[:2] == (1, [{"hit": "wrong", "leak": "wrong"}])
