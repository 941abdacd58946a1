"""Describes the blocks of vLLM's file tier, from the config.json that lies beside each rank's folder."""

import re
from dataclasses import replace
from math import prod
from pathlib import Path

from pydantic import PositiveInt, ValidationError

from kvguard.dumps.model_shape import FindModel
from kvguard.dumps.pages import NO_MODEL, bare_tensor, in_evident_order
from kvguard.dumps.tensor import SavedTensor, dense, unread
from kvguard.events.record import Record, first_problem

_BLOCK = re.compile(r"(?P<base>.*_[0-9a-f]{12})_r\d+/[0-9a-f]{3}/[0-9a-f]{2}_g(?P<group>\d+)/[0-9a-f]+\.bin")
_CONFIG = re.compile(r".*_[0-9a-f]{12}/config\.json")
# The attention backend mostly chooses among these. On a CPU and on ROCm it has an order of its own.
_ORDERS = "layer head token kv dim", "layer token head kv dim"
_ALIGNMENT_BYTES = 1 << 16  # a file is padded to a page of memory, which is at most this


class _Group(Record):
    tokens_per_block: PositiveInt
    layer_names: tuple[str, ...] = ()

    @property
    def is_attention(self) -> bool:
        return all(name.rpartition(".")[2] in ("attn", "attention") for name in self.layer_names)


class _Config(Record):
    model_name: str
    dtype: str
    tokens_per_hash: PositiveInt
    blocks_per_file: int
    tp_size: int
    pp_size: int
    kv_cache_groups: list[_Group]


def is_block(file: Path) -> bool:
    return bool(_BLOCK.fullmatch(file.absolute().as_posix()))


def is_config(file: Path) -> bool:
    return bool(_CONFIG.fullmatch(file.absolute().as_posix()))


def block_tensor(file: Path, find_model: FindModel, bare_dtype: str | None) -> SavedTensor:
    match = _BLOCK.fullmatch(file.absolute().as_posix())
    assert match
    if not (path := Path(match["base"], "config.json")).is_file():
        return unread(file, f"its type is in {str(path)!r}, which is missing")
    config, number = _read_config(path), int(match["group"])
    groups = config.kv_cache_groups or [_Group(tokens_per_block=config.tokens_per_hash)]
    if number >= len(groups) or not groups[number].is_attention:
        return unread(file, "it holds a state or an index, whose types vLLM does not record")
    if not (dtype := config.dtype if config.dtype in ("bfloat16", "float16", "float32") else bare_dtype):
        return unread(file, f"what {config.dtype!r} is depends on the GPU: give the cache's own --format")
    whole, group = bare_tensor(file, dtype), groups[number]
    is_one_block = (config.blocks_per_file, config.tp_size, config.pp_size) == (1, 1, 1)
    if model := find_model(config.model_name) if is_one_block else None:
        names = group.layer_names or [f"layers.{each}" for each in model.layers]
        sizes = {"layer": len(names), "head": model.heads, "token": group.tokens_per_block}
        sizes |= {"kv": model.parts, "dim": model.head_size}
        note = f"the sizes are those of {model.name!r}"
        own = dense(file.name, file, 0, (prod(sizes.values()),), dtype, dims="", note=note)
        # A group with fewer layers than the largest leaves the rest of its file unused.
        largest = own.num_bytes // len(names) * max(len(names), *(len(each.layer_names) for each in groups))
        if largest <= whole.num_bytes < largest + _ALIGNMENT_BYTES and _is_padding(whole, largest):
            return in_evident_order(replace(own, sizes=sizes, layer_names=names), _ORDERS)
        if whole.num_bytes < largest and model.is_plain and whole.item_size > 1:
            raise ValueError(f"it is cut short: a block of {model.name!r} has {largest:,} bytes")
    if not all(each.is_attention for each in groups):
        return unread(file, "its unused end may hold a state, and its shape does not follow from the model")
    return replace(
        whole, note="its shape does not follow from the model" if model or not is_one_block else NO_MODEL
    )


def _is_padding(tensor: SavedTensor, start: int) -> bool:
    with tensor.file.open("rb") as raw:
        raw.seek(start)
        return not any(raw.read())


def _read_config(path: Path) -> _Config:
    try:
        return _Config.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise ValueError(f"{str(path)!r} is not vLLM's ({first_problem(error)})") from None
