"""Times a small decoder's step with all checks off and on. On a GPU the step is a CUDA graph."""

from collections import deque
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

from kvguard.bench.measure import Row
from kvguard.bench.timing import median_ratio, time_interleaved
from kvguard.engine import LogitsGuard, TokenFlags
from kvguard.kernels import Job
from kvguard.pool import KVPool

_BLOCK, _HEAD = 16, 128


class Sizes(NamedTuple):
    layers: int = 16
    width: int = 2048
    kv_heads: int = 4
    vocabulary: int = 32_000
    requests: int = 256
    blocks: int = 16  # of each request
    steps: int = 20  # of one timing


class _Layer(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self._sizes = sizes.width, sizes
        self.input_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.kv = nn.Linear(width, width), nn.Linear(width, 2 * sizes.kv_heads * _HEAD)
        self.out, self.up, self.down = (
            nn.Linear(width, width),
            nn.Linear(width, 4 * width),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor, cache: Tensor) -> Tensor:
        """Each request's blocks lie together, and its new token is always the last of them."""
        requests, heads, normed = len(x), self._sizes.kv_heads, self.input_norm(x)
        rows = cache.view(requests, -1, 2, heads, _HEAD)
        rows[:, -1] = self.kv(normed).view(requests, 2, heads, _HEAD)
        keys, values = rows.permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(self.q(normed).view(requests, heads, -1, _HEAD), keys, values)
        x = x + self.out(attended.reshape(requests, -1))
        out: Tensor = x + self.down(silu(self.up(self.mlp_norm(x))))
        return out


class Decoder(nn.Module):
    """A checked step has token flags and the logits guard, and scrubs and digests its new blocks."""

    def __init__(self, sizes: Sizes, device: str, is_checked: bool) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(sizes.vocabulary, sizes.width), nn.RMSNorm(sizes.width)
        self.layers = nn.ModuleList(_Layer(sizes) for _ in range(sizes.layers))
        self.to(device, torch.bfloat16).requires_grad_(False)
        shape = sizes.layers, sizes.requests * sizes.blocks, _BLOCK, 2, sizes.kv_heads, _HEAD
        self.cache = torch.randn(shape, dtype=torch.bfloat16, device=device)
        self.ids, self._is_checked = torch.arange(sizes.requests, device=device), is_checked
        self._pool = KVPool.from_tensors(list(self.cache), "block token kv head dim")
        self._flags, self._guard = TokenFlags(sizes.requests), LogitsGuard(sizes.requests, device=device)
        if is_checked:
            self._flags.attach(self)
        # In each step, one request in `_BLOCK` has a new block, and as many have filled one.
        self._blocks = range(0, sizes.requests * sizes.blocks, _BLOCK * sizes.blocks)
        self._unread: deque[Callable[[], bool]] = deque()
        self.findings = 0
        self._run: Callable[[], None] = self._compute
        self._compute()
        if device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self._compute()
            self._run = graph.replay

    def step(self) -> None:
        """Reads the results of the step before it, as an engine does that has one step in flight."""
        if not self._is_checked:
            self._run()
            return
        pool, job = (
            self._pool,
            Job(self._blocks, (0, len(self._blocks) * _BLOCK), self._pool.all_layers, False),
        )
        scrubbed = pool.scrub([job], False)
        self._flags.clear()
        self._guard.reset()
        self._run()
        flags, reasons = self._flags.collect_async(len(self.ids)), self._guard.reasons_async()
        digested = pool.start([job._replace(digest=True)], background=True)
        self.read_results()
        self._unread += (
            lambda: bool(scrubbed()[0].suspects),
            lambda: not digested()[0].clean,
            lambda: bool(flags.result()),
            lambda: bool(reasons.result()),
        )

    def read_results(self) -> None:
        while self._unread:
            self.findings += self._unread.popleft()()

    def _compute(self) -> None:
        x = self.embedding(self.ids)
        for layer, cache in zip(self.layers, self.cache, strict=True):
            x = layer(x, cache)
        logits = self.norm(x) @ self.embedding.weight.T
        if self._is_checked:
            self._guard.audit(logits)
        self.ids.copy_(logits.argmax(1))
        if self._is_checked:
            self._guard.audit_ids(self.ids)


def run(device: str, rounds: int, sizes: Sizes = Sizes()) -> list[Row]:  # noqa: B008
    decoders = {"checks off": Decoder(sizes, device, False), "all checks on": Decoder(sizes, device, True)}

    def steps(decoder: Decoder) -> Callable[[], Callable[[], None]]:
        def timed() -> None:
            for _ in range(sizes.steps):
                decoder.step()
            decoder.read_results()
            decoder.ids.tolist()  # waits for the device

        return lambda: timed

    times = time_interleaved({name: steps(each) for name, each in decoders.items()}, rounds)
    (off, base), (on, ours) = times.items()
    if decoders[on].findings:
        raise RuntimeError("a check found NaN or Inf in the benchmark's healthy decoder")
    return [
        {
            "name": f"{sizes.layers} layers; {median(ours) / sizes.steps * 1e6:,.0f} µs with checks",
            "shape": [sizes.requests, sizes.width],
            "microseconds": {off: median(base) / sizes.steps * 1e6},
            "times_as_long": {on: median_ratio(ours, base)},
        }
    ]
