"""Sidecars for real servers, and outages under those servers' traffic."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count

import psutil

from tests.servers import eventually, frozen, sidecar_with, socket_path


class Sidecars(ExitStack):
    """The usual timeout is longer than a server's own, so that busy cores leave no check unverified."""

    def __init__(self, *names, timeout=100):
        super().__init__()
        self.paths = {name: self.enter_context(socket_path()) for name in names}
        self.running = {}
        self._timeout = timeout

    def variables(self, name):
        own = {"ATTACH": "true", "SIDECAR": self.paths[name], "CHECK_TIMEOUT": str(self._timeout)}
        return tuple((f"KVGUARD_{name}", value) for name, value in own.items())

    def start(self, *names):
        for name in names:
            self.running[name] = self.enter_context(sidecar_with("--notices", self.paths[name]))

    def wait(self):
        eventually(lambda: all(each.is_ready() for each in self.running.values()))

    def frozen(self, name):
        return frozen(self.running[name].process)

    def outages(self, number, servers, is_right):
        """Kills and freezes sidecars, and freezes servers, while requests that `is_right` makes go on."""
        is_over = threading.Event()

        def traffic():
            answers = []
            while not is_over.is_set():
                answers.append(is_right(next(numbers)))
            return answers

        def freeze(*processes):
            for process in processes:
                process.suspend()
            time.sleep(self._timeout * 0.7)  # which is past the wait for one answer
            for process in processes:
                process.resume()

        numbers, names = count(), list(self.paths)
        with ThreadPoolExecutor() as threads:
            clients = [threads.submit(traffic) for _ in range(3)]
            try:
                for turn in range(number):
                    name, kind = names[turn % len(names)], turn % 3
                    sidecar = self.running[name].process
                    if kind == 0:
                        sidecar.kill()
                        sidecar.wait()
                        self.start(name)
                    else:
                        freeze(*[psutil.Process(sidecar.pid)] if kind == 1 else processes_of(servers[name]))
                    time.sleep(1)
                    self.wait()
            finally:
                is_over.set()
            return [answer for client in clients for answer in client.result()]


def processes_of(server):
    return [own := psutil.Process(server.process.pid), *own.children(recursive=True)]


def descriptors(*servers):
    return sum(process.num_fds() for server in servers for process in processes_of(server))
