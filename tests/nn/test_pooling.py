"""Pooling and its gradients, against loops over the windows in float64."""

import itertools

import numpy as np
import pytest

import unipool.core as mx
from support import peak_memory, same
from unipool import nn


def by_windows(x, cotangent_of, spans, averages):
    """The result, a cotangent for it and the gradient. `spans` lists each spatial axis's windows."""
    result = np.zeros((len(x), *map(len, spans), x.shape[-1]))
    cotangent, gradient, axes = cotangent_of(result.shape), np.zeros_like(x), tuple(range(1, x.ndim - 1))
    for place in itertools.product(*map(range, result.shape[1:-1])):
        window = (slice(None), *(slice(*each[i]) for each, i in zip(spans, place)))
        part = x[window]
        weights = np.ones_like(part) if averages else part == part.max(axes, keepdims=True)
        weights = weights / weights.sum(axes, keepdims=True)
        result[:, *place] = part.mean(axes) if averages else part.max(axes)
        gradient[window] += weights * np.expand_dims(cotangent[:, *place], axes)
    return result, cotangent, gradient


def check(layer, x, spans, padding):
    averages, generator = "Avg" in type(layer).__name__, np.random.default_rng(1)
    padded = np.pad(x, [(n, n) for n in (0, *padding, 0)], constant_values=0 if averages else -np.inf)
    want, cotangent, gradient = by_windows(padded, generator.standard_normal, spans, averages)
    (got,), (pulled,) = mx.vjp(layer, [mx.array(x)], [mx.array(cotangent)])
    same(got, want, 1e-5, 1e-6)
    same(pulled, gradient[:, *(slice(n, n + length) for n, length in zip(padding, x.shape[1:]))], 1e-5, 1e-6)


# The lengths, and the size, stride and padding of the windows.
WINDOWS = [
    ((9,), (3,), (1,), (1,)),
    ((11,), (2,), (3,), (0,)),
    ((5,), (4,), (50,), (1,)),
    ((8, 7), (3, 3), (2, 2), (1, 1)),
    ((7, 9), (5, 2), (3, 2), (2, 0)),
    ((5, 4), (2, 2), (2, 2), (0, 0)),
    ((4, 5, 6), (2, 3, 4), (1, 2, 3), (1, 0, 1)),
]


@pytest.mark.parametrize("lengths, sizes, strides, padding", WINDOWS, ids=str)
@pytest.mark.parametrize("kind", ["Max", "Avg"])
def test_windows_with_ties(kind, lengths, sizes, strides, padding, device):
    x = np.random.default_rng(0).integers(-3, 3, (2, *lengths, 3)).astype(float)
    spans = [
        [(start, start + size) for start in range(0, length + 2 * pad - size + 1, stride)]
        for length, size, stride, pad in zip(lengths, sizes, strides, padding)
    ]
    check(getattr(nn, f"{kind}Pool{len(lengths)}d")(sizes, strides, padding), x, spans, padding)


@pytest.mark.parametrize(
    "lengths, wanted", [((10,), 4), ((3,), 7), ((6, 7), (3, 5)), ((5, 4), (None, 1)), ((4, 5, 7), 3)], ids=str
)
@pytest.mark.parametrize("kind", ["Max", "Avg"])
def test_adaptive_windows(kind, lengths, wanted, device):
    x = np.random.default_rng(0).standard_normal((2, *lengths, 3)).astype(np.float32).astype(float)
    counts = [n or length for n, length in zip(np.broadcast_to(wanted, len(lengths)), lengths)]
    spans = [
        [(i * length // n, -(-(i + 1) * length // n)) for i in range(n)] for n, length in zip(counts, lengths)
    ]
    check(getattr(nn, f"Adaptive{kind}Pool{len(lengths)}d")(wanted), x, spans, [0] * len(lengths))


def test_adaptive_pools_keep_their_dtype_and_refuse_misuse():
    x = mx.full((1, 7, 5, 2), 60000, mx.float16)
    same(nn.AdaptiveAvgPool2d(2)(x), x[:, :2, :2])
    assert nn.AdaptiveMaxPool2d(2)(-x.astype(mx.int32)).tolist() == (-x[:, :2, :2]).tolist()
    for misuse in (
        lambda: nn.AdaptiveAvgPool1d(0),
        lambda: nn.AdaptiveMaxPool2d((1,)),
        lambda: nn.AdaptiveAvgPool1d(2)(x),
    ):
        with pytest.raises(ValueError, match="Adaptive"):
            misuse()
    with pytest.raises(ValueError, match="empty"):
        nn.AdaptiveAvgPool2d(2)(x[:, :0])


def test_the_gradient_of_a_pool_can_be_transformed():
    layer, x = nn.MaxPool1d(3, 2, 1), mx.random.normal((4, 1, 9, 2))
    slope = mx.grad(lambda x: (layer(x) ** 3).sum())
    same(mx.vmap(slope)(x)[:, 0], slope(x[:, 0]), 1e-6)
    forward = mx.jvp(slope, [x[0]], [x[1]])[1][0]
    same(forward, mx.vjp(slope, [x[0]], [x[1]])[1][0], 1e-5, 1e-6)
    same(forward, 2 * slope(x[0]) * x[1] / x[0], 1e-4, 1e-5)


@pytest.mark.parametrize(
    "layer", [nn.MaxPool2d(5, 1, 2), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(3, 1, 1)], ids=str
)
def test_the_gradient_of_overlapping_windows_takes_a_few_times_the_input(layer, device):
    mx.eval(x := mx.random.normal((2, 96, 96, 16)))
    assert peak_memory(lambda: mx.grad(lambda x: layer(x).sum())(x)) < 7 * x.nbytes
