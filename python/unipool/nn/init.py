"""Initialisers. Each returns a function from an array to fresh values of its shape."""

import math
from collections.abc import Callable

import unipool.core as mx

_Initializer = Callable[..., mx.array]


def constant(value: float, dtype: mx.Dtype = mx.float32) -> _Initializer:
    """Fills with `value`."""
    return lambda a: mx.full(a.shape, value, dtype)


def normal(mean: float = 0.0, std: float = 1.0, dtype: mx.Dtype = mx.float32) -> _Initializer:
    """Draws from a normal distribution."""
    return lambda a: mx.random.normal(a.shape, dtype, mean, std)


def uniform(low: float = 0.0, high: float = 1.0, dtype: mx.Dtype = mx.float32) -> _Initializer:
    """Draws evenly from `[low, high)`."""
    return lambda a: mx.random.uniform(low, high, a.shape, dtype)


def _matrix_shape(name: str, a: mx.array) -> tuple[int, ...]:
    if a.ndim != 2:
        raise ValueError(f"[init.{name}] needs a matrix, not the shape {a.shape}")
    return a.shape


def identity(dtype: mx.Dtype = mx.float32) -> _Initializer:
    """Makes a square matrix the identity."""

    def initializer(a: mx.array) -> mx.array:
        rows, columns = _matrix_shape("identity", a)
        if rows != columns:
            raise ValueError(f"[init.identity] needs a square matrix, not the shape {a.shape}")
        return mx.eye(rows, dtype=dtype)

    return initializer


def _fan(a: mx.array, mode: str) -> int:
    """How many inputs feed each output, or the reverse, for weights shaped `(outputs, ..., inputs)`."""
    if a.ndim < 2:
        raise ValueError(f"[init] fan-in and fan-out need at least 2 axes, not the shape {a.shape}")
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"[init] mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return math.prod(a.shape[1:] if mode == "fan_in" else a.shape[:-1])


def _draw(a: mx.array, std: float, dtype: mx.Dtype, is_normal: bool) -> mx.array:
    bound = math.sqrt(3) * std
    return (normal(0.0, std, dtype) if is_normal else uniform(-bound, bound, dtype))(a)


def _glorot(dtype: mx.Dtype, is_normal: bool) -> _Initializer:
    def initializer(a: mx.array, gain: float = 1.0) -> mx.array:
        return _draw(a, gain * math.sqrt(2 / (_fan(a, "fan_in") + _fan(a, "fan_out"))), dtype, is_normal)

    return initializer


def _he(dtype: mx.Dtype, is_normal: bool) -> _Initializer:
    def initializer(a: mx.array, mode: str = "fan_in", gain: float = 1.0) -> mx.array:
        return _draw(a, gain / math.sqrt(_fan(a, mode)), dtype, is_normal)

    return initializer


def glorot_normal(dtype: mx.Dtype = mx.float32) -> _Initializer:
    """Normal, with deviation `gain * sqrt(2 / (fan_in + fan_out))`. The initialiser takes `gain`."""
    return _glorot(dtype, is_normal=True)


def glorot_uniform(dtype: mx.Dtype = mx.float32) -> _Initializer:
    """Uniform, with the deviation of `glorot_normal`."""
    return _glorot(dtype, is_normal=False)


def he_normal(dtype: mx.Dtype = mx.float32) -> _Initializer:
    """Normal, with deviation `gain / sqrt(fan)`. The initialiser takes `mode` (which fan) and `gain`."""
    return _he(dtype, is_normal=True)


def he_uniform(dtype: mx.Dtype = mx.float32) -> _Initializer:
    """Uniform, with the deviation of `he_normal`."""
    return _he(dtype, is_normal=False)


def sparse(
    sparsity: float, mean: float = 0.0, std: float = 1.0, dtype: mx.Dtype = mx.float32
) -> _Initializer:
    """Normal, but with the share `sparsity` of each row of a matrix zero."""

    def initializer(a: mx.array) -> mx.array:
        zeros = math.ceil(sparsity * _matrix_shape("sparse", a)[1])
        ranks = mx.argsort(mx.argsort(mx.random.uniform(shape=a.shape)))
        return mx.where(ranks < zeros, 0, normal(mean, std, dtype)(a))

    return initializer


def orthogonal(gain: float = 1.0, dtype: mx.Dtype = mx.float32) -> _Initializer:
    """`gain` times a random matrix whose rows or columns, whichever are fewer, are orthonormal."""

    def initializer(a: mx.array) -> mx.array:
        rows, columns = _matrix_shape("orthogonal", a)
        q, r = mx.linalg.qr(mx.random.normal((max(rows, columns), min(rows, columns))), stream=mx.cpu)
        # The signs that QR picks are not random.
        q = q * mx.sign(mx.diag(r))
        return (gain * (q if rows >= columns else q.T)).astype(dtype)

    return initializer
