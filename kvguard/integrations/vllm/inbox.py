"""A worker's decode side: it verifies between a transfer and its first use."""

from typing import Any

from kvguard.agents import Receiver, Seal, Verdict
from kvguard.agents.checks import VERIFY
from kvguard.agents.reporter import log
from kvguard.integrations.vllm.cache import Cache
from kvguard.integrations.vllm.envelope import seals_of
from kvguard.integrations.vllm.holding import Holding
from kvguard.integrations.vllm.messages import Expected, Orders
from kvguard.integrations.vllm.settings import ConnectorSettings
from kvguard.integrations.vllm.shield import Shield
from kvguard.integrations.vllm.upkeep import Upkeep


class Inbox:
    def __init__(
        self, cache: Cache, upkeep: Upkeep, settings: ConnectorSettings, shield: Shield, **options: Any
    ) -> None:
        self._cache, self._upkeep, self._shield = cache, upkeep, shield
        self._receiver = Receiver(cache.pools, policy=settings.policy, **options)
        self._expected: dict[str, Expected | None] = {}  # None once aborted
        self._holding = Holding(settings.check_timeout)

    def take(self, orders: Orders) -> None:
        self._expected.update((each.request_id, each) for each in orders.expected)
        self._expected.update((name, None) for name in orders.dropped if name in self._expected)

    def received(self, finished: set[str], failed: set[str]) -> None:
        """Takes the requests whose transfer is over, and puts them back once verified.

        vLLM acts on `failed` when every rank has finished, so one rank's rejection is the decision of all.
        """
        for name in list(finished):
            if self._shield.attempt(VERIFY, name, self._verify, name, name in failed):
                finished.remove(name)
        for name, verdict in self._holding.release():
            finished.add(name)
            if verdict and verdict.action != "continue":
                failed.add(name)
                self._shield.attempt(None, name, self._zero, verdict)

    def _verify(self, name: str, failed: bool) -> bool:
        if (order := self._expected.pop(name)) is None:
            return False
        if failed:
            self._receiver.abandon(name, "transfer_failed")
            return False
        seals, problem, lease_over = _opened(order, self._cache.heads)
        if problem:
            log.debug("request %r has a bad seal: %s", name, problem)  # any client can cause it
        tables = self._cache.by_pool(order.tables)
        verdict = self._receiver.verify_async(
            name,
            tables,
            order.tokens,
            seals,
            start_token=self._cache.by_pool(order.starts),
            token_ids=order.token_ids,
            bad_seal=problem,
            lease_over=lease_over,
        )
        tail = self._shield.attempt(None, name, self._upkeep.tail, name, tables, order.tokens)
        self._holding.add(name, verdict, *filter(None, [tail]))
        return True

    def _zero(self, verdict: Verdict) -> None:
        for pool in self._cache.pools:
            # No step reads a waiting request's blocks, so this need not wait for the one that is running.
            pool.zero_from(verdict.bad_blocks_by_group.get(pool.layout.group, []), 0, background=True)


def _opened(order: Expected, heads: range) -> tuple[list[Seal], str | None, bool]:
    if isinstance(order.envelope, str):
        return [], order.envelope, False
    try:
        return seals_of(order.envelope, heads), None, order.envelope.lease_over
    except ValueError as error:
        return [], str(error), False
