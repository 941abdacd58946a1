"""`kvguard bench` times the scan and the engine-side ops, each beside its baseline in the same run."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

from kvguard.bench import suite
from kvguard.bench.tables import tables


def main(
    device: str | None = None,
    quick: bool = False,
    as_json: bool = False,
    plot: Path | None = None,
    only: str | None = None,
) -> None:
    devices = suite.devices()
    if device not in (None, *devices) or not devices:
        raise ValueError(
            f"cannot benchmark {device or 'anything'} here: there is {' and '.join(devices) or 'no device'}"
        )
    if only not in (None, "scan", "engine"):
        raise ValueError(f"--only takes scan or engine, not {only!r}")
    if plot and only == "engine":
        raise ValueError("--plot draws the scan: leave out --only engine")
    if plot and not find_spec("matplotlib"):
        raise ValueError('--plot needs matplotlib: install kvguard with its extra, as in ".[bench]"')
    if plot and (plot.suffix.lower() not in (".svg", ".png", ".pdf") or not plot.parent.is_dir()):
        raise ValueError(f"--plot needs a .svg, .png or .pdf file in a folder that exists, not {str(plot)!r}")
    if not find_spec("xxhash"):
        _print_progress('xxh3 is left out: it needs the extra, as in ".[bench]"')
    runs = [suite.run(each, only, quick, 31, _print_progress) for each in ([device] if device else devices)]
    print(json.dumps(runs, indent=2) if as_json else "\n\n".join(map(tables, runs)))
    if plot:
        from kvguard.bench.plot import draw

        draw(runs, plot)


def _print_progress(line: str) -> None:
    print(line, file=sys.stderr)
