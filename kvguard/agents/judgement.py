"""From a receiver's own scan and its comparisons to a verdict. Blame is given only where they prove it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kvguard.agents.manifest import Group
from kvguard.agents.ranges import blocks_of, range_of
from kvguard.agents.reading import Comparison
from kvguard.agents.seal import Seal
from kvguard.agents.verdict import Blame, Verdict, coverage_of, place_of
from kvguard.layout import Layout
from kvguard.pool import Finding, Report

# A request full of NaN has a finding for every layer and block, and the first few settle the blame.
_FINDINGS_WEIGHED = 256

_SHORTFALLS = {
    "tokens_not_sealed": "the seal is for another number of tokens",
    "prefix_differs": "a digest that includes tokens before start_token differs, which proves nothing",
}


class Witness(NamedTuple):
    seal: Seal
    group: Group
    says: Comparison


class Request(NamedTuple):
    blocks: Sequence[int]
    start: int
    stop: int


class Judge:
    def __init__(self, layout: Layout, needed: Mapping[int, int]) -> None:
        self._layout, self._needed = layout, needed
        self._index = {layer.name: index for index, layer in enumerate(layout.layers)}

    def verdict(
        self,
        request: Request,
        reports: list[Report],
        witnesses: list[Witness],
        excuse: tuple[str, str] | None,
    ) -> Verdict:
        """`excuse` is the reason and the detail to give where no witness speaks at all."""
        found = {finding: None for report in reports for finding in report.findings}
        findings = sorted(found, key=lambda each: (self._index[each.layer], each.token))
        faults = _faults(witnesses)
        if findings or faults:
            return self._corrupt(request, findings, faults, witnesses, coverage_of(reports))
        if (gap := self._gap(witnesses, excuse)) is None:
            return Verdict(status="ok", **coverage_of(reports))
        return Verdict(status="unverified", reason=gap[0], detail=gap[1], **coverage_of(reports))

    def _gap(self, witnesses: list[Witness], excuse: tuple[str, str] | None) -> tuple[str, str] | None:
        missing = dict(self._needed)
        for _, _, says in witnesses:
            if not says.shortfall and not says.bad:
                missing[says.head] &= ~says.mask
        head = next((head for head, mask in missing.items() if mask), None)
        if head is None:
            return None
        for _, _, says in witnesses:
            if says.shortfall and says.mask & missing[says.head]:
                return says.shortfall, _SHORTFALLS[says.shortfall]
        layer = self._layout.layers[(missing[head] & -missing[head]).bit_length() - 1]
        return excuse or ("part_not_sealed", f"no seal covers head {head} of layer {layer.name!r}")

    def _corrupt(
        self,
        request: Request,
        findings: list[Finding],
        faults: list[Witness],
        witnesses: list[Witness],
        coverage: dict[str, Any],
    ) -> Verdict:
        spans = [(each.token, each.token + 1) for each in findings] + [s for f in faults for s in f.says.bad]
        blame, seals = self._blame(request, findings[:_FINDINGS_WEIGHED], faults, witnesses)
        return Verdict(
            status="corrupt",
            kind="non_finite" if findings else "digest_mismatch",
            blame=blame,
            bad_blocks=blocks_of(spans, request.blocks, self._layout.block_size),
            sender=seals[0].sender if seals else None,
            seal_ids=list(dict.fromkeys(seal.id for seal in seals)),
            **(place_of(findings) if findings else self._place_of_mismatch(faults[0].says)),
            **coverage,
        )

    def _place_of_mismatch(self, says: Comparison) -> dict[str, Any]:
        (start, stop), head = says.bad[0], says.head
        layer = None if says.layer is None else self._layout.layers[says.layer].name
        detail = f"the bytes differ from the sealed ones, first in tokens {start} to {stop - 1}, head {head}"
        return {
            "layer": layer,
            "token": start,
            "head": head,
            "detail": detail + f", layer {layer!r}" * bool(layer),
        }

    def _blame(
        self, request: Request, findings: list[Finding], faults: list[Witness], witnesses: list[Witness]
    ) -> tuple[Blame, list[Seal]]:
        for seal, group, says in witnesses:
            sent = group.non_finite
            if (
                sent
                and self._speaks_of(says, sent.layer, sent.head)
                and request.start <= sent.token < request.stop
            ):
                return "sender", [seal]
        clean_when_sealed = []
        for finding in findings:
            for seal, group, says in witnesses:
                if not self._speaks_of(says, finding.layer, finding.head):
                    continue
                if says.matched_from <= finding.token < says.matched_to and group.non_finite:
                    differs = any(start <= finding.token < stop for start, stop in says.bad)
                    if not differs and range_of(group.bounds, finding.token) in group.non_finite.ranges:
                        return "sender", [seal]
                sealed = range_of(group.bounds, finding.token)
                if sealed is not None and not (group.non_finite and sealed in group.non_finite.ranges):
                    clean_when_sealed.append(seal)
        seals = [fault.seal for fault in faults] or clean_when_sealed
        return "transit" if seals else "unknown", seals

    def _speaks_of(self, says: Comparison, layer: str, head: int) -> bool:
        return head == says.head and layer in self._index and bool(says.mask >> self._index[layer] & 1)


def _faults(witnesses: list[Witness]) -> list[Witness]:
    """The earliest first. Replicas of a head need not be bit-identical, so one that agrees will do."""
    agreed: dict[int, int] = {}
    for _, _, says in witnesses:
        if not says.bad and says.matched_from < says.matched_to:
            agreed[says.head] = agreed.get(says.head, 0) | says.mask
    nearest: dict[tuple[int, int], Witness] = {}
    for witness in sorted((each for each in witnesses if each.says.bad), key=lambda each: len(each.says.bad)):
        if witness.says.mask & ~agreed.get(witness.says.head, 0):
            nearest.setdefault((witness.says.head, witness.says.mask), witness)
    return sorted(nearest.values(), key=lambda each: (each.says.bad[0], each.says.head))
