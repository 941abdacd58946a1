"""NIXL's Python wrapper makes each server's progress thread spin. Here many servers share a few cores."""

import sys

import nixl


def let_nixl_sleep():
    """For stock and guarded servers alike. Traffic wakes the thread at once."""
    bindings = sys.modules[nixl.nixl_agent.__module__].nixlBind
    stock = bindings.nixlAgent

    def sleeping(name, config):
        config.pthrDelay = 100_000
        return stock(name, config)

    bindings.nixlAgent = sleeping
