"""Puts this collector's recent counts and its peers' together, and keeps the list of suspects."""

import threading
from collections.abc import Callable, Sequence
from math import ceil
from typing import NamedTuple

from kvguard.collector.links import RecentLinks
from kvguard.collector.peers import STALE_SECONDS, Summary, merged
from kvguard.collector.suspects import Suspect, name_suspects

_LINKS_A_SECOND = 4000  # An answer from more links than this is kept for as many seconds, up to 20.
_MAX_KEPT_SECONDS = 20


class _Heard(NamedTuple):
    time: float
    summary: Summary


class _Answer(NamedTuple):
    suspects: list[Suspect]
    time: float
    seconds: int  # for which it is kept


class Suspects:
    """`lock` guards `links`. The search runs outside it, so that events are taken meanwhile."""

    def __init__(self, peers: Sequence[str], lock: threading.Lock, clock: Callable[[], float]) -> None:
        self.links, self.peers, self._lock, self._clock = RecentLinks(), peers, lock, clock
        self._heard: dict[str, _Heard] = {}
        self._searching = threading.Lock()
        self._answer = _Answer([], 0.0, 0)
        self._is_kept_fresh = False

    def named(self) -> list[Suspect]:
        """A large fleet's search takes a second, for which a scrape must not wait."""
        if not (self._is_kept_fresh and self._answer.seconds):
            self._search_if_stale()
        named, time, seconds = self._answer
        age = ceil(self._clock() - time) if seconds else 0
        return [each._replace(quiet_seconds=each.quiet_seconds + age) for each in named]

    def keep_fresh(self, stop: threading.Event) -> None:
        self._is_kept_fresh = True
        try:
            while not stop.wait(1):
                if self._answer.seconds:
                    self._search_if_stale()
        finally:
            self._is_kept_fresh = False

    def _search_if_stale(self) -> None:
        with self._searching:
            if (now := self._clock()) < self._answer.time + self._answer.seconds and self._answer.seconds:
                return
            with self._lock:
                self.settle(now)
                summaries = [self._summary(now, self._has_findings(now)), *self._summaries(now)]
            places = {name: place for each in summaries for name, place in each.places.items()}
            windows = merged([each.windows for each in summaries], places)
            seconds = min(sum(map(len, windows.values())) // _LINKS_A_SECOND, _MAX_KEPT_SECONDS)
            self._answer = _Answer(name_suspects(windows, places), now, seconds)

    def settle(self, now: float) -> None:
        """Call it with the lock."""
        self.links.settle(now, {seal for each in self._summaries(now) for seal in each.sealed})

    def summary(self, with_links: bool) -> Summary:
        with self._lock:
            self.settle(now := self._clock())
            return self._summary(now, with_links)

    def query_for_peers(self) -> str:
        """A healthy fleet's links are not worth sending."""
        with self._lock:
            return "links" if self._has_findings(self._clock()) else ""

    def take(self, peer: str, summary: Summary) -> None:
        with self._lock:
            self._heard[peer] = _Heard(self._clock(), summary)

    def peers_up(self) -> dict[str, bool]:
        heard, oldest = self._heard, self._clock() - STALE_SECONDS
        return {peer: peer in heard and heard[peer].time > oldest for peer in self.peers}

    def _summaries(self, now: float) -> list[Summary]:
        return [each.summary for each in self._heard.values() if now - each.time < STALE_SECONDS]

    def _has_findings(self, now: float) -> bool:
        return self.links.has_findings(now) or any(each.has_findings for each in self._summaries(now))

    def _summary(self, now: float, with_links: bool) -> Summary:
        links, asked = self.links, (seal for each in self._summaries(now) for seal in each.asked)
        sealed = [seal for seal in asked if links.confirmations.has_sealed(seal, now)]
        windows = links.links(now) if with_links else {}
        return Summary(
            2,
            links.places,
            links.has_findings(now),
            [each.seal for each in links.confirmations.waiting],
            sealed,
            windows,
        )
