"""A decode worker that audits what other workers of the same model have computed."""

from contextlib import nullcontext

from benchmarks.campaigns.audit.engine import BLOCK, Cache, Setup
from kvguard import Auditor, Identity
from kvguard.agents.audit.tolerance import MIN_OWN_AUDITS
from kvguard.testing import (
    Faults,
    changed_weights,
    lost_shards,
    other_rope_theta,
    shifted_positions,
)

MAX_BLOCKS = 128  # of a prompt
ATTENTION = "q_proj", "k_proj", "v_proj", "o_proj"
# Each is given the engine and a layer.
COMPUTING_FAULTS = {
    "another rope_theta": lambda own, _: other_rope_theta(own.network.rotary_emb.inv_freq),
    "positions off by a block": lambda own, _: shifted_positions(own.network.rotary_emb, BLOCK),
    "rank-8 change of 5%": lambda own, seed: changed_weights(own.weights(*ATTENTION), 0.05, seed=seed),
    "rank-8 change of 2%": lambda own, seed: changed_weights(own.weights(*ATTENTION), 0.02, seed=seed),
    "rank-8 change of 1%": lambda own, seed: changed_weights(own.weights(*ATTENTION), 0.01, seed=seed),
    "an eighth of one MLP lost": lambda own, layer: lost_shards(own.weights("down_proj", layer=layer)),
    "a dropped all-reduce": lambda own, layer: lost_shards(own.weights("o_proj", layer=layer), 1, 2),
}
CACHE_FAULTS = "a doubled KV scale", "fnuz read as fn", "a stale block table", "other content in a block"


class Worker:
    """Its cache has the audited request, a copy of that, another request, and blocks to compute into."""

    def __init__(self, engine, dtype, random, draw_prompt):
        self._engine, self._random, self._draw_prompt = engine, random, draw_prompt
        self._setup, self._cache = Setup.drawn(random), Cache(engine.config, dtype, 4 * MAX_BLOCKS)
        blocks = random.sample(range(4 * MAX_BLOCKS), 4 * MAX_BLOCKS)
        self._table, self._cached, self._other, self._scratch = (blocks[first::4] for first in range(4))
        ranks = min(self._setup.tp, heads := engine.config.num_key_value_heads)
        ranks = heads if heads % ranks else ranks
        pool = self._cache.pool(random.randrange(ranks), ranks)
        self._auditor = Auditor(pool, quantized=engine.is_quantised, collector="")

    def audit_itself(self):
        """Returns the verdicts of as many audits as it needs to learn its tolerance. Call it first."""
        verdicts, useful = [], 0
        while useful < MIN_OWN_AUDITS:
            self._other_ids = ids = self._draw_prompt(12 * BLOCK)
            # Its own blocks come of other kernels and batch shapes, such as those of decode steps.
            setup = self._setup._replace(chunk=self._random.choice([40, 100]), fused=not self._setup.fused)
            self._engine.prefill(ids, self._cache, self._other, setup)
            spans = blocks_of(ids)
            verdicts += (new := self._audit(ids, spans, self._other, self._other, own=True))
            varied = (len(set(ids[span.start : span.stop])) > BLOCK // 2 for span in spans)
            useful += sum(
                is_varied and each.difference > 0 for is_varied, each in zip(varied, new, strict=True)
            )
        return verdicts

    def unlike_prompt(self, length):
        """Draws one whose KV would be wrong in the other request's place."""
        while True:
            ids = self._draw_prompt(length)
            pairs = [
                zip(ids[own.start : own.stop], self._other_ids[own.start :], strict=False)
                for own in blocks_of(ids)
            ]
            is_unlike = all(sum(one != other for one, other in each) >= BLOCK // 2 for each in pairs)
            if is_unlike:
                return ids

    def receive(self, ids, setup, fault=None):
        """Returns the blocks that the fault has damaged, as spans of tokens."""
        engine, cache, table, spans = self._engine, self._cache, self._table, blocks_of(ids)[1:]
        faults = Faults(cache.pool(), table, len(ids), seed=self._random.getrandbits(32))
        if fault == "a stale block table":
            engine.prefill(ids[:BLOCK], cache, table, setup)
            engine.compute(ids, spans, cache, self._other, table, setup)
            return spans
        layer = self._random.randrange(len(engine.layers) - 1)  # the last one's output reaches no KV
        with COMPUTING_FAULTS[fault](engine, layer) if fault in COMPUTING_FAULTS else nullcontext():
            engine.prefill(ids, cache, table, setup)
        if fault == "a doubled KV scale":
            faults.doubled_scale()
        elif fault == "fnuz read as fn":
            faults.fnuz_read_as_fn()
        elif fault == "other content in a block":
            for span in spans:
                Faults(cache.pool(), table, span.stop, start_token=span.start).other_content(self._other)
        return spans

    def cache_prefix(self, ids, setup):
        """Gets a copy of the prompt from a third worker, as it does of a system prompt that many share."""
        self._engine.prefill(ids, self._cache, self._cached, setup)

    def audit(self, ids, spans, sender, over_cached=False):
        prefix = self._cached if over_cached else self._table
        return self._audit(ids, spans, self._table, prefix, sender=Identity(worker=sender))

    def _audit(self, ids, spans, table, prefix, **source):
        saved = [
            self._auditor.save("r", table, span.stop, start_token=span.start, token_ids=ids, **source)
            for span in spans
        ]
        if spans:
            self._engine.compute(ids, spans, self._cache, prefix, self._scratch, self._setup)
        return [self._auditor.compare(each, self._scratch) for each in saved]


def blocks_of(ids):
    return [range(start, start + BLOCK) for start in range(0, len(ids) - BLOCK + 1, BLOCK)]


def single(tokens):
    return [range(token, token + 1) for token in tokens]
