from pathlib import Path
from typing import Annotated

import typer


def bench(
    device: Annotated[str | None, typer.Option(help="cpu or cuda. Default: each that is here.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Only the headline cases.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw them, to this .svg or .png file.")] = None,
    only: Annotated[str | None, typer.Option(help="scan or engine. Default: both.")] = None,
) -> None:
    """Time the scan and the engine-side ops beside their baselines. It takes a few minutes and 4 GiB."""
    from kvguard.bench import main

    main(device and device.lower(), quick, as_json, plot, only and only.lower())
