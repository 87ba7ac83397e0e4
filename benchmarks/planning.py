#!/usr/bin/env python3
"""Microseconds to record and evaluate graphs of small arrays, whose structure repeats or never does.

    planning.py [cpu|gpu]      (on unipool: `python -m unipool planning.py`)

The arrays are so small that this is the cost of planning and launching. Each figure is a median.
"""

import statistics
import sys
import time
from collections.abc import Callable

import mlx.core as mx

Step = Callable[[mx.array, mx.array], mx.array]
KINDS: dict[str, tuple[Step, Step]] = {
    "elementwise": (lambda x, w: mx.sin(x) + 1, lambda x, w: x * w[0] - x),
    "reductions": (lambda x, w: mx.softmax(x, axis=-1), lambda x, w: x[::-1] - x.mean(axis=0)),
    "layers": (
        lambda x, w: x + mx.tanh(mx.fast.rms_norm(x, None, 1e-5) @ w.T),
        lambda x, w: mx.sigmoid(x @ w.T) * (x @ w),
    ),
}


def microseconds(steps: tuple[Step, Step], length: int, repeats: bool) -> float:
    start, w = mx.ones((2, 32)), mx.eye(32)
    mx.eval(start, w)
    times = []
    for run in range(1000):
        # The bits of a number choose the steps.
        number = 0b0110100110 if repeats else run
        began = time.perf_counter()
        x = start
        for place in range(length):
            x = steps[number >> place % 10 & 1](x, w)
        mx.eval(x)
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1e6


if __name__ == "__main__":
    mx.set_default_device(mx.gpu if sys.argv[1:] == ["gpu"] else mx.cpu)
    print(f"{'':16} {'repeats':>8} {'never':>8}")
    for name, steps in KINDS.items():
        for length in (10, 100):
            figures = (microseconds(steps, length, repeats) for repeats in (True, False))
            print(f"{name:12}{length:4}", *(f"{figure:8.1f}" for figure in figures))
