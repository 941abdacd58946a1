"""A NIXL agent with one pool registered."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from pydantic import ValidationError

from kvguard.layout import Layout
from kvguard.layout.ids import block_ids
from kvguard.transport.agent import ucx_agent
from kvguard.transport.peer import Memory, Peer, layer_maps
from kvguard.transport.read import Read, failure


class Pool(Protocol):
    layout: Layout
    buffers: tuple[Any, ...]  # torch storages


class Transport:
    """For one thread at a time. It opens no listener: the caller carries `metadata` to the peer."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool  # NIXL keeps addresses, not references
        self._reads: list[Read] = []
        self._agent = ucx_agent()
        device = pool.buffers[0].device
        memory: Memory = "DRAM" if device.type == "cpu" else "VRAM"
        regions = [(buffer.data_ptr(), buffer.nbytes(), device.index or 0, "") for buffer in pool.buffers]
        self._agent.register_memory(regions, memory)
        self._own = Peer(
            name=self._agent.name,
            agent=self._agent.get_agent_metadata(),
            memory=memory,
            device=device.index or 0,
            num_blocks=pool.layout.num_blocks,
            layers=layer_maps(pool.layout, [region[0] for region in regions]),
        )

    def metadata(self) -> dict[str, Any]:
        """Ready for JSON."""
        return self._own.model_dump(mode="json")

    def connect(self, metadata: Mapping[str, Any]) -> Peer:
        """The peer must hold each of this pool's layers, arranged alike within a block."""
        try:
            peer = Peer.model_validate_json(json.dumps(metadata))
        except (ValidationError, TypeError) as error:
            raise ValueError(f"this is not what Transport.metadata() gives: {error}") from None
        for name, layer in self._own.layers.items():
            if name not in peer.layers:
                raise ValueError(f"the peer has no layer {name!r}")
            theirs = peer.layers[name]
            # The lengths are part of the arrangement, but are what keeps a read inside its blocks.
            lengths, own_lengths = ([run[2] for run in each.runs] for each in (theirs, layer))
            if theirs.arrangement != layer.arrangement or lengths != own_lengths:
                raise ValueError(
                    f"the peer's blocks of layer {name!r} differ in size, heads or order of axes"
                )
        try:
            self._agent.add_remote_agent(peer.agent)
        except Exception as error:
            raise ValueError(f"NIXL refused the metadata of {peer.name!r}: {error}") from None
        return peer

    def read(self, peer: Peer, source: Sequence[int], into: Sequence[int], timeout: float = 30) -> Read:
        """Starts to copy the peer's blocks `source` to this pool's blocks `into`."""
        source = block_ids(source, peer.num_blocks, "the peer")
        into = block_ids(into, self._own.num_blocks, "this pool")
        if len(source) != len(into):
            raise ValueError(f"{len(source)} blocks cannot be read into {len(into)}")
        if not timeout > 0:
            raise ValueError(f"timeout must be above 0 seconds, not {timeout!r}")
        if len(set(into)) < len(into):
            raise ValueError("a block is named twice as a destination")
        if busy := self.busy_blocks().intersection(into):
            raise ValueError(f"an earlier read may still write to block {min(busy)}: use other blocks")
        handle = None
        try:
            if into:
                local, remote = (
                    self._agent.get_xfer_descs(side.descriptors(list(self._own.layers), blocks), side.memory)
                    for side, blocks in ((self._own, into), (peer, source))
                )
                handle = self._agent.initialize_xfer("READ", local, remote, peer.name)
                self._agent.transfer(handle)
        except Exception as error:
            raise failure(peer.name, error) from error
        self._reads.append(Read(self._agent, handle, peer.name, into, timeout))
        return self._reads[-1]

    def busy_blocks(self) -> set[int]:
        """Blocks that a read may still write to, though it has timed out. Give them to no other request."""
        self._reads = [read for read in self._reads if read.active()]
        return {block for read in self._reads for block in read.blocks}
