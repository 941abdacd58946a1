"""Healthy requests on the small engine, with all that can look like a fault: `make campaign-healthy`.

Two pairs and two single servers each round in their own way. The single servers share a store that evicts,
and a folder of digests. Their tables of digests evict too, and now and then one of them is killed while it
writes, or finds the disk full. It fails on any alarm, and on any request without its right text.
"""

import logging
import os
import random
import sys
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch

from kvguard.agents.health import stored_digests
from kvguard.agents.work_queue import drain_all
from kvguard.events import Identity
from kvguard.integrations.common import stores
from kvguard.integrations.common.stores import Store
from tests.counts import Counts
from tests.integrations.pair import Pair, right_text, text_of
from tests.integrations.small_engine import BLOCK, DIM, HEADS, LAYERS, Engine

STORED_BLOCKS = 600
REQUESTS_A_MISHAP, MISHAPS = 100, {100: "kill", 200: "full disk"}  # in every 1,000 requests


class Result(NamedTuple):
    wrong: int
    computed_again: int


def round_otherwise(engine, sequence, amount):
    """Moves the values that the forward pass has just written, by less than changes the text."""
    written = engine.cache[:, sequence.table]
    engine.cache[:, sequence.table] = torch.where(written == written.floor(), written + amount, written)


def _rounding(engine, source):
    engine.after_forward = partial(round_otherwise, engine, amount=source.uniform(0.0001, 0.001))
    return engine


def _prompt(source, stems):
    if source.random() < 0.05:
        return [source.randrange(1, 20)] * source.randint(20, 120)
    stem = stems[min(int(source.expovariate(1 / 30)), len(stems) - 1)]
    return stem[: source.choice((0, 32, 64, 96))] + source.choices(range(1, 500), k=source.randint(1, 40))


def _cut_newest_file(server, folder, source):
    """A writer that is killed loses up to a request's records, and may leave part of one."""
    if files := list(folder.rglob(f"{server.guard.blocks.stored._folder._writer}*")):
        newest = max(files, key=lambda file: file.stat().st_mtime_ns)
        os.truncate(newest, max(newest.stat().st_size - source.randint(1, 8 * 32), 0))


# The product's least sizes would let no digest be evicted in so short a run.
@patch.object(stores, "_LEAST_DIGESTS", 0)
@patch.object(stored_digests, "FILE_RECORDS", 256)
def run(num_requests, folder, seed=0):
    source, entries = random.Random(seed), {}
    stems = [source.choices(range(1, 500), k=96) for _ in range(200)]

    def new_server():
        store = Store("service", folder=str(folder), size=STORED_BLOCKS * 4 * LAYERS * BLOCK * HEADS * DIM)
        return _rounding(Engine(store=store, entries=entries), source)

    pairs, servers = [Pair(), Pair()], [new_server(), new_server()]
    in_pairs = [_rounding(engine, source) for pair in pairs for engine in (pair.prefill, pair.decode)]
    wrong = restarts = 0
    for first in range(0, num_requests, REQUESTS_A_MISHAP):
        mishap = MISHAPS.get(first % 1000)
        full = patch.object(stored_digests._Folder, "write", side_effect=OSError("No space left on device"))
        with full if mishap == "full disk" else nullcontext():
            for number in range(first, first + REQUESTS_A_MISHAP):
                prompt, name = _prompt(source, stems), str(number)
                if number % 2:
                    text = source.choice(pairs).text(name, prompt)
                else:
                    text = text_of(source.choice(servers), name, prompt)
                wrong += text != right_text(prompt, 4)
                for key in source.sample(list(entries), max(len(entries) - STORED_BLOCKS, 0)):
                    del entries[key]
            drain_all(60)
        if mishap == "kill":
            _cut_newest_file(servers[0], folder, source)
            restarts += servers.pop(0).restarts
            servers.append(new_server())
    return Result(wrong, restarts + sum(engine.restarts for engine in (*servers, *in_pairs)))


def main():
    logging.getLogger("kvguard").setLevel(logging.ERROR)
    count, counts = int(sys.argv[1]), Counts("", Identity(), None)
    os.environ["KVGUARD_COLLECTOR"] = "ipc://unused"
    with (
        patch("kvguard.agents.reporter.publisher_for", return_value=counts),
        tempfile.TemporaryDirectory() as folder,
    ):
        result = run(count, Path(folder))
    alarms = len(counts.incidents())
    print(f"{count} requests: {alarms} alarms, {result.wrong} without their right text")
    print(f"{result.computed_again} were computed again for nothing, {result.computed_again / count:.2%}")
    print("loads:", counts.by("checks", "store_load"), counts.by("unverified", "store_load"))
    sys.exit(bool(alarms or result.wrong))


if __name__ == "__main__":
    main()
