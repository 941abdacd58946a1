"""Turns the scheduler's decisions into each step's metadata, and the workers' seals into responses."""

import time
from array import array
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

from kvguard.check_types import CheckType, Reason
from kvguard.integrations.common.envelope import EntryJson, Envelope
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.pools import NULL_BLOCK, CacheGroup
from kvguard.integrations.common.prefix_cache import PrefixCacheGuard
from kvguard.integrations.common.request import Request, Tables
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.vllm.content import RequestKeys
from kvguard.integrations.vllm.introspect import BlockManager, ScheduledStep
from kvguard.integrations.vllm.metadata import GuardMetadata, GuardWorkerMetadata

_KEY = "kvguard"  # of the envelope, in `kv_transfer_params`
_NOTHING = GuardMetadata()


class SchedulerGuard:
    """A `request` here is vLLM's own object."""

    def __init__(
        self,
        blocks: BlockManager,
        groups: Sequence[CacheGroup],
        lease: float,
        keys: RequestKeys,
        settings: GuardSettings,
        boundary: ErrorBoundary,
    ) -> None:
        self._blocks, self._lease, self._settings, self._boundary = blocks, lease, settings, boundary
        self._block_sizes, self._prefix_cache = (
            tuple(g.block_size for g in groups),
            PrefixCacheGuard(blocks, groups, settings),
        )
        self._keys, self._metadata, self._serials = keys, GuardMetadata(), count()
        # By request.
        self._computed: dict[str, int] = {}  # tokens of its local prefix hit
        self._loaded: dict[str, int] = {}  # tokens that it has once its transfer is over
        self._prefilling: dict[str, Any] = {}
        self._serial: dict[str, int] = {}
        self._flagged: set[str] = set()
        # By serial. A response holds the very list, and is sent after the step's results have filled it.
        self._seals: dict[int, list[EntryJson]] = {}
        self._answered: list[int] = []

    def matched(self, request: Any, num_computed_tokens: int) -> None:
        if request.kv_transfer_params:
            self._computed[request.request_id] = num_computed_tokens

    def allocated(self, request: Any, num_external_tokens: int) -> None:
        request_id, params = request.request_id, request.kv_transfer_params or {}
        computed = self._computed.pop(request_id, 0)
        if params.get("do_remote_decode"):
            self._prefilling[request_id] = request
            self._seals.pop(self._serial.pop(request_id, -1), None)
        tables, hits = self._blocks.tables(request_id), self._blocks.prefix_hits(request_id)
        # Another connector may be about to load into them. After a transfer, vLLM calls this again.
        if num_external_tokens or request_id not in self._loaded:
            self._metadata.allocated_for_load += (
                b for own, hit in zip(tables, hits, strict=True) for b in own[hit:]
            )
        if num_external_tokens:
            tokens = self._loaded[request_id] = computed + num_external_tokens
            starts = [min(tokens, hit * size) for hit, size in zip(hits, self._block_sizes, strict=True)]
            envelope = Envelope.parse(params.get(_KEY), f"kv_transfer_params.{_KEY}")
            # The decode worker computes the last token again, so the sender need not have it.
            held = params.get("remote_num_tokens")
            held = held + 1 if isinstance(held, int) and held > 0 else 0
            described = self._described(request, tables, tokens)
            self._metadata.expected.append(
                described._replace(starts=starts, envelope=envelope, sender_tokens=held)
            )

    def scheduled(self, step: ScheduledStep) -> None:
        while self._answered:
            self._seals.pop(self._answered.pop(), None)
        for request_id, request in list(self._prefilling.items()):
            if step.completes_prompt(request):
                del self._prefilling[request_id]
                serial = self._serial[request_id] = next(self._serials)
                self._seals[serial], tables = [], self._blocks.tables(request_id)
                self._metadata.prefilled[serial] = self._described(request, tables, request.num_prompt_tokens)
        grown = step.grown
        for request_id, tables, computed in step.admitted:
            # After a transfer of the whole prompt, its last token is computed again.
            filled = computed + (self._loaded.pop(request_id, None) == computed + 1)
            grown.append(
                [own[-(-filled // size) :] for own, size in zip(tables, self._block_sizes, strict=True)]
            )
        for group, own in enumerate(zip(*grown, strict=True)):
            if new := [b for blocks in own for b in blocks if b != NULL_BLOCK and b not in step.copied_to]:
                self._metadata.allocated[group] = new
        self._metadata.allocated_for_load += step.copied_to
        if step.computes:  # a sleeping engine can take an empty step, and its cache has no memory then
            self._metadata.sweep = self._prefix_cache.next_round()

    def take_metadata(self) -> GuardMetadata | None:
        if self._metadata == _NOTHING:
            return None
        metadata, self._metadata = self._metadata, GuardMetadata()
        return metadata

    def finished(self, request_id: str, tables: Tables, response: dict[str, Any] | None) -> None:
        """`response` is the `kv_transfer_params` of vLLM's connector, if it holds blocks for transfer."""
        if request_id in self._flagged:
            self._evict(request_id)
            self._flagged.remove(request_id)
        if self._settings.sidecar:
            self._metadata.released[request_id] = tables
        self._computed.pop(request_id, None)
        self._prefilling.pop(request_id, None)
        serial, loading = self._serial.pop(request_id, None), self._loaded.pop(request_id, None)
        is_held = bool(response and response.get("do_remote_prefill"))
        if loading or (serial is not None and not is_held):
            self._metadata.dropped.append(request_id)
        if serial is not None:
            self._answered.append(serial)
        if response and is_held:
            if serial is None:
                return self._boundary.reporter.unverified(CheckType.SEAL, Reason.INTERNAL_ERROR)
            self._metadata.held[request_id] = tables
            response[_KEY] = {"seals": self._seals[serial], "lease_ends": time.time() + self._lease}

    def update(self, results: GuardWorkerMetadata) -> None:
        for serial, entry in results.seals:
            self._seals.get(serial, []).append(entry)
        self._prefix_cache.found_bad(results.bad_blocks)

    def flagged(self, request_ids: Iterable[str]) -> None:
        if self._settings.enforces:
            self._flagged.update(filter(self._evict, request_ids))

    def _evict(self, request_id: str) -> bool:
        """Evicts all of a request's blocks, since a shared prefix may be the cause, unless it is gone."""
        self._prefix_cache.found_bad(
            blocks := {block for table in self._blocks.tables(request_id) for block in table}
        )
        return bool(blocks)

    def _described(self, request: Any, tables: Tables, num_tokens: int) -> Request:
        ids = None if request.prompt_token_ids is None else array("q", request.prompt_token_ids)
        keys = self._boundary.attempt(None, self._keys.of, request) or {}
        return Request(request.request_id, tables, num_tokens, ids, keys)
