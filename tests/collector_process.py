"""`kvguard collector` with one more route, which answers once each live agent has sent its totals again."""

import threading
import time

from kvguard import collector
from kvguard.cli import main
from kvguard.collector.fleet import SILENT_SECONDS

_heard, _latest = threading.Condition(), {}  # when each process took the totals of its latest heartbeat


class State(collector.State):
    def _take_heartbeat(self, heartbeat, *rest):
        super()._take_heartbeat(heartbeat, *rest)
        with _heard:
            _latest[heartbeat.boot] = float("inf") if heartbeat.closing or heartbeat.crash else heartbeat.time
            _heard.notify_all()


class Collector(collector.Collector):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, more={"/later-heartbeats": ("text/plain", _later_heartbeats)}, **options)


def _later_heartbeats(_):
    """A process that was killed or frozen is given up when the collector would call it silent."""
    asked = time.time()
    with _heard:
        while any(time.time() - SILENT_SECONDS < sent < asked for sent in _latest.values()):
            _heard.wait(0.5)
    return ["ok\n"]


if __name__ == "__main__":
    collector.State, collector.Collector = State, Collector
    main()
