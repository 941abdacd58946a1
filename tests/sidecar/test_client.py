"""What a worker's client does before a notice leaves."""

import threading

import zmq

from kvguard.sidecar import client
from tests.caches import Paged, request


def test_received_blocks_are_named_only_once_the_device_has_done_what_was_queued(monkeypatch, tmp_path):
    """vLLM queues a conversion of them when the two sides differ in block size or layout."""
    converted, endpoint = threading.Event(), f"ipc://{tmp_path}/notices"
    monkeypatch.setattr(client, "_device_wait", lambda device: lambda: converted.wait(60))

    def hears_of_it(milliseconds):
        return any(
            b'"type":"received"' in socket.recv_multipart()[-1]
            for _ in iter(lambda: socket.poll(milliseconds), 0)
        )

    with zmq.Context() as context, context.socket(zmq.ROUTER) as socket:
        socket.bind(endpoint)
        worker = client.SidecarClient(Paged(request(seed=1), [1, 2, 5]).pool, endpoint)
        worker.received("r", [1, 2, 5], 40)
        is_early = hears_of_it(300)
        converted.set()
        assert (is_early, hears_of_it(30_000)) == (False, True)
        worker.close()
