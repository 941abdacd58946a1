"""Healthy requests must raise no alarm in SGLang servers with small caches: `make campaign-schedulers`."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.models import save_tokenizer, saved, story
from tests.servers import collector_at, samples
from tests.sglang.servers import CONFIGS, Plan, http, servers
from tests.sglang.test_hicache import HICACHE
from tests.sglang.test_modes import STATE
from tests.sglang.test_states import CHECKPOINTS, HOST_TIER

SMALL = "--max-total-tokens 2048 --max-running-requests 32 --chunked-prefill-size 256"
HYBRID = f"{CHECKPOINTS} --max-mamba-cache-size 128"
CACHES = {
    "pages of one token": ("plain", ""),
    "pages of 16 tokens, and mixed batches": ("plain", "--page-size 16 --enable-mixed-chunk"),
    "a host tier": ("plain", f"--page-size 16 {HICACHE}"),
    "windows": ("sliding", "--page-size 16"),
    "states, with no overlap": ("short_conv", STATE),
    "states": ("short_conv", f"{HYBRID} --enable-mixed-chunk"),
    "states, and a host tier": ("short_conv", f"{HYBRID} {HOST_TIER}"),
}
TWO_LAYERS = {"short_conv": {"layer_types": ["conv", "full_attention"]}}
AT_ONCE, IN_A_CALL = 3, 16


def churn(server, count, source):
    """A prompt begins with a common stem, or goes on from an answer. It also aborts, and resets the cache."""
    stems = [source.choices(range(4, 500), k=140) for _ in range(10)]

    def call(number):
        prompts, lengths = [], source.choices((1, 2, 4, 24), (8, 4, 2, 1), k=IN_A_CALL)
        for stem in source.choices(stems, k=IN_A_CALL):
            length = source.choice((len(stem), source.randint(1, len(stem)), 16, 64))
            prompts.append(stem[:length] + source.choices(range(4, 500), k=source.choice((0, 0, 1, 20))))
        body = {
            "input_ids": prompts,
            "rid": [f"{number}-{index}-" for index in range(IN_A_CALL)],
            "sampling_params": [
                {"max_new_tokens": each, "temperature": 0, "ignore_eos": True} for each in lengths
            ],
            "extra_key": source.choice(("", "", "", "a")),
        }
        if source.random() < 0.3:  # one of a call that is running
            http.post(
                f"{server.url}/abort_request", json={"rid": f"{number - 1}-{source.randrange(IN_A_CALL)}-"}
            )
        answers = http.post(f"{server.url}/generate", json=body).raise_for_status().json()
        if len(longer := prompts[0] + answers[0].get("output_ids", [])) < 200:
            stems[source.randrange(len(stems))] = longer

    calls = range(-(-count // IN_A_CALL))
    with ThreadPoolExecutor(AT_ONCE) as threads:
        for first in calls[::100]:
            list(threads.map(call, calls[first : first + 100]))
            server.flush()
    return len(calls) * IN_A_CALL


def run(cache, count, folder):
    kind, arguments = CACHES[cache]
    model = saved(kind, folder, num_hidden_layers=2, **CONFIGS.get(kind, {}), **TWO_LAYERS.get(kind, {}))
    save_tokenizer(model, map(story, range(7)))
    plan = Plan("null", "", f"{SMALL} {arguments}", model, (("RETRACT_EVERY", "40"),))
    with collector_at() as collector, servers(collector.events, folder, one=plan) as started:
        sent = churn(started["one"], count, random.Random(0))
        metrics, incidents = collector.settled(), collector.incidents()
        retractions = started["one"].log.read_text().count("#retracted_reqs")

    def total(name, **labels):
        return int(sum(sample.value for sample in samples(metrics, f"kvguard_{name}_total", **labels)))

    hits = (total("checks", check="ownership", status=status) for status in ("ok", "unverified"))
    cells = sent, retractions, *hits, total("findings"), total("hook_errors")
    print(f"| {cache} | {' | '.join(f'{cell:,}' for cell in cells)} |", flush=True)
    for incident in incidents[:5]:
        print(incident["request_id"], incident["check"], incident["detail"])
    return bool(incidents or total("hook_errors"))


if __name__ == "__main__":
    total, *chosen = sys.argv[1:]
    print("| Cache | Requests | Retractions | Hits that are ok | unverified | Findings | Our own errors |")
    print("|---" * 7 + "|", flush=True)
    failures = 0
    for cache in chosen or CACHES:
        with TemporaryDirectory() as folder:
            failures += run(cache, -(-int(total) // len(chosen or CACHES)), Path(folder))
    sys.exit(bool(failures))
