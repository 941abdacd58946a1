from contextlib import ExitStack, closing

import pytest

from kvguard import Identity, SidecarClient
from tests.servers import ONE_SIDED, eventually


@pytest.fixture(autouse=True)
def _loopback(monkeypatch):
    for name, value in ONE_SIDED.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("kvguard.sidecar.client.TIMEOUT_SECONDS", 100)  # which busy cores must not reach


@pytest.fixture
def stack():
    with ExitStack() as own:
        yield own


@pytest.fixture
def attach(stack, request):
    """Makes this process one of a sidecar's workers."""

    def client(pool, sidecar, role="", is_welcome=True, **options):
        identity = Identity(role=role, worker=client.worker)
        made = stack.enter_context(
            closing(SidecarClient(pool, sidecar.notices, identity=identity, **options))
        )
        eventually(lambda: made.has_met_sidecar or not is_welcome)
        return made

    client.worker = request.node.name
    return client
