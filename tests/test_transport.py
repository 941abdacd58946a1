"""Tests real NIXL between two processes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kvguard import Receiver, Seal
from kvguard.transport import TransferError, Transport
from tests.caches import DIMS, Paged, request
from tests.servers import LOOPBACK, eventually, running

PEER = """
import json, sys
from kvguard import Sender
from kvguard.transport import Transport
from tests.caches import Paged, request

cache = Paged(request(), [7, 3, 9], order=sys.argv[1])
transport = Transport(cache.pool)
seal = Sender(cache.pool).seal("r", cache.blocks, 40)
print(json.dumps([transport.metadata(), seal.to_bytes().hex()]), flush=True)
sys.stdin.read()
"""


class Link:
    def __init__(self, process, order):
        self.process = process
        self.metadata, sealed = json.loads(next(line for line in process.stdout if line.startswith("[{")))
        self.seals = [Seal.from_bytes(bytes.fromhex(sealed))]
        self.target = Paged(request(seed=1), [1, 2, 5], order=order, num_blocks=20)
        self.receiver = Receiver(self.target.pool, policy="recompute")
        self.transport = Transport(self.target.pool)
        self.peer = self.transport.connect(self.metadata)

    def read(self, into=(1, 2, 5), timeout=60):
        return self.transport.read(self.peer, [7, 3, 9], into, timeout)

    def status(self, blocks=(1, 2, 5)):
        return self.receiver.verify("r", blocks, 40, self.seals).status


@pytest.fixture
def link(request, monkeypatch):
    order = getattr(request, "param", DIMS)
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with running([sys.executable, "-c", PEER, order], cwd=Path(__file__).parent.parent, **pipes) as process:
        yield Link(process, order)


@pytest.mark.parametrize("link", [DIMS, "block head token kv dim", "head kv block dim token"], indirect=True)
def test_blocks_arrive_whole_and_nothing_else_is_written(link):
    untouched = [block for block in range(20) if block not in (1, 2, 5)]
    before = link.target.pool.scan(untouched, digest=True).digest
    assert link.status() == "corrupt"
    link.read().wait()
    assert link.status() == "ok"
    assert link.target.pool.scan(untouched, digest=True).digest == before
    assert link.transport.read(link.peer, [], []).done()


def test_frozen_peer_ends_as_unverified_and_its_blocks_are_kept_out_of_use(link):
    link.read().wait()
    link.process.send_signal(signal.SIGSTOP)
    os.waitpid(link.process.pid, os.WUNTRACED)
    read = link.read(into=[10, 11, 12], timeout=0.3)
    with pytest.raises(TransferError) as failure:
        read.wait()
    verdict = link.receiver.abandon("r", failure.value.reason, str(failure.value))
    assert (verdict.status, verdict.reason, verdict.action) == ("unverified", "timeout", "recompute")
    assert link.transport.busy_blocks() == {10, 11, 12}
    with pytest.raises(ValueError, match="may still write to block 12"):
        link.read(into=[12, 13, 14])

    link.process.send_signal(signal.SIGCONT)
    eventually(lambda: not link.transport.busy_blocks())
    assert link.status([10, 11, 12]) == "ok", "the bytes did land after the deadline"
    with pytest.raises(TransferError):
        read.done()


@pytest.mark.parametrize("read_before", [False, True])
def test_dead_peer_ends_as_unverified(link, read_before):
    if read_before:
        link.read().wait()
    link.process.kill()
    link.process.wait()
    for _ in range(2):
        with pytest.raises(TransferError) as failure:
            link.read().wait()
        verdict = link.receiver.abandon("r", failure.value.reason)
        assert (verdict.status, verdict.reason) == ("unverified", "peer_lost")


def test_what_would_land_in_the_wrong_place_is_refused(link):
    for source, into, cause in [
        ([11], [0], "block id 11 is out of range: the peer"),
        ([0], [20], "block id 20 is out of range: this pool"),
        ([0, 1], [0], "2 blocks cannot be read into 1"),
        ([0, 1], [3, 3], "named twice"),
        ([0, 1], [True, False], "mask of booleans"),
    ]:
        with pytest.raises(ValueError, match=cause):
            link.transport.read(link.peer, source, into)
    for metadata, cause in [
        ({"name": "x"}, "not what Transport.metadata"),
        ({**link.metadata, "agent": ""}, "refused"),
    ]:
        with pytest.raises(ValueError, match=cause):
            link.transport.connect(metadata)
    for other, cause in [
        (Paged(request(), [0, 1, 2], order="kv block head token dim"), "order of axes"),
        (Paged(request(layers=5), [0, 1, 2]), "no layer 'layers.4'"),
    ]:
        with pytest.raises(ValueError, match=cause):
            Transport(other.pool).connect(link.metadata)
