"""Blocks from one pool to another, over NIXL. No other room imports it."""

from kvguard.transport.peer import Peer
from kvguard.transport.read import Read, TransferError
from kvguard.transport.transport import Transport

__all__ = ["Peer", "Read", "TransferError", "Transport"]
