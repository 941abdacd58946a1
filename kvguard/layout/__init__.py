"""Describes what each byte of a block means. It is plain data: nothing here imports torch.

A layer is a list of fields. A field's elements have one number format, and lie at `buffer + offset + block *
block_stride + sum(index * stride)`. Kernels test bits and never guess a format, because 0x80 is -0 in e4m3fn
and NaN in e4m3fnuz.

So a cache format is data, and needs no kernel. To add one:

1. Describe it in `formats.py`, or a new number format in `kinds.py`, and list it in docs/api.md.
2. Write an encoder in `tests/formats/encoders.py`, from the engine's source and with none of this package.
3. Map the engine's cache type to it, in the `formats.py` of that integration. Until then it is opaque.
"""

from kvguard.layout.kinds import KINDS, Kind, kind_named
from kvguard.layout.model import Axis, Field, Layer, Layout
from kvguard.layout.segments import Format, Segment

__all__ = ["KINDS", "Axis", "Field", "Format", "Kind", "Layer", "Layout", "Segment", "kind_named"]
