import pytest
import torch

from kvguard import Identity, KVPool, Receiver, Sender
from tests.agents.transfers import outcome, pair, seal, shard, verify
from tests.caches import DIMS, DTYPES, Paged, bits, request

OK = ("ok", None, [])


@pytest.mark.parametrize("format", DTYPES)
def test_a_healthy_transfer_is_ok_and_says_what_was_read(format):
    source, target = pair(format=format)
    verdict = verify(target, [seal(source)])
    assert outcome(verdict) == OK
    assert (verdict.scanned_bytes, verdict.unscanned_bytes) == (
        4 * 2 * 40 * 4 * 32 * DTYPES[format].itemsize,
        0,
    )


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_nan_at_the_source_is_blamed_on_the_sender(value):
    source, target = pair()
    for side in (source, target):
        side.put(value, layer=2, token=20, head=3)
    sealed = seal(source, identity=Identity(worker="prefill-3"))
    verdict = verify(target, [sealed])
    assert (sealed.status, *outcome(verdict)) == ("corrupt", "corrupt", "sender", [2])
    assert (verdict.kind, verdict.layer, verdict.token, verdict.head) == ("non_finite", "layers.2", 20, 3)
    assert (verdict.sender.worker, verdict.seal_ids) == ("prefill-3", [sealed.id])


def test_nan_on_the_way_is_blamed_on_transit():
    source, target = pair()
    target.put(torch.nan, layer=1, token=39)
    verdict = verify(target, [seal(source)])
    assert (*outcome(verdict), verdict.kind, verdict.token) == ("corrupt", "transit", [5], "non_finite", 39)


def test_a_flipped_bit_is_placed_by_range_head_and_layer():
    source, target = pair()
    target.flip(layer=3, token=17, head=2, kv=1)
    verdict = verify(target, [seal(source)])
    assert outcome(verdict) == ("corrupt", "transit", [2])
    assert (verdict.kind, verdict.layer, verdict.token, verdict.head) == (
        "digest_mismatch",
        "layers.3",
        16,
        2,
    )


def test_swapped_blocks_are_both_bad():
    source, target = pair()
    target.blocks = [2, 1, 5]
    assert outcome(verify(target, [seal(source)])) == ("corrupt", "transit", [2, 1])


@pytest.mark.parametrize(("block_size", "places"), [(4, [4, 5, 6, 7]), (48, [0]), (24, [0, 1])])
def test_bad_blocks_are_all_those_of_a_bad_range(block_size, places):
    kv = request()
    target = shard(kv, block_size=block_size)
    sealed = seal(shard(kv))
    assert outcome(verify(target, [sealed])) == OK
    target.flip(layer=0, token=17)
    assert verify(target, [sealed]).bad_blocks == [target.blocks[place] for place in places]


def test_a_long_request_is_placed_finely_at_its_end_and_coarsely_before():
    kv = request(tokens=9000, layers=1, heads=1, dim=4)
    sealed = seal(shard(kv))
    for token, count in [(8990, 1), (5000, 1), (10, 16)]:
        target = shard(kv)
        target.flip(layer=0, token=token)
        bad = verify(target, [sealed]).bad_blocks
        assert (len(bad), target.blocks[token // 16] in bad) == (count, True)


@pytest.mark.parametrize("seals", [[], None])
def test_with_no_seal_nothing_is_ok_and_nobody_is_blamed(seals):
    _, target = pair()
    assert outcome(verify(target, seals)) == ("unverified", "no_seal", [])
    target.put(torch.nan, layer=0, token=0)
    assert outcome(verify(target, seals)) == ("corrupt", "unknown", [1])


@pytest.mark.parametrize("tokens", [32, 39])
def test_fewer_tokens_than_were_sealed_are_unverified_and_still_compared(tokens):
    kv = request(tokens=48)
    sealed = seal(shard({name: values[:, :40] for name, values in kv.items()}))
    target = shard(kv)
    assert outcome(verify(target, [sealed], tokens)) == ("unverified", "tokens_not_sealed", [])
    target.flip(layer=0, token=3)
    target.put(torch.nan, layer=1, token=tokens - 1)
    assert verify(target, [sealed], tokens).bad_blocks == [
        target.blocks[0],
        target.blocks[(tokens - 1) // 16],
    ]


def test_nothing_to_check_is_not_ok():
    source, target = pair()
    assert outcome(verify(target, [seal(source)], start_token=40)) == ("unverified", "empty", [])
    assert Sender(source.pool).seal("r", [], 0).status == "unverified"


class TestPrefix:
    def test_the_receivers_own_prefix_is_not_judged(self):
        source, target = pair()
        target.flip(layer=0, token=3)
        target.put(torch.nan, layer=1, token=15)
        assert outcome(verify(target, [seal(source)], start_token=16)) == OK

    def test_a_prefix_that_ends_inside_a_range_is_not_judged_either(self):
        source, target = pair()
        assert outcome(verify(target, [seal(source)], start_token=20)) == OK
        target.put(torch.nan, layer=1, token=19)
        assert outcome(verify(target, [seal(source)], start_token=20)) == OK

    def test_faults_after_the_prefix_are_still_found(self):
        source, target = pair()
        target.put(torch.nan, layer=1, token=17)
        target.put(torch.nan, layer=1, token=22)
        target.flip(layer=0, token=35)
        verdict = verify(target, [seal(source)], start_token=20)
        assert (*outcome(verdict), verdict.token) == ("corrupt", "transit", [2, 5], 22)

    def test_the_senders_nan_in_a_prefix_that_was_not_sent_is_no_alarm(self):
        source, target = pair()
        source.put(torch.nan, layer=0, token=2)
        assert outcome(verify(target, [seal(source)], start_token=16)) == OK
        target.flip(layer=0, token=20)
        assert verify(target, [seal(source)], start_token=16).blame == "transit"


class TestShards:
    kv = request()
    halves = (slice(0, 2), slice(2, 4))

    def test_two_ranks_send_to_one(self):
        seals = [
            seal(shard(self.kv, heads), identity=Identity(tp_rank=i)) for i, heads in enumerate(self.halves)
        ]
        target = shard(self.kv)
        assert outcome(verify(target, seals)) == OK
        assert outcome(verify(target, seals[:1])) == ("unverified", "part_not_sealed", [])
        target.flip(layer=1, token=0, head=3)
        verdict = verify(target, seals)
        assert (verdict.blame, verdict.head, verdict.sender.tp_rank) == ("transit", 3, 1)

    def test_one_rank_sends_to_two_and_its_nan_reaches_one(self):
        source, targets = shard(self.kv), [shard(self.kv, heads) for heads in self.halves]
        source.put(torch.nan, layer=1, token=5, head=0)
        targets[0].put(torch.nan, layer=1, token=5, head=0)
        assert [verify(target, [seal(source)]).blame for target in targets] == ["sender", None]
        targets[1].put(torch.nan, layer=1, token=5, head=0)
        assert verify(targets[1], [seal(source)]).blame == "transit"
        source.put(torch.nan, layer=1, token=5, head=2)
        assert verify(targets[1], [seal(source)]).blame == "sender"

    def test_two_stages_send_to_one(self):
        seals = [seal(shard(self.kv, layers=layers)) for layers in ([0], [1, 2, 3])]
        target = shard(self.kv)
        assert outcome(verify(target, seals)) == OK
        assert "layers.0" in verify(target, seals[1:]).detail
        target.put(torch.nan, layer=0, token=0)
        assert [verify(target, each).blame for each in (seals, seals[1:])] == ["transit", "unknown"]

    def test_one_stage_sends_to_two(self):
        seals, target = [seal(shard(self.kv))], shard(self.kv, layers=[2, 3])
        assert [outcome(verify(target, seals, start_token=start)) for start in (0, 16)] == [OK, OK]
        target.flip(layer=3, token=0)
        verdict = verify(target, seals)
        assert (*outcome(verdict), verdict.layer) == ("corrupt", "transit", target.blocks, "layers.3")
        assert outcome(verify(target, seals, start_token=16)) == ("unverified", "prefix_differs", [])

    def test_any_replica_may_be_the_one_that_sent(self):
        replicas, target = [shard(self.kv), shard(self.kv)], shard(self.kv)
        replicas[0].flip(layer=0, token=0)
        seals = [seal(replica) for replica in replicas]
        assert outcome(verify(target, seals)) == OK
        target.flip(layer=0, token=20)
        assert outcome(verify(target, seals)) == ("corrupt", "transit", [target.blocks[1]])


class TestMeaning:
    @pytest.mark.parametrize(
        ("name", "there", "here"),
        [
            ("model", "org/a", "org/b"),
            ("kv_scales", {"layers.1": (1.0, 0.5)}, {"layers.1": (1.0, 0.25)}),
            ("token_ids", [*range(39), 0], list(range(41))),
        ],
    )
    def test_a_difference_is_named_and_what_either_side_left_out_is_not_compared(self, name, there, here):
        source, target = pair()
        verdict = verify(target, [seal(source, **{name: there})], **{name: here})
        assert (*outcome(verdict), verdict.differs) == ("corrupt", "config", [1, 2, 5], name)
        assert outcome(verify(target, [seal(source, **{name: here})], **{name: here})) == OK
        assert outcome(verify(target, [seal(source, **{name: there})])) == OK
        assert outcome(verify(target, [seal(source)], **{name: here})) == OK

    def test_scales_are_read_anew_for_every_check(self):
        (source, target), scale = pair(), torch.tensor(1.0)
        sealed, receiver = (
            seal(source, kv_scales={"layers.0": 1}),
            Receiver(target.pool, kv_scales={"layers.0": scale}),
        )
        assert receiver.verify("r", target.blocks, 40, [sealed]).status == "ok"
        scale.fill_(0.5)
        assert "1 on the sender and 0.5 here" in receiver.verify("r", target.blocks, 40, [sealed]).detail

    def test_the_same_bytes_in_another_format_are_a_mismatch(self):
        kv = request(format="fp8_e4m3")
        other = {name: bits(values).view(torch.float8_e4m3fnuz) for name, values in kv.items()}
        verdict = verify(shard(other), [seal(shard(kv))])
        assert (verdict.blame, verdict.differs, verdict.layer) == ("config", "format", "layers.0")

    def test_another_head_size_is_a_mismatch(self):
        assert verify(shard(request(dim=16)), [seal(shard(request()))]).differs == "geometry"

    def test_k_and_v_in_one_row_cannot_be_compared_with_k_and_v_apart(self):
        source, _ = pair()
        joined = {name: torch.cat(tuple(tensor), -1) for name, tensor in source.tensors.items()}
        receiver = Receiver(KVPool.from_tensors(joined, "block token head dim"))
        assert receiver.verify("r", source.blocks, 40, [seal(source)]).reason == "incomparable"


class TestOpaque:
    kv = request(tokens=32)

    def test_opaque_bytes_are_digested_and_said_not_to_be_scanned(self):
        sealed, target = seal(shard(self.kv, format="opaque")), shard(self.kv, format="opaque")
        verdict = verify(target, [sealed])
        assert (sealed.status, sealed.reason) == ("unverified", "opaque")
        assert (verdict.status, verdict.scanned_bytes, len(verdict.unscanned)) == ("ok", 0, 4)
        target.flip(layer=0, token=0)
        assert verify(target, [sealed]).blame == "transit"

    @pytest.mark.parametrize("options", [{}, {"format": "opaque", "block_size": 8}])
    def test_they_compare_with_nothing_else(self, options):
        assert (
            verify(shard(self.kv, **options), [seal(shard(self.kv, format="opaque"))]).reason
            == "incomparable"
        )


@pytest.mark.parametrize(
    ("policy", "action"), [("observe", "continue"), ("Recompute", "recompute"), ("fail", "fail")]
)
def test_a_policy_acts_on_the_corrupt_request_alone(monkeypatch, policy, action):
    monkeypatch.setenv("KVGUARD_POLICY", policy)
    kv = request(tokens=48)
    source, target = Paged(kv, [0, 1, 2]), Paged(kv, [0, 1, 2])
    target.flip(layer=0, token=0)
    before = [bits(tensor).clone() for tensor in target.tensors.values()]
    sender, receiver = Sender(source.pool), Receiver(target.pool)
    seals = [[sender.seal("a", [0], 16)], [sender.seal("b", [1], 16)], []]
    actions = [receiver.verify("r", [block], 16, each).action for block, each in enumerate(seals)]
    assert actions == [action, "continue", "continue"]
    assert all(map(torch.equal, before, map(bits, target.tensors.values())))
    assert receiver.abandon("r", "timeout").action == ("recompute" if action == "recompute" else "fail")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda pool: Receiver(pool, policy="retry"), "unknown policy 'retry'"),
        (lambda pool: Receiver({}), "must be a KVPool"),
        (lambda pool: Receiver(pool, kv_scales={"layer0": 1.0}), "'layer0', which is no layer"),
        (lambda pool: Sender(pool, kv_scales={"layers.0": "1"}), "must be numbers"),
        (lambda pool: Sender(pool, identity="me"), "kvguard.Identity"),
        (lambda pool: Sender(pool, collector="http://127.0.0.1:1"), "neither tcp"),
        (lambda pool: Sender(pool).seal_async("r", [4], 1), "out of range"),
        (lambda pool: Sender(pool).seal("r", [0], 5, token_ids=[1]), "1 ids for 5 tokens"),
        (lambda pool: Receiver(pool).verify_async("r", [0], 17), "do not fit"),
        (lambda pool: Receiver(pool).verify("r", [0], 5, start_token=6), "start_token is 6"),
        (lambda pool: Receiver(pool).verify("r", [0], 5, [b"KVGS"]), "Seal.from_bytes"),
        (lambda pool: Receiver(pool).verify("r", [0], 5, Sender(pool).seal("r", [0], 5)), "list of Seal"),
        (lambda pool: Receiver(pool).abandon("r", "bored"), "unknown reason"),
    ],
)
def test_wrong_arguments_raise_at_the_call(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(KVPool.from_tensors({"layers.0": torch.zeros(2, 4, 16, 1, 8)}, DIMS))
