"""Products, convolutions and attention in tiles on Metal and Vulkan, against float64.

A device with cooperative matrices multiplies with those. A result may be off by its own rounding, and by a
few roundings of `float32` on the sizes of its terms.
"""

import functools
import math
import os

import numpy as np
import pytest

import unipool.core as mx
from support import is_software
from unipool import pool

ROUNDING = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2.0**-24, "tf32": 2.0**-24}
# What a term may lose. Where TF32 is allowed, a factor is two `bfloat16`.
TERM = {"float16": 2.0**-20, "bfloat16": 2.0**-20, "float32": 2.0**-20, "tf32": 2.0**-14}
DTYPES = pytest.mark.parametrize("kind", ROUNDING)


@pytest.fixture(autouse=True)
def on_wgpu(gpu, request):
    if mx.cuda.is_available():
        pytest.skip("the GPU is CUDA's")
    kind = request.node.callspec.params["kind"]
    has_halves = os.environ.get("UNIPOOL_WGPU_PLAIN") == "0"
    if is_software(gpu) and (kind == "tf32" or kind == "float16" and not has_halves):
        pytest.skip("without matrices it takes the way of the other dtypes")
    if is_software(gpu) and kind == "float32" and request.node.get_closest_marker("slow"):
        pytest.skip("slow on lavapipe, where only its loads and stores differ from bfloat16's")
    mx.set_tf32(kind == "tf32")
    pool.reset_stats()
    yield
    mx.set_tf32(False)
    assert pool.stats()["cpu_fallbacks"] == 0


def enough(kind, count, *sizes):
    """`count`, or for TF32 as many as make work of these sizes large enough to be rounded."""
    return max(count, 2**24 // math.prod(sizes) + 1) if kind == "tf32" else count


def normal(kind, *shape, scale=1.0):
    values = np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(scale)
    return mx.array(values).astype(getattr(mx, kind.replace("tf32", "float32")), stream=mx.cpu)


def wide(array):
    return np.array(array.astype(mx.float32, stream=mx.cpu), np.float64)


def check(kind, got, want, sizes):
    excess = abs(wide(got) - want) - ROUNDING[kind] * abs(want) - TERM[kind] * sizes
    assert got.shape == want.shape and excess.max() <= (2.0**-25 if kind == "float16" else 0)


def check_product(kind, got, a, b):
    check(kind, got, a @ b, abs(a) @ abs(b))


@DTYPES
@pytest.mark.parametrize(
    "batch, m, k, n, turned",
    [
        (1, 136, 104, 264, "b"),
        (2, 72, 200, 40, "a"),
        (1, 30, 2600, 72, ""),
        (3, 67, 45, 131, "ab"),
        (1, 133, 77, 9, "b"),
        pytest.param(2, 2200, 328, 2104, "b", marks=pytest.mark.slow),
        pytest.param(2, 2104, 72, 2200, "a", marks=pytest.mark.slow),
    ],
)
def test_products(kind, batch, m, k, n, turned):
    batch = enough(kind, batch, m, k, n)
    a = normal(kind, batch, k, m).swapaxes(1, 2) if "a" in turned else normal(kind, batch, m, k)
    b = normal(kind, batch, n, k).swapaxes(1, 2) if "b" in turned else normal(kind, batch, k, n)
    check_product(kind, a @ b, wide(a), wide(b))


@pytest.mark.parametrize("kind", ["bfloat16", "tf32"])
def test_products_keep_the_range_of_float32(kind):
    sizes = mx.array(2.0 ** np.linspace(-100, 100, 96).round(), mx.float32)
    a, b = normal(kind, enough(kind, 136, 96, 72), 96), normal(kind, 72, 96)
    a, b = (a * sizes).astype(a.dtype), (b / sizes).astype(b.dtype)
    check_product(kind, a @ b.T, wide(a), wide(b).T)


@DTYPES
def test_infinities_and_nans_reach_only_their_own_results(kind):
    a, b = normal(kind, enough(kind, 40, 72, 48), 72), normal(kind, 48, 72)
    a[3, 5], a[7, 71], a[39, 0], b[2, 5], b[47, 9], b[4, 71] = mx.inf, -mx.inf, mx.nan, 0, -mx.inf, mx.inf
    with np.errstate(invalid="ignore"):
        want = (wide(a)[:, None] * wide(b)).sum(-1)
    got = wide(a @ b.T)
    np.testing.assert_array_equal(*(np.where(np.isfinite(x), 0, x) for x in (got, want)))


def weights(kind, shape, **options):
    """The parts of quantized weights, and their values before any rounding."""
    with mx.stream(mx.cpu):
        parts = mx.quantize(normal(kind, *shape), **options)
        widened = [part if part.dtype in (mx.uint32, mx.uint8) else part.astype(mx.float32) for part in parts]
        return parts, wide(mx.dequantize(*widened, dtype=mx.float32, **options))


FORMATS = pytest.mark.parametrize(
    "kind, options",
    [
        ("bfloat16", dict(bits=4)),
        ("float16", dict(bits=4)),
        ("float16", dict(bits=3, group_size=32)),
        ("float16", dict(mode="mxfp4")),
        ("bfloat16", dict(bits=6, group_size=32)),
        ("bfloat16", dict(mode="nvfp4")),
        ("float32", dict(bits=8)),
    ],
    ids=str,
)


def check_quantized(kind, got, a, b):
    """Weights may be rounded to the dtype as they are decoded, and those errors add up at random."""
    check(kind, got, a @ b, abs(a) @ abs(b) + 3 * ROUNDING[kind] / TERM[kind] * np.sqrt(a**2 @ b**2))


@FORMATS
@pytest.mark.parametrize("rows", [20, 150])
def test_quantized_products(kind, options, rows):
    (parts, values), x = weights(kind, (140, 192), **options), normal(kind, rows, 192)
    check_quantized(kind, mx.quantized_matmul(x, *parts, **options), wide(x), values.T)


@pytest.mark.parametrize("kind", ["bfloat16", "float16"])
def test_decoded_weights_are_rounded_to_the_nearest(kind):
    """Truncation would shrink every product, by less than the tolerance of one."""
    parts, values = weights(kind, (140, 192), bits=8)
    got = mx.quantized_matmul(mx.eye(192, dtype=getattr(mx, kind)), *parts, bits=8)
    check(kind, got, values.T, abs(values.T))


@FORMATS
@pytest.mark.parametrize("transpose", [True, False])
def test_grouped_quantized_products(kind, options, transpose):
    parts, values = weights(kind, (5, 72, 192), **options)
    chosen = np.random.default_rng(0).choice(5, 300, p=[0, 0.7, 0.29, 0, 0.01])
    x = normal(kind, 300, 1, 192 if transpose else 72)
    got = mx.gather_qmm(x, *parts, rhs_indices=mx.array(chosen), transpose=transpose, **options)
    check_quantized(kind, got, wide(x), (values.swapaxes(1, 2) if transpose else values)[chosen])


@DTYPES
def test_grouped_products(kind):
    rows = enough(kind, 300, 72, 136)
    x, stack = normal(kind, rows, 1, 72), normal(kind, 5, 136, 72).swapaxes(1, 2)
    chosen = np.random.default_rng(0).choice(5, rows, p=[0, 0.7, 0.29, 0, 0.01])
    check_product(kind, mx.gather_mm(x, stack, rhs_indices=mx.array(chosen)), wide(x), wide(stack)[chosen])


@DTYPES
@pytest.mark.parametrize(
    "signal, weight, options",
    [
        ((2, 13, 11, 16), (24, 3, 3, 16), dict(padding=1)),
        ((2, 17, 15, 3), (16, 5, 5, 3), dict(stride=2, padding=2)),
        ((3, 50, 32), (16, 3, 16), dict(stride=2, kernel_dilation=3, padding=2, groups=2)),
        ((1, 5, 6, 7, 8), (8, 2, 3, 2, 8), dict(stride=(1, 2, 1), padding=1)),
    ],
    ids=["3x3", "stem", "dilated", "3d"],
)
def test_convolutions_and_their_gradients(kind, signal, weight, options):
    def convolve(x, w):
        return mx.conv_general(x, w, **options)

    def all_three(x, w, cotangent):
        outputs, gradients = mx.vjp(convolve, [x, w], [cotangent])
        return outputs + gradients

    w = normal(kind, *weight)
    pixels = math.prod(convolve(normal(kind, *signal), w).shape[1:-1])
    x = normal(kind, enough(kind, signal[0], pixels, w.size), *signal[1:])
    inputs = [x, w, normal(kind, *convolve(x, w).shape)]
    with mx.stream(mx.cpu):
        doubles = [array.astype(mx.float64) for array in inputs]
        wanted, sizes = all_three(*doubles), all_three(*map(mx.abs, doubles))
    for got, want, size in zip(all_three(*inputs), wanted, sizes):
        check(kind, got, np.array(want), np.array(size))


def chosen_mask(kind, name, batch, queries, keys):
    added = normal(kind, batch, 1, queries, keys)
    mask = {"added": added, "bool": (added > 0) & (mx.arange(queries) > 0)[:, None]}.get(name, name)
    mx.eval(mask)
    return mask


def softmax(scores, mask, sinks=None):
    if isinstance(mask, str):
        queries, keys = scores.shape[2:]
        scores = scores + np.triu(np.full((queries, keys), -np.inf), keys - queries + 1)
    elif mask is not None:
        scores = scores + (np.where(np.array(mask), 0, -np.inf) if mask.dtype == mx.bool_ else wide(mask))
    peak = np.maximum(scores.max(-1, keepdims=True), -1e300)
    shares = np.exp(scores - peak)
    sunk = 0 if sinks is None else np.exp(wide(sinks)[:, None, None] - peak)
    return shares / np.maximum(shares.sum(-1, keepdims=True) + sunk, 1e-300)


def check_attention(kind, q, k, v, mask=None, sinks=None):
    scale = q.shape[-1] ** -0.5
    got = mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask, sinks=sinks)
    q, k, v = wide(q), *(wide(x).repeat(q.shape[1] // k.shape[1], 1) for x in (k, v))
    shares = softmax(q @ k.swapaxes(2, 3) * scale, mask, sinks)
    reach = (abs(q) @ abs(k).swapaxes(2, 3) * scale).max(-1)
    # Weights may be rounded to the dtype, and the error of a score is a relative one of its weight.
    rounded = 3 * ROUNDING[kind] / TERM[kind] * np.sqrt(shares**2 @ v**2)
    check(kind, got, shares @ v, (1 + reach[..., None]) * (shares @ abs(v)) + rounded)


@DTYPES
@pytest.mark.parametrize(
    "queries, keys, depth, width, mask",
    [
        (150, 150, 64, 64, None),
        (70, 200, 128, 128, "causal"),
        (33, 90, 72, 40, "bool"),
        (90, 50, 20, 6, "causal"),
        pytest.param(40, 100, 256, 256, "added", marks=pytest.mark.slow),
        pytest.param(300, 300, 192, 128, "causal", marks=pytest.mark.slow),
    ],
)
def test_attention(kind, queries, keys, depth, width, mask):
    batch = enough(kind, 2, 4, queries, keys, depth)
    q = normal(kind, batch, queries, 4, depth).swapaxes(1, 2)
    k, v = normal(kind, batch, 2, keys + 3, depth)[:, :, 3:], normal(kind, batch, 2, keys, width)
    check_attention(kind, q, k, v, chosen_mask(kind, mask, batch, queries, keys))


@DTYPES
def test_attention_whose_scores_keep_rising(kind):
    heads = enough(kind, 2, 70, 300, 64)
    q, k, v = normal(kind, 1, heads, 70, 64), normal(kind, 1, 1, 300, 64), normal(kind, 1, 1, 300, 32)
    slopes = mx.linspace(-0.1, 0.5, 70)[:, None] * mx.arange(-299, 1)
    check_attention(kind, q, k, v, slopes.astype(q.dtype), sinks=normal(kind, heads))


@pytest.mark.parametrize("kind", ["bfloat16", "tf32"])
def test_attention_keeps_the_range_of_float32(kind):
    heads = enough(kind, 2, 40, 100, 64)
    q, k = normal(kind, 1, heads, 40, 64, scale=1e25), normal(kind, 1, 1, 100, 64, scale=1e-25)
    check_attention(kind, q, k, normal(kind, 1, 1, 100, 32, scale=1e30))


@DTYPES
@pytest.mark.parametrize(
    "queries, keys, depth, width, mask",
    [
        (70, 100, 64, 64, "causal"),
        (75, 37, 20, 40, "bool"),
        pytest.param(300, 300, 128, 128, None, marks=pytest.mark.slow),
        pytest.param(3, 200, 256, 256, "added", marks=pytest.mark.slow),
        pytest.param(130, 70, 72, 6, "causal", marks=pytest.mark.slow),
    ],
)
def test_the_gradients_of_attention(kind, queries, keys, depth, width, mask):
    batch = enough(kind, 2, 4, queries, keys, depth)
    q = normal(kind, batch, queries, 4, depth).swapaxes(1, 2)
    k, v = normal(kind, batch, 2, keys + 3, depth)[:, :, 3:], normal(kind, batch, 2, keys, width)
    cotangent = normal(kind, batch, 4, queries, width)
    mask, scale = chosen_mask(kind, mask, batch, queries, keys), depth**-0.5
    attend = functools.partial(mx.fast.scaled_dot_product_attention, scale=scale, mask=mask)
    outputs, gradients = mx.vjp(attend, [q, k, v], [cotangent])
    mx.eval(outputs)
    pool.reset_stats()
    mx.eval(gradients)
    assert pool.stats()["kernels"] <= 2

    q, cotangent, k, v = wide(q), wide(cotangent), wide(k).repeat(2, 1), wide(v).repeat(2, 1)
    shares = softmax(q @ k.swapaxes(2, 3) * scale, mask)
    terms = cotangent * wide(outputs[0])
    seconds = cotangent @ v.swapaxes(2, 3) - terms.sum(-1, keepdims=True)
    of_scores = shares * seconds * scale
    sizes = shares * (abs(cotangent) @ abs(v).swapaxes(2, 3) + abs(terms).sum(-1, keepdims=True)) * scale
    reach = 1 + (abs(q) @ abs(k).swapaxes(2, 3)).max() * scale

    def of_keys(left, right):
        return (left.swapaxes(2, 3) @ right).reshape(batch, 2, 2, keys, -1).sum(2)

    for got, product, left, size, right in [
        (gradients[0], np.matmul, of_scores, sizes, k),
        (gradients[1], of_keys, of_scores, sizes, q),
        (gradients[2], of_keys, shares, shares, cotangent),
    ]:
        # The weights and their totals may both be rounded. In float16 the smallest are subnormal.
        floor = 2.0**-14 if kind == "float16" else 0
        rounded = 4 * ROUNDING[kind] / TERM[kind] * np.sqrt(product(left**2 + floor**2, right**2))
        check(kind, got, product(left, right), reach * product(size, abs(right)) + rounded)
