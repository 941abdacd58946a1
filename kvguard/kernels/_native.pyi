from collections.abc import Sequence
from typing import TypeAlias

_Axes: TypeAlias = Sequence[tuple[int, int]]

class Kind:
    def __init__(
        self, width: int, mask: int, nan_first: int, nan_last: int, inf: int, allow_neg_inf: bool, /
    ) -> None: ...

class Field:
    def __init__(
        self,
        address: int,
        block_stride: int,
        kind: Kind,
        first_head: int,
        heads: _Axes,
        rows: _Axes,
        elements: _Axes,
        weights: Sequence[int],
        /,
    ) -> None: ...

class Plan:
    def __init__(self, layers: Sequence[Sequence[Field]], num_blocks: int, isa: str, /) -> None: ...
    def scan(
        self,
        blocks: Sequence[int],
        bounds: Sequence[int],
        layers: Sequence[int],
        digest: bool,
        positions: Sequence[int],
        threads: int,
        revoked: int,
        /,
    ) -> tuple[list[int], bytes, bytes]: ...
    def locate(
        self, blocks: Sequence[int], bounds: Sequence[int], layers: Sequence[int], /
    ) -> list[tuple[int, int, int, int, int, int, int]]: ...

_Rows: TypeAlias = tuple[int, ...]

class EngineLoops:
    def __init__(self, isa: str, /) -> None: ...
    def flag(
        self, threads: int, x: _Rows, width: int, flip: int, mask: int, first_bad: int, flags: int, /
    ) -> None: ...
    def norm(
        self,
        threads: int,
        x: _Rows,
        dtype: int,
        residual: int,
        weight: int,
        eps: float,
        output: int,
        out: int,
        scales: int,
        block: int,
        flags: int,
        /,
    ) -> None: ...
    def nvfp4(
        self,
        threads: int,
        x: _Rows,
        dtype: int,
        global_scale: int,
        swizzled: bool,
        mask: bool,
        out: int,
        scales: int,
        flags: int,
        /,
    ) -> None: ...
    def logits(
        self, threads: int, x: _Rows, dtype: int, requests: int, sanitise: bool, flags: int, stride: int, /
    ) -> None: ...

def isas() -> list[str]: ...
def plain_read(isa: str, table: int, count: int, length: int, streams: int, prefetch: bool, /) -> int: ...
