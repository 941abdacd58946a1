import json
import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from math import ceil, log2
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.table import Table
from rich.text import Text

from kvguard.cli.client_options import TIMEOUT, Model, Timeout
from kvguard.cli.serving import KeyFile, set_up_process, stop_on_signals
from kvguard.cli.terminal import console, plain, progress_bar
from kvguard.client import baseline as baselines
from kvguard.client.judge import Result
from kvguard.client.paths import DEFAULT_TOKENS, MIN_TOKENS, REQUESTS
from kvguard.client.probe import Probed, status_of
from kvguard.client.probe import probe as run_probe
from kvguard.client.publishing import ProbePublisher
from kvguard.client.server import Server, api_key
from kvguard.client.targets import targets
from kvguard.events.keys import read_keys
from kvguard.events.settings import collector_endpoints

_EXIT_STATUS = {"right": 0, "wrong": 1, "inconclusive": 2}
_COLOURS = {"right": "green", "wrong": "red", "inconclusive": "yellow", "not tested": "dim"}
_BARS = "▁▂▃▄▅▆▇█"
_BARS_UP_TO_LIMIT = 5
_ONLY_ITSELF = "It agrees with itself. To test its weights too, give more servers or --against."


def probe(
    url: Annotated[
        list[str],
        typer.Argument(
            help="Servers or routers of one model: URL, NAME=URL, or dns+URL for all its addresses."
        ),
    ],
    model: Model = "",
    tokens: Annotated[
        int, typer.Option(min=MIN_TOKENS, max=5_000_000, help="The most prompt tokens that a server gets.")
    ] = DEFAULT_TOKENS,
    save: Annotated[
        Path | None, typer.Option(help="Keep the first server's answers here, if all is right.")
    ] = None,
    against: Annotated[Path | None, typer.Option(help="Ask the prompts of that file, and compare.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    timeout: Timeout = TIMEOUT,
    every: Annotated[
        float | None,
        typer.Option(min=1, max=86_400, help="Run for good, with these seconds between probes, and publish."),
    ] = None,
    collector: Annotated[
        str, typer.Option(envvar="KVGUARD_COLLECTOR", help="With --every: the collector's --events address.")
    ] = "",
    key_file: KeyFile = None,
) -> None:
    """Test from outside whether servers compute rightly. Exits with 0 if so, 1 if not, and 2 if unsure."""
    baseline = baselines.load(against) if against else None
    find_servers = partial(targets, url, partial(Server, timeout=timeout, model=model, key=api_key()))
    if every:
        if save or not (endpoints := collector_endpoints(collector)):
            raise ValueError("--every needs --collector, and takes no --save")
        publisher = ProbePublisher(endpoints, read_keys(key_file, "agent"))
        return _probe_for_good(find_servers, tokens, baseline, every, publisher, as_json)
    if save and not save.parent.is_dir():
        raise ValueError(f"--save needs a folder that exists, and {str(save.parent)!r} is none")
    servers = find_servers()
    with progress_bar("Probing", REQUESTS * len(servers)) as advance:
        run_probe(servers, tokens, baseline, advance)
    status = status_of(servers)
    (_print_json if as_json else _print_report)(servers)
    if save and status == "right":
        baselines.save(save, servers[0].as_baseline())
    elif save:
        console(stderr=True).print(f"Nothing was saved, because the result is {status}.")
    raise typer.Exit(_EXIT_STATUS[status])


def _probe_for_good(
    find_servers: Callable[[], list[Probed]],
    tokens: int,
    baseline: baselines.Baseline | None,
    seconds: float,
    publisher: ProbePublisher,
    as_json: bool,
) -> None:
    set_up_process()
    stop_on_signals((stopping := threading.Event()).set)

    def go_on() -> None:
        if stopping.is_set():
            raise typer.Exit

    while not stopping.is_set():
        try:
            servers = find_servers()
        except OSError as error:  # a Service with no ready pod has no addresses
            logging.getLogger("kvguard").warning("%s", error)
        else:
            run_probe(servers, tokens, baseline, go_on)
            publisher.publish(servers)
            (_print_json if as_json else _print_report)(servers)
        stopping.wait(seconds)


def _print_json(servers: Sequence[Probed]) -> None:
    listed = [
        {
            "name": each.name,
            "url": each.server.url,
            "model": each.server.model,
            "status": each.status,
            "tokens_in": each.server.tokens_in,
            "tokens_out": each.server.tokens_out,
            "paths": msgspec.to_builtins(each.results),
        }
        for each in servers
    ]
    print(json.dumps({"status": status_of(servers), "servers": listed}), flush=True)


def _print_report(servers: Sequence[Probed]) -> None:
    output = console()
    for each in servers:
        server = each.server
        about = (
            f" ({server.model}, {server.tokens_in:,} tokens in, {server.tokens_out:,} out)"
            if each.sample
            else ""
        )
        output.print(plain(f"{each.name}{about}: ", "bold") + plain(each.status, _COLOURS[each.status]))
        table = Table(box=None, show_header=False)
        for result in each.results:
            table.add_row(
                result.path,
                plain(result.status, _COLOURS[result.status]),
                _plot(result),
                plain(result.detail),
            )
        for column in table.columns[:3]:
            column.no_wrap = True
        table.columns[3].overflow = "fold"
        output.print(table)
    if any(each.sample for each in servers):
        output.print(
            f"Each bar is a prompt's difference. Up to {_BARS[_BARS_UP_TO_LIMIT - 1]} is noise.", style="dim"
        )
    if status_of(servers) == "right" and servers[0].results[-1].path not in ("baseline", "peers"):
        output.print(_ONLY_ITSELF)


def _plot(result: Result) -> Text:
    """Each step up is twice the difference."""
    plot = Text()
    for difference in result.differences:
        steps = ceil(log2(difference / result.limit)) if difference else -len(_BARS)
        bar = _BARS[min(max(_BARS_UP_TO_LIMIT - 1 + steps, 0), len(_BARS) - 1)]
        plot.append(bar, "red" if difference > result.limit else "")
    return plot
