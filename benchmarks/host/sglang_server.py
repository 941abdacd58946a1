"""An SGLang server whose model takes no time, and which logs what each step has cost its scheduler."""

import json
import sys
import time
from contextlib import ExitStack
from functools import wraps

import torch

from benchmarks.host.meter import MappedCalls, is_call, our_microseconds, profile_our_threads
from benchmarks.host.no_device import launched, no_device, no_logits_kernels
from kvguard.integrations.common import patcher
from tests.wrapping import wrap

MARK = "so far: "
_now = time.thread_time_ns
_mapped = MappedCalls()
_until_exit = ExitStack()


class _Hooks:
    """SGLang's steps differ between two processes by more than kvguard costs, so its hooks are timed."""

    nanoseconds = depth = calls = our_calls = 0

    @classmethod
    def hooked(cls, original, stock, *rest):
        def timed(work, sign):
            @wraps(work)
            def run(*arguments, **options):
                cls.depth += sign
                cls.nanoseconds -= sign * _now()
                try:
                    return work(*arguments, **options)
                finally:
                    cls.nanoseconds += sign * _now()
                    cls.depth -= sign

            return run

        return timed(original(timed(stock, -1), *rest), 1)

    @classmethod
    def count(cls, frame, event, _):
        cls.calls += cls.depth > 0 and is_call(frame, event) and frame.f_code.co_name != "run"

    @classmethod
    def count_ours(cls, frame, event, _):
        cls.our_calls += is_call(frame, event)


def serve(arguments):
    from tests.sglang import on_cpu  # noqa: I001, which makes the next import possible
    from sglang.srt.managers.scheduler import Scheduler

    wrap(patcher, "_hooked", _Hooks.hooked)
    wrap(Scheduler, "init_tp_model_worker", _without_model)
    wrap(Scheduler, "run_batch", _log_step)
    with no_device(), no_logits_kernels():
        on_cpu.serve(arguments)


def _without_model(original, scheduler):
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput

    def forward(_, __, batch, **___):
        return LogitsProcessorOutput(next_token_logits=torch.zeros(batch.batch_size, vocabulary))

    original(scheduler)
    vocabulary = scheduler.model_config.vocab_size
    scheduler.tp_worker.model_runner.model.forward = forward


def _log_step(original, scheduler, batch, *rest):
    """A request whose id starts with `count` turns the counting of calls on."""
    name = batch.reqs[0].rid
    if name.startswith("count") and not sys.getprofile():
        profile_our_threads(_Hooks.count_ours)
        _until_exit.enter_context(_mapped.counting())
        sys.setprofile(_Hooks.count)
    totals = (
        _now() / 1000,
        _Hooks.nanoseconds / 1000,
        our_microseconds(),
        _Hooks.calls,
        _Hooks.our_calls,
        launched.checks,
        _mapped.so_far(),
    )
    print(MARK + json.dumps([name, len(batch.reqs), *totals]), flush=True)
    return original(scheduler, batch, *rest)
