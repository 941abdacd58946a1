"""One rank's KV cache as pools, and what that leaves out."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from kvguard.integrations.vllm.facts import NULL_BLOCK, Group, Layer, Platform
from kvguard.integrations.vllm.formats import OPAQUE, format_of, part_of
from kvguard.pool import KVPool, Part
from kvguard.pool.tensors import describe

Each = TypeVar("Each")

# A pool has one number of tokens a row, and a cache group may have several. This numbers the pools apart.
_GROUPS = 1000


class Cache:
    def __init__(
        self,
        layers: Iterable[Layer],
        groups: Sequence[Group],
        platform: Platform,
        num_blocks: int,
        lazy: bool = False,
    ) -> None:
        parts: defaultdict[tuple[int, int], dict[str, Part]] = defaultdict(dict)
        self._scaled: list[Layer] = []
        self._formats, left_out, unsent = Counter[str](), Counter[str](), 0
        for layer in layers:
            if not groups[layer.group].transferred:
                unsent += 1
            elif layer.obstacle:
                left_out[layer.obstacle] += 1
            else:
                part = parts[layer.group, layer.tokens_per_row][layer.name] = _part(
                    layer, platform, num_blocks
                )
                self._formats[str(part.format)] += 1
                if layer.scales and layer.cache_dtype in ("fp8", "fp8_e4m3", "fp8_e5m2"):
                    self._scaled.append(layer)
        self.groups = [group for group, _ in parts]  # vLLM's, of each pool
        self.pools = [
            KVPool.from_tensors(
                own,
                "",
                group=group + _GROUPS * (tokens - 1),
                null_block=NULL_BLOCK,
                window=groups[group].window,
                tokens_per_row=tokens,
                lazy=lazy,
            )
            for (group, tokens), own in parts.items()
        ]
        spans = [pool.layout.heads for pool in self.pools] or [range(0)]
        self.heads = range(min(span.start for span in spans), max(span.stop for span in spans))
        self.not_covered = ", ".join(f"{count} layers ({why})" for why, count in left_out.items()) or None
        kinds = {field.kind for pool in self.pools for layer in pool.layout.layers for field in layer.fields}
        # Groups lie over the same bytes, so one's stale values can read as NaN in another's format.
        self.overlaid = len(groups) > 1 and bool(len(kinds) > 1 or unsent or any(g.obstacle for g in groups))

    def by_pool(self, by_group: Sequence[Each]) -> list[Each]:
        return [by_group[group] for group in self.groups]

    def scales(self) -> dict[str, Sequence[float]]:
        return {layer.name: layer.scales() for layer in self._scaled if layer.scales}

    def summary(self) -> list[str]:
        layers = [layer for pool in self.pools for layer in pool.layout.layers]
        scanned = [f"{count} layers as {name}" for name, count in self._formats.items() if name != OPAQUE]
        unscanned = Counter(
            "opaque pages" if layer.is_opaque else " and ".join(layer.unscanned_parts)
            for layer in layers
            if layer.unscanned_parts
        )
        digested = [f"{parts} of {count} layers" for parts, count in unscanned.items()]
        return [
            f"scanned and digested: {', '.join(scanned) or 'nothing'}",
            f"only digested: {', '.join(digested) or 'nothing'}",
            f"not covered: {self.not_covered}, so no transfer is ok"
            if self.not_covered
            else "not covered: nothing",
        ]


def _part(layer: Layer, platform: Platform, num_blocks: int) -> Part:
    try:
        part = part_of(layer, format_of(layer, platform), num_blocks)
        describe({layer.name: part}, "", None, 0, False)
    except ValueError:  # the format's name is new, or its bytes lie otherwise than we know
        return part_of(layer, OPAQUE, num_blocks)
    return part
