"""One worker's agents, which the checking thread runs on its notices."""

import threading
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any

from kvguard.agents import Receiver, Seal, Sender, Verdict, Watch
from kvguard.agents.reporter import Reporter
from kvguard.events.metrics import CHECKS, UNVERIFIED
from kvguard.events.tally import CheckType
from kvguard.sidecar import skips
from kvguard.sidecar.history import History
from kvguard.sidecar.link import Link
from kvguard.sidecar.notices import Hello, Offered, Received, Released
from kvguard.sidecar.offers import Offer
from kvguard.sidecar.remote import RemotePool
from kvguard.sidecar.staging import Staging

TokenIds = Sequence[int] | None


class Agents:
    """Raises ValueError for a notice that does not fit the pools."""

    def __init__(self, hello: Hello, history: History, staging: Staging, collectors: str) -> None:
        layouts, self.link = hello.layouts(), Link(staging, hello, history)
        self._pools = [RemotePool(*pair, self.link) for pair in zip(layouts, hello.pools, strict=True)]
        own: dict[str, Any] = {"identity": hello.agent, "collector": collectors, "evidence": ""}
        both = {**own, "model": hello.model, "kv_scales": hello.kv_scales, "not_covered": hello.not_covered}
        self._sender = Sender(self._pools, **both)
        self._receiver = Receiver(self._pools, policy="observe", **both)
        self._watch: Watch | None = None
        self._own = own

    def seal(self, boot: bytes, notice: Offered, ids: TokenIds) -> Offer:
        self._begin(notice.sequence)
        seal = self._sender.seal(notice.request_id, notice.blocks, notice.num_tokens, token_ids=ids)
        tables = [array("q", table) for table in notice.blocks]
        return Offer(boot, notice.sequence, notice.request_id, tables, seal.to_bytes())

    def recheck(self, offer: Offer) -> None:
        self._begin(offer.sequence)
        self._sender.recheck(offer.request_id, offer.tables, Seal.from_bytes(offer.seal))

    def verify(self, notice: Received, ids: TokenIds, wires: list[bytes], problem: str | None) -> Verdict:
        self._begin(notice.sequence)
        try:
            seals = list(map(Seal.from_bytes, wires))
        except ValueError as error:
            seals, problem = [], str(error)
        own: dict[str, Any] = {"start_token": notice.start_token, "lease_over": notice.lease_over}
        return self._receiver.verify(
            notice.request_id, notice.blocks, notice.num_tokens, seals, token_ids=ids, bad_seal=problem, **own
        )

    def scan(self, notice: Released) -> None:
        self._begin(notice.sequence, is_spare=True)
        self._watch = self._watch or Watch(self._pools, **self._own)
        for pool, table in zip(self._pools, notice.blocks, strict=True):
            if blocks := [block for block in table if block != pool.layout.null_block]:
                self._watch.recycled(blocks, notice.request_id, group=pool.layout.group)

    def _begin(self, sequence: int, is_spare: bool = False) -> None:
        self.link.since, self.link.is_spare = sequence, is_spare


class Worker:
    """From its first message on, which need not be its hello."""

    def __init__(self, boot: bytes) -> None:
        self.boot, self.heard, self.history = boot, 0.0, History()
        self.hello: Hello | None = None
        self.agents: Agents | None = None
        self.refusal = ""  # of its hello
        self.arrived = Counter[str]()  # notices by type, since the last `here`
        self._reporter: Reporter | None = None
        self._owed, self._lock = Counter[tuple[str, str]](), threading.Lock()

    @property
    def problem(self) -> str:
        return self.agents.link.problem if self.agents else self.refusal

    def introduce(self, hello: Hello, collectors: str) -> None:
        with self._lock:
            self.hello, self._reporter = hello, Reporter(skips.CHECKS, hello.agent, collectors, "")
            self._pay()

    def unchecked(self, check: CheckType, reason: str, number: int = 1) -> None:
        with self._lock:
            self._owed[check.name, reason] += number
            self._pay()

    def _pay(self) -> None:
        while self._reporter and self._owed:
            (check, reason), number = self._owed.popitem()
            self._reporter.count(CHECKS, (check, "unverified"), number)
            self._reporter.count(UNVERIFIED, (check, reason), number)
