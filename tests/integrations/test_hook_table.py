"""The hook table and the patcher, on an engine of a few lines."""

import sys
from types import ModuleType

import pytest

from kvguard.integrations.common.hook_table import HookTable, UnhookableError, calls, reads, wraps
from kvguard.integrations.common.patcher import Patcher
from kvguard.integrations.common.plugin import UnguardedError

TABLE = HookTable(
    "Toy",
    ["1.0"],
    {
        "toy:Scheduler": [
            wraps("step", "batch tokens"),
            wraps("sleep", since="1.1"),
            wraps("log", required=False),
            calls("abort", "request reason="),
            *reads("running"),
        ]
    },
)


@pytest.fixture
def toy(monkeypatch):
    class Scheduler:
        def __init__(self):
            self.running, self.steps = [], 0

        def step(self, batch, tokens=1):
            self.steps += 1
            return len(batch) / tokens

        def abort(self, request, *, reason=None):
            return request, reason

    monkeypatch.setitem(sys.modules, "toy", module := ModuleType("toy"))
    module.__version__, module.Scheduler, module.errors = "1.0.3", Scheduler, []
    module.patcher = Patcher(TABLE, module.errors.append)
    return module


def test_a_row_is_required_from_its_release_on(toy):
    TABLE.check()
    toy.__version__ = "1.10.0rc1"
    with pytest.raises(UnhookableError, match=r"Toy 1.10.0rc1 .*: Scheduler.sleep is missing\. .*: 1.0"):
        TABLE.check()


@pytest.mark.parametrize("version", ["dev", "0.1.dev15+g035e54b"])
def test_a_build_with_no_release_number_is_still_checked(toy, version):
    toy.__version__ = version
    TABLE.check()
    del toy.Scheduler.abort
    with pytest.raises(UnhookableError, match="abort is missing"):
        TABLE.check()


def test_an_untested_release_that_matches_gets_one_warning(toy, caplog):
    TABLE.warn_if_untested()
    toy.__version__ = "0.9"
    TABLE.warn_if_untested()
    assert ["tested on Toy 1.0, not 0.9" in line for line in caplog.messages] == [True]


def test_a_wrapper_finds_its_values_however_they_are_given_and_can_replace_them(toy):
    seen, scheduler = [], toy.Scheduler()

    def halved(original, batch, tokens):
        seen.append((batch, tokens))
        return original(tokens=2 * tokens)

    toy.patcher.wrap(scheduler, "Scheduler.step", halved)
    assert [scheduler.step("ab"), scheduler.step("ab", 2), scheduler.step(tokens=4, batch="ab")] == [
        1,
        0.5,
        0.25,
    ]
    assert seen == [("ab", 1), ("ab", 2), ("ab", 4)]


def test_another_plugins_wrapper_that_hides_the_parameters_does_no_harm(toy):
    stock = toy.Scheduler.step
    toy.Scheduler.step = lambda self, *arguments, **options: stock(self, *arguments, **options)
    TABLE.check()
    toy.patcher.wrap(scheduler := toy.Scheduler(), "Scheduler.step", lambda original, *values: values)
    assert scheduler.step("ab", 2) == ("ab", 2)


@pytest.mark.parametrize("wrapper", [lambda *_: 1 / 0, lambda original, *_: original() / 0])
def test_the_engines_call_is_made_once_whenever_our_wrapper_fails(toy, wrapper):
    toy.patcher.wrap(scheduler := toy.Scheduler(), "Scheduler.step", wrapper)
    assert (scheduler.step("ab"), scheduler.steps, len(toy.errors)) == (2, 1, 1)


def test_only_the_engines_own_errors_and_a_refusal_to_start_pass(toy):
    def wrapper(original, batch, tokens):
        if not batch:
            raise UnguardedError
        return original()

    toy.patcher.wrap(scheduler := toy.Scheduler(), "Scheduler.step", wrapper)
    with pytest.raises(ZeroDivisionError):
        scheduler.step("ab", 0)
    with pytest.raises(UnguardedError):
        scheduler.step("")
    assert (scheduler.steps, toy.errors) == (1, [])


def test_all_hooks_are_installed_or_none(toy):
    toy.__version__, scheduler, stock = "1.1", toy.Scheduler(), toy.Scheduler.step

    def install():
        with toy.patcher.all_or_nothing():
            for owner in (scheduler, toy.Scheduler):
                toy.patcher.wrap(owner, "Scheduler.step", print)
            toy.patcher.wrap(scheduler, "Scheduler.sleep", print)

    with pytest.raises(UnhookableError):
        install()
    assert ("step" in vars(scheduler), toy.Scheduler.step) == (False, stock)


def test_an_optional_hook_is_left_out_with_a_warning(toy, caplog):
    toy.patcher.wrap(toy.Scheduler(), "Scheduler.log", print)
    assert caplog.messages == ["kvguard: an optional hook is left out: Scheduler.log is missing"]
