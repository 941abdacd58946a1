"""Changes vLLM's classes, so that each scheduler, worker and connector gets our hooks as it is made.

Unguarded servers import this file too, so it imports vLLM and the rest of kvguard only when it needs them.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial, wraps
from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from kvguard.integrations.common.plugin import wrap
from kvguard.integrations.vllm.opt_in import is_asked_for

if TYPE_CHECKING:
    from kvguard.integrations.common.forward import Sampling

_ERROR_PREFIX = "kvguard failed this request"


def _attach() -> Any:
    return import_module(f"{__package__}.attach")


@cache
def hook_front_end() -> None:
    def create_engine_config(original: Any, *arguments: Any, **options: Any) -> Any:
        if is_asked_for(config := original(*arguments, **options)):
            for patch in (_keep_trace_headers, _raise_our_errors):
                with suppress(ImportError, AttributeError):  # no check depends on them
                    patch()
        return config

    wrap(resolve_name("vllm.engine.arg_utils:EngineArgs"), "create_engine_config", create_engine_config)


@cache
def hook_workers() -> None:
    """A worker makes its connector only after it has compiled the model, too late for token flags."""

    def init_device(original: Any, wrapper: Any) -> None:
        original(wrapper)
        if is_asked_for(wrapper.vllm_config):
            _attach().to_worker(wrapper.worker)

    wrap(resolve_name("vllm.v1.worker.worker_base:WorkerWrapperBase"), "init_device", init_device)


@cache
def hook_connectors() -> None:
    """The factory makes only the outermost connector."""
    factory = resolve_name("vllm.distributed.kv_transfer.kv_connector.factory:KVConnectorFactory")

    def create_connector(original: Any, config: Any, role: Any, kv_cache_config: Any) -> Any:
        connector = original(config, role, kv_cache_config)
        if role.name == "WORKER" and is_asked_for(config):
            _attach().to_connector(connector, config, kv_cache_config)
        return connector

    wrap(factory, "create_connector", create_connector)


@cache
def hook_schedulers() -> None:
    """An engine asks for the connector as soon as its scheduler is made, whether or not there is one."""

    def get_kv_connector(original: Any, scheduler: Any) -> Any:
        if not hasattr(scheduler, "kvguard") and is_asked_for(scheduler.vllm_config):
            scheduler.kvguard = _attach().to_scheduler(scheduler)
        return original(scheduler)

    wrap(resolve_name("vllm.v1.core.sched.scheduler:Scheduler"), "get_kv_connector", get_kv_connector)


@cache
def hear_every_rank() -> None:
    """With no connector, vLLM takes a step's output from one rank, and another may have a finding."""

    def aggregate(original: Any, outputs: list[Any], output_rank: int = 0) -> Any:
        """The earlier pipeline stages of a pooling model have no output."""
        empty = resolve_name("vllm.v1.outputs:EMPTY_MODEL_RUNNER_OUTPUT")
        return outputs[output_rank] and original([each or empty for each in outputs], output_rank)

    def initialize_kv_caches(original: Any, engine: Any, config: Any) -> Any:
        if config.kv_transfer_config is None and is_asked_for(config):
            aggregator = resolve_name("vllm.distributed.kv_transfer.kv_connector.utils:KVOutputAggregator")
            if (ranks := config.parallel_config.world_size) > 1:
                engine.model_executor.kv_output_aggregator = own = aggregator(ranks)
                wrap(own, "aggregate", aggregate)
        return original(engine, config)

    wrap(resolve_name("vllm.v1.engine.core:EngineCore"), "_initialize_kv_caches", initialize_kv_caches)


def error_output(request: Any, message: str) -> Any:
    """Returns the last output of a request that kvguard has failed. Only 0.35 has a field for the error."""
    kind, said = resolve_name("vllm.v1.engine:EngineCoreOutput"), dict[str, Any](stop_reason=message)
    if "error" in kind.__struct_fields__:
        said["error"] = resolve_name("vllm.outputs:RequestError")("kvguard", message)
    own = {"finish_reason": request.get_finished_reason(), "events": request.take_events()}
    return kind(request.request_id, [], trace_headers=request.trace_headers, **own, **said)


@cache
def _keep_trace_headers() -> None:
    """With its own tracing off vLLM drops them, and an incident could not name the gateway's trace."""
    engine, headers = resolve_name("vllm.v1.engine.async_llm:AsyncLLM"), ContextVar[Any]("trace_headers")
    inputs = resolve_name("vllm.v1.engine.input_processor:InputProcessor")
    add_request, assign_request_id = engine.add_request, inputs.assign_request_id

    @wraps(add_request)
    async def with_headers(*arguments: Any, **options: Any) -> Any:
        headers.set(options.get("trace_headers"))
        return await add_request(*arguments, **options)

    def assign(request: Any) -> None:
        request.trace_headers = request.trace_headers or headers.get(None)
        assign_request_id(request)

    engine.add_request, inputs.assign_request_id = with_headers, staticmethod(assign)


@cache
def _raise_our_errors() -> None:
    """On 0.32 the front end would give the client only "Internal server error"."""
    if "error" in resolve_name("vllm.v1.engine:EngineCoreOutput").__struct_fields__:
        return
    engine, error = (
        resolve_name("vllm.v1.engine.async_llm:AsyncLLM"),
        resolve_name("vllm.exceptions:GenerationError"),
    )
    original = engine.generate

    @wraps(original)
    async def generate(*arguments: Any, **options: Any) -> AsyncIterator[Any]:
        async with aclosing(original(*arguments, **options)) as outputs:
            async for output in outputs:
                for each in output.outputs:
                    if each.finish_reason == "error" and str(each.stop_reason).startswith(_ERROR_PREFIX):
                        raise error(each.stop_reason)
                yield output

    engine.generate = generate


@contextmanager
def watching_kv_caches(runner: Any, watch: Callable[[Any], None]) -> Iterator[None]:
    """Shows `watch` the tensors that either of vLLM's model runners would give to a connector."""

    def allocate(original: Any, *arguments: Any, **options: Any) -> Any:
        watch(tensors := original(*arguments, **options))
        return tensors

    def get_kv_connector(original: Any, config: Any, tensors: Any) -> Any:
        watch(tensors)
        return original(config, tensors)

    modules = (import_module(each.__module__) for each in type(runner).__mro__)
    module = next((each for each in modules if hasattr(each, "get_kv_connector")), None)
    owner, name = (module, "get_kv_connector") if module else (runner, "initialize_kv_cache_tensors")
    if (before := getattr(owner, name, None)) is None:  # the guard will say that it has no layers
        yield
        return
    wrap(owner, name, get_kv_connector if module else allocate)
    try:
        yield
    finally:
        setattr(owner, name, before)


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
