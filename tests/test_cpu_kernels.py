"""The CPU's kernels at sizes that the table of operations does not reach, against NumPy in float64."""

import sys

import numpy as np
import pytest

import unipool.core as mx
from support import python, same, to_numpy


@pytest.mark.parametrize("length", [6, 16, 18, 30, 60, 64, 250, 400, 2048])
def test_real_transforms_of_many_lines(length):
    random = np.random.default_rng(length)
    signal = random.standard_normal((69, length), np.float32)
    spectrum = random.standard_normal((69, length + 2), np.float32).view(np.complex64)
    for got, want in [
        (mx.fft.rfft(mx.array(signal)), np.fft.rfft(signal.astype(float))),
        (mx.fft.irfft(mx.array(spectrum)), np.fft.irfft(spectrum.astype(complex))),
    ]:
        same(got, want, atol=1e-6 * np.abs(want).max())


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.complex64], ids=str)
@pytest.mark.parametrize("shape", [(3,), (3, 40), (70_000, 32)])
def test_scatters_add_many_updates_to_one_place_accurately(shape, dtype):
    count, step = 2**17 if shape[1:] else 2**22, mx.array(0.01).astype(dtype)
    places = mx.arange(count) % 2 * 2
    updates = mx.broadcast_to(mx.contiguous(mx.full(shape[1:], step)), (count, *shape[1:]))
    want = np.ones(shape, complex)
    want[[0, 2]] += count // 2 * to_numpy(step).astype(complex)
    same(mx.ones(shape, dtype).at[places].add(updates), want, rtol=5e-4 if dtype == mx.float16 else 1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.int64])
@pytest.mark.parametrize(
    "shape", [(2,) * 15, (3,) * 9, (4, 2, 5, 3, 2, 7, 2, 3), (300, 4, 4), (3, 500, 2, 2)]
)
def test_permutations_of_many_short_axes(shape, dtype):
    random = np.random.default_rng(len(shape))
    values = random.integers(0, 50, shape).astype(dtype)
    x, rank = mx.array(values), len(shape)
    for order in [range(rank)[::-1], *(random.permutation(rank) for _ in range(4))]:
        order = [int(axis) for axis in order]
        turned, want = x.transpose(order), values.transpose(order)
        same(turned + 1, want + 1)
        same(
            turned[::-1, ..., ::-1] + mx.array(want) + mx.arange(want.shape[-1]),
            want[::-1, ..., ::-1] + want + np.arange(want.shape[-1]),
        )
        same(turned.max(tuple(range(0, rank, 2))), want.max(tuple(range(0, rank, 2))))
        target = mx.zeros([length + 1 for length in want.shape[-2:]], x.dtype) + mx.zeros_like(
            turned[..., :1, :1]
        )
        target[..., 1:, 1:] = turned
        same(target[..., 1:, 1:], want)


@pytest.mark.parametrize("columns", [1, 3])
def test_long_complex_products_are_summed_in_blocks(columns):
    a, b = mx.full((2, 2**21), 0.1 + 0.1j), mx.ones((2**21, columns), mx.complex64)
    same(a @ b, np.full((2, columns), 2**21 * (0.1 + 0.1j)), rtol=2e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the address space")
@pytest.mark.parametrize(
    "call",
    [
        "mx.fft.fft(mx.ones(20_000_003, mx.complex64))",
        "mx.conv1d(mx.ones((1, 2**26, 1)), mx.ones((1, 2**26, 1)))",
        "mx.zeros((4, 64), mx.bfloat16).at[zeros(2**26)].add(mx.arange(64).astype(mx.bfloat16))",
        "mx.linalg.lu_factor(mx.ones((80_000_000, 1)))",
    ],
)
def test_running_out_of_working_memory_is_an_error(call):
    code = f"""
        import resource
        zeros = lambda count: mx.broadcast_to(mx.array(0, mx.uint32), (count,))
        mx.eval(mx.ones(2**20) + 1)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (2**30 - 2**20),) * 2)
        try:
            mx.eval({call})
        except MemoryError:
            print("refused", mx.ones(3).sum().item())
    """
    assert python(code, UNIPOOL_GPU="none", UNIPOOL_THREADS="1", MALLOC_ARENA_MAX="1") == "refused 3.0"
