"""Tells from a tensor's name and shape what it holds, and what its axes are."""

import re
from collections.abc import Sequence
from math import inf, log2

from kvguard.layout.dims import parse_dims

_K_OR_V = re.compile(
    r"(?<![a-z])(?:(k|keys?)|v|values?)(?:_?(?:cache|buffer|states?)s?)?(?![a-z])", re.IGNORECASE
)
_MAY_BE_NEG_INF = {"mask", "masks", "bias", "logits", "logprobs", "scores"}
_NOT_KV = _MAY_BE_NEG_INF | {"scale", "scales", "biases", "attentions", "hidden", "conv", "ssm", "recurrent"}
_INDEXES = {"id", "ids", "table", "tables", "mapping", "positions", "mask", "masks", "lens", "hash", "hashes"}
_NOT_KV |= _INDEXES | {"mamba", "temporal"}
# How unusual a model's or a rank's number of KV heads is, and a block's number of tokens.
_HEADS = {8: 0.5, 4: 1, 2: 1, 1: 1.5, 16: 1.5, 32: 1.5, 64: 2.5, 128: 3.5}
_HEADS |= dict.fromkeys((3, 5, 6, 10, 12, 20, 24, 40, 48), 3)
_BLOCK_SIZES = {16: 0, 1: 1, 8: 1.5, 4: 5, 2: 5}

# Each order that engines and people use, with how unusual it is. The likeliest sizes decide among them.
_ORDERS = {
    "token dim": 0,
    "token head dim": 0,
    "head token dim": 1,
    "kv token dim": -1,
    "block token dim": 0,
    "batch head token dim": 0,
    "batch token head dim": 4,
    "block token head dim": 0,
    "block head token dim": 0.5,
    "kv token head dim": -1,
    "kv layer token dim": -1,
    "layer token head dim": 3,
    "kv block token head dim": 0,
    "block kv token head dim": 0,
    "kv block head token dim": 0.5,
    "block kv head token dim": 0.5,
    "kv batch head token dim": 1,
    "layer batch head token dim": 1,
    "layer kv token head dim": 3.5,
    "kv layer token head dim": 3.5,
    "layer kv batch head token dim": 0,
    "kv layer batch head token dim": 0.5,
    "layer kv block token head dim": 0,
    "kv layer block token head dim": 0.5,
    "layer block kv token head dim": 0.5,
}


def is_kv(name: str) -> bool:
    """Says whether a tensor's name leaves it possible that it holds K or V."""
    words = _last_words(name)
    is_state = not {"state", "states"}.isdisjoint(words) and not _says_kv(name)
    return _NOT_KV.isdisjoint(words) and not is_state


def is_index(name: str, num_axes: int, item_size: int) -> bool:
    """Says whether integers are meant as such. People also view floats as integers, to save them."""
    is_small = num_axes <= 2 and item_size >= 4 and not _says_kv(name)
    return is_small or num_axes == 0 or not _INDEXES.isdisjoint(_last_words(name))


def _says_kv(name: str) -> bool:
    words = _last_words(name)
    return "kv" in words or bool(_K_OR_V.search("_".join(words)))


def may_be_neg_inf(name: str) -> bool:
    return not _MAY_BE_NEG_INF.isdisjoint(_last_words(name)[-1:])


def _last_words(name: str) -> list[str]:
    """Returns the words of the tensor's own name, without those of its containers."""
    words = (re.findall("[a-z]+", each) for each in reversed(re.split("[./]", name.lower())))
    return next(filter(None, words), [])


def layer_and_part(name: str) -> tuple[str, str]:
    """Splits "layers.3.keys" or "k_cache_3" into the rest of the name, and K or V."""
    both = re.sub("key_values?", lambda words: "_" * len(words[0]), name)  # as in past_key_values
    if not (matches := list(_K_OR_V.finditer(both))):
        return name, ""
    before, after = name[: matches[-1].start()], name[matches[-1].end() :]
    layer = (before + after.lstrip("._-/ ")).strip("._-/ ")
    return layer, "K" if matches[-1][1] else "V"


def guess_dims(shape: Sequence[int], is_k_or_v: bool, is_alone: bool) -> list[str]:
    """Returns the likeliest order, and those nearly as likely. Only a tensor that is alone has layers."""
    costs = {
        order: unusual + sum(_cost(name, shape, names) for name in names)
        for order, unusual in _ORDERS.items()
        if len(names := order.split()) == len(shape)
        and not (is_k_or_v and "kv" in names)
        and (is_alone or "layer" not in names)
    }
    least = min(costs.values(), default=inf)
    return [order for order in sorted(costs, key=costs.__getitem__) if costs[order] < least + 1.25][:3]


def checked_dims(dims: str) -> str:
    """A dump's axes are those of a pool, but it needs no block, and may have layers or a batch."""
    names = dims.lower().replace(",", " ").split()
    for name in ("layer", "batch"):
        if names.count(name) > 1:
            raise ValueError(f"dims names the axis {name!r} twice")
    rest = [name for name in names if name not in ("layer", "batch")]
    try:
        parse_dims(rest if "block" in rest else ["block", *rest])
    except ValueError as error:
        every = str(error).replace("block, token", "layer, batch, block, token")
        raise ValueError(every.replace("only head and kv are optional", "it needs token and dim")) from None
    return " ".join(names)


def _cost(name: str, shape: Sequence[int], names: list[str]) -> float:
    size, is_wide = shape[names.index(name)], shape[-1] > 256
    if name == "kv":
        return 0 if size == 2 else inf
    if name == "head":
        return _HEADS.get(size, 5 if size <= 96 else inf) + (4 if size > 1 and is_wide else 0)
    if name == "batch":
        return 0 if size == 1 else 1.5 + log2(size) / 4 if size <= 256 else inf
    if name == "block":
        return inf if size == 1 else 3 if size < 32 else 1.5
    if name == "layer":
        return 2 if 1 < size <= 256 else inf
    if name == "token" and "block" in names:
        return _BLOCK_SIZES.get(size, 0.5 if size <= 2048 and size % 16 == 0 else inf)
    if name == "token":
        return 1 if 1 < size < 4 else 0
    if name == "dim" and "head" not in names and len(names) > 2:  # all heads in one row, or MLA's
        return 0 if is_wide else 5
    return inf if name == "dim" and size < 4 else 0
