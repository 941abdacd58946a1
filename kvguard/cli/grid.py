"""A map of layers by blocks, for the terminal."""

from collections.abc import Iterable, Sequence

from rich.text import Text

from kvguard.cli.terminal import plain

NON_FINITE, DIFFERS, CLEAN = "#", "x", "."
_MAX_ROWS = 48
_MAX_NAME = 32


def grid(
    layers: Sequence[str], blocks: Sequence[int], marks: Iterable[tuple[str, int, str]], width: int
) -> Text:
    """Where there are too many, a cell stands for several and shows the last of their marks."""
    names = [plain(name).plain[-_MAX_NAME:] for name in layers]
    margin = max(map(len, names))
    tall, wide = -(-len(layers) // _MAX_ROWS), -(-len(blocks) // max(8, width - margin - 2))
    rows, columns = (
        {each: i // step for i, each in enumerate(all)} for all, step in ((layers, tall), (blocks, wide))
    )
    cells = [[CLEAN] * -(-len(blocks) // wide) for _ in names[::tall]]
    for layer, block, mark in marks:
        if layer in rows and block in columns:
            cells[rows[layer]][columns[block]] = mark
    scale = f", {wide} to a column" * (wide > 1) + f", {tall} layers to a row" * (tall > 1)
    text = Text(f"blocks {blocks[0]} ... {blocks[-1]}{scale}\n", "dim")
    for name, row in zip(names[::tall], cells, strict=True):
        text.append(f"{name:>{margin}} ", "not dim")
        for mark in row:
            text.append(mark, "" if mark == CLEAN else "not dim bold red")
        text.append("\n")
    return text.append(f"{NON_FINITE} NaN or Inf   {DIFFERS} differs from its digest\n")
