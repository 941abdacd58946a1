"""One worker's agents, in the order of a step."""

from typing import Any

from kvguard.agents.background import background
from kvguard.agents.checks import SEAL, VERIFY
from kvguard.agents.reporter import log
from kvguard.integrations.vllm.cache import Cache
from kvguard.integrations.vllm.inbox import Inbox
from kvguard.integrations.vllm.messages import Orders, Results
from kvguard.integrations.vllm.outbox import Outbox
from kvguard.integrations.vllm.settings import ConnectorSettings
from kvguard.integrations.vllm.shield import Shield
from kvguard.integrations.vllm.upkeep import Upkeep


class Rank:
    def __init__(
        self, cache: Cache, engine_zeroes: bool, settings: ConnectorSettings, shield: Shield
    ) -> None:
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
        self._upkeep = Upkeep(cache, settings.enforces, engine_zeroes, **own)
        self._outbox = Outbox(cache, settings, shield, **both)
        self._inbox = Inbox(cache, self._upkeep, settings, shield, **both)
        self._results, self._is_warm, self._timeout = Results(), False, settings.check_timeout
        lines = [f"policy {settings.policy}", f"collector: {settings.collector or 'none'}"]
        log.info("kvguard: %s", "; ".join([*lines, *cache.summary(), self._upkeep.summary()]))

    def warmed_up(self) -> None:
        if not self._is_warm:
            self._is_warm = True
            self._upkeep.warmed_up()

    def before_forward(self, orders: Orders) -> None:
        self._inbox.take(orders)
        self._outbox.take(orders)
        self._upkeep.take(orders)

    def transferred(self, sent: set[str], received: set[str], failed: set[str]) -> None:
        self._inbox.received(received, failed)
        self._outbox.sent(sent, self._results)

    def after_forward(self) -> Results | None:
        self._outbox.seal(self._results)
        self._upkeep.collect(self._results)
        if not self._results.seals and not self._results.bad_blocks:
            return None
        results, self._results = self._results, Results()
        return results

    def let_go(self) -> None:
        background.drain(self._timeout)


class BlindRank:
    """For a worker whose cache cannot be read. It counts what goes unchecked."""

    def __init__(self, shield: Shield, reason: str) -> None:
        self._shield, self._reason = shield, reason

    def warmed_up(self) -> None:
        pass

    def before_forward(self, orders: Orders) -> None:
        for order in orders.prefilled:
            self._shield.unchecked(SEAL, order.request_id, self._reason)

    def transferred(self, sent: set[str], received: set[str], failed: set[str]) -> None:
        for name in received:
            self._shield.unchecked(VERIFY, name, self._reason)

    def after_forward(self) -> None:
        pass

    def let_go(self) -> None:
        pass
