"""kvguard is the integrity layer for KV caches in disaggregated LLM serving.

Names load on first use, so that `import kvguard` brings in neither torch nor NIXL.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvguard.agents import Auditor, Receiver, Seal, Sender, Verdict, Watch
    from kvguard.engine import LogitsGuard, TokenFlags
    from kvguard.events import Identity
    from kvguard.layout import Format, Segment
    from kvguard.layout.formats import known_or_opaque
    from kvguard.pool import KVPool, Part, Report
    from kvguard.sidecar.client import SidecarClient

__all__ = [
    "Auditor",
    "Format",
    "Identity",
    "KVPool",
    "LogitsGuard",
    "Part",
    "Receiver",
    "Report",
    "Seal",
    "Segment",
    "Sender",
    "SidecarClient",
    "TokenFlags",
    "Verdict",
    "Watch",
    "known_or_opaque",
]

_PACKAGES = {
    "Identity": "events",
    "SidecarClient": "sidecar.client",
    "TokenFlags": "engine",
    "LogitsGuard": "engine",
    "KVPool": "pool",
    "Report": "pool",
    "Part": "pool",
    "Format": "layout",
    "Segment": "layout",
    "known_or_opaque": "layout.formats",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'kvguard' has no attribute {name!r}")
    return getattr(import_module(f"kvguard.{_PACKAGES.get(name, 'agents')}"), name)
