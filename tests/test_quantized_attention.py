"""Attention over a quantized cache, spelled out as programs do it, against float64."""

import numpy as np
import pytest

import unipool.core as mx
from support import same, to_numpy
from unipool import pool

ROOM = 300


def cached(batch, groups, length, features, dtype, **format):
    """The first lines of a larger cache, and their values."""
    parts = mx.quantize(
        mx.random.normal((batch, groups, max(ROOM, length), features)).astype(dtype), **format
    )
    parts = [part[:, :, None, :length] for part in parts]
    mx.eval(parts)
    return parts, to_numpy(mx.dequantize(*parts, **format)).astype(np.float64)


def attend(q, keys, values, mask=None, **format):
    scores = mx.quantized_matmul(q, *keys, transpose=True, **format)
    if isinstance(mask, str):
        queries, length = scores.shape[-2:]
        mask = mx.arange(length - queries, length)[:, None] >= mx.arange(length)[None]
    if mask is not None and mask.dtype != mx.bool_:
        scores += mask
    elif mask is not None:
        scores = mx.where(mask, scores, mx.finfo(scores.dtype).min)
    return mx.quantized_matmul(mx.softmax(scores, axis=-1, precise=True), *values, transpose=False, **format)


def reference(q, keys, values, mask=True):
    scores = np.where(mask, to_numpy(q) @ keys.swapaxes(-1, -2), -1e30)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ values


@pytest.mark.parametrize(
    "dtype, bits, group_size, sharing, queries, length, depth, width",
    [
        (mx.bfloat16, 8, 64, 4, 1, 37, 128, 128),
        (mx.float16, 8, 32, 1, 1, 299, 96, 32),
        (mx.float16, 4, 64, 7, 3, 131, 64, 192),
        (mx.float16, 2, 128, 2, 8, 9, 128, 128),
        (mx.float32, 4, 32, 3, 1, 700, 32, 64),
        (mx.float32, 2, 32, 5, 1, 258, 64, 32),
        (mx.float32, 8, 64, 6, 2, 129, 576, 512),
        (mx.float16, 8, 64, 6, 2, 329, 576, 512),
        (mx.bfloat16, 4, 128, 4, 1, 900, 256, 256),
        (mx.float16, 8, 64, 6, 2, 2100, 64, 128),
        (mx.float16, 6, 64, 2, 1, 50, 64, 64),
        (mx.float16, 8, 64, 2, 70, 150, 64, 64),
    ],
)
def test_values(dtype, bits, group_size, sharing, queries, length, depth, width, device):
    format = {"bits": bits, "group_size": group_size}
    (keys, k), (values, v) = (cached(2, 3, length, size, dtype, **format) for size in (depth, width))
    q = (mx.random.normal((2, 3, sharing, queries, depth)) / depth**0.5).astype(dtype)
    causal = np.arange(length - queries, length)[:, None] >= np.arange(length)
    # One key weighs about 1 / length, which is well above these.
    tolerance = {mx.bfloat16: 8e-3, mx.float16: 2e-3, mx.float32: 1e-5}[dtype]
    got = attend(q, keys, values, "causal" if queries > 1 else None, **format)
    same(got, reference(q, k, v, causal), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("kind", ["padding", "shifted", "strict"])
def test_other_masks_keep_their_meaning(kind, device):
    (keys, k), (values, v) = (cached(2, 2, 20, 64, mx.float16, bits=8) for _ in range(2))
    q = (mx.random.normal((2, 2, 2, 3, 64)) / 8).astype(mx.float16)
    mask = {
        # The second example sees nothing, and so all keys alike.
        "padding": lambda: mx.arange(20) >= mx.array([4, 20]).reshape(2, 1, 1, 1, 1),
        "shifted": lambda: mx.arange(5, 8)[:, None] >= mx.arange(20)[None],
        "strict": lambda: mx.arange(17, 20)[:, None] > mx.arange(20)[None],
    }[kind]
    same(attend(q, keys, values, mask(), bits=8), reference(q, k, v, np.array(mask())), atol=2e-3)


def test_a_mask_that_is_added_needs_no_scores_either(device):
    (keys, k), (values, v) = (cached(2, 2, 200, 64, mx.float16, bits=8) for _ in range(2))
    q, keep = (
        (mx.random.normal((2, 2, 2, 3, 64)) / 8).astype(mx.float16),
        mx.random.uniform(shape=(3, 200)) < 0.5,
    )
    bias = mx.where(keep, 0, -mx.inf).astype(mx.float16)
    mx.eval(q, bias)
    got = attend(q, keys, values, bias, bits=8)
    pool.reset_stats()
    mx.eval(got)
    assert pool.stats()["kernels"] == 1
    same(got, reference(q, k, v, np.array(keep)), atol=2e-3)


def test_a_token_reads_the_cache_in_place(device):
    (keys, _), (values, _) = (cached(1, 2, 290, 64, mx.bfloat16, bits=8) for _ in range(2))
    q = mx.ones((1, 2, 4, 1, 64), mx.bfloat16)
    mx.eval(q)
    pool.reset_stats()
    mx.eval(attend(q, keys, values, bits=8))
    stats = pool.stats()
    assert (stats["kernels"], stats["cpu_fallbacks"]) == (1, 0) and stats["allocated_bytes"] < keys[0].nbytes


def test_a_prompt_holds_no_matrix_of_scores(device):
    (keys, _), (values, _) = (cached(1, 1, 1024, 32, mx.float16, bits=4, group_size=32) for _ in range(2))
    q = mx.ones((1, 1, 2, 512, 32), mx.float16)
    mx.eval(q)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mx.eval(attend(q, keys, values, "causal", bits=4, group_size=32))
    assert mx.get_peak_memory() - before < 512 * 1024


def test_gradients_and_compiled_functions_see_the_composition(device):
    (keys, k), (values, v) = (cached(1, 2, 10, 64, mx.float32, bits=8) for _ in range(2))
    q = mx.random.normal((1, 2, 2, 1, 64)) / 8
    same(mx.compile(lambda q: attend(q, keys, values, bits=8))(q), reference(q, k, v), atol=1e-5)
    k, v = (mx.array(side.astype(np.float32)) for side in (k, v))
    want = mx.grad(lambda q: (mx.softmax(q @ k.swapaxes(-1, -2), axis=-1) @ v).sum())(q)
    same(mx.grad(lambda q: attend(q, keys, values, bits=8).sum())(q), want, atol=1e-4)
