import json
import re
from collections.abc import Collection, Iterator
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from kvguard.cli import dump_options as shared
from kvguard.cli.layer_map import as_text, check_map_file, save_map
from kvguard.cli.terminal import console, plain, plural

if TYPE_CHECKING:
    from kvguard.dumps.diff import Change, Difference, Place

_MAX_CHANGES = 12
_DIFFERS = "differs by more than rounding"


def diff(
    a: Annotated[Path, typer.Argument(help="Saved KV or evidence: the sender's, or the good one.")],
    b: Annotated[Path, typer.Argument(help="The same from the receiver, or the one in doubt.")],
    dims: shared.Dims = None,
    format: shared.FormatName = None,
    tokens: shared.Tokens = None,
    layers: shared.Layers = "*",
    model: shared.Model = None,
    blocks_a: Annotated[str | None, typer.Option(help="A's block table, such as 7,3,10-15.")] = None,
    blocks_b: Annotated[str | None, typer.Option(help="B's block table.")] = None,
    dims_b: Annotated[str | None, typer.Option(help="B's axes, where they are not A's.")] = None,
    map_file: shared.MapFile = None,
    as_json: shared.AsJson = False,
) -> None:
    """Say where and how B's KV differs from A's. Exits with 0 if alike, 1 if not, 2 if it cannot compare."""
    from kvguard.dumps.diff import diff_dumps
    from kvguard.dumps.dump import Dump, Options

    check_map_file(map_file)
    options = Options(dims, format, blocks_a, tokens, layers, model)
    with TemporaryDirectory() as scratch:
        ours = Dump(a, options, Path(scratch))
        theirs = Dump(b, options._replace(blocks=blocks_b, dims=dims_b or dims), Path(scratch))
        with shared.progress_bar(ours.num_bytes) as advance:
            found = diff_dumps(ours, theirs, advance)
    if not (found.changes or found.unlike):
        shared.refuse_if_unread(f"{found.rows:,} rows are alike", [*ours.unread, *theirs.unread])
    if as_json:
        changes = [
            {name: sorted(v) if isinstance(v, set | dict) else v for name, v in vars(each).items()}
            for each in found.changes
        ]
        report = {name: getattr(found, name) for name in ("rows", "unlike", "notes", "largest", "relative")}
        assumed = {"a": shared.assumptions(ours), "b": shared.assumptions(theirs)}
        first = found.first and asdict(found.first)
        report["other_files"] = {"a": ours.other_files, "b": theirs.other_files}
        print(json.dumps({**report, "changes": changes, "first": first, "assumed": assumed}))
    else:
        notes = [
            f"{side}: {note}" for side, own in (("A", ours), ("B", theirs)) for note in shared.notes_on(own)
        ]
        _show(found, notes)
    if map_file:
        save_map(found.map, map_file, _DIFFERS)
    raise typer.Exit(1 if found.changes or found.unlike else 0)


def _show(found: "Difference", notes: list[str]) -> None:
    out = console()
    for note in [*notes, *found.notes]:
        out.print(plain(note, "dim"), soft_wrap=True)
    for sentence in found.unlike[:5]:
        out.print(plain(sentence, "yellow"), soft_wrap=True)
    changed = sum(each.rows for each in found.changes)
    out.print(
        f"{changed:,} of the {found.rows:,} rows that both have differ. A row is one token of one head."
    )
    if found.first:
        out.print(plain(f"first: {_format_place(found.first)}"), soft_wrap=True)
    if found.largest:
        out.print(
            f"the largest difference is {found.largest:.4g}, and the relative L2 error {found.relative:.3g}"
        )
    for each in found.changes[:_MAX_CHANGES]:
        bits = f", {each.bits} {plural('bit', each.bits)} in all" if each.how == "bits flipped" else ""
        style = "bold" if each.how == "only rounding" else "bold red"
        out.print(plain(f"{each.how}: {each.rows:,} {plural('row', each.rows)}{bits}", style))
        layers = shared.some_names(each.layers)
        where = f"in {layers}"
        if each.parts:
            heads = f", heads {_format_range(each.heads)}" if each.heads else ""
            rows = f"tokens {_format_range(each.tokens)}{heads}"
            where = f"{rows}, parts {shared.some_names(each.parts)}, layers {layers}"
        out.print(plain(f"  {where}"), soft_wrap=True)
    if len(found.changes) > _MAX_CHANGES:
        out.print(f"and {len(found.changes) - _MAX_CHANGES} rarer ways, which --json lists")
    if swaps := list(_swapped_heads(found.changes)):
        out.print(f"swapped heads: {shared.some_names(swaps)}", style="bold red")
    if found.map.has_marks:
        out.print("", as_text(found.map, out.width, _DIFFERS), sep="\n", end="")


def _swapped_heads(changes: "list[Change]") -> Iterator[str]:
    matches = ((re.fullmatch(r"another head's: that of head (\S+)", own.how), own.heads) for own in changes)
    moves = {(head, head + int(match[1])) for match, heads in matches if match for head in heads}
    return (f"{one} and {other}" for one, other in sorted(moves) if one < other and (other, one) in moves)


def _format_place(place: "Place") -> str:
    where = ", ".join(filter(None, [place.sequence, place.layer]))
    if place.token is not None:
        head = "" if place.head is None else f", head {place.head}"
        where += f", token {place.token}{head} of {place.part}"
    values = (
        f"{side} has {value}" + (f" at {index}" if index is not None else "")
        for side, value, index in zip("AB", place.values, place.index, strict=True)
    )
    return f"{where}: {', and '.join(values)}"


def _format_range(numbers: Collection[int]) -> str:
    return f"{min(numbers)} to {max(numbers)}" if len(numbers) > 1 else str(min(numbers))
