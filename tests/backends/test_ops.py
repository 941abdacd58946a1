"""Compares the kernels that flag as they work with the reference and with their definitions."""

from functools import partial
from unittest.mock import patch

import pytest
import torch

from kvguard import TokenFlags
from kvguard.engine import nvfp4_quant, reference, rms_norm, rms_norm_dynamic, rms_norm_static_fp8

FP8 = torch.float8_e4m3fn
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
# The interpreter computes with numpy.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def static_fp8(x, weight, eps, **options):
    scale = torch.full((1,), 0.01, device=x.device)
    return rms_norm_static_fp8(x, weight, eps, scale, **options), scale


NORMS = {
    "plain": lambda *arguments, **options: (rms_norm(*arguments, **options), None),
    "static_fp8": static_fp8,
    "token_fp8": rms_norm_dynamic,
    "token_int8": partial(rms_norm_dynamic, dtype=torch.int8),
    "block_fp8": partial(rms_norm_dynamic, block=32),
}
every_norm = pytest.mark.parametrize("name", NORMS)
with_or_without_add = pytest.mark.parametrize("add", [False, True], ids=["norm", "add_norm"])


def drawn(*shape, dtype=torch.float32, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def by_reference(function, *arguments, **options):
    with patch("kvguard.engine.library.backend_on", lambda _: reference):
        return function(*arguments, **options)


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def codes(tensor):
    """Returns integer codes in which neighbouring values are neighbours."""
    if tensor.dtype == torch.int8:
        return tensor.long()
    bits = tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.element_size()]).long()
    return torch.where(bits < 0, -(bits & (1 << 8 * tensor.element_size() - 1) - 1), bits)


def flagged(flags, tokens):
    return {hit.checkpoint: hit.tokens for hit in flags.collect(tokens)}


@every_dtype
@with_or_without_add
@every_norm
def test_a_norm_matches_the_reference(kernel_device, name, add, dtype):
    """The sum's order is free, so a few values round the other way."""
    own = partial(drawn, dtype=dtype, device=kernel_device)
    for x in (own(3, 1120) * 5, own(5, 9, 96)[:, 2:5, 32:], own(96, 4).T):
        weight, residual = own(x.shape[-1], seed=1), own(*x.shape, seed=2) if add else None
        other = residual.clone() if add else None
        values, scales = NORMS[name](x, weight, 1e-5, residual=residual)
        right_values, right_scales = by_reference(NORMS[name], x, weight, 1e-5, residual=other)
        steps = (codes(values) - codes(right_values)).abs()
        if values.dtype == torch.float32:
            assert steps.max() <= 8
        else:
            assert steps.max() <= 2
            assert steps.count_nonzero() < steps.numel() / 100
        torch.testing.assert_close(scales, right_scales, rtol=2 * torch.finfo(dtype).eps + 1e-6, atol=0)
        assert not add or torch.equal(residual, other)


@with_or_without_add
@every_norm
def test_a_norm_is_what_it_is_said_to_be(device, name, add):
    x, weight, residual = (
        drawn(*shape, device=device, seed=n) for n, shape in enumerate([(4, 64), (64,), (4, 64)])
    )
    total = x + residual if add else x
    values, scales = NORMS[name](x, weight / 4, 0.1, residual=residual if add else None)
    if scales is not None:
        values = values.float() * scales.repeat_interleave(64 // scales.shape[-1], -1)
    right = total.double() / (total.double().square().mean(1, keepdim=True) + 0.1).sqrt() * weight / 4
    assert (values - right).norm() / right.norm() < {"plain": 1e-6, "token_int8": 0.02}.get(name, 0.04)
    assert not add or torch.equal(residual, total)


@every_dtype
@with_or_without_add
@every_norm
def test_a_norm_flags_nan_and_inf_but_no_large_value_and_changes_no_byte_for_it(device, name, add, dtype):
    for shape in ((7, 1120), (7, 3, 64)):
        x, weight = drawn(*shape, dtype=dtype, device=device), drawn(shape[-1], dtype=dtype, device=device)
        rows, residual = x.view(7, -1), torch.zeros_like(x) if add else None
        rows[0, 0], rows[2, -1], rows[3, 70] = torch.nan, torch.inf, -torch.inf
        rows[4], rows[5, 5] = 0, torch.finfo(dtype).max
        if add:
            residual.view(7, -1)[1, 9] = torch.nan
        flags, other = TokenFlags(8, device=device), residual.clone() if add else None
        values, scales = NORMS[name](x, weight, 1e-6, residual=residual, checkpoint=flags.checkpoint("a"))
        assert flagged(flags, 8) == {"a": [0, 1, 2, 3] if add else [0, 2, 3]}
        assert torch.equal(as_bytes(values), as_bytes(NORMS[name](x, weight, 1e-6, residual=other)[0]))
        shown = (values if scales is None or name == "static_fp8" else scales).float().view(7, -1)
        assert shown.isnan().any(1).tolist() == [True, add, True, True, False, False, False]


def test_an_add_that_overflows_is_flagged(device):
    x, flags = torch.tensor([[1.0], [6e4]], dtype=torch.float16, device=device), TokenFlags(2, device=device)
    rms_norm(x, x[0], 1e-6, residual=x.clone(), checkpoint=flags.checkpoint("a"))
    assert flagged(flags, 2) == {"a": [1]}


def test_a_residual_need_not_be_contiguous_and_a_batch_may_be_empty(device):
    x, residual = drawn(3, 16, device=device), torch.ones(16, 3, device=device).T
    rms_norm(x, x[0], 1e-6, residual=residual)
    assert torch.equal(residual, x + 1)
    assert [tuple(each.shape) for each in rms_norm_dynamic(x[:0], x[0], 1e-6)] == [(0, 16), (0, 1)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_is_added_and_cast_as_torch_does(kernel_device, dtype):
    """With so large an `eps` the sum of squares counts for nothing, and a row is scaled by a power of two."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(kernel_device)
    residual = every.roll(77).view(8, -1).clone()
    right = residual + every.view(8, -1)
    rms_norm(every.view(8, -1), every[:8192], 1.0, residual=residual)
    torch.testing.assert_close(residual, right, rtol=0, atol=0, equal_nan=True)
    x, one = (
        torch.full((1, 8192), 2.0**-13, dtype=dtype, device=kernel_device),
        torch.ones(1, device=every.device),
    )
    for weight in every.view(8, -1):
        values = rms_norm_static_fp8(x, weight, 0.0, one).float()[0]
        torch.testing.assert_close(values, weight.float().clamp(-448, 448).to(FP8).float(), equal_nan=True)


def unpacked(values, scales, global_scale):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=values.device)
    nibbles = torch.stack([values & 15, values >> 4], -1).flatten(1).long()
    return (
        torch.cat([magnitudes, -magnitudes])[nibbles] * scales.float().repeat_interleave(16, 1) / global_scale
    )


def test_nvfp4_rounds_ties_to_even_and_lays_its_scales_out_as_blackwells_gemm_reads_them(device):
    one = torch.ones((), device=device)
    x = torch.tensor(
        [[6, 0.25, 0.26, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 5.1, -0.74, -6, 0, 1, 2.9, -4]], device=device
    )
    nearest = [6, 0, 0.5, 1, 1, 2, 2, 4, 4, 6, -0.5, -6, 0, 1, 3, -4]
    assert unpacked(*nvfp4_quant(x * 4, one, swizzled=False), one).tolist() == [
        [4 * each for each in nearest]
    ]
    x = torch.zeros(130, 80, device=device)
    x[33, 16], x[129, 64] = 6, 12
    scales = nvfp4_quant(x, one)[1].float()
    assert scales.shape == (256, 8)
    places = {int(at): float(scales.view(-1)[at]) for at in scales.view(-1).nonzero()}
    assert places == {1 * 16 + 1 * 4 + 1: 1, 3 * 512 + 1 * 16: 2}


@every_dtype
@pytest.mark.parametrize("swizzled", [False, True], ids=["plain", "swizzled"])
def test_nvfp4_gives_the_references_bytes_with_and_without_the_mask(kernel_device, dtype, swizzled):
    sizes = 2.0 ** torch.randint(-16, 9, (6, 70, 1), generator=torch.Generator().manual_seed(0))
    x = (drawn(6, 70, 16) * sizes).to(kernel_device, dtype).view(6, -1)
    x[1, :16] = 0
    scale = torch.tensor(11.3, device=kernel_device)
    for rows in (x, x.view(6, 5, 224)[:, 1:4, 16:64])[: 2 - swizzled]:
        right = by_reference(nvfp4_quant, rows, scale, swizzled=swizzled)
        for mask in (True, False):
            own = nvfp4_quant(rows, scale, swizzled=swizzled, mask=mask)
            assert all(map(torch.equal, map(as_bytes, own), map(as_bytes, right)))


@every_dtype
def test_nvfp4_masks_nan_and_inf_and_flags_their_tokens(device, dtype):
    x, scale = drawn(5, 1120, dtype=dtype, device=device), torch.tensor(100.0, device=device)
    x[0, 3], x[2, -1], x[3, 1030], x[4, 0] = torch.nan, torch.inf, -torch.inf, torch.finfo(dtype).max
    assert nvfp4_quant(x, scale, swizzled=False, mask=False)[1].float()[0, 0].isnan()
    flags = TokenFlags(8, device=device)
    masked = nvfp4_quant(x, scale, swizzled=False, checkpoint=flags.checkpoint("a"))
    zeroed = nvfp4_quant(x.nan_to_num(0, 0, 0), scale, swizzled=False, mask=False)
    assert all(map(torch.equal, map(as_bytes, masked), map(as_bytes, zeroed)))
    assert unpacked(*masked, scale).isfinite().all()
    assert flagged(flags, 5) == {"a": [0, 2, 3]}


FLOATS = [getattr(torch, name) for name in dir(torch) if name.startswith("float8_")]
FLOATS += [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_any_float_tensor_is_checked_by_its_own_nan(device, dtype):
    if dtype.itemsize == 1:
        values = torch.arange(256, dtype=torch.uint8).view(dtype)
    else:
        most = torch.finfo(dtype).max
        values = torch.tensor([0, -1, most, -most, torch.inf, -torch.inf, torch.nan, -torch.nan], dtype=dtype)
    x = torch.zeros(len(values), 2, 40 if dtype.itemsize == 1 else 1100, dtype=dtype)
    x[:, 1, -2] = values
    flags = TokenFlags(256)
    flags.check("whole", x.to(device))
    flags.check("view", x.to(device)[:8, 1, ::2])
    flags.check("other", x.to(device)[:8, 0])
    bad = (~values.double().isfinite()).nonzero().flatten().tolist()
    first = [token for token in bad if token < 8]
    assert flagged(flags, 256) == {"whole": bad} | ({"view": first} if first else {})


def test_two_tensors_are_checked_at_once(device):
    x, flags = torch.ones(4, 2, 1100, dtype=torch.bfloat16, device=device), TokenFlags(4, device=device)
    x[0, 0, -1], x[3, 1, 0] = torch.nan, torch.inf
    torch.ops.kvguard.flag(x[:, 0], x[:, 1].contiguous(), *flags.checkpoint("a"))
    assert flagged(flags, 4) == {"a": [0, 3]}


def calls(device):
    x, one = drawn(3, 64, dtype=torch.bfloat16, device=device), torch.ones(1, device=device)
    x[1, 0], ops = torch.inf, torch.ops.kvguard
    at, norm = (
        TokenFlags(4, max_checkpoints=2, device=device).checkpoint("a"),
        (x.nan_to_num(0, 0), x[0], 1e-6),
    )
    guard, requests = (
        torch.zeros(3, 5, dtype=torch.uint8, device=device),
        torch.tensor([0, 0, 2], device=device),
    )
    return {
        "flag": (ops.flag, x, x.clone(), *at),
        "rms_norm": (ops.rms_norm, *norm, None, None, None),
        "add_rms_norm": (ops.rms_norm, *norm, x[[0, 0, 2]], *at),
        "rms_norm_static_fp8": (ops.rms_norm_static_fp8, *norm, one, x[[0, 0, 2]], *at),
        "rms_norm_dynamic": (ops.rms_norm_dynamic, *norm, FP8, 32, x[[0, 0, 2]], *at),
        "rms_norm_int8": (ops.rms_norm_dynamic, *norm, torch.int8, None, None, *at),
        "nvfp4_quant": (ops.nvfp4_quant, x, one, True, True, *at),
        "audit_logits": (ops.audit_logits, x, requests, True, guard),
        "audit_ids": (ops.audit_ids, requests * 40, requests, 64, -1, True, guard),
    }


@pytest.fixture
def usual_device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("name", calls("cpu"))
def test_every_op_passes_opcheck(usual_device, name):
    op, *arguments = calls(usual_device)[name]
    assert set(torch.library.opcheck(op, tuple(arguments)).values()) == {"SUCCESS"}


def test_every_op_compiles_into_one_graph_for_any_number_of_tokens(usual_device):
    def forward(x, residual, weight):
        outputs = [
            norm(x, weight, 1e-6, residual=residual if add else None, checkpoint=flags.checkpoint(name))[0]
            for name, norm in NORMS.items()
            for add in (False, True)
        ]
        flags.check("check", x)
        return *outputs, *nvfp4_quant(x, weight[:1].float(), checkpoint=flags.checkpoint("nvfp4")), residual

    flags, names = TokenFlags(16, device=usual_device), [*NORMS, "check", "nvfp4"]
    for name in reversed(names):
        flags.checkpoint(name)
    compiled = torch.compile(forward, fullgraph=True, dynamic=True)
    for tokens in (5, 9):
        x = drawn(tokens, 64, dtype=torch.bfloat16, device=usual_device)
        x[tokens - 2, 7] = torch.nan
        flags.clear()
        own = compiled(x, torch.ones_like(x), x[0].abs())
        assert list(flagged(flags, tokens).items()) == [(name, [tokens - 2]) for name in names]
        assert all(
            map(torch.equal, map(as_bytes, own), map(as_bytes, forward(x, torch.ones_like(x), x[0].abs())))
        )


X = torch.ones(2, 48)


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda: rms_norm(X, X[0, :8], 1e-6), r"weight must be torch.float32 \[48\]"),
        (lambda: rms_norm(X, X[0].half(), 1e-6), "weight must be torch.float32"),
        (lambda: rms_norm(X, X[0], 1e-6, residual=X[:1]), r"residual must be torch.float32 \[2, 48\]"),
        (lambda: rms_norm(X.int(), X[0], 1e-6), "x must be float32"),
        (lambda: rms_norm(torch.ones(1, 40_000), torch.ones(40_000), 1e-6), "at most 32768"),
        (lambda: rms_norm_static_fp8(X, X[0], 1e-6, X[0]), "scale must be one float32"),
        (lambda: rms_norm_dynamic(X, X[0], 1e-6, block=32), "divides 48"),
        (lambda: rms_norm_dynamic(X, X[0], 1e-6, torch.float8_e5m2), "float8_e4m3fn or torch.int8"),
        (lambda: nvfp4_quant(X[:, :40], X[0, 0]), "blocks of 16"),
        (lambda: nvfp4_quant(X, X[0, 0], mask=False, checkpoint=TokenFlags().checkpoint("a")), "mask=True"),
        (lambda: rms_norm(X, X[0], 1e-6, checkpoint=TokenFlags(1).checkpoint("a")), "max_tokens is 1"),
    ],
)
def test_a_wrong_argument_is_named(call, problem):
    with pytest.raises(ValueError, match=problem):
        call()
