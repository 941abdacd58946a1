"""What an operator changes while a server runs."""

import random

import pytest

from kvguard.integrations.common import controls
from kvguard.integrations.common.controls import Controls, parse_controls
from kvguard.integrations.common.stores import Store
from tests.integrations.pair import Pair, right_text, text_of
from tests.integrations.small_engine import Engine
from tests.integrations.test_guard import OTHER, PROMPT, damaging
from tests.integrations.test_stores import load, rounding_otherwise
from tests.servers import eventually

pytestmark = pytest.mark.usefixtures("counts")


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("KVGUARD_CONTROL_FILE", str(path := tmp_path / "controls"))
    return path


def change(file, text, *engines):
    file.write_text(text)
    for engine in engines:
        engine.control_file.read()


def state(counts):
    series = counts._counters.series()
    names = "enabled", "checked_share", "control_file_invalid"
    (policy,) = (labels[0] for labels, value in series["kvguard_policy"] if value)
    return policy, *(series[f"kvguard_{name}"][0][1] for name in names)


@pytest.mark.parametrize(
    "text",
    [
        "policy: recompute\nshare: 0.5\n",
        "Policy=RECOMPUTE\r\n\r\n  share = .5  # of all\r\n",
        "# tonight\nKVGUARD_POLICY=\"recompute\"\nKVGUARD_SHARE='0.5'\nenabled:",
    ],
)
def test_a_file_as_people_type_it_gives_the_same(text):
    assert parse_controls(text, Controls()) == Controls(policy="recompute", share=0.5)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("polcy: fail", "did you mean policy"),
        ("policy: drop", "unknown policy 'drop'"),
        ("share: 50", "share: .*less than or equal to 1"),
        ("share: nan", "share"),
        ("enabled: maybe", "enabled: .*boolean"),
        ("policy: fail\nPolicy: observe", "'policy' is given twice"),
        ("policy: fail\noff", "line 2"),
        ("[kvguard]\npolicy: fail", "heading"),
        ("[controls]\npolicy: fail", "heading"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(text, problem):
    with pytest.raises(ValueError, match=problem):
        parse_controls(text, Controls())


def test_the_file_is_watched_and_one_that_is_bad_or_gone_changes_nothing(counts, file, monkeypatch, caplog):
    monkeypatch.setattr(controls, "POLL_SECONDS", 0.01)
    engine = Engine(policy="fail")
    assert state(counts) == ("fail", 1, 1, 0)
    for text, expected in (
        ("\ufeffenabled: off\nshare: 0.25", ("fail", 0, 0.25, 0)),
        ("?", ("fail", 0, 0.25, 1)),
        ("policy: recompute", ("recompute", 1, 1, 0)),
    ):
        file.with_name("new").write_text(text)
        file.with_name("new").replace(file)
        eventually(lambda: state(counts) == expected)  # noqa: B023
    assert "cannot be used, and nothing changes: line 1" in caplog.text
    file.unlink()
    eventually(lambda: state(counts) == ("recompute", 1, 1, 1))
    assert engine.control_file.current.policy == "recompute"


def test_the_policy_changes_with_no_restart(counts, file):
    pair = Pair("observe")
    for policy, text in (("fail", None), ("recompute", right_text(PROMPT, 4))):
        change(file, f"policy: {policy}", pair.prefill, pair.decode)
        pair.decode.after_transfer = damaging(pair.decode, policy, 9000)
        assert pair.text(policy, PROMPT) == text


def test_what_was_only_observed_leaves_the_prefix_cache_with_the_new_policy(file):
    text_of(engine := Engine(policy="observe"), "first", PROMPT)
    engine.cache[0, engine.blocks.match(PROMPT)[0]] += 9
    assert text_of(engine, "observed", PROMPT) != right_text(PROMPT, 4)
    change(file, "policy: recompute", engine)
    assert text_of(engine, "after", PROMPT) == right_text(PROMPT, 4)


def test_with_checks_off_nothing_is_read_and_turning_them_on_raises_no_alarm(counts, file):
    pair, rng = Pair("fail", on_unverified="fail", num_blocks=48), random.Random(0)
    pair.churn([f"on-{n}" for n in range(20)], rng)
    change(file, "enabled: false", pair.prefill, pair.decode)
    before = counts.by("scanned_bytes")
    pair.churn([f"off-{n}" for n in range(20)], rng)
    assert counts.by("scanned_bytes") == before
    assert counts.by("unverified", "verify").keys() == {"turned_off"}
    change(file, "", pair.prefill, pair.decode)
    pair.churn([f"again-{n}" for n in range(20)], rng)
    assert (counts.by("findings"), counts.by("scanned_bytes") != before) == ({}, True)


def test_what_a_store_took_while_checks_were_off_is_no_alarm(counts, file):
    load(engine := Engine(store=Store("host", is_shared=False), policy="fail"))
    engine.entries.clear()
    change(file, "enabled: false", engine)
    load(rounding_otherwise(engine))
    change(file, "", engine)
    assert load(engine) is not None
    assert counts.by("unverified", "store_load") == {"other_writer": 1}


def test_both_sides_check_the_same_share_of_requests(counts):
    random.seed(0)
    pair = Pair("fail", on_unverified="fail", share=0.25)
    for number in range(60):
        assert pair.text(str(number), [number + 1, *OTHER]) is not None
    checked = counts.by("checks", "verify")["ok"]
    assert 5 < checked < 25
    assert (
        counts.by("unverified", "seal") == counts.by("unverified", "verify") == {"not_sampled": 60 - checked}
    )


def test_a_yaml_document_may_begin_with_its_marker():
    assert parse_controls("---\npolicy: fail\n", Controls()) == Controls(policy="fail")
