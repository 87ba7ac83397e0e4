# Written by scripts/stubs.
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol, TypeAlias

from . import _Stream, _Value, array

def cross_entropy(logits: array, targets: array, *, stream: _Stream | None = None) -> array: 'The negative log-probability of each target class under the logits of the last axis, in float32.'
def gated_delta_update(q: array, k: array, v: array, gamma: array, beta: array, initial_state: array | None = None, mask: array | None = None, stream: _Stream | None = None) -> Any: 'The outputs `[B, T, Hv, Dv]` and the last state `[B, Hv, Dv, Dk]` of a gated delta network. At each position the state decays by `gamma`, moves its answer for `k` toward `v` by the share `beta`, and answers `q`. Where `mask` is false it stays, and the output is zero.'
def layer_norm(x: array, weight: array | None, bias: array | None, eps: float, *, stream: _Stream | None = None) -> array: '`x` with mean zero and variance one along its last axis, times `weight`, plus `bias`.'
def metal_kernel(name: str, input_names: Any, output_names: Any, source: str, header: str = '', ensure_row_contiguous: bool = True, atomic_outputs: bool = False, compile_options: Any = None) -> Any: 'Makes a kernel from Metal source, so that programs which define one can be imported. Calling it raises.'
def rms_norm(x: array, weight: array | None, eps: float, *, stream: _Stream | None = None) -> array: '`x` over the root of the mean square of its last axis, times `weight`.'
def rope(a: array, dims: int, *, traditional: bool, base: float | None, scale: float, offset: _Value, freqs: array | None = None, stream: _Stream | None = None) -> array: 'Turns pairs among the first `dims` features of `a [B, ..., T, D]` by angles that grow along `T`. Their periods follow from `base` or are `freqs`. The first position is `offset`, which may be an array with one for each of `B`. `traditional` pairs neighbours rather than the two halves.'
def scaled_dot_product_attention(q: array, k: array, v: array, *, scale: float, window_size: int = -1, mask: Any = None, sinks: array | None = None, force_fused: bool = False, stream: _Stream | None = None) -> array: '`softmax(scale * q @ k.T) @ v` for `q [B, heads, T, D]`, and `k` and `v` with as many or fewer heads. `mask` is "causal", or a bool or additive array. Only keys fewer than `window_size` positions away count. `sinks` gives each head the score of one more key, whose value is zero. Memory is always linear in the length, so `force_fused` changes nothing.'
