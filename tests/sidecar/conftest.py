from contextlib import ExitStack, closing

import pytest

from kvguard import Identity, SidecarClient
from tests.servers import ONE_SIDED, eventually


@pytest.fixture(autouse=True)
def _loopback(monkeypatch):
    for name, value in ONE_SIDED.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def stack():
    with ExitStack() as own:
        yield own


@pytest.fixture
def attach(stack, request):
    """Makes this process one of a sidecar's workers."""

    def client(pool, sidecar, role="", **options):
        identity = Identity(role=role, worker=client.worker)
        made = stack.enter_context(
            closing(SidecarClient(pool, sidecar.notices, identity=identity, **options))
        )
        eventually(lambda: made.has_met_sidecar)
        return made

    client.worker = request.node.name
    return client
