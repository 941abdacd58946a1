import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvguard import KVPool, Sender
from tests.dumps.writers import TOKENS, WRITERS, kv, named, paged, written
from tests.models import story


@pytest.fixture
def diff(report, tmp_path):
    def run(a, b, forms=("pairs.pt", "a list.pt")):
        return report("diff", written(forms[0], a, tmp_path / "a"), written(forms[1], b, tmp_path / "b"))

    return run


def place(found):
    return tuple(found["first"][name] for name in ("layer", "part", "token", "head"))


@pytest.mark.parametrize("form", WRITERS)
def test_any_two_forms_are_compared(diff, form):
    a, b = kv(torch.float16).bfloat16(), kv(torch.float16).bfloat16()
    b[2, 1, 0, 1, 37] = 0
    code, found = diff(a, b, ("DynamicCache.pt", form))
    assert (code, [(each["how"], each["rows"]) for each in found["changes"]]) == (1, [("zeroed", 1)])
    assert (place(found)[1:], found["rows"]) == (("V", 37, 1), a[..., 0].numel())


def test_equal_values_in_other_layouts_and_types_are_alike(diff):
    code, found = diff(kv(), kv(), ("fortran.npy", "a dict.pt"))
    assert (code, found["changes"], found["unlike"], found["first"]) == (0, [], [], None)


def noisy(own):
    return (own * (1 + 0.004 * torch.randn(own.shape, generator=torch.Generator().manual_seed(0)))).bfloat16()


def flipped(own):
    own = own.clone()
    own.view(torch.int16)[..., 3] ^= 1 << 13
    return own


@pytest.mark.parametrize("window", [8 << 20, 640])
@pytest.mark.parametrize(
    ("fault", "ways"),
    [
        (torch.zeros_like, {"zeroed"}),
        (lambda own: own.flip(-3), {f"another head's: that of head {n}" for n in ("+1", "-1")}),
        (lambda own: own * 2, {"scaled by 2"}),
        (lambda own: own * -0.37, {"scaled by -0.37"}),
        (noisy, {"only rounding"}),
        (lambda own: own + torch.inf, {"NaN or Inf"}),
        (flipped, {"bits flipped"}),
        (lambda own: own.flip(-1), {"other bytes"}),
    ],
)
def test_each_pattern_is_named_with_its_first_place(diff, monkeypatch, fault, ways, window):
    monkeypatch.setattr("kvguard.dumps.rows.WINDOW_BYTES", window)
    b = kv()
    b[1:, 1, :, :, 20:] = fault(b[1:, 1, :, :, 20:])
    code, found = diff(kv(), b)
    assert (code, {each["how"] for each in found["changes"]}) == (1, ways)
    assert place(found) == ("layers.1", "V", 20, 0)


def test_a_shift_is_one_pattern_even_where_tokens_repeat(diff):
    a = kv()
    a[..., 1::4, :] = a[..., :1, :]
    b = a.clone()
    b[..., 16:, :] = a[..., 13:-3, :]
    assert [each["how"] for each in diff(a, b)[1]["changes"]] == ["shifted by +3 tokens"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_cast_is_only_rounding_and_hides_no_fault(diff, dtype):
    a, b = kv(torch.float32), kv(dtype)
    assert [each["how"] for each in diff(a, b)[1]["changes"]] == ["only rounding"]
    b[3, 0, 0, 1, 5] = b[3, 0, 0, 1, 4]
    assert place(diff(a, b)[1]) == ("layers.3", "K", 5, 1)


def test_the_size_of_the_difference_is_given(diff):
    a, b = kv(torch.float32), kv(torch.float32)
    b[1, 0, 0, 1, 7, 3] += 2.5
    found = diff(a, b)[1]
    assert (found["largest"], found["relative"]) == pytest.approx((2.5, 2.5 / float(a.norm())), rel=1e-4)
    assert found["first"]["index"] == [[0, 1, 7, 3], [0, 0, 7, 1, 3]]


def test_swapped_heads_are_said_in_words_and_drawn(command, tmp_path):
    b = kv()
    b[2, ..., 40:, :] = b[2, ..., 40:, :].flip(-3)
    files = written("pairs.pt", kv(), tmp_path), written("plain.npz", b, tmp_path)
    out = command("diff", *files, "--map", tmp_path / "map.txt")[1]
    assert "swapped heads: 0 and 1" in out
    assert all(
        f"layers.2 {'.' * 40}{'x' * 8}\n" in each for each in (out, (tmp_path / "map.txt").read_text())
    )


def test_what_only_one_side_has_is_never_called_alike(diff):
    code, found = diff(kv(), kv()[:3, ..., :32, :], ("pairs.pt", "a list of views.pt"))
    assert (code, found["changes"]) == (1, [])
    assert found["unlike"] == ["only A has 'layers.3 K', 'layers.3 V'", "A has 48 tokens, and B has 32"]


def test_other_token_ids_are_a_difference(report, tmp_path):
    for name, last in (("a", 7), ("b", 8)):
        torch.save(named(kv()) | {"input_ids": torch.tensor([[5, last]])}, tmp_path / name)
    first = report("diff", tmp_path / "a", tmp_path / "b")[1]["first"]
    assert (first["layer"], first["index"], first["values"]) == ("input_ids", [[0, 1]] * 2, ["7", "8"])


def test_heads_in_one_row_are_split_as_the_other_side_has_them(report, tmp_path):
    b = kv()
    b[2, 1, 0, 1, 37, 3] = 9
    torch.save(b[:, :, 0].permute(1, 0, 3, 2, 4).flatten(-2), tmp_path / "b")
    a = written("pairs.pt", kv(), tmp_path)
    found = report("diff", a, tmp_path / "b", "--dims-b", "kv layer token dim")[1]
    assert (place(found), found["first"]["index"][1]) == (("layers.2", "V", 37, 1), [1, 2, 37, 19])


def test_two_pools_are_compared_by_their_block_tables(report, tmp_path):
    torch.save(list(paged(kv())), tmp_path / "a")
    torch.save(list(paged(kv())[:, :, [2, 0, 1]]), tmp_path / "b")
    assert report("diff", tmp_path / "a", tmp_path / "b")[0] == 1
    assert report("diff", tmp_path / "a", tmp_path / "b", "--blocks-b", "1,2,0")[0] == 0


def test_evidence_is_compared_with_a_dump(report, tmp_path):
    b = kv()
    b[3, 0, 0, 0, 33] *= 4
    pool = KVPool.from_tensors(list(paged(b)), "kv block token head dim")
    evidence = Sender(pool, evidence=tmp_path).save_evidence("r", [0, 1, 2], TOKENS)
    found = report("diff", written("pairs.pt", kv(), tmp_path), evidence)[1]
    assert (place(found), found["changes"][0]["how"]) == (("layers.3", "K", 33, 0), "scaled by 4")


@pytest.mark.parametrize("scale", [1e5, 1e-4])
def test_a_cast_that_loses_the_values_is_not_rounding(diff, scale):
    a = kv(torch.float32) * scale
    changes = diff(a, a.clamp(-448, 448).to(torch.float8_e4m3fn))[1]["changes"]
    assert [each["how"] for each in changes] == ["out of range for its format"]


def test_two_honest_runs_of_a_real_model_differ_only_by_rounding(report, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompt = AutoTokenizer.from_pretrained(name)(story(0), return_tensors="pt").input_ids[:, :64]
    for dtype in (torch.float32, torch.bfloat16):
        with torch.no_grad():
            output = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)(prompt)
        torch.save(output.past_key_values, tmp_path / str(dtype))
    files = tmp_path / "torch.float32", tmp_path / "torch.bfloat16"
    assert [each["how"] for each in report("diff", *files)[1]["changes"]] == ["only rounding"]
    output.past_key_values.layers[20].values[:, :, 32:48] *= 1.25
    torch.save(output.past_key_values, files[1])
    found = report("diff", *files)[1]
    assert (place(found)[:3], found["changes"][0]["how"][:13]) == (("layers.20", "V", 32), "scaled by 1.2")


def test_a_models_other_outputs_do_not_count_as_layers(report, tmp_path):
    pairs = tuple((k, v) for k, v in kv())
    torch.save(pairs, tmp_path / "a")
    torch.save({"past_key_values": pairs, "attentions": (torch.ones(1, 4, 48, 48),) * 4}, tmp_path / "b")
    assert report("diff", tmp_path / "a", tmp_path / "b")[1]["rows"] == kv()[..., 0].numel()


def test_numbers_beside_the_tensors_are_compared(report, tmp_path):
    for name, scale, last in (("a", 0.5, 3), ("b", 1.0, 4)):
        torch.save(named(kv()) | {"k_scale": scale, "ids": [1, 2, last]}, tmp_path / name)
    changes = report("diff", tmp_path / "a", tmp_path / "b")[1]["changes"]
    assert sorted(name for each in changes for name in each["layers"]) == ["ids", "k_scale"]
