"""Paged caches for tests, built with torch's own indexing and none of kvguard's layout code."""

import os

import torch

from kvguard import KVPool

DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e4m3fnuz": torch.float8_e4m3fnuz,
    "fp8_e5m2": torch.float8_e5m2,
}
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
DIMS = "kv block token head dim"
NAN = float("nan")


def interpreted():
    """Triton's interpreter takes tens of milliseconds a program, so some tests give it less to do."""
    return os.environ.get("KVGUARD_BACKEND") == "triton" and os.environ.get("TRITON_INTERPRET") == "1"


def bits(tensor):
    return tensor.view(INTEGERS[tensor.element_size()])


def request(tokens=40, layers=4, heads=4, dim=32, format="bf16", seed=0):
    """A request's KV by layer name, each [kv, token, head, dim]."""
    random = torch.Generator().manual_seed(seed)
    return {
        f"layers.{layer}": torch.randn(2, tokens, heads, dim, generator=random).to(DTYPES[format])
        for layer in range(layers)
    }


class Paged:
    """`kv` written to `blocks` of a cache whose every other slot holds NaN. `order` is that of the memory."""

    def __init__(self, kv, blocks, block_size=16, order=DIMS, num_blocks=None, device="cpu", **options):
        self.blocks, self.block_size = list(blocks), block_size
        self.tensors = {}
        for name, values in kv.items():
            _, self.tokens, heads, dim = values.shape
            size = {
                "kv": 2,
                "block": num_blocks or max(blocks) + 2,
                "token": block_size,
                "head": heads,
                "dim": dim,
            }
            axes = order.split()
            memory = torch.full([size[axis] for axis in axes], NAN).to(values.dtype).to(device)
            self.tensors[name] = memory.permute([axes.index(axis) for axis in DIMS.split()])
            token = torch.arange(self.tokens)
            block = torch.tensor(self.blocks)[token // block_size]
            bits(self.tensors[name])[:, block, token % block_size] = bits(values).to(device)
        self.pool = KVPool.from_tensors(self.tensors, DIMS, **options)

    def row(self, layer, token, head=0, kv=0):
        block = self.blocks[token // self.block_size]
        return self.tensors[f"layers.{layer}"][kv, block, token % self.block_size, head]

    def put(self, value, layer, token, head=0, kv=0, element=0):
        row = self.row(layer, token, head, kv)
        bits(row)[element] = bits(torch.tensor(value).to(row.dtype))

    def flip(self, layer, token, head=0, kv=0, element=0, bit=0):
        bits(self.row(layer, token, head, kv))[element] ^= 1 << bit

    def scan(self):
        return self.pool.scan(self.blocks, self.tokens, digest=True)

    @property
    def total(self):
        return self.scan().digest.total
