"""Holds the flags of `kvguard sidecar` as they were typed, and parses them."""

from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path

from kvguard.events.sizes import parse_size

NOTICES_PORT = 9743


@dataclass
class Options:
    notices: str = f"tcp://127.0.0.1:{NOTICES_PORT}"
    seals: str = "tcp://127.0.0.1:9744"
    http: str = "127.0.0.1:9745"
    collector: str = ""
    peers: str = "127.0.0.0/8, ::1, 10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 100.64.0.0/10, fc00::/7"
    staging: str = "128MiB"
    bytes_per_second: str = "1GiB"
    read_timeout: float = 5
    seal_timeout: float = 10
    scan_released: bool = False
    allow_tcp: bool = False
    key_file: Path | None = None

    def networks(self) -> list[IPv4Network | IPv6Network]:
        try:
            return [ip_network(each, strict=False) for each in self.peers.replace(",", " ").split()]
        except ValueError as error:
            raise ValueError(f"--peers: {error}") from None

    def size(self, name: str, least: int) -> int:
        flag, text = name.replace("_", "-"), getattr(self, name)
        try:
            size = parse_size(text)
        except ValueError as error:
            raise ValueError(f"--{flag}: {error}") from None
        if not least <= size <= 1 << 40:
            raise ValueError(
                f"--{flag} needs a size from {least} bytes to 1TiB, such as 256MiB, not {text!r}"
            )
        return size
