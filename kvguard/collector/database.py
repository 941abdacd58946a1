"""The collector's SQLite file, as docs/formats.md defines it. Without a folder it is in memory."""

import sqlite3
from pathlib import Path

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
