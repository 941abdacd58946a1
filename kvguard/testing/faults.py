"""Injects the known faults of a KV cache or a forward pass."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kvguard.kernels.views import FieldBytes
from kvguard.layout import KINDS, Field, Layer
from kvguard.pool import KVPool, RequestSlots
from kvguard.pool.tensors import DTYPES

_Site = tuple[Layer, Field]


class Damage(NamedTuple):
    """Names the first place whose bytes changed, and every block in which some did."""

    layer: str
    part: str
    token: int
    head: int
    blocks: list[int]


class Faults:
    """Damages one request's KV in place. `seed` picks the place, within `layer` and `part` if given.

    A fault that would change no byte raises ValueError, so that no test passes on one that was never made.
    """

    def __init__(
        self, pool: KVPool, blocks: Iterable[int], num_tokens: int, *, start_token: int = 0, seed: int = 0
    ) -> None:
        self._pool, self._layout, self._random = pool, pool.layout, random.Random(seed)
        self._slots = slots = RequestSlots.find(pool, blocks, num_tokens, start_token)
        self._rows = [row for span in slots.spans for row in range(*span)]
        if not self._rows:
            raise ValueError("the request has no token to damage")

    def nan(self, layer: str | None = None, part: str | None = None) -> Damage:
        """Writes one NaN, as if it arose at the source or on the way, or latched in a recurrent state."""
        return self._one_nan(self._slots.blocks, self._rows, layer, part)

    def bit_flip(self, layer: str | None = None, part: str | None = None) -> Damage:
        def flip(values: Tensor, _: Field) -> Tensor:
            values.view(-1)[self._random.randrange(values.numel())] ^= 1 << self._random.randrange(8)
            return values

        return self._change([self._site(layer, part)], [self._random.choice(self._rows)], flip)

    def short_transfer(self) -> Damage:
        """From some block on, what the blocks held before is still there."""
        first = self._random.choice(self._rows) // self._layout.block_size * self._layout.block_size
        rows = [row for row in self._rows if row >= first]
        return self._change(self._sites(), rows, self._finite_bytes)

    def missing_part(self, part: str | None = None) -> Damage:
        """One part, such as the scales, never arrives."""
        return self._change(self._sites(None, self._site(None, part)[1].part), self._rows, self._finite_bytes)

    def overwrite(self) -> Damage:
        """One block gets other finite bytes: a reused source, a late write or a bad reload."""
        rows = self._rows_in(self._random.choice(self._places()))
        return self._change(self._sites(), rows, self._finite_bytes)

    def swapped_blocks(self) -> Damage:
        if len(places := self._places()) < 2:
            raise ValueError("the request has only one block")
        one, other = map(self._rows_in, sorted(self._random.sample(places, 2)))
        count = min(len(one), len(other))
        rows = one[:count] + other[:count]
        return self._change(self._sites(), rows, lambda values, _: values.roll(count, 0))

    def shifted(self, rows: int = 1) -> Damage:
        """Every row lands this many too late, as after a wrong offset or stride."""
        return self._change(self._sites(), self._rows, lambda values, _: values.roll(rows, 0))

    def wrong_heads(self) -> Damage:
        """Each head gets its neighbour's bytes, as after a slip in heterogeneous TP."""
        return self._change(self._sites(), self._rows, lambda values, _: values.roll(1, 1))

    def stale_block(self) -> Damage:
        """Leaves an earlier request's NaN in any slot of the blocks."""
        size = self._layout.block_size
        rows = [place * size + row for place in self._places() for row in range(size)]
        return self._one_nan(self._slots.blocks, rows)

    def dirty_tail(self) -> Damage:
        rows = self._slots.rows
        if not (tail := range(rows, rows + -rows % self._layout.block_size)):
            raise ValueError("the request's last block is full")
        return self._one_nan(self._slots.blocks, tail)

    def poisoned_null_block(self) -> Damage:
        if self._layout.null_block is None:
            raise ValueError("the pool has no null block")
        return self._one_nan([self._layout.null_block], range(self._layout.block_size))

    def warmup_residue(self) -> Damage:
        """Writes a NaN anywhere in the pool."""
        block = self._random.randrange(self._layout.num_blocks)
        return self._one_nan([block], range(self._layout.block_size))

    def other_meaning(self) -> KVPool:
        """Returns the same memory as a worker with another number format of the same width would read it."""
        pairs = {
            "fp8_e4m3": "fp8_e4m3fnuz",
            "fp8_e4m3fnuz": "fp8_e4m3",
            "fp8_e5m2": "fp8_e4m3",
            "bf16": "f16",
            "f16": "bf16",
        }

        def misread(layer: Layer) -> Layer:
            fields = (
                replace(each, kind=KINDS[pairs.get(each.kind.name, each.kind.name)]) for each in layer.fields
            )
            return Layer(layer.name, tuple(fields))

        if (layout := replace(self._layout, layers=tuple(map(misread, self._layout.layers)))) == self._layout:
            raise ValueError("no format of the pool has a neighbour of its own width")
        return KVPool(layout, self._pool.buffers)

    def other_prompt(self, token_ids: Sequence[int]) -> list[int]:
        """Returns the ids of a prompt that differs in one token."""
        ids = list(token_ids)
        ids[self._random.randrange(min(len(ids), self._slots.tokens))] ^= 1
        return ids

    def doubled_scale(self) -> Damage:
        """Every value is halved, as if it had been stored with a KV scale twice as large as its reader's."""
        return self._revalued(lambda values: (values.float() / 2).to(values.dtype))

    def fnuz_read_as_fn(self) -> Damage:
        """An e4m3 cache gets the bits that its values have in e4m3fnuz, all of them finite in both."""
        return self._revalued(lambda own: own.float().clamp(-224, 224).to(torch.float8_e4m3fnuz), "fp8_e4m3")

    def other_content(self, blocks: Sequence[int], everywhere: bool = False) -> Damage:
        """One block gets what another request has at the same place in its `blocks`, or takes its state.

        With `everywhere` all do, and so the tokens that are computed next attend over a stale block table.
        """
        rows = self._rows if everywhere else self._rows_in(self._random.choice(self._places()))
        source = RequestSlots.find(self._pool, blocks, self._slots.tokens).blocks

        def theirs(_: Tensor, field: Field) -> Tensor:
            index = torch.tensor(rows, device="cpu")
            return FieldBytes(self._layout, self._pool.buffers, field).read(source, index)

        return self._change(self._sites(), rows, theirs)

    def with_rejected_drafts(self, token_ids: Sequence[int], drafts: int = 2) -> list[int]:
        """Returns the ids that a state takes in if draft tokens near their end are never rolled back."""
        ids = list(token_ids[: self._slots.tokens])
        place = self._random.randint(max(len(ids) - 8, 0), len(ids))
        return [*ids[:place], *self._random.choices(ids, k=drafts), *ids[place:]]

    def _revalued(self, change: Callable[[Tensor], Tensor], kind: str | None = None) -> Damage:
        kinds = [kind] if kind else DTYPES
        sites = [site for site in self._sites() if site[1].kind.name in kinds and "scale" not in site[1].part]
        return self._change(
            sites, self._rows, lambda own, field: change(own.view(DTYPES[field.kind.name])).view(torch.uint8)
        )

    def _one_nan(
        self, blocks: Sequence[int], rows: Sequence[int], layer: str | None = None, part: str | None = None
    ) -> Damage:
        def put(values: Tensor, field: Field) -> Tensor:
            elements = values.view(-1, field.kind.width)
            nan = field.kind.nan_last.to_bytes(field.kind.width, "little")
            elements[self._random.randrange(len(elements))] = torch.tensor(list(nan), device="cpu")
            return values

        return self._change([self._site(layer, part, scanned=True)], [self._random.choice(rows)], put, blocks)

    def _finite_bytes(self, values: Tensor, _: Field) -> Tensor:
        """Returns random bytes that are finite in every format."""
        source = torch.Generator().manual_seed(self._random.getrandbits(63))
        return torch.randint(1, 0x70, values.shape, dtype=torch.uint8, generator=source, device="cpu")

    def _change(
        self,
        sites: list[_Site],
        rows: list[int],
        change: Callable[[Tensor, Field], Tensor],
        blocks: Sequence[int] = (),
    ) -> Damage:
        blocks, index = blocks or self._slots.blocks, torch.tensor(rows, device="cpu")
        first, touched = None, set()
        for layer, field in sites:
            memory = FieldBytes(self._layout, self._pool.buffers, field)
            before = memory.read(blocks, index).contiguous()
            memory.write(blocks, index, after := change(before.clone(), field))
            changed = (before != after).any(-1)
            touched.update((index[changed.any(-1)] // self._layout.block_size).tolist())
            if first is None and changed.any():
                place, head = changed.nonzero()[0].tolist()
                token = self._layout.row_to_token(rows[place])
                first = layer.name, field.part, token, field.head_offset + head
        if first is None:
            raise ValueError("this fault changes no byte of this request")
        return Damage(*first, [blocks[place] for place in sorted(touched)])

    def _sites(self, layer: str | None = None, part: str | None = None) -> list[_Site]:
        layers = (each for each in self._layout.layers if layer in (None, each.name))
        return [(each, field) for each in layers for field in each.fields if part in (None, field.part)]

    def _site(self, layer: str | None, part: str | None, scanned: bool = False) -> _Site:
        if not (sites := [site for site in self._sites(layer, part) if site[1].kind.scanned or not scanned]):
            which = " that can hold a NaN" if scanned else ""
            raise ValueError(f"the pool has no part {part!r} in layer {layer!r}{which}")
        return self._random.choice(sites)

    def _places(self) -> list[int]:
        return sorted({row // self._layout.block_size for row in self._rows})

    def _rows_in(self, place: int) -> list[int]:
        return [row for row in self._rows if row // self._layout.block_size == place]


@contextmanager
def spoiled(module: nn.Module, token: int, value: float = torch.nan) -> Iterator[None]:
    """Sets one element of this token to `value` in the module's first output, [..., token, element].

    It raises ValueError if the module never ran, so that no test passes on a fault that was never made.
    """
    calls = []

    def spoil(_: nn.Module, __: object, output: Any) -> None:
        own = output if isinstance(output, Tensor) else output[0]
        if 0 <= token < own.shape[:-1].numel():
            place = tuple(map(int, torch.unravel_index(torch.tensor(token), own.shape[:-1])))
            own.detach()[place][-1] = value
            calls.append(module)

    with module.register_forward_hook(spoil):
        yield
    if not calls:
        raise ValueError(f"{type(module).__name__} never ran with a token {token}")
