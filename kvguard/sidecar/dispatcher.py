"""Turns the workers' notices, and other sidecars' requests, into checks."""

import logging
from collections import deque
from functools import partial
from time import monotonic

from kvguard.agents.reporter import log
from kvguard.check_types import CheckType, Reason
from kvguard.events.rate import LogThrottle, Refusals, Refused, refusing_malformed
from kvguard.sidecar import notices
from kvguard.sidecar.check_queue import CheckQueue, Task
from kvguard.sidecar.seal_exchange import FETCH, RECHECK, CachedSeal, SealCache, SealFetcher, Ticket
from kvguard.sidecar.session import TokenIds, WorkerSession
from kvguard.sidecar.staging import Staging

MAX_WORKERS = 64
SILENT_SECONDS = 5
FORGET_SECONDS = 60


class Dispatcher:
    """It runs on the sockets' thread, except for what it puts in the check queue."""

    def __init__(
        self,
        staging: Staging,
        fetcher: SealFetcher,
        refusals: Refusals,
        address: str,
        collectors: str,
        released: bool,
    ) -> None:
        self._staging, self._fetcher, self._refusals = staging, fetcher, refusals
        self._address, self._collectors, self._scans_released = address, collectors, released
        self._workers: dict[bytes, WorkerSession] = {}
        self._seals, self.checks = SealCache[CachedSeal](), CheckQueue(refusals)
        self._to_recheck: deque[list[Ticket]] = deque()
        self._throttle = LogThrottle()

    def unready(self) -> str | None:
        workers = list(self._workers.values())
        if not workers:
            return "no worker has connected"
        for worker in workers:
            if worker.problem:
                return f"a worker is not checked: {worker.problem}"
            if not worker.is_connected:
                return "a worker is connecting"
            if monotonic() - worker.heard > SILENT_SECONDS:
                return f"a worker has been silent for {SILENT_SECONDS} seconds"
        return None

    def on_notice(self, boot: bytes, data: bytes) -> bytes | None:
        """Returns the answer, if there is one. A notice that is refused shows later, as one that was lost."""
        with refusing_malformed():
            notice, ids = notices.decode(data)
        if boot not in self._workers and len(self._workers) >= MAX_WORKERS:
            raise Refused("too_many_agents", f"this sidecar already has {MAX_WORKERS} workers")
        worker = self._workers.get(boot) or self._workers.setdefault(
            boot, WorkerSession(boot, self._collectors)
        )
        worker.heard = monotonic()
        if isinstance(notice, notices.Hello):
            if not worker.hello:
                worker.introduce(notice)
                self._replace_older(worker, notice)
                self.checks.run_first(partial(self._connect, worker, notice))
            return None
        recycled = notice.blocks if isinstance(notice, notices.Recycled) else None
        worker.epochs.record(notice.sequence, not isinstance(notice, notices.Here), recycled)
        worker.arrived[notice.type] += 1
        match notice:
            case notices.Here():
                for check, kind in ((CheckType.SEAL, "offered"), (CheckType.VERIFY, "received")):
                    worker.skip(
                        check, Reason.NOTICE_LOST, max(0, getattr(notice, kind) - worker.arrived[kind])
                    )
                worker.arrived.clear()
                welcome = notices.Welcome(
                    address=self._address, wants_hello=not worker.hello, problem=worker.problem
                )
                return welcome.model_dump_json().encode()
            case notices.Offered():
                self.checks.add(
                    Task(worker, CheckType.SEAL, 8 * len(data), partial(self._seal, worker, notice, ids))
                )
            case notices.Received():
                self._received(worker, notice, ids, 8 * len(data))
            case notices.Released() if self._scans_released:
                self.checks.add(Task(worker, CheckType.RECYCLE, 8 * len(data), partial(worker.scan, notice)))
        return None

    def on_peer_request(self, _: bytes, data: bytes) -> bytes | None:
        kind, key = data[:1], data[1:]
        if kind not in (FETCH, RECHECK):
            raise Refused("malformed", "it is no question for a seal")
        with refusing_malformed():
            sealed = self._seals.get(key.decode())
        if not sealed:
            return None
        if kind == FETCH:
            return key + b"\n" + sealed.seal
        if not sealed.is_rechecked and (worker := self._workers.get(sealed.boot)):
            sealed.is_rechecked = True
            self.checks.add(Task(worker, CheckType.SOURCE_RECHECK, 0, partial(worker.recheck, sealed)))
        return None

    def tidy(self) -> None:
        while self._to_recheck:
            self._fetcher.request_recheck(self._to_recheck.popleft())
        for worker in list(self._workers.values()):
            if monotonic() - worker.heard > FORGET_SECONDS:
                self._drop(worker)

    def close(self) -> None:
        """Stops the checks, and counts those that were still waiting."""
        self.checks.stop(self._staging.timeout + 1)
        self._fetcher.give_up()
        for worker in self._workers.values():
            self.checks.drop(worker, Reason.TIMEOUT)

    def _connect(self, worker: WorkerSession, hello: notices.Hello) -> None:
        try:
            worker.connect(hello, self._staging)
        except Exception as error:
            worker.refusal = str(error) or type(error).__name__
            raise
        log.info("checking %r", hello.agent)

    def _replace_older(self, worker: WorkerSession, hello: notices.Hello) -> None:
        """Drops the old session of a rank that has restarted. Two live ones may share their labels."""
        for other in list(self._workers.values()):
            if other.hello and other.hello.agent == hello.agent and worker.heard - other.heard > 1:
                self._drop(other)

    def _drop(self, worker: WorkerSession) -> None:
        del self._workers[worker.boot]
        self.checks.drop(worker, Reason.PEER_LOST)
        self.checks.run_first(worker.disconnect)

    def _seal(self, worker: WorkerSession, notice: notices.Offered, ids: TokenIds) -> None:
        self._seals.add(notice.key, sealed := worker.seal(notice, ids), sealed.size)

    def _received(self, worker: WorkerSession, notice: notices.Received, ids: TokenIds, size: int) -> None:
        try:
            tickets, problem = self._fetcher.parse_tickets(notice.tickets), None
        except ValueError as error:
            tickets, problem = [], str(error)
            self._throttle.log(logging.WARNING, "a transfer is unverified: %s", problem)

        def verify(seals: list[bytes]) -> None:
            # A replica whose seal is missing may be the one that was read.
            missing = "a sending rank's seal did not arrive" if 0 < len(seals) < len(tickets) else None
            if worker.verify(notice, ids, seals, problem or missing).blame == "transit":
                self._to_recheck.append(tickets)

        def queue(seals: list[bytes]) -> None:
            self.checks.add(
                Task(worker, CheckType.VERIFY, size + sum(map(len, seals)), partial(verify, seals))
            )

        self._fetcher.fetch(tickets, queue)
