"""Defines an evidence file as docs/formats.md does. Rows are in logical order, so that any two compare."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Annotated, NamedTuple

import torch
from pydantic import Field as Limits
from pydantic import ValidationError
from safetensors import safe_open
from safetensors.torch import save

from kvguard.events import Identity, Incident
from kvguard.events.record import Count, Label, Record, first_problem
from kvguard.kernels.views import FieldBytes
from kvguard.layout import kind_named
from kvguard.pool import RequestSlots

VERSION = 1
KEY = "kvguard_evidence"

Row = Annotated[int, Limits(ge=0, le=2**31)]


class SavedPart(Record):
    name: Label
    format: Label
    first_head: Count
    allow_neg_inf: bool = False


class Span(NamedTuple):
    """A span is some rows of one block, counted from the start of the request."""

    block: Count
    start: Row
    stop: Row


class SavedGroup(Record):
    group: Count
    block_size: Count
    tokens_per_row: Count
    spans: list[Span]
    layers: dict[Label, list[SavedPart]]


class _HeaderVersion(Record):
    version: Count


class Header(_HeaderVersion):
    time: float
    agent: Identity
    request_id: Label
    incident: Incident | None = None  # absent when it was saved on request
    complete: bool = True  # false if blocks were left out to stay under the cap
    groups: list[SavedGroup]


class Rows(NamedTuple):
    group: SavedGroup
    layer: str
    part: SavedPart
    values: torch.Tensor  # [row, head, byte]: the spans' rows, end to end


@dataclass(frozen=True)
class Evidence:
    header: Header
    tensors: dict[str, torch.Tensor]

    def to_bytes(self) -> bytes:
        return save(self.tensors, {KEY: self.header.model_dump_json()})

    @classmethod
    def open(cls, file: Path) -> "Evidence | None":
        """Returns the evidence in a file, or None for any other safetensors file."""
        with safe_open(file, framework="pt") as opened:
            if (text := (opened.metadata() or {}).get(KEY)) is None:
                return None
            names = opened.keys()
            tensors = {name: opened.get_tensor(name) for name in names}
        try:
            if (version := _HeaderVersion.model_validate_json(text).version) != VERSION:
                raise ValueError(f"it is in format version {version}, not {VERSION}: upgrade kvguard")
            evidence = cls(Header.model_validate_json(text), tensors)
            evidence._check()
        except ValueError as error:
            cause = first_problem(error) if isinstance(error, ValidationError) else error
            raise ValueError(f"cannot read the evidence in {str(file)!r}: {cause}") from None
        return evidence

    @property
    def seals(self) -> list[bytes]:
        names = sorted(name for name in self.tensors if name.startswith("seal/"))
        return [bytes(self.tensors[name].tolist()) for name in names]

    def rows(self) -> Iterator[Rows]:
        for number, group in enumerate(self.header.groups):
            for index, (layer, parts) in enumerate(group.layers.items()):
                for place, part in enumerate(parts):
                    if (values := self.tensors.get(f"{number}/{index}/{place}")) is None:
                        raise ValueError(f"part {part.name!r} of layer {layer!r} is missing")
                    yield Rows(group, layer, part, values)

    def _check(self) -> None:
        for group in self.header.groups:
            spans = group.spans
            out_of_order = any(a.stop > b.start for a, b in pairwise(spans))
            if not spans or any(span.start >= span.stop for span in spans) or out_of_order:
                raise ValueError("its spans are empty or out of order")
            # Only a part's tensor shows that the spans' rows are really there.
            if not group.layers or not all(group.layers.values()):
                raise ValueError("a group has no layers, or a layer no parts")
        for group, layer, part, values in self.rows():
            count, width = sum(span.stop - span.start for span in group.spans), kind_named(part.format).width
            shaped = values.dtype == torch.uint8 and values.ndim == 3 and len(values) == count
            if not shaped or not values.numel() or values.shape[2] % width:
                raise ValueError(f"part {part.name!r} of layer {layer!r} has the wrong shape")


def find_spans(slots: RequestSlots, by_group: dict[int, list[int]] | None) -> Iterator[Span]:
    size = slots.pool.layout.block_size
    wanted = None if by_group is None else set(by_group.get(slots.pool.layout.group, ()))
    for start, stop in slots.spans:
        for place in range(start // size, -(-stop // size)):
            if wanted is None or slots.blocks[place] in wanted:
                yield Span(slots.blocks[place], max(start, place * size), min(stop, (place + 1) * size))


def copy_group(
    number: int, slots: RequestSlots, spans: list[Span]
) -> tuple[SavedGroup, dict[str, torch.Tensor]]:
    pool, layout, blocks = slots.pool, slots.pool.layout, [span.block for span in spans]
    size = layout.block_size
    firsts = (place * size + span.start % size for place, span in enumerate(spans))
    rows = torch.cat(
        [torch.arange(at, at + s.stop - s.start, device="cpu") for at, s in zip(firsts, spans, strict=True)]
    )
    layers, tensors = dict[str, list[SavedPart]](), {}
    for index, layer in enumerate(layout.layers):
        for place, field in enumerate(layer.fields):
            part = SavedPart(
                name=field.part,
                format=field.kind.name,
                first_head=field.head_offset,
                allow_neg_inf=field.allow_neg_inf,
            )
            layers.setdefault(layer.name, []).append(part)
            values = FieldBytes(layout, pool.buffers, field).read(blocks, rows)
            tensors[f"{number}/{index}/{place}"] = values.contiguous()
    sizes = {"block_size": layout.block_size, "tokens_per_row": layout.tokens_per_row}
    return SavedGroup(group=layout.group, spans=spans, layers=layers, **sizes), tensors
