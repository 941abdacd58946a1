"""What `ForwardGuard` does in a step, with a model of two norms and a greedy sampler."""

from functools import partial

import pytest
import torch
from torch import nn

from kvguard.check_types import CheckType
from kvguard.engine import TokenFlags
from kvguard.engine.library import backend_on
from kvguard.integrations.common.forward import ForwardGuard
from kvguard.integrations.common.settings import GuardSettings

SPANS = {"a": range(3), "b": range(50, 52)}


class Runner:
    """This is all that an engine writes for the checks of the forward pass."""

    device, dtype, max_tokens, max_requests, is_compiled = torch.device("cpu"), torch.float32, 8, 4, False
    mode, samples, shards_sampling, has_logits, on_nan = None, True, False, True, {}

    def __init__(self, **settings):
        self.model = nn.Sequential(nn.RMSNorm(4), nn.RMSNorm(4))
        self.guard = ForwardGuard(self, GuardSettings(token_flags=True, **settings))
        self.guard.model_loaded()

    def not_covered(self, check):
        return self.mode if check is CheckType.FORWARD else None

    def prepare_model(self, flagged_norm):
        return self.model, 0

    def wrap_samplers(self, around):
        self.sample = around if self.samples else lambda sample, *_: sample()
        return self.samples

    def first_ids(self, sampler_output):
        return sampler_output

    def step(self, bad_token=None, bad_row=None, tokens=5, ends=None):
        x, logits = torch.ones(tokens, 4), torch.zeros(2 if ends is None else ends[-1], 9)
        for tensor, row in ((x, bad_token), (logits, bad_row)):
            tensor[[] if row is None else row] = torch.nan
        self.guard.before_forward(5, self.on_nan.get)
        self.model(x)
        self.guard.after_forward(5, lambda: lambda: SPANS)
        self.sample(lambda: logits.nan_to_num().argmax(1), logits, list(SPANS), ends and torch.tensor(ends))
        self.logits, read = logits, self.guard.end_step()
        return read and {each.request_id: each.action for each in read()}


def warm(kind=Runner, **settings):
    (runner := kind(**settings)).step()
    runner.guard.warmed_up()
    return runner


def test_the_warm_up_has_no_verdict_and_a_healthy_step_is_ok(counts):
    assert Runner().step(bad_token=0) is None
    assert (warm().step(), counts.by("checks")) == ({}, {"forward ok": 1, "logits ok": 1})


@pytest.mark.parametrize(
    ("policy", "on_nan", "action"),
    [
        ("observe", {}, "continue"),
        ("recompute", {"a": "fail"}, "recompute"),
        ("recompute", {"b": "fail"}, "fail"),
    ],
)
def test_a_flagged_request_is_placed_and_its_incident_says_what_becomes_of_it(counts, policy, on_nan, action):
    (runner := warm(policy=policy)).on_nan = on_nan
    assert runner.step(bad_token=4) == {"b": action}
    (found,) = counts.incidents()
    assert (found.request_id, found.layer, found.token, found.action) == ("b", "0", 51, action)


def test_nan_from_kv_that_was_found_corrupt_is_no_second_finding_until_the_request_begins_again(counts):
    (runner := warm()).guard.explained("b")
    assert (runner.step(bad_row=1), counts.incidents()) == ({"b": "recompute"}, [])
    runner.guard.began_again(["b"])
    assert (runner.step(bad_row=1), len(counts.incidents())) == ({"b": "recompute"}, 1)


@pytest.mark.parametrize("kernel", [lambda *_: None, lambda *_: 1 / 0], ids=["wrong", "raises"])
def test_a_kernel_that_fails_its_self_test_is_replaced_by_plain_torch(counts, monkeypatch, kernel):
    monkeypatch.setattr(backend_on(Runner.device), "audit_logits", kernel)
    assert (runner := warm()).step(bad_row=1) == {"b": "recompute"}
    assert runner.logits.isfinite().all()


@pytest.mark.parametrize("policy", ["observe", "fail"])
def test_a_bad_row_of_a_speculative_step_flags_its_request_and_is_sanitised_unless_observed(counts, policy):
    runner = warm(policy=policy)
    runner.first_ids = lambda ids: ids[[0, 3]]
    assert runner.step(bad_row=2, ends=[3, 4]) == {"a": policy.replace("observe", "continue")}
    assert bool(runner.logits.isfinite().all()) == (policy == "fail")
    assert counts.by("findings") == {"logits non_finite worker": 1}


def test_a_steps_flags_outlast_the_next_step_and_reach_no_later_one(counts):
    runner, reads = warm(), []
    for step in range(70):
        (logits := torch.zeros(2, 9))[1] = torch.nan if step == 3 else 0
        runner.guard.before_forward(2, runner.on_nan.get)
        runner.sample(partial(logits.argmax, 1), logits, list(SPANS), None)
        reads.append(runner.guard.end_step())
        if step:
            assert [each.request_id for each in reads[step - 1]()] == (["b"] if step == 4 else [])


def test_a_rank_that_has_only_some_of_the_tokens_names_no_request(counts):
    assert warm().step(bad_token=0, tokens=3) == {}
    assert counts.by("unverified") == {"forward not_covered": 1}


def test_a_mode_that_is_not_covered_is_unverified_and_a_rank_that_does_not_sample_is_not(counts):
    assert (
        warm(type("Other", (Runner,), {"mode": "micro-batching", "samples": False})).step(bad_token=0) == {}
    )
    assert (counts.by("checks"), counts.by("unverified")) == (
        {"forward unverified": 1},
        {"forward not_covered": 1},
    )


def test_a_failure_of_the_flags_is_unverified_and_leaves_the_logits_guard_on(counts, monkeypatch):
    running = warm(policy="fail")
    with monkeypatch.context() as patch:
        patch.setattr(TokenFlags, "collect_async", lambda *_: 1 / 0)
        assert running.step(bad_row=1) == {"b": "fail"}
    monkeypatch.setattr(TokenFlags, "attach", lambda *_: 1 / 0)
    assert warm(policy="fail").step(bad_row=0) == {"a": "fail"}
    assert counts.by("unverified") == {"forward internal_error": 2}


def test_a_rank_that_samples_for_no_request_of_a_step_counts_nothing_for_it(counts):
    runner = warm()
    runner.shards_sampling, runner.sample = True, lambda *_: None
    assert (runner.step(), counts.by("checks")) == ({}, {"forward ok": 1})
