import json
import pickle
import random
import struct
import zlib
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch

from kvguard import Identity, Seal
from kvguard.agents.ranges import ranges_at, seal_runs, to_bounds, to_spans
from tests.agents.transfers import outcome, pair, seal, shard, verify

GOLDEN = Path(__file__).parent.parent / "golden"


def rewritten(data, change):
    """The same seal with another manifest, packed as docs/formats.md says."""
    (length,) = struct.unpack_from("<I", data, 10)
    manifest = json.loads(data[14 : 14 + length])
    change(manifest)
    text, tables = json.dumps(manifest).encode(), data[14 + length : -4]
    body = b"KVGS" + struct.pack("<HII", 1, 18 + len(text) + len(tables), len(text)) + text + tables
    return body + struct.pack("<I", zlib.crc32(body))


def golden_request():
    """From integers alone, so that no release of torch can change it."""
    values = (torch.arange(3 * 2 * 40 * 2 * 8) * 7919 % 0x4000).to(torch.int16).view(torch.bfloat16)
    return {f"layers.{index}": layer for index, layer in enumerate(values.view(3, 2, 40, 2, 8))}


@pytest.fixture(scope="module")
def data():
    return seal(pair()[0], model="org/model", token_ids=range(40)).to_bytes()


def test_a_seal_survives_bytes_and_pickle(data):
    sealed = Seal.from_bytes(memoryview(data))
    assert (sealed.to_bytes(), sealed.num_tokens, sealed.status) == (data, 40, "ok")
    assert pickle.loads(pickle.dumps(sealed)) == sealed


def test_each_seal_has_its_own_id_and_names_its_maker():
    source, identity = pair()[0], Identity(worker='p"<0>\n', tp_rank=3)
    first, second = (seal(source, identity=identity) for _ in range(2))
    assert first.id != second.id
    assert first.sender == identity


def test_seals_of_format_1_still_verify():
    clean, dirty = (
        Seal.from_bytes((GOLDEN / f"seal-v1-{name}.bin").read_bytes()) for name in ("clean", "nan")
    )
    target = shard(golden_request())
    meaning = {"model": "golden", "kv_scales": {"layers.1": (0.5, 2.0)}, "token_ids": range(40)}
    assert outcome(verify(target, [clean], **meaning)) == ("ok", None, [])
    for name, other in [("model", "other"), ("kv_scales", {"layers.1": (1, 2)}), ("token_ids", [0] * 40)]:
        assert verify(target, [clean], **{name: other}).differs == name
    target.put(torch.nan, layer=1, token=20, head=1)
    assert [verify(target, [each]).blame for each in (clean, dirty)] == ["transit", "sender"]
    assert clean.sender == Identity(model_name="golden", role="prefill", worker="prefill-0", tp_rank=1)


def test_every_cut_and_every_damaged_byte_is_refused(data):
    for at in range(len(data)):
        with pytest.raises(ValueError, match="cut short"):
            Seal.from_bytes(data[:at])
        with pytest.raises(ValueError, match="seal"):
            Seal.from_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data + b"\n", "1 more follow"),
        (lambda data: data.hex(), "not from str"),
        (lambda data: pickle.dumps(data), "does not start with KVGS"),
        (lambda data: data[:4] + b"\x09\x00" + data[6:], "version 9.*upgrade"),
        (lambda data: data + bytes(5 << 20), "past the limit"),
        (lambda data: rewritten(data, lambda m: m.pop("id")), "id: Field required"),
        (lambda data: rewritten(data, lambda m: m.update(num_tokens=39)), "ends after the last token"),
        (lambda data: rewritten(data, lambda m: m.update(groups=[])), "calls for 0 bytes"),
        (
            lambda data: rewritten(data, lambda m: m["groups"][0].update(ranges=[[0, 1, 2**40]])),
            "past the limit",
        ),
        (lambda data: rewritten(data, lambda m: m["groups"][0].update(ranges=[[0, 9, 1]] * 3)), "overlap"),
        (lambda data: rewritten(data, lambda m: m["groups"][0].update(layer_shapes=[0, 0, 0, 1])), "shapes"),
    ],
)
def test_what_is_not_a_whole_seal_is_refused_with_its_cause(data, spoil, cause):
    with pytest.raises(ValueError, match=cause):
        Seal.from_bytes(spoil(data))


def test_a_later_release_may_add_keys_but_its_other_digest_is_not_compared(data):
    target = pair()[1]
    assert verify(target, [Seal.from_bytes(rewritten(data, lambda m: m.update(later=[1])))]).status == "ok"
    other = Seal.from_bytes(rewritten(data, lambda m: m.update(digest_version=2)))
    assert verify(target, [other]).reason == "incomparable"


def test_ranges_give_blocks_digests_only_where_they_fill_the_blocks_exactly():
    rng, found = random.Random(0), 0
    for _ in range(2000):
        cuts = sorted(rng.sample(range(10), rng.randint(2, 10)))
        spans = [span for span in pairwise(cuts) if rng.random() < 0.9] or [(0, 1)]
        bounds, edges = [edge for span in spans for edge in span], np.arange(rng.randrange(3), 9, 3)
        within = [
            [span for span in to_spans(bounds) if a <= span[0] < span[1] <= b] for a, b in pairwise(edges)
        ]
        is_exact = all(sum(stop - start for start, stop in own) == 3 for own in within)
        ranges = ranges_at(bounds, edges)
        assert (ranges is not None) == is_exact
        if is_exact:
            found += 1
            assert [spans[a:b] for a, b in pairwise(ranges)] == within
    assert found > 100


def test_ranges_tile_the_request_and_stay_few():
    rng = random.Random(0)
    for tokens in [*range(70), 4096, 4111, 131072, 2**30, *(rng.randrange(10**6) for _ in range(200))]:
        bounds = to_bounds(seal_runs(tokens))
        assert (0, *bounds[1::2]) == (*bounds[::2], tokens)
        sizes = [stop - start for start, stop in zip(bounds[::2], bounds[1::2], strict=True)]
        assert sizes == sorted(sizes, reverse=True)
        assert max(sizes[-256:], default=0) <= 16
        assert len(sizes) <= 258 + 17 * (tokens // 256).bit_length()
