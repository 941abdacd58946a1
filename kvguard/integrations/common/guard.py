"""Declares what an engine tells each of its workers' guards, and has the guard's three forms."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from kvguard.agents import Receiver, Sender, Watch
from kvguard.agents.execution import background, withdraw_all
from kvguard.agents.fingerprint import NamedKeys
from kvguard.agents.reporter import log
from kvguard.check_types import CheckType, Reason
from kvguard.integrations.common.decode import DecodeSide
from kvguard.integrations.common.envelope import EntryJson, ticket_entry
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.pool_health import PoolHealth
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.prefill import PrefillSide
from kvguard.integrations.common.prefix_cache import SweepRound
from kvguard.integrations.common.request import ByGroup, Request, Tables
from kvguard.integrations.common.settings import GuardSettings
from kvguard.sidecar.client import SidecarClient
from kvguard.sidecar.options import Options


class Completions(NamedTuple):
    sent: set[str]  # their blocks may now be freed
    received: dict[str, bool]  # whether each is rejected. One rank's rejection must be the decision of all.


class WorkerGuard(Protocol):
    """An engine calls these on one thread, inside an `ErrorBoundary`. Each does nothing by default."""

    def warmed_up(self) -> None:
        """Profiling and graph capture are over, and no request has run yet."""
        return

    def allocated(self, to_compute: ByGroup, to_load: Sequence[int]) -> None:
        """Blocks are reallocated. Call it before the forward pass, a transfer or a copy writes to them."""
        return

    def sweep(self, round: SweepRound) -> None:
        """A round of `PrefixCacheGuard.next_round` is due. Call it only in a step that computes."""
        return

    def prefilled(self, requests: Sequence[Request]) -> dict[str, EntryJson]:
        """The step just enqueued ends these prompts. This waits, and returns entries for their envelopes."""
        return {}

    def held(self, request_id: str, tables: Tables) -> None:
        """A prefilled request has finished, and these blocks are held for transfer."""
        return

    def sent(self, request_id: str) -> bool:
        """Its blocks were read, or their lease is over. If this is True, keep them until `poll` names it."""
        return False

    def expected(self, request: Request) -> None:
        """A transfer into this request's blocks is about to start."""
        return

    def received(self, request_id: str, failed: bool) -> bool:
        """Its transfer is over. If this is True, neither use nor free its blocks until `poll` names it."""
        return False

    def dropped(self, request_id: str) -> None:
        """A request that was prefilled or expected is aborted, or is about to be prefilled again."""
        return

    def released(self, request_id: str, tables: Tables) -> None:
        """Any request has finished. Only a sidecar needs to know."""
        return

    def poll(self) -> Completions:
        """Returns the requests whose checks are over. Call it in every step, even an idle one."""
        return Completions(set(), {})

    def take_bad_blocks(self) -> set[int]:
        """Returns the blocks found bad since the last call, for `PrefixCacheGuard.found_bad`."""
        return set()

    def sleep(self) -> None:
        """The cache's memory is about to be taken away."""
        return

    def wake(self) -> None:
        """The cache's memory is back."""
        return


def create_guard(cache: WorkerPools, settings: GuardSettings, boundary: ErrorBoundary) -> WorkerGuard:
    if not cache.pools:
        return NullGuard(boundary, settings, f"there are only {cache.not_covered}")
    return (SidecarGuard if settings.sidecar else InProcessGuard)(cache, settings, boundary)


class InProcessGuard(WorkerGuard):
    """Runs the checks in the worker, on its own cache."""

    def __init__(self, cache: WorkerPools, settings: GuardSettings, boundary: ErrorBoundary) -> None:
        for pool in cache.pools:
            _ = pool.backend  # loads the kernels now, and not in the first request
        own: dict[str, Any] = {
            "identity": settings.identity,
            "collector": settings.collector,
            "evidence": settings.evidence_dir,
        }
        both = {
            **own,
            "model": settings.weights or None,
            "kv_scales": cache.scales,
            "not_covered": cache.not_covered,
        }
        # No request is rejected for what the watch finds, and its incidents must not say otherwise.
        observing: dict[str, Any] = {"policy": "observe", "on_unverified": "continue"}
        watch = Watch(cache.pools, zero=settings.enforces, kv_scales=cache.scales, **observing, **own)
        self._cache, self._boundary, self._timeout = cache, boundary, settings.check_timeout
        self._health = PoolHealth(watch, cache)
        self._prefill = PrefillSide(
            Sender(cache.pools, whole_block_prefixes=True, **both), cache, settings, boundary
        )
        receiver = Receiver(
            cache.pools, policy=settings.policy, on_unverified=settings.on_unverified, zero=True, **both
        )
        self._decode = DecodeSide(receiver, cache, self._health, settings, boundary)
        strict = f", and {settings.rejection} when unverified" if settings.is_strict else ""
        lines = [f"policy {settings.policy}{strict}", f"collector: {settings.collector or 'none'}"]
        log.info("kvguard: %s", "; ".join([*lines, *cache.summary(), self._health.summary()]))

    def warmed_up(self) -> None:
        self._health.warmed_up()

    def allocated(self, to_compute: ByGroup, to_load: Sequence[int]) -> None:
        self._health.allocated(to_compute, to_load)

    def sweep(self, round: SweepRound) -> None:
        self._health.sweep(round)

    def prefilled(self, requests: Sequence[Request]) -> dict[str, EntryJson]:
        entries = self._prefill.prefilled(requests)
        if self._cache.fp8_pools and requests:
            self._boundary.attempt(None, self._health.prefilled, requests[0])
        return entries

    def held(self, request_id: str, tables: Tables) -> None:
        self._prefill.held(request_id, tables)

    def sent(self, request_id: str) -> bool:
        return self._prefill.sent(request_id)

    def expected(self, request: Request) -> None:
        self._decode.expected(request)

    def received(self, request_id: str, failed: bool) -> bool:
        return self._decode.received(request_id, failed)

    def dropped(self, request_id: str) -> None:
        self._prefill.dropped(request_id)
        self._decode.dropped(request_id)

    def poll(self) -> Completions:
        return Completions(self._prefill.poll(), self._decode.poll())

    def take_bad_blocks(self) -> set[int]:
        return self._prefill.take_bad_blocks() | self._health.take_bad_blocks()

    def sleep(self) -> None:
        background.drain(self._timeout)
        withdraw_all()
        if (device := self._cache.pools[0].buffers[0].device).type == "cuda":
            torch.cuda.synchronize(device)  # for the launches of the checks that were withdrawn


class SidecarGuard(WorkerGuard):
    """Sends notices to a sidecar, which runs the checks. It holds no request back.

    A decode worker computes the prompt's last token again, perhaps before the sidecar reads it. So both sides
    leave that token out.
    """

    def __init__(self, cache: WorkerPools, settings: GuardSettings, boundary: ErrorBoundary) -> None:
        self._cache, self._boundary = cache, boundary
        endpoint = settings.sidecar if isinstance(settings.sidecar, str) else Options.notices
        self._is_asleep = False
        # The scales lie among the weights, which may still be asleep when the cache wakes.
        copies = {name: [torch.as_tensor(x).cpu() for x in each] for name, each in cache.scales().items()}
        own: dict[str, Any] = {
            "model": settings.weights or None,
            "kv_scales": lambda: copies if self._is_asleep else cache.scales(),
        }
        self._connect = partial(
            SidecarClient,
            cache.pools,
            endpoint,
            not_covered=cache.not_covered,
            whole_block_prefixes=True,
            identity=settings.identity,
            **own,
        )
        self._client = self._connect()
        self._prefilled: dict[str, tuple[Request, str]] = {}  # with its ticket
        self._expected: dict[str, Request] = {}
        log.info("kvguard: %s", "; ".join([f"checked by the sidecar at {endpoint}", *cache.summary()]))

    def allocated(self, to_compute: ByGroup, to_load: Sequence[int]) -> None:
        self._client.recycled([*to_load, *(block for blocks in to_compute.values() for block in blocks)])

    def prefilled(self, requests: Sequence[Request]) -> dict[str, EntryJson]:
        self._prefilled |= (new := {each.request_id: (each, self._client.ticket()) for each in requests})
        return {
            request_id: ticket_entry(ticket, self._cache.heads) for request_id, (_, ticket) in new.items()
        }

    def held(self, request_id: str, tables: Tables) -> None:
        self._boundary.attempt(CheckType.SEAL, self._offer, request_id, tables)

    def expected(self, request: Request) -> None:
        self._expected[request.request_id] = request

    def received(self, request_id: str, failed: bool) -> bool:
        if (request := self._expected.pop(request_id, None)) and failed:
            self._boundary.reporter.unverified(CheckType.VERIFY, Reason.TRANSFER_FAILED)
        elif request:
            self._boundary.attempt(CheckType.VERIFY, self._receive, request)
        return False

    def dropped(self, request_id: str) -> None:
        self._prefilled.pop(request_id, None)
        self._expected.pop(request_id, None)

    def released(self, request_id: str, tables: Tables) -> None:
        if self._cache.scans_recycled:
            self._client.released(request_id, self._cache.by_pool(tables))

    def sleep(self) -> None:
        self._client.recycled(range(self._cache.pools[0].layout.num_blocks))
        self._client.close()
        self._is_asleep = True

    def wake(self) -> None:
        if self._is_asleep:
            self._client, self._is_asleep = self._connect(), False

    def _offer(self, request_id: str, tables: Tables) -> None:
        (request, ticket), own = self._prefilled.pop(request_id), self._cache.by_pool(tables)
        self._client.offered(
            request_id,
            own,
            request.num_tokens - 1,
            token_ids=request.token_ids,
            extra_keys=NamedKeys(request.keys),
            ticket=ticket,
        )

    def _receive(self, request: Request) -> None:
        self._client.received(
            request.request_id,
            self._cache.by_pool(request.tables),
            tokens := request.num_tokens - 1,
            request.envelope.tickets(self._cache.heads),
            start_token=[min(start, tokens) for start in self._cache.by_pool(request.starts)],
            token_ids=request.token_ids,
            extra_keys=NamedKeys(request.keys),
            lease_over=request.envelope.lease_over,
            sender_tokens=request.sender_tokens,
        )


class NullGuard(WorkerGuard):
    """Counts each transfer as unverified. With no `why`, it stands in for a guard that failed to start."""

    def __init__(self, boundary: ErrorBoundary, settings: GuardSettings, why: str | None = None) -> None:
        self._is_strict, self._rejected = settings.is_strict, dict[str, bool]()
        self._reporter, self._reason = boundary.reporter, Reason.NOT_COVERED if why else Reason.INTERNAL_ERROR
        if why:
            log.warning("kvguard: nothing is covered, and every transfer is unverified: %s", why)

    def prefilled(self, requests: Sequence[Request]) -> dict[str, EntryJson]:
        for _ in requests:
            self._reporter.unverified(CheckType.SEAL, self._reason)
        return {}

    def received(self, request_id: str, failed: bool) -> bool:
        self._reporter.unverified(CheckType.VERIFY, self._reason)
        if self._is_strict:
            self._rejected[request_id] = True
        return self._is_strict

    def poll(self) -> Completions:
        rejected, self._rejected = self._rejected, {}
        return Completions(set(), rejected)
