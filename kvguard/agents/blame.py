"""Decides who gets the blame for a finding. No other file of a worker does, and blame needs proof.

- `local_finding` is for checks that have no seal to compare with.
- `store_finding` is for blocks that were loaded from a store.
- `pool_verdict` weighs one pool's scan against what the seals say, and `worst` joins the pools' verdicts.
- `final_blame` then allows for which side asked, and for what it knows of the transfer.

One step needs both sides' events, so the collector takes it (`collector/incidents.py`): it moves blame from
`transit` to `sender` once the sender reports that the same seal's source changed.
"""

from collections.abc import Sequence, Set
from dataclasses import replace
from typing import Any, NamedTuple

from kvguard.agents.ranges import Span, blocks_in, find_range, to_spans
from kvguard.agents.seal import Seal, SealedGroup
from kvguard.agents.shards import Mismatch, Shard
from kvguard.agents.verdict import (
    EMPTY,
    NULL_BLOCK,
    Blame,
    Doubt,
    Verdict,
    bad_block_fields,
    coverage_fields,
    place_fields,
)
from kvguard.check_types import CheckType, FindingKind, Reason
from kvguard.events import Identity
from kvguard.layout import Layout
from kvguard.pool import Finding, Report, RequestSlots

# A request full of NaN has a finding for every layer and block, and the first few settle the blame.
_FINDINGS_WEIGHED = 256

UnverifiedReason = tuple[Reason, str]  # with its detail
_PREFIX = (
    Reason.PREFIX_DIFFERS,
    "a digest that includes tokens that were not sent differs, which proves nothing",
)


class HeadResult(NamedTuple):
    """This is how one head of one seal compared with a pool."""

    seal: Seal
    group: SealedGroup
    head: int
    mask: int  # a bit for each of the pool's layers that the seal covers at this head
    unsealed: Sequence[int]  # bounds of the rows that the seal leaves out
    shortfall: UnverifiedReason | None  # why the seal cannot clear the request, even if it matches
    compared: Sequence[int] = ()  # bounds
    bad: Set[Span] = frozenset()
    unproven: Set[Span] = frozenset()  # they differ too, but in a sum with rows that need not be the same
    layer: int | None = None  # the first that differs, where that can be told
    doubt: UnverifiedReason | None = (
        None  # why another rank, which has no usable seal, may have sent this head
    )


class FailedRank(NamedTuple):
    """A sending rank has no usable seal. `pools` has each pool's first layer and heads, where known."""

    reason: UnverifiedReason
    pools: Sequence[tuple[str, int, int]] | None


def local_finding(check: CheckType, kind: FindingKind, **fields: Any) -> Verdict:
    blame: Blame = "worker"
    if check is CheckType.SEAL:
        blame = "sender"
    elif check is CheckType.OWNERSHIP:
        blame = "engine"  # its bookkeeping is wrong, on whichever machine it runs
    elif check is CheckType.RECHECK:
        blame = "receiver"  # its verdict proves that the block was right when it arrived
    elif kind in (FindingKind.CONFIG_MISMATCH, FindingKind.FP8_RANGE):
        blame = "config"
    elif kind is FindingKind.KNOWN_BAD:
        blame = "unknown"  # the incident that found the block has the blame
    return Verdict(status="corrupt", kind=kind, blame=blame, **fields)


def store_finding(kind: FindingKind, store: str, was_clean: bool, **fields: Any) -> Verdict:
    """`was_clean` says that a digest proves the blocks to have been clean when the store took them."""
    return Verdict(
        status="corrupt", kind=kind, blame="store" if was_clean else "unknown", store=store, **fields
    )


def audit_finding(is_own: bool, sender: Identity | None, store: str | None, **fields: Any) -> Verdict:
    """Two workers that disagree do not say which is wrong. One that disagrees with itself does."""
    blame: Blame = "worker" if is_own else "unknown"
    kind = FindingKind.RECOMPUTE_MISMATCH
    return Verdict(status="corrupt", kind=kind, blame=blame, sender=sender, store=store, **fields)


def scan_verdict(check: CheckType, kind: FindingKind, scans: Sequence[tuple[int, Report]]) -> Verdict:
    """Returns the verdict of a check that has only its own scans to go by, each with its cache group."""
    coverage = coverage_fields([report for _, report in scans])
    if dirty := [(group, report) for group, report in scans if report.findings or report.unlocated]:
        findings = [finding for _, report in dirty for finding in report.findings]
        blocks = bad_block_fields(
            (group, block)
            for group, report in dirty
            for block in (
                *(each.block for each in sorted(report.findings, key=lambda f: f.token)),
                *report.unlocated,
            )
        )
        place = place_fields(findings, (report for _, report in dirty))
        return local_finding(check, kind, **blocks, **place, **coverage)
    if coverage["scanned_bytes"]:
        return Verdict(status="ok", **coverage)
    if coverage["unscanned_bytes"]:
        detail = "none of the bytes can be scanned"
        return Verdict(status="unverified", reason=Reason.OPAQUE, detail=detail, **coverage)
    return EMPTY


def config_mismatch(mismatch: Mismatch, seal: Seal | None) -> Verdict:
    whose: dict[str, Any] = {"sender": seal.sender, "seal_ids": [seal.id]} if seal else {}
    return Verdict(
        status="corrupt", kind=FindingKind.CONFIG_MISMATCH, blame="config", **whose, **mismatch._asdict()
    )


def allow_for_failed_ranks(
    shard: Shard, results: list[HeadResult], failed: list[FailedRank]
) -> list[HeadResult]:
    """A mismatch proves nothing if a replica with no usable seal may be the one that was read.

    A rank of which nothing is known is taken for a replica, unless the other seals leave it a gap to fill.
    """
    uncovered = dict(shard.masks)
    for result in results:
        uncovered[result.head] &= ~result.mask
    is_all_covered = not any(uncovered.values())

    def may_have_sent(rank: FailedRank, result: HeadResult) -> bool:
        if rank.pools is None:
            return is_all_covered
        return any(
            start <= result.head < stop and name in result.group.layers for name, start, stop in rank.pools
        )

    def doubted(result: HeadResult) -> HeadResult:
        if doubt := next((rank.reason for rank in failed if may_have_sent(rank, result)), None):
            return result._replace(bad=set(), unproven=result.bad | result.unproven, doubt=doubt)
        return result

    return [doubted(each) if each.bad or each.unproven else each for each in results]


def pool_verdict(
    shard: Shard,
    slots: RequestSlots,
    reports: list[Report],
    results: list[HeadResult],
    if_uncovered: UnverifiedReason | None,
) -> tuple[Verdict, list[int]]:
    """Returns one pool's verdict on a transfer, and its blocks that are bad or could not be cleared."""
    layout, found = slots.pool.layout, {finding: None for report in reports for finding in report.findings}
    findings = sorted(found, key=lambda each: (shard.layer_index[each.layer], each.token))
    faults, coverage = _faults(results), coverage_fields(reports)
    rows = (layout.token_to_row(each.token) for each in findings)
    spans = [(row, row + 1) for row in rows] + [span for fault in faults for span in fault.bad]
    for result in results:
        spans += *result.unproven, *to_spans(result.unsealed)
    blocks = blocks_in(spans, slots.blocks, layout.block_size)
    if unlocated := {block for report in reports for block in report.unlocated}:
        unlocated.update(blocks)
        blocks = [block for block in slots.used_blocks if block in unlocated]
    if findings or faults:
        blame, seals = _transfer_blame(shard, slots, findings[:_FINDINGS_WEIGHED], faults, results)
        if findings:
            place = place_fields(findings, reports)
        else:
            place = mismatch_place(
                layout, min(faults[0].bad), faults[0].head, faults[0].layer, "the sealed ones"
            )
        return Verdict(
            status="corrupt",
            kind=FindingKind.NON_FINITE if findings else FindingKind.DIGEST_MISMATCH,
            blame=blame,
            sender=seals[0].sender if seals else None,
            seal_ids=list(dict.fromkeys(seal.id for seal in seals)),
            **place,
            **coverage,
        ), blocks
    if gap := unverified_reason(shard, slots, results, if_uncovered):
        return Verdict(status="unverified", reason=gap[0], detail=gap[1], **coverage), blocks
    return Verdict(status="ok", **coverage), []


def worst(verdicts: Sequence[Verdict]) -> Verdict:
    """Joins one request's verdicts from its cache groups. The worst gives the status and the blame."""
    if len(verdicts) < 2:
        return verdicts[0] if verdicts else EMPTY
    order = ("sender", "transit", "unknown", "unverified", "ok", "empty")
    return replace(
        min(
            verdicts, key=lambda each: order.index(each.blame or ("empty" if each is EMPTY else each.status))
        ),
        seal_ids=list(dict.fromkeys(name for each in verdicts for name in each.seal_ids)),
        findings=[finding for each in verdicts for finding in each.findings],
        **coverage_fields(verdicts),
    )


def final_blame(
    check: CheckType, found: Verdict, seals: Sequence[Seal], lease_over: bool, seal_is_longer: bool
) -> Verdict:
    """Corrects a corrupt verdict, which so far takes the comparison for that of an ordinary transfer."""
    if check is CheckType.SOURCE_RECHECK:  # these bytes never left the sender
        unchanged = found.kind is FindingKind.NON_FINITE and found.blame != "transit"
        kind = FindingKind.NON_FINITE if unchanged else FindingKind.SOURCE_CHANGED
        return replace(found, kind=kind, blame="sender", sender=None, seal_ids=[seals[0].id])
    if found.blame == "transit" and seal_is_longer:
        # Its token hash cannot be compared. While the bytes agree, this prompt is only its beginning.
        detail = "the seal is for a longer prompt, and its bytes differ from this one's"
        return replace(
            found, kind=FindingKind.CONFIG_MISMATCH, blame="config", differs="token_ids", detail=detail
        )
    if found.blame == "transit" and lease_over:
        doubt = "it was read after the sender's lease was due to end, so the source may have been reused"
        return replace(found, blame="unknown", detail=f"{found.detail}; {doubt}")
    return found


def unless_sender_had_nan(found: Verdict, seals: Sequence[Seal]) -> Verdict:
    """The tokens that were sent are intact, but the first output token may have come from others."""
    for seal in seals:
        for sent in filter(None, (group.non_finite for group in seal._manifest.groups)):
            return Verdict(
                status="corrupt",
                kind=FindingKind.NON_FINITE,
                blame="sender",
                sender=seal.sender,
                seal_ids=[seal.id],
                layer=sent.layer,
                token=sent.token,
                head=sent.head,
                detail=f"the sender sampled the first token with NaN or Inf in its token {sent.token}",
            )
    return found


def without_unsigned_seals(found: Verdict) -> Verdict:
    """Seals that a client may have made prove nothing, and cost their request a recomputation at most."""
    if found.findings:
        return replace(found, blame="unknown", sender=None, seal_ids=[])
    doubted = replace(found, detail="it differs from seals that no agent with this key has signed")
    return Doubt(CheckType.VERIFY, doubted, {}, lambda is_far_off: None, False).verdict(Reason.BAD_SEAL)


def allow_for_several_prompts(found: Verdict) -> Verdict:
    """A request with several prompts has one `kv_transfer_params`, so all but one get another's KV."""
    if found.differs not in ("token_ids", "num_tokens"):
        return found
    detail = "one transfer was used for several prompts of a request, and it holds the KV of another of them"
    return replace(found, kind=FindingKind.SHARED_TRANSFER, blame="router", sender=None, detail=detail)


def _transfer_blame(
    shard: Shard,
    slots: RequestSlots,
    findings: list[Finding],
    faults: list[HeadResult],
    results: list[HeadResult],
) -> tuple[Blame, list[Seal]]:
    """Blames the sender if it sealed the NaN, and the transit if what it sealed was clean or different."""

    def covers(result: HeadResult, layer: str, head: int) -> bool:
        index = shard.layer_index.get(layer)
        return head == result.head and index is not None and bool(result.mask >> index & 1)

    token_to_row, clean_when_sealed = slots.pool.layout.token_to_row, []
    for result in results:
        # With no NaN here, a replica that had one is to blame only if it is the nearest match.
        sent = (
            result.group.non_finite if findings or any(each.seal is result.seal for each in faults) else None
        )
        if (
            sent
            and covers(result, sent.layer, sent.head)
            and find_range(slots.bounds, token_to_row(sent.token)) is not None
        ):
            return "sender", [result.seal]
    for finding in findings:
        row = token_to_row(finding.token)
        for result in (each for each in results if covers(each, finding.layer, finding.head)):
            if (sealed := find_range(result.group.bounds, row)) is None:
                continue
            if not (result.group.non_finite and sealed in result.group.non_finite.ranges):
                clean_when_sealed += [] if result.doubt else [result.seal]
            elif _matches(result, (row, row + 1)):
                return "sender", [result.seal]
    seals = [fault.seal for fault in faults] or clean_when_sealed
    return "transit" if seals else "unknown", seals


def unverified_reason(
    shard: Shard, slots: RequestSlots, results: list[HeadResult], if_uncovered: UnverifiedReason | None
) -> UnverifiedReason | None:
    """Says why a transfer with no finding is not `ok`, which needs a full match for every layer and head."""
    missing = dict(shard.masks) if slots.bounds else {}
    for result in results:
        if result.compared and not result.shortfall and _matches_with_replicas(result, results):
            missing[result.head] &= ~result.mask
    if (head := next((head for head, mask in missing.items() if mask), None)) is None:
        return NULL_BLOCK if slots.lacks_blocks else None
    for result in results:
        if result.mask & missing[result.head] and (result.shortfall or result.unproven):
            return result.shortfall or result.doubt or _PREFIX
    layer = slots.pool.layout.layers[(missing[head] & -missing[head]).bit_length() - 1]
    return if_uncovered or (Reason.PART_NOT_SEALED, f"no seal covers head {head} of layer {layer.name!r}")


def _faults(results: list[HeadResult]) -> list[HeadResult]:
    """Returns the mismatches, earliest first. Replicas need not be bit-identical, so one match will do."""
    nearest: dict[tuple[int, int], HeadResult] = {}
    for result in sorted((each for each in results if each.bad), key=lambda each: len(each.bad)):
        nearest.setdefault((result.head, result.mask), result)
    faults = []
    for fault in nearest.values():
        replicas = [each for each in _replicas(fault, results) if each is not fault]
        # A replica that could prove nothing of some rows may still be the one that sent them.
        bad = {
            span for span in fault.bad if not any(_matches(r, span) or span in r.unproven for r in replicas)
        }
        if bad:
            faults.append(fault._replace(bad=bad))
    return sorted(faults, key=lambda each: (min(each.bad), each.head))


def _replicas(result: HeadResult, results: list[HeadResult]) -> list[HeadResult]:
    return [each for each in results if each.head == result.head and each.mask & result.mask == result.mask]


def _matches_with_replicas(result: HeadResult, results: list[HeadResult]) -> bool:
    """Says whether each range is what this seal says, or what a replica's does."""
    if not (result.bad or result.unproven):
        return True
    replicas = [each for each in _replicas(result, results) if not each.shortfall]
    return all(any(_matches(each, span) for each in replicas) for span in (*result.bad, *result.unproven))


def _matches(result: HeadResult, span: Span) -> bool:
    """Says whether these rows are what that seal says."""
    index = find_range(result.compared, span[0])
    if index is None or result.compared[2 * index + 1] < span[1]:
        return False
    compared = result.compared[2 * index], result.compared[2 * index + 1]
    return compared not in result.bad and compared not in result.unproven


def mismatch_place(
    layout: Layout, span: Span, head: int, layer_index: int | None, what: str
) -> dict[str, Any]:
    start, stop = map(layout.row_to_token, span)
    layer = None if layer_index is None else layout.layers[layer_index].name
    where = "the state" if layout.is_state else f"tokens {start} to {stop - 1}"
    detail = f"the bytes differ from {what}, first in {where}, head {head}"
    detail += f", layer {layer!r}" if layer else ""
    return {"layer": layer, "token": start, "head": head, "detail": detail}
