"""Says where a sidecar's sockets are. Its workers derive the same paths."""

import os
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

from kvguard.events.settings import collector_endpoints, host_and_port

NOTICES_PORT, SEALS_PORT = 9743, 9744
POD_FOLDER = Path("/run/kvguard")  # a volume that only the server and its sidecar mount
_LOOPBACK = "localhost", "127.", "[::1]"
# These are set aside for documentation, so the way to them is the default route.
_NOWHERE = {socket.AF_INET: "192.0.2.1", socket.AF_INET6: "2001:db8::1"}


def notices_path(address: str = "") -> Path:
    """Takes a path, or a loopback address whose port tells the sidecars of one host apart."""
    if (address := address.strip()).startswith(("/", "ipc://")) and not address.startswith("ipc://@"):
        return Path(address.removeprefix("ipc://")).absolute()
    endpoints = collector_endpoints(address or "localhost", NOTICES_PORT)
    if len(endpoints) != 1 or not (own := endpoints[0].removeprefix("tcp://")).startswith(_LOOPBACK):
        raise ValueError(f"a sidecar is on its worker's host: give a path or 127.0.0.1:PORT, not {address!r}")
    folder = POD_FOLDER if POD_FOLDER.is_dir() else _users_folder()
    return folder / f"{host_and_port(own)[1]}.sock"


def events_endpoint(notices: Path) -> str:
    return f"ipc://{notices}.events"


def claim_folder(notices: Path) -> None:
    """Makes the socket's folder. Another user could have made the one that lies among the temporary files."""
    notices.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if notices.parent == _users_folder() and notices.parent.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{notices.parent} belongs to another user")


def own_address() -> str:
    """Returns the IP by which other hosts reach this one. To connect a UDP socket sends nothing."""
    for family, host in _NOWHERE.items():
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))
            return str(probe.getsockname()[0])
    return "127.0.0.1"


def _users_folder() -> Path:
    return Path(tempfile.gettempdir(), f"kvguard-{os.geteuid()}")
