"""Keeps the collector's SQLite file, as docs/formats.md defines it. Without a folder it is in memory."""

import json
import sqlite3
import zlib
from pathlib import Path

from kvguard.collector.fleet import Fleet, ProcessTotals
from kvguard.collector.totals import count_series, pack_series
from kvguard.events import Identity
from kvguard.events.metrics import FROM_AGENTS

VERSION = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE incidents (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, at REAL NOT NULL, model TEXT NOT NULL,
    worker TEXT NOT NULL, sender TEXT, blame TEXT NOT NULL, request_id TEXT NOT NULL
);
CREATE INDEX incidents_at ON incidents (at);
CREATE TABLE events (number INTEGER PRIMARY KEY REFERENCES incidents ON DELETE CASCADE, event BLOB NOT NULL);
CREATE TABLE seals (
    number INTEGER REFERENCES incidents ON DELETE CASCADE, seal TEXT, changed INTEGER,
    PRIMARY KEY (number, seal)
) WITHOUT ROWID;
CREATE INDEX seals_seal ON seals (seal, changed);
CREATE TABLE boots (
    agent TEXT, boot TEXT, sequence INTEGER, closing INTEGER, series BLOB, PRIMARY KEY (agent, boot)
);
PRAGMA user_version = {VERSION};
COMMIT;
"""


def open_database(folder: Path | None) -> sqlite3.Connection:
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    path = folder / "collector.sqlite" if folder else ":memory:"
    try:
        database = sqlite3.connect(path, timeout=1, check_same_thread=False)
        for pragma in ("locking_mode = EXCLUSIVE", "journal_mode = WAL", "synchronous = NORMAL"):
            database.execute(f"PRAGMA {pragma}")
        database.execute("PRAGMA foreign_keys = ON")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if not version:
            database.executescript(_SCHEMA)
    except sqlite3.Error as error:
        cause = "another collector is using it" if "locked" in str(error) else error
        raise OSError(f"cannot open {str(path)!r}: {cause}") from None
    if version > VERSION:
        database.close()
        raise ValueError(f"{str(path)!r} is in format version {version}, not {VERSION}: upgrade kvguard here")
    return database


class TotalsStore:
    """Stores the last totals of processes that have ended, or a restarted collector's counts would drop."""

    def __init__(self, database: sqlite3.Connection, fleet: Fleet, now: float) -> None:
        self._database, self._fleet = database, fleet
        self._saved: dict[tuple[Identity, str], int] = {}
        for agent, boot, sequence, closing, packed in database.execute("SELECT * FROM boots"):
            identity, series = Identity.model_validate_json(agent), json.loads(zlib.decompress(packed))
            totals = {
                metric: pack_series(metric, ((tuple(labels), value) for labels, value in own))
                for metric in FROM_AGENTS
                if (own := series.get(metric.name))
            }
            process = ProcessTotals(sequence, now, bool(closing), totals, count_series(totals))
            fleet.restore(identity, boot, process, now)
            self._saved[identity, boot] = sequence

    def save(self, now: float) -> None:
        ended = {(identity, boot): process for identity, boot, process in self._fleet.ended(now)}
        for identity, boot in self._saved.keys() - ended.keys():
            key = identity.model_dump_json(), boot
            self._database.execute("DELETE FROM boots WHERE agent = ? AND boot = ?", key)
        for (identity, boot), process in ended.items():
            if self._saved.get((identity, boot)) != process.sequence:
                series = {
                    metric.name: list(zip(shared.labels, values, strict=True))
                    for metric, (shared, values) in process.totals.items()
                }
                packed = zlib.compress(json.dumps(series).encode(), 1)
                row = identity.model_dump_json(), boot, process.sequence, process.closing, packed
                self._database.execute("REPLACE INTO boots VALUES (?, ?, ?, ?, ?)", row)
        self._database.commit()
        self._saved = {key: process.sequence for key, process in ended.items()}
