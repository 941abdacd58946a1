"""The auditor on made-up KV: what it reads, and what it makes of a difference."""

import pytest
import torch

from kvguard import Auditor, Identity, KVPool
from kvguard.agents.audit.numbers import decoded
from kvguard.agents.audit.tolerance import MAX_PEERS
from kvguard.layout import KINDS
from kvguard.testing import Faults
from tests.caches import DIMS
from tests.formats.encoders import ENCODED
from tests.formats.ranks import copied, logical, pool_of

LAYERS, TOKENS, PEER = 6, 16, Identity(worker="p0")


class Cache:
    """Block 0 has the audited tokens, and block 1 their recomputation."""

    def __init__(self, dtype=torch.bfloat16, first_layer=0, **options):
        self.values, self._random = torch.zeros(LAYERS, 2, 2, TOKENS, 2, 64, dtype=dtype), torch.Generator()
        self.pool = KVPool.from_tensors(
            {f"layers.{first_layer + n}": own for n, own in enumerate(self.values)}, DIMS
        )
        self.auditor, self._requests = Auditor(self.pool, **options), 0

    def fill(self, noise=0.0, from_layer=1, tokens=slice(None)):
        right, error = torch.randn(2, LAYERS, 2, TOKENS, 2, 64, generator=self._random)
        self.values[:, :, 1] = right
        right[from_layer:, :, tokens] += noise * error[from_layer:, :, tokens]
        self.values[:, :, 0] = right

    def audit(self, *damage, start_token=0, request_id=None, **options):
        self.fill(*damage)
        self._requests += 1
        options = options or {"sender": PEER}
        saved = self.auditor.save(
            request_id or str(self._requests), [0], TOKENS, start_token=start_token, **options
        )
        return self.auditor.compare(saved, [1])

    def learnt(self, noise=0.002):
        assert {self.audit(noise, own=True).status for _ in range(8)} == {"ok"}
        return self


def test_a_finding_has_the_size_the_first_layer_and_the_sender(counts):
    verdict = Cache().learnt().audit(0.1, 3)
    assert (verdict.status, verdict.kind, verdict.blame) == ("corrupt", "recompute_mismatch", "unknown")
    assert (verdict.layer, verdict.sender, verdict.bad_blocks, verdict.action) == (
        "layers.3",
        PEER,
        [0],
        "continue",
    )
    assert verdict.difference == pytest.approx(0.1, abs=0.015)
    assert counts.by("checks", "audit") == {"ok": 8, "corrupt": 1}


def test_it_observes_whatever_the_other_checks_policy_is(monkeypatch):
    monkeypatch.setenv("KVGUARD_POLICY", "fail")
    assert [Cache(**own).audit(1).action for own in ({}, {"policy": "recompute"})] == [
        "continue",
        "recompute",
    ]


def test_the_tolerance_is_wide_until_the_worker_has_audited_itself():
    cache = Cache()
    assert [cache.audit(noise).status for noise in (0.002, 0.1, 1)] == ["ok", "unverified", "corrupt"]
    for _ in range(20):
        cache.audit(0, own=True)  # the same bits say nothing of other kernels
    assert cache.audit(0.1).reason == "inconclusive"
    assert cache.learnt().audit(0.1).status == "corrupt"


@pytest.mark.parametrize(
    ("cache", "own_noise"),
    [(Cache, 0.04), (lambda: Cache(torch.float8_e4m3fn), 0.01), (lambda: Cache(quantized=True), 0.002)],
    ids=["a noisy model", "an fp8 cache", "quantized weights"],
)
def test_the_tolerance_follows_the_format_and_the_workers_own_audits(cache, own_noise):
    assert Cache().learnt().audit(0.022).status == "corrupt"
    own = cache().learnt(own_noise)
    assert (own.audit(0.022).status, own.audit(0.2).status) == ("ok", "corrupt")


def test_a_worker_that_disagrees_with_itself_is_to_blame_and_learns_nothing_from_that():
    cache = Cache().learnt()
    assert {cache.audit(1, own=True).blame for _ in range(40)} == {"worker"}
    assert cache.audit(0.1).status == "corrupt"


def test_flipped_routes_in_some_tokens_are_no_finding():
    assert Cache().learnt().audit(0.5, 2, slice(0, None, 2)).status == "ok"


def test_a_flipped_route_that_all_later_tokens_attend_to_is_no_finding():
    cache = Cache().learnt()
    cache.fill(0.025, 3)
    assert cache.auditor.compare(cache.auditor.save("r", [0], TOKENS), [1]).status == "corrupt"
    cache.values[2:, :, 0, 0] *= 1.4
    assert cache.auditor.compare(cache.auditor.save("r", [0], TOKENS), [1]).status == "ok"


def test_the_huge_values_of_an_attention_sink_hide_no_other_token():
    cache = Cache().learnt()
    cache.fill(0.1, 2, slice(1, None))
    cache.values[:, :, :, 0] *= 4096
    assert cache.auditor.compare(cache.auditor.save("r", [0], TOKENS), [1]).layer == "layers.2"


def test_two_wrong_tokens_show_in_the_models_first_layer_and_in_no_other():
    assert Cache().audit(2, 0, slice(3, 5)).layer == "layers.0"
    assert Cache().audit(2, 0, slice(3, 4)).status == "ok"
    assert Cache(first_layer=8).audit(2, 0, slice(3, 5)).status == "ok"


def test_one_odd_token_is_unverified_and_eight_from_one_peer_are_a_finding(counts):
    cache = Cache()
    assert [cache.audit(1, start_token=15).reason for _ in range(7)] == ["inconclusive"] * 7
    assert cache.audit(1, start_token=15, sender=Identity(worker="p1")).reason == "inconclusive"
    assert cache.audit(1, start_token=15).status == "corrupt"
    assert cache.audit(0, start_token=15).status == "ok"  # this request is right, whatever came before it
    assert counts.by("checks", "audit_token") == {"ok": 1, "corrupt": 1, "unverified": 8}


def test_one_prompt_counts_once_however_often_it_is_sent():
    cache, ids = Cache(), list(range(TOKENS))
    assert {cache.audit(1, start_token=15, token_ids=ids).reason for _ in range(20)} == {"inconclusive"}


@pytest.mark.parametrize("start_token", [0, 15])
def test_runs_of_one_token_are_no_finding_however_many_there_are(start_token):
    cache = Cache()
    verdicts = [cache.audit(1, start_token=start_token, token_ids=[token] * TOKENS) for token in range(20)]
    assert {each.reason for each in verdicts} == {"inconclusive"}


@pytest.mark.parametrize(
    ("token_ids", "status"),
    [([1, 2] * 8, "unverified"), ([token for n in range(8) for token in (99, n)], "corrupt")],
    ids=["two tokens by turns", "a separator between others"],
)
def test_only_a_run_of_one_or_two_tokens_hides_a_difference(token_ids, status):
    assert Cache().learnt().audit(0.1, 3, token_ids=token_ids, sender=PEER).status == status


def test_peers_that_come_and_go_take_bounded_memory_and_series(counts):
    cache = Cache()
    cache.fill()
    for number in range(MAX_PEERS + 2000):
        sender = Identity(worker=f"p{number}")
        cache.auditor.compare(cache.auditor.save("r", [0], 1, sender=sender), [1])
    peers = {labels[0] for labels, _ in counts._counters.series()["kvguard_audit_difference"]}
    assert len(cache.auditor._audited[0].tolerance._recent) == MAX_PEERS
    assert (sender.worker in peers, "p0" in peers) == (True, False)


def test_nan_in_the_recomputation_proves_nothing_and_nan_in_the_saved_rows_is_a_difference():
    cache = Cache()
    cache.fill()
    cache.values[2, :, 1] = torch.nan
    assert cache.auditor.compare(cache.auditor.save("r", [0], TOKENS), [1]).reason == "incomparable"
    assert cache.auditor.compare(cache.auditor.save("r", [1], TOKENS), [0]).layer == "layers.2"


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_rows_may_be_computed_again_in_place_and_reused_as_soon_as_the_comparison_is_enqueued(
    monkeypatch, backend
):
    if backend == "triton":
        monkeypatch.setenv("KVGUARD_BACKEND", backend)
    cache = Cache()
    cache.fill(1, 4)
    saved = cache.auditor.save("r", [0], TOKENS)
    cache.values[:, :, 0] = cache.values[:, :, 1]
    pending = cache.auditor.compare_async(saved)
    cache.values[:] = torch.nan
    assert (cache.pool.is_async, pending.result(60).layer) == (backend == "triton", "layers.4")


def test_no_step_of_the_devices_part_reads_a_value():
    """A tensor on the meta device has none, so whatever would wait for a GPU raises."""
    reader = Cache().auditor._readers[0]
    for fields in (part.values for part in reader._parts):
        fields._views = [each.to("meta") for each in fields._views]
    for rows in ([3], range(TOKENS)):
        assert reader.measure(reader.read([0], rows), reader.read([1], rows)).shape == (2 * LAYERS, len(rows))


@pytest.mark.parametrize("name", ENCODED)
def test_every_format_is_compared_or_named_as_left_out(name):
    encoded, size = ENCODED[name], ENCODED[name].block_sizes[-1]
    kv, other = (logical(encoded, 3, 1 if encoded.one_head else 2, 2 * size, seed) for seed in (0, 1))
    for parts in (*kv.values(), *other.values()):  # whose products must not overflow
        for part, (kind, _) in encoded.parts.items():
            if kind in ("f32", "bf16", "e8m0"):
                parts[part][..., KINDS[kind].width - 1 :: KINDS[kind].width] = (
                    0x7F if kind == "e8m0" else 0x3F
                )
    wrong = copied(kv) | {"layers.1": other["layers.1"]}

    def audit(received):
        both = {n: {part: torch.cat([received[n][part], own], 1) for part, own in kv[n].items()} for n in kv}
        auditor = Auditor(pool_of(encoded, both, [5, 2, 1, 4], size))
        return auditor.compare(auditor.save("r", [5, 2], 2 * size - 1, start_token=size), [1, 4])

    if (healthy := audit(kv)).status != "ok":
        assert (healthy.reason, healthy.scanned_bytes) == ("opaque", 0)
        assert any(word in name for word in ("int4", "turboquant", "own"))
        return
    assert (healthy.difference, audit(wrong).layer) == (0, "layers.1")
    rows = healthy.scanned_bytes + healthy.unscanned_bytes
    assert rows == sum(own[:, : min(size - 1, 16)].numel() for parts in kv.values() for own in parts.values())
    assert bool(healthy.unscanned) == bool(healthy.unscanned_bytes)


def test_four_bit_values_and_their_scales_are_decoded():
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0xF9], dtype=torch.uint8)
    assert decoded(KINDS["e2m1"], codes).tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -6]
    assert decoded(KINDS["e8m0"], torch.tensor([126, 127, 130], dtype=torch.uint8)).tolist() == [0.5, 1, 8]


def test_the_same_numbers_under_other_scales_agree_and_a_wrong_scale_does_not():
    encoded = ENCODED["fp8_per_token_head"]

    def audit(values, scale):
        codes = (
            torch.tensor([values] * 16 + [2.0] * 16)[None, :, None].expand(1, 32, 64).to(torch.float8_e4m3fn)
        )
        scales = torch.tensor([scale] * 16 + [1.0] * 16)[None, :, None]
        parts = {name: (scales if "scale" in name else codes).view(torch.uint8) for name in encoded.parts}
        auditor = Auditor(pool_of(encoded, {"layers.0": parts}, [0, 1], 16))
        return auditor.compare(auditor.save("r", [0], 16), [1]).status

    assert (audit(4.0, 0.5), audit(2.0, 2.0)) == ("ok", "corrupt")


@pytest.mark.parametrize("fault", ["doubled_scale", "fnuz_read_as_fn", "other_content"])
def test_the_test_kits_faults_are_found(fault):
    cache = Cache(torch.float8_e4m3fn)
    cache.fill()
    cache.values[:, :, 1] = -cache.values[:, :, 1].float()
    right = cache.values[:, :, 0].clone()
    damage = getattr(Faults(cache.pool, [0], TOKENS), fault)(*[[1]] if fault == "other_content" else [])
    assert cache.pool.scan([0], TOKENS).findings == []
    saved = cache.auditor.save("r", [0], TOKENS)
    cache.values[:, :, 0] = right
    assert (cache.auditor.compare(saved).layer, damage.blocks) == (damage.layer, [0])


def test_a_null_block_or_no_token_is_never_ok():
    auditor = Auditor(KVPool.from_tensors([torch.ones(2, 4, 16, 2, 8)], DIMS, null_block=0))
    assert auditor.compare(auditor.save("r", [0], 16), [1]).reason == "null_block"
    assert auditor.compare(auditor.save("r", [1], 16), [0]).reason == "null_block"
    assert auditor.compare(auditor.save("r", [1], 16, start_token=16)).reason == "empty"


def test_bad_arguments_name_their_cause():
    cache = Cache()
    for options, cause in (({"sender": "p0"}, "kvguard.Identity"), ({"token_ids": [1]}, "fewer than the 16")):
        with pytest.raises(ValueError, match=cause):
            cache.auditor.save("r", [0], TOKENS, **options)
    with pytest.raises(ValueError, match="this auditor's save"):
        cache.auditor.compare(Cache().auditor.save("r", [0], TOKENS))
