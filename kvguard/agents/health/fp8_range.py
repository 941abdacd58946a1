"""Measures how many sampled fp8 values are zero or saturated, which shows a KV scale that is far off."""

from collections.abc import Sequence

import torch

from kvguard.agents.blame import config_mismatch, local_finding
from kvguard.agents.execution import Check, Jobs
from kvguard.agents.fingerprint import Fingerprint
from kvguard.agents.scales import impossible_scales
from kvguard.agents.verdict import EMPTY, Verdict
from kvguard.check_types import CheckSkipped, CheckType, FindingKind, Reason
from kvguard.kernels import Job
from kvguard.kernels.views import FieldBytes
from kvguard.layout import Field
from kvguard.pool import KVPool, Report

# docs/benchmarks.md has the shares of real models' caches, which lie far below these.
MAX_ZERO_SHARE, MAX_SATURATED_SHARE = 0.98, 0.5
LAYERS_AT_ONCE = 4
_MIN_VALUES, _MAX_BLOCKS = 256, 4  # of one part of one layer
_LARGEST = {"fp8_e4m3": 0x7E, "fp8_e4m3fnuz": 0x7F, "fp8_e5m2": 0x7B}  # the bits of the largest finite value


class Fp8Sampler:
    """Goes round a pool's fp8 layers, a few at a time, and remembers which are out of range."""

    def __init__(self, pool: KVPool) -> None:
        self.pool, self.out_of_range, self._next = pool, set[int](), 0
        self.has_impossible_scales = False
        self.fields: dict[int, list[Field]] = {}
        for index, layer in enumerate(pool.layout.layers):
            # Scales that lie among the values are made for each token, and so fit by construction.
            if not any("scale" in field.part.lower() for field in layer.fields):
                own = [field for field in layer.fields if field.kind.name in _LARGEST]
                self.fields |= {index: own} if own else {}

    def next_layers(self) -> list[int]:
        layers, first = list(self.fields), self._next
        self._next = first + LAYERS_AT_ONCE if first + LAYERS_AT_ONCE < len(layers) else 0
        return layers[first : first + LAYERS_AT_ONCE]


class Fp8RangeCheck(Check[Verdict]):
    """Copies its sample as it starts. So it has no evidence."""

    type = CheckType.POOL

    def __init__(self, sampler: Fp8Sampler, blocks: Sequence[int], fingerprint: Fingerprint) -> None:
        self._fingerprint = fingerprint
        self._sampler, null = sampler, sampler.pool.layout.null_block
        self._blocks = [block for block in blocks if block != null][-_MAX_BLOCKS:]

    def jobs(self) -> Jobs:
        pool, self._samples = self._sampler.pool, list[tuple[int, Field, torch.Tensor]]()
        if not (self._blocks and (layers := self._sampler.next_layers())):
            return []
        if (
            pool.is_async
            and pool.buffers[0].device.type == "cuda"
            and torch.cuda.is_current_stream_capturing()
        ):
            raise CheckSkipped(Reason.GRAPH_CAPTURE, "a CUDA graph is being captured")
        self._scales = self._fingerprint.read_scales()
        for index in layers:
            for field in self._sampler.fields[index]:
                view = FieldBytes(pool.layout, pool.buffers, field)
                sample = torch.stack([view.block(block) for block in self._blocks])
                self._samples.append((index, field, sample.to("cpu", non_blocking=pool.is_async)))
        # A device runs this job after those copies, so its answer says that they have arrived.
        return [(pool, [Job(self._blocks, (0, 1), layers[:1], False, locate=False)])]

    def conclude(self, reports: list[list[Report]]) -> Verdict:
        if reports:
            mismatch, self.is_repeat = impossible_scales(self._scales()), self._sampler.has_impossible_scales
            self._sampler.has_impossible_scales = bool(mismatch)
            if mismatch:
                return config_mismatch(mismatch, None)
        samples = [each for each in self._samples if each[2].numel() >= _MIN_VALUES]
        problems = {
            index: why for index, field, sample in reversed(samples) if (why := _problem(field, sample))
        }
        known = self._sampler.out_of_range
        self.is_repeat = bool(known)  # one wrong scale is seldom alone, and all are one incident
        known -= {index for index, *_ in samples}
        known.update(problems)
        size = sum(sample.numel() for *_, sample in samples)
        if not problems:
            return Verdict(status="ok", scanned_bytes=size) if samples else EMPTY
        layer = self._sampler.pool.layout.layers[first := min(problems)].name
        detail = f"in layer {layer!r}, {problems[first]}"
        return local_finding(
            CheckType.POOL,
            FindingKind.FP8_RANGE,
            layer=layer,
            differs="kv_scales",
            detail=detail,
            scanned_bytes=size,
        )


def shares(kind: str, sample: torch.Tensor) -> tuple[float, float]:
    """Returns the shares of a sample's bytes that are zero and that are saturated."""
    magnitudes = sample.numpy() & 0x7F
    return float((magnitudes == 0).mean()), float((magnitudes >= _LARGEST[kind]).mean())


def _problem(field: Field, sample: torch.Tensor) -> str | None:
    zero, saturated = shares(field.kind.name, sample)
    if zero >= MAX_ZERO_SHARE:
        return f"{zero:.0%} of the fp8 values of {field.part!r} are zero: their scale is far too large"
    if saturated >= MAX_SATURATED_SHARE:
        return (
            f"{saturated:.0%} of the fp8 values of {field.part!r} are saturated: their scale is far too small"
        )
    return None
