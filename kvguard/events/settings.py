"""Reads the agents' KVGUARD_* variables."""

import re
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import IPv6Address
from typing import Annotated, Any, TypeVar

from pydantic import ByteSize, Field, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from kvguard.events.identity import Identity
from kvguard.events.record import Label, to_label
from kvguard.events.sizes import Size
from kvguard.variables import warn_of_misspelt_variables

HEARTBEAT_SECONDS = 4.0
COLLECTOR_PORT = 9741
_HOST_AND_PORT = re.compile(r"(?P<host>[\w*][\w.-]*|\[[\w:.%]+\]):(?P<port>\d{1,5})", re.ASCII)
_BARE_HOST = re.compile(r"(?:tcp://)?((?!\d+/?$)[\w.-]+|\[[\w:.%]+\])/?", re.ASCII | re.IGNORECASE)

_Settings = TypeVar("_Settings", bound="Settings")


def host_and_port(address: str) -> tuple[str, int]:
    """An IPv6 address may lack its brackets, since `$(POD_IP):9744` cannot have them for one family only.

    With no host, as in ":9742", it means every interface.
    """
    host, colon, port = address.strip().rstrip("/").rpartition(":")
    host = host or ("*" if colon else "")
    with suppress(ValueError):
        host = f"[{IPv6Address(host)}]"
    match = _HOST_AND_PORT.fullmatch(f"{host}:{port}")
    if not match or int(match["port"]) > 65535:
        raise ValueError(f"{address!r} is not HOST:PORT")
    return match["host"], int(match["port"])


def http_host_and_port(address: str) -> tuple[str, int]:
    scheme, _, rest = address.strip().rpartition("://")
    if scheme.lower() not in ("http", ""):
        raise ValueError(f"{address!r} is neither HOST:PORT nor http://HOST:PORT")
    return host_and_port(rest)


def zmq_endpoint(address: str) -> str:
    scheme, _, rest = address.strip().rpartition("://")
    if scheme.lower() == "ipc" and rest:
        return f"ipc://{rest}"
    if scheme.lower() not in ("tcp", ""):
        raise ValueError(f"{address!r} is neither tcp://HOST:PORT nor ipc://PATH")
    return "tcp://{}:{}".format(*host_and_port(rest))


def collector_endpoints(addresses: str, port: int = COLLECTOR_PORT) -> list[str]:
    """Parses a comma-separated list of the addresses to which agents connect. A bare host gets `port`."""
    endpoints = []
    for address in filter(None, map(str.strip, addresses.split(","))):
        host = _BARE_HOST.fullmatch(address)
        endpoints.append(endpoint := zmq_endpoint(f"{host[1]}:{port}" if host else address))
        if endpoint.endswith(":0") or "*" in endpoint:
            raise ValueError(f"{address!r} is an address to listen on: give the collector's host and port")
    return list(dict.fromkeys(endpoints))


def wrong_value(error: ValidationError, sources: Mapping[str, str]) -> ValueError:
    """Names the setting, its value and the right form. A setting that is not in `sources` is a variable."""
    problem = error.errors()[0]
    name = str(problem["loc"][0])
    form = "use true or false" if problem["type"] == "bool_parsing" else problem["msg"]
    form = form.removeprefix("Value error, ").replace("Input should", "it must")
    source = sources.get(name, f"KVGUARD_{name.upper()}")
    return ValueError(f"{source} is {to_label(repr(problem['input']))}: {form}")


class Settings(BaseSettings, Identity):
    model_config = SettingsConfigDict(env_prefix="KVGUARD_", protected_namespaces=())

    collector: str = ""
    key_file: str = ""
    node: Label = ""
    release: Label = ""
    # A collector takes an agent for silent after ten seconds, and one heartbeat may be lost.
    heartbeat_seconds: Annotated[float, Field(ge=1, le=HEARTBEAT_SECONDS)] = HEARTBEAT_SECONDS
    policy: str = "observe"
    on_unverified: str = "continue"
    evidence_dir: str = ""
    evidence_max_bytes: Size = ByteSize(1 << 30)

    @model_validator(mode="before")
    @classmethod
    def _stripped(cls, given: dict[str, Any]) -> dict[str, Any]:
        """A value that is empty without its spaces and line ends counts as unset."""
        values = {name: value.strip() if isinstance(value, str) else value for name, value in given.items()}
        return {name: value for name, value in values.items() if value != ""}

    @field_validator("collector")
    @classmethod
    def _endpoint(cls, address: str) -> str:
        return ",".join(collector_endpoints(address))

    @classmethod
    def from_environment(cls: type[_Settings]) -> _Settings:
        warn_of_misspelt_variables()
        try:
            return cls()
        except ValidationError as error:
            raise wrong_value(error, {}) from None

    @property
    def identity(self) -> Identity:
        return Identity.model_validate(self.model_dump())
