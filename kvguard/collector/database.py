"""Keeps the collector's SQLite file, as docs/formats.md defines it. Without a folder it is in memory."""

import json
import shutil
import sqlite3
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from kvguard.collector.fleet import Fleet, ProcessTotals
from kvguard.collector.totals import count_series, pack_series
from kvguard.events import Identity
from kvguard.events.metrics import FROM_AGENTS

VERSION = 1
FILE_NAME = "collector.sqlite"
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
# These are made again from the events where they are missing, as they are after an earlier release has run.
_FACTS = """
DROP TABLE IF EXISTS kinds;
CREATE TABLE IF NOT EXISTS facts (
    number INTEGER PRIMARY KEY REFERENCES incidents ON DELETE CASCADE, kind TEXT NOT NULL,
    first_blame TEXT NOT NULL, store TEXT, own_outcome TEXT NOT NULL, outcome TEXT NOT NULL, request TEXT,
    alike TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS links (
    number INTEGER REFERENCES facts ON DELETE CASCADE, seal TEXT, PRIMARY KEY (number, seal)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS facts_alike ON facts (alike);
CREATE INDEX IF NOT EXISTS facts_request ON facts (request);
CREATE INDEX IF NOT EXISTS links_seal ON links (seal);
"""
_DEFINITIONS = "SELECT type, name, tbl_name, sql FROM sqlite_master"
_PAGE_BYTES, _PAGE_COUNT = 4096, slice(28, 32)  # the second is a place in SQLite's header
_NO_SERIES = zlib.compress(b"{}")
_STILL_RUNNING = -1  # in the place of a sequence


class DamagedState(Exception):
    """A page or a row of the file cannot be read."""


# SQLite's own message cannot be decoded if it quotes damaged text.
ERRORS = sqlite3.Error, DamagedState, UnicodeDecodeError


def is_damage(error: Exception) -> bool:
    """SQLite's other errors, such as a full disk, are of subclasses."""
    signs = "Could not decode to UTF-8", "unsupported file format"
    is_plain = type(error) in (
        sqlite3.DatabaseError,
        sqlite3.IntegrityError,
        DamagedState,
        UnicodeDecodeError,
    )
    return is_plain or any(sign in str(error) for sign in signs)


@contextmanager
def reading_row() -> Iterator[None]:
    try:
        yield
    except (zlib.error, ValueError, TypeError, AttributeError) as error:
        raise DamagedState(f"a row cannot be read ({type(error).__name__})") from None


def open_database(folder: Path | None) -> sqlite3.Connection:
    if folder:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        _make_private(folder / FILE_NAME)
    path, database = folder / FILE_NAME if folder else ":memory:", None
    try:
        database = sqlite3.connect(path, timeout=1, check_same_thread=False)
        for pragma in ("locking_mode = EXCLUSIVE", "journal_mode = WAL", "synchronous = NORMAL"):
            database.execute(f"PRAGMA {pragma}")
        database.execute("PRAGMA foreign_keys = ON")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise ValueError(
                f"{str(path)!r} is in format version {version}, not {VERSION}: upgrade kvguard here"
            )
        _check_and_complete(database)
    except Exception as error:
        if database:
            database.close()
        if is_damage(error) or not isinstance(error, sqlite3.Error):
            raise
        cause = "another collector is using it" if "locked" in str(error) else error
        raise OSError(f"cannot open {str(path)!r}: {cause}") from None
    return database


def _check_and_complete(database: sqlite3.Connection) -> None:
    if (problem := database.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
        raise DamagedState(problem)
    if not (found := set(database.execute(_DEFINITIONS))):
        database.executescript(_SCHEMA + _FACTS)
        return
    with closing(sqlite3.connect(":memory:")) as fresh:
        fresh.executescript(_SCHEMA)
        required = set(fresh.execute(_DEFINITIONS))
        fresh.executescript(_FACTS)
        if not required <= found:
            raise DamagedState("its tables are not as they were defined")
        if not set(fresh.execute(_DEFINITIONS)) <= found:
            database.executescript(f"DROP TABLE IF EXISTS links; DROP TABLE IF EXISTS facts; {_FACTS}")


def _make_private(path: Path) -> None:
    """Incidents have request ids. SQLite gives its log the mode of the file."""
    path.touch(0o600)
    for each in path.parent.glob(f"{path.name}*"):
        with suppress(PermissionError):  # another user owns it
            each.chmod(0o600)


def set_aside(folder: Path) -> Path:
    """Renames a damaged file, with its write-ahead log if it has one."""
    aside = folder / f"{FILE_NAME}.damaged-{time.time_ns() // 1_000_000}"
    with suppress(FileNotFoundError):
        (folder / f"{FILE_NAME}-wal").rename(f"{aside}-wal")
    return (folder / FILE_NAME).rename(aside)


@contextmanager
def mended_copy(path: Path) -> Iterator[sqlite3.Connection]:
    """SQLite reads nothing of a file that is cut short or has a bad first page, so the copy gets a new one.

    That page has only the definitions of the tables, which begin on the same pages in every file.
    """
    with TemporaryDirectory(dir=path.parent) as folder:
        with closing(sqlite3.connect(copy := Path(folder, FILE_NAME))) as fresh:
            fresh.executescript(f"PRAGMA journal_mode = WAL; {_SCHEMA}")
        first_page = bytearray(copy.read_bytes()[:_PAGE_BYTES])
        first_page[_PAGE_COUNT] = bytes(4)
        shutil.copyfile(path, copy)
        with copy.open("r+b") as file:
            file.write(first_page)
        with suppress(FileNotFoundError):
            shutil.copyfile(f"{path}-wal", f"{copy}-wal")
        with closing(sqlite3.connect(copy)) as database:
            database.execute("PRAGMA writable_schema = ON")  # or a log's count of pages would be checked
            yield database


def row_numbers(database: sqlite3.Connection, *sources: str) -> list[int]:
    """A scan ends at its first bad page, so each table or index is read from both ends."""
    numbers = set[int]()
    for source, direction in product(sources, ("ASC", "DESC")):
        with suppress(*ERRORS):
            numbers.update(
                number for (number,) in database.execute(f"SELECT rowid FROM {source} {direction}")
            )
    return sorted(number for number in numbers if isinstance(number, int) and number > 0)


def readable_rows(database: sqlite3.Connection, table: str, numbers: list[int]) -> Iterator[tuple[Any, ...]]:
    for number in numbers:
        with suppress(*ERRORS):
            yield from database.execute(f"SELECT * FROM {table} WHERE rowid = ?", (number,))


def restore_process(fleet: Fleet, row: tuple[Any, ...], now: float) -> tuple[Identity, str]:
    """Takes a row of `boots`, and returns its key."""
    agent, boot, sequence, closing, packed = row
    with reading_row():
        identity, series = Identity.model_validate_json(agent), json.loads(zlib.decompress(packed))
        totals = {
            metric: pack_series(metric, ((tuple(labels), value) for labels, value in own))
            for metric in FROM_AGENTS
            if (own := series.get(metric.name))
        }
        process = ProcessTotals(int(sequence), now, bool(closing), totals, count_series(totals))
        process = process._replace(crash=str(series.get("crash", "")))
    fleet.restore(identity, boot, process, now)
    return identity, boot


class TotalsStore:
    """Stores the last totals of processes that have ended, or a restarted collector's counts would drop.

    A running process has a row with no series, so that it is still listed if it ends with the collector.
    """

    def __init__(self, database: sqlite3.Connection, fleet: Fleet, now: float) -> None:
        self._database, self._fleet = database, fleet
        rows = database.execute("SELECT * FROM boots")
        self._saved = {restore_process(fleet, row, now): (row[2], bool(row[3])) for row in rows}

    def save(self, now: float) -> None:
        rows = {(identity, boot): process for identity, boot, process in self._fleet.processes()}
        sequences = {
            key: (_STILL_RUNNING if own.is_up(now) else own.sequence, own.closing)
            for key, own in rows.items()
        }
        for identity, boot in self._saved.keys() - rows.keys():
            key = identity.model_dump_json(), boot
            self._database.execute("DELETE FROM boots WHERE agent = ? AND boot = ?", key)
        for (identity, boot), (sequence, is_closing) in sequences.items() - self._saved.items():
            process = rows[identity, boot]
            packed = _NO_SERIES if sequence == _STILL_RUNNING else _packed(process)
            row = identity.model_dump_json(), boot, sequence, is_closing, packed
            self._database.execute("REPLACE INTO boots VALUES (?, ?, ?, ?, ?)", row)
        self._database.commit()
        self._saved = sequences


def _packed(process: ProcessTotals) -> bytes:
    series = {
        metric.name: list(zip(shared.labels, values, strict=True))
        for metric, (shared, values) in process.totals.items()
    }
    return zlib.compress(json.dumps({**series, "crash": process.crash}).encode(), 1)
