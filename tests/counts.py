"""Keeps agents' events in the test's own process."""

from kvguard.agents.work_queue import drain_all
from kvguard.events import Incident, Publisher


class Counts(Publisher):
    """Takes every agent's events, and keeps them where a test can read them at once."""

    def _start(self):
        """It has no thread and no socket."""

    def by(self, metric, *labels):
        """Returns what is above zero in the series that begin with these labels, by their other labels."""
        drain_all(60)
        with self._lock:
            series = self._counters.series().get(f"kvguard_{metric}_total", ())
        return {
            " ".join(own[len(labels) :]): count
            for own, count in series
            if count and own[: len(labels)] == labels
        }

    def incidents(self):
        drain_all(60)
        failed = [(time, Incident.model_validate_json(text)) for time, text in self._failed.queue]
        others = [waiting for queue in self._findings.queues.values() for waiting in queue]
        return [incident for _, incident in sorted(failed + others, key=lambda waiting: waiting[0])]
