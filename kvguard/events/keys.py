"""Reads and writes CURVE keys. A cluster has a pair for its collectors, and one for agents and sidecars."""

from hashlib import sha256
from pathlib import Path
from typing import Annotated, Literal

import zmq
from pydantic import Field, StringConstraints, TypeAdapter, ValidationError
from zmq.utils.z85 import decode, encode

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


class _Seed(Record):
    """Helm can make random text and no key pair. So both holders get this, and derive both pairs from it."""

    version: Literal[2]
    seed: Annotated[str, Field(min_length=32, repr=False)]

    def keys(self, holder: Holder) -> Keys:
        secrets = {name: sha256(f"{name} {self.seed}".encode()).digest() for name in ("collector", "agent")}
        public = {name: decode(zmq.curve_public(encode(secret))).hex() for name, secret in secrets.items()}
        return Keys(version=1, holder=holder, secret=secrets[holder].hex(), **public)


_FILE: TypeAdapter[Keys | _Seed] = TypeAdapter(Annotated[Keys | _Seed, Field(discriminator="version")])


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
        keys = _FILE.validate_json(Path(path).read_text("utf-8-sig", errors="replace"))
    except ValidationError as error:
        raise ValueError(f"{str(path)!r} is not from `kvguard keys`: {first_problem(error)}") from None
    except OSError as error:
        raise ValueError(f"cannot read the key {str(path)!r}: {error.strerror}") from None
    if isinstance(keys, _Seed):
        return keys.keys(holder)
    if keys.holder != holder:
        raise ValueError(f"{str(path)!r} is the {keys.holder}'s key: give {holder}.key")
    return keys


def agents_secret(path: str) -> bytes:
    """Returns what all agents with this key file know and no client does, or nothing without a file."""
    keys = read_keys(path, "agent")
    return sha256(f"seals {keys.secret.lower()}".encode()).digest() if keys else b""
