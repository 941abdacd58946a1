"""Lets many servers share a few cores, by having their idle threads sleep."""

import ctypes
import os
import sys

import nixl
from torch.distributed import distributed_c10d

from tests.wrapping import wrap

_SET_TIMER_SLACK = 29  # of prctl


def let_nixl_sleep():
    """NIXL's progress thread would spin, and vLLM would pin every server to the last core.

    It is for stock and guarded servers alike. Traffic wakes the thread at once.
    """
    os.sched_setaffinity = lambda *_: None
    bindings = sys.modules[nixl.nixl_agent.__module__].nixlBind
    stock = bindings.nixlAgent

    def sleeping(name, config):
        config.pthrDelay = 100_000
        return stock(name, config)

    bindings.nixlAgent = sleeping


def let_gloo_sleep():
    """Each process group has a thread that wakes every 10 ms. Only its timer is delayed, and no message."""

    def with_slack(original, *arguments, **options):
        prctl = ctypes.CDLL(None).prctl
        prctl(_SET_TIMER_SLACK, ctypes.c_ulong(250_000_000))  # which a new thread inherits
        try:
            return original(*arguments, **options)
        finally:
            prctl(_SET_TIMER_SLACK, ctypes.c_ulong(0))

    wrap(distributed_c10d, "_new_process_group_helper", with_slack)
