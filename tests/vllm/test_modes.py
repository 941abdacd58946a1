"""Other caches and other ways to run, on real servers with tiny models."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.models import saved
from tests.tally import Tally
from tests.vllm.servers import Plan, guarded, route, tokens_of

PROMPTS = [
    [3 + (7 * place + length) % 500 for place in range(length)] for length in (5, 47, 48, 64, 79, 80, 300)
]
# vLLM's fp8 cache needs AVX-512.
NARROWEST = "fp8" if torch.cpu._is_avx512_supported() else "auto"


@pytest.fixture
def start(start_fleet, tmp_path):
    def start(kind, arguments="", variables=(), **transfer):
        plans = {
            name: Plan(
                guarded(role, "fail") | transfer,
                f"--skip-tokenizer-init {arguments}",
                saved(kind, tmp_path),
                variables,
            )
            for name, role in (("prefill", "kv_producer"), ("decode", "kv_consumer"))
        }
        return start_fleet(**plans)

    return start


def send_all(fleet):
    """Twice, so that both sides have prefix hits."""
    with ThreadPoolExecutor(len(PROMPTS)) as threads:
        for _ in range(2):
            responses = threads.map(
                lambda prompt: route(fleet.prefill, fleet.decode, prompt, "a", "salt"), PROMPTS
            )
            assert [len(tokens_of(response)) for response in responses] == [8] * len(PROMPTS)


def catches_faults(fleet, tally):
    tally.none("findings")
    for fault in ("nan-on-the-way", "finite-on-the-way"):
        assert route(fleet.prefill, fleet.decode, PROMPTS[-1], fault).status_code == 500
    tally.expect(2, "findings", check="verify", blame="transit")


def test_sliding_windows_in_a_narrow_format_are_verified(start):
    with start("sliding", f"--dtype bfloat16 --kv-cache-dtype {NARROWEST}") as fleet:
        tally = Tally(fleet.collector)
        send_all(fleet)
        tally.expect(2 * len(PROMPTS), "checks", check="verify", status="ok")
        tally.expect(2 * len(PROMPTS), "checks", check="source_recheck", status="ok")
        catches_faults(fleet, tally)
