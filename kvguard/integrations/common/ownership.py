"""Knows for which tokens each block was written, and reports the rules of ownership that an engine breaks.

It reads no byte of the cache, and none of the engine's own hashes or reference counts.
"""

from typing import NamedTuple

import numpy as np

from kvguard.agents.blame import local_finding
from kvguard.agents.health.blocks import Array
from kvguard.agents.reporter import Reporter
from kvguard.check_types import CheckType, FindingKind, Reason
from kvguard.events.record import to_label
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.request import Action, Decision
from kvguard.integrations.common.settings import GuardSettings

UNWRITTEN = 0  # since it was last allocated
WRITTEN = 1
UNKNOWN = 2  # it may hold anything, and its first reader says what

_BLOCKS_A_NAME, _LEAST_NAMES = 8, 64
_DETAILS = {
    FindingKind.OTHER_TOKENS: "block {block} is to hold its tokens from {token} on, but {other} wrote it for "
    "other tokens, or for another adapter, salt or input",
    FindingKind.UNWRITTEN_BLOCK: "block {block} is to hold its tokens from {token} on, but nothing has "
    "filled it for them since it was allocated; it last belonged to {other}",
    FindingKind.MISSING_BLOCK: "cache group {group} has no block for token {token}, at which its prefix ends",
    FindingKind.BLOCK_IN_USE: "block {block} is given to it for its tokens from {token} on, while {other} "
    "still uses it",
}


class Violation(NamedTuple):
    kind: FindingKind
    group: int
    block: int
    token: int  # the block's first, in the request
    other: str | None = None  # the request that wrote the block, or that uses it


class BlockContents:
    """Has 13 bytes for each block, and the ids of the latest writers: one for every eight blocks.

    With `knows_every_writer`, any unwritten block is a finding. Without it, only one that held these very
    tokens until it was allocated again, since that shows a stale entry of the prefix cache.
    """

    def __init__(
        self, num_blocks: int, knows_every_writer: bool, reporter: Reporter, boundary: ErrorBoundary
    ) -> None:
        self.states = np.full(num_blocks, UNWRITTEN, np.uint8)
        self.keys = np.full(num_blocks, 0, np.uint64)
        self.writers = np.full(num_blocks, 0, np.uint32)  # each as the number that `new_writer` gave
        self.writer_ids: list[str | None] = [None] * max(num_blocks // _BLOCKS_A_NAME, _LEAST_NAMES)
        self._latest_writer = 0
        self._knows_every_writer = knows_every_writer
        self._reporter = reporter
        self._boundary = boundary
        self._known_errors = boundary.errors

    def new_writer(self, request_id: str) -> int:
        self._latest_writer = self._latest_writer % 0xFFFFFFFF + 1
        self.writer_ids[self._latest_writer % len(self.writer_ids)] = to_label(request_id)
        return self._latest_writer

    def written(self, blocks: Array, keys: Array) -> None:
        self.keys[blocks] = keys
        self.states[blocks] = WRITTEN

    def has_missed_events(self) -> bool:
        """After a failure in one of our hooks, it forgets all that it knew, and says so once."""
        if self._known_errors == self._boundary.errors:
            return False
        self._known_errors = self._boundary.errors
        self.states[:] = UNKNOWN
        self.writers[:] = 0
        return True

    def read(self, group: int, blocks: Array, keys: Array, tokens: Array) -> Violation | bool:
        """A request is about to read blocks. Returns the first violation, or else whether all were known."""
        states, is_same = self.states[blocks], self.keys[blocks] == keys
        is_written = states == WRITTEN
        if (is_written & is_same).all():
            return True
        is_unwritten = (states == UNWRITTEN) & (is_same | self._knows_every_writer)
        if not (is_wrong := (is_written & ~is_same) | is_unwritten).any():
            self.written(blocks, keys)
            return False
        first = is_wrong.argmax()
        kind = FindingKind.OTHER_TOKENS if is_written[first] else FindingKind.UNWRITTEN_BLOCK
        return Violation(kind, group, int(blocks[first]), int(tokens[first]), self._writer_of(blocks[first]))

    def count_as_ok(self) -> None:
        self._reporter.passed(CheckType.OWNERSHIP, 0, 0, 0)

    def count_as_unverified(self, reason: Reason) -> None:
        self._reporter.unverified(CheckType.OWNERSHIP, reason)

    def report(self, request_id: str, violation: Violation, action: Action) -> Decision:
        other = f"request {to_label(violation.other)!r}" if violation.other else "an earlier request"
        finding = local_finding(
            CheckType.OWNERSHIP,
            violation.kind,
            action=action,
            detail=_DETAILS[violation.kind].format_map(violation._asdict() | {"other": other}),
            token=violation.token,
            bad_blocks=[violation.block],
        )
        self._reporter.report(CheckType.OWNERSHIP, request_id, finding)
        return Decision.corrupt(request_id, action, [violation.block])

    def _writer_of(self, block: int) -> str | None:
        writer = int(self.writers[block])
        is_recent = writer and 0 <= self._latest_writer - writer < len(self.writer_ids)
        return self.writer_ids[writer % len(self.writer_ids)] if is_recent else None


def ownership_reporter(settings: GuardSettings, has_collector: bool = True) -> Reporter:
    """Where every rank has the same bookkeeping, only one of them tells the collector."""
    collector = settings.collectors if has_collector else ""
    return Reporter([CheckType.OWNERSHIP], settings.identity, collector)


def ownership_summary(why_not: str | None) -> str:
    return f"ownership: not checked, because {why_not}" if why_not else "ownership: checked"
