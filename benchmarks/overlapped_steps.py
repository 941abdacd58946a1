"""Times the small engine's decode steps on a GPU, with kvguard on and off. Run by `make test-gpu`.

Two steps are in flight, and each is CUDA graphs. So kvguard costs only what the device's work does not hide.
"""

from functools import partial
from statistics import median

from kvguard.bench.timing import median_ratio, time_interleaved
from kvguard.integrations.common.guard import NullGuard
from tests.integrations.overlapped import OnGpu, OverlappedEngine
from tests.integrations.small_engine import BLOCK, TOKENS_A_STEP

STEP_SECONDS = 0.002, 0.01
STEPS, ROUNDS = 2 * BLOCK, 9


def running_engine(seconds, is_guarded):
    """Its requests differ in length, so that three of them get a new block in each step."""
    engine = OverlappedEngine(OnGpu(seconds), num_blocks=32 * TOKENS_A_STEP, logits_guard=is_guarded)
    if not is_guarded:
        engine.guard = NullGuard(engine._boundary, engine.settings)
    for number in range(TOKENS_A_STEP):
        engine.add(str(number), [number + 1] * (1 + number % BLOCK), 30 * BLOCK)
    take_steps(engine)
    return engine


def take_steps(engine):
    for _ in range(STEPS):
        engine.step()


def main():
    print(f"| A step of {TOKENS_A_STEP} requests: off, ms | on, ms | on / off |\n|---|---|---|")
    for seconds in STEP_SECONDS:
        engines = {"off": running_engine(seconds, False), "on": running_engine(seconds, True)}
        methods = {name: partial(partial, take_steps, engine) for name, engine in engines.items()}
        off, on = time_interleaved(methods, ROUNDS).values()
        assert not engines["on"].restarts, "a healthy request was computed again"
        milliseconds = " | ".join(f"{1e3 * median(times) / STEPS:.2f}" for times in (off, on))
        print(f"| {milliseconds} | {median_ratio(on, off):.3f} |")


if __name__ == "__main__":
    main()
