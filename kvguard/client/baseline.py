"""Keeps a server's answers in a file, with their prompts, for a later probe to compare with."""

from pathlib import Path

import msgspec

from kvguard.client.judge import Sample
from kvguard.client.paths import Answers, Plan

VERSION = 1
MAX_BYTES = 64 << 20


class Baseline(msgspec.Struct):
    version: int
    model: str
    is_chat: bool
    plan: Plan
    answers: list[Answers]


class _Versioned(msgspec.Struct):
    version: int


def save(path: Path, baseline: Baseline) -> None:
    """An earlier baseline stays whole if this fails."""
    new = path.with_name(f"{path.name}.new")
    new.write_bytes(msgspec.json.encode(baseline))
    new.replace(path)


def load(path: Path) -> Baseline:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES)
        if (version := msgspec.json.decode(text, type=_Versioned).version) > VERSION:
            raise ValueError(f"it has version {version}, and this kvguard reads {VERSION}: upgrade it")
        baseline = msgspec.json.decode(text, type=Baseline)
        Sample(baseline.plan, baseline.answers).results()  # which raises if its parts do not fit together
    except (ValueError, IndexError, RecursionError, msgspec.DecodeError) as error:
        raise ValueError(f"{str(path)!r} is not a baseline from `kvguard probe --save`: {error}") from None
    return baseline
