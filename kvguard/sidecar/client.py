"""Checks the transfers of any engine with a sidecar. The client reads no KV, and no call waits for one."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from kvguard.agents import Receiver, Seal, Sender, Verdict
from kvguard.agents.agent import Blocks, Pools, Starts, checked_pools
from kvguard.agents.execution import Op
from kvguard.agents.fingerprint import ExtraKeys
from kvguard.agents.health.scan import ScanCheck
from kvguard.agents.reporter import Reporter, log
from kvguard.agents.scales import Scales
from kvguard.agents.sender import SealCheck
from kvguard.agents.verdict import Policy
from kvguard.agents.verify import VerifyCheck
from kvguard.check_types import CheckSkipped, CheckType, FindingKind
from kvguard.events import Identity, Settings
from kvguard.events.record import to_label
from kvguard.layout.arguments import block_ids, block_table
from kvguard.pool import KVPool, RequestSlots
from kvguard.sidecar.address import events_endpoint, notices_path
from kvguard.sidecar.checker import Moment, SidecarChecker

TIMEOUT_SECONDS = 10
_CHECKS = CheckType.SEAL, CheckType.SOURCE_RECHECK, CheckType.VERIFY, CheckType.RECYCLE


class SidecarClient:
    """Registers the pools with NIXL for the sidecar to read. It takes `blocks` as an agent does.

    Make the pools with `lazy=True`, and call `close` before their memory goes away. On both sides,
    `num_tokens` must leave out any token that is computed again. `kvguard demo --sidecar` shows the calls.
    """

    def __init__(
        self,
        pool: Pools,
        endpoint: str = "",
        *,
        model: str | None = None,
        kv_scales: Scales | Callable[[], Scales] | None = None,
        not_covered: str | None = None,
        whole_block_prefixes: bool = False,
        identity: Identity | None = None,
    ) -> None:
        path = notices_path(endpoint)
        collector = Settings.from_environment().collector or events_endpoint(path)
        self._reporter = Reporter(_CHECKS, identity, collector, None)
        self._lock, self._news, self._is_closed = threading.RLock(), threading.Event(), False
        self._checker = SidecarChecker(
            self._reporter, TIMEOUT_SECONDS, checked_pools(pool), path, self._news.set
        )
        self._several = isinstance(pool, list | tuple)
        pools = self._checker.pools if self._several else self._checker.pools[0]
        both: dict[str, Any] = {"model": model, "kv_scales": kv_scales, "not_covered": not_covered}
        both |= {"identity": identity, "collector": ""}
        self._sender = Sender(pools, whole_block_prefixes=whole_block_prefixes, **both)
        self._receiver = Receiver(pools, **both)
        self._keys = map(f"{os.urandom(12).hex()}-{{}}".format, count())
        threading.Thread(target=self._run, name="kvguard-sidecar-client", daemon=True).start()

    @property
    def has_met_sidecar(self) -> bool:
        """Says whether a sidecar has answered. Until one has, a ticket cannot say where its seal is."""
        return bool(self._checker.link.welcome.address)

    def ticket(self) -> str:
        """Returns a new ticket, for an engine that must answer the router before it can call `offered`."""
        return self._checker.ticket(next(self._keys))

    def offered(
        self,
        request_id: str,
        blocks: Blocks,
        num_tokens: int,
        *,
        token_ids: Sequence[int] | None = None,
        extra_keys: ExtraKeys | None = None,
        ticket: str | None = None,
    ) -> str:
        """Call it after the last write to these tokens. Send the ticket with the request."""
        check = self._sender._seal(blocks, num_tokens, token_ids, extra_keys)
        with self._lock:
            ticket, moment = ticket or self.ticket(), self._checker.now()
            self._checker.add(check, request_id, partial(self._publish, ticket.rpartition("/")[2], moment))
        self._news.set()
        return ticket

    def received(
        self,
        request_id: str,
        blocks: Blocks,
        num_tokens: int,
        tickets: Iterable[str] = (),
        *,
        start_token: Starts = 0,
        token_ids: Sequence[int] | None = None,
        extra_keys: ExtraKeys | None = None,
        lease_over: bool = False,
        sender_tokens: int = 0,
    ) -> Future[Verdict]:
        """Call it after the transfer. The request may run at once, but should not end before the verdict.

        `num_tokens` must leave out any token that this side computes again.
        """
        if isinstance(tickets, str):
            raise ValueError("tickets must be a list, with one from each sending rank")
        request = blocks, num_tokens, start_token, token_ids, extra_keys
        check = self._receiver._verify(*request, (), (), None, lease_over, sender_tokens)
        listed, verdict = [*map(to_label, tickets)], Future[Verdict]()
        with self._lock:
            try:
                moment = self._checker.now(_states(check.slots))
                self._checker.fetch(
                    listed, moment, partial(self._verify, request_id, check, listed, moment, verdict)
                )
            except CheckSkipped as error:
                verdict.set_result(self._checker.skip(check, request_id, error))
        self._news.set()
        return verdict

    def recycled(self, blocks: Iterable[int]) -> None:
        """Call it before the first write to reallocated blocks. The ids count in every pool.

        A transfer's write counts too. A missed call can cause a false alarm.
        """
        pools = self._checker.pools
        ids = block_ids(block_table(blocks), max(pool.layout.num_blocks for pool in pools), "the pool")
        with self._lock:
            for pool in pools:
                self._checker.allocated([pool], [block for block in ids if block < pool.layout.num_blocks])

    def released(self, request_id: str, blocks: Any) -> None:
        """Call it when a request is over, and its blocks hold what their next request will find."""
        if not self._checker.link.welcome.scans_released:
            return
        slots = []
        for pool, table in zip(self._checker.pools, blocks if self._several else [blocks], strict=True):
            ids = block_ids(block_table(table), pool.layout.num_blocks, "the pool")
            slots.append(
                RequestSlots.whole(pool, [block for block in ids if block != pool.layout.null_block])
            )
        with self._lock:
            self._checker.add(ScanCheck(FindingKind.STALE_BLOCK, slots, False, Policy()), request_id)
        self._news.set()

    def close(self) -> None:
        """The checks that have no verdict yet are unverified."""
        with self._lock:
            self._is_closed = True
            self._checker.stop()

    def _run(self) -> None:
        while not self._is_closed:
            self._news.wait()
            self._news.clear()
            try:
                with self._lock:
                    self._checker.poll()
            except Exception:
                log.exception("kvguard failed to take a sidecar's answer, and goes on")

    def _publish(self, key: str, moment: Moment, op: Op) -> None:
        check = op.check
        assert isinstance(check, SealCheck)
        seal = check.finish(op.verdict) if op.verdict else check.seals[0]
        tables: Any = [own.blocks for own in check.slots]

        def recheck() -> None:
            again = self._sender._recheck(tables if self._several else tables[0], seal)
            self._checker.add(again, check.request_id, moment=moment)

        self._checker.publish(key, seal.to_bytes(), recheck)

    def _verify(
        self,
        request_id: str,
        check: VerifyCheck,
        tickets: list[str],
        moment: Moment,
        verdict: Future[Verdict],
        wires: list[bytes],
        problem: str | None,
    ) -> None:
        try:
            seals = list(map(Seal.from_bytes, wires))
        except ValueError as error:
            seals, problem = [], str(error)

        def decided(op: Op) -> None:
            self._checker.dispute(op, tickets)
            verdict.set_result(op.verdict or Verdict(status="ok"))

        self._checker.add(replace(check, seals=seals, bad_seal=problem), request_id, decided, moment)


def _states(slots: Sequence[RequestSlots]) -> Iterator[tuple[KVPool, int]]:
    return ((own.pool, block) for own in slots if own.pool.layout.is_state for block in own.used_blocks)
