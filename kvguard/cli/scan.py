import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from rich.table import Table

from kvguard.cli.terminal import DIFFERS, NON_FINITE, block_map, console, plain, plural

if TYPE_CHECKING:
    from kvguard.events import Incident
    from kvguard.pool import Report

_MAX_ROWS = 40


class _GroupScan(NamedTuple):
    report: "Report"
    layers: list[str]
    blocks: list[int]
    block_tokens: int


def scan(
    file: Annotated[Path, typer.Argument(help="Evidence, or a safetensors dump with one tensor a layer.")],
    dims: Annotated[
        str | None, typer.Option(help='A dump\'s axes, such as "kv block token head dim".')
    ] = None,
    format: Annotated[
        str | None, typer.Option(help="What uint8 and int8 tensors hold, such as fp8_e4m3.")
    ] = None,
    blocks: Annotated[
        str | None, typer.Option(help="A block table, such as 7,3,10-15. Default: all.")
    ] = None,
    tokens: Annotated[int | None, typer.Option(help="Scan only this many tokens of those blocks.")] = None,
    layers: Annotated[str, typer.Option(help="Scan only the tensors whose names match this glob.")] = "*",
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Look for NaN and Inf in a cache dump. Exits with 0 if clean, 1 on findings, 2 if it cannot read."""
    from kvguard.cli.dump import open_evidence, open_tensors, parse_blocks
    from kvguard.pool import KVPool

    incident, about = None, dict[str, Any]()
    if evidence := open_evidence(file):
        if (dims, format, blocks, tokens, layers) != (None, None, None, None, "*"):
            raise ValueError(f"{str(file)!r} is evidence, which describes itself: leave the options out")
        incident, about = evidence.header.incident, evidence.header.model_dump(exclude={"groups", "version"})
        parts = []
        for group, report in evidence.scan():
            saved = list(dict.fromkeys(span.block for span in group.spans))
            block_tokens = group.block_size * group.tokens_per_row
            parts.append(_GroupScan(report, list(group.layers), saved, block_tokens))
    elif dims is None:
        raise ValueError('a dump needs --dims to name its axes, as in --dims "kv block token head dim"')
    else:
        pool = KVPool.from_tensors(open_tensors(file, layers), dims, format)
        count, size = pool.layout.num_blocks, pool.layout.block_size
        table = list(range(count)) if blocks is None else parse_blocks(blocks, count)
        report = pool.scan(table, tokens)
        read = table if tokens is None else table[: -(-tokens // size)]
        parts = [_GroupScan(report, [layer.name for layer in pool.layout.layers], read, size)]

    findings = [finding for part in parts for finding in part.report.findings]
    scanned = sum(part.report.scanned_bytes for part in parts)
    unscanned = sum(part.report.unscanned_bytes for part in parts)
    if not scanned and not incident:
        cause = "no part of that format can be" if unscanned else "no tokens"
        raise ValueError(f"nothing was scanned: {cause}")
    if as_json:
        sizes = {"scanned_bytes": scanned, "unscanned_bytes": unscanned}
        names = {"unscanned": {layer: own for part in parts for layer, own in part.report.unscanned.items()}}
        found = {"clean": not findings, "findings": list(map(asdict, findings))}
        print(json.dumps({**found, **sizes, **names, **about}))
    else:
        _show(parts, incident, about)
    raise typer.Exit(1 if findings or incident else 0)


def _show(parts: list[_GroupScan], incident: "Incident | None", about: dict[str, Any]) -> None:
    out = console()
    if about:
        out.print(plain(f"request {about['request_id']!r} on {about['agent']['worker']!r}"))
        if not about["complete"]:
            out.print("some blocks were left out, to stay under the cap", style="yellow")
    if incident:
        summary = f"{incident.check}: {incident.kind}, blame {incident.blame}: {incident.detail}"
        out.print(plain(summary, "bold red"))
    for report, layers, blocks, block_tokens in parts:
        marks = [(each.layer, each.block, NON_FINITE) for each in report.findings]
        if incident and not incident.places and incident.kind != "config_mismatch":
            suspects = [layer for layer in layers if incident.layer in (None, layer)]
            marks = [(layer, block, DIFFERS) for layer in suspects for block in blocks] + marks
        if report.findings:
            out.print(_table(report, block_tokens))
            if len(report.findings) > _MAX_ROWS:
                out.print(f"and {len(report.findings) - _MAX_ROWS} more, which --json lists")
        if marks:
            out.print("", block_map(layers, blocks, marks, out.width), sep="\n")
        nan, inf = sum(each.nan for each in report.findings), sum(each.inf for each in report.findings)
        clean = "no NaN or Inf" if incident else "clean: no NaN or Inf"
        result = f"{nan} NaN and {inf} Inf" if report.findings else clean
        out.print(result, style="bold red" if report.findings else "green", end="")
        out.print(f" in {report.scanned_bytes:,} bytes of {len(layers)} {plural('layer', len(layers))}")
        if report.unscanned_bytes:
            note = f"{report.unscanned_bytes:,} more bytes are packed or opaque, and were not scanned"
            out.print(note, style="yellow")


def _table(report: "Report", block_tokens: int) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in ("layer", "block", "NaN", "Inf", "first slot", "head", "parts"):
        table.add_column(title, overflow="fold", justify="left" if title in ("layer", "parts") else "right")
    for each in report.findings[:_MAX_ROWS]:
        cells = each.layer, each.block, each.nan, each.inf, each.token % (block_tokens or 1), each.head
        table.add_row(*map(plain, (*cells, " ".join(each.parts))))
    return table
