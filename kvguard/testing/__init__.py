"""Faults to inject into a cache, for kvguard's tests and for yours."""

from kvguard.testing.faults import Damage, Faults

__all__ = ["Damage", "Faults"]
