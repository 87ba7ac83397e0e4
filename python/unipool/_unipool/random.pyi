# Written by scripts/stubs.
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from . import Dtype, _Stream, _Value, array

def bernoulli(p: _Value = 0.5, shape: int | Sequence[int] | None = None, key: array | None = None, stream: _Stream | None = None) -> array: 'True with probability `p`.'
def beta(a: _Value, b: _Value, shape: int | Sequence[int] | None = None, dtype: Dtype | None = None, key: array | None = None, stream: _Stream | None = None) -> array: 'The beta distribution with the concentrations `a` and `b`.'
def categorical(logits: array, axis: int = -1, shape: int | Sequence[int] | None = None, num_samples: int | None = None, key: array | None = None, stream: _Stream | None = None) -> array: 'uint32 indices along `axis`, drawn with the probabilities `softmax(logits)`. The other axes broadcast to `shape`; or `num_samples` draws from each make a new last axis.'
def dirichlet(alpha: _Value, shape: int | Sequence[int] | None = None, dtype: Dtype | None = None, key: array | None = None, stream: _Stream | None = None) -> array: 'Vectors that sum to one, by the concentrations in the last axis of `alpha`, whose others broadcast to `shape`.'
def exponential(shape: int | Sequence[int] = (), dtype: Dtype | None = None, scale: _Value | None = None, key: array | None = None, stream: _Stream | None = None) -> array: 'Exponential with the mean `scale`.'
def gamma(a: _Value, shape: int | Sequence[int] | None = None, dtype: Dtype | None = None, key: array | None = None, stream: _Stream | None = None) -> array: 'The gamma distribution with the concentration `a` and the scale one. Gradients reach `a`.'
def gumbel(shape: int | Sequence[int] = (), dtype: Dtype | None = None, key: array | None = None, stream: _Stream | None = None) -> array: "Gumbel's distribution, with location zero and scale one."
def key(seed: Any) -> Any: 'The key that belongs to `seed`.'
def laplace(shape: int | Sequence[int] = (), dtype: Dtype | None = None, loc: float = 0.0, scale: float = 1.0, key: array | None = None, stream: _Stream | None = None) -> array: "Laplace's distribution."
def multivariate_normal(mean: array, cov: array, shape: int | Sequence[int] = (), dtype: Dtype | None = None, key: array | None = None, stream: _Stream | None = None) -> array: 'float32 vectors along a new last axis, normal with `mean` and the covariance `cov`.'
def normal(shape: int | Sequence[int] = (), dtype: Dtype | None = None, loc: _Value | None = None, scale: _Value | None = None, key: array | None = None, stream: _Stream | None = None) -> array: 'Normal, by default with mean zero and deviation one.'
def permutation(x: _Value, axis: int = 0, key: array | None = None, stream: _Stream | None = None) -> array: "The integers below `x`, or the entries of an array's `axis`, in random order."
def poisson(lam: _Value, shape: int | Sequence[int] | None = None, dtype: Dtype | None = None, key: array | None = None, stream: _Stream | None = None) -> array: "Poisson's distribution with the mean `lam`, by default in int32."
def randint(low: _Value, high: _Value, shape: int | Sequence[int] = (), dtype: Dtype | None = None, key: array | None = None, stream: _Stream | None = None) -> array: 'Integers, by default int32, from `low` up to but not including `high`.'
def seed(seed: Any) -> Any: "Makes this thread's numbers from now on depend on `seed` alone."
def split(key: array, num: int = 2, stream: _Stream | None = None) -> array: '`num` independent keys from one, as the rows of a matrix.'
state: Any
def truncated_normal(lower: _Value, upper: _Value, shape: int | Sequence[int] | None = None, dtype: Dtype | None = None, key: array | None = None, stream: _Stream | None = None) -> array: 'Standard normal, but only between `lower` and `upper`.'
def uniform(low: _Value = 0, high: _Value = 1, shape: int | Sequence[int] = (), dtype: Dtype | None = None, key: array | None = None, stream: _Stream | None = None) -> array: 'Uniform from `low` up to `high`, which broadcast to `shape`.'
