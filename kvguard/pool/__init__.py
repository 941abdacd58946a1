"""Binds a layout to tensors, and reports what a scan of them finds."""

from kvguard.pool.batch import Batch
from kvguard.pool.pool import KVPool, RequestSlots
from kvguard.pool.report import Digest, Finding, Report
from kvguard.pool.tensors import Part

__all__ = ["Batch", "Digest", "Finding", "KVPool", "Part", "Report", "RequestSlots"]
