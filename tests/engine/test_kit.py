"""The kit for engine and kernel authors, and its examples."""

import runpy
from pathlib import Path

import pytest
import torch

from kvguard import KVPool
from kvguard.testing import Leak, Poison, assert_ignores_poison, assert_isolated, find_leaks, spoiled
from tests.formats.encoders import ENCODED
from tests.formats.ranks import logical, pool_of

EXAMPLES = {
    "attention_tail": "a poisoned slot was read",
    "mamba_idle_slot": "first at [1, 0]",
    "masked_convolution": "request 0 changed requests [1] (nan, eager; inf, eager; nan, compiled",
}
OWNERS = ["a", "a", "b", None]


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_kit_passes_an_examples_fix_and_fails_its_broken_op(name, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__")
    fixed, broken, *_ = capsys.readouterr().out.splitlines()
    assert (fixed, broken.startswith("broken: "), EXAMPLES[name] in broken) == ("fixed: passes", True, True)


@pytest.mark.parametrize("name", ENCODED)
def test_every_unwritten_slot_that_can_hold_a_nan_gets_one_and_no_written_one_changes(name):
    size = ENCODED[name].block_sizes[-1]
    pool = pool_of(ENCODED[name], logical(ENCODED[name], 1, 1, tokens := size + 1), [2, 1], size, fill=0)
    before = pool.scan([2, 1], tokens, digest=True)
    (poison := Poison()).unwritten(pool, [([2, 1], tokens)])
    assert pool.scan([2, 1], tokens, digest=True) == before
    fields = [field for field in pool.layout.layers[0].fields if field.kind.scanned]
    a_token = sum(len(field.heads) * field.row_bytes // field.kind.width for field in fields)
    assert (
        sum(each.nan for each in pool.scan(range(4)).findings)
        == poison.filled
        == (4 * size - tokens) * a_token
    )
    poison.freed(pool, [2])
    assert sum(each.nan for each in pool.scan([2]).findings) == size * a_token


def test_recurrent_state_is_poisoned_but_for_the_latest_of_each_request():
    conv, ssm = torch.zeros(4, 6, dtype=torch.bfloat16), torch.zeros(4, 8)
    pool = KVPool.from_tensors({"mamba": {"conv": conv, "ssm": ssm}}, "block dim", state=True)
    Poison().unwritten(pool, [([1, 2], 900)])
    assert [each.isnan().all(1).tolist() for each in (conv, ssm)] == [[True, True, False, True]] * 2


@pytest.mark.parametrize("name", ["float16", "float64", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e8m0fnu"])
def test_a_tensor_gets_its_own_formats_nan(name):
    x = Poison().padding(torch.ones(3, 2).to(getattr(torch, name)), 2)
    assert x.float().isnan().all(1).tolist() == [False, False, True]


def test_bytes_get_the_nan_of_the_format_that_they_hold():
    assert Poison().fill(torch.zeros(2, dtype=torch.int8), "fp8_e4m3fnuz").tolist() == [-128, -128]


def test_a_shared_scale_shows_even_where_nan_is_dropped():
    def scaled(x):
        return x / x.nan_to_num(0, 0, 0).abs().max().clamp(min=9)

    assert find_leaks(scaled, torch.ones(4, 2), OWNERS, modes=["eager"]) == [
        Leak("a", ["b"], "large", "eager"),
        Leak("b", ["a"], "large", "eager"),
        Leak("padding", ["a", "b"], "large", "eager"),
    ]


def test_a_leak_that_only_the_compiled_op_has_is_found():
    def op(x):
        return x * x[3] if torch.compiler.is_compiling() else x

    with pytest.raises(
        AssertionError, match=r"^the padding changed requests \['a', 'b'\] \(nan, compiled; inf"
    ):
        assert_isolated(op, torch.ones(4, 2), OWNERS)


def test_an_op_may_work_in_place_and_give_a_row_a_request():
    def last(x, ends):
        return x.mul_(2)[ends.nonzero().flatten()]

    inputs = torch.ones(4, 2), torch.tensor([0, 1, 1, 0])
    assert find_leaks(last, inputs, OWNERS, request_of_output=["a", "b"], modes=["eager"]) == []


def run_spoiled(module, token):
    with spoiled(module, token):
        module(torch.ones(2, 2))


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda: assert_ignores_poison(lambda poison: torch.ones(1)), "poisoned nothing"),
        (
            lambda: assert_ignores_poison(lambda poison: poison.empty(9) + torch.rand(9)),
            "healthy runs differ",
        ),
        (lambda: assert_ignores_poison(lambda poison: 0 / poison.empty(1)), "already gives NaN"),
        (lambda: find_leaks(torch.log, -torch.ones(4, 1), OWNERS), "already gives NaN"),
        (lambda: assert_ignores_poison(lambda poison: None), "return a tensor"),
        (lambda: Poison().empty(1, dtype=torch.uint8), "pass the format"),
        (lambda: Poison().fill(torch.zeros(1, dtype=torch.int8), "int8"), "poison its scales"),
        (lambda: find_leaks(torch.neg, torch.ones(2, 1), [0, 0]), "nothing can leak"),
        (lambda: find_leaks(torch.neg, torch.ones(3, 1), OWNERS), "request_of_token names 4 rows"),
        (lambda: find_leaks(torch.sum, torch.ones(4, 1), OWNERS), "request_of_output names 4 rows"),
        (lambda: find_leaks(torch.neg, torch.arange(4), OWNERS), "no float input"),
        (lambda: run_spoiled(torch.nn.ReLU(), 2), "never ran with a token 2"),
    ],
)
def test_a_check_that_would_show_nothing_is_refused(call, problem):
    with pytest.raises(ValueError, match=problem):
        call()
