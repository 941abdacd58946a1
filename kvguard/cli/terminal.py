"""Prints to the terminal, where text that somebody else wrote must stay text."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

NON_FINITE, DIFFERS, CLEAN = "#", "x", "."
_MAX_ROWS = 48
_MAX_NAME = 32


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, highlight=False, markup=False, emoji=False)


def plain(value: object, style: str = "") -> Text:
    """Returns text in which neither markup nor a terminal's escape codes take effect."""
    return Text("".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value)), style)


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def block_map(
    layers: Sequence[str], blocks: Sequence[int], marks: Iterable[tuple[str, int, str]], width: int
) -> Text:
    """Draws layers by blocks. If there are too many, a cell stands for several and shows their last mark."""
    names = [plain(name).plain[-_MAX_NAME:] for name in layers]
    margin = max(map(len, names))
    tall, wide = -(-len(layers) // _MAX_ROWS), -(-len(blocks) // max(8, width - margin - 2))
    rows = {layer: index // tall for index, layer in enumerate(layers)}
    columns = {block: index // wide for index, block in enumerate(blocks)}
    cells = [[CLEAN] * -(-len(blocks) // wide) for _ in names[::tall]]
    for layer, block, mark in marks:
        if layer in rows and block in columns:
            cells[rows[layer]][columns[block]] = mark
    scale = (f", {wide} to a column" if wide > 1 else "") + (f", {tall} layers to a row" if tall > 1 else "")
    text = Text(f"blocks {blocks[0]} ... {blocks[-1]}{scale}\n", "dim")
    for name, row in zip(names[::tall], cells, strict=True):
        text.append(f"{name:>{margin}} ", "not dim")
        for mark in row:
            text.append(mark, "" if mark == CLEAN else "not dim bold red")
        text.append("\n")
    return text.append(f"{NON_FINITE} NaN or Inf   {DIFFERS} differs from its digest\n")
