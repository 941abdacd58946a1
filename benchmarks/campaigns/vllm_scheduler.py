"""Healthy requests must break no rule of ownership on vLLM's own schedulers: `make campaign-schedulers`.

There is no model. Tokens, accepted drafts and a store's loads are drawn at random. The cache is small, so
requests are preempted and blocks are evicted all the time.
"""

import copy
import logging
import random
import subprocess
import sys
from collections import Counter, deque
from inspect import signature
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from kvguard.events import Identity
from tests.counts import Counts
from tests.models import eagle_head, saved
from tests.vllm.install import USUAL
from tests.vllm.servers import use_in_this_process

use_in_this_process(USUAL)

from vllm import SamplingParams  # noqa: E402
from vllm.config import KVTransferConfig  # noqa: E402
from vllm.distributed.kv_transfer.kv_connector.v1 import base  # noqa: E402
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput  # noqa: E402
from vllm.v1.request import Request, RequestStatus  # noqa: E402

from kvguard.integrations.common.settings import GuardSettings  # noqa: E402
from kvguard.integrations.vllm.scheduler_hooks import SchedulerHooks  # noqa: E402
from tests.vllm import rig  # noqa: E402

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
STATE = {"dtype": "bfloat16", "enable_prefix_caching": True, "max_model_len": 4096}
CACHES = {
    "full attention": ("plain", {}),
    "drafts": ("plain", {"speculative_config": NGRAM}),
    "EAGLE": ("plain", {"speculative_config": {"method": "eagle", "num_speculative_tokens": 2}}),
    "windows": ("sliding", {}),
    "three windows to one": ("sliding", {"max_num_batched_tokens": 64}),
    "chunked attention": ("chunked", {"dtype": "bfloat16"}),
    "recurrent state": ("delta_net", STATE),
    "states' checkpoints": ("delta_net", STATE | {"max_num_batched_tokens": 4096}),
    "partial blocks": ("delta_net", STATE | {"prefix_match_unit": 32, "max_num_batched_tokens": 1024}),
    "state and drafts": ("delta_net", STATE | {"speculative_config": NGRAM}),
}
BLOCKS = {"plain": 20, "chunked": 64, "sliding": 44}  # little more than the longest request needs
THREE_TO_ONE = ["full_attention", *["sliding_attention"] * 3]
AT_ONCE = 12


class RandomStore(base.KVConnectorBase_V1, base.SupportsHMA):
    """Has only the scheduler's side. It claims some whole blocks of a third of the requests."""

    source = random.Random(0)

    def __init__(self, config, role, kv_cache_config):
        super().__init__(config, role, kv_cache_config)
        self._block = max(group.block_size for group in kv_cache_config.kv_cache_groups)
        self._is_async = False
        self.loading = []

    def get_num_new_matched_tokens(self, request, hit):
        stop = self.source.randrange(request.num_tokens) // self._block * self._block
        tokens = max(stop - hit, 0) if self.source.random() < 1 / 3 and not hit % self._block else 0
        self._is_async = bool(tokens) and self.source.random() < 0.7
        return tokens, self._is_async

    def update_state_after_alloc(self, request, blocks, tokens):
        if tokens and self._is_async:
            self.loading.append(request.request_id)

    def build_connector_meta(self, step):
        return base.KVConnectorMetadata()

    def request_finished_all_groups(self, request, blocks):
        return False, None

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = None


class Engine:
    def __init__(self, template, source, is_async, has_store, policy):
        config = copy.copy(template.vllm_config)
        config.scheduler_config = copy.copy(config.scheduler_config)
        config.scheduler_config.async_scheduling = is_async
        config.scheduler_config.policy = policy
        if has_store:
            named = {"kv_connector": "RandomStore", "kv_connector_module_path": "__main__"}
            config.kv_transfer_config = KVTransferConfig(kv_role="kv_both", **named)
        own = template.scheduler
        self.block = own.block_size
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            config,
            own.kv_cache_config,
            template.structured_output_manager,
            block_size=own.block_size,
            hash_block_size=own.kv_cache_manager.block_pool.hash_block_size,
        )
        SchedulerHooks(self.scheduler, GuardSettings())
        self._hasher = template.request_block_hasher
        self._drafts = 0 if is_async else config.num_speculative_tokens
        self._source = source
        self._depth = 1 + is_async
        self._in_flight = deque()
        self.finished = []
        self.preemptions = 0

    def add(self, name, prompt, max_tokens, **options):
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
        self.scheduler.add_request(
            Request(name, prompt, sampling, None, block_hasher=self._hasher, **options)
        )

    def step(self):
        step = self.scheduler.schedule()
        self.preemptions += len(step.preempted_req_ids or ())
        self._in_flight.append((step, self._output(step)))
        if len(self._in_flight) == self._depth:
            requests = dict(self.scheduler.requests)
            self.scheduler.update_from_output(*self._in_flight.popleft())
            self.finished += (own for name, own in requests.items() if name not in self.scheduler.requests)
        if self._drafts:
            names = list(step.num_scheduled_tokens)
            drafts = [[7] * self._source.randint(0, self._drafts) for _ in names]
            self.scheduler.update_draft_token_ids(DraftTokenIds(names, drafts))

    def _output(self, step):
        names, sampled, source = list(step.num_scheduled_tokens), [], self._source
        for name in names:
            accepted = source.randint(0, len(step.scheduled_spec_decode_tokens.get(name, ())))
            is_prefill = self.scheduler.requests[name].is_prefill_chunk
            sampled.append([] if is_prefill else [7] * accepted + [source.choice((7, 8))])
        arrived = set()
        if store := self.scheduler.connector:
            arrived = {name for name in store.loading if source.random() < 0.4}
            store.loading = [name for name in store.loading if name not in arrived]
        own = {"req_ids": names, "sampled_token_ids": sampled}
        if "req_id_to_index" in signature(ModelRunnerOutput).parameters:
            own["req_id_to_index"] = {name: index for index, name in enumerate(names)}
        return ModelRunnerOutput(
            **own, kv_connector_output=store and KVConnectorOutput(finished_recving=arrived)
        )


def churn(engine, names, source):
    """A prompt begins with a common stem, or goes on from an answer. It also aborts, and resets the cache."""
    block, scheduler = engine.block, engine.scheduler
    stems = [(source.choices(range(3, 500), k=4 * block), None) for _ in range(10)]
    left = iter(names)
    while True:
        while len(scheduler.requests) < AT_ONCE and (name := next(left, None)):
            stem, salt = source.choice(stems)
            length = source.choice((len(stem), source.randint(1, len(stem)), block, 2 * block))
            prompt = stem[:length] + source.choices(range(3, 500), k=source.choice((0, 0, 1, 20)))
            salt = salt if source.random() < 0.9 else source.choice(("a", "b"))
            engine.add(
                name, prompt, source.choice((1, 2, 6, 70)), cache_salt=salt, priority=source.randrange(3)
            )
        if not scheduler.requests:
            return
        engine.step()
        while engine.finished:
            if (done := engine.finished.pop()).num_tokens < 6 * block and source.random() < 0.2:
                stems[source.randrange(len(stems))] = list(done.all_token_ids), done.cache_salt
        if source.random() < 0.05 and (live := [name for name in scheduler.requests if name.isdigit()]):
            scheduler.finish_requests(source.choice(live), RequestStatus.FINISHED_ABORTED)
        if source.random() < 0.002 and not scheduler.connector:
            scheduler.reset_prefix_cache(reset_running_requests=True)


def run(cache, num_requests):
    kind, options = CACHES[cache]
    counts, source, names, totals = (
        Counts("", Identity(), None),
        random.Random(0),
        map(str, count()),
        Counter(),
    )
    with (
        TemporaryDirectory() as folder,
        patch("kvguard.agents.reporter.publisher_for", return_value=counts),
        patch("kvguard.agents.reporter.collector_endpoints", return_value=["unused"]),
    ):
        if cache == "EAGLE":
            options["speculative_config"]["model"] = eagle_head(Path(folder, "draft"))
        sizes = {"layer_types": THREE_TO_ONE} if cache == "three windows to one" else {}
        template = rig.template_of(saved(kind, Path(folder), **sizes), BLOCKS.get(kind, 36), **options)
        can_overlap = options.get("speculative_config") != NGRAM
        modes = [
            (is_async, has_store, policy)
            for is_async in (False, True)[: 1 + can_overlap]
            for has_store in (False, True)
            for policy in ("fcfs", "priority")
        ]
        for mode in modes:
            engine = Engine(template, source, *mode)
            churn(engine, [next(names) for _ in range(-(-num_requests // len(modes)))], source)
            totals["preemptions"] += engine.preemptions
    checks, errors = counts.by("checks", "ownership"), sum(counts.by("hook_errors").values())
    cells = (
        next(names),
        totals["preemptions"],
        *(checks.get(status, 0) for status in ("ok", "unverified", "corrupt")),
    )
    print(f"| {cache} | {' | '.join(f'{int(cell):,}' for cell in (*cells, errors))} |", flush=True)
    for incident in counts.incidents()[-5:]:
        print(incident.request_id, incident.detail)
    return bool(counts.incidents() or errors)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    total, *chosen = sys.argv[1:]
    if chosen:
        sys.exit(run(chosen[0], int(total)))
    print("| Cache | Requests | Preemptions | Hits that are ok | unverified | corrupt | Our own errors |")
    print("|---" * 7 + "|", flush=True)
    # A process can hold only one real engine.
    command = sys.executable, "-m", __spec__.name, str(int(total) // len(CACHES))
    sys.exit(any([subprocess.call([*command, cache]) for cache in CACHES]))  # noqa: C419, since each must run
