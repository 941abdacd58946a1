"""Starts an engine's server by forking a process that has imported the engine already."""

import gc
import multiprocessing
import os


class ForkedProcess:
    """It has the methods of `subprocess.Popen` that the tests use, and leads a process group."""

    def __init__(self, preloaded, serve, arguments, variables, log):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(preloaded)
        self._process = context.Process(target=_run, args=(serve, arguments, variables, log))
        self._process.start()
        self.pid, self.wait, self.kill = self._process.pid, self._process.join, self._process.kill

    def poll(self):
        return self._process.exitcode


def _run(serve, arguments, variables, log):
    os.setsid()
    gc.freeze()  # An engine collects several times as it starts, and each would copy all that was imported.
    with open(log, "a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    os.environ.update(variables)
    os.chdir(variables.get("PWD", "."))
    serve(arguments)
