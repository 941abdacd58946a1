"""Extends the auditor with what only an engine's integration needs. None of it is public."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvguard.agents.agent import Blocks
from kvguard.agents.audit.auditor import AuditedPool, Auditor, Saved
from kvguard.agents.audit.rows import Copy, PoolRows
from kvguard.agents.audit.tolerance import MAX_SAMPLES
from kvguard.agents.execution import Op
from kvguard.agents.verdict import Action, Doubt, Policy, Verdict

# An audit that passes has no verdict. The second value says whether the rows were far off.
Judge = Callable[[], tuple[Verdict | None, bool]]


class KeptRows(NamedTuple):
    """These rows of a doubted request wait in host memory while it is computed again."""

    pool: AuditedPool
    rows: list[int]
    copies: list[Copy]


class ServingAuditor(Auditor):
    def start_comparison(self, saved: Saved, blocks: Blocks | None, action: Action) -> Judge:
        """Works like `compare`, with the action of a finding. Only the result waits, on any thread."""
        request_id, comparison = self._comparison(saved, blocks)
        comparison.policy = Policy(action)
        op = Op(self._reporter, comparison, request_id)
        op.start()

        def judge() -> tuple[Verdict | None, bool]:
            if op.count_if_passed():
                self._reporter.audited(comparison.peer, comparison.difference)
                return None, False
            verdict = op.complete()
            return verdict, verdict.status == "corrupt" or comparison.is_odd

        return judge

    def keep(self, doubt: Doubt) -> list[KeptRows]:
        """Copies the doubted rows that can be decoded. It waits for the device."""
        return [
            KeptRows(pool, list(rows), _on_host(pool.reader, rows))
            for pool in self._audited
            if (rows := doubt.rows.get(pool.reader.pool))
        ]

    def settle(
        self, request_id: str, doubt: Doubt, kept: Sequence[KeptRows], tables: Sequence[Sequence[int]]
    ) -> bool:
        """Compares the rows with their recomputation. Says whether they were far off, and a finding."""
        answers = []
        for own in kept:
            differences, tolerance = _differences(own, tables[own.pool.place]), own.pool.tolerance
            judge = tolerance.is_of_other_weights if doubt.of_identity else tolerance.is_damaged
            answers.append(None if differences is None else judge(differences))
        if any(answers):
            self.convict(request_id, doubt, "recompute")
        elif None not in answers:
            doubt.settled(False)
        return any(answers)

    def convict(self, request_id: str, doubt: Doubt, action: Action) -> Verdict:
        doubt.settled(True)
        self._reporter.report(doubt.check, request_id, finding := replace(doubt.finding, action=action))
        return finding


def _on_host(reader: PoolRows, blocks: Mapping[int, int]) -> list[Copy]:
    """Takes rows with their blocks. It reads few at a time, since a GPU has little memory to spare."""
    rows, size = list(blocks), reader.pool.layout.block_size
    table = {row // size: block for row, block in blocks.items()}
    copies = (reader.read(table, rows[at : at + MAX_SAMPLES]) for at in range(0, len(rows), MAX_SAMPLES))
    return [
        [(values.cpu(), None if scales is None else scales.cpu()) for values, scales in c] for c in copies
    ]


def _differences(kept: KeptRows, table: Sequence[int]) -> NDArray[np.floating] | None:
    """Returns them as [layer, row], unless a window has freed the new rows or they have NaN."""
    reader = kept.pool.reader
    blocks = {row: table[row // reader.pool.layout.block_size] for row in kept.rows}
    if reader.pool.layout.null_block in blocks.values():
        return None
    measured = map(reader.measure, kept.copies, _on_host(reader, blocks))
    differences = np.concatenate([reader.by_layer(each).numpy() for each in measured], 1)
    return None if np.isnan(differences).any() else differences
