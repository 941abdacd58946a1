"""Keeps a folder of evidence. It is user content, so only its owner can read it."""

import fcntl
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from kvguard.events import Identity, Incident
from kvguard.evidence.file import VERSION, Evidence, Header, SavedGroup, Span, copy_group, find_spans
from kvguard.pool import RequestSlots

# This caps the blocks in one file, and so the memory that saving takes.
MAX_FILE_BYTES = 256 << 20


class Snapshot:
    """Copies the wanted blocks of each group, or as many of the first as fit, and at least one."""

    def __init__(
        self, by_pool: Sequence[RequestSlots], wanted: dict[int, list[int]] | None, max_bytes: int
    ) -> None:
        self.groups: list[tuple[SavedGroup, dict[str, torch.Tensor]]] = []
        self.nbytes, self.complete = 0, True
        for slots in by_pool:
            spans, layout = list[Span](), slots.pool.layout
            for span in find_spans(slots, wanted) if self.complete else ():
                size = (span.stop - span.start) * layout.block_bytes // layout.block_size
                if self.nbytes and self.nbytes + size > max_bytes:
                    self.complete = False
                    break
                spans.append(span)
                self.nbytes += size
            if spans:
                self.groups.append(copy_group(len(self.groups), slots, spans))

    def drop(self, nbytes: int) -> None:
        """Leaves out the last blocks, until at least so many bytes are gone."""
        self.complete = False
        while nbytes > 0 and self.groups:
            group, tensors = self.groups.pop()
            spans, row_bytes = list(group.spans), sum(values[0].numel() for values in tensors.values())
            while nbytes > 0 and spans:
                _, start, stop = spans.pop()
                nbytes -= (stop - start) * row_bytes
            if rows := sum(span.stop - span.start for span in spans):
                kept = {name: values[:rows] for name, values in tensors.items()}
                self.groups.append((group.model_copy(update={"spans": spans}), kept))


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
        snapshot: Snapshot,
        seals: Sequence[bytes],
        agent: Identity,
        request_id: str,
        incident: Incident | None,
    ) -> Path:
        """Saves a snapshot, or as many of its first blocks as fit in the folder."""
        with ExitStack() as stack:
            # A worker's ranks share the folder, and the cap.
            stack.callback(os.close, lock := os.open(self._folder, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_EX)
            files = self._folder.glob("kvguard-*.safetensors")
            free_bytes = self._max_bytes - sum(file.stat().st_size for file in files)
            while snapshot.groups:
                tensors = {name: values for _, own in snapshot.groups for name, values in own.items()}
                for index, seal in enumerate(seals):
                    tensors[f"seal/{index:04}"] = torch.frombuffer(bytearray(seal), dtype=torch.uint8)
                header = Header(
                    version=VERSION,
                    time=time.time(),
                    agent=agent,
                    request_id=request_id,
                    incident=incident,
                    complete=snapshot.complete,
                    groups=[group for group, _ in snapshot.groups],
                )
                if len(data := Evidence(header, tensors).to_bytes()) <= free_bytes:
                    return self._write(data)
                snapshot.drop(len(data) - free_bytes)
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
