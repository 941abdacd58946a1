"""What each byte of a block means. Plain data: nothing here imports torch."""

from kvguard.layout.kinds import KINDS, Kind, kind_named
from kvguard.layout.model import Axis, Field, Layer, Layout

__all__ = ["KINDS", "Axis", "Field", "Kind", "Layer", "Layout", "kind_named"]
