"""Stores the latest findings, and answers queries about them."""

import heapq
import json
import sqlite3
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from kvguard.collector.database import reading_row
from kvguard.collector.outcomes import outcome_of, outcome_of_request
from kvguard.collector.query import Query
from kvguard.collector.selection import BLAMED, MAX_CLOCK_SKEW_SECONDS, Selection
from kvguard.collector.storms import Alike, Storm, storms
from kvguard.events import FindingEvent

KEEP_INCIDENTS, KEEP_DAYS = 10_000, 14
KEPT_OF_A_STORM = 20  # like incidents, before any others make room
_BYTES_PER_INCIDENT = 4096  # on average, compressed. With larger ones, incidents are removed sooner.
_MIN_BYTES = 32 << 20
# The incidents that share a seal with any of a request's.
_LINKED = (
    "facts JOIN links USING (number) "
    "WHERE seal IN (SELECT seal FROM links JOIN facts USING (number) WHERE request = :request)"
)
_ALIKE = "model, kind, blame, outcome, sender, worker"

Fields = dict[str, Any]  # an incident, as /incidents gives it


class IncidentPage(NamedTuple):
    total: int
    incidents: list[Fields]
    next: str | None


class Row(NamedTuple):
    """The page shows one incident so, or the newest of a storm."""

    incident: Fields
    storm: Storm | None


class Rows(NamedTuple):
    total: int
    rows: list[Row]
    next: str | None


class Incidents:
    def __init__(self, database: sqlite3.Connection, keep: int, days: float) -> None:
        self._run, self._keep, self._seconds = database.execute, keep, days * 86_400
        unsorted = "SELECT number FROM incidents EXCEPT SELECT number FROM facts"
        for number, packed in self._run(f"SELECT * FROM events WHERE number IN ({unsorted})"):
            self._add_facts(number, unpacked(packed))
        database.commit()

    def add(self, event: FindingEvent, now: float) -> bool:
        """Returns False for one that is there already."""
        own, agent = event.incident, event.agent
        at = event.time if now - MAX_CLOCK_SKEW_SECONDS < event.time < now else now
        row = (f"{event.boot}-{event.sequence}", at, agent.model_name, agent.worker)
        ids = own.request_id, own.reference, own.trace_id, *own.other_request_ids  # a search finds any
        rest = (own.sender and own.sender.worker, own.blame, "\n".join(filter(None, ids)))
        added = self._run("INSERT OR IGNORE INTO incidents VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row + rest)
        if not added.rowcount:
            return False
        number, changed = added.lastrowid, own.kind == "source_changed"
        packed = zlib.compress(event.model_dump_json().encode(), 1)
        self._run("INSERT INTO events VALUES (?, ?)", (number, packed))
        self._add_facts(number, event)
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

    def trim(self, now: float | None) -> dict[str, int]:
        """Returns how many were removed, by reason. With no time, none is too old.

        A failed request's client holds its incident's id, so only a lack of space removes that.
        """
        too_old = self._run("DELETE FROM incidents WHERE at < ?", (now and now - self._seconds,)).rowcount
        others = self._scalar("SELECT count(*) FROM facts WHERE outcome != 'failed'")
        too_many = self._remove_commonest(max(others - self._keep, 0), "outcome != 'failed'")
        max_pages = max(_MIN_BYTES, self._keep * _BYTES_PER_INCIDENT) // self._scalar("PRAGMA page_size")
        while (
            self._scalar("PRAGMA page_count") - self._scalar("PRAGMA freelist_count") > max_pages
            and (count := self._scalar("SELECT count(*) FROM facts")) > 100
        ):
            too_many += self._remove_commonest(count // 20, "1")
        return {"too_old": too_old, "too_many": too_many}

    def find(self, selection: Selection, limit: int) -> IncidentPage:
        limit, (selected, values) = selection.query.limit or limit, selection.sql()
        rows = self._run(
            f"SELECT at, number FROM {selected} AND (at, number) < (:at, :number) "
            "ORDER BY at DESC, number DESC LIMIT :limit",
            values | {"limit": limit + 1},
        ).fetchall()
        (total,) = self._run(f"SELECT count(*) FROM {selected}", values).fetchone()
        fields = self._fields(number for _, number in rows[:limit])
        return IncidentPage(total, fields, _next(selection.query, rows, limit))

    def alike(self, selection: Selection) -> list[Alike]:
        selected, values = selection.sql()
        counted = f"SELECT max(at), number, count(*), {_ALIKE} FROM {selected} GROUP BY {_ALIKE}"
        return [Alike(*row) for row in self._run(counted, values)]

    def blamed(self, selection: Selection) -> Counter[str]:
        selected, values = selection.sql()
        return Counter(dict(self._run(f"SELECT {BLAMED}, count(*) FROM {selected} GROUP BY 1", values)))

    def rows(self, selection: Selection, groups: list[Alike], limit: int) -> Rows:
        """Lists incidents as `find` does, but with one row for each storm among their `groups`."""
        query = selection.query
        if query.each or query.request_id or query.search:
            found = self.find(selection, limit)
            return Rows(found.total, [Row(each, None) for each in found.incidents], found.next)
        limit, (selected, values) = query.limit or limit, selection.sql()
        in_storms = {max(each[:2] for each in storm.groups): storm for storm in storms(groups)}
        hidden = {each[3:] for storm in in_storms.values() for each in storm.groups}
        cursor = values["at"], values["number"]
        listed = [key for key in in_storms if key < cursor]
        if len(hidden) < len(groups):
            every = self._run(f"SELECT at, number, {_ALIKE} FROM {selected}", values)
            listed += (row[:2] for row in every if row[2:] not in hidden and row[:2] < cursor)
        keys = heapq.nlargest(limit + 1, listed)
        shown = zip(self._fields(number for _, number in keys[:limit]), keys, strict=False)
        rows = [Row(fields, in_storms.get(key)) for fields, key in shown]
        return Rows(sum(each.incidents for each in groups), rows, _next(query, keys, limit))

    def workers(self) -> set[str]:
        every = "SELECT worker FROM incidents UNION SELECT sender FROM incidents WHERE sender IS NOT NULL"
        return {name for (name,) in self._run(every)}

    def by_name(self, name: str) -> Fields | None:
        """Takes an incident's id, or the reference in a client's error, for which it gives the first."""
        rows = self._run("SELECT number FROM incidents WHERE id = ?", (name,)).fetchall()
        if not rows and name.startswith("kvg-"):
            wanted = "instr(char(10) || request_id || char(10), char(10) || ? || char(10))"
            rows = self._run(
                f"SELECT number FROM incidents WHERE {wanted} ORDER BY at LIMIT 1", (name,)
            ).fetchall()
        return self._fields(rows[0])[0] if rows else None

    def by_number(self, number: int) -> Fields | None:
        row = self._run("SELECT number FROM facts WHERE number = ?", (number,)).fetchone()
        return self._fields(row)[0] if row else None

    def oldest(self) -> float | None:
        at: float | None = self._run("SELECT min(at) FROM incidents").fetchone()[0]
        return at

    def _add_facts(self, number: int | None, event: FindingEvent) -> None:
        own, agent = event.incident, event.agent
        alike = [agent.model_name, own.kind, own.blame, own.sender and own.sender.worker, agent.worker]
        facts = {
            "number": number,
            "kind": own.kind,
            "first_blame": own.blame,
            "store": own.store,
            "own_outcome": (outcome := outcome_of(own, agent.role)),
            "outcome": outcome,
            "request": json.dumps([agent.worker, own.request_id]) if own.request_id else None,
            "alike": json.dumps(alike),
        }
        self._run(f"INSERT INTO facts VALUES (:{', :'.join(facts)})", facts)
        if own.check == "drill" or not own.request_id:
            return
        for seal in set(own.seal_ids):
            self._run("INSERT INTO links VALUES (?, ?)", (number, seal))
        senders = f"SELECT DISTINCT request FROM {_LINKED} AND own_outcome = 'unknown'"
        for (request,) in [(facts["request"],), *self._run(senders, facts).fetchall()]:
            self._settle(request)

    def _settle(self, request: object) -> None:
        """Gives all incidents of one worker's request one outcome, if one of them decides it."""
        values = {"request": request}
        rows = self._run("SELECT DISTINCT own_outcome, kind FROM facts WHERE request = :request", values)
        received = self._run(f"SELECT DISTINCT outcome FROM {_LINKED} AND own_outcome != 'unknown'", values)
        if outcome := outcome_of_request(rows.fetchall(), [each for (each,) in received]):
            update = "UPDATE facts SET outcome = ?1 WHERE request = ?2 AND outcome != ?1"
            self._run(update, (outcome, request))

    def _remove_commonest(self, count: int, among: str) -> int:
        """Cuts the longest runs of like incidents first, and then the oldest of the commonest kinds."""
        left = count
        for column, least, where in (
            ("alike", KEPT_OF_A_STORM, "outcome != 'failed'"),
            ("kind", 0, among),
        ):
            if left:
                sizes = self._run(
                    f"SELECT -count(*), {column} FROM facts WHERE {where} GROUP BY 2"
                ).fetchall()
                for key, cut in _cuts(sizes, left, least).items():
                    oldest = (
                        f"SELECT number FROM facts WHERE {column} = ? AND {where} ORDER BY number LIMIT ?"
                    )
                    self._run(f"DELETE FROM incidents WHERE number IN ({oldest})", (key, cut))
                    left -= cut
        return count - left

    def _fields(self, numbers: Iterable[int]) -> list[Fields]:
        found = []
        tables = "incidents JOIN facts USING (number) LEFT JOIN events USING (number)"
        own = f"SELECT id, blame, outcome, event FROM {tables} WHERE number = ?"
        for number in numbers:
            with reading_row():
                name, blame, outcome, packed = self._run(own, (number,)).fetchone()
            event = unpacked(packed)
            fields = {
                "id": name,
                "time": event.time,
                "agent": dict(event.agent),
                **event.incident.model_dump(),
                "outcome": outcome,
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


def _next(query: Query, keys: list[tuple[float, int]], limit: int) -> str | None:
    return query.link(before="{!r}_{}".format(*keys[limit - 1])) if len(keys) > limit else None
