"""Copies a few rows out of every layer of a pool, and measures how two such copies differ.

All of it is torch's operations on the pool's device, and none of them waits for that device.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from kvguard.agents.audit.numbers import PRECISION, decoded, rounding_error
from kvguard.layout import Field, Layer
from kvguard.pool import KVPool

MAX_DIFFERENCE = 2.0  # that of a row and its negative, or of a row with NaN and one without
_STATE_VALUES = 2048  # about so many of each head of a state are compared
_ORDER = {"row": 0, "head": 1, "element": 2}

Table = Sequence[int] | Mapping[int, int]  # blocks, by their place in a request
Copy = list[tuple[Tensor, Tensor | None]]  # bytes of values and their scales, as [layer, row, head, byte]


class _Fields:
    """Reads fields that differ only in where they lie. Those at even distances take one operation."""

    def __init__(self, pool: KVPool, fields: Sequence[Field], is_thinned: bool = False) -> None:
        first = fields[0]
        self.kind, self._heads = first.kind, first.count("head")
        self.row_sizes = tuple(size for size, _ in first.along("row"))
        shape = [[axis.size, axis.stride] for axis in sorted(first.axes, key=lambda axis: _ORDER[axis.role])]
        if is_thinned and (elements := first.along("element")):
            longest = max(shape[-len(elements) :])
            every = min(max(first.count("element") // _STATE_VALUES, 1), longest[0])
            longest[:] = longest[0] // every, longest[1] * every
        sizes, strides = zip(
            (pool.layout.num_blocks, first.block_stride), *shape, (self.kind.width, 1), strict=True
        )
        self.row_bytes = len(fields) * prod(sizes[1 + len(self.row_sizes) :])
        self._views = [
            torch.empty(0, dtype=torch.uint8, device=pool.buffers[run[0].buffer].device).set_(
                pool.buffers[run[0].buffer],
                run[0].offset,
                (sizes[0], *sizes[1 : (rest := 1 + len(self.row_sizes))], len(run), *sizes[rest:]),
                (*strides[:rest], run[1].offset - run[0].offset if run[1:] else 0, *strides[rest:]),
            )
            for run in _runs(fields)
        ]

    def read(self, index: tuple[int, ...] | tuple[Tensor, ...]) -> Tensor:
        """Takes blocks and the digits of their rows. One row is given as numbers, and needs no gather."""
        if isinstance(index[0], int):
            found = torch.cat([view[index] for view in self._views]).unsqueeze(0)
        else:
            found = torch.cat([view[index] for view in self._views], 1)
        return found.reshape(*found.shape[:2], self._heads, -1).transpose(0, 1)


class _Part(NamedTuple):
    """These are all the parts, such as K and V, that are kept alike. Each is of one of `layers`."""

    layers: list[int]
    values: _Fields
    scales: _Fields | None

    def numbers(self, *copies: tuple[Tensor, Tensor | None]) -> tuple[Tensor, Tensor]:
        """Returns the copies' values and rounding errors, stacked. A scale is for an equal share of a row."""
        values, scales = zip(*copies, strict=True)
        plain = decoded(self.values.kind, torch.stack(values).contiguous())
        error = rounding_error(self.values.kind, plain)
        if not self.scales:
            return plain, error
        factors = decoded(self.scales.kind, torch.stack(scales).contiguous()).unsqueeze(-1)
        scaled = (
            (each.unflatten(-1, (factors.shape[-2], -1)) * factors).flatten(-2) for each in (plain, error)
        )
        return next(scaled), next(scaled).abs_()


class PoolRows:
    """Leaves out the parts that cannot be decoded."""

    def __init__(self, pool: KVPool) -> None:
        self.pool, layout = pool, pool.layout
        alike = defaultdict[tuple[Field | None, ...], list[tuple[int, Field, Field | None]]](list)
        self.left_out: dict[str, tuple[str, ...]] = {}
        self.left_out_bytes = 0  # of one row
        for index, layer in enumerate(layout.layers):
            pairs = _decodable(layer)
            for pair in pairs:
                alike[tuple(each and replace(each, part="", buffer=0, offset=0) for each in pair)].append(
                    (index, *pair)
                )
            if rest := [field for field in layer.fields if not any(field in pair for pair in pairs)]:
                self.left_out[layer.name] = tuple(field.part for field in rest)
                self.left_out_bytes += sum(field.count("head") * field.row_bytes for field in rest)
        self._parts = [
            _Part(
                [index for index, *_ in own],
                _Fields(pool, [values for _, values, _ in own], layout.is_state and not has_scales),
                _Fields(pool, [scales for *_, scales in own if scales]) if has_scales else None,
            )
            for (_, has_scales), own in alike.items()
        ]
        fields = [each for part in self._parts for each in (part.values, part.scales) if each]
        self.row_bytes = sum(each.row_bytes for each in fields)
        self._row_sizes = {each.row_sizes for each in fields}
        self.kinds = {part.values.kind.name for part in self._parts}
        measured = [index for part in self._parts for index in part.layers]
        places = {index: place for place, index in enumerate(sorted(set(measured)))}
        self.layers = [layout.layers[index].name for index in places]
        self._places = torch.tensor(
            [places[index] for index in measured], dtype=torch.int64, device="cpu"
        ).unsqueeze(1)

    def read(self, table: Table, rows: Sequence[int]) -> Copy:
        index = {sizes: self._index(table, rows, sizes) for sizes in self._row_sizes}
        return [
            (values.read(index[values.row_sizes]), scales.read(index[scales.row_sizes]) if scales else None)
            for _, values, scales in self._parts
        ]

    def measure(self, saved: Copy, recomputed: Copy) -> Tensor:
        """Returns differences as [part of a layer, row]. One is NaN if the recomputation has NaN or Inf.

        A difference is the norm of what rounding cannot explain, over the larger of the two sides' norms.
        Each token has its own, so that the huge values of an attention sink hide no other token's.
        """
        found, is_state = [], self.pool.layout.is_state
        for part, one, other in zip(self._parts, saved, recomputed, strict=True):
            values, errors = part.numbers(one, other)
            excess = (values[0] - values[1]).abs_().sub_(errors[0]).sub_(errors[1]).clamp_(min=0)
            axes = (-3, -1) if is_state else (-2, -1)
            apart = torch.linalg.vector_norm(excess, dim=axes)
            old_norm, new_norm = torch.linalg.vector_norm(values, dim=axes)
            norm = torch.maximum(old_norm, new_norm)
            if is_state:  # a head that is nearly empty is mostly noise
                norm = torch.maximum(norm, norm.mean(1, keepdim=True) / 4)
            ratios = (apart / norm.clamp_(min=1e-30)).nan_to_num_(
                MAX_DIFFERENCE, MAX_DIFFERENCE
            ) + 0 * new_norm
            # Only the heads that forget slowly may still show a state's fault.
            found.append(ratios.amax(1, keepdim=True) if is_state else ratios)
        return torch.cat(found)

    def by_layer(self, measured: Tensor) -> Tensor:
        """Takes what `measure` gave, on the host. Returns the differences as [one of `layers`, row]."""
        joined, how = (
            measured.new_zeros(len(self.layers), measured.shape[1]),
            "amax" if self.pool.layout.is_state else "mean",
        )
        return joined.scatter_reduce_(0, self._places.expand_as(measured), measured, how, include_self=False)

    def _index(
        self, table: Table, rows: Sequence[int], sizes: Sequence[int]
    ) -> tuple[int, ...] | tuple[Tensor, ...]:
        digits = []
        for size in reversed(sizes):
            digits.append([row % size for row in rows])
            rows = [row // size for row in rows]
        index = [[table[place] for place in rows], *reversed(digits)]
        if len(rows) == 1:
            return tuple(each[0] for each in index)
        device = self.pool.buffers[0].device
        return (
            torch.tensor(index, device="cpu", pin_memory=device.type == "cuda")
            .to(device, non_blocking=True)
            .unbind()
        )


def _decodable(layer: Layer) -> list[tuple[Field, Field | None]]:
    """Returns each field of values with its scales. A score may be -Inf, and has no meaningful distance."""
    by_part, pairs = {field.part: field for field in layer.fields}, []
    for field in layer.fields:
        if field.kind.name not in PRECISION or "scale" in field.part or field.allow_neg_inf:
            continue
        names = f"{field.part}_scale", f"{field.part}_native_scale", field.part.replace("latent", "scale")
        scales = next((by_part[name] for name in names if name in by_part and name != field.part), None)
        if scales and not (scales.kind.scanned and scales.heads == field.heads):
            continue
        if scales and field.count("element") % scales.count("element"):
            continue
        if scales or field.kind.name != "e2m1":  # whose codes alone say little
            pairs.append((field, scales))
    return pairs


def _runs(fields: Sequence[Field]) -> list[list[Field]]:
    """Cuts fields into runs that lie in one buffer, at one distance from each to the next."""
    runs: list[list[Field]] = []
    for field in fields:
        run = runs[-1] if runs else []
        step = field.offset - run[-1].offset if run and run[-1].buffer == field.buffer else 0
        if step > 0 and (len(run) == 1 or step == run[1].offset - run[0].offset):
            run.append(field)
        else:
            runs.append([field])
    return runs
