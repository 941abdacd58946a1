"""The last totals of processes that have ended. Without them a restarted collector's counts would drop."""

import json
import sqlite3
import zlib

from kvguard.collector.fleet import Boot, Fleet
from kvguard.collector.totals import size_of, table_of
from kvguard.events import Identity
from kvguard.events.metrics import FROM_AGENTS


class Ended:
    def __init__(self, database: sqlite3.Connection, fleet: Fleet, now: float) -> None:
        self._database, self._fleet = database, fleet
        self._saved: dict[tuple[Identity, str], int] = {}
        for agent, name, sequence, closing, packed in database.execute("SELECT * FROM boots"):
            identity, series = Identity.model_validate_json(agent), json.loads(zlib.decompress(packed))
            totals = {
                metric: table_of(metric, ((tuple(labels), value) for labels, value in own))
                for metric in FROM_AGENTS
                if (own := series.get(metric.name))
            }
            fleet.restore(identity, name, Boot(sequence, now, bool(closing), totals, size_of(totals)), now)
            self._saved[identity, name] = sequence

    def save(self, now: float) -> None:
        ended = {(identity, name): boot for identity, name, boot in self._fleet.ended(now)}
        for identity, name in self._saved.keys() - ended.keys():
            key = identity.model_dump_json(), name
            self._database.execute("DELETE FROM boots WHERE agent = ? AND boot = ?", key)
        for (identity, name), boot in ended.items():
            if self._saved.get((identity, name)) != boot.sequence:
                series = {
                    metric.name: list(zip(shape.labels, values, strict=True))
                    for metric, (shape, values) in boot.totals.items()
                }
                packed = zlib.compress(json.dumps(series).encode(), 1)
                row = identity.model_dump_json(), name, boot.sequence, boot.closing, packed
                self._database.execute("REPLACE INTO boots VALUES (?, ?, ?, ?, ?)", row)
        self._database.commit()
        self._saved = {key: boot.sequence for key, boot in ended.items()}
