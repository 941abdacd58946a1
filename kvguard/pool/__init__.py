"""A layout bound to tensors, and what a scan of it reports."""

from kvguard.pool.pool import CacheChanged, KVPool
from kvguard.pool.report import Digest, Finding, Report

__all__ = ["CacheChanged", "Digest", "Finding", "KVPool", "Report"]
