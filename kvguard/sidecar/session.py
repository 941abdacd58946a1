"""Holds what the sidecar knows of one worker, and runs the agents on that worker's notices."""

import threading
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any

from kvguard.agents import Receiver, Seal, Sender, Verdict, Watch
from kvguard.agents.fingerprint import NamedKeys
from kvguard.agents.reporter import Reporter
from kvguard.agents.scales import Scales, unpacked
from kvguard.check_types import SIDECAR_REASONS, CheckType, Reason
from kvguard.events.rate import refusing_malformed
from kvguard.pool import KVPool
from kvguard.sidecar.notices import Hello, Offered, Received, Released
from kvguard.sidecar.remote_backend import BlockEpochs, RemoteBackend, WorkerMemory
from kvguard.sidecar.seal_exchange import CachedSeal
from kvguard.sidecar.staging import Staging

_CHECKS = CheckType.SEAL, CheckType.SOURCE_RECHECK, CheckType.VERIFY, CheckType.RECYCLE
_OBSERVING: dict[str, Any] = {"policy": "observe", "on_unverified": "continue"}

TokenIds = Sequence[int] | None


class WorkerSession:
    """A session begins with a worker's first message, which need not be its hello.

    `connect` and the checks run on the check thread. They raise `Refused` for a notice that does not fit.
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
        self._scales: Scales = {}  # as the latest notice gave them
        self._options: dict[str, Any] = {
            "identity": hello.agent,
            "collector": self._collectors,
            "evidence": "",
        }
        meaning: dict[str, Any] = {
            "model": hello.model,
            "kv_scales": lambda: self._scales,
            "not_covered": hello.not_covered,
        }
        both: dict[str, Any] = self._options | meaning
        with refusing_malformed():
            layouts, self._memory = hello.layouts(), WorkerMemory(staging, hello, self.epochs)
            pairs = zip(layouts, hello.pools, strict=True)
            self._pools = [
                KVPool(own, (), _backend=RemoteBackend(own, spec, self._memory)) for own, spec in pairs
            ]
            self._sender = Sender(self._pools, whole_block_prefixes=hello.whole_block_prefixes, **both)
            self._receiver = Receiver(self._pools, **_OBSERVING, **both)
        self._watch: Watch | None = None
        self.is_connected = True

    def disconnect(self) -> None:
        """Drops the agents too, which ends the heartbeats that they send in the worker's name."""
        with self._lock:
            self._reporter = None
        if self.is_connected:
            self.is_connected, self.refusal, self._watch = False, "it has been dismissed", None
            del self._sender, self._receiver
            self._memory.disconnect()

    def seal(self, notice: Offered, ids: TokenIds) -> CachedSeal:
        content = self._begin(notice, ids)
        with refusing_malformed():  # An agent raises only for its arguments.
            seal = self._sender.seal(notice.request_id, notice.blocks, notice.num_tokens, **content)
        tables = [array("q", table) for table in notice.blocks]
        return CachedSeal(self.boot, notice.sequence, notice.request_id, tables, seal.to_bytes())

    def recheck(self, sealed: CachedSeal) -> None:
        self._memory.begin_check(sealed.sequence)
        self._sender.recheck(sealed.request_id, sealed.tables, Seal.from_bytes(sealed.seal))

    def verify(self, notice: Received, ids: TokenIds, wires: list[bytes], problem: str | None) -> Verdict:
        try:
            seals = list(map(Seal.from_bytes, wires))
        except ValueError as error:
            seals, problem = [], str(error)
        own = self._begin(notice, ids) | notice.model_dump(
            include={"start_token", "lease_over", "sender_tokens"}
        )
        with refusing_malformed():
            return self._receiver.verify(
                notice.request_id, notice.blocks, notice.num_tokens, seals, bad_seal=problem, **own
            )

    def scan(self, notice: Released) -> None:
        self._memory.begin_check(notice.sequence, is_optional=True)
        self._watch = self._watch or Watch(self._pools, **_OBSERVING, **self._options)
        with refusing_malformed():
            for pool, table in zip(self._pools, notice.blocks, strict=True):
                if blocks := [block for block in table if block != pool.layout.null_block]:
                    self._watch.recycled(blocks, notice.request_id, group=pool.layout.group)

    def _begin(self, notice: Offered | Received, ids: TokenIds) -> dict[str, Any]:
        """Returns the keywords that say whose KV the blocks hold."""
        self._memory.begin_check(notice.sequence)
        if notice.kv_scales is not None:
            self._scales = {layer: unpacked(packed) for layer, packed in notice.kv_scales.items()}
        return {"token_ids": ids, "extra_keys": NamedKeys(notice.keys)}

    def _report_uncounted(self) -> None:
        while self._reporter and self._uncounted:
            (check, reason), count = self._uncounted.popitem()
            self._reporter.unverified(check, reason, count, timed=False)
