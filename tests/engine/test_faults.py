"""The faults that arise inside the forward pass: the check, the place and the blame."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from kvguard import LogitsGuard, TokenFlags
from kvguard.agents.forward import ForwardChecker
from kvguard.check_types import CheckType
from kvguard.testing import find_leaks, spoiled
from tests.servers import eventually

SPANS = {"a": range(3), "b": range(50, 52)}
OWNERS = [*"aaabb", None]
FAILS = SimpleNamespace(action=lambda _: "fail", is_explained=lambda _: False)


class Model(nn.Module):
    def __init__(self, mix=lambda x: x):
        super().__init__()
        self.embed, self.before, self.after, self.head = (
            nn.Linear(4, 4),
            nn.RMSNorm(4),
            nn.RMSNorm(4),
            nn.Linear(4, 9),
        )
        self.mix, self.flags = mix, TokenFlags(8)
        self.flags.attach(self)

    def forward(self):
        return self.head(self.after(self.mix(self.before(self.embed(torch.ones(6, 4))))))[[2, 4]]


def by_one_scale(x):
    scale = x.abs().max() / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def by_a_mask(x):
    return x + x.roll(1, 0) * torch.tensor([0.0, 1, 1, 0, 1, 0])[:, None]


@pytest.fixture
def checker(collector):
    return ForwardChecker((CheckType.FORWARD, CheckType.LOGITS))


def places(collector):
    return {
        each["request_id"]: (each["layer"], each["token"], each["blame"]) for each in collector.incidents()
    }


def test_nan_in_padding_is_no_alarm_until_it_enters_a_shared_scale(checker, collector):
    for mix, flagged in ((torch.neg, []), (by_one_scale, ["a", "b"])):
        with spoiled((model := Model(mix)).embed, 5):
            model()
        assert checker.forward(model.flags.collect(5), SPANS, 0, FAILS) == flagged
    eventually(lambda: places(collector) == {"a": ("after", 0, "worker"), "b": ("after", 50, "worker")})
    eventually(lambda: collector.total("kvguard_findings_total", check="forward", kind="non_finite") == 2)
    assert collector.total("kvguard_checks_total", check="forward", status="ok") == 1
    assert collector.total("kvguard_padding_flags_total") == 2


def test_a_neighbours_nan_through_a_mask_shows_one_checkpoint_later_and_in_isolation(checker, collector):
    with spoiled((model := Model(by_a_mask)).embed, 2):
        model()
    checker.forward(model.flags.collect(5), SPANS, 0, FAILS)
    eventually(lambda: places(collector) == {"a": ("before", 2, "worker"), "b": ("after", 50, "worker")})
    assert find_leaks(by_a_mask, torch.ones(6, 4), OWNERS, modes=["eager"])[0][:3] == ("a", ["b"], "nan")


def test_nan_logits_are_one_finding_of_their_request_however_many_steps_have_them(checker, collector):
    model, guard = Model(), LogitsGuard()
    for _ in range(3):
        with spoiled(model.head, 4):
            guard.audit(logits := model())
        assert checker.logits(guard.reasons(), list(SPANS), 0, FAILS) == ["b"]
    assert (model.flags.collect(5), bool(logits.isfinite().all())) == ([], True)
    checker.logits({}, [], 0, FAILS)
    eventually(lambda: collector.total("kvguard_checks_total", check="logits", status="ok"))
    (found,) = collector.incidents()
    told = [found[name] for name in ("check", "kind", "blame", "request_id", "action")]
    assert told == ["logits", "non_finite", "worker", "b", "fail"]


def test_a_step_is_not_ok_while_a_checkpoint_is_silent(checker, collector):
    checker.forward(Model().flags.collect(5), SPANS, 0, FAILS)
    eventually(lambda: collector.total("kvguard_unverified_total", check="forward", reason="not_covered"))
    assert collector.total("kvguard_checks_total", status="ok") == 0
