"""A product that feeds only a cross-entropy runs in chunks."""

import numpy as np
import pytest

import unipool.core as mx
from support import peak_memory, same
from unipool import nn, pool

BATCH, LENGTH, FEATURES, CLASSES = 3, 331, 32, 2003
PLACES = mx.array(np.arange(BATCH * LENGTH))
HEADS = {
    "plain": lambda x, w, b: x @ w.T,
    "biased": lambda x, w, b: mx.addmm(b, x, w.T).astype(mx.float32),
    "capped": lambda x, w, b: 3 * mx.tanh((x @ w.T + b) / 3),
    "shifted": lambda x, w, b: (x @ w.T)[:, 1:].reshape(-1, CLASSES),
}


@pytest.fixture
def operands(device):
    mx.random.seed(0)
    arrays = [
        mx.random.normal(shape) / 2 for shape in [(BATCH, LENGTH, FEATURES), (CLASSES, FEATURES), (CLASSES,)]
    ]
    mx.eval(arrays)
    return arrays


def masked_loss(logits, places=PLACES, entropy=nn.losses.cross_entropy):
    places = places[: logits.size // CLASSES].reshape(logits.shape[:-1])
    return (entropy(logits, places * 7 % CLASSES) * (places % 3)).mean()


def by_formula(logits, targets):
    return mx.logsumexp(logits, -1) - mx.take_along_axis(logits, targets[..., None], -1)[..., 0]


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize("wrap", [lambda function: function, mx.compile], ids=["eager", "compiled"])
def test_the_logits_never_exist_together(head, wrap, operands):
    loss, results = lambda x, w, b, places: masked_loss(head(x, w, b), places), []
    step = wrap(mx.value_and_grad(loss, (0, 1, 2)))
    half = 2 * BATCH * LENGTH * CLASSES
    assert peak_memory(lambda: results.extend(step(*operands, PLACES)) or results) < half
    assert peak_memory(lambda: wrap(loss)(*operands, PLACES)) < half
    value, gradients = mx.value_and_grad(lambda *x: masked_loss(head(*x), entropy=by_formula), (0, 1, 2))(
        *operands
    )
    for got, want in zip([results[0], *results[1]], [value, *gradients]):
        same(got, want, 1e-4, 1e-7)


def test_frozen_quantized_weights(operands, device):
    x, parts = operands[0], mx.quantize(operands[1], 32)
    loss = lambda x, *entropy: masked_loss(mx.quantized_matmul(x, *parts, group_size=32), PLACES, *entropy)
    mx.eval(parts)
    # A GPU may have no kernel for so many rows.
    assert device == mx.gpu or peak_memory(lambda: mx.grad(loss)(x)) < 2 * BATCH * LENGTH * CLASSES
    same(mx.grad(loss)(x), mx.grad(loss)(x, by_formula), 1e-4, 1e-7)


def test_logits_that_are_needed_anyway_are_computed_once(operands):
    def loss(x, w):
        logits = x @ w.T
        return masked_loss(logits), logits.argmax(-1)

    pool.reset_stats()
    mx.eval(mx.value_and_grad(loss)(*operands[:2]))
    assert pool.stats()["kernels"] < 18


def test_a_target_out_of_range_fails_the_loss_and_its_gradient(operands):
    targets = mx.zeros((BATCH, LENGTH), mx.int32)
    targets[2, 300] = CLASSES
    for result in mx.value_and_grad(lambda x: mx.fast.cross_entropy(x @ operands[1].T, targets).sum())(
        operands[0]
    ):
        with pytest.raises(IndexError):
            np.array(result)
