"""Real servers with no connector, and what an operator does with any server."""

import re
from functools import cache

import pytest

from kvguard.integrations.vllm.hook_table import TABLE
from tests.hook_rows import says_what_it_is
from tests.later_release import name_of
from tests.servers import eventually
from tests.vllm.servers import Plan, attached, http, story, tokens_of

NO_SWEEP = {"KVGUARD_SWEEP_BYTES_PER_SECOND": "0"}
# Without one of these five, kvguard does not get as far as the other rows.
FIRST = "create_engine_config _initialize_kv_caches Scheduler.get_kv_connector init_device create_connector"
RENAMED = [row for row in TABLE.rows if TABLE.applies(row) and not row.key.endswith(tuple(FIRST.split()))]
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


@pytest.fixture(scope="module")
def fleet(start_fleet, tmp_path_factory):
    controls = tmp_path_factory.mktemp("operator") / "controls"
    with start_fleet(
        one=Plan(None, variables=attached(KVGUARD_CONTROL_FILE=str(controls), **NO_SWEEP)),
        two=Plan(None, "--tensor-parallel-size 2", variables=attached(**NO_SWEEP)),
        unguarded=Plan(None, variables=attached(RENAMED=" ".join(map(name_of, RENAMED)))),
    ) as fleet:
        fleet.controls, fleet.right = (
            controls,
            cache(lambda p: tokens_of(fleet.unguarded.complete(p, "right"))),
        )
        yield fleet


@pytest.fixture
def control(fleet):
    def change(text, name, value, **labels):
        fleet.controls.write_text(text)
        eventually(lambda: fleet.collector.total(name, worker="one", **labels) == value)

    yield change
    change("", "kvguard_policy", 1, policy="recompute")
    change("", "kvguard_enabled", 1)


def with_a_bad_block(server, value, salt):
    """Caches a prompt under this salt, and damages its second block."""
    server.complete(story(3), "remember-other")
    server.call("take_foreign_block", server.call("blocks_of", "remember-other")[1])
    server.complete(story(1), f"remember-{salt}", salt=salt)
    server.complete([1], "a step later")
    server.spoil(value, server.call("blocks_of", f"remember-{salt}")[1:2])


def test_a_server_with_no_connector_says_what_is_covered_and_vllm_sees_none(fleet):
    log = fleet.one.log.read_text()
    assert "connector: none; prefix hits: read whole" in log
    assert "Creating v1 connector" not in log


def test_a_release_that_cannot_be_hooked_serves_and_says_all_that_it_lacks(fleet):
    assert len(fleet.right(story(1))) == 8
    says_what_it_is(fleet.unguarded, fleet.collector, RENAMED)
    says_what_it_is(fleet.one, fleet.collector, [])


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"KVGUARD_POLICY": "recompte"}, "kvguard: KVGUARD_POLICY is 'recompte': it must be 'observe', "),
        (
            {"KVGUARD_REQUIRED": "true", "RENAMED": "wraps:WorkerWrapperBase.init_device"},
            "KVGUARD_REQUIRED is set, .* WorkerWrapperBase.init_device is missing",
        ),
        (
            {"KVGUARD_REQUIRED": "true", "RENAMED": "wraps:Worker.compile_or_warm_up_model"},
            "KVGUARD_REQUIRED is set, .* Worker.compile_or_warm_up_model is missing",
        ),
    ],
)
def test_a_server_that_must_not_run_unguarded_does_not_start(start_fleet, variables, words):
    plan = Plan(None, variables=attached(**variables))
    with pytest.raises(AssertionError, match=f"(?s)has ended.*{words}"), start_fleet(refused=plan):
        pass


@pytest.mark.parametrize("name", ["one", "two"])
def test_two_steps_are_in_flight_as_on_a_gpu(fleet, name):
    getattr(fleet, name).complete(story(2), "request")
    assert getattr(fleet, name).call("step_clock")["in_flight"] == 2


@pytest.mark.parametrize(("name", "ranks"), [("one", 1), ("two", 2)])
def test_healthy_prefix_hits_are_ok_and_give_the_unguarded_text(fleet, tally, name, ranks):
    for prompt in (story(1), story(1), story(1) + " Quito"):
        assert tokens_of(getattr(fleet, name).complete(prompt, "healthy", salt="healthy")) == fleet.right(
            prompt
        )
    tally.expect(2 * ranks, "checks", check="kept_digest", status="ok")
    tally.none("findings")


@pytest.mark.parametrize(
    ("name", "value"), [("one", "nan"), ("one", "finite"), ("one", "foreign"), ("two", "finite")]
)
def test_a_bad_cached_block_leaves_the_cache_and_the_request_gets_the_right_text(fleet, tally, name, value):
    with_a_bad_block(server := getattr(fleet, name), value, value)
    for request in ("hit", "again"):
        assert tokens_of(server.complete(story(1), request, salt=value)) == fleet.right(story(1))
    found = tally.incident(check="kept_digest")
    assert (found["kind"], found["blame"], found["action"]) == ("late_write", "worker", "recompute")
    assert found["token"] in range(32, 64)
    assert found["agent"]["tp_rank"] == (name == "two")


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_request_names_kvguard_and_an_incident_that_any_of_its_ids_finds(
    fleet, tally, control, stream, version
):
    control("Policy = fail\r\n", "kvguard_policy", 1, policy="fail")
    with_a_bad_block(fleet.one, "finite", salt := f"fail-{stream}")
    response = http.post(
        f"{fleet.one.url}/v1/completions",
        json={"prompt": story(1), "cache_salt": salt, "stream": stream},
        headers={"X-Request-Id": f"mine-{stream}", "traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"},
    )
    assert response.status_code == (200 if stream else 500)
    (reference,) = re.findall(r"kvguard failed this request.*incident (kvg-\w+)", response.text)
    found = tally.incident(check="kept_digest", action="fail", reference=reference)
    traces = [] if version == "0.31" else [TRACE]  # which drops the header unless its own tracing is on
    for text in (reference, f"mine-{stream}", *traces):
        assert found in fleet.collector.incidents(f"request_id={text}")
    lines = [line for line in fleet.one.log.read_text().splitlines() if "kvguard" in line]
    assert any(reference in line and "the request is failed" in line for line in lines)


def test_all_checks_can_be_turned_off_while_it_runs(fleet, tally, control):
    control("enabled: false", "kvguard_enabled", 0)
    with_a_bad_block(fleet.one, "finite", "off")
    assert tokens_of(fleet.one.complete(story(1), "hit", salt="off")) != fleet.right(story(1))
    tally.expect(1, "unverified", check="kept_digest", reason="turned_off")
    tally.none("scanned_bytes", worker="one")
    assert tally.count("checks", check="logits") <= 1
