"""Shares the workers' batches among the sidecar's threads, in order, and refuses those that would be late.

The budget is whatever the threads are measured to read. While one thread waits for its bytes, another scans.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from itertools import chain
from time import monotonic

from kvguard.agents.reporter import log
from kvguard.check_types import CheckSkipped, Reason
from kvguard.events.rate import TokenBucket
from kvguard.sidecar.notices import Answer, Read, Refusal, Scans
from kvguard.sidecar.options import Options
from kvguard.sidecar.reader import Reader, Worker
from kvguard.sidecar.remote_pool import Piece, RemoteJob
from kvguard.transport.read import TransferError

_BURST_SECONDS = 5
# A thread is taken to read this fast until it is measured, and again once that measurement is stale.
_USUAL_BYTES_PER_SECOND, _STALE_SECONDS = 2e9, 10
_LATEST_WEIGHT = 0.02


class _Batch:
    def __init__(self, worker: Worker, read: Read, answer: Callable[[Answer], object]) -> None:
        self.worker = worker
        self.number = read.number
        self.deadline = monotonic() + read.seconds
        self.answer = answer
        self.jobs = [RemoteJob(worker.pools[read.pool], job, read.copies) for job in read.jobs]
        self.pieces = chain.from_iterable(job.pieces() for job in self.jobs if job.size)
        self.bytes_left = sum(job.size for job in self.jobs)


class Readers:
    """Any thread may call it."""

    def __init__(self, options: Options) -> None:
        self._piece_bytes = options.piece_bytes
        bytes_per_second = options.size("bytes_per_second", 1)
        self._limit = bytes_per_second and TokenBucket(bytes_per_second, _BURST_SECONDS * bytes_per_second)
        self._changed = threading.Condition()
        self._batches: deque[_Batch] = deque()
        self._bytes_left = 0
        self._seconds_a_byte, self._measured_at = 0.0, -float("inf")
        self._chores: dict[Reader, deque[tuple[Callable[[Reader], None], Future[None]]]] = {
            Reader(self._piece_bytes, options.read_timeout): deque() for _ in range(options.threads)
        }
        for reader in self._chores:
            threading.Thread(target=self._run, args=(reader,), name="kvguard-reader", daemon=True).start()

    def meet(self, worker: Worker) -> None:
        """Raises if the worker's memory cannot be read."""
        for done in self._on_each(lambda reader: reader.meet(worker)):
            done.result()

    def forget(self, worker: Worker) -> None:
        with self._changed:
            for batch in self._batches:
                if batch.worker is worker:
                    self._refuse(batch, Reason.PEER_LOST, "the worker is gone")
        self._on_each(lambda reader: reader.forget(worker))

    def add(self, worker: Worker, read: Read, answer: Callable[[Answer], object]) -> None:
        batch = _Batch(worker, read, answer)
        with self._changed:
            size = batch.bytes_left
            self._bytes_left += size
            if not size:
                answer(Scans(batch.number, [job.result() for job in batch.jobs]))
            elif self._seconds_left() > read.seconds or (self._limit and not self._limit.take(size)):
                self._refuse(batch, Reason.OVER_BUDGET, f"its {size} bytes are past the sidecar's budget")
            else:
                self._batches.append(batch)
                self._changed.notify(1 + size // self._piece_bytes)

    def _seconds_left(self) -> float:
        if monotonic() - self._measured_at > _STALE_SECONDS:
            self._seconds_a_byte = 1 / _USUAL_BYTES_PER_SECOND
        return self._bytes_left * self._seconds_a_byte / len(self._chores)

    def _on_each(self, chore: Callable[[Reader], None]) -> list[Future[None]]:
        futures = [Future[None]() for _ in self._chores]
        with self._changed:
            for chores, done in zip(self._chores.values(), futures, strict=True):
                chores.append((chore, done))
            self._changed.notify_all()
        return futures

    def _run(self, reader: Reader) -> None:
        chores = self._chores[reader]
        while True:
            with self._changed:
                while not chores and not (due := self._next_piece()):
                    self._changed.wait()
                chore = chores.popleft() if chores else None
            if not chore:
                assert due
                self._scan(reader, *due)
                continue
            try:
                chore[1].set_result(chore[0](reader))
            except Exception as error:
                chore[1].set_exception(error)

    def _next_piece(self) -> tuple[_Batch, Piece] | None:
        while self._batches:
            batch = self._batches[0]
            if monotonic() > batch.deadline:
                self._refuse(batch, Reason.OVER_BUDGET, "the sidecar could not read it in time")
            if batch.bytes_left and (piece := next(batch.pieces, None)):
                return batch, piece
            self._batches.popleft()
        return None

    def _scan(self, reader: Reader, batch: _Batch, piece: Piece) -> None:
        began = monotonic()
        try:
            scanned = reader.scan(batch.worker, piece)
        except Exception as error:
            is_known = isinstance(error, TransferError | CheckSkipped)
            if not is_known:
                log.exception("the sidecar failed in a read, which is unverified")
            with self._changed:
                self._refuse(batch, Reason(getattr(error, "reason", Reason.INTERNAL_ERROR)), str(error))
            return
        with self._changed:
            if 2 * piece.size >= self._piece_bytes:  # a small piece's time says little of a large batch's
                self._measured_at = monotonic()
                latest = (self._measured_at - began) / piece.size
                self._seconds_a_byte += _LATEST_WEIGHT * (latest - self._seconds_a_byte)
            if batch.bytes_left:
                piece.job.add(*scanned)
                batch.bytes_left -= piece.size
                self._bytes_left -= piece.size
                if not batch.bytes_left:
                    batch.answer(Scans(batch.number, [job.result() for job in batch.jobs]))

    def _refuse(self, batch: _Batch, reason: Reason, detail: str) -> None:
        if batch.bytes_left:
            self._bytes_left -= batch.bytes_left
            batch.bytes_left = 0
            batch.answer(Refusal(batch.number, reason, detail))
