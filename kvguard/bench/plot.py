"""Draws the results as a picture for the docs."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from kvguard.bench.tables import RIVALS

_NAMES = {"read": "plain read", "scan": "kvguard: scan", "scan_digest": "kvguard: scan + digest", **RIVALS}
_COLOURS = {"read": "#555555", "scan": "#56b4e9", "scan_digest": "#0072b2"}


def draw(runs: list[dict[str, Any]], file: Path) -> None:
    columns = 2 if "lengths" in runs[0] else 1
    figure = Figure(figsize=(5.5 * columns, 3.2 * len(runs)), layout="constrained")
    for results, axes in zip(runs, figure.subplots(len(runs), columns, squeeze=False), strict=True):
        row = results["headline"][0]
        speeds = row["gb_per_s"]
        colours = [_COLOURS.get(name, "#bbbbbb") for name in speeds]
        bars = axes[0].barh([_NAMES[name] for name in speeds], list(speeds.values()), color=colours)
        axes[0].bar_label(bars, fmt="%.1f", padding=3)
        axes[0].margins(x=0.1)
        axes[0].invert_yaxis()
        axes[0].set(
            xlabel=f"GB/s on {results['machine']}", title=f"{row['tokens']:,} tokens of {row['format']}"
        )
        for name in _COLOURS if columns == 2 else ():
            points = [(row["tokens"], row["gb_per_s"][name]) for row in results["lengths"]]
            axes[1].plot(*zip(*points, strict=True), "o-", color=_COLOURS[name], label=_NAMES[name])
        if columns == 2:
            axes[1].set(
                xscale="log", xlabel="tokens", ylabel="GB/s", ylim=0, title="By length, one head a rank"
            )
            axes[1].legend(frameon=False)
        for each in axes:
            each.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, dpi=120)
