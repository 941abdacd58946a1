"""A worker's prefill side: it seals, and rechecks before the blocks are freed."""

from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from kvguard.agents import Seal, Sender
from kvguard.agents.checks import SEAL, SOURCE
from kvguard.agents.pending import Pending
from kvguard.integrations.vllm.cache import Cache
from kvguard.integrations.vllm.envelope import entry_of
from kvguard.integrations.vllm.facts import Tables
from kvguard.integrations.vllm.holding import Holding
from kvguard.integrations.vllm.messages import Orders, Prefilled, Results
from kvguard.integrations.vllm.settings import ConnectorSettings
from kvguard.integrations.vllm.shield import Shield


@dataclass(slots=True)
class _Offer:
    seal: Pending[Seal]
    tables: Tables
    is_final: bool  # a sliding window gives blocks back until the request finishes


class Outbox:
    def __init__(self, cache: Cache, settings: ConnectorSettings, shield: Shield, **options: Any) -> None:
        self._cache, self._shield, self._timeout = cache, shield, settings.seal_timeout
        self._sender = Sender(cache.pools, **options)
        self._due: list[Prefilled] = []
        self._offers: dict[str, _Offer] = {}
        self._unread: list[_Offer] = []  # whose seal has not been looked at
        self._holding = Holding(settings.check_timeout)

    def take(self, orders: Orders) -> None:
        for name in (*orders.dropped, *(each.request_id for each in orders.prefilled)):
            if offer := self._offers.pop(name, None):
                offer.seal.withdraw()
        for name, tables in orders.offered.items():
            if offer := self._offers.get(name):
                offer.tables, offer.is_final = tables, True
        self._due = orders.prefilled

    def seal(self, results: Results) -> None:
        """After the forward pass has been enqueued. This is the connector's only wait."""
        due, self._due = self._due, []
        if due:
            with ExitStack() as batches:
                for pool in self._cache.pools:
                    batches.enter_context(pool.batch())
                started = [self._shield.attempt(SEAL, each.request_id, self._start, each) for each in due]
            done, _ = wait(filter(None, started), self._timeout)
            results.seals += [
                (each.serial, entry_of(seal.result(), self._cache.heads))
                for each, seal in zip(due, started, strict=True)
                if seal and seal in done
            ]
        while self._unread and self._unread[0].seal.done():
            if (offer := self._unread.pop(0)).seal.result().status == "corrupt":
                results.bad_blocks.update(*offer.tables)

    def sent(self, finished: set[str], results: Results) -> None:
        """Takes the requests that were read or whose lease is over, and puts them back once rechecked."""
        for name in list(finished):
            if self._shield.attempt(SOURCE, name, self._recheck, name):
                finished.remove(name)
            else:
                self._offers.pop(name, None)
        for name, verdict in self._holding.release():
            finished.add(name)
            if (offer := self._offers.pop(name, None)) and verdict and verdict.kind == "source_changed":
                results.bad_blocks.update(*offer.tables)

    def _start(self, order: Prefilled) -> Pending[Seal]:
        name, tables = order.request_id, self._cache.by_pool(order.tables)
        if self._cache.pools[0].lags:
            seal = self._sender.seal_async(name, tables, order.tokens, token_ids=order.token_ids)
        else:  # to hand the work to another thread and wait for it would only cost more
            seal = Pending.of(self._sender.seal(name, tables, order.tokens, token_ids=order.token_ids))
        self._offers[name] = _Offer(
            seal, order.tables, not any(pool.layout.window for pool in self._cache.pools)
        )
        self._unread.append(self._offers[name])
        return seal

    def _recheck(self, name: str) -> bool:
        if (offer := self._offers.get(name)) is None:
            return False
        seal = offer.seal.withdraw()
        if not seal or not offer.is_final:
            self._shield.unchecked(SOURCE, name, "not_covered" if seal else "timeout")
            return False
        if seal.status == "corrupt":  # it has been reported, and has settled the blame
            return False
        self._holding.add(name, self._sender.recheck_async(name, self._cache.by_pool(offer.tables), seal))
        return True
