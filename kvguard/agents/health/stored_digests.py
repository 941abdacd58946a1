"""Remembers the digests of blocks that a store may hold, by their content, as docs/formats.md says.

One content can have several right digests, because another batch or another GPU rounds differently. So a
record is only ever added, and a block is intact if it matches any record of its key.
"""

import logging
import os
import threading
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial, reduce
from operator import xor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvguard.agents.work_queue import WorkQueue
from kvguard.events.rate import LogThrottle

FOLDER_VERSION = 1  # which version 2 of the records shares
FILE_RECORDS, MAX_FILES = 1 << 14, 1024
READ_SECONDS = 1.0  # for which a check waits for the folder
_RECORD_BYTES, _MAX_WAITING, _MAX_UNSAVED = 32, 4096, 1 << 14
_CHECKSUM_FACTORS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9], "<u8")

# The folder may be on a network, where any call can block for long.
_disk = WorkQueue("kvguard-store-digests")

UNKNOWN_ORIGIN = 0  # in the place of a model's tag: the store may hold this block, and nobody saw it computed


class DigestRecord(NamedTuple):
    key: int
    digest: int
    model: int


class StoredDigests:
    """Holds the latest `capacity` records in memory. With a folder, it shares them with other processes."""

    def __init__(self, capacity: int, folder: Path | None = None) -> None:
        self._records = np.full((capacity, 3), 0, "<u8")  # written now, so that memory does not grow later
        self._low_bits = np.full(capacity, 0, np.uint16)  # of each key. A search reads only these in full.
        self._count, self._lock = 0, threading.Lock()
        # By store, how many loads in a row have matched no digest and yet were within rounding.
        self.inexact_loads = Counter[str]()
        self._folder, self._unsaved = folder and _Folder(folder, capacity), self._records[:0]
        self._throttle, self._reading = LogThrottle(), threading.Event()
        self._start_reading()

    @property
    def is_shared(self) -> bool:
        return bool(self._folder)

    @property
    def has_lost_none(self) -> bool:
        return self._count <= len(self._records)

    def add(self, records: Sequence[tuple[int, int, int]] | np.ndarray) -> None:
        if not len(records):
            return
        self._append(rows := np.array(records, "<u8"))
        if self._folder and _disk.waiting < _MAX_WAITING:
            _disk.submit(partial(self._write, self._folder, rows))

    def find(self, keys: Sequence[int]) -> dict[int, list[DigestRecord]]:
        """Returns each key's records."""
        found = defaultdict[int, list[DigestRecord]](list)
        for record in set(map(DigestRecord._make, self._rows(np.array(keys, "<u8")).tolist())):
            found[record.key].append(record)
        return found

    def known_digests(self, digests: Sequence[int]) -> set[int]:
        """Returns those that some block was seen to be computed with, under any key."""
        is_wanted = np.zeros(1 << 16, bool)
        is_wanted[np.array(digests, "<u8").astype(np.uint16)] = True
        with self._lock:
            records = self._records[: self._count]
            rows = records[is_wanted.take(records[:, 1].astype(np.uint16))]
        return set(rows[rows[:, 2] != UNKNOWN_ORIGIN, 1].tolist()).intersection(digests)

    def holds_only_computed(self, records: np.ndarray) -> np.ndarray:
        """Says of each record whether it is here, and its key has none of unknown origin."""
        rows = self._rows(records[:, 0])
        unknown = rows[rows[:, 2] == UNKNOWN_ORIGIN, 0]
        return np.isin(_checksums(records), _checksums(rows)) & ~np.isin(records[:, 0], unknown)

    def add_version(self, records: np.ndarray) -> None:
        """Renews the keys' earlier records too, so that the version in the store is not forgotten first."""
        if self._count > len(self._records) // 2:
            self._rows(records[:, 0])
        self.add(records)

    def catch_up(self) -> None:
        """Reads what other processes have added, if the folder answers in time."""
        if self._reading.wait(READ_SECONDS if self._is_first_read else 0):
            self._start_reading()
            self._reading.wait(READ_SECONDS)

    def _rows(self, keys: np.ndarray) -> np.ndarray:
        """Returns the keys' records. It adds old ones again, so that those in use are the last to go."""
        is_wanted = np.zeros(1 << 16, bool)
        is_wanted[keys.astype(np.uint16)] = True
        with self._lock:
            capacity = len(self._records)
            places = np.flatnonzero(is_wanted.take(self._low_bits[: self._count]))
            places = places[np.isin(self._records[places, 0], keys)]
            rows, is_recent = self._records[places], (self._count - 1 - places) % capacity < capacity // 2
        if not is_recent.all():
            self.add(np.unique(rows[~np.isin(_checksums(rows), _checksums(rows[is_recent]))], axis=0))
        return np.asarray(rows)

    def _start_reading(self) -> None:
        self._is_first_read = not self._reading.is_set()
        if self._folder:
            self._reading.clear()
            _disk.submit(partial(self._read, self._folder))
        else:
            self._reading.set()

    def _read(self, folder: "_Folder") -> None:
        try:
            for rows in folder.read_new():
                self._append(rows)
        except OSError as error:
            self._throttle.log(logging.WARNING, "kvguard: the stores' digests cannot be read: %s", error)
        finally:
            self._reading.set()

    def _write(self, folder: "_Folder", rows: np.ndarray) -> None:
        """What a full disk refuses is tried again with the next records."""
        rows, self._unsaved = np.concatenate([self._unsaved, rows]), rows[:0]
        try:
            folder.write(rows)
        except OSError as error:
            self._unsaved = rows[-_MAX_UNSAVED:]
            self._throttle.log(logging.WARNING, "kvguard: the stores' digests cannot be saved: %s", error)

    def _append(self, rows: np.ndarray) -> None:
        rows = rows[-len(self._records) :]
        with self._lock:
            places = np.arange(self._count, self._count + len(rows)) % len(self._records)
            self._records[places], self._low_bits[places] = rows, rows[:, 0].astype(np.uint16)
            self._count += len(rows)


class _Folder:
    """Each file has one writer, which only appends. That needs no lock, on any file system."""

    def __init__(self, path: Path, capacity: int) -> None:
        self._path, self._max_bytes = path, capacity * _RECORD_BYTES
        self._writer, self._number, self._written = uuid.uuid4().hex, 0, FILE_RECORDS
        self._bytes_read: dict[str, int] = {}

    def write(self, rows: np.ndarray) -> None:
        if self._written >= FILE_RECORDS:
            self._path.mkdir(parents=True, exist_ok=True)
            self._number, self._written = self._number + 1, 0
            self._remove_oldest()
        written, self._written = self._written, FILE_RECORDS  # a failed write may leave part of a record
        with (self._path / f"{self._writer}-{self._number}.digests").open("ab") as file:
            file.write(np.column_stack([rows, _checksums(rows)]).tobytes())
        self._written = written + len(rows)

    def read_new(self) -> list[np.ndarray]:
        """Returns the others' new records, oldest first, without those that are damaged."""
        before, self._bytes_read, new = self._bytes_read, {}, []
        for name, size in self._files():
            done = before.get(name, 0) if size >= before.get(name, 0) else 0
            if size > done and not name.startswith(self._writer):
                with suppress(FileNotFoundError), (self._path / name).open("rb") as file:
                    file.seek(done)
                    data = file.read(self._max_bytes)
                    words = np.frombuffer(data, "<u8", len(data) // _RECORD_BYTES * 4).reshape(-1, 4)
                    new.append(words[words[:, 3] == _checksums(words[:, :3]), :3])
                    done += words.nbytes
            self._bytes_read[name] = done
        return new

    def _remove_oldest(self) -> None:
        total = 0
        for count, (name, size) in enumerate(reversed(self._files()), 1):
            if (total := total + size) > self._max_bytes or count >= MAX_FILES:
                (self._path / name).unlink(missing_ok=True)

    def _files(self) -> list[tuple[str, int]]:
        """Returns each file's name and size, oldest first."""
        found = []
        for path in self._path.glob("*.digests"):
            with suppress(FileNotFoundError):
                status = os.stat(path)
                found.append((status.st_mtime_ns, path.name, status.st_size))
        return [(name, size) for _, name, size in sorted(found)]


def open_stored_digests(geometries: Iterable[int], capacity: int, folder: str) -> StoredDigests:
    """Ranks with other layers or heads have a folder each, since they can share no digest."""
    own = f"v{FOLDER_VERSION}-{reduce(xor, geometries):016x}"
    return StoredDigests(capacity, Path(folder, own) if folder else None)


def _checksums(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows @ _CHECKSUM_FACTORS + np.uint64(1))
