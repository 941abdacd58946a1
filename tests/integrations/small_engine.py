"""A serving engine with no model: a paged pool, a prefix cache, a scheduler step, a transfer and a store.

It is the worked example for adding an engine. Every call of the guard is in a block `with self._boundary`.

The forward pass writes each token's id into the cache, and makes the next token from all that the cache then
holds. So a request's text is right exactly if its blocks were.
"""

import random
import time
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

import torch

from kvguard import Part
from kvguard.integrations.common.cache_spec import NULL_BLOCK, CacheGroup, CacheLayer
from kvguard.integrations.common.controls import ControlFile
from kvguard.integrations.common.envelope import Envelope
from kvguard.integrations.common.error_boundary import ErrorBoundary
from kvguard.integrations.common.guard import Completions, NullGuard
from kvguard.integrations.common.pools import WorkerPools
from kvguard.integrations.common.prefix_cache import PrefixCacheGuard
from kvguard.integrations.common.request import Audit, Decision, Filled, Request
from kvguard.integrations.common.settings import GuardSettings
from kvguard.integrations.common.start import create_guard
from kvguard.integrations.common.stores import BadEntries, StorePlan

BLOCK, LAYERS, HEADS, DIM = 16, 3, 2, 4
TOKENS_A_STEP, TRANSFER_STEPS, LEASE_STEPS = 48, 2, 400
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GARBAGE = 0


def next_token(tokens):
    return 1 + sum(place * token for place, token in enumerate(tokens, 1)) % 499


def content_keys(tokens):
    """Names each full block by all the tokens up to its end."""
    return [hash(tuple(tokens[:stop])) % 2**64 for stop in range(BLOCK, len(tokens) + 1, BLOCK)]


class BlockPool:
    """Allocates blocks and keeps the prefix cache. It is also the `PrefixCache` that kvguard asks for."""

    def __init__(self, num_blocks):
        self.num_blocks, self.users = num_blocks, [0] * num_blocks
        self.free = dict.fromkeys(range(NULL_BLOCK + 1, num_blocks))  # the least recently used comes first
        self._prefixes, self._blocks = {}, {}

    def key(self, block):
        return self._prefixes.get(block)

    def keys(self, blocks):
        return list(map(self.key, blocks))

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
    draw: float = field(default_factory=random.random)
    hit: int = 0  # tokens of its prefix hit
    loaded: int = 0  # tokens that it has once the store's have come
    skips_store: bool = False
    ready_in: int | None = None  # the step in which its blocks came
    digested: int | None = None  # blocks, from its first step on
    is_spoiled: bool = False
    is_last_try: bool = False  # it has been computed again for NaN
    compare_at: int = 0  # the tokens after which a doubt about it is settled
    doubted_keys: tuple = ()
    is_audited: bool = False  # this step computes its last token again, in place


class Engine:
    device = DEVICE

    def __init__(self, num_blocks=64, store=None, entries=None, **settings):
        """`store` describes a store, and `entries` are its blocks by content key. Engines may share those."""
        self.store, self.entries, self._bad_entries = store, {} if entries is None else entries, BadEntries()
        self.cache = torch.zeros(LAYERS, num_blocks, BLOCK, HEADS, DIM, device=self.device)
        self.blocks, self.waiting, self.running = BlockPool(num_blocks), [], []
        self.receiving, self.held = {}, {}  # requests whose blocks a transfer or a check may still touch
        self.outputs, self.handoffs, self.preemptions = {}, {}, 0  # an output of None is an error
        self.errors, self.restarts = {}, 0  # that a decision has caused
        self.keys = {}  # that say which weights it has
        self.after_forward = self.after_transfer = lambda sequence: None  # for tests to damage blocks

        self.settings = GuardSettings(**settings)
        self._boundary = ErrorBoundary(self.settings, "worker")
        self.guard = NullGuard(self._boundary, self.settings)
        groups = [CacheGroup(BLOCK, self.cache[:, 0].nbytes)]
        self._prefix_cache = PrefixCacheGuard(self.blocks, groups, self.settings, self._boundary.reporter)
        self._controls = self.settings.controls
        self.control_file = ControlFile(self.settings.control_file, self._controls, self._boundary.reporter)
        with self._boundary:
            parts = (Part(tensor, "block token head dim", "f32") for tensor in self.cache)
            layers = [CacheLayer(f"layers.{index}", 0, part) for index, part in enumerate(parts)]
            stores = StorePlan([store] if store else [], self.settings.store_digest_dir)
            self.guard = create_guard(WorkerPools(layers, groups), self.settings, self._boundary, stores)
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
        with self._boundary:
            self.guard.advance()
            self._prefix_cache.next_step()
            if self.control_file.current is not self._controls:
                self._controls = self.control_file.current
                self._prefix_cache.set_controls(self._controls)
                self.guard.set_controls(self._controls)
        to_compute, to_load, fills = [], [], []
        batch = self._schedule(to_compute, to_load)
        with self._boundary:
            if to_compute or to_load:
                self.guard.allocated({0: to_compute} if to_compute else {}, to_load)
        with self._boundary:
            beginning = [each for each in batch if each.digested is None]
            fills = list(filter(None, map(self._fill, batch, batch.values())))
            for sequence in beginning:
                self._check_before_first_use(sequence)
            if batch and (due := self._prefix_cache.next_round()):
                self.guard.sweep(due)
        self._run_model(batch)
        with self._boundary:
            self._compare_recomputed(batch)
        decided = self._act_on_decisions()
        batch = [each for each in batch if each in self.running]
        self._seal(
            [s for s in batch if s.is_for_transfer and s.entries is None and s.computed >= s.prompt_length]
        )
        with self._boundary:
            self.guard.filled([each for each in fills if each.request_id not in decided])
        for sequence in batch:
            self._sample(sequence)
        self._advance_transfers()
        with self._boundary:
            if self.is_idle:
                self.guard.drain()
            self._prefix_cache.found_bad(self.guard.take_bad_blocks())
            self.guard.take_outcomes()
            self._prefix_cache.outcomes.clear()

    def _fill(self, sequence, count):
        """The guard has the digests of a store's blocks already, but for one that is written again."""
        first = min(max(sequence.hit, sequence.loaded), sequence.computed) // BLOCK
        first, sequence.digested = sequence.digested or first, (sequence.computed + count) // BLOCK
        if sequence.is_spoiled or not (blocks := sequence.table[first : sequence.digested]):
            return None
        self._prefix_cache.filled(blocks)
        keys = content_keys(sequence.tokens)[first : sequence.digested] if self.store else ()
        received = 0 if sequence.ready_in is None else max(sequence.computed // BLOCK - first, 0)
        on_nan = self._on_nan(sequence)
        return Filled(sequence.request_id, 0, blocks, keys, self.keys, True, on_nan, first, received)

    def _on_nan(self, sequence):
        """The decode engine rejects a transfer that has NaN, and computes the prompt itself."""
        action = self._controls.actions.on_corrupt
        if action != "recompute":
            return action
        return "continue" if sequence.is_for_transfer else "fail" if sequence.is_last_try else action

    def _compare_recomputed(self, batch):
        for sequence in batch:
            if sequence.is_audited:
                sequence.is_audited = False
                self.guard.recomputed(sequence.request_id, None)
            elif 0 < sequence.compare_at <= sequence.computed:
                sequence.compare_at = 0
                self.guard.recomputed(sequence.request_id, [sequence.table])

    def _check_before_first_use(self, sequence):
        if sequence.ready_in is not None and not sequence.loaded and self.settings.audit:
            name, stop, sequence.is_audited = sequence.request_id, sequence.prompt_length, True
            self.guard.save_for_audit(Audit(name, name, [sequence.table], [stop - 1], stop, "transfer"))
        if sequence.ready_in is not None:
            self.guard.first_use(sequence.request_id, self._prefix_cache.step > sequence.ready_in + 1)
        self._prefix_cache.filled(sequence.table[sequence.hit // BLOCK : sequence.loaded // BLOCK])
        rewritten, hits = [], {0: sequence.table[: sequence.hit // BLOCK]}
        hit = self._prefix_cache.hit(sequence.request_id, hits, sequence.draw, rewritten)
        self.guard.rewritten(rewritten)
        if hit:
            self.guard.prefix_hit(hit)

    def _act_on_decisions(self):
        """Stops each rejected request, and those that share its bad blocks. Returns all their ids."""
        decisions = []
        with self._boundary:
            decisions = self.guard.decisions()
        return self._act_on(decisions)

    def _act_on(self, decisions):
        decided = set()
        for decision in decisions:
            if decision.cause == "sender":
                self._prefix_cache.evict(set(range(self.blocks.num_blocks)))
                continue
            for each in [*self.running, *self.receiving.values()]:
                shares = each in self.running and not set(decision.bad_blocks).isdisjoint(each.table)
                if each.request_id == decision.request_id and decision.cause == "verdict":
                    self._bad_entries.add(each.doubted_keys)
                elif each.request_id == decision.request_id or shares:
                    decided.add(each.request_id)
                    self._reject(each, decision)
        return decided

    def _reject(self, sequence, decision):
        _, action, message, bad, cause, compare_at = decision
        if cause == "nan" and (
            not self._controls.enforces or (sequence.is_last_try and action == "recompute")
        ):
            return
        first = next((place for place, block in enumerate(sequence.table) if block in bad), 0)
        sequence.is_spoiled = True
        if action == "continue":
            return self._prefix_cache.found_bad(set(sequence.table[first:]))
        self._prefix_cache.evict(set(sequence.table[first:]))
        sequence.is_last_try |= cause == "nan"
        sequence.draw, sequence.compare_at = 0, compare_at
        if cause in ("corrupt", "nan"):
            with self._boundary:
                self.guard.rejected(sequence.table)
        if sequence.loaded:
            by_block = zip(sequence.table, content_keys(sequence.tokens), strict=False)
            sequence.doubted_keys = tuple(key for block, key in by_block if block in bad)
            self._bad_entries.add(sequence.doubted_keys if cause == "corrupt" else ())
        sequence.skips_store = True
        if sequence in self.running:
            self.running.remove(sequence)
        self.receiving.pop(sequence.request_id, None)
        if action == "recompute" and not sequence.is_aborted:
            self.restarts += 1
            return self._restart(sequence)
        if not sequence.is_aborted:
            self.outputs[sequence.request_id], self.errors[sequence.request_id] = None, message
        with self._boundary:
            self.guard.dropped(sequence.request_id)
        self._free(sequence)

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
        stored = self._match_in_store(sequence, len(hits))
        new = self.blocks.allocate(count if sequence.handoff else stored, hits)
        sequence.table, sequence.computed = [*hits, *new], len(hits) * BLOCK
        sequence.hit, sequence.loaded = sequence.computed, len(sequence.table) * BLOCK if stored else 0
        if not (sequence.handoff or stored):
            self.running.append(sequence)
            return True
        to_load += new
        self.receiving[sequence.request_id], sequence.steps_left = sequence, TRANSFER_STEPS
        with self._boundary:
            expected = self._described(sequence)._replace(starts=[sequence.computed])
            if stored:
                keys = [content_keys(sequence.tokens)]
                expected = expected._replace(num_tokens=sequence.loaded, store=self.store, content_keys=keys)
            else:
                expected = expected._replace(
                    envelope=Envelope.parse(sequence.handoff.envelope, "the envelope"),
                    is_envelope_clients=True,
                )
            self.guard.expected(expected)
        return True

    def _match_in_store(self, sequence, first):
        """Returns how many blocks the store has after the prefix hit. A bad one makes it a miss."""
        if sequence.handoff or sequence.skips_store or not self.store:
            return 0
        keys = list(takewhile(self.entries.__contains__, content_keys(sequence.tokens[:-1])[first:]))
        return 0 if self._bad_entries and self._bad_entries.has_any(keys) else len(keys)

    def _preempt(self, sequence):
        self.running.remove(sequence)
        self._restart(sequence)
        self.preemptions += 1

    def _restart(self, sequence):
        with self._boundary:
            self.guard.dropped(sequence.request_id)
        self.blocks.release(sequence.table)
        sequence.table, sequence.computed, sequence.is_spoiled = [], 0, False
        sequence.entries = sequence.handoff = sequence.digested = sequence.ready_in = None
        self.waiting.insert(0, sequence)

    def _run_model(self, batch):
        for sequence, count in batch.items():
            self._forward(sequence, count)

    def _slots(self, sequence, start):
        tokens = range(start, sequence.computed)
        return [sequence.table[token // BLOCK] * BLOCK + token % BLOCK for token in tokens]

    def _forward(self, sequence, count):
        start, sequence.computed = sequence.computed, sequence.computed + count
        values = torch.tensor(sequence.tokens[start : sequence.computed], dtype=torch.float32, device=DEVICE)
        self.cache.flatten(1, 2)[:, self._slots(sequence, start)] = values[:, None, None]
        self.after_forward(sequence)
        self.blocks.cache(tokens := sequence.tokens[: sequence.computed], sequence.table)
        for key, block in zip(content_keys(tokens) if self.store else (), sequence.table, strict=False):
            self.entries.setdefault(key, self.cache[:, block].clone())

    def _seal(self, sequences):
        entries = {}
        with self._boundary:
            entries = self.guard.prefilled(list(map(self._described, sequences))) if sequences else {}
        for each in sequences:
            each.entries = [entries[each.request_id]] if each.request_id in entries else []

    def _sample(self, sequence):
        if sequence.computed < len(sequence.tokens):
            return
        # As in attention, the slots past the last token are multiplied by zero.
        values = self.cache[:, sequence.table].mean((0, 3, 4)).flatten()
        values = values[: sequence.computed] + (0 * values[sequence.computed :]).sum()
        if not values.isfinite().all() and self._controls.enforces and self.settings.logits_guard:
            # This stands for the `ForwardGuard`, which needs a model.
            self._reject(sequence, Decision.nan(sequence.request_id, self._on_nan(sequence)))
            if sequence not in self.running:
                return
        sequence.tokens.append(next_token(values.long().tolist()) if values.isfinite().all() else GARBAGE)
        if len(sequence.tokens) - sequence.prompt_length == sequence.max_tokens:
            self._finish(sequence)

    def _finish(self, sequence):
        self.running.remove(sequence)
        if not sequence.is_for_transfer:
            self.outputs[sequence.request_id] = sequence.tokens[sequence.prompt_length :]
            return self._free(sequence)
        self.held[sequence.request_id], sequence.steps_left = sequence, LEASE_STEPS
        envelope = {"seals": sequence.entries, "lease_ends": time.time() + LEASE_STEPS, "draw": sequence.draw}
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
        done = Completions(set(), set())
        with self._boundary:
            sent -= set(filter(self.guard.sent, sent))
            received = {
                each: failed for each, failed in received.items() if not self.guard.received(each, failed)
            }
            done = self.guard.poll()
        for request_id in sent | done.sent:
            self._free(self.held.pop(request_id))
        self._act_on_decisions()
        for request_id in (*received, *sorted(done.received)):
            if sequence := self.receiving.pop(request_id, None):
                self._resume(sequence, received.get(request_id, False))

    def _copy(self, sequence):
        """Returns False if the source no longer holds the request."""
        first = sequence.computed // BLOCK
        if sequence.loaded:
            for key, block in zip(
                content_keys(sequence.tokens)[first:], sequence.table[first:], strict=False
            ):
                self.cache[:, block] = self.entries[key]
            return True
        source, table, _ = sequence.handoff
        if not (held := source.held.get(sequence.request_id)) or held.steps_left <= 0:
            return False
        self.cache[:, sequence.table[first:]] = source.cache[:, table[first : len(sequence.table)]]
        held.steps_left = 1
        self.after_transfer(sequence)
        return True

    def _resume(self, sequence, has_failed):
        if sequence.is_aborted:
            self._free(sequence)
        elif has_failed:
            self._restart(sequence)
        else:
            sequence.computed, sequence.handoff = sequence.loaded or sequence.prompt_length - 1, None
            sequence.ready_in = self._prefix_cache.step
            self.running.append(sequence)

    def _free(self, sequence):
        self.blocks.release(sequence.table)

    def _described(self, sequence):
        prompt = sequence.tokens[: sequence.prompt_length]
        return Request(
            sequence.request_id, [list(sequence.table)], len(prompt), prompt, self.keys, sequence.draw
        )
