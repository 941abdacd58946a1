"""Which layers and heads of a pool a seal can vouch for."""

from collections.abc import Sequence
from typing import NamedTuple

from kvguard.agents.manifest import Part, Shape, shape_of
from kvguard.layout import Layout


class Mismatch(NamedTuple):
    """The two sides give the same bytes different meanings."""

    differs: str
    detail: str
    layer: str | None = None


class Overlap(NamedTuple):
    layers: tuple[int, ...]  # the pool's layers that compare, in the seal's order
    places: tuple[int, ...]  # of each, among the seal's
    masks: dict[int, int]  # for each shared head, a bit for each of the pool's layers that compares there
    whole: bool  # a sum over `layers` is one over the seal's layers, so that the ranges' digests compare
    unlike: bool  # both hold a layer whose bytes do not compare
    mismatch: Mismatch | None


def masks_of(layout: Layout) -> dict[int, int]:
    """What there is to vouch for, in the form of `Overlap.masks`."""
    masks: dict[int, int] = {}
    for index, layer in enumerate(layout.layers):
        for head in layer.heads:
            masks[head] = masks.get(head, 0) | 1 << index
    return masks


def overlap_of(
    layout: Layout,
    names: Sequence[str],
    shapes: Sequence[Shape],
    layer_shapes: Sequence[int],
    block_size: int,
) -> Overlap:
    own = {layer.name: index for index, layer in enumerate(layout.layers)}
    layers, places, masks = [], [], dict[int, int]()
    uneven, unlike = set(), False
    for place, name in enumerate(names):
        if (index := own.get(name)) is None:
            continue
        layer = layout.layers[index]
        theirs, ours = shapes[layer_shapes[place]], shape_of(layer)
        if mismatch := _mismatch(name, theirs, ours):
            return Overlap((), (), {}, False, False, mismatch)
        if not _comparable(theirs, ours, block_size == layout.block_size):
            unlike = True
            continue
        for head in layout.heads:
            if _parts_at(theirs, head) != _parts_at(ours, head):
                uneven.add(head)
            elif _parts_at(ours, head):
                masks[head] = masks.get(head, 0) | 1 << index
        layers.append(index)
        places.append(place)
    whole = len(layers) == len(names) and not uneven & masks.keys()
    return Overlap(tuple(layers), tuple(places), masks, whole, unlike, None)


def _parts_at(shape: Shape, head: int) -> set[str]:
    return {part.name for part in shape if head in part.heads}


def _opaque(shape: Sequence[Part]) -> bool:
    return any(part.format == "opaque" for part in shape)


def _mismatch(layer: str, theirs: Shape, ours: Shape) -> Mismatch | None:
    def differ(differs: str, what: str, there: object, here: object) -> Mismatch:
        return Mismatch(differs, f"{what} {there} on the sender and {here} here", layer)

    sent = {part.name: part for part in theirs}
    for part in ours:
        if (other := sent.get(part.name)) is None or _opaque((part, other)):
            continue
        what = f"{part.name!r} of layer {layer!r}"
        if other.format != part.format:
            return differ("format", f"{what} is", repr(other.format), repr(part.format))
        if other.row_bytes != part.row_bytes:
            return differ("geometry", f"a row of {what} has", f"{other.row_bytes} bytes", part.row_bytes)
    there, here = (sorted({part.format for part in shape}) for shape in (theirs, ours))
    if not _opaque((*theirs, *ours)) and not set(there) & set(here):
        return differ("format", f"layer {layer!r} is", there, here)
    return None


def _comparable(theirs: Shape, ours: Shape, same_block_size: bool) -> bool:
    """Nobody knows that opaque rows are tokens, so those must also be cut into blocks alike."""
    alike = sorted(part[:3] for part in theirs) == sorted(part[:3] for part in ours)
    return alike and (same_block_size or not _opaque(ours))
