"""Injects faults and checks kernels, for kvguard's tests and for yours."""

from kvguard.testing.computation import changed_weights, lost_shards, other_rope_theta, shifted_positions
from kvguard.testing.faults import Damage, Faults, spoiled
from kvguard.testing.isolation import Leak, assert_isolated, find_leaks
from kvguard.testing.poison import Poison, assert_ignores_poison

__all__ = [
    "Damage",
    "Faults",
    "Leak",
    "Poison",
    "assert_ignores_poison",
    "assert_isolated",
    "changed_weights",
    "find_leaks",
    "lost_shards",
    "other_rope_theta",
    "shifted_positions",
    "spoiled",
]
