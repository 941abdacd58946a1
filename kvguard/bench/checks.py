"""Times the agents' whole checks of a healthy cache, and of one that is all NaN."""

import logging
import tracemalloc
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch

from kvguard.agents import Receiver, Sender, Watch
from kvguard.agents.work_queue import drain_all
from kvguard.bench.caches import Cache
from kvguard.bench.measure import Row, peak_rss_increase
from kvguard.bench.timing import median_ratio, time_interleaved

_Check = Callable[[], Any]
_QUIET: dict[str, Any] = {"collector": "", "evidence": ""}


def all_nan(healthy: Cache, dirty: Cache, rounds: int) -> list[Row]:
    """Takes two caches of one shape, and fills the second with NaN."""

    def fill(check: _Check) -> _Check:
        for tensor in dirty.tensors:
            tensor.fill_(torch.nan)
        return check

    fill(list)
    log = logging.getLogger("kvguard")
    level, rows = log.level, list[Row]()
    log.setLevel(logging.ERROR)
    for (name, good), bad in zip(_checks(healthy).items(), _checks(dirty).values(), strict=True):
        if (statuses := (good().status, fill(bad)().status)) != ("ok", "corrupt"):
            raise RuntimeError(f"{name} gave {statuses}, so its time would mean nothing")
        times = time_interleaved({"healthy": partial(_as_it_is, good), "all NaN": partial(fill, bad)}, rounds)
        rows.append(
            {
                "check": name,
                "layers": healthy.case.layers,
                "tokens": healthy.case.tokens,
                "healthy_milliseconds": median(times["healthy"]) * 1e3,
                "times_as_long": median_ratio(times["all NaN"], times["healthy"]),
                "extra_bytes": max(peak_rss_increase(fill(bad)), _peak_heap(fill(bad))),
            }
        )
    drain_all(60)
    log.setLevel(level)
    return rows


def _checks(cache: Cache) -> dict[str, _Check]:
    pool, blocks = cache.pool, cache.scattered_blocks(tokens := cache.case.tokens)
    seal = partial(Sender(pool, whole_block_prefixes=True, **_QUIET).seal, "", blocks, tokens)
    request, watch = ("", blocks, tokens, [seal()]), Watch(pool, **_QUIET)
    return {
        "seal": partial(Sender(pool, **_QUIET).seal, "", blocks, tokens),
        "seal for whole-block prefixes": seal,
        "verify": partial(Receiver(pool, **_QUIET).verify, *request),
        "verify and zero": partial(Receiver(pool, policy="fail", zero=True, **_QUIET).verify, *request),
        "recycled": partial(watch.recycled, blocks),
        "keep": partial(watch.keep, blocks),
    }


def _as_it_is(check: _Check) -> _Check:
    return check


def _peak_heap(check: _Check) -> int:
    """Resident memory alone would miss what Python takes from memory that it had freed."""
    tracemalloc.start()
    check()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak
