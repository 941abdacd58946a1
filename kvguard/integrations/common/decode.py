"""Checks a request between its transfer or its load and its first use."""

from collections import Counter
from collections.abc import Callable, Sequence, Set
from concurrent.futures import Future
from functools import cached_property
from time import monotonic
from typing import NamedTuple

from kvguard.agents import Seal, Verdict
from kvguard.agents.execution import DeferredCompletions, Pending
from kvguard.agents.fingerprint import NamedKeys
from kvguard.agents.reporter import Reporter
from kvguard.agents.serving import Arrival, ServingReceiver
from kvguard.check_types import CheckType, Reason
from kvguard.events.keys import agents_secret
from kvguard.events.metrics import TRANSFERRED_BYTES
from kvguard.integrations.common.controls import Controls
from kvguard.integrations.common.decisions import Decisions
from kvguard.integrations.common.envelope import Envelope
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.pool_health import PoolHealth
from kvguard.integrations.common.pools import COVERAGES, WorkerPools
from kvguard.integrations.common.request import Decision, Request
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.side_channel import SealClient

# A check of host memory takes its time from the model's cores anyway. To wait a little for it is cheaper
# than to hold its request for one more step, which on a CPU takes many times as long.
_HOST_WAIT_SECONDS = 0.01


class Transfer(NamedTuple):
    check: Pending[Verdict]
    request: Request
    seals: Sequence[Seal] = ()


class DecodeSide:
    """`WorkerGuard` says what each method is for."""

    def __init__(
        self,
        receiver: ServingReceiver,
        cache: WorkerPools,
        health: PoolHealth,
        decisions: Decisions,
        settings: GuardSettings,
        boundary: ErrorBoundary,
    ) -> None:
        self._receiver, self._cache, self._health, self._boundary = receiver, cache, health, boundary
        self._decisions, self._key_file, self.controls = decisions, settings.key_file, settings.controls
        self._deferred = DeferredCompletions(settings.check_timeout)
        self._secret, self._has_new_host_checks = agents_secret(settings.key_file), False
        # By request.
        self._requests: dict[str, Request | None] = {}  # None once dropped
        self._failed: set[str] = set()
        self._fetching: dict[str, tuple[Request, Future[Envelope], float]] = {}
        self._verified: dict[str, Transfer] = {}  # until its first use

    @property
    def is_idle(self) -> bool:
        return not (self._fetching or self._deferred.waiting)

    def expected(self, request: Request) -> None:
        self._requests[request.request_id] = request
        if (address := request.seal_address) and self.controls.enabled:
            self._boundary.attempt(None, lambda: self._seals.connect(address.endpoint))

    def load_errors(self, blocks: Set[int]) -> None:
        for request_id, request in self._requests.items():
            if request and not all(map(blocks.isdisjoint, request.tables)):
                self._failed.add(request_id)

    def dropped(self, request_id: str) -> None:
        self._verified.pop(request_id, None)
        if request_id in self._requests or request_id in self._fetching:
            self._requests[request_id] = None

    def received(self, request_id: str, failed: bool) -> bool:
        return self._attempt(request_id, self._received, failed)

    def verify_now(self, requests: Sequence[Request]) -> None:
        with self._cache.batch(len(requests)):
            for request in requests:
                self.expected(request)
                self.received(request.request_id, False)
        self._deferred.wait()
        self.poll()

    def loaded(self, request_id: str) -> None:
        self._attempt(request_id, self._loaded)

    def first_use(self, request_id: str, waited: bool) -> None:
        if (transfer := self._verified.pop(request_id, None)) and waited and self.controls.enabled:
            verdict = transfer.check.result(0)
            if verdict.status != "corrupt":
                self._decisions.add_check(request_id, self._receiver.recheck_async(request_id, verdict))

    def verified(self, request_id: str) -> Transfer | None:
        """Returns a transfer that has been checked and is not corrupt, until its first use."""
        transfer = self._verified.get(request_id)
        return transfer if transfer and transfer.check.result(0).status != "corrupt" else None

    def poll(self) -> set[str]:
        over = set()
        for request_id, (request, envelope, deadline) in (
            list(self._fetching.items()) if self._fetching else ()
        ):
            if envelope.done() or monotonic() >= deadline:
                del self._fetching[request_id]
                answered = request
                if envelope.done():
                    answered = request._replace(envelope=envelope.result(), is_envelope_clients=False)
                is_dropped = self._requests.pop(request_id, request) is None
                if is_dropped or not self._attempt(request_id, lambda _, own: self._hold(own), answered):
                    over.add(request_id)
        if self._has_new_host_checks:
            self._has_new_host_checks = False
            self._deferred.wait(_HOST_WAIT_SECONDS)
        for request_id, verdict in self._deferred.release().items():
            self._decisions.add(self._decisions.decide(request_id, verdict))
            over.add(request_id)
        return over

    @cached_property
    def _seals(self) -> SealClient:
        return SealClient(self._key_file)

    def _attempt(self, request_id: str, step: Callable[..., bool], *arguments: object) -> bool:
        """Runs a step, and says whether it holds the request. A failure of ours leaves that unverified."""
        check = _check_type(self._requests.get(request_id))
        if (is_held := self._boundary.attempt(check, step, request_id, *arguments)) is None:
            self._decisions.add(strictly(self.controls, request_id, Reason.INTERNAL_ERROR))
        return bool(is_held)

    def _received(self, request_id: str, failed: bool) -> bool:
        if not (request := self._arrived(request_id, failed)):
            return False
        if request.seal_address and self.controls.enabled:
            self._fetching[request_id] = request, *self._seals.fetch(request.seal_address, request.token_ids)
            return True
        return self._hold(request)

    def _loaded(self, request_id: str) -> bool:
        if (request := self._arrived(request_id, False)) and (own := self._check(request, is_in_use=True)):
            self._decisions.add_check(request_id, own.check)
        return False

    def _arrived(self, request_id: str, failed: bool) -> Request | None:
        """Returns the request, if it is still wanted and its blocks have come."""
        failed |= request_id in self._failed
        self._failed.discard(request_id)
        if (request := self._requests.pop(request_id)) and failed:
            self._boundary.reporter.unverified(_check_type(request), Reason.TRANSFER_FAILED)
        return None if failed else request

    def _hold(self, request: Request) -> bool:
        if not (transfer := self._check(request, is_in_use=False)):
            return False
        request_id, tables = request.request_id, self._cache.tables(request.tables, request.num_tokens)
        tail = self._boundary.attempt(None, self._health.tail, request_id, tables, request.num_tokens)
        self._deferred.add(request_id, transfer.check, *filter(None, [tail]))
        self._has_new_host_checks = not self._cache.pools[0].is_async
        if not request.store:  # whose blocks now have digests, and are rechecked as a prefix hit
            self._verified[request_id] = transfer
        return True

    def _check(self, request: Request, is_in_use: bool) -> Transfer | None:
        """Blocks that a forward pass has used are never zeroed, since another request may be reading them."""
        reason = self.controls.skips(request.shared_draw)
        count_transfer(request, self._cache, self._boundary.reporter, is_checked=not reason)
        if reason:
            self._boundary.reporter.unverified(_check_type(request), reason)
            return None
        if request.store:
            return Transfer(self._health.loaded(request, request.store, zero=not is_in_use), request)
        seals, problem = request.envelope.open(self._cache.heads)
        is_clients = request.is_envelope_clients
        is_unsigned = bool(is_clients and self._secret) and not request.envelope.is_signed(
            self._cache.heads, self._secret
        )
        arrival = Arrival(
            several_prompts=request.several_prompts,
            takes_first_token=request.has_first_token,
            is_in_use=is_in_use,
            may_doubt=request.may_doubt and bool(self._cache.audited),
            is_last_try=request.is_last_try,
            is_unsigned=is_unsigned,
            of_other_prompt=request.envelope.of_other_prompt and not is_clients,
        )
        check = self._receiver.transfer_async(
            request.request_id,
            arrival,
            blocks=self._cache.tables(request.tables, request.num_tokens),
            num_tokens=request.num_tokens,
            seals=seals,
            start_token=self._cache.starts(request.starts),
            token_ids=request.token_ids,
            extra_keys=NamedKeys(request.keys),
            sender_tokens=request.sender_tokens,
            bad_seal=problem,
            lease_over=not problem and request.envelope.lease_over,
        )
        return Transfer(check, request, () if is_unsigned else seals)


def count_transfer(request: Request, cache: WorkerPools, reporter: Reporter, is_checked: bool) -> None:
    sizes = cache.transferred_bytes(request.tables, request.starts, request.num_tokens)
    if not is_checked:
        sizes = Counter(not_covered=sizes.total())
    for coverage in COVERAGES:
        reporter.count(TRANSFERRED_BYTES, (coverage,), sizes[coverage])


def strictly(controls: Controls, request_id: str, reason: Reason) -> Decision | None:
    """Rejects a request whose check never ran, if the policy asks for that."""
    if not controls.enabled or (action := controls.actions.on_unverified) == "continue":
        return None
    return Decision.unverified(request_id, action, reason)


def _check_type(request: Request | None) -> CheckType:
    return CheckType.STORE_LOAD if request and request.store else CheckType.VERIFY
