"""Products that take in the work before and after them: how many kernels run, and their values."""

import numpy as np
import pytest

import unipool.core as mx
from support import same, to_numpy
from unipool import pool

WIDTH, HEADS, HEAD = 128, 4, 32
TOLERANCE = {mx.float32: 1e-4, mx.bfloat16: 4e-2}


def normal(*shape, dtype=mx.float32):
    x = (mx.random.normal(shape) / (shape[-1] ** 0.5 if len(shape) == 2 else 1)).astype(dtype)
    mx.eval(x)
    return x


def layer(columns, dtype, bits=None, bias=False):
    w, b = normal(columns, WIDTH, dtype=dtype), normal(columns, dtype=dtype)
    packed = bits and mx.quantize(w, bits=bits)
    mx.eval(packed)

    def apply(x, keep):
        y = keep(mx.quantized_matmul(x, *packed, bits=bits) if bits else x @ w.T)
        return keep(y + b) if bias else y

    return apply


def check(program, dtype, kernels=None):
    """Compares `program` with itself evaluated one operation at a time."""

    def at_once(x):
        mx.eval(x)
        return x

    want = program(at_once)
    mx.eval(want)
    for _ in range(3):
        got = program(lambda x: x)
        pool.reset_stats()
        mx.eval(got)
        assert pool.stats()["cpu_fallbacks"] == 0
        assert kernels is None or pool.stats()["kernels"] == kernels
        for x, y in zip(got, want, strict=True):
            same(x, to_numpy(y), rtol=TOLERANCE[dtype], atol=TOLERANCE[dtype])


def norm_is_apart(device, dtype, rows):
    """The many blocks of CUDA's skinny GEMM would each repeat it."""
    return device == mx.gpu and mx.device_info()["api"] == "cuda" and dtype != mx.float32 and rows > 1


def cache(batch, dtype):
    x = mx.full((batch, HEADS, 9, HEAD), 7, dtype)
    mx.eval(x)
    return x


@pytest.mark.parametrize(
    "dtype, bits, bias, batch, traditional, joined",
    [
        (mx.float32, None, False, 1, False, False),
        (mx.bfloat16, 4, True, 1, True, False),
        (mx.bfloat16, None, True, 3, False, False),
        (mx.float32, 8, False, 2, True, True),
        (mx.bfloat16, 4, True, 11, False, False),
    ],
)
def test_a_norm_three_products_rope_and_cache_writes_are_one_kernel(
    dtype, bits, bias, batch, traditional, joined, device
):
    x, weight = normal(batch, 1, WIDTH, dtype=dtype), normal(WIDTH, dtype=dtype)
    layers = (
        [layer(3 * WIDTH, dtype, bits)] if joined else [layer(WIDTH, dtype, bits, bias) for _ in range(3)]
    )
    offset = mx.array([7 * example for example in range(batch)]) if batch > 2 else 5

    def program(keep):
        normed = keep(mx.fast.rms_norm(x, weight, 1e-5))
        parts = [apply(normed, keep) for apply in layers]
        parts = mx.split(parts[0], 3, axis=-1) if joined else parts
        q, k, v = (part.reshape(batch, 1, HEADS, HEAD).transpose(0, 2, 1, 3) for part in parts)
        q, k = (
            keep(mx.fast.rope(y, HEAD, traditional=traditional, base=1e4, scale=0.5, offset=offset))
            for y in (q, k)
        )
        keys, values = cache(batch, dtype), cache(batch, dtype)
        keys[..., 5:6, :], values[..., 5:6, :] = k, v
        return q, keys, values

    check(program, dtype, kernels=1 + norm_is_apart(device, dtype, batch))


@pytest.mark.parametrize("dtype, bits", [(mx.float32, None), (mx.bfloat16, 4)])
def test_a_gated_mlp_with_its_norm_and_residuals_is_two_kernels(dtype, bits, device):
    x, update, weight = (
        normal(2, 1, WIDTH, dtype=dtype),
        normal(2, 1, WIDTH, dtype=dtype),
        normal(WIDTH, dtype=dtype),
    )
    gate, up, down = (layer(WIDTH, dtype, bits) for _ in range(3))
    swiglu = mx.compile(lambda a, b: a * mx.sigmoid(a) * b)

    def program(keep):
        h = keep(x + update)
        normed = keep(mx.fast.rms_norm(h, 1 + weight, 1e-5))
        return [h + down(keep(swiglu(gate(normed, keep), up(normed, keep))), keep)]

    check(program, dtype, kernels=2 + norm_is_apart(device, dtype, 2))


@pytest.mark.parametrize("rows, width", [(20, 1024), (100, 2048)])
def test_a_batch_gets_its_gates_and_residuals_from_the_products(rows, width, cuda):
    x = normal(rows, 1, width, dtype=mx.bfloat16)
    gate, up, down = (
        mx.quantize(normal(*shape, dtype=x.dtype)) for shape in [(576, width)] * 2 + [(width, 576)]
    )
    mx.eval(gate, up, down)

    def program(keep):
        gates, values = (keep(mx.quantized_matmul(x, *weights)) for weights in (gate, up))
        return [x + keep(mx.quantized_matmul(keep(mx.sigmoid(gates) * values), *down))]

    check(program, x.dtype, kernels=2)


def test_a_norm_of_each_head_shares_a_kernel_with_rope_and_the_cache_write(device):
    k, weight, offsets = normal(2, HEADS, 1, HEAD), normal(HEAD), mx.array([3, 8])

    def program(keep):
        keys, normed = cache(2, mx.float32), keep(mx.fast.rms_norm(k, weight, 1e-5))
        keys[..., 3:4, :] = keep(mx.fast.rope(normed, HEAD, traditional=False, base=1e4, scale=1, offset=3))
        return [keys]

    def with_offsets(keep):
        normed = keep(mx.fast.layer_norm(k, weight, weight, 1e-5))
        return [
            mx.fast.rope(
                normed, HEAD, traditional=True, base=None, scale=1, offset=offsets, freqs=weight[:16] + 9
            )
        ]

    check(program, mx.float32, kernels=1)
    check(with_offsets, mx.float32)


def held_parts(x, w, keep):
    normed = keep(mx.fast.rms_norm(x, None, 1e-5))
    product = keep(normed @ w.T)
    return normed, product, mx.exp(product), normed @ w[:7].T + 1


def dependent_siblings(x, w, keep):
    first = keep(x @ w.T)
    return [keep(x @ (w * first[0]).T) + keep(first @ w.T), mx.exp(first)]


def epilogue_reads_prologue(x, w, keep):
    y = keep(mx.tanh(x))
    return [y * keep(y @ w.T) + y.sum()]


def other_layouts(x, w, keep):
    return mx.exp(keep(x[::-1] @ w)), keep(x[::-1] @ w[:, ::-1].T) + 1, mx.sin(keep(x @ w[:1].T))


def mixed_rows(x, w, keep):
    return (
        keep(x @ w.T).reshape(-1) * mx.arange(3 * WIDTH),
        mx.exp(keep(x @ w[:6].T).reshape(2, 9)),
        (x @ w.T).T + 1,
    )


def many_siblings(x, w, keep):
    y = keep(x + 1)
    products = [keep(y @ w[start : start + 16].T) for start in range(6)]
    return [products[0] * products[1] * products[2], *map(mx.cos, products[3:])]


def writes_into_what_it_reads(x, w, keep):
    target = keep(x * 1)
    mx.eval(target)
    target[1:] = keep(keep(target[:-1] @ w.T) + target[1:])
    target[:2] = keep(target[1:] * 2)
    square = keep(x * 2)
    mx.eval(square)
    square[:, 1:] = keep(square @ w[1:].T)
    return [target, square]


@pytest.mark.parametrize(
    "program",
    [
        held_parts,
        dependent_siblings,
        epilogue_reads_prologue,
        other_layouts,
        mixed_rows,
        many_siblings,
        writes_into_what_it_reads,
    ],
)
def test_products_that_cannot_take_everything_in(program, device):
    x, w = normal(3, WIDTH), normal(WIDTH, WIDTH)
    check(lambda keep: program(x, w, keep), mx.float32)


def test_a_cache_that_is_read_before_it_is_written_is_not_copied(device):
    x, wq, wk, keys = normal(1, WIDTH), normal(WIDTH, WIDTH), normal(WIDTH, WIDTH), normal(512, WIDTH)
    scores = (x @ wq.T) @ keys[:500].T
    keys[500:501] = x @ wk.T
    pool.reset_stats()
    mx.eval(scores, keys)
    assert pool.stats()["allocated_bytes"] < keys.nbytes / 4


def test_a_cache_that_is_held_keeps_its_values(device):
    x, w, before = normal(1, WIDTH), normal(WIDTH, WIDTH), cache(1, mx.float32)
    after = mx.array(before)
    after[..., 2:3, :] = (x @ w.T).reshape(1, HEADS, 1, HEAD)
    same(after[0, :, 2].reshape(-1), (np.array(x) @ np.array(w).T)[0], atol=1e-5)
    assert (before == 7).all().item() and (after[..., 3:, :] == 7).all().item()
