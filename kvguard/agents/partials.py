"""Lets a pipeline stage use a seal whose range digests also sum over other stages' layers."""

from array import array
from collections.abc import Sequence

from kvguard.agents.ranges import find_range, to_spans
from kvguard.agents.seal import Seal, SealedGroup
from kvguard.agents.shards import Overlap
from kvguard.pool import Digest


def own_share(
    group: SealedGroup, digest: Digest, overlap: Overlap, partials: Sequence[Seal], start: int
) -> tuple[SealedGroup, Digest] | None:
    """Returns what the sender would have sealed of this rank's layers alone, if the others' are intact.

    The partial seals must make up all the rest. One with a longer prefix of its own proves nothing.
    """
    own = [group.layers[place] for place in overlap.places]
    rest = set(group.layers) - set(own)
    parts = [
        (part, sums)
        for seal in partials
        for part, sums in zip(seal._manifest.groups, seal._digests, strict=True)
        if part.group == group.group and rest.issuperset(part.layers) and (part.start or 0) <= start
    ]
    if not parts or overlap.incomparable or any(part.ranges != parts[0][0].ranges for part, _ in parts):
        return None
    spans, sealed = to_spans(parts[0][0].bounds), to_spans(group.bounds)
    columns = [find_range(group.bounds, start) or 0 for start, _ in spans]
    if not spans or not sealed or [sealed[column] for column in columns] != spans:
        return None

    table, left = memoryview(digest.by_range).cast("Q"), array("Q")
    for head in group.heads:
        row, missing = (
            [table[(head - group.heads.start) * len(sealed) + column] for column in columns],
            set(rest),
        )
        for part, sums in parts if head in overlap.masks else ():
            if head in part.heads and missing.issuperset(part.layers):
                missing -= set(part.layers)
                theirs = memoryview(sums.by_range).cast("Q")[(head - part.heads.start) * len(spans) :]
                row = [(total - other) % 2**64 for total, other in zip(row, theirs, strict=False)]
        if missing and head in overlap.masks:
            return None
        left.extend(row)

    width = 8 * len(group.heads)
    by_layer = b"".join(digest.by_layer[place * width : (place + 1) * width] for place in overlap.places)
    dirty = group.non_finite and group.non_finite.model_copy(
        update={"ranges": tuple(i for i, column in enumerate(columns) if column in group.non_finite.ranges)}
    )
    changes = {
        "layers": own,
        "layer_shapes": [group.layer_shapes[place] for place in overlap.places],
        "scales": (),
    }
    share = SealedGroup.model_validate(
        {**dict(group), **changes, "ranges": parts[0][0].ranges, "non_finite": dirty}
    )
    return share, Digest(left.tobytes(), by_layer if spans == sealed else b"")
