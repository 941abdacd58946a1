"""In the place of a rank's agents, when a sidecar does the checking.

A decoder computes the prompt's last token again, perhaps before the sidecar reads it. So both sides leave
that token out.
"""

from functools import partial

from kvguard.agents.checks import SEAL, VERIFY
from kvguard.agents.reporter import log
from kvguard.integrations.vllm.cache import Cache
from kvguard.integrations.vllm.envelope import Envelope, entry_for, tickets_of
from kvguard.integrations.vllm.facts import Tables
from kvguard.integrations.vllm.messages import Expected, Orders, Prefilled, Results
from kvguard.integrations.vllm.settings import ConnectorSettings
from kvguard.integrations.vllm.shield import Shield
from kvguard.sidecar.client import SidecarClient
from kvguard.sidecar.options import Options

_NOT_A_TICKET = "(malformed)"


class Notifier:
    def __init__(
        self, cache: Cache, engine_zeroes: bool, settings: ConnectorSettings, shield: Shield
    ) -> None:
        self._cache, self._shield = cache, shield
        self._tells_released = not (cache.overlaid or engine_zeroes)
        endpoint = settings.sidecar if isinstance(settings.sidecar, str) else Options.notices
        self._connect = partial(
            SidecarClient,
            cache.pools,
            endpoint,
            model=settings.weights or None,
            kv_scales=cache.scales(),
            not_covered=cache.not_covered,
            identity=settings.identity,
        )
        self._client, self._is_away = self._connect(), False
        self._prefilled: dict[str, tuple[Prefilled, str]] = {}
        self._expected: dict[str, Expected] = {}
        self._results = Results()
        log.info("kvguard: %s", "; ".join([f"checked by the sidecar at {endpoint}", *cache.summary()]))

    def warmed_up(self) -> None:
        pass

    def before_forward(self, orders: Orders) -> None:
        """First what had become true before this step was planned, and then what the step will do."""
        try:
            for name in orders.dropped:
                self._prefilled.pop(name, None)
                self._expected.pop(name, None)
            for name, tables in orders.offered.items():
                self._shield.attempt(SEAL, name, self._offer, name, tables)
            for name, tables in orders.released.items() if self._tells_released else ():
                self._client.released(name, self._cache.by_pool(tables))
        finally:
            if taken := [*orders.refilled, *(block for blocks in orders.fresh.values() for block in blocks)]:
                self._client.recycled(taken)
        self._expected.update((each.request_id, each) for each in orders.expected)
        for order in orders.prefilled:
            self._prefilled[order.request_id] = order, (ticket := self._client.ticket())
            self._results.seals.append((order.serial, entry_for(ticket, self._cache.heads)))

    def transferred(self, sent: set[str], received: set[str], failed: set[str]) -> None:
        for name in received:
            if (order := self._expected.pop(name, None)) and name in failed:
                self._shield.unchecked(VERIFY, name, "transfer_failed")
            elif order:
                self._shield.attempt(VERIFY, name, self._receive, order)

    def after_forward(self) -> Results | None:
        if not self._results.seals:
            return None
        results, self._results = self._results, Results()
        return results

    def let_go(self) -> None:
        self._client.recycled(range(self._cache.pools[0].layout.num_blocks))
        self._client.close()
        self._is_away = True

    def come_back(self) -> None:
        if self._is_away:
            self._client, self._is_away = self._connect(), False

    def _offer(self, name: str, tables: Tables) -> None:
        order, ticket = self._prefilled.pop(name)
        own = self._cache.by_pool(tables)
        self._client.offered(name, own, order.tokens - 1, token_ids=order.token_ids, ticket=ticket)

    def _receive(self, order: Expected) -> None:
        tokens, envelope = order.tokens - 1, order.envelope
        self._client.received(
            order.request_id,
            self._cache.by_pool(order.tables),
            tokens,
            tickets_of(envelope, self._cache.heads) if isinstance(envelope, Envelope) else [_NOT_A_TICKET],
            start_token=[min(start, tokens) for start in self._cache.by_pool(order.starts)],
            token_ids=order.token_ids,
            lease_over=isinstance(envelope, Envelope) and envelope.lease_over,
        )
