import gc
from pathlib import Path
from typing import Annotated

import typer

from kvguard.cli.serving import KeyFile, set_up_process, stop_on_signals
from kvguard.state_folder import state_folder


def _own_folder(http: str) -> Path | None:
    """Each collector of a host has its own port. One that takes any free port has no successor."""
    from kvguard.events.settings import http_host_and_port

    _, port = http_host_and_port(http)
    return state_folder(f"collector-{port}") if port else None


def collector(
    events: Annotated[
        str, typer.Option(help="Where agents send events: their KVGUARD_COLLECTOR.")
    ] = "tcp://127.0.0.1:9741",
    http: Annotated[
        str,
        typer.Option(help="HOST:PORT of the incident page, /metrics, /suspects, /incidents and /healthz."),
    ] = "127.0.0.1:9742",
    state_dir: Annotated[
        Path | None,
        typer.Option(
            help="The folder in which incidents survive a restart. The default is in ~/.local/state/kvguard."
        ),
    ] = None,
    keep_incidents: Annotated[
        int, typer.Option(min=1, max=1_000_000, help="The most that are kept.")
    ] = 10_000,
    keep_days: Annotated[int, typer.Option(min=1, max=3650, help="How long they are kept.")] = 14,
    key_file: KeyFile = None,
    advertise: Annotated[
        str, typer.Option(help="The KVGUARD_COLLECTOR that the page gives, where that is not --events.")
    ] = "",
    peers: Annotated[
        str,
        typer.Option(help="The --http addresses of the other collectors of the same workers, with commas."),
    ] = "",
) -> None:
    """Turn agents' events into Prometheus metrics and incidents."""
    from kvguard.collector import Collector, State
    from kvguard.collector.peers import http_addresses
    from kvguard.events.keys import read_keys

    set_up_process()
    # At the default, each scrape of a large fleet would walk over all that is kept of it several times.
    gc.set_threshold(100_000)
    keys = read_keys(key_file, "collector")
    state = State(state_dir or _own_folder(http), keep_incidents, keep_days, peers=http_addresses(peers))
    service = Collector(events, http, state, keys, advertised=advertise)
    stop_on_signals(service.stop)
    print(f"events on {service.events}, metrics on {service.http}/metrics", flush=True)
    service.run()
