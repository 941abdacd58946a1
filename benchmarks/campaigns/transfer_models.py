"""Seeded transfers of whole models' caches, described as vLLM's integration describes them.

Each rank's bytes are laid out here from one logical cache, in memory that is otherwise all NaN.
"""

import random

import torch

from kvguard import Receiver, Seal, Sender
from kvguard.integrations.common.cache_spec import CacheGroup
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.vllm.formats import cache_layers
from kvguard.integrations.vllm.specs import LayerSpec, Platform, StateSpec
from kvguard.layout.model import TokenShard

BLOCKS, HEADS, H100 = 48, 4, Platform(cuda=(9, 0))
# The channels of each part of the convolution, and the recurrent matrix.
STATES = {
    "MambaMixer": ({"x": 32}, (32, 4)),
    "MambaMixer2": ({"x": 32, "B": 16, "C": 16}, (8, 4, 4)),
    "MambaMixer2, one group": ({"x": 32, "B": 4, "C": 4}, (8, 4, 4)),
    "GatedDeltaNetAttention": ({"Q": 8, "K": 8, "V": 48}, (8, 6, 2)),
    "ShortConv": ({"x": 20}, None),
    "LinearAttention": ({}, (4, 3, 3)),
}
KINDS = *STATES, "a ring", "chunks", "a drafter", "context parallelism", "a compressor"


def stale(*shape):
    return torch.full(shape, 0xFF, dtype=torch.uint8)


class ModelTransfer:
    """Has one group of full attention, and one of another kind. A fault goes into that other one."""

    def __init__(self, seed, is_faulty):
        self.rng = rng = random.Random(2 * seed + is_faulty)
        self.name, self.tokens = rng.choice(KINDS), rng.randint(1, 200)
        self.fault = rng.choice(["nan_at_source", "nan", "bit_flip"]) if is_faulty else None
        self.fault = self.fault and ("bit_flip" if self.name == "a ring" else self.fault)
        self.features, self._seed, self._drafts = {self.name}, seed, rng.choice([0, 3])

    def values(self, name, *shape):
        source = torch.Generator().manual_seed(self._seed + sum(name.encode()))
        return torch.rand(*shape, generator=source) + 1

    def rank(self, rank, ranks):
        """Returns its pools, its tables, and a view of each run of values that the other group holds."""
        rng, ids = self.rng, self.rng.sample(range(1, BLOCKS), BLOCKS - 1)
        full = self._attention(0, "full", rank, ranks, rng.choice([16, 32]), ids)
        if self.name in STATES:
            other = self._state(rank, ranks, ids)
        elif self.name == "a ring":
            (tensor := stale(BLOCKS, 1, 8, 16).view(torch.float32))[block := ids.pop(), :, :3] = 2
            other = CacheGroup(8, holds="ring"), LayerSpec("ring", 1, tensor), [block], [tensor[block, :, :3]]
        else:
            other = self._attention(1, self.name, rank, ranks, rng.choice([16, 32]), ids)
        groups, layers, tables, (_, live) = zip(full, other, strict=True)
        described = [own for each in layers for own in cache_layers(each, groups[each.group], H100, BLOCKS)]
        cache = WorkerPools(described, groups)
        assert not cache.not_covered
        return cache, cache.tables(tables, self.tokens), live

    def _attention(self, group, name, rank, ranks, size, ids):
        positions, heads, first = list(range(self.tokens)), HEADS // ranks, 0
        spec, facts = CacheGroup(size), {"backend": "FlashAttentionBackend", "is_draft": name == "a drafter"}
        if name == "chunks":
            spec, first = spec._replace(chunk=64), (self.tokens - 1) // 64 * 64
        elif name == "a compressor":
            spec, first = spec._replace(window=8), max(0, self.tokens - 8)
            facts["backend"], heads, rank = "CompressorBackend", 1, 0
        elif name == "context parallelism":
            spec = CacheGroup(size * ranks, token_shard=TokenShard(rank, ranks, 4))
            positions = [each for each in positions if each // 4 % ranks == rank]
            facts["backend"], heads, rank = "MLACommonBackend", 1, 0
        tensor, live = stale(BLOCKS, heads, size, 32).view(torch.float32), []
        table = [
            0 if (place + 1) * size <= first else ids.pop()
            for place in range(-(-self.tokens // spec.block_size))
        ]
        kv = self.values(name, self.tokens, HEADS, 8)[:, rank * heads : (rank + 1) * heads]
        if name == "a compressor":
            kv[..., -1] = -torch.inf  # a score that is masked
        for row, position in enumerate(positions[first:], first):
            live.append(tensor[table[row // size], :, row % size].copy_(kv[position]))
        return spec, LayerSpec(name, group, tensor, heads=heads, shard=rank, **facts), table, live

    def _state(self, rank, ranks, ids):
        rng, (parts, matrix), one_group = self.rng, STATES[self.name], self.name.endswith("one group")
        conv = [
            self.values(name, channels, 3).chunk(1 if one_group and name != "x" else ranks)[
                0 if one_group and name != "x" else rank
            ]
            for name, channels in parts.items()
        ]
        dim_first, alignment, states = rng.random() < 0.5, rng.choice([4, 64]), []
        if conv:
            own = torch.cat([torch.cat(conv), torch.full((sum(map(len, conv)), self._drafts), torch.nan)], 1)
            states.append((own if dim_first else own.T).contiguous().bfloat16())
        states += [self.values("ssm", *matrix).chunk(ranks)[rank].contiguous()] if matrix else []
        tensor, block, offset, live = stale(BLOCKS, 1, 1, 2048), ids.pop(), 0, []
        for state in states:
            live.append(
                tensor[block, 0, 0, offset : offset + state.nbytes]
                .view(state.dtype)
                .view(state.shape)
                .copy_(state)
            )
            offset += -(-state.nbytes // alignment) * alignment
        if conv:
            live[0] = live[0][:, :3] if dim_first else live[0][:3]
        size = rng.choice([16, 512])
        # An earlier state may not have been freed yet, and a drafter's scratch follows the state.
        table = [rng.choice([0, ids[0]]) for _ in range((self.tokens - 1) // size)] + [
            block,
            *ids[: self._drafts],
        ]
        shapes, dtypes = [each.shape for each in states], [each.dtype for each in states]
        spec = StateSpec(
            [self.name.split(",")[0]], shapes, dtypes, alignment, dim_first, 4, rank, ranks, one_group
        )
        return CacheGroup(size, holds="state"), LayerSpec("state", 1, tensor, state=spec), table, live

    def damage(self, live):
        view = self.rng.choice(live)
        place = tuple(map(self.rng.randrange, view.shape))
        if self.fault == "bit_flip" and view[place].isfinite():
            view.view(torch.int16 if view.element_size() == 2 else torch.int32)[place] ^= 1
        else:
            view[place] = torch.nan

    def run(self):
        """Returns what went wrong, if anything."""
        rng, sizes = self.rng, self.rng.choices([1, 2, 4], k=2)
        sizes = sizes[:1] * 2 if self.name == "context parallelism" else sizes
        self.features.update(["heterogeneous TP"] if sizes[0] != sizes[1] else [])
        senders, receivers = ([self.rank(rank, ranks) for rank in range(ranks)] for ranks in sizes)
        if self.fault == "nan_at_source":
            self.damage(senders[0][2])
        seals = [Sender(cache.pools).seal("r", tables, self.tokens) for cache, tables, _ in senders]
        wanted = [
            "corrupt" if self.fault == "nan_at_source" and not place else "ok" for place in range(sizes[0])
        ]
        if [seal.status for seal in seals] != wanted:
            return f"wrong seals: {seals}"
        if self.fault == "nan_at_source":
            return None
        victim = rng.choice([place for place, (*_, live) in enumerate(receivers) if live])
        if self.fault:
            self.damage(receivers[victim][2])
        seals = [Seal.from_bytes(seal.to_bytes()) for seal in seals]
        for place, (cache, tables, _) in enumerate(receivers):
            verdict = Receiver(cache.pools).verify("r", tables, self.tokens, seals)
            if (verdict.status, verdict.blame) != (
                ("corrupt", "transit") if self.fault and place == victim else ("ok", None)
            ):
                return f"rank {place} of {sizes}: {verdict}"
        return None
