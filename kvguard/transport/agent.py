"""Wraps a NIXL agent, which registers memory, reads into it from another process's, and sleeps when idle."""

import os
import uuid
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from kvguard.transport.peer import Memory
from kvguard.transport.read import Read, transfer_error
from kvguard.variables import BadSetting

Runs = Any  # a list or an array, whose rows are an address, a length and a device

# The progress thread sleeps at most this long. Traffic wakes it at once.
_SLEEP_MICROSECONDS = 100_000


def _nixl() -> Any:
    """Most workers never need it, and vLLM must set UCX's variables before it is imported."""
    return import_module("nixl_rocm" if find_spec("nixl_rocm") else "nixl")


def _bare_agent() -> Any:
    nixl = _nixl()
    return nixl.nixl_agent(f"kvguard-{uuid.uuid4().hex}", nixl.nixl_agent_config(backends=[]))


def plugins() -> list[str]:
    return sorted(_bare_agent().get_plugin_list())


def _agent_with_backend() -> Any:
    nixl, agent = _nixl(), _bare_agent()
    asked = os.environ.get("KVGUARD_NIXL_BACKEND", "").strip().upper()
    if (backend := asked or "UCX") not in (known := sorted(agent.get_plugin_list())):
        if asked:
            raise BadSetting(f"KVGUARD_NIXL_BACKEND is {asked!r}: use one of {', '.join(known)}")
        raise RuntimeError(
            f"NIXL has no UCX plugin here, only {', '.join(known)}: reinstall nixl, or set "
            "NIXL_PLUGIN_DIR or KVGUARD_NIXL_BACKEND"
        )
    # The Python wrapper fixes that sleep at 0, so its thread would take a whole core from the engine.
    config = nixl.nixlAgentConfig()
    config.useProgThread, config.pthrDelay = True, _SLEEP_MICROSECONDS
    agent.agent = nixl.nixlAgent(agent.name, config)
    agent.create_backend(backend)
    return agent


def memory_location(buffer: Any) -> tuple[Memory, int]:
    return "DRAM" if buffer.device.type == "cpu" else "VRAM", buffer.device.index or 0


class NixlAgent:
    """Registers buffers with NIXL. It can only read from a peer, and is for one thread at a time."""

    def __init__(self, buffers: Sequence[Any]) -> None:
        self._buffers = buffers  # torch storages. NIXL keeps addresses, not references.
        self._agent = _agent_with_backend()
        locations: dict[tuple[Memory, int], set[tuple[int, int]]] = {}
        for buffer in buffers:
            locations.setdefault(memory_location(buffer), set()).add((buffer.data_ptr(), buffer.nbytes()))
        for (memory, device), runs in locations.items():
            self._agent.register_memory([(*run, device, "") for run in sorted(runs)], memory)
        self.name: str = self._agent.name
        self.metadata: bytes = self._agent.get_agent_metadata()

    def connect(self, metadata: bytes) -> None:
        try:
            self._agent.add_remote_agent(metadata)
        except Exception as error:
            raise ValueError(f"NIXL refused the peer's metadata: {error}") from None

    def read(
        self,
        peer: str,
        source: tuple[Runs, Memory],
        into: tuple[Runs, Memory],
        timeout: float,
        blocks: Sequence[int] = (),
    ) -> Read:
        handle = None
        try:
            if len(into[0]):
                local, remote = (self._agent.get_xfer_descs(*side) for side in (into, source))
                handle = self._agent.initialize_xfer("READ", local, remote, peer)
                self._agent.transfer(handle)
        except Exception as error:
            raise transfer_error(peer, error) from error
        return Read(self._agent, handle, peer, blocks, timeout)
