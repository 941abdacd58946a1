"""A serving engine with no model: a paged pool, a prefix cache, a scheduler step and a transfer.

It is the worked example for adding an engine. Every call of the guard is in a block `with self._boundary`.

The forward pass writes each token's id into the cache, and makes the next token from all that the cache then
holds. So a request's text is right exactly if its blocks were.
"""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from kvguard import Part
from kvguard.integrations.common.envelope import Envelope
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.guard import Completions, NullGuard, create_guard
from kvguard.integrations.common.pools import NULL_BLOCK, CacheGroup, CacheLayer, WorkerPools
from kvguard.integrations.common.prefix_cache import PrefixCacheGuard
from kvguard.integrations.common.request import Request
from kvguard.integrations.common.settings import GuardSettings

BLOCK, LAYERS, HEADS, DIM = 16, 3, 2, 4
TOKENS_A_STEP, TRANSFER_STEPS, LEASE_STEPS = 48, 2, 400
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GARBAGE = 0


def next_token(tokens):
    return 1 + sum(place * token for place, token in enumerate(tokens, 1)) % 499


class BlockPool:
    """Allocates blocks and keeps the prefix cache. It is also the `PrefixCache` that kvguard asks for."""

    def __init__(self, num_blocks):
        self.num_blocks, self.users = num_blocks, [0] * num_blocks
        self.free = dict.fromkeys(range(NULL_BLOCK + 1, num_blocks))  # the least recently used comes first
        self._prefixes, self._blocks = {}, {}

    def key(self, block):
        return self._prefixes.get(block)

    def idle_group(self, block):
        return 0 if block in self._prefixes and not self.users[block] else None

    def evict(self, blocks):
        for block in blocks & self._prefixes.keys():
            del self._blocks[self._prefixes.pop(block)]

    def match(self, tokens):
        """Returns the cached blocks of a prefix. The last token is always computed."""
        blocks = []
        for stop in range(BLOCK, len(tokens), BLOCK):
            if (block := self._blocks.get(tuple(tokens[:stop]))) is None:
                break
            blocks.append(block)
        return blocks

    def cache(self, tokens, table):
        for place, block in enumerate(table[: len(tokens) // BLOCK], 1):
            if block not in self._prefixes and (prefix := tuple(tokens[: place * BLOCK])) not in self._blocks:
                self._prefixes[block], self._blocks[prefix] = prefix, block

    def allocate(self, count, hits=()):
        """Takes the prefix hits, and returns so many new blocks. It returns None if there are too few."""
        new = [block for block in self.free if block not in hits][:count]
        if len(new) < count:
            return None
        self.evict(set(new))
        for block in (*hits, *new):
            self.users[block] += 1
            self.free.pop(block, None)
        return new

    def release(self, table):
        for block in reversed(table):
            self.users[block] -= 1
            if not self.users[block]:
                self.free[block] = None


class Handoff(NamedTuple):
    """A prefill engine answers with this, and the router passes it to a decode engine."""

    source: "Engine"
    table: list
    envelope: object  # plain JSON


@dataclass(eq=False)
class Sequence:
    request_id: str
    tokens: list
    prompt_length: int
    max_tokens: int
    is_for_transfer: bool
    handoff: Handoff | None
    table: list = field(default_factory=list)
    computed: int = 0
    entries: list | None = None  # of its envelope, once it is sealed
    steps_left: int = 0  # of its transfer or its lease
    is_aborted: bool = False


class Engine:
    def __init__(self, num_blocks=64, **settings):
        self.cache = torch.zeros(LAYERS, num_blocks, BLOCK, HEADS, DIM, device=DEVICE)
        self.blocks, self.waiting, self.running = BlockPool(num_blocks), [], []
        self.receiving, self.held = {}, {}  # requests whose blocks a transfer or a check may still touch
        self.outputs, self.handoffs, self.preemptions = {}, {}, 0  # an output of None is an error
        self.after_forward = self.after_transfer = lambda sequence: None  # for tests to damage blocks

        self.settings = GuardSettings(**settings)
        self.settings.refuse_contradictions()
        self._boundary = ErrorBoundary(self.settings, "worker")
        self.guard = NullGuard(self._boundary, self.settings)
        groups = [CacheGroup(BLOCK, self.cache[:, 0].nbytes)]
        self._prefix_cache = PrefixCacheGuard(self.blocks, groups, self.settings)
        with self._boundary:
            parts = (Part(tensor, "block token head dim", "f32") for tensor in self.cache)
            layers = [CacheLayer(f"layers.{index}", 0, part) for index, part in enumerate(parts)]
            self.guard = create_guard(WorkerPools(layers, groups), self.settings, self._boundary)
            self.guard.warmed_up()

    @property
    def is_idle(self):
        return not (self.waiting or self.running or self.receiving or self.held)

    def add(self, request_id, prompt, max_tokens, is_for_transfer=False, handoff=None):
        self.waiting.append(
            Sequence(request_id, list(prompt), len(prompt), max_tokens, is_for_transfer, handoff)
        )

    def abort(self, request_id):
        with self._boundary:
            self.guard.dropped(request_id)
        if request_id in self.receiving:  # a transfer cannot be cancelled
            self.receiving[request_id].is_aborted = True
        for queue in (self.waiting, self.running):
            for sequence in [each for each in queue if each.request_id == request_id]:
                queue.remove(sequence)
                self._free(sequence)

    def step(self):
        to_compute, to_load = [], []
        batch = self._schedule(to_compute, to_load)
        with self._boundary:
            if to_compute or to_load:
                self.guard.allocated({0: to_compute} if to_compute else {}, to_load)
            if batch and (due := self._prefix_cache.next_round()):
                self.guard.sweep(due)
        for sequence, count in batch.items():
            self._forward(sequence, count)
        self._seal(
            [s for s in batch if s.is_for_transfer and s.entries is None and s.computed >= s.prompt_length]
        )
        for sequence in batch:
            self._sample(sequence)
        self._advance_transfers()
        with self._boundary:
            self._prefix_cache.found_bad(self.guard.take_bad_blocks())

    def _schedule(self, to_compute, to_load):
        """Returns how many tokens each request computes, and adds the reallocated blocks to the two lists."""
        while self.waiting and self._admit(self.waiting[0], to_load):
            del self.waiting[0]
        batch, budget = {}, TOKENS_A_STEP
        for sequence in list(self.running):
            count = min(budget, len(sequence.tokens) - sequence.computed)
            while count and sequence in self.running:
                needed = max(0, -(-(sequence.computed + count) // BLOCK) - len(sequence.table))
                if (new := self.blocks.allocate(needed)) is not None:
                    sequence.table += new
                    to_compute += new
                    batch[sequence], budget = count, budget - count
                    break
                self._preempt(self.running[-1])
        return batch

    def _admit(self, sequence, to_load):
        hits = self.blocks.match(sequence.tokens)
        count = -(-len(sequence.tokens) // BLOCK) - len(hits)
        if len(self.blocks.free) - len(hits) < count:
            return False
        new = self.blocks.allocate(count if sequence.handoff else 0, hits)
        sequence.table, sequence.computed = [*hits, *new], len(hits) * BLOCK
        if not sequence.handoff:
            self.running.append(sequence)
            return True
        to_load += new
        self.receiving[sequence.request_id], sequence.steps_left = sequence, TRANSFER_STEPS
        with self._boundary:
            envelope = Envelope.parse(sequence.handoff.envelope, "the envelope")
            self.guard.expected(_described(sequence)._replace(starts=[sequence.computed], envelope=envelope))
        return True

    def _preempt(self, sequence):
        with self._boundary:
            self.guard.dropped(sequence.request_id)
        self.running.remove(sequence)
        self.blocks.release(sequence.table)
        sequence.table, sequence.computed, sequence.entries = [], 0, None
        self.waiting.insert(0, sequence)
        self.preemptions += 1

    def _forward(self, sequence, count):
        start, sequence.computed = sequence.computed, sequence.computed + count
        slots = [
            sequence.table[token // BLOCK] * BLOCK + token % BLOCK
            for token in range(start, sequence.computed)
        ]
        values = torch.tensor(sequence.tokens[start : sequence.computed], dtype=torch.float32, device=DEVICE)
        self.cache.flatten(1, 2)[:, slots] = values[:, None, None]
        self.after_forward(sequence)
        self.blocks.cache(sequence.tokens[: sequence.computed], sequence.table)

    def _seal(self, sequences):
        entries = {}
        with self._boundary:
            entries = self.guard.prefilled(list(map(_described, sequences))) if sequences else {}
        for each in sequences:
            each.entries = [entries[each.request_id]] if each.request_id in entries else []

    def _sample(self, sequence):
        if sequence.computed < len(sequence.tokens):
            return
        # As in attention, the slots past the last token are multiplied by zero.
        values = self.cache[:, sequence.table].mean((0, 3, 4)).flatten()
        values = values[: sequence.computed] + (0 * values[sequence.computed :]).sum()
        sequence.tokens.append(next_token(values.long().tolist()) if values.isfinite().all() else GARBAGE)
        if len(sequence.tokens) - sequence.prompt_length < sequence.max_tokens:
            return
        self.running.remove(sequence)
        if not sequence.is_for_transfer:
            self.outputs[sequence.request_id] = sequence.tokens[sequence.prompt_length :]
            return self._free(sequence)
        self.held[sequence.request_id], sequence.steps_left = sequence, LEASE_STEPS
        envelope = {"seals": sequence.entries, "lease_ends": time.time() + LEASE_STEPS}
        self.handoffs[sequence.request_id] = Handoff(self, sequence.table, envelope)
        with self._boundary:
            self.guard.held(sequence.request_id, [sequence.table])

    def _advance_transfers(self):
        """A request goes on at once unless the guard defers it, so a failure of kvguard's holds none back."""
        sent, received = set(), {}
        for request_id, sequence in self.held.items():
            sequence.steps_left -= 1
            if not sequence.steps_left:
                sent.add(request_id)
        for request_id, sequence in self.receiving.items():
            sequence.steps_left -= 1
            if not sequence.steps_left:
                received[request_id] = not self._copy(sequence)
        done = Completions(set(), {})
        with self._boundary:
            sent -= set(filter(self.guard.sent, sent))
            received = {
                each: failed for each, failed in received.items() if not self.guard.received(each, failed)
            }
            done = self.guard.poll()
        for request_id in sent | done.sent:
            self._free(self.held.pop(request_id))
        for request_id, is_rejected in (received | done.received).items():
            self._resume(self.receiving.pop(request_id), is_rejected)

    def _copy(self, sequence):
        """Returns False if the source no longer holds the request."""
        (source, table, _), first = sequence.handoff, sequence.computed // BLOCK
        if not (held := source.held.get(sequence.request_id)) or held.steps_left <= 0:
            return False
        self.cache[:, sequence.table[first:]] = source.cache[:, table[first : len(sequence.table)]]
        held.steps_left = 1
        self.after_transfer(sequence)
        return True

    def _resume(self, sequence, is_rejected):
        sequence.handoff = None
        if sequence.is_aborted:
            self._free(sequence)
        elif is_rejected and self.settings.rejection != "recompute":
            self.outputs[sequence.request_id] = None
            self._free(sequence)
        elif is_rejected:
            self.blocks.release(sequence.table)
            sequence.table = []
            self.waiting.insert(0, sequence)
        else:
            sequence.computed = sequence.prompt_length - 1
            self.running.append(sequence)

    def _free(self, sequence):
        with self._boundary:
            self.guard.released(sequence.request_id, [sequence.table])
        self.blocks.release(sequence.table)


def _described(sequence):
    prompt = sequence.tokens[: sequence.prompt_length]
    return Request(sequence.request_id, [list(sequence.table)], len(prompt), prompt)
