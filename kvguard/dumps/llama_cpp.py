"""Lists the tensors of the file in which llama.cpp has saved a slot.

After the prompt's tokens come the model's caches. Each has its cells' positions, and then a table of rows for
each layer. It records the layers' types, but not their heads, nor which of a model's layers a cache has.
"""

import struct
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from kvguard.dumps.tensor import Array, SavedTensor, dense, unread

MAGIC = b"qsgg"
_FLOATS = {0: "float32", 1: "float16", 30: "bfloat16"}  # by ggml's number
# A quantised block of 32 values begins with one or two float16, and these are its bytes.
_BLOCKS = {2: (1, 18), 3: (2, 20), 6: (1, 22), 7: (2, 24), 8: (1, 34), 20: (1, 18)}
_CELL_EXTRAS = 0, 8, 12  # the bytes that some models add to a cell
_MAX_LAYERS, _MAX_STREAMS, _MAX_POSITION = 4096, 256, 1 << 26


class _Reader:
    def __init__(self, file: Path, raw: BinaryIO) -> None:
        self.file, self.raw = file, raw
        self.size = file.stat().st_size

    def take(self, form: str) -> Any:
        self.skip(size := struct.calcsize(f"<{form}"))
        self.raw.seek(-size, 1)
        return struct.unpack(f"<{form}", self.raw.read(size))

    def skip(self, count: int) -> int:
        """Returns where it was."""
        if (start := self.raw.tell()) + count > self.size:
            raise EOFError(f"{start + count - self.size:,} bytes are missing")
        self.raw.seek(count, 1)
        return start


def slot_tensors(file: Path) -> list[SavedTensor]:
    with file.open("rb") as raw:
        reader = _Reader(file, raw)
        _, _, count = reader.take("4sII")
        tokens = dense("token_ids", file, reader.skip(4 * count), (count,), "int32", role="other")
        caches: list[list[SavedTensor]] = []
        rest = []
        while (start := raw.tell()) < reader.size:
            try:
                caches.append(_next_cache(reader))
            except ValueError:
                rest = [unread(file, "it is of no layout that kvguard knows", start, "the end of the slot")]
                break
    if len(caches) > 1:  # then a layer's number in its cache is not that in the model
        caches = [
            [
                replace(each, name=f"cache {n} {each.name}", layer=f"cache {n} part {each.layer}")
                for each in own
            ]
            for n, own in enumerate(caches)
        ]
    return [tokens, *(each for own in caches for each in own), *rest]


def _next_cache(reader: _Reader) -> list[SavedTensor]:
    """Nothing says which kind of cache comes next, so each is tried."""
    start, cut = reader.raw.tell(), None
    for extra in (*_CELL_EXTRAS, None):
        reader.raw.seek(start)
        try:
            return list(_state(reader) if extra is None else _attention(reader, extra))
        except EOFError as error:
            cut = cut or error
        except ValueError:
            continue
    raise cut or ValueError


def _attention(reader: _Reader, extra: int) -> Iterator[SavedTensor]:
    (streams,) = reader.take("I")
    _expect(0 < streams <= _MAX_STREAMS)
    for _ in range(streams):
        if (positions := _positions(reader, 1, extra)) is None:
            continue
        is_transposed, layers = reader.take("II")
        _expect(is_transposed <= 1 and 0 < layers <= _MAX_LAYERS)
        for part in "KV":
            for layer in range(layers):
                table = _columns if part == "V" and is_transposed else _rows
                for suffix, tensor in table(reader, f"{layer}.{part}", len(positions)):
                    yield replace(tensor, layer=str(layer), part=part + suffix, tokens=positions)


def _state(reader: _Reader) -> Iterator[SavedTensor]:
    """It has each recurrent layer's convolution, and then each one's matrix, up to the end of the file."""
    _expect((positions := _positions(reader, 0, 0)) is not None and len(positions) == 1)
    is_transposed, layers = reader.take("II")
    _expect(not is_transposed and 0 < layers <= _MAX_LAYERS)
    for number in range(2 * layers):
        if reader.raw.tell() < reader.size:
            yield from (
                replace(own, dims=None, role="other") for _, own in _rows(reader, f"state {number}", 1)
            )


def _positions(reader: _Reader, sequences: int, extra: int) -> Array | None:
    (count,) = reader.take("I")
    if not count:
        return None
    _expect(reader.take("iI")[1] == sequences)
    reader.raw.seek(-8, 1)
    width = 2 + extra // 4 + sequences
    cells = np.fromfile(reader.file, "<i4", count * width, offset=reader.skip(4 * count * width)).reshape(
        -1, width
    )
    _expect(bool(((cells[:, 1] == sequences) & (cells[:, 0] >= 0) & (cells[:, 0] < _MAX_POSITION)).all()))
    return cells[:, 0].astype(np.int64)


def _rows(reader: _Reader, name: str, count: int) -> Iterator[tuple[str, SavedTensor]]:
    """Yields each tensor with the end of its part's name."""
    kind, row_bytes = reader.take("iQ")
    _expect((kind in _FLOATS or kind in _BLOCKS) and row_bytes < 1 << 32)
    start = reader.skip(count * row_bytes)
    if dtype := _FLOATS.get(kind):
        width = row_bytes // dense(name, reader.file, 0, (), dtype).item_size
        yield "", dense(name, reader.file, start, (count, width), dtype, dims="token dim")
        return
    floats, size = _BLOCKS[kind]
    scales = SavedTensor(
        f"{name}_scale",
        reader.file,
        start,
        (count, row_bytes // size, floats),
        (row_bytes // 2, size // 2, 1),
        "float16",
        2,
        dims="token dim0 dim1",
    )
    yield "_scale", scales
    shape = count, row_bytes // size, size - 2 * floats
    codes = replace(scales, name=name, start=start + 2 * floats, shape=shape, strides=(row_bytes, size, 1))
    yield "", replace(codes, dtype="int8", item_size=1, role="packed")


def _columns(reader: _Reader, name: str, count: int) -> Iterator[tuple[str, SavedTensor]]:
    kind, item_size, width = reader.take("iII")
    _expect(kind in _FLOATS and item_size in (2, 4))
    start = reader.skip(count * width * item_size)
    yield "", dense(name, reader.file, start, (width, count), _FLOATS[kind], dims="dim token")


def _expect(holds: bool) -> None:
    if not holds:
        raise ValueError
