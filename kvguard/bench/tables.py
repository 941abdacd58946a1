"""Formats the results as Markdown, which reads as well in a terminal as in the docs."""

from collections.abc import Iterator, Sequence
from typing import Any

from kvguard.bench.measure import Row

RIVALS = {"isnan": "torch.isnan", "adler32": "Adler-32", "xxh3": "xxh3"}


def tables(results: dict[str, Any]) -> str:
    scans = _scans(results) if "headline" in results else ()
    return "\n\n".join([results["machine"], *scans, *map(_ops, results.get("engine", {}).items())])


def _ops(section: tuple[str, list[Row]]) -> str:
    title, rows = section
    base = next(iter(rows[0]["microseconds"]))
    return _table(
        [title, "shape", f"{base}, µs", *rows[0]["times_as_long"]],
        [
            [row["name"], "{:,} x {:,}".format(*row["shape"]), f"{row['microseconds'][base]:,.1f}"]
            + [f"{share:.3f}" if share < 1.2 else f"{share:.2f}" for share in row["times_as_long"].values()]
            for row in rows
        ],
    )


def _scans(results: dict[str, Any]) -> Iterator[str]:
    headline = results["headline"]
    yield _throughput(headline + results.get("others", []) + results.get("lengths", []))
    rivals = [name for name in RIVALS if name in headline[0]["gb_per_s"]]
    yield _table(
        ["format", "layout", "scan + digest, GB/s", *(f"times {RIVALS[name]}" for name in rivals)],
        [
            [row["format"], row["layout"], f"{row['gb_per_s']['scan_digest']:.1f}"]
            + [f"{row['times_faster_than'][name]:.1f}" for name in rivals]
            for row in headline
        ],
    )
    if "all_nan" in results:
        shape = "{layers} layers, {tokens:,} tokens".format(**results["all_nan"][0])
        yield _table(
            [shape, "healthy, ms", "all NaN, times as long", "all NaN, extra MiB"],
            [
                [row["check"]]
                + [f"{each:.1f}" for each in (row["healthy_milliseconds"], row["times_as_long"])]
                + [f"{row['extra_bytes'] / 2**20:.1f}"]
                for row in results["all_nan"]
            ],
        )
    if "enqueue_microseconds" in results:
        yield f"Host time to enqueue a scan and digest: {results['enqueue_microseconds']:.1f} µs"
    if "fixed_cost" in results:
        yield _table(
            ["one block, heads x size", "scan of 32 layers, µs", "torch.isnan of 1 layer, µs", "ratio"],
            [
                [
                    f"{row['heads']} x {row['head_size']}",
                    *(f"{us:.1f}" for us in row["microseconds"].values()),
                    f"{row['of_usual']:.2f}",
                ]
                for row in results["fixed_cost"]
            ],
        )
        yield _table(
            ["tokens", "times as long"],
            [
                ["{:,} to {:,}".format(*row["tokens"]), f"{row['times_as_long']:.1f}"]
                for row in results["scaling"]
            ],
        )
    if "memory" in results:
        yield _table(
            ["MiB scanned", "extra KiB: scan + digest", "torch.isnan"],
            [
                [f"{row['bytes'] >> 20:,}", *(f"{extra >> 10:,}" for extra in row["extra_bytes"].values())]
                for row in results["memory"]
            ],
        )


def _throughput(rows: list[Row]) -> str:
    return _table(
        ["format", "layout", "heads", "block", "tokens", "threads", "read, GB/s", "scan", "scan + digest"],
        [
            [row["format"], row["layout"], f"{row['heads']} x {row['head_size']}", row["block_size"]]
            + [f"{row['tokens']:,}", row["threads"], f"{row['gb_per_s']['read']:.1f}"]
            + [f"{share:.2f}" for share in row["of_read"].values()]
            for row in rows
        ],
    )


def _table(titles: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [list(map(str, row)) for row in (titles, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
