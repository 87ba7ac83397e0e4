"""Attention whose added mask is a product, as in multi-head latent attention."""

import numpy as np
import pytest

import unipool.core as mx
from support import peak_memory, same, to_numpy

BATCH, HEADS, DEPTH, TURNED, WIDTH, SCALE = 2, 4, 32, 16, 24, 0.2
TOLERANCE = {mx.float32: 2e-5, mx.float16: 4e-3, mx.bfloat16: 3e-2}


def operands(queries, keys, dtype=mx.float32, groups=HEADS, shared=1):
    rng = np.random.default_rng(0)
    shapes = [
        (HEADS, queries, DEPTH),
        (groups, keys, DEPTH),
        (groups, keys, WIDTH),
        (HEADS, queries, TURNED),
        (shared, keys, TURNED),
    ]
    arrays = [mx.array(rng.standard_normal((BATCH, *shape)), dtype) for shape in shapes]
    mx.eval(arrays)
    return arrays


def causal(queries, keys):
    return mx.arange(keys - queries, keys)[:, None] >= mx.arange(keys)[None]


def padded(queries, keys):
    """The first queries of the second example see no key."""
    return causal(queries, keys) & (mx.array([0, keys - queries + 3])[:, None, None, None] <= mx.arange(keys))


MASKS = {"none": lambda queries, keys: None, "causal": causal, "padded": padded}


def attend(q, k, v, q_turned, k_turned, mask, scale=SCALE, **options):
    scores = (q_turned * scale) @ k_turned.swapaxes(-1, -2)
    if mask is not None:
        scores = mx.where(mask, scores, mx.array(mx.finfo(scores.dtype).min, scores.dtype))
    return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=scores, **options)


def formula(xp, q, k, v, q_turned, k_turned, mask, scale=SCALE):
    k, v, k_turned = (xp.repeat(side, HEADS // side.shape[1], 1) for side in (k, v, k_turned))
    scores = scale * (q @ k.swapaxes(-1, -2) + q_turned @ k_turned.swapaxes(-1, -2))
    scores = scores if mask is None else xp.where(mask, scores, -1e30)
    weights = xp.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def exact(arrays, mask, scale=SCALE):
    wide = [to_numpy(array).astype(np.float64) for array in arrays]
    return formula(np, *wide, mask if mask is None else np.array(mask), scale)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_values(mask, dtype, device):
    arrays = operands(70, 131, dtype)
    same(attend(*arrays, mask(70, 131)), exact(arrays, mask(70, 131)), atol=TOLERANCE[dtype])


@pytest.mark.parametrize(
    "groups, shared, scale", [(2, 1, SCALE), (4, 4, SCALE), (2, 4, SCALE), (4, 1, -0.3), (4, 1, 1.5)]
)
def test_any_sharing_of_keys_and_any_scale(groups, shared, scale, device):
    arrays = operands(64, 64, groups=groups, shared=shared)
    same(attend(*arrays, causal(64, 64), scale), exact(arrays, causal(64, 64), scale), atol=1e-4)


@pytest.mark.parametrize("mask", [None, padded], ids=["none", "padded"])
@pytest.mark.parametrize("option", ["sinks", "window_size"])
def test_sinks_and_windows_give_what_they_give_with_stored_scores(mask, option, device):
    options = {option: mx.arange(HEADS, dtype=mx.float32) if option == "sinks" else 9}
    q, k, v, q_turned, k_turned = arrays = operands(70, 70)
    scores = (q_turned * SCALE) @ k_turned.swapaxes(-1, -2)
    scores = mx.where(mask(70, 70), scores, mx.finfo(mx.float32).min) if mask else scores
    mx.eval(scores)
    want = mx.fast.scaled_dot_product_attention(q, k, v, scale=SCALE, mask=scores, **options)
    same(attend(*arrays, mask and mask(70, 70), **options), want, atol=2e-5)


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_no_scores_are_stored(mask, device):
    arrays = operands(1024, 1024)
    assert peak_memory(lambda: attend(*arrays, mask(1024, 1024))) < BATCH * HEADS * 1024**2 * 4 / 2


@pytest.mark.parametrize(
    "transform", [lambda f: f, mx.compile, mx.checkpoint], ids=["plain", "compile", "checkpoint"]
)
@pytest.mark.parametrize("mask", [causal, padded], ids=["causal", "padded"])
def test_gradients(mask, transform, device):
    arrays = operands(64, 80)
    gradient = lambda f: mx.grad(lambda arrays: mx.sin(f(*arrays, mask(64, 80))).sum())(arrays)
    for got, want in zip(gradient(transform(attend)), gradient(lambda *given: formula(mx, *given))):
        same(got, want, atol=1e-4)


def test_the_gradient_of_the_mask_itself(device):
    q, k, v, q_turned, k_turned = operands(64, 64)
    scores = lambda: q_turned @ k_turned.swapaxes(-1, -2)
    fused = lambda mask: mx.fast.scaled_dot_product_attention(q, k, v, scale=SCALE, mask=mask).square().sum()
    plain = lambda mask: (mx.softmax(SCALE * q @ k.swapaxes(-1, -2) + mask, -1) @ v).square().sum()
    same(mx.grad(fused)(scores()), mx.grad(plain)(scores()), atol=1e-4)
