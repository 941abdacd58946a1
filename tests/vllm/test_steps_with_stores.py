"""Stores, prefix hits and waiting requests on vLLM's schedulers, stepped by hand."""

import random
from contextlib import ExitStack, closing
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch

from kvguard.agents.execution import background
from kvguard.integrations.common.stores import Store
from kvguard.integrations.vllm import protocols
from kvguard.integrations.vllm.tracked import TrackedRequest
from tests.integrations.leftovers import leftovers
from tests.tally import Tally
from tests.vllm import connectors, on_cpu
from tests.vllm.rig import Engine, Pair, after_more_steps, right_text
from tests.vllm.servers import connector
from tests.vllm.test_steps import PROMPT, either_scheduler, prefilled

RIGHT = right_text(PROMPT, 6)
UNHEARD_OF = connector("UnheardOfConnector") | {"kv_connector_module_path": connectors.__name__}
OFFLOADING = connector("OffloadingConnector", cpu_bytes_to_use=32 << 20)


@pytest.fixture
def tally(collector):
    return Tally(collector)


@pytest.fixture
def start(template, sweep_clock, tally, monkeypatch):
    def start(transfer, policy="recompute", overlap=False):
        monkeypatch.setenv("KVGUARD_ATTACH", "true")
        monkeypatch.setenv("KVGUARD_POLICY", policy)
        return stack.enter_context(closing(Engine(template, transfer, overlap)))

    connectors.entries.clear()
    connectors.misses.clear()
    on_cpu.host_tiers.clear()
    with ExitStack() as stack:
        yield start


@pytest.fixture
def _as_a_store(monkeypatch):
    """No synchronous store of vLLM's runs without a real forward pass."""
    monkeypatch.setattr(protocols, "_PACKAGES", ("tests", *protocols._PACKAGES))
    monkeypatch.setattr(protocols, "_store", lambda base, name, *_: Store(name, is_shared=False))


def run(engine, cold=True, **prompts):
    if cold:
        assert engine.scheduler.reset_prefix_cache()
    for name, prompt in prompts.items():
        engine.add(name, prompt, 6)
    engine.drain()
    return [
        None if engine.finished[name].finish_reason.name == "ERROR" else engine.texts[name]
        for name in prompts
    ]


def spoil_entry(value):
    list(connectors.entries.values())[1][2].fill_(value)


@either_scheduler
@pytest.mark.parametrize("policy", ["recompute", "fail"])
@pytest.mark.parametrize("value", [torch.nan, 9000])
@pytest.mark.usefixtures("_as_a_store")
def test_a_bad_synchronous_load_stops_all_who_share_it_before_a_token(start, tally, overlap, policy, value):
    engine = start(UNHEARD_OF, policy, overlap)
    assert run(engine, first=PROMPT) == run(engine, healthy=PROMPT) == [RIGHT]
    spoil_entry(value)
    texts = run(engine, loads=PROMPT, shares=PROMPT, neighbour=PROMPT[::-1])
    assert texts == [*[RIGHT if policy == "recompute" else None] * 2, right_text(PROMPT[::-1], 6)]
    assert policy == "recompute" or engine.texts["loads"] == engine.texts["shares"] == []
    assert run(engine, later=PROMPT) == [RIGHT]
    assert tally.incident(check="store_load")["blame"] == "store"
    tally.expect(2, "checks", check="store_load")
    for first in range(200, 200 + engine.num_blocks // 4):  # which uses every block again
        assert run(engine, **{f"other {first}": (other := [first, *PROMPT])}) == [right_text(other, 6)]
    tally.none("findings", check="recycle")


@either_scheduler
def test_an_unknown_connector_is_scanned_and_says_no_seal(start, tally, overlap):
    engine = start(UNHEARD_OF, "recompute", overlap)
    assert run(engine, first=PROMPT) == run(engine, healthy=PROMPT) == [RIGHT]
    tally.expect(1, "unverified", check="verify", reason="no_seal")
    spoil_entry(torch.nan)
    assert run(engine, bad=PROMPT) == [RIGHT]
    assert tally.incident(check="verify")["blame"] == "unknown"


@pytest.mark.usefixtures("_as_a_store")
def test_a_load_that_the_store_itself_fails_is_vllms_to_handle_and_no_alarm(start, tally):
    engine = start(UNHEARD_OF | {"kv_load_failure_policy": "recompute"}, "fail")
    run(engine, first=PROMPT)
    connectors.entries[list(connectors.entries)[1]] = None
    assert run(engine, fails=PROMPT) == run(engine, cold=False, hits=PROMPT) == [RIGHT]
    tally.expect(1, "unverified", check="store_load", reason="transfer_failed")
    tally.none("findings")


@either_scheduler
def test_a_bad_prefix_hit_fails_a_request_that_was_already_decoding_from_it(start, tally, overlap):
    engine = start(OFFLOADING, "recompute", overlap)
    engine.add("early", PROMPT, 40)
    while len(engine.texts["early"]) < 3:
        engine.step()
    background.drain(60)  # or the block's digest may be taken of the damage
    engine.values[:, engine.scheduler.kv_cache_manager.get_block_ids("early")[0][1]] += 1
    assert run(engine, cold=False, late=PROMPT) == [RIGHT]
    assert (engine.preemptions, engine.finished["early"].finish_reason.name) == (1, "ERROR")
    assert tally.incident(kind="late_write")["action"] == "recompute"
    assert tally.incident(request_id="early", kind="known_bad")["action"] == "fail"


def test_all_who_begin_with_a_bad_block_are_stopped_even_if_it_is_evicted_before_the_verdict(start, tally):
    run(engine := start(OFFLOADING, "recompute", overlap=True), first=PROMPT)
    background.drain(60)
    for name in "ab":
        engine.add(name, PROMPT, 6)
    manager = engine.scheduler.kv_cache_manager
    block = manager.get_computed_blocks(engine.scheduler.requests["a"])[0].get_block_ids()[0][1]
    engine.values[:, block] += 1
    engine.step()
    manager.evict_blocks({block})
    engine.drain()
    assert [engine.texts[name] for name in "ab"] == [RIGHT] * 2


@either_scheduler
@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_request_that_waits_after_its_transfer_is_rechecked(template, tally, overlap, is_damaged):
    with closing(Pair(template, "recompute", overlap)) as pair:
        scheduler = pair.decode.scheduler
        pair.decode.add("a", PROMPT, 6, prefilled(pair, "a", PROMPT))
        pair.until(lambda: scheduler.finished_recving_kv_req_ids)
        budget, scheduler.max_num_scheduled_tokens = scheduler.max_num_scheduled_tokens, 0
        pair.step()
        pair.decode.values[:, scheduler.kv_cache_manager.get_block_ids("a")[0][-1], :, 0] *= not is_damaged
        scheduler.max_num_scheduled_tokens = budget
        pair.drain()
        assert pair.decode.texts["a"] == RIGHT
        tally.expect(1, "checks", check="recheck", status="corrupt" if is_damaged else "ok")


@either_scheduler
@pytest.mark.parametrize("store", ["offloading", "synchronous"])
def test_a_busy_engine_whose_kv_rounds_otherwise_each_time_raises_no_alarm(
    start, tally, request, overlap, store
):
    """With prefix hits, loads, preemption, aborts, and prompts that end with a block."""
    if store == "synchronous":
        request.getfixturevalue("_as_a_store")
    engine, rng = (
        start(OFFLOADING if store == "offloading" else UNHEARD_OF, "fail", overlap),
        random.Random(0),
    )
    engine.rounding = rng.random
    engine.churn(map(str, range(400)), rng)
    assert engine.preemptions
    assert tally.count("checks", check="store_load", status="ok") > 20
    assert tally.count("checks", check="kept_digest", status="ok") > 20
    tally.none("findings")
    tally.none("hook_errors")
    guards = engine.guard, engine.scheduler.kvguard.guard
    assert after_more_steps(lambda: leftovers(*guards, request_ids=engine.request_ids), engine) == []


def described(base, extra=None, **attributes):
    kind = type("Theirs", (type(base, (), {"__module__": "vllm"}),), {})
    own = kind()
    vars(own).update(attributes, _kv_transfer_config=SimpleNamespace(kv_connector_extra_config=extra or {}))
    return protocols.Protocols(own)


@pytest.mark.parametrize(
    ("settings", "is_shared", "lossy"),
    [
        ({}, False, ""),
        ({"remote_url": "lm://store:1"}, True, ""),
        ({"remote_url": "lm://store:1", "remote_serde": "cachegen"}, True, "its codec is cachegen"),
        ({"enable_blending": True}, False, "it blends"),
    ],
)
def test_lmcaches_own_configuration_says_whether_it_is_shared_or_lossy(settings, is_shared, lossy):
    from lmcache.inprocess.v1.config import LMCacheEngineConfig

    engine = SimpleNamespace(config=LMCacheEngineConfig.from_defaults(**settings))
    (store,) = described("LMCacheConnectorV1", _lmcache_engine=engine).stores
    assert (store.is_shared, store.lossy, store.chunk) == (is_shared, lossy, 256)


def test_the_offloading_connector_may_have_our_settings_among_its_own(start):
    engine = start(connector("OffloadingConnector", cpu_bytes_to_use=32 << 20, kvguard={"policy": "fail"}))
    assert engine.worker.kvguard.rank.settings.policy == "fail"


def test_dynamos_wrapper_is_guarded_once_and_loads_through_its_first_connector(start, tally, monkeypatch):
    """Its own first connector needs a GPU."""
    from kvbm.vllm_integration.connector import pd_connector

    monkeypatch.setattr(pd_connector, "DynamoConnector", connectors.UnheardOfConnector)
    # vLLM 0.36 asks for this, and the inherited method raises. Dynamo itself pins 0.31.
    groups = "get_loaded_kv_cache_group_ids_for_prefix"
    monkeypatch.setattr(pd_connector.PdConnector, groups, lambda *_: (0,), raising=False)
    nixl = connector("NixlConnector") | {"kv_buffer_device": "cpu"}
    wrapper = connector("PdConnector", connectors=[UNHEARD_OF, nixl])
    engine = start(wrapper | {"kv_connector_module_path": pd_connector.__name__})
    assert run(engine, first=PROMPT) == run(engine, loads=PROMPT) == [RIGHT]
    tally.expect(1, "unverified", check="verify", reason="no_seal")
    engine.add("sent", PROMPT[::-1], 1, {"do_remote_decode": True})
    while "sent" not in engine.finished:
        engine.step()
    assert len(engine.finished["sent"].kv_transfer_params["kvguard"]["seals"]) == 1


@pytest.fixture
def _loads_from_token_0(monkeypatch):
    """As vLLM's example connector does."""
    store = Store("store", is_shared=False, chunk=1 << 20, overwrites_hits=True)
    monkeypatch.setattr(
        protocols, "_store", lambda base, *_: store if base == UNHEARD_OF["kv_connector"] else None
    )
    monkeypatch.setattr(protocols, "_PACKAGES", ("tests", *protocols._PACKAGES))
    monkeypatch.setattr(connectors.UnheardOfConnector, "overwrites_hits", True)


@pytest.mark.usefixtures("_loads_from_token_0")
def test_a_load_over_blocks_that_the_same_step_computes_is_no_alarm(start, tally):
    engine = start(UNHEARD_OF, "fail")
    run(engine, first=PROMPT)
    engine.rounding, connectors.misses[:] = lambda: 1, ["computes"]
    assert run(engine, computes=PROMPT[:70], loads=PROMPT) == [right_text(PROMPT[:70], 6), RIGHT]
    tally.expect(1, "unverified", check="store_load", reason="other_writer")
    tally.none("findings")


@pytest.mark.usefixtures("_loads_from_token_0")
def test_a_load_does_not_write_over_blocks_that_are_sealed(start):
    engine = start(
        connector(
            "MultiConnector",
            connectors=[connector("NixlConnector") | {"kv_buffer_device": "cpu"}, UNHEARD_OF],
        ),
        "fail",
    )
    run(engine, first=PROMPT)
    assert engine.scheduler.reset_prefix_cache()
    engine.rounding, connectors.misses[:] = lambda: 1, ["sealed"]
    engine.add("sealed", PROMPT[:70], 1, {"do_remote_decode": True})
    while "sealed" not in engine.finished:
        engine.step()
    (held,) = engine.finished["sealed"].kv_transfer_params["remote_block_ids"]
    before = engine.cache[:, held].clone()
    engine.add("loads", PROMPT, 6)
    while "loads" not in engine.finished:
        engine.step()
    assert engine.texts["loads"] == RIGHT
    assert engine.cache[:, held].equal(before)


@pytest.mark.usefixtures("_as_a_store")
def test_an_older_entry_is_no_alarm_after_a_request_that_did_not_look_in_the_store(start, tally):
    earlier = start(UNHEARD_OF)
    run(earlier, stored=PROMPT)
    engine = start(UNHEARD_OF, "fail")
    engine.rounding, connectors.misses[:] = lambda: 1, ["scores"]
    engine.add("scores", PROMPT, 1, skip_reading_prefix_cache=True)
    engine.drain()
    assert run(engine, loads=PROMPT) == [RIGHT]
    tally.expect(1, "unverified", check="store_load", reason="other_writer")


def test_a_request_that_is_preempted_before_the_verdict_on_its_prefix_sends_no_token(start):
    engine = start(UNHEARD_OF, "recompute", overlap=True)
    scheduler, longer = engine.scheduler, PROMPT[:64] + PROMPT[:40]
    engine.add("first", PROMPT[:65], 1)
    engine.step()
    bad = scheduler.kv_cache_manager.get_block_ids("first")[0][0]
    engine.drain()
    background.drain(60)
    connectors.entries.clear()
    engine.values[:, bad] += 1
    engine.add("checks", PROMPT[:70], 6)
    engine.add("preempted", longer, 6)
    engine.step()
    connectors.misses[:] = ["checks", "preempted"]
    scheduler._preempt_request(scheduler.running.pop(), 0)
    budget, scheduler.max_num_scheduled_tokens = scheduler.max_num_scheduled_tokens, 0
    engine.step()
    scheduler.max_num_scheduled_tokens = budget
    engine.drain()
    assert engine.texts["preempted"] == right_text(longer, 6)


@pytest.mark.usefixtures("_as_a_store")
def test_a_connector_hears_of_a_restart_before_the_request_is_admitted_again(start, monkeypatch):
    """Some of vLLM 0.32's connectors assert that."""
    engine, steps = start(UNHEARD_OF), []
    run(engine, first=PROMPT)
    spoil_entry(9000)
    build = engine.connector.build_connector_meta
    monkeypatch.setattr(
        engine.connector, "build_connector_meta", lambda step: steps.append(step) or build(step)
    )
    assert run(engine, loads=PROMPT) == [RIGHT]
    assert [list(step.num_scheduled_tokens) for step in steps if step.preempted_req_ids] == [[]]


@pytest.mark.parametrize("is_damaged", [False, True])
@pytest.mark.usefixtures("_as_a_store")
def test_digests_of_version_1_still_verify(start, tally, monkeypatch, is_damaged):
    """Their keys are vLLM's hashes alone."""
    engine = start(UNHEARD_OF)
    with monkeypatch.context() as earlier:
        earlier.setattr(TrackedRequest, "content_keys", TrackedRequest.engine_keys)
        run(engine, first=PROMPT)
    if is_damaged:
        spoil_entry(9000)
    assert run(engine, loads=PROMPT) == [RIGHT]
    tally.expect(1, "checks", check="store_load", status="corrupt" if is_damaged else "ok")


@pytest.mark.parametrize(("dp_size", "rechecks"), [(1, 0), (2, 1)])
def test_a_transfer_is_rechecked_if_a_dummy_step_may_have_followed_it(template, tally, dp_size, rechecks):
    with closing(Pair(template)) as pair:
        pair.decode.scheduler.kvguard.guard._has_dummy_steps = dp_size > 1
        assert pair.text("a", PROMPT, 6) == RIGHT
        tally.expect(1, "checks", check="verify", status="ok")
        assert tally.count("checks", check="recheck") == rechecks


@pytest.mark.parametrize(
    "target",
    [
        "kvbm.vllm_integration.connector.dynamo_connector:DynamoConnector",
        "vllm.distributed.kv_transfer.kv_connector.v1.flexkv_connector:FlexKVConnectorV1",
        "vllm.distributed.kv_transfer.kv_connector.v1.hf3fs.hf3fs_connector:HF3FSKVConnector",
    ],
)
def test_the_stores_that_need_a_gpu_are_known_as_stores(target):
    kind = resolve_name(target)
    assert [store.name for store in protocols.Protocols(kind.__new__(kind)).stores] == [kind.__name__]


@either_scheduler
def test_a_store_that_cannot_fail_a_load_has_its_request_preempted_instead(
    start, tally, overlap, monkeypatch
):
    monkeypatch.setattr(protocols, "_store", lambda *_: Store("KVBM", is_shared=False, can_fail_loads=False))
    engine = start(OFFLOADING, overlap=overlap)
    monkeypatch.setattr(engine.scheduler, "_handle_failed_recving", None)
    run(engine, first=PROMPT)
    on_cpu.host_tiers[-1][:, 2] = 70
    assert run(engine, loads=PROMPT) == [RIGHT]
    assert (tally.incident()["blame"], engine.preemptions) == ("store", 1)
