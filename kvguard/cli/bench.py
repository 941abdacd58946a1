import json
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from kvguard.cli.client_options import TIMEOUT, Model, Timeout
from kvguard.cli.terminal import console, progress_bar
from kvguard.client.cost import MIN_ROUNDS, Cost, Load, measure
from kvguard.client.server import Server, ServerError, api_key

_TOKENS_PER_SENTENCE = 8
_UNITS = {
    "throughput": (1, "tokens/s"),
    "time_to_first_token": (1000, "ms"),
    "time_between_tokens": (1000, "ms"),
}
_UNCONFIRMED = (
    "This address could not confirm that the checks were switched. If a server does not read these control "
    "files within three seconds, the ratios hide its cost."
)


def bench(
    url: Annotated[str | None, typer.Argument(help="A guarded server, or its router.")] = None,
    control_file: Annotated[
        list[Path] | None,
        typer.Option(
            envvar="KVGUARD_CONTROL_FILE", help="With a URL: the servers' control file, or several."
        ),
    ] = None,
    rounds: Annotated[
        int, typer.Option(min=MIN_ROUNDS, max=10_000, help="With a URL: turns with the checks on, and off.")
    ] = 10,
    clients: Annotated[int, typer.Option(min=1, max=1024, help="With a URL: requests at once.")] = 32,
    prompt_tokens: Annotated[
        int, typer.Option(min=16, max=1_000_000, help="With a URL: of each request.")
    ] = 1024,
    model: Model = "",
    timeout: Timeout = TIMEOUT,
    device: Annotated[str | None, typer.Option(help="cpu or cuda. Default: each that is here.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Only the headline cases.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw them, to this .svg or .png file.")] = None,
    only: Annotated[str | None, typer.Option(help="scan or engine. Default: both.")] = None,
) -> None:
    """Measure what the checks cost the server at a URL. With none, time the kernels, in minutes and 4 GiB."""
    if url is None:
        from kvguard.bench import main

        return main(device and device.lower(), quick, as_json, plot, only and only.lower())
    if device or quick or plot or only:
        raise ValueError("--device, --quick, --plot and --only are for the kernels, and take no URL")
    if not (files := list(dict.fromkeys(path.resolve() for path in control_file or ()))):
        raise ValueError("give the servers' control file, as --control-file or KVGUARD_CONTROL_FILE")
    server = Server(url, timeout, model, api_key())
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the control file is restored
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        with progress_bar("Measuring", 2 * rounds) as advance:
            load = Load(clients, prompt_tokens // _TOKENS_PER_SENTENCE)
            cost = measure(server, files, load, rounds, advance)
    except ServerError as error:
        raise OSError(f"{server.url}: {error}") from None
    if as_json:
        ratios = {name: ratio._asdict() for name, ratio in cost.ratios.items()}
        print(json.dumps({"ratios": ratios, "is_confirmed": cost.is_confirmed}))
    else:
        _print_cost(cost)


def _print_cost(cost: Cost) -> None:
    table = Table("", "Checks on", "Checks off", "On / off", "95% interval", box=None, pad_edge=False)
    for name, own in cost.ratios.items():
        factor, unit = _UNITS[name]
        means = (f"{factor * mean:,.1f} {unit}" for mean in (own.on, own.off))
        table.add_row(name.replace("_", " "), *means, f"{own.ratio:.3f}", f"{own.low:.3f} to {own.high:.3f}")
    console().print(table)
    console().print("With the checks off, kvguard's hooks and its record of the blocks still run.")
    if not cost.is_confirmed:
        console().print(_UNCONFIRMED, style="yellow")
