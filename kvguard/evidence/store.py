"""Keeps a folder of evidence. It is user content, so only its owner can read it."""

import fcntl
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from kvguard.events import Identity, Incident
from kvguard.evidence.file import VERSION, Evidence, Header, Span, copy_group, find_spans
from kvguard.pool import RequestSlots

# This caps the blocks in one file, and so the memory that saving takes and how long a verdict waits.
MAX_FILE_BYTES = 256 << 20


class Store:
    """A full store takes no more, and deletes nothing: the first evidence is usually the best."""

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
        """Saves the wanted blocks of each group, or as many of the first of them as fit."""
        spans = [list(find_spans(slots, wanted)) for slots in by_pool]
        with ExitStack() as stack:
            # A worker's ranks share the folder, and the cap.
            stack.callback(os.close, lock := os.open(self._folder, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX)
            files = self._folder.glob("kvguard-*.safetensors")
            free_bytes = self._max_bytes - sum(file.stat().st_size for file in files)
            budget = min(free_bytes, MAX_FILE_BYTES)
            while any(kept := _fit_spans(by_pool, spans, budget)):
                pairs = [(slots, own) for slots, own in zip(by_pool, kept, strict=True) if own]
                copies = [copy_group(number, *pair) for number, pair in enumerate(pairs)]
                tensors = {name: values for _, own in copies for name, values in own.items()}
                kv_bytes = sum(values.numel() for values in tensors.values())
                for index, seal in enumerate(seals):
                    tensors[f"seal/{index:04}"] = torch.frombuffer(bytearray(seal), dtype=torch.uint8)
                header = Header(
                    version=VERSION,
                    time=time.time(),
                    agent=agent,
                    request_id=request_id,
                    incident=incident,
                    complete=kept == spans,
                    groups=[group for group, _ in copies],
                )
                if len(data := Evidence(header, tensors).to_bytes()) <= free_bytes:
                    return self._write(data)
                budget = min(budget - 1, free_bytes - len(data) + kv_bytes)
        problem = f"{str(self._folder)!r} is at its cap of {self._max_bytes} bytes"
        raise OSError(f"{problem}: move some evidence away")

    def _write(self, data: bytes) -> Path:
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        final = self._folder / f"kvguard-{stamp}-{os.urandom(6).hex()}.safetensors"
        unfinished = self._folder / ".unfinished"
        unfinished.unlink(missing_ok=True)  # a process that was killed may have left one
        try:
            with open(unfinished, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            return unfinished.rename(final)
        finally:
            unfinished.unlink(missing_ok=True)


def _fit_spans(by_pool: Sequence[RequestSlots], spans: list[list[Span]], budget: int) -> list[list[Span]]:
    kept: list[list[Span]] = [[] for _ in by_pool]
    for slots, own, taken in zip(by_pool, spans, kept, strict=True):
        layout = slots.pool.layout
        for span in own:
            if (budget := budget - (span.stop - span.start) * layout.block_bytes // layout.block_size) >= 0:
                taken.append(span)
    return kept
