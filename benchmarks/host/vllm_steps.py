"""What kvguard and vLLM's own checksum add to vLLM's steps. Run by `make bench-host`."""

import argparse
import logging
import os
import random
from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory

from benchmarks.host import release
from benchmarks.host.checks import BLOCK, SHAPES
from benchmarks.host.meter import Cost, counted, print_head, print_row, timed
from benchmarks.host.no_device import no_logits_kernels
from tests.models import saved
from tests.servers import collector_at
from tests.vllm.install import USUAL, install_release
from tests.vllm.servers import use_in_this_process

use_in_this_process(USUAL)

from benchmarks.host.vllm_engines import Checksummed, Guarded, Stock  # noqa: E402
from tests.vllm import rig  # noqa: E402

PROMPT, STEPS, REQUESTS = 8192, 25 * BLOCK, 20
KINDS = Stock, Guarded, Checksummed
MODELS = {
    "Llama 70B": ("plain", {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 128}),
    "DeepSeek": ("mla", {"first_k_dense_replace": 1000}),
}
_names = map(str, count())


def new_prompt(length):
    return random.choices(range(3, 500), k=length)


def decode_steps(template, running, is_staggered):
    """Returns each engine's times and calls for a step. If all fill their blocks together, most have none."""
    engines = [kind(template, "kv_consumer", running * (STEPS // BLOCK + 8)) for kind in KINDS]
    for engine in engines:
        for number in range(running):
            engine.add(next(_names), new_prompt(2 + is_staggered * (number % BLOCK)), 2 * STEPS)
        for _ in range(2 * BLOCK):
            engine.step()
    rounds = [[timed(engine.step) for engine in engines] for _ in range(STEPS * 256 // running)]
    calls = [Cost.median(counted(engine.step) for _ in range(BLOCK // 2)) for engine in engines]
    for engine in engines:
        engine.close()
    return rounds, calls


def transfer(prefill, decode, meter):
    """Returns each side's cost for one request, from its arrival to its first token."""

    def until(engine, is_over):
        cost = Cost()
        while not is_over():
            cost += meter(engine.step)
        return cost

    prefill.add(name := next(_names), prompt := new_prompt(PROMPT), 1, {"do_remote_decode": True})
    sent = until(prefill, lambda: name in prefill.finished)
    decode.add(name, prompt, 1, prefill.finished[name].kv_transfer_params)
    received = until(decode, lambda: decode.is_idle)
    return sent + until(prefill, lambda: prefill.is_idle), received


def transfers(template):
    roles = "kv_producer", "kv_consumer"
    pairs = [[kind(template, role, 4 * PROMPT // BLOCK) for role in roles] for kind in KINDS]
    rounds = [[transfer(*pair, timed) for pair in pairs] for _ in range(REQUESTS + 2)][2:]
    calls = [transfer(*pair, counted) for pair in pairs]
    assert all(engine.checked == REQUESTS + 3 for engine in pairs[-1]), "vLLM's checksum has not run"
    for pair in pairs:
        for engine in pair:
            engine.close()
    for side, name in enumerate(("prefill", "decode")):
        times = [[sides[side] for sides in kinds] for kinds in rounds]
        yield f"A request of 8K tokens, on the {name} side", times, [sides[side] for sides in calls]


def report(name, rounds, calls, released):
    """Each round has a time for each of KINDS, and so has `calls` a count."""
    unguarded = Cost.median(stock for stock, _, _ in rounds).engine
    ours = Cost.median(guarded - stock for stock, guarded, _ in rounds)
    theirs = Cost.median(checksummed - stock for stock, _, checksummed in rounds)
    shares = f"{ours.total / unguarded:.0%}", f"{theirs.engine / unguarded:.0%}"
    print_row(name, ours, calls[1] - calls[0], f"{unguarded:,.0f}", *shares, f"{released:,}")


def template_for(model, folder):
    """It has the block size and the prefix cache that vLLM has on a GPU."""
    backend = resolve_name("vllm.v1.attention.backends.cpu_attn:CPUAttentionBackend")
    backend.get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [BLOCK])
    kind, sizes = MODELS[model]
    path = saved(
        kind, folder, num_hidden_layers=SHAPES[model].layers, max_position_embeddings=2 * PROMPT, **sizes
    )
    limits = {"max_model_len": PROMPT + BLOCK, "max_num_batched_tokens": 2 * PROMPT, "max_num_seqs": 2560}
    template = rig.template_of(path, 2 + PROMPT // BLOCK, block_size=BLOCK, dtype="bfloat16", **limits)
    template.vllm_config.cache_config.enable_prefix_caching = True  # which vLLM turns off for MLA on a CPU
    return template


def rows(template):
    for running in (256, 2560):
        for name, is_staggered in (("with nothing to check", False), ("with new blocks", True)):
            yield f"A step of {running:,} requests, {name}", *decode_steps(template, running, is_staggered)
    yield from transfers(template)


def main(model):
    install_release(release.VLLM)
    released = release.added_microseconds("vllm_steps", model)
    with TemporaryDirectory() as folder, collector_at() as collector, no_logits_kernels():
        os.environ["KVGUARD_COLLECTOR"] = collector.events
        template = template_for(model, Path(folder))
        columns = "vLLM alone, µs", "kvguard adds", "its checksum adds", f"{release.COMMIT} adds, µs"
        print_head(f"What kvguard adds in vLLM, {model}", *columns)
        for name, rounds, calls in rows(template):
            report(name, rounds, calls, released[model, name])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    logging.disable(logging.WARNING)
    main(parser.parse_args().model)
