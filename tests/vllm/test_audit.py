"""The audit on real servers. Their budget is so large that most requests are audited."""

from contextlib import contextmanager
from itertools import count
from random import Random

import pytest

from tests.models import eagle_head, saved
from tests.servers import eventually, get, samples
from tests.tally import Tally
from tests.vllm.servers import Plan, attached, connector, route, tokens_of

pytestmark = pytest.mark.long
BF16 = "--dtype bfloat16"
_seeds = count()


def new_prompt(length=100):
    return Random(next(_seeds)).choices(range(3, 500), k=length)


def plan(model, role, arguments="", policy="observe", **variables):
    transfer, own = role and connector("NixlConnector", role), {"KVGUARD_AUDIT_BUDGET": "1", **variables}
    return Plan(transfer, f"--skip-tokenizer-init {arguments}", model, attached(policy, **own))


@contextmanager
def computing_wrongly(server):
    server.call("shift_positions", 32)
    yield
    server.call("shift_positions", 0)


def audits(fleet, **labels):
    return fleet.collector.total("kvguard_audit_difference_count", **labels)


def test_the_collector_names_the_one_prefill_worker_of_two_that_computes_wrongly(start_fleet, tmp_path):
    model = saved("plain", tmp_path)
    prefill, decode = plan(model, "kv_producer"), plan(model, "kv_consumer")
    with start_fleet(good=prefill, bad=prefill, decode=decode) as fleet:
        tally = Tally(fleet.collector)
        with computing_wrongly(fleet.bad):
            for _ in range(12):
                prompt = new_prompt()
                right = tokens_of(fleet.good.complete(prompt, "alone"))
                assert tokens_of(route(fleet.good, fleet.decode, prompt, "healthy")) == right
                route(fleet.bad, fleet.decode, new_prompt(), "wrong").raise_for_status()
        tally.expect(24, "checks", check="verify", status="ok")
        tally.expect(12, "checks", check="audit_token", status="ok")
        tally.expect(5, "findings", check="audit_token")  # from its eighth token on
        tally.expect_at_least(1, "findings", check="audit")
        found = {(each["kind"], each["sender"]["worker"], each["layer"]) for each in tally.incidents()}
        assert found == {("recompute_mismatch", "bad", "model.layers.0.self_attn.attn")}
        named = samples(get(f"{fleet.collector.http}/metrics"), "kvguard_audit_outlier")
        assert [each.labels["worker"] for each in named] == ["bad"]
        assert audits(fleet, peer="(self)", status="ok", worker="bad") > 0  # it agrees with itself


def test_a_prefix_hit_that_was_computed_wrongly_is_found_and_evicted(start_fleet, tmp_path):
    alone = plan(saved("plain", tmp_path), None, policy="recompute")
    with start_fleet(server=alone) as fleet:
        tally, server, prompt = Tally(fleet.collector), fleet.server, new_prompt()
        right = tokens_of(server.complete(prompt, "healthy"))
        eventually(lambda: server.complete(new_prompt(), "own") and audits(fleet, peer="(self)") >= 8)
        with computing_wrongly(server):
            server.complete(prompt, "leaves wrong blocks", salt="salt").raise_for_status()
            server.complete(other := new_prompt(), "and more of them", salt="salt").raise_for_status()
            eventually(lambda: not server.metric("vllm:num_requests_running"))
        assert server.complete(prompt, "hit", salt="salt").status_code == 500
        assert tokens_of(server.complete(prompt, "again", salt="salt")) == right
        assert tokens_of(server.complete(other, "hit", salt="salt")) == tokens_of(
            server.complete(other, "alone")
        )
        assert {(each["check"], each["blame"]) for each in tally.incidents()} == {("audit", "unknown")}
        assert server.metric("vllm:request_success_total") == server.metric(
            "vllm:request_prompt_tokens_count"
        )
        server.empty_prefix_cache()


MODES = {
    "TP": ("plain", BF16, "--tensor-parallel-size 2"),
    "no prefix cache": ("plain", "--no-enable-prefix-caching --async-scheduling", ""),
    "drafts": (
        "plain",
        '--speculative-config {"method":"eagle","model":"HEAD","num_speculative_tokens":2}',
        "",
    ),
    "window": ("sliding", "", ""),
    "state": ("hybrid", f"{BF16} --no-enable-prefix-caching", ""),
    "cached state": ("delta_net", f"{BF16} --enable-prefix-caching --max-model-len 2048", ""),
}


@pytest.mark.parametrize("mode", MODES)
def test_healthy_kv_passes_and_wrong_kv_does_not(start_fleet, tmp_path, mode):
    kind, arguments, decode = MODES[mode]
    model = saved(kind, tmp_path, initializer_range=0.05)
    arguments = arguments.replace("HEAD", eagle_head(tmp_path / "draft"))
    plans = plan(model, "kv_producer", arguments), plan(model, "kv_consumer", f"{arguments} {decode}")
    with start_fleet(prefill=plans[0], decode=plans[1]) as fleet:
        tally, longest = Tally(fleet.collector), 1200 if "2048" in arguments else 200
        for length in (2, 33, 47, 64, 65, 100, 150, longest) * 2:
            for prompt in (first := new_prompt(length), first + first[:70]):
                route(
                    fleet.prefill, fleet.decode, prompt, "healthy", "salt", max_tokens=12
                ).raise_for_status()
        tally.none("findings")
        tally.none("unverified", check="audit", reason="null_block")
        assert min(audits(fleet, peer=peer, status="ok") for peer in ("(self)", "prefill")) >= 4
        fleet.prefill.call("negate_first_norm")
        eventually(
            lambda: (
                route(fleet.prefill, fleet.decode, new_prompt(), "wrong") and tally.incidents(check="audit")
            )
        )
        tally.none("findings", check="verify")


def test_a_state_that_was_wrong_before_it_was_sealed_is_found(start_fleet, tmp_path):
    model, arguments = saved("hybrid", tmp_path), f"{BF16} --no-enable-prefix-caching"
    plans = plan(model, "kv_producer", arguments), plan(model, "kv_consumer", arguments)
    with start_fleet(prefill=plans[0], decode=plans[1]) as fleet:
        tally = Tally(fleet.collector)
        for _ in range(4):
            route(fleet.prefill, fleet.decode, new_prompt(), "healthy").raise_for_status()
        eventually(
            lambda: route(fleet.prefill, fleet.decode, new_prompt(), "other-state") and tally.incidents()
        )
        assert {(each["check"], each["layer"][:14]) for each in tally.incidents()} == {
            ("audit", "model.layers.0")
        }
