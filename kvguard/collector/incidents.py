"""Stores the latest findings, and answers queries about them."""

import sqlite3
import zlib
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

from pydantic import ConfigDict, Field, StringConstraints, ValidationError

from kvguard.events import FindingEvent
from kvguard.events.record import Label, Record, first_problem

KEEP_INCIDENTS, KEEP_DAYS = 10_000, 14
_BYTES_PER_INCIDENT = 4096  # on average, compressed. With larger ones, the oldest are dropped sooner.
_MIN_BYTES = 32 << 20
_MAX_CLOCK_SKEW_SECONDS = 600  # an agent whose clock is further off is sorted by ours

_CONDITIONS = {
    "model": "model = :model",
    "worker": ":worker IN (worker, sender)",
    "blame": "blame = :blame",
    "request_id": "instr(request_id, :request_id)",
}
_GROUPINGS = {"sender": "sender, NULL", "receiver": "NULL, worker", "link": "sender, worker"}


class Query(Record):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    model: Label = ""
    worker: Label = ""
    blame: Annotated[Label, StringConstraints(to_lower=True)] = ""
    request_id: Label = ""
    limit: Annotated[int, Field(ge=1, le=1000)] | None = None
    before: Annotated[str, Field(pattern=r"^([0-9]{1,12}\.[0-9]{1,20}_[0-9]{1,18})?$")] = ""

    @classmethod
    def parse(cls, text: str) -> "Query":
        pairs = parse_qsl(text, max_num_fields=64)
        if len(dict(pairs)) < len(pairs):
            raise ValueError("a filter is given twice")
        try:
            return cls.model_validate(dict(pairs))
        except ValidationError as error:
            filters = ", ".join(cls.model_fields)
            raise ValueError(f"{first_problem(error)} (the filters are {filters})") from None

    def link(self, **changes: str) -> str:
        return "?" + urlencode({name: value for name, value in {**dict(self), **changes}.items() if value})


class IncidentPage(NamedTuple):
    total: int
    rows: list[tuple[str, str, bytes]]
    next: str | None

    def as_dicts(self) -> Iterator[dict[str, Any]]:
        for name, blame, packed in self.rows:
            event = FindingEvent.model_validate_json(zlib.decompress(packed))
            header = {"id": name, "time": event.time, "agent": dict(event.agent)}
            fields = header | event.incident.model_dump()
            first = event.incident.blame
            yield fields if blame == first else {**fields, "blame": blame, "first_blame": first}


class IncidentGroup(NamedTuple):
    sender: str | None
    receiver: str | None
    incidents: int
    partners: int  # how many workers were on the other side


class Incidents:
    def __init__(self, database: sqlite3.Connection, keep: int, days: float) -> None:
        self._run, self._keep, self._seconds = database.execute, keep, days * 86_400

    def add(self, event: FindingEvent, now: float) -> None:
        own, agent = event.incident, event.agent
        at = event.time if now - _MAX_CLOCK_SKEW_SECONDS < event.time < now else now
        row = (f"{event.boot}-{event.sequence}", at, agent.model_name, agent.worker)
        ids = (
            own.request_id,
            own.reference,
            own.trace_id,
            *own.other_request_ids,
        )  # a search finds any of them
        rest = (own.sender and own.sender.worker, own.blame, "\n".join(filter(None, ids)))
        added = self._run("INSERT OR IGNORE INTO incidents VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", row + rest)
        if not added.rowcount:
            return
        number, changed = added.lastrowid, own.kind == "source_changed"
        packed = zlib.compress(event.model_dump_json().encode(), 1)
        self._run("INSERT INTO events VALUES (?, ?)", (number, packed))
        # Only the sender can see that blocks changed while held for transfer. Once it does, the blame moves.
        for seal in set(own.seal_ids) if changed or own.blame == "transit" else ():
            self._run("INSERT INTO seals VALUES (?, ?, ?)", (number, seal, changed))
            move = "UPDATE incidents SET blame = 'sender' WHERE blame = 'transit' AND"
            if changed:
                self._run(f"{move} number IN (SELECT number FROM seals WHERE seal = ?)", (seal,))
            else:
                known = "EXISTS (SELECT 1 FROM seals WHERE seal = ? AND changed = 1)"
                self._run(f"{move} number = ? AND {known}", (number, seal))

    def trim(self, now: float) -> None:
        def drop(count: int) -> None:
            oldest = "SELECT number FROM incidents ORDER BY at, number LIMIT ?"
            self._run(f"DELETE FROM incidents WHERE number IN ({oldest})", (max(count, 0),))

        self._run("DELETE FROM incidents WHERE at < ?", (now - self._seconds,))
        drop(self._scalar("SELECT count(*) FROM incidents") - self._keep)
        max_pages = max(_MIN_BYTES, self._keep * _BYTES_PER_INCIDENT) // self._scalar("PRAGMA page_size")
        while self._scalar("PRAGMA page_count") - self._scalar("PRAGMA freelist_count") > max_pages:
            if (count := self._scalar("SELECT count(*) FROM incidents")) <= 100:
                break
            drop(count // 20)

    def find(self, query: Query, limit: int) -> IncidentPage:
        limit, where, (at, _, number) = query.limit or limit, _where(query), query.before.partition("_")
        values = {**dict(query), "limit": limit + 1, "at": float(at or "inf"), "number": int(number or 0)}
        rows = self._run(
            f"SELECT id, blame, event, at, number FROM incidents JOIN events USING (number) WHERE {where} "
            "AND (at, number) < (:at, :number) ORDER BY at DESC, number DESC LIMIT :limit",
            values,
        ).fetchall()
        (total,) = self._run(f"SELECT count(*) FROM incidents WHERE {where}", values).fetchone()
        more = query.link(before="{!r}_{}".format(*rows[limit - 1][3:])) if len(rows) > limit else None
        return IncidentPage(total, [row[:3] for row in rows[:limit]], more)

    def groups(self, query: Query, most: int) -> dict[str, list[IncidentGroup]]:
        """A finding with no sender counts for the worker that made it, as a sender if it has that blame.

        What a router or a store is blamed for counts for no worker.
        """
        ends = (
            "SELECT coalesce(sender, CASE blame WHEN 'sender' THEN worker END) AS sender, "
            "CASE WHEN sender IS NOT NULL OR blame != 'sender' THEN worker END AS worker "
            f"FROM incidents WHERE blame NOT IN ('router', 'store') AND {_where(query)}"
        )
        groups = {}
        for name, pair in _GROUPINGS.items():
            known = " AND ".join(f"{end} IS NOT NULL" for end in pair.split(", ") if end != "NULL")
            rows = self._run(
                f"SELECT {pair}, count(*), max(count(DISTINCT sender), count(DISTINCT worker)) FROM ({ends}) "
                f"WHERE {known} GROUP BY 1, 2 ORDER BY 3 DESC, 1, 2 LIMIT {most}",
                dict(query),
            )
            groups[name] = [IncidentGroup(*row) for row in rows]
        return groups

    def _scalar(self, sql: str) -> int:
        return int(self._run(sql).fetchone()[0])


def _where(query: Query) -> str:
    conditions = [condition for name, condition in _CONDITIONS.items() if getattr(query, name)]
    return " AND ".join(["1", *conditions])
