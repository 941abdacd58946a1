"""What a collector has counted since a test began."""

import time
from contextlib import suppress

from kvguard.events.settings import HEARTBEAT_SECONDS
from tests.servers import eventually, get, samples


class Tally:
    def __init__(self, collector):
        self._collector = collector
        self._before = self._settled()
        self._old = {incident["id"] for incident in collector.incidents()}

    def _settled(self):
        time.sleep(1.5 * HEARTBEAT_SECONDS)
        return get(f"{self._collector.http}/metrics")

    def count(self, name, text=None, **labels):
        now, before = (
            sum(sample.value for sample in samples(each, f"kvguard_{name}_total", **labels))
            for each in (text or get(f"{self._collector.http}/metrics"), self._before)
        )
        return now - before

    def expect(self, count, name, **labels):
        """Waits for that many, and fails if there are more."""
        if not count:  # which would be reached before any heartbeat
            return self.none(name, **labels)
        self.expect_at_least(count, name, **labels)
        assert self.count(name, **labels) == count

    def expect_at_least(self, count, name, **labels):
        eventually(lambda: self.count(name, **labels) >= count)

    def none(self, name, **labels):
        text = self._settled()
        assert samples(text, f"kvguard_{name}_total", **labels), "no agent reports such a series"
        assert self.count(name, text, **labels) == 0, self.incidents()

    def incidents(self, **fields):
        new = (each for each in self._collector.incidents() if each["id"] not in self._old)
        return [each for each in new if fields.items() <= each.items()]

    def incident(self, **fields):
        with suppress(AssertionError):
            eventually(lambda: self.incidents(**fields))
        assert len(self.incidents(**fields)) == 1, self.incidents()
        (only,) = self.incidents(**fields)
        return only
