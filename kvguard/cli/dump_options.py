"""Holds what `kvguard scan` and `kvguard diff` share: their options, their progress bar and their notes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn
from typer import Option

from kvguard.cli.terminal import console, plural

if TYPE_CHECKING:
    from kvguard.dumps.dump import Dump

Dims = Annotated[
    str | None, Option(help='The axes, such as "kv block token head dim", where the guess is wrong.')
]
FormatName = Annotated[
    str | None, Option(help="The cache's own format, where a file has it as integers or bare bytes.")
]
Blocks = Annotated[str | None, Option(help="Only these blocks, in this order, such as 7,3,10-15.")]
Tokens = Annotated[int | None, Option(help="Only this many tokens from the start.")]
Layers = Annotated[str, Option(help="Only the tensors whose names match this glob.")]
Model = Annotated[
    str | None,
    Option(metavar="NAME_OR_FOLDER", help="The model of a store's files, for their shape."),
]
MapFile = Annotated[
    Path | None, Option("--map", help="Also draw the map of layers by tokens, to a .png or a .txt file.")
]
AsJson = Annotated[bool, Option("--json", help="Print the report as JSON.")]

_MAX_NOTES = 6


@contextmanager
def progress_bar(num_bytes: int) -> Iterator[Callable[[int], object]]:
    columns = BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn(), TimeRemainingColumn()
    errors = console(stderr=True)
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as progress:
        task = progress.add_task("", total=num_bytes)
        yield lambda done: progress.advance(task, done)


def assumptions(dump: "Dump") -> list[dict[str, Any]]:
    return [
        {"shape": shape, "dims": dims or None, "note": note or None, "tensors": count}
        for (shape, dims, note), count in dump.assumed.most_common()
    ]


def notes_on(dump: "Dump") -> Iterator[str]:
    """Says what was assumed of a dump, and which of its files were left out."""
    for (shape, dims, note), count in dump.assumed.most_common(_MAX_NOTES):
        which = f"{count:,} {plural('tensor', count)} of shape {shape}"
        if dims:
            yield f'assumed the axes "{dims}" for {which}' + (f"; {note}" if note else "")
        else:
            yield f"cannot tell the axes of {which}, so places are by index; {note or '--dims names them'}"
    if len(dump.assumed) > _MAX_NOTES:
        yield f"and so on for {len(dump.assumed) - _MAX_NOTES:,} more shapes"
    if dump.masks:
        yield f"-Inf is taken as healthy in {some_names(dump.masks)}"
    for each in dump.unread[:_MAX_NOTES]:
        yield f"not read: {each}"


def refuse_if_unread(result: str, unread: Sequence[str]) -> None:
    if unread:
        more = f", and {len(unread) - 1:,} more" if unread[1:] else ""
        raise ValueError(f"{result}, but this was not read: {unread[0]}{more}. --layers leaves things out")


def some_names(names: Collection[str]) -> str:
    return ", ".join(list(names)[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
