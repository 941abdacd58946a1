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
    begin: tensor,
    end: tensor,
    LOAD: constexpr,
    STEP: constexpr,
) -> tensor:
    """Loads STEP bytes of each row from `begin`, as [row, 32-bit word]. Reads nothing past the unit's end."""
    index = tl.arange(0, STEP // 4)
    if LOAD == 16:
        wanted = index // 4 < (end - begin) >> 4
        if STEP >= abi.PLAIN_STEP:
            rows, offsets = rows + begin, index
        else:
            offsets = byte_offsets(pool, unit, begin + 4 * index, wanted) >> 2
            offsets = tl.max_contiguous(tl.multiple_of(offsets, 4), 4)
        starts = tl.multiple_of(rows.to(tl.pointer_type(tl.uint32)), 16)
        mask = live[:, None] & wanted[None, :]
        words = tl.load(starts[:, None] + offsets[None, :], mask, other=0, eviction_policy="evict_first")
    else:
        words = tl.zeros((abi.TILE, STEP // 4), tl.uint32)
        for byte in tl.static_range(0, 4, LOAD):
            wanted = begin + 4 * index + byte < end
            addresses = rows[:, None] + byte_offsets(pool, unit, begin + 4 * index + byte, wanted)[None, :]
            if LOAD == 4:
                pointers = addresses.to(tl.pointer_type(tl.uint32))
            elif LOAD == 2:
                pointers = addresses.to(tl.pointer_type(tl.uint16))
            else:
                pointers = addresses.to(tl.pointer_type(tl.uint8))
            words |= tl.load(pointers, live[:, None] & wanted[None, :], other=0).to(tl.uint32) << 8 * byte
    return words
