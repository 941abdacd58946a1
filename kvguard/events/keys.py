"""Reads and writes CURVE keys. A cluster has a pair for its collectors, and one for agents and sidecars."""

from pathlib import Path
from typing import Annotated, Literal

import zmq
from pydantic import Field, StringConstraints, ValidationError
from zmq.utils.z85 import decode

from kvguard.events.record import Record, first_problem

Holder = Literal["collector", "agent"]
_Key = Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{64}$")]


class Keys(Record):
    version: Literal[1]
    holder: Holder
    secret: Annotated[_Key, Field(repr=False)]
    collector: _Key
    agent: _Key

    def public(self, holder: Holder) -> bytes:
        return bytes.fromhex(getattr(self, holder))


def write_keys(folder: Path) -> list[Path]:
    holders: tuple[Holder, ...] = ("collector", "agent")
    paths = [folder / f"{holder}.key" for holder in holders]
    if taken := next(filter(Path.exists, paths), None):
        raise ValueError(f"{str(taken)!r} exists, and keys are never replaced: name another folder")
    pairs = {holder: [decode(key).hex() for key in zmq.curve_keypair()] for holder in holders}
    folder.mkdir(parents=True, exist_ok=True)
    for holder, path in zip(holders, paths, strict=True):
        own = {"version": 1, "holder": holder, "secret": pairs[holder][1]}
        path.touch(0o600, exist_ok=False)
        keys = Keys.model_validate(own | {name: public for name, (public, _) in pairs.items()})
        path.write_text(keys.model_dump_json(indent=2) + "\n")
    return paths


def read_keys(path: str | Path | None, holder: Holder) -> Keys | None:
    if not path:
        return None
    try:
        keys = Keys.model_validate_json(Path(path).read_text("utf-8-sig", errors="replace"))
    except ValidationError as error:
        raise ValueError(f"{str(path)!r} is not from `kvguard keys`: {first_problem(error)}") from None
    except OSError as error:
        raise ValueError(f"cannot read the key {str(path)!r}: {error.strerror}") from None
    if keys.holder != holder:
        raise ValueError(f"{str(path)!r} is the {keys.holder}'s key: give {holder}.key")
    return keys
