"""Defines the `kvguard` command. Subcommands import lazily, so that the collector needs no torch."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from kvguard.cli.bench import bench
from kvguard.cli.collector import collector
from kvguard.cli.demo import demo
from kvguard.cli.diff import diff
from kvguard.cli.doctor import doctor
from kvguard.cli.drill import drill
from kvguard.cli.keys import keys
from kvguard.cli.probe import probe
from kvguard.cli.quarantine import quarantine, release
from kvguard.cli.scan import scan
from kvguard.cli.sidecar import sidecar
from kvguard.cli.terminal import plain

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (demo, probe, scan, diff, collector, sidecar, keys, drill, quarantine, release, doctor, bench):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kvguard {version('kvguard')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """The integrity layer for KV caches in disaggregated LLM serving."""


def main() -> None:
    try:
        app(prog_name="kvguard")
    except Exception as error:
        # The exit status is never 1, which `scan` keeps for findings.
        cause = str(error) if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: {error}"
        print("kvguard:", "\n".join(plain(line).plain for line in cause.split("\n")), file=sys.stderr)
        sys.exit(2)
