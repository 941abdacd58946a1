"""Makes every change to vLLM's classes and objects, for what its connector interface has no hook.

Unguarded servers import this file too, so it imports vLLM and the rest of kvguard only when it needs them.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvguard.integrations.common.forward import Sampling


def wrap(owner: Any, method: str, wrapper: Callable[..., Any]) -> None:
    """Sends a method of a class or of one object through `wrapper`, whose first argument is the original."""
    original = getattr(owner, method)
    setattr(owner, method, lambda *arguments, **options: wrapper(original, *arguments, **options))


def attach_connector() -> None:
    """Sets the module path, for a manifest that can add to the environment but not to a JSON argument."""

    def create_engine_config(original: Any, arguments: Any, *rest: Any, **options: Any) -> Any:
        transfer = arguments.kv_transfer_config
        name, path = (getattr(transfer, each, None) for each in ("kv_connector", "kv_connector_module_path"))
        if name in ("NixlConnector", "NixlPullConnector", "NixlPushConnector") and not path:
            transfer.kv_connector_module_path = __package__
        elif path != __package__:
            logging.getLogger("vllm.kvguard").warning(
                "kvguard: nothing is guarded, because the connector is %r and not vLLM's NixlConnector", name
            )
        return original(arguments, *rest, **options)

    wrap(resolve_name("vllm.engine.arg_utils:EngineArgs"), "create_engine_config", create_engine_config)


def hook_workers() -> None:
    """A worker makes its connector only after it has compiled the model, too late for token flags."""

    def init_device(original: Any, wrapper: Any) -> None:
        original(wrapper)
        if getattr(wrapper.vllm_config.kv_transfer_config, "kv_connector_module_path", None) == __package__:
            import_module(f"{__package__}.compat").check_vllm()
            import_module(f"{__package__}.worker").install(wrapper.worker)

    wrap(resolve_name("vllm.v1.worker.worker_base:WorkerWrapperBase"), "init_device", init_device)


@contextmanager
def watching_first_model(watch: Callable[[Any], None]) -> Iterator[None]:
    """Shows `watch` the first model that a loader builds, before it has weights. A drafter comes later."""
    loader: Any = import_module("vllm.model_executor.model_loader.base_loader")
    original = loader.initialize_model

    def initialize_model(*arguments: Any, **options: Any) -> Any:
        loader.initialize_model = original
        watch(model := original(*arguments, **options))
        return model

    loader.initialize_model = initialize_model
    try:
        yield
    finally:
        loader.initialize_model = original


@cache
def end_flagged_requests() -> None:
    """Ends a flagged request as one that is aborted during its step, so that its token is never sent."""
    engine, error = (
        import_module("vllm.v1.engine"),
        resolve_name("vllm.v1.request:RequestStatus.FINISHED_ERROR"),
    )

    def update_from_output(original: Any, scheduler: Any, step: Any, output: Any) -> Any:
        flagged = getattr(
            getattr(output.kv_connector_output, "kv_connector_worker_meta", None), "flagged", None
        )
        ended = (
            scheduler.finish_requests(scheduler.connector.requests_to_end(flagged), error) if flagged else []
        )
        outputs = original(scheduler, step, output)
        for each in ended:
            own = {"finish_reason": each.get_finished_reason(), "events": each.take_events()}
            last = engine.EngineCoreOutput(each.request_id, [], trace_headers=each.trace_headers, **own)
            outputs.setdefault(each.client_index, engine.EngineCoreOutputs()).outputs.append(last)
        return outputs

    wrap(resolve_name("vllm.v1.core.sched.scheduler:Scheduler"), "update_from_output", update_from_output)


def wrap_samplers(runner: Any, around: "Sampling") -> bool:
    """Wraps the sampling of either of vLLM's model runners. Returns False on a rank that does not sample."""

    def sample(original: Any, logits: Any, drafts: Any) -> Any:
        ends = drafts and drafts.cu_num_sampled_tokens
        return around(partial(original, logits, drafts), logits, runner.input_batch.req_ids, ends)

    def call(original: Any, sampler: Any, logits: Any, batch: Any, *rest: Any, **options: Any) -> Any:
        ends = batch.cu_num_logits[1:] if batch.num_draft_tokens else None
        return around(
            partial(original, sampler, logits, batch, *rest, **options), logits, batch.req_ids, ends
        )

    if getattr(runner, "_sample", None):
        wrap(runner, "_sample", sample)
        return True
    for sampler in (samplers := [each for each in (runner.sampler, runner.rejection_sampler) if each]):
        sampler.__class__ = type(type(sampler).__name__, (type(sampler),), {})
        wrap(type(sampler), "__call__", call)
    return bool(samplers)


def replace_norms(norms: list[Any], flagged: type) -> None:
    """Replaces them one by one, because `CustomOp.register_oot` goes by name and reaches every model."""
    for norm in norms:
        norm.__class__ = flagged


def separate_compile_cache(config: Any, label: str) -> None:
    """vLLM keeps compiled graphs on disk, by a key that knows nothing of hooks."""
    config.additional_config["kvguard"] = label
