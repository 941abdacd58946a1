"""`make bench-sglang`: unmodified and guarded servers take turns under the same load."""

import argparse
import random
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import psutil

from benchmarks.audit import FORMS, throughput
from benchmarks.spread import interval, spread
from tests.models import save_tokenizer, saved, story
from tests.servers import collector_at
from tests.sglang.servers import Pair, Plan, http, real_model, servers, together
from tests.tally import Tally

AT_ONCE, NEW_TOKENS = 4, 16
RADIX = "--disaggregation-decode-enable-radix-cache"
# Each has its servers' arguments by mode, and the shared and the new tokens of a prompt.
LOADS = {
    "A pair, pages of 16": ({"prefill": "--page-size 16", "decode": "--page-size 16"}, 0, 128),
    "A pair, pages of 1": ({"prefill": "", "decode": ""}, 0, 128),
    "Prefix hits, pages of 1": ({"null": ""}, 384, 16),
}


@contextmanager
def started(modes, model, folder, policies):
    """Gives a collector, and the servers of each policy."""
    own = {
        "kind": model,
        "variables": (("KVGUARD_CONTROL_FILE", ""), ("SGLANG_ENABLE_RUNNING_REQS_CHECK", "0")),
    }
    plans = {f"{p}-{mode}": Plan(mode, p, modes[mode], **own) for p in policies for mode in modes}
    with collector_at() as collector, servers(collector.events, folder, **plans) as fleet:
        yield collector, {policy: [fleet[f"{policy}-{mode}"] for mode in modes] for policy in policies}


def send(own, prompts, new_tokens, rng):
    """Sends them as one batch, so that both kinds of server schedule them alike."""
    body = {
        "input_ids": prompts,
        "sampling_params": {"max_new_tokens": new_tokens, "temperature": 0, "ignore_eos": True},
    }
    if len(own) > 1:
        body |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": Pair(*own).prefill.bootstrap_port}
        body["bootstrap_room"] = [rng.getrandbits(63) for _ in prompts]
    for response in together(lambda url=each.url: http.post(f"{url}/generate", json=body) for each in own):
        response.raise_for_status()


def speed(name, rounds, folder):
    (modes, shared, new), rng, rates = LOADS[name], random.Random(0), {None: [], "recompute": []}
    stems = [rng.choices(range(100, 40_000), k=shared) for _ in range(AT_ONCE)]
    with started(modes, real_model("distilbert/distilgpt2"), folder, rates) as (
        collector,
        fleets,
    ):
        for number in range(-2, rounds):  # the first two warm up
            prompts = [stem + rng.choices(range(100, 40_000), k=new) for stem in stems]
            if number == 0:
                before, tally = [each.steps() for each in fleets["recompute"]], Tally(collector)
            for policy in list(rates)[:: -1 if number % 2 else 1]:
                began = perf_counter()
                send(fleets[policy], prompts, NEW_TOKENS, rng)
                rates[policy].append(AT_ONCE * NEW_TOKENS / (perf_counter() - began))
        tally.none("findings")
        assert (
            tally.count("checks", check="kept_digest" if shared else "verify", status="ok")
            >= rounds * AT_ONCE
        )
        hooks = [
            microseconds(each, tally, steps) for each, steps in zip(fleets["recompute"], before, strict=True)
        ]
        quiet = decoding_microseconds(fleets["recompute"], collector, rng)
    theirs, ours = (own[2:] for own in rates.values())
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    cells = (
        spread(theirs, 1),
        spread(ours, 1),
        spread(ratios, 3),
        interval(ratios),
        " and ".join(hooks),
        quiet,
    )
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def audit(rounds, folder):
    """Three guarded pairs differ only in their audits. SGLang computes no token twice, so it has one form."""
    forms, modes = [each for each in FORMS if "token" not in each], ("prefill", "decode")
    model, own = (
        real_model("distilbert/distilgpt2"),
        {"KVGUARD_CONTROL_FILE": "", "SGLANG_ENABLE_RUNNING_REQS_CHECK": "0"},
    )
    plans = {
        f"{form}-{mode}": Plan(mode, "recompute", "--page-size 16", model, tuple((own | FORMS[form]).items()))
        for form in forms
        for mode in modes
    }

    def run(form, number):
        rng = random.Random(number)
        prompts = [rng.choices(range(100, 40_000), k=64) for _ in range(AT_ONCE)]
        send([fleet[f"{form}-{mode}"] for mode in modes], prompts, NEW_TOKENS, rng)

    with collector_at() as collector, servers(collector.events, folder, **plans) as fleet:
        for form in forms:
            run(form, 10**9)
        throughput(forms, run, Tally(collector), rounds)


def decoding_microseconds(own, collector, rng):
    """Returns the hooks' time for each step of long answers to short prompts."""
    before, tally = own[-1].steps(), Tally(collector)
    send(own, [rng.choices(range(100, 40_000), k=4) for _ in range(AT_ONCE)], 200, rng)
    tally.none("findings")
    return microseconds(own[-1], tally, before)


def microseconds(server, tally, steps_before):
    return f"{1e6 * tally.count('hook_seconds', worker=server.name) / (server.steps() - steps_before):.0f}"


def memory(policy, folder):
    """A pair with a radix cache on both sides serves short requests that share prefixes."""
    save_tokenizer(model := saved("plain", Path(folder), num_hidden_layers=1), map(story, range(7)))
    wide, rng, sizes = "--max-running-requests 64", random.Random(0), []
    stems = [rng.choices(range(4, 500), k=16) for _ in range(40)]
    with started({"prefill": wide, "decode": f"{wide} {RADIX}"}, model, folder, [policy]) as (_, fleets):
        children = (child for each in fleets[policy] for child in psutil.Process(each.process.pid).children())
        schedulers = [each for each in children if "scheduler" in each.cmdline()[0]]
        for count in (2000, 5000, 5000):
            for _ in range(count // 50):
                send(
                    fleets[policy],
                    [rng.choice(stems) + rng.choices(range(4, 500), k=8) for _ in range(50)],
                    2,
                    rng,
                )
            sizes.append([each.memory_info().rss >> 10 for each in schedulers])
    rises = (" and ".join(f"{b - a:,}" for a, b in zip(*each, strict=True)) for each in pairwise(sizes))
    print(f"| {'guarded' if policy else 'unmodified'} | {' | '.join(rises)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("make bench-sglang ARGS=...", description=__doc__)
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--only", choices=["speed", "audit", "memory"])
    asked = parser.parse_args()
    if asked.only in (None, "speed"):
        print("| Tokens a second | unmodified | guarded | guarded / unmodified | 95% interval ", end="")
        print("| hooks, µs a step | while only decoding |\n" + "|---" * 7 + "|")
        for name in LOADS:
            with TemporaryDirectory() as folder:
                speed(name, asked.rounds, folder)
    if asked.only in (None, "audit"):
        with TemporaryDirectory() as folder:
            audit(7 * asked.rounds, folder)
    if asked.only in (None, "memory"):
        print("\n| Rise of each scheduler's memory, KiB | first 5,000 requests | next 5,000 |")
        print("|---" * 3 + "|")
        for policy in (None, "recompute"):
            with TemporaryDirectory() as folder:
                memory(policy, folder)
