"""`make bench-vllm`: unmodified and guarded servers take turns under the same load."""

import argparse
import gc
import random
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from importlib import import_module
from itertools import cycle, pairwise, permutations
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import psutil

from benchmarks.audit import FORMS, throughput
from benchmarks.spread import interval, spread
from tests.servers import collector_at
from tests.tally import Tally
from tests.vllm.install import USUAL
from tests.vllm.servers import (
    Plan,
    attached,
    connector,
    guarded,
    http,
    servers,
    stock,
    tokens_of,
    use_in_this_process,
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS, PROMPT_TOKENS, NEW_TOKENS = 4, 256, 16
STEM_TOKENS = 384
SIDES = {"prefill": "kv_producer", "decode": "kv_consumer"}


def first_token_seconds(prefill, decode, prompt):
    began, salt = perf_counter(), uuid.uuid4().hex
    body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "ignore_eos": True, "stream": True}
    body |= {"cache_salt": salt, "kv_transfer_params": prefill.prefill(prompt, "bench", salt)}
    with http.stream("POST", f"{decode.url}/v1/completions", json=body) as response:
        return [perf_counter() - began for _ in response.raise_for_status().iter_lines()][0]  # noqa: RUF015


def turn(fleet, pair, prompts):
    """Tokens a second, and the median milliseconds to the first."""
    began, own = perf_counter(), [fleet[f"{pair}-{side}"] for side in SIDES]
    with ThreadPoolExecutor(CLIENTS) as clients:
        waits = list(clients.map(lambda prompt: first_token_seconds(*own, prompt), prompts))
    return len(prompts) * NEW_TOKENS / (perf_counter() - began), 1000 * median(waits)


def speed(version, rounds, folder):
    """A second unmodified pair shows how far two pairs differ when nothing else does."""
    kinds = {"stock": stock, "guarded": guarded, "control": stock}
    plans = {
        f"{pair}-{side}": Plan(kind(role, "recompute"), "--dtype bfloat16", MODEL)
        for pair, kind in kinds.items()
        for side, role in SIDES.items()
    }
    rng, turns = random.Random(0), {pair: [] for pair in kinds}
    with collector_at() as collector, servers(version, collector.events, folder, **plans) as fleet:
        for number, order in zip(range(-1, rounds), cycle(permutations(kinds))):  # the first warms up
            prompts = [rng.choices(range(100, 40_000), k=PROMPT_TOKENS) for _ in range(CLIENTS)]
            if number == 0:
                tally, clocks = Tally(collector), {name: fleet[name].call("step_clock") for name in plans}
            for pair in order:
                turns[pair].append(turn(fleet, pair, prompts))
        tally.none("findings")
        tally.expect(rounds * CLIENTS, "checks", check="verify", status="ok")
        print("| Pair | tokens a second | / stock | 95% interval | first token, ms | decode steps a round |")
        print("|---" * 6 + "|")
        for pair, (_, *own) in turns.items():
            ratios = [ours[0] / theirs[0] for ours, theirs in zip(own, turns["stock"][1:], strict=True)]
            steps = fleet[f"{pair}-decode"].call("step_clock")["steps"] - clocks[f"{pair}-decode"]["steps"]
            rates, waits = zip(*own, strict=True)
            cells = spread(rates, 1), f"{median(ratios):.3f}", interval(ratios), spread(waits, 0)
            print(f"| {pair} | {' | '.join(cells)} | {steps / rounds:.1f} |")
        print(
            "\n| | a step, ms | scheduler's hooks, µs | worker's hooks, µs | share |",
            "|---" * 5 + "|",
            sep="\n",
        )
        for side in SIDES:
            now = fleet[f"guarded-{side}"].call("step_clock")
            seconds, steps = (now[name] - clocks[f"guarded-{side}"][name] for name in ("seconds", "steps"))
            hooks = [tally.count("hook_seconds", role=side, side=each) for each in ("scheduler", "worker")]
            cells = [f"{1e3 * seconds / steps:.0f}", *(f"{1e6 * each / steps:.0f}" for each in hooks)]
            print(f"| {side} | {' | '.join(cells)} | {sum(hooks) / seconds:.2%} |")


def reuse(version, rounds, folder):
    """One server's prompts share long prefixes. With a store, those are gone from its cache at each turn."""
    offloading, rng = connector("OffloadingConnector", cpu_bytes_to_use=1 << 30), random.Random(0)
    stems = [rng.choices(range(100, 40_000), k=STEM_TOKENS) for _ in range(CLIENTS)]
    print("\n| Tokens a second | stock | guarded | guarded / stock | 95% interval | step, ms | hooks, µs |")
    print("|---" * 7 + "|")
    for name, transfer, check in (("Prefix hits", None, "kept_digest"), ("Loads", offloading, "store_load")):
        plan, rates = Plan(transfer, "--dtype bfloat16", MODEL), {"stock": [], "guarded": []}
        plans = {"stock": plan, "guarded": plan._replace(variables=attached())}
        with collector_at() as collector, servers(version, collector.events, folder, **plans) as fleet:
            for number in range(-2, rounds):
                prompts = [stem + rng.choices(range(100, 40_000), k=16) for stem in stems]
                if number == 0:
                    tally, before = Tally(collector), fleet["guarded"].call("step_clock")
                for side in sorted(rates, reverse=bool(number % 2)):
                    if transfer:
                        fleet[side].empty_prefix_cache()
                    began = perf_counter()
                    tokens_of(fleet[side].complete(prompts, "bench", salt="shared", max_tokens=NEW_TOKENS))
                    rates[side].append(len(prompts) * NEW_TOKENS / (perf_counter() - began))
            tally.none("findings")
            assert tally.count("checks", check=check, status="ok") >= rounds * len(stems)
            now, hooks = fleet["guarded"].call("step_clock"), tally.count("hook_seconds")
        theirs, ours = (own[2:] for own in rates.values())
        ratios, steps = [a / b for a, b in zip(ours, theirs, strict=True)], now["steps"] - before["steps"]
        cells = spread(theirs, 1), spread(ours, 1), spread(ratios, 3), interval(ratios)
        step = f"{1e3 * (now['seconds'] - before['seconds']) / steps:.0f} | {1e6 * hooks / steps:.0f}"
        print(f"| {name} | {' | '.join(cells)} | {step} |")


def audit(version, rounds, folder):
    """Four guarded pairs differ only in their audits. The small model makes those count for more."""
    plans = {
        f"{form}-{side}": Plan(stock(role), "", "distilbert/distilgpt2", attached(**variables))
        for form, variables in FORMS.items()
        for side, role in SIDES.items()
    }

    def run(form, number):
        rng = random.Random(number)
        turn(fleet, form, [rng.choices(range(100, 40_000), k=PROMPT_TOKENS // 4) for _ in range(CLIENTS)])

    with collector_at() as collector, servers(version, collector.events, folder, **plans) as fleet:
        for form in FORMS:
            run(form, -1)
        throughput(list(FORMS), run, Tally(collector), rounds)


def beside_a_store(kind, *arguments, **options):
    nixl = kind(*arguments, **options) | {"kv_buffer_device": "cpu"}
    own = {"kvguard": nixl["kv_connector_extra_config"].pop("kvguard")} if kind is guarded else {}
    store = connector("OffloadingConnector", cpu_bytes_to_use=32 << 20)
    return connector("MultiConnector", connectors=[nixl, store], **own)


def memory(version, folder):
    use_in_this_process(version)
    import_module("tests.vllm.on_cpu")
    from tests.models import saved
    from tests.vllm.rig import Pair, template_of

    template, rows = template_of(saved("plain", folder)), []
    for kind in (stock, guarded):
        with closing(
            Pair(template, "fail", True, partial(beside_a_store, kind), kv_lease_duration=12)
        ) as pair:
            sizes, rng = [], random.Random(0)
            for first, stop in pairwise((0, *range(1000, 32_000, 10_000))):
                pair.churn(map(str, range(first, stop)), rng)
                gc.collect()
                sizes.append(psutil.Process().memory_info().rss >> 10)
        rises = (f"{after - before:,}" for before, after in pairwise(sizes))
        rows.append(f"| {kind.__name__} | {' | '.join(rises)} |")
    print(
        "\n| Rise of resident memory, KiB | first 10,000 requests | second | third |\n|---|---|---|---|",
        *rows,
        sep="\n",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser("make bench-vllm ARGS=...", description=__doc__)
    parser.add_argument("--vllm", default=USUAL)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--only", choices=["speed", "reuse", "audit", "memory"])
    asked = parser.parse_args()
    with TemporaryDirectory() as folder:
        if asked.only in (None, "speed"):
            speed(asked.vllm, 6 * asked.rounds, folder)
        if asked.only in (None, "reuse"):
            reuse(asked.vllm, 6 * asked.rounds, folder)
        if asked.only in (None, "audit"):
            audit(asked.vllm, 20 * asked.rounds, folder)
        if asked.only in (None, "memory"):
            memory(asked.vllm, Path(folder))
