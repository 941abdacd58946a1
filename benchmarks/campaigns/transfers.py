"""Seeded transfers over random formats and geometries: `make campaign`.

The independent encoders write each side's cache. A healthy transfer must be `ok` on every rank. A faulty one
must be `corrupt` on the damaged rank, with the right blame and every damaged block among the bad ones. The
receivers repair what they reject, and must change no byte that is live.
"""

import logging
import multiprocessing
import random
import sys
import time
from collections import Counter
from functools import cache, partial
from itertools import pairwise
from unittest.mock import patch

import torch

from benchmarks.campaigns.transfer_models import ModelTransfer
from kvguard import Receiver, Seal, Sender, Watch
from kvguard.agents.execution import background
from kvguard.events import Settings
from kvguard.kernels import Job
from kvguard.testing import Faults
from tests.formats.encoders import ENCODED, NANS
from tests.formats.ranks import copied, logical, pool_of

ON_THE_WAY = (
    "nan",
    "bit_flip",
    "short_transfer",
    "missing_part",
    "overwrite",
    "swapped_blocks",
    "shifted",
    "wrong_heads",
)
FAULTS = "nan_at_source", "other_tokens", "other_keys", *ON_THE_WAY
# A range's digest sums over a sender's layers, so stages that share them cannot tell a fault from a mix of
# replicas that differ in that range. The sums by layer can, but they need the sender's own prefix.
BEYOND_A_SEAL = {"a prefix", "replicas that differ", "heterogeneous PP"}


def shares(rng, count):
    return [
        slice(*pair)
        for pair in pairwise([0, *sorted(rng.sample(range(1, count), rng.randrange(min(count, 3)))), count])
    ]


def first_bytes(kv, rows):
    """Returns a view, for each layer, of the byte with the last bit of these rows' first values."""
    return [next(iter(parts.values()))[:, rows, 0] for parts in kv.values()]


def last_bit_flipped(kv, rows):
    own = copied(kv)
    for each in first_bytes(own, rows):
        each ^= 1
    return own


def memory_of(pool):
    return [torch.empty(0, dtype=torch.uint8).set_(buffer) for buffer in pool.buffers]


class Transfer:
    def __init__(self, seed, is_faulty):
        self.rng = rng = random.Random(2 * seed + is_faulty)
        self.name, self.fault = rng.choice(list(ENCODED)), rng.choice(FAULTS) if is_faulty else None
        self.encoded = ENCODED[self.name]
        # A few are long enough for coarse ranges, and a few have enough layers for the widest loop.
        self.rows = rng.randint(4200, 9000) if seed % 199 == 0 else rng.randint(1, 150)
        self.layers = 9 if seed % 23 == 1 else rng.randint(1, 4)
        self.heads, self.per_row = 1 if self.encoded.one_head else rng.randint(1, 4), rng.choice([1, 1, 1, 4])
        self.tokens = self.rows * self.per_row + rng.randrange(self.per_row)
        self.window = rng.choice([None, None, rng.randint(self.per_row, 200)])
        self.prefix = rng.choice([0, row := rng.randrange(self.rows), row - row % 16])
        self.first = max(self.prefix, max(0, self.tokens - (self.window or self.tokens)) // self.per_row)
        self.kv = logical(self.encoded, self.layers, self.heads, self.rows, 2 * seed + is_faulty)
        self.content = {"token_ids": rng.choices(range(1000), k=self.tokens), "extra_keys": ["adapter"]}
        self.features = {self.name, *(["a prefix"] if self.prefix else [])}

    def ranks(self, kv_of, stages, heads):
        """Of one side: a pool and its block table for each stage and each share of the heads."""
        rng, size = self.rng, self.rng.choice(self.encoded.block_sizes)
        count = -(-self.rows // size)
        blocks = rng.sample(range(1, count + 3), count)
        if self.window and rng.random() < 0.7:
            gone = max(0, self.tokens - self.window) // self.per_row // size
            blocks[:gone] = [0] * min(gone, count)
        options = {"null_block": 0, "window": self.window, "tokens_per_row": self.per_row}
        options["fill"] = rng.choice([0, 0xFF])
        return [
            (
                pool_of(self.encoded, dict([*kv_of(stage).items()][stage]), blocks, size, own, **options),
                blocks,
            )
            for stage in stages
            for own in heads
        ]

    def run(self):
        """Returns what went wrong, if anything."""
        rng, start = self.rng, self.prefix * self.per_row
        (stages, own_stages), (heads, own_heads) = (
            (shares(rng, count), shares(rng, count)) for count in (self.layers, self.heads)
        )
        replicas = [self.kv] * rng.choice([1, 1, 2])
        if replicas[1:] and rng.random() < 0.5:
            for each in first_bytes(self.kv, row := rng.randrange(self.rows)):
                each.fill_(2)  # which stays finite
            replicas[1] = last_bit_flipped(self.kv, row)
            self.features.add("replicas that differ")
        if self.fault == "nan_at_source":
            self._plant_nan(replicas)
        self.features.update(["heterogeneous TP"] if heads != own_heads else [])
        self.features.update(["heterogeneous PP"] if stages != own_stages else [])
        whole_blocks = self.prefix % 16 == 0 and rng.random() < 0.5
        seals = [
            Sender(pool, whole_block_prefixes=whole_blocks).seal("r", blocks, self.tokens, **self.content)
            for kv in replicas
            for pool, blocks in self.ranks(lambda _, kv=kv: kv, stages, heads)
        ]
        seals = [Seal.from_bytes(seal.to_bytes()) for seal in seals]

        # With no prefix, each rank reads a replica of its own choice.
        arrived = [last_bit_flipped(kv, slice(self.prefix)) for kv in replicas]
        arrived = arrived if not self.prefix else [rng.choice(arrived)]
        ranks = self.ranks(lambda _: rng.choice(arrived), own_stages, own_heads * rng.choice([1, 1, 2]))
        victim, damage = rng.randrange(len(ranks)), None
        if self.fault in ON_THE_WAY:
            damage = self._damage(*ranks[victim], start)
        elif self.fault == "other_tokens":
            self.content["token_ids"][rng.randrange(self.tokens)] += 1
        elif self.fault == "other_keys":
            self.content["extra_keys"] = rng.choice([[], ["another adapter"], ["adapter", b"image"]])

        receivers = [Receiver(pool, policy="recompute", zero=True) for pool, _ in ranks]
        partials = [
            receiver.partial(blocks, self.tokens, seals, start_token=start)
            for receiver, (_, blocks) in zip(receivers, ranks, strict=True)
            if len(own_stages) > 1
        ]
        arguments = self.tokens, seals, {"start_token": start, "partials": partials, **self.content}
        if rng.random() < 0.25 and (problem := self._withdraw(receivers[victim], *ranks[victim], *arguments)):
            return problem
        verdicts = []
        for receiver, (pool, blocks) in zip(receivers, ranks, strict=True):
            before, prefix = [each.clone() for each in memory_of(pool)], self._digest(pool, blocks)
            verdicts.append(verdict := receiver.verify("r", blocks, *arguments[:2], **arguments[2]))
            if not self._is_unharmed(pool, blocks, verdict, before, prefix):
                return f"a live byte changed: {verdict}"
        return self._judge(verdicts, victim, damage)

    def _plant_nan(self, replicas):
        rng, parts = self.rng, self.encoded.parts.items()
        part, nan = rng.choice([(part, NANS[kind]) for part, (kind, _) in parts if kind in NANS])
        layer, head = rng.choice(list(self.kv)), rng.randrange(self.heads)
        row = rng.randrange(self.first, self.rows)
        for kv in replicas:
            kv[layer][part][head, row, : len(nan)] = torch.tensor(nan)

    def _damage(self, pool, blocks, start):
        faults = Faults(pool, blocks, self.tokens, start_token=start, seed=self.rng.getrandbits(32))
        try:
            return getattr(faults, self.fault)()
        except ValueError:  # too few blocks, rows or heads for it
            return faults.bit_flip()

    def _withdraw(self, receiver, pool, blocks, tokens, seals, options):
        """Takes the blocks back from a verify and a repair of the tail, and fills them with other bytes."""
        saved = [each.clone() for each in memory_of(pool)]
        watch, wait = Watch(pool, zero=True), self.rng.uniform(0, 5e-4)
        background.submit(partial(time.sleep, 1e-4))
        checks = [
            receiver.verify_async("r", blocks, tokens, seals, **options),
            watch.tail_async(blocks, tokens),
        ]
        time.sleep(wait)
        answers = [check.withdraw() for check in checks]
        for each in memory_of(pool):
            each.fill_(0xFF)
        background.drain(60)
        if not all(each.eq(0xFF).all() for each in memory_of(pool)):
            return "a live byte changed after a withdrawal"
        for each, own in zip(memory_of(pool), saved, strict=True):
            each.copy_(own)
        self.features.add("withdrawn too late" if answers[0] else "withdrawn")
        if not self.fault and (checks[0].result().status, checks[0].result().reason) not in (
            ("ok", None),
            ("unverified", "timeout"),
        ):
            return f"false alarm at a withdrawal: {checks[0].result()}"
        return None

    def _digest(self, pool, blocks, rows=None):
        bounds = (0, self.prefix if rows is None else rows)
        return bounds[1] and pool.start([Job(blocks, bounds, pool.all_layers, True, False)])()[0].digest

    def _is_unharmed(self, pool, blocks, verdict, before, prefix):
        """Only a rejected request's bad blocks may change, and not the receiver's own prefix in them."""
        if verdict.status != "corrupt":
            return all(map(torch.equal, before, memory_of(pool)))
        others = sorted(set(range(pool.layout.num_blocks)) - set(verdict.bad_blocks))
        rows = len(others) * pool.layout.block_size
        is_prefix_whole, after = self._digest(pool, blocks) == prefix, self._digest(pool, others, rows)
        for each, own in zip(memory_of(pool), before, strict=True):
            each.copy_(own)
        # A prefix that lies before the window is dead.
        return (is_prefix_whole or self.first > self.prefix) and after == self._digest(pool, others, rows)

    def _judge(self, verdicts, victim, damage):
        if not self.fault:
            return next((f"false alarm: {verdict}" for verdict in verdicts if verdict.status != "ok"), None)
        if damage and self.features >= BEYOND_A_SEAL and verdicts[victim].reason == "prefix_differs":
            self.features.add("unverified, since the seals cannot tell")
            return None
        blame = "transit" if damage else "sender" if self.fault == "nan_at_source" else "config"
        if {verdict.blame for verdict in verdicts if verdict.status == "corrupt"} != {blame}:
            return f"missed or misblamed: {verdicts}"
        if damage and set(damage.blocks) - set(verdicts[victim].bad_blocks):
            return f"misplaced: {damage}, {verdicts[victim]}"
        return None


def campaign(seeds, is_faulty):
    """Returns the failures, and how many transfers had each format and feature."""
    failures, features = [], Counter()
    # To read the environment for each new agent would take half of the time.
    with patch.object(Settings, "from_environment", cache(Settings.from_environment)):
        for seed in seeds:
            transfer = (ModelTransfer if seed % 5 == 4 else Transfer)(seed, is_faulty)
            if problem := transfer.run():
                failures.append(f"seed {seed}, {transfer.name}, {transfer.fault}: {problem}")
            features.update(transfer.features)
    return failures, features


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    count, has_failed = int(sys.argv[1]), False
    with multiprocessing.get_context("fork").Pool() as processes:
        for is_faulty in (False, True):
            parts = [(range(count)[first : first + 500], is_faulty) for first in range(0, count, 500)]
            results = processes.starmap(campaign, parts, 1)
            failures = [failure for own, _ in results for failure in own]
            features = sum((own for _, own in results), Counter())
            formats = sum(name in features for name in ENCODED)
            kind, has_failed = "faulty" if is_faulty else "healthy", has_failed or bool(failures)
            print(*failures, f"{count:,} {kind} in {formats} formats: {len(failures)} wrong", sep="\n")
            print(*(f"  {n:,} {name}" for name, n in features.items() if name not in ENCODED), sep="\n")
    sys.exit(has_failed)
