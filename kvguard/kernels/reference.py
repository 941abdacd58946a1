"""Runs both passes in plain torch, slowly and on any device. The other backends are tested against it."""

from collections.abc import Callable, Iterator, Sequence
from struct import pack

import torch
from torch import Tensor

from kvguard.kernels.backend import FirstPass, Hit, Job, read_now, read_unless_revoked, scrub_now
from kvguard.kernels.keys import ROW_KEY_START, WORD_KEY_STEP, as_int64, head_weights
from kvguard.kernels.views import FieldBytes, zero_blocks
from kvguard.layout import Field, Layout

_WORD = 0xFFFFFFFF
_CHUNK_BYTES = 1 << 18


class ReferenceBackend:
    name = "reference"

    def __init__(self, layout: Layout, buffers: Sequence[torch.UntypedStorage]) -> None:
        self._layout = layout
        self._buffers = buffers

    def start(self, jobs: Sequence[Job], background: bool) -> Callable[[], list[FirstPass]]:
        return lambda: [read_unless_revoked(job, self._first_pass) for job in jobs]

    def locate(self, job: Job) -> list[Hit]:
        hits: dict[tuple[int, int, int], Hit] = {}
        for index in job.layers:
            for number, field in enumerate(self._layout.layers[index].fields):
                for tokens, _, rows in self._rows(job, field):
                    nan, inf = (bad.sum(-1) for bad in _find_nonfinite(rows, field))
                    places = tokens // self._layout.block_size
                    for place in places[(nan + inf).any(-1)].unique().tolist():
                        nans, infs = nan[places == place], inf[places == place]
                        row, head = (nans + infs).nonzero()[0].tolist()
                        first = Hit(index, number, place, 0, 0, int(tokens[places == place][row]), head)
                        hit = hits.get(first[:3], first)
                        hits[first[:3]] = hit._replace(
                            nan=hit.nan + int(nans.sum()), inf=hit.inf + int(infs.sum())
                        )
        return list(hits.values())

    def zero(self, blocks: Sequence[int], first_row: int, background: bool) -> None:
        zero_blocks(self._layout, self._buffers, blocks, first_row)

    read_ahead = read_now
    scrub = scrub_now

    def _first_pass(self, job: Job) -> FirstPass:
        heads = self._layout.heads
        by_range = torch.zeros(len(heads), len(job.bounds) // 2, dtype=torch.int64, device="cpu")
        by_layer = torch.zeros(len(job.layers), len(heads), dtype=torch.int64, device="cpu")
        suspects = set()
        for place, index in enumerate(job.layers):
            layer = self._layout.layers[index]
            for field in layer.fields:
                own = slice(field.heads.start - heads.start, field.heads.stop - heads.start)
                for tokens, ranges, rows in self._rows(job, field):
                    if any(bad.any() for bad in _find_nonfinite(rows, field)):
                        suspects.add(index)
                    if job.digest:
                        sums = _digest(rows, self._keyed(job, tokens), head_weights(layer, field))
                        by_range[own].index_add_(1, ranges, sums.T)
                        by_layer[place, own] += sums.sum(0)
        tables = (table.flatten().tolist() if job.digest else [] for table in (by_range, by_layer))
        ranges_table, layers_table = (pack(f"<{len(sums)}q", *sums) for sums in tables)
        return FirstPass(sorted(suspects), ranges_table, layers_table)

    def _keyed(self, job: Job, tokens: Tensor) -> Tensor:
        """Returns the numbers by which these rows are keyed."""
        if not job.positions:
            return tokens
        size = self._layout.block_size
        return torch.tensor(list(job.positions), device="cpu")[tokens // size] * size + tokens % size

    def _rows(self, job: Job, field: Field) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields chunks of tokens, each token's range index, and their bytes as [token, head, byte]."""
        source = FieldBytes(self._layout, self._buffers, field)
        bounds = torch.tensor(list(job.bounds), dtype=torch.int64, device="cpu")
        step = max(1, _CHUNK_BYTES // (len(field.heads) * field.row_bytes))
        for start in range(job.bounds[0], job.bounds[-1], step) if job.bounds else ():
            tokens = torch.arange(start, min(start + step, job.bounds[-1]), device="cpu")
            passed = torch.bucketize(tokens, bounds, right=True)
            tokens, ranges = tokens[passed % 2 == 1], passed[passed % 2 == 1] // 2
            size = self._layout.block_size
            blocks = job.blocks[start // size : (start + step) // size + 1]
            yield tokens, ranges, source.read(blocks, tokens - start // size * size)


def _to_integers(rows: Tensor, width: int) -> Tensor:
    """Reads each `width` bytes as a little-endian unsigned integer."""
    groups = rows.unflatten(-1, (-1, width)).long()
    return torch.sum(groups << 8 * torch.arange(width, device="cpu"), -1)


def _find_nonfinite(rows: Tensor, field: Field) -> tuple[Tensor, Tensor]:
    """Returns a mask of the NaNs, and a mask of the Infs that are not allowed."""
    kind = field.kind
    bits = _to_integers(rows, kind.width)
    magnitude = bits & kind.mask
    nan = (magnitude >= kind.nan_first) & (magnitude <= kind.nan_last) & kind.scanned
    return nan, ((bits if field.allow_neg_inf else magnitude) == kind.inf) & (kind.inf != 0)


def _mix(x: Tensor) -> Tensor:
    x = x & _WORD
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x.bitwise_xor(x >> 16)


def _digest(rows: Tensor, tokens: Tensor, weights: list[int]) -> Tensor:
    """Returns one sum for each token and head. int64 arithmetic wraps just as arithmetic mod 2**64 does."""
    words = _to_integers(torch.nn.functional.pad(rows, (0, -rows.shape[-1] % 8)), 4).unflatten(-1, (-1, 2))
    row_keys = _mix(2 * tokens[:, None] + torch.arange(2, device="cpu") + ROW_KEY_START) | 1
    word_keys = _mix(torch.arange(1, 2 * words.shape[-2] + 1, device="cpu") * WORD_KEY_STEP).view(-1, 2) | 1
    low, high = (words + row_keys[:, None, None] * word_keys & _WORD).unbind(-1)
    sums: Tensor = (low * high + low + (high << 32)).sum(-1)
    return sums * torch.tensor(list(map(as_int64, weights)), device="cpu")
