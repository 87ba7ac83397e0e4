"""Loss functions. `reduction` is "none" for the loss of each example, or their "mean" or "sum"."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, ParamSpec

import unipool.core as mx
from unipool._unipool import _nn

Reduction = Literal["none", "mean", "sum"]
_P = ParamSpec("_P")
_HALVES = (mx.float16, mx.bfloat16)


def _in_float32(loss: Callable[_P, mx.array]) -> Callable[_P, mx.array]:
    """Has a loss of 16-bit floats computed in float32 and rounded once, since their squares overflow, their
    differences cancel, and an `eps` vanishes in them."""

    def widen(value: Any) -> Any:
        return value.astype(mx.float32) if isinstance(value, mx.array) and value.dtype in _HALVES else value

    @functools.wraps(loss)
    def widened(*args: _P.args, **kwargs: _P.kwargs) -> mx.array:
        given = [value for value in (*args, *kwargs.values()) if hasattr(value, "__dlpack__")]
        result = loss(*map(widen, args), **{name: widen(value) for name, value in kwargs.items()})
        dtype = mx.result_type(*map(mx.asarray, given)) if given else result.dtype
        return result.astype(dtype) if dtype in _HALVES else result

    return widened


def _reduce(loss: mx.array, reduction: Reduction, weights: mx.array | None = None) -> mx.array:
    if weights is not None:
        _same_shape(weights=weights, loss=loss)
        loss = loss * weights
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
    return loss if reduction == "none" else getattr(mx, reduction)(loss)


def _same_shape(**arrays: mx.array) -> None:
    if len({array.shape for array in arrays.values()}) > 1:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise ValueError(f"the shapes must be equal: {shapes}")


def cross_entropy(
    logits: mx.array,
    targets: mx.array,
    weights: mx.array | None = None,
    axis: int = -1,
    label_smoothing: float = 0.0,
    reduction: Reduction = "none",
) -> mx.array:
    """The cross entropy of `softmax(logits, axis)` with `targets`: class indices, or probabilities.

    `label_smoothing` moves that share of the targets to the uniform distribution.
    """
    is_plain = (
        axis in (-1, logits.ndim - 1) and not label_smoothing and mx.issubdtype(logits.dtype, mx.floating)
    )
    if is_plain and logits.ndim and targets.shape == logits.shape[:-1]:
        return _reduce(mx.fast.cross_entropy(logits, targets).astype(logits.dtype), reduction, weights)
    return _reduce(_nn.cross_entropy(logits, targets, axis, label_smoothing), reduction, weights)


@_in_float32
def binary_cross_entropy(
    inputs: mx.array,
    targets: mx.array,
    weights: mx.array | None = None,
    with_logits: bool = True,
    reduction: Reduction = "mean",
) -> mx.array:
    """The cross entropy of two classes, from logits or from probabilities, whose logarithms stop at -100."""
    _same_shape(inputs=inputs, targets=targets)
    return _reduce(_nn.binary_cross_entropy(inputs, targets, bool(with_logits)), reduction, weights)


def l1_loss(predictions: mx.array, targets: mx.array, reduction: Reduction = "mean") -> mx.array:
    """The absolute error."""
    _same_shape(predictions=predictions, targets=targets)
    return _reduce(mx.abs(predictions - targets), reduction)


@_in_float32
def mse_loss(predictions: mx.array, targets: mx.array, reduction: Reduction = "mean") -> mx.array:
    """The squared error."""
    _same_shape(predictions=predictions, targets=targets)
    return _reduce(mx.square(predictions - targets), reduction)


def nll_loss(inputs: mx.array, targets: mx.array, axis: int = -1, reduction: Reduction = "none") -> mx.array:
    """Minus the log-probability, among `inputs`, of the class in `targets`."""
    return _reduce(_nn.negative_log_likelihood(inputs, targets, axis), reduction)


@_in_float32
def gaussian_nll_loss(
    inputs: mx.array,
    targets: mx.array,
    vars: mx.array,
    full: bool = False,
    eps: float = 1e-6,
    reduction: Reduction = "mean",
) -> mx.array:
    """Minus the log-density of `targets` under means `inputs` and variances `vars`, at least `eps`.

    `full` includes the constant term.
    """
    _same_shape(inputs=inputs, targets=targets, vars=vars)
    loss = _nn.gaussian(inputs, targets, vars, eps)
    return _reduce(loss + 0.5 * math.log(math.tau) if full else loss, reduction)


@_in_float32
def kl_div_loss(
    inputs: mx.array, targets: mx.array, axis: int = -1, reduction: Reduction = "none"
) -> mx.array:
    """The Kullback-Leibler divergence of `targets` from `inputs`, both log-probabilities."""
    return _reduce(_nn.kl_divergence(inputs, targets, axis), reduction)


@_in_float32
def smooth_l1_loss(
    predictions: mx.array, targets: mx.array, beta: float = 1.0, reduction: Reduction = "mean"
) -> mx.array:
    """`error ** 2 / (2 * beta)` up to `beta`, and `abs(error) - beta / 2` beyond."""
    _same_shape(predictions=predictions, targets=targets)
    return _reduce(_nn.smooth_l1(predictions, targets, beta), reduction)


@_in_float32
def huber_loss(
    inputs: mx.array, targets: mx.array, delta: float = 1.0, reduction: Reduction = "none"
) -> mx.array:
    """`error ** 2 / 2` up to `delta`, and linear beyond."""
    return _reduce(_nn.huber(inputs, targets, delta), reduction)


@_in_float32
def log_cosh_loss(inputs: mx.array, targets: mx.array, reduction: Reduction = "none") -> mx.array:
    """`log(cosh(error))`."""
    return _reduce(_nn.log_cosh(inputs, targets), reduction)


def hinge_loss(inputs: mx.array, targets: mx.array, reduction: Reduction = "none") -> mx.array:
    """`max(1 - inputs * targets, 0)`, for targets of 1 and -1."""
    return _reduce(_nn.hinge(inputs, targets), reduction)


@_in_float32
def triplet_loss(
    anchors: mx.array,
    positives: mx.array,
    negatives: mx.array,
    axis: int = -1,
    p: int = 2,
    margin: float = 1.0,
    eps: float = 1e-6,
    reduction: Reduction = "none",
) -> mx.array:
    """How far the negative is from being `margin` farther off than the positive, in the `p`-norm."""
    return _reduce(_nn.triplet((anchors, positives, negatives), axis, p, margin, eps), reduction)


@_in_float32
def cosine_similarity_loss(
    x1: mx.array, x2: mx.array, axis: int = 1, eps: float = 1e-8, reduction: Reduction = "none"
) -> mx.array:
    """The cosine of the angle between vectors along `axis`; the product of norms is at least `eps`."""
    return _reduce(_nn.cosine_similarity(x1, x2, axis, eps), reduction)


def margin_ranking_loss(
    inputs1: mx.array,
    inputs2: mx.array,
    targets: mx.array,
    margin: float = 0.0,
    reduction: Reduction = "none",
) -> mx.array:
    """`max(0, margin - targets * (inputs1 - inputs2))`, for targets of 1 and -1."""
    _same_shape(inputs1=inputs1, inputs2=inputs2, targets=targets)
    return _reduce(_nn.margin_ranking(inputs1, inputs2, targets, margin), reduction)
