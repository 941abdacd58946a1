"""Turns a query into SQL. Every list and count of incidents comes from this, so they agree."""

import json
import time
from collections.abc import Collection
from typing import Any, NamedTuple

from kvguard.collector.query import Query, unix_time

MAX_CLOCK_SKEW_SECONDS = 600  # an agent whose clock is further off is sorted by ours

# One worker cannot tell which end of a transfer is at fault, so that takes a suspect.
_IS_SUSPECT = "IN (SELECT value FROM json_each(:suspects))"
BLAMED = f"""CASE
    WHEN blame = 'sender' THEN coalesce(sender, worker)
    WHEN blame IN ('worker', 'receiver') THEN worker
    WHEN blame NOT IN ('transit', 'config', 'unknown') THEN NULL
    WHEN sender {_IS_SUSPECT} THEN sender
    WHEN worker {_IS_SUSPECT} THEN worker
END"""
_IS_WANTED = "IN (SELECT value FROM json_each(:workers))"
_HAS_ID = "instr(lower(request_id), lower(:{0})) OR id = :{0}"
_HAS_NAME = "instr(lower(worker), lower(:search)) OR instr(lower(sender), lower(:search))"
_CONDITIONS = {
    "search": f"({_HAS_ID.format('search')} OR {_HAS_NAME})",
    "request_id": f"({_HAS_ID.format('request_id')})",
    "blamed": f"{BLAMED} = :blamed",
    "found_by": "worker = :found_by",
    "since": "at BETWEEN :since AND :latest",
    "until": "at <= :until",
    **{
        name: f"{name} = :{name}"
        for name in ("model", "sender", "store", "kind", "blame", "first_blame", "outcome")
    },
}


class Selection(NamedTuple):
    query: Query
    workers: Collection[str] | None = None  # that its worker, node and version stand for
    suspects: Collection[str] = ()  # the workers of those that are named now

    def sql(self) -> tuple[str, dict[str, Any]]:
        """Returns what follows FROM, and its values."""
        query = self.query
        conditions = [condition for name, condition in _CONDITIONS.items() if getattr(query, name)]
        if self.workers is not None:
            conditions.append(f"(worker {_IS_WANTED} OR sender {_IS_WANTED})")
        at, _, number = query.before.partition("_")
        values = {
            **dict(query),
            **{name: unix_time(text) for name in ("since", "until") if (text := getattr(query, name))},
            "latest": time.time() + MAX_CLOCK_SKEW_SECONDS,
            "workers": json.dumps(list(self.workers or ())),
            "suspects": json.dumps(list(self.suspects)),
            "at": float(at or "inf"),
            "number": int(number or 0),
        }
        return f"incidents JOIN facts USING (number) WHERE {' AND '.join(['1', *conditions])}", values
