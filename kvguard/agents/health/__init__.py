"""Checks a worker's own pool, for `Watch`."""
