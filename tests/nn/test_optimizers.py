"""Optimizers and schedules against real MLX, over several steps."""

import numpy as np
import pytest

import unipool.core as mx
import unipool.optimizers as optim
from support import same
from test_layers import assert_trees_agree

OPTIMIZERS = [
    "SGD(.1)",
    "SGD(.1, .9, .01, .2)",
    "SGD(.1, .9, nesterov=True)",
    "RMSprop(.1)",
    "Adagrad(.1)",
    "AdaDelta(1.)",
    "Adam(.1)",
    "Adam(.1, (.8, .9), bias_correction=True)",
    "AdamW(.1, weight_decay=.1)",
    "Adamax(.1)",
    "Lion(.1, weight_decay=.1)",
    "Adafactor()",
    "Adafactor(warmup_init=True)",
    "Adafactor(.1, beta_1=.9, weight_decay=.1, scale_parameter=False, relative_step=False)",
    "Muon(.1)",
    "Muon(.1, nesterov=False, ns_steps=2)",
    "SGD(exponential_decay(.1, .9))",
    "SGD(step_decay(.1, .5, 2))",
    "SGD(join_schedules([linear_schedule(0, .1, 2), cosine_decay(.1, 2, .01)], [2]))",
    "MultiOptimizer([Adam(.1), SGD(.2)], [lambda path, w: w.ndim > 1])",
]


@pytest.mark.parametrize("expression", OPTIMIZERS)
def test_steps_agree_with_mlx(mlx, expression):
    def run(core, package):
        generator = np.random.default_rng(0)
        draw = lambda *shape: core.array(generator.normal(size=shape))
        tree = lambda: {"tall": draw(5, 3), "layers": [{"b": draw(3)}, {"w": draw(6, 2, 2), "b": draw(2)}]}
        optimizer, parameters = eval(expression, dict(vars(package))), tree()
        for _ in range(5):
            parameters = optimizer.apply_gradients(tree(), parameters)
        return parameters, optimizer.state, package.clip_grad_norm(parameters, 1.0)

    assert_trees_agree(run(mx, optim), run(mlx.core, mlx.optimizers))


@pytest.mark.parametrize("expression", OPTIMIZERS)
def test_parameters_keep_their_dtype(expression):
    tree = {"w": mx.ones((2, 2), mx.bfloat16)}
    assert eval(expression, dict(vars(optim))).apply_gradients(tree, tree)["w"].dtype == mx.bfloat16


def test_restored_state_is_continued():
    tree = {"w": [mx.ones(2)]}
    first, second = optim.SGD(1.0, 0.5), optim.SGD(9.0, 0.5)
    first.apply_gradients(tree, tree)
    second.state = first.state
    tree["w"].append(mx.ones(1))
    updated = second.apply_gradients(tree, tree)["w"]
    same(mx.concatenate(updated), [-0.5, -0.5, 0])
    assert second.step.item() == 2


@pytest.mark.parametrize(
    "expression",
    """SGD(1,nesterov=True) RMSprop(1,eps=0) Adam(1,(1,.9)) MultiOptimizer([SGD(1),SGD(1)]) cosine_decay(1,0)
    join_schedules([],[]) clip_grad_norm({},-1)""".split(),
)
def test_bad_arguments(expression):
    with pytest.raises(ValueError):
        eval(expression, dict(vars(optim)))


@pytest.mark.parametrize("expression", OPTIMIZERS)
def test_float16_steps_follow_float32_at_tiny_and_huge_gradients(expression):
    def run(dtype):
        optimizer, tree = eval(expression, dict(vars(optim))), {"w": mx.ones((1, 3), dtype)}
        for _ in range(3):
            tree = optimizer.apply_gradients({"w": mx.array([[0, 1e-4, 300]], dtype)}, tree)
        assert tree["w"].dtype == dtype
        return tree["w"]

    same(run(mx.float16), run(mx.float32), rtol=2e-2, atol=2e-3)


def test_parameters_may_join_after_the_first_step():
    optimizer, one = optim.SGD(1.0, 0.5), mx.ones(1)
    optimizer.apply_gradients({"a": [one]}, {"a": [one]})
    tree = {"a": [one, one], "b": one}
    updated = optimizer.apply_gradients(tree, tree)
    same(mx.concatenate([*updated["a"], updated["b"]]), [-0.5, 0, 0])
    with pytest.raises(ValueError, match="step"):
        optim.Adam(1.0).apply_gradients({"step": one}, {"step": one})
