"""Saves rows of a pool, and compares them with what the engine then computes for the same tokens."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvguard.agents.agent import Agent, Blocks, Pending, Pools, Starts
from kvguard.agents.audit.rows import Copy, PoolRows
from kvguard.agents.audit.tolerance import (
    MAX_SAMPLES,
    MIN_SAMPLES,
    Judgement,
    Sample,
    Tolerance,
    layer_number,
)
from kvguard.agents.blame import audit_finding
from kvguard.agents.execution import Check, Jobs, ReadBytes
from kvguard.agents.ranges import count_rows
from kvguard.agents.verdict import EMPTY, NULL_BLOCK, Policy, Verdict, bad_block_fields, unless_blocks_lack
from kvguard.check_types import CheckSkipped, CheckType, Reason
from kvguard.events import Identity
from kvguard.events.metrics import SELF, UNKNOWN_PEER
from kvguard.kernels import FirstPass, Job
from kvguard.pool import KVPool, Report, RequestSlots

_TOKENS_OF_A_PROMPT = 32  # prompts that end in the same ones are taken for one
_RUN_SHARE, _BY_TURNS_SHARE = 0.5, 0.75  # of the commonest token, and of the two commonest together


class AuditedPool(NamedTuple):
    place: int  # among the auditor's
    reader: PoolRows
    tolerance: Tolerance


class _SavedRows(NamedTuple):
    pool: AuditedPool
    rows: list[int]
    copy: Copy
    is_run: bool


@dataclass(frozen=True, repr=False)
class Saved:
    """Holds what `Auditor.save` has copied. Only `compare` reads it."""

    request_id: str
    slots: list[RequestSlots]
    start_token: Starts
    prompt: Hashable
    sender: Identity | None
    store: str | None
    own: bool
    parts: list[_SavedRows] = field(default_factory=list)
    error: Exception | None = None
    is_rough: bool = False  # as in a `Sample`


class Auditor(Agent):
    """Gives a second opinion on KV that is finite and intact. The engine does the computing.

    `quantized` says that the model's matrices are multiplied in 8 bits or fewer, which widens the tolerance.

    The model's first layer is the one whose name has 0 as its first number. On a GPU, `save` and
    `compare_async` only enqueue work on the current stream.
    """

    def __init__(
        self,
        pool: Pools,
        policy: str = "observe",
        *,
        quantized: bool = False,
        identity: Identity | None = None,
        collector: str | None = None,
    ) -> None:
        self._policy = Policy.named(policy, "continue")
        super().__init__(pool, (CheckType.AUDIT, CheckType.AUDIT_TOKEN), identity, collector, "")
        self._readers = [PoolRows(each) for each in self._pools]
        self._audited = [
            AuditedPool(place, own, Tolerance(own.layers, own.kinds, own.pool.layout.is_state, quantized))
            for place, own in enumerate(self._readers)
            if own.layers
        ]

    def save(
        self,
        request_id: str,
        blocks: Blocks,
        num_tokens: int,
        *,
        start_token: Starts = 0,
        token_ids: Sequence[int] | None = None,
        sender: Identity | None = None,
        store: str | None = None,
        own: bool = False,
    ) -> Saved:
        """Copies up to 16 of the rows from `start_token` on, and the state after the last token.

        `sender`, `store` or `own` says where they came from. This worker's `own` set its tolerance.

        With `token_ids`, a prompt that is sent many times counts once.
        """
        if sender is not None and not isinstance(sender, Identity):
            raise ValueError(f"sender must be a kvguard.Identity, not {sender!r}")
        slots = self._slots(blocks, num_tokens, start_token)
        prompt: Hashable = request_id
        if token_ids is not None:
            if len(token_ids) < num_tokens:
                raise ValueError(f"token_ids has {len(token_ids)} ids, fewer than the {num_tokens} tokens")
            prompt = tuple(map(int, token_ids[max(num_tokens - _TOKENS_OF_A_PROMPT, 0) : num_tokens]))
        saved = Saved(request_id, slots, start_token, prompt, sender, store, own)
        try:
            wanted = (each for each in self._audited if slots[each.place].bounds)
            return replace(saved, parts=[_save_rows(each, slots[each.place], token_ids) for each in wanted])
        except Exception as error:
            return replace(saved, error=error)

    def compare(self, saved: Saved, blocks: Blocks | None = None) -> Verdict:
        """Call it once the same tokens have been computed again, in place or into these other `blocks`."""
        return self._run(*self._comparison(saved, blocks))

    def compare_async(self, saved: Saved, blocks: Blocks | None = None) -> Pending[Verdict]:
        """It copies the rows in the order of the device's stream, so later work may reuse their blocks."""
        return self._submit(*self._comparison(saved, blocks))

    def _comparison(self, saved: Saved, blocks: Blocks | None) -> tuple[str, "_Comparison"]:
        if not isinstance(saved, Saved) or [each.pool for each in saved.slots] != list(self._pools):
            raise ValueError("compare takes what this auditor's save has returned")
        tokens = saved.slots[0].tokens
        recomputed = saved.slots if blocks is None else self._slots(blocks, tokens, saved.start_token)
        return saved.request_id, _Comparison(saved, recomputed, self._readers, self._policy)


class _Comparison(Check[Verdict]):
    """Copies the new rows as it starts. So it has no evidence."""

    is_odd = False  # it is far off, and proves nothing

    def __init__(
        self, saved: Saved, recomputed: list[RequestSlots], readers: list[PoolRows], policy: Policy
    ) -> None:
        self._saved, self._recomputed, self._readers, self.policy = saved, recomputed, readers, policy
        self._start = saved.start_token if isinstance(saved.start_token, int) else min(saved.start_token)
        is_token = recomputed[0].tokens - self._start == 1
        self.type = CheckType.AUDIT_TOKEN if is_token else CheckType.AUDIT
        self._results: list[Tensor | Copy] = []
        self._judged: list[Judgement] = []
        self.peer = SELF if saved.own else saved.sender.worker if saved.sender else UNKNOWN_PEER

    def jobs(self) -> Jobs:
        if self._saved.error:
            raise self._saved.error
        fences: Jobs = []
        for (place, reader, _), rows, copy, _ in self._saved.parts:
            slots = self._recomputed[place]
            if not all(any(start <= row < stop for start, stop in slots.spans) for row in rows):
                raise CheckSkipped(*NULL_BLOCK)
            _refuse_capture(reader.pool)
            new = reader.read(slots.blocks, rows)
            if not reader.pool.is_async:  # the arithmetic is left to the thread of the checks
                self._results.append(new)
                continue
            self._results.append(reader.measure(copy, new).to("cpu", non_blocking=True))
            # A device runs this job after that copy, so its answer says that the copy has arrived.
            fences.append((reader.pool, [Job(slots.used_blocks[:1], (0, 1), [0], False, locate=False)]))
        return fences

    @property
    def difference(self) -> float:
        return max(judgement.difference for judgement in self._judgements())

    def passes(self, answers: list[list[FirstPass]]) -> ReadBytes | None:
        lacks_blocks = any(slots.lacks_blocks for slots in self._saved.slots)
        is_ok = not lacks_blocks and {judgement.status for judgement in self._judgements()} == {"ok"}
        return self._bytes_read() if is_ok else None

    def _bytes_read(self) -> ReadBytes:
        scanned = unscanned = 0
        for reader, slots in zip(self._readers, self._saved.slots, strict=True):
            rows = min(count_rows(slots.bounds), MAX_SAMPLES)
            scanned += reader.row_bytes * rows
            unscanned += reader.left_out_bytes * rows
        return scanned, unscanned

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        saved, coverage = self._saved, self._coverage()
        lacks_blocks = any(each.lacks_blocks for each in saved.slots)
        if not saved.parts and coverage["unscanned"]:
            detail = "none of the values can be decoded"
            return Verdict(status="unverified", reason=Reason.OPAQUE, detail=detail, **coverage)
        if not saved.parts:
            return unless_blocks_lack(EMPTY, lacks_blocks)
        judged = self._judgements()
        fields = {"difference": self.difference, "peer": self.peer, **coverage}
        if corrupt := [each for each in judged if each.status == "corrupt"]:
            found = min(corrupt, key=lambda each: layer_number(each.layer or ""))
            blocks = ((each.pool.layout.group, block) for each in saved.slots for block in each.used_blocks)
            fields |= {"layer": found.layer, "token": self._start, **bad_block_fields(blocks)}
            return audit_finding(saved.own, saved.sender, saved.store, detail=self._detail(found), **fields)
        self.is_odd = any(each.status == "odd" for each in judged)
        if any(each.status != "ok" for each in judged):
            why = "one odd token is no finding" if self.is_odd else "the tolerance is not known so closely"
            detail = f"it differs by {fields['difference']:.1%}, but {why}"
            return Verdict(status="unverified", reason=Reason.INCONCLUSIVE, detail=detail, **fields)
        return unless_blocks_lack(Verdict(status="ok", **fields), lacks_blocks)

    def _judgements(self) -> list[Judgement]:
        """A tolerance remembers what it has judged, so each part is judged only once."""
        self._judged = self._judged or list(map(self._judge, self._saved.parts, self._results))
        return self._judged

    def _judge(self, part: _SavedRows, result: Tensor | Copy) -> Judgement:
        _, reader, tolerance = part.pool
        measured = result if isinstance(result, Tensor) else reader.measure(part.copy, result)
        if measured.isnan().any():
            raise CheckSkipped(Reason.INCOMPARABLE, "the recomputed KV has NaN or Inf")
        sample = Sample(self.peer, self._saved.prompt, self._saved.own, part.is_run, self._saved.is_rough)
        return tolerance.judge(reader.by_layer(measured).numpy(), sample)

    def _coverage(self) -> dict[str, Any]:
        scanned, unscanned = self._bytes_read()
        wanted = (
            reader for reader, slots in zip(self._readers, self._saved.slots, strict=True) if slots.bounds
        )
        parts = {layer: own for reader in wanted for layer, own in reader.left_out.items()}
        return {"scanned_bytes": scanned, "unscanned_bytes": unscanned, "unscanned": parts}

    def _detail(self, found: Judgement) -> str:
        last = self._recomputed[0].tokens - 1
        tokens = f"token {last}" if last == self._start else f"tokens {self._start} to {last}"
        detail = f"the KV of {tokens} differs from its recomputation by up to {found.difference:.1%}"
        detail += f", first in layer {found.layer!r}"
        return f"{detail}, as in most of the last {found.samples} audits" if found.samples > 1 else detail


def _save_rows(pool: AuditedPool, slots: RequestSlots, token_ids: Sequence[int] | None) -> _SavedRows:
    _refuse_capture(slots.pool)
    rows, layout, is_run = _sampled_rows(slots), slots.pool.layout, False
    if token_ids is not None:
        tokens: Sequence[int] = list(map(layout.row_to_token, rows))
        if layout.is_state or len(rows) < MIN_SAMPLES:
            tokens = range(max(slots.tokens - MAX_SAMPLES, 0), slots.tokens)
        is_run = _is_run([int(token_ids[token]) for token in tokens])
    return _SavedRows(pool, rows, pool.reader.read(slots.blocks, rows), is_run)


def _is_run(token_ids: Sequence[int]) -> bool:
    commonest = [count for _, count in Counter(token_ids).most_common(2)]
    return commonest[0] > _RUN_SHARE * len(token_ids) or sum(commonest) > _BY_TURNS_SHARE * len(token_ids)


def _sampled_rows(slots: RequestSlots) -> list[int]:
    """Returns rows at even distances that end with the last."""
    rows = [row for span in slots.spans for row in range(*span)]
    return rows[:: -max(len(rows) // MAX_SAMPLES, 1)][:MAX_SAMPLES][::-1]


def _refuse_capture(pool: KVPool) -> None:
    if pool.is_async and pool.buffers[0].device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise CheckSkipped(Reason.GRAPH_CAPTURE, "a CUDA graph is being captured")
