"""A folder of evidence. It is user content, so only its owner can read it."""

import fcntl
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from kvguard.events import Identity, Incident
from kvguard.evidence.file import VERSION, Evidence, Header, Span, copy_of, spans_of
from kvguard.pool import RequestSlots

# Of blocks, in one file. It bounds the memory that saving takes, and how long a verdict waits.
MAX_FILE_BYTES = 256 << 20


class Store:
    """When it is full it takes no more, and deletes nothing: the first evidence is usually the best."""

    def __init__(self, folder: str | os.PathLike[str], max_bytes: int) -> None:
        self._folder, self._max_bytes = Path(folder).expanduser().absolute(), max_bytes
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"cannot keep evidence in {str(self._folder)!r}: {error.strerror}") from None

    def save(
        self,
        by_pool: Sequence[RequestSlots],
        wanted: dict[int, list[int]] | None,
        seals: Sequence[bytes],
        agent: Identity,
        request_id: str,
        incident: Incident | None,
    ) -> Path:
        """The wanted blocks of each group, or as many of the first of them as fit."""
        spans = [list(spans_of(slots, wanted)) for slots in by_pool]
        with ExitStack() as stack:
            # A worker's ranks share the folder, and the cap.
            stack.callback(os.close, lock := os.open(self._folder, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX)
            room = self._max_bytes - sum(
                file.stat().st_size for file in self._folder.glob("kvguard-*.safetensors")
            )
            budget = min(room, MAX_FILE_BYTES)
            while any(kept := _within(by_pool, spans, budget)):
                pairs = [(slots, own) for slots, own in zip(by_pool, kept, strict=True) if own]
                copies = [copy_of(number, *pair) for number, pair in enumerate(pairs)]
                tensors = {name: values for _, own in copies for name, values in own.items()}
                tensors |= {
                    f"seal/{i:04}": torch.frombuffer(bytearray(seal), dtype=torch.uint8)
                    for i, seal in enumerate(seals)
                }
                groups = [group for group, _ in copies]
                header = Header(
                    version=VERSION,
                    time=time.time(),
                    agent=agent,
                    request_id=request_id,
                    incident=incident,
                    complete=kept == spans,
                    groups=groups,
                )
                if len(data := Evidence(header, tensors).to_bytes()) <= room:
                    return self._write(data)
                budget = min(
                    budget - 1, room - len(data) + sum(v.numel() for _, own in copies for v in own.values())
                )
        raise OSError(
            f"{str(self._folder)!r} is at its cap of {self._max_bytes} bytes: move some evidence away"
        )

    def _write(self, data: bytes) -> Path:
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        final, unfinished = (
            self._folder / f"kvguard-{stamp}-{os.urandom(6).hex()}.safetensors",
            self._folder / ".unfinished",
        )
        unfinished.unlink(missing_ok=True)  # from a process that was killed
        try:
            with open(unfinished, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            return unfinished.rename(final)
        finally:
            unfinished.unlink(missing_ok=True)


def _within(by_pool: Sequence[RequestSlots], spans: list[list[Span]], budget: int) -> list[list[Span]]:
    kept: list[list[Span]] = [[] for _ in by_pool]
    for slots, own, taken in zip(by_pool, spans, kept, strict=True):
        layout = slots.pool.layout
        for span in own:
            if (budget := budget - (span.stop - span.start) * layout.block_bytes // layout.block_size) >= 0:
                taken.append(span)
    return kept
