"""Real servers that keep only the client, with a real sidecar beside each."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import eventually, free_port, frozen, sidecar_with
from tests.vllm.servers import Plan, guarded, route, stock, story, tokens_of


@pytest.fixture(scope="module")
def fleet(start_fleet):
    at = {role: f"tcp://127.0.0.1:{free_port()}" for role in ("kv_producer", "kv_consumer")}
    producer = guarded("kv_producer", kvguard={"sidecar": at["kv_producer"]})
    # As the Kustomize Components do it.
    variables = ("KVGUARD_ATTACH", "true"), ("KVGUARD_SIDECAR", at["kv_consumer"])
    with start_fleet(
        prefill=Plan(producer, "--tensor-parallel-size 2"),
        decode=Plan(stock("kv_consumer"), variables=variables),
    ) as fleet:
        flags = (
            "--collector",
            fleet.collector.events,
            "--read-timeout",
            60,
            "--seal-timeout",
            60,
            "--scan-released",
        )
        with (
            sidecar_with("--notices", at["kv_producer"], *flags) as first,
            sidecar_with("--notices", at["kv_consumer"], *flags) as second,
        ):
            fleet.sidecars = first, second
            eventually(
                lambda: first.total("kvguard_agent_up") == 2 and first.is_ready() and second.is_ready()
            )
            yield fleet


def ask(fleet, name, number=0, sentences=6, salt=None):
    return tokens_of(route(fleet.prefill, fleet.decode, story(number, sentences), name, salt))


def test_healthy_traffic_is_ok_with_no_false_alarm(fleet, tally):
    """With prefix hits on both sides, chunked prefill, and decoding under the sidecar's reads."""
    with ThreadPoolExecutor(6) as threads:
        list(
            threads.map(
                lambda n: ask(fleet, f"healthy-{n}", n % 5, 1 + n % 7 * 3, f"salt-{n % 3}"), range(36)
            )
        )
    tally.expect(36, "checks", check="verify")
    tally.none("findings")
    # No worker waits for its sidecar, so on busy cores a few blocks are reallocated before they are read.
    sealed, verified = fleet.sidecars[0].outcomes("seal"), fleet.sidecars[1].outcomes("verify")
    assert sealed.keys() <= {"ok", "blocks_reused"}
    assert verified.keys() <= {"ok", "empty", "blocks_reused", "sender_unverified"}
    assert verified["ok"] > 36 / 2
    assert tally.count("checks", check="recycle", status="ok")
    assert fleet.decode.call("has_loaded_a_backend") == "False", "the worker itself reads nothing"
    clock = fleet.prefill.call("step_clock")
    assert (clock["told"] > 0, clock["unannounced"]) == (True, 0), "a reallocation is told before its step"


@pytest.mark.parametrize(
    ("fault", "kind", "blame"),
    [
        ("nan-at-source", "non_finite", "sender"),
        ("nan-on-the-way", "non_finite", "transit"),
        ("finite-on-the-way", "digest_mismatch", "transit"),
    ],
)
def test_a_fault_is_reported_with_its_blame_and_only_nan_is_stopped(fleet, tally, fault, kind, blame):
    assert len(ask(fleet, fault)) == 8
    found = tally.incident(check="verify")
    assert (found["kind"], found["blame"], found["action"]) == (kind, blame, "continue")
    assert (found["agent"]["worker"], found["sender"]["worker"]) == ("decode", "prefill")
    assert fault in found["request_id"]
    eventually(lambda: tally.count("checks", check="recycle") >= 3)
    for server in (fleet.prefill, fleet.decode):
        server.empty_prefix_cache()
        server.spoil("zero")


def test_servers_answer_while_their_sidecars_are_frozen(fleet, tally):
    right = ask(fleet, "before")
    with frozen(fleet.sidecars[0].process), frozen(fleet.sidecars[1].process):
        assert ask(fleet, "meanwhile") == right
    tally.expect(2, "checks", check="verify")
    tally.none("findings")


@pytest.mark.parametrize("method", ["sleep", "discard"])
def test_checks_resume_once_the_caches_memory_is_back(fleet, tally, method):
    assert fleet.decode.call("unmap_and_wake", method) == "True", "the sidecar must be given the memory anew"
    ask(fleet, "awake")
    tally.expect(1, "checks", check="verify", status="ok")
