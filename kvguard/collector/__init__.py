"""Turns agents' events into metrics and incidents. Nothing here imports torch or NIXL."""

from kvguard.collector.service import Collector
from kvguard.collector.state import State

__all__ = ["Collector", "State"]
