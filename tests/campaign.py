"""Seeded transfers over random formats and geometries: `python -m tests.campaign 10000`.

The independent encoders write each side's cache. A healthy transfer must be `ok` on every rank. A faulty one
must be `corrupt` on the damaged rank, with the right blame and every damaged block among the bad ones.
"""

import logging
import random
import sys
from collections import Counter
from itertools import pairwise

import torch

from kvguard import Receiver, Seal, Sender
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


def shares(rng, count):
    return [
        slice(*pair)
        for pair in pairwise([0, *sorted(rng.sample(range(1, count), rng.randrange(min(count, 3)))), count])
    ]


class Transfer:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.name = rng.choice(list(ENCODED))
        self.encoded = ENCODED[self.name]
        # A few are long enough for coarse ranges, and a few have enough layers for the widest loop.
        self.rows = rng.randint(4200, 6000) if seed % 199 == 0 else rng.randint(1, 150)
        self.layers = 9 if seed % 23 == 1 else rng.randint(1, 4)
        self.heads, self.per_row = 1 if self.encoded.one_head else rng.randint(1, 4), rng.choice([1, 1, 1, 4])
        self.tokens = self.rows * self.per_row + rng.randrange(self.per_row)
        self.window = rng.choice([None, None, rng.randint(self.per_row, 200)])
        # A receiver's own prefix ends on an edge of the sealed ranges, or else `ok` could not be asked for.
        self.prefix = (
            16 * rng.randrange(max(0, self.rows - 4000) // 16, -(-self.rows // 16)) * (rng.random() < 0.4)
        )
        self.kv = logical(self.encoded, self.layers, self.heads, self.rows, seed)
        self.first = max(self.prefix, max(0, self.tokens - (self.window or self.tokens)) // self.per_row)

    def ranks(self, kv):
        """Of one side: a pool and its block table for each stage and each share of the heads."""
        rng, size = self.rng, self.rng.choice(self.encoded.block_sizes)
        count = -(-self.rows // size)
        blocks = rng.sample(range(1, count + 3), count)
        if self.window and rng.random() < 0.7:
            gone = max(0, self.tokens - self.window) // self.per_row // size
            blocks[:gone] = [0] * min(gone, count)
        heads = shares(rng, self.heads) * rng.choice([1, 1, 2])  # twice over, they are replicas
        options = {
            "null_block": 0,
            "window": self.window,
            "tokens_per_row": self.per_row,
            "fill": rng.choice([0, 0xFF]),
        }
        stages = [dict(list(kv.items())[stage]) for stage in shares(rng, self.layers)]
        return [
            (pool_of(self.encoded, stage, blocks, size, own, **options), blocks)
            for stage in stages
            for own in heads
        ]

    def run(self, fault):
        """What went wrong, if anything."""
        rng, start, sent = self.rng, self.prefix * self.per_row, self.kv
        if fault == "nan_at_source":
            part, nan = rng.choice(
                [(part, NANS[kind]) for part, (kind, _) in self.encoded.parts.items() if kind in NANS]
            )
            sent[rng.choice(list(sent))][part][
                rng.randrange(self.heads), rng.randrange(self.first, self.rows), : len(nan)
            ] = torch.tensor(nan)
        arrived = copied(sent)
        for parts in arrived.values():
            for values in parts.values():
                values[:, : self.prefix] = 0xFF  # computed here, and so not bit-identical
        seals = [
            Seal.from_bytes(Sender(pool).seal("r", blocks, self.tokens).to_bytes())
            for pool, blocks in self.ranks(sent)
        ]
        ranks, victim, damage = self.ranks(arrived), None, None
        if fault in ON_THE_WAY:
            faults = Faults(
                *ranks[victim := rng.randrange(len(ranks))],
                self.tokens,
                start_token=start,
                seed=rng.getrandbits(32),
            )
            try:
                damage = getattr(faults, fault)()
            except ValueError:  # too few blocks, rows or heads for it
                damage = faults.bit_flip()

        receivers = [(Receiver(pool), blocks) for pool, blocks in ranks]
        partials = [each.partial(blocks, self.tokens, seals, start_token=start) for each, blocks in receivers]
        verdicts = [
            each.verify("r", blocks, self.tokens, seals, start_token=start, partials=partials)
            for each, blocks in receivers
        ]
        if fault is None:
            return next((f"false alarm: {verdict}" for verdict in verdicts if verdict.status != "ok"), None)
        blames = {verdict.blame for verdict in verdicts if verdict.status == "corrupt"}
        if blames != {"transit" if damage else "sender"}:
            return f"missed or misblamed: {verdicts}"
        return (
            f"misplaced: {damage}, {verdicts[victim]}"
            if damage and set(damage.blocks) - set(verdicts[victim].bad_blocks)
            else None
        )


def campaign(count, faulty, first_seed=0):
    """The failures, and how many transfers of each format were tried."""
    failures, formats = [], Counter()
    for seed in range(first_seed, first_seed + count):
        transfer = Transfer(2 * seed + faulty)
        fault = transfer.rng.choice(("nan_at_source", *ON_THE_WAY)) if faulty else None
        if problem := transfer.run(fault):
            failures.append(f"seed {seed}, {transfer.name}, {fault}: {problem}")
        formats[transfer.name] += 1
    return failures, formats


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    failed = []
    for faulty in (False, True):
        failures, formats = campaign(int(sys.argv[1]), faulty)
        kind = "faulty" if faulty else "healthy"
        print(
            *failures, f"{formats.total()} {kind} in {len(formats)} formats: {len(failures)} wrong", sep="\n"
        )
        failed += failures
    sys.exit(bool(failed))
