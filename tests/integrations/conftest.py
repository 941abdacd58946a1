import pytest


@pytest.fixture(autouse=True)
def _no_sweep_by_chance(sweep_clock):
    """On a slow machine, a round of the sweep could find a test's fault before the check that it is for."""
