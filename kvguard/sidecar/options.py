"""Holds the flags of `kvguard sidecar` as they were typed, and derives what they leave out."""

import os
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path

from kvguard.events.sizes import parse_size

MAX_THREADS = 8  # Memory bandwidth, not cores, is the limit beyond this.
_PIECE_BYTES = 4 << 20  # so that a piece is still in the processor's cache when it is scanned


@dataclass
class Options:
    notices: str = ""
    seals: str = ""
    http: str = "127.0.0.1:9745"
    collector: str = ""
    peers: str = "127.0.0.0/8, ::1, 10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 100.64.0.0/10, fc00::/7"
    staging: str = ""
    bytes_per_second: str = ""
    read_timeout: float = 5
    seal_timeout: float = 60
    scan_released: bool = False
    allow_tcp: bool = False
    key_file: Path | None = None

    @cached_property
    def threads(self) -> int:
        return min(len(os.sched_getaffinity(0)), MAX_THREADS)

    @cached_property
    def staging_of_a_thread(self) -> int | None:
        size = self.size("staging", 4096)
        return size and size // self.threads

    @property
    def piece_bytes(self) -> int:
        return min(_PIECE_BYTES, self.staging_of_a_thread or _PIECE_BYTES)

    def networks(self) -> list[IPv4Network | IPv6Network]:
        try:
            return [ip_network(each, strict=False) for each in self.peers.replace(",", " ").split()]
        except ValueError as error:
            raise ValueError(f"--peers: {error}") from None

    def size(self, name: str, least: int) -> int | None:
        flag, text = name.replace("_", "-"), getattr(self, name)
        if not text:
            return None
        try:
            size = parse_size(text)
        except ValueError as error:
            raise ValueError(f"--{flag}: {error}") from None
        if not least <= size <= 1 << 40:
            raise ValueError(
                f"--{flag} needs a size from {least} bytes to 1TiB, such as 256MiB, not {text!r}"
            )
        return size
