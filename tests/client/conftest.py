from contextlib import ExitStack
from itertools import count
from random import Random

import pytest

from tests.client.stand_in import Model, serving


@pytest.fixture
def serve(monkeypatch):
    """Gives the URL of a stand-in. The prompts that it gets are seeded."""
    seeds = count(1)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setattr("kvguard.client.probe.Random", lambda: Random(next(seeds)))
    with ExitStack() as stack:
        yield lambda model=None, **options: stack.enter_context(serving(model or Model(**options)))
