#!/usr/bin/env python3
"""Rates in the products and the attention of language models, over kinds of shapes.

    layers.py [gpu] [products] [attention]

Each figure is that of the fastest call. Weights are taken in turn from more copies than the caches hold.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import unipool.core as mx

GPU = "gpu" in sys.argv
COLD_BYTES = 300 << 20 if GPU else 200 << 20
# The weights that one timed call reads.
WEIGHTS_A_CALL = 8 << 30 if GPU else 40 << 20
ROWS = (1, 2, 8, 9, 16, 17, 32, 33, 64, 65, 128) if GPU else (1, 2, 3, 4, 8, 13, 16, 17, 32, 128, 512)
MATRICES = [(14336, 4096), (14001, 4160)] if GPU else [(1536, 576), (576, 1536), (1001, 1984), (4096, 4096)]
# Queries and keys, and then the sequences, heads and groups that they come in.
LENGTHS = [(1, 2000), (1, 16000), (4, 16000), (128, 16000)]
LENGTHS += [(17, 16000), (2001, 2001)] if GPU else [(128, 128), (1000, 1000)]
BATCH, HEADS, GROUPS = (8, 32, 8) if GPU else (1, 8, 2)


def fastest(call: Callable[[], Any]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.1:
        start = time.perf_counter()
        mx.eval(call())
        times.append(time.perf_counter() - start)
    return min(times)


def normal(*shape: int) -> Any:
    return mx.random.normal(shape).astype(mx.bfloat16)


def product_rates(outputs: int, inputs: int, bits: int) -> None:
    weight = normal(outputs, inputs)
    parts = mx.quantize(weight, 64, bits) if bits < 16 else [weight]
    size = sum(part.nbytes for part in parts)
    copies = [[part + 0 * mx.ones_like(part) for part in parts] for _ in range(COLD_BYTES // size + 1)]
    mx.eval(copies)

    def seconds(rows: int) -> float:
        x, count = normal(rows, inputs), max(1, WEIGHTS_A_CALL // (outputs * inputs * (1 + rows // 8)))

        def call() -> list[Any]:
            taken = [copies.pop(0) for _ in range(min(count, len(copies)))]
            copies.extend(taken)
            return [mx.quantized_matmul(x, *w, bits=bits) if bits < 16 else x @ w[0].T for w in taken]

        return fastest(call) / min(count, len(copies))

    times = [seconds(rows) for rows in ROWS]
    rates = "".join(f"{2e-9 * rows * outputs * inputs / each:8.0f}" for rows, each in zip(ROWS, times))
    print(f"{outputs:5} x {inputs:4} {bits:4}{size / times[0] / 1e9:6.1f}{rates}")


def products() -> None:
    print("GB/s with one row, then GFLOP/s by rows")
    print("     weights bits  GB/s" + "".join(f"{rows:8}" for rows in ROWS))
    for outputs, inputs in MATRICES:
        for bits in (16, 8, 4, 3):
            product_rates(outputs, inputs, bits)


def attention_rate(features: int, queries: int, keys: int) -> float:
    q, (k, v) = (
        normal(BATCH, HEADS, queries, features),
        (normal(BATCH, GROUPS, keys, features) for _ in range(2)),
    )
    seconds = fastest(
        lambda: mx.fast.scaled_dot_product_attention(q, k, v, scale=features**-0.5, mask="causal")
    )
    return 4e-9 * BATCH * HEADS * features * queries * (keys - (queries - 1) / 2) / seconds


def attention() -> None:
    sizes = (40, 64, 72, 80, 96, 128, 256)
    print(f"Causal bf16 attention, {HEADS} heads in {GROUPS} groups: GFLOP/s by head size")
    print("queries  keys" + "".join(f"{size:8}" for size in sizes))
    for queries, keys in LENGTHS:
        print(
            f"{queries:7}{keys:6}" + "".join(f"{attention_rate(size, queries, keys):8.0f}" for size in sizes)
        )


if __name__ == "__main__":
    mx.set_default_device(mx.gpu if GPU else mx.cpu)
    for part in [word for word in sys.argv[1:] if word != "gpu"] or ["products", "attention"]:
        {"products": products, "attention": attention}[part]()
