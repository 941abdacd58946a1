"""These kernels copy tables between pinned memory and the device.

torch's copies would need our stream to be made current, and would say that they are done only through an
event. To query one is enough to break a graph that another thread is capturing.
"""

import triton
import triton.language as tl
from triton.language import tensor

from kvguard.kernels.gpu.addressing import table_at

CHUNK = tl.constexpr(1024)


@triton.jit
def copy_in(
    pinned_at: tensor, work_at: tensor, work_words: tensor, results_at: tensor, result_words: tensor
) -> None:
    """Copies the work in, and clears the results."""
    index = tl.program_id(0).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
    work = tl.load(table_at(pinned_at) + index, index < work_words, other=0, cache_modifier=".cv")
    tl.store(table_at(work_at) + index, work, index < work_words)
    tl.store(table_at(results_at) + index, 0, index < result_words)


@triton.jit
def copy_out(results_at: tensor, result_words: tensor, pinned_at: tensor, done_at: tensor) -> None:
    """Copies the results out, in one program. The host may read them as soon as it sees the flag."""
    first = result_words.to(tl.int64) * 0
    while first < result_words:
        index = first + tl.arange(0, CHUNK)
        results = tl.load(table_at(results_at) + index, index < result_words, other=0)
        tl.store(table_at(pinned_at) + index, results, index < result_words)
        first += CHUNK
    tl.debug_barrier()
    tl.atomic_xchg(table_at(done_at), 1, sem="release", scope="sys")
