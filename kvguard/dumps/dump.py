"""Opens a file or a folder as the rows of its layers, and notes what had to be assumed."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from itertools import product
from math import inf, prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvguard.dumps import axes, files, pages, stores, vllm_files
from kvguard.dumps.model_shape import find_on_this_machine, shape_of_model
from kvguard.dumps.rows import MAX_ROW_BYTES, Rows
from kvguard.dumps.tensor import FLOATS, TORCH_DTYPES, Array, SavedTensor, unread
from kvguard.evidence import Evidence
from kvguard.evidence.file import KEY, Header
from kvguard.layout import Axis, Field, Kind, kind_named
from kvguard.layout.dims import View, build_page
from kvguard.layout.formats import FORMATS, build_fields, parse_format

# What people view a cache as, to save it in a format that lacks its own type.
_AMBIGUOUS = "uint8", "int8", "uint16", "int16", "uint32", "int32"
_MAX_AXES = 9


class Options(NamedTuple):
    dims: str | None = None
    format: str | None = None
    blocks: str | None = None
    tokens: int | None = None
    layers: str = "*"
    model: str | None = None


@dataclass(frozen=True)
class _Described:
    tensor: SavedTensor
    layer: str
    part: str
    dims: str  # empty if they are unknown
    format: str | None
    kind: Kind
    is_mask: bool = False  # or anything else that may rightly hold -Inf
    is_layer_guessed: bool = False


class Dump:
    """`scratch` is a folder that lasts as long as the dump is read."""

    def __init__(self, path: Path, options: Options, scratch: Path, whole_names: bool = False) -> None:
        """With `whole_names`, a tensor named "layers.0.k" is a layer, and not the K of "layers.0"."""
        self.path, self._whole_names = path, whole_names
        self._options = options._replace(dims=options.dims and axes.checked_dims(options.dims))
        self._format = parse_format(options.format) if options.format else (None, None)
        self.evidence: Header | None = None
        self.other_files: list[str] = []
        self.unread: list[str] = []  # each says what was left, and why
        self.assumed: Counter[tuple[tuple[int, ...], str, str]] = Counter()  # by shape, axes and note
        tensors = self._find_tensors(scratch)
        self._evidence_tensors: dict[str, SavedTensor] = {each.name: each for each in tensors}
        self._described: list[_Described] = [] if self.evidence else self._describe(tensors)
        self.num_bytes = sum(each.num_bytes for each in tensors if each.role != "setting")

    @property
    def masks(self) -> list[str]:
        return [each.tensor.name for each in self._described if each.is_mask and each.kind.inf]

    def rows(self) -> Iterator[Rows]:
        if self.evidence:
            yield from self._evidence_rows(self.evidence)
        for each in self._described:
            try:
                yield from self._tensor_rows(each)
            except ValueError as error:
                raise ValueError(f"{each.tensor.name!r} {error}") from None

    def _find_tensors(self, scratch: Path) -> list[SavedTensor]:
        path, options, named = self.path, self._options, self._format[1]
        dtype = str(TORCH_DTYPES.get(named, "uint8")).removeprefix("torch.") if named else None
        given = shape_of_model(options.model) if options.model else None
        find_model = cache(lambda name: given or find_on_this_machine(name))
        read = partial(files.tensors_in, scratch=scratch, find_model=find_model)
        if path.is_dir():
            tensors: list[SavedTensor] = []
            for file in files.files_in(path):
                if vllm_files.is_config(file):
                    continue
                is_bare = stores.is_store_file(file) or file.suffix.lower() in (".bin", ".raw")
                try:
                    own, metadata = read(file, bare_dtype=dtype if is_bare else None)
                except files.ForeignFileError:
                    self.other_files.append(name := str(file.relative_to(path)))
                    tensors.append(unread(file, "it is of no known format", name=name))
                    continue
                if KEY in metadata:
                    raise ValueError(f"{str(path)!r} holds evidence: name one file, such as {str(file)!r}")
                tensors += files.named_in_folder(own, path, file)
        else:
            tensors, metadata = read(path, bare_dtype=dtype)
            if KEY in metadata and (evidence := Evidence.open(path)):
                self.evidence = evidence.header
                return tensors
        pattern, some = options.layers, [each for each in tensors if all(each.shape)]
        wanted = [each for each in some if self._is_wanted(each)]
        self.unread += [f"{each.name!r}, because {each.note}" for each in wanted if each.role == "unread"]
        tensors = [each for each in wanted if each.role != "unread"]
        if all(each.role == "setting" for each in tensors):
            if self.unread:
                raise ValueError(f"nothing of {str(path)!r} was read: {self.unread[0]}")
            which = f" whose name matches {pattern!r}" if some else f". kvguard reads {files.KNOWN}"
            raise ValueError(f"{str(path)!r} holds no tensor{which}")
        return sorted(tensors, key=lambda each: files.natural_order(f"{each.sequence} {each.name}"))

    def _is_wanted(self, tensor: SavedTensor) -> bool:
        if tensor.views and (self._options.blocks or self._options.tokens is not None):
            return False
        names, pattern = (tensor.name, self._layer_and_part(tensor)[0]), self._options.layers
        return any(name == pattern or fnmatchcase(name, pattern) for name in names)

    def _describe(self, tensors: list[SavedTensor]) -> list[_Described]:
        are_kv = [self._is_kv(each) for each in tensors]
        if not any(are_kv):  # then the names mean something else, as "token_17.pt" does
            are_kv = [
                each.role == "any" and (each.dtype in FLOATS or _is_ambiguous(each)) for each in tensors
            ]
        for each, is_kv in zip(tensors, are_kv, strict=True):
            if _may_be_floats(each) and not (is_kv and each.dtype in _AMBIGUOUS):
                self.unread.append(f"{each.name!r}, because its {each.dtype} may stand for other numbers")
        kv = [each for each, is_kv in zip(tensors, are_kv, strict=True) if is_kv]
        layers = Counter(
            sequence for sequence, _ in {(each.sequence, self._layer_and_part(each)[0]) for each in kv}
        )
        has_bytes = any(map(_may_be_floats, kv))
        described = [
            self._describe_kv(each, layers[each.sequence] == 1, has_bytes)
            if is_kv
            else _Described(each, each.name, "", "", None, _own_kind(each), axes.may_be_neg_inf(each.name))
            for each, is_kv in zip(tensors, are_kv, strict=True)
        ]
        return _with_scales(described)

    def _is_kv(self, tensor: SavedTensor) -> bool:
        if tensor.role in ("other", "setting"):
            return False
        if tensor.dims is not None or tensor.part:
            return True
        if tensor.dtype not in FLOATS and not _is_ambiguous(tensor):
            return False
        if len((self._options.dims or "").split()) == len(tensor.shape) > 0:
            return not axes.may_be_neg_inf(tensor.name)
        return axes.is_kv(tensor.name) and (len(tensor.shape) > 1 or tensor.dtype in _AMBIGUOUS)

    def _layer_and_part(self, tensor: SavedTensor) -> tuple[str, str]:
        layer, part = tensor.layer or tensor.name, tensor.part
        if self._whole_names:
            return layer, part
        if not tensor.layer and not stores.is_store_file(tensor.file):
            layer, part = axes.layer_and_part(tensor.name)
        return _named(layer), part

    def _describe_kv(self, tensor: SavedTensor, is_alone: bool, has_bytes: bool) -> _Described:
        (layer, part), dims, note = self._layer_and_part(tensor), self._options.dims, tensor.note
        format, kind = self._format_and_kind(tensor, has_bytes)
        is_layer_guessed = False
        if (
            tensor.strides == (1,)
            and not format
            and not tensor.num_bytes % kind.width
            and kind.width > tensor.item_size
        ):
            tensor = replace(tensor, shape=(tensor.num_bytes // kind.width,), item_size=kind.width)
        if dims and tensor.sizes:
            tensor = pages.in_order(tensor, dims)
        elif dims and part and len(dims.split()) == len(tensor.shape) + 1:  # the pair is the kv axis
            dims = " ".join(name for name in dims.split() if name != "kv")
        elif not dims:
            guesses = axes.guess_dims(tensor.shape, bool(part), is_alone) if tensor.dims is None else []
            is_layer_guessed = tensor.is_order_judged or "layer" in "".join(guesses)
            dims = tensor.dims or (guesses[0] if len(guesses) == 1 else "")
            if guesses[1:]:
                note = "--dims may be " + " or ".join(f'"{each}"' for each in guesses)
            self.assumed[tensor.shape, dims, note] += 1
            format = format or (tensor.format if kind.scanned else None)
        if not dims and (format or self._options.blocks or self._options.tokens is not None):
            needs = f"{format} needs" if format else "--blocks and --tokens need"
            raise ValueError(f"{tensor.name!r} has axes that cannot be told, and {needs} them: give --dims")
        return _Described(tensor, layer, part, dims, format, kind, is_layer_guessed=is_layer_guessed)

    def _format_and_kind(self, tensor: SavedTensor, has_bytes: bool) -> tuple[str | None, Kind]:
        """Beside tensors of bytes, the format is for those: an engine may leave some layers unquantised."""
        (format, kind), own = self._format, _own_kind(tensor)
        is_packed = bool(format and FORMATS[format].values)
        if tensor.role == "packed":
            return None, own
        if tensor.dtype in _AMBIGUOUS:
            if kind is None:
                which = (
                    f"add the values' type after {format + ':'!r}" if format else "say which with --format"
                )
                raise ValueError(
                    f"{tensor.name!r} is {tensor.dtype}, which can hold several formats: {which}. "
                    "Give the cache's own, since a wrong one shows NaN that are not there"
                )
            if kind.scanned and kind.width < tensor.item_size and not is_packed:
                raise ValueError(f"{tensor.name!r} is {tensor.dtype}, which is too wide for {kind.name}")
            return format, kind
        if has_bytes or kind is None:
            return None if is_packed else format, own
        if kind.scanned and kind != own and not (is_packed and own.width > 1):
            raise ValueError(f"{tensor.name!r} is {tensor.dtype}, and not {kind.name}: leave --format out")
        return format, kind

    def _tensor_rows(self, described: _Described) -> Iterator[Rows]:
        """The message of an error is written to follow the tensor's name."""
        tensor, names = described.tensor, described.dims.split()
        sizes = list(zip(tensor.shape, tensor.strides, strict=True))
        if not names:
            sizes, names = _as_rows(sizes, tensor.item_size)
        elif len(names) != len(sizes):
            shape, dims = tensor.shape, described.dims
            raise ValueError(f"has {len(shape)} axes, {shape}, but dims names {len(names)}: {dims!r}")
        by_name = {"layer": (1, 0), "batch": (1, 0), "block": (1, 0)} | dict(zip(names, sizes, strict=True))
        (layers, to_layer), (batch, to_batch) = by_name.pop("layer"), by_name.pop("batch")
        shape, strides = zip(*by_name.values(), strict=True)
        is_by_slot = tensor.tokens is None or self._options.blocks is not None
        slots = self._slots(by_name) if described.dims and is_by_slot else None
        places = None
        if tensor.tokens is not None and not is_by_slot:
            slots = np.argsort(tensor.tokens, kind="stable")
            slots = slots[
                tensor.tokens[slots] < (inf if self._options.tokens is None else self._options.tokens)
            ]
            places = tensor.tokens[slots]
        layer_names = tensor.layer_names or [f"layers.{layer}" for layer in range(layers)]
        for request, layer in product(range(batch), range(layers)):
            view = View(0, request * to_batch + layer * to_layer, shape, strides, tensor.item_size)
            page = build_page(view, tuple(by_name), 0)
            try:
                fields = build_fields(page, described.format, described.kind)
            except ValueError as error:
                raise ValueError(f"cannot hold {described.format or described.kind.name}: {error}") from None
            for field in fields:
                part = f"{described.part}.{field.part}".removesuffix(".KV") if described.part else field.part
                rows = Rows(
                    tensor,
                    replace(field, part=part, allow_neg_inf=field.allow_neg_inf or described.is_mask),
                    page.num_blocks,
                    layer_names[layer] if "layer" in names else described.layer,
                    " ".join(filter(None, [tensor.sequence, f"batch {request}" if batch > 1 else ""])),
                    bool(described.dims),
                    field.count("row") if "block" in names else None,
                    slots,
                    places,
                    has_heads=any(name.startswith("head") for name in names),
                    is_layer_guessed=described.is_layer_guessed,
                    scale=tensor.scale,
                )
                if rows.token_bytes > MAX_ROW_BYTES:
                    raise ValueError(f"would have over {MAX_ROW_BYTES:,} bytes a token: check --dims")
                yield rows

    def _slots(self, sizes: dict[str, tuple[int, int]]) -> Array | None:
        blocks, tokens, count = self._options.blocks, self._options.tokens, sizes["block"][0]
        if blocks is None and tokens is None:
            return None
        table = np.arange(count) if blocks is None else np.array(parse_blocks(blocks, count))
        size = prod(size for name, (size, _) in sizes.items() if name.startswith("token"))
        if tokens is not None and not 0 <= tokens <= len(table) * size:
            raise ValueError(f"has room for {len(table) * size} tokens there, and {tokens} do not fit")
        return (table[:, None] * size + np.arange(size)).ravel()[:tokens]

    def _evidence_rows(self, header: Header) -> Iterator[Rows]:
        for number, group in enumerate(header.groups):
            places = np.concatenate([np.arange(span.start, span.stop) for span in group.spans])
            blocks = np.concatenate([np.full(span.stop - span.start, span.block) for span in group.spans])
            for index, (layer, parts) in enumerate(group.layers.items()):
                for place, part in enumerate(parts):
                    tensor, kind = (
                        self._evidence_tensors[f"{number}/{index}/{place}"],
                        kind_named(part.format),
                    )
                    count, heads, size = tensor.shape
                    own = (
                        Axis("head", heads, size),
                        Axis("row", count, heads * size),
                        Axis("element", size // kind.width, kind.width),
                    )
                    field = Field(part.name, kind, 0, 0, 0, own, part.first_head, part.allow_neg_inf)
                    yield Rows(
                        tensor,
                        field,
                        1,
                        layer,
                        tokens_per_block=group.block_size * group.tokens_per_row,
                        places=places,
                        blocks=blocks,
                        tokens_per_row=group.tokens_per_row,
                        group=group.group,
                    )


def _may_be_floats(tensor: SavedTensor) -> bool:
    """Says whether a tensor that cannot be scanned as it is may stand for numbers that can."""
    if (
        tensor.dtype in FLOATS
        or tensor.role in ("packed", "setting")
        or tensor.dtype.startswith(("bool", "str"))
    ):
        return False
    is_integer = tensor.dtype.startswith(("int", "uint"))
    return tensor.dims is not None or not (
        is_integer and axes.is_index(tensor.name, len(tensor.shape), tensor.item_size)
    )


def _is_ambiguous(tensor: SavedTensor) -> bool:
    return tensor.dtype in _AMBIGUOUS and _may_be_floats(tensor)


def _with_scales(described: list[_Described]) -> list[_Described]:
    """Gives an fp8 "layers.0.key" the value of "layers.0.k_scale", which another dump may then lack."""
    fp8 = {
        (each.tensor.sequence, each.layer, each.part): place
        for place, each in enumerate(described)
        if each.kind.name.startswith("fp8") and each.part
    }
    for place, each in enumerate(described if fp8 else ()):
        scale = each.tensor
        name, count = re.subn("[._]scale$", "", scale.name)
        layer, part = axes.layer_and_part(name)
        owner = fp8.get((scale.sequence, _named(layer), part))
        if count and owner is not None and scale.dtype in FLOATS and scale.num_bytes == scale.item_size:
            scaled = replace(described[owner].tensor, scale=scale.value())
            described[owner] = replace(described[owner], tensor=scaled)
            described[place] = replace(each, tensor=replace(scale, role="setting"))
    return described


def _named(layer: str) -> str:
    return f"layers.{layer or 0}" if re.fullmatch(r"\d*", layer) else layer


def _own_kind(tensor: SavedTensor) -> Kind:
    if tensor.dtype.startswith(("float", "complex")) and tensor.dtype not in FLOATS:
        raise ValueError(f"{tensor.name!r} is {tensor.dtype}, which is no cache format: see --layers")
    width = tensor.item_size if tensor.item_size in (1, 2, 4, 8) else 1
    return FLOATS.get(tensor.dtype) or Kind(tensor.dtype, width)


def _as_rows(sizes: list[tuple[int, int]], item_size: int) -> tuple[list[tuple[int, int]], list[str]]:
    """Names unknown axes so that their elements can be read in windows."""
    if len(sizes) > _MAX_AXES:
        raise ValueError(f"has more than {_MAX_AXES} axes")
    if len(sizes) < 2 or sizes[-1][0] * item_size > MAX_ROW_BYTES:
        sizes = [*sizes, (1, 1)]
    return [(1, 0), *sizes], [*(f"token{place}" for place in range(len(sizes))), "dim"]


def parse_blocks(text: str, num_blocks: int) -> list[int]:
    """The message of an error is written to follow a tensor's name."""
    blocks: list[int] = []
    for item in re.sub(r"\s*-\s*", "-", text).strip("[] ").replace(",", " ").split() or [text]:
        match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", item)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"has no block {item!r}: give --blocks ids and rising ranges, such as 7,3,10-15")
        if (last := int(match[2] or match[1])) >= num_blocks:
            raise ValueError(f"has blocks 0 to {num_blocks - 1}, so block id {last} is out of range")
        blocks += range(int(match[1]), last + 1)
    return blocks
