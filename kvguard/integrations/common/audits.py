"""Saves the rows that an engine is about to compute again, and compares them once it has."""

from kvguard.agents.audit.auditor import Auditor, Saved
from kvguard.integrations.common.decisions import Decisions
from kvguard.integrations.common.decode import DecodeSide
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.request import Audit, Decision, Tables
from kvguard.integrations.common.settings import GuardSettings


class AuditSide:
    """`WorkerGuard` says what each method is for."""

    def __init__(
        self, cache: WorkerPools, decode: DecodeSide, decisions: Decisions, settings: GuardSettings
    ) -> None:
        self._cache, self._decode, self._decisions = cache, decode, decisions
        self._enforces = settings.audit_policy != "observe"
        self._auditor = Auditor(
            [cache.pools[place] for place in cache.audited],
            settings.audit_policy,
            quantized=cache.quantized,
            identity=settings.identity,
            collector=settings.collector,
        )
        self._saved: dict[str, Saved] = {}  # by audit

    def save(self, audit: Audit) -> None:
        sender, token_ids, stop = None, audit.token_ids, audit.num_tokens
        if audit.source == "transfer":
            if not (transfer := self._decode.verified(audit.request_id)):
                return
            sealed = [seal.sender for seal in transfer.seals if seal.num_tokens >= stop]
            # Only a seal proves that the sender computed the last token, and so that its row is not stale.
            if not sealed and min(audit.starts) == stop - 1:
                return
            sender, token_ids = next(iter(sealed), None), token_ids or transfer.token_ids
        starts = self._cache.by_pool(audit.starts)
        if any(starts[place] < stop for place in self._cache.audited):
            self._saved[audit.audit_id] = self._auditor.save(
                audit.request_id,
                self._tables(audit.tables, stop),
                stop,
                start_token=[starts[place] for place in self._cache.audited],
                token_ids=token_ids,
                sender=sender,
                store=audit.store,
                own=audit.source == "own",
            )

    def recomputed(self, audit_id: str, tables: Tables | None) -> None:
        if not (saved := self._saved.pop(audit_id, None)):
            return
        blocks = None if tables is None else self._tables(tables, saved.slots[0].tokens)
        if not self._enforces:
            self._auditor.compare_async(saved, blocks)
        elif (verdict := self._auditor.compare(saved, blocks)).status == "corrupt":
            decision = Decision.corrupt(saved.request_id, verdict.action)
            self._decisions.add(decision._replace(request_id=audit_id, by_audit=True))

    def dropped(self, audit_id: str) -> None:
        self._saved.pop(audit_id, None)

    def _tables(self, tables: Tables, num_tokens: int) -> Tables:
        by_pool = self._cache.tables(tables, num_tokens)
        return [by_pool[place] for place in self._cache.audited]
