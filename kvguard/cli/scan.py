import json
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from kvguard.cli import dump_options as shared
from kvguard.cli.layer_map import as_text, check_map_file, save_map
from kvguard.cli.terminal import console, plain, plural

if TYPE_CHECKING:
    from kvguard.dumps.dump import Dump
    from kvguard.dumps.scan import Finding, Scan

_MAX_ROWS, _TABLE_WIDTH = 40, 500


def scan(
    file: Annotated[Path, typer.Argument(metavar="PATH", help="Saved KV, or evidence: a file or a folder.")],
    dims: shared.Dims = None,
    format: shared.FormatName = None,
    blocks: shared.Blocks = None,
    tokens: shared.Tokens = None,
    layers: shared.Layers = "*",
    model: shared.Model = None,
    map_file: shared.MapFile = None,
    as_json: shared.AsJson = False,
) -> None:
    """Look for NaN and Inf in saved KV. Exits with 0 if clean, 1 on findings, 2 if any byte is unread."""
    from kvguard.dumps.dump import Dump, Options
    from kvguard.dumps.scan import scan_rows

    check_map_file(map_file)
    options = Options(dims, format, blocks, tokens, layers, model)
    with TemporaryDirectory() as scratch:
        dump = Dump(file, options, Path(scratch), whole_names=dims is not None)
        if dump.evidence and options != Options():
            raise ValueError(f"{str(file)!r} is evidence, which describes itself: leave the options out")
        with shared.progress_bar(dump.num_bytes) as advance:
            found = scan_rows(dump.rows(), advance)
    incident = dump.evidence.incident if dump.evidence else None
    if not found.scanned_bytes and not incident:
        cause = "it has only integers or packed values" if found.unscanned_bytes else "no tokens"
        raise ValueError(f"nothing was scanned: {cause}")
    unread = [*dump.unread, *(f"the opaque bytes of {name!r}" for name in sorted(found.opaque))]
    if not found.findings and not incident:
        shared.refuse_if_unread(f"{found.scanned_bytes:,} bytes have no NaN or Inf", unread)
    differs = "differs from its digest" if _mark_suspects(dump, found) else ""
    if as_json:
        report = {
            "clean": not found.findings,
            "findings": list(map(asdict, found.findings)),
            **{name: getattr(found, name) for name in ("nan", "inf", "scanned_bytes", "unscanned_bytes")},
            "unscanned": found.unscanned,
            "assumed": shared.assumptions(dump),
            "other_files": dump.other_files,
            "unread": unread,
        }
        about = dump.evidence.model_dump(exclude={"groups", "version"}) if dump.evidence else {}
        print(json.dumps(report | about))
    else:
        _show(dump, found, differs)
    if map_file:
        save_map(found.map, map_file, differs)
    raise typer.Exit(1 if found.findings or incident else 0)


def _mark_suspects(dump: "Dump", found: "Scan") -> bool:
    """Marks the blocks of evidence whose incident is a digest that differs. Says whether it has any."""
    from kvguard.dumps.marks import DIFFERS

    incident = dump.evidence.incident if dump.evidence else None
    if not incident or incident.places or incident.kind == "config_mismatch":
        return False
    for layer, marks in found.map.layers.items():
        if incident.layer in (None, layer):
            marks.clip(min=DIFFERS, out=marks)
    return True


def _show(dump: "Dump", found: "Scan", differs: str) -> None:
    out, evidence = console(), dump.evidence
    for note in shared.notes_on(dump):
        out.print(plain(note, "dim"), soft_wrap=True)
    if evidence:
        out.print(plain(f"request {evidence.request_id!r} on {evidence.agent.worker!r}"))
        if not evidence.complete:
            out.print("some blocks were left out, to stay under the cap", style="yellow")
        if incident := evidence.incident:
            summary = f"{incident.check}: {incident.kind}, blame {incident.blame}: {incident.detail}"
            out.print(plain(summary, "bold red"))
    if found.findings:
        # A long line is easier to read and to copy than names that are folded into narrow columns.
        console(width=_TABLE_WIDTH).print(_table(found.findings[:_MAX_ROWS]))
        if (more := len(found.findings) - _MAX_ROWS) > 0:
            out.print(f"and {more:,} more, which --json lists" + ("" if found.is_whole else ", and others"))
    if found.map.has_marks:
        out.print("", as_text(found.map, out.width, differs), sep="\n")
    clean = "no NaN or Inf" if evidence and evidence.incident else "clean: no NaN or Inf"
    result = f"{found.nan:,} NaN and {found.inf:,} Inf" if found.findings else clean
    out.print(result, style="bold red" if found.findings else "green", end="")
    counts = {
        "layer": len(found.layers),
        "other tensor" if found.layers else "tensor": len(found.other_tensors),
    }
    what = " and ".join(f"{count:,} {plural(noun, count)}" for noun, count in counts.items() if count)
    out.print(f" in {found.scanned_bytes:,} bytes of {what or 'no layer'}")
    if found.unscanned_bytes:
        note = f"{found.unscanned_bytes:,} more bytes are integers, packed or opaque, and were not scanned"
        out.print(plain(f"{note}: {shared.some_names(found.unscanned)}", "yellow"), soft_wrap=True)


def _table(findings: "list[Finding]") -> Table:
    """Leaves out the columns that no finding has."""
    rows = [
        {
            "in": each.sequence if each.sequence not in ("", each.layer) else None,
            "layer": f"{each.layer}, if the axes are as assumed" if each.is_layer_guessed else each.layer,
            "block": each.block,
            "NaN": each.nan,
            "Inf": each.inf,
            "first token": each.token if each.block is None else None,
            "first slot": each.slot,
            "head": each.head,
            "parts": " ".join(each.parts) or None,
            "index": each.index,
        }
        for each in findings
    ]
    table = Table(box=None, pad_edge=False)
    titles = [title for title in rows[0] if any(row[title] is not None for row in rows)]
    for title in titles:
        is_text = title in ("in", "layer", "parts", "index")
        table.add_column(title, overflow="fold", justify="left" if is_text else "right")
    for row in rows:
        table.add_row(*(plain("" if row[title] is None else row[title]) for title in titles))
    return table
