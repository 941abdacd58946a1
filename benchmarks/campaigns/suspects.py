"""Simulated fleets with uneven traffic, whose events go to a real `State`: `make campaign-suspects`."""

import argparse
import json
import sys
from collections import Counter, defaultdict
from itertools import count
from statistics import median

import numpy as np

from tests.collector.messages import ClockedState

STEP_SECONDS, TRANSFERS_A_SECOND, FAULT_RATE = 5, 20, 0.05  # the second is of an average worker
FAVOURITES = 4  # A router sends most of a sender's requests to so many receivers.
BUSY_ENOUGH = 5  # transfers a second, from which a worker or a link may be the bad one
KINDS = "sender", "receiver", "link", "node"
_sequence = count()


def event(worker, tp_rank=0, **fields):
    agent = {"worker": worker, "model_name": "m", "tp_rank": tp_rank}
    own = {"version": 1, "boot": "a", "sequence": next(_sequence), "time": 0, "agent": agent}
    return json.dumps({"type": "heartbeat", **own, **fields}).encode()


def beat(worker, checks=(), sealed=(), tp_rank=0, accused=(), sizes=(), **about):
    recent = {"checks": checks, "sizes": sizes, "sealed": "".join(sealed), "accused": accused}
    return event(worker, tp_rank, series={}, about=about, recent=recent)


class Fleet:
    """Half of its workers send. Each node has a sender and a receiver. A third run a new release."""

    def __init__(self, workers, seed, noise=0.0, collectors=None):
        self.random, half = np.random.default_rng(seed), workers // 2
        self.senders, self.receivers = ([f"{role}{n}" for n in range(half)] for role in "pd")
        nodes = [*range(half), *self.random.permutation(half)]
        self.about = {
            name: {"node": f"n{node}", "release": "new" if self.random.random() < 1 / 3 else "old"}
            for name, node in zip(self.senders + self.receivers, nodes, strict=True)
        }
        rates = np.outer(*self.random.lognormal(0, 0.7, (2, half)))
        for row in rates:
            row[self.random.choice(half, FAVOURITES, replace=False)] *= half
        self.rates = rates * (half * TRANSFERS_A_SECOND / rates.sum())
        self.faults = np.full((half, half), noise)
        self.sizes = np.full(half, 1 << 20)  # of each sender's transfers
        self.collectors = collectors or [ClockedState()]

    def links_of(self, kind, name):
        if kind == "link":
            sender, receiver = name.split(" -> ")
            return self.links_of("sender", sender) & self.links_of("receiver", receiver)
        rows, columns = (
            np.array([name in (each, *self.about[each].values()) for each in side])
            for side in (self.senders, self.receivers)
        )
        return rows[:, None] | columns

    def break_one(self, kind):
        """Returns the name of what now fails. Each part of it has enough traffic to show that."""
        sent, received = self.rates.sum(1), self.rates.sum(0)
        busy = {n for n, rate in zip(self.about, [*sent, *received], strict=True) if rate >= BUSY_ENOUGH}
        if kind == "link":
            names = [f"p{row} -> d{column}" for row, column in np.argwhere(self.rates >= BUSY_ENOUGH)]
        elif kind == "node":
            on_node = Counter(self.about[each]["node"] for each in busy)
            names = sorted(node for node, workers in on_node.items() if workers == 2)
        else:
            names = sorted(busy & set(self.senders if kind == "sender" else self.receivers))
        self.faults[self.links_of(kind, name := str(self.random.choice(names)))] += FAULT_RATE
        return name

    def step(self):
        checks = self.random.poisson(self.rates * STEP_SECONDS)
        findings = self.random.binomial(checks, self.faults)
        rows, sizes, sealed, accused = (defaultdict(list) for _ in range(4))
        for collector in self.collectors:
            collector.now += STEP_SECONDS
        used = np.nonzero(checks)
        for row, column, made, bad in zip(
            *(each.tolist() for each in (*used, checks[used], findings[used])), strict=True
        ):
            sender, receiver = self.senders[row], self.receivers[column]
            rows[receiver].append(("verify", sender, made, bad))
            sizes[receiver].append(made * int(self.sizes[row]))
            for _ in range(bad):
                sealed[sender].append(seal_hash := self.random.bytes(8).hex())
                accused[receiver].append((sender, seal_hash))
        for worker, about in self.about.items():
            self.send(
                worker, beat(worker, rows[worker], sealed[worker], 0, accused[worker], sizes[worker], **about)
            )

    def send(self, worker, message):
        self.collectors[0].state.ingest(message)

    def named(self):
        return [(each["kind"], each["name"]) for each in self.collectors[0].suspects()]

    def run(self, seconds):
        """Returns who was named after each step."""
        return [self.step() or self.named() for _ in range(seconds // STEP_SECONDS)]


def with_a_fault(workers, kind, seed, noise=0.0):
    """Returns the seconds until the fault alone is named, and all who were named and have no part in it."""
    fleet = Fleet(workers, seed, noise)
    fleet.run(3 * STEP_SECONDS)
    name, lists = fleet.break_one(kind), fleet.run(60)
    seconds = next((STEP_SECONDS * n for n, own in enumerate(lists, 1) if own == [(kind, name)]), None)
    bad, named = fleet.links_of(kind, name), {each for own in lists for each in own}
    return seconds, [each for each in named if (fleet.links_of(*each) & ~bad).any()]


def without_a_fault(workers, seed):
    """Returns all who were named. One run in five is healthy, and the rest have even noise of up to 10%."""
    noises = (0, 0.001, 0.01, 0.05, 0.1) if workers < 100 else (0, 0.0001, 0.001, 0.003, 0.01)
    return {each for own in Fleet(workers, seed, noises[seed % 5]).run(60) for each in own}


def main(options):
    wrong = 0
    print(
        "| Workers | Fault | Named within a minute | Median, s | Longest, s | Runs that named another too |"
    )
    for workers in (8, 200):
        for kind in KINDS:
            runs = [with_a_fault(workers, kind, seed) for seed in range(options.faults)]
            times, others = [each for each, _ in runs if each], sum(bool(each) for _, each in runs)
            cells = workers, kind, f"{len(times)} of {len(runs)}", median(times), max(times), others
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
    for workers, total in ((8, options.healthy), (200, options.healthy // 5)):
        named = sum(bool(without_a_fault(workers, seed)) for seed in range(total))
        print(
            f"{workers} workers: somebody is named in {named} of {total} runs with no fault.",
            flush=True,
        )
        wrong += named
    sys.exit(bool(wrong))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=25, help="runs for each size and kind of fault")
    parser.add_argument(
        "--healthy", type=int, default=1000, help="runs with no fault, and a fifth as many of 200"
    )
    main(parser.parse_args())
