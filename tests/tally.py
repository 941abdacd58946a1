"""What a collector has counted since a test began."""

import time
from contextlib import suppress

from tests.servers import eventually, get, samples


class Tally:
    def __init__(self, collector):
        self._collector = collector
        self._before = collector.settled()
        self._old = {incident["id"] for incident in collector.incidents()}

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
        assert self.expect_at_least(count, name, **labels) == count

    def expect_at_least(self, count, name, **labels):
        reached = self.count(name, **labels)
        deadline = time.monotonic() + 60  # only a bound on a hang
        while reached < count and time.monotonic() < deadline:
            reached = self.count(name, self._collector.settled(), **labels)
        assert reached >= count, self.incidents()
        return reached

    def none(self, name, **labels):
        def with_the_series():
            text = self._collector.settled()
            return samples(text, f"kvguard_{name}_total", **labels) and text

        assert self.count(name, eventually(with_the_series), **labels) == 0, self.incidents()

    def incidents(self, **fields):
        new = (each for each in self._collector.incidents() if each["id"] not in self._old)
        return [each for each in new if fields.items() <= each.items()]

    def incident(self, **fields):
        with suppress(AssertionError):
            eventually(lambda: self.incidents(**fields))
        assert len(self.incidents(**fields)) == 1, self.incidents()
        (only,) = self.incidents(**fields)
        return only
