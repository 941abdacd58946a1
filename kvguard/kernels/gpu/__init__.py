"""Provides the Triton backend. Without a GPU it runs slowly on host tensors, under TRITON_INTERPRET=1.

A check is three launches on a side stream, after an event on the caller's: the table of jobs comes in, pass
one runs, and the results go out with a flag that the host polls.

Recycled blocks have their own stream, where one launch scans and zeroes them, and the caller's stream waits
for it. Pass two has a third, which waits for nothing, because the bytes that it reads are final.

The load shapes of reordered layouts add about 20 s of compiling to each of two kernels, so only a pool that
needs them gets them. The device holds 6 MiB of scratch memory, which grows only for a larger batch.
"""

from kvguard.kernels.gpu.backend import TritonBackend
from kvguard.kernels.gpu.load_shapes import needs_all_shapes

__all__ = ["TritonBackend", "needs_all_shapes"]
