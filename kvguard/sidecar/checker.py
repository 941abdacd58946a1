"""Runs a worker's checks with its sidecar: each batch goes there, and the engine goes on meanwhile.

The sidecar only reads, and knows nothing of requests. So a verdict is made here, as it is with no sidecar. A
read can be late, and a failure counts only for blocks that were not allocated again before its answer came.
"""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from pydantic import ValidationError

from kvguard.agents.checker import Checker
from kvguard.agents.execution import Check, Op, Then
from kvguard.agents.ranges import gaps, pieces
from kvguard.agents.reporter import Reporter
from kvguard.agents.verdict import Verdict
from kvguard.agents.verify import VerifyCheck
from kvguard.check_types import CheckSkipped, CheckType, Reason
from kvguard.events.record import first_problem
from kvguard.kernels import FirstPass, Job, Launch, Located
from kvguard.kernels.backend import wait_until
from kvguard.kernels.views import zero_blocks
from kvguard.pool import KVPool, RequestSlots
from kvguard.sidecar import notices
from kvguard.sidecar.copies import BlockCopies
from kvguard.sidecar.link import Asked, Link
from kvguard.transport.agent import NixlAgent, memory_location

# The share of the timeout within which a sidecar must have read a batch. It refuses one that would take
# longer, so under load the sweep goes first, then hits and loads, and transfers last.
_SHARES: dict[CheckType | None, float] = {
    CheckType.SEAL: 0.4,
    CheckType.VERIFY: 0.4,
    CheckType.SOURCE_RECHECK: 0.4,
    CheckType.STORE_LOAD: 0.3,
    CheckType.KEPT_DIGEST: 0.2,
    CheckType.POOL: 0.2,
}
_SPARE_SHARE = 0.02
_FETCH_SHARE, _PATIENCE_SHARE = 0.4, 0.6  # A verify follows a fetch, and both together keep to the timeout.
_OF_GIVEN_KV = CheckType.VERIFY, CheckType.STORE_LOAD, CheckType.KEPT_DIGEST
# The others have a `BlockTable`, which knows of each block whether its result counts.
_OF_A_REQUEST = CheckType.SEAL, CheckType.VERIFY, CheckType.SOURCE_RECHECK, CheckType.RECYCLE
_REUSED = Reason.BLOCKS_REUSED, "some blocks had a new owner before the sidecar had read them"
_MAX_RECHECKS = 256  # of the latest seals


@dataclass(eq=False)
class Moment:
    """A check is of the blocks as they were at this moment, however late they are read."""

    step: int
    clock: int  # of allocations
    copies: dict[KVPool, dict[int, int]] = field(default_factory=dict)  # each block's address


class SidecarChecker(Checker):
    """Make the checks from its `pools`. One thread at a time calls it."""

    def __init__(
        self,
        reporter: Reporter,
        timeout: float,
        pools: Sequence[KVPool],
        path: Path,
        on_news: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__(reporter, timeout)
        self.pools = [pool.with_backend(_InSidecar(pool)) for pool in pools]
        self.step = 0  # the engine's, which only has to rise
        # An engine that tells of its allocations late does so when this is called.
        self.catch_up: Callable[[], object] = lambda: None
        self._path = path
        self._on_news = on_news
        self._copies = {pool: BlockCopies(pool) for pool in self.pools}
        self._clock = 0
        self._allocated_at = {pool: np.zeros(pool.layout.num_blocks, np.int64) for pool in self.pools}
        self._moments: dict[Op, Moment] = {}
        self._open = set[Moment]()  # of the checks of KV that requests were given
        self._fetching: list[tuple[Asked, Callable[[list[bytes], str | None], object]]] = []
        self._rechecks: dict[str, Callable[[], object]] = {}
        self._sending: tuple[float, Moment] = 0, self.now()
        self.connect()

    @property
    def is_idle(self) -> bool:
        return super().is_idle and not (self._fetching or self.link.rechecks)

    @property
    def first_open_step(self) -> int | None:
        """Returns the earliest step in which a request was given KV that has no verdict yet."""
        return min([moment.step for moment in self._open]) if self._open else None

    def connect(self) -> None:
        """Registers the memory with NIXL, and waits a little for a sidecar that is already running."""
        buffers = [buffer for pool in self.pools for buffer in pool.buffers]
        memory = NixlAgent([*buffers, *(each.memory.untyped_storage() for each in self._copies.values())])
        hello = {"agent": self.reporter.identity, "nixl_name": memory.name, "nixl": memory.metadata}
        try:
            text = notices.Hello.model_validate(
                {**hello, "version": notices.VERSION, "pools": list(map(_described, self.pools))}
            ).model_dump_json()
        except ValidationError as error:
            raise ValueError(f"a sidecar cannot take these pools: {first_problem(error)}") from None
        patience = _PATIENCE_SHARE * self._timeout
        self.link = Link(self._path, text.encode(), buffers[0].device, patience, self._on_news)
        self._memory: NixlAgent | None = memory

    def stop(self) -> None:
        """Ends all checks at once, and takes the memory from the sidecar."""
        self.poll()
        self.link.close()
        self.poll()
        super().stop()
        self._memory = None

    def allocated(self, pools: Iterable[KVPool], blocks: Any) -> None:
        """Call it before the first write to these blocks, or else have `catch_up` tell of them."""
        self._clock += 1
        for pool in pools:
            self._allocated_at[pool][blocks] = self._clock

    def now(self, to_copy: Iterable[tuple[KVPool, int]] = ()) -> Moment:
        """Copies those blocks. A check that is given the moment gives their memory back."""
        self.catch_up()  # or the request's own allocations would seem to have come later
        moment = Moment(self.step, self._clock)
        try:
            for pool, block in to_copy:
                moment.copies.setdefault(pool, {})[block] = self._copies[pool].take(block)
        except Exception:
            self.forget(moment)
            raise
        return moment

    def forget(self, moment: Moment) -> None:
        self._open.discard(moment)
        while moment.copies:
            pool, addresses = moment.copies.popitem()
            self._copies[pool].give_back([*addresses.values()])

    def were_reused(self, slots: Iterable[RequestSlots], moment: Moment) -> bool:
        return moment.clock != self._clock and any(self._still_held(own, moment) is not own for own in slots)

    def add(
        self, check: Check[Any], request_id: str = "", then: Then | None = None, moment: Moment | None = None
    ) -> Op:
        """Each check is a batch of its own, so that the sidecar can refuse it alone."""
        if not moment:
            moment = self.now() if check.type in _OF_A_REQUEST else Moment(self.step, self._clock)
        is_sweep = check.type is CheckType.KEPT_DIGEST and not request_id
        self._sending = _SPARE_SHARE if is_sweep else _SHARES.get(check.type, _SPARE_SHARE), moment
        op = super().add(check, request_id, then)
        self._launch()
        self._moments[op] = moment
        if request_id and check.type in _OF_GIVEN_KV:
            self._open.add(moment)
            self._held.append(op)  # so that a look at a store's digests has a deadline
        return op

    def skip(
        self, check: Check[Any], request_id: str, why: CheckSkipped, then: Then | None = None
    ) -> Verdict:
        """Ends a check that cannot begin."""
        op = Op(self.reporter, check, request_id, then)
        op.results = why
        op.verdict = verdict = op.judge()
        self._end(op)
        return verdict

    def ticket(self, key: str) -> str:
        return f"{self.link.welcome.address}/{key}"

    def publish(self, key: str, seal: bytes, recheck: Callable[[], object]) -> None:
        """Gives the sidecar a ticket's seal. A later `poll` calls `recheck` if a receiver disputes it."""
        self.link.tell(notices.Publish(key, seal))
        self._rechecks[key] = recheck
        if len(self._rechecks) > _MAX_RECHECKS:
            del self._rechecks[next(iter(self._rechecks))]

    def fetch(
        self, tickets: list[str], moment: Moment, then: Callable[[list[bytes], str | None], object]
    ) -> None:
        """A later `poll` gives `then` the seals and their problem. It must `add` a check, or `forget`."""
        self._open.add(moment)
        self._fetching.append((self.link.ask(notices.Fetch(0, _FETCH_SHARE * self._timeout, tickets)), then))

    def dispute(self, op: Op, tickets: list[str]) -> None:
        """A source that has changed since its seal looks like damage on the way, until its sender looks."""
        if tickets and op.verdict and op.verdict.blame == "transit":
            self.link.tell(notices.Mismatched(tickets))

    def poll(self) -> None:
        for entry in [entry for entry in self._fetching if entry[0].answer]:
            self._fetching.remove(entry)
            answer, then = entry[0].answer, entry[1]
            then(*((answer.seals, answer.problem) if isinstance(answer, notices.Seals) else ([], None)))
        while self.link.rechecks:
            if recheck := self._rechecks.pop(self.link.rechecks.popleft(), None):
                recheck()
        super().poll()

    def wait_for_verdicts(self) -> None:
        wait_until(lambda: self.poll() or not self._open)  # type: ignore[func-returns-value]

    def _launch(self) -> None:
        share, moment = self._sending
        while self._batches:
            pool, batch = self._batches.popitem()
            batch.launch(self._send, pool, share * self._timeout, moment.copies.get(pool, {}))

    def _send(self, jobs: Sequence[Job], pool: KVPool, seconds: float, copies: Mapping[int, int]) -> Launch:
        packed = [
            notices.PackedJob(
                _packed(job.blocks),
                _packed(job.bounds),
                _packed(job.positions),
                tuple(job.layers),
                job.digest,
                job.locate,
            )
            for job in jobs
        ]
        asked = self.link.ask(notices.Read(0, seconds, self.pools.index(pool), packed, dict(copies)))
        return Launch(partial(_first_passes, asked), asked.is_answered)

    def _passes(self, op: Op) -> bool:
        """A seal has nothing to be compared with, so another request's bytes would pass for its own."""
        if op.check.type is CheckType.SEAL and self.were_reused(op.check.slots, self._moments[op]):
            op.results = CheckSkipped(*_REUSED)
        return super()._passes(op)

    def _advance(self, op: Op) -> None:
        """A window gives its first blocks back early. So a comparison is made once more, without those."""
        check = op.check
        if op.results is None and not op.is_read():  # its answer could come between the next lines
            return
        if op.results is None and op.parts and check.type in _OF_A_REQUEST:
            self.catch_up()
            if self.were_reused(check.slots, moment := self._moments[op]):
                slots = [self._still_held(own, moment) for own in check.slots]
                if isinstance(check, VerifyCheck) and not check.left_out and any(own.bounds for own in slots):
                    check.slots, check.left_out, op.parts = slots, _REUSED, []
                    self._sending = _SHARES[check.type], moment
                    op.start(True, self._batches)
                    self._launch()
                    return
                op.results = CheckSkipped(*_REUSED)
        super()._advance(op)

    def _still_held(self, slots: RequestSlots, moment: Moment) -> RequestSlots:
        """Returns the slots whose blocks have had no new owner, as the same object if that is all of them."""
        size = slots.pool.layout.block_size
        places = np.flatnonzero(self._allocated_at[slots.pool][slots.blocks] > moment.clock).tolist()
        reused = [edge for place in places for edge in (place * size, (place + 1) * size)]
        if not pieces(slots.bounds, reused)[0]:
            return slots
        return slots._replace(bounds=pieces(slots.bounds, gaps(reused, len(slots.blocks) * size))[0])

    def _end(self, op: Op) -> None:
        if moment := self._moments.pop(op, None):
            self.forget(moment)
        super()._end(op)


class _InSidecar:
    """This is the backend of a pool that only a `SidecarChecker` reads. The worker does its own zeroing."""

    name = "sidecar"

    def __init__(self, pool: KVPool) -> None:
        self._pool = pool

    def zero(self, blocks: Sequence[int], first_row: int, background: bool) -> None:
        zero_blocks(self._pool.layout, self._pool.buffers, blocks, first_row)

    def start(self, *_: object) -> NoReturn:
        raise CheckSkipped(Reason.NOT_COVERED, "a worker that has a sidecar does not read its cache")

    read_ahead = locate = scrub = start


def _packed(numbers: Sequence[int]) -> bytes:
    return (numbers if type(numbers) is array else array("q", numbers)).tobytes()


def _first_passes(asked: Asked) -> list[FirstPass]:
    wait_until(asked.is_answered)
    if isinstance(answer := asked.answer, notices.Refusal):
        raise CheckSkipped(answer.reason, answer.detail)
    assert isinstance(answer, notices.Scans)
    return [
        FirstPass(each.suspects, each.by_range, each.by_layer, Located(each.hits)) for each in answer.jobs
    ]


def _described(pool: KVPool) -> dict[str, Any]:
    memory, device = memory_location(pool.buffers[0])
    buffers = [(buffer.data_ptr(), buffer.nbytes()) for buffer in pool.buffers]
    return {
        **notices.PoolSpec.layout_fields(pool.layout),
        "memory": memory,
        "device": device,
        "buffers": buffers,
    }
