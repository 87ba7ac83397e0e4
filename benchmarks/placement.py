#!/usr/bin/env python3
"""Times workloads on the CPU, on the GPU and on `mx.auto`; prints median milliseconds.

It needs a GPU. Each timed call records its graph, evaluates it and reads one element of each result.
"""

import statistics
import time
from collections.abc import Callable

import numpy as np

import unipool.core as mx

Call = Callable[[], list[mx.array]]


def evaluated(*shape: int) -> mx.array:
    x = mx.random.normal(shape) * 0.02
    mx.eval(x)
    return x


def tiny_arrays() -> Call:
    xs = [evaluated(16) for _ in range(200)]
    return lambda: [mx.exp(x) for x in xs]


def tiny_products() -> Call:
    x, w = evaluated(4, 16), evaluated(16, 16)

    def chain() -> list[mx.array]:
        y = x
        for _ in range(50):
            y = mx.tanh(y @ w)
        return [y]

    return chain


def large_elementwise() -> Call:
    x = evaluated(8192, 8192)
    return lambda: [mx.tanh(x * x + x).sum()]


def large_products() -> Call:
    x, w = evaluated(2048, 2048), evaluated(2048, 2048)
    return lambda: [mx.softmax(mx.tanh(x @ w) @ w, axis=-1).max()]


def product_beside_tiny_arrays() -> Call:
    x, xs = evaluated(4096, 4096), [evaluated(16) for _ in range(500)]
    return lambda: [(x @ x).max(), *(mx.exp(tiny) for tiny in xs)]


def fresh_data_used_once() -> Call:
    data = np.ones(2**25, np.float32)
    return lambda: [mx.array(data).sum()]


def fresh_data_multiplied() -> Call:
    data = np.ones((3072, 3072), np.float32)
    return lambda: [((x := mx.array(data)) @ x).max()]


def host_data_used_again() -> Call:
    x = mx.array(np.ones(2**26, np.float32))
    return lambda: [mx.exp(x).sum()]


def median_ms(call: Call) -> float:
    times = []
    for _ in range(60):
        start = time.perf_counter()
        results = call()
        mx.eval(results)
        results[0].reshape(-1)[0].item()
        times.append(time.perf_counter() - start)
    return statistics.median(times[20:]) * 1e3


def main() -> None:
    print(f"{'workload':28}{'cpu':>10}{'gpu':>10}{'auto':>10}{'auto/best':>11}")
    for workload in (
        tiny_arrays,
        tiny_products,
        large_elementwise,
        large_products,
        product_beside_tiny_arrays,
        fresh_data_used_once,
        fresh_data_multiplied,
        host_data_used_again,
    ):
        times = []
        for device in (mx.cpu, mx.gpu, mx.auto):
            mx.set_default_device(device)
            times.append(median_ms(workload()))
        columns = "".join(f"{ms:10.3f}" for ms in times)
        print(f"{workload.__name__:28}{columns}{times[2] / min(times[:2]):11.2f}")


if __name__ == "__main__":
    main()
