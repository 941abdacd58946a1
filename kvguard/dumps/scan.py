"""Finds the NaN and Inf in a dump, and says where they are."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from kvguard.dumps.marks import NON_FINITE, LayerMap
from kvguard.dumps.rows import Rows
from kvguard.dumps.tensor import Array
from kvguard.layout import Field

MAX_FINDINGS = 100_000  # Past them, NaN and Inf are still counted and drawn.


@dataclass(slots=True)
class Finding:
    """A finding counts the NaN and Inf of one layer, or of one block of it, and places the first."""

    layer: str
    block: int | None
    nan: int
    inf: int
    token: int | None  # None if the axes are unknown
    head: int | None
    parts: tuple[str, ...]
    slot: int | None  # within the block
    sequence: str
    tensor: str
    index: list[int] | None
    is_layer_guessed: bool  # since the order of the tensor's axes is


@dataclass
class Scan:
    findings: list[Finding] = field(default_factory=list)
    nan: int = 0
    inf: int = 0
    scanned_bytes: int = 0
    unscanned_bytes: int = 0
    unscanned: dict[str, list[str]] = field(default_factory=dict)  # the parts that have no NaN, by layer
    opaque: set[str] = field(default_factory=set)  # the layers with bytes of no known meaning
    layers: set[str] = field(default_factory=set)
    other_tensors: set[str] = field(default_factory=set)  # scanned too, but not placed
    map: LayerMap = field(default_factory=LayerMap)

    @property
    def is_whole(self) -> bool:
        return sum(each.nan + each.inf for each in self.findings) == self.nan + self.inf


def scan_rows(every: Iterable[Rows], advance: Callable[[int], object]) -> Scan:
    """`advance` is told of each count of bytes that is done."""
    scan, found = Scan(), dict[tuple[str, str, int | None], Finding]()
    for rows in every:
        size, marked = len(rows) * rows.token_bytes, [np.empty(0, np.int64)]
        if not rows.field.kind.scanned:
            if rows.tensor.role == "setting":
                continue
            if rows.field.kind.name == "opaque":
                scan.opaque.add(rows.layer)
            scan.unscanned_bytes += size
            if rows.field.part not in (parts := scan.unscanned.setdefault(rows.layer, [])):
                parts.append(rows.field.part)
            advance(size)
            continue
        scan.scanned_bytes += max(size - sum(each.num_bytes for each in rows.tensor.views), 0)
        if not rows.tensor.views:
            (scan.layers if rows.is_placed else scan.other_tensors).add(rows.layer)
        for window in rows.windows():
            masks = non_finite(rows.read(window), rows.field)
            if masks := masks and _outside_views(rows, window, *masks):
                hit = _add_findings(scan, found, rows, window.start, *masks)
                marked += [hit] if rows.is_placed else []
            advance(len(window) * rows.token_bytes)
        scan.map.add(rows, np.concatenate(marked), NON_FINITE)
    order = {key: place for place, key in enumerate(dict.fromkeys(key[:2] for key in found))}
    scan.findings = sorted(found.values(), key=lambda own: (order[own.sequence, own.layer], own.token or 0))
    return scan


def non_finite(values: Array, field: Field) -> tuple[Array, Array] | None:
    """Returns the masks of the NaN and of the Inf, or None if there is neither."""
    kind = field.kind
    magnitudes = values & values.dtype.type(kind.mask)
    if magnitudes.max() < (kind.inf or kind.nan_first):
        return None
    nan = (magnitudes >= kind.nan_first) & (magnitudes <= kind.nan_last)
    inf = (values if field.allow_neg_inf else magnitudes) == kind.inf if kind.inf else np.zeros_like(nan)
    return (nan, inf) if nan.any() or inf.any() else None


def _outside_views(rows: Rows, window: range, nan: Array, inf: Array) -> tuple[Array, Array] | None:
    """What lies in one of a storage's tensors is that tensor's finding."""
    if not (storage := rows.tensor).views:
        return nan, inf
    left = np.flatnonzero(nan | inf)
    for view in storage.views:
        is_held = view.holds(storage.start + (window.start + left) * storage.item_size)
        nan[left[is_held]] = inf[left[is_held]] = False
        left = left[~is_held]
    return (nan, inf) if len(left) else None


def _add_findings(
    scan: Scan,
    found: dict[tuple[str, str, int | None], Finding],
    rows: Rows,
    start: int,
    nan: Array,
    inf: Array,
) -> Array:
    """Adds the findings of one window. Returns the rows that have any."""
    nans, infs = nan.sum((1, 2)), inf.sum((1, 2))
    hit = np.flatnonzero(nans + infs)
    scan.nan, scan.inf = scan.nan + int(nans.sum()), scan.inf + int(infs.sum())
    blocks = rows.block_ids(hit + start)
    firsts = [0] if blocks is None else np.flatnonzero(np.diff(blocks, prepend=-1)).tolist()
    counts = (np.add.reduceat(each[hit], firsts).tolist() for each in (nans, infs))
    for first, own_nan, own_inf in zip(firsts, *counts, strict=True):
        block, at = None if blocks is None else int(blocks[first]), int(hit[first])
        earlier = found.get(key := (rows.sequence, rows.layer, block))
        if not earlier and len(found) >= MAX_FINDINGS:
            continue
        head, element = divmod(int((nan[at] | inf[at]).argmax()), nan.shape[2])
        token = int(rows.tokens(np.array(start + at)))
        found[key] = new = Finding(
            rows.layer,
            block,
            own_nan,
            own_inf,
            token if rows.is_placed else None,
            rows.field.head_offset + head if rows.is_placed and rows.has_heads else None,
            (rows.field.part,) if rows.is_placed else (),
            None if block is None else token % (rows.tokens_per_block or 1),
            rows.sequence,
            rows.tensor.name,
            rows.index(start + at, head, element),
            rows.is_layer_guessed and rows.is_placed,
        )
        if earlier:
            found[key] = own = min(earlier, new, key=lambda each: (each.token or 0, each.head or 0))
            own.parts = tuple(dict.fromkeys(earlier.parts + new.parts))
            own.nan, own.inf = earlier.nan + own_nan, earlier.inf + own_inf
    return hit + start
