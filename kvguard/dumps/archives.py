"""Finds the zip archives that lie end to end in a file, as after several saves to it."""

import io
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_END, _END_BYTES = b"PK\x05\x06", 22
_LOCAL_HEADER = struct.Struct("<26xHH")  # the lengths of a member's name and of its extra field


class FilePart(io.RawIOBase):
    """Shows some bytes of a file as a whole file."""

    def __init__(self, file: Path, start: int, stop: int) -> None:
        self.file, self.start = file, start
        self._size = stop - start
        self._place = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (place := offset + (0, self._place, self._size)[whence]) < 0:
            raise OSError("there is nothing before the start of a file")
        self._place = place
        return place

    def readinto(self, buffer: Any) -> int:
        with self.file.open("rb") as raw:
            raw.seek(self.start + self._place)
            count = raw.readinto(memoryview(buffer)[: max(self._size - self._place, 0)])
        self._place += count
        return count


def archives(file: Path) -> list[FilePart]:
    """Only an archive's end says where it begins, so the last is found first."""
    found, stop = [], file.stat().st_size
    while stop:
        if not FilePart(file, max(stop - _END_BYTES, 0), stop).readall().startswith(_END):
            raise zipfile.BadZipFile(f"no save ends at byte {stop:,}")
        with zipfile.ZipFile(FilePart(file, 0, stop)) as archive:
            start = min((each.header_offset for each in archive.infolist()), default=stop - _END_BYTES)
        if not 0 <= start < stop:
            raise zipfile.BadZipFile(f"the save that ends at byte {stop:,} has no start")
        found.append(FilePart(file, start, stop))
        stop = start
    return found[::-1]


def storages(part: FilePart, archive: zipfile.ZipFile) -> Iterator[tuple[int, int]]:
    """Yields where each of torch's storages begins in the file, and its bytes."""
    for member in archive.infolist():
        if "/data/" in member.filename:
            if member.compress_type:
                raise ValueError(
                    "it has been zipped again since torch.save wrote it: load it, and save it again"
                )
            part.seek(member.header_offset)
            lengths = _LOCAL_HEADER.unpack(part.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size))
            yield part.start + member.header_offset + _LOCAL_HEADER.size + sum(lengths), member.file_size
