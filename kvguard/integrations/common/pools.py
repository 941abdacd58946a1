"""Binds one rank's KV cache as pools, and says what they leave out."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar
from zlib import crc32

from torch import Tensor

from kvguard.agents.health.fp8_range import Fp8Sampler
from kvguard.agents.scales import FrozenScales
from kvguard.integrations.common.cache_spec import NULL_BLOCK, CacheGroup, CacheLayer, LayerScales
from kvguard.integrations.common.request import Tables
from kvguard.pool import KVPool, Part, RequestSlots

COVERAGES = "scanned", "digested", "not_covered"
# A cache group may need several pools. These number them apart, alike on both sides of a transfer.
_GROUPS, _ROWS, _VARIANTS = 1000, 1000, 1_000_000

Each = TypeVar("Each")


class WorkerPools:
    """`engine_zeroes` says that the engine zeroes each block of tokens itself before it reuses it.

    With `separate_pools`, as in SGLang, each group has its own memory, and padding writes to its block 0.
    """

    def __init__(
        self,
        layers: Iterable[CacheLayer],
        groups: Sequence[CacheGroup],
        engine_zeroes: bool = False,
        separate_pools: bool = False,
    ) -> None:
        parts: defaultdict[tuple[int, int, str], dict[str, Part | Mapping[str, Part]]] = defaultdict(dict)
        self._specs, self._scales = groups, dict[str, Callable[[], LayerScales]]()
        self._formats, left_out, self._why_opaque, unsent = Counter[str](), Counter[str](), "", 0
        self._block_bytes = [Counter[str]() for _ in groups]  # by coverage
        self.convs: dict[int, tuple[str, Tensor]] = {}  # the first of each group, with its layer's name
        for layer in layers:
            if not groups[layer.group].transferred:
                unsent += 1
            elif isinstance(layer.part, str):
                left_out[layer.part] += 1
                self._block_bytes[layer.group]["not_covered"] += layer.page_bytes
            else:
                parts[layer.group, layer.tokens_per_row, layer.variant][layer.name] = layer.part
                self._formats[_format_name(layer.part, groups[layer.group])] += 1
                self._scales |= {layer.name: layer.scales} if layer.scales else {}
                self._why_opaque = self._why_opaque or layer.why_opaque or ""
                if layer.conv is not None:
                    self.convs.setdefault(layer.group, (layer.name, layer.conv))
        self.groups = [group for group, *_ in parts]  # the engine's, of each pool
        self.pools = [_bind(own, groups[key[0]], *key) for key, own in parts.items()]
        for group, pool in zip(self.groups, self.pools, strict=True):
            for field in (field for layer in pool.layout.layers for field in layer.fields):
                size = field.count("head") * field.count("row") * field.row_bytes
                self._block_bytes[group]["scanned" if field.kind.scanned else "digested"] += size
        # A draft cannot change the text. A compressed row depends on a ring, which a recomputation lacks.
        self.audited = [
            place
            for place, (group, tokens_per_row, variant) in enumerate(parts)
            if variant != "draft" and tokens_per_row == 1 and groups[group].holds != "ring"
        ]
        self.gaps: list[str] = []  # the engine's ways to KV that no digest covers
        self.quantized = False  # the engine says so of its model's weights
        self.may_be_lossy = False  # and so of its stores
        self.caches_states = True  # in these pools, and not quantised or only on the host
        self.fp8_pools = [pool for pool in self.pools if Fp8Sampler(pool).fields]
        spans = [pool.layout.heads for pool in self.pools] or [range(0)]
        self.heads = range(min(span.start for span in spans), max(span.stop for span in spans))
        self.not_covered = ", ".join(f"{count} layers ({why})" for why, count in left_out.items()) or None
        kinds = {field.kind for pool in self.pools for layer in pool.layout.layers for field in layer.fields}
        # Groups lie over the same bytes, so one's stale values can read as NaN in another's format.
        self.overlaid = (
            len(groups) > 1
            and not separate_pools
            and bool(
                len(kinds) > 1 or unsent or any(each.not_covered or each.holds != "tokens" for each in groups)
            )
        )
        self.engine_zeroes, self.separate_pools = engine_zeroes, separate_pools
        self.find_scales()

    def by_pool(self, by_group: Sequence[Each]) -> list[Each]:
        return [by_group[group] for group in self.groups]

    def tables(self, tables: Tables, num_tokens: int) -> list[Sequence[int]]:
        """Returns each pool's. A state's is the one block that has it after so many tokens."""
        return self.by_pool(
            [_live(spec, own, num_tokens) for spec, own in zip(self._specs, tables, strict=True)]
        )

    def slots(self, tables: Tables, num_tokens: int, starts: Sequence[int] = ()) -> list[RequestSlots]:
        """Returns each pool's slots that hold a request, from each cache group's first token that arrives."""
        firsts = self.starts(starts) if starts else [0] * len(self.pools)
        by_pool = zip(self.pools, self.tables(tables, num_tokens), firsts, strict=True)
        return [RequestSlots.find(pool, table, num_tokens, first) for pool, table, first in by_pool]

    def starts(self, starts: Sequence[int]) -> list[int]:
        """Returns each pool's first token that arrives. A state always arrives whole."""
        return self.by_pool(
            [own if spec.holds == "tokens" else 0 for spec, own in zip(self._specs, starts, strict=True)]
        )

    def full_blocks(self, tables: Tables, num_tokens: int) -> dict[int, list[int]]:
        by_group = enumerate(zip(self._specs, tables, strict=True))
        return {group: list(table[: num_tokens // spec.block_size]) for group, (spec, table) in by_group}

    def token_starts(self, start: int, stop: int) -> list[int]:
        """Returns for each cache group where an audit of these tokens begins, if it leaves states out."""
        return [start if spec.holds == "tokens" else stop for spec in self._specs]

    def content_keys(self, keys: Tables, num_tokens: int) -> list[Sequence[int]]:
        """Returns each pool's, to go with `tables`. A state has a key only at the end of a block."""
        by_group = [
            own
            if spec.holds == "tokens"
            else own[spec.place_of_state(num_tokens) : num_tokens // spec.block_size]
            if spec.holds == "state"
            else ()
            for spec, own in zip(self._specs, keys, strict=True)
        ]
        return self.by_pool(by_group)

    def transferred_bytes(self, tables: Tables, starts: Sequence[int], num_tokens: int) -> Counter[str]:
        """Returns the bytes of the whole blocks that a transfer brings, by coverage."""
        total = Counter[str]()
        for spec, sizes, table, start in zip(self._specs, self._block_bytes, tables, starts, strict=True):
            own = table[start // spec.block_size : -(-num_tokens // spec.block_size)]
            count = len(own) - own.count(NULL_BLOCK) if spec.holds == "tokens" else 1
            total.update({coverage: size * count for coverage, size in sizes.items()})
        return total

    def scales(self) -> FrozenScales:
        return self._found_scales

    def find_scales(self) -> FrozenScales:
        """Asks each layer for its scales. Call it when the engine may have replaced them."""
        self._found_scales = FrozenScales({name: scales() for name, scales in self._scales.items()})
        return self._found_scales

    def summary(self) -> list[str]:
        layers = [layer for pool in self.pools for layer in pool.layout.layers]
        scanned = [f"{count} layers as {name}" for name, count in self._formats.items() if name != "opaque"]
        unscanned = Counter(
            "opaque pages" if layer.is_opaque else " and ".join(layer.unscanned_parts)
            for layer in layers
            if layer.unscanned_parts
        )
        digested = [f"{parts} of {count} layers" for parts, count in unscanned.items()]
        left_out = f"{self.not_covered}, so no transfer is ok" if self.not_covered else "nothing"
        why = f" ({self._why_opaque})" if self._why_opaque else ""
        return [
            f"scanned and digested: {', '.join(scanned) or 'nothing'}",
            f"only digested: {', '.join(digested) or 'nothing'}{why}",
            f"not covered: {left_out}",
        ]


def _bind(
    layers: Mapping[str, Part | Mapping[str, Part]],
    spec: CacheGroup,
    group: int,
    tokens_per_row: int,
    variant: str,
) -> KVPool:
    if spec.token_shard:
        variant = f"{variant} {tuple(spec.token_shard)}"
    number = 1 + crc32(variant.encode()) % _VARIANTS if variant else 0
    pool = KVPool.from_tensors(
        layers,
        "",
        group=group + _GROUPS * (tokens_per_row - 1 + _ROWS * number),
        null_block=NULL_BLOCK,
        window=spec.window,
        tokens_per_row=tokens_per_row,
        state=spec.holds != "tokens",
        lazy=True,  # a worker that has a sidecar loads no kernel
    )
    pool.layout = replace(pool.layout, chunk=spec.chunk, token_shard=spec.token_shard)
    pool.watch_one_tensor()
    return pool


def _format_name(part: Part | Mapping[str, Part], spec: CacheGroup) -> str:
    if isinstance(part, Part):
        return str(part.format)
    names = dict.fromkeys(str(each.format) for each in part.values())
    return " with ".join(names) if spec.holds == "tokens" else "recurrent state"


def _live(spec: CacheGroup, table: Sequence[int], num_tokens: int) -> Sequence[int]:
    if spec.holds == "tokens":
        return table
    place = spec.place_of_state(num_tokens)
    return table[place : place + 1] or [NULL_BLOCK]
