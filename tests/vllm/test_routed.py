"""Real pairs behind the real vllm-router, guarded by the one setting: pull, push and Mooncake."""

import json
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from urllib.parse import urlencode

import pytest

from tests.servers import eventually, get
from tests.vllm.servers import Plan, attached, connector, http, router, story, tokens_of

SIDES = {"prefill": "kv_producer", "decode": "kv_consumer"}
PAIRS = ["pull", "push", "mooncake", "mooncake_pull"]
FAULTS = {"nan": "non_finite", "finite": "digest_mismatch", "foreign": "digest_mismatch"}


def beside_a_store(nixl):
    store = connector("OffloadingConnector", cpu_bytes_to_use=64 << 20)
    return connector("MultiConnector", connectors=[nixl | {"kv_buffer_device": "cpu"}, store])


@pytest.fixture(scope="module")
def fleet(start_fleet, tmp_path_factory, version):
    folder, plans = tmp_path_factory.mktemp("routers"), {"unguarded": Plan(None)}
    for side, role in SIDES.items():
        own = attached(KVGUARD_CONTROL_FILE=str(folder / side))
        plans[f"pull_{side}"] = Plan(beside_a_store(connector("NixlConnector", role)), variables=own)
        plans[f"push_{side}"] = Plan(connector("NixlPushConnector", role), variables=attached())
        mooncake = connector("MooncakeConnector", role, mooncake_protocol="tcp")
        plans[f"mooncake_{side}"] = Plan(mooncake, variables=attached(WITH_MOONCAKE="1"))
        if version >= "0.36":
            plans[f"mooncake_pull_{side}"] = Plan(
                mooncake | {"kv_connector": "MooncakePullConnector"}, variables=attached(WITH_MOONCAKE="1")
            )
    # 0.36 pushes only with a `transfer_id`, which this router does not give.
    routed = set(PAIRS) - {"push" if version >= "0.36" else "mooncake_pull"}
    with start_fleet(**plans) as fleet, ExitStack() as stack:
        fleet.routers, fleet.controls = {}, folder / "decode"
        for name in routed:
            prefill, decode = (getattr(fleet, f"{name}_{side}") for side in SIDES)
            flags = (str(prefill.peer_port), "--kv-connector", "mooncake") if "mooncake" in name else ()
            fleet.routers[name] = stack.enter_context(router(prefill, decode, *flags))
        fleet.right = cache(lambda prompt: tokens_of(fleet.unguarded.complete(prompt, "right")))
        yield fleet


def router_of(fleet, name):
    return fleet.routers.get(name) or pytest.skip(f"the router cannot route {name} on this vLLM")


def send(url, path="completions", headers=None, **body):
    body = {"model": "tiny", "max_tokens": 8, "temperature": 0, "ignore_eos": True, **body}
    return http.post(f"{url}/v1/{path}", json=body, headers=headers)


def texts(response):
    """Returns each choice's text, of a stream too. No seal may be in what a client gets."""
    assert "kvguard" not in response.raise_for_status().text
    events = re.findall(r"^data: ({.*)", response.text, re.MULTILINE) or [response.text]
    found = {}
    for choice in (each for event in events for each in json.loads(event)["choices"]):
        text = choice.get("text") or (choice.get("message") or choice.get("delta") or {}).get("content") or ""
        found[choice["index"]] = found.get(choice["index"], "") + text
    return [found[index] for index in sorted(found)]


@pytest.mark.parametrize("name", PAIRS)
def test_completions_chats_and_streams_are_ok_and_give_the_unguarded_text(fleet, tally, name):
    bodies = [
        {"prompt": story(0)},
        {"prompt": story(1, 16), "stream": True},
        {"path": "chat/completions", "messages": [{"role": "user", "content": story(2)}]},
        {"path": "chat/completions", "messages": [{"role": "user", "content": story(3)}], "stream": True},
    ]
    for body in bodies:
        assert texts(send(router_of(fleet, name), **body)) == texts(send(fleet.unguarded.url, **body))
    tally.expect(len(bodies), "checks", check="verify", status="ok")
    tally.none("unverified", check="verify")
    tally.none("findings")


def test_the_start_up_line_names_each_connector_inside_a_multi_connector(fleet):
    for server in (fleet.pull_prefill, fleet.pull_decode):
        (line,) = (each for each in server.log.read_text().splitlines() if "kvguard: policy" in each)
        assert "loads from OffloadingConnector: compared with the digests in memory" in line
        assert "transfers of NixlPullConnector: sealed, through the router" in line


def test_a_store_beside_nixl_is_checked_too(fleet, tally):
    def is_loaded():
        fleet.pull_prefill.empty_prefix_cache()
        assert texts(send(fleet.routers["pull"], prompt=story(4))) == right
        return tally.count("checks", check="store_load", status="ok", worker="pull_prefill")

    right = texts(send(fleet.unguarded.url, prompt=story(4)))
    eventually(is_loaded)
    fleet.pull_prefill.call("spoil_host_tier", "finite")
    is_loaded()
    assert tally.incident()["store"] == "OffloadingConnector"


@pytest.mark.parametrize("value", FAULTS)
@pytest.mark.parametrize("name", PAIRS)
def test_a_fault_on_the_way_is_blamed_on_the_transit_and_gives_the_right_text(fleet, tally, name, value):
    url = router_of(fleet, name)
    (decode := getattr(fleet, f"{name}_decode")).complete(story(6), "remember")
    decode.call("take_foreign_block", decode.call("blocks_of", "remember")[0])
    decode.call("spoil_next_arrival", value)
    response = send(url, prompt=story(5), cache_salt=value)
    assert texts(response) == texts(send(fleet.unguarded.url, prompt=story(5)))
    found = tally.incident(check="verify")
    assert (found["kind"], found["blame"], found["action"]) == (FAULTS[value], "transit", "recompute")
    assert found["sender"]["worker"] == f"{name}_prefill"


def test_a_push_that_the_router_names_is_verified(fleet, tally):
    asked = fleet.push_prefill.complete(
        [1], "address", {"do_remote_decode": True, "transfer_id": "address"}, max_tokens=1
    )
    sender = asked.raise_for_status().json()["kv_transfer_params"]
    address = {name: sender[name] for name in ("remote_engine_id", "remote_host", "remote_port", "tp_size")}

    def push(name):
        named = {"transfer_id": (name := f"{name}-{uuid.uuid4()}")}
        params = address | named | {"do_remote_prefill": True, "remote_request_id": name}
        with ThreadPoolExecutor(1) as thread:
            thread.submit(
                fleet.push_prefill.complete,
                story(5),
                name,
                named | {"do_remote_decode": True},
                name,
                max_tokens=1,
            )
            return tokens_of(fleet.push_decode.complete(story(5), name, params, name))

    assert push("healthy") == push("nan-on-the-way") == push("finite-on-the-way") == fleet.right(story(5))
    tally.expect(1, "checks", check="verify", status="ok")
    tally.expect(2, "findings", check="verify", blame="transit")


def test_two_prompts_in_one_request_get_the_right_text_and_no_worker_is_blamed(fleet, tally):
    prompts = [story(1), story(1).replace("Quito", "Osaka").replace("kite", "flute")]
    response = send(fleet.routers["pull"], prompt=prompts, cache_salt="two")
    assert texts(response) == texts(send(fleet.unguarded.url, prompt=prompts))
    found = tally.incident(check="verify")
    assert (found["kind"], found["blame"], found["sender"]) == ("shared_transfer", "router", None)
    assert tally.count("link_findings") == tally.count("findings", kind="config_mismatch") == 0


@pytest.mark.parametrize("stream", [False, True])
def test_the_routers_client_learns_the_incident_of_its_failed_request(fleet, tally, stream):
    fleet.controls.write_text("policy: fail")
    try:
        eventually(lambda: fleet.collector.total("kvguard_policy", worker="pull_decode", policy="fail"))
        fleet.pull_decode.call("spoil_next_arrival", "nan")
        own = {"headers": {"X-Request-Id": "the-clients"}, "cache_salt": f"fail-{stream}", "stream": stream}
        response = send(fleet.routers["pull"], prompt=story(5), **own)
    finally:
        fleet.controls.write_text("")
        eventually(lambda: fleet.collector.total("kvguard_policy", worker="pull_decode", policy="recompute"))
    (reference,) = set(re.findall(r"kvguard failed this request.*?incident (kvg-\w+)", response.text))
    (found,) = eventually(lambda: fleet.collector.incidents(f"request_id={reference}"))
    assert (found["action"], len(found["other_request_ids"])) == ("fail", 1)
    listed = get(f"{fleet.collector.http}/?{urlencode({'search': response.text})}")
    (link,) = re.findall(r'class="own" href="(.*?)"', listed)
    page = http.get(f"{fleet.collector.http}/{link}", headers={"Accept": "text/html"}).text
    for words in (reference, "The request ended with an error", "pull_prefill"):
        assert words in page
    assert "vllm-router does in the place of" in get(f"{fleet.collector.http}/?search=the-clients")
