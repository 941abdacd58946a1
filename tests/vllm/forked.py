"""Starts a vLLM server by forking a process that has imported vLLM already.

A server spends some 30 seconds of a core on imports: in its API process, in its engine's, and in one that
inspects the model. Here all servers of a run share one such import.
"""

import multiprocessing
import sys
from importlib import import_module

from tests.forked import ForkedProcess

# A module that a release lacks is skipped.
_PRELOADED = [
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.run_batch",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.layers.quantization.compressed_tensors.utils",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.distributed.kv_transfer.kv_connector.v1.nixl",
    "vllm.distributed.kv_transfer.kv_connector.v1.mooncake.mooncake_connector",
    "vllm.entrypoints.anthropic.api_router",
    "vllm.entrypoints.generate.structured_decisions.api_router",
    "vllm.entrypoints.launchers.run_batch",
    "vllm.entrypoints.openai.chat_completion.api_router",
    "vllm.entrypoints.openai.decisions.api_router",
    "vllm.entrypoints.openai.responses.api_router",
    "vllm.entrypoints.scale_out.render.api_router",
    "vllm.entrypoints.scale_out.token_in_token_out.api_router",
    "model_hosting_container_standards.sagemaker",
    "uvicorn.protocols.websockets.auto",
    "kvguard.integrations.vllm.worker",
    "tests.vllm.servers",
]


def forked_server(arguments, variables, log):
    return ForkedProcess(_PRELOADED, _serve, arguments, variables, log)


def _serve(arguments):
    # On a CPU vLLM spawns its processes, for the sake of OpenMP's threads. These servers have only one.
    forking = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda _=None: forking
    import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda inspect: inspect()
    if any("LMCache" in each for each in arguments):
        # On a CPU, 0.32 looks into every module's objects, and trips over one that LMCache's numba brings.
        import_module("llvmlite.binding.ffi")._lib_fn_wrapper.get = lambda *_: None
    sys.argv = ["vllm", *arguments]
    import_module("vllm.entrypoints.cli.main").main()
