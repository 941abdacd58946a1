"""A short, seeded run of what `make fuzz` does at length, and what that has found."""

import json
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
    assert outcomes["refused"] > 10


@pytest.mark.parametrize("layers", [{}, {"layers.0": []}])
def test_evidence_cannot_claim_rows_that_it_does_not_hold(layers):
    header = json.loads(seeds("evidence")[0])
    header["groups"][0] |= {"spans": [[3, 16, 2**22]], "layers": layers}
    with pytest.raises(ValueError, match="no layers, or a layer no parts"):
        PARSERS["evidence"](json.dumps(header).encode())
