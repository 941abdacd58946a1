"""Runs the passes over a cache's memory. Every backend gives the same answers, bit for bit.

Pass one reads each byte once, in place, for all layers in one call. It returns a flag for NaN or Inf, and
digests if asked. Pass two runs only if the flag is set, and counts and locates the bad values.

The reference is plain torch. The CPU's loop in `csrc` takes addresses and does not link libtorch, so one
wheel works beside any torch. It reads four layers side by side, because one core reads several streams faster
than one, and prefetches 2 KiB ahead into L2. Its threads live for one call, so none spins beside the engine,
and `fork` is safe.
"""

from kvguard.kernels.backend import Access, Backend, DeviceIds, FirstPass, Hit, Job, Launch, Located, PassOne
from kvguard.kernels.dispatch import bind

__all__ = [
    "Access",
    "Backend",
    "DeviceIds",
    "FirstPass",
    "Hit",
    "Job",
    "Launch",
    "Located",
    "PassOne",
    "bind",
]
