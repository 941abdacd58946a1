"""Draws the map of layers by tokens, as text or as a picture."""

from pathlib import Path
from typing import TYPE_CHECKING

from rich.text import Text

from kvguard.cli.terminal import plain

if TYPE_CHECKING:
    from kvguard.dumps.marks import LayerMap

_SIGNS, _COLOURS = ".x#", ((232, 236, 240), (230, 159, 0), (200, 30, 30))  # by mark
_MAX_NAME = 32
_TEXT_ROWS, _TEXT_FILE_COLUMNS = 48, 160
_ROWS, _COLUMNS, _LINE = 256, 500, 16  # of a picture, and the pixels of its rows


def check_map_file(file: Path | None) -> None:
    """Refuses a name before a long scan, and not after it."""
    if file and file.suffix.lower() not in (".png", ".txt"):
        raise ValueError(f"--map writes a .png or a .txt file, and not {file.name!r}")
    if file and not file.parent.is_dir():
        raise ValueError(f"--map names the folder {str(file.parent)!r}, which does not exist")


def as_text(layer_map: "LayerMap", width: int, differs: str) -> Text:
    names = _names(layer_map)
    margin = max(map(len, names))
    cells, tall, wide = layer_map.cells(_TEXT_ROWS, max(8, width - margin - 2))
    text = Text(f"{_title(layer_map, tall, wide)}\n", "dim")
    for name, row in zip(names[::tall], cells, strict=True):
        text.append(f"{name:>{margin}} ", "not dim")
        for mark in row:
            text.append(_SIGNS[mark], "not dim bold red" if mark else "")
        text.append("\n")
    return text.append("# NaN or Inf" + (f"   x {differs}" if differs else "") + "\n")


def save_map(layer_map: "LayerMap", file: Path, differs: str) -> None:
    if not layer_map.layers:
        raise ValueError("there is no map to draw, since no axes are known: name them with --dims")
    if file.suffix.lower() == ".txt":
        file.write_text(as_text(layer_map, _TEXT_FILE_COLUMNS, differs).plain, encoding="utf-8")
        return
    import numpy as np
    from PIL import Image, ImageDraw

    cells, tall, wide = layer_map.cells(_ROWS, _COLUMNS)
    names = _names(layer_map)[::tall]
    margin, size = 7 * max(map(len, names)) + _LINE, (2 * _COLUMNS, _LINE * len(names))
    picture = Image.new("RGB", (margin + size[0] + _LINE, size[1] + 5 * _LINE), "white")
    grid = Image.fromarray(np.array(_COLOURS, np.uint8)[cells]).resize(size, Image.Resampling.NEAREST)
    picture.paste(grid, (margin, 2 * _LINE))
    draw, bottom = ImageDraw.Draw(picture), size[1] + 2 * _LINE
    draw.text((margin, _LINE // 2), _title(layer_map, tall, wide), "black")
    for place, name in enumerate(names):
        draw.text((_LINE // 2, (place + 2) * _LINE + 2), name, "black")
        draw.line((margin, (place + 2) * _LINE, margin + size[0], (place + 2) * _LINE), "white")
    for column in range(0, cells.shape[1], -(-cells.shape[1] // 10)):
        label = f"| {layer_map.columns[column * wide]}"
        draw.text((margin + column * size[0] // cells.shape[1], bottom), label, "black")
    for place, (label, colour) in enumerate(zip(("NaN or Inf", differs), _COLOURS[:0:-1], strict=True)):
        draw.text((margin + 6 * _LINE * place, bottom + 3 * _LINE // 2), label, colour)
    picture.save(file, "PNG")


def _names(layer_map: "LayerMap") -> list[str]:
    return [plain(name).plain[-_MAX_NAME:] for name in layer_map.layers]


def _title(layer_map: "LayerMap", tall: int, wide: int) -> str:
    scale = (f", {wide} to a column" if wide > 1 else "") + (f", {tall} layers to a row" if tall > 1 else "")
    unit = "blocks" if layer_map.is_paged else "tokens"
    return f"{unit} {layer_map.columns[0]} ... {layer_map.columns[-1]}{scale}"
