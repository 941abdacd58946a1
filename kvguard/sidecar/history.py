"""What one worker's notices say of its blocks, and so whether bytes that were read are still a request's."""

import threading
from array import array
from collections.abc import Iterable

from kvguard.sidecar.skips import Skipped


class History:
    def __init__(self) -> None:
        self._news = threading.Condition()
        self._heard = 0  # the latest sequence number
        self._lost = 0  # the latest that never came, or could not be read
        self._recycled = array("q")  # for each block, the number of the notice that last gave it an owner

    def hear(self, sequence: int, is_new: bool, recycled: list[int] | None = None) -> None:
        """`is_new` is false for a message that only repeats the latest number."""
        with self._news:
            if sequence - is_new > self._heard:
                self._lost = sequence - is_new
            if recycled:
                self._recycled.frombytes(bytes(8 * max(0, max(recycled) + 1 - len(self._recycled))))
                for block in recycled:
                    self._recycled[block] = sequence
            self._heard = max(self._heard, sequence)
            self._news.notify_all()

    def vouch(self, blocks: Iterable[int], since: int, until: int = 0, timeout: float = 0) -> None:
        """Raises unless the blocks kept their owner from notice `since` to notice `until` at least."""
        with self._news:
            if not self._news.wait_for(lambda: self._heard >= until, timeout):
                raise Skipped("timeout", "the worker's latest notices did not arrive")
            if self._lost > since:
                raise Skipped("notice_lost", "a notice was lost, so the blocks may have been reused")
            known = self._recycled
            if any(block < len(known) and known[block] > since for block in blocks):
                raise Skipped("blocks_reused", "the blocks had a new owner before they had all been read")
