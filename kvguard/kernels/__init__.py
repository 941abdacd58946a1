"""Runs the passes over a cache's memory. Every backend gives the same answers, bit for bit."""

from kvguard.kernels.backend import Backend, FirstPass, Hit, Job
from kvguard.kernels.dispatch import bind

__all__ = ["Backend", "FirstPass", "Hit", "Job", "bind"]
