"""Registers one pool with a NIXL agent, and reads blocks into it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from pydantic import ValidationError

from kvguard.layout import Layout
from kvguard.layout.arguments import block_ids
from kvguard.transport.agent import NixlAgent, memory_location
from kvguard.transport.peer import Peer, layer_maps
from kvguard.transport.read import Read


class Pool(Protocol):
    layout: Layout
    buffers: tuple[Any, ...]  # torch storages


class Transport:
    """A transport is for one thread at a time. It opens no listener: the caller carries `metadata` over.

    UCX listens on every network device, unless UCX_NET_DEVICES names some. Over TCP, a reader that dies can
    abort its peer.
    """

    def __init__(self, pool: Pool) -> None:
        self._reads: list[Read] = []
        self._nixl, (memory, device) = NixlAgent(pool.buffers), memory_location(pool.buffers[0])
        self._own = Peer(
            name=self._nixl.name,
            agent=self._nixl.metadata,
            memory=memory,
            device=device,
            num_blocks=pool.layout.num_blocks,
            layers=layer_maps(pool.layout, [buffer.data_ptr() for buffer in pool.buffers]),
        )

    def metadata(self) -> dict[str, Any]:
        """Returns what a peer passes to `connect`, ready for JSON."""
        return self._own.model_dump(mode="json")

    def connect(self, metadata: Mapping[str, Any]) -> Peer:
        """Connects to a peer, which must hold each of this pool's layers, arranged alike within a block."""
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
        self._nixl.connect(peer.agent)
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
        remote, local = (
            (side.descriptors(list(self._own.layers), blocks), side.memory)
            for side, blocks in ((peer, source), (self._own, into))
        )
        self._reads.append(self._nixl.read(peer.name, remote, local, timeout, into))
        return self._reads[-1]

    def busy_blocks(self) -> set[int]:
        """Returns the blocks that a read may still write to, even once timed out. Do not reallocate them."""
        self._reads = [read for read in self._reads if read.active()]
        return {block for read in self._reads for block in read.blocks}
