"""Says how rows differ, in the terms in which a cache goes wrong. A row is one token of one head."""

from collections.abc import Iterator
from functools import cache

import numpy as np
import torch

from kvguard.dumps.tensor import TORCH_DTYPES, Array
from kvguard.layout import Kind

# The error that rounding and another order of summation leave in a row, relative to its length.
ROUNDING = {"f64": 1e-12, "f32": 1e-5, "f16": 4e-3, "bf16": 0.025, "fp8_e4m3": 0.08, "fp8_e5m2": 0.16}
ROUNDING |= {"fp8_e4m3fnuz": ROUNDING["fp8_e4m3"], "fp8_e5m2fnuz": ROUNDING["fp8_e5m2"]}
# Between two computations of a model, a few rows reach this many times that error.
NOISE, MAX_NOISE = 8, 0.25

# A shorter row, such as a scale, equals some other row by chance.
MIN_UNIQUE_BYTES = 16
_MIN_SCALED_ELEMENTS = 4
_MAX_FLIPS = 8
_MAX_ORIGINS = 64
_MAX_PATTERNS = 16  # of moves, and of factors, in one window
_BITS = np.array([byte.bit_count() for byte in range(256)], np.uint8)


def to_numbers(values: Array, kind: Kind) -> Array:
    """Decodes elements that were read as unsigned integers."""
    numbers = torch.from_numpy(values.view(np.uint8)).view(TORCH_DTYPES[kind])
    return numbers.to(torch.float64 if kind.width == 8 else torch.float32).numpy()


def rounded_to(numbers: Array, kind: Kind) -> Array:
    return torch.from_numpy(numbers).to(TORCH_DTYPES[kind]).view(torch.uint8).numpy().view(f"<u{kind.width}")


def finite(numbers: Array) -> Array:
    """Returns the numbers with zeros for NaN and Inf."""
    is_finite = np.isfinite(numbers)
    return numbers if is_finite.all() else np.where(is_finite, numbers, 0)


def flipped_bits(a: Array, b: Array) -> Array:
    bits: Array = _BITS[(a ^ b).view(np.uint8)].sum(-1, dtype=np.int64)
    return bits


def are_few(bits: Array, row_bytes: int) -> Array:
    return (bits > 0) & (bits <= min(_MAX_FLIPS, row_bytes))


def row_hashes(values: Array) -> Array:
    own = values.view(np.uint8)
    words = own.view(np.uint32) if own.shape[-1] % 4 == 0 else own
    hashes: Array = np.einsum("thw,w->th", words, _hash_keys(words.shape[-1]), dtype=np.uint64)
    return hashes


def find_moves(
    hashes: Array, tokens: Array, heads: Array, origins: Array, origin_tokens: Array
) -> Iterator[tuple[tuple[int, int] | None, Array]]:
    """Yields by how many tokens and heads some rows have moved, and which. None stands for rarer moves.

    The rows are given by `hashes`, `tokens` and `heads`. `origins` has the other side's hashes, as
    [token, head]. A repeated token gives equal rows, so the move that explains the most rows is taken.
    """
    left = np.flatnonzero(np.isin(hashes, origins))

    def explained(move: tuple[int, int], some: Array) -> Array:
        wanted, head = tokens[some] - move[0], heads[some] + move[1]
        row = np.searchsorted(origin_tokens, wanted).clip(0, len(origins) - 1)
        is_there = (origin_tokens[row] == wanted) & (head >= 0) & (head < origins.shape[1])
        found: Array = is_there & (origins[row, head.clip(0, origins.shape[1] - 1)] == hashes[some])
        return found

    for _ in range(_MAX_PATTERNS):
        if not len(left):
            return
        rows, from_heads = np.nonzero(origins == hashes[left[0]])
        by_tokens, by_heads = tokens[left[0]] - origin_tokens[rows], from_heads - heads[left[0]]
        nearest = np.lexsort((abs(by_tokens), by_heads != 0))[:_MAX_ORIGINS]
        moves = [(int(by_tokens[each]), int(by_heads[each])) for each in nearest]
        move = max(moves, key=lambda each: int(explained(each, left[:1024]).sum()))
        yield move, left[found := explained(move, left)]
        left = left[~found]
    yield None, left


def find_factors(a: Array, b: Array, rounding: float, known: list[float]) -> Iterator[tuple[float, Array]]:
    """Yields each constant by which some rows of `b` are those of `a`, and which. It adds to `known`."""
    if a.shape[-1] < _MIN_SCALED_ELEMENTS:
        return
    own = (a * b).sum(-1) / (a * a).sum(-1)
    left = np.flatnonzero(is_within(a * own[:, None], b, rounding))
    for place in range(2 * _MAX_PATTERNS):
        if not len(left):
            return
        factor = known[place] if place < len(known) else float(np.sort(own[left])[len(left) // 2])
        if (fits := is_within(a[left] * factor, b[left], 2 * rounding)).any():
            known += [factor] if factor not in known and len(known) < _MAX_PATTERNS else []
            yield factor, left[fits]
            left = left[~fits]


def is_within(a: Array, b: Array, rounding: float) -> Array:
    error, length = np.square(a - b).sum(-1), np.square(a).sum(-1)
    within: Array = (error <= rounding**2 * length) & np.isfinite(length)
    return within


@cache
def _hash_keys(count: int) -> Array:
    keys: Array = np.random.default_rng(0).integers(0, 2**64, count, np.uint64) | np.uint64(1)
    return keys
