"""Real models' caches, stored as fp8 with scales that are right, and with scales that are far off."""

from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvguard import Watch
from kvguard.agents.health.fp8_range import LAYERS_AT_ONCE, shares
from tests.caches import DTYPES, Paged, request

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]
TEXTS = [
    "The ferry left Lisbon at dawn with two old maps, some warm bread and a brass key on board. " * 4,
    "def area(radius):\n    return 3.14159 * radius ** 2\n\nfor n in range(10):\n    print(area(n))\n" * 2,
    "a " * 64,
]
TOKENS = 48


@cache
def real_kv(name):
    """Returns each text's KV by layer name, as [kv, token, head, dim]."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        caches = [model(torch.tensor([tokenizer.encode(t)[:TOKENS]])).past_key_values for t in TEXTS]
    return [
        {
            f"layers.{n}": torch.cat([x.keys, x.values]).transpose(1, 2).float()
            for n, x in enumerate(own.layers)
        }
        for own in caches
    ]


def quantised(kv, format, is_calibrated, error=1.0):
    largest = torch.finfo(DTYPES[format]).max

    def one(values):
        scale = values.abs().amax((1, 2, 3), keepdim=True) / largest if is_calibrated else 1.0
        return (values / (scale * error)).clamp(-largest, largest).to(DTYPES[format])

    return {name: one(values) for name, values in kv.items()}


def verdicts(kv):
    """Samples every layer of each block."""
    watch = Watch(Paged(kv, [1, 2, 3]).pool)
    return [watch.fp8_range([block]) for block in (1, 2, 3) for _ in range(0, len(kv), LAYERS_AT_ONCE)]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e4m3fnuz", "fp8_e5m2"])
@pytest.mark.parametrize("is_calibrated", [False, True], ids=["scale 1.0", "calibrated"])
def test_a_real_cache_is_quiet_by_a_wide_margin(model, format, is_calibrated):
    for kv in (quantised(each, format, is_calibrated) for each in real_kv(model)):
        assert {each.status for each in verdicts(kv)} == {"ok"}
        parts = (block for layer in kv.values() for part in layer for block in part.split(16))
        assert max(max(shares(format, each.contiguous().view(torch.uint8))) for each in parts) < 0.25


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("is_calibrated", [False, True], ids=["scale 1.0", "calibrated"])
@pytest.mark.parametrize(("error", "word"), [(1e6, "zero"), (1e-6, "saturated")])
def test_a_scale_that_is_a_million_times_off_is_one_incident(counts, model, is_calibrated, error, word):
    found = verdicts(quantised(real_kv(model)[0], "fp8_e4m3", is_calibrated, error))
    assert {(each.kind, each.blame, word in each.detail) for each in found} == {("fp8_range", "config", True)}
    assert [each.layer for each in counts.incidents()] == ["layers.0"]


def test_a_cache_with_no_fp8_is_not_called_ok():
    assert Watch(Paged(request(), [1, 2, 3]).pool).fp8_range([1]).reason == "empty"


if __name__ == "__main__":
    for name in MODELS:
        for format, is_calibrated in ((f, c) for f in ("fp8_e4m3", "fp8_e5m2") for c in (False, True)):
            layers = (x for kv in real_kv(name) for x in quantised(kv, format, is_calibrated).values())
            blocks = (block.contiguous() for layer in layers for part in layer for block in part.split(16))
            zero, saturated = map(
                max, zip(*(shares(format, b.view(torch.uint8)) for b in blocks), strict=True)
            )
            print(name, format, f"{is_calibrated=}: at most {zero:.1%} zero and {saturated:.1%} saturated")
