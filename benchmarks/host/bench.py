"""`make bench-host`: the host's time for each check, and its growth. The engines have files of their own."""

from time import perf_counter, process_time, sleep
from types import SimpleNamespace

import zmq

from benchmarks.host.checks import ROWS, SHAPES, Checks
from benchmarks.host.meter import Cost, counted, print_head, print_row, timed
from tests.servers import collector_at
from tests.wrapping import wrap

ROUNDS = 100


def baselines():
    def each(work, count=10_000):
        began = perf_counter()
        for _ in range(count):
            work()
        return 1e6 * (perf_counter() - began) / count

    engine = SimpleNamespace(step=lambda: None)
    bare = each(engine.step)
    wrap(engine, "step", lambda original: original())
    with zmq.Context() as context, context.socket(zmq.PULL) as pull, context.socket(zmq.PUSH) as push:
        push.sndhwm, push.linger = 0, 0
        push.connect(f"tcp://127.0.0.1:{pull.bind_to_random_port('tcp://127.0.0.1')}")
        send = each(lambda: push.send(b"step"))
    print(
        f"Baselines: an empty hook takes {each(engine.step) - bare:.2f} µs, and a ZeroMQ send {send:.2f} µs."
    )


def median_time(row, checks, rounds):
    return Cost.median(timed(row(checks)) for _ in range(rounds))


def print_idle_cost(seconds=10):
    """Heartbeats come by the clock, so no median of steps shows them. This has ZeroMQ's threads too."""
    began = process_time()
    sleep(seconds)
    print(f"\nAn idle guard takes {1e6 * (process_time() - began) / seconds:,.0f} µs of each second.")


def growth(collector):
    shape = SHAPES["Llama 70B"]
    base = Checks(shape, collector=collector)
    larger = {
        "requests and blocks": Checks(shape, 5120, 2560, collector),
        "layers": Checks(shape._replace(layers=10 * shape.layers), collector=collector),
    }
    print(f"\n| Times as long, on all threads, at ten times the | {' | '.join(larger)} |\n|---|---|---|")
    for name, row in ROWS.items():
        first, *rest = (median_time(row, each, 15).total for each in (base, *larger.values()))
        print(f"| {name} | {' | '.join(f'{each / first:.1f}' for each in rest)} |", flush=True)


if __name__ == "__main__":
    baselines()
    with collector_at() as collector:
        for model, shape in SHAPES.items():
            print_head(model)
            checks = Checks(shape, collector=collector.events)
            for name, row in ROWS.items():
                print_row(name, median_time(row, checks, ROUNDS), counted(row(checks)))
        print_idle_cost()
        growth(collector.events)
