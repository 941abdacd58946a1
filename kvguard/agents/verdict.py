"""Defines what a check answers, and what a policy makes of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from kvguard.check_types import CheckType, FindingKind, Reason
from kvguard.events import Identity, Settings
from kvguard.pool import Finding, KVPool, Report, RequestSlots
from kvguard.variables import did_you_mean

Status = Literal["ok", "corrupt", "unverified"]
Blame = Literal["sender", "transit", "receiver", "config", "worker", "store", "router", "engine", "unknown"]
Action = Literal["continue", "recompute", "fail"]

_ACTIONS: dict[str, Action] = {"observe": "continue", "recompute": "recompute", "fail": "fail"}


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """A verdict is about one request, never its batch. docs/reference.md lists the kinds and the reasons.

    `bad_blocks` has every block with NaN or Inf, and every block of a range whose digest differs. After 1,024
    findings a check takes all later blocks as bad. For a mismatch, `token` is the start of the range.
    """

    status: Status
    detail: str = ""  # a sentence for people
    action: Action = "continue"  # what the policy asks of the engine
    reason: Reason | None = None  # when unverified

    # When corrupt.
    kind: FindingKind | None = None
    blame: Blame | None = None
    bad_blocks: list[int] = field(default_factory=list)
    bad_blocks_by_group: dict[int, list[int]] = field(default_factory=dict, repr=False)
    layer: str | None = None  # these three are the first bad place, as far as it is known
    token: int | None = None
    head: int | None = None
    differs: str | None = None  # what the two sides disagree on, when the blame is config
    sender: Identity | None = None
    store: str | None = None  # the name of the one that the blocks were loaded from
    seal_ids: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list, repr=False)

    # When an audit has compared.
    difference: float | None = None  # from the recomputation, as a share, in the layer where it is largest
    peer: str = field(default="", repr=False)  # who had computed the KV, as the metrics name it

    # What was read, as in a Report.
    scanned_bytes: int = 0
    unscanned_bytes: int = 0
    unscanned: Mapping[str, tuple[str, ...]] = field(default_factory=dict, repr=False)

    _check: Any = field(default=None, repr=False, compare=False)  # what a recheck compares with
    _doubt: "Doubt | None" = field(default=None, repr=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        """Ranks send each other their verdicts, and a pool cannot go along."""
        return {**vars(self), "_check": None, "_doubt": None}


class Doubt(NamedTuple):
    """A difference may be innocent, so it is no finding until some rows have been computed again."""

    check: CheckType
    finding: Verdict  # that is reported if they are far off
    rows: Mapping[KVPool, Mapping[int, int]]  # each with its block
    settled: Callable[[bool], None]  # is told whether they were far off
    of_identity: bool  # the bytes are intact, and only seem to be of other weights

    def verdict(self, reason: Reason) -> Verdict:
        found = self.finding
        return Verdict(
            status="unverified",
            reason=reason,
            detail=f"{found.detail}, which may be innocent",
            bad_blocks=found.bad_blocks,
            bad_blocks_by_group=found.bad_blocks_by_group,
            _doubt=self,
        )


EMPTY = Verdict(status="unverified", reason=Reason.EMPTY, detail="there was nothing to check")
NULL_BLOCK = Reason.NULL_BLOCK, "some tokens, or the state, have the null block in the place of their own"


class Policy(NamedTuple):
    """A policy says what the engine should do with a corrupt request, and with an unverified one."""

    on_corrupt: Action = "continue"
    on_unverified: Action = "continue"

    @classmethod
    def named(cls, policy: str | None, on_unverified: str | None) -> "Policy":
        """A name that is None is taken from the environment."""
        if policy is None or on_unverified is None:
            settings = Settings.from_environment()
            policy = settings.policy if policy is None else policy
            on_unverified = settings.on_unverified if on_unverified is None else on_unverified
        if (action := _ACTIONS.get(str(policy).strip().lower())) is None:
            raise ValueError(f"unknown policy {policy!r}: {did_you_mean(str(policy).lower(), _ACTIONS)}")
        strict = next(
            (each for each in _ACTIONS.values() if each == str(on_unverified).strip().lower()), None
        )
        if strict is None:
            fix = did_you_mean(str(on_unverified).lower(), _ACTIONS.values())
            raise ValueError(f"unknown on_unverified {on_unverified!r}: {fix}")
        return cls(action, strict)

    def without_retry(self) -> "Policy":
        """Returns what holds for a request that cannot be computed again. Only proof then fails it."""
        return Policy(
            "fail" if self.on_corrupt == "recompute" else self.on_corrupt,
            "continue" if self.on_unverified == "recompute" else self.on_unverified,
        )

    def apply(self, verdict: Verdict, slots: Sequence[RequestSlots]) -> Verdict:
        """Sets the action. Where nothing was to be checked, there is nothing unchecked to serve."""
        if verdict.status == "corrupt":
            return replace(verdict, action=self.on_corrupt)
        if verdict._doubt and self.on_corrupt != "continue":
            return replace(verdict, action="recompute")
        if verdict._doubt and verdict._doubt.of_identity:  # nothing will settle it
            return verdict._doubt.finding
        if self.on_unverified == "continue" or verdict.reason in (None, Reason.EMPTY):
            return verdict
        blocks = ((each.pool.layout.group, block) for each in slots for block in each.used_blocks)
        return replace(verdict, action=self.on_unverified, **bad_block_fields(blocks))


def unless_not_covered(verdict: Verdict, not_covered: str | None) -> Verdict:
    if verdict.status != "ok" or not not_covered:
        return verdict
    detail = f"what was checked is intact, but this is not covered: {not_covered}"
    return replace(verdict, status="unverified", reason=Reason.NOT_COVERED, detail=detail)


def unless_blocks_lack(verdict: Verdict, lacks_blocks: bool) -> Verdict:
    if verdict.status == "corrupt" or not lacks_blocks:
        return verdict
    return replace(verdict, status="unverified", reason=NULL_BLOCK[0], detail=NULL_BLOCK[1])


def unless_taken_back(verdict: Verdict, taken_back: bool) -> Verdict:
    if verdict.status == "corrupt" or not taken_back:
        return verdict
    detail = "the engine took blocks back while they were being read"
    return replace(verdict, status="unverified", reason=Reason.CACHE_CHANGED, detail=detail)


def coverage_fields(reports: Sequence[Report | Verdict]) -> dict[str, Any]:
    fields: dict[str, Any] = {"scanned_bytes": 0, "unscanned_bytes": 0, "unscanned": {}}
    for report in reports:
        fields["scanned_bytes"] += report.scanned_bytes
        fields["unscanned_bytes"] += report.unscanned_bytes
        fields["unscanned"] |= report.unscanned
    return fields


def bad_block_fields(pairs: Iterable[tuple[int, int]]) -> dict[str, Any]:
    """Takes pairs of group and block. Groups need not draw their ids from one pool."""
    by_group: dict[int, list[int]] = {}
    for group, block in dict.fromkeys(pairs):
        by_group.setdefault(group, []).append(block)
    every = dict.fromkeys(block for blocks in by_group.values() for block in blocks)
    return {"bad_blocks": list(every), "bad_blocks_by_group": by_group}


def place_fields(findings: list[Finding], reports: Iterable[Report] = ()) -> dict[str, Any]:
    """A NaN spreads to later layers and later tokens, so the first finding is the nearest to its origin."""
    more = sum(len(report.unlocated) for report in reports)
    if not findings:
        return {"detail": f"there is NaN or Inf in {more} blocks"}
    layer, token, head = findings[0].layer, findings[0].token, findings[0].head
    nan, inf = sum(each.nan for each in findings), sum(each.inf for each in findings)
    detail = f"{nan} NaN and {inf} Inf, first in layer {layer!r} at token {token}, head {head}"
    detail += f", and {more} later blocks are taken as bad without a count" if more else ""
    return {"findings": findings, "layer": layer, "token": token, "head": head, "detail": detail}
