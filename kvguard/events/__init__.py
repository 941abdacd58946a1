"""Defines what agents tell the collector, and sends it. Nothing here imports torch."""

from kvguard.events.identity import Identity
from kvguard.events.messages import FindingEvent, Heartbeat, Incident, Place, decode
from kvguard.events.publisher import Publisher, publisher_for, report_crash
from kvguard.events.settings import Settings

__all__ = [
    "FindingEvent",
    "Heartbeat",
    "Identity",
    "Incident",
    "Place",
    "Publisher",
    "Settings",
    "decode",
    "publisher_for",
    "report_crash",
]
