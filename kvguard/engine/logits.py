"""Checks the logits just before a token is sampled, and the token's id just after."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvguard.check_types import FindingKind
from kvguard.engine import reference
from kvguard.engine.arguments import positive
from kvguard.engine.library import OPS
from kvguard.engine.reading import Detail, Reading, cleared
from kvguard.layout.arguments import switch

# The rows of the flags. A last column is for requests past the limit, which a GPU cannot refuse at once.
REASONS = FindingKind.NON_FINITE, FindingKind.ALL_MASKED, FindingKind.BAD_TOKEN_ID


class LogitsGuard:
    """Flags the requests whose logits have NaN or +Inf, are all -Inf, or gave an id outside the vocabulary.

    In each step call `reset`, `audit` and `audit_ids`, and then `flagged`. The two checks do not wait for the
    device, if `request_of_row` is already on it.

    With `sanitise`, a bad id becomes 0, and a bad row zeros. That is safe at any temperature, whereas the
    largest float overflows below 1. The row keeps a grammar's -Inf, unless it had nothing else.
    """

    _ops: Any = OPS

    def __init__(
        self, max_requests: int = 256, *, sanitise: bool = True, device: torch.device | str | None = None
    ) -> None:
        """With no `device`, it takes that of the first logits, which must not come in a compiled graph."""
        self._columns, self._sanitise = (
            positive("max_requests", max_requests) + 1,
            switch(sanitise, "sanitise"),
        )
        self._flags = cleared(len(REASONS), self._columns, torch.device(device or "cpu"))
        self._may_move, self._vocab_size = device is None, 0

    def reset(self) -> None:
        self._flags.zero_()

    def audit(self, logits: Tensor, request_of_row: Tensor | Sequence[int] | None = None) -> None:
        """Checks logits. By default row i is request i's. A row whose request is negative is padding."""
        requests = self._prepared(logits, request_of_row)
        self._ops.audit_logits(logits.detach(), requests, self._sanitise, self._flags)
        self._vocab_size = logits.shape[1]

    def audit_ids(
        self,
        ids: Tensor,
        request_of_row: Tensor | Sequence[int] | None = None,
        *,
        vocab_size: int | None = None,
        placeholder: int | None = None,
    ) -> None:
        """Checks sampled ids, one or several a row. By default the vocabulary is that of the last logits.

        `placeholder` is the id of a rejected draft, which is allowed.
        """
        if not (vocab_size := vocab_size or self._vocab_size):
            raise ValueError("pass vocab_size, or audit the logits first")
        requests = self._prepared(ids, request_of_row)
        self._ops.audit_ids(ids, requests, vocab_size, placeholder or 0, self._sanitise, self._flags)

    def flagged(self) -> list[int]:
        return list(self.reasons())

    def reasons(self) -> dict[int, FindingKind]:
        """Maps each flagged request to the first of REASONS that applies to it."""
        return self.reasons_async().result()

    def reasons_async(self) -> Reading[dict[int, FindingKind]]:
        return Reading(self._flags, reasons_in)

    def _prepared(self, rows: Tensor, requests: Tensor | Sequence[int] | None) -> Tensor | None:
        if self._may_move and self._flags.device != rows.device:
            self._flags, self._may_move = cleared(len(REASONS), self._columns, rows.device), False
        if requests is None or isinstance(requests, Tensor):
            return requests
        return torch.tensor(requests, dtype=None if len(requests) else torch.int64, device=rows.device)


class PlainLogitsGuard(LogitsGuard):
    """Uses none of kvguard's kernels. It is not public."""

    _ops = reference


def reasons_in(columns: Tensor | None, detail: Detail) -> dict[int, FindingKind]:
    if columns is None:
        return {}
    if columns[-1]:
        raise ValueError(f"a bad row's request was past max_requests, {len(columns) - 1}: raise that")
    cells, requests = detail(), columns.nonzero().flatten().tolist()
    return {request: REASONS[int(cells[:, request].argmax())] for request in requests}
