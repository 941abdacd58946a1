"""A worker's token flags and logits guard, in the order of a step."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvguard.agents.checks import FORWARD, LOGITS
from kvguard.agents.reporter import log
from kvguard.agents.sentry import Sentry
from kvguard.engine import LogitsGuard, TokenFlags
from kvguard.engine.flags import Hits
from kvguard.engine.reading import Reading
from kvguard.engine.selftest import self_test
from kvguard.events.tally import CheckType
from kvguard.integrations.vllm import internals, runner
from kvguard.integrations.vllm.messages import Results
from kvguard.integrations.vllm.settings import ConnectorSettings, settings_of
from kvguard.integrations.vllm.shield import Shield
from kvguard.kernels import CheckSkipped

installed: "Steps | None" = None


def install(worker: Any) -> None:
    global installed
    settings = settings_of(internals.server_of(worker.vllm_config), internals.ranks())
    if settings.checks_steps:
        with Shield(settings, "worker"):
            installed = Steps(runner.Runner(worker), settings)


_Judge = Callable[[], Iterable[str] | None]  # reads a check's flags, reports, and names the flagged requests
_Judges = dict[CheckType, _Judge]


class Steps:
    def __init__(self, own: runner.Runner, settings: ConnectorSettings) -> None:
        self._runner, self._settings = own, settings
        asked = {FORWARD: settings.token_flags or settings.flagged_norm, LOGITS: settings.logits_guard}
        # Each check that was asked for, and what it is counted as in a step that has no reading of it.
        self._gaps = {check: "internal_error" for check, wanted in asked.items() if wanted}
        # After a prefill under `recompute`, it is the decoder that computes the prompt again.
        goes_on = settings.policy.lower() == "recompute" and settings.role == "prefill"
        self._ends = settings.enforces and not goes_on
        action: Any = "fail" if self._ends else "continue"
        self._sentry = Sentry(list(self._gaps), action, settings.reporting, settings.collector)
        # vLLM may take a step's output on another thread.
        self._shield, self._late_shield = Shield(settings, "worker"), Shield(settings, "worker")
        self._flags: TokenFlags | None = None
        self._guard: LogitsGuard | None = None
        self._step: _Judges | None = None
        self._is_warm, self._checkpoints = False, 0
        self._notes = dict.fromkeys(self._gaps, "off after a failure")
        own.wrap("load_model", self._load_model)
        own.wrap("execute_model", self._execute_model)
        own.wrap("sample_tokens", self._sample_tokens)

    def warmed_up(self) -> None:
        if self._is_warm:
            return
        self._is_warm = True
        lines = (
            f"{'token flags' if check is FORWARD else 'logits guard'}: {note}"
            for check, note in self._notes.items()
        )
        log.info("kvguard: %s", "; ".join(lines))
        silent = self._flags.collect(0).unchecked if self._flags else ()
        # An eager model on a CPU has no warm-up.
        if silent and (self._runner.is_compiled or len(silent) < self._checkpoints):
            log.warning(
                "kvguard: %d of %d checkpoints cannot fire, first %r: the model does not call them, or "
                "not on whole batches. A step with no finding is unverified.",
                len(silent),
                self._checkpoints,
                silent[0],
            )

    def _load_model(self, stock: Callable[..., None], *arguments: Any, **options: Any) -> None:
        stock(*arguments, **options)
        for check in list(self._gaps):
            with self._shield:
                self._set_up(check)

    def _set_up(self, check: CheckType) -> None:
        try:
            if obstacle := self._runner.obstacle(to_tokens=check is FORWARD):
                raise _NotCovered(f"{obstacle} is not covered")
            self_test(self._runner.device, self._runner.dtype)
            self._notes[check] = self._attach_flags() if check is FORWARD else self._attach_guard()
        except CheckSkipped as error:
            self._gaps[check], self._notes[check] = error.reason, f"off, because {error}"
            log.warning("kvguard: every `%s` check is unverified, because %s", check.name, error)

    def _attach_flags(self) -> str:
        model = self._runner.language_model()
        flags = TokenFlags(self._runner.max_tokens, device=self._runner.device)
        self._runner.compile_apart("flagged_norm" if self._settings.flagged_norm else "token_flags")
        replaced = runner.replace_norms(model) if self._settings.flagged_norm else 0
        self._checkpoints, self._flags = len(flags.attach(model)), flags
        return f"{self._checkpoints} checkpoints, {replaced} of them inside kvguard's norm"

    def _attach_guard(self) -> str:
        guard = LogitsGuard(
            self._runner.max_requests, sanitise=self._settings.enforces, device=self._runner.device
        )
        if not self._runner.wrap_samplers(self._sample):
            del self._gaps[LOGITS]
            return "this rank does not sample"
        self._guard = guard
        return "sanitises" if self._settings.enforces else "only reports"

    def _execute_model(self, stock: Callable[[Any], Any], plan: Any) -> Any:
        self._step = None
        with self._shield:
            if plan.total_num_scheduled_tokens:
                self._step = {}
                if self._flags:
                    self._flags.clear()
        output = stock(plan)
        if self._flags and self._step is not None:
            with self._shield:
                self._step[FORWARD] = self._read_flags(self._flags, plan)
        return self._with_results(output)

    def _read_flags(self, flags: TokenFlags, plan: Any) -> _Judge:
        tokens = plan.total_num_scheduled_tokens
        if (flags.tokens_seen or tokens) < tokens:  # the rank has a share of them, and we cannot tell which
            return partial(self._sentry.unchecked, FORWARD, "not_covered")
        return partial(self._judge_flags, flags.collect_async(tokens), plan, self._runner.batch())

    def _sample_tokens(self, stock: Callable[[Any], Any], grammar: Any) -> Any:
        return self._with_results(stock(grammar))

    def _sample(
        self, stock: Callable[[], Any], logits: Tensor, names: Sequence[str], ends: Tensor | None
    ) -> Any:
        if not (guard := self._guard):
            return stock()
        audited = False
        with self._shield:
            guard.reset()
            rows = None
            if ends is not None:
                rows = torch.bucketize(
                    torch.arange(len(logits), dtype=ends.dtype, device=ends.device), ends, right=True
                )
            guard.audit(logits, rows)
            audited = True
        output = stock()
        if audited and self._step is not None:
            with self._shield:
                guard.audit_ids(runner.first_ids(output))
                self._step[LOGITS] = partial(self._judge_logits, guard.reasons_async(), list(names))
        return output

    def _with_results(self, output: Any) -> Any:
        """vLLM's warm-up takes steps too. Those compile the kernels, and are not judged."""
        if output is None or self._step is None or not self._is_warm:
            return output
        step, self._step = self._step, None
        return runner.WithResults(output, partial(self._judge, step))

    def _judge(self, judges: _Judges) -> Results | None:
        flagged: set[str] = set()
        gaps = dict(self._gaps)
        for check, judge in judges.items():
            with self._late_shield:
                flagged.update(judge() or ())
                del gaps[check]
        for check, reason in gaps.items():
            self._sentry.unchecked(check, reason)
        return Results(flagged=dict.fromkeys(flagged, self._ends)) if flagged else None

    def _judge_flags(self, reading: Reading[Hits], plan: Any, names: list[str]) -> Iterable[str]:
        hits = reading.result()
        return self._sentry.forward(hits, runner.spans_of(plan, names) if hits else {}, reading.age)

    def _judge_logits(self, reading: Reading[dict[int, str]], names: list[str]) -> Iterable[str]:
        return self._sentry.logits(reading.result(), names, reading.age)


class _NotCovered(CheckSkipped):
    reason = "not_covered"
