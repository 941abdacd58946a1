import os

import pytest


@pytest.fixture(autouse=True)
def _own_settings(monkeypatch):
    """The developer's own KVGUARD_* must not reach a test."""
    for name in [name for name in os.environ if name.startswith("KVGUARD_")]:
        monkeypatch.delenv(name)
