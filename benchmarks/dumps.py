"""`make bench-dumps`: the time and the memory of `kvguard scan` and `kvguard diff` on 4 GiB."""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch
from safetensors.torch import save_file

MEASURED = """
import sys, time, kvguard.dumps.diff, kvguard.dumps.scan, kvguard.cli
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
before, began = peak(), time.perf_counter()
kvguard.cli.app(sys.argv[1:], standalone_mode=False)
print(time.perf_counter() - began, peak() - before)
"""


def measured(*arguments):
    """Returns a command's output, and its seconds and its peak MiB beyond those of the imports."""
    out = subprocess.check_output([sys.executable, "-c", MEASURED, *arguments], text=True)
    return out, *map(float, out.splitlines()[-1].split())


def read_seconds(*files):
    began, buffer = perf_counter(), bytearray(8 << 20)
    for file in files:
        with file.open("rb", buffering=0) as raw:
            while raw.readinto(buffer):
                pass
    return perf_counter() - began


def row(name, command, *files):
    read_seconds(*files)
    baseline, (_, seconds, mebibytes) = read_seconds(*files), measured(command, *files)
    print(f"| {name} | {seconds:.1f} | {seconds / baseline:.1f} | {mebibytes:.0f} |", flush=True)


def main(folder):
    layer = torch.randn(2, 2048, 16, 8, 128).half()

    def layers(own):
        return {f"layers.{number}": own.clone() for number in range(32)}

    print("| Command | seconds | times a read of the files | extra MiB |\n|---|---|---|---|")
    torch.save(layers(layer), good := folder / "good.pt")
    row("`scan`, `torch.save`", "scan", good)
    row("`diff`, alike", "diff", good, good)
    writers = {
        "`scan`, safetensors": lambda file: save_file(layers(layer), file),
        "`scan`, `.npy`": lambda file: np.save(file, layer.expand(32, *layer.shape).numpy()),
        "`scan`, `.npz`": lambda file: np.savez(file.open("wb"), **layers(layer)),
        "`scan`, all NaN": lambda file: torch.save(layers(layer * torch.nan), file),
    }
    for name, write in writers.items():
        write(other := folder / "other.npy")
        row(name, "scan", other)
    torch.save(layers(layer.roll(1, 1)), other)
    row("`diff`, every row shifted", "diff", good, other)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
