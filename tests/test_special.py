"""Special functions and the gamma and Poisson families, against SciPy."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

import unipool.core as mx
from support import same, to_numpy
from unipool import pool

INF, NAN = float("inf"), float("nan")
UNARY = {
    "lgamma": scipy.special.gammaln,
    # Reflected here, since SciPy loses digits just above a pole.
    "digamma": lambda x: np.where(
        (x < 0) & (x != x.round()),
        scipy.special.digamma(1 - x) - np.pi / np.tan(np.pi * (x - x.round())),
        scipy.special.digamma(x),
    ),
    "erfc": scipy.special.erfc,
    # SciPy's own overflow before the result does.
    "i0": lambda x: scipy.special.i0e(x) * np.exp(abs(x) / 2) * np.exp(abs(x) / 2),
    "i1": lambda x: scipy.special.i1e(x) * np.exp(abs(x) / 2) * np.exp(abs(x) / 2),
}
BINARY = {"hypot": np.hypot, "copysign": np.copysign, "nextafter": np.nextafter, "xlogy": scipy.special.xlogy}


def whole_range(dtype):
    most = 37 if dtype == "float32" else 300
    sizes = [
        np.logspace(-most, most, 600),
        np.arange(0, 30, 1 / 64),
        np.arange(0.013, 95, 0.0371),
        np.arange(700, 720),
    ]
    return np.concatenate([*sizes, *(-each for each in sizes)]).astype(dtype)


@pytest.mark.parametrize("name", UNARY)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_over_the_whole_range(name, dtype, device):
    x = whole_range(dtype)
    with np.errstate(all="ignore"):
        want = UNARY[name](x.astype(float)).astype(dtype)
    got, limits = np.array(getattr(mx, name)(mx.array(x, getattr(mx, dtype)))), np.finfo(dtype)
    # Beside a root, the error is relative to the terms that cancel. SciPy's `erfc` rounds a square first.
    floor = np.where(x < 0, 4, 0.25) if "gamma" in name else limits.tiny / limits.eps
    # In float64 it is itself only good to ten steps.
    steps = (8 if dtype == "float32" else 18) + (
        np.minimum(abs(x), 30) ** 2 if (name, dtype) == ("erfc", "float64") else 0
    )
    is_finite = np.isfinite(want)
    same(got[~is_finite], want[~is_finite])
    with np.errstate(invalid="ignore"):
        errors = abs(got - want) / np.maximum(abs(want), floor) / limits.eps / steps
    assert errors[is_finite].max() <= 1, x[is_finite][errors[is_finite].argmax()]


def test_functions_at_the_ends(device):
    x = mx.array([INF, -INF, NAN, 1, 2])
    same(mx.lgamma(x), [INF, INF, NAN, 0, 0])
    same(mx.stack([function(x[:3]) for function in (mx.digamma, mx.erfc, mx.i0, mx.i1)]),
         [[INF, NAN, NAN], [0, 2, NAN], [INF, INF, NAN], [INF, -INF, NAN]])  # fmt: skip
    assert (mx.lgamma(mx.array([5])).dtype, mx.i0(mx.ones(1, mx.bfloat16)).dtype) == (mx.float32, mx.bfloat16)
    with pytest.raises(ValueError, match="Complex"):
        mx.erfc(mx.array(1j))


@pytest.mark.parametrize("name", BINARY)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_functions_of_two_numbers(name, dtype, device):
    limits = np.finfo(dtype)
    sizes = np.array(
        [0, 1, 3, 4, 0.3, 1e-3, 300, limits.tiny * 4, limits.max / 2, limits.max, INF, NAN], dtype
    )
    a, b = np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2)
    with np.errstate(all="ignore"):
        want = (BINARY[name](a.astype(float), b) if name == "xlogy" else BINARY[name](a, b)).astype(dtype)
    got = getattr(mx, name)(*(mx.array(each, getattr(mx, dtype)) for each in (a, b)))
    same(got, want, rtol=2 * limits.eps if name in ("hypot", "xlogy") else 0)
    if name in ("copysign", "nextafter"):
        differ = (a != b) & (want == want)
        same(np.signbit(to_numpy(got))[differ], np.signbit(want)[differ])


def test_they_fuse_with_their_neighbours(device):
    mx.eval(x := mx.arange(1.0, 9))
    pool.reset_stats()
    first = mx.lgamma(x + 1) + mx.digamma(x) * mx.erfc(x / 9) + mx.i0(x) - mx.i1(x)
    mx.eval(mx.nextafter(mx.copysign(mx.hypot(first, x), -x), mx.xlogy(x, x)))
    assert (pool.stats()["kernels"], pool.stats()["cpu_fallbacks"]) == (1, 0)


@pytest.mark.parametrize("dtype, tolerance", [(mx.float32, 2e-5), (mx.float64, 1e-12)], ids=str)
def test_derivatives(dtype, tolerance):
    x = np.array([-7.25, -0.625, 0.0078125, 0.5, 1, 3.5, 40])
    slope = lambda function: mx.vmap(mx.grad(function))
    polygamma, ivp = scipy.special.polygamma, scipy.special.ivp
    for got, want in [
        (slope(mx.lgamma), scipy.special.digamma(x)),
        (slope(mx.digamma), polygamma(1, x)),
        (slope(mx.grad(mx.digamma)), polygamma(2, x)),
        (slope(mx.erfc), -2 / np.sqrt(np.pi) * np.exp(-x * x)),
        (slope(mx.i0), ivp(0, x)),
        (slope(mx.i1), ivp(1, x)),
        (slope(lambda x: mx.hypot(x, 2)), x / np.hypot(x, 2)),
        (slope(lambda x: mx.copysign(x, -1) + mx.copysign(3, x)), -np.sign(x)),
        (slope(lambda x: mx.nextafter(x, 0)), np.ones_like(x)),
        (slope(lambda x: mx.xlogy(x, 2) + mx.xlogy(3, x * x)), np.log(2) + 6 / x),
    ]:
        same(got(mx.array(x, dtype)), want, tolerance, 1e-30)
    zero = mx.array(0, dtype)
    at_zero = [mx.i1, lambda x: mx.hypot(x, 0), lambda x: mx.xlogy(0, x), lambda x: mx.xlogy(x, 0.5)]
    same(
        mx.stack([mx.jvp(each, [zero], [zero + 1])[1][0] for each in at_zero]),
        [0.5, 0, 0, np.log(0.5)],
        tolerance,
    )


COUNT = 40_000


def follows(draws, distribution):
    return scipy.stats.kstest(np.array(draws, np.float64), distribution.cdf).pvalue > 1e-3


def test_continuous_distributions(device):
    key, concentrations = mx.random.key(1), [0.1, 0.9, 1, 7.5, 1e6]
    for draws, a in zip(mx.random.gamma(mx.array(concentrations), (COUNT, 5), key=key).T, concentrations):
        assert follows(draws, scipy.stats.gamma(a))
    assert follows(mx.random.exponential((COUNT,), scale=3, key=key), scipy.stats.expon(scale=3))
    assert follows(mx.random.beta(0.4, 2.5, (COUNT,), key=key), scipy.stats.beta(0.4, 2.5))
    shares = mx.random.dirichlet(mx.array([0.5, 2, 3]), (COUNT,), key=key)
    same(shares.sum(-1), np.ones(COUNT), 1e-6)
    assert follows(shares[:, 1], scipy.stats.beta(2, 3.5))


@pytest.mark.parametrize("mean", [0.02, 3, 9.99, 10, 47.3, 1e5, 1e9])
def test_poisson(mean, device):
    distribution = scipy.stats.poisson(float(np.float32(mean)))
    edges = np.unique(distribution.ppf(np.linspace(0.002, 0.998, 40)))[: -1 if mean > 1 else 1]
    expected = np.diff([0, *distribution.cdf(edges), 1]) * COUNT
    for given in (mean, mx.array(mean)):
        draws = np.array(mx.random.poisson(given, (COUNT,), key=mx.random.key(2)))
        observed = np.bincount(np.searchsorted(edges, draws), minlength=len(expected))
        assert draws.dtype == np.int32 and scipy.stats.chisquare(observed, expected).pvalue > 1e-3


def test_tiny_concentrations_and_parameters_out_of_range():
    assert abs(mx.random.beta(1e-4, 1e-4, (4000,), key=mx.random.key(0)).mean().item() - 0.5) < 0.03
    same(mx.random.dirichlet(mx.full((2, 5), 1e-5), (50, 2), mx.float16).sum(-1), np.ones((50, 2)), 1e-3)
    assert mx.isnan(mx.random.gamma(mx.array([0, -1, NAN]))).all()
    assert mx.random.poisson(mx.array([0, -1, NAN, 1e12, INF])).tolist() == [0, -1, -1, 2**31 - 1, 2**31 - 1]
    for call in (
        lambda: mx.random.gamma(0),
        lambda: mx.random.poisson(-1),
        lambda: mx.random.beta(mx.ones(2), 1, (3,)),
    ):
        with pytest.raises(ValueError, match="positive|negative|broadcast"):
            call()


@pytest.mark.parametrize("a", [0.3, 2.0, 30.0])
def test_the_gradient_of_gamma_draws_is_that_of_their_expectation(a):
    draws = lambda a: mx.random.gamma(a, (200_000,), key=mx.random.key(5))
    same(mx.grad(lambda a: draws(a).mean())(mx.array(a)), 1, 0.01)
    same(mx.grad(lambda a: mx.log(draws(a)).mean())(mx.array(a)), scipy.special.polygamma(1, a), 0.01)
