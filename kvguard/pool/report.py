"""Describes what a scan found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from kvguard.kernels import Hit
from kvguard.layout import Layout


@dataclass(frozen=True)
class Finding:
    """A finding counts and places the NaN and Inf in one block of one layer."""

    layer: str
    block: int
    nan: int
    inf: int
    token: int  # the first bad one, counted from the start of the request
    head: int  # that token's first bad one, as a global head
    parts: tuple[str, ...]  # "K", "V", ...


class Digest(NamedTuple):
    """A digest is two tables of little-endian 64-bit sums. Only `total` is public."""

    by_range: bytes  # [head][range]
    by_layer: bytes  # [layer][head]

    @property
    def total(self) -> int:
        """The totals of shards add, mod 2**64."""
        return sum(memoryview(self.by_layer).cast("Q")) % 2**64

    def __repr__(self) -> str:
        return f"Digest(total={self.total:#018x})"


@dataclass(slots=True)
class Report:
    findings: list[Finding]
    digest: Digest | None
    scanned_bytes: int  # tested for NaN and Inf
    unscanned_bytes: int  # in parts that are opaque or have no NaN, which only a digest covers
    unscanned: Mapping[str, tuple[str, ...]]  # those parts, by layer
    # An agent's check stops after its first findings. Any of these later blocks may hold NaN or Inf too.
    unlocated: Sequence[int] = ()

    @property
    def clean(self) -> bool:
        """A report is clean if there is no NaN or Inf in what was scanned."""
        return not (self.findings or self.unlocated)


def merge_hits(hits: Sequence[Hit], layout: Layout, blocks: Sequence[int]) -> list[Finding]:
    findings = []
    ordered = sorted(hits, key=lambda hit: (hit.layer, hit.place, hit.field))
    for (index, place), group in groupby(ordered, key=lambda hit: (hit.layer, hit.place)):
        layer, each = layout.layers[index], list(group)
        row, head = min((hit.token, layer.fields[hit.field].head_offset + hit.head) for hit in each)
        nan, inf = sum(hit.nan for hit in each), sum(hit.inf for hit in each)
        parts = tuple(layer.fields[hit.field].part for hit in each)
        findings.append(Finding(layer.name, blocks[place], nan, inf, layout.row_to_token(row), head, parts))
    return findings
