"""vLLM's scheduler and NIXL connector, with a model that takes no time. Run by `make bench-host`."""

import argparse
import logging
import random
from dataclasses import replace
from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from types import SimpleNamespace

from benchmarks.host.checks import BLOCK, SHAPES
from benchmarks.host.meter import Cost, counted, print_head, print_row, timed
from benchmarks.host.no_device import no_device, untouched
from tests.models import saved
from tests.servers import collector_at
from tests.vllm.install import USUAL
from tests.vllm.servers import guarded, stock, use_in_this_process

use_in_this_process(USUAL)

from tests.vllm import rig  # noqa: E402
from tests.wrapping import wrap  # noqa: E402

PROMPT, STEPS, REQUESTS = 8192, 25 * BLOCK, 20
MODELS = {
    "Llama 70B": ("plain", {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 128}),
    "DeepSeek": ("mla", {"first_k_dense_replace": 1000}),
}
_names = map(str, count())


class Engine(rig.Engine):
    """Its transfers move one block of one layer, since a real one takes no time of the host either."""

    def __init__(self, template, transfer, blocks):
        cache = template.scheduler.kv_cache_config
        scheduler = SimpleNamespace(kv_cache_config=replace(cache, num_blocks=blocks))
        with no_device():
            super().__init__(SimpleNamespace(**vars(template) | {"scheduler": scheduler}), transfer)
        wrap(self.worker.connector_worker.nixl_wrapper, "make_prepped_xfer", _first_descriptor)

    def _new_cache(self, layers, like):
        """An MLA layer keeps its cache without the axis of heads, which a connector is given."""
        return untouched((layers, self.num_blocks, 1, *like.shape[-2:]), like.dtype)

    def _forward(self, name, count):
        request = self.scheduler.requests[name]
        return [1] if request.num_computed_tokens >= request.num_tokens else []


def _first_descriptor(original, kind, local, local_ids, remote, remote_ids, **options):
    return original(kind, local, local_ids[:1], remote, remote_ids[:1], **options)


def new_prompt(length):
    return random.choices(range(3, 500), k=length)


def decode_steps(template, connectors, running, is_staggered):
    """Returns each engine's times and calls for a step. If all fill their blocks together, most have none."""
    blocks, steps = running * (STEPS // BLOCK + 8), STEPS * 256 // running
    engines, times = [Engine(template, each("kv_consumer"), blocks) for each in connectors], ([], [])
    for engine in engines:
        for number in range(running):
            engine.add(next(_names), new_prompt(2 + is_staggered * (number % BLOCK)), 2 * STEPS)
        for _ in range(2 * BLOCK):
            engine.step()
    for _ in range(steps):
        for engine, own in zip(engines, times, strict=True):
            own.append(timed(engine.step))
    calls = [Cost.median(counted(engine.step) for _ in range(BLOCK)) for engine in engines]
    for engine in engines:
        engine.close()
    return times, calls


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


def transfers(template, connectors):
    roles = "kv_producer", "kv_consumer"
    pairs = [[Engine(template, each(role), 4 * PROMPT // BLOCK) for role in roles] for each in connectors]
    rounds = [[transfer(*pair, timed) for pair in pairs] for _ in range(REQUESTS + 2)][2:]
    calls = [transfer(*pair, counted) for pair in pairs]
    for engine in (engine for pair in pairs for engine in pair):
        engine.close()
    for side, name in enumerate(("prefill", "decode")):
        times = [[each[kind][side] for each in rounds] for kind in (0, 1)]
        report(f"A request of 8K tokens, on the {name} side", times, [each[side] for each in calls])


def report(name, times, calls):
    added = Cost.median(ours - theirs for theirs, ours in zip(*times, strict=True))
    print_row(f"{name} ({Cost.median(times[0]).engine:,.0f} µs unguarded)", added, calls[1] - calls[0])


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


def main(model):
    with TemporaryDirectory() as folder, collector_at() as collector:
        template = template_for(model, Path(folder))
        # The sweep comes once a second, and so would count for more in a slower run.
        settings = {"collector": collector.events, "required": True, "sweep_bytes_per_second": 0}
        connectors = stock, lambda role: guarded(role, "recompute", kvguard=settings)
        print_head(f"What kvguard adds in vLLM, {model}")
        for running in (256, 2560):
            for name, is_staggered in (("with nothing to check", False), ("with new blocks", True)):
                costs = decode_steps(template, connectors, running, is_staggered)
                report(f"A step of {running:,} requests, {name}", *costs)
        transfers(template, connectors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    logging.disable(logging.WARNING)
    main(parser.parse_args().model)
