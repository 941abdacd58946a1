"""Envelopes over real sockets, for peers whose router carries none."""

import time
from contextlib import closing

import pytest

from kvguard.events.keys import write_keys
from kvguard.integrations.common import side_channel
from kvguard.integrations.common.request import SealAddress
from kvguard.integrations.common.side_channel import SealClient, SealServer, open_seal_server
from kvguard.sidecar import seal_exchange
from tests.servers import free_port


def envelope(text):
    return {"seals": [{"heads": [0, 1], "seal": text}]}


def fetched(client, server, transfer_id, prompt=(1, 2)):
    future, _ = client.fetch(SealAddress(server.endpoint, transfer_id), prompt)
    return [each.seal for each in future.result(60).seals]


@pytest.fixture
def server():
    with closing(SealServer("tcp://127.0.0.1:0", "")) as own:
        yield own


def test_a_receiver_gets_the_latest_envelope_of_its_own_prompt_and_of_no_other(server):
    for prompt, text in (([1, 2], "old"), ([1, 2], "new"), ([3], "another prompt")):
        server.publish("a\n\udc80", prompt, envelope(text))
    client = SealClient("")
    assert fetched(client, server, "a\n\udc80") == ["new"]
    assert fetched(client, server, "a\n\udc80", [1, 2, 7]) == ["new"]  # as with recurrent state
    refusal = client.fetch(SealAddress(server.endpoint, "a\n\udc80"), [9])[0].result(60)
    assert (refusal.seals, refusal.of_other_prompt) == ((), True)
    assert fetched(client, server, "b") == []


def test_an_envelope_expires_although_no_other_is_published(server, monkeypatch):
    server.publish("a", [1, 2], envelope("sealed"))
    monkeypatch.setattr(seal_exchange, "KEEP_SECONDS", -1)
    assert fetched(SealClient(""), server, "a") == []


def test_the_oldest_envelopes_go_past_the_limit(server, monkeypatch):
    monkeypatch.setattr(seal_exchange, "MAX_BYTES", 1 << 16)
    for number in range(100):
        server.publish(str(number), [1, 2], envelope("x" * 1000))
    assert [len(fetched(SealClient(""), server, each)) for each in ("0", "99")] == [0, 1]


@pytest.mark.parametrize(("keys", "seals"), [("ours", ["sealed"]), ("theirs", []), (None, [])])
def test_only_a_receiver_with_the_key_is_answered(tmp_path, keys, seals):
    files = {name: str(write_keys(tmp_path / name)[1]) for name in ("ours", "theirs")}
    with closing(SealServer("tcp://127.0.0.1:0", files["ours"])) as server:
        server.publish("a", [1, 2], envelope("sealed"))
        assert fetched(SealClient(files.get(keys, "")), server, "a") == seals


def test_a_sender_with_no_side_channel_is_not_waited_for_until_it_has_one(monkeypatch):
    monkeypatch.setattr(side_channel, "ANSWER_SECONDS", 1)
    client, address = SealClient(""), SealAddress(f"tcp://127.0.0.1:{free_port()}", "a")
    client.connect(address.endpoint)
    assert client.fetch(address, [1, 2])[0].result(60).seals == ()
    assert client.fetch(address, [1, 2])[1] < time.monotonic()
    with closing(SealServer(address.endpoint, "")) as server:
        server.publish("a", [1, 2], envelope("sealed"))
        assert any(fetched(client, server, "a") for _ in range(30))
        assert client.fetch(address, [1, 2])[1] > time.monotonic() - 0.5


def test_a_port_that_is_taken_stops_no_server(server, caplog):
    assert open_seal_server(server.endpoint, "") is None
    assert "Change seal_port_offset" in caplog.text
