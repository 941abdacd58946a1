"""Runs a worker's token flags and logits guard around each step's forward pass and sampling."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from kvguard import server_status
from kvguard.agents.forward import ForwardChecker
from kvguard.agents.reporter import log
from kvguard.agents.verdict import Action
from kvguard.check_types import CheckSkipped, CheckType, Reason
from kvguard.engine import LogitsGuard, TokenFlags
from kvguard.engine.logits import PlainLogitsGuard
from kvguard.engine.selftest import self_test_flags, self_test_logits
from kvguard.engine.step_logits import StepLogitsGuard
from kvguard.integrations.common.controls import Controls
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.receipts import OK, Outcome
from kvguard.integrations.common.request import Decision
from kvguard.integrations.common.settings import GuardSettings

# Takes the engine's call of its sampler, the logits, their requests, and where each request's rows end if one
# can have several. It makes that call, and returns the sampler's output.
Sampling = Callable[[Callable[[], Any], Tensor, Sequence[str], Tensor | None], Any]
# Gives each request's positions in a step, in the order of the batch.
Spans = Callable[[], Mapping[str, range]]
# Says what NaN means for a request, if that is other than the policy says.
OnNan = Callable[[str], Action | None]
_Readers = dict[CheckType, Callable[[], Iterable[str] | None]]  # each reports, and names the flagged requests
_MAX_EXPLAINED = 4096


class ModelRunner(Protocol):
    """An engine's integration shows one worker's model and sampler through this."""

    device: torch.device
    dtype: torch.dtype
    max_tokens: int  # of a step, with padding
    max_requests: int
    has_logits: bool  # a pooling model has none
    shards_sampling: bool  # each rank samples for only some of the requests

    @property
    def is_compiled(self) -> bool: ...

    def not_covered(self, check: CheckType) -> str | None:
        """Names a mode that bypasses the hooks, or orders a batch differently on the device."""

    def prepare_model(self, flagged_norm: bool) -> tuple[nn.Module, int]:
        """Returns the model that is to be flagged, and how many of its norms were replaced by kvguard's."""

    def wrap_samplers(self, around: Sampling) -> bool:
        """Sends all sampling through `around`. Returns False on a rank that does not sample."""

    def first_ids(self, sampler_output: Any) -> Tensor | None:
        """Returns each request's first sampled id, if it has one. A rejected draft's may be anything."""


class _Outcomes(NamedTuple):
    """These are the `Outcomes` of one step, which may be read after the next has begun."""

    usual: Action
    others: OnNan
    explained_before: frozenset[str]
    explained_now: Callable[[], frozenset[str]]

    def action(self, request_id: str) -> Action:
        return self.others(request_id) or self.usual

    def is_explained(self, request_id: str) -> bool:
        return request_id in self.explained_before or request_id in self.explained_now()


class ForwardGuard:
    """An engine calls the public methods in the order in which they stand here. None of them raises."""

    def __init__(self, runner: ModelRunner, settings: GuardSettings) -> None:
        self._runner, self._settings = runner, settings
        asked = {
            CheckType.FORWARD: settings.token_flags or settings.flagged_norm,
            CheckType.LOGITS: settings.logits_guard and runner.has_logits,
        }
        # Each check that was asked for, and what it is counted as in a step that has no reading of it.
        self._if_unread = {check: Reason.INTERNAL_ERROR for check, wanted in asked.items() if wanted}
        self._checker = ForwardChecker(list(self._if_unread), settings.identity, settings.collectors)
        self.set_controls(settings.controls)
        # An engine may take a step's output on another thread.
        self._boundary, self._late_boundary = (
            ErrorBoundary(settings, "worker"),
            ErrorBoundary(settings, "worker"),
        )
        self._flags: TokenFlags | None = None
        # Of the step just enqueued, as [reason, request]. They may lie in pinned memory.
        self.logits_flags: Tensor | None = None
        self._step: _Readers | None = None
        self._has_logits_guard = False
        self._explained = frozenset[str]()
        self._outcomes = self._outcomes_with(lambda request_id: None)
        self._is_warm, self._has_sampled, self._checkpoints = False, False, 0
        self._notes = dict.fromkeys(self._if_unread, "off after a failure")

    @property
    def guards_logits(self) -> bool:
        """It holds for a rank that has no logits too."""
        is_attached = self._has_logits_guard or CheckType.LOGITS not in self._if_unread
        return self._settings.logits_guard and is_attached

    def set_controls(self, controls: Controls) -> None:
        self._is_on, self._sanitises = controls.enabled, controls.enforces
        self._action = controls.actions.on_corrupt

    def model_loaded(self) -> None:
        """Attaches the checks. It must come before any compiling."""
        for check in list(self._if_unread):
            with self._boundary:
                self._attach(check)
        server_status.update(guards_logits=self.guards_logits)

    def warmed_up(self) -> None:
        """Logs what is on. The warm-up's steps compile the kernels, and have no verdict."""
        if self._is_warm:
            return
        self._is_warm, titles = True, {CheckType.FORWARD: "token flags", CheckType.LOGITS: "logits guard"}
        with self._boundary:
            if notes := [f"{titles[check]}: {note}" for check, note in self._notes.items()]:
                log.info("kvguard: %s", "; ".join(notes))
            silent = self._flags.collect(0).unchecked if self._flags else ()
            # An eager model on a CPU has no warm-up.
            if silent and (self._runner.is_compiled or len(silent) < self._checkpoints):
                log.warning(
                    "kvguard: %d of %d checkpoints cannot fire, first %r: the model does not call them, or "
                    "not on whole batches. A step with no finding is unverified.",
                    *(len(silent), self._checkpoints, silent[0]),
                )

    def before_forward(self, num_tokens: int, on_nan: OnNan) -> None:
        self._step = {} if num_tokens and self._is_on else None
        self._outcomes, self._has_sampled, self.logits_flags = self._outcomes_with(on_nan), False, None
        if self._step is not None and self._flags:
            with self._boundary:
                self._flags.clear()

    def after_forward(self, num_tokens: int, batch: Callable[[], Spans]) -> None:
        """Starts to read the flags. It calls `batch` now, and what that returns only for a flagged step."""
        if not self._flags or self._step is None:
            return
        with self._boundary:
            # A rank may have only some of the tokens, and we cannot tell which.
            if (self._flags.tokens_seen or num_tokens) < num_tokens:
                self._step[CheckType.FORWARD] = partial(
                    self._checker.reporter.unverified, CheckType.FORWARD, Reason.NOT_COVERED
                )
                return
            reading, spans, outcomes = self._flags.collect_async(num_tokens), batch(), self._outcomes
            self._step[CheckType.FORWARD] = lambda: self._checker.forward(
                hits := reading.result(), spans() if hits else {}, reading.age, outcomes
            )

    def explained(self, request_id: str) -> None:
        """Another check has found the request's KV corrupt, so its NaN is no second finding."""
        earlier = self._explained if len(self._explained) < _MAX_EXPLAINED else frozenset()
        self._explained = earlier | {request_id}

    def began_again(self, request_ids: Iterable[str]) -> None:
        """These requests have none of the KV that was found corrupt."""
        self._explained = self._explained.difference(request_ids)

    def end_step(self) -> Callable[[], list[Decision]] | None:
        """Returns a call for when the device is done, which decides on each flagged request."""
        if self._step is None or not self._is_warm:
            return None
        step, self._step = self._step, None
        if self._runner.shards_sampling and not self._has_sampled:  # none of the requests was this rank's
            step[CheckType.LOGITS] = list
        return partial(self._read, step, self._outcomes)

    def _attach(self, check: CheckType) -> None:
        try:
            if mode := self._runner.not_covered(check):
                raise CheckSkipped(Reason.NOT_COVERED, f"{mode} is not covered")
            self._notes[check] = (
                self._attach_flags() if check is CheckType.FORWARD else self._attach_logits_guard()
            )
        except CheckSkipped as error:
            self._if_unread[check], self._notes[check] = error.reason, f"off, because {error}"
            log.warning("kvguard: every `%s` check is unverified, because %s", check, error)

    def _attach_flags(self) -> str:
        self_test_flags(self._runner.device, self._runner.dtype)
        flags = TokenFlags(self._runner.max_tokens, device=self._runner.device)
        model, replaced = self._runner.prepare_model(self._settings.flagged_norm)
        self._checkpoints, self._flags = len(flags.attach(model)), flags
        return f"{self._checkpoints} checkpoints, {replaced} of them inside kvguard's norm"

    def _attach_logits_guard(self) -> str:
        kind: type[LogitsGuard] = StepLogitsGuard
        how = ""
        try:
            self_test_logits(self._runner.device, self._runner.dtype)
        except Exception as error:
            log.warning("kvguard: the logits guard uses plain torch, because its kernels failed: %r", error)
            kind, how = PlainLogitsGuard, ", in plain torch"
        guards = {
            sanitises: kind(self._runner.max_requests, sanitise=sanitises, device=self._runner.device)
            for sanitises in (False, True)
        }
        if not self._runner.wrap_samplers(partial(self._sample, guards)):
            del self._if_unread[CheckType.LOGITS]
            return "this rank does not sample"
        self._has_logits_guard = True
        return f"{'sanitises' if self._sanitises else 'only reports'}{how}"

    def _sample(
        self,
        guards: Mapping[bool, LogitsGuard],
        sample: Callable[[], Any],
        logits: Tensor,
        request_ids: Sequence[str],
        ends: Tensor | None,
    ) -> Any:
        if not self._is_on:
            return sample()
        audited, guard, self._has_sampled = False, guards[self._sanitises], True
        with self._boundary:
            guard.reset()
            guard.audit(logits, None if ends is None else _request_of_row(len(logits), ends))
            audited = True
        output = sample()
        if audited and self._step is not None:
            with self._boundary:
                if (ids := self._runner.first_ids(output)) is not None:
                    guard.audit_ids(ids)
                self.logits_flags = guard._flags
                reading, batch, outcomes = guard.reasons_async(), list(request_ids), self._outcomes
                self._step[CheckType.LOGITS] = lambda: self._checker.logits(
                    reading.result(), batch, reading.age, outcomes
                )
        return output

    def _outcomes_with(self, on_nan: OnNan) -> _Outcomes:
        return _Outcomes(self._action, on_nan, self._explained, lambda: self._explained)

    def _read(self, readers: _Readers, outcomes: _Outcomes) -> list[Decision]:
        flagged, unread = set[str](), dict(self._if_unread)
        for check, read in readers.items():
            with self._late_boundary:
                flagged.update(read() or ())
                unread.pop(check, None)
        for check, reason in unread.items():
            self._checker.reporter.unverified(check, reason)
        return [Decision.nan(each, outcomes.action(each)) for each in sorted(flagged)]


def outcome_of_computing(guard: ForwardGuard | None) -> Outcome:
    """NaN in a request's own KV shows in its logits, so their guard is the check of what a rank computes."""
    return "", "computed", OK if guard and guard.guards_logits else str(Reason.NOT_COVERED)


def _request_of_row(num_rows: int, ends: Tensor) -> Tensor:
    """Rows past the last end are padding."""
    requests = torch.bucketize(torch.arange(num_rows, dtype=ends.dtype, device=ends.device), ends, right=True)
    return requests.masked_fill_(requests == len(ends), -1)
