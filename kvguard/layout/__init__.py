"""Describes what each byte of a block means. It is plain data: nothing here imports torch."""

from kvguard.layout.kinds import KINDS, Kind, kind_named
from kvguard.layout.model import Axis, Field, Layer, Layout
from kvguard.layout.segments import Format, Segment

__all__ = ["KINDS", "Axis", "Field", "Format", "Kind", "Layer", "Layout", "Segment", "kind_named"]
