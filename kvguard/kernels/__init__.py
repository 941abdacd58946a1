"""Runs the passes over a cache's memory. Every backend gives the same answers, bit for bit."""

from kvguard.kernels.backend import Access, Backend, DeviceIds, FirstPass, Hit, Job, Launch, Located, PassOne
from kvguard.kernels.dispatch import bind

__all__ = [
    "Access",
    "Backend",
    "DeviceIds",
    "FirstPass",
    "Hit",
    "Job",
    "Launch",
    "Located",
    "PassOne",
    "bind",
]
