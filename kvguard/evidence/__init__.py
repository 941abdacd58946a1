"""Saves bad blocks to disk, and opens them again."""

from kvguard.evidence.file import Evidence
from kvguard.evidence.store import Snapshot, Store

__all__ = ["Evidence", "Snapshot", "Store"]
