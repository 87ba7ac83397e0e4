"""Checks a function's jvp, vjp and vmap rules against finite differences, each other and a loop."""

import numpy as np

import unipool.core as mx
from support import same


def outputs(function, arrays):
    results = function(*arrays)
    return list(results) if isinstance(results, (tuple, list)) else [results]


def like(array, rng):
    values = rng.standard_normal(array.shape)
    if array.dtype == mx.complex64:
        values = values + 1j * rng.standard_normal(array.shape)
    return mx.array(values, array.dtype)


def inner(left, right):
    return sum(
        np.vdot(np.array(a).astype(complex), np.array(b)).real for a, b in zip(left, right, strict=True)
    )


def check_derivatives(function, *arrays, step=1e-6, tolerance=1e-6):
    """The defaults suit float64. A linear function can take a step of one, in any dtype."""
    rng = np.random.default_rng(7)
    tangents = [like(array, rng) for array in arrays]
    flat = lambda *inputs: outputs(function, inputs)
    results, slopes = mx.jvp(flat, list(arrays), tangents)
    after, before = (flat(*(a + sign * step * t for a, t in zip(arrays, tangents))) for sign in (1, -1))
    for slope, high, low in zip(slopes, after, before, strict=True):
        wanted = (np.array(high) - np.array(low)) / (2 * step)
        same(slope, wanted, atol=tolerance * max(1, np.abs(wanted).max(initial=0)))
    cotangents = [like(result, rng) for result in results]
    _, pulled = mx.vjp(flat, list(arrays), cotangents)
    size = np.sqrt(inner(slopes, slopes) * inner(cotangents, cotangents))
    assert abs(inner(pulled, tangents) - inner(cotangents, slopes)) <= tolerance * max(1, size)


def check_vmap(function, *arrays, tolerance=1e-9):
    """Batches each input alone and then all, along the first and the last axis."""
    everything = range(len(arrays))
    for batched in {*((index,) for index in everything), tuple(everything)}:
        members = [
            [a * factor if i in batched else a for i, a in enumerate(arrays)] for factor in (1, 1.5, 2)
        ]
        wanted = [mx.stack(parts) for parts in zip(*(outputs(function, member) for member in members))]
        for axis in (0, -1):
            inputs = [
                mx.stack(parts, axis) if i in batched else parts[0] for i, parts in enumerate(zip(*members))
            ]
            axes = tuple(axis % inputs[i].ndim if i in batched else None for i in everything)
            for got, want in zip(outputs(mx.vmap(function, in_axes=axes), inputs), wanted, strict=True):
                same(got, want, rtol=tolerance, atol=tolerance)
