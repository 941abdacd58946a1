"""Other caches and other ways to run, on real servers with tiny models."""

import uuid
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


def test_push_mode_by_our_connectors_name_is_verified_with_no_plugin(start):
    no_plugin = (("VLLM_PLUGINS", ""),)
    with (
        start("plain", "", no_plugin, kv_connector="KVGuardPushConnector") as fleet,
        ThreadPoolExecutor(1) as thread,
    ):
        tally, sender = Tally(fleet.collector), fleet.prefill.prefill([1], "address")
        address = {
            name: sender[name] for name in ("remote_engine_id", "remote_host", "remote_port", "tp_size")
        }

        def push(name):
            params = {
                **address,
                "do_remote_prefill": True,
                "remote_request_id": (name := f"{name}-{uuid.uuid4()}"),
            }
            pushing = thread.submit(fleet.prefill.prefill, PROMPTS[-1], name, name)
            response = fleet.decode.complete(PROMPTS[-1], name, params, name)
            pushing.result()
            return response

        assert tokens_of(push("healthy")) == tokens_of(fleet.decode.complete(PROMPTS[-1], "alone"))
        tally.expect(1, "checks", check="verify", status="ok")
        tally.none("findings")
        assert push("nan-on-the-way").status_code == 500
        tally.expect(1, "findings", check="verify", blame="transit")
