#!/usr/bin/env python3
"""Times workloads all on the CPU, all on the GPU, and as `mx.auto` places them.

A figure is the median of a call in milliseconds, including the wait for its results.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import unipool.core as mx

Workload = Callable[[], Any]


def normal(*shape: int) -> mx.array:
    values = mx.random.normal(shape)
    mx.eval(values)
    return values


def tiny_arrays() -> Workload:
    xs = [normal(16) for _ in range(100)]
    return lambda: [mx.exp(x).sum() for x in xs]


def scalar_loop() -> Workload:
    x = normal(16)
    return lambda: [(x * step).sum().item() for step in range(50)]


def large_elementwise() -> Workload:
    x = normal(8192, 8192)
    return lambda: mx.tanh(x) * x


def large_matmul() -> Workload:
    x = normal(4096, 4096)
    return lambda: x @ x


def fresh_from_numpy() -> Workload:
    values = np.ones(1 << 24, np.float32)
    return lambda: mx.array(values).sum().item()


def matmul_beside_tiny_calls() -> Workload:
    x, xs = normal(4096, 4096), [normal(16) for _ in range(500)]
    return lambda: [x @ x, *(mx.exp(each) for each in xs)]


def median_ms(call: Workload) -> float:
    times: list[float] = []
    for _ in range(3):
        mx.eval(call())
    stop = time.perf_counter() + 0.3
    while len(times) < 3 or time.perf_counter() < stop:
        start = time.perf_counter()
        mx.eval(call())
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def main() -> None:
    print(f"{'workload':28}{'cpu':>10}{'gpu':>10}{'auto':>10}{'auto/best':>11}")
    for make in (
        tiny_arrays,
        scalar_loop,
        large_elementwise,
        large_matmul,
        fresh_from_numpy,
        matmul_beside_tiny_calls,
    ):
        times = []
        for device in (mx.cpu, mx.gpu, mx.auto):
            mx.set_default_device(device)
            times.append(median_ms(make()))
        cpu, gpu, auto = times
        print(f"{make.__name__:28}{cpu:10.3f}{gpu:10.3f}{auto:10.3f}{auto / min(cpu, gpu):11.2f}", flush=True)


if __name__ == "__main__":
    main()
