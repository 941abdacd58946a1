"""Writes NaN to every slot that must not be read, so that a read before a write shows every time."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from kvguard.kernels.views import FieldBytes
from kvguard.layout.arguments import checked_request
from kvguard.layout.kinds import kind_named
from kvguard.pool import KVPool, RequestSlots
from kvguard.testing.compare import baseline, changed, collect_outputs

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class Poison:
    """With `harmless`, the same slots get zeros: that is the run to compare with."""

    def __init__(self, harmless: bool = False) -> None:
        self._harmless, self.filled = harmless, 0  # elements

    def fill(self, tensor: Tensor, format: str | None = None) -> Tensor:
        """Fills in place, so pass a view, as in `state[slot]`. Bytes need their `format`."""
        if format:
            kind = kind_named(format)
            if not kind.scanned or kind.width != tensor.element_size():
                raise ValueError(
                    f"{tensor.dtype} cannot hold a NaN of {kind.name}: poison its scales instead"
                )
            tensor.detach().view(_INTEGERS[kind.width]).fill_(0 if self._harmless else kind.nan_last)
        elif tensor.is_floating_point():
            tensor.detach().copy_(torch.tensor(0.0 if self._harmless else torch.nan).to(tensor.dtype))
        else:
            raise ValueError(
                f"{tensor.dtype} has no NaN: pass the format that it holds, or poison its scales"
            )
        self.filled += tensor.numel()
        return tensor

    def empty(
        self, *shape: int, dtype: torch.dtype | None = None, device: torch.device | str | None = None
    ) -> Tensor:
        """Stands in for `torch.empty`."""
        return self.fill(torch.empty(shape, dtype=dtype, device=device))

    def padding(self, tensor: Tensor, num_tokens: int, format: str | None = None) -> Tensor:
        self.fill(tensor[num_tokens:], format)
        return tensor

    def freed(self, pool: KVPool, blocks: Iterable[int]) -> None:
        """Poisons every part of these blocks that can hold a NaN: values, scales and recurrent state."""
        table, _ = checked_request(pool.layout, blocks, None)
        self._fill_rows(pool, table, torch.arange(len(table) * pool.layout.block_size, device="cpu"))

    def unwritten(self, pool: KVPool, requests: Iterable[tuple[Iterable[int], int]] = ()) -> None:
        """Poisons the pool and its null block, but for what each (blocks, num_tokens) request holds."""
        size = pool.layout.block_size
        is_free = torch.ones(pool.layout.num_blocks, size, dtype=torch.bool, device="cpu")
        for blocks, num_tokens in requests:
            slots = RequestSlots.find(pool, blocks, num_tokens)
            table = torch.tensor(list(slots.blocks), dtype=torch.int64, device="cpu")
            for span in slots.spans:
                rows = torch.arange(*span, device="cpu")
                is_free[table[rows // size], rows % size] = False
        self._fill_rows(pool, range(len(is_free)), is_free.flatten().nonzero().flatten())

    def _fill_rows(self, pool: KVPool, blocks: Sequence[int], rows: Tensor) -> None:
        fields = [field for layer in pool.layout.layers for field in layer.fields if field.kind.scanned]
        if not fields:
            raise ValueError("no part of this pool can hold a NaN")
        for field in fields:
            count, kind = len(rows) * len(field.heads) * field.row_bytes // field.kind.width, field.kind
            own = self.fill(torch.empty(count, dtype=_INTEGERS[kind.width], device="cpu"), kind.name)
            FieldBytes(pool.layout, pool.buffers, field).write(blocks, rows, own.view(torch.uint8))


def assert_ignores_poison(scenario: Callable[[Poison], object], *, rtol: float = 0) -> None:
    """`scenario` makes its state, poisons what must not be read, runs the op and returns what matters.

    It runs with zeros and then with NaN, so it must seed any random numbers. One that poisons nothing raises
    ValueError. Packed and int8 values have no NaN, so their scales get it.
    """
    __tracebackhide__ = True
    right = baseline(lambda: collect_outputs(scenario(Poison(harmless=True))), rtol)
    outputs = collect_outputs(scenario(poison := Poison()))
    if not poison.filled:
        raise ValueError("the scenario poisoned nothing, so it shows nothing")
    for number, pair in enumerate(zip(right, outputs, strict=True)):
        if (wrong := changed(*pair, rtol)).any():
            raise AssertionError(
                f"a poisoned slot was read: {int(wrong.sum())} of the {wrong.numel()} elements of output "
                f"{number} changed, first at {wrong.nonzero()[0].tolist()}"
            )
