import pickle
from base64 import b64encode

import pytest
import torch

from kvguard import Format, Identity, KVPool, Part, Receiver, Seal, Segment, Sender, Watch
from kvguard.testing import Faults
from tests.agents.transfers import outcome, seal, shard, verify
from tests.caches import DIMS, Paged, request

OK = ("ok", None, [])


class Hybrid:
    """As in vLLM: attention pages and Mamba pages lie over the same bytes, and block 0 is the null block."""

    def __init__(self, kv_blocks, state_blocks, heads=slice(0, 4)):
        source = torch.Generator().manual_seed(0)
        kv, conv, ssm = (torch.randn(shape, generator=source) for shape in ((4, 2, 20, 8), (4, 9), (4, 100)))
        count = heads.stop - heads.start
        memory = torch.full((8, count * 512), 0xFF, dtype=torch.uint8)
        pages = memory.view(torch.bfloat16).view(8, count, 2, 16, 8)
        for token in range(20):
            pages[kv_blocks[token // 16], :, :, token % 16] = kv[heads, :, token].bfloat16()
        memory[state_blocks[-1], : count * 18] = conv[heads].bfloat16().flatten().view(torch.uint8)
        memory[state_blocks[-1], count * 32 : count * 432] = ssm[heads].flatten().view(torch.uint8)
        split = {"heads": count, "head_offset": heads.start}
        mamba = Format(
            [
                Segment("conv", "bf16", count * 9, **split),
                (None, "bytes", count * 14),
                Segment("ssm", "f32", count * 100, **split),
                (None, "bytes", count * 80),
            ]
        )
        self.blocks = [kv_blocks, state_blocks]
        self.pools = [
            KVPool.from_tensors(
                {"attention": pages}, "block head kv token dim", None, heads.start, null_block=0
            ),
            KVPool.from_tensors(
                {"mamba": memory.view(torch.int8)}, "block dim", mamba, group=1, null_block=0, state=True
            ),
        ]

    def seal(self):
        return Seal.from_bytes(Sender(self.pools).seal("r", self.blocks, 20).to_bytes())

    def verify(self, seals, **options):
        return Receiver(self.pools).verify("r", self.blocks, 20, seals, **options)


class TestGroups:
    def test_each_group_is_read_in_its_own_format_and_only_the_latest_state(self):
        assert outcome(Hybrid([2, 1], [7, 5]).verify([Hybrid([3, 4], [0, 1]).seal()])) == OK

    def test_a_state_split_by_head_compares_between_unlike_parallel_sizes(self):
        halves, whole = [Hybrid([3, 4], [0, 1], slice(i, i + 2)) for i in (0, 2)], Hybrid([2, 1], [0, 5])
        assert outcome(whole.verify([half.seal() for half in halves])) == OK
        assert outcome(halves[1].verify([whole.seal()])) == OK

    @pytest.mark.parametrize("part", ["conv", "ssm"])
    def test_a_state_that_did_not_arrive_is_caught_even_after_a_prefix(self, part):
        target = Hybrid([2, 1], [0, 5])
        Faults(target.pools[1], [0, 5], 20).missing_part(part)
        verdict = target.verify([Hybrid([3, 4], [0, 1]).seal()], start_token=16)
        assert (*outcome(verdict), verdict.layer) == ("corrupt", "transit", [5], "mamba")

    def test_bad_blocks_are_those_of_every_group(self):
        target = Hybrid([2, 1], [0, 5])
        first = Faults(target.pools[0], [2, 1], 20).bit_flip()
        Faults(target.pools[1], [0, 5], 20).nan()
        assert target.verify([Hybrid([3, 4], [0, 1]).seal()]).bad_blocks == [*first.blocks, 5]

    def test_a_state_or_a_last_token_with_no_block_is_not_ok(self):
        for blocks in ([[2, 1], [0, 0]], [[2, 0], [0, 5]]):
            target = Hybrid([2, 1], [0, 5])
            target.blocks = blocks
            assert target.verify([Hybrid([3, 4], [0, 1]).seal()]).reason == "null_block"

    def test_what_one_group_could_not_clear_is_bad_when_another_is_corrupt(self):
        target = Hybrid([2, 1], [0, 5])
        target.pools[0].zero([2])
        Faults(target.pools[1], [0, 5], 20).bit_flip()
        verdict = target.verify([Hybrid([3, 4], [0, 1]).seal()], start_token=4)
        assert verdict.bad_blocks_by_group == {0: [2], 1: [5]}

    def test_a_group_with_no_seal_is_unverified(self):
        sealed = Sender(Hybrid([3, 4], [0, 1]).pools[0]).seal("r", [3, 4], 20)
        assert Hybrid([2, 1], [0, 5]).verify([sealed]).reason == "part_not_sealed"

    def test_a_recycled_block_is_judged_in_its_new_owners_format(self):
        memory = torch.full((2, 64), 1 + 2**-8 - 2**-23)  # finite, but its low half is a bf16 NaN
        state = KVPool.from_tensors({"mamba": memory}, "block dim", group=1, state=True)
        attention = KVPool.from_tensors(
            {"layer": memory.view(torch.bfloat16).view(2, 16, 8)}, "block token dim"
        )
        watch = Watch([attention, state])
        assert [watch.recycled([1], group=group).kind for group in (0, 1)] == ["stale_block", None]

    def test_wrong_arguments_are_named(self):
        pools = Hybrid([2, 1], [0, 5]).pools
        for call, cause in [
            (lambda: Sender(pools).seal("r", [2, 1, 5], 20), "2 block tables"),
            (lambda: Sender(pools).seal("r", [2, 1], 20), "block ids must be a flat sequence"),
            (lambda: Sender([pools[0]] * 2), "same cache group"),
            (lambda: Watch(pools).recycled([1]), "group must be one of 0, 1"),
        ]:
            with pytest.raises(ValueError, match=cause):
                call()

    def test_sglangs_state_is_a_tensor_a_part(self):
        conv, ssm = torch.randn(5, 24, 3).bfloat16(), torch.randn(5, 2, 4, 8)
        parts = {"conv": Part(conv, "block dim0 dim1"), "ssm": ssm}
        watch = Watch(KVPool.from_tensors({"layer": parts}, "block head dim0 dim1", state=True))
        ssm[3, 1, 2, 5] = torch.inf
        verdict = watch.state([2, 3])
        assert (*outcome(verdict), verdict.head, verdict.findings[0].parts) == (
            "corrupt",
            "worker",
            [3],
            1,
            ("ssm",),
        )


class TestWindows:
    kv = request(tokens=100, layers=2)

    def side(self, block_size=16, gone=(), unsent=(), **options):
        cache = shard(self.kv, block_size=block_size, null_block=0, **options)
        for place in unsent:
            for tensor in cache.tensors.values():
                tensor[:, cache.blocks[place]] = torch.nan
        cache.blocks = [0 if place in gone else block for place, block in enumerate(cache.blocks)]
        return cache

    def test_blocks_that_were_rightly_not_sent_are_no_alarm(self):
        sealed = seal(self.side(gone=range(3), window=40))
        assert outcome(verify(self.side(unsent=range(3), window=40), [sealed])) == OK
        assert outcome(verify(self.side(8, gone=range(7), window=40), [sealed])) == OK

    def test_null_blocks_that_no_window_explains_are_never_ok_and_the_rest_is_still_compared(self):
        target = self.side(gone=[2, 3])
        for source in (self.side(gone=[2, 3]), self.side()):
            assert outcome(verify(target, [seal(source)])) == ("unverified", "null_block", [])
        target.flip(layer=1, token=70)
        assert outcome(verify(target, [seal(self.side(gone=[2, 3]))])) == (
            "corrupt",
            "transit",
            [target.blocks[4]],
        )

    @pytest.mark.parametrize("window", [None, 90])
    def test_a_table_that_is_nearly_all_null_is_ok_on_neither_side(self, window):
        source, target = (self.side(gone=range(6), window=window) for _ in "st")
        sealed = seal(source)
        assert (sealed.reason, verify(target, [sealed]).reason) == ("null_block", "null_block")

    def test_what_the_sender_no_longer_had_is_not_ok(self):
        assert verify(self.side(), [seal(self.side(gone=[0]))]).reason == "tokens_not_sealed"

    def test_a_range_with_a_hole_in_it_proves_nothing(self):
        assert verify(self.side(4, gone=[5]), [seal(self.side())]).reason == "prefix_differs"


def test_a_compressed_cache_has_a_row_for_several_tokens():
    kv = request(tokens=18, layers=1)
    source, target = (Paged(kv, blocks, tokens_per_row=4) for blocks in ([3, 1], [1, 2]))
    source.tokens = target.tokens = 75  # the last three tokens have no row yet
    assert outcome(verify(target, [seal(source)])) == OK
    target.put(torch.nan, layer=0, token=17)
    verdict = verify(target, [seal(source)])
    assert (verdict.blame, verdict.token, verdict.bad_blocks) == ("transit", 68, [2])
    assert verify(Paged(kv, [1, 2, 3, 4, 5]), [seal(source)], 75).differs == "geometry"


def test_a_range_that_cannot_be_cleared_is_recomputed_with_the_bad_ones():
    kv = request(tokens=9000, layers=1, heads=1, dim=4)
    target = shard(kv)
    target.pool.zero(target.blocks[1:])
    assert verify(target, [seal(shard(kv))], start_token=16).bad_blocks == target.blocks[1:]


def test_a_replicas_nan_that_never_arrived_is_not_blamed():
    clean, dirty, target = (shard(request()) for _ in range(3))
    dirty.put(torch.nan, layer=0, token=0)
    target.flip(layer=0, token=20)
    assert verify(target, [seal(dirty), seal(clean)]).blame == "transit"


def test_a_shorter_seal_excuses_only_what_it_covers():
    kv = request()
    seals, target = (
        [seal(shard({name: values[:, :32] for name, values in kv.items()})), seal(shard(kv))],
        shard(kv),
    )
    target.flip(layer=0, token=32)
    assert outcome(verify(target, seals)) == ("corrupt", "transit", [target.blocks[2]])


class TestPartials:
    kv = request(tokens=70)

    def verdicts(self, stages, start_token):
        seals = [seal(shard(self.kv, heads)) for heads in (slice(0, 1), slice(1, 4))]
        receivers = [Receiver(stage.pool) for stage in stages]
        partials = [
            Seal.from_bytes(receiver.partial(stage.blocks, 70, seals, start_token=start_token).to_bytes())
            for receiver, stage in zip(receivers, stages, strict=True)
        ]
        return [
            outcome(receiver.verify("r", stage.blocks, 70, seals, start_token=start_token, partials=partials))
            for receiver, stage in zip(receivers, stages, strict=True)
        ]

    def stages(self):
        return [
            shard(self.kv, layers=[0]),
            *(shard(self.kv, h, [1, 2, 3]) for h in (slice(0, 2), slice(2, 4))),
        ]

    def test_the_ranks_parts_add_up_past_a_prefix_of_their_own(self):
        stages = self.stages()
        stages[0].flip(layer=0, token=3)
        assert self.verdicts(stages, 16) == [OK] * 3
        stages[2].flip(layer=2, token=50)
        bad = ("corrupt", "transit", [stages[0].blocks[3]])
        assert self.verdicts(stages, 16) == [bad, OK, bad]

    def test_in_a_whole_request_they_place_the_range_and_spare_the_other_ranks(self):
        stages = self.stages()
        stages[2].flip(layer=2, token=50)
        assert self.verdicts(stages, 0) == [OK, OK, ("corrupt", "transit", [stages[2].blocks[3]])]

    def test_a_rank_with_a_longer_prefix_of_its_own_raises_no_alarm_on_another(self):
        seals, one, other = (
            [seal(shard(self.kv))],
            shard(self.kv, layers=[0]),
            shard(self.kv, layers=[1, 2, 3]),
        )
        other.flip(layer=1, token=16)
        partial = Receiver(other.pool).partial(other.blocks, 70, seals, start_token=24)
        assert (
            Receiver(one.pool).verify("r", one.blocks, 70, seals, start_token=16, partials=[partial]).status
            == "ok"
        )

    def test_with_a_part_missing_nothing_is_assumed(self):
        stages = self.stages()[:2]
        stages[0].flip(layer=0, token=3, head=3)
        assert self.verdicts(stages, 16)[0] == ("unverified", "prefix_differs", [])


class TestOpaquePages:
    kv = request(tokens=40)

    def side(self, heads=slice(None), **options):
        return shard(self.kv, heads, format="opaque", **options)

    def test_only_whole_pages_compare(self):
        target = self.side()
        target.flip(layer=0, token=35)
        assert outcome(verify(target, [seal(self.side())])) == ("unverified", "partial_page", [])
        target.flip(layer=0, token=31)
        assert outcome(verify(target, [seal(self.side())])) == ("corrupt", "transit", target.blocks[1:])

    @pytest.mark.parametrize(
        "options", [{"heads": slice(0, 2)}, {"order": "block head kv token dim"}, {"block_size": 32}]
    )
    def test_only_pages_that_are_laid_out_alike_compare(self, options):
        target = self.side(**options)
        target.flip(layer=0, token=0)
        assert outcome(verify(target, [seal(self.side())])) == ("unverified", "incomparable", [])

    def test_the_other_layers_of_the_pool_still_compare_to_their_last_token(self):
        source, target = shard(self.kv), shard(self.kv)
        for side in (source, target):
            side.pool = KVPool.from_tensors(
                {**side.tensors, "layers.3": Part(side.tensors["layers.3"], format="opaque", head_offset=1)},
                DIMS,
            )
        assert verify(target, [seal(source)]).reason == "partial_page"
        target.flip(layer=1, token=39)
        assert verify(target, [seal(source)]).layer == "layers.1"


@pytest.mark.parametrize("ranks", [1, 8])
def test_the_seals_of_128k_tokens_of_a_70b_model_stay_under_1_mib_even_as_text(ranks):
    """Every block is the same one, and the rows are short: neither changes a seal's size."""
    layer = torch.zeros(2, 1, 16, 8 // ranks, 2, dtype=torch.bfloat16)
    names = [f"model.layers.{index}.self_attn.attn" for index in range(80)]
    pool = KVPool.from_tensors(dict.fromkeys(names, layer), DIMS)
    meaning = {"model": "meta-llama/Llama-3.1-70B-Instruct", "kv_scales": dict.fromkeys(names, (0.5, 0.25))}
    sender = Sender(pool, identity=Identity(model_name=meaning["model"], worker="p" * 63), **meaning)
    sealed = sender.seal("r", [0] * 8192, 131072, token_ids=range(131072))
    assert ranks * len(b64encode(sealed.to_bytes())) < 1 << 20


def test_a_verdict_can_be_sent_to_another_rank():
    source, target = shard(request()), shard(request())
    verdict = verify(target, [seal(source)])
    assert pickle.loads(pickle.dumps(verdict)) == verdict
