"""Reads blocks from one pool into another over NIXL. No other package imports NIXL."""

from kvguard.transport.peer import Peer
from kvguard.transport.read import Read, TransferError
from kvguard.transport.transport import Transport

__all__ = ["Peer", "Read", "TransferError", "Transport"]
