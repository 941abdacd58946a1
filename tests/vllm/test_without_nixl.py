"""An engine on an image that has AMD's NIXL package, or none."""

import subprocess
import sys

import pytest

from tests.models import saved
from tests.servers import free_port
from tests.vllm.servers import environment

ENGINE = """
import sys
from importlib import import_module

model, is_rocm = sys.argv[1], sys.argv[2] == "nixl_rocm"
for part in ("", "._api", "._bindings") if is_rocm else ():
    sys.modules[f"nixl_rocm{part}"] = import_module(f"nixl{part}")
sys.modules["nixl"] = None

from vllm import LLM, SamplingParams
from vllm.distributed import nixl_utils

nixl_utils._get_nixl_package_name = lambda: "nixl_rocm"  # as on that platform
transfer = {"kv_connector": "NixlConnector", "kv_role": "kv_producer", "kv_buffer_device": "cpu"}
engine = LLM(
    model, skip_tokenizer_init=True, enforce_eager=True, max_model_len=256, block_size=32,
    kv_cache_memory_bytes=1 << 26, gpu_memory_utilization=0.05, distributed_executor_backend="uni",
    **({"kv_transfer_config": transfer} if is_rocm else {}),
)
sampling = SamplingParams(max_tokens=1, extra_args={"kv_transfer_params": {"do_remote_decode": True}})
(output,) = engine.generate({"prompt_token_ids": list(range(3, 90))}, sampling)
print("seals:", len(output.kv_transfer_params["kvguard"]["seals"]) if is_rocm else 0, flush=True)
import_module("os")._exit(0)
"""


@pytest.mark.long
@pytest.mark.parametrize(("package", "seals"), [("nixl_rocm", 1), ("none", 0)])
def test_an_engine_starts_and_is_guarded(version, tmp_path, package, seals):
    own = {
        "KVGUARD_ATTACH": "true",
        "KVGUARD_REQUIRED": "true",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
    }
    command = [sys.executable, "-c", ENGINE, saved("plain", tmp_path), package]
    done = subprocess.run(
        command, env=environment(version) | own, capture_output=True, text=True, timeout=600
    )
    text = done.stdout + done.stderr
    assert f"seals: {seals}" in text, text[-3000:]
    assert ("not covered: nothing" in text, "failed in a hook" in text) == (True, False)
