"""The small engine with two steps in flight, as on a GPU. It runs on a real one, or on the simulated one.

The host plans each step with the tokens that a healthy model would sample. The device samples from what the
cache really holds, and those tokens are the text.
"""

from collections import deque
from copy import copy
from functools import partial
from types import SimpleNamespace

import torch

from kvguard.integrations.common.forward import ForwardGuard
from tests.integrations import simulated_device
from tests.integrations.pair import Pair
from tests.integrations.small_engine import TOKENS_A_STEP, Engine, next_token

VOCABULARY = 500
HOST_SECONDS = 0.0005  # of a step, on the simulated device
GRACE_SECONDS = 0.002  # after its step, by when a seal is there or counts as late


class OnGpu:
    """A step is two CUDA graphs, and `seconds` is about how long the second keeps the device busy."""

    device = "cuda"
    has_audits = True

    def __init__(self, seconds=0.002):
        self._matrix = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")
        self._products = round(seconds / 0.0002)
        self._transfers = torch.cuda.Stream()

    def begin_step(self):
        pass

    def graph(self, work, is_model=False):
        def with_products():
            for _ in range(self._products if is_model else 0):
                self._matrix @ self._matrix
            work()

        with_products()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            with_products()
        return graph.replay

    def enqueue(self, work, is_model=False):
        work()

    def event(self):
        event = torch.cuda.Event()
        event.record()
        return event

    def transfer(self, work):
        """Like RDMA, it waits for no step."""
        with torch.cuda.stream(self._transfers):
            answer = work()
        self._transfers.synchronize()
        return answer

    def host_tensor(self, values):
        return torch.tensor(values).pin_memory()


class OnSimulatedDevice:
    """`seconds` gives the length of each step."""

    device = "cpu"
    has_audits = False  # whose torch operations would not be on the engine's stream

    def __init__(self, device, seconds=lambda: 0.01):
        self._device = device
        self._seconds = seconds
        self.stream = simulated_device.Stream(device)
        self.begin_step()

    def begin_step(self):
        self._device.run_until(self._device.now + HOST_SECONDS)
        self._device.current = self.stream

    def graph(self, work, is_model=False):
        return work

    def enqueue(self, work, is_model=False):
        self.stream.enqueue(work, self._seconds() if is_model else simulated_device.LAUNCH_SECONDS)

    def event(self):
        event = simulated_device.Event(self._device)
        event.record(self.stream)
        return event

    def transfer(self, work):
        return work()

    host_tensor = staticmethod(torch.tensor)


class Model:
    """Holds the tensors of the graphs. It is also the `ModelRunner` under the logits guard."""

    dtype = torch.float32
    max_requests = TOKENS_A_STEP
    has_logits = True
    shards_sampling = False

    def __init__(self, cache, runtime):
        self.device = cache.device
        self._cache = cache
        self._runtime = runtime
        self._writes = torch.zeros(2, TOKENS_A_STEP, dtype=torch.int64, device=cache.device)
        # A row has a request's number of tokens, and then its blocks.
        self._reads = torch.zeros(
            TOKENS_A_STEP, 1 + min(cache.shape[1], 32), dtype=torch.int64, device=cache.device
        )
        self._logits = torch.zeros(TOKENS_A_STEP, VOCABULARY, device=cache.device)
        self._write = runtime.graph(self._write_tokens)
        self._attend = runtime.graph(self._compute_logits, is_model=True)
        self._around = lambda sample, *_: sample()

    def not_covered(self, check):
        return None

    def wrap_samplers(self, around):
        self._around = around
        return True

    def first_ids(self, sampler_output):
        return sampler_output

    def write(self, slots_and_tokens):
        padded = slots_and_tokens + slots_and_tokens[:1] * (TOKENS_A_STEP - len(slots_and_tokens))
        self._writes.copy_(self._runtime.host_tensor(list(zip(*padded, strict=True))), non_blocking=True)
        self._write()

    def sample(self, rows, request_ids):
        """Returns the ids, which are there once the device has come so far."""
        width = self._reads.shape[1]
        if rows:
            padded = [row + [0] * (width - len(row)) for row in rows]
            self._reads[: len(rows)].copy_(self._runtime.host_tensor(padded), non_blocking=True)
        self._attend()
        logits = self._logits[: len(rows)]
        ids = self._around(lambda: logits.argmax(1), logits, request_ids, None)
        return ids.to("cpu", non_blocking=True, copy=True)

    def _write_tokens(self):
        self._cache.flatten(1, 2)[:, self._writes[0]] = self._writes[1].float()[:, None, None]

    def _compute_logits(self):
        """As in attention, the slots past the last token are multiplied by zero."""
        values = self._cache.mean((0, 3, 4))[self._reads[:, 1:]].flatten(1).round().double()
        places = torch.arange(1, values.shape[1] + 1, device=self.device)
        tokens = 1 + (values * (places * (places <= self._reads[:, :1]))).sum(1, keepdim=True) % 499
        self._logits.copy_(-(torch.arange(VOCABULARY, device=self.device) - tokens).abs())


class OverlappedEngine(Engine):
    def __init__(self, runtime, **settings):
        self.device = runtime.device
        super().__init__(**{"audit": runtime.has_audits} | settings)
        self.runtime = runtime
        self.late_seals = 0
        self._model = Model(self.cache, runtime)
        self._forward_guard = ForwardGuard(self._model, self.settings)
        self._forward_guard.model_loaded()
        self._forward_guard.warmed_up()
        self._in_flight = deque()
        self._step = None  # that is being enqueued
        self._texts = {}  # by sequence

    @property
    def is_idle(self):
        return super().is_idle and not self._in_flight

    def step(self):
        """Enqueues a step, and then takes the output of the one before it."""
        self.runtime.begin_step()
        self._step = step = SimpleNamespace(sampled=[], seals=None, audits=None, ids=None, read_flags=None)
        super().step()
        step.event = self.runtime.event()
        if self._in_flight:
            self._take_output(self._in_flight.popleft())
        self._in_flight.append(step)
        if super().is_idle:
            self._take_output(self._in_flight.popleft())
            self.guard.drain()

    def _run_model(self, batch):
        if not batch:
            return
        writes = []
        for sequence, count in batch.items():
            start, sequence.computed = sequence.computed, sequence.computed + count
            writes += zip(
                self._slots(sequence, start), sequence.tokens[start : sequence.computed], strict=True
            )
            self.blocks.cache(sequence.tokens[: sequence.computed], sequence.table)
        self.runtime.enqueue(partial(self._model.write, writes))
        for sequence in batch:
            (frozen := copy(sequence)).table = list(sequence.table)
            self.runtime.enqueue(partial(self.after_forward, frozen))
        sampling = [sequence for sequence in batch if sequence.computed == len(sequence.tokens)]
        self._step.sampled = [(sequence, sequence.table) for sequence in sampling]
        rows = [[sequence.computed, *sequence.table] for sequence in sampling]
        on_nan = {sequence.request_id: self._on_nan(sequence) for sequence in sampling}
        self.runtime.enqueue(partial(self._sample_on_device, self._step, rows, on_nan), is_model=True)

    def _sample_on_device(self, step, rows, on_nan):
        self._forward_guard.before_forward(len(rows), on_nan.get)
        step.ids = self._model.sample(rows, list(on_nan))
        step.read_flags = self._forward_guard.end_step()

    def _compare_recomputed(self, batch):
        super()._compare_recomputed(batch)
        self._step.audits = self.guard.take_audits()

    def _seal(self, sequences):
        if sequences:
            self._step.seals = self.guard.prefilled_async(list(map(self._described, sequences)))
        for sequence in sequences:
            sequence.entries = []

    def _sample(self, sequence):
        is_last = len(sequence.tokens) + 1 - sequence.prompt_length == sequence.max_tokens
        if sequence.computed == len(sequence.tokens) and not is_last:
            sequence.tokens.append(next_token(sequence.tokens))

    def _take_output(self, step):
        """A request that has begun again since has another table, and its token is dropped."""
        step.event.synchronize()
        if step.audits:
            self._act_on(step.audits())
        flagged = {decision.request_id: decision for decision in step.read_flags()} if step.read_flags else {}
        self.late_seals += bool(step.seals and not step.seals.is_ready(GRACE_SECONDS))
        entries = step.seals() if step.seals else {}
        ids = step.ids.tolist() if step.sampled else []
        for (sequence, table), token in zip(step.sampled, ids, strict=True):
            if self._is_running(sequence, table) and sequence.request_id in flagged:
                self._reject(sequence, flagged[sequence.request_id])
            if not self._is_running(sequence, table):
                continue
            if sequence.request_id in entries:
                sequence.entries = [entries[sequence.request_id]]
            self._texts.setdefault(sequence, []).append(token)
            if len(self._texts[sequence]) == sequence.max_tokens:
                sequence.tokens[sequence.prompt_length :] = self._texts.pop(sequence)
                self._finish(sequence)

    def _is_running(self, sequence, table):
        return sequence in self.running and sequence.table is table

    def _restart(self, sequence):
        del sequence.tokens[sequence.prompt_length + len(self._texts.get(sequence, ())) :]
        super()._restart(sequence)

    def _copy(self, sequence):
        return self.runtime.transfer(partial(super()._copy, sequence))


class OverlappedPair(Pair):
    def __init__(self, new_runtime, **settings):
        super().__init__(new_engine=lambda **own: OverlappedEngine(new_runtime(), **own), **settings)

    def end_checks(self):
        """They end when the device has come to them."""
