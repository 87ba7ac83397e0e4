"""Layers that tell a model where in the sequence each token is."""

import math

import unipool.core as mx
from unipool.nn.layers.base import Module


class RoPE(Module):
    """Rotates pairs of the first `dims` features by angles that grow with the position.

    Pairs are `dims / 2` apart, or neighbours if `traditional`. Pair `i` turns by `scale * position` over
    `base ** (2 * i / dims)`, or over `freqs[i]`. With `partial_rotary_factor`, only that share of the
    pairs turns.
    """

    def __init__(
        self,
        dims: int,
        traditional: bool = False,
        base: float = 10000,
        scale: float = 1.0,
        freqs: mx.array | None = None,
        partial_rotary_factor: float | None = None,
    ) -> None:
        super().__init__()
        if partial_rotary_factor is not None:
            if freqs is not None:
                raise ValueError("[RoPE] takes freqs or partial_rotary_factor, not both")
            if not 0 < partial_rotary_factor <= 1:
                raise ValueError(f"[RoPE] partial_rotary_factor {partial_rotary_factor} is not in (0, 1]")
            pairs = mx.arange(dims // 2)
            turning = 2 * pairs < int(dims * partial_rotary_factor)
            freqs = mx.where(turning, base ** (2 * pairs / dims), mx.inf)
        elif freqs is not None and freqs.shape != (dims // 2,):
            raise ValueError(f"[RoPE] freqs must have the shape {(dims // 2,)}, not {freqs.shape}")
        self.dims = dims
        self.traditional = traditional
        self.base = base
        self.scale = scale
        self._partial_rotary_factor = partial_rotary_factor
        self._freqs = freqs

    def _extra_repr(self) -> str:
        factor = self._partial_rotary_factor
        partial = "" if factor is None else f", partial_rotary_factor={factor}"
        return f"{self.dims}, traditional={self.traditional}{partial}"

    def __call__(self, x: mx.array, offset: int | mx.array = 0) -> mx.array:
        freqs = self._freqs
        base = self.base if freqs is None else None
        return mx.fast.rope(
            x,
            self.dims,
            traditional=self.traditional,
            base=base,
            scale=self.scale,
            offset=offset,
            freqs=freqs,
        )


class SinusoidalPositionalEncoding(Module):
    """Maps positions to sines and cosines of frequencies spaced geometrically from `max_freq` down.

    They are multiplied by `scale`, by default `sqrt(2 / dims)`. `full_turns` makes the frequencies
    count turns instead of radians.
    """

    def __init__(
        self,
        dims: int,
        min_freq: float = 0.0001,
        max_freq: float = 1,
        scale: float | None = None,
        cos_first: bool = False,
        full_turns: bool = False,
    ) -> None:
        super().__init__()
        if dims < 2 or dims % 2:
            raise ValueError(f"[SinusoidalPositionalEncoding] dims must be even and positive, not {dims}")
        frequencies = mx.exp(mx.linspace(math.log(max_freq), math.log(min_freq), dims // 2))
        self._sigmas = frequencies * math.tau if full_turns else frequencies
        self.scale = math.sqrt(2 / dims) if scale is None else scale
        self.cos_first = cos_first

    def __call__(self, x: mx.array) -> mx.array:
        angles = x[..., None] * self._sigmas
        halves = [mx.sin(angles), mx.cos(angles)]
        return mx.concatenate(halves[::-1] if self.cos_first else halves, axis=-1) * self.scale


class ALiBi(Module):
    """Lowers attention scores in proportion to the distance from query to key, at one rate a head."""

    @staticmethod
    def create_alibi_slope(num_heads: int, dtype: mx.Dtype = mx.float32) -> mx.array:
        """The rates, of shape `(num_heads, 1, 1)`."""
        # Heads beyond a power of two take the rates that lie between those of the others.
        whole = 1 << (num_heads.bit_length() - 1)
        places = [head + 1 if head < whole else head - whole + 0.5 for head in range(num_heads)]
        return mx.array([2 ** (-8 * place / whole) for place in places], dtype).reshape(-1, 1, 1)

    @staticmethod
    def create_alibi_matrix(
        q_sequence_length: int,
        k_sequence_length: int,
        num_heads: int,
        offset: int = 0,
        dtype: mx.Dtype = mx.float32,
    ) -> mx.array:
        """The bias of queries from `offset` up to `q_sequence_length`: `(1, heads, queries, keys)`."""
        distance = mx.abs(mx.arange(offset, q_sequence_length)[:, None] - mx.arange(k_sequence_length))
        return (-distance * ALiBi.create_alibi_slope(num_heads))[None].astype(dtype)

    def __call__(self, attention_scores: mx.array, offset: int = 0, mask: mx.array | None = None) -> mx.array:
        heads, (queries, keys) = attention_scores.shape[1], attention_scores.shape[-2:]
        bias = self.create_alibi_matrix(queries + offset, keys, heads, offset, attention_scores.dtype)
        return attention_scores + (bias if mask is None else bias + mask)
