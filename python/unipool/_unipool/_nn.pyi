# Written by scripts/stubs.
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from . import _Stream, _Value, array

def adadelta(start: Any, u: _Value, v: _Value, rho: _Value, eps: _Value, *, stream: _Stream | None = None) -> tuple[array, ...]: "An optimizer's step."
def adafactor(start: Any, squares: Any, momentum: tuple[_Value, _Value] | None, steps: array, decay_rate: _Value, eps: Any, clip_threshold: _Value, decay: _Value, relative: bool, scaled: bool, *, stream: _Stream | None = None) -> tuple[array, ...]: "An optimizer's step."
def adagrad(start: Any, v: _Value, eps: _Value, *, stream: _Stream | None = None) -> tuple[array, ...]: "An optimizer's step."
def adam(start: Any, m: _Value, v: _Value, betas: Any, eps: _Value, shares: Any, *, stream: _Stream | None = None) -> tuple[array, ...]: "An optimizer's step."
def adamax(start: Any, m: _Value, v: _Value, betas: Any, eps: _Value, *, stream: _Stream | None = None) -> tuple[array, ...]: "An optimizer's step."
def binary_cross_entropy(inputs: _Value, targets: _Value, with_logits: bool, *, stream: _Stream | None = None) -> array: 'A loss.'
def celu(x: Any, alpha: Any, *, stream: Any = None) -> Any: 'An activation.'
def cosine_similarity(a: _Value, b: _Value, axis: int | Sequence[int] | None, eps: _Value, *, stream: _Stream | None = None) -> array: 'A loss.'
def cross_entropy(logits: _Value, targets: _Value, axis: int, smoothing: float, *, stream: _Stream | None = None) -> array: 'A loss.'
def decayed(start: Any, decay: _Value, *, stream: _Stream | None = None) -> array: 'The weight after decoupled decay.'
def dropout(x: _Value, probability: float, spatial_axes: int, *, stream: _Stream | None = None) -> array: 'The result of a dropout layer.'
def elu(x: Any, alpha: Any, *, stream: Any = None) -> Any: 'An activation.'
def gaussian(means: _Value, targets: _Value, variances: _Value, eps: _Value, *, stream: _Stream | None = None) -> array: 'A loss.'
def gelu(x: Any, *, stream: Any = None) -> Any: 'An activation.'
def gelu_approx(x: Any, *, stream: Any = None) -> Any: 'An activation.'
def gelu_fast_approx(x: Any, *, stream: Any = None) -> Any: 'An activation.'
def glu(x: _Value, axis: int, *, stream: _Stream | None = None) -> array: 'An activation.'
def gru(x: _Value, weights: Any, biases: Any, hidden: _Value | None, *, stream: _Stream | None = None) -> array: 'The states of a `GRU`.'
def hard_shrink(x: Any, margin: Any, *, stream: Any = None) -> Any: 'An activation.'
def hard_tanh(x: Any, least: Any, greatest: Any, *, stream: Any = None) -> Any: 'An activation.'
def hardswish(x: Any, *, stream: Any = None) -> Any: 'An activation.'
def hinge(inputs: _Value, targets: _Value, *, stream: _Stream | None = None) -> array: 'A loss.'
def huber(inputs: _Value, targets: _Value, delta: _Value, *, stream: _Stream | None = None) -> array: 'A loss.'
def kl_divergence(inputs: _Value, targets: _Value, axis: int | Sequence[int] | None, *, stream: _Stream | None = None) -> array: 'A loss.'
def leaky_relu(x: Any, slope: Any, *, stream: Any = None) -> Any: 'An activation.'
def lion(start: Any, m: _Value, betas: Any, decay: _Value, *, stream: _Stream | None = None) -> tuple[array, ...]: "An optimizer's step."
def log_cosh(inputs: _Value, targets: _Value, *, stream: _Stream | None = None) -> array: 'A loss.'
def log_sigmoid(x: Any, *, stream: Any = None) -> Any: 'An activation.'
def log_softmax(x: _Value, axes: int | Sequence[int] | None, *, stream: _Stream | None = None) -> array: 'An activation.'
def lstm(x: _Value, weights: Any, bias: _Value | None, states: Any, *, stream: _Stream | None = None) -> tuple[array, array]: 'The hidden and cell states of an `LSTM`.'
def margin_ranking(first: _Value, second: _Value, targets: _Value, margin: _Value, *, stream: _Stream | None = None) -> array: 'A loss.'
def mish(x: Any, *, stream: Any = None) -> Any: 'An activation.'
def muon(start: Any, v: _Value, momentum: _Value, decay: float, nesterov: bool, iterations: int, *, stream: _Stream | None = None) -> tuple[array, ...]: "An optimizer's step."
def negative_log_likelihood(inputs: _Value, targets: _Value, axis: int, *, stream: _Stream | None = None) -> array: 'A loss.'
def prelu(x: Any, slope: Any, *, stream: Any = None) -> Any: 'An activation.'
def relu2(x: Any, *, stream: Any = None) -> Any: 'An activation.'
def relu6(x: Any, *, stream: Any = None) -> Any: 'An activation.'
def rmsprop(start: Any, v: _Value, alpha: _Value, eps: _Value, *, stream: _Stream | None = None) -> tuple[array, ...]: "An optimizer's step."
def rnn(x: _Value, weights: Any, bias: _Value | None, hidden: _Value | None, activation: Any, *, stream: _Stream | None = None) -> array: 'The states of an `RNN`.'
def selu(x: Any, *, stream: Any = None) -> Any: 'An activation.'
def sgd(start: Any, v: _Value | None, momentum: float, decay: float, dampening: float, nesterov: bool, *, stream: _Stream | None = None) -> tuple[array, ...]: "An optimizer's step."
def silu(x: Any, *, stream: Any = None) -> Any: 'An activation.'
def smooth_l1(inputs: _Value, targets: _Value, beta: float, *, stream: _Stream | None = None) -> array: 'A loss.'
def softshrink(x: Any, margin: Any, *, stream: Any = None) -> Any: 'An activation.'
def softsign(x: Any, *, stream: Any = None) -> Any: 'An activation.'
def standardize(x: array, axes: int | Sequence[int], eps: float, *, stream: _Stream | None = None) -> array: 'Mean zero and variance one over `axes`.'
def standardize_with_moments(x: array, axes: int | Sequence[int], eps: float, *, stream: _Stream | None = None) -> tuple[array, ...]: 'That, the mean and the variance.'
def triplet(points: Any, axis: int | Sequence[int] | None, p: float, margin: _Value, eps: _Value, *, stream: _Stream | None = None) -> array: 'A loss.'
def upsample(x: array, factors: Sequence[float], mode: str, align_corners: bool, antialias: bool, *, stream: _Stream | None = None) -> array: 'The result of `Upsample`.'
