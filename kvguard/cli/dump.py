"""Opens a dump of a cache, or an evidence file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from kvguard.evidence import Evidence


@contextmanager
def _read_errors(file: Path) -> Iterator[None]:
    problem = f"cannot read {str(file)!r}"
    if not file.is_file():
        raise ValueError(f"{problem}: {'it is not a file' if file.exists() else 'no such file'}")
    try:
        yield
    except SafetensorError as error:
        raise ValueError(f"{problem}: it is cut short, or is not safetensors ({error})") from None


def open_evidence(file: Path) -> Evidence | None:
    with _read_errors(file):
        return Evidence.open(file)


def open_tensors(file: Path, pattern: str) -> dict[str, torch.Tensor]:
    """Maps the matching tensors without reading them, in the order of the numbers in their names."""
    with _read_errors(file), safe_open(file, framework="pt") as dump:
        stored = dump.keys()
        names = [name for name in stored if name == pattern or fnmatchcase(name, pattern)]
        tensors = {name: dump.get_tensor(name) for name in sorted(names, key=_natural_order)}
    if not tensors:
        which = f" whose name matches {pattern!r}" if stored else ""
        raise ValueError(f"{str(file)!r} holds no tensor{which}")
    return tensors


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def parse_blocks(text: str, num_blocks: int) -> list[int]:
    blocks: list[int] = []
    for item in re.sub(r"\s*-\s*", "-", text).strip("[] ").replace(",", " ").split() or [text]:
        match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", item)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"--blocks has {item!r}: give ids and rising ranges, such as 7,3,10-15")
        if (last := int(match[2] or match[1])) >= num_blocks:
            raise ValueError(f"block id {last} is out of range: the dump has blocks 0 to {num_blocks - 1}")
        blocks += range(int(match[1]), last + 1)
    return blocks
