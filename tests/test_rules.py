"""Every rule: gradients against finite differences, jvp against vjp, and vmap against a loop."""

import itertools

import numpy as np
import pytest

import unipool.core as mx
from support import same
from support.rule_cases import CASES

each_case = pytest.mark.parametrize("name", CASES)


def wide(values):
    return [mx.array(value, mx.float64) for value in values]


def noise_like(arrays, seed):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.standard_normal(array.shape)) for array in arrays]


def finite_differences(loss, inputs, step=1e-6):
    gradients = [np.zeros_like(x) for x in inputs]
    for place, gradient in enumerate(gradients):
        for index in np.ndindex(gradient.shape):
            for sign in (1, -1):
                moved = [x.copy() for x in inputs]
                moved[place][index] += sign * step
                gradient[index] += sign * loss(*wide(moved)).item() / (2 * step)
    return gradients


def pulled_back(function, inputs):
    """A cotangent for the output, and the cotangents that it gives the inputs."""
    (cotangent,) = noise_like([function(*inputs)], 1)
    cotangent = mx.array(cotangent, inputs[0].dtype)
    return cotangent, mx.vjp(function, inputs, [cotangent])[1]


@each_case
def test_vjp_matches_finite_differences(name):
    function, inputs = CASES[name]
    cotangent, gradients = pulled_back(function, wide(inputs))
    expected = finite_differences(lambda *xs: (function(*xs) * cotangent).sum(), inputs)
    for got, want in zip(gradients, expected):
        assert got.dtype == mx.float64
        same(got, want, rtol=1e-5, atol=1e-6)


@each_case
def test_jvp_is_the_transpose_of_vjp(name):
    function, inputs = CASES[name]
    cotangent, gradients = pulled_back(function, wide(inputs))
    for place, direction in enumerate(wide(noise_like(inputs, 2))):
        alone = lambda x, place=place: function(*wide(inputs[:place]), x, *wide(inputs[place + 1 :]))
        (tangent,) = mx.jvp(alone, wide([inputs[place]]), [direction])[1]
        same((tangent * cotangent).sum(), (gradients[place] * direction).sum(), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", [name for name in CASES if "zero" not in name and " tie" not in name])
def test_second_derivatives_match_finite_differences(name):
    function, inputs = CASES[name]
    directions = wide(noise_like(inputs, 3))

    def slope(*xs):
        gradients = pulled_back(lambda *ys: mx.sin(function(*ys)), list(xs))[1]
        return sum((gradient * direction).sum() for gradient, direction in zip(gradients, directions))

    curvatures = mx.vjp(slope, wide(inputs), wide([1.0]))[1]
    along = [direction * 1e-6 for direction in directions]
    ends = [slope(*[x + sign * step for x, step in zip(wide(inputs), along)]) for sign in (1, -1)]
    got = sum((curvature * direction).sum() for curvature, direction in zip(curvatures, directions))
    same(got, (ends[0] - ends[1]) / 2e-6, rtol=1e-4, atol=1e-5)


@each_case
def test_vmap_matches_a_loop_on_every_axis(name):
    function, inputs = CASES[name]
    members = [wide([x * scale for x in inputs]) for scale in (1.0, 0.95, 1.05)]
    # Mirrored, so that members differ in their order too.
    members[1] = [mx.flip(x) for x in members[1]]
    for axes in itertools.product(*([None, *range(x.ndim + 1)] for x in inputs)):
        if all(axis is None for axis in axes):
            continue
        calls = [
            [first if axis is None else x for x, first, axis in zip(xs, members[0], axes)] for xs in members
        ]
        batch = [xs[0] if axis is None else mx.stack(list(xs), axis) for xs, axis in zip(zip(*calls), axes)]
        expected = mx.stack([function(*xs) for xs in calls], -1)
        same(mx.vmap(function, in_axes=axes, out_axes=-1)(*batch), expected, rtol=1e-12, atol=1e-14)


@each_case
def test_gradients_on_the_gpu_match_the_cpu(name, gpu):
    function, inputs = CASES[name]
    gradients = pulled_back(function, [mx.array(x, mx.float32) for x in inputs])[1]
    with mx.stream(mx.cpu):
        expected = pulled_back(function, wide(inputs))[1]
    for got, want in zip(gradients, expected):
        same(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "name",
    "exp log sqrt sin cos tan sinh tanh arcsin arctan square reciprocal abs conj sum prod cumprod".split(),
)
def test_complex_gradients_match_finite_differences(name):
    weight = mx.array(0.3 - 0.8j)
    loss = lambda z: (getattr(mx, name)(z * z[::-1] / (z + 2)) * weight).sum().real
    z = np.array([0.5 + 0.25j, 0.75 - 0.5j], np.complex64)
    slope = lambda step: (loss(mx.array(z + step)) - loss(mx.array(z - step))).item() / 0.02
    expected = [slope(step) + 1j * slope(1j * step) for step in np.eye(2, dtype=np.complex64) * 0.01]
    same(mx.grad(loss)(mx.array(z)), expected, rtol=5e-3, atol=1e-3)
