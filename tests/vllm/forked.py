"""Starts a vLLM server by forking a process that has imported vLLM already.

A server spends some 30 seconds of a core on imports: in its API process, in its engine's, and in one that
inspects the model. Here all servers of a run share one such import.
"""

import multiprocessing
import os
import sys
from importlib import import_module

_PRELOADED = [
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.run_batch",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.llama",
]


class ForkedServer:
    """It has the methods of `subprocess.Popen` that a `Server` uses."""

    def __init__(self, arguments, variables, log):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._process = context.Process(target=_serve, args=(arguments, variables, log))
        self._process.start()
        self.pid, self.wait, self.kill = self._process.pid, self._process.join, self._process.kill

    def poll(self):
        return self._process.exitcode


def _serve(arguments, variables, log):
    os.setsid()
    with open(log, "a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    os.environ.update(variables)
    os.chdir(variables.get("PWD", "."))
    # On a CPU vLLM spawns its processes, for the sake of OpenMP's threads. These servers have only one.
    forking = multiprocessing.get_context("fork")
    multiprocessing.get_context = lambda _=None: forking
    import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda inspect: inspect()
    if any("LMCache" in each for each in arguments):
        # On a CPU, 0.32 looks into every module's objects, and trips over one that LMCache's numba brings.
        import_module("llvmlite.binding.ffi")._lib_fn_wrapper.get = lambda *_: None
    sys.argv = ["vllm", *arguments]
    import_module("vllm.entrypoints.cli.main").main()
