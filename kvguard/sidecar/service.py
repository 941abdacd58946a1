"""Opens the sidecar's sockets, and takes its workers. For its metrics it holds a collector."""

import os
import socket
import threading
from contextlib import ExitStack, closing
from ipaddress import ip_address
from pathlib import Path
from time import monotonic

import zmq

from kvguard.collector import Collector
from kvguard.collector.web import TEXT, Unavailable
from kvguard.events.keys import read_keys
from kvguard.events.settings import collector_endpoints, host_and_port, zmq_endpoint
from kvguard.events.sockets import Listener
from kvguard.sidecar.address import SEALS_PORT, claim_folder, events_endpoint, notices_path, own_address
from kvguard.sidecar.options import Options
from kvguard.sidecar.readers import Readers
from kvguard.sidecar.relay import RelayingState
from kvguard.sidecar.seal_desk import SealDesk
from kvguard.sidecar.seal_exchange import SealFetcher
from kvguard.sidecar.session import Session

MAX_WORKERS = 64
PEER_REQUESTS_PER_SECOND = 5_000  # of one other sidecar
_PROBLEM_SECONDS = 10  # A worker that was refused tries again sooner than this.


class Sidecar:
    """Listens from the moment that it is made. Port 0 of `seals` or `http` takes a free port."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._stopping = False
        self._sessions = set[Session]()
        self._problem = "", 0.0  # of the latest worker that was refused, and until when it counts
        self.notices, seals = notices_path(options.notices), _seals_endpoint(options.seals)
        keys, networks = read_keys(options.key_file, "agent"), options.networks()
        state = RelayingState(collector_endpoints(options.collector), keys)
        # Over TCP the worker's UCX serves each read, and aborts the worker if the reader dies meanwhile.
        os.environ["UCX_PROTO_EMULATION_ENABLE"] = "y" if options.allow_tcp else "n"
        self._readers = Readers(options)
        with ExitStack() as stack:
            self._workers = stack.enter_context(_listen(self.notices))
            limits = {"max_bytes": 512, "per_second": PEER_REQUESTS_PER_SECOND, "queue": 1024}
            listener = Listener(zmq.ROUTER, seals, "other sidecars", state.refusals, keys=keys, **limits)
            stack.callback(listener.close)
            fetcher = stack.enter_context(closing(SealFetcher(networks, options.seal_timeout, keys)))
            self._seals = SealDesk(listener, fetcher, state.refusals)
            events = events_endpoint(self.notices)
            self._collector = Collector(events, options.http, state, more={"/readyz": (TEXT, self._ready)})
            Path(events.removeprefix("ipc://")).chmod(0o600)
            self._parts = stack.pop_all()
        self.seals, self.http = listener.endpoint, self._collector.http

    def run(self) -> None:
        """Serves until `stop` is called."""
        (collecting := threading.Thread(target=self._collector.run, daemon=True)).start()
        with self._parts:
            while not self._stopping:
                if not collecting.is_alive():
                    raise RuntimeError("the sidecar's metrics have failed")
                if self._workers.fileno() in self._seals.serve([self._workers.fileno()]):
                    self._accept()

    def stop(self) -> None:
        """A signal handler or another thread may call this."""
        self._stopping = True

    def _accept(self) -> None:
        connected, _ = self._workers.accept()
        if len(self._sessions) >= MAX_WORKERS:
            self._problem = f"this sidecar already has {MAX_WORKERS}", monotonic() + _PROBLEM_SECONDS
            connected.close()
            return
        self._sessions.add(session := Session(connected, self._readers, self._seals, self._options))
        threading.Thread(target=self._serve, args=(session,), name="kvguard-worker", daemon=True).start()

    def _serve(self, session: Session) -> None:
        try:
            session.run()
        finally:
            self._sessions.remove(session)
        if session.problem:
            self._problem = session.problem, monotonic() + _PROBLEM_SECONDS

    def _ready(self, _: str) -> list[str]:
        problem, until = self._problem
        if monotonic() < until:
            raise Unavailable(f"a worker is not checked: {problem}")
        if not (sessions := list(self._sessions)):
            raise Unavailable(f"no worker has connected to {self.notices}")
        if not all(session.is_up for session in sessions):
            raise Unavailable("a worker is connecting")
        return ["ok\n"]


def _listen(path: Path) -> socket.socket:
    """A worker's hello is the key to its memory. So only this user, and root, can open the socket."""
    try:
        claim_folder(path)
        with socket.socket(socket.AF_UNIX) as own, socket.socket(socket.AF_UNIX) as probe:
            if not probe.connect_ex(str(path)):
                raise FileExistsError("another sidecar is there: give each its own --notices")
            if path.is_socket():
                path.unlink()
            own.bind(str(path))
            path.chmod(0o600)
            own.listen(MAX_WORKERS)
            return own.dup()
    except OSError as error:
        raise OSError(f"cannot listen for workers on {path}: {error.strerror or error}") from None


def _seals_endpoint(given: str) -> str:
    try:
        endpoint = zmq_endpoint(given or f"{own_address()}:{SEALS_PORT}")
        host, _ = host_and_port(endpoint.removeprefix("tcp://"))
        address = ip_address({"localhost": "127.0.0.1", "*": "0.0.0.0"}.get(host, host.strip("[]")))
    except ValueError:
        raise ValueError(f"--seals needs tcp://IP:PORT, not {given!r}") from None
    if address.is_unspecified:
        raise ValueError("--seals goes into tickets: give the address at which other sidecars reach this one")
    return endpoint
