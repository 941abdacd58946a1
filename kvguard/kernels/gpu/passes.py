"""The kernels that touch a cache. A program is one warp, so its sums need no shared memory and no barrier."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kvguard.kernels import keys
from kvguard.kernels.gpu import words as at
from kvguard.kernels.gpu.addressing import (
    load_words,
    offsets_of,
    own_share,
    range_at,
    range_from,
    rows_of,
    table_at,
)

_WORD_KEY_STEP = tl.constexpr(keys.WORD_KEY_STEP)
_ROW_KEY_START = tl.constexpr(keys.ROW_KEY_START)
_SHAPES = tl.constexpr(len(at.LOAD_SHAPES))
_LOADS = tl.constexpr(tuple(load for load, _ in at.LOAD_SHAPES))
_STEPS = tl.constexpr(tuple(step for _, step in at.LOAD_SHAPES))


@triton.jit
def _u32(unit: tensor, index: constexpr) -> tensor:
    return tl.load(unit + index).to(tl.uint32)


@triton.jit
def _odd_mix(x: tensor) -> tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16 | 1


@triton.jit
def _suspicious(unit: tensor, words: tensor) -> tensor:
    """Sets the top bit of each NaN and Inf: only their magnitudes, plus CARRY, reach it.

    FLIP turns the fnuz NaN into all ones. Without ANY_SIGN the top bit must be set already.
    """
    sums = ((words ^ _u32(unit, at.FLIP)) & _u32(unit, at.MAGNITUDE)) + _u32(unit, at.CARRY)
    lenient = _u32(unit, at.LENIENT)
    if lenient != 0:  # -Inf is allowed, so a negative element must be one further on
        sums -= (words & lenient) >> (_u32(unit, at.BITS) - 1)
    return sums & (words | _u32(unit, at.ANY_SIGN))


@triton.jit
def _digest(
    words: tensor, tokens: tensor, live: tensor, begin: tensor, end: tensor, STEP: constexpr
) -> tensor:
    """docs/digest.md, before the weight."""
    index = begin // 4 + tl.arange(0, STEP // 4)
    word_keys = _odd_mix((index + 1).to(tl.uint32) * _WORD_KEY_STEP)
    row_keys = _odd_mix(
        (2 * tokens[:, None] + (tl.arange(0, STEP // 4) & 1)[None, :]).to(tl.uint32) + _ROW_KEY_START
    )
    # Bytes that were not read are zero, and so add nothing once their keys are.
    keyed = words + tl.where(
        live[:, None] & (index // 2 * 8 < end)[None, :], row_keys * word_keys[None, :], 0
    )
    low, high = tl.split(tl.reshape(keyed, (at.TILE, STEP // 8, 2)))
    low, high = low.to(tl.uint64), high.to(tl.uint64)
    return tl.sum(low * high + (low | high << 32)).to(tl.int64)


@triton.jit
def _scan_tile(
    pool: tensor,
    block_size: tensor,
    pool_heads: tensor,
    work: tensor,
    results: tensor,
    unit: tensor,
    job: tensor,
    first: tensor,
    layer: tensor,
    LOAD: constexpr,
    STEP: constexpr,
) -> None:
    tokens, end = first + tl.arange(0, at.TILE), tl.load(unit + at.END).to(tl.int32)
    heads, num_heads = pool + tl.load(unit + at.HEADS_AT), tl.load(unit + at.NUM_HEADS).to(tl.int32)
    index = range_from(work, job, first)
    start, stop = range_at(work, job, index)
    while start < first + at.TILE:
        live = (tokens >= start) & (tokens < stop)
        rows = rows_of(pool, unit, work, job, block_size, tokens, live)
        begin = tl.load(unit + at.BEGIN).to(tl.int32)
        while begin < end:
            head = num_heads * 0
            coming = load_words(pool, unit, rows + tl.load(heads), live, begin, LOAD, STEP)
            while head < num_heads:
                # The next head is on its way while this one is worked on.
                words = coming
                if head + 1 < num_heads:
                    coming = load_words(
                        pool, unit, rows + tl.load(heads + 2 * head + 2), live, begin, LOAD, STEP
                    )
                if tl.max(_suspicious(unit, words) & _u32(unit, at.TOP)) != 0:
                    tl.store(results + tl.load(job + at.RESULTS_AT) + layer, 1)
                if tl.load(job + at.BY_RANGE_AT) != 0:
                    weighted = _digest(words, tokens, live, begin, end, STEP) * tl.load(heads + 2 * head + 1)
                    column, ranges = tl.load(unit + at.POOL_HEAD) + head, tl.load(job + at.NUM_BOUNDS) // 2
                    by_range = tl.load(job + at.BY_RANGE_AT) + column * ranges + index
                    by_layer = tl.load(job + at.BY_LAYER_AT) + layer * pool_heads + column
                    tl.atomic_add(results + by_range, weighted, sem="relaxed")
                    tl.atomic_add(results + by_layer, weighted, sem="relaxed")
                head += 1
            begin += STEP
        index += 1
        start, stop = range_at(work, job, index)


@triton.jit
def pass_one(
    pool_at: tensor,
    num_units: tensor,
    block_size: tensor,
    pool_heads: tensor,
    work_at: tensor,
    num_jobs: tensor,
    results_at: tensor,
) -> None:
    pool, work, results = table_at(pool_at), table_at(work_at), table_at(results_at)
    unit, job, first, layer = own_share(pool, num_units, work, num_jobs)
    shape = tl.where(layer >= 0, tl.load(unit + at.LOADS), -1)
    for each in tl.static_range(_SHAPES):
        if shape == each:
            _scan_tile(
                pool,
                block_size,
                pool_heads,
                work,
                results,
                unit,
                job,
                first,
                layer,
                _LOADS[each],
                _STEPS[each],
            )


@triton.jit
def _count(unit: tensor, words: tensor) -> tuple[tensor, tensor]:
    """The NaNs and the Infs of each row."""
    bits, inf = tl.load(unit + at.BITS), tl.load(unit + at.INF)
    # Four elements a word. Wider ones run out, and leave zeros.
    elements = words.to(tl.int64)[:, :, None] >> tl.minimum(tl.arange(0, 4) * bits, 32)[None, None, :]
    magnitudes = elements & tl.load(unit + at.MASK)
    nan = (magnitudes >= tl.load(unit + at.NAN_FIRST)) & (magnitudes <= tl.load(unit + at.NAN_LAST))
    infinite = (elements & tl.load(unit + at.INF_MASK)) == inf
    return tl.sum(tl.sum(nan.to(tl.int32), 2), 1), tl.sum(tl.sum(infinite.to(tl.int32), 2), 1)


@triton.jit
def pass_two(
    pool_at: tensor,
    num_units: tensor,
    block_size: tensor,
    fields: tensor,
    place_words: tensor,
    work_at: tensor,
    num_jobs: tensor,
    results_at: tensor,
) -> None:
    """It runs only after a hit, so it loads byte by byte, which suits every field."""
    pool, work = table_at(pool_at), table_at(work_at)
    unit, job, first, layer = own_share(pool, num_units, work, num_jobs)
    tokens, heads = first + tl.arange(0, at.TILE), pool + tl.load(unit + at.HEADS_AT)
    cells = (
        table_at(results_at) + tl.load(job + at.RESULTS_AT) + 3 * (layer * fields + tl.load(unit + at.FIELD))
    )
    cells = cells + (tokens // block_size.to(tl.int32)).to(tl.int64) * place_words
    index = range_from(work, job, first)
    start, stop = range_at(work, job, index)
    while (start < first + at.TILE) & (layer >= 0) & (tl.load(unit + at.MASK) != 0):
        live = (tokens >= start) & (tokens < stop)
        rows = rows_of(pool, unit, work, job, block_size, tokens, live)
        begin = tl.load(unit + at.BEGIN).to(tl.int32)
        while begin < tl.load(unit + at.END):
            head = begin * 0
            while head < tl.load(unit + at.NUM_HEADS):
                nan, inf = _count(
                    unit, load_words(pool, unit, rows + tl.load(heads + 2 * head), live, begin, 1, 64)
                )
                place = tokens.to(tl.int64) << 32 | tl.load(unit + at.FIELD_HEAD) + head
                tl.atomic_add(cells, nan.to(tl.int64), nan > 0, sem="relaxed")
                tl.atomic_add(cells + 1, inf.to(tl.int64), inf > 0, sem="relaxed")
                tl.atomic_max(cells + 2, -place + at.LATEST, nan + inf > 0, sem="relaxed")
                head += 1
            begin += 64
        index += 1
        start, stop = range_at(work, job, index)


@triton.jit
def zero(
    pool_at: tensor,
    num_units: tensor,
    block_size: tensor,
    work_at: tensor,
    num_jobs: tensor,
    results_at: tensor,
) -> None:
    """Its job has one range, and every layer."""
    pool, work = table_at(pool_at), table_at(work_at)
    unit, job, first, _ = own_share(pool, num_units, work, num_jobs)
    tokens, heads = first + tl.arange(0, at.TILE), pool + tl.load(unit + at.HEADS_AT)
    start, stop = range_at(work, job, first * 0)
    live = (tokens >= start) & (tokens < stop)
    rows = rows_of(pool, unit, work, job, block_size, tokens, live)
    begin = tl.load(unit + at.BEGIN).to(tl.int32)
    while begin < tl.load(unit + at.END):
        columns = begin + tl.arange(0, 64)
        wanted = columns < tl.load(unit + at.END)
        addresses = rows[:, None] + offsets_of(pool, unit, columns, wanted)[None, :]
        head = begin * 0
        while head < tl.load(unit + at.NUM_HEADS):
            pointers = (addresses + tl.load(heads + 2 * head)).to(tl.pointer_type(tl.uint8))
            tl.store(pointers, 0, live[:, None] & wanted[None, :])
            head += 1
        begin += 64
