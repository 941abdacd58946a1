"""Each engine has a real sidecar. To freeze one makes its verdicts come exactly as late as a test needs."""

import random
from contextlib import ExitStack, closing

import pytest
from vllm.sampling_params import RequestOutputKind
from vllm.v1.request import RequestStatus

from kvguard.integrations.common.stores import Store
from kvguard.integrations.vllm import protocols
from tests.integrations.leftovers import leftovers
from tests.servers import ONE_SIDED, eventually, frozen, sidecar_with
from tests.tally import Tally
from tests.vllm import connectors
from tests.vllm.rig import Engine, Pair, after_more_steps, right_text
from tests.vllm.servers import BLOCK, attached, guarded
from tests.vllm.test_steps_with_stores import OFFLOADING, UNHEARD_OF

PROMPT = list(range(1, 151))
NOT_STREAMED = {"output_kind": RequestOutputKind.FINAL_ONLY}
either_scheduler = pytest.mark.parametrize("overlap", [False, True], ids=["sync", "async"])


@pytest.fixture(scope="module")
def sidecars():
    with sidecar_with() as prefill, sidecar_with() as decode:
        yield {"kv_producer": prefill, "kv_consumer": decode}


@pytest.fixture
def tally(collector):
    return Tally(collector)


@pytest.fixture
def stack(monkeypatch, sweep_clock, tally):
    monkeypatch.setenv("UCX_TLS", ONE_SIDED["UCX_TLS"])
    with ExitStack() as own:
        yield own


@pytest.fixture
def start(template, sidecars, stack):
    def pair(policy="recompute", overlap=False, roles=tuple(sidecars), **settings):
        def with_sidecar(role, policy):
            own = {"sidecar": sidecars[role].notices if role in roles else False, "check_timeout": 100}
            return guarded(role, policy, kvguard=own | settings)

        made = stack.enter_context(closing(Pair(template, policy, overlap, with_sidecar)))
        for engine in (made.prefill, made.decode):
            stack.callback(engine.guard.sleep)
        return made

    return pair


def damage_first_use(engine, name, value=77, place=1):
    """Strikes the request's block just after its first step has used it, and so before any late read."""

    def strike(own, table):
        if own == name:
            engine.values[1, table[place]] = value
            engine.after_forward = lambda *_: None

    engine.after_forward = strike


def until_it_has_run(engine, step, name):
    """Returns once vLLM has finished it."""
    eventually(
        lambda: (
            [step() for _ in range(20)]
            and name in engine.scheduler.requests
            and "FINISHED" in engine.status(name)
        )
    )


def is_failed(engine, name):
    return "kvguard failed this request" in str(engine.finished[name].stop_reason)


@either_scheduler
def test_a_request_runs_while_it_is_checked_and_ends_with_its_verdict(start, sidecars, tally, overlap):
    pair = start(overlap=overlap)
    with frozen(sidecars["kv_producer"].process), frozen(sidecars["kv_consumer"].process):
        pair.add("a", PROMPT)
        until_it_has_run(pair.decode, pair.step, "a")
        assert (pair.decode.texts["a"], pair.decode.finished) == (right_text(PROMPT, 3), {})
    pair.drain()
    assert (pair.decode.texts["a"], is_failed(pair.decode, "a")) == (right_text(PROMPT, 4), False)
    for check in ("seal", "verify"):
        tally.expect(1, "checks", check=check, status="ok")
    assert not tally.count("scanned_bytes", check="pool", role="decode"), "its digests cost no second read"
    tally.expect(149, "prompt_tokens", source="transfer", status="ok")


@either_scheduler
@pytest.mark.parametrize("options", [{}, NOT_STREAMED, {"stop": ["x"]}], ids=["streamed", "whole", "stop"])
@pytest.mark.parametrize("max_tokens", [1, 4, 300])
def test_a_bad_transfer_begins_again_unless_a_token_has_left(
    start, sidecars, tally, overlap, options, max_tokens
):
    pair = start(overlap=overlap)
    damage_first_use(pair.decode, "bad")
    with frozen(sidecars["kv_consumer"].process):
        pair.add("bad", PROMPT, max_tokens, **options)
        pair.until(
            lambda: (
                (own := pair.decode.scheduler.requests.get("bad"))
                and own.num_output_tokens >= min(max_tokens, 4)
            )
        )
    pair.drain()
    if options or max_tokens == 1:
        assert (pair.decode.texts["bad"], is_failed(pair.decode, "bad")) == (
            right_text(PROMPT, max_tokens),
            False,
        )
    else:
        assert is_failed(pair.decode, "bad")
        assert tally.incident(action="fail")["kind"] == "known_bad"
    assert tally.incident(check="verify")["blame"] == "transit"
    assert pair.text("next", PROMPT) == right_text(PROMPT, 4), "its blocks give no more hits"


def test_a_client_that_left_before_the_verdict_may_have_had_wrong_text(start, sidecars, tally):
    pair = start()
    damage_first_use(pair.decode, "left")  # the collector still knows that "bad" has failed
    with frozen(sidecars["kv_consumer"].process):
        pair.add("left", PROMPT, 300)
        pair.until(lambda: len(pair.decode.texts.get("left", ())) > 2)
        pair.decode.scheduler.finish_requests("left", RequestStatus.FINISHED_ABORTED)
    pair.until(lambda: not pair.decode.scheduler.requests)
    assert tally.incident(kind="known_bad")["outcome"] == tally.incident(check="verify")["outcome"] == "wrong"


def test_whoever_hits_an_unchecked_transfers_blocks_shares_its_verdict(start, sidecars):
    pair = start()
    damage_first_use(pair.decode, "bad")
    with frozen(sidecars["kv_producer"].process):  # so the decode side has no seal, and reads the hit first
        pair.add("bad", PROMPT)
        until_it_has_run(pair.decode, pair.step, "bad")
        pair.decode.add("hit", [*PROMPT, 9], 4, **NOT_STREAMED)
        until_it_has_run(pair.decode, pair.step, "hit")
    pair.drain()
    assert (is_failed(pair.decode, "bad"), pair.decode.texts["hit"]) == (True, right_text([*PROMPT, 9], 4))


@either_scheduler
def test_a_prefix_that_has_changed_on_the_prefill_side_is_stopped_by_the_decode_side(
    start, sidecars, tally, overlap
):
    pair = start(overlap=overlap)
    pair.prefill.add("first", PROMPT, 1)
    pair.drain()
    damage_first_use(pair.prefill, "hit")
    with frozen(sidecars["kv_producer"].process):
        pair.add("hit", PROMPT, **NOT_STREAMED)
        until_it_has_run(pair.decode, pair.step, "hit")
    pair.drain()
    assert pair.decode.texts["hit"] == right_text(PROMPT, 4)
    assert tally.incident(kind="late_write")["agent"]["role"] == "prefill"
    assert pair.text("next", [*PROMPT, 5]) == right_text([*PROMPT, 5], 4)


def test_a_source_that_changed_after_its_seal_gets_the_blame(start, tally):
    pair = start()
    pair.prefill.add("a", PROMPT, 1, {"do_remote_decode": True})
    pair.until(lambda: "a" in pair.prefill.finished and pair.prefill.guard.is_idle())
    pair.prefill.values[1, pair.prefill.scheduler.kv_cache_manager.get_block_ids("a")[0][1]] = 77
    pair.decode.add("a", PROMPT, 4, pair.prefill.finished["a"].kv_transfer_params, **NOT_STREAMED)
    pair.drain()
    assert pair.decode.texts["a"] == right_text(PROMPT, 4)
    eventually(lambda: pair.prefill.take_more_steps() or tally.incidents(check="verify", blame="sender"))


@pytest.mark.parametrize(("policy", "ends_well"), [("observe", True), ("fail", False)])
def test_the_other_policies_hold_too(start, sidecars, tally, policy, ends_well):
    pair = start(policy)
    damage_first_use(pair.decode, "bad")
    with frozen(sidecars["kv_consumer"].process):
        pair.add("bad", PROMPT, **NOT_STREAMED)
        until_it_has_run(pair.decode, pair.step, "bad")
    pair.drain()
    assert (is_failed(pair.decode, "bad"), len(pair.decode.texts["bad"])) == (not ends_well, 4 * ends_well)
    assert tally.incident(check="verify")


def test_a_frozen_sidecar_delays_one_request_by_its_timeout_and_later_ones_not_at_all(start, sidecars, tally):
    pair = start(roles=["kv_consumer"], check_timeout=3)
    with frozen(sidecars["kv_consumer"].process):
        assert pair.text("first", PROMPT) == right_text(PROMPT, 4)
        pair.add("later", prompt := PROMPT[::-1])
        pair.until(
            lambda: (
                "later" in pair.decode.finished
                or (pair.decode.texts.get("later") and pair.decode.status("later") != "RUNNING")
            )
        )
        assert pair.decode.texts["later"] == right_text(prompt, 4), "its last token has left in its own step"
    for reason in ("timeout", "peer_lost"):
        tally.expect(1, "unverified", check="verify", reason=reason)
    eventually(lambda: pair.decode.guard._checker.link.is_up)
    pair.text("afterwards", PROMPT[1:])
    tally.expect(1, "checks", check="verify", status="ok")


@either_scheduler
def test_churn_with_aborts_and_preemptions_raises_no_alarm_and_leaves_nothing(start, tally, overlap):
    pair, names = start(overlap=overlap), [f"r{number}" for number in range(160)]
    pair.churn(names[:80], random.Random(1))
    pair.decode.churn(names[80:], random.Random(2))
    pair.drain()
    tally.none("findings")
    assert pair.decode.preemptions
    assert tally.count("checks", check="verify", status="ok") > 50
    assert tally.count("checks", check="kept_digest", status="ok") > 20

    def remembered():
        guards = [own for each in (pair.prefill, pair.decode) for own in (each.guard, each.scheduler.kvguard)]
        for guard in guards[::2]:
            guard._checker._rechecks.clear()  # which are the latest few
        return leftovers(*guards, request_ids=names)

    assert after_more_steps(remembered, pair.prefill, pair.decode) == []


@either_scheduler
@pytest.mark.parametrize("length", [4 * BLOCK, 150], ids=["whole blocks", "and a rest"])
@pytest.mark.parametrize("transfer", [OFFLOADING, UNHEARD_OF], ids=["asynchronous", "synchronous"])
def test_a_load_from_a_store_is_checked_while_its_request_runs(
    template, sidecars, stack, tally, monkeypatch, transfer, length, overlap
):
    monkeypatch.setattr(protocols, "_PACKAGES", ("tests", *protocols._PACKAGES))
    monkeypatch.setattr(protocols, "_store", lambda base, name, *_: Store(name, is_shared=False))
    for name, value in attached(KVGUARD_SIDECAR=sidecars["kv_consumer"].notices, KVGUARD_CHECK_TIMEOUT="100"):
        monkeypatch.setenv(name, value)
    connectors.entries.clear()
    engine, prompt = stack.enter_context(closing(Engine(template, transfer, overlap))), PROMPT[:length]
    stack.callback(engine.guard.sleep)
    engine.add("stored", prompt, 4)
    engine.drain()
    engine.rounding = lambda: 1  # so the last token's KV is not quite what was loaded
    damage_first_use(engine, "bad")
    for name in ("healthy", "bad"):
        assert engine.scheduler.reset_prefix_cache()
        with frozen(sidecars["kv_consumer"].process):
            engine.add(name, prompt, 4, **NOT_STREAMED)
            until_it_has_run(engine, engine.step, name)
        engine.drain()
        assert engine.texts[name] == right_text(prompt, 4)
    tally.expect(1, "checks", check="store_load", status="ok")
    assert tally.incident()["kind"] == "bad_reload"
