"""Saves the rows that an engine is about to compute again, for an audit or a doubt, and compares them."""

import random
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from kvguard.agents import Verdict
from kvguard.agents.audit.auditor import Saved
from kvguard.agents.audit.serving import KeptRows, ServingAuditor
from kvguard.agents.audit.tolerance import MAX_PEERS, MAX_SAMPLES
from kvguard.agents.fingerprint import is_quantised_otherwise
from kvguard.agents.verdict import Action, Doubt
from kvguard.integrations.common.decode import DecodeSide, Transfer
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.request import Audit, Decision, Tables
from kvguard.integrations.common.settings import GuardSettings

PASSES_TO_BE_TRUSTED = 4  # audits in a row, of a sender that was found to compute wrongly
_PASS_WITHOUT_SAMPLE = 1 / 256  # so that distrust ends in a model with only recurrent state too
_MAX_DOUBTS = 16  # whose rows are kept at once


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
        self._doubted: dict[str, _Doubted | Saved] = {}  # by request
        self._passes_due: dict[str, float] = {}  # by sender
        self._random = random.Random(0)

    def save(self, audit: Audit) -> None:
        transfer = self._decode.verified(audit.request_id) if audit.source == "transfer" else None
        if (transfer or audit.source != "transfer") and (saved := self._save(audit, transfer)):
            self._audited[audit.audit_id] = _Audited(saved, transfer)

    def decide(self, request_id: str, verdict: Verdict) -> Decision | None:
        """Keeps a sample of what the verdict doubts. It doubts all that a sender which was wrong sends."""
        if verdict._doubt and verdict.action == "recompute":
            return self._keep(request_id, verdict._doubt)
        decision = Decision.of(request_id, verdict)
        transfer = self._decode.verified(request_id) if self._passes_due and self.controls.enforces else None
        if decision or not transfer or transfer.request.has_first_token:
            return decision
        is_distrusted = any(seal.sender.worker in self._passes_due for seal in transfer.seals)
        return self._doubt_transfer(transfer, []) if is_distrusted else None

    def recomputed(self, audit_id: str, tables: Tables | None, action: Action | None) -> None:
        if audit := self._audited.pop(audit_id, None):
            self._compare(audit_id, audit, tables, action or self.controls.actions.on_corrupt)
        elif tables is not None and (doubted := self._doubted.pop(audit_id, None)):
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
        saved, transfer = audit
        blocks = None if tables is None else self._tables(tables, saved.slots[0].tokens)
        if not self.controls.enforces:
            self._auditor.compare_async(saved, blocks)
            return
        verdict, is_far_off = self._auditor.compare_for(saved, blocks, action)
        # Either the transfer is wrong, or the prefix hit over which its last token was computed again.
        in_place = list(chain(*transfer.request.tables)) if transfer and tables is None else []
        if verdict.status == "corrupt":
            self._judge_sender(saved, verdict, is_far_off)
            decision = Decision.corrupt(saved.request_id, action, in_place)
            self._decisions.append(decision._replace(request_id=audit_id, cause="audit"))
        elif is_far_off and transfer and in_place:
            self._decisions.append(self._doubt_transfer(transfer, in_place))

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

    def _keep(self, request_id: str, doubt: Doubt) -> Decision | None:
        if rows := self._auditor.keep(doubt):
            self._remember(request_id, _Doubted(doubt, rows))
        elif doubt.of_identity:
            finding = self._auditor.convict(request_id, doubt, self.controls.actions.on_corrupt)
            return Decision.of(request_id, finding)
        stop = max((each.rows[-1] + 1 for each in rows), default=0)
        return Decision.doubt(request_id, doubt.finding.bad_blocks, stop)

    def _remember(self, request_id: str, sample: _Doubted | Saved) -> None:
        self._doubted[request_id] = sample
        if len(self._doubted) > _MAX_DOUBTS:
            del self._doubted[next(iter(self._doubted))]

    def _settle(self, request_id: str, sample: _Doubted | Saved, tables: Tables) -> None:
        if isinstance(sample, Saved):
            blocks = self._tables(tables, sample.slots[0].tokens)
            self._judge_sender(sample, *self._auditor.compare_for(sample, blocks, "recompute"))
            return
        by_pool = self._cache.by_pool(tables)
        if self._auditor.settle(request_id, *sample, [by_pool[place] for place in self._cache.audited]):
            self._decisions.append(Decision.corrupt(request_id, "continue")._replace(cause="verdict"))

    def _judge_sender(self, saved: Saved, verdict: Verdict, is_far_off: bool) -> None:
        if not saved.sender:
            return
        sender = saved.sender.worker
        if verdict.status == "corrupt":
            if sender not in self._passes_due:
                self._decisions.append(Decision(saved.request_id, "continue", "", cause="sender"))
            self._passes_due[sender] = PASSES_TO_BE_TRUSTED
            if len(self._passes_due) > MAX_PEERS:
                del self._passes_due[next(iter(self._passes_due))]
        elif verdict.difference is not None and not is_far_off:
            self._count_passes(sender, 1)

    def _count_passes(self, sender: str, passes: float) -> None:
        if (due := self._passes_due.pop(sender, 0) - passes) > 0:
            self._passes_due[sender] = due

    def _tables(self, tables: Tables, num_tokens: int) -> Tables:
        by_pool = self._cache.tables(tables, num_tokens)
        return [by_pool[place] for place in self._cache.audited]
