import json
import re
import signal
import sys
from contextlib import AbstractContextManager, nullcontext
from enum import Enum
from typing import Annotated, Any

import typer
from rich.table import Table
from rich.text import Text

from kvguard.cli.terminal import console, plain

_COLOURS = {"ok": "green", "corrupt": "red", "unverified": "yellow"}


class KvDtype(str, Enum):
    bf16 = "bf16"
    fp8 = "fp8"


def demo(
    kv_dtype: Annotated[
        KvDtype, typer.Option(case_sensitive=False, help="The cache's format.")
    ] = KvDtype.bf16,
    model: Annotated[
        str, typer.Option(help="A Llama-style chat model: its name on Hugging Face, or a folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    sidecar: Annotated[bool, typer.Option("--sidecar", help="Have sidecars read the caches.")] = False,
    collector: Annotated[str, typer.Option(help="A collector of yours, to send the events to as well.")] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON array, with a row a run.")] = False,
) -> None:
    """Move a real model's KV cache between processes over NIXL, damage it, and watch kvguard recover."""
    from kvguard.demo import Demo, SidecarDemo

    out, progress = console(), console(stderr=True)

    def step(text: str) -> AbstractContextManager[object]:
        if progress.is_terminal:
            return progress.status(plain(text))
        progress.print(text, soft_wrap=True)
        return nullcontext()

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    runs = []
    with (SidecarDemo if sidecar else Demo)(model, kv_dtype.value, collector) as cluster:
        with step(f"Loading {model} into a prefill and a decode process (the first run downloads it) ..."):
            prompt = cluster.start()
        if not as_json:
            out.print("Prompt:", plain(prompt), end="\n\n")
        for fault in cluster.faults:
            with step(f"Running: {fault.name} ...") if as_json or progress.is_terminal else nullcontext():
                runs.append(cluster.run(fault))
            if not as_json:
                out.print(fault.description, style="bold")
                out.print(_table(runs[-1]), "")
        if as_json:
            print(json.dumps(runs, indent=2))
        else:
            out.print("From the collector's /metrics, without the series that are zero", style="bold")
            print(*cluster.metrics(), sep="\n")
    raise typer.Exit(0 if all(run["recovered"] and run["as_expected"] for run in runs) else 1)


def _quoted(text: str) -> Text:
    if not (stuck := re.search(r"(.{2,}?)\1{4,}$", text)):
        return plain(repr(text))
    start = f"{text[: stuck.start()]!r}, then " if stuck.start() else ""
    return plain(f"{start}{stuck[1]!r}, {len(stuck[0]) // len(stuck[1])} times")


def _table(run: dict[str, Any]) -> Table:
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    table.add_column(style="dim", min_width=9)
    table.add_column(overflow="fold")
    verdict = plain(run["status"], _COLOURS[run["status"]])
    if run["status"] == "ok":
        table.add_row("verdict", verdict)
        table.add_row("answer", _quoted(run["text"]))
        return table
    table.add_row("unguarded", _quoted(run["unguarded_text"]))
    table.add_row("verdict", verdict + plain(f", blame {run['blame']}, blocks {run['bad_blocks']}"))
    table.add_row("", plain(run["detail"]))
    label = plain("recovered", "green") if run["recovered"] else plain("NOT recovered", "red")
    table.add_row(label, _quoted(run["text"]))
    return table
