"""From one pool's own scan and its comparisons to a verdict. Blame is given only where they prove it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from kvguard.agents.manifest import Group
from kvguard.agents.overlap import masks_of
from kvguard.agents.ranges import Span, blocks_of, range_of, spans_of
from kvguard.agents.reading import Comparison
from kvguard.agents.seal import Seal
from kvguard.agents.verdict import Blame, Verdict, coverage_of, place_of
from kvguard.layout import Layout
from kvguard.pool import Finding, Report
from kvguard.pool.held import Held

# A request full of NaN has a finding for every layer and block, and the first few settle the blame.
_FINDINGS_WEIGHED = 256

Excuse = tuple[str, str]  # a reason and its detail
_NULL_BLOCK = "null_block", "the last token or the state has no block"
_PREFIX_DIFFERS = (
    "prefix_differs",
    "a digest that includes tokens that were not sent differs, which proves nothing",
)


class Witness(NamedTuple):
    seal: Seal
    group: Group
    says: Comparison
    shortfall: Excuse | None  # why it has no answer for some rows
    unsealed: Sequence[int]  # bounds


class Judge:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._needed = layout, masks_of(layout)
        self._index = {layer.name: index for index, layer in enumerate(layout.layers)}

    def verdict(
        self, held: Held, reports: list[Report], witnesses: list[Witness], excuse: Excuse | None
    ) -> tuple[Verdict, list[int]]:
        """Also the blocks that are bad, or could not be cleared. `excuse` is for where no witness speaks."""
        found = {finding: None for report in reports for finding in report.findings}
        findings = sorted(found, key=lambda each: (self._index[each.layer], each.token))
        faults, coverage = _faults(witnesses), coverage_of(reports)
        rows = (self._layout.row_of(each.token) for each in findings)
        spans = [(row, row + 1) for row in rows] + [span for fault in faults for span in fault.says.bad]
        for witness in witnesses:
            spans += witness.says.unproven + spans_of(witness.unsealed)
        blocks = blocks_of(spans, held.blocks, self._layout.block_size)
        if findings or faults:
            return self._corrupt(held, findings, faults, witnesses, coverage), blocks
        if (gap := self._gap(held, witnesses, excuse)) is None:
            return Verdict(status="ok", **coverage), []
        return Verdict(status="unverified", reason=gap[0], detail=gap[1], **coverage), blocks

    def _gap(self, held: Held, witnesses: list[Witness], excuse: Excuse | None) -> Excuse | None:
        missing = dict(self._needed) if held.bounds else {}
        for _, _, says, shortfall, _ in witnesses:
            if says.compared and not (shortfall or says.bad or says.unproven):
                missing[says.head] &= ~says.mask
        head = next((head for head, mask in missing.items() if mask), None)
        if head is None:
            return _NULL_BLOCK if held.last_is_null else None
        for _, _, says, shortfall, _ in witnesses:
            if says.mask & missing[says.head] and (shortfall or says.unproven):
                return shortfall or _PREFIX_DIFFERS
        layer = self._layout.layers[(missing[head] & -missing[head]).bit_length() - 1]
        return excuse or ("part_not_sealed", f"no seal covers head {head} of layer {layer.name!r}")

    def _corrupt(
        self,
        held: Held,
        findings: list[Finding],
        faults: list[Witness],
        witnesses: list[Witness],
        coverage: dict[str, Any],
    ) -> Verdict:
        blame, seals = self._blame(held, findings[:_FINDINGS_WEIGHED], faults, witnesses)
        return Verdict(
            status="corrupt",
            kind="non_finite" if findings else "digest_mismatch",
            blame=blame,
            sender=seals[0].sender if seals else None,
            seal_ids=list(dict.fromkeys(seal.id for seal in seals)),
            **(place_of(findings) if findings else self._place_of_mismatch(faults[0].says)),
            **coverage,
        )

    def _place_of_mismatch(self, says: Comparison) -> dict[str, Any]:
        start, stop = map(self._layout.token_of, says.bad[0])
        layer = None if says.layer is None else self._layout.layers[says.layer].name
        where = "the state" if self._layout.is_state else f"tokens {start} to {stop - 1}"
        detail = f"the bytes differ from the sealed ones, first in {where}, head {says.head}"
        return {
            "layer": layer,
            "token": start,
            "head": says.head,
            "detail": detail + f", layer {layer!r}" * bool(layer),
        }

    def _blame(
        self, held: Held, findings: list[Finding], faults: list[Witness], witnesses: list[Witness]
    ) -> tuple[Blame, list[Seal]]:
        for seal, group, says, *_ in witnesses:
            # With no NaN here, a replica that had one is to blame only if it is the nearest match.
            sent = group.non_finite if findings or any(fault.seal is seal for fault in faults) else None
            if (
                sent
                and self._speaks_of(says, sent.layer, sent.head)
                and range_of(held.bounds, self._layout.row_of(sent.token)) is not None
            ):
                return "sender", [seal]
        clean_when_sealed = []
        for finding in findings:
            row = self._layout.row_of(finding.token)
            for seal, group, says, *_ in witnesses:
                if not self._speaks_of(says, finding.layer, finding.head):
                    continue
                if (sealed := range_of(group.bounds, row)) is None:
                    continue
                if not (group.non_finite and sealed in group.non_finite.ranges):
                    clean_when_sealed.append(seal)
                elif _clears(says, (row, row + 1)):
                    return "sender", [seal]
        seals = [fault.seal for fault in faults] or clean_when_sealed
        return "transit" if seals else "unknown", seals

    def _speaks_of(self, says: Comparison, layer: str, head: int) -> bool:
        return head == says.head and layer in self._index and bool(says.mask >> self._index[layer] & 1)


def _clears(says: Comparison, span: Span) -> bool:
    """Whether these rows are what that seal says."""
    index = range_of(says.compared, span[0])
    if index is None or says.compared[2 * index + 1] < span[1]:
        return False
    own = says.compared[2 * index], says.compared[2 * index + 1]
    return own not in says.bad and own not in says.unproven


def _faults(witnesses: list[Witness]) -> list[Witness]:
    """The earliest first. Replicas of a head need not be bit-identical, so one that agrees will do."""
    nearest: dict[tuple[int, int], Witness] = {}
    for witness in sorted((each for each in witnesses if each.says.bad), key=lambda each: len(each.says.bad)):
        nearest.setdefault((witness.says.head, witness.says.mask), witness)
    agreeing = [each.says for each in witnesses if not each.says.bad] if nearest else []
    faults = []
    for (head, mask), fault in nearest.items():
        replicas = [says for says in agreeing if says.head == head and says.mask & mask == mask]
        # A replica that could prove nothing of some rows may still be the one that sent them.
        bad = [
            span
            for span in fault.says.bad
            if not any(_clears(says, span) or span in says.unproven for says in replicas)
        ]
        if bad:
            faults.append(fault._replace(says=fault.says._replace(bad=bad)))
    return sorted(faults, key=lambda each: (each.says.bad[0], each.says.head))
