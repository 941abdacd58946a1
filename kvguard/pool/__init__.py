"""A layout bound to tensors, and what a scan of it reports."""

from kvguard.pool.pool import KVPool
from kvguard.pool.report import Digest, Finding, Report
from kvguard.pool.tensors import Part

__all__ = ["Digest", "Finding", "KVPool", "Part", "Report"]
