"""Defines number formats by the bit patterns of their NaN and Inf."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    """With `x` the element as an unsigned integer, it is NaN when `nan_first <= x & mask <= nan_last`,
    and Inf when `inf` is not zero and `x & mask == inf`."""

    name: str
    width: int
    mask: int = 0
    nan_first: int = 0
    nan_last: int = 0
    inf: int = 0

    @property
    def scanned(self) -> bool:
        """Is False for bytes that have no NaN, or whose meaning is unknown: those are only digested."""
        return self.mask != 0


KINDS = {
    kind.name: kind
    for kind in (
        Kind("f32", 4, 0x7FFFFFFF, 0x7F800001, 0x7FFFFFFF, 0x7F800000),
        Kind("f16", 2, 0x7FFF, 0x7C01, 0x7FFF, 0x7C00),
        Kind("bf16", 2, 0x7FFF, 0x7F81, 0x7FFF, 0x7F80),
        Kind("fp8_e4m3", 1, 0x7F, 0x7F, 0x7F),
        Kind("fp8_e4m3fnuz", 1, 0xFF, 0x80, 0x80),
        Kind("fp8_e5m2", 1, 0x7F, 0x7D, 0x7F, 0x7C),
        Kind("e8m0", 1, 0xFF, 0xFF, 0xFF),
        # These have no NaN. Packed ones are counted in bytes.
        Kind("e2m1", 1),
        Kind("int8", 1),
        Kind("int4", 1),
        Kind("bytes", 1),
        # In opaque bytes, not even the rows are known to be tokens.
        Kind("opaque", 1),
    )
}

_ALIASES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "fp8_e4m3fn": "fp8_e4m3"}


def kind_named(name: str, also: Iterable[str] = ()) -> Kind:
    key = str(name).strip().lower()
    if key == "fp8":
        raise ValueError(
            'format "fp8" is ambiguous, and its kinds have different NaNs: '
            "pass fp8_e4m3 (NVIDIA), fp8_e4m3fnuz (AMD MI300) or fp8_e5m2"
        )
    if (kind := KINDS.get(_ALIASES.get(key, key))) is None:
        raise ValueError(f"unknown format {name!r}: use one of {', '.join([*KINDS, *also])}")
    return kind
