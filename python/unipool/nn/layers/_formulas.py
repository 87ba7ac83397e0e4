"""The norms, the rotary encoding and attention as plain operations, computed in at least float32."""

import unipool.core as mx


def widen(x: mx.array) -> mx.array:
    """Squares and exponentials of 16-bit floats overflow early."""
    return x.astype(mx.result_type(x, mx.float32))


def _result_type(*arrays: mx.array | None) -> mx.Dtype:
    dtype = mx.result_type(*[array for array in arrays if array is not None])
    return dtype if mx.issubdtype(dtype, mx.inexact) else mx.float32


def _scaled(name: str, x: mx.array, weight: mx.array | None, eps: float, dtype: mx.Dtype) -> mx.array:
    if weight is not None and weight.shape != x.shape[-1:]:
        raise ValueError(f"[{name}] a weight of shape {weight.shape} does not suit the shape {x.shape}")
    y = (x * mx.rsqrt(mx.square(x).mean(axis=-1, keepdims=True) + eps)).astype(dtype)
    return y if weight is None else y * weight


def rms_norm(x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
    return _scaled("RMSNorm", widen(x), weight, eps, _result_type(x, weight))


def layer_norm(x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float) -> mx.array:
    wide = widen(x)
    y = _scaled(
        "LayerNorm", wide - wide.mean(axis=-1, keepdims=True), weight, eps, _result_type(x, weight, bias)
    )
    return y if bias is None else y + bias


def rope(
    x: mx.array,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: int | mx.array,
    freqs: mx.array | None,
) -> mx.array:
    if x.ndim < 3 or dims % 2 or not 0 < dims <= x.shape[-1]:
        raise ValueError(f"[RoPE] cannot rotate {dims} features of the shape {x.shape}")
    if isinstance(offset, mx.array):
        offset = offset.reshape(-1, *[1] * (x.ndim - 2))  # One for all, or one for each of the batch.
    rates = mx.power(base or 1.0, mx.arange(0, dims, 2) / -dims) if freqs is None else 1 / widen(freqs)
    angles = ((mx.arange(x.shape[-2]) + offset) * float(scale))[..., None] * rates
    cos, sin = mx.cos(angles), mx.sin(angles)
    turned = widen(x[..., :dims])
    a, b = (turned[..., ::2], turned[..., 1::2]) if traditional else mx.split(turned, 2, axis=-1)
    pairs = mx.stack([a * cos - b * sin, a * sin + b * cos], axis=-1 if traditional else -2)
    y = pairs.flatten(-2).astype(_result_type(x))
    return y if dims == x.shape[-1] else mx.concatenate([y, x[..., dims:]], axis=-1)


def scaled_dot_product_attention(
    q: mx.array, k: mx.array, v: mx.array, *, scale: float, mask: mx.array | str | None
) -> mx.array:
    scores = widen((q * scale) @ k.mT)
    if isinstance(mask, str):
        if mask != "causal":
            raise ValueError(f"[attention] a mask is an array or 'causal', not {mask!r}")
        queries, keys = scores.shape[-2:]
        mask = mx.tri(queries, keys, keys - queries, mx.bool_)
    if mask is not None:
        mask = mx.broadcast_to(mask, scores.shape)
        scores = (
            mx.where(mask, scores, mx.finfo(scores.dtype).min) if mask.dtype == mx.bool_ else scores + mask
        )
    return mx.softmax(scores, axis=-1).astype(_result_type(q, k, v)) @ v
