import os
from typing import Annotated

from typer import Option

from kvguard.cli.serving import KeyFile, set_up_process, stop_on_signals
from kvguard.sidecar.options import Options


def sidecar(
    notices: Annotated[
        str, Option(help="The path of the workers' socket, or 127.0.0.1:PORT for a second sidecar on a host.")
    ] = "",
    seals: Annotated[
        str, Option(help="Where other sidecars fetch seals. By default, port 9744 of this host's own IP.")
    ] = "",
    http: Annotated[str, Option(help="HOST:PORT of /metrics, /healthz and /readyz.")] = Options.http,
    collector: Annotated[
        str,
        Option(envvar="KVGUARD_COLLECTOR", help="A central collector, to pass the workers' events on to."),
    ] = "",
    peers: Annotated[str, Option(help="The networks in which other sidecars may be.")] = Options.peers,
    staging: Annotated[
        str, Option(help="A limit on its memory for KV. By default a thread has 4MiB, or one block.")
    ] = "",
    bytes_per_second: Annotated[
        str, Option(help="A limit on what it reads, on average. By default, all that it can.")
    ] = "",
    read_timeout: Annotated[
        float, Option(min=0.01, max=600, help="Seconds for one read.")
    ] = Options.read_timeout,
    seal_timeout: Annotated[
        float, Option(min=0.01, max=600, help="A limit on the wait for a seal, in seconds.")
    ] = Options.seal_timeout,
    scan_released: Annotated[
        bool, Option("--scan-released", help="Scan the blocks that a SidecarClient has released.")
    ] = False,
    allow_tcp: Annotated[
        bool, Option("--allow-tcp", help="Read over TCP too. A sidecar that dies then can abort its worker.")
    ] = False,
    key_file: KeyFile = None,
) -> None:
    """Read a server's KV cache for its checks, from a process of its own, over NIXL."""
    options = Options(**locals())
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    from kvguard.sidecar.service import Sidecar

    set_up_process()
    service = Sidecar(options)
    stop_on_signals(service.stop)
    addresses = f"notices on {service.notices}, metrics on {service.http}/metrics, seals on {service.seals}"
    print(addresses, flush=True)
    service.run()
    # NIXL's libraries crash at exit beside the system's RDMA providers.
    os._exit(0)
