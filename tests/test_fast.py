"""The transformer building blocks, against float64 NumPy and real MLX."""

import numpy as np
import pytest

import unipool.core as mx
from support import is_software, same, to_numpy
from unipool import pool

TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}


def normal(*shape, dtype="float32", seed=0):
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    array = mx.array(values).astype(getattr(mx, dtype))
    mx.eval(array)
    return array


def exact(array):
    return np.array(array.astype(mx.float32), np.float64)


def kernels(result):
    pool.reset_stats()
    mx.eval(result)
    assert pool.stats()["cpu_fallbacks"] == 0
    return pool.stats()["kernels"]


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_norms_are_right_and_one_kernel(dtype, device):
    x, weight, bias = (
        normal(3, 5, 96, dtype=dtype) * 100,
        normal(96, dtype=dtype),
        normal(96, dtype=dtype, seed=1),
    )
    unit = lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * exact(weight)
    centred = exact(x) - exact(x).mean(-1, keepdims=True)
    for got, want in [
        (mx.fast.rms_norm(x, weight, 1e-5), unit(exact(x))),
        (mx.fast.layer_norm(x, weight, bias, 1e-5), unit(centred) + exact(bias)),
    ]:
        assert (kernels(got), got.dtype) == (1, x.dtype)
        same(got, want, rtol=TOLERANCES[dtype], atol=1e-6)


def test_cross_entropy_is_computed_in_float32(device):
    logits, targets = normal(4, 3000, dtype="bfloat16"), mx.array([0, 5, 2999, 7])
    want = np.log(np.exp(exact(logits)).sum(-1)) - exact(logits)[range(4), targets.tolist()]
    same(mx.fast.cross_entropy(logits, targets), want, rtol=1e-6)


@pytest.mark.parametrize("traditional", [False, True])
@pytest.mark.parametrize(
    "length, dims, offset",
    [(5, 8, 0), (1, 8, 37), (5, 4, 3), (5, 8, [2, 9]), (1, 4, [4]), (1, 6, 7), (1, 8, [2, 9])],
)
@pytest.mark.parametrize("periods", [None, [1.0, 3.0, 9.0, 50.0]])
def test_rope_matches_mlx(traditional, length, dims, offset, periods, device, mlx):
    x = np.array(normal(2, 3, length, 8))
    results = [
        xp.fast.rope(
            xp.array(x),
            dims,
            traditional=traditional,
            base=None if periods else 100.0,
            scale=0.5,
            offset=offset if isinstance(offset, int) else xp.array(offset),
            freqs=periods and xp.array(periods[: dims // 2]),
        )
        for xp in (mx, mlx.core)
    ]
    same(*results, atol=2e-5)


def test_rope_with_periods_shares_its_table_only_while_they_are_the_same(device):
    x, periods = normal(2, 3, 5, 8), mx.array([1.0, 3.0, 9.0, 50.0])
    turn = lambda x, periods: mx.fast.rope(
        x, 8, traditional=False, base=None, scale=1.0, offset=2, freqs=periods
    )
    first, again = turn(x, periods), turn(x[:, :1], periods)
    periods[1] = 7.0
    changed = turn(x, periods)
    mx.eval(periods)
    assert kernels([first, again]) <= 4
    same(again, first[:, :1])
    same(first, turn(x, mx.array([1.0, 3.0, 9.0, 50.0])))
    same(changed, turn(x, mx.array([1.0, 7.0, 9.0, 50.0])))


def test_rope_of_some_features_leaves_its_input_and_the_others_alone(device):
    values = np.array([[[[1.0, 2.0, 3.0, 4.0, np.inf, np.nan, -0.0, 8.0]]]], np.float32)
    x = mx.array(values)
    turned = mx.fast.rope(x, 4, traditional=False, base=10.0, scale=1.0, offset=3)
    same(turned[..., :4], mx.fast.rope(x[..., :4], 4, traditional=False, base=10.0, scale=1.0, offset=3))
    assert np.array(turned)[..., 4:].tobytes() == values[..., 4:].tobytes()
    same(x, values)


def attention(q, k, v, scale, mask=None, window_size=-1, sinks=None, power=1):
    """With a `power` of two, the sum of the squares of each result's terms."""
    q, k, v = exact(q), *(np.repeat(exact(x), q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) * scale
    ahead = np.arange(k.shape[2]) - np.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None]
    if isinstance(mask, str):
        scores = np.where(ahead > 0, -np.inf, scores)
    elif mask is not None:
        scores = np.where(np.array(mask), scores, -np.inf) if mask.dtype == mx.bool_ else scores + exact(mask)
    if window_size > 0:
        scores = np.where(abs(ahead) >= window_size, -np.inf, scores)
    weights = np.exp(scores)
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(exact(sinks))[:, None, None])
    return (weights / np.maximum(total, 1e-300)) ** power @ v**power


# Heads, groups, queries, keys, and the features of keys and of values.
SHAPES = [
    (4, 4, 1, 1, 64, 64),
    (9, 3, 1, 700, 64, 64),
    (4, 1, 3, 300, 128, 128),
    (2, 2, 2, 40, 7, 200),
    (4, 2, 130, 130, 64, 64),
    (2, 1, 70, 333, 128, 32),
    (2, 2, 100, 30, 80, 80),
    (1, 1, 600, 600, 24, 24),
    (2, 1, 5, 9, 300, 16),
    (6, 2, 13, 450, 72, 40),
    (3, 1, 300, 530, 128, 128),
    (2, 1, 166, 266, 256, 256),
    (4, 2, 1, 300, 256, 256),
    (2, 1, 70, 100, 20, 35),
    (2, 2, 40, 700, 192, 128),
    (2, 2, 40, 60, 72, 200),
    (16, 1, 1, 300, 576, 512),
    (3, 1, 2, 1100, 512, 512),
    (16, 2, 2, 2100, 64, 64),
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_attention_with_every_kind_of_mask(shape, dtype, device):
    if is_software(device) and dtype == "float16" and shape not in SHAPES[:5]:
        pytest.skip("slow on lavapipe, where only its loads and stores differ from bfloat16's")
    heads, groups, queries, keys, depth, width = shape
    # Queries as a model makes them, and keys and values as the filled part of a cache.
    q = normal(2, queries, heads, depth, dtype=dtype).swapaxes(1, 2)
    k, v = (
        normal(2, groups, keys + 5, n, dtype=dtype, seed=seed)[:, :, :keys]
        for seed, n in enumerate([depth, width])
    )
    choices = [
        {"mask": "causal", "sinks": normal(heads, dtype=dtype)},
        {"mask": normal(2, 1, queries, keys) > -0.5, "window_size": 20},
    ]
    if dtype == "float32" or not is_software(device):
        choices += [
            {},
            {"mask": "causal", "window_size": 70},
            {"mask": normal(heads, queries, keys, dtype=dtype)},
        ]
    for options in choices:
        got = mx.fast.scaled_dot_product_attention(q, k, v, scale=depth**-0.5, **options)
        assert kernels(got) and got.dtype == q.dtype
        want, squares = (attention(q, k, v, depth**-0.5, power=power, **options) for power in (1, 2))
        # The result is rounded, and so may each weight be. One key more or less is well beyond that.
        bound = mx.finfo(q.dtype).eps * (abs(want) + 2 * np.sqrt(squares)) + TOLERANCES["float32"]
        assert got.shape == want.shape and (abs(to_numpy(got) - want) / bound).max() <= 1


@pytest.mark.parametrize(
    "shape",
    [
        (4, 2, 130, 130, 64, 64),
        (2, 1, 70, 333, 128, 32),
        (2, 2, 100, 30, 80, 80),
        (2, 1, 400, 450, 128, 128),
        (4, 2, 40, 150, 64, 64),
        (2, 1, 90, 110, 256, 256),
        (2, 2, 70, 70, 192, 128),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_gradients_of_attention_match_wide_ones(shape, dtype, device):
    if is_software(device) and shape[4] > 64:
        pytest.skip("slow on lavapipe, and test_wgpu_tiles.py has wide heads")
    heads, groups, queries, keys, depth, width = shape
    q, cotangent = (normal(2, queries, heads, n, dtype=dtype, seed=n).swapaxes(1, 2) for n in (depth, width))
    k, v = (normal(2, groups, keys, n, dtype=dtype, seed=seed) for seed, n in enumerate([depth, width]))
    choices = [{"mask": "causal"}]
    if mx.cuda.is_available():
        choices += [{"scale": -0.1}, {"window_size": 20}, {"mask": normal(2, 1, queries, keys) > -0.5}]
        choices += [{"mask": normal(queries, keys, dtype=dtype)}]
    for options in choices:
        attend = lambda *x, options=options: mx.fast.scaled_dot_product_attention(
            *x, **{"scale": depth**-0.5, **options}
        )
        got = mx.vjp(attend, [q, k, v], [cotangent])[1]
        with mx.stream(mx.cpu):
            *wide, pulled = (x.astype(mx.float32) for x in (q, k, v, cotangent))
            want = mx.vjp(attend, wide, [pulled])[1]
        for narrow, exact_one in zip(got, want):
            same(narrow, exact_one, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


def test_the_gradient_of_attention_can_be_transformed_and_exported(device, tmp_path):
    x = normal(1, 2, 20, 16, dtype="float16")
    gradient = mx.grad(lambda x: mx.fast.scaled_dot_product_attention(x, x, x, scale=0.2).sum())
    curvature = mx.grad(lambda x: gradient(x).sin().sum())
    same(curvature(x), curvature(x.astype(mx.float32)), rtol=2e-2, atol=2e-2)
    mx.export_function(str(tmp_path / "gradient.fn"), gradient, x)
    with mx.stream(mx.cpu):
        same(mx.import_function(str(tmp_path / "gradient.fn"))(x)[0], gradient(x), atol=1e-2)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_transform_changes_no_bit_of_a_norm_or_a_rotation(dtype, device):
    x, weight = normal(3, 1, 2, 16, dtype=dtype).swapaxes(1, 2), normal(16, dtype=dtype)
    rope = lambda traditional, offset, base=None, freqs=None: (
        lambda x: mx.fast.rope(
            x, 16, traditional=traditional, base=base, scale=0.5, offset=offset, freqs=freqs
        )
    )
    for function in [
        lambda x: mx.fast.rms_norm(x + 1, weight, 1e-5),
        lambda x: mx.fast.layer_norm(x, weight, weight, 1e-5) * 2,
        lambda x: mx.fast.layer_norm(x, None, weight, 1e-5),
        rope(False, 1000, base=100.0),
        rope(True, mx.array([5, 0, 77]), base=100.0),
        rope(False, mx.array(9), freqs=mx.arange(1.0, 17.0)[::2]),
        rope(True, 3, freqs=mx.arange(1, 9)),
    ]:
        same(function(x), mx.compile(function)(x))


@pytest.mark.parametrize(
    "queries, keys, width", [(1, 1500, 64), (1, 9000, 128), (60, 500, 64), (300, 700, 128)]
)
def test_attention_of_a_padded_batch(queries, keys, width, device):
    q = normal(4, 4, queries, width, dtype="float16")
    k, v = (normal(4, 1, keys, width, dtype="float16", seed=seed) for seed in range(2))
    # Examples start anywhere in a tile, and one is all padding. Later keys score higher.
    k, q = k + mx.linspace(0, 2, keys, dtype=k.dtype)[:, None], q + 1
    starts = mx.array([0, 177, keys - 3, keys]).reshape(4, 1, 1, 1)
    mask = (mx.arange(keys) >= starts) & (mx.arange(keys) <= mx.arange(keys - queries, keys)[:, None])
    got = mx.fast.scaled_dot_product_attention(q, k, v, scale=width**-0.5, mask=mask)
    want, squares = (attention(q, k, v, width**-0.5, mask, power=power) for power in (1, 2))
    bound = mx.finfo(q.dtype).eps * (abs(want) + 2 * np.sqrt(squares)) + TOLERANCES["float32"]
    assert (abs(to_numpy(got) - want) / bound).max() <= 1


@pytest.mark.parametrize(
    "shape", [shape for shape in SHAPES if shape[2] > 4 and max(shape[4:]) <= 256], ids=str
)
def test_attention_of_many_queries_in_tf32_stores_no_scores(shape, cuda):
    if int(mx.device_info()["architecture"][3:]) < 80:
        pytest.skip("needs TF32")
    heads, groups, queries, keys, depth, width = shape
    # Less work than this keeps all its digits.
    batch = 1 + 2**23 // (heads * queries * keys * depth)
    q = normal(batch, queries, heads, depth).swapaxes(1, 2)
    k, v = (
        normal(batch, groups, keys + 5, n, seed=seed)[:, :, :keys] for seed, n in enumerate([depth, width])
    )
    mask, sinks = normal(batch, 1, queries, keys) > -0.5, normal(heads)
    mx.eval(mask)
    for options in [{}, {"mask": "causal", "sinks": sinks}, {"mask": mask, "window_size": 20}]:
        with mx.config.scoped_update(MLX_ENABLE_TF32=True):
            got = mx.fast.scaled_dot_product_attention(q, k, v, scale=depth**-0.5, **options)
        assert kernels(got) == 1
        want, squares = (attention(q, k, v, depth**-0.5, power=power, **options) for power in (1, 2))
        # TF32 has the digits of float16, and rounds the queries, keys, weights and values.
        bound = 2**-10 * (abs(want) + 4 * np.sqrt(squares)) + TOLERANCES["float32"]
        assert (abs(to_numpy(got) - want) / bound).max() <= 1


@pytest.mark.parametrize("tf32, tolerance", [(False, 1e-5), (True, 4e-3)])
@pytest.mark.parametrize(
    "shape", [(4, 2, 230, 230, 64, 64), (2, 1, 170, 333, 128, 32), (2, 2, 200, 130, 256, 192)], ids=str
)
def test_the_gradient_of_attention_in_float32_is_one_kernel(shape, tf32, tolerance, cuda):
    heads, groups, queries, keys, depth, width = shape
    q, cotangent = (normal(2, queries, heads, n, seed=n).swapaxes(1, 2) for n in (depth, width))
    k, v = (normal(2, groups, keys, n, seed=seed) for seed, n in enumerate([depth, width]))
    mask = normal(2, 1, queries, keys) > -0.5
    mx.eval(mask, q, cotangent)
    for options in [{}, {"mask": "causal"}, {"mask": mask, "window_size": 90}]:
        attend = lambda *x, options=options: mx.fast.scaled_dot_product_attention(
            *x, scale=depth**-0.5, **options
        )
        with mx.config.scoped_update(MLX_ENABLE_TF32=tf32):
            got = mx.vjp(attend, [q, k, v], [cotangent])[1]
        assert kernels(got) == 2 or int(mx.device_info()["architecture"][3:]) < 90
        with mx.stream(mx.cpu):
            *wide, pulled = (x.astype(mx.float64) for x in (q, k, v, cotangent))
            for narrow, exact_one in zip(got, mx.vjp(attend, wide, [pulled])[1]):
                same(narrow, exact_one, rtol=tolerance, atol=tolerance)


def test_attention_in_float32_has_no_bias_over_many_keys_and_keeps_infinities(device):
    q, k, v = (
        normal(1, 8, 320, 16) / 4,
        normal(1, 1, 5000, 16, seed=1),
        3 + normal(1, 1, 5000, 16, seed=2) / 4,
    )
    v[..., 77, 0] = mx.inf
    got = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.25)
    same(got, attention(q, k, v, 0.25), rtol=4e-6)


@pytest.mark.parametrize(
    "heads, groups, queries, depth, width",
    [(16, 1, 1, 512, 512), (80, 5, 1, 320, 16), (32, 1, 1, 64, 40), (12, 2, 3, 128, 128)],
)
def test_a_large_batch_of_float32_heads_that_share_their_keys(heads, groups, queries, depth, width, cuda):
    q, sinks = normal(30, heads, queries, depth), normal(heads)
    k, v = (normal(30, groups, 601, n, seed=seed) for seed, n in enumerate([depth, width]))
    for options in [{"mask": "causal", "sinks": sinks}, {"mask": normal(30, heads, queries, 601) > 0}]:
        got = mx.fast.scaled_dot_product_attention(q, k, v, scale=depth**-0.5, **options)
        same(got, attention(q, k, v, depth**-0.5, **options), rtol=1e-5, atol=1e-5)


def test_latent_attention_decodes_in_one_pass_over_its_cache(device):
    q, cache = normal(1, 4, 1, 576, dtype="bfloat16"), normal(1, 1, 4000, 576, dtype="bfloat16")
    assert kernels(mx.fast.scaled_dot_product_attention(q, cache, cache[..., :512], scale=0.04)) <= 2
    assert pool.stats()["allocated_bytes"] < cache.nbytes / 4


def test_attention_reads_misaligned_operands(device):
    q, k, v = (normal(1, 2, 70, 65, dtype="float16", seed=seed)[..., 1:] for seed in range(3))
    for queries in (q, q[:, :, :1]):
        same(
            mx.fast.scaled_dot_product_attention(queries, k, v, scale=0.1),
            attention(queries, k, v, 0.1),
            atol=4e-3,
        )


def test_attention_matches_mlx(mlx):
    arrays = [np.array(normal(1, heads, 6, 8, seed=seed)) for seed, heads in enumerate([4, 2, 2])]
    for options in [{}, {"mask": "causal"}, {"window_size": 2}, {"mask": "causal", "window_size": 3}]:
        results = [
            xp.fast.scaled_dot_product_attention(
                *map(xp.array, arrays), scale=0.3, sinks=xp.arange(4.0), **options
            )
            for xp in (mx, mlx.core)
        ]
        same(*results, atol=1e-5)


def test_transforms_of_attention_match_its_formula(device):
    def formula(q, k, v):
        scores = q @ mx.repeat(k, 2, 1).swapaxes(-1, -2) * 0.5
        return mx.softmax(mx.where(mx.tri(520) > 0, scores, -mx.inf), axis=-1) @ mx.repeat(v, 2, 1)

    fused = lambda q, k, v: mx.fast.scaled_dot_product_attention(q, k, v, scale=0.5, mask="causal")
    inputs = [normal(1, heads, 520, 8, seed=seed) for seed, heads in enumerate([2, 1, 1])]
    for transform in [
        lambda f: mx.vjp(f, inputs, [inputs[0]])[1],
        lambda f: mx.jvp(f, inputs, inputs)[1],
        lambda f: [mx.vmap(f, (0, None, None))(mx.stack([inputs[0], -inputs[0]]), *inputs[1:])],
    ]:
        for got, want in zip(transform(fused), transform(formula)):
            same(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("mask, dtype", [(None, "float32"), ("causal", "float32"), ("causal", "float64")])
def test_attention_needs_memory_linear_in_the_length(mask, dtype, device):
    is_wide = dtype == "float64"
    if is_wide and device == mx.gpu:
        pytest.skip("float64 stands for the composite forward pass on the CPU")
    if is_software(device) and not mask:
        pytest.skip("takes a minute on a software device")

    def peak(length):
        x = normal(1, 1, length, 8 if is_software(device) or is_wide else 128).astype(getattr(mx, dtype))
        loss = lambda x: mx.fast.scaled_dot_product_attention(x, x, x, scale=0.05, mask=mask).square().sum()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        mx.eval(mx.grad(loss)(x))
        return mx.get_peak_memory() - before

    length = 4096 if is_software(device) else 8192
    short, long = peak(length // 2), peak(length)
    assert long < getattr(mx, dtype).size * length**2 / 2, "half of one matrix of scores"
    assert long < (2.05 if is_wide else 2.25) * short


@pytest.mark.parametrize("per_feature", [False, True])
def test_gated_delta_update_matches_mlx(per_feature, device, mlx):
    q, k, v = normal(2, 5, 2, 8), normal(2, 5, 2, 8, seed=1) * 0.3, normal(2, 5, 4, 6)
    gamma, beta = mx.sigmoid(normal(2, 5, 4, *[8] * per_feature)), mx.sigmoid(normal(2, 5, 4, seed=1))
    arrays = [to_numpy(x) for x in (q, k, v, gamma, beta, normal(2, 4, 6, 8), normal(2, 5) > -0.5)]
    for count in (5, 7):
        for got, want in zip(
            *(xp.fast.gated_delta_update(*map(xp.array, arrays[:count])) for xp in (mx, mlx.core))
        ):
            same(got, want, rtol=1e-4, atol=1e-5)
