"""Hooks vLLM's API process, for trace ids, the text of our errors and the status. No check needs it."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from contextvars import ContextVar
from functools import cache
from pkgutil import resolve_name
from typing import Any

from prometheus_client.core import CounterMetricFamily

from kvguard import server_status
from kvguard.events.metrics import PROMPT_TOKENS
from kvguard.integrations.common.patcher import Original, Patcher
from kvguard.integrations.vllm.hook_table import TABLE

_ERROR_PREFIX = "kvguard failed this request"
_trace_headers = ContextVar[Any]("trace_headers", default=None)


@cache
def hook() -> None:
    patcher = Patcher(TABLE, _log_failure)
    wrappers: dict[str, Callable[..., Any]] = {
        "AsyncLLM.add_request": _add_request,
        "InputProcessor.assign_request_id": _assign_request_id,
        "metrics.attach_router": _attach_router,
        "metrics.get_prometheus_registry": _get_prometheus_registry,
    }
    if TABLE.applies(TABLE.wrapped["AsyncLLM.generate"]):
        wrappers["AsyncLLM.generate"] = _generate
    try:
        for key, wrapper in wrappers.items():
            patcher.wrap(resolve_name(TABLE.wrapped[key].owner), key, wrapper)
    except (ImportError, AttributeError) as error:
        _log_failure(error)


def _log_failure(error: Exception) -> None:
    logging.getLogger("kvguard").warning("kvguard: an optional hook has failed: %r", error)


class _PromptTokens:
    """Gives prometheus-client the schedulers' counts, unless a collector has them."""

    def collect(self) -> list[CounterMetricFamily]:
        family = CounterMetricFamily(PROMPT_TOKENS.name, PROMPT_TOKENS.help, labels=PROMPT_TOKENS.labels)
        processes = [process for process in server_status.of_all_processes() if not process.collector]
        for source, counts in server_status.sum_prompt_tokens(processes).items():
            for status, count in counts.items():
                family.add_metric((source, status), count)
        return [family] if family.samples else []

    def describe(self) -> list[CounterMetricFamily]:
        return []


_prompt_tokens = _PromptTokens()


def _attach_router(original: Original, app: Any) -> None:
    original()
    server_status.add_route(app)


def _get_prometheus_registry(original: Original) -> Any:
    registry = original()
    registry.register(_prompt_tokens)
    return registry


def _add_request(original: Original, trace_headers: Any) -> Any:
    """With its own tracing off vLLM drops these, and an incident could not name the gateway's trace."""
    _trace_headers.set(trace_headers)
    return original()


def _assign_request_id(original: Original, request: Any) -> Any:
    request.trace_headers = request.trace_headers or _trace_headers.get()
    return original()


async def _generate(original: Original) -> AsyncIterator[Any]:
    """Up to 0.32, the client would get only "Internal server error"."""
    async with aclosing(original()) as outputs:
        async for output in outputs:
            for each in output.outputs:
                if each.finish_reason == "error" and str(each.stop_reason).startswith(_ERROR_PREFIX):
                    raise resolve_name("vllm.exceptions:GenerationError")(each.stop_reason)
            yield output
