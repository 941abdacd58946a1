"""Computes some of a request's tokens again between two steps, into pages that are freed at once."""

from array import array
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from sglang.srt.layers.dp_attention import set_is_extend_in_batch
from sglang.srt.managers.req import Req
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.common import release_kv_cache
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.runtime_context import get_schedule
from sglang.srt.sampling.sampling_params import SamplingParams

from kvguard.integrations.common.audit_plan import MAX_CACHE_USAGE, MAX_TOKENS
from kvguard.integrations.sglang import introspect
from kvguard.integrations.sglang.ranks import Ranks

_STATES = 4  # a request takes up to three, and the radix cache one
_WARM_UP_TOKENS = 64  # where an audit computes no prefix


class Recomputer:
    """In a plain pool it attends over the request's own pages. Windows and states need the radix cache."""

    def __init__(self, scheduler: Any, ranks: Ranks) -> None:
        self._scheduler, self._runner, self._ranks = scheduler, scheduler.tp_worker.model_runner, ranks
        self._max_tokens = scheduler.chunked_prefill_size or scheduler.max_prefill_tokens
        pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
        self._shares_pages = not hasattr(pool, "swa_kv_pool") and not hasattr(pool, "mamba_pool")
        layers = self._runner.model.modules()
        self._chunking = [
            each for each in layers if getattr(each, "disable_chunked_prefix_cache", None) is False
        ]

    def hit_for(self, req: Any, start: int, stop: int) -> int | None:
        """Returns how many tokens before `start` need no computing, if the pools have room for the rest."""
        hit, scheduler = start, self._scheduler
        if not self._shares_pages:
            (probe := _prefix_of(req, start + 1)).init_next_round_input(scheduler.tree_cache, cow_mamba=False)
            hit = probe.prefix_len
        return hit if stop - hit <= self._max_tokens and self._has_room(stop - hit) else None

    def warm_up(self) -> None:
        """A decode server has run no prefill yet, so the first would compile kernels while requests wait."""
        scheduler = self._scheduler
        most = min(_WARM_UP_TOKENS if self._shares_pages else MAX_TOKENS, scheduler.max_req_input_len)
        size = min(most, self._max_tokens)
        if self._has_room(size):
            with (
                scheduler.device_module.StreamContext(scheduler.schedule_stream),
                self.recomputed(_req("warm-up", array("q", [0] * size)), 0, size),
            ):
                pass

    @contextmanager
    def recomputed(self, req: Any, hit: int, stop: int) -> Iterator[Any]:
        """Gives a request whose pages have the new KV. No queue, batch or cache ever holds it."""
        own = _prefix_of(req, hit + 1)
        try:
            with self._ranks.failing_together() as begin, self._before_the_model(begin):
                self._forward(self._prepare(own, req, hit, stop))
            yield own
        finally:
            self._release(own)

    def _prepare(self, own: Any, req: Any, hit: int, stop: int) -> Any:
        scheduler = self._scheduler
        rows, allocator = scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator
        if self._shares_pages and hit:
            kv_storage_of(rows, allocator).acquire([own])
            rows.req_to_token[own.kv.req_pool_idx, :hit] = rows.req_to_token[req.kv.req_pool_idx, :hit]
            own.prefix_len = hit
            own.kv.set_row_len(hit)
            own.kv.protect_prefix(hit)  # so that it frees none of them
        elif not self._shares_pages:
            own.init_next_round_input(scheduler.tree_cache)
            own.lock = scheduler.tree_cache.lock(own.last_node)
        own.origin_input_ids, own.extend_end = array("q", introspect.token_ids(req, stop)), stop
        own.refresh_fill_ids()
        batch = ScheduleBatch.init_new(
            [own], rows, allocator, scheduler.tree_cache, scheduler.model_config, scheduler.spec_algorithm
        )
        batch.prepare_for_extend()
        return scheduler.ngram_embedding_manager.prepare_for_forward(batch, chunked_req=None)

    def _release(self, req: Any) -> None:
        """SGLang ends a server that has lost a row, and its own release refuses one that has no pages yet."""
        scheduler = self._scheduler
        if req.kv.kv_allocated_len:
            release_kv_cache(req, scheduler.tree_cache, checkpoint=False)
            return
        scheduler.tree_cache.unlock(req.lock)
        storage = kv_storage_of(scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator)
        if req.kv.holds_mamba:
            storage.release_state_slot(req)
        if req.kv.holds_kv:
            storage.release_row(req)

    def _forward(self, batch: Any) -> None:
        with self._forward_stream(), self._in_one_piece():
            batch.input_ids = batch.prefill_input_ids_cpu.to(self._scheduler.device, non_blocking=True)
            batch.prefill_input_ids_cpu = None
            forward_batch = ForwardBatch.init_new(batch, self._runner, return_hidden_states_before_norm=False)
            set_is_extend_in_batch(True)
            try:
                self._runner.forward(forward_batch)
            finally:
                # SGLang would take our pass's event for that of its next step, and write while that reads.
                self._runner.shared_read_done_event = None

    @contextmanager
    def _before_the_model(self, call: Callable[[], None]) -> Iterator[None]:
        """SGLang calls the model's `forward` directly, and so only its parts run hooks."""
        with ExitStack() as hooks:
            for part in self._runner.model.children():
                hooks.enter_context(part.register_forward_pre_hook(lambda *_: call()))
            yield

    @contextmanager
    def _in_one_piece(self) -> Iterator[None]:
        """MLA attends to a long prefix in chunks, for which a decode server's backend has no buffers."""
        for layer in self._chunking:
            layer.disable_chunked_prefix_cache = True
        try:
            yield
        finally:
            for layer in self._chunking:
                layer.disable_chunked_prefix_cache = False

    @contextmanager
    def _forward_stream(self) -> Iterator[None]:
        """Torch keeps freed memory for each stream apart, so a forward pass on another would need more."""
        scheduler = self._scheduler
        if not get_schedule().launches_before_result:
            yield
            return
        try:
            with scheduler.forward_stream_ctx:
                scheduler.forward_stream.wait_stream(scheduler.schedule_stream)
                yield
        finally:
            introspect.wait_for_step(scheduler)

    def _has_room(self, num_tokens: int) -> bool:
        scheduler = self._scheduler
        stats = scheduler.pool_stats_observer.get_pool_stats()
        rooms = [each.available_size + each.evictable_size for each in stats.windows]
        rooms.append(stats.full_available_size + stats.full_evictable_size)
        return bool(
            stats.get_max_pool_usage() < MAX_CACHE_USAGE
            and min(rooms) >= num_tokens + 2 * scheduler.page_size
            and scheduler.req_to_token_pool.available_size()
            and (
                not stats.is_hybrid_ssm or stats.mamba_available_size + stats.mamba_evictable_size >= _STATES
            )
        )


def _prefix_of(req: Any, num_tokens: int) -> Any:
    own = _req(req.rid, array("q", introspect.token_ids(req, num_tokens)))
    own.extra_key, own.cache_salt = req.extra_key, req.cache_salt
    return own


def _req(name: str, ids: "array[int]") -> Any:
    sampling = SamplingParams(max_new_tokens=1)
    return Req(
        rid=f"kvguard-audit-{name}", origin_input_text="", origin_input_ids=ids, sampling_params=sampling
    )
