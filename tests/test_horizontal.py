"""Independent kernels of one form run as one launch."""

import contextlib
import io
from functools import partial

import numpy as np
import pytest

import unipool
import unipool.core as mx
import unipool.optimizers as optim
from support import is_software, peak_memory, same
from unipool import pool

SHAPES = [(33, 17), (17,), (8, 64), (5,), (2, 3, 4)] * 20
OPTIMIZERS = {
    "sgd": lambda rate: optim.SGD(rate, 0.9, 0.01),
    "adamw": lambda rate: optim.AdamW(rate, bias_correction=True),
    "lion": lambda rate: optim.Lion(rate, weight_decay=0.1),
    "rmsprop": optim.RMSprop,
}


def tree(seed, shapes=SHAPES, dtype=mx.float32):
    rng = np.random.default_rng(seed)
    arrays = {f"w{i}": mx.array(rng.standard_normal(shape), dtype) for i, shape in enumerate(shapes)}
    mx.eval(arrays)
    return arrays


def kernels(*arrays):
    pool.reset_stats()
    mx.eval(arrays)
    return pool.stats()["kernels"]


def stepper(optimizer, weights, compiled, limit=None):
    def step(gradients):
        gradients = optim.clip_grad_norm(gradients, limit)[0] if limit else gradients
        weights.update(optimizer.apply_gradients(gradients, weights))

    optimizer.init(weights)
    state = [weights, optimizer.state]
    mx.eval(state)
    return (mx.compile(step, state, state) if compiled else step), state


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_step_over_a_hundred_weights_is_a_few_kernels(make, compiled, device):
    schedule = optim.join_schedules([optim.linear_schedule(0.01, 0.1, 2), optim.cosine_decay(0.1, 9)], [2])
    weights, expected = tree(0), tree(0)
    step, state = stepper(make(schedule), weights, compiled, limit=20.0)
    alone = {name: make(schedule) for name in list(weights)[::11]}
    for seed in (1, 2, 3):
        gradients = tree(seed)
        step(gradients)
        assert kernels(state) <= 12
        factor = 20 / np.sqrt(sum((np.array(g, np.float64) ** 2).sum() for g in gradients.values()))
        for name, optimizer in alone.items():
            expected.update(optimizer.apply_gradients({name: gradients[name] * float(factor)}, expected))
            same(weights[name], expected[name], rtol=1e-4, atol=1e-5)


def test_large_weights_share_their_kernels_too(device):
    shapes = [(2048, 1024), (7,)] * 7
    weights, gradients, expected = tree(0, shapes), tree(1, shapes), tree(0, shapes)
    step, state = stepper(optim.SGD(0.5), weights, compiled=True)
    step(gradients)
    assert kernels(state) <= 3
    for name, weight in weights.items():
        same(weight, np.array(expected[name]) - np.float32(0.5) * np.array(gradients[name]))


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_members_of_any_size_and_layout_give_what_they_give_alone(dtype, device):
    shapes = [(3,), (70_000,), (301, 129), (256, 256), (1,), (64, 1024)] * (1 if is_software(device) else 25)
    arrays = list(tree(0, shapes, dtype).values())
    arrays += [arrays[2].T, arrays[3].T, arrays[1][1:], arrays[1][::-3]]
    mx.eval(arrays)
    for function in (lambda x, i: mx.tanh(x * i) + 1, lambda x, i: (x + i).sum(), lambda x, i: x.max(0)):
        together = [function(x, i) for i, x in enumerate(arrays)]
        assert kernels(together) <= 4
        for i, (x, got) in enumerate(zip(arrays, together)):
            assert mx.array_equal(got, function(x, i)).item()


@pytest.mark.parametrize("count", [5, 16, 17, 130])
def test_every_member_finds_its_own_workgroups_and_arguments(count, device):
    """The later rounds are replays. Bytes that share a word come from different members."""
    for turn in range(3):
        rng = np.random.default_rng(turn)
        values = [rng.integers(0, 99, (3, 1 + 977 * i % 3001), np.uint8) for i in range(count)]
        arrays = [mx.array(value) for value in values]
        mx.eval(arrays)
        sums = [(array + i % 7).sum() for i, array in enumerate(arrays)]
        joined = mx.concatenate(arrays, 1)
        mx.eval(sums, joined)
        assert [total.item() for total in sums] == [(value + i % 7).sum() for i, value in enumerate(values)]
        same(joined, np.concatenate(values, 1))


def test_a_global_norm_written_by_hand(device):
    arrays = list(tree(0).values())
    total = sum(mx.square(array).sum() for array in arrays)
    assert kernels(total) <= 20
    same(total, sum((np.array(array, np.float64) ** 2).sum() for array in arrays), rtol=1e-5)


def test_small_kernels_that_need_only_leaves_run_together_before_their_layers(device):
    decays, weights = tree(0, [(2, 8)] * 12).values(), tree(1, [(8, 8)] * 12).values()

    def layers(xp, x, convert):
        for decay, weight in zip(decays, weights):
            x = xp.tanh(x @ convert(weight) @ xp.broadcast_to(-xp.exp(convert(decay)[1]), (8, 8)) / 8)
        return x

    x = tree(2, [(300, 8)])["w0"]
    for _ in range(3):
        got = layers(mx, x, lambda array: array)
        with contextlib.redirect_stdout(io.StringIO()) as text:
            unipool.explain(got)
        assert text.getvalue().count("exp+negative") == 1
        same(got, layers(np, np.array(x, np.float64), np.array), atol=1e-3)


def test_a_concatenation_is_one_kernel(device):
    parts = list(tree(0, [(3, i % 4, 5) for i in range(100)]).values())
    joined = mx.concatenate(parts, 1)
    assert kernels(joined) <= 1
    same(joined, np.concatenate(parts, 1))


def test_scalars_that_all_weights_share_are_computed_once(device):
    step, weights = mx.array(3.0), list(tree(0, [(4,)] * 300).values())
    mx.eval(step)
    for bases in ([0.9] * 300, [0.5] * 300, [0.5, 0.25] * 150):
        results = [w / (1 - base**step) for w, base in zip(weights, bases)]
        assert kernels(results) <= 3 + len(set(bases))
        same(mx.stack(results), np.stack(weights) / (1 - np.array(bases)[:, None] ** 3), rtol=1e-5)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_weights_and_state_are_updated_in_place_unless_they_are_held(compiled, device):
    shapes = [(128, 256)] * 16
    weights, gradients = tree(0, shapes), tree(1, shapes)
    step, state = stepper(optim.AdamW(0.1), weights, compiled)
    step(gradients)  # It brings them to the device.
    mx.eval(state)
    for _ in range(2):
        assert peak_memory(lambda: step(gradients) or state) < 128 * 256 * 4
    held = [weights["w3"], weights["w4"][5:], state[1]["w7"]["m"], gradients["w0"]]
    before = [np.array(array) for array in held]
    step(gradients)
    mx.eval(state)
    for array, values in zip(held, before):
        same(array, values)
    assert not mx.array_equal(weights["w3"], held[0]).item()


def test_an_input_that_members_share_is_not_overwritten(device):
    others = list(tree(1, [(50_000,)] * 6).values())
    shared = tree(0, [(50_000,)])["w0"]
    expected = [np.array(shared) - np.array(other) for other in others]
    results = [shared - other for other in others]
    del shared
    assert kernels(results) == 1
    same(mx.stack(results), np.stack(expected))


def test_a_failure_stays_with_its_member(device):
    arrays = list(tree(0, [(4,)] * 8).values())
    arrays[5] = arrays[5][mx.array([0, 1, 2, 9])]
    results = [2 * array + 1 for array in arrays]
    with pytest.raises(IndexError):
        mx.eval(results)
    with pytest.raises(IndexError):
        results[5].tolist()
    for place in (0, 4, 6, 7):
        same(results[place], 2 * np.array(arrays[place]) + 1, rtol=1e-6)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_step_that_fails_leaves_no_weight_that_looks_sound(compiled, device):
    weights, optimizer = tree(0, [(6, 6)] * 8), optim.Adam(0.1)
    optimizer.init(weights)
    state, saved = [weights, optimizer.state], dict(weights)

    def loss(weights, tokens):
        x = weights["w0"][tokens]
        for name in list(weights)[1:]:
            x = mx.tanh(x @ weights[name])
        return mx.square(x).sum()

    def step(tokens):
        weights.update(optimizer.apply_gradients(mx.grad(loss)(weights, tokens), weights))

    (mx.compile(step, state, state) if compiled else step)(mx.array([1, 6]))
    with pytest.raises(IndexError):
        mx.eval(state)
    for name, weight in weights.items():
        for array in (weight, optimizer.state[name]["m"], optimizer.state[name]["v"]):
            with pytest.raises(IndexError):
                array.tolist()
        same(saved[name], tree(0, [(6, 6)] * 8)[name])


def test_assigning_the_learning_rate_traces_nothing_again(device):
    weights, optimizer, traces = {"w": mx.zeros(3)}, optim.SGD(1.0), []
    optimizer.init(weights)
    state = [weights, optimizer.state]

    @partial(mx.compile, inputs=state, outputs=state)
    def step():
        traces.append(1)
        weights.update(optimizer.apply_gradients({"w": mx.ones(3)}, weights))

    for rate in (0.5, 0.25, 2, np.float64(0.125), mx.array(4.0)):
        optimizer.learning_rate = rate
        step()
    same(weights["w"], [-6.875] * 3)
    assert len(traces) == 1
