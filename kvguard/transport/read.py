"""Tracks a read in flight."""

import time
from collections.abc import Sequence
from typing import Any

_POLL_SECONDS = 0.0002


class TransferError(Exception):
    """`reason` is timeout, peer_lost or transfer_failed, as `Receiver.abandon` takes it."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def transfer_error(peer: str, error: Exception) -> TransferError:
    # NIXL's exceptions have no common base, and it forgets a peer once it has lost it.
    lost = type(error).__name__ in ("nixlRemoteDisconnectError", "nixlNotFoundError")
    reason = "peer_lost" if lost else "transfer_failed"
    return TransferError(reason, f"the read from {peer!r} failed: {error}")


class Read:
    def __init__(self, agent: Any, handle: Any, peer: str, blocks: Sequence[int], timeout: float) -> None:
        self.blocks = frozenset(blocks)
        self._agent, self._handle, self._peer, self._timeout = agent, handle, peer, timeout
        self._deadline = time.monotonic() + timeout
        self._error: TransferError | None = None

    def done(self) -> bool:
        """Polls without waiting. Raises TransferError once the read has failed or its deadline has passed."""
        if (active := self.active()) and not self._error and time.monotonic() > self._deadline:
            self._error = TransferError("timeout", f"{self._peer!r} did not answer in {self._timeout:g} s")
        if self._error:
            raise self._error
        return not active

    def wait(self) -> None:
        while not self.done():
            time.sleep(_POLL_SECONDS)

    def active(self) -> bool:
        """Says whether bytes may still land. A deadline does not end this: NIXL cannot cancel a read."""
        try:
            if self._handle is None or self._agent.check_xfer_state(self._handle) == "PROC":
                return self._handle is not None
        except Exception as error:
            self._error = self._error or transfer_error(self._peer, error)
        self._handle = None  # which releases it
        return False
