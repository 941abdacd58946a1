"""Tests that the benchmark reads what it says that it reads. Speed is left to the benchmark itself."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import reduce
from operator import xor

import pytest
import torch

from kvguard import bench
from kvguard.bench import decoder, engine, measure, methods, suite
from kvguard.bench.caches import LAYOUTS, Cache, Case

TINY = {"layers": 3, "heads": 2, "head_size": 32, "tokens": 80, "least_pool_bytes": 0}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_scan_and_every_plain_read_cover_the_same_bytes(layout):
    cache, blocks = Cache(Case("fp8_e4m3", layout, **TINY)), [4, 0, 3]
    words = torch.stack(cache.tensors).view(torch.int64)[:, :, blocks]
    for read in methods.plain_reads(cache).values():
        assert read(blocks)() == reduce(xor, words.flatten().tolist()) % 2**64
    for tensor in cache.tensors:
        tensor.view(torch.uint8)[:, blocks] = 0x7F
    assert sum(found.nan for found in cache.pool.scan(range(5)).findings) == 8 * words.numel()
    cache.pool.zero(blocks)
    assert not torch.stack(cache.tensors).view(torch.uint8)[:, :, blocks].any()


def test_the_whole_suite_runs_prints_and_draws(monkeypatch, capsys, tmp_path):
    for name in ("HEADLINE", "OTHERS", "SMALL_BLOCKS"):
        monkeypatch.setattr(suite, name, [replace(case, **TINY) for case in getattr(suite, name)])
    for name in ("_BF16", "_FP8", "LONG", "ALL_NAN"):
        monkeypatch.setattr(suite, name, replace(getattr(suite, name), **TINY))
    monkeypatch.setattr(suite, "LENGTHS", (16, 80))
    monkeypatch.setattr(suite, "TENFOLD", (8, 80))
    monkeypatch.setattr(engine, "SIZES", {"cpu": engine.Sizes((2,), (2,), 128, 50, 1)})
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    bench.main("cpu", as_json=True, plot=tmp_path / "plot.svg")
    (results,) = json.loads(capsys.readouterr().out)
    assert list(results["headline"][0]["gb_per_s"]) == [
        "read",
        "scan",
        "scan_digest",
        "isnan",
        "adler32",
        "xxh3",
    ]
    assert all(
        word in bench.tables(results)
        for word in ("transposed-k", "times xxh3", "8 to 80", "extra KiB", "all NaN", "NVFP4")
    )
    assert "Adler-32" in (tmp_path / "plot.svg").read_text()


def test_the_small_decoder_runs_all_of_its_checks():
    sizes, device = decoder.Sizes(2, 128, 1, 64, 16, 1, 2), "cuda" if torch.cuda.is_available() else "cpu"
    assert "all checks on" in bench.tables({"machine": "", "engine": {"step": decoder.run(device, 2, sizes)}})
    (own := decoder.Decoder(sizes, device, True)).cache[0, 0, 0] = torch.nan
    own.step()
    own.read_results()
    assert own.findings == 4


def test_what_a_gpu_runs_imports_none_of_the_agents_requirements():
    code = (
        "import sys, pytest; sys.modules |= dict.fromkeys(['pydantic', 'zmq', 'typer', 'safetensors']);"
        "import kvguard.bench.gpu; sys.exit(pytest.main(['tests/backends', '--collect-only', '-qq']))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_methods_for_a_gpu_run(monkeypatch):
    monkeypatch.setenv("KVGUARD_BACKEND", "triton")
    monkeypatch.setattr("kvguard.bench.gpu.IN_FLIGHT", 2)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    cache = Cache(Case(**{**TINY, "layers": 1, "heads": 1, "tokens": 16}, device=device))
    assert measure.throughput(cache, 16, rounds=2)["fastest_read"].endswith("warps")
    assert measure.enqueue_microseconds(cache, rounds=1) > 0
