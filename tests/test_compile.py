"""compile: what is traced again, what is captured, and what is optimised away."""

import numpy as np
import pytest

import unipool.core as mx
from support import python, same
from unipool import pool


def counted(function, **options):
    """The compiled function, and a list that grows at each trace."""
    traces = []

    def noting(*args, **kwargs):
        traces.append(None)
        return function(*args, **kwargs)

    return mx.compile(noting, **options), traces


def kernels(*arrays):
    pool.reset_stats()
    mx.eval(*arrays)
    return pool.stats()["kernels"]


def test_the_cache_is_keyed_on_the_whole_typed_argument_tree():
    function, traces = counted(lambda *args, **kwargs: mx.ones(1))
    x = mx.ones(2)
    arguments = [x, mx.ones(3), x.astype(mx.int32), [x], (x,), [[x]], {"a": x}, {"b": x}, None]
    arguments += [0, 0.0, -0.0, False, 1, True, "1", 2**70, 2**70 + 1, [], (), [[], x], [x, []]]
    for _ in range(2):
        for argument in arguments:
            function(argument)
        function(a=x)
        assert len(traces) == len(arguments) + 1


def test_results_keep_their_structure(device):
    function = mx.compile(lambda x: {"twice": (x * 2, [x]), "text": "kept", "nothing": None})
    for value in (1, 2):
        result = function(mx.array(value))
        assert (result["twice"][0].item(), result["twice"][1][0].item()) == (2 * value, value)
        assert (result["text"], result["nothing"]) == ("kept", None)


def test_captured_state_goes_in_and_out(device):
    state = {"count": mx.array(0)}

    def step(by):
        state["count"] = state["count"] + by
        return state["count"] * 10

    function, traces = counted(step, inputs=state, outputs=state)
    assert [function(mx.array(by)).item() for by in (1, 2, 3)] == [10, 30, 60]
    assert (state["count"].item(), len(traces)) == (6, 1)


def test_captured_random_state_gives_the_numbers_of_plain_calls(device):
    draw = lambda: mx.random.uniform(shape=(2,))
    runs = []
    for function in (draw, mx.compile(draw, inputs=mx.random.state, outputs=mx.random.state)):
        mx.random.seed(1)
        runs.append([function().tolist() for _ in range(3)])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


def test_constants_are_folded_repeats_merged_and_dead_work_dropped():
    weight, x = mx.array(np.eye(4, dtype=np.float32)), mx.array(np.ones((4, 4), np.float32))

    @mx.compile
    def function(x):
        mx.sort(x)
        folded = weight @ weight @ weight
        return (x @ folded) * 2 + (x @ folded) * 2

    same(function(x), np.full((4, 4), 4))
    assert kernels(function(x)) == 2


def test_equal_results_do_not_share_their_bytes():
    first, second = mx.compile(lambda x: ((x + 1).T, (x + 1).T))(mx.zeros((2, 2)))
    np.asarray(first)[0, 0] = 5
    assert (first[0, 0].item(), second[0, 0].item()) == (5, 1)


def test_holding_one_result_does_not_hold_the_others():
    function = mx.compile(lambda x: (x.sum(), x + 1))
    x, sums = mx.zeros(2**20), []
    before = mx.get_active_memory()
    for _ in range(20):
        total, x = function(x)
        mx.eval(x)
        sums.append(total)
    assert mx.get_active_memory() - before < 2 * x.nbytes
    assert sums[-1].item() == 19 * 2**20


SHAPES = [(2, 1), (3, 4), (1, 5), (0, 3), (2, 1)]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: mx.softmax(x * 2, axis=-1),
        lambda x: x - x.mean(axis=1, keepdims=True) + mx.var(x, axis=1, ddof=0.5)[:, None],
        lambda x: mx.concatenate([x @ x.T, x], axis=1).flatten(),
    ],
)
def test_a_shapeless_function_is_traced_once(function):
    compiled, traces = counted(function, shapeless=True)
    for shape in SHAPES[:3]:
        x = mx.random.normal(shape)
        same(compiled(x), function(x), rtol=1e-6)
    assert len(traces) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:2, :1] * 2,
        lambda x: x.reshape(-1, 1),
        lambda x: x.squeeze(),
        lambda x: mx.argmax(x, axis=1),
        lambda x: mx.tril(x) + mx.ones_like(x).sum(),
        lambda x: mx.flip(x, 1),
        lambda x: mx.roll(x, 1, 1),
        lambda x: mx.topk(x, 1),
        lambda x: mx.diff(x),
        lambda x: mx.pad(x, 1),
        lambda x: mx.einsum("ij,kj->ik", x, x),
        lambda x: mx.grad(lambda y: (y * y.mean(axis=1, keepdims=True)).sum())(x),
    ],
)
def test_a_shapeless_function_with_lengths_built_in_is_still_right(function):
    compiled = mx.compile(function, shapeless=True)
    for shape in SHAPES:
        x = mx.random.normal(shape)
        same(compiled(x), function(x), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("use", [print, mx.nonzero, mx.unique, lambda x: x[x > 0], lambda x: x.sum().item()])
def test_evaluating_a_placeholder_explains_the_rule(use):
    with pytest.raises(ValueError, match="placeholder of `compile`"):
        mx.compile(use)(mx.ones(2))


def test_a_leaked_placeholder_explains_the_rule():
    leaked = []
    mx.compile(lambda x: leaked.append(x * 2) or x)(mx.ones(2))
    for use in (lambda: leaked[0] + 1, lambda: mx.compile(lambda x: x + leaked[0])(mx.ones(2))):
        with pytest.raises(RuntimeError, match="side effect"):
            mx.eval(use())


def test_a_captured_argument_of_an_outer_transform_is_not_cached():
    box = []
    scale = mx.compile(lambda x: x * box[-1])

    def loss(weight):
        box.append(weight)
        return scale(weight)

    assert [mx.grad(loss)(mx.array(w)).item() for w in (1.0, 2.0)] == [2, 4]


def test_compiling_can_be_turned_off():
    function, traces = counted(lambda x: x + x.item())
    mx.disable_compile()
    try:
        assert [function(mx.array(n)).item() for n in (1, 2)] == [2, 4]
    finally:
        mx.enable_compile()
    assert len(traces) == 2
    assert python("print(mx.compile(lambda x: x.item())(mx.array(3)))", MLX_DISABLE_COMPILE="1") == "3"


def test_captured_state_is_found_by_key_after_its_order_changes():
    state = {"a": mx.array(1.0), "b": mx.array(10.0)}
    read = mx.compile(lambda x: x * state["a"] - state["b"], inputs=state)
    write = mx.compile(lambda x: state.update(a=x), outputs=state)
    for value in (2.0, 3.0):
        write(mx.array(value))
        assert (state["b"].item(), read(mx.array(2.0)).item()) == (10, 2 * value - 10)
        state["a"] = state.pop("a")
    state["c"] = state.pop("a")
    with pytest.raises(ValueError, match="other keys"):
        write(mx.array(4.0))


def test_keys_that_are_tuples_are_compared_by_value():
    traced = []
    first = mx.compile(lambda tree, text: traced.append(tree) or next(iter(tree.values())))
    for key in (1, 1, True, 1):
        first({(key, "a"): mx.ones(1)}, "\ud800")
    assert len(traced) == 2


@pytest.mark.parametrize("keys", [(-1, -2), (-1, 0), (0, 2**61 - 1), (-1.0, -2.0), (("a", -1), ("a", -2))])
def test_keys_with_one_hash_are_different_places(keys):
    state = {key: mx.array(value) for value, key in enumerate(keys)}
    first = mx.compile(lambda x: x + state[keys[0]], inputs=state)
    assert first(mx.array(10)).item() == 10
    assert [state[key].item() for key in keys] == [0, 1]
    state[keys[0]] = state.pop(keys[0])
    assert first(mx.array(10)).item() == 10
