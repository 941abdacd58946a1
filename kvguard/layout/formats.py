"""The cache formats that have names. docs/cache-formats.md says which engine uses which."""

from collections.abc import Callable
from typing import NamedTuple

from kvguard.layout import reordered
from kvguard.layout.dims import Page
from kvguard.layout.kinds import KINDS, Kind, kind_named
from kvguard.layout.model import Field
from kvguard.layout.rows import Format, Segment, plain_fields, row_bytes_of

_Plane = list[Segment | tuple[str | None, str, int]]
_E4M3 = KINDS["fp8_e4m3"]


class Named(NamedTuple):
    fields: Callable[[Page, Kind], list[Field]]
    # Its values' kind unless the name gives another, or None where only the name or the dtype can say.
    values: Kind | None = _E4M3
    variants: tuple[str, ...] = ("fp8_e4m3fnuz",)


def _rows(
    planes: Callable[[int, str], list[_Plane]], scale: int = 1, extra: int = 0
) -> Callable[[Page, Kind], list[Field]]:
    """`planes` is given the n for which a row is `n * scale + extra` bytes wide, and the values' kind."""

    def fields(page: Page, kind: Kind) -> list[Field]:
        n, rest = divmod((width := row_bytes_of(page)) - extra, scale)
        if rest or n < 1:
            raise ValueError(
                f"its rows are {width} bytes wide, not {scale} * n" + f" + {extra}" * bool(extra)
            )
        return Format(*planes(n, kind.name)).fields(page)

    return fields


def _typed(planes: Callable[[int, str], list[_Plane]], shares: int, extra: int = 0) -> Named:
    """The same, where a row is some equal shares of n elements of any kind."""
    return Named(lambda page, kind: _rows(planes, shares * kind.width, extra)(page, kind), None)


def _fixed(planes: Callable[[int, str], list[_Plane]], scale: int = 1, extra: int = 0) -> Named:
    """The same, where the values have only one kind."""
    return Named(_rows(planes, scale, extra), variants=())


def _per_token_head(size: int, kind: str) -> list[_Plane]:
    return [[("K", kind, size), ("K_scale", "f32", 1), ("V", kind, size), ("V_scale", "f32", 1)]]


def _turboquant(k_bits: int, v_bits: int) -> Named:
    def planes(n: int, _: str) -> list[_Plane]:  # a head has 16 * n elements
        norm: _Plane = [("K_scale", "f16", 1)] if k_bits < 8 else []
        k = ("K", "bytes" if norm else "fp8_e4m3", 2 * n * k_bits)
        return [[k, *norm, ("V", "bytes", 2 * n * v_bits), ("V_scale", "f16", 2)]]

    return _fixed(planes, 2 * (k_bits + v_bits), 6 if k_bits < 8 else 4)


def _indexer(size: int, kind: str) -> list[_Plane]:
    return [[("index", kind, size)], [("index_scale", "f32", 1)]]


_ROPE, _FP4_LATENT = ("rope", "bf16", 64), ("latent", "e2m1", 256)

FORMATS: dict[str, Named] = {
    # MLA
    "fp8_ds_mla": Named(_rows(lambda _, fp8: [[("latent", fp8, 512), ("scale", "f32", 4), _ROPE]])),
    "fp8_ds_mla_no_rope": Named(_rows(lambda _, fp8: [[("latent", fp8, 512), ("scale", "f32", 4)]])),
    "fp8_ds_mla_v4": Named(
        _rows(lambda _, fp8: [[("latent", fp8, 448), _ROPE], [("scale", "e8m0", 7), (None, "bytes", 1)]])
    ),
    "fp8_ds_mla_v41": Named(_rows(lambda _, fp8: [[("latent", fp8, 512), ("scale", "e8m0", 16)]])),
    "fp8_ds_mla_v41_planar": Named(_rows(lambda _, fp8: [[("latent", fp8, 512)], [("scale", "e8m0", 16)]])),
    "nvfp4_ds_mla": _fixed(lambda _, fp8: [[_FP4_LATENT, ("rope", fp8, 64), ("scale", fp8, 32)]]),
    "nvfp4_ds_mla_v41": _fixed(lambda _, fp8: [[_FP4_LATENT, ("scale", fp8, 32)]]),
    "nvfp4_ds_mla_v41_planar": _fixed(lambda _, fp8: [[_FP4_LATENT], [("scale", fp8, 32)]]),
    "mxfp4_mla": _fixed(lambda n, _: [[("latent", "e2m1", 16 * n), ("scale", "e8m0", n)]], 17),
    # Sparse attention
    "indexer_fp8": Named(_rows(_indexer, extra=4)),
    "indexer_fp8_tiled": Named(
        lambda page, fp8: reordered.tiled(
            page, Format(*_indexer(row_bytes_of(page) - 4, fp8.name)), "N/16 D/16 N%16 D%16"
        )
    ),
    "indexer_mxfp4": _fixed(lambda n, _: [[("index", "e2m1", 16 * n)], [("index_scale", "e8m0", n)]], 17),
    "compressor_state": _typed(lambda n, kind: [[("value", kind, n), Segment("score", kind, n, True)]], 2),
    "compressor_state_online": _typed(
        lambda n, kind: [[Segment("score", kind, n, True), ("value", kind, 2 * n)]], 3
    ),
    "key_ring_mrope": _typed(lambda n, kind: [[("K", kind, n), ("position", "bytes", 24)]], 1, 24),
    # K and V, quantised
    "fp8_per_token_head": Named(_rows(_per_token_head, 2, 8)),
    "int8_per_token_head": _fixed(lambda n, _: _per_token_head(n, "int8"), 2, 8),
    "int4_per_token_head": _fixed(lambda n, _: _per_token_head(n, "int4"), 2, 8),
    "nvfp4": Named(lambda page, _: reordered.nvfp4(page, "H N D"), variants=()),
    "nvfp4_sm100": Named(lambda page, _: reordered.nvfp4(page, "H N/4 D N%4"), variants=()),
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
    "cpu_vec": Named(lambda page, kind: reordered.halves(page, kind, "D N", "N D"), None),
    "cpu_amx": Named(
        lambda page, kind: reordered.halves(page, kind, "N/16 D/2 N%16 D%2", "D/16 N/2 D%16 N%2"), None
    ),
    "rocm": Named(lambda page, kind: reordered.slots(page, kind, "H D/x N D%x", "H D N"), None),
    "rocm_shuffled": Named(
        lambda page, kind: reordered.slots(page, kind, "H D/x N D%x", "H N/x D N%x"), None
    ),
}


def parse_format(name: str) -> tuple[str | None, Kind | None]:
    """ "bf16" is a kind alone, "rocm" a format alone, and "rocm:fp8_e4m3fnuz" both."""
    first, colon, second = (piece.strip() for piece in str(name).lower().partition(":"))
    if first not in FORMATS:
        return None, kind_named(name, also=FORMATS)
    named, kind = FORMATS[first], kind_named(second) if colon else None
    if kind and named.values and kind != named.values and kind.name not in named.variants:
        raise ValueError(f"the values of format {first!r} cannot be {kind.name}")
    return first, kind or named.values


def known_or_opaque(name: str) -> str:
    """For the name of an engine's format, once the backend and the platform have been allowed for."""
    try:
        parse_format(name)
    except ValueError:
        return "opaque"
    return name


def fields_of(page: Page, name: str | None, kind: Kind) -> list[Field]:
    return FORMATS[name].fields(page, kind) if name else plain_fields(page, kind)
