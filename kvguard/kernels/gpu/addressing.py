"""These device functions, which the passes share, find and load the bytes that a program must read."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from kvguard.kernels.gpu import abi


@triton.jit
def table_at(address: tensor) -> tensor:
    return address.to(tl.int64).to(tl.pointer_type(tl.int64))


@triton.jit
def count_up_to(values: tensor, count: tensor, stride: constexpr, limit: tensor) -> tensor:
    """Returns how many of the ascending values are at most `limit`."""
    high = count.to(tl.int32)
    low = high * 0
    while low < high:
        middle = (low + high) // 2
        passed = tl.load(values + middle * stride) <= limit
        low, high = tl.where(passed, middle + 1, low), tl.where(passed, high, middle)
    return low


@triton.jit
def find_work(pool: tensor, num_units: tensor, work: tensor, num_jobs: tensor) -> tuple[tensor, ...]:
    """Returns this program's unit, its job, its first token, and its layer's index in the job."""
    program, units = tl.program_id(0), num_units.to(tl.int32)
    unit, tile = pool + (program % units).to(tl.int64) * abi.UNIT_WORDS, program // units
    job = work + (count_up_to(work + abi.TILES_BEFORE, num_jobs, abi.JOB_WORDS, tile) - 1) * abi.JOB_WORDS
    first = (tile - tl.load(job + abi.TILES_BEFORE) + tl.load(job + abi.FIRST_TILE)).to(tl.int32) * abi.TILE
    return unit, job, first, tl.load(work + tl.load(job + abi.LAYERS_AT) + tl.load(unit + abi.LAYER))


@triton.jit
def range_at(work: tensor, job: tensor, index: tensor) -> tuple[tensor, tensor]:
    """Returns a range's start and stop. Past the last range, they are past every token."""
    bounds, exists = work + tl.load(job + abi.BOUNDS_AT), 2 * index < tl.load(job + abi.NUM_BOUNDS)
    start = tl.load(bounds + 2 * index, exists, other=0x7FFFFFFF)
    return start.to(tl.int32), tl.load(bounds + 2 * index + 1, exists, other=0x7FFFFFFF).to(tl.int32)


@triton.jit
def range_from(work: tensor, job: tensor, token: tensor) -> tensor:
    """Returns the index of the range that holds the token, or else of the next range."""
    return count_up_to(work + tl.load(job + abi.BOUNDS_AT), tl.load(job + abi.NUM_BOUNDS), 1, token) // 2


@triton.jit
def row_addresses(
    pool: tensor, unit: tensor, work: tensor, job: tensor, block_size: tensor, tokens: tensor, live: tensor
) -> tensor:
    """Returns the address of each token's row, before a head's offset is added."""
    size = block_size.to(tl.int32)
    blocks = tl.load(work + tl.load(job + abi.BLOCKS_AT) + tokens // size, live, other=0)
    within = tl.load(pool + tl.load(unit + abi.ROWS_AT) + tokens % size)
    return tl.load(unit + abi.ADDRESS) + blocks * tl.load(unit + abi.BLOCK_STRIDE) + within


@triton.jit
def byte_offsets(pool: tensor, unit: tensor, columns: tensor, wanted: tensor) -> tensor:
    """Returns the offsets of these bytes of a row from the row's start."""
    runs, shift = tl.load(unit + abi.RUNS_AT), tl.load(unit + abi.RUN_SHIFT).to(tl.int32)
    offsets = columns.to(tl.int64)
    if runs != 0:
        run = columns >> shift
        offsets = tl.load(pool + runs + run, wanted, other=0) + (columns - (run << shift))
    return offsets


@triton.jit
def load_words(
    pool: tensor,
    unit: tensor,
    rows: tensor,
    live: tensor,
    heads: tensor,
    heads_left: tensor,
    begin: tensor,
    end: tensor,
    LOAD: constexpr,
    STEP: constexpr,
    HEADS: constexpr,
    ORDER: constexpr,
) -> tensor:
    """Loads a step's bytes from `begin` of each row, as [token, 32-bit word]. The rest of it is zeros.

    `heads` points to the table entry of the step's first head. Several heads' words follow one another.
    """
    index = tl.arange(0, STEP // 4)
    rows, to_head = rows + tl.load(heads), 0
    if HEADS > 1:
        head, index = index // (STEP // 4 // HEADS), index % (STEP // 4 // HEADS)
        end, to_head = tl.where(head < heads_left, end, 0), head * tl.load(unit + abi.HEAD_STRIDE)
    if ORDER == abi.TRANSPOSED:
        words = _load_transposed(unit, rows, live, begin, end, LOAD, STEP)
    elif LOAD == 16:
        wanted = tl.arange(0, STEP // 4) // 4 % (STEP // 16 // HEADS) < (end - begin) >> 4
        if ORDER == abi.PLAIN:
            rows, offsets = rows + begin, index
        else:
            if ORDER == abi.STRIDED:
                run = (begin >> 4) + index // 4
                offsets = to_head + run * tl.load(unit + abi.RUN_STRIDE) + index % 4 * 4
            else:
                offsets = byte_offsets(pool, unit, begin + 4 * index, wanted)
            offsets = tl.max_contiguous(tl.multiple_of(offsets >> 2, 4), 4)
        starts = tl.multiple_of(rows.to(tl.pointer_type(tl.uint32)), 16)
        mask = live[:, None] & wanted[None, :]
        words = tl.load(starts[:, None] + offsets[None, :], mask, other=0, eviction_policy="evict_first")
    else:
        words = tl.zeros((abi.TILE, STEP // 4), tl.uint32)
        for byte in tl.static_range(0, 4, LOAD):
            wanted = begin + 4 * index + byte < end
            offsets = to_head + byte_offsets(pool, unit, begin + 4 * index + byte, wanted)
            pointers = _as_pointers(rows[:, None] + offsets[None, :], LOAD)
            words |= tl.load(pointers, live[:, None] & wanted[None, :], other=0).to(tl.uint32) << 8 * byte
    return words


@triton.jit
def _load_transposed(
    unit: tensor, rows: tensor, live: tensor, begin: tensor, end: tensor, LOAD: constexpr, STEP: constexpr
) -> tensor:
    """A load is one element of a run of tokens. A thread takes 8 bytes of their rows, and joins the words.

    `rows` has the first row of each token's run, and is negative for a run with no live token.
    """
    columns, stride = begin + 8 * tl.arange(0, STEP // 8), tl.load(unit + abi.RUN_STRIDE)
    addresses = rows[:, None] + (columns // LOAD * stride)[None, :]
    within = (tl.arange(0, abi.TILE) % abi.TOKEN_RUN)[:, None]
    low, high = tl.zeros((abi.TILE, STEP // 8), tl.uint32), tl.zeros((abi.TILE, STEP // 8), tl.uint32)
    for byte in tl.static_range(0, 8, LOAD):
        starts = _as_pointers(addresses + byte // LOAD * stride, LOAD)
        pointers = tl.multiple_of(starts + within, (abi.TOKEN_RUN * LOAD, LOAD))
        pointers = tl.max_contiguous(pointers, (abi.TOKEN_RUN, 1))
        mask = tl.max_constancy((rows > 0)[:, None] & (columns + byte < end)[None, :], (abi.TOKEN_RUN, 1))
        part = tl.load(pointers, mask, other=0).to(tl.uint32) << 8 * (byte % 4)
        if byte < 4:
            low |= part
        else:
            high |= part
    return tl.where(live[:, None], tl.reshape(tl.join(low, high), (abi.TILE, STEP // 4)), 0)


@triton.jit
def _as_pointers(addresses: tensor, WIDTH: constexpr) -> tensor:
    if WIDTH == 4:
        pointers = addresses.to(tl.pointer_type(tl.uint32))
    elif WIDTH == 2:
        pointers = addresses.to(tl.pointer_type(tl.uint16))
    else:
        pointers = addresses.to(tl.pointer_type(tl.uint8))
    return pointers
