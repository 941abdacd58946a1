"""From the workers' notices, and other sidecars' questions, to checks."""

from collections import deque
from functools import partial
from time import monotonic

from kvguard.agents.checks import RECYCLE, SEAL, SOURCE, VERIFY
from kvguard.agents.reporter import log
from kvguard.events.rate import Allowance, Refusals, Refused
from kvguard.sidecar import notices
from kvguard.sidecar.checker import Checker, Task
from kvguard.sidecar.offers import Offers
from kvguard.sidecar.peers import ASK, DOUBT, Peers, Ticket
from kvguard.sidecar.staging import Staging
from kvguard.sidecar.worker import Agents, TokenIds, Worker

MAX_WORKERS = 64
SILENT_SECONDS = 5
FORGET_SECONDS = 60


class Desk:
    """For the thread of the sockets, but for what it hands to the checker."""

    def __init__(
        self,
        staging: Staging,
        peers: Peers,
        refusals: Refusals,
        address: str,
        collectors: str,
        released: bool,
    ) -> None:
        self._staging, self._peers, self._refusals = staging, peers, refusals
        self._address, self._collectors, self._scans_released = address, collectors, released
        self._workers: dict[bytes, Worker] = {}
        self._offers, self.checker = Offers(), Checker(refusals)
        self._doubts: deque[list[Ticket]] = deque()
        self._lines = Allowance(1 / 60, 1)

    def unready(self) -> str | None:
        workers = list(self._workers.values())
        if not workers:
            return "no worker has connected"
        for worker in workers:
            if worker.problem:
                return f"a worker is not checked: {worker.problem}"
            if not worker.agents:
                return "a worker is connecting"
            if monotonic() - worker.heard > SILENT_SECONDS:
                return f"a worker has been silent for {SILENT_SECONDS} seconds"
        return None

    def notice(self, boot: bytes, data: bytes) -> bytes | None:
        """Returns the answer, if there is one. A notice that is refused shows later, as one that was lost."""
        notice, ids = notices.decode(data)
        if boot not in self._workers and len(self._workers) >= MAX_WORKERS:
            raise Refused("too_many_agents", f"this sidecar already has {MAX_WORKERS} workers")
        worker = self._workers.get(boot) or self._workers.setdefault(boot, Worker(boot))
        worker.heard = monotonic()
        if isinstance(notice, notices.Hello):
            if not worker.hello:
                worker.introduce(notice, self._collectors)
                self._replace_older(worker, notice)
                self.checker.chore(partial(self._welcome, worker, notice))
            return None
        recycled = notice.blocks if isinstance(notice, notices.Recycled) else None
        worker.history.hear(notice.sequence, not isinstance(notice, notices.Here), recycled)
        worker.arrived[notice.type] += 1
        match notice:
            case notices.Here():
                for check, kind in ((SEAL, "offered"), (VERIFY, "received")):
                    worker.unchecked(
                        check, "notice_lost", max(0, getattr(notice, kind) - worker.arrived[kind])
                    )
                worker.arrived.clear()
                welcome = notices.Welcome(
                    address=self._address, wants_hello=not worker.hello, problem=worker.problem
                )
                return welcome.model_dump_json().encode()
            case notices.Offered():
                self.checker.add(Task(worker, SEAL, 8 * len(data), partial(self._seal, boot, notice, ids)))
            case notices.Received():
                self._received(worker, notice, ids, 8 * len(data))
            case notices.Released() if self._scans_released:
                self.checker.add(Task(worker, RECYCLE, 8 * len(data), lambda agents: agents.scan(notice)))
        return None

    def question(self, _: bytes, data: bytes) -> bytes | None:
        kind, key = data[:1], data[1:]
        if kind not in (ASK, DOUBT):
            raise ValueError("it is no question for a seal")
        if not (offer := self._offers.get(key.decode())):
            return None
        if kind == ASK:
            return key + b"\n" + offer.seal
        if not offer.is_doubted and (worker := self._workers.get(offer.boot)):
            offer.is_doubted = True
            self.checker.add(Task(worker, SOURCE, 0, lambda agents: agents.recheck(offer)))
        return None

    def tidy(self) -> None:
        while self._doubts:
            self._peers.doubt(self._doubts.popleft())
        for worker in list(self._workers.values()):
            if monotonic() - worker.heard > FORGET_SECONDS:
                self._dismiss(worker)

    def close(self) -> None:
        """What was still waiting is counted."""
        self.checker.stop(self._staging.timeout + 1)
        self._peers.give_up()
        for worker in self._workers.values():
            self.checker.dismiss(worker, "timeout")

    def _welcome(self, worker: Worker, hello: notices.Hello) -> None:
        try:
            worker.agents = Agents(hello, worker.history, self._staging, self._collectors)
        except Exception as error:
            worker.refusal = str(error) or type(error).__name__
            raise
        log.info("checking %r", hello.agent)

    def _replace_older(self, worker: Worker, hello: notices.Hello) -> None:
        """A rank that has restarted. Two that merely share their labels are both still heard."""
        for other in list(self._workers.values()):
            if other.hello and other.hello.agent == hello.agent and worker.heard - other.heard > 1:
                self._dismiss(other)

    def _dismiss(self, worker: Worker) -> None:
        del self._workers[worker.boot]
        self.checker.dismiss(worker, "peer_lost")
        self.checker.chore(lambda: worker.agents.link.close() if worker.agents else None)

    def _seal(self, boot: bytes, notice: notices.Offered, ids: TokenIds, agents: Agents) -> None:
        self._offers.add(notice.key, agents.seal(boot, notice, ids))

    def _received(self, worker: Worker, notice: notices.Received, ids: TokenIds, size: int) -> None:
        try:
            tickets, problem = self._peers.opened(notice.tickets), None
        except ValueError as error:
            tickets, problem = [], str(error)
            if self._lines.take():
                log.warning("a transfer is unverified: %s", problem)

        def verify(seals: list[bytes], agents: Agents) -> None:
            if agents.verify(notice, ids, seals, problem).blame == "transit":
                self._doubts.append(tickets)

        def queue(seals: list[bytes]) -> None:
            self.checker.add(Task(worker, VERIFY, size + sum(map(len, seals)), partial(verify, seals)))

        self._peers.fetch(tickets, queue)
