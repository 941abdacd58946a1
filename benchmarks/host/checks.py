"""Each kind of check as an engine's integration asks for it, with no engine. Each returns its work."""

from array import array
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.host.no_device import no_device, untouched
from kvguard import Part, Receiver, Seal, Sender, Watch
from kvguard.integrations.common.cache_spec import CacheGroup, CacheLayer
from kvguard.integrations.common.envelope import Envelope
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.request import Filled, PrefixHit, Request
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.start import create_guard

BLOCK = 16


class Shape(NamedTuple):
    """One rank's cache, in fp8 with a scale for K and one for V."""

    layers: int
    row: tuple  # the sizes of a token's axes
    dims: str


SHAPES = {
    "Llama 70B": Shape(80, (2, 1, 128), "block token kv head dim"),  # with TP 8
    "DeepSeek": Shape(61, (1, 576), "block token head dim"),
}


class Checks:
    """`requests` are those of a decode step, and each has a new block in one step of `BLOCK`."""

    def __init__(self, shape, blocks=512, requests=256, collector=""):
        memory = untouched((shape.layers, blocks + 1, BLOCK, *shape.row), torch.uint8)
        layers = [
            CacheLayer(
                f"model.layers.{index}.self_attn.attn", 0, Part(own, shape.dims, "fp8_e4m3"), 1, scales
            )
            for index, own in enumerate(memory)
            for scales in [partial(tuple, (torch.ones(()), torch.ones(())))]
        ]
        settings = GuardSettings(collector=collector)
        self._cache = WorkerPools(layers, [CacheGroup(BLOCK, memory[:, 0].nbytes)])
        self._cache.fp8_pools.clear()  # one seal a second samples their range, and would find only zeros
        with no_device():
            self._guard = create_guard(self._cache, settings, ErrorBoundary(settings, "worker"))
        self._blocks, self._new = list(range(1, blocks + 1)), requests // BLOCK
        ids = array("q", range(blocks * BLOCK))
        self._request = Request("r", [self._blocks], len(ids), ids, {"weights/a": "b"}, starts=[0])

    def seal(self):
        def work():
            self._guard.prefilled([self._request])
            self._guard.advance()

        return work

    def verify(self):
        envelope = Envelope.parse({"seals": list(self._guard.prefilled([self._request]).values())}, "")
        self._guard.advance()

        def work():
            self._guard.expected(self._request._replace(envelope=envelope))
            assert self._guard.received("r", False)
            assert self._guard.poll().received == {"r"}

        return work

    def new_blocks(self):
        blocks = self._blocks[: self._new]
        fills = [Filled(f"r{block}", 0, [block]) for block in blocks]

        def work():
            self._guard.allocated({0: blocks}, ())
            self._guard.filled(fills)
            self._guard.advance()

        return work

    def fill(self):
        def work():
            self._guard.filled([Filled("r", 0, self._blocks)])
            self._guard.advance()

        return work

    def prefix_hit(self):
        self.fill()()

        def work():
            self._guard.prefix_hit(PrefixHit("r", {0: self._blocks}))
            assert not self._guard.decisions()

        return work

    def public_transfer(self):
        (pool,), blocks, tokens = self._cache.pools, self._blocks, self._request.num_tokens
        scales = self._cache.scales()
        sender, receiver = (each(pool, kv_scales=scales, collector="") for each in (Sender, Receiver))

        def work():
            seal = Seal.from_bytes(sender.seal("r", blocks, tokens).to_bytes())
            assert receiver.verify("r", blocks, tokens, [seal]).status == "ok"

        work()
        return work

    def public_prefix_hit(self):
        watch = Watch(self._cache.pools[0], collector="")

        def work():
            watch.keep(self._blocks)
            assert watch.prefix_hit(self._blocks).status == "ok"

        work()
        return work


ROWS = {
    "A decode step's new blocks: scrub 16 and digest 16": Checks.new_blocks,
    "Digest 512 filled blocks": Checks.fill,
    "Compare a prefix hit of 512 blocks": Checks.prefix_hit,
    "Seal 8K tokens": Checks.seal,
    "Verify 8K tokens": Checks.verify,
    "`seal`, `to_bytes`, `from_bytes` and `verify`, blocking": Checks.public_transfer,
    "`keep` and `prefix_hit`, blocking": Checks.public_prefix_hit,
}
