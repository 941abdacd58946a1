import logging
import signal
from typing import Annotated

import typer


def collector(
    events: Annotated[
        str, typer.Option(help="Where agents send events: their KVGUARD_COLLECTOR.")
    ] = "tcp://127.0.0.1:9741",
    http: Annotated[
        str, typer.Option(help="HOST:PORT of /metrics, /incidents and /healthz.")
    ] = "127.0.0.1:9742",
) -> None:
    """Turn agents' events into Prometheus metrics and incidents."""
    from kvguard.collector import Collector

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    service = Collector(events, http)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: service.stop())
    print(f"events on {service.events}, metrics on {service.http}/metrics", flush=True)
    service.run()
