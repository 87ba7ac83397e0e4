"""The transforms themselves: trees, nesting, custom rules and checkpoints."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unipool.core as mx
from support import same


def cube(x):
    return x * x * x


def test_gradients_have_the_structure_of_their_arguments():
    def loss(tree, scale, *, bias):
        return (tree["w"][0] * tree["w"][1]).sum() * scale + bias**2, "note"

    tree = {"w": [mx.array([1.0, 2.0]), mx.array(3.0)], "unused": mx.ones(2)}
    (value, note), (gradient, named) = mx.value_and_grad(loss, 0, ["bias"])(tree, 2, bias=mx.array(4.0))
    assert (value.item(), note, named["bias"].item()) == (34, "note", 8)
    assert [x.tolist() for x in (*gradient["w"], gradient["unused"])] == [[6, 6], 6, [0, 0]]


def test_one_array_passed_twice_gets_two_gradients():
    x = mx.array(3.0)
    assert [g.item() for g in mx.grad(lambda a, b: a * a * b * x, (0, 1))(x, x)] == [54, 27]


def test_an_inner_gradient_treats_the_outer_argument_as_a_constant():
    assert mx.grad(lambda x: x * mx.grad(lambda y: x * y * y)(x))(mx.array(2.0)).item() == 24


def test_a_function_may_evaluate_while_it_is_differentiated(device):
    def loss(x):
        y = mx.zeros(2)
        y[0] = x * x
        mx.eval(y)
        y[1] = x
        return y.prod() if y[0].item() > 1 else y.sum()

    assert [mx.grad(loss)(mx.array(x)).item() for x in (2.0, 0.5)] == [12, 2]
    assert mx.grad(mx.grad(loss))(mx.array(2.0)).item() == 12


def test_what_was_evaluated_in_a_transform_lets_go_of_its_graph():
    kept = []

    def loss(x):
        kept.append((x * 2).sum())
        mx.eval(kept)
        return kept[0]

    before = mx.get_active_memory()
    mx.eval(mx.grad(loss)(mx.contiguous(mx.ones(2**20))))
    assert mx.get_active_memory() - before < 2**10


def test_a_gradient_can_be_evaluated_after_its_value():
    data = mx.array(np.diag([3.0, 2.0]).astype(np.float32))
    value, gradient = mx.value_and_grad(lambda a: mx.linalg.eigh(a * 2)[0][1])(data)
    del data
    assert value.item() == 6
    same(gradient, [[2, 0], [0, 0]], atol=1e-6)


def forward_derivative(function):
    return lambda x: mx.jvp(function, [x], [mx.ones_like(x)])[1][0]


def reverse_derivative(function):
    return mx.grad(lambda x: function(x).sum())


def mapped(function):
    return lambda x: mx.vmap(function)(x[None])[0]


WRAPPERS = [forward_derivative, reverse_derivative, mapped, mx.compile, mx.checkpoint, mx.custom_function]


@pytest.mark.parametrize("outer", WRAPPERS)
def test_transforms_nest_in_any_order(outer):
    for middle, inner in itertools.product(WRAPPERS, repeat=2):
        order = sum(wrapper in WRAPPERS[:2] for wrapper in (outer, middle, inner))
        function = outer(middle(inner(cube)))
        for _ in range(2):
            same(function(mx.array([1.0, 2.0])), [[1, 8], [3, 12], [6, 12], [6, 6]][order])


def test_vmap_takes_trees_of_axes():
    function = lambda tree, y: {"sum": tree["a"] + tree["b"] + y, "same": y}
    a, b, y = mx.arange(6).reshape(2, 3), mx.arange(6).reshape(3, 2), mx.array([10, 20])
    result = mx.vmap(function, ({"a": 1, "b": 0}, None), {"sum": 1, "same": 0})({"a": a, "b": b}, y)
    same(result["sum"], a + b.T + y[:, None])
    same(result["same"], [[10, 20]] * 3)


def test_vmap_over_keys_gives_each_its_own_numbers(device):
    keys = mx.random.split(mx.random.key(0), 3)
    draw = lambda key: mx.random.uniform(shape=(5,), key=key)
    same(mx.vmap(draw)(keys), mx.stack([draw(key) for key in keys]))


def test_an_index_out_of_range_stays_an_error_under_vmap():
    product = lambda a, i: mx.gather_mm(a, mx.ones((2, 2)), i)
    with pytest.raises(IndexError):
        mx.eval(mx.vmap(product)(mx.ones((2, 3, 2, 2)), mx.array([[3], [0]])))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: mx.grad(cube)(mx.ones(2)), "scalar"),
        (lambda: mx.vjp(cube, [mx.ones(2)], [mx.ones(3)]), "shape"),
        (lambda: mx.vjp(cube, [mx.ones(2)], []), "cotangents"),
        (lambda: mx.jvp(cube, [mx.ones(2)], [mx.ones(1)]), "shape"),
        (lambda: mx.vmap(mx.add)(mx.ones(2), mx.ones(3)), "different lengths"),
        (lambda: mx.vmap(cube, in_axes=1)(mx.ones(2)), "[Aa]xis"),
        (lambda: mx.vmap(lambda x: x * x.item())(mx.ones(2)), "placeholder of `vmap`"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_an_exception_passes_through_a_transform():
    def broken(x):
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        mx.grad(lambda x: mx.vmap(mx.compile(broken))(x).sum())(mx.ones(2))
    assert mx.grad(cube)(mx.array(2.0)).item() == 12


@pytest.fixture
def scaled():
    """x * y, with rules that are wrong on purpose so that their use shows."""
    function = mx.custom_function(lambda x, y: x * y)
    function.vjp(lambda primals, cotangent, output: (10 * cotangent, 20 * cotangent))
    function.jvp(lambda primals, tangents: 30 * tangents[0])
    return function


def test_custom_rules_replace_the_derivatives(scaled):
    x, y = mx.array(2.0), mx.array(3.0)
    assert scaled(x, y).item() == 6
    for function in (scaled, mx.compile(scaled), mx.checkpoint(scaled)):
        assert [g.item() for g in mx.grad(function, (0, 1))(x, y)] == [10, 20]
    assert mx.jvp(lambda x: scaled(x, y), [x], [x])[1][0].item() == 60


def test_custom_derivatives_survive_vmap(scaled):
    batched = mx.vmap(scaled, (0, None))
    x, y = mx.ones(3), mx.array(3.0)
    assert [g.tolist() for g in mx.grad(lambda x, y: batched(x, y).sum(), (0, 1))(x, y)] == [[10] * 3, 60]
    assert mx.jvp(lambda x: batched(x, y), [x], [x])[1][0].tolist() == [30] * 3


def test_a_custom_vmap_rule_is_used():
    function = mx.custom_function(lambda x: x + 1)
    function.vmap(lambda x, axis: (x + 2, axis))
    assert mx.vmap(function)(mx.zeros(2)).tolist() == [2, 2]


def test_a_custom_rule_may_take_the_name_of_its_function():
    @mx.custom_function
    def double(x):
        return 2 * x

    @double.vjp
    def double(x, cotangent, output):
        return 7 * cotangent

    @double.jvp
    def double(x, tangent):
        return 9 * tangent

    @double.vmap
    def double(x, axis):
        return 5 * x, axis

    x = mx.array(1.0)
    results = double(x), mx.grad(double)(x), mx.jvp(double, [x], [x])[1][0], mx.vmap(double)(x[None])
    assert [result.item() for result in results] == [2, 7, 9, 5]


def test_a_custom_rule_with_the_wrong_shape_is_refused():
    function = mx.custom_function(lambda x: x.sum())
    function.vjp(lambda x, cotangent, output: mx.ones(5))
    with pytest.raises(ValueError, match="shape"):
        mx.grad(function)(mx.ones(2))


def test_a_checkpoint_repeats_its_random_numbers_and_serves_captured_arrays():
    def loss(x, weight):
        return mx.checkpoint(lambda x: x * weight * mx.random.uniform(shape=(4,)))(x).sum()

    value, (dx, dweight) = mx.value_and_grad(loss, (0, 1))(mx.ones(4), mx.array(1.0))
    same(dx.sum(), value, rtol=1e-6)
    same(dweight, value, rtol=1e-6)


def test_checkpoints_lower_the_peak_memory():
    weight = mx.array(np.eye(64, dtype=np.float32))

    def block(x):
        for _ in range(8):
            x = mx.tanh(x @ weight)
        return x

    def peak(wrap):
        def loss(x):
            for _ in range(8):
                x = wrap(block)(x)
            return x.sum()

        gradient = mx.grad(loss)(mx.ones((1024, 64)))
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        mx.eval(gradient)
        return mx.get_peak_memory() - before

    assert peak(mx.checkpoint) < peak(lambda function: function) / 2


def test_one_tree_as_two_arguments():
    tree, loss = {"w": [mx.array(3.0)]}, lambda a, b: a["w"][0] * b["w"][0] ** 2
    assert mx.grad(loss)(tree, tree)["w"][0].item() == 9
    assert mx.grad(loss, argnames="b")(tree, b=tree)[1]["b"]["w"][0].item() == 18
    assert [part["w"][0].item() for part in mx.grad(loss, (0, 1))(tree, tree)] == [9, 18]


def test_threads_take_gradients_by_one_tree():
    weight, all_inside = mx.array(3.0), threading.Barrier(3, timeout=60)
    tree = {"w": [weight]}

    def loss(tree, factor):
        all_inside.wait()
        return tree["w"][0] * factor

    with ThreadPoolExecutor(3) as pool:
        slopes = pool.map(lambda factor: mx.grad(loss)(tree, factor)["w"][0].item(), [1, 2, 3])
    assert list(slopes) == [1, 2, 3] and tree["w"][0] is weight
