"""Each of five processes is frozen and killed in mid-transfer. That transfer is damaged, so `ok` is wrong."""

import signal
from collections import Counter
from contextlib import ExitStack

import psutil
import pytest

from tests.servers import LOOPBACK, ONE_SIDED, collector_at, eventually, free_port, frozen, sidecar_with
from tests.sidecar.worker import worker


class Pods(ExitStack):
    def __init__(self, over_tcp):
        super().__init__()
        self.over_tcp = over_tcp
        names = ("collector", "prefill", "decode", "prefill seals", "decode seals")
        self.addresses, self.running = {name: f"tcp://127.0.0.1:{free_port()}" for name in names}, {}

    def start(self, name):
        role, at = name.split()[0], self.addresses
        if name == "collector":
            started = collector_at(at[name])
        elif name == role:
            started = worker(role, at[role])
        else:
            own = "--notices", at[role], "--seals", at[f"{role} seals"], "--collector", at["collector"]
            own += "--read-timeout", 3, "--seal-timeout", 6, "--bytes-per-second", "1TiB"
            started = (
                sidecar_with(*own, "--allow-tcp", variables=LOOPBACK) if self.over_tcp else sidecar_with(*own)
            )
        self.running[name] = self.enter_context(started)

    def process(self, name):
        return getattr(self.running[name], "process", self.running[name])

    def call(self, role, *arguments):
        return self.running[role].call(*arguments)

    def outcomes(self):
        return Counter(self.running["decode sidecar"].outcomes("verify"))

    def pulled(self, flip):
        metadata, ticket = self.call("prefill", "offer")
        assert self.call("decode", "pull", metadata, flip) is None
        return ticket

    def checks_resume(self):
        for role in ("prefill", "decode"):
            eventually(lambda role=role: self.call(role, "has_met_sidecar"))
            eventually(self.running[f"{role} sidecar"].is_ready)
        for flip, status in ((False, "ok"), (True, "corrupt")):
            before = self.outcomes()
            self.call("decode", "received", self.pulled(flip))
            assert eventually(lambda before=before: self.outcomes() - before) == {status: 1}


@pytest.fixture(scope="module")
def pods(request):
    with Pods(over_tcp=request.param == "tcp") as own, pytest.MonkeyPatch.context() as patch:
        for name, value in ONE_SIDED.items():
            patch.setenv(name, value)
        # One worker starts before its sidecar, and the other after.
        for name in ("prefill", "decode sidecar", "decode", "prefill sidecar", "collector"):
            own.start(name)
        own.checks_resume()
        yield own


one_sided = pytest.mark.parametrize("pods", ["cma"], indirect=True)


def end(pods, name):
    pods.process(name).kill()
    pods.process(name).wait()


@pytest.mark.parametrize("how", ["frozen", "killed"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("pods", ["cma", pytest.param("tcp", marks=pytest.mark.long)], indirect=True)
def test_a_worker_that_stops_under_its_sidecars_read_is_never_ok(pods, role, how):
    """A one-sided read may need nothing of a frozen worker, and then the transfer is still checked."""
    before, sidecar = pods.outcomes(), pods.running[f"{role} sidecar"]
    reason = "peer_lost" if how == "killed" else "timeout" if pods.over_tcp else None
    with ExitStack() as outage:
        with frozen(sidecar.process):  # so that its read begins only once the worker has stopped
            pods.call("decode", "received", pods.pulled(flip=True))
            pods.call(role, "flush")
            outage.enter_context(frozen(pods.process(role))) if how == "frozen" else end(pods, role)
        (outcome,) = eventually(lambda: pods.outcomes() - before)
        if role == "prefill" and reason:
            assert outcome in ("sender_unverified", "no_seal")
            eventually(lambda: sidecar.outcomes("seal").get(reason))
        else:
            assert outcome in ([reason] if reason else ["corrupt", "timeout", "sender_unverified"])
        eventually(lambda: not sidecar.is_ready())
    if how == "killed":
        pods.start(role)
    pods.checks_resume()


@pytest.mark.parametrize("how", ["frozen", "killed"])
@pytest.mark.parametrize("name", ["prefill sidecar", "decode sidecar", "collector"])
@one_sided
def test_workers_go_on_without_a_sidecar_or_a_collector(pods, name, how):
    before = Counter() if (name, how) == ("decode sidecar", "killed") else pods.outcomes()
    with ExitStack() as outage:
        outage.enter_context(frozen(pods.process(name)))
        ticket = pods.pulled(flip=True)
        if how == "killed":
            end(pods, name)
        pods.call("decode", "received", ticket)
        if name != "decode sidecar":
            outcome = "corrupt" if name == "collector" else "no_seal"
            assert eventually(lambda: pods.outcomes() - before) == {outcome: 1}
        for _ in range(5):
            pods.pulled(flip=True)
    if how == "killed":
        pods.start(name)
    if name == "decode sidecar":  # by now the blocks have had five more owners
        assert eventually(lambda: pods.outcomes() - before).keys() <= {"blocks_reused", "notice_lost"}
    pods.checks_resume()
    if name == "collector":
        own = pods.outcomes().total()
        eventually(lambda: pods.running[name].total("kvguard_checks_total", check="verify") >= own)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)])
@one_sided
def test_a_sidecar_that_ends_in_the_middle_of_a_read_leaves_its_worker_serving(pods, number, status):
    sidecar = pods.running["prefill sidecar"]
    before = sidecar.total("kvguard_scanned_bytes_total")
    pods.call("prefill", "keep_sidecar_busy")
    eventually(lambda: sidecar.total("kvguard_scanned_bytes_total") > before + 1e8)
    sidecar.process.send_signal(number)
    assert sidecar.process.wait(60) == status
    pods.start("prefill sidecar")
    pods.checks_resume()


@one_sided
def test_a_worker_that_is_killed_with_checks_waiting_leaves_few_descriptors(pods):
    sidecar = pods.running["prefill sidecar"]
    process, before = psutil.Process(sidecar.process.pid), sidecar.outcomes("seal").get("peer_lost", 0)
    descriptors = process.num_fds()
    with frozen(sidecar.process):
        pods.call("prefill", "keep_sidecar_busy")
        pods.call("prefill", "flush")
        end(pods, "prefill")
    eventually(lambda: sidecar.outcomes("seal").get("peer_lost", 0) > before + 20)
    assert process.num_fds() < descriptors + 10
    pods.start("prefill")
    pods.checks_resume()
