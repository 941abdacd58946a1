"""Events to metrics and incidents. Nothing here imports torch or NIXL."""

from kvguard.collector.service import Collector

__all__ = ["Collector"]
