"""A short, seeded run of what `make fuzz` does at length, and what that has found."""

import random
from collections import Counter

import pytest

from tests.parsers import PARSERS, mutated, seeds


@pytest.mark.parametrize("name", PARSERS)
def test_a_changed_message_is_used_or_refused_with_a_value_error(name):
    rng, outcomes = random.Random(0), Counter()
    for data in seeds(name):
        PARSERS[name](data)
        for _ in range(150):
            try:
                PARSERS[name](mutated(data, rng))
                outcomes["used"] += 1
            except ValueError:
                outcomes["refused"] += 1
    assert outcomes["used"] > 10
    assert outcomes["refused"] > 10 or name == "event", "the collector counts them instead"
