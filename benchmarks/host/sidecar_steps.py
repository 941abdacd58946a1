"""What a sidecar leaves of kvguard's host time in a vLLM worker. Run by `make bench-sidecar`."""

import logging
import os
import time
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.host import vllm_steps
from benchmarks.host.meter import Cost, our_microseconds
from benchmarks.host.no_device import no_logits_kernels
from benchmarks.host.vllm_engines import Guarded, Stock
from kvguard.agents import work_queue
from tests.servers import ONE_SIDED, collector_at, sidecar_with
from tests.vllm.servers import guarded

BLOCK = vllm_steps.BLOCK
STEPS, REQUESTS = 10 * BLOCK, 20
# Heartbeats cost the same each second either way. They would count for more in the run that waits longer.
HEARTBEATS = "kvguard-events"
# The sidecar's read empties the processor's caches. This does so before every step, so that all begin alike.
_FILLER = torch.zeros(64 << 20, dtype=torch.uint8)


class WithSidecar(Guarded):
    sidecar = None

    def _transfer(self, role):
        own = {"required": True, "sweep_bytes_per_second": 0, "sidecar": self.sidecar}
        return guarded(role, "recompute", kvguard=own)


KINDS = Stock, Guarded, WithSidecar


def timed_step(engine):
    """The sidecar's answers are there by the next step, as the results of a device that takes no time are."""
    _FILLER.add_(1)
    ours, began = our_microseconds(HEARTBEATS), time.thread_time_ns()
    engine.step()
    own = (time.thread_time_ns() - began) / 1000
    work_queue.drain_all(60)
    while isinstance(engine, WithSidecar) and engine.guard._checker.link._asked:
        time.sleep(0.001)
    return Cost(own, our_microseconds(HEARTBEATS) - ours)


def decode_steps(template):
    engines = [kind(template, "kv_consumer", 256 * (STEPS // BLOCK + 8)) for kind in KINDS]
    for engine in engines:
        for number in range(256):
            engine.add(str(number), vllm_steps.new_prompt(2 + number % BLOCK), 2 * STEPS)
        for _ in range(2 * BLOCK):
            timed_step(engine)
    rounds = [[timed_step(engine) for engine in engines] for _ in range(STEPS)]
    for engine in engines:
        engine.close()
    return rounds


def transfers(template):
    blocks = 4 * vllm_steps.PROMPT // BLOCK
    pairs = [[kind(template, role, blocks) for role in ("kv_producer", "kv_consumer")] for kind in KINDS]

    def steps(engine):
        time.sleep(0.01)  # for NIXL
        return timed_step(engine) + timed_step(engine)

    def transfer(prefill, decode):
        """Each engine has one request running, so all take the same steps, as a server under load does."""
        name, prompt = os.urandom(8).hex(), vllm_steps.new_prompt(vllm_steps.PROMPT)
        prefill.add(name, prompt, 1, {"do_remote_decode": True})
        sent = steps(prefill)
        decode.add(name, prompt, 1, prefill.finished[name].kv_transfer_params)
        received = steps(decode) + steps(decode) + steps(decode)
        while name not in decode.finished:  # only until the two have met
            received += steps(decode)
        return sent + steps(prefill), received

    for engine in chain(*pairs):
        engine.add("running", [1], vllm_steps.PROMPT)
    rounds = [[transfer(*pair) for pair in pairs] for _ in range(REQUESTS + 2)][2:]
    for pair in pairs:
        for engine in pair:
            engine.close()
    return [[[sides[side] for sides in kinds] for kinds in rounds] for side in range(2)]


def report(name, rounds):
    inside, beside = (Cost.median(each[kind] - each[0] for each in rounds) for kind in (1, 2))
    cells = (f"{cost.engine:,.0f} + {cost.ours:,.0f}" for cost in (inside, beside))
    print(f"| {name} | {' | '.join(cells)} | {beside.total / inside.total:.2f} |", flush=True)


def main():
    os.environ.update(ONE_SIDED)
    with (
        TemporaryDirectory() as folder,
        collector_at() as collector,
        sidecar_with() as sidecar,
        no_logits_kernels(),
    ):
        os.environ["KVGUARD_COLLECTOR"], WithSidecar.sidecar = collector.events, sidecar.notices
        template = vllm_steps.template_for("Llama 70B", Path(folder))
        print(
            "\n| µs on the engine's thread + on ours | in the worker | with a sidecar | ratio |",
            "|---" * 4 + "|",
            sep="\n",
        )
        report("A step of 256 requests, with new blocks", decode_steps(template))
        for side, rounds in zip(("prefill", "decode"), transfers(template), strict=True):
            report(f"A request of 8K tokens, on the {side} side", rounds)
        collector.settled()
        verified = collector.total("kvguard_checks_total", check="verify", status="ok")
        assert verified == 2 * (REQUESTS + 2), [
            own for own in collector.samples("kvguard_unverified_total") if own.value
        ]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    main()
