"""Real sidecars read this process's caches over NIXL."""

import socket
import subprocess
import sys
import threading
import time
from contextlib import closing
from ipaddress import ip_network

import pytest
import torch
import zmq

from kvguard import KVPool, Seal, Sender, SidecarClient
from kvguard.events.keys import write_keys
from kvguard.sidecar.seal_exchange import SealFetcher
from tests.agents.transfers import shard, table
from tests.caches import DIMS, Paged, bits, request
from tests.servers import KVGUARD, LOOPBACK, collector_at, eventually, frozen, sidecar_with, turning_away

TOKENS = 150
# A block is 32 KiB, so a request is read in pieces of three blocks, and the ranges are cut across them.
SMALL = ["--staging", "400KiB", "--seal-timeout", 60, "--read-timeout", 60]


@pytest.fixture(scope="module")
def both():
    with collector_at() as central:
        flags = *SMALL, "--collector", central.events
        with sidecar_with(*flags) as prefill, sidecar_with(*flags, "--scan-released") as decode:
            yield central, prefill, decode


class Pair:
    def __init__(self, both, attach, order=DIMS, block_size=16):
        (self.central, self.prefill, self.decode), kv = both, request(TOKENS)
        self.source = Paged(kv, table(TOKENS), lazy=True)
        self.target = Paged(kv, table(TOKENS, block_size, 2), block_size, order, lazy=True)
        self.sender = attach(self.source.pool, self.prefill, "prefill")
        self.receiver = attach(self.target.pool, self.decode, "decode")
        self.worker = attach.worker  # the sidecars also have earlier tests' counts
        self.before = {"verify": {}, "recycle": {}}

    def offer(self, **options):
        return self.sender.offered("sent", self.source.blocks, TOKENS, **options)

    def receive(self, name, *tickets, **options):
        self.receiver.received(name, self.target.blocks, TOKENS, tickets, **options)

    def outcome(self, check="verify"):
        before = self.before[check]
        (new,) = eventually(lambda: self.decode.outcomes(check, worker=self.worker).items() - before.items())
        self.before[check] = {**before, new[0]: new[1]}
        assert new[1] == before.get(new[0], 0) + 1
        return new[0]

    def incident(self, name):
        assert self.outcome() == "corrupt"
        (own,) = eventually(lambda: self.central.incidents(f"request_id={name}"))
        return own


@pytest.fixture
def pair(both, attach):
    return Pair(both, attach)


@pytest.mark.parametrize(
    ("order", "block_size"), [(DIMS, 16), ("block head token kv dim", 24), ("head kv block dim token", 8)]
)
def test_a_healthy_transfer_is_ok_while_decoding_fills_its_last_block(both, attach, order, block_size):
    pair, done = Pair(both, attach, order, block_size), threading.Event()
    before = {name: bits(layer).clone() for name, layer in pair.source.tensors.items()}

    def decode():
        while not done.wait(0.001):
            pair.target.row(1, TOKENS).normal_()

    (thread := threading.Thread(target=decode)).start()
    pair.receive("healthy", pair.offer(token_ids=range(TOKENS)), token_ids=range(TOKENS))
    outcome = pair.outcome()
    done.set()
    thread.join()
    assert outcome == "ok"
    assert all(torch.equal(bits(pair.source.tensors[name]), own) for name, own in before.items())
    assert not hasattr(pair.source.pool, "_backend"), "the worker loads no kernel"


def test_a_sidecars_seal_is_the_one_that_the_worker_would_make(pair):
    pair.source.put(torch.nan, layer=3, token=20)
    pair.source.put(torch.inf, layer=1, token=140, head=2)
    peers, seals = SealFetcher([ip_network("127.0.0.1")], 60, None), []
    peers.fetch(peers.parse_tickets([pair.offer()]), seals.extend)
    eventually(lambda: peers.poll(peers.sockets) or seals)
    peers.close()
    theirs, ours = Seal.from_bytes(seals[0]), Sender(pair.source.pool).seal("", pair.source.blocks, TOKENS)
    assert (theirs._digests, theirs._manifest.groups) == (ours._digests, ours._manifest.groups)


def test_each_fault_has_its_blame_and_its_place(pair):
    pair.target.flip(layer=2, token=100, head=3)
    pair.receive("flipped", ticket := pair.offer())
    found = pair.incident("flipped")
    assert (found["kind"], found["blame"], found["layer"]) == ("digest_mismatch", "transit", "layers.2")
    assert (found["bad_blocks"], found["sender"]["role"]) == ([pair.target.blocks[6]], "prefill")
    eventually(lambda: pair.prefill.outcomes("source_recheck").get("ok"))

    pair.target.flip(layer=2, token=100, head=3)
    pair.target.put(torch.nan, layer=1, token=149)
    pair.receive("nan-on-the-way", ticket)
    found = pair.incident("nan-on-the-way")
    assert (found["kind"], found["blame"], found["token"]) == ("non_finite", "transit", 149)
    assert found["places"] == [{"layer": "layers.1", "block": pair.target.blocks[9], "nan": 1, "inf": 0}]

    pair.source.put(torch.nan, layer=1, token=149)
    pair.receive("nan-at-source", pair.offer())
    assert pair.incident("nan-at-source")["blame"] == "sender"
    assert pair.decode.incidents("request_id=nan-at-source"), "it is in the sidecar's own list too"

    pair.receive("other-prompt", pair.offer(token_ids=[1] * TOKENS), token_ids=[2] * TOKENS)
    assert pair.incident("other-prompt")["differs"] == "token_ids"


def test_a_source_that_changed_after_its_seal_is_not_blamed_on_the_network(pair):
    pair.receive("before", ticket := pair.offer())
    assert pair.outcome() == "ok"
    for cache in (pair.source, pair.target):
        cache.flip(layer=0, token=3)
    pair.receive("changed-on-offer", ticket)
    (found,) = eventually(lambda: pair.central.incidents("request_id=changed-on-offer&blame=sender"))
    assert found["first_blame"] == "transit"


def test_unlike_ranks_and_a_local_prefix(both, attach):
    pair, kv = Pair(both, attach), request(TOKENS)
    halves = [shard(kv, heads) for heads in (slice(0, 2), slice(2, 4))]
    tickets = [attach(each.pool, pair.prefill, "halves").offered("r", each.blocks, TOKENS) for each in halves]
    pair.target.flip(layer=0, token=5)
    pair.receive("r", *tickets, start_token=32)
    assert pair.outcome() == "ok"
    pair.receive("r", tickets[0], start_token=32)
    assert pair.outcome() == "part_not_sealed"


@pytest.mark.parametrize("notice", ["in time", "late", "lost"])
def test_blocks_that_are_reused_are_never_an_alarm_nor_ok(pair, monkeypatch, notice):
    """A late notice is still on its way when the sidecar has read the new owner's bytes."""
    pair.receive("first", ticket := pair.offer())
    assert pair.outcome() == "ok"
    send = pair.receiver._sender._try_send

    def delayed(data):
        if b"recycled" in data and notice != "in time":
            time.sleep(2)
        return (b"recycled" in data and notice == "lost") or send(data)

    with frozen(pair.decode.process):
        pair.receive("reused", ticket)
        monkeypatch.setattr(pair.receiver._sender, "_try_send", delayed)
        pair.receiver.recycled(torch.tensor(pair.target.blocks[4:5]))
        pair.target.put(torch.nan, layer=0, token=70)
    assert pair.outcome() == ("notice_lost" if notice == "lost" else "blocks_reused")


def test_a_source_that_is_reused_before_its_seal_leaves_the_receiver_unverified(pair):
    with frozen(pair.prefill.process):
        ticket = pair.offer()
        pair.sender.recycled(pair.source.blocks)
        pair.source.flip(layer=0, token=0)
    pair.receive("r", ticket)
    assert pair.outcome() == "sender_unverified"
    eventually(lambda: pair.prefill.outcomes("seal").get("blocks_reused"))


@pytest.mark.parametrize("ticket", ["nonsense", "tcp://localhost:1/a", "tcp://127.0.0.2:1/a", "ipc:///a/b"])
def test_a_made_up_ticket_is_followed_nowhere(pair, ticket):
    pair.receive("r", ticket)
    assert pair.outcome() == "bad_seal"


def test_tickets_to_more_peers_than_there_are_sockets_leave_the_sidecar_running(stack, attach):
    deaf = [stack.enter_context(socket.socket()) for _ in range(700)]
    tickets = [f"tcp://127.0.0.1:{each.bind(('127.0.0.1', 0)) or each.getsockname()[1]}/a" for each in deaf]
    with sidecar_with("--seal-timeout", 2) as sidecar:
        client = attach(Paged(request(), [0, 1, 2]).pool, sidecar)
        for number in range(220):
            client.received("r", [0, 1, 2], 40, tickets[number % 11 :: 11])
        eventually(lambda: sidecar.outcomes("verify") == {"no_seal": 220})


def test_released_blocks_are_scanned_if_that_is_asked_for(pair):
    pair.receiver.released("full", pair.target.blocks[:-1])
    assert pair.outcome("recycle") == "ok"
    pair.receiver.released("stale-tail", pair.target.blocks)
    assert pair.outcome("recycle") == "corrupt"
    assert eventually(lambda: pair.central.incidents("request_id=stale-tail"))[0]["kind"] == "stale_block"


def test_a_notice_that_does_not_fit_is_refused_and_the_next_is_checked(pair):
    for block in (10**6, -1):
        pair.receiver.received("r", [block], 1)
        assert pair.outcome() == "notice_lost"
    assert pair.decode.total("kvguard_collector_refused_messages_total", reason="malformed") == 2
    pair.receive("r", pair.offer())
    assert pair.outcome() == "ok"


def test_scales_are_read_for_each_notice_and_keys_are_compared(both, attach):
    (_, prefill, decode), cache, scale = both, Paged(request(), [0, 1, 2], lazy=True), torch.tensor(1.0)
    sender = attach(cache.pool, prefill, "prefill", kv_scales={"layers.0": 1.0})
    receiver = attach(cache.pool, decode, "decode", kv_scales={"layers.0": scale})
    scale.fill_(0.5)
    receiver.received("scales", cache.blocks, 40, [sender.offered("r", cache.blocks, 40)])
    assert eventually(lambda: decode.incidents("request_id=scales"), 20)[0]["differs"] == "kv_scales"
    scale.fill_(1)
    ticket = sender.offered("r", cache.blocks, 40, extra_keys=["a"])
    receiver.received("keys", cache.blocks, 40, [ticket], extra_keys=["b"])
    assert eventually(lambda: decode.incidents("request_id=keys"))[0]["differs"] == "extra_keys"


def patched_sidecar(monkeypatch, change):
    program = f"import kvguard.sidecar.dispatcher as d, kvguard.cli as cli; {change}; cli.main()"
    monkeypatch.setattr("tests.servers.KVGUARD", [sys.executable, "-c", program])
    return sidecar_with(*SMALL)


def test_a_dismissed_worker_has_no_more_heartbeats(attach, monkeypatch):
    cache = Paged(request(), [0, 1, 2])
    with patched_sidecar(monkeypatch, "d.FORGET_SECONDS = 5") as sidecar:
        (client := attach(cache.pool, sidecar)).offered("r", cache.blocks, 40)
        eventually(lambda: sidecar.outcomes("seal") and sidecar.total("kvguard_agent_up"))
        client.close()
        eventually(lambda: not sidecar.total("kvguard_agent_up"), 30)


def test_a_failure_on_either_side_is_no_malformed_message_and_ends_no_thread(attach, monkeypatch, caplog):
    cache = Paged(request(), [0, 1, 2])
    with patched_sidecar(monkeypatch, "d.Dispatcher._received = lambda *_: int('x')") as sidecar:
        client = attach(cache.pool, sidecar)
        with monkeypatch.context() as patch:
            patch.setattr(client._sender, "_heartbeat", lambda *_: 1 / 0)
            eventually(lambda: "failed to send a notice" in caplog.text, 20)
        client.received("r", cache.blocks, 40)
        client.offered("r", cache.blocks, 40)
        eventually(lambda: sidecar.outcomes("seal") == {"ok": 1})
        assert not sidecar.total("kvguard_collector_refused_messages_total")


def test_work_past_the_budget_and_a_seal_that_never_comes(attach):
    cache = Paged(request(), [0, 1, 2])
    with sidecar_with("--bytes-per-second", "100", "--seal-timeout", 0.5) as sidecar:
        client = attach(cache.pool, sidecar)
        for _ in range(2):
            client.received("r", cache.blocks, 40, [client.ticket()])
        eventually(lambda: sidecar.outcomes("verify") == {"no_seal": 1, "over_budget": 1})


def test_notices_that_found_no_room_are_counted_when_a_sidecar_comes(stack, tmp_path, monkeypatch):
    monkeypatch.setattr("kvguard.sidecar.client.MAX_QUEUED_NOTICES", 8)
    cache, endpoint = Paged(request(), [0, 1, 2]), f"ipc://@{tmp_path.name}{id(stack)}"
    stack.callback((client := SidecarClient(cache.pool, endpoint)).close)
    for _ in range(100):
        client.offered("r", cache.blocks, 40)
    with sidecar_with("--notices", endpoint) as sidecar:
        eventually(lambda: sidecar.outcomes("seal") == {"notice_lost": 92, "ok": 8})
        client.offered("r", cache.blocks, 40)
        eventually(lambda: sidecar.outcomes("seal") == {"notice_lost": 92, "ok": 9})


def test_a_worker_that_cannot_be_checked_is_told_why(attach, caplog):
    with sidecar_with("--staging", "8KiB") as sidecar:
        attach(Paged(request(), [0, 1, 2]).pool, sidecar).received("r", [0, 1, 2], 40)
        eventually(
            lambda: "--staging" in caplog.text and sidecar.outcomes("verify") == {"transfer_failed": 1}
        )
        assert not sidecar.is_ready()
    with sidecar_with("--read-timeout", 60, variables=LOOPBACK) as sidecar:
        client = attach(Paged(request(), [0, 1, 2]).pool, sidecar)
        eventually(lambda: "--allow-tcp" in caplog.text)
        client.offered("r", [0, 1, 2], 40)
        assert eventually(lambda: sidecar.outcomes("seal")).keys() <= {"peer_lost", "transfer_failed"}
    with pytest.raises(ValueError, match="name it in not_covered"):
        SidecarClient(KVPool.from_tensors({"a": torch.zeros(2, 1, 8)}, "block token dim", state=True))


def test_with_keys_only_a_sidecar_that_has_them_gets_seals(attach, tmp_path):
    collector_key, agent_key = write_keys(tmp_path)
    cache = Paged(request(), [0, 1, 2])
    with (
        collector_at("tcp://127.0.0.1:0", "--key-file", collector_key) as central,
        sidecar_with("--key-file", agent_key, "--collector", central.events, *SMALL) as keyed,
        sidecar_with("--seal-timeout", 2) as other,
    ):
        ticket = (client := attach(cache.pool, keyed)).offered("r", cache.blocks, 40)
        for each in (client, attach(cache.pool, other)):
            each.received("r", cache.blocks, 40, [ticket])
        eventually(lambda: central.total("kvguard_checks_total", check="verify", status="ok"))
        eventually(lambda: other.outcomes("verify") == {"no_seal": 1})


def test_a_sidecar_that_was_turned_away_asks_again_once_the_keys_agree():
    with closing(SealFetcher([ip_network("127.0.0.1")], 60, None)) as peers:
        with turning_away() as endpoint:
            peers.fetch(peers.parse_tickets([f"{endpoint}/key"]), list)
            peers.poll([])
        with zmq.Context() as context, context.socket(zmq.ROUTER) as sender:
            sender.bind(endpoint)
            eventually(lambda: peers.poll([]) or sender.poll(0))
            assert sender.recv_multipart()[1] == b"?key"


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--staging", "lots", "is not a size"),
        ("--peers", "pods", "--peers"),
        ("--seals", "pod:1", "IP:PORT"),
    ],
)
def test_a_bad_flag_is_named(flag, value, cause):
    ended = subprocess.run([*KVGUARD, "sidecar", flag, value], capture_output=True, text=True, timeout=120)
    assert (ended.returncode, cause in ended.stderr) == (2, True)
