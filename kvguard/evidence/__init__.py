"""Saves bad blocks to disk, and compares the sender's copy with the receiver's."""

from kvguard.evidence.file import Evidence
from kvguard.evidence.store import Snapshot, Store

__all__ = ["Evidence", "Snapshot", "Store"]
