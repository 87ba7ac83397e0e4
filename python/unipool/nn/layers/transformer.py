"""Multi-head attention and the encoder-decoder transformer."""

from collections.abc import Callable
from typing import Any

import unipool.core as mx
from unipool.nn.layers.activations import relu
from unipool.nn.layers.base import Module
from unipool.nn.layers.dropout import Dropout
from unipool.nn.layers.linear import Linear
from unipool.nn.layers.normalization import LayerNorm
from unipool.nn.utils import checkpoint as checkpointed

_Function = Callable[[mx.array], mx.array]
_Mask = mx.array | str | None


class MultiHeadAttention(Module):
    """Scaled dot-product attention between linear projections, in `num_heads` heads.

    Sizes that are not given are `dims`, but `value_input_dims` follows `key_input_dims`. A mask broadcasts
    to `(batch, heads, queries, keys)`.
    """

    def __init__(
        self,
        dims: int,
        num_heads: int,
        query_input_dims: int | None = None,
        key_input_dims: int | None = None,
        value_input_dims: int | None = None,
        value_dims: int | None = None,
        value_output_dims: int | None = None,
        bias: bool = False,
    ) -> None:
        super().__init__()
        if num_heads < 1 or dims % num_heads:
            raise ValueError(f"[MultiHeadAttention] {dims} features do not make {num_heads} equal heads")
        self.num_heads = num_heads
        self.query_proj = Linear(query_input_dims or dims, dims, bias)
        self.key_proj = Linear(key_input_dims or dims, dims, bias)
        self.value_proj = Linear(value_input_dims or key_input_dims or dims, value_dims or dims, bias)
        self.out_proj = Linear(value_dims or dims, value_output_dims or dims, bias)

    def __call__(self, queries: mx.array, keys: mx.array, values: mx.array, mask: _Mask = None) -> mx.array:
        projected = self.query_proj(queries), self.key_proj(keys), self.value_proj(values)
        q, k, v = (mx.unflatten(x, -1, (self.num_heads, -1)).swapaxes(-2, -3) for x in projected)
        heads = mx.fast.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5, mask=mask)
        return self.out_proj(heads.swapaxes(-2, -3).flatten(-2, -1))

    @staticmethod
    def create_additive_causal_mask(N: int, dtype: mx.Dtype = mx.float32) -> mx.array:
        """An `(N, N)` mask that hides later positions."""
        positions = mx.arange(N)
        return (positions[:, None] < positions).astype(dtype) * mx.finfo(dtype).min


class _Layer(Module):
    def _residual(self, x: mx.array, norm: _Function, block: _Function) -> mx.array:
        return x + block(norm(x)) if self.norm_first else norm(x + block(x))

    def _feed_forward(self, x: mx.array, norm: _Function, dropout: _Function) -> mx.array:
        return self._residual(x, norm, lambda y: self.linear2(dropout(self.activation(self.linear1(y)))))


class TransformerEncoderLayer(_Layer):
    """Self-attention, then a two-layer perceptron; each is added to its input."""

    def __init__(
        self,
        dims: int,
        num_heads: int,
        mlp_dims: int | None = None,
        dropout: float = 0.0,
        activation: _Function = relu,
        norm_first: bool = True,
    ) -> None:
        super().__init__()
        self.attention = MultiHeadAttention(dims, num_heads)
        self.ln1, self.ln2 = LayerNorm(dims), LayerNorm(dims)
        self.linear1 = Linear(dims, mlp_dims or 4 * dims)
        self.linear2 = Linear(mlp_dims or 4 * dims, dims)
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.activation = activation
        self.norm_first = norm_first

    def __call__(self, x: mx.array, mask: _Mask) -> mx.array:
        x = self._residual(x, self.ln1, lambda y: self.dropout1(self.attention(y, y, y, mask)))
        return self._feed_forward(x, self.ln2, self.dropout2)


class TransformerDecoderLayer(_Layer):
    """Self-attention, attention to `memory`, then a two-layer perceptron; each is added to its input."""

    def __init__(
        self,
        dims: int,
        num_heads: int,
        mlp_dims: int | None = None,
        dropout: float = 0.0,
        activation: _Function = relu,
        norm_first: bool = True,
    ) -> None:
        super().__init__()
        self.self_attention = MultiHeadAttention(dims, num_heads)
        self.cross_attention = MultiHeadAttention(dims, num_heads)
        self.ln1, self.ln2, self.ln3 = LayerNorm(dims), LayerNorm(dims), LayerNorm(dims)
        self.linear1 = Linear(dims, mlp_dims or 4 * dims)
        self.linear2 = Linear(mlp_dims or 4 * dims, dims)
        self.dropout1, self.dropout2, self.dropout3 = Dropout(dropout), Dropout(dropout), Dropout(dropout)
        self.activation = activation
        self.norm_first = norm_first

    def __call__(self, x: mx.array, memory: mx.array, x_mask: _Mask, memory_mask: _Mask) -> mx.array:
        x = self._residual(x, self.ln1, lambda y: self.dropout1(self.self_attention(y, y, y, x_mask)))
        x = self._residual(
            x, self.ln2, lambda y: self.dropout2(self.cross_attention(y, memory, memory, memory_mask))
        )
        return self._feed_forward(x, self.ln3, self.dropout3)


class _Stack(Module):
    _layer: type[Module]

    def __init__(
        self,
        num_layers: int,
        dims: int,
        num_heads: int,
        mlp_dims: int | None = None,
        dropout: float = 0.0,
        activation: _Function = relu,
        norm_first: bool = True,
        checkpoint: bool = False,
    ) -> None:
        super().__init__()
        options: Any = dims, num_heads, mlp_dims, dropout, activation, norm_first
        self.layers = [self._layer(*options) for _ in range(num_layers)]
        self.ln = LayerNorm(dims)
        self.checkpoint = checkpoint

    def _run(self, x: mx.array, *context: Any) -> mx.array:
        for layer in self.layers:
            x = (checkpointed(layer) if self.checkpoint else layer)(x, *context)
        return self.ln(x)


class TransformerEncoder(_Stack):
    """Encoder layers, then a `LayerNorm`. `checkpoint` recomputes each layer for its gradient."""

    _layer = TransformerEncoderLayer

    def __call__(self, x: mx.array, mask: _Mask) -> mx.array:
        return self._run(x, mask)


class TransformerDecoder(_Stack):
    """Decoder layers, then a `LayerNorm`. `checkpoint` recomputes each layer for its gradient."""

    _layer = TransformerDecoderLayer

    def __call__(self, x: mx.array, memory: mx.array, x_mask: _Mask, memory_mask: _Mask) -> mx.array:
        return self._run(x, memory, x_mask, memory_mask)


class Transformer(Module):
    """An encoder, and a decoder that attends to its output."""

    def __init__(
        self,
        dims: int = 512,
        num_heads: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        mlp_dims: int | None = None,
        dropout: float = 0.0,
        activation: _Function = relu,
        custom_encoder: Any = None,
        custom_decoder: Any = None,
        norm_first: bool = True,
        checkpoint: bool = False,
    ) -> None:
        super().__init__()
        options = dims, num_heads, mlp_dims, dropout, activation, norm_first, checkpoint
        self.encoder = (
            TransformerEncoder(num_encoder_layers, *options) if custom_encoder is None else custom_encoder
        )
        self.decoder = (
            TransformerDecoder(num_decoder_layers, *options) if custom_decoder is None else custom_decoder
        )

    def __call__(
        self, src: mx.array, tgt: mx.array, src_mask: _Mask, tgt_mask: _Mask, memory_mask: _Mask
    ) -> mx.array:
        return self.decoder(tgt, self.encoder(src, src_mask), tgt_mask, memory_mask)
