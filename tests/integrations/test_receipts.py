"""A scheduler's accounts, and the salts that mark a drill."""

import time

import msgspec
import pytest

from kvguard.drill_salts import VALID_SECONDS, UsedSalts, is_drill_salt, new_drill_salt
from kvguard.events.metrics import PROMPT_TOKENS
from kvguard.events.receipts import Receipt
from kvguard.integrations.common.controls import Controls, parse_controls
from kvguard.integrations.common.receipts import NOTHING_TO_READ, ReadBy, Receipts
from kvguard.integrations.common.request import Decision

SECRET = "Sixteen-Or-More-Letters"


class Books:
    """Stands for the reporter of a scheduler that has two ranks."""

    publishers = (None,)

    def __init__(self, computing=("ok", "ok")):
        self.tokens, self.states = {}, {}
        self.receipts = Receipts(self, num_ranks=2)
        self.receipts.take(("", "computed", result) for result in computing)

    def count(self, metric, labels, amount):
        assert metric is PROMPT_TOKENS
        if amount:
            self.tokens[labels] = self.tokens.get(labels, 0) + amount

    def receipt(self, line):
        receipt = msgspec.json.decode(line, type=Receipt)
        self.states[receipt.request_id] = receipt.state, receipt.detail

    def hit(self, request_id, *results):
        self.receipts.admitted(request_id, {"prefix_cache": 64, "computed": 6}, True)
        self.receipts.take((request_id, "prefix_cache", result) for result in results)

    def end(self, request_id, is_served=True):
        self.receipts.finished(request_id, is_served)
        return self.states.get(request_id)


@pytest.mark.parametrize(
    ("results", "state", "status"),
    [
        (["ok", "ok"], ("intact", ""), "ok"),
        (["ok"], ("unchecked", "no_result"), "unverified"),
        ([], ("unchecked", "no_result"), "unverified"),
        (["ok", "timeout"], ("unchecked", "timeout"), "unverified"),
        (["timeout", "corrupt"], ("hurt", "continue"), "corrupt"),
    ],
)
def test_a_hit_is_intact_only_if_every_rank_has_said_so(results, state, status):
    (books := Books()).hit("r", *results)
    assert (books.end("r"), books.tokens["prefix_cache", status]) == (state, 64)


def test_computed_tokens_are_unchecked_if_a_rank_has_no_logits_guard():
    (books := Books(["ok", "not_covered"])).hit("r", "ok", "ok")
    assert books.end("r") == ("unchecked", "not_covered")
    assert books.tokens == {("prefix_cache", "ok"): 64, ("computed", "unverified"): 6}


@pytest.mark.parametrize(
    ("results", "state"),
    [
        (["ok", "ok"], "intact"),
        (["ok", "timeout"], "unchecked"),
        ([], "unchecked"),
        (["corrupt"], "unchecked"),
    ],
)
@pytest.mark.parametrize("own", [[NOTHING_TO_READ], ["ok", "ok"]])
def test_a_shared_hit_relies_on_its_reader_and_on_no_other_request(results, state, own):
    (books := Books()).hit("reader", *results)
    books.hit("unrelated", "corrupt")
    books.hit("sharer", ReadBy("reader"), *own)
    books.end("reader")
    assert books.end("sharer")[0] == state


def test_a_preempted_request_that_goes_on_from_an_unchecked_load_is_not_intact():
    (books := Books()).hit("r", "ok", "ok")
    books.receipts.take([("r", "store", "not_kept")])
    assert books.end("r") == ("unchecked", "not_kept")


def test_a_request_that_was_computed_again_counts_as_what_was_served():
    (books := Books()).hit("r", "corrupt", "ok")
    books.receipts.decided(Decision.corrupt("r", "recompute"))
    books.receipts.began_again("r")
    books.receipts.admitted("r", {"computed": 70}, True)
    assert (books.end("r"), books.tokens) == (("hurt", "recompute"), {("computed", "ok"): 70})


def test_a_doubt_hurts_nobody():
    (books := Books()).hit("r", "ok", "ok")
    books.receipts.decided(Decision.doubt("r", [], 0))
    assert books.end("r") == ("intact", "")


def test_a_request_that_got_no_token_counts_none_and_is_never_intact():
    (books := Books()).hit("aborted", "ok", "ok")
    books.receipts.decided(Decision.corrupt("failed", "fail"))
    assert (books.end("aborted", False), books.end("failed", False), books.tokens) == (
        None,
        ("hurt", "fail"),
        {},
    )


def test_only_a_recent_salt_with_the_control_files_secret_is_a_drill(monkeypatch):
    secret, salt = (
        parse_controls(f'drill_secret: "{SECRET}"', Controls()).drill_secret,
        new_drill_salt(SECRET),
    )
    assert is_drill_salt(salt, secret)
    others = (
        None,
        7,
        "",
        salt[:-1],
        salt.replace("-1", "-2", 1),
        new_drill_salt("another-secret-of-some-length"),
    )
    assert not any(is_drill_salt(other, secret) for other in others)
    assert not is_drill_salt(new_drill_salt(""), "")
    later = time.time() + VALID_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert not is_drill_salt(salt, secret)


def test_a_salt_damages_once():
    used = UsedSalts()
    assert [used.use(salt) for salt in "aba"] == [True, True, False]


def test_a_short_secret_is_refused_and_no_secret_is_shown():
    with pytest.raises(ValueError, match=r"drill_secret.*at least 16") as refusal:
        parse_controls("drill_secret: hunter2", Controls())
    controls = parse_controls(f"drill_secret: {SECRET}", Controls())
    assert "hunter2" not in str(refusal.value)
    assert SECRET.lower() not in f"{controls} {controls!r}"
    with pytest.raises(ValueError, match="a long name cannot be set here"):
        parse_controls(f"drill_secret:\n{SECRET}==", Controls())
