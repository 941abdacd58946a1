"""Each kind of cache and of parallelism that vLLM runs on a CPU, on real servers with tiny random models."""

import json

import pytest

from tests.models import eagle_head, saved
from tests.tally import Tally
from tests.vllm.servers import Plan, attached, connector, route, tokens_of

PROMPTS = [[3 + (7 * place + length) % 500 for place in range(length)] for length in (2, 47, 64, 65, 150)]
BF16, TP2 = "--dtype bfloat16", "--tensor-parallel-size 2"
long = pytest.mark.long


@pytest.fixture
def start(start_fleet, tmp_path):
    def start(kind, arguments="", decode="", prefill="", variables=attached(), **config):  # noqa: B008
        model = saved(kind, tmp_path, **config)
        plans = {
            name: Plan(
                connector("NixlConnector", role), f"--skip-tokenizer-init {arguments} {own}", model, variables
            )
            for name, role, own in (("prefill", "kv_producer", prefill), ("decode", "kv_consumer", decode))
        }
        return start_fleet(**plans)

    return start


def is_guarded(fleet, parts=("last-layer",), ranks=1, prompts=PROMPTS):
    """Healthy transfers are ok, also after prefix hits. A fault in each part is computed again."""
    tally = Tally(fleet.collector)
    assert "not covered: nothing" in fleet.decode.log.read_text()
    for prompt in prompts:
        route(fleet.prefill, fleet.decode, prompt, "healthy", "salt").raise_for_status()
        route(fleet.prefill, fleet.decode, prompt + prompt[:70], "longer", "salt").raise_for_status()
    tally.expect(2 * len(prompts) * ranks, "checks", check="verify", status="ok")
    tally.none("findings")
    tally.none("unverified", check="source_recheck")
    assert tally.count("transferred_bytes") == tally.count("transferred_bytes", coverage="scanned") > 0
    right = tokens_of(fleet.decode.complete(prompts[-1], "alone"))
    faults = [f"{value}-in-{part}" for part in parts for value in ("nan", "finite")]
    for fault in faults:
        assert tokens_of(route(fleet.prefill, fleet.decode, prompts[-1], fault)) == right, fault
    tally.expect(len(faults), "findings", check="verify", blame="transit")
    tally.expect(len(faults), "findings")
    return tally


@pytest.mark.parametrize(
    ("kind", "decode"),
    [
        ("hybrid", ""),
        pytest.param("hybrid", TP2, marks=long),
        pytest.param("delta_net", "", marks=long),
        pytest.param("delta_net", TP2, marks=long),
    ],
)
def test_recurrent_state(start, kind, decode):
    with start(
        kind, f"{BF16} --no-enable-prefix-caching", decode, mamba_n_groups=2 if decode else 1
    ) as fleet:
        is_guarded(fleet, ("conv", "ssm", "last-layer"), 2 if decode else 1)


@long
@pytest.mark.parametrize(
    ("kind", "arguments", "decode", "layer"),
    [
        ("hybrid", f"{BF16} --no-enable-prefix-caching", TP2, ".mixer.BC"),
        ("plain", "", "--block-size 64", ".self_attn.attn"),
    ],
    ids=["one group of B and C from TP 1 to 2", "unlike block sizes on a CPU"],
)
def test_where_vllm_itself_transfers_wrongly_the_text_is_wrong_and_the_finding_is_true(
    start, kind, arguments, decode, layer, version
):
    if kind == "hybrid" and version >= "0.36":
        pytest.skip("this vLLM transfers it rightly")
    with start(kind, arguments, decode, variables=attached("observe")) as fleet:
        tally, right = Tally(fleet.collector), tokens_of(fleet.decode.complete(PROMPTS[-1], "alone"))
        assert tokens_of(route(fleet.prefill, fleet.decode, PROMPTS[-1], "transferred")) != right
        tally.expect(2 if decode == TP2 else 1, "findings", blame="transit")
        assert tally.incidents()[0]["layer"].endswith(layer)


def test_mla(start):
    with start("mla", f"{BF16} --block-size 16 --max-num-batched-tokens 512") as fleet:
        is_guarded(fleet)


@pytest.mark.parametrize("method", ["eagle", pytest.param("draft_model", marks=long)])
def test_draft_layers(start, tmp_path, method):
    folder = tmp_path / "draft"
    draft = eagle_head(folder) if method == "eagle" else saved("plain", folder, num_hidden_layers=1)
    speculation = json.dumps({"method": method, "model": draft, "num_speculative_tokens": 2}, separators=",:")
    with start("plain", f"--speculative-config {speculation}") as fleet:
        tally = is_guarded(fleet)
        assert {each["layer"] for each in tally.incidents()} == {"draft.0"}
        assert tally.count("checks", check="kept_digest", status="ok") > 0


@long
@pytest.mark.parametrize("kind", ["chunked", "shared_kv"])
def test_other_kinds_of_attention(start, kind):
    with start(kind, BF16) as fleet:
        is_guarded(fleet, prompts=[PROMPTS[1], PROMPTS[3], PROMPTS[4]])


@long
def test_pipeline_parallelism(start, version):
    if version < "0.35":
        pytest.skip("its NIXL connector cannot pull from a pipeline")
    with start("plain", prefill="--pipeline-parallel-size 2") as fleet:
        is_guarded(fleet)


@long
def test_data_parallelism(start):
    one_node = attached(VLLM_CPU_SIM_MULTI_NUMA="0")  # with any value, two ranks may share a NUMA node
    with start("plain", "--data-parallel-size 2", variables=one_node) as fleet:
        is_guarded(fleet)


@long
def test_unlike_block_sizes(start, version):
    # After a prefix hit, 0.32 reads the wrong ones of the sender's smaller blocks.
    arguments = "--no-enable-prefix-caching" * (version < "0.35")
    with start("plain", arguments, "--block-size 64", variables=attached(CONVERTS_CPU_BLOCKS="1")) as fleet:
        is_guarded(fleet)


@pytest.mark.parametrize("kind", ["delta_net", pytest.param("short_conv", marks=long)])
def test_one_servers_state_is_checked_at_prefix_hits_at_its_start_and_while_it_runs(
    start_fleet, tmp_path, kind
):
    arguments = f"--skip-tokenizer-init {BF16} --enable-prefix-caching --max-model-len 2048"
    variables = attached(KVGUARD_LOGITS_GUARD="false")  # which would see the NaN first
    with start_fleet(one=Plan(None, arguments, saved(kind, tmp_path), variables)) as fleet:
        server, tally, prompt = fleet.one, Tally(fleet.collector), PROMPTS[-1] * 8
        right = tokens_of(server.complete(prompt, "remember", salt="salt"))
        assert tokens_of(server.complete(prompt, "remember-hit", salt="salt")) == right
        assert tokens_of(server.complete([5], "short"))
        tally.none("findings")

        server.call("spoil_part_of", "remember-hit", "conv", "finite")
        assert tokens_of(server.complete(prompt, "damaged", salt="salt")) == right
        assert tally.incident(check="kept_digest")["kind"] == "late_write"

        assert server.complete([5], "not-reset").status_code == 500
        assert tally.incident(kind="state_not_reset")["action"] == "fail"
        if kind != "short_conv":  # whose inputs pass through, so that nothing latches
            assert server.complete([5] * 9, "latches", max_tokens=2000).status_code == 500
            assert tally.incident(kind="latched_state")["action"] == "fail"


@long
def test_state_with_prefix_caching_on_both_sides(start):
    with start("delta_net", f"{BF16} --max-model-len 2048 --enable-prefix-caching") as fleet:
        is_guarded(fleet, ("conv", "ssm"), prompts=[PROMPTS[-1] * 8, PROMPTS[-1]])


@long
def test_a_state_that_has_moved_on_since_its_seal_is_no_alarm(start):
    """A prompt of one token is the one that vLLM lets run on, if a router leaves max_tokens as it was."""
    with start("hybrid", f"{BF16} --no-enable-prefix-caching") as fleet:
        tally, response = (
            Tally(fleet.collector),
            fleet.prefill.complete([5], "a", {"do_remote_decode": True}, "salt"),
        )
        fleet.decode.complete([5], "a", response.json()["kv_transfer_params"], "salt").raise_for_status()
        assert response.json()["kv_transfer_params"]["kvguard"]["seals"] == []
        tally.none("findings")


@long
def test_a_hybrid_models_recycled_block_is_scanned_if_vllm_fails_to_zero_it(start):
    with start("hybrid", f"{BF16} --no-enable-prefix-caching") as fleet:
        tally, right = Tally(fleet.collector), tokens_of(fleet.decode.complete(PROMPTS[1], "first"))
        fleet.decode.spoil("nan")
        assert tokens_of(fleet.decode.complete(PROMPTS[1], "zeroed")) == right
        tally.none("findings")
        fleet.decode.call("stop_zeroing")
        assert tokens_of(fleet.decode.complete(PROMPTS[1], "stale")) == right
        assert tally.incident(check="recycle")["kind"] == "stale_block"


@long
def test_a_state_is_checked_when_it_is_loaded_from_a_store(start_fleet, tmp_path):
    arguments = f"--skip-tokenizer-init {BF16} --enable-prefix-caching --max-model-len 2048"
    store, prompt = connector("OffloadingConnector", cpu_bytes_to_use=64 << 20), PROMPTS[-1] * 8
    variables = attached(SPOIL_LOADS_OF="OffloadingConnector")
    with start_fleet(one=Plan(store, arguments, saved("delta_net", tmp_path), variables)) as fleet:
        tally, right = Tally(fleet.collector), tokens_of(fleet.one.complete(prompt, "first", salt="salt"))
        for name in ("healthy", "finite-in-ssm"):
            fleet.one.empty_prefix_cache()
            assert tokens_of(fleet.one.complete(prompt, name, salt="salt")) == right
        tally.expect(1, "checks", check="store_load", status="ok")
        assert tally.incident(check="store_load")["blame"] == "store"
