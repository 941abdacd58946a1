"""Real sidecars read this process's caches over NIXL."""

import socket
import stat
import subprocess
import tempfile
import threading
from contextlib import closing
from ipaddress import ip_network
from pathlib import Path

import psutil
import pytest
import torch
import zmq

from kvguard import KVPool, Seal, Sender, SidecarClient
from kvguard.events.keys import write_keys
from kvguard.sidecar.address import own_address
from kvguard.sidecar.options import Options
from kvguard.sidecar.seal_exchange import SealFetcher
from tests.agents.transfers import shard, table
from tests.caches import DIMS, Paged, bits, request
from tests.servers import (
    KVGUARD,
    LOOPBACK,
    ONE_SIDED,
    collector_at,
    eventually,
    frozen,
    sidecar_with,
    turning_away,
)

TOKENS = 150
# A block is 32 KiB, so a request is read in pieces of three blocks, and the ranges are cut across them.
SMALL = ["--staging", f"{100 * Options().threads}KiB", "--read-timeout", 60]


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
        self.verdict = self.receiver.received(name, self.target.blocks, TOKENS, tickets, **options)

    def outcome(self, check="verify"):
        before = self.before[check]
        (new,) = eventually(lambda: self.decode.outcomes(check, worker=self.worker).items() - before.items())
        self.before[check] = {**before, new[0]: new[1]}
        assert new[1] == before.get(new[0], 0) + 1
        return new[0]

    def incident(self, name):
        assert (self.outcome(), self.verdict.result().status) == ("corrupt", "corrupt")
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


def test_blocks_that_are_reused_are_never_an_alarm_nor_ok(pair):
    ticket = pair.offer()
    with frozen(pair.decode.process):
        pair.receive("reused", ticket)
        pair.receiver.recycled(torch.tensor(pair.target.blocks[4:5]))
        pair.target.put(torch.nan, layer=0, token=70)
    assert pair.outcome() == "blocks_reused"


def test_damage_is_found_beside_a_block_that_was_reused(pair):
    ticket = pair.offer()
    with frozen(pair.decode.process):
        pair.target.flip(layer=2, token=100)
        pair.receive("beside", ticket)
        pair.receiver.recycled(pair.target.blocks[:1])
        pair.target.put(torch.nan, layer=0, token=3)
    assert pair.incident("beside")["bad_blocks"] == [pair.target.blocks[6]]


def test_a_state_is_checked_as_it_arrived_although_decoding_has_moved_it_on(both, attach):
    (_, prefill, decode), states = (
        both,
        [torch.randn(4, 8, 64).index_fill(0, torch.tensor([1, 2]), 1) for _ in "ab"],
    )
    pools = (KVPool.from_tensors({"ssm": own}, "block head dim", state=True, lazy=True) for own in states)
    sender, receiver = map(attach, pools, (prefill, decode))
    ticket = sender.offered("r", [1], 40)
    for status in ("ok", "corrupt"):
        with frozen(decode.process):
            verdict = receiver.received("r", [2], 40, [ticket])
            states[1][2] = 2 if status == "ok" else 1
        assert verdict.result(60).status == status


def test_a_cache_full_of_nan_has_every_block_named(both, attach):
    cache = torch.full((4, 600, 2, 8), torch.nan)
    client = attach(KVPool.from_tensors(list(cache), "block token dim", lazy=True), both[2])
    assert sorted(client.received("r", range(600), 1200).result(60).bad_blocks) == list(range(600))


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


def test_a_block_that_the_pool_lacks_is_an_error_and_the_next_call_is_checked(pair):
    for block in (10**6, -2):
        with pytest.raises(ValueError, match="block"):
            pair.receiver.received("r", [block], 1)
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


def test_a_read_past_the_budget_is_refused_at_once_and_a_smaller_one_is_made(stack, attach):
    """The block table repeats one block, and so names more bytes than any sidecar reads in its time."""
    pool = KVPool.from_tensors([torch.zeros(1, 16, 1 << 18)], "block token dim", lazy=True)
    client = attach(pool, stack.enter_context(sidecar_with()))
    reasons = [client.received("r", [0] * blocks, 16 * blocks).result(60).reason for blocks in (100_000, 1)]
    assert reasons == ["over_budget", "no_seal"]


def test_a_limit_on_the_budget_and_a_seal_that_never_comes(attach):
    cache = Paged(request(), [0, 1, 2])
    with sidecar_with("--bytes-per-second", "100", "--seal-timeout", 0.5) as sidecar:
        client = attach(cache.pool, sidecar)
        for _ in range(2):
            client.received("r", cache.blocks, 40, [client.ticket()])
        eventually(lambda: sidecar.outcomes("verify") == {"no_seal": 1, "over_budget": 1})


def test_a_worker_that_cannot_be_checked_is_told_why(attach, caplog):
    for flags, variables, words in [
        (["--staging", "8KiB"], ONE_SIDED, "--staging"),
        ([], LOOPBACK, "--allow-tcp"),
    ]:
        with sidecar_with(*flags, variables=variables) as sidecar:
            client = attach(Paged(request(), [0, 1, 2]).pool, sidecar, is_welcome=False)
            eventually(lambda words=words: words in caplog.text)
            assert client.received("r", [0, 1, 2], 40).result(60).reason == "peer_lost"
            assert not sidecar.is_ready()


def test_only_the_sidecars_user_can_open_its_sockets_and_both_sides_derive_them(stack, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", folder := stack.enter_context(tempfile.TemporaryDirectory()))
    sidecar = stack.enter_context(sidecar_with("--notices", "", variables=ONE_SIDED | {"TMPDIR": folder}))
    cache = Paged(request(), [0, 1, 2])
    for address in ([], ["tcp://127.0.0.1:9743"]):
        client = stack.enter_context(closing(SidecarClient(cache.pool, *address)))
        eventually(lambda client=client: client.has_met_sidecar)
    own = Path(sidecar.notices).parent
    assert sorted(stat.S_IMODE(each.stat().st_mode) for each in (own, *own.iterdir())) == [
        0o600,
        0o600,
        0o700,
    ]
    addresses = (each.address for own in psutil.net_if_addrs().values() for each in own)
    assert own_address() in addresses
    second = [*KVGUARD, "sidecar", "--notices", sidecar.notices, "--seals", "127.0.0.1:0"]
    assert "another sidecar is there" in subprocess.run(second, capture_output=True, text=True).stderr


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
        ("--notices", "10.0.0.1:9743", "on its worker's host"),
    ],
)
def test_a_bad_flag_is_named(flag, value, cause):
    ended = subprocess.run(
        [*KVGUARD, "sidecar", "--seals", "127.0.0.1:0", flag, value],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (ended.returncode, cause in ended.stderr) == (2, True)
