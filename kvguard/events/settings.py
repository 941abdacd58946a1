"""Reads the agents' KVGUARD_* variables."""

import re
from contextlib import suppress
from ipaddress import IPv6Address
from typing import Annotated, TypeVar

from pydantic import ByteSize, Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from kvguard.events.identity import Identity
from kvguard.events.record import Label, first_problem

HEARTBEAT_SECONDS = 1.0
_HOST_AND_PORT = re.compile(r"(?P<host>[\w*][\w.-]*|\[[\w:.%]+\]):(?P<port>\d{1,5})", re.ASCII)

_Settings = TypeVar("_Settings", bound="Settings")


def host_and_port(address: str) -> tuple[str, int]:
    """An IPv6 address may lack its brackets, since `$(POD_IP):9744` cannot have them for one family only."""
    host, _, port = address.strip().rpartition(":")
    with suppress(ValueError):
        host = f"[{IPv6Address(host)}]"
    match = _HOST_AND_PORT.fullmatch(f"{host}:{port}")
    if not match or int(match["port"]) > 65535:
        raise ValueError(f"{address!r} is not HOST:PORT")
    return match["host"], int(match["port"])


def zmq_endpoint(address: str) -> str:
    scheme, _, rest = address.strip().rpartition("://")
    if scheme.lower() == "ipc" and rest:
        return f"ipc://{rest}"
    if scheme.lower() not in ("tcp", ""):
        raise ValueError(f"{address!r} is neither tcp://HOST:PORT nor ipc://PATH")
    return "tcp://{}:{}".format(*host_and_port(rest))


def collector_endpoints(addresses: str) -> list[str]:
    """Parses a comma-separated list of the addresses to which agents connect."""
    listed = [each.strip() for each in addresses.split(",") if each.strip()]
    for address in listed:
        if address.endswith(":0") or "*" in address:
            raise ValueError(f"{address!r} is an address to listen on: give the collector's host and port")
    return list(dict.fromkeys(map(zmq_endpoint, listed)))


class Settings(BaseSettings, Identity):
    model_config = SettingsConfigDict(
        env_prefix="KVGUARD_", env_ignore_empty=True, str_strip_whitespace=True, protected_namespaces=()
    )

    collector: str = ""
    key_file: str = ""
    node: Label = ""
    release: Label = ""
    # A collector takes an agent for silent after ten seconds, and one heartbeat may be lost.
    heartbeat_seconds: Annotated[float, Field(ge=HEARTBEAT_SECONDS, le=4)] = HEARTBEAT_SECONDS
    policy: str = "observe"
    on_unverified: str = "continue"
    evidence_dir: str = ""
    evidence_max_bytes: ByteSize = ByteSize(1 << 30)

    @field_validator("collector")
    @classmethod
    def _endpoint(cls, address: str) -> str:
        return ",".join(collector_endpoints(address))

    @classmethod
    def from_environment(cls: type[_Settings]) -> _Settings:
        try:
            return cls()
        except ValidationError as error:
            name, _, problem = first_problem(error).partition(":")
            raise ValueError(f"KVGUARD_{name.upper()}:{problem}") from None

    @property
    def identity(self) -> Identity:
        return Identity.model_validate(self.model_dump())
