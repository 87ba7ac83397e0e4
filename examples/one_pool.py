"""Sums NumPy's ones on the GPU, the CPU and the GPU again. An argument sets their number, as a power of 2."""

import sys
import time

import numpy as np

import unipool
import unipool.core as mx

count = 2 ** int(sys.argv[1] if len(sys.argv) > 1 else 28)
gpu = mx.gpu if mx.is_available(mx.gpu) else mx.cpu
ones = mx.asarray(np.ones(count, np.float32), copy=False)

for device in (gpu, mx.cpu, gpu):
    unipool.pool.reset_stats()
    start = time.perf_counter()
    total = mx.sum(ones, stream=device).item()
    seconds = time.perf_counter() - start
    copied = unipool.pool.stats()["copied_bytes"]
    speed = f"{seconds * 1e3:.1f} ms, {ones.nbytes / seconds / 1e9:.1f} GB/s"
    print(f"{device.name}: sum {total:.0f}, {copied} bytes copied, {speed}")
