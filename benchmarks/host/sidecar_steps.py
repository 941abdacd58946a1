"""What a sidecar leaves of kvguard's host time in a vLLM worker. Run by `make bench-sidecar`."""

import logging
import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.host import vllm_steps
from benchmarks.host.meter import Cost, our_microseconds
from benchmarks.host.no_device import no_logits_kernels
from benchmarks.host.vllm_engines import Guarded, Stock
from kvguard.agents import work_queue
from tests.servers import ONE_SIDED, collector_at, sidecar_with
from tests.vllm.servers import guarded

BLOCK = vllm_steps.BLOCK
STEPS, REQUESTS = 25 * BLOCK, 30


class WithSidecar(Guarded):
    sidecar = None

    def _transfer(self, role):
        own = {"required": True, "sweep_bytes_per_second": 0, "sidecar": self.sidecar}
        return guarded(role, "recompute", kvguard=own)


KINDS = Stock, Guarded, WithSidecar


def timed_step(engine):
    """The sidecar's answers are there by the next step, as the results of a device that takes no time are."""
    ours, began = our_microseconds(), time.thread_time_ns()
    engine.step()
    own = (time.thread_time_ns() - began) / 1000
    work_queue.drain_all(60)
    while isinstance(engine, WithSidecar) and engine.guard._checker.link._asked:
        time.sleep(0.001)
    return Cost(own, our_microseconds() - ours)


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

    def transfer(prefill, decode):
        def until(engine, is_over):
            cost = Cost()
            while not is_over():
                cost += timed_step(engine)
            return cost

        prefill.add(
            name := os.urandom(8).hex(),
            prompt := vllm_steps.new_prompt(vllm_steps.PROMPT),
            1,
            {"do_remote_decode": True},
        )
        sent = until(
            prefill,
            lambda: (
                name in prefill.finished
                and not (isinstance(prefill, WithSidecar) and prefill.guard._unpublished)
            ),
        )
        decode.add(name, prompt, 1, prefill.finished[name].kv_transfer_params)
        received = until(decode, lambda: decode.is_idle)
        return sent + until(prefill, lambda: prefill.is_idle), received

    rounds = [[transfer(*pair) for pair in pairs] for _ in range(REQUESTS + 2)][2:]
    for pair in pairs:
        for engine in pair:
            engine.close()
    return [[[sides[side] for sides in kinds] for kinds in rounds] for side in range(2)]


def report(name, rounds):
    inside, beside = (Cost.median(each[kind] - each[0] for each in rounds).total for kind in (1, 2))
    print(f"| {name} | {inside:,.0f} | {beside:,.0f} | {beside / inside:.2f} |", flush=True)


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
            "\n| µs that kvguard adds, on all its threads | in the worker | with a sidecar | ratio |\n|---|---|---|---|"
        )
        report("A step of 256 requests, with new blocks", decode_steps(template))
        for side, rounds in zip(("prefill", "decode"), transfers(template), strict=True):
            report(f"A request of 8K tokens, on the {side} side", rounds)
        assert sidecar.outcomes("verify").keys() == {"ok"}, sidecar.outcomes("verify")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    main()
