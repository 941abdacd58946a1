"""Offers the checks that an engine calls, and the verdicts that they return."""

from kvguard.agents.audit.auditor import Auditor
from kvguard.agents.receiver import Receiver
from kvguard.agents.seal import Seal
from kvguard.agents.sender import Sender
from kvguard.agents.verdict import Verdict
from kvguard.agents.watch import Watch

__all__ = ["Auditor", "Receiver", "Seal", "Sender", "Verdict", "Watch"]
