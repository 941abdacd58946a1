"""SGLang's servers, with a model that takes no time. Run by `make bench-host`."""

import json
import random
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.host import release, sglang_server
from benchmarks.host.checks import BLOCK, SHAPES
from benchmarks.host.meter import Cost, print_head, print_row
from tests.models import save_tokenizer, saved, story
from tests.servers import collector_at
from tests.sglang import servers
from tests.sglang.servers import Pair, Plan, http, tokens_of

RUNNING, STEPS, PROMPT, REQUESTS = 256, 100, 8192, 10
MODELS = {
    "Llama 70B": ("plain", {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 128}),
    "DeepSeek": ("mla", {"first_k_dense_replace": 1000, **servers.CONFIGS["mla"]}),
}
ARGUMENTS = (
    f"--dtype bfloat16 --max-running-requests {RUNNING} --max-total-tokens {RUNNING * (STEPS + 3 * BLOCK)} "
    f"--context-length {PROMPT + BLOCK} --chunked-prefill-size {2 * PROMPT} "
    f"--max-prefill-tokens {2 * PROMPT} --mem-fraction-static 0.7"
)
VARIABLES = (("SGLANG_ENABLE_RUNNING_REQS_CHECK", "0"),)


@contextmanager
def started(model, folder, page_size, **modes):
    arguments = f"{ARGUMENTS} --page-size {page_size}"
    plans = {name: Plan(mode, "", arguments, model, VARIABLES) for name, mode in modes.items()}
    with (
        TemporaryDirectory(dir=folder) as logs,
        collector_at() as collector,
        servers.servers(collector.events, logs, sglang_server.serve, **plans) as fleet,
    ):
        yield fleet


def new_prompt(length):
    return random.choices(range(4, 500), k=length)


def costs(server, prefix, requests):
    """Returns the median costs from one step of so many requests to the next, or from one lone request."""
    lines = (line.partition(sglang_server.MARK)[2] for line in server.log.read_text().splitlines())
    steps = [json.loads(line) for line in lines if line]
    own = [(name, totals) for name, size, *totals in steps if name.startswith(prefix) and size == requests]
    own = list(dict(own).values()) if requests == 1 else [totals for _, totals in own]
    return list(
        map(
            median, zip(*([b - a for a, b in zip(*pair, strict=True)] for pair in pairwise(own)), strict=True)
        )
    )


def report(name, server, requests, released):
    scheduler, hooks, ours = costs(server, "time", requests)[:3]
    calls = Cost(*costs(server, "count", requests)[3:])
    theirs = scheduler - hooks  # between two lone requests, that is mostly an idle loop
    shares = (f"{theirs:,.0f}", f"{(hooks + ours) / theirs:.0%}") if requests > 1 else ("", "")
    print_row(name, Cost(hooks, ours), calls, *shares, f"{released[name]:,}")


def decode_steps(model, folder, page_size, released):
    with started(model, folder, page_size, server="null") as fleet:
        server = fleet["server"]
        for prefix in ("time", "count"):
            body = {
                "input_ids": [new_prompt(2 + number % BLOCK) for number in range(RUNNING)],
                "rid": [f"{prefix}-{number}" for number in range(RUNNING)],
                "sampling_params": {"max_new_tokens": STEPS, "temperature": 0, "ignore_eos": True},
            }
            http.post(f"{server.url}/generate", json=body).raise_for_status()
        report(f"A step of {RUNNING} requests, with pages of {page_size}", server, RUNNING, released)


def transfers(model, folder, released):
    with started(model, folder, BLOCK, prefill="prefill", decode="decode") as fleet:
        pair = Pair(**fleet)
        for name in (f"{prefix}-{number}" for prefix in ("time", "count") for number in range(REQUESTS)):
            tokens_of(pair.generate(new_prompt(PROMPT), name, max_new_tokens=2))
        for side, server in fleet.items():
            report(f"A request of 8K tokens, on the {side} side", server, 1, released)


if __name__ == "__main__":
    figures = release.added_microseconds("sglang_steps")
    for title, (kind, sizes) in MODELS.items():
        with TemporaryDirectory() as folder:
            own = {"num_hidden_layers": SHAPES[title].layers, "max_position_embeddings": 2 * PROMPT, **sizes}
            save_tokenizer(model := saved(kind, Path(folder), **own), map(story, range(7)))
            columns = "SGLang's own, µs", "kvguard adds", f"{release.COMMIT} adds, µs"
            print_head(f"kvguard's hooks in SGLang, {title}", *columns)
            released = {name: figure for (own, name), figure in figures.items() if own == title}
            for page_size in (1, BLOCK):
                decode_steps(model, folder, page_size, released)
            transfers(model, folder, released)
