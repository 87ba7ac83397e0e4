"""Optimizers. In the formulas, `w` is a parameter, `g` its gradient and `rate` the learning rate."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import unipool.core as mx
from unipool._unipool import _nn
from unipool.nn.utils import _clip
from unipool.optimizers.base import MultiOptimizer as MultiOptimizer
from unipool.optimizers.base import Optimizer, _Rate, _State
from unipool.optimizers.schedulers import Schedule as Schedule

_Step = Callable[[Any, mx.array, mx.array, _State], mx.array]


def _widened(x: mx.array) -> mx.array:
    """The squares of ordinary gradients, and `eps`, are zero in float16. bfloat16 has the range for them."""
    return x.astype(mx.float32) if x.dtype == mx.float16 else x


def _moment(parameter: mx.array) -> mx.array:
    """Zeros in which to keep a running mean for an optimizer that divides by one."""
    return mx.zeros_like(_widened(parameter))


def _float16_in_float32(step: _Step) -> _Step:
    """Has an `apply_single` work on `_widened` arrays, and round its result once."""

    @functools.wraps(step)
    def apply_single(self: Any, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        if gradient.dtype != mx.float16:
            return step(self, gradient, parameter, state)
        result = step(self, _widened(gradient), _widened(parameter), state)
        return result.astype(mx.result_type(gradient, parameter))

    return apply_single


class SGD(Optimizer):
    """`v = momentum * v + (1 - dampening) * g; w -= rate * v`, with `weight_decay * w` added to `g`."""

    def __init__(
        self,
        learning_rate: _Rate,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        dampening: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__()
        self._require(
            not nesterov or (momentum > 0 and dampening == 0), "nesterov needs momentum and no dampening"
        )
        self._maybe_schedule("learning_rate", learning_rate)
        self.momentum = momentum
        self.weight_decay = weight_decay
        self.dampening = dampening
        self.nesterov = nesterov

    def init_single(self, parameter: mx.array, state: _State) -> None:
        state["v"] = mx.zeros_like(parameter)

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        start = parameter, gradient, self._rate(gradient)
        settings = self.momentum, self.weight_decay or 0, self.dampening, bool(self.nesterov)
        if not self.momentum > 0:
            return _nn.sgd(start, None, *settings)[0]
        result, state["v"] = _nn.sgd(start, state["v"], *settings)
        return result


class RMSprop(Optimizer):
    """`v = alpha * v + (1 - alpha) * g**2; w -= rate * g / (sqrt(v) + eps)`."""

    def __init__(self, learning_rate: _Rate, alpha: float = 0.99, eps: float = 1e-8) -> None:
        super().__init__()
        self._require(alpha >= 0 and eps > 0, f"needs alpha >= 0 and eps > 0, not {alpha} and {eps}")
        self._maybe_schedule("learning_rate", learning_rate)
        self.alpha = alpha
        self.eps = eps

    def init_single(self, parameter: mx.array, state: _State) -> None:
        state["v"] = _moment(parameter)

    @_float16_in_float32
    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        start = parameter, gradient, self._rate(gradient)
        result, state["v"] = _nn.rmsprop(start, state["v"], self.alpha, self.eps)
        return result


class Adagrad(Optimizer):
    """`v += g**2; w -= rate * g / (sqrt(v) + eps)`."""

    def __init__(self, learning_rate: _Rate, eps: float = 1e-8) -> None:
        super().__init__()
        self._require(eps > 0, f"eps must be positive, not {eps}")
        self._maybe_schedule("learning_rate", learning_rate)
        self.eps = eps

    def init_single(self, parameter: mx.array, state: _State) -> None:
        state["v"] = _moment(parameter)

    @_float16_in_float32
    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        start = parameter, gradient, self._rate(gradient)
        result, state["v"] = _nn.adagrad(start, state["v"], self.eps)
        return result


class AdaDelta(Optimizer):
    """Scales `g` by the ratio of the running root mean squares of past steps (`u`) and gradients (`v`)."""

    def __init__(self, learning_rate: _Rate, rho: float = 0.9, eps: float = 1e-6) -> None:
        super().__init__()
        self._require(rho >= 0 and eps > 0, f"needs rho >= 0 and eps > 0, not {rho} and {eps}")
        self._maybe_schedule("learning_rate", learning_rate)
        self.rho = rho
        self.eps = eps

    def init_single(self, parameter: mx.array, state: _State) -> None:
        state["v"] = _moment(parameter)
        state["u"] = _moment(parameter)

    @_float16_in_float32
    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        start = parameter, gradient, self._rate(gradient)
        result, state["u"], state["v"] = _nn.adadelta(start, state["u"], state["v"], self.rho, self.eps)
        return result


class Adam(Optimizer):
    """`w -= rate * m / (sqrt(v) + eps)`, where `m` and `v` are running means of `g` and `g**2`.

    `bias_correction` makes up for their start at zero.
    """

    def __init__(
        self,
        learning_rate: _Rate,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        bias_correction: bool = False,
    ) -> None:
        super().__init__()
        self._check_betas(betas)
        self._require(eps >= 0, f"eps must not be negative: {eps}")
        self._maybe_schedule("learning_rate", learning_rate)
        self.betas = betas
        self.eps = eps
        self.bias_correction = bias_correction

    def init_single(self, parameter: mx.array, state: _State) -> None:
        state["m"] = _moment(parameter)
        state["v"] = _moment(parameter)

    @_float16_in_float32
    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        start = parameter, gradient, self._rate(gradient)
        shares = [1 - beta**self.step for beta in self.betas] if self.bias_correction else None
        result, state["m"], state["v"] = _nn.adam(
            start, state["m"], state["v"], [*self.betas], self.eps, shares
        )
        return result


class AdamW(Adam):
    """`Adam`, after shrinking `w` by `rate * weight_decay` of itself."""

    def __init__(
        self,
        learning_rate: _Rate,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        bias_correction: bool = False,
    ) -> None:
        super().__init__(learning_rate, betas, eps, bias_correction)
        self.weight_decay = weight_decay

    @_float16_in_float32
    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        start = parameter, gradient, self._rate(gradient)
        return super().apply_single(gradient, _nn.decayed(start, self.weight_decay), state)


class Adamax(Adam):
    """`Adam` with `v = max(betas[1] * v, abs(g))` in the place of its root mean square."""

    def __init__(
        self, learning_rate: _Rate, betas: Sequence[float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        super().__init__(learning_rate, betas, eps)

    @_float16_in_float32
    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        start = parameter, gradient, self._rate(gradient)
        result, state["m"], state["v"] = _nn.adamax(start, state["m"], state["v"], [*self.betas], self.eps)
        return result


class Lion(Optimizer):
    """Steps by the sign of a mix of `g` and its running mean, with weight decay as in `AdamW`."""

    def __init__(
        self, learning_rate: _Rate, betas: Sequence[float] = (0.9, 0.99), weight_decay: float = 0.0
    ) -> None:
        super().__init__()
        self._check_betas(betas)
        self._maybe_schedule("learning_rate", learning_rate)
        self.betas = betas
        self.weight_decay = weight_decay

    def init_single(self, parameter: mx.array, state: _State) -> None:
        state["m"] = mx.zeros_like(parameter)

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        start = parameter, gradient, self._rate(gradient)
        result, state["m"] = _nn.lion(start, state["m"], [*self.betas], self.weight_decay)
        return result


class Adafactor(Optimizer):
    """Like `Adam`, but keeps only the row and column means of a matrix's squared gradients.

    With `relative_step` the rate is `min(0.01, 1 / sqrt(step))`, where `warmup_init` puts `1e-6 * step` for
    the constant. `scale_parameter` multiplies it by the root mean square of `w`, at least `eps[1]`.
    `beta_1` adds momentum.
    """

    def __init__(
        self,
        learning_rate: _Rate | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta_1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
    ) -> None:
        super().__init__()
        if learning_rate is not None:
            self._maybe_schedule("learning_rate", learning_rate)
        self.eps = eps
        self.clip_threshold = clip_threshold
        self.decay_rate = decay_rate
        self.beta_1 = beta_1
        self.weight_decay = weight_decay
        self.scale_parameter = scale_parameter
        self.relative_step = relative_step
        self.warmup_init = warmup_init

    def init_single(self, parameter: mx.array, state: _State) -> None:
        shape, dtype = parameter.shape, _widened(parameter).dtype
        if parameter.ndim >= 2:
            state["exp_avg_sq_row"] = mx.zeros(shape[:-1], dtype)
            state["exp_avg_sq_col"] = mx.zeros(shape[:-2] + shape[-1:], dtype)
        else:
            state["exp_avg_sq"] = _moment(parameter)
        if self.beta_1 is not None:
            state["exp_avg"] = _moment(parameter)

    def _greatest_rate(self) -> mx.array:
        if self.relative_step:
            return 1e-6 * self.step if self.warmup_init else mx.array(0.01)
        self._require("learning_rate" in self.state, "needs a learning_rate unless relative_step is set")
        return self.learning_rate

    @_float16_in_float32
    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        names = ["exp_avg_sq_row", "exp_avg_sq_col"] if gradient.ndim >= 2 else ["exp_avg_sq"]
        result, *running = _nn.adafactor(
            (parameter, gradient, self._greatest_rate().astype(parameter.dtype)),
            [state[name] for name in names],
            None if self.beta_1 is None else (state["exp_avg"], self.beta_1),
            self.step,
            self.decay_rate,
            [*self.eps],
            self.clip_threshold,
            self.weight_decay,
            bool(self.relative_step),
            bool(self.scale_parameter),
        )
        state.update(zip([*names, "exp_avg"], running))
        return result


class Muon(Optimizer):
    """Momentum whose step for a matrix is made nearly orthogonal, by `ns_steps` Newton-Schulz iterations.

    Axes after the first count as one. Vectors and scalars get plain momentum.
    """

    def __init__(
        self,
        learning_rate: _Rate,
        momentum: float = 0.95,
        weight_decay: float = 0.01,
        nesterov: bool = True,
        ns_steps: int = 5,
    ) -> None:
        super().__init__()
        self._maybe_schedule("learning_rate", learning_rate)
        self.momentum = momentum
        self.weight_decay = weight_decay
        self.nesterov = nesterov
        self.ns_steps = ns_steps

    def init_single(self, parameter: mx.array, state: _State) -> None:
        state["v"] = mx.zeros_like(parameter)

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: _State) -> mx.array:
        start = parameter, gradient, self._rate(gradient)
        settings = self.momentum, self.weight_decay or 0, bool(self.nesterov), self.ns_steps
        result, state["v"] = _nn.muon(start, state["v"], *settings)
        return result


def clip_grad_norm(grads: Any, max_norm: float) -> tuple[Any, mx.array]:
    """Scales a tree down so that its joint norm is at most `max_norm`. Returns it and the norm it had."""
    return _clip(grads, max_norm, lambda squares: squares)
