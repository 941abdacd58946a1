"""These kernels scan and zero a cache. A program is one warp, so sums need no shared memory or barrier."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kvguard.kernels import keys
from kvguard.kernels.gpu import abi
from kvguard.kernels.gpu.addressing import (
    byte_offsets,
    find_work,
    load_words,
    range_at,
    range_from,
    row_addresses,
    table_at,
)

_WORD_KEY_STEP = tl.constexpr(keys.WORD_KEY_STEP)
_ROW_KEY_START = tl.constexpr(keys.ROW_KEY_START)
_LOADS, _STEPS, _HEADS, _ORDERS = map(tl.constexpr, zip(*abi.LOAD_SHAPES, strict=True))
_NO_ROW = tl.constexpr(-(1 << 62))


@triton.jit
def _u32(unit: tensor, index: constexpr) -> tensor:
    return tl.load(unit + index).to(tl.uint32)


@triton.jit
def _odd_mix(x: tensor) -> tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16 | 1


@triton.jit
def _any_top_bit(bits: tensor, top: tensor, STEP: constexpr, HOLDS_PAIRS: constexpr) -> tensor:
    """Tests for any `top` bit. An OR of a thread's adjacent words fuses with the instruction before."""
    if HOLDS_PAIRS:
        low, high = tl.split(tl.reshape(bits, (abi.TILE, STEP // 8, 2)))
    else:
        even, odd = tl.split(tl.reshape(bits, (abi.TILE, STEP // 16, 2, 2)))
        low, high = tl.split(even | odd)
    return tl.max((low | high) & top)


@triton.jit
def _digest(
    words: tensor,
    row_keys: tensor,
    head: tensor,
    begin: tensor,
    end: tensor,
    STEP: constexpr,
    HEADS: constexpr,
) -> tensor:
    """Returns the digest's unweighted sum by head. Unread bytes are zero, and add nothing if a key is."""
    index = (begin >> 2) + tl.arange(0, STEP // 4) % (STEP // 4 // HEADS)
    word_keys = tl.where(index >> 1 << 3 < end, _odd_mix((index + 1).to(tl.uint32) * _WORD_KEY_STEP), 0)
    low, high = tl.split(tl.reshape(words + row_keys * word_keys[None, :], (abi.TILE, STEP // 8, 2)))
    low, high = low.to(tl.uint64), high.to(tl.uint64)
    terms, each_head = (low * high + (low | high << 32)).to(tl.int64), tl.arange(0, abi.UNIT_HEADS)
    if HEADS == 1:
        sums = tl.where(each_head == head, tl.sum(terms), 0)
    else:
        by_pair, heads = tl.sum(terms, 0), head + tl.arange(0, STEP // 8) // (STEP // 8 // HEADS)
        sums = tl.sum(tl.where(each_head[:, None] == heads[None, :], by_pair[None, :], 0), 1)
    return sums


@triton.jit
def _keyed(work: tensor, job: tensor, block_size: tensor, tokens: tensor, live: tensor) -> tensor:
    """Returns the numbers by which these rows are keyed."""
    positions_at = tl.load(job + abi.POSITIONS_AT)
    keyed = tokens
    if positions_at != 0:
        size = block_size.to(tl.int32)
        positions = tl.load(work + positions_at + tokens // size, live, other=0).to(tl.int32)
        keyed = positions * size + tokens % size
    return keyed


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
    HEADS: constexpr,
    ORDER: constexpr,
) -> tensor:
    tokens, each_head = first + tl.arange(0, abi.TILE), tl.arange(0, abi.UNIT_HEADS)
    start_byte, end = tl.load(unit + abi.BEGIN).to(tl.int32), tl.load(unit + abi.END).to(tl.int32)
    heads, num_heads = pool + tl.load(unit + abi.HEADS_AT), tl.load(unit + abi.NUM_HEADS).to(tl.int32)
    flip, magnitude, carry = _u32(unit, abi.FLIP), _u32(unit, abi.MAGNITUDE), _u32(unit, abi.CARRY)
    top, any_sign = _u32(unit, abi.TOP), _u32(unit, abi.ANY_SIGN)
    digest, found = tl.load(job + abi.BY_RANGE_AT) != 0, top * 0
    index = range_from(work, job, first)
    start, stop = range_at(work, job, index)
    while start < first + abi.TILE:
        live = (tokens >= start) & (tokens < stop)
        if ORDER == abi.TRANSPOSED:
            runs = tokens // abi.TOKEN_RUN * abi.TOKEN_RUN
            is_read = tl.maximum(runs, start) < tl.minimum(runs + abi.TOKEN_RUN, stop)
            rows = tl.where(is_read, row_addresses(pool, unit, work, job, block_size, runs, is_read), _NO_ROW)
        else:
            rows = row_addresses(pool, unit, work, job, block_size, tokens, live)
        keyed = _keyed(work, job, block_size, tokens, live)
        halves = 2 * keyed[:, None] + (tl.arange(0, STEP // 4) & 1)[None, :]
        row_keys = tl.where(live[:, None], _odd_mix(halves.to(tl.uint32) + _ROW_KEY_START), 0)
        sums, head, begin = tl.zeros((abi.UNIT_HEADS,), tl.int64), num_heads * 0, start_byte
        prefetched = load_words(
            pool, unit, rows, live, heads, num_heads, begin, end, LOAD, STEP, HEADS, ORDER
        )
        while head < num_heads:
            words, last = prefetched, begin + STEP // HEADS >= end
            next_head = head + HEADS * last.to(tl.int32)
            next_begin = tl.where(last, start_byte, begin + STEP // HEADS)
            if next_head < num_heads:  # the next step's loads overlap this step's arithmetic
                own, left = heads + 2 * next_head, num_heads - next_head
                prefetched = load_words(
                    pool, unit, rows, live, own, left, next_begin, end, LOAD, STEP, HEADS, ORDER
                )
            # Only the magnitude of a NaN or an Inf, plus CARRY, reaches its element's top bit. FLIP turns the
            # fnuz NaN into all ones. Without ANY_SIGN the top bit must be set already.
            carried = ((words ^ flip) & magnitude) + carry
            if ORDER == abi.GENERAL:  # where -Inf is allowed, a negative element must be one further on
                carried -= (words & _u32(unit, abi.ALLOW_NEG_INF)) >> (_u32(unit, abi.BITS) - 1)
            found |= _any_top_bit(carried & (words | any_sign), top, STEP, LOAD < 16 and STEP > 32)
            if digest:
                sums += _digest(words, row_keys, head, begin, end, STEP, HEADS)
            head, begin = next_head, next_begin
        if digest:
            # All heads are added at once, because atomics on the few cache lines of these tables queue up.
            held, columns = each_head < num_heads, tl.load(unit + abi.POOL_HEAD) + each_head
            sums *= tl.load(heads + 2 * each_head + 1, held, other=0)
            by_range = tl.load(job + abi.BY_RANGE_AT) + columns * (tl.load(job + abi.NUM_BOUNDS) // 2) + index
            by_layer = tl.load(job + abi.BY_LAYER_AT) + layer * pool_heads + columns
            tl.atomic_add(results + by_range, sums, held, sem="relaxed")
            tl.atomic_add(results + by_layer, sums, held, sem="relaxed")
        index += 1
        start, stop = range_at(work, job, index)
    return found


@triton.jit
def _is_suspect(
    pool: tensor,
    block_size: tensor,
    pool_heads: tensor,
    work: tensor,
    results: tensor,
    unit: tensor,
    job: tensor,
    first: tensor,
    layer: tensor,
    SHAPES: constexpr,
) -> tensor:
    # Only a digest needs the values that cannot be NaN, such as NVFP4's.
    is_read = (layer >= 0) & (tl.load(unit + abi.TOP) | tl.load(job + abi.BY_RANGE_AT) != 0)
    shape, found = tl.where(is_read, tl.load(unit + abi.LOADS), -1), first.to(tl.uint32) * 0
    for each in tl.static_range(SHAPES):
        if shape == each:
            found = _scan_tile(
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
                _HEADS[each],
                _ORDERS[each],
            )
    return found != 0


@triton.jit
def pass_one(
    pool_at: tensor,
    num_units: tensor,
    block_size: tensor,
    pool_heads: tensor,
    work_at: tensor,
    num_jobs: tensor,
    results_at: tensor,
    SHAPES: constexpr,
) -> None:
    pool, work, results = table_at(pool_at), table_at(work_at), table_at(results_at)
    unit, job, first, layer = find_work(pool, num_units, work, num_jobs)
    if _is_suspect(pool, block_size, pool_heads, work, results, unit, job, first, layer, SHAPES):
        tl.store(results + tl.load(job + abi.RESULTS_AT) + layer, 1)


@triton.jit
def _count(unit: tensor, words: tensor) -> tuple[tensor, tensor]:
    """Counts the NaNs and the Infs of each row."""
    bits, inf = tl.load(unit + abi.BITS), tl.load(unit + abi.INF)
    # A word is split into four elements. Wider elements run out, and leave zeros.
    elements = words.to(tl.int64)[:, :, None] >> tl.minimum(tl.arange(0, 4) * bits, 32)[None, None, :]
    magnitudes = elements & tl.load(unit + abi.MASK)
    nan = (magnitudes >= tl.load(unit + abi.NAN_FIRST)) & (magnitudes <= tl.load(unit + abi.NAN_LAST))
    infinite = (elements & tl.load(unit + abi.INF_MASK)) == inf
    return tl.sum(tl.sum(nan.to(tl.int32), 2), 1), tl.sum(tl.sum(infinite.to(tl.int32), 2), 1)


@triton.jit
def _count_tile(
    pool: tensor,
    block_size: tensor,
    work: tensor,
    unit: tensor,
    job: tensor,
    first: tensor,
    cells: tensor,
    place_words: tensor,
) -> None:
    """Counts a tile's NaNs and Infs. It runs only after a hit, so it loads bytewise, to suit any field."""
    tokens, heads = first + tl.arange(0, abi.TILE), pool + tl.load(unit + abi.HEADS_AT)
    cells = cells + (tokens // block_size.to(tl.int32)).to(tl.int64) * place_words
    location = tl.load(unit + abi.LAYER) << abi.LAYER_SHIFT | tokens.to(tl.int64) << abi.TOKEN_SHIFT
    end, index = tl.load(unit + abi.END).to(tl.int32), range_from(work, job, first)
    start, stop = range_at(work, job, index)
    while start < first + abi.TILE:
        live = (tokens >= start) & (tokens < stop)
        rows = row_addresses(pool, unit, work, job, block_size, tokens, live)
        begin = tl.load(unit + abi.BEGIN).to(tl.int32)
        while begin < end:
            head = begin * 0
            while head < tl.load(unit + abi.NUM_HEADS):
                words = load_words(
                    pool, unit, rows, live, heads + 2 * head, 1, begin, end, 1, 16, 1, abi.GENERAL
                )
                nan, inf = _count(unit, words)
                own = (tl.load(unit + abi.FIELD_HEAD) + head) << abi.HEAD_SHIFT | tl.load(unit + abi.FIELD)
                tl.atomic_add(cells, nan.to(tl.int64), nan > 0, sem="relaxed")
                tl.atomic_add(cells + 1, inf.to(tl.int64), inf > 0, sem="relaxed")
                tl.atomic_max(cells + 2, -(location | own) + abi.MAX_LOCATION, nan + inf > 0, sem="relaxed")
                head += 1
            begin += 16
        index += 1
        start, stop = range_at(work, job, index)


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
    pool, work = table_at(pool_at), table_at(work_at)
    unit, job, first, layer = find_work(pool, num_units, work, num_jobs)
    if (layer >= 0) & (tl.load(unit + abi.MASK) != 0):
        cell = tl.load(job + abi.RESULTS_AT) + 3 * (layer * fields + tl.load(unit + abi.FIELD))
        _count_tile(pool, block_size, work, unit, job, first, table_at(results_at) + cell, place_words)


@triton.jit
def _zero_tile(
    pool: tensor, block_size: tensor, work: tensor, unit: tensor, job: tensor, first: tensor
) -> None:
    """Zeroes a tile's rows. The job must have one range."""
    tokens, heads = first + tl.arange(0, abi.TILE), pool + tl.load(unit + abi.HEADS_AT)
    start, stop = range_at(work, job, first * 0)
    live = (tokens >= start) & (tokens < stop)
    rows = row_addresses(pool, unit, work, job, block_size, tokens, live)
    begin = tl.load(unit + abi.BEGIN).to(tl.int32)
    while begin < tl.load(unit + abi.END):
        columns = begin + tl.arange(0, 32)
        wanted = columns < tl.load(unit + abi.END)
        addresses = rows[:, None] + byte_offsets(pool, unit, columns, wanted)[None, :]
        head = begin * 0
        while head < tl.load(unit + abi.NUM_HEADS):
            pointers = (addresses + tl.load(heads + 2 * head)).to(tl.pointer_type(tl.uint8))
            tl.store(pointers, 0, live[:, None] & wanted[None, :])
            head += 1
        begin += 32


@triton.jit
def zero(
    pool_at: tensor,
    num_units: tensor,
    block_size: tensor,
    work_at: tensor,
    num_jobs: tensor,
    results_at: tensor,
) -> None:
    pool, work = table_at(pool_at), table_at(work_at)
    unit, job, first, _ = find_work(pool, num_units, work, num_jobs)
    _zero_tile(pool, block_size, work, unit, job, first)


@triton.jit
def scrub(
    pool_at: tensor,
    num_units: tensor,
    block_size: tensor,
    zeroing: tensor,
    work_at: tensor,
    num_jobs: tensor,
    results_at: tensor,
    SHAPES: constexpr,
) -> None:
    """Runs both passes and the zeroing, with no host in between. Its results are one cell a block."""
    pool, work, results = table_at(pool_at), table_at(work_at), table_at(results_at)
    unit, job, first, layer = find_work(pool, num_units, work, num_jobs)
    if _is_suspect(pool, block_size, num_units * 0, work, results, unit, job, first, layer, SHAPES):
        _count_tile(pool, block_size, work, unit, job, first, results, 3)
        if zeroing != 0:
            tl.debug_barrier()
            _zero_tile(pool, block_size, work, unit, job, first)
