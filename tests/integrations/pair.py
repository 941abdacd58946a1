"""Puts a router in front of a prefill and a decode engine of the small kind."""

from contextlib import contextmanager

from kvguard.agents.execution import background
from kvguard.agents.work_queue import drain_all
from tests.agents.test_not_blocking import held_up
from tests.integrations.small_engine import Engine, next_token


def right_text(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


def text_of(engine, request_id, prompt, max_tokens=4):
    """Runs one engine by itself."""
    engine.add(request_id, prompt, max_tokens)
    while not engine.is_idle:
        engine.step()
        engine.guard.drain()
        drain_all(60)
    engine.step()
    return engine.outputs[request_id]


class Pair:
    def __init__(self, policy="recompute", new_engine=Engine, **options):
        """Under `fail` the prefill engine would end a request with NaN, which the tests follow further."""
        self.prefill = new_engine(role="prefill", policy=policy.replace("fail", "recompute"), **options)
        self.decode = new_engine(role="decode", policy=policy, **options)
        self._routed, self._is_held_up = {}, False

    def add(self, request_id, prompt, max_tokens=4, prefill_tokens=1):
        self._routed[request_id] = prompt, max_tokens
        self.prefill.add(request_id, prompt, prefill_tokens, is_for_transfer=True)

    def prefilled(self, request_id, prompt):
        """Returns the prefill engine's answer, and routes it nowhere."""
        self.prefill.add(request_id, prompt, 1, is_for_transfer=True)
        self.until(lambda: request_id in self.prefill.handoffs)
        return self.prefill.handoffs.pop(request_id)

    def abort(self, request_id):
        (self.prefill if self._routed.pop(request_id, None) else self.decode).abort(request_id)

    def step(self):
        self.prefill.step()
        for request_id in [each for each in self.prefill.handoffs if each in self._routed]:
            self.decode.add(
                request_id, *self._routed.pop(request_id), handoff=self.prefill.handoffs.pop(request_id)
            )
        self.decode.step()
        self.end_checks()

    def end_checks(self):
        """Lets every check finish within the step, so that a run is the same each time."""
        if not self._is_held_up:
            self.prefill.guard.drain()
            self.decode.guard.drain()

    @contextmanager
    def checks_held_up(self):
        self._is_held_up = True
        with held_up():
            yield
        self._is_held_up = False
        background.drain(60)

    def until(self, condition):
        for _ in range(5000):
            if condition():
                return
            self.step()
        raise AssertionError("the condition never held")

    def drain(self):
        self.until(lambda: self.prefill.is_idle and self.decode.is_idle)

    def text(self, request_id, prompt, max_tokens=4):
        self.add(request_id, prompt, max_tokens)
        self.drain()
        return self.decode.outputs.pop(request_id)

    def churn(self, request_ids, rng):
        """Runs six at a time, with shared prefixes. A tenth are aborted, each at some step of its life."""
        live, waiting, stems = {}, iter(request_ids), [rng.choices(range(1, 500), k=64) for _ in range(5)]
        while True:
            while len(live) < 6 and (request_id := next(waiting, None)):
                prompt = rng.choice(stems)[: rng.randint(0, 64)] + rng.choices(
                    range(1, 500), k=rng.randint(1, 40)
                )
                live[request_id] = [prompt, rng.randint(0, 8) if rng.random() < 0.1 else -1]
                self.add(request_id, prompt, 4)
            if not live:
                return self.drain()
            self.step()
            for request_id, (prompt, steps) in list(live.items()):
                live[request_id][1] -= 1
                if request_id in self.decode.outputs:
                    assert self.decode.outputs.pop(request_id) == right_text(prompt, 4), request_id
                    del live[request_id]
                elif steps == 0:
                    self.abort(request_id)
                    del live[request_id]
