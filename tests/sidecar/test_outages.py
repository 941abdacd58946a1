"""A sidecar and its worker are killed and frozen in turn, while the worker's transfers go on."""

import signal
import threading
from collections import Counter
from contextlib import ExitStack, closing

import psutil
import pytest

from kvguard import SidecarClient
from kvguard.sidecar import client
from kvguard.sidecar.notices import Fetch
from tests.caches import Paged, request
from tests.servers import LOOPBACK, ONE_SIDED, eventually, frozen, sidecar_with, socket_path
from tests.sidecar.worker import worker


class Pod(ExitStack):
    def __init__(self, *flags, variables=ONE_SIDED):
        super().__init__()
        self._flags, self._variables = flags, variables
        self._path = self.enter_context(socket_path())
        self.outcomes = Counter()
        self.start("worker")  # before its sidecar
        self.start("sidecar")

    def start(self, name):
        if name == "sidecar":
            flags = "--notices", self._path, *self._flags
            self.sidecar = self.enter_context(sidecar_with(*flags, variables=self._variables)).process
        else:
            self.worker = self.enter_context(worker(self._path))
            threading.Thread(target=self._count, args=(self.worker.stdout,), daemon=True).start()

    def wait_for(self, *outcomes):
        before = self.outcomes.copy()
        eventually(lambda: set(outcomes) <= (self.outcomes - before).keys())

    def checks_resume(self):
        self.wait_for("healthy ok", "damaged corrupt")

    def descriptors(self):
        return {name: psutil.Process(getattr(self, name).pid).num_fds() for name in ("worker", "sidecar")}

    def kill(self, name):
        getattr(self, name).kill()
        getattr(self, name).wait()
        if name == "sidecar":
            self.wait_for("healthy peer_lost")
        self.start(name)

    def freeze(self, name):
        with frozen(getattr(self, name)):
            if name == "sidecar":
                self.wait_for("healthy peer_lost", "damaged peer_lost")
            else:
                threading.Event().wait(2.5)  # longer than the worker waits for an answer

    def _count(self, lines):
        for line in lines:
            if line.startswith("outcome "):
                self.outcomes[line.removeprefix("outcome ").strip()] += 1


def no_verdict_was_false(pod):
    return not {"healthy corrupt", "damaged ok"} & pod.outcomes.keys()


@pytest.mark.parametrize("rounds", [1, pytest.param(7, marks=pytest.mark.long)])
@pytest.mark.parametrize(("victim", "other"), [("sidecar", "worker"), ("worker", "sidecar")])
def test_outages_give_no_false_verdict_and_leave_no_descriptor(victim, other, rounds):
    with Pod() as pod:
        pod.checks_resume()
        before = pod.descriptors()[other]
        for outage in (pod.kill, pod.freeze) * rounds:
            outage(victim)
            pod.checks_resume()
        assert no_verdict_was_false(pod), pod.outcomes
        eventually(lambda: pod.descriptors()[other] <= before, 20)
        pod.sidecar.send_signal(signal.SIGTERM)
        assert pod.sidecar.wait(60) == 0
        pod.wait_for("healthy peer_lost")


@pytest.mark.long
def test_over_tcp_a_read_of_a_frozen_worker_lands_in_no_later_checks_staging():
    with Pod("--allow-tcp", "--read-timeout", 1, variables=LOOPBACK) as pod:
        for _ in range(3):
            pod.checks_resume()
            pod.freeze("worker")
        pod.checks_resume()
        assert no_verdict_was_false(pod), pod.outcomes


def test_a_frozen_sidecar_delays_only_the_first_checks(monkeypatch):
    monkeypatch.setattr(client, "TIMEOUT_SECONDS", 3)
    cache = Paged(request(), [0, 1, 2], lazy=True)
    with sidecar_with() as sidecar, closing(SidecarClient(cache.pool, sidecar.notices)) as own:
        eventually(sidecar.is_ready)
        with frozen(sidecar.process):
            assert own.received("first", cache.blocks, 40).result(60).status == "unverified"
            asked = own._checker.link.ask(Fetch(0, 1, []))
            assert asked.is_answered(), "no later question waits"


def test_a_frozen_sender_delays_only_the_first_transfer(attach):
    cache = Paged(request(), [0, 1, 2], lazy=True)
    with sidecar_with() as prefill, sidecar_with("--seal-timeout", 3) as decode:
        sender, receiver = attach(cache.pool, prefill), attach(cache.pool, decode)
        with frozen(prefill.process):
            assert (
                receiver.received("first", cache.blocks, 40, [sender.ticket()]).result(60).reason == "no_seal"
            )
            # This one's seal is never made either, but its sidecar answers that it may yet be.
            awaited = receiver.received("awaited", cache.blocks, 40, [receiver.ticket()])
            assert (
                receiver.received("later", cache.blocks, 40, [sender.ticket()]).result(60).reason == "no_seal"
            )
            assert not awaited.done()

        def is_verified():
            ticket = sender.offered("r", cache.blocks, 40)
            return receiver.received("r", cache.blocks, 40, [ticket]).result(60).status == "ok"

        eventually(is_verified)
