"""Hooks a scheduler's steps. Each rank is one scheduler, with the model, the pool and the radix cache."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kvguard.events import report_crash
from kvguard.integrations.common.controls import Controls
from kvguard.integrations.common.error_boundary import ErrorBoundary, give_up
from kvguard.integrations.common.forward import outcome_of_computing
from kvguard.integrations.common.patcher import Original, Patcher
from kvguard.integrations.common.plugin import UnguardedError
from kvguard.integrations.common.radix_cache import Rejection
from kvguard.integrations.common.request import Action, Decision
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.sglang import introspect
from kvguard.integrations.sglang.audits import Audits
from kvguard.integrations.sglang.decode import DecodeHooks
from kvguard.integrations.sglang.forward import ForwardHooks
from kvguard.integrations.sglang.frames import TRANSFER_BACKENDS, SealFrames
from kvguard.integrations.sglang.hook_table import TABLE
from kvguard.integrations.sglang.prefill import PrefillHooks
from kvguard.integrations.sglang.rank import RankGuard
from kvguard.integrations.sglang.ranks import Ranks
from kvguard.integrations.sglang.rejections import Rejections
from kvguard.integrations.sglang.stages import Stages
from kvguard.integrations.sglang.tracked import tracked
from kvguard.integrations.sglang.unchecked import UncheckedRequests

_WEIGHT_UPDATES = "UpdateWeights", "UpdateWeightFromDisk", "PluginWeightUpdate", "BeginWeightUpdate"
_OBSERVE = {"policy": "observe", "on_unverified": "continue"}


class Hooks:
    """Make it before the scheduler's own `__init__`, and call `start` after that."""

    def __init__(self, scheduler: Any, settings: GuardSettings) -> None:
        self._scheduler, self._settings = scheduler, settings
        self._forward: ForwardHooks | None = None
        self._audits: Audits | None = None
        self._frames: SealFrames | None = None
        self._flags: dict[int, Callable[[], list[Decision]]] = {}  # by step
        self._stages: Stages | None = None
        self._cannot_enforce = ""
        # A prefill has ended since the last launch. A pipeline hears of its wrong pages with the next.
        self._has_cached = False
        self._launched: Any = None  # under overlap, a result comes with only a copy of its batch
        self._failure: Exception | None = RuntimeError("SGLang did not call init_tp_model_worker")
        self._patcher = Patcher(TABLE, lambda error: self._boundary.failed(error))
        self._patcher.wrap(scheduler, "Scheduler.init_tp_model_worker", self._load_model)

    def start(self) -> None:
        """Only an `UnguardedError` leaves this."""
        try:
            if self._failure:
                raise self._failure
            self._start()
        except Exception as error:
            self._patcher.unwrap_all()
            give_up(error, self._settings)

    def _load_model(self, original: Original) -> None:
        original()
        try:
            self._settings = settings = introspect.with_identity(self._settings, self._scheduler)
            self._boundary = ErrorBoundary(settings, "scheduler")
            self._frames = SealFrames(self._patcher)
            if settings.checks_forward:
                self._forward = self._boundary.attempt(
                    None, ForwardHooks, self._scheduler, settings, self._patcher
                )
            self._failure = None
        except Exception as error:
            self._failure = error

    def _start(self) -> None:
        scheduler, settings, ranks = (
            self._scheduler,
            self._settings,
            Ranks(self._scheduler, introspect.has_pipeline()),
        )
        may_enforce = bool(settings.control_file) or _acts(settings.controls)
        if not ranks.all_say(f"{may_enforce} {bool(self._forward)} {bool(settings.sidecar)}"):
            self._cannot_enforce = "the ranks have unlike settings, or one lacks kvguard"
        if self._cannot_enforce and _acts(settings.controls):
            self._refuse_start()
            settings = settings.model_copy(update=_OBSERVE)
        cannot_audit = introspect.why_no_audits(scheduler) or self._cannot_enforce
        # A pipeline's stages agree only as a micro-batch passes them, so they wait for the sidecar.
        runs_ahead = bool(settings.sidecar) and not (self._cannot_enforce or introspect.has_pipeline())
        self._rank = RankGuard(
            scheduler,
            settings,
            self._boundary,
            self._patcher,
            self._refuse,
            self._notes(),
            cannot_audit,
            runs_ahead,
        )
        may_enforce &= not self._cannot_enforce
        if may_enforce and introspect.has_pipeline():
            self._stages = Stages(scheduler, self._patcher)
        self._rejections = Rejections(scheduler, self._rank, ranks if may_enforce else None, self._stages)
        if runs_ahead:
            self._unchecked = UncheckedRequests(scheduler, self._rank, ranks, self._rejections)
        if not cannot_audit:
            self._start_audits(ranks)
        if self._audits or runs_ahead:
            self._patcher.wrap(
                scheduler, "Scheduler.get_next_disagg_prefill_batch_to_run", self._schedule_prefill
            )
        if self._forward:
            self._rank.check_forward_with(self._forward.guard)
            self._forward.guard.set_controls(settings.controls)
            self._forward.guard.warmed_up()
        self._rank.receipts.take([outcome_of_computing(self._rank.forward)])
        hooks: dict[str, Callable[..., Any]] = {
            "_add_request_to_queue": self._queue,
            "get_next_batch_to_run": self._schedule,
            "get_next_disagg_decode_batch_to_run": self._schedule,
            "run_batch": self._run_batch,
            "process_batch_result": self._process_result,
            "_retire_aborted_prefill_result": self._retire_prefill,
            "on_idle": self._idle,
            "run_event_loop": _run_event_loop,
            "_process_input_request": self._input,
        }
        for method, hook in hooks.items():
            self._patcher.wrap(scheduler, f"Scheduler.{method}", hook)
        self._patcher.wrap(
            type(scheduler.output_streamer), "SchedulerOutputStreamer.build_request_stats", self._send
        )
        if introspect.role(scheduler) != "null":
            assert self._frames
            self._frames.sends = scheduler.transfer_backend.value in TRANSFER_BACKENDS
            PrefillHooks(scheduler, self._rank, self._frames)
            DecodeHooks(scheduler, self._rank, self._frames, self._rejections, self._audits)
        if self._audits and introspect.role(scheduler) == "decode":
            self._boundary.attempt(None, self._audits.warm_up)

    def _start_audits(self, ranks: Ranks) -> None:
        """A rank that ran a forward pass alone would wait for the others for ever."""
        settings, audits = self._settings, self._rank.audits and bool(self._settings.audit_budget)
        plan = f"{audits} {settings.audit_budget} {settings.audit_share}"
        if not ranks.all_say(plan, "kvguard-audit"):
            logging.getLogger("kvguard").error(
                "kvguard: there are no audits, because the ranks differ in them"
            )
        elif audits:
            self._audits = Audits(self._scheduler, self._rank, ranks, self._rejections, settings)

    def _notes(self) -> list[str]:
        scheduler, notes = self._scheduler, []
        if scheduler.page_size == 1:
            notes.append(
                "recycled pages: not scanned, because a page of one token is written before it is read"
            )
        if introspect.role(scheduler) != "null":
            backend = scheduler.transfer_backend.value
            how = (
                "sealed and verified"
                if backend in TRANSFER_BACKENDS
                else "only scanned, since no seal travels"
            )
            notes.append(f"transfers over {backend}: {how}")
        if not scheduler.spec_algorithm.is_none():
            notes.append("a draft model's cache: not checked, since it cannot change the text")
        return notes

    def _refuse(self, controls: Controls) -> None:
        if self._cannot_enforce and _acts(controls):
            raise ValueError(f"this server can only observe, because {self._cannot_enforce}")

    def _refuse_start(self) -> None:
        why = f"this server only observes, whatever its policy says, because {self._cannot_enforce}"
        if self._settings.required:
            raise UnguardedError(f"KVGUARD_REQUIRED is set, and {why}")
        logging.getLogger("kvguard").error("kvguard: %s", why)

    def _queue(self, original: Original, req: Any) -> None:
        with self._boundary:
            self._rejections.queued(req)
        original()

    def _schedule_prefill(self, original: Original) -> Any:
        self._between_steps()
        return original()

    def _between_steps(self) -> None:
        if self._rank.unchecked:
            with self._boundary:
                self._unchecked.settle()
        if self._audits and self._audits.has_work:
            with self._boundary:
                self._audits.after_step()

    def _schedule(self, original: Original, *batches: Any) -> Any:
        self._between_steps()
        if self._rejections.has_work:
            with self._boundary:
                self._rejections.before_schedule(batches)
        return original()

    def _run_batch(self, original: Original, batch: Any) -> Any:
        """The checks of prefix hits run beside the forward pass, unless the prefix is sent with it."""
        waits, is_prefill = False, batch.forward_mode.is_extend()
        if is_prefill:
            with self._boundary:
                waits = self._rank.admit(batch)
                if (
                    waits
                    and introspect.role(self._scheduler) == "prefill"
                    and batch.hicache_consumer_index < 0
                ):
                    waits = False
                    self._agree_on_hits(batch)
        self._launched = batch
        if batch.mamba_track_mask is not None:
            self._boundary.attempt(None, self._rank.launching, batch)
        if self._audits:
            self._boundary.attempt(None, self._audits.launched, batch)
        if self._forward:
            self._forward.begin_step(batch, partial(self._on_nan, batch.reqs[:]))
        result = original()
        with self._boundary:
            if self._stages and self._forward and self._forward.samples:  # within the step's event
                controls = self._rank.controls
                flags = self._forward.flags(len(batch.reqs), controls.enforces)
                self._stages.flags = flags, controls.actions.on_corrupt
            if self._forward and (read := self._forward.end_step()):
                self._flags[batch.forward_iter] = read
            if waits:
                self._agree_on_hits(batch)
            if self._stages and self._has_cached:
                self._has_cached = False
                wrong_pages = self._boundary.attempt(None, self._rank.wrong_pages, batch.forward_iter)
                self._rejections.agree(batch.reqs, wrong_pages or [])
            if is_prefill:
                self._rank.settle_doubts(batch.reqs)
        return result

    def _agree_on_hits(self, batch: Any) -> None:
        self._rejections.agree(batch.reqs, self._rank.rejections())

    def _on_nan(self, reqs: Sequence[Any], request_id: str) -> Action:
        req = next(req for req in reqs if req.rid == request_id)
        return self._rejections.action_for(req, self._rank.controls.actions.on_corrupt)

    def _process_result(self, original: Original, batch: Any, result: Any) -> None:
        with self._boundary:
            from_last_stage = self._take_from_stages(self._stages, batch) if self._stages else []
            # This read has a boundary of its own.
            flagged = read() if (read := self._flags.pop(batch.forward_iter, None)) else []
            own = self._rank.holders(self._rejections.requests)
            if self._forward:
                own += self._with_nan(batch, from_last_stage if self._stages else flagged)
                own += self._boundary.attempt(None, self._rank.wrong_pages, batch.forward_iter) or []
                found = self._rejections.gather(own)
                if self._stages and found:  # which all know of NaN, but need not all know of wrong pages
                    self._stages.outbox += (each for each in found if each.decision.cause != "nan")
                    found = [each for each in found if each.decision.cause == "nan"]
                if found:
                    self._rejections.apply([*batch.reqs, *self._rejections.requests()], found)
            if self._rejections.has_work:
                self._rejections.before_result(batch, getattr(result, "output_emitted", False))
            self._rank.stepped()
        original()
        self._has_cached |= batch.forward_mode.is_extend()
        if self._rejections.has_work:
            with self._boundary:
                self._rejections.requeue([self._scheduler.running_batch, self._launched])
        if self._rank.has_work:
            self._computed(batch.forward_iter)

    def _take_from_stages(self, stages: Stages, batch: Any) -> list[Decision]:
        """Applies what the stages have rejected, and decides on the logits that the last has flagged."""
        rejections, rows, action = stages.take()
        if rejections:  # SGLang may have retracted a request since, and would restore its KV
            self._rejections.apply([*batch.reqs, *self._rejections.requests()], rejections)
        reqs = (batch.reqs[row] for row in rows)
        return [Decision.nan(req.rid, self._rejections.action_for(req, action)) for req in reqs]

    def _with_nan(self, batch: Any, flagged: list[Decision]) -> list[Rejection]:
        """A request that was rejected for its KV has NaN for that reason, and is dealt with already."""
        by_id, rejections = {req.rid: req for req in batch.reqs} if flagged else {}, []
        for decision in flagged:
            req = by_id[decision.request_id]
            if self._scheduler.still_in_batch(req) and not tracked(req).decision:
                self._boundary.attempt(None, self._rank.suspect_request, req)
                has_cached = req.kv.holds_kv and req.kv.cache_protected_len > tracked(req).hit
                rejections.append(Rejection(decision, tracked(req).hit if has_cached else None))
        return rejections

    def _send(self, original: Original, req: Any) -> Any:
        if req.finished():
            with self._boundary:
                self._rank.finished(req)
        return original()

    def _retire_prefill(self, original: Original, req: Any) -> Any:
        with self._boundary:
            if self._rejections.prefills_again(req):
                return False
        return original()

    def _idle(self, original: Original) -> None:
        if self._rank.has_work:
            self._computed(self._scheduler.forward_ct)
        if not self._rank.guard.is_idle():
            with self._boundary:
                self._rank.guard.advance()
        original()

    def _computed(self, step: int) -> None:
        with self._boundary:
            self._rank.computed(step)

    def _input(self, original: Original, message: Any) -> None:
        name = type(message).__name__
        if name == "ReleaseMemoryOccupationReqInput":
            with self._boundary:
                self._rank.sleep()
        elif name == "AbortReq" and self._rejections.has_work:
            with self._boundary:
                self._rejections.aborted(message)
        original()
        if name == "ResumeMemoryOccupationReqInput":
            with self._boundary:
                self._rank.guard.wake()
        if "Weight" in name or "MemoryOccupation" in name:
            self._rank.weights_changed()
        if self._audits and name.startswith(_WEIGHT_UPDATES):
            self._audits.turn_off("running requests may rightly keep the KV of the earlier weights")


def _acts(controls: Controls) -> bool:
    return any(action != "continue" for action in controls.actions)


def _run_event_loop(original: Original) -> Any:
    try:
        return original()
    except Exception as error:
        report_crash(error)
        raise
