"""Writes each cache format as its engine writes it. Nothing here uses kvguard's layout code.

An encoder takes a layer's parts, each as bytes [block, head, token, byte], and returns what the engine holds.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from kvguard import Format, Part, Segment
from tests.caches import DTYPES

WIDTHS = {"f32": 4, "f16": 2, "bf16": 2}
NANS = {
    "f32": [0, 0, 0xC0, 0x7F],
    "f16": [0, 0x7E],
    "bf16": [0xC0, 0xFF],
    "fp8_e4m3": [0x7F],
    "fp8_e4m3fnuz": [0x80],
    "fp8_e5m2": [0x7E],
    "e8m0": [0xFF],
}


def healthy(kind, shape, source):
    """Every finite code is as likely as any other, so the bytes often look like another format's NaN."""
    values = torch.randint(256, shape, dtype=torch.uint8, generator=source)
    if kind == "e8m0":
        return values.clamp(max=0xFE)
    if kind in DTYPES:
        elements = values.view(-1, WIDTHS.get(kind, 1))
        elements[~values.view(DTYPES[kind]).float().isfinite().flatten()] = 1
    return values


class Encoded(NamedTuple):
    format: object
    parts: dict  # name: kind, bytes a row
    encode: Callable
    dims: str = "block head token dim"
    one_head: bool = False
    block_sizes: tuple = (16, 32, 64)


def interleaved(*parts):
    return torch.cat(parts, -1)


def planar(*planes):
    blocks, heads, tokens, _ = planes[0].shape
    return torch.cat([plane.flatten(2) for plane in planes], -1).view(blocks, heads, tokens, -1)


def padded(pages, multiple):
    """Lays blocks further apart than they are long, with NaN between them."""
    size = pages[0].numel()
    memory = torch.full((len(pages), size + multiple - size % multiple), 0xFF, dtype=torch.uint8)
    memory[:, :size] = pages.flatten(1)
    return memory[:, :size].unflatten(1, pages.shape[1:])


def v4(latent, rope, scale):
    return padded(
        planar(interleaved(latent, rope), interleaved(scale, torch.full_like(scale[..., :1], 0xFF))), 576
    )


def nvfp4(k, k_scale, v, v_scale):
    blocks, heads, tokens, _ = k.shape
    return torch.cat([each.flatten(1) for each in (k, k_scale, v, v_scale)], 1).view(
        blocks, 2 * heads, tokens, -1
    )


def in_fours(scale):
    """Scale s of token t goes to (t // 4) * 4 * S + s * 4 + t % 4."""
    tokens, count = scale.shape[2:]
    t, s = torch.meshgrid(torch.arange(tokens), torch.arange(count), indexing="ij")
    moved = torch.empty_like(scale).flatten(2)
    moved[..., (t // 4 * 4 * count + s * 4 + t % 4).flatten()] = scale.flatten(2)
    return moved.view(scale.shape)


def tiles(values, rows, columns, width=1, columns_first=False):
    """Stores [token, element] as tiles of rows by columns, with the tiles in row order or in column order."""
    split = values.unflatten(3, (-1, columns * width)).unflatten(2, (-1, rows))
    return (split.permute(0, 1, 4, 2, 3, 5) if columns_first else split.permute(0, 1, 2, 4, 3, 5)).reshape(
        values.shape
    )


def transposed(values, width, run=1):
    """Stores [token, element] as [element / run, token, run]."""
    return values.unflatten(3, (-1, run * width)).transpose(2, 3).reshape(values.shape)


def token_runs(values, width, run, columns):
    """Stores [token, element] as [element / columns, token / run, columns, run]."""
    split = values.unflatten(3, (-1, columns, width)).unflatten(2, (-1, run))
    return split.permute(0, 1, 4, 2, 5, 3, 6).reshape(values.shape)


def slots(k, v):
    blocks, heads, tokens, width = k.shape
    return torch.stack([k, v], 1).view(blocks, 2, tokens, heads, width)


def kv(kind, width):
    return {"K": (kind, width), "V": (kind, width)}


def scaled(kind, width, scale, scale_width):
    return {
        "K": (kind, width),
        "K_scale": (scale, scale_width),
        "V": (kind, width),
        "V_scale": (scale, scale_width),
    }


def turboquant(k_bytes, v_bytes):
    return {"K": ("bytes", k_bytes), "K_scale": ("f16", 2), "V": ("bytes", v_bytes), "V_scale": ("f16", 4)}


def one_head(format, parts, encode):
    return Encoded(format, parts, encode, one_head=True)


def separate(values, scales):
    """Returns an encoder of SGLang's buffers of [slot, head, dim], seen as pages."""

    def encode(k, k_scale, v, v_scale):
        k, k_scale, v, v_scale = (each.transpose(1, 2).contiguous() for each in (k, k_scale, v, v_scale))
        return {
            "K": k,
            "V": v,
            "K_scale": Part(k_scale, format=scales),
            "V_scale": Part(v_scale, format=scales),
        }

    return {"format": values, "encode": encode, "dims": "block token head dim"}


def mxfp8_pages(k, k_scale, v, v_scale):
    """At 128 tokens a page, token t's scales are at [t % 32, t // 32]."""
    t = torch.arange(128)

    def shuffled(scale):
        moved = torch.empty(*scale.shape[:2], 32, 4, scale.shape[3], dtype=torch.uint8)
        moved[:, :, t % 32, t // 32] = scale
        return Part(moved, "block head token1 token0 dim", "e8m0")

    return {"K": k, "V": v, "K_scale": shuffled(k_scale), "V_scale": shuffled(v_scale)}


def aiter_5d(k, v):
    blocks, heads, tokens, _ = k.shape
    k = transposed(k, 2, 8).view(torch.bfloat16).view(blocks, heads, -1, tokens, 8)
    v = token_runs(v, 2, 8, v.shape[3] // 2).view(torch.bfloat16).view(blocks, heads, tokens // 8, -1, 8)
    return {"K": Part(k, "block head dim0 token dim1"), "V": Part(v, "block head token0 dim token1")}


def kernel_blocks(*parts):
    """A manager's block of 32 is two of the kernel's, each planar by itself."""
    halves = [planar(*(part[:, :, half] for part in parts)) for half in (slice(0, 16), slice(16, 32))]
    return torch.stack(halves, 1)


_MLA = {"latent": ("fp8_e4m3", 512), "scale": ("f32", 16), "rope": ("bf16", 128)}
_V4 = {"latent": ("fp8_e4m3", 448), "rope": ("bf16", 128), "scale": ("e8m0", 7)}
_V41 = {"latent": ("fp8_e4m3", 512), "scale": ("e8m0", 16)}
_FP4 = {"latent": ("e2m1", 256), "scale": ("fp8_e4m3", 32)}
_INDEXER = {"index": ("fp8_e4m3", 128), "index_scale": ("f32", 4)}
_NVFP4 = scaled("e2m1", 64, "fp8_e4m3", 8)
_SLOTS = "block kv token head dim"
_OWN = Format([("codes", "int4", 21), (None, "bytes", 3)], [Segment("norm", "f16", 3)])

ENCODED = {
    "plain": Encoded(
        "bf16",
        kv("bf16", 64),
        lambda k, v: torch.stack([k, v]),
        "kv block head token dim",
        block_sizes=(1, 5, 16, 48),
    ),
    "kv_rows": Encoded("kv_rows:f16", kv("f16", 128), interleaved),
    "kv_rows_e5m2": Encoded("kv_rows:fp8_e5m2", kv("fp8_e5m2", 64), interleaved),
    "fp8_ds_mla": one_head("fp8_ds_mla", _MLA, interleaved),
    "fp8_ds_mla_no_rope": one_head("fp8_ds_mla_no_rope", dict(list(_MLA.items())[:2]), interleaved),
    "fp8_ds_mla_v4": one_head("fp8_ds_mla_v4", _V4, v4),
    "fp8_ds_mla_v4_fnuz": one_head(
        "fp8_ds_mla_v4:fp8_e4m3fnuz", {**_V4, "latent": ("fp8_e4m3fnuz", 448)}, v4
    ),
    "fp8_ds_mla_v41": one_head("fp8_ds_mla_v41", _V41, lambda *parts: padded(interleaved(*parts), 512)),
    "fp8_ds_mla_v41_planar": one_head("fp8_ds_mla_v41_planar", _V41, planar),
    "nvfp4_ds_mla": one_head(
        "nvfp4_ds_mla",
        {"latent": ("e2m1", 256), "rope": ("fp8_e4m3", 64), "scale": ("fp8_e4m3", 32)},
        interleaved,
    ),
    "nvfp4_ds_mla_v41": one_head("nvfp4_ds_mla_v41", _FP4, interleaved),
    "nvfp4_ds_mla_v41_planar": one_head("nvfp4_ds_mla_v41_planar", _FP4, planar),
    "mxfp4_mla": one_head("mxfp4_mla", {"latent": ("e2m1", 256), "scale": ("e8m0", 16)}, interleaved),
    "indexer_fp8": one_head("indexer_fp8", _INDEXER, planar),
    "indexer_fp8_tiled": one_head(
        "indexer_fp8_tiled", _INDEXER, lambda index, scale: planar(tiles(index, 16, 16), scale)
    ),
    "indexer_fp8_split": Encoded(
        "indexer_fp8", _INDEXER, kernel_blocks, "block token0 head token1 dim", True, (32,)
    ),
    "indexer_mxfp4": one_head("indexer_mxfp4", {"index": ("e2m1", 64), "index_scale": ("e8m0", 4)}, planar),
    "compressor_state": one_head(
        "compressor_state:f32", {"value": ("f32", 64), "score": ("f32", 64)}, interleaved
    ),
    "compressor_state_online": one_head(
        "compressor_state_online:bf16", {"score": ("bf16", 32), "value": ("bf16", 64)}, interleaved
    ),
    "key_ring_mrope": one_head(
        "key_ring_mrope:bf16", {"K": ("bf16", 64), "position": ("bytes", 24)}, interleaved
    ),
    "fp8_per_token_head": Encoded("fp8_per_token_head", scaled("fp8_e4m3", 64, "f32", 4), interleaved),
    "int8_per_token_head": Encoded(
        "int8_per_token_head",
        scaled("int8", 64, "f32", 4),
        lambda *parts: interleaved(*parts).view(torch.int8),
    ),
    "int4_per_token_head": Encoded("int4_per_token_head", scaled("int4", 64, "f32", 4), interleaved),
    "nvfp4": Encoded("nvfp4", _NVFP4, nvfp4),
    "nvfp4_sm100": Encoded("nvfp4_sm100", _NVFP4, lambda *parts: nvfp4(*parts[:3], in_fours(parts[3]))),
    "nvfp4_sm100_256": Encoded(
        "nvfp4_sm100",
        scaled("e2m1", 128, "fp8_e4m3", 16),
        lambda *parts: nvfp4(*parts[:3], in_fours(parts[3])),
    ),
    "turboquant_k8v4": Encoded(
        "turboquant_k8v4", {"K": ("fp8_e4m3", 128), "V": ("bytes", 64), "V_scale": ("f16", 4)}, interleaved
    ),
    "turboquant_4bit_nc": Encoded("turboquant_4bit_nc", turboquant(64, 64), interleaved),
    "turboquant_k3v4_nc": Encoded("turboquant_k3v4_nc", turboquant(48, 64), interleaved),
    "turboquant_3bit_nc": Encoded("turboquant_3bit_nc", turboquant(48, 48), interleaved),
    "ultraquant_4bit": Encoded("ultraquant_4bit", scaled("e2m1", 64, "e8m0", 4), interleaved),
    "cpu_vec": Encoded(
        "cpu_vec", kv("bf16", 64), lambda k, v: planar(transposed(k, 2), v).view(torch.bfloat16)
    ),
    "cpu_amx": Encoded(
        "cpu_amx:bf16", kv("bf16", 64), lambda k, v: planar(tiles(k, 16, 2, 2), token_runs(v, 2, 2, 16))
    ),
    "rocm": Encoded(
        "rocm:fp8_e4m3fnuz",
        kv("fp8_e4m3fnuz", 64),
        lambda k, v: slots(transposed(k, 1, 16), transposed(v, 1)),
        _SLOTS,
    ),
    "rocm_shuffled": Encoded(
        "rocm_shuffled",
        kv("bf16", 64),
        lambda k, v: slots(transposed(k, 2, 8), token_runs(v, 2, 8, 32)).view(torch.bfloat16),
        _SLOTS,
    ),
    "sglang_nvfp4": Encoded(parts=_NVFP4, **separate("e2m1", "fp8_e4m3"), block_sizes=(1, 16)),
    "sglang_mxfp4": Encoded(
        parts=scaled("e2m1", 64, "e8m0", 8), **separate("e2m1", "e8m0"), block_sizes=(1, 16)
    ),
    "sglang_mxfp8": Encoded(parts=scaled("fp8_e4m3", 64, "e8m0", 2), **separate("fp8_e4m3", "e8m0")),
    "sglang_mxfp8_128": Encoded(
        "fp8_e4m3", scaled("fp8_e4m3", 64, "e8m0", 2), mxfp8_pages, block_sizes=(128,)
    ),
    "sglang_aiter_5d": Encoded(None, kv("bf16", 64), aiter_5d),
    "users_own": Encoded(
        _OWN,
        {"codes": ("int4", 21), "norm": ("f16", 6)},
        lambda codes, norm: planar(interleaved(codes, torch.full_like(codes[..., :3], 0xFF)), norm),
    ),
}
