"""Saves the rows that an engine is about to compute again, for an audit or a doubt, and compares them."""

import random
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import torch

from kvguard.agents import Verdict
from kvguard.agents.audit.auditor import Saved
from kvguard.agents.audit.serving import Judge, KeptRows, ServingAuditor
from kvguard.agents.audit.tolerance import MAX_PEERS, MAX_SAMPLES
from kvguard.agents.fingerprint import is_quantised_otherwise
from kvguard.agents.reporter import drills
from kvguard.agents.verdict import Action, Doubt
from kvguard.integrations.common.decode import DecodeSide, Transfer
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.request import Audit, Decision, Tables
from kvguard.integrations.common.settings import GuardSettings

PASSES_TO_BE_TRUSTED = 4  # audits in a row, of a sender that was found to compute wrongly
_PASS_WITHOUT_SAMPLE = 1 / 256  # so that distrust ends in a model with only recurrent state too
_MAX_DOUBTS = 16  # whose rows are kept at once

Decide = Callable[[], list[Decision]]


class _Audited(NamedTuple):
    saved: Saved
    transfer: Transfer | None


class _Doubted(NamedTuple):
    doubt: Doubt
    rows: list[KeptRows]


class AuditSide:
    """`WorkerGuard` says what each method is for."""

    def __init__(
        self,
        cache: WorkerPools,
        decode: DecodeSide,
        decisions: list[Decision],
        settings: GuardSettings,
    ) -> None:
        self._cache, self._decode, self._decisions = cache, decode, decisions
        self.controls = settings.controls
        self._auditor = ServingAuditor(
            [cache.pools[place] for place in cache.audited],
            quantized=cache.quantized,
            identity=settings.identity,
            collector=settings.collector,
        )
        self._audited: dict[str, _Audited] = {}  # by audit
        self.started: list[Decide] = []  # the comparisons that are enqueued. Any thread may end one.
        self._lock = threading.Lock()  # for the next two, which change only after a failure
        self._doubted: dict[str, _Doubted | Saved] = {}  # by request
        self._passes_due: dict[str, float] = {}  # by sender
        self._random = random.Random(0)

    def save(self, audit: Audit) -> None:
        if audit.request_id in drills:  # whose damage would be blamed on a worker
            return
        transfer = self._decode.verified(audit.request_id) if audit.source == "transfer" else None
        if (transfer or audit.source != "transfer") and (saved := self._save(audit, transfer)):
            self._audited[audit.audit_id] = _Audited(saved, transfer)

    def keep(self, request_id: str, doubt: Doubt) -> Decision | None:
        """Keeps a sample of what a check doubts."""
        if rows := self._auditor.keep(doubt):
            self._remember(request_id, _Doubted(doubt, rows))
        elif doubt.of_identity:
            finding = self._auditor.convict(request_id, doubt, self.controls.actions.on_corrupt)
            return Decision.of(request_id, finding)
        stop = max((each.rows[-1] + 1 for each in rows), default=0)
        return Decision.doubt(request_id, doubt.finding.bad_blocks, stop)

    def unless_trusted(self, request_id: str) -> Decision | None:
        """Doubts an intact transfer if its sender has been found to compute wrongly."""
        transfer = self._decode.verified(request_id) if self._passes_due and self.controls.enforces else None
        if transfer and not transfer.request.has_first_token and self._is_distrusted(transfer):
            return self._doubt_transfer(transfer, [])
        return None

    def recomputed(self, audit_id: str, tables: Tables | None, action: Action | None) -> None:
        if audit := self._audited.pop(audit_id, None):
            self._compare(audit_id, audit, tables, action or self.controls.actions.on_corrupt)
        elif tables is not None:
            with self._lock:
                doubted = self._doubted.pop(audit_id, None)
            if doubted:
                self._settle(audit_id, doubted, tables)

    def dropped(self, audit_id: str) -> None:
        self._audited.pop(audit_id, None)

    def _save(self, audit: Audit, transfer: Transfer | None) -> Saved | None:
        token_ids, stop = audit.token_ids, audit.num_tokens
        seals, is_rough = [], self._cache.may_be_lossy and audit.source == "cache"
        if transfer:
            seals = [seal for seal in transfer.seals if seal.num_tokens >= stop]
            token_ids = token_ids or transfer.request.token_ids
            is_rough = any(is_quantised_otherwise(seal, transfer.request.keys) for seal in seals)
            self._cache.may_be_lossy |= is_rough  # its blocks become prefix hits
            # Only a seal proves that the sender computed the last token, and so that its row is not stale.
            if not seals and min(audit.starts) == stop - 1:
                return None
        starts = self._cache.by_pool(audit.starts)
        if all(starts[place] >= stop for place in self._cache.audited):
            return None
        saved = self._auditor.save(
            audit.request_id,
            self._tables(audit.tables, stop),
            stop,
            start_token=[starts[place] for place in self._cache.audited],
            token_ids=token_ids,
            sender=seals[0].sender if seals else None,
            store=audit.store,
            own=audit.source == "own",
        )
        return replace(saved, is_rough=True) if is_rough else saved

    def _compare(self, audit_id: str, audit: _Audited, tables: Tables | None, action: Action) -> None:
        saved = audit.saved
        blocks = None if tables is None else self._tables(tables, saved.slots[0].tokens)
        if not self.controls.enforces:
            self._auditor.compare_async(saved, blocks)
            return
        judge = self._auditor.start_comparison(saved, blocks, action)
        self.started.append(partial(self._decide_on, audit_id, audit, judge, tables is None))

    def _decide_on(self, audit_id: str, audit: _Audited, judge: Judge, is_in_place: bool) -> list[Decision]:
        saved, transfer = audit
        verdict, is_far_off = judge()
        # Its sender may have been found wrong since the transfer was verified.
        if not (is_far_off or (transfer and self._is_distrusted(transfer))):
            return []
        # Either the transfer is wrong, or the prefix hit over which its last token was computed again.
        blocks = list(chain(*transfer.request.tables)) if transfer and is_in_place else []
        if verdict and verdict.status == "corrupt":
            decision = Decision.corrupt(saved.request_id, verdict.action, blocks)
            of_sender = self._judge_sender(saved, verdict, is_far_off)
            return [*of_sender, decision._replace(request_id=audit_id, cause="audit")]
        if not (transfer and blocks):
            return []
        doubt = self._doubt_transfer(transfer, blocks)
        if (device := self._cache.pools[0].buffers[0].device).type == "cuda":
            torch.cuda.current_stream(
                device
            ).synchronize()  # the sample is copied before its blocks are freed
        return [doubt]

    def _is_distrusted(self, transfer: Transfer) -> bool:
        return any(seal.sender.worker in self._passes_due for seal in transfer.seals)

    def _doubt_transfer(self, transfer: Transfer, more_blocks: list[int]) -> Decision:
        """Samples anywhere, since a sender that has been repaired may still have a wrong prefix cached."""
        request = transfer.request
        first, last = min(request.starts), request.num_tokens - 1
        stop = self._random.randint(min(first + MAX_SAMPLES, last), last)
        starts = self._cache.token_starts(max(first, stop - MAX_SAMPLES), stop)
        audit = Audit(request.request_id, request.request_id, request.tables, starts, stop, "transfer")
        if saved := self._save(audit, transfer):
            self._remember(request.request_id, saved)
        elif transfer.seals:
            self._count_passes(transfer.seals[0].sender.worker, _PASS_WITHOUT_SAMPLE)
        return Decision.doubt(request.request_id, more_blocks, stop if saved else 0)

    def _remember(self, request_id: str, sample: _Doubted | Saved) -> None:
        with self._lock:
            self._doubted[request_id] = sample
            if len(self._doubted) > _MAX_DOUBTS:
                del self._doubted[next(iter(self._doubted))]

    def _settle(self, request_id: str, sample: _Doubted | Saved, tables: Tables) -> None:
        if isinstance(sample, Saved):
            blocks = self._tables(tables, sample.slots[0].tokens)
            judge = self._auditor.start_comparison(sample, blocks, "recompute")
            self._decisions += self._judge_sender(sample, *judge())
            return
        by_pool = self._cache.by_pool(tables)
        if self._auditor.settle(request_id, *sample, [by_pool[place] for place in self._cache.audited]):
            self._decisions.append(Decision.corrupt(request_id, "continue")._replace(cause="verdict"))

    def _judge_sender(self, saved: Saved, verdict: Verdict | None, is_far_off: bool) -> list[Decision]:
        """Returns a decision if the sender was trusted until now, and has computed wrongly."""
        if not saved.sender:
            return []
        sender = saved.sender.worker
        if not verdict or verdict.status != "corrupt":
            if not verdict or (verdict.difference is not None and not is_far_off):
                self._count_passes(sender, 1)
            return []
        with self._lock:
            was_trusted = sender not in self._passes_due
            self._passes_due[sender] = PASSES_TO_BE_TRUSTED
            if len(self._passes_due) > MAX_PEERS:
                del self._passes_due[next(iter(self._passes_due))]
        return [Decision(saved.request_id, "continue", "", cause="sender")] if was_trusted else []

    def _count_passes(self, sender: str, passes: float) -> None:
        with self._lock:
            if (due := self._passes_due.get(sender, 0) - passes) > 0:
                self._passes_due[sender] = due
            else:
                self._passes_due.pop(sender, None)

    def _tables(self, tables: Tables, num_tokens: int) -> Tables:
        by_pool = self._cache.tables(tables, num_tokens)
        return [by_pool[place] for place in self._cache.audited]
