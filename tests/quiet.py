"""Lets many servers with NIXL share a few cores."""

import os
import sys

import nixl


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
