import os
from multiprocessing.util import Finalize
from typing import Annotated

from typer import Option

from kvguard.cli.serving import KeyFile, set_up_process, stop_on_signals
from kvguard.sidecar.options import Options


def sidecar(
    notices: Annotated[str, Option(help="Where this pod's workers connect.")] = Options.notices,
    seals: Annotated[
        str, Option(help="Where other sidecars fetch seals: in a cluster, tcp://POD_IP:9744.")
    ] = Options.seals,
    http: Annotated[str, Option(help="HOST:PORT of /metrics, /healthz and /readyz.")] = Options.http,
    collector: Annotated[
        str, Option(envvar="KVGUARD_COLLECTOR", help="A central collector, to send events to as well.")
    ] = "",
    peers: Annotated[str, Option(help="The networks in which other sidecars may be.")] = Options.peers,
    staging: Annotated[str, Option(help="Memory for KV. A quarter must hold one block.")] = Options.staging,
    bytes_per_second: Annotated[
        str, Option(help="The most that it reads, on average.")
    ] = Options.bytes_per_second,
    read_timeout: Annotated[
        float, Option(min=0.01, max=600, help="Seconds for one read.")
    ] = Options.read_timeout,
    seal_timeout: Annotated[
        float, Option(min=0.01, max=600, help="Seconds to wait for a seal.")
    ] = Options.seal_timeout,
    scan_released: Annotated[
        bool, Option("--scan-released", help="Also scan the blocks of finished requests, with spare budget.")
    ] = False,
    allow_tcp: Annotated[
        bool, Option("--allow-tcp", help="Read over TCP too. A sidecar that dies then can abort its worker.")
    ] = False,
    key_file: KeyFile = None,
) -> None:
    """Check a worker's transfers from a process of its own, over NIXL. It only observes."""
    options = Options(**locals())
    os.environ["KVGUARD_KEY_FILE"] = str(key_file or "")  # where agents look for it
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    from kvguard.sidecar.service import Sidecar

    set_up_process()
    service = Sidecar(options)
    stop_on_signals(service.stop)
    addresses = f"notices on {service.notices}, metrics on {service.http}/metrics, seals on {service.seals}"
    print(addresses, flush=True)
    service.run()
    # NIXL's libraries crash at exit beside the system's RDMA providers. This runs after the last events.
    Finalize(None, os._exit, (0,), exitpriority=-1)
