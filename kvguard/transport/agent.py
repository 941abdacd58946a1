"""A NIXL agent that sleeps when it has nothing to do."""

import uuid
from typing import Any

import nixl

# The longest that the progress thread sleeps. Traffic wakes it at once.
_SLEEP_MICROSECONDS = 100_000


def _bare_agent() -> Any:
    return nixl.nixl_agent(f"kvguard-{uuid.uuid4().hex}", nixl.nixl_agent_config(backends=[]))


def plugins() -> list[str]:
    return sorted(_bare_agent().get_plugin_list())


def ucx_agent() -> Any:
    agent = _bare_agent()
    if "UCX" not in agent.get_plugin_list():
        raise RuntimeError("NIXL has no UCX plugin here: reinstall nixl, or set NIXL_PLUGIN_DIR")
    # The Python wrapper fixes that sleep at 0, so its thread would take a whole core from the engine.
    config = nixl.nixlAgentConfig()
    config.useProgThread, config.pthrDelay = True, _SLEEP_MICROSECONDS
    agent.agent = nixl.nixlAgent(agent.name, config)
    agent.create_backend("UCX")
    return agent
