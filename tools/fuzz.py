"""`make fuzz`: one parser under libFuzzer, with a cap on memory and on the time for an input.

Further arguments are libFuzzer's. An input that fails is saved under build/fuzz.
"""

import gc
import logging
import random
import sys
from contextlib import suppress
from pathlib import Path
from types import FunctionType

import atheris

from tests.parsers import PARSERS, mutated, seeds


def instrument():
    """One by one, because atheris does not see what an editable install's loader imports."""
    for each in gc.get_objects():
        if type(each) is FunctionType and each.__globals__.get("__name__", "").startswith("kvguard."):
            atheris.instrument_func(each)


def run(data):
    with suppress(ValueError):
        PARSERS[name](data)


def mutate(data, most, seed):
    rng = random.Random(seed)
    return (mutated(data, rng) if rng.random() < 0.8 else atheris.Mutate(data, most))[:most]


if __name__ == "__main__":
    name, *flags = sys.argv[1:]
    instrument()
    logging.disable(logging.WARNING)
    (corpus := Path("build/fuzz", name)).mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(seeds(name)):
        (corpus / f"seed-{number}").write_bytes(data)
    caps = "-max_total_time=60", "-timeout=2", "-rss_limit_mb=1024", "-max_len=1000000", "-len_control=0"
    atheris.Setup(
        ["fuzz", str(corpus), *caps, f"-artifact_prefix={corpus}-", *flags], run, custom_mutator=mutate
    )
    atheris.Fuzz()
