import os
from pathlib import Path
from typing import Annotated

import typer

from kvguard.cli.client_options import TIMEOUT, Model, Timeout
from kvguard.cli.serving import KeyFile
from kvguard.cli.terminal import console, plain
from kvguard.client.drill import drill as run_drill
from kvguard.client.server import Server, ServerError, api_key
from kvguard.drill_salts import MIN_SECRET_LENGTH
from kvguard.events import Incident, Settings, publisher_for
from kvguard.events.keys import read_keys
from kvguard.events.settings import collector_endpoints, http_host_and_port
from kvguard.events.sockets import NO_ANSWER_FIX, answers

_NOT_PROVEN = (
    "That page proves only the way from here to your pager. It does not prove that any server is guarded, "
    "that workers reach the collector, or that their transfers are verified. `kvguard drill URL` does."
)


def drill(
    url: Annotated[
        str | None, typer.Argument(help="A router or a server. The secret is read from KVGUARD_DRILL_SECRET.")
    ] = None,
    page: Annotated[
        str, typer.Option(help="With a URL: the collector's --http address. Default: port 9742 of its host.")
    ] = "",
    model: Model = "",
    timeout: Timeout = TIMEOUT,
    collector: Annotated[
        str, typer.Option(envvar="KVGUARD_COLLECTOR", help="The collector's --events address.")
    ] = "tcp://127.0.0.1:9741",
    key_file: KeyFile = None,
) -> None:
    """Have a server damage our request, and show it caught. With no URL, only test the way to the pager."""
    if not (endpoints := collector_endpoints(collector)):
        raise ValueError("--collector is empty")
    if url is None:
        return _send_finding(endpoints, key_file)
    if len(secret := os.environ.get("KVGUARD_DRILL_SECRET", "").strip()) < MIN_SECRET_LENGTH:
        raise ValueError("set KVGUARD_DRILL_SECRET to the `drill_secret` of the servers' control file")
    host = endpoints[0].removeprefix("tcp://").rpartition(":")[0] if "tcp://" in endpoints[0] else "127.0.0.1"
    server, is_passed = Server(url, timeout, model, api_key()), True
    try:
        for stage in run_drill(
            server, secret, "http://{}:{}".format(*http_host_and_port(page or f"{host}:9742"))
        ):
            is_passed &= stage.is_passed
            outcome = plain("passed ", "green") if stage.is_passed else plain("failed ", "red")
            console().print(plain(f"{stage.name:10}") + outcome + plain(stage.detail), soft_wrap=True)
    except ServerError as error:
        raise OSError(f"{server.url}: {error}") from None
    raise typer.Exit(0 if is_passed else 1)


def _send_finding(endpoints: list[str], key_file: Path | None) -> None:
    keys, name = read_keys(key_file, "agent"), f"drill-{os.urandom(4).hex()}"
    identity = Settings.from_environment().identity.model_copy(update={"role": "drill"})
    labels = {"check": "drill", "kind": "drill", "blame": "none", "action": "continue", "request_id": name}
    nothing = {"seal_ids": [], "num_bad_blocks": 0, "bad_blocks": [], "places": []}
    detail = "this is a drill, and nothing is wrong"
    incident = Incident.model_validate({**labels, **nothing, "detail": detail})
    for endpoint in endpoints:
        if not answers(endpoint, keys):
            raise OSError(f"no answer at {endpoint}: {NO_ANSWER_FIX}")
        publisher = publisher_for(endpoint, identity, keys)
        publisher.record("drill", "corrupt", incident=incident)
        publisher.close()
        print(f"Sent {name} to {endpoint}. KVGuardDrill should page you within a minute.")
    print(_NOT_PROVEN)
