"""Random numbers: MLX's streams of them, their distributions, and their state."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats

import unipool.core as mx
from support import TESTS, peak_memory, same
from unipool import nn, pool

EXACT = """key(2**40+5) split(key(1),3) uniform(shape=(5,3)) uniform(-1,3,(7,),key=key(2))
uniform() randint(-5,100,(9,)) permutation(9)
uniform(shape=(9,),dtype=mx.float16) uniform(shape=(9,),dtype=mx.bfloat16) permutation(mx.eye(3),1)
bernoulli(.3,(40,)) bernoulli(mx.array([.1,.5,.9])) categorical(mx.arange(40.).reshape(8,5)%3)""".split()
TO_ROUNDING = """normal((9,)) normal((2,3),mx.float32,1,mx.array([1,2,3])) gumbel((9,))
laplace((9,),loc=1,scale=2) truncated_normal(-1,mx.array([1,2])) normal((4,),mx.complex64)
multivariate_normal(mx.ones(2),mx.array([[2.,1],[1,2]]),(3,))""".split()


def draw(core, code):
    core.random.seed(3)
    return eval(code, {"mx": core, **vars(core.random)})


@pytest.mark.parametrize("code", EXACT + TO_ROUNDING)
def test_numbers_are_those_of_mlx(mlx, code):
    ours, theirs = draw(mx, code), draw(mlx.core, code)
    assert str(ours.dtype) == str(theirs.dtype)
    same(ours, theirs, atol=0 if code in EXACT else 1e-5)
    same(mx.random.state[0], mlx.core.random.state[0])


@pytest.mark.parametrize("code", EXACT + TO_ROUNDING)
def test_numbers_are_the_same_on_the_gpu(gpu, code):
    with mx.stream(mx.cpu):
        on_cpu = draw(mx, code)
    same(draw(mx, code), on_cpu, atol=0 if code in EXACT else 1e-4)


@pytest.mark.parametrize(
    ("code", "law"),
    [
        ("uniform(2, 5, (N,))", scipy.stats.uniform(2, 3)),
        ("normal((N,), loc=1, scale=2)", scipy.stats.norm(1, 2)),
        ("normal((N,), mx.float64)", scipy.stats.norm()),
        ("truncated_normal(-1, 2, (N,))", scipy.stats.truncnorm(-1, 2)),
        ("truncated_normal(4.1, 4.3, (N,))", scipy.stats.truncnorm(4.1, 4.3)),
        ("truncated_normal(mx.array(6), 7, (N,))", scipy.stats.truncnorm(6, 7)),
        ("truncated_normal(-mx.inf, -20, (N,))", scipy.stats.truncnorm(-np.inf, -20)),
        ("uniform(-3e38, 3e38, (N,))", scipy.stats.uniform(-3e38, 6e38)),
        ("uniform(-6e4, 6e4, (N,), mx.float16)", scipy.stats.uniform(-6e4, 12e4)),
        ("gumbel((N,))", scipy.stats.gumbel_r()),
        ("laplace((N,), scale=2)", scipy.stats.laplace(0, 2)),
    ],
)
def test_distribution(device, code, law):
    draws = np.array(draw(mx, code.replace("N", "20_000"))).astype(np.float64)
    assert scipy.stats.kstest(draws, law.cdf).pvalue > 1e-3


@pytest.mark.parametrize("deviations", [[1e4, 1e-4], [1e12, 2e12], [1e-13, 2e-13]])
def test_a_covariance_is_met_at_any_scale(device, deviations):
    correlation = np.array([[1, 0.5], [0.5, 1]])
    cov = mx.array(correlation * np.outer(deviations, deviations), mx.float32)
    draws = mx.random.multivariate_normal(mx.zeros(2), cov, (20_000,), key=mx.random.key(0))
    np.testing.assert_allclose(np.cov((np.array(draws) / deviations).T), correlation, atol=0.04)


@pytest.mark.parametrize(
    ("code", "shares"),
    [
        ("randint(0, 3, (N,), mx.uint8)", [1 / 3] * 3),
        ("bernoulli(0.2, (N,))", [0.8, 0.2]),
        ("categorical(mx.log(mx.array([1, 2, 7])), num_samples=N)", [0.1, 0.2, 0.7]),
        ("categorical(mx.log(mx.array([[1], [3]])), 0, (N,))", [0.25, 0.75]),
    ],
)
def test_frequencies(device, code, shares):
    counts = np.bincount(np.array(draw(mx, code.replace("N", "20_000"))))
    assert scipy.stats.chisquare(counts, np.multiply(shares, 20_000)).pvalue > 1e-3


def test_state_belongs_to_the_thread():
    mx.random.seed(1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (mx.random.seed(2), mx.random.uniform())).result()
    same(mx.random.state[0], mx.random.key(1))
    first = mx.random.uniform()
    mx.random.state[0] = mx.random.key(1)
    same(mx.random.uniform(), first)


@pytest.mark.parametrize(
    "code",
    """uniform(shape=(2,),dtype=mx.int32) uniform(mx.ones(3),2,(2,)) normal((-1,)) normal(key=mx.ones(2))
    bernoulli(1) randint(0,2,dtype=mx.float32) categorical(mx.ones(3),shape=(2,),num_samples=2)
    categorical(mx.ones(3),1) multivariate_normal(mx.ones(2),mx.eye(3)) split(mx.ones(2))""".split(),
)
def test_bad_arguments(code):
    with pytest.raises(ValueError):
        draw(mx, code)


@pytest.mark.parametrize(
    "shape, options",
    [
        ((1, 300), {}),
        ((300,), {}),
        ((300, 1), {"axis": 0}),
        ((40,), {"num_samples": 5}),
        ((40,), {"shape": (2, 3)}),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_one_distribution_gives_the_classes_that_mlx_draws(device, mlx, shape, options, dtype):
    for seed in range(8):
        logits = np.random.default_rng(seed).normal(0, 3, shape).astype(np.float32)
        logits[logits < seed - 5] = -np.inf
        ours, theirs = [
            each.random.categorical(
                each.array(logits, getattr(each, dtype)), key=each.random.key(seed), **options
            )
            for each in (mx, mlx.core)
        ]
        assert ours.dtype == mx.uint32 and ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("classes, spread", [(49152, 3), (128256, 3), (128256, 0.01)])
def test_a_vocabulary_gives_the_tokens_that_mlx_draws_on_the_cpu(mlx, classes, spread):
    logits = np.random.default_rng(0).normal(0, spread, classes).astype(np.float32)
    ours, theirs = [
        np.array(each.random.categorical(each.array(logits), num_samples=2000, key=each.random.key(1)))
        for each in (mx, mlx.core)
    ]
    # The two `exp`s differ in the last place. With an exact sum, 4 to 30% of the draws would.
    assert (ours != theirs).mean() < 0.005


def test_a_draw_is_the_same_mapped_compiled_and_exported(device, tmp_path):
    logits, path = mx.sin(mx.arange(3000.0)).reshape(3, 1, -1), str(tmp_path / "draw.fn")
    draw = lambda row: mx.random.categorical(row, key=mx.random.key(2))
    mx.export_function(path, draw, logits[0])
    want = [draw(row).tolist() for row in logits]
    assert mx.vmap(draw)(logits).tolist() == want
    for function in (mx.compile(draw), lambda row: mx.import_function(path)(row)[0]):
        assert [function(row).tolist() for row in logits] == want


def test_a_class_beyond_the_reach_of_a_float32_total_is_drawn():
    assert mx.random.categorical(mx.zeros(2**25), num_samples=64).max() > 2**24


def test_a_class_of_probability_zero_is_never_drawn(device):
    logits = mx.where(mx.arange(50_000) % 7 == 3, mx.sin(mx.arange(50_000)) * 5, -mx.inf)
    assert (mx.random.categorical(logits, num_samples=300_000) % 7 == 3).all()
    assert set(mx.random.categorical(mx.array([mx.inf, 1, mx.inf]), num_samples=64).tolist()) == {0, 2}


def test_writing_into_the_key_sets_the_state():
    mx.random.seed(4)
    saved, stale = mx.array(mx.random.state[0]), mx.random.state[0]
    first = mx.random.uniform().item()
    mx.random.state[0][:] = saved
    assert mx.random.uniform().item() == first
    now = mx.random.state[0].tolist()
    stale[0], saved[0] = 1, 2
    assert mx.random.state[0].tolist() == now
    mx.random.state[0][1] = 5
    mx.random.state[0] += 1
    assert mx.random.state[0].tolist() == [now[0] + 1, 6]


def threefry_words(key, count):
    """The definition, in NumPy."""
    keys, half = [*key, key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)], (count + 1) // 2
    low = np.arange(half, dtype=np.uint32)
    x, y = low + keys[0], np.where(low + half < count, low + half, 0).astype(np.uint32) + keys[1]
    for block in range(5):
        for bits in [(13, 15, 26, 6), (17, 29, 16, 24)][block % 2]:
            x += y
            y = (y << bits | y >> 32 - bits) ^ x
        x, y = x + keys[(block + 1) % 3], y + keys[(block + 2) % 3] + np.uint32(block + 1)
    return np.concatenate([x, y])[:count]


def unit_floats(key, shape):
    words = threefry_words(np.array(key), int(np.prod(shape))).reshape(shape)
    return np.minimum(words.astype(np.float32) * np.float32(2**-32), np.float32(1 - 2**-24))


READERS = {
    "alone": lambda np, u, x: u,
    "a map": lambda np, u, x: np.where(u < 0.5, x, x[0]),
    "beside a transpose": lambda np, u, x: u * x.T.reshape(x.shape[::-1]).T,
    "rows": lambda np, u, x: (u + x).max(-1),
    "columns": lambda np, u, x: (u + x).max(0),
    "all": lambda np, u, x: (u * x).min(),
    "revisited rows": lambda np, u, x: (u + x) - (u + x).max(-1, keepdims=True),
}


@pytest.mark.parametrize("shape", [(3, 5), (2, 1), (256, 512), (257, 200), (3, 33335), (6, 2, 4099)])
def test_draws_are_the_same_in_any_kernel(shape, device):
    key, x = mx.random.key(5), np.random.default_rng(0).random(shape, np.float32)
    for name, read in READERS.items():
        for stored in (mx.array(x), mx.contiguous(mx.array(x).T).T):
            mx.eval(stored)
            got = read(mx, mx.random.uniform(shape=shape, key=key), stored)
            np.testing.assert_array_equal(got, read(np, unit_floats(key, shape), x), name)


@pytest.mark.parametrize("shape", [(), (2,), (7, 3), (200, 200)])
def test_each_key_of_a_batch_has_its_own_draws(shape, device):
    keys = mx.random.split(mx.random.key(1), 6).reshape(2, 6)[:, ::-1].T[:3]
    got = mx.vmap(lambda key: mx.random.uniform(shape=shape, key=key))(keys)
    same(got, np.stack([unit_floats(key, shape) for key in keys]), atol=0)


def test_random_words_do_not_go_through_memory(device):
    key, x = mx.random.key(1), mx.ones((512, 256))
    mx.eval(key, x)
    pool.reset_stats()
    dropped = lambda: mx.where(mx.random.bernoulli(0.9, x.shape, key), x, 0)
    assert peak_memory(lambda: mx.fast.rms_norm(dropped() + x, None, 1e-5)) < 1.1 * x.nbytes
    assert pool.stats()["kernels"] == 1


def test_dropout_keeps_only_its_mask_for_the_backward_pass(device):
    x, w = mx.random.normal((4096, 64)), mx.eye(64)
    mx.eval(x, w)

    def peak(depth):
        layers = nn.Sequential(*[nn.Dropout(0.1), lambda x: x @ w] * depth)
        return peak_memory(lambda: mx.grad(lambda x: layers(x).square().sum())(x))

    assert peak(8) - peak(4) < 4 * 1.2 * x.size
    same(mx.grad(lambda x: nn.Dropout(0.5)(x).sum())(x).mean(), 1, atol=0.02)


def test_a_function_that_an_earlier_release_exported_draws_the_same(device):
    function, key = mx.import_function(f"{TESTS}/data/draws_version1.fn"), mx.random.key(4)
    keys = mx.random.split(key, 2)
    one, each = function(key, keys)
    same(one, unit_floats(key, (3, 5)))
    same(each, np.stack([unit_floats(key, (4,)) for key in keys]))


@pytest.mark.parametrize(
    "shape", [(1025,), (2049,), (4097,), (9001,), (33, 200), (64, 200), (3, 5000)], ids=str
)
def test_both_halves_of_a_long_draw_match_mlx(shape, device, mlx):
    """A row beside it keeps the draw from being one line."""
    for seed in (0, 1, 1):
        got, want = (
            xp.random.uniform(shape=shape, key=xp.random.key(seed))
            + xp.array(np.zeros(shape[-1], np.float32))
            for xp in (mx, mlx.core)
        )
        same(got, want)
