"""Stores the latest findings, and answers queries about them."""

import heapq
import json
import sqlite3
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from kvguard.collector.database import reading_row
from kvguard.collector.query import Query, unix_time
from kvguard.collector.storms import Alike, storms
from kvguard.events import FindingEvent

KEEP_INCIDENTS, KEEP_DAYS = 10_000, 14
KEPT_OF_A_STORM = 20  # like incidents, before any others make room
_BYTES_PER_INCIDENT = 4096  # on average, compressed. With larger ones, incidents are removed sooner.
_MIN_BYTES = 32 << 20
_MAX_CLOCK_SKEW_SECONDS = 600  # an agent whose clock is further off is sorted by ours

_CONDITIONS = {
    "model": "model = :model",
    "worker": ":worker IN (worker, sender)",
    "sender": "sender = :sender",
    "found_by": "worker = :found_by",
    "blame": "blame = :blame",
    "kind": "number IN (SELECT number FROM kinds WHERE kind = :kind)",
    "request_id": "(instr(lower(request_id), lower(:request_id)) OR id = :request_id)",
    "since": "at >= :since",
    "until": "at <= :until",
}
_GROUPINGS = {"sender": "sender, NULL", "receiver": "NULL, worker", "link": "sender, worker"}

Fields = dict[str, Any]  # an incident, as /incidents gives it


class IncidentPage(NamedTuple):
    total: int
    incidents: list[Fields]
    next: str | None


class Row(NamedTuple):
    """The page shows one incident so, or the newest of a storm."""

    incident: Fields
    storm: list[Alike]


class Rows(NamedTuple):
    total: int
    rows: list[Row]
    next: str | None


class IncidentGroup(NamedTuple):
    sender: str | None
    receiver: str | None
    incidents: int
    partners: int  # how many workers were on the other side


class Incidents:
    def __init__(self, database: sqlite3.Connection, keep: int, days: float) -> None:
        self._run, self._keep, self._seconds = database.execute, keep, days * 86_400
        unsorted = "SELECT number FROM incidents EXCEPT SELECT number FROM kinds"
        for number, packed in self._run(f"SELECT * FROM events WHERE number IN ({unsorted})"):
            self._add_kind(number, unpacked(packed))
        database.commit()

    def add(self, event: FindingEvent, now: float) -> bool:
        """Returns False for one that is there already."""
        own, agent = event.incident, event.agent
        at = event.time if now - _MAX_CLOCK_SKEW_SECONDS < event.time < now else now
        row = (f"{event.boot}-{event.sequence}", at, agent.model_name, agent.worker)
        ids = own.request_id, own.reference, own.trace_id, *own.other_request_ids  # a search finds any
        rest = (own.sender and own.sender.worker, own.blame, "\n".join(filter(None, ids)))
        added = self._run("INSERT OR IGNORE INTO incidents VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row + rest)
        if not added.rowcount:
            return False
        number, changed = added.lastrowid, own.kind == "source_changed"
        packed = zlib.compress(event.model_dump_json().encode(), 1)
        self._run("INSERT INTO events VALUES (?, ?)", (number, packed))
        self._add_kind(number, event)
        # Only the sender can see that blocks changed while held for transfer. Once it does, the blame moves.
        for seal in set(own.seal_ids) if changed or own.blame == "transit" else ():
            self._run("INSERT INTO seals VALUES (?, ?, ?)", (number, seal, changed))
            move = "UPDATE incidents SET blame = 'sender' WHERE blame = 'transit' AND"
            if changed:
                self._run(f"{move} number IN (SELECT number FROM seals WHERE seal = ?)", (seal,))
            else:
                known = "EXISTS (SELECT 1 FROM seals WHERE seal = ? AND changed = 1)"
                self._run(f"{move} number = ? AND {known}", (number, seal))
        return True

    def trim(self, now: float) -> dict[str, int]:
        """Returns how many were removed, by reason."""
        too_old = self._run("DELETE FROM incidents WHERE at < ?", (now - self._seconds,)).rowcount
        count = before = self._scalar("SELECT count(*) FROM incidents")
        if count > self._keep:
            count -= self._remove_commonest(count - self._keep)
        max_pages = max(_MIN_BYTES, self._keep * _BYTES_PER_INCIDENT) // self._scalar("PRAGMA page_size")
        while (
            count > 100
            and self._scalar("PRAGMA page_count") - self._scalar("PRAGMA freelist_count") > max_pages
        ):
            count -= self._remove_commonest(count // 20)
        return {"too_old": too_old, "too_many": before - count}

    def find(self, query: Query, limit: int) -> IncidentPage:
        limit, (where, values) = query.limit or limit, _where(query)
        rows = self._run(
            f"SELECT at, number FROM incidents WHERE {where} AND (at, number) < (:at, :number) "
            "ORDER BY at DESC, number DESC LIMIT :limit",
            values | {"limit": limit + 1},
        ).fetchall()
        (total,) = self._run(f"SELECT count(*) FROM incidents WHERE {where}", values).fetchone()
        return IncidentPage(
            total, self._fields(number for _, number in rows[:limit]), _next(query, rows, limit)
        )

    def rows(self, query: Query, limit: int) -> Rows:
        """Lists incidents as `find` does, but with one row for each storm of like ones."""
        if query.each or query.request_id:
            found = self.find(query, limit)
            return Rows(found.total, [Row(each, []) for each in found.incidents], found.next)
        limit, (where, values) = query.limit or limit, _where(query)
        joined = f"incidents JOIN kinds USING (number) WHERE {where}"
        ends = "model, kind, blame, sender, worker"
        counted = self._run(f"SELECT max(at), number, count(*), {ends} FROM {joined} GROUP BY {ends}", values)
        groups = [Alike(*row) for row in counted]
        in_storms = {max(own)[:2]: own for own in storms(groups)}
        hidden, cursor = (
            {each[3:] for own in in_storms.values() for each in own},
            (values["at"], values["number"]),
        )
        listed = [key for key in in_storms if key < cursor]
        if len(hidden) < len(groups):
            every = self._run(f"SELECT at, number, {ends} FROM {joined}", values)
            listed += (row[:2] for row in every if row[2:] not in hidden and row[:2] < cursor)
        keys = heapq.nlargest(limit + 1, listed)
        shown = zip(self._fields(number for _, number in keys[:limit]), keys, strict=False)
        rows = [Row(fields, in_storms.get(key, [])) for fields, key in shown]
        return Rows(sum(each.incidents for each in groups), rows, _next(query, keys, limit))

    def by_name(self, name: str) -> Fields | None:
        """Takes an incident's id, or the reference in a client's error, for which it gives the first."""
        rows = self._run("SELECT number FROM incidents WHERE id = ?", (name,)).fetchall()
        if not rows and name.startswith("kvg-"):
            wanted = "instr(char(10) || request_id || char(10), char(10) || ? || char(10))"
            rows = self._run(
                f"SELECT number FROM incidents WHERE {wanted} ORDER BY at LIMIT 1", (name,)
            ).fetchall()
        return self._fields(rows[0])[0] if rows else None

    def oldest(self) -> float | None:
        at: float | None = self._run("SELECT min(at) FROM incidents").fetchone()[0]
        return at

    def groups(self, query: Query, most: int) -> dict[str, list[IncidentGroup]]:
        """A finding with no sender counts for the worker that made it, as a sender if it has that blame.

        A drill, and what a router, a store or an engine is blamed for, count for no worker.
        """
        where, values = _where(query)
        ends = (
            "SELECT coalesce(sender, CASE blame WHEN 'sender' THEN worker END) AS sender, "
            "CASE WHEN sender IS NOT NULL OR blame != 'sender' THEN worker END AS worker "
            f"FROM incidents WHERE blame NOT IN ('router', 'store', 'engine', 'none') AND {where}"
        )
        groups = {}
        for name, pair in _GROUPINGS.items():
            known = " AND ".join(f"{end} IS NOT NULL" for end in pair.split(", ") if end != "NULL")
            rows = self._run(
                f"SELECT {pair}, count(*), max(count(DISTINCT sender), count(DISTINCT worker)) FROM ({ends}) "
                f"WHERE {known} GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2 LIMIT {most}",
                values,
            )
            groups[name] = [IncidentGroup(*row) for row in rows]
        return groups

    def _add_kind(self, number: int | None, event: FindingEvent) -> None:
        own, agent = event.incident, event.agent
        alike = json.dumps(
            [agent.model_name, own.kind, own.blame, own.sender and own.sender.worker, agent.worker]
        )
        self._run("INSERT INTO kinds VALUES (?, ?, ?)", (number, own.kind, alike))

    def _remove_commonest(self, count: int) -> int:
        """Cuts the longest runs of like incidents first, and then the oldest of the commonest kinds."""
        left = count
        for column, least in (("alike", KEPT_OF_A_STORM), ("kind", 0)):
            if left:
                sizes = self._run(f"SELECT -count(*), {column} FROM kinds GROUP BY {column}").fetchall()
                for key, cut in _cuts(sizes, left, least).items():
                    oldest = f"SELECT number FROM kinds WHERE {column} = ? ORDER BY number LIMIT ?"
                    self._run(f"DELETE FROM incidents WHERE number IN ({oldest})", (key, cut))
                    left -= cut
        return count

    def _fields(self, numbers: Iterable[int]) -> list[Fields]:
        found = []
        for number in numbers:
            own = "SELECT id, blame, event FROM incidents LEFT JOIN events USING (number) WHERE number = ?"
            with reading_row():
                name, blame, packed = self._run(own, (number,)).fetchone()
            event = unpacked(packed)
            fields = {
                "id": name,
                "time": event.time,
                "agent": dict(event.agent),
                **event.incident.model_dump(),
            }
            first = event.incident.blame
            found.append(fields if blame == first else {**fields, "blame": blame, "first_blame": first})
        return found

    def _scalar(self, sql: str) -> int:
        return int(self._run(sql).fetchone()[0])


def unpacked(packed: bytes) -> FindingEvent:
    with reading_row():
        return FindingEvent.model_validate_json(zlib.decompress(packed))


def _cuts(sizes: list[tuple[int, str]], count: int, least: int) -> Counter[str]:
    """Takes up to `count` from the largest groups, and leaves each `least`. The sizes are negated."""
    cuts = Counter[str]()
    heapq.heapify(sizes)
    for _ in range(count if sizes else 0):
        if -sizes[0][0] <= least:
            break
        cuts[sizes[0][1]] += 1
        heapq.heapreplace(sizes, (sizes[0][0] + 1, sizes[0][1]))
    return cuts


def _where(query: Query) -> tuple[str, dict[str, Any]]:
    conditions = [condition for name, condition in _CONDITIONS.items() if getattr(query, name)]
    times = {name: unix_time(text) for name in ("since", "until") if (text := getattr(query, name))}
    at, _, number = query.before.partition("_")
    values = dict(query) | times | {"at": float(at or "inf"), "number": int(number or 0)}
    return " AND ".join(["1", *conditions]), values


def _next(query: Query, keys: list[tuple[float, int]], limit: int) -> str | None:
    return query.link(before="{!r}_{}".format(*keys[limit - 1])) if len(keys) > limit else None
