"""The audit on real servers. Their budget is so large that most requests are audited."""

import pytest

from tests.servers import eventually, get, samples
from tests.sglang.servers import Pair, Plan, failed_by_kvguard, new_prompt, together, tokens_of
from tests.sglang.test_modes import STATE
from tests.tally import Tally

pytestmark = pytest.mark.long


def plan(mode, arguments="--page-size 16", kind="plain", policy="observe", **variables):
    return Plan(mode, policy, arguments, kind, tuple({"KVGUARD_AUDIT_BUDGET": "1", **variables}.items()))


def audits(fleet, **labels):
    return fleet.collector.total("kvguard_audit_difference_count", **labels)


def test_the_collector_names_the_one_prefill_worker_of_two_that_computes_wrongly(start_fleet):
    with start_fleet(good=plan("prefill"), bad=plan("prefill"), decode=plan("decode")) as fleet:
        tally, good, bad = (
            Tally(fleet.collector),
            Pair(fleet.good, fleet.decode),
            Pair(fleet.bad, fleet.decode),
        )
        fleet.bad.order("positions:16:all")
        for pair in (good, bad):
            for _ in range(12):
                tokens_of(pair.generate(new_prompt()))
        tally.expect(24, "checks", check="verify", status="ok")
        tally.expect_at_least(3, "findings", check="audit")
        found = {(each["kind"], each["sender"]["worker"], each["layer"]) for each in tally.incidents()}
        assert found == {("recompute_mismatch", "bad", "layers.0")}
        named = samples(get(f"{fleet.collector.http}/metrics"), "kvguard_audit_outlier")
        assert [each.labels["worker"] for each in named] == ["bad"]


def test_a_trusted_sender_that_goes_wrong_is_found_by_a_sample_and_then_always(start_fleet):
    with start_fleet(prefill=plan("prefill"), decode=plan("decode", policy="fail")) as fleet:
        pair = Pair(fleet.prefill, fleet.decode)
        for _ in range(8):
            tokens_of(pair.generate(new_prompt()))
        fleet.prefill.order("positions:16:all")
        eventually(lambda: failed_by_kvguard(pair.generate(new_prompt())))
        assert all(failed_by_kvguard(pair.generate(new_prompt())) for _ in range(6))


@pytest.mark.parametrize("arguments", ["", "--page-size 16 --tp-size 2", "--disable-overlap-schedule"])
def test_a_wrong_prefix_hit_is_found_and_avoided_and_no_healthy_text_changes(start_fleet, arguments):
    plans = {"server": plan("null", arguments, policy="recompute"), "stock": Plan(policy=None)}
    with start_fleet(**plans) as fleet:
        tally, server, prompts = Tally(fleet.collector), fleet.server, [new_prompt() for _ in range(16)]
        right = [tokens_of(fleet.stock.generate(each)) for each in prompts]
        for _ in range(3):
            answers = together([lambda own=each: server.generate(own) for each in prompts[1:]], 2)
            assert list(map(tokens_of, answers)) == right[1:]
        tally.none("findings")
        assert min(audits(fleet, peer=peer, status="ok") for peer in ("(self)", "(unknown)")) >= 4
        server.order("positions:16:all")
        tokens_of(server.generate(prompts[0]))
        server.order("positions:0:all")
        eventually(lambda: server.generate(prompts[0]).json().get("output_ids") == right[0])
        assert {(each["check"], each["blame"]) for each in tally.incidents()} == {("audit", "unknown")}
        server.flush()


@pytest.mark.parametrize("method", ["_forward", "_forward@1"])
def test_a_recomputation_that_fails_ends_the_audits_of_all_ranks_and_loses_no_page(start_fleet, method):
    server = plan("null", "--tp-size 2", BREAK=f"kvguard.integrations.sglang.recompute:Recomputer.{method}")
    with start_fleet(has_hook_errors=True, server=server) as fleet:
        for _ in range(6):
            tokens_of(fleet.server.generate(new_prompt()))
        assert fleet.server.log.read_text().count("there are no more audits") == 2
        fleet.server.flush()


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("plain", "--chunked-prefill-size 64"),
        ("sliding", "--page-size 16"),
        ("mla", "--page-size 16"),
        ("short_conv", STATE),
    ],
)
def test_healthy_kv_passes_and_wrong_kv_does_not(start_fleet, kind, arguments):
    plans = {mode: plan(mode, arguments, kind) for mode in ("prefill", "decode")}
    with start_fleet(**plans) as fleet:
        tally, pair = Tally(fleet.collector), Pair(fleet.prefill, fleet.decode)
        for length in (2, 33, 47, 64, 65, 100, 150, 200) * 2:
            for prompt in (first := new_prompt(length), first + first[:70]):
                tokens_of(pair.generate(prompt, max_new_tokens=20))
        tally.none("findings")
        tally.none("unverified", check="audit", reason="null_block")
        assert min(audits(fleet, peer=peer, status="ok") for peer in ("(self)", "prefill")) >= 4
        fleet.prefill.order("norm:-1:all")
        eventually(lambda: pair.generate(new_prompt()) and tally.incidents(check="audit"))
        tally.none("findings", check="verify")
