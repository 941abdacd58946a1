"""Holds what the sidecar knows of one worker, and runs the agents on that worker's notices."""

import threading
from array import array
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from kvguard.agents import Receiver, Seal, Sender, Verdict, Watch
from kvguard.agents.reporter import Reporter
from kvguard.check_types import SIDECAR_REASONS, CheckType, Reason
from kvguard.pool import KVPool
from kvguard.sidecar.notices import Hello, Offered, Received, Released
from kvguard.sidecar.remote_backend import BlockEpochs, RemoteBackend, WorkerMemory
from kvguard.sidecar.seal_exchange import CachedSeal
from kvguard.sidecar.staging import Staging

_CHECKS = CheckType.SEAL, CheckType.SOURCE_RECHECK, CheckType.VERIFY, CheckType.RECYCLE

TokenIds = Sequence[int] | None


class WorkerSession:
    """A session begins with a worker's first message, which need not be its hello.

    `connect` and the checks run on the check thread. They raise ValueError for a notice that does not fit.
    """

    def __init__(self, boot: bytes, collectors: str) -> None:
        self.boot, self.heard, self.epochs, self._collectors = boot, 0.0, BlockEpochs(), collectors
        self.hello: Hello | None = None
        self.is_connected, self.refusal = False, ""  # of its hello
        self.arrived = Counter[str]()  # notices by type, since the last `here`
        self._reporter: Reporter | None = None
        self._uncounted, self._lock = Counter[tuple[CheckType, Reason]](), threading.Lock()

    @property
    def problem(self) -> str:
        return self._memory.problem if self.is_connected else self.refusal

    def introduce(self, hello: Hello) -> None:
        with self._lock:
            self.hello, self._reporter = (
                hello,
                Reporter(_CHECKS, hello.agent, self._collectors, "", SIDECAR_REASONS),
            )
            self._report_uncounted()

    def skip(self, check: CheckType, reason: Reason, count: int = 1) -> None:
        """Reports checks as unverified, once the hello has said whose they are."""
        with self._lock:
            self._uncounted[check, reason] += count
            self._report_uncounted()

    def connect(self, hello: Hello, staging: Staging) -> None:
        layouts, self._memory = hello.layouts(), WorkerMemory(staging, hello, self.epochs)
        pairs = zip(layouts, hello.pools, strict=True)
        self._pools = [
            KVPool(own, (), _backend=RemoteBackend(own, spec, self._memory)) for own, spec in pairs
        ]
        self._options: dict[str, Any] = {
            "identity": hello.agent,
            "collector": self._collectors,
            "evidence": "",
        }
        both: dict[str, Any] = self._options | {
            "model": hello.model,
            "kv_scales": hello.kv_scales,
            "not_covered": hello.not_covered,
        }
        self._sender, self._receiver = (
            Sender(self._pools, **both),
            Receiver(self._pools, policy="observe", **both),
        )
        self.is_connected = True

    def disconnect(self) -> None:
        if self.is_connected:
            self._memory.disconnect()

    def seal(self, notice: Offered, ids: TokenIds) -> CachedSeal:
        self._memory.begin_check(notice.sequence)
        seal = self._sender.seal(notice.request_id, notice.blocks, notice.num_tokens, token_ids=ids)
        tables = [array("q", table) for table in notice.blocks]
        return CachedSeal(self.boot, notice.sequence, notice.request_id, tables, seal.to_bytes())

    def recheck(self, sealed: CachedSeal) -> None:
        self._memory.begin_check(sealed.sequence)
        self._sender.recheck(sealed.request_id, sealed.tables, Seal.from_bytes(sealed.seal))

    def verify(self, notice: Received, ids: TokenIds, wires: list[bytes], problem: str | None) -> Verdict:
        self._memory.begin_check(notice.sequence)
        try:
            seals = list(map(Seal.from_bytes, wires))
        except ValueError as error:
            seals, problem = [], str(error)
        own: dict[str, Any] = {"start_token": notice.start_token, "lease_over": notice.lease_over}
        return self._receiver.verify(
            notice.request_id, notice.blocks, notice.num_tokens, seals, token_ids=ids, bad_seal=problem, **own
        )

    def scan(self, notice: Released) -> None:
        self._memory.begin_check(notice.sequence, is_optional=True)
        watch = self._watch
        for pool, table in zip(self._pools, notice.blocks, strict=True):
            if blocks := [block for block in table if block != pool.layout.null_block]:
                watch.recycled(blocks, notice.request_id, group=pool.layout.group)

    @cached_property
    def _watch(self) -> Watch:
        return Watch(self._pools, **self._options)

    def _report_uncounted(self) -> None:
        while self._reporter and self._uncounted:
            (check, reason), count = self._uncounted.popitem()
            self._reporter.unverified(check, reason, count, timed=False)
