"""Finds which layers and heads of a pool a seal covers, as under heterogeneous TP or PP."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from kvguard.agents.seal import Packing, SealedPart, Shape, layer_shape, packing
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
    even: bool  # both sides hold the same parts at each shared head
    incomparable: bool  # both hold a layer whose bytes do not compare
    mismatch: Mismatch | None


class Shard:
    """Describes the layers and heads that one rank's pool holds, and remembers how senders' overlap them."""

    def __init__(self, layout: Layout) -> None:
        self.layer_index = {layer.name: index for index, layer in enumerate(layout.layers)}
        self.masks: dict[int, int] = {}  # all that the seals must cover, in the form of `Overlap.masks`
        for index, layer in enumerate(layout.layers):
            for head in layer.heads:
                self.masks[head] = self.masks.get(head, 0) | 1 << index
        self.overlap = lru_cache(maxsize=128)(partial(_find_overlap, layout))


def _find_overlap(
    layout: Layout,
    names: Sequence[str],
    shapes: Sequence[Shape],
    layer_shapes: Sequence[int],
    their_packing: Packing,
) -> Overlap:
    own = {layer.name: index for index, layer in enumerate(layout.layers)}
    layers, places, masks = [], [], dict[int, int]()
    uneven, incomparable, orders = set(), False, (None, packing(layout).opaque_order)
    paged_alike = their_packing.block_size == layout.block_size and their_packing.opaque_order in orders
    for place, name in enumerate(names):
        if (index := own.get(name)) is None:
            continue
        theirs, ours = shapes[layer_shapes[place]], layer_shape(layout.layers[index])
        if mismatch := _mismatch(name, theirs, ours, their_packing.tokens_per_row, layout.tokens_per_row):
            return Overlap((), (), {}, False, False, False, mismatch)
        if not _comparable(theirs, ours, paged_alike):
            incomparable = True
            continue
        for head in layout.heads:
            if _parts_at(theirs, head) != _parts_at(ours, head):
                uneven.add(head)
            elif _parts_at(ours, head):
                masks[head] = masks.get(head, 0) | 1 << index
        layers.append(index)
        places.append(place)
    even = not uneven & masks.keys()
    return Overlap(
        tuple(layers), tuple(places), masks, even and len(layers) == len(names), even, incomparable, None
    )


def _parts_at(shape: Shape, head: int) -> set[str]:
    return {part.name for part in shape if head in part.heads}


def _opaque(shape: Sequence[SealedPart]) -> bool:
    return any(part.format == "opaque" for part in shape)


def _mismatch(layer: str, theirs: Shape, ours: Shape, their_tokens: int, our_tokens: int) -> Mismatch | None:
    def differ(differs: str, what: str, there: object, here: object) -> Mismatch:
        return Mismatch(differs, f"{what} {there} on the sender and {here} here", layer)

    if their_tokens != our_tokens:
        return differ("geometry", f"the tokens in a row of layer {layer!r} are", their_tokens, our_tokens)
    if _opaque((*theirs, *ours)):
        return None
    sent = {part.name: part for part in theirs}
    for part in (part for part in ours if part.name in sent):
        other, what = sent[part.name], f"{part.name!r} of layer {layer!r}"
        if other.format != part.format:
            return differ("format", f"{what} is", repr(other.format), repr(part.format))
        # A side with no head axis has them all in its row, and so has a state that is not split by head.
        narrow, wide = sorted((other, part), key=lambda each: each.row_bytes)
        if our_tokens:
            folded = wide.num_heads == 1 and narrow.row_bytes and not wide.row_bytes % narrow.row_bytes
        else:
            folded = 1 in (other.num_heads, part.num_heads)
        if other.row_bytes != part.row_bytes and not folded:
            return differ("geometry", f"a row of {what} has", f"{other.row_bytes} bytes", part.row_bytes)
    there, here = (sorted({part.format for part in shape}) for shape in (theirs, ours))
    if there != here:
        return differ("format", f"layer {layer!r} is", there, here)
    names = [part.name for part in ours]
    if sent.keys() & names and sent.keys() != set(names):
        return differ("format", f"the parts of layer {layer!r} are", list(sent), names)
    return None


def _comparable(theirs: Shape, ours: Shape, paged_alike: bool) -> bool:
    """Nobody knows where an opaque block keeps a token or a head, so those must be laid out just alike."""
    if sorted(part[:3] for part in theirs) != sorted(part[:3] for part in ours):
        return False
    pairs = zip(sorted(theirs), sorted(ours), strict=True)
    same_heads = all(a.heads == b.heads or not set(a.heads) & set(b.heads) for a, b in pairs)
    return not _opaque(ours) or (paged_alike and same_heads)
