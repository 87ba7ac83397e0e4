#!/usr/bin/env python3
"""Times getting 1 GiB into the pool, from NumPy and from a cached file, beside the usual way to copy it.

Each figure is the least of five, in milliseconds, into fresh memory.
"""

import tempfile
import time
from collections.abc import Callable

import numpy as np
import safetensors.numpy

import unipool.core as mx


def least_ms(call: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        mx.clear_cache()
        start = time.perf_counter()
        result = call()
        mx.eval(result)
        times.append(time.perf_counter() - start)
        del result
    return min(times) * 1e3


def main() -> None:
    mx.set_default_device(mx.cpu)
    ones = np.ones(1 << 28, np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/weights.safetensors"
        safetensors.numpy.save_file({f"w{n}": part for n, part in enumerate(np.split(ones, 16))}, path)
        calls: dict[str, Callable[[], object]] = {
            "mx.asarray(copy=False)": lambda: mx.asarray(ones, copy=False),
            "mx.array": lambda: mx.array(ones),
            "ndarray.copy": ones.copy,
            "mx.load": lambda: mx.load(path),
            "safetensors.numpy.load_file": lambda: safetensors.numpy.load_file(path),
        }
        for name, call in calls.items():
            print(f"{name:30}{least_ms(call):10.3f}")


if __name__ == "__main__":
    main()
