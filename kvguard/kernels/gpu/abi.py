"""Defines the offsets in the two tables of 64-bit words that the host writes and the kernels read.

Every argument of a kernel is a plain 64-bit integer and everything else is in these tables. So each kernel
is compiled once for each set of load shapes, and the self-test runs the very code that checks do.
"""

from typing import NamedTuple

import triton.language as tl

TILE = tl.constexpr(16)  # tokens that one program reads
UNIT_HEADS = tl.constexpr(8)  # the most heads that one program reads

# A unit is a program's share of a token: some bytes of the rows of some heads of one field.
# A pool's table starts with its units. A name that ends in _AT is an index into the same table.
(
    ADDRESS,
    BLOCK_STRIDE,
    ROWS_AT,  # the offset of each row of a block
    HEADS_AT,  # an offset and a weight for each of its heads
    NUM_HEADS,
    POOL_HEAD,  # its first head, among the pool's
    FIELD_HEAD,  # its first head, within its field
    RUNS_AT,  # the offset of each run of a reordered row, or 0
    RUN_SHIFT,  # a run has 1 << this bytes
    RUN_STRIDE,  # these two are for the load shapes that need even spacing
    HEAD_STRIDE,
    BEGIN,  # its bytes of each row
    END,
    LOADS,  # one of LOAD_SHAPES
    LAYER,
    FIELD,
    # Pass one tests all the elements in a 32-bit word with these: see `passes._scan_tile`.
    FLIP,
    MAGNITUDE,
    CARRY,
    TOP,
    ANY_SIGN,
    ALLOW_NEG_INF,
    # Pass two tests one element with these, which come from its Kind.
    BITS,
    MASK,
    NAN_FIRST,
    NAN_LAST,
    INF,
    INF_MASK,
    UNIT_WORDS,
) = map(tl.constexpr, range(29))

# How a field's bytes lie. Only GENERAL reads the table of runs, and only it can allow -Inf.
(
    GENERAL,
    PLAIN,  # each row is contiguous
    STRIDED,  # a row's runs of 16 bytes are evenly spaced
    TRANSPOSED,  # a row's elements are evenly spaced, and neighbouring tokens lie side by side
) = map(tl.constexpr, range(4))
TOKEN_RUN = tl.constexpr(8)  # tokens of a transposed field that one load reads


class LoadShape(NamedTuple):
    load: int  # bytes of a row that lie together
    step: int  # bytes of each token that one step reads
    heads: int = 1  # among which those are shared
    order: int = GENERAL.value


# These can read any field. A pool for which they are best gets kernels with no other, which compile sooner.
BASIC_SHAPES = (
    LoadShape(16, 128, order=PLAIN.value),
    LoadShape(16, 64),
    LoadShape(4, 32),
    LoadShape(2, 16),
    LoadShape(1, 16),
)
LOAD_SHAPES = (
    *BASIC_SHAPES,
    LoadShape(16, 128, 1, STRIDED.value),
    LoadShape(16, 128, 2, STRIDED.value),
    LoadShape(16, 128, 4, STRIDED.value),
    LoadShape(4, 64, 8),
    LoadShape(1, 32, 4),
    LoadShape(2, 128, order=TRANSPOSED.value),
    LoadShape(1, 128, order=TRANSPOSED.value),
)

# A launch's table starts with its jobs.
(
    TILES_BEFORE,  # in earlier jobs
    FIRST_TILE,  # counted from the request's token 0
    BLOCKS_AT,  # where the block table's entry 0 would be
    BOUNDS_AT,
    NUM_BOUNDS,
    LAYERS_AT,  # for each of the pool's layers, its index among the job's, or -1
    POSITIONS_AT,  # of each block, or 0 if a row's key goes by its place in the block table
    RESULTS_AT,  # an index into the results
    # Pass one's results are a flag a layer and then these two tables, which are at 0 without a digest.
    BY_RANGE_AT,
    BY_LAYER_AT,
    JOB_WORDS,
) = map(tl.constexpr, range(11))

# Pass two's results are cells, indexed [block table entry][job's layer][field]. A cell holds the NaNs, the
# Infs, and MAX_LOCATION less the first bad location, so zero means none. A location's low bits are its field.
HEAD_SHIFT, TOKEN_SHIFT, LAYER_SHIFT = map(tl.constexpr, (6, 18, 49))
MAX_LOCATION = tl.constexpr(1 << 62)
