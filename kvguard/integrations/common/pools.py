"""Binds one rank's KV cache as pools, and says what they leave out."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from kvguard.agents.health.fp8_range import Fp8Sampler
from kvguard.pool import KVPool, Part

NULL_BLOCK = 0
# A pool has one number of tokens a row, and a cache group may have several. This numbers the pools apart.
_GROUPS = 1000

Each = TypeVar("Each")
LayerScales = Sequence[float | Tensor]


class CacheGroup(NamedTuple):
    """The layers of a cache group share a block table."""

    block_size: int
    block_bytes: int = 0  # on one rank
    window: int | None = None
    transferred: bool = True
    not_covered: str | None = None  # why it cannot be checked
    rewrites: str | None = None  # what writes to its full blocks again, so that they can have no digest


class CacheLayer(NamedTuple):
    name: str
    group: int
    part: Part | str  # its tensor with dims and format, or why it cannot be checked
    tokens_per_row: int = 1
    scales: Callable[[], LayerScales] | None = None  # gives the per-tensor KV scales that its kernels read
    why_opaque: str | None = None  # if its format is known, but its tensor does not fit that


class WorkerPools:
    """`engine_zeroes` says that the engine zeroes each block itself before it reuses it."""

    def __init__(
        self, layers: Iterable[CacheLayer], groups: Sequence[CacheGroup], engine_zeroes: bool = False
    ) -> None:
        parts: defaultdict[tuple[int, int], dict[str, Part]] = defaultdict(dict)
        self._scales: dict[str, Callable[[], LayerScales]] = {}
        self._why_opaque = ""
        self._formats, left_out, unsent = Counter[str](), Counter[str](), 0
        for name, group, part, tokens, scales, why_opaque in layers:
            if not groups[group].transferred:
                unsent += 1
            elif isinstance(part, str):
                left_out[part] += 1
            else:
                parts[group, tokens][name] = part
                self._formats[str(part.format)] += 1
                self._scales |= {name: scales} if scales else {}
                self._why_opaque = self._why_opaque or why_opaque or ""
        self.groups = [group for group, _ in parts]  # the engine's, of each pool
        self.pools = [
            KVPool.from_tensors(
                own,
                "",
                group=group + _GROUPS * (tokens - 1),
                null_block=NULL_BLOCK,
                window=groups[group].window,
                tokens_per_row=tokens,
                lazy=True,  # a worker that has a sidecar loads no kernel
            )
            for (group, tokens), own in parts.items()
        ]
        self.fp8_pools = [pool for pool in self.pools if Fp8Sampler(pool).fields]
        spans = [pool.layout.heads for pool in self.pools] or [range(0)]
        self.heads = range(min(span.start for span in spans), max(span.stop for span in spans))
        self.not_covered = ", ".join(f"{count} layers ({why})" for why, count in left_out.items()) or None
        kinds = {field.kind for pool in self.pools for layer in pool.layout.layers for field in layer.fields}
        # Groups lie over the same bytes, so one's stale values can read as NaN in another's format.
        self.overlaid = len(groups) > 1 and bool(
            len(kinds) > 1 or unsent or any(g.not_covered for g in groups)
        )
        self.scans_recycled = not (self.overlaid or engine_zeroes)

    def by_pool(self, by_group: Sequence[Each]) -> list[Each]:
        return [by_group[group] for group in self.groups]

    def scales(self) -> dict[str, LayerScales]:
        return {name: read() for name, read in self._scales.items()}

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
