"""Seals a request once it is prefilled, and rechecks it before its blocks are freed."""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from math import inf
from time import monotonic
from typing import Any

from kvguard.agents import Seal, Sender
from kvguard.agents.execution import DeferredCompletions, Pending
from kvguard.agents.fingerprint import NamedKeys
from kvguard.agents.sender import failed_seal
from kvguard.check_types import CheckType, FindingKind, Reason
from kvguard.events.keys import agents_secret
from kvguard.integrations.common.controls import Controls
from kvguard.integrations.common.envelope import EntryJson, seal_entry
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.request import Request, Tables
from kvguard.integrations.common.settings import GuardSettings


@dataclass(slots=True)
class _Sealed:
    seal: Pending[Seal]
    tables: Tables
    is_final: bool  # a sliding window gives blocks back until the request finishes


class PendingEntries:
    """Call it, on any thread, for the entries of some requests' envelopes. It waits for their seals."""

    def __init__(
        self,
        entries: Callable[[], dict[str, EntryJson]],
        seals: Sequence[Pending[Seal]] = (),
        timeout: float = 0,
    ) -> None:
        self._entries, self._seals, self._deadline = entries, seals, monotonic() + timeout

    def __call__(self) -> dict[str, EntryJson]:
        self.is_ready(inf)
        return self._entries()

    def is_ready(self, within_seconds: float = 0) -> bool:
        """Says whether a call would return at once."""
        if all(map(Pending.done, self._seals)):
            return True
        left = self._deadline - monotonic()
        return not wait(self._seals, min(within_seconds, left)).not_done or left <= within_seconds


class PrefillSide:
    """`WorkerGuard` says what each method is for."""

    def __init__(
        self, sender: Sender, cache: WorkerPools, settings: GuardSettings, boundary: ErrorBoundary
    ) -> None:
        self._sender, self._cache, self._boundary, self._timeout = (
            sender,
            cache,
            boundary,
            settings.seal_timeout,
        )
        self._identity, self.controls = settings.identity, settings.controls
        self._secret = agents_secret(settings.key_file)
        self.sealed: dict[str, _Sealed] = {}
        self._unread: deque[_Sealed] = deque()  # whose seal has not been looked at
        self._changed: set[int] = set()
        self._deferred = DeferredCompletions(settings.check_timeout)

    def prefilled_async(self, requests: Sequence[Request]) -> PendingEntries:
        requests = sampled(requests, self.controls, CheckType.SEAL, self._boundary)
        with self._cache.batch(len(requests)):
            started = {
                each.request_id: self._boundary.attempt(CheckType.SEAL, self._seal, each) for each in requests
            }
        entries = partial(self._entries, requests, started)
        return PendingEntries(entries, list(filter(None, started.values())), self._timeout)

    @property
    def is_idle(self) -> bool:
        return not (self._unread or self._changed or self._deferred.waiting)

    def is_corrupt(self, request_id: str) -> bool:
        sealed = self.sealed.get(request_id)
        return bool(sealed and sealed.seal.done() and sealed.seal.result().status == "corrupt")

    def held(self, request_id: str, tables: Tables) -> None:
        if sealed := self.sealed.get(request_id):
            sealed.tables, sealed.is_final = tables, True

    def sent(self, request_id: str) -> bool:
        if not (is_deferred := self._boundary.attempt(CheckType.SOURCE_RECHECK, self._recheck, request_id)):
            self.sealed.pop(request_id, None)
        return bool(is_deferred)

    def dropped(self, request_id: str) -> None:
        if sealed := self.sealed.pop(request_id, None):
            sealed.seal.withdraw()

    def freed_early(self, request_id: str) -> None:
        self.dropped(request_id)
        self._deferred.withdraw(request_id)

    def poll(self) -> set[str]:
        released = self._deferred.release()
        for request_id, verdict in released.items():
            if (sealed := self.sealed.pop(request_id, None)) and verdict.kind is FindingKind.SOURCE_CHANGED:
                self._changed.update(*sealed.tables if self.controls.enforces else [verdict.bad_blocks])
        return set(released)

    def take_bad_blocks(self) -> set[int]:
        """A policy that acts evicts the whole request. Otherwise only a block that is proved bad is named."""
        blocks, self._changed = self._changed, set()
        while self._unread and self._unread[0].seal.done():
            if (
                sealed := self._unread.popleft()
            ).seal.result().status == "corrupt" and self.controls.enforces:
                blocks.update(*sealed.tables)
        return blocks

    def _entries(
        self, requests: Sequence[Request], started: dict[str, Pending[Seal] | None]
    ) -> dict[str, EntryJson]:
        entries = {}
        for each in requests:
            if (pending := started[each.request_id]) and pending.done():
                seal = pending.result()
            else:  # With no entry at all, a replica's seal would be taken for this rank's.
                reason = Reason.TIMEOUT if pending else Reason.INTERNAL_ERROR
                seal = failed_seal(self._identity, self._cache.pools, each.num_tokens, reason.value)
            entries[each.request_id] = seal_entry(seal, self._cache.heads, self._secret)
        return entries

    def _seal(self, request: Request) -> Pending[Seal]:
        pools, tables = self._cache.pools, self._cache.tables(request.tables, request.num_tokens)
        arguments = request.request_id, tables, request.num_tokens
        content: dict[str, Any] = {"token_ids": request.token_ids, "extra_keys": NamedKeys(request.keys)}
        if pools[0].is_async:
            seal = self._sender.seal_async(*arguments, **content)
        else:  # to hand the work to another thread and wait for it would only cost more
            seal = Pending.of(self._sender.seal(*arguments, **content))
        is_final = not any(pool.layout.window or pool.layout.chunk for pool in pools)
        self._unread.append(_Sealed(seal, request.tables, is_final))
        self.sealed[request.request_id] = self._unread[-1]
        return seal

    def _recheck(self, request_id: str) -> bool:
        if (sealed := self.sealed.get(request_id)) is None:
            return False
        if not self.controls.enabled:
            sealed.seal.withdraw()
            return False
        if not (seal := sealed.seal.withdraw()) or not sealed.is_final:
            reason = Reason.NOT_COVERED if seal else Reason.TIMEOUT
            self._boundary.reporter.unverified(CheckType.SOURCE_RECHECK, reason)
            return False
        if seal.status == "corrupt":  # it has been reported, and has settled the blame
            return False
        tables = self._cache.tables(sealed.tables, seal.num_tokens)
        self._deferred.add(request_id, self._sender.recheck_async(request_id, tables, seal))
        return True


def sampled(
    requests: Sequence[Request], controls: Controls, check: CheckType, boundary: ErrorBoundary
) -> list[Request]:
    """Returns the requests that are to be checked, and counts the others."""
    reasons = [controls.skips(each.shared_draw) for each in requests]
    for reason in filter(None, reasons):
        boundary.reporter.unverified(check, reason)
    return [each for each, reason in zip(requests, reasons, strict=True) if not reason]
