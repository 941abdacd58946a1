"""Verifies a request between its transfer and its first use."""

from kvguard.agents import Receiver
from kvguard.agents.execution import DeferredCompletions
from kvguard.agents.fingerprint import NamedKeys
from kvguard.agents.reporter import log
from kvguard.check_types import CheckType, Reason
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.pool_health import PoolHealth
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.request import Request
from kvguard.integrations.common.settings import GuardSettings


class DecodeSide:
    """`WorkerGuard` says what each method is for."""

    def __init__(
        self,
        receiver: Receiver,
        cache: WorkerPools,
        health: PoolHealth,
        settings: GuardSettings,
        boundary: ErrorBoundary,
    ) -> None:
        self._receiver, self._cache, self._health, self._boundary = receiver, cache, health, boundary
        self._requests: dict[str, Request | None] = {}  # None once dropped
        self._deferred = DeferredCompletions(settings.check_timeout)
        self._is_strict, self._unchecked = settings.is_strict, dict[str, bool]()

    def expected(self, request: Request) -> None:
        self._requests[request.request_id] = request

    def dropped(self, request_id: str) -> None:
        if request_id in self._requests:
            self._requests[request_id] = None

    def received(self, request_id: str, failed: bool) -> bool:
        is_deferred = self._boundary.attempt(CheckType.VERIFY, self._verify, request_id, failed)
        if is_deferred is None and self._is_strict:  # a failure of ours left it unverified
            is_deferred = self._unchecked[request_id] = True
        return bool(is_deferred)

    def poll(self) -> dict[str, bool]:
        rejected, self._unchecked = self._unchecked, {}
        for request_id, verdict in self._deferred.release().items():
            rejected[request_id] = verdict.action != "continue"
        return rejected

    def _verify(self, request_id: str, failed: bool) -> bool:
        if (request := self._requests.pop(request_id)) is None:
            return False
        if failed:
            self._receiver.abandon(request_id, Reason.TRANSFER_FAILED)
            return False
        seals, problem = request.envelope.open(self._cache.heads)
        if problem:
            log.debug("request %r has a bad seal: %s", request_id, problem)  # any client can cause it
        verdict = self._receiver.verify_async(
            request_id,
            tables := self._cache.by_pool(request.tables),
            request.num_tokens,
            seals,
            start_token=self._cache.by_pool(request.starts),
            token_ids=request.token_ids,
            extra_keys=NamedKeys(request.keys),
            sender_tokens=request.sender_tokens,
            bad_seal=problem,
            lease_over=not problem and request.envelope.lease_over,
        )
        tail = self._boundary.attempt(None, self._health.tail, request_id, tables, request.num_tokens)
        self._deferred.add(request_id, verdict, *filter(None, [tail]))
        return True
