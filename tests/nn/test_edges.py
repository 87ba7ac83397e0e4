"""Losses and layers where a plain formula gives NaN or infinity: at zeros, masks and in 16-bit floats."""

import pytest

import unipool.core as mx
import unipool.nn as nn
from support import same
from unipool.nn import losses

INF = float("inf")

# Each is a function of x, in which `like` makes an array of the dtype of x; then x and the sum of the result.
CASES = {
    "losses.cross_entropy(x, like([[1, 0]]))": ([[0, -INF]], 0),
    "losses.kl_div_loss(x, like([[0, -INF]]))": ([[-1, -INF]], 1),
    "losses.cosine_similarity_loss(x, like([[1, 2]]), eps=1e-3)": ([[0, 0]], 0),
    "losses.cosine_similarity_loss(x, like([[300, 400]]))": ([[300, 400]], 1),
    "losses.triplet_loss(x, like([[0, 0]]), like([[0, 0]]))": ([[300, 400]], 1),
    "losses.mse_loss(x, like([0, 0, 0, 0]))": ([256, 0, 0, 0], 16384),
    "losses.smooth_l1_loss(x, like([0]), beta=1000)": ([512], 131.072),
    "losses.gaussian_nll_loss(x, like([0]), like([1024]))": ([512], 131.466),
    "losses.log_cosh_loss(x, like([0]))": ([0.0625], 0.001952),
    "losses.binary_cross_entropy(x, like([1]))": ([6], 0.002476),
    "nn.gelu_approx(x)": ([-32768, 32768], 32768),
    "nn.hardswish(x)": ([32768], 32768),
}


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
@pytest.mark.parametrize("expression", CASES)
def test_the_value_is_right_and_the_gradient_finite(expression, dtype):
    x, expected = CASES[expression]
    like = lambda values: mx.array(values, dtype)
    names = {"losses": losses, "nn": nn, "INF": INF, "like": like}
    value, gradient = mx.value_and_grad(lambda x: eval(expression, {**names, "x": x}).sum())(like(x))
    assert value.dtype == dtype and mx.isfinite(gradient).all()
    same(value, expected, rtol=1e-2)


def test_dropout_makes_infinities_zero():
    assert set(nn.Dropout(0.5)(mx.full((200,), INF)).tolist()) == {0, INF}


def test_padding_is_false_when_booleans_are_pooled():
    assert not nn.MaxPool1d(2, padding=1)(mx.zeros((1, 2, 1), mx.bool_)).any()


def test_a_linear_layer_without_inputs_gives_its_bias():
    layer = nn.Linear(0, 2)
    same(layer(mx.zeros((0,))), layer.bias)
