"""Audits healthy and faulty workers of pretrained models: `make campaign-audit`.

It fails on any false alarm. It prints how often each fault is caught, which docs/benchmarks.md gives.
"""

import argparse
import logging
import random
import sys
import tempfile
from collections import Counter, defaultdict
from functools import partial
from itertools import product
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.campaigns.audit import prompts, recurrent
from benchmarks.campaigns.audit.engine import ACTIVATIONS, BLOCK, DTYPES, Engine, Setup
from benchmarks.campaigns.audit.worker import (
    CACHE_FAULTS,
    COMPUTING_FAULTS,
    MAX_BLOCKS,
    Worker,
    blocks_of,
    single,
)
from tests import models

MODELS = {"dense": "HuggingFaceTB/SmolLM2-135M-Instruct", "moe": "ibm-granite/granite-3.1-1b-a400m-instruct"}
BLOCKS_ONLY = "other content in a block"  # a token's audit does not look at the blocks before it


def healthy(worker, source, tokenizer, verdicts):
    """One sender sends five prompts. For half of the senders, the worker has a third's copy of the prefix."""
    setup, third = Setup.drawn(source), Setup.drawn(source) if source.random() < 0.5 else None
    name = "healthy, over another's prefix" if third else "healthy"
    for _ in range(5):
        length = source.randrange(1024, BLOCK * MAX_BLOCKS) if source.random() < 0.02 else 0
        ids = prompts.drawn(source, tokenizer, length or int(20 * 20 ** source.random()))
        worker.receive(ids, setup)
        if third:
            worker.cache_prefix(ids, third)
        spans = source.sample(blocks_of(ids), min(len(ids) // BLOCK, 16))
        tokens, ends = source.sample(range(len(ids)), 12), prompts.last_tokens_of_chats(tokenizer, ids)[:16]
        verdicts[name, "block"] += worker.audit(ids, spans, name, bool(third))
        verdicts[name, "token"] += worker.audit(ids, single(tokens), name, bool(third))
        verdicts[name, "token"] += worker.audit(ids, single(ends), f"{name} chats", bool(third))


def hostile(worker, source, tokenizer, verdicts):
    """One client fills the whole window of a healthy sender's recent prompts."""
    setup, name = Setup.drawn(source), "healthy, hostile prompts"
    for _ in range(20):
        worker.receive(ids := prompts.hostile(source, tokenizer, 3 * BLOCK), setup)
        verdicts[name, "block"] += worker.audit(ids, blocks_of(ids), name)
        verdicts[name, "token"] += worker.audit(ids, single([len(ids) - 1]), name)


def faulty(worker, source, verdicts, fault):
    """A token is a finding only together with those of other prompts, so only the last two of ten count."""
    ids = worker.unlike_prompt(6 * BLOCK)
    spans = worker.receive(ids, Setup.drawn(source), fault)
    verdicts[fault, "block"] += worker.audit(ids, spans, fault)
    tokens = source.sample(range(BLOCK, len(ids)), 10)
    if fault != BLOCKS_ONLY and len({tuple(ids[each - 15 : each + 1]) for each in tokens}) == len(tokens):
        verdicts[fault, "token"] += worker.audit(ids, single(tokens), fault)[8:]


def run_model(name, dtype, activations, options):
    engine, tokenizer = Engine(MODELS[name], activations), AutoTokenizer.from_pretrained(MODELS[name])
    source, verdicts = random.Random(f"{options.seed} {name} {dtype}"), defaultdict(list)
    faults = [each for each in (*COMPUTING_FAULTS, *CACHE_FAULTS) if dtype == "fp8" or "fnuz" not in each]
    while True:
        done = sum(len(own) for (fault, _), own in verdicts.items() if fault.startswith("healthy"))
        due = [each for each in faults if len(verdicts.get((each, "block"), ())) < options.faults]
        if done >= options.healthy and not due:
            return verdicts
        worker = Worker(engine, DTYPES[dtype], source, partial(prompts.drawn, source, tokenizer))
        verdicts["healthy", "own block"] += worker.audit_itself()
        if done < options.healthy:
            healthy(worker, source, tokenizer, verdicts)
            hostile(worker, source, tokenizer, verdicts)
        for fault in due:
            faulty(worker, source, verdicts, fault)


def run_state(options):
    source, verdicts = random.Random(options.seed), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        network = recurrent.load(models.saved("hybrid", Path(folder)))
    for _ in range(options.healthy // 100):
        worker = recurrent.RecurrentWorker(network, source)
        verdicts["healthy", "own state"] += [worker.audit(own=True) for _ in range(20)]
        verdicts["healthy", "state"] += [worker.audit() for _ in range(20)]
        for fault in recurrent.STATE_FAULTS:
            verdicts[fault, "state"] += [worker.audit(fault) for _ in range(5)]
    return verdicts


def report(title, verdicts):
    """Returns the number of false alarms."""
    print(f"\n{title}\n{'':44}{'form':10}{'audits':>7}{'findings':>9}{'unverified':>11}  difference")
    for (fault, form), own in sorted(verdicts.items()):
        counts, sizes = Counter(each.status for each in own), sorted(each.difference or 0 for each in own)
        spread = f"{sizes[0]:.3f} to {sizes[-1]:.3f}, median {sizes[len(sizes) // 2]:.3f}" if own else ""
        print(
            f"{fault:44}{form:10}{len(own):7}{counts['corrupt']:9}{counts['unverified']:11}  {spread}",
            flush=True,
        )
    return sum(
        each.status == "corrupt"
        for key, own in verdicts.items()
        if key[0].startswith("healthy")
        for each in own
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=(every := [*MODELS, "state"]), default=every)
    parser.add_argument("--caches", nargs="+", choices=list(DTYPES), default=list(DTYPES))
    parser.add_argument("--activations", nargs="+", choices=list(ACTIVATIONS), default=list(ACTIVATIONS))
    parser.add_argument("--healthy", type=int, default=2500, help="audits for each model and cache")
    parser.add_argument(
        "--faults", type=int, default=100, help="block audits of each fault, for each of them"
    )
    parser.add_argument("--seed", type=int, default=0)
    options, alarms = parser.parse_args(), 0
    logging.getLogger("kvguard").setLevel(logging.ERROR)
    for name in options.models:
        if name == "state":
            alarms += report("a tiny Mamba-2 hybrid with random weights", run_state(options))
        for dtype, activations in product(options.caches, options.activations) if name in MODELS else ():
            if activations == "bf16" or (name, dtype) == ("dense", "bf16"):
                title = f"{MODELS[name]}, {dtype} cache, {activations} activations"
                alarms += report(title, run_model(name, dtype, activations, options))
    sys.exit(f"{alarms} false alarms" if alarms else 0)


if __name__ == "__main__":
    main()
