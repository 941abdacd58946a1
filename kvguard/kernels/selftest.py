"""Runs known bytes through a backend before it is trusted with a cache: compilers do get loops wrong."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from kvguard.kernels.backend import Backend, Hit, Job, Located
from kvguard.layout import KINDS, Axis, Field, Layer, Layout

BackendFactory = Callable[[Layout, Sequence[torch.UntypedStorage]], Backend]

_Axes = list[tuple[int, int]]  # each is a size and a stride
_ROWS, _PAGE, _BLOCKS = 8, 6144, (1, 0)


class _Case(NamedTuple):
    """Describes a field, and a fault's bytes with the NaNs and Infs that they make."""

    kind: str
    offset: int
    rows: _Axes
    elements: _Axes
    fault: bytes
    counts: tuple[int, int]
    heads: tuple[int, int] = (1, 0)


# There is one field for each way of loading.
_BASIC = (
    _Case("e8m0", 4480, [(2, 32), (4, 1)], [(8, 4)], b"\xff", (1, 0)),
    _Case("bf16", 0, [(8, 256)], [(128, 2)], b"\x80\xff", (0, 1)),
    _Case("fp8_e4m3", 2048, [(8, 128)], [(128, 1)], b"\x7f", (1, 0)),
    _Case("fp8_e4m3fnuz", 3072, [(8, 16)], [(4, 128), (16, 1)], b"\x80", (1, 0)),
    _Case("f16", 3584, [(8, 2)], [(24, 16)], b"\x01\x7c", (1, 0)),
    _Case("f32", 4096, [(8, 8)], [(2, 4)], b"\x00\x00\xc0\x7f", (1, 0)),
    _Case("fp8_e5m2", 4161, [(8, 37)], [(37, 1)], b"\x7c", (0, 1)),
)
# These are for the further load shapes of a GPU, in whose kernels the f16 above is transposed.
_FURTHER = (
    _Case("e8m0", 0, [(2, 32), (4, 1)], [(8, 4)], b"\xff", (1, 0), (7, 64)),
    _Case("bf16", 512, [(8, 16)], [(8, 128), (8, 2)], b"\x80\xff", (0, 1)),
    _Case("fp8_e4m3", 1536, [(8, 64)], [(64, 1)], b"\x7f", (1, 0), (3, 512)),
    _Case("fp8_e4m3fnuz", 3072, [(8, 32)], [(32, 1)], b"\x80", (1, 0), (4, 256)),
    _Case("f16", 4098, [(8, 6)], [(3, 2)], b"\x01\x7c", (1, 0)),
    _Case("f32", 4160, [(8, 8)], [(2, 4)], b"\x00\x00\xc0\x7f", (1, 0), (3, 64)),
    _Case("fp8_e5m2", 4352, [(8, 1)], [(133, 8)], b"\x7c", (0, 1)),
)

# The key has the number of layers. The CPU has a loop each for 8, 4 and 1 layers at a time.
_GOLDEN = {
    ("basic", 1): 0xCCE02F32887D1ACB,
    ("basic", 13): 0xD0137CA2ECCDC7DB,
    ("further", 1): 0x77AB6C7C07478D96,
}


def self_test(make: BackendFactory, device: torch.device, num_layers: int, all_shapes: bool) -> str | None:
    """Returns what went wrong, or None if the backend passed."""
    problem = _test(make, device, num_layers, _BASIC, _GOLDEN["basic", num_layers])
    if all_shapes and not problem:
        return _test(make, device, num_layers, _FURTHER, _GOLDEN["further", num_layers])
    return problem


def _test(
    make: BackendFactory, device: torch.device, num_layers: int, cases: Sequence[_Case], golden: int
) -> str | None:
    layers = tuple(Layer(f"layers.{index}", _fields(cases, index)) for index in range(num_layers))
    # No byte is above 0x70, so that all are finite in every format.
    memory = (torch.arange(num_layers * 2 * _PAGE, device="cpu") * 37 % 113).to(torch.uint8)
    job = Job(_BLOCKS, (0, _ROWS, _ROWS, _ROWS + 3), range(num_layers), True)

    def bound() -> Backend:
        return make(Layout(layers, 2), [memory.to(device, copy=True).untyped_storage()])

    swapped = job._replace(blocks=_BLOCKS[::-1], bounds=(0, 3, _ROWS, 2 * _ROWS), positions=(1, 0))
    answers = bound().start([job, swapped], False)()
    if any(answer.suspects for answer in answers):
        return "it found NaN in clean bytes"
    tables = (table for answer in answers for table in (answer.by_range, answer.by_layer))
    if {sum(memoryview(table).cast("Q")) % 2**64 for table in tables} != {golden}:
        return "its digest of known bytes is wrong"

    # Each fault gets a token of its own, so that each must raise the flag by itself.
    last, jobs, expected = num_layers - 1, [], []
    for number, (_, offset, rows, _, fault, counts, (heads, head_stride)) in enumerate(cases):
        first = last * 2 * _PAGE + offset + number * rows[-1][1] + (heads - 1) * head_stride
        memory[first : first + len(fault)] = torch.tensor(list(fault), device="cpu")
        jobs.append(job._replace(bounds=(_ROWS + number, _ROWS + number + 1)))
        expected.append(Hit(last, number, 1, *counts, _ROWS + number, heads - 1))
    backend, whole = bound(), Job(_BLOCKS, (_ROWS, 2 * _ROWS), job.layers, False)
    if not all(last in found.suspects for found in backend.start([*jobs, whole], False)()):
        return "it missed a NaN or an Inf"
    if sorted(backend.locate(whole)) != expected:
        return "it placed or counted known faults wrongly"
    both = Job(_BLOCKS, (0, 2 * _ROWS), job.layers, False)
    located = backend.scrub(both, True)()[0].located or Located()
    scrubbed = sum(hit.nan + hit.inf for hit in located.hits)
    if scrubbed != len(cases) or backend.start([both], False)()[0].suspects:
        return "it did not scrub known faults"
    return None


def _fields(cases: Sequence[_Case], layer: int) -> tuple[Field, ...]:
    return tuple(
        Field(
            kind,
            KINDS[kind],
            0,
            layer * 2 * _PAGE + offset,
            _PAGE,
            (
                Axis("head", *heads),
                *(Axis("row", *axis) for axis in rows),
                *(Axis("element", *axis) for axis in elements),
            ),
        )
        for kind, offset, rows, elements, *_, heads in cases
    )
