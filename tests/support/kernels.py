"""Runs Metal source in one call."""

import functools
import os
import sys

import numpy as np

import unipool.core as mx
from support import missing

MAKING = ("header", "ensure_row_contiguous", "atomic_outputs", "compile_options")


def record(source, outputs, grid, group, inputs=None, **more):
    """Records a kernel. `inputs` and `outputs` are by name, and a number stands for a grid of one axis."""
    inputs = inputs or {}
    making = {key: more.pop(key) for key in MAKING if key in more}
    kernel = mx.fast.metal_kernel("mine", list(inputs), list(outputs), source, **making)
    return kernel(
        inputs=[mx.array(value) if isinstance(value, np.ndarray) else value for value in inputs.values()],
        output_shapes=[shape for shape, _ in outputs.values()],
        output_dtypes=[dtype for _, dtype in outputs.values()],
        grid=grid if isinstance(grid, tuple) else (grid, 1, 1),
        threadgroup=group if isinstance(group, tuple) else (group, 1, 1),
        **more,
    )


@functools.cache
def has_nvrtc():
    try:
        mx.fast._compile_for_cuda(record("", {"y": ((1,), mx.int32)}, 1, 1)[0], 90)
    except RuntimeError as error:
        if "nvidia-cuda-nvrtc" not in str(error):
            raise
    else:
        return True
    if sys.platform == "linux" and os.environ.get("UNIPOOL_TEST_STRICT") == "1":
        missing("NVRTC")
    return False


def run(*arguments, **keywords):
    """Like `record`, but on the CPU it also checks that NVRTC takes the kernel."""
    results = record(*arguments, **keywords)
    if mx.default_device() == mx.cpu and has_nvrtc():
        mx.fast._compile_for_cuda(results[0], 90)
    mx.eval(results)
    return results
