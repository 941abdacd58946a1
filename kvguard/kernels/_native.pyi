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
        threads: int,
        /,
    ) -> tuple[list[int], bytes, bytes]: ...
    def locate(
        self, blocks: Sequence[int], bounds: Sequence[int], layers: Sequence[int], /
    ) -> list[tuple[int, int, int, int, int, int, int]]: ...

def isas() -> list[str]: ...
def plain_read(isa: str, table: int, count: int, length: int, streams: int, prefetch: bool, /) -> int: ...
