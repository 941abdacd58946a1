"""Lists the cache formats that have names. Each follows the layout in vLLM 0.35 or SGLang 1.0.1.

A row is one token of one head. Pass a view as "block head token dim", with these exceptions:

- `nvfp4` is [block, 2 * heads, token, byte]. `nvfp4_sm100` also shuffles V's scales.
- `rocm` and AITER's `rocm_shuffled` are [block, 2, token, heads * size], as "block kv token head dim".

SGLang's `v41` and `v41_fp4` are the planar formats. `cpu_vec` and `cpu_amx` are vLLM's on a CPU, and
`kv_rows` is its usual row. A format of any width takes its values' kind from the dtype, or from a suffix.

An engine's setting does not identify a format. In vLLM, fp8 is e4m3fnuz on MI300, the Triton backend stores
e4m3 when asked for e5m2, and `fp8_ds_mla` stands for three widths. Use `opaque` for Octave, `fp8_inc`, B12X,
MiniMax M3's NVFP4, planar TurboQuant, `turboquant_k8v4` below SM 8.9, 528-byte rows on SM120, and MLA with
per-token-head scales.
"""

from collections.abc import Callable
from typing import NamedTuple

from kvguard.layout import reordered
from kvguard.layout.dims import Page
from kvguard.layout.kinds import KINDS, Kind, kind_named
from kvguard.layout.model import Field
from kvguard.layout.segments import Format, Segment, contiguous_row_bytes, plain_fields

_Plane = list[Segment | tuple[str | None, str, int]]
_Planes = Callable[[int, str], list[_Plane]]
_E4M3 = KINDS["fp8_e4m3"]


class NamedFormat(NamedTuple):
    fields: Callable[[Page, Kind], list[Field]]
    # This is the values' kind unless the name gives another. With None, only the name or the dtype can say.
    values: Kind | None = _E4M3
    variants: tuple[str, ...] = ("fp8_e4m3fnuz",)


def _rows(planes: _Planes, scale: int = 1, extra: int = 0) -> Callable[[Page, Kind], list[Field]]:
    """Builds fields for rows of `n * scale + extra` bytes. `planes` is given n and the values' kind."""

    def fields(page: Page, kind: Kind) -> list[Field]:
        n, rest = divmod((width := contiguous_row_bytes(page)) - extra, scale)
        if rest or n < 1:
            expected = f"{scale} * n + {extra}" if extra else f"{scale} * n"
            raise ValueError(f"its rows are {width} bytes wide, not {expected}")
        return Format(*planes(n, kind.name)).fields(page)

    return fields


def _fp8(planes: _Planes, scale: int = 1, extra: int = 0) -> NamedFormat:
    """Defines a format by `_rows`, where the values are fp8_e4m3 or fp8_e4m3fnuz."""
    return NamedFormat(_rows(planes, scale, extra))


def _typed(planes: _Planes, shares: int, extra: int = 0) -> NamedFormat:
    """Defines a format by `_rows`, where a row is some equal shares of n elements of any kind."""
    return NamedFormat(lambda page, kind: _rows(planes, shares * kind.width, extra)(page, kind), None)


def _fixed(planes: _Planes, scale: int = 1, extra: int = 0) -> NamedFormat:
    """Defines a format by `_rows`, where the values have only one kind."""
    return NamedFormat(_rows(planes, scale, extra), variants=())


def _per_token_head(size: int, kind: str) -> list[_Plane]:
    return [[("K", kind, size), ("K_scale", "f32", 1), ("V", kind, size), ("V_scale", "f32", 1)]]


def _turboquant(k_bits: int, v_bits: int) -> NamedFormat:
    def planes(n: int, _: str) -> list[_Plane]:  # a head has 16 * n elements
        norm: _Plane = [("K_scale", "f16", 1)] if k_bits < 8 else []
        k = ("K", "bytes" if norm else "fp8_e4m3", 2 * n * k_bits)
        return [[k, *norm, ("V", "bytes", 2 * n * v_bits), ("V_scale", "f16", 2)]]

    return _fixed(planes, 2 * (k_bits + v_bits), 6 if k_bits < 8 else 4)


def _reordered_kv(fields: Callable[[Page, Kind, str, str], list[Field]], k: str, v: str) -> NamedFormat:
    return NamedFormat(lambda page, kind: fields(page, kind, k, v), None)


def _indexer(size: int, kind: str) -> list[_Plane]:
    return [[("index", kind, size)], [("index_scale", "f32", 1)]]


_ROPE, _FP4_LATENT = ("rope", "bf16", 64), ("latent", "e2m1", 256)

FORMATS: dict[str, NamedFormat] = {
    # MLA
    "fp8_ds_mla": _fp8(lambda _, fp8: [[("latent", fp8, 512), ("scale", "f32", 4), _ROPE]]),
    "fp8_ds_mla_no_rope": _fp8(lambda _, fp8: [[("latent", fp8, 512), ("scale", "f32", 4)]]),
    "fp8_ds_mla_v4": _fp8(
        lambda _, fp8: [[("latent", fp8, 448), _ROPE], [("scale", "e8m0", 7), (None, "bytes", 1)]]
    ),
    "fp8_ds_mla_v41": _fp8(lambda _, fp8: [[("latent", fp8, 512), ("scale", "e8m0", 16)]]),
    "fp8_ds_mla_v41_planar": _fp8(lambda _, fp8: [[("latent", fp8, 512)], [("scale", "e8m0", 16)]]),
    "nvfp4_ds_mla": _fixed(lambda _, fp8: [[_FP4_LATENT, ("rope", fp8, 64), ("scale", fp8, 32)]]),
    "nvfp4_ds_mla_v41": _fixed(lambda _, fp8: [[_FP4_LATENT, ("scale", fp8, 32)]]),
    "nvfp4_ds_mla_v41_planar": _fixed(lambda _, fp8: [[_FP4_LATENT], [("scale", fp8, 32)]]),
    "mxfp4_mla": _fixed(lambda n, _: [[("latent", "e2m1", 16 * n), ("scale", "e8m0", n)]], 17),
    # Sparse attention
    "indexer_fp8": _fp8(_indexer, extra=4),
    "indexer_fp8_tiled": NamedFormat(
        lambda page, fp8: reordered.tiled(
            page, Format(*_indexer(contiguous_row_bytes(page) - 4, fp8.name)), "N/16 D/16 N%16 D%16"
        )
    ),
    "indexer_mxfp4": _fixed(lambda n, _: [[("index", "e2m1", 16 * n)], [("index_scale", "e8m0", n)]], 17),
    "compressor_state": _typed(lambda n, kind: [[("value", kind, n), Segment("score", kind, n, True)]], 2),
    "compressor_state_online": _typed(
        lambda n, kind: [[Segment("score", kind, n, True), ("value", kind, 2 * n)]], 3
    ),
    "key_ring_mrope": _typed(lambda n, kind: [[("K", kind, n), ("position", "bytes", 24)]], 1, 24),
    # K and V, quantised
    "fp8_per_token_head": _fp8(_per_token_head, 2, 8),
    "int8_per_token_head": _fixed(lambda n, _: _per_token_head(n, "int8"), 2, 8),
    "int4_per_token_head": _fixed(lambda n, _: _per_token_head(n, "int4"), 2, 8),
    "nvfp4": NamedFormat(lambda page, _: reordered.nvfp4(page, "H N D"), variants=()),
    "nvfp4_sm100": NamedFormat(lambda page, _: reordered.nvfp4(page, "H N/4 D N%4"), variants=()),
    "turboquant_k8v4": _turboquant(8, 4),
    "turboquant_4bit_nc": _turboquant(4, 4),
    "turboquant_k3v4_nc": _turboquant(3, 4),
    "turboquant_3bit_nc": _turboquant(3, 3),
    "ultraquant_4bit": _fixed(
        lambda n, _: [
            [("K", "e2m1", 16 * n), ("K_scale", "e8m0", n), ("V", "e2m1", 16 * n), ("V_scale", "e8m0", n)]
        ],
        34,
    ),
    # K and V, plain or fp8, in an order of their own
    "kv_rows": _typed(lambda n, kind: [[("K", kind, n), ("V", kind, n)]], 2),
    "cpu_vec": _reordered_kv(reordered.kv_per_head, "D N", "N D"),
    "cpu_amx": _reordered_kv(reordered.kv_per_head, "N/16 D/2 N%16 D%2", "D/16 N/2 D%16 N%2"),
    "rocm": _reordered_kv(reordered.kv_per_block, "H D/x N D%x", "H D N"),
    "rocm_shuffled": _reordered_kv(reordered.kv_per_block, "H D/x N D%x", "H N/x D N%x"),
}


def parse_format(name: str) -> tuple[str | None, Kind | None]:
    """Splits a name: "bf16" is a kind alone, "rocm" a format alone, and "rocm:fp8_e4m3fnuz" both."""
    first, colon, second = (piece.strip() for piece in str(name).lower().partition(":"))
    if first not in FORMATS:
        return None, kind_named(name, also=FORMATS)
    named, kind = FORMATS[first], kind_named(second) if colon else None
    if kind and named.values and kind != named.values and kind.name not in named.variants:
        raise ValueError(f"the values of format {first!r} cannot be {kind.name}")
    return first, kind or named.values


def known_or_opaque(name: str) -> str:
    """Returns an engine's format name, or "opaque" if unknown. Allow for the backend and platform first."""
    try:
        parse_format(name)
    except ValueError:
        return "opaque"
    return name


def build_fields(page: Page, name: str | None, kind: Kind) -> list[Field]:
    return FORMATS[name].fields(page, kind) if name else plain_fields(page, kind)
