"""Loads from a store on the small engine, and the digests that outlive a process."""

import random
import threading
from functools import partial

import pytest
import torch

from benchmarks.campaigns.healthy import round_otherwise
from kvguard.agents.health import stored_digests
from kvguard.agents.health.stored_digests import DigestRecord, StoredDigests
from kvguard.agents.work_queue import drain_all
from kvguard.integrations.common import stores
from kvguard.integrations.common.stores import Store, StorePlan
from tests.integrations.leftovers import leftovers
from tests.integrations.pair import right_text, text_of
from tests.integrations.small_engine import BLOCK, Engine, content_keys

PROMPT, OTHER = list(range(1, 4 * BLOCK + 5)), list(range(200, 200 + 4 * BLOCK + 5))
RIGHT, KEYS = right_text(PROMPT, 4), content_keys(PROMPT)
HOST, REMOTE = Store("host", is_shared=False), Store("remote")

pytestmark = pytest.mark.usefixtures("counts")


def stored(store=HOST, policy="recompute", entries=None, **settings):
    engine = Engine(store=store, entries=entries, policy=policy, **settings)
    for prompt in (PROMPT, OTHER):
        text_of(engine, "first", prompt)
    return engine


def load(engine, request_id="load", prompt=PROMPT):
    engine.blocks.evict(set(range(engine.blocks.num_blocks)))
    return text_of(engine, request_id, prompt)


def damage(entries, fault):
    if fault == "another prompt's":
        entries[KEYS[1]] = entries[content_keys(OTHER)[1]]
    else:
        entries[KEYS[1]][1, 3] = {"nan": torch.nan, "finite": 9000}[fault]


def rounding_otherwise(engine):
    """As another batch or another GPU does."""
    engine.after_forward = partial(round_otherwise, engine, amount=0.001)
    return engine


def test_a_healthy_load_is_ok_and_its_blocks_have_digests_for_a_later_hit(counts):
    assert load(engine := stored()) == text_of(engine, "hit", PROMPT) == RIGHT
    assert counts.by("checks", "store_load") == {"ok": 1}
    assert (counts.by("checks", "kept_digest"), counts.by("findings")) == ({"ok": 1}, {})
    assert leftovers(engine.guard, request_ids=["first", "load", "hit"]) == []


@pytest.mark.parametrize("policy", ["observe", "recompute", "fail"])
@pytest.mark.parametrize("fault", ["nan", "finite", "another prompt's"])
def test_a_bad_entry_is_blamed_on_its_store_and_is_a_miss_from_then_on(counts, policy, fault):
    damage((engine := stored(policy=policy)).entries, fault)
    text = load(engine)
    assert (text == RIGHT, text is None) == (policy == "recompute", policy == "fail")
    (found,) = counts.incidents()
    assert (found.kind, found.blame, found.store) == (
        "non_finite" if fault == "nan" else "bad_reload",
        "store",
        "host",
    )
    assert (found.token // BLOCK, found.num_bad_blocks, counts.by("store_findings")) == (1, 1, {"host": 1})
    if policy != "observe":
        assert (load(engine, "again"), counts.by("checks", "store_load")) == (RIGHT, {"corrupt": 1})


def test_a_bad_entry_is_tried_again_after_a_long_time(counts, monkeypatch):
    monkeypatch.setattr(stores, "RETRY_SECONDS", -1)
    damage((engine := stored()).entries, "finite")
    assert load(engine) == load(engine) == RIGHT
    assert counts.by("checks", "store_load") == {"corrupt": 2}


@pytest.mark.parametrize("beside_the_data", [True, False])
def test_a_restarted_or_another_worker_checks_a_shared_store(counts, tmp_path, beside_the_data):
    store = REMOTE._replace(folder=str(tmp_path)) if beside_the_data else REMOTE
    own = {"store": store, "entries": {}, "policy": "recompute"}
    own |= {} if beside_the_data else {"store_digest_dir": str(tmp_path)}
    running = Engine(**own)
    stored(**own)
    assert load(running) == load(Engine(**own)) == RIGHT
    damage(own["entries"], "finite")
    assert load(running) == load(Engine(**own)) == RIGHT
    assert counts.by("checks", "store_load") == {"ok": 2, "unverified": 2, "corrupt": 2}


def test_kv_of_other_weights_in_a_store_is_intact_and_wrong(counts, tmp_path):
    own = {"store": REMOTE, "entries": {}, "store_digest_dir": str(tmp_path), "policy": "fail"}
    stored(weights="monday", **own)
    engine = Engine(weights="tuesday", **own)
    engine.after_forward = partial(round_otherwise, engine, amount=0.9)
    assert load(engine) == RIGHT
    assert [(each.kind, each.differs) for each in counts.incidents()] == [("config_mismatch", "weights")]


def test_an_entry_with_no_digest_is_never_ok_and_is_still_scanned(counts):
    engine = Engine(store=REMOTE, entries=stored().entries, policy="recompute")
    assert load(engine) == load(engine) == RIGHT
    assert counts.by("unverified", "store_load") == {"not_kept": 2}
    damage((engine := Engine(store=HOST, entries=engine.entries)).entries, "nan")
    assert (load(engine), counts.by("findings")) == (RIGHT, {"store_load non_finite unknown": 1})


def test_each_right_computation_of_a_block_is_ok(counts):
    engine = stored()
    first = dict(engine.entries)
    engine.entries.clear()
    load(rounding_otherwise(engine), "computed again")
    assert not torch.equal(first[KEYS[0]], engine.entries[KEYS[0]])
    load(engine)
    engine.entries.update(first)
    load(engine)
    assert counts.by("checks", "store_load") == {"ok": 2}


@pytest.mark.parametrize("loss", ["an unguarded writer", "a full disk", "a cut file", "eviction"])
def test_a_version_whose_digest_is_lost_costs_one_recomputation_and_no_alarm(
    counts, tmp_path, monkeypatch, loss
):
    monkeypatch.setattr(StorePlan, "capacity", lambda *_: 1024)
    own = {"store": REMOTE._replace(folder=str(tmp_path)), "entries": {}, "policy": "fail"}
    with monkeypatch.context() as patch:
        if loss == "a full disk":
            patch.setattr(stored_digests._Folder, "write", lambda *_: open(tmp_path / "no/room", "w"))  # noqa: SIM115
        load(writer := rounding_otherwise(Engine(**own | ({"store": HOST} if "unguarded" in loss else {}))))
    for file in tmp_path.rglob("*.digests") if loss == "a cut file" else ():
        file.write_bytes(file.read_bytes()[:20])
    for _ in range(3) if loss == "eviction" else ():
        writer.guard.blocks.stored.add(records(1000, random.Random(0)))
        drain_all(60)
    theirs = dict(own["entries"])
    own["entries"].clear()
    load(engine := Engine(**own), "computes its own")
    own["entries"].update(theirs)
    assert [load(engine), load(engine), engine.restarts, counts.incidents()] == [RIGHT, RIGHT, 1, []]
    assert counts.by("checks", "store_load") == {"unverified": 1, "ok": 1}


def test_digests_that_a_full_disk_refused_are_saved_once_it_has_room(tmp_path, monkeypatch):
    writer = stored_digests.StoredDigests(64, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(stored_digests._Folder, "write", lambda *_: open(tmp_path / "no/room", "w"))  # noqa: SIM115
        writer.add([(1, 11, 5)])
        drain_all(60)
    writer.add([(2, 22, 5)])
    reader = stored_digests.StoredDigests(64, tmp_path)
    drain_all(60)
    assert set(reader.find([1, 2])) == {1, 2}


def test_a_service_needs_no_folder_for_its_damage_to_be_found_after_a_restart(counts):
    damage(entries := stored(REMOTE).entries, "finite")
    assert load(Engine(store=REMOTE, entries=entries)) == RIGHT
    assert counts.by("findings") == {"store_load bad_reload store": 1}


def test_a_block_with_no_digest_hides_nothing_in_the_others(counts):
    text_of(engine := Engine(store=HOST), "short", PROMPT[: 2 * BLOCK + 1])
    engine.entries.update(stored().entries)
    damage(engine.entries, "finite")
    assert (load(engine), counts.by("findings")) == (RIGHT, {"store_load bad_reload store": 1})


def test_a_service_that_compresses_is_learnt_to_be_lossy(counts):
    engine, prompts = Engine(store=REMOTE, policy="fail"), [list(range(n, n + 40)) for n in range(1, 400, 50)]
    for prompt in prompts:
        text_of(engine, "first", prompt)
    for entry in engine.entries.values():
        entry += 0.05
    assert [load(engine, "load", each) for each in prompts] == [right_text(each, 4) for each in prompts]
    assert (counts.by("unverified", "store_load"), counts.incidents()) == (
        {"other_writer": 4, "lossy_store": 4},
        [],
    )


def test_the_table_of_digests_grows_with_the_store():
    pools = Engine().guard._cache.pools
    store = HOST._replace(size=pools[0].layout.block_bytes << 21)
    assert StorePlan([HOST]).capacity(pools) < 1 << 21 < StorePlan([store]).capacity(pools)


def test_entries_from_before_the_guard_are_no_alarm_once_it_has_computed_them_too(counts, tmp_path):
    engine = rounding_otherwise(Engine(store=REMOTE, store_digest_dir=str(tmp_path), policy="fail"))
    load(engine, "shorter than the store's chunk", PROMPT[: BLOCK + 1])
    engine.entries.update(older := stored().entries)
    assert load(engine) == RIGHT
    engine.entries.clear()
    load(engine, "missed")
    engine.entries.update(older)
    assert (load(engine), counts.incidents()) == (RIGHT, [])


def test_a_lossy_store_is_only_scanned_and_says_why(counts, caplog):
    engine = stored(HOST._replace(lossy="its codec is cachegen"), "fail")
    for entry in engine.entries.values():
        entry += 0.001
    assert (load(engine), counts.by("unverified", "store_load")) == (RIGHT, {"lossy_store": 1})
    assert "its codec is cachegen" in caplog.text
    damage(engine.entries, "nan")
    assert load(engine) is None


def test_a_strict_server_computes_what_it_cannot_verify(counts):
    engine = Engine(store=HOST, entries=stored().entries, on_unverified="recompute")
    damage(engine.entries, "finite")
    assert load(engine) == RIGHT


def records(count, rng):
    return [DigestRecord(*(rng.getrandbits(64) | 1 for _ in range(3))) for _ in range(count)]


def test_the_table_and_its_folder_are_bounded_and_keep_what_is_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_digests, "FILE_RECORDS", 100)
    table, rng = StoredDigests(1024, tmp_path), random.Random(0)
    used, unused = records(2, rng)
    table.add([used, unused])
    for _ in range(100):
        table.add(records(100, rng))
        assert table.find([used.key]) == {used.key: [used]}
        drain_all(60)
    assert not table.find([unused.key])
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) <= (1024 + 201) * 32


def test_a_damaged_or_cut_file_of_digests_loses_only_those_records(tmp_path):
    StoredDigests(1024, tmp_path).add(own := records(4, random.Random(1)))
    drain_all(60)
    (path,) = tmp_path.iterdir()
    data = bytearray(path.read_bytes()[:-5])
    data[32 + 9] ^= 1
    path.write_bytes(data)
    (tmp_path / "notes.txt").write_text("not ours")
    (reader := StoredDigests(1024, tmp_path)).catch_up()
    assert reader.find([each.key for each in own]) == {each.key: [each] for each in (own[0], own[2])}


def test_a_folder_that_hangs_holds_no_request_for_long_and_proves_nothing(counts, tmp_path, monkeypatch):
    engine, is_over = stored(REMOTE, "fail", store_digest_dir=str(tmp_path)), threading.Event()
    monkeypatch.setattr(stored_digests, "READ_SECONDS", 0.05)
    monkeypatch.setattr(stored_digests._Folder, "read_new", lambda _: is_over.wait(60) and [])
    damage(engine.entries, "finite")
    engine.blocks.evict(set(range(64)))
    engine.add("load", PROMPT, 4)
    while not engine.is_idle:
        engine.step()
    is_over.set()
    assert counts.by("unverified", "store_load") == {"other_writer": 1}


def test_a_folder_that_cannot_be_written_leaves_the_digests_in_memory(counts, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert load(stored(REMOTE, store_digest_dir=str(tmp_path / "file"))) == RIGHT
    assert counts.by("checks", "store_load") == {"ok": 1}
    assert "digests cannot be saved" in caplog.text


def under_the_wrong_key(entries):
    """A prompt that nobody has computed gets the intact blocks of another."""
    prompt = list(range(400, 400 + len(PROMPT)))
    entries.update(zip(content_keys(prompt), map(entries.get, content_keys(OTHER)), strict=True))
    return prompt


@pytest.mark.parametrize("store", [HOST, REMOTE], ids=["host", "remote"])
def test_intact_blocks_under_a_key_that_nobody_has_computed_are_a_finding(counts, store):
    engine = stored(store, entries=(entries := {}))
    prompt = under_the_wrong_key(entries)
    assert load(engine, prompt=prompt) == right_text(prompt, 4)
    (found,) = counts.incidents()
    assert (found.kind, found.differs, found.blame) == ("config_mismatch", "token_ids", "store")


def test_a_store_that_ends_with_the_server_cannot_have_a_block_that_no_step_wrote(counts):
    engine = stored(entries=(entries := {}))
    prompt = under_the_wrong_key(entries)
    entries.update({key: torch.zeros_like(entries[key]) for key in content_keys(prompt)})
    assert load(engine, prompt=prompt) == right_text(prompt, 4)
    assert [found.kind for found in counts.incidents()] == ["bad_reload"]
