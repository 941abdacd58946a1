"""A NIXL agent that sleeps when it has nothing to do."""

import uuid
from typing import Any

import nixl

# The longest that the progress thread sleeps. Traffic wakes it at once.
_SLEEP_MICROSECONDS = 100_000


def ucx_agent() -> Any:
    name = f"kvguard-{uuid.uuid4().hex}"
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(backends=[]))
    if "UCX" not in agent.get_plugin_list():
        raise RuntimeError("NIXL has no UCX plugin here: reinstall nixl, or set NIXL_PLUGIN_DIR")
    # The Python wrapper fixes that sleep at 0, so its thread would take a whole core from the engine.
    config = nixl.nixlAgentConfig()
    config.useProgThread, config.pthrDelay = True, _SLEEP_MICROSECONDS
    agent.agent = nixl.nixlAgent(name, config)
    agent.create_backend("UCX")
    return agent
