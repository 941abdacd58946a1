import typer
from rich.table import Table

from kvguard.cli.examinations import examine
from kvguard.cli.terminal import console, plain

_COLOURS = {"ok": "green", "absent": "yellow", "failed": "red"}


def doctor() -> None:
    """Test the backends, NIXL and the way to the collector. Exits with 1 if any of them failed."""
    results, table = list(examine()), Table(box=None, show_header=False, pad_edge=False)
    for subject, state, detail in results:
        table.add_row(subject, plain(state, _COLOURS[state]), plain(detail))
    table.columns[2].overflow = "fold"
    console().print(table)
    raise typer.Exit(1 if any(result.state == "failed" for result in results) else 0)
