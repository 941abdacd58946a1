"""What a check answers, and what a policy makes of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from kvguard.events import Identity
from kvguard.pool import Finding, Report

Status = Literal["ok", "corrupt", "unverified"]
Blame = Literal["sender", "transit", "receiver", "config", "worker", "unknown"]
Action = Literal["continue", "recompute", "fail"]

_ACTIONS: dict[str, Action] = {"observe": "continue", "recompute": "recompute", "fail": "fail"}


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """About one request, never its batch. docs/agents.md lists the kinds and the reasons."""

    status: Status
    detail: str = ""  # a sentence for people
    action: Action = "continue"  # what the policy asks of the engine
    reason: str | None = None  # when unverified

    # When corrupt.
    kind: str | None = None
    blame: Blame | None = None
    bad_blocks: list[int] = field(default_factory=list)
    bad_blocks_by_group: dict[int, list[int]] = field(default_factory=dict, repr=False)
    layer: str | None = None  # these three are the first bad place, as far as it is known
    token: int | None = None
    head: int | None = None
    differs: str | None = None  # what the two sides disagree on, when the blame is config
    sender: Identity | None = None
    seal_ids: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list, repr=False)

    # What was read, as in a Report.
    scanned_bytes: int = 0
    unscanned_bytes: int = 0
    unscanned: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False)

    _request: Any = field(default=None, repr=False, compare=False)  # what a recheck reads again

    def __getstate__(self) -> dict[str, Any]:
        """Ranks send each other their verdicts, and a pool cannot go along."""
        return {**vars(self), "_request": None}


EMPTY = Verdict(status="unverified", reason="empty", detail="there was nothing to check")


def action_on_corrupt(policy: str) -> Action:
    if (action := _ACTIONS.get(str(policy).strip().lower())) is None:
        raise ValueError(f"unknown policy {policy!r}: use one of {', '.join(_ACTIONS)}")
    return action


def unless_not_covered(verdict: Verdict, not_covered: str | None) -> Verdict:
    if verdict.status != "ok" or not not_covered:
        return verdict
    detail = f"what was checked is intact, but this is not covered: {not_covered}"
    return replace(verdict, status="unverified", reason="not_covered", detail=detail)


def coverage_of(reports: Sequence[Report | Verdict]) -> dict[str, Any]:
    return {
        "scanned_bytes": sum(report.scanned_bytes for report in reports),
        "unscanned_bytes": sum(report.unscanned_bytes for report in reports),
        "unscanned": {layer: parts for report in reports for layer, parts in report.unscanned.items()},
    }


def bad_blocks_of(pairs: Iterable[tuple[int, int]]) -> dict[str, Any]:
    """From pairs of group and block. Groups need not draw their ids from one pool."""
    by_group: dict[int, list[int]] = {}
    for group, block in dict.fromkeys(pairs):
        by_group.setdefault(group, []).append(block)
    every = dict.fromkeys(block for blocks in by_group.values() for block in blocks)
    return {"bad_blocks": list(every), "bad_blocks_by_group": by_group}


def place_of(findings: list[Finding]) -> dict[str, Any]:
    """A NaN spreads to later layers and later tokens, so the first finding is the nearest to its origin."""
    first = findings[0]
    nan, inf = sum(each.nan for each in findings), sum(each.inf for each in findings)
    detail = (
        f"{nan} NaN and {inf} Inf, first in layer {first.layer!r} at token {first.token}, head {first.head}"
    )
    return {
        "findings": findings,
        "layer": first.layer,
        "token": first.token,
        "head": first.head,
        "detail": detail,
    }


def verdict_of_scan(scans: Sequence[tuple[int, Report]], kind: str, blame: Blame) -> Verdict:
    """For a check that has nothing but its own scans to go by, each with its cache group."""
    coverage = coverage_of([report for _, report in scans])
    if findings := [finding for _, report in scans for finding in report.findings]:
        blocks = bad_blocks_of(
            (group, each.block)
            for group, report in scans
            for each in sorted(report.findings, key=lambda each: each.token)
        )
        return Verdict(status="corrupt", kind=kind, blame=blame, **blocks, **place_of(findings), **coverage)
    if coverage["scanned_bytes"]:
        return Verdict(status="ok", **coverage)
    if coverage["unscanned_bytes"]:
        return Verdict(
            status="unverified", reason="opaque", detail="none of the bytes can be scanned", **coverage
        )
    return EMPTY


def combined(verdicts: Sequence[Verdict]) -> Verdict:
    """One request's, over its cache groups. The worst speaks for all."""
    if len(verdicts) < 2:
        return verdicts[0] if verdicts else EMPTY
    order = ("sender", "transit", "unknown", "unverified", "ok", "empty")
    worst = min(
        verdicts, key=lambda each: order.index(each.blame or ("empty" if each is EMPTY else each.status))
    )
    return replace(
        worst,
        seal_ids=list(dict.fromkeys(name for each in verdicts for name in each.seal_ids)),
        findings=[finding for each in verdicts for finding in each.findings],
        **coverage_of(verdicts),
    )
