"""Runs `kvguard demo`, which is a prefill, a decode and a collector process on loopback."""

from kvguard.demo.cluster import Demo, SidecarDemo

__all__ = ["Demo", "SidecarDemo"]
