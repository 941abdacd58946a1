"""Stands for `kvguard.kernels._native`, and runs its passes in `driver.cpp` under an emulator of ARM."""

import ctypes
import os
import subprocess
import threading
from array import array
from functools import cache

import pytest

_MAX_BYTES = 1 << 27
_lock = threading.Lock()


def isas():
    return ["neon"]


def Kind(*words):
    return words


Field = Kind


class Plan:
    def __init__(self, layers, num_blocks, isa):
        self._words, self._spans = [len(layers)], []
        for layer in layers:
            self._words.append(len(layer))
            for address, stride, kind, first_head, *axes, weights in layer:
                self._words += address, stride, *kind, first_head
                for each in axes:
                    self._words += len(each), *(word for axis in each for word in axis)
                self._words += len(weights), *weights
                within = sum((size - 1) * step for each in axes for size, step in each) + (kind[0] or 1)
                self._spans.append((address, address + (num_blocks - 1) * stride + within))
        self._words.append(num_blocks)

    def scan(self, blocks, bounds, layers, digest, positions, threads, revoked):
        suspects, *tables = self._ask((blocks, bounds, layers, positions), (False, digest, threads), 3)
        return array("q", suspects).tolist(), *tables

    def locate(self, blocks, bounds, layers):
        words = array("q", *self._ask((blocks, bounds, layers, ()), (True, False, 1), 1))
        return [tuple(words[first : first + 7]) for first in range(0, len(words), 7)]

    def _ask(self, lists, options, num_answers):
        driver, regions = _driver(), _joined(self._spans)
        if sum(stop - start for start, stop in regions) > _MAX_BYTES:
            pytest.skip("the cache is too large to copy to the emulator")
        with _lock:
            driver.stdin.write(_packed([len(regions)]))
            for start, stop in regions:
                driver.stdin.write(_packed([start, stop - start]) + ctypes.string_at(start, stop - start))
            driver.stdin.write(
                _packed([*self._words, *(w for own in lists for w in (len(own), *own)), *options])
            )
            driver.stdin.flush()
            return [driver.stdout.read(8 * array("q", driver.stdout.read(8))[0]) for _ in range(num_answers)]


def _joined(spans):
    regions = []
    for start, stop in sorted(spans):
        if regions and start <= regions[-1][1]:
            regions[-1][1] = max(regions[-1][1], stop)
        else:
            regions.append([start, stop])
    return regions


def _packed(words):
    return array("Q", words).tobytes()


@cache
def _driver():
    return subprocess.Popen(os.environ["ARM_DRIVER"].split(), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
