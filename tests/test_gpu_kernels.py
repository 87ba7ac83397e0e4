"""Each way that a GPU runs a kernel, against the CPU, at sizes on both sides of the choices between them.

The table of operations uses small arrays, which all take the plainest kernel.
"""

import itertools
import sys

import numpy as np
import pytest

import unipool.core as mx
from support import same
from unipool import pool

FLOATS = ["float32", "float16", "bfloat16", "float64"]
INTEGERS = ["uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"]
# One of each size and kind.
SOME = ["bool_", "int8", "bfloat16", "float32", "int64", "complex64"]
EPSILON = {"float16": 2**-10, "bfloat16": 2**-7, "float32": 2**-23, "complex64": 2**-23, "float64": 2**-52}
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 2.5, 3, -3, 1e-3, 1e-18, 0.999, 1.001, 7.25, -20, 88, -80, 200]
SPECIAL += [1e4, -12345.678, 3e9, 1e19, -1e30, np.inf, -np.inf, np.nan]


def on_cpu(values, dtype):
    made = mx.array(values, dtype=getattr(mx, values.dtype.name.replace("bool", "bool_")))
    made = made.astype(getattr(mx, dtype), stream=mx.cpu)
    mx.eval(made)
    return made


def sample(shape, dtype="float32", seed=0):
    random = np.random.default_rng([seed, *shape])
    if dtype in INTEGERS:
        return on_cpu(random.integers(-100, 100, shape), dtype)
    values = random.standard_normal(shape)
    if dtype == "complex64":
        values = (values + 1j * random.standard_normal(shape)).astype(np.complex64)
    return on_cpu(values > 0 if dtype == "bool_" else values, dtype)


def indices(shape, length, dtype="int32"):
    low = 0 if dtype.startswith("u") else -length
    return on_cpu(np.random.default_rng(length).integers(low, length, shape), dtype)


def both(function, *arrays):
    """The results on the GPU and on the CPU, each pair as NumPy arrays with the name of its dtype."""

    def run(device):
        with mx.stream(device):
            results = function(*arrays)
            results = list(results) if isinstance(results, (list, tuple)) else [results]
            mx.eval(results)
        return results

    def values(array):
        return np.array(array.astype(mx.float32, stream=mx.cpu) if array.dtype == mx.bfloat16 else array)

    pool.reset_stats()
    got = run(mx.gpu)
    # Metal has no float64.
    if sys.platform != "darwin" or all(array.dtype != mx.float64 for array in arrays):
        assert pool.stats()["cpu_fallbacks"] == 0
    for ours, theirs in zip(got, run(mx.cpu), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        yield values(ours), values(theirs), str(ours.dtype).rpartition(".")[2]


def agree(function, *arrays, roundings=0):
    """Floats may differ by so many roundings in float32 or wider and one in their dtype, of the largest."""
    for index, (got, want, dtype) in enumerate(both(function, *arrays)):
        if roundings and dtype in EPSILON:
            error = EPSILON[dtype] + roundings * min(EPSILON[dtype], EPSILON["float32"])
            scale = np.abs(want).max().item()
            np.testing.assert_allclose(got, want, rtol=0, atol=error * scale, err_msg=f"result {index}")
        else:
            np.testing.assert_array_equal(got, want, err_msg=f"result {index}")


def agree_each(function, *arrays, roundings):
    """Every element is within so many roundings of its own size. Shaders may flush subnormal numbers."""
    for got, want, dtype in both(function, *arrays):
        tiny = {"float16": 2**-24, "float64": 2**-1022}.get(dtype, 2**-126)
        np.testing.assert_allclose(got, want, rtol=roundings * EPSILON[dtype], atol=tiny)


def pairs(values, dtype):
    return [on_cpu(np.array(side, values.dtype), dtype) for side in zip(*itertools.product(values, values))]


FUNCTIONS = """sqrt rsqrt exp expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh
    arcsinh arccosh arctanh erf erfinv sigmoid""".split()


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_are_accurate_everywhere(gpu, name, dtype):
    sizes = np.concatenate(
        [np.geomspace(1e-12, 1e12, 3000), np.linspace(0, 5, 3000), 1 - np.geomspace(1e-7, 1)]
    )
    if dtype == "float64":
        sizes = np.concatenate([sizes, np.geomspace(1e-300, 1e300, 3000), 1 - np.geomspace(1e-16, 1e-7)])
    agree_each(getattr(mx, name), on_cpu(np.concatenate([SPECIAL, sizes, -sizes]), dtype), roundings=6)


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_floats(gpu, dtype):
    a, b = pairs(np.array(SPECIAL), dtype)
    agree(lambda a, b: [a + b, a - b, a * b, a - a, a == b, a != b, a < b, a >= b], a, b)
    agree(
        lambda a, b: [mx.maximum(a, b), mx.minimum(a, b), a % b, mx.sign(a), mx.round(a), mx.floor(a)], a, b
    )
    agree(lambda a: [a.astype(getattr(mx, to)) for to in ["bool_", *INTEGERS, *FLOATS[:3]]], a)
    agree_each(lambda a, b: [a / b, mx.arctan2(a, b), mx.logaddexp(a, b)], a, b, roundings=4)
    agree_each(mx.power, a, b, roundings=32 if dtype in ("float32", "float64") else 1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_half_converts_and_rounds(gpu, dtype):
    every = mx.view(on_cpu(np.arange(1 << 16), "uint16"), getattr(mx, dtype), stream=mx.cpu)
    normal = mx.where(mx.abs(every) < 1e-30, 0, every, stream=mx.cpu) if dtype == "bfloat16" else every
    mx.eval(normal)
    agree(
        lambda x: [x.astype(mx.float32), x * 1.5 + x, (x.astype(mx.float32) * 0.75).astype(x.dtype)], normal
    )
    agree(lambda x: mx.view(mx.contiguous(x[::-1]), mx.uint16), every)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_special_integers(gpu, dtype):
    least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [least, least + 1, greatest - 1, greatest, 0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 63, 64, 100]
    a, b = pairs(np.array(values + ([-1, -2, -7] if least else []), dtype), dtype)
    agree(lambda a, b: [a + b, a - b, a * b, a // b, a % b, a**b, a << b, a >> b, a < b], a, b)
    agree(lambda a, b: [-a, mx.abs(a), mx.sign(a), ~a, mx.maximum(a, b), (a * b) // 3], a, b)
    agree(lambda a: [a.astype(getattr(mx, to)) for to in ["bool_", *INTEGERS, *FLOATS[:3]]], a)


@pytest.mark.parametrize("dtype", SOME)
def test_maps(gpu, dtype):
    x, y, cube = sample((264, 520), dtype), sample((520, 264), dtype), sample((3, 130, 97), dtype)
    agree(lambda x: [x * x + x, x == x[0], x[:, :1] * x], x)
    agree(lambda x: x[1:, 3:] + x[:-1, :-3], x)
    agree(lambda x: x[::-1, ::-2] + x[:, ::2], x)
    agree(lambda x, y: x.T + y, x, y)
    agree(lambda x: mx.where(mx.arange(520) > mx.arange(264)[:, None], x, x[::-1]), x)
    agree(lambda cube: mx.contiguous(cube.transpose(2, 0, 1)), cube)


@pytest.mark.parametrize("dtype", ["bool_", "uint8", "float16"])
def test_partial_writes_keep_their_neighbours(gpu, dtype):
    def write(x, y):
        x = mx.concatenate([x[:, :3], y, x[:, :5]], axis=1)
        x[1::2, 1:301:3] = y[:100, :100]
        x[:, 8:208] = y[:, :200]
        return x

    agree(write, sample((200, 8), dtype), sample((200, 304), dtype))


REDUCTIONS = [
    ((1 << 20,), 0),
    ((1_000_003,), 0),
    ((3, 100_001), 1),
    ((100_001, 3), 0),
    ((40_000, 3), 1),
    ((3, 40_000), 0),
    ((520, 264), 0),
    ((520, 264), 1),
    ((9000, 64), 0),
    ((17, 33, 130), (0, 2)),
    ((17, 330, 24), 1),
]


@pytest.mark.parametrize(("shape", "axis"), REDUCTIONS, ids=str)
@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32"])
def test_reductions(gpu, shape, axis, dtype):
    x = sample(shape, dtype)
    agree(lambda x: [mx.abs(x).sum(axis) + 1, x * 2, x.max(axis)], x, roundings=16)
    if isinstance(axis, int):
        agree(lambda x: mx.argmax(x, axis), x)


@pytest.mark.parametrize("dtype", ["bool_", "int64", "float64", "complex64"])
def test_reductions_of_other_dtypes(gpu, dtype):
    x = sample((9000, 64), dtype)
    agree(lambda x: [x.sum(0), x.T.sum(0), x[::-1, ::3].min(), x[:5].prod(0)], x, roundings=64)


@pytest.mark.parametrize(
    "shape", [(5, 7), (9000, 8), (300, 136), (40, 1001), (9, 4104), (3, 16384), (2, 50_001)], ids=str
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_programs_that_revisit_rows(gpu, shape, dtype):
    def norm(x, scale):
        x = x.astype(mx.float32)
        mean = x.mean(-1, keepdims=True)
        centred = x - mean
        return [centred * mx.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * scale, mean + 1]

    x = sample(shape, dtype)
    agree(lambda x: mx.softmax(x, -1), x, roundings=16)
    agree(norm, x, sample(shape[1:], dtype), roundings=16)


def test_arrays_larger_than_a_binding(gpu):
    def work(line):
        x = mx.contiguous(mx.broadcast_to(line, (4100, 8200)))
        mx.eval(x)
        y = x + mx.arange(4100)[:, None]
        mx.eval(y)
        return [x.sum(), y.sum(0), y.max(1), y[::-41, ::82] + 1]

    agree(work, sample((8200,), "int32"))


def test_changing_sizes_and_scalars_compile_nothing(gpu):
    def step(n):
        x = mx.arange(n * 3.0).reshape(3, n) * (1 / n)
        mx.eval(mx.softmax(x, -1), x.sum(0) + n, x[:, n // 2 :].max())

    # Long rows that a program revisits have two kernels of their own, one for aligned lengths.
    for n in [*range(4, 10), 512, 513]:
        step(n)
    pool.reset_stats()
    for n in range(10, 900, 37):
        step(n)
    assert pool.stats()["compilations"] == 0


PRODUCTS = [
    ((130, 67), (67, 129)),
    ((1, 520), (520, 264)),
    ((264, 520), (520, 1)),
    ((3, 40, 72), (72, 24)),
    ((7, 1, 72), (72, 24)),
    ((2, 1, 33, 40), (3, 40, 16)),
    ((6, 3000), (3000, 5)),
    ((260, 72), (72, 264)),
    ((2100, 4, 4), (2100, 4, 4)),
    ((3, 700, 8), (8, 3)),
]


@pytest.mark.parametrize(("left", "right"), PRODUCTS, ids=str)
@pytest.mark.parametrize("dtype", ["int8", "int64", *FLOATS, "complex64"])
def test_products(gpu, left, right, dtype):
    def turned(x):
        return mx.contiguous(x.swapaxes(-1, -2)).swapaxes(-1, -2)

    def products(a, b):
        return [a @ b, turned(a) @ b, a @ turned(b), a[..., 1:] @ turned(b)[..., 1:, :]]

    agree(products, sample(left, dtype), sample(right, dtype), roundings=32)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_long_sums_in_products(gpu, dtype):
    agree(mx.matmul, sample((20, 70_000), dtype), sample((70_000, 8), dtype), roundings=32)


@pytest.mark.parametrize("rows", [1, 3, 9, 70])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "complex64"])
def test_gathered_and_segmented_products(gpu, rows, dtype):
    a, b, turned = sample((4, rows, 136), dtype), sample((5, 136, 75), dtype), sample((5, 75, 136), dtype)
    left, right = indices((2, 3), 4, "uint32"), indices((2, 3), 5, "uint32")
    agree(lambda a, b: mx.gather_mm(a, b, left, right), a, b, roundings=32)
    agree(lambda a, b: mx.gather_mm(a, b.swapaxes(1, 2), left, right), a, turned, roundings=32)
    segments = mx.array([[0, 136], [5, 5], [9, 3], [17, 100]], mx.uint32)
    agree(lambda a, b: mx.segmented_mm(a[0], b[1], segments), a, b, roundings=32)


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize(
    "rank, width, height, busiest",
    [
        (8, 520, 1, 70),
        (5, 301, 1, 70),
        (20, 264, 3, 70),
        (8, 72, 1, 2100),
        (3, 21, 3, 700),
        (8, 140, 1, 8301),
        (3, 21, 3, 2801),
    ],
)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_low_rank_experts_and_their_gradients(gpu, dtype, rank, width, height, busiest, turned):
    # Small integers keep every sum exact, so that one term more or less shows.
    rng = np.random.default_rng(rank)
    chosen = rng.permutation(np.repeat(np.arange(4), [busiest, 0, 3, 30]))
    for depth, columns in [(width, rank), (rank, width)]:
        x, w, pulled = (
            rng.integers(-2, 3, shape).astype(np.float64)
            for shape in [(len(chosen), height, depth), (4, depth, columns), (len(chosen), height, columns)]
        )
        order = (0, 2, 1) if turned else (0, 1, 2)
        product = lambda x, w, order=order: mx.gather_mm(x, w.transpose(order), rhs_indices=mx.array(chosen))
        *inputs, cotangent = (
            mx.array(each.astype(dtype, order="C")) for each in (x, w.transpose(order), pulled)
        )
        [got], [of_x, of_w] = mx.vjp(product, inputs, [cotangent])
        same(got, x @ w[chosen])
        same(of_x, pulled @ w[chosen].swapaxes(1, 2))
        same(of_w.transpose(order), np.einsum("ne,nhd,nhc->edc", np.eye(4)[chosen], x, pulled))


@pytest.mark.parametrize("shape", [(1,), (2,), (7,), (1000, 1001)], ids=str)
def test_random_bits(gpu, shape):
    agree(lambda key: [mx.random.uniform(shape=shape, key=key), mx.random.split(key, 3)], mx.random.key(5))


@pytest.mark.parametrize("dtype", SOME)
def test_gathers(gpu, dtype):
    x, rows, columns = sample((300, 136), dtype), indices((50, 41), 300), indices((41,), 136, "int64")
    agree(lambda x: [x[rows], x[:, columns], x[rows, columns], x[::-1, 1:][rows], x.T[columns]], x)
    agree(lambda x: mx.take_along_axis(x, indices((300, 77), 136, "uint32"), 1), x)


@pytest.mark.parametrize("dtype", SOME)
@pytest.mark.parametrize(("length", "count"), [(7, 3000), (900, 400), (900, 1)])
def test_scatters(gpu, dtype, length, count):
    def assign(x, updates):
        x = x * x
        x[at] = updates
        return x

    x, updates, at = sample((length, 24), dtype), sample((count, 24), dtype), indices((count,), length)
    agree(assign, x, updates)
    agree(lambda x, updates: [x.at[at].maximum(updates), x.T.at[:, at].minimum(updates.T)], x, updates)
    agree(
        lambda x, updates: [x.at[at].add(updates), x[:, 0].at[at].add(updates[:, 1])],
        x,
        updates,
        roundings=16,
    )
    agree(lambda x, updates: x.at[at[:9]].multiply(updates[:9]), x, updates, roundings=16)


@pytest.mark.parametrize("bad", [300, -301, 1 << 40])
def test_an_index_out_of_range_fails_only_its_own_result(gpu, bad):
    x, at = sample((300, 8)), mx.array([1] * 500 + [bad], mx.int64)
    for result in (x[at] + 1, x.at[at].add(1.0)):
        with pytest.raises(IndexError, match=f"{bad} .* 300"):
            mx.eval(result)
    agree(lambda x: x[at[:5]], x)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((300_001,), 0), ((700, 31), 1), ((90, 777), 1), ((20_000, 3), 0), ((5, 300, 70), 1)],
    ids=str,
)
def test_scans(gpu, shape, axis):
    def scans(x):
        forms = itertools.product([False, True], repeat=2)
        return [mx.cumsum(x, axis, reverse=reverse, inclusive=inclusive) for reverse, inclusive in forms]

    agree(scans, sample(shape, "int32"))
    agree(lambda x: [mx.cumsum(mx.abs(x), axis), mx.logcumsumexp(x, axis)], sample(shape), roundings=128)
    agree(
        lambda x: [mx.cummax(x, axis), mx.cumsum(mx.abs(x), axis)], sample(shape, "bfloat16"), roundings=128
    )


@pytest.mark.parametrize(
    "shape",
    [(900, 1), (700, 5), (3, 128), (9, 300), (900, 300), (2, 4096), (3, 4097), (2, 8193), (40_001,)],
    ids=str,
)
@pytest.mark.parametrize("dtype", [*SOME, "float64"])
def test_sorts(gpu, shape, dtype):
    x = sample(shape, dtype)
    if dtype in FLOATS:
        x = mx.where(mx.abs(x) > 2, mx.where(mx.abs(x) > 2.2, np.nan, np.inf), mx.round(x * 50))
        x = mx.where(sample(shape, "bool_", seed=1), x, -x)
        mx.eval(x)
    agree(lambda x: [mx.sort(x), mx.argsort(x), mx.partition(x, shape[-1] // 2)[..., shape[-1] // 2]], x)
    if len(shape) == 1:
        agree(lambda x: [mx.searchsorted(mx.sort(x), x[:999], side=side) for side in ("left", "right")], x)


CONVOLUTIONS = [
    ((2, 50, 8), (16, 3, 8), dict(padding=1)),
    ((2, 50, 6), (6, 4, 1), dict(padding=([3], [0]), groups=6)),
    ((3, 17, 19, 8), (24, 3, 3, 8), dict(padding=1)),
    ((2, 17, 19, 16), (16, 3, 5, 1), dict(stride=(2, 1), padding=2, kernel_dilation=(1, 2), groups=16)),
    ((2, 5, 6, 7, 8), (8, 2, 3, 2, 1), dict(stride=(2, 1, 3), padding=1, groups=8)),
    (
        (2, 17, 19, 6),
        (10, 3, 2, 3),
        dict(stride=(2, 3), padding=([0, 2], [3, 1]), kernel_dilation=(2, 1), groups=2),
    ),
    ((2, 9, 8, 3), (5, 3, 3, 3), dict(input_dilation=2, padding=2, flip=True)),
    ((1, 7, 8, 9, 4), (8, 2, 3, 2, 4), dict(stride=(1, 2, 1), padding=1)),
]


@pytest.mark.parametrize(("image", "weight", "options"), CONVOLUTIONS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS)
def test_convolutions_and_their_gradients(gpu, image, weight, options, dtype):
    def convolve(x, w):
        return mx.conv_general(x, w, **options)

    def with_gradients(x, w, slope):
        results, gradients = mx.vjp(convolve, [x, w], [slope])
        return results + gradients

    x, w = sample(image, dtype), sample(weight, dtype)
    slope = sample(convolve(x, w).shape, dtype)
    agree(with_gradients, x, w, slope, roundings=32)
    # An odd start rules out the libraries that want alignment.
    shifted = mx.concatenate([mx.zeros(1, x.dtype), x.flatten()])
    mx.eval(shifted)
    agree(lambda x, w, slope: with_gradients(x[1:].reshape(image), w, slope), shifted, w, slope, roundings=32)


def test_complex_numbers_with_nan_sort_as_on_the_cpu(gpu):
    parts = [np.nan, 2.0, -np.inf, 0.0]
    agree(mx.argsort, mx.array(np.array([complex(a, b) for a in parts for b in parts], np.complex64)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_many_tokens_through_a_few_experts(gpu, dtype):
    tokens, experts = sample((300, 1, 72), dtype), sample((5, 140, 72), dtype)
    chosen, segments = indices((300,), 5, "uint32"), mx.array([[0, 33], [33, 72], [9, 9]], mx.uint32)

    def products(x, w):
        gathered = [mx.gather_mm(x, w.swapaxes(1, 2), rhs_indices=at) for at in (chosen, mx.sort(chosen))]
        return [*gathered, mx.segmented_mm(x[:, 0], w[0].T, segments)]

    agree(products, tokens, experts, roundings=32)


@pytest.mark.parametrize("length", [2**31 + 2, 2**32 + 2, 2**33])
def test_indices_into_a_very_long_broadcast_axis(gpu, length):
    rows = mx.broadcast_to(mx.array([1, 2, 3]), (length, 3))
    assert rows[mx.array([5, -7, length - 1], mx.int64)].tolist() == [[1, 2, 3]] * 3


@pytest.mark.parametrize("width", [91, 88])
@pytest.mark.parametrize("loads", [(1,), (3, 0, 16), (1, 17, 2, 400, 16, 18, *[0] * 30), (90, 70)], ids=len)
@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "complex64"])
def test_scatters_into_wide_slices(gpu, dtype, loads, width):
    # Small integers keep every sum exact, so that one update more or less shows.
    rng = np.random.default_rng(0)
    at = rng.permutation(np.repeat(np.arange(len(loads)), loads))
    x, updates = (rng.integers(-2, 3, (rows, 3, width)) for rows in (len(loads) + 1, len(at)))
    target, given = (mx.array(each, mx.int32).astype(getattr(mx, dtype)) for each in (x, updates))
    for name, ufunc in [("add", np.add), ("maximum", np.maximum)]:
        want = x.copy()
        ufunc.at(want, at, updates)
        want = mx.array(want, mx.int32).astype(target.dtype)
        assert mx.array_equal(getattr(target.at[mx.array(at)], name)(given), want)
        assert mx.array_equal(getattr(target.T.at[:, :, mx.array(at - len(x))], name)(given.T).T, want)
    with pytest.raises(IndexError):
        mx.eval(target.at[mx.array(at + len(x) - 1 + (len(at) == 1))].add(given))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_gradient_of_a_permutation_of_rows(gpu, dtype):
    x, cotangent = sample((301, 136), dtype), sample((301, 136), dtype)
    for order in (np.random.default_rng(0).permutation(301), np.arange(301) // 2):
        agree(
            lambda x, cotangent, order=order: mx.vjp(lambda x: x[mx.array(order)], [x], [cotangent])[1],
            x,
            cotangent,
        )
