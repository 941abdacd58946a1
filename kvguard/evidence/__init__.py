"""Bad blocks on disk, and how two sides' differ."""

from kvguard.evidence.file import Evidence
from kvguard.evidence.store import Store

__all__ = ["Evidence", "Store"]
