import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from kvguard.cli.terminal import console, plain

if TYPE_CHECKING:
    from kvguard.pool import Report

_MAX_ROWS = 40


def scan(
    file: Annotated[Path, typer.Argument(help="A safetensors file with one tensor a layer.")],
    dims: Annotated[str, typer.Option(help='The axes in order, such as "kv block token head dim".')],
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
    from kvguard.cli.dump import block_list, tensors_in
    from kvguard.pool import KVPool

    pool = KVPool.from_tensors(tensors_in(file, layers), dims, format)
    count = pool.layout.num_blocks
    report = pool.scan(range(count) if blocks is None else block_list(blocks, count), tokens)
    if not report.scanned_bytes:
        raise ValueError(
            f"nothing was scanned: {'the format is opaque' if report.unscanned else 'no tokens'}"
        )
    if as_json:
        fields = {key: value for key, value in asdict(report).items() if key != "digest"}
        print(json.dumps({"clean": report.clean, **fields}))
    else:
        _show(report, len(pool.layout.layers), pool.layout.block_size)
    raise typer.Exit(0 if report.clean else 1)


def _show(report: "Report", layers: int, block_size: int) -> None:
    out, findings = console(), report.findings
    if findings:
        table = Table(box=None, pad_edge=False)
        for title in ("layer", "block", "NaN", "Inf", "first slot", "head", "parts"):
            table.add_column(
                title, overflow="fold", justify="left" if title in ("layer", "parts") else "right"
            )
        for each in findings[:_MAX_ROWS]:
            cells = each.layer, each.block, each.nan, each.inf, each.token % block_size, each.head
            table.add_row(*map(plain, (*cells, " ".join(each.parts))))
        out.print(table)
        if len(findings) > _MAX_ROWS:
            out.print(f"and {len(findings) - _MAX_ROWS} more, which --json lists")
        nan, inf = sum(each.nan for each in findings), sum(each.inf for each in findings)
        out.print(f"{nan} NaN and {inf} Inf", style="bold red", end="")
    else:
        out.print("clean: no NaN or Inf", style="green", end="")
    out.print(f" in {report.scanned_bytes:,} bytes of {layers} layer{'s' * (layers != 1)}")
    if report.unscanned_bytes:
        out.print(f"{report.unscanned_bytes:,} more bytes are opaque, and were not scanned", style="yellow")
