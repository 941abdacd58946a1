"""Memory that NIXL knows of, and reads into it from another process's."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from kvguard.transport.agent import ucx_agent
from kvguard.transport.peer import Memory
from kvguard.transport.read import Read, failure

Run = tuple[int, int, int]  # address, length, device


def place_of(buffer: Any) -> tuple[Memory, int]:
    return "DRAM" if buffer.device.type == "cpu" else "VRAM", buffer.device.index or 0


class Registered:
    """For one thread at a time. It can only read from a peer."""

    def __init__(self, buffers: Sequence[Any]) -> None:
        self._buffers = buffers  # torch storages. NIXL keeps addresses, not references.
        self._agent = ucx_agent()
        for memory, device in dict.fromkeys(map(place_of, buffers)):
            own = {(each.data_ptr(), each.nbytes()) for each in buffers if place_of(each) == (memory, device)}
            self._agent.register_memory([(*run, device, "") for run in sorted(own)], memory)
        self.name: str = self._agent.name
        self.metadata: bytes = self._agent.get_agent_metadata()

    def connect(self, metadata: bytes) -> None:
        try:
            self._agent.add_remote_agent(metadata)
        except Exception as error:
            raise ValueError(f"NIXL refused the peer's metadata: {error}") from None

    def forget(self, peer: str) -> None:
        with suppress(Exception):  # NIXL forgets by itself a peer that it has lost
            self._agent.remove_remote_agent(peer)

    def read(
        self,
        peer: str,
        source: tuple[list[Run], Memory],
        into: tuple[list[Run], Memory],
        timeout: float,
        blocks: Sequence[int] = (),
    ) -> Read:
        handle = None
        try:
            if into[0]:
                local, remote = (self._agent.get_xfer_descs(*side) for side in (into, source))
                handle = self._agent.initialize_xfer("READ", local, remote, peer)
                self._agent.transfer(handle)
        except Exception as error:
            raise failure(peer, error) from error
        return Read(self._agent, handle, peer, blocks, timeout)
