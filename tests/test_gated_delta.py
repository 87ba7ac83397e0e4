"""`fast.gated_delta_update` against its recurrence in float64."""

import numpy as np
import pytest

import unipool.core as mx
from support import same, to_numpy
from unipool import pool

DECAYS = {
    "slow": lambda rng, shape: rng.uniform(0.97, 1, shape),
    "vanishing": lambda rng, shape: rng.choice(
        [0, 1e-40, 1e-20, 1e-4, 0.9, 1], shape, p=[0.03] * 4 + [0.44] * 2
    ),
    "signed": lambda rng, shape: rng.uniform(-1, 1, shape),
}


def inputs(length, per_feature=False, decays="slow", batch=2, depth=7, width=5):
    rng = np.random.default_rng(length)
    q, k = rng.standard_normal((2, batch, length, 2, depth))
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    v = rng.standard_normal((batch, length, 4, width))
    gamma = DECAYS[decays](rng, (batch, length, 4, *[depth] * per_feature))
    beta = rng.uniform(0, 2, (batch, length, 4))
    state = rng.standard_normal((batch, 4, width, depth))
    return [x.astype(np.float32) for x in (q, k, v, gamma, beta, state)]


def recurrence(*arrays, mask=None):
    q, k, v, gamma, beta, state = (x.astype(np.result_type(x, np.float64)) for x in arrays)
    q, k = (np.repeat(x, v.shape[2] // x.shape[2], axis=2) for x in (q, k))
    gamma = gamma.reshape(*beta.shape, 1, -1)
    answers = np.zeros(v.shape, np.result_type(*arrays, np.float64))
    for t in range(v.shape[1]):
        decayed = state * gamma[:, t]
        delta = beta[:, t, :, None] * (v[:, t] - np.einsum("bhvk,bhk->bhv", decayed, k[:, t]))
        updated = decayed + delta[..., None] * k[:, t, :, None]
        kept = np.ones(len(v), bool) if mask is None else mask[:, t]
        state = np.where(kept[:, None, None, None], updated, state)
        answers[kept, t] = np.einsum("bhvk,bhk->bhv", state, q[:, t])[kept]
    return answers, state


def check(arrays, mask=None):
    results = mx.fast.gated_delta_update(*map(mx.array, arrays), None if mask is None else mx.array(mask))
    mx.eval(results)
    for got, want in zip(results, recurrence(*arrays, mask=mask)):
        same(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("per_feature", [False, True])
@pytest.mark.parametrize("length", [1, 3, 9, 64, 150])
def test_values(length, per_feature, device):
    for decays in DECAYS:
        check(inputs(length, per_feature, decays))


@pytest.mark.parametrize("per_feature", [False, True])
@pytest.mark.parametrize("length", [3, 150])
def test_masked_positions_count_for_nothing(length, per_feature, device):
    arrays = inputs(length, per_feature)
    mask = np.random.default_rng(0).random((2, length)) > 0.3
    mask[1, : length // 2] = False
    for array in arrays[:5]:
        array[~mask] = np.nan
    check(arrays, mask)


@pytest.mark.parametrize("length", [2049, 2100])
def test_a_long_sequence_goes_on_from_its_state(length):
    check(inputs(length), np.random.default_rng(0).random((2, length)) > 0.1)


def test_one_key_written_again_and_again():
    """The powers of this triangular system are huge, though its inverse is not."""
    q, k, v, gamma, beta, state = inputs(128)
    check([q, np.broadcast_to(k[:, :1], k.shape), v, np.ones_like(gamma), np.ones_like(beta), state])


@pytest.mark.parametrize("per_feature", [False, True])
@pytest.mark.parametrize("length, decays", [(2, "slow"), (70, "slow"), (70, "vanishing")])
def test_derivatives(length, decays, per_feature):
    arrays = inputs(length, per_feature, decays)
    rng = np.random.default_rng(1)
    mask = rng.random((2, length)) > 0.2
    function = lambda *arrays: mx.fast.gated_delta_update(*arrays, mx.array(mask))
    cotangents = [rng.standard_normal(arrays[index].shape, np.float32) for index in (2, 5)]
    primals = list(map(mx.array, arrays))
    gradients = mx.vjp(function, primals, list(map(mx.array, cotangents)))[1]
    for index, gradient in enumerate(gradients):
        tangents = [rng.standard_normal(x.shape, np.float32) * (at == index) for at, x in enumerate(arrays)]
        # A complex step gives a derivative without cancellation.
        stepped = recurrence(*(x + 1e-30j * t.astype(float) for x, t in zip(arrays, tangents)), mask=mask)
        derivatives = [result.imag * 1e30 for result in stepped]
        want = sum(np.vdot(d, c) for d, c in zip(derivatives, cotangents))
        assert np.vdot(to_numpy(gradient), tangents[index]) == pytest.approx(want, rel=1e-4, abs=1e-3)
        for got, want in zip(mx.jvp(function, primals, list(map(mx.array, tangents)))[1], derivatives):
            same(got, want, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("length", [1, 70])
@pytest.mark.parametrize(
    "dtype, tolerance", [(mx.bfloat16, 2**-8), (mx.float16, 2**-11), (mx.float64, 1e-11)]
)
def test_only_the_answers_are_rounded(dtype, tolerance, length):
    arrays = [mx.array(x).astype(dtype) for x in inputs(length)]
    answers, state = mx.fast.gated_delta_update(*arrays)
    want = recurrence(*(np.array(x.astype(mx.float64)) for x in arrays))
    assert (answers.dtype, state.dtype) == (dtype, mx.float32)
    same(answers.astype(mx.float64), want[0], rtol=tolerance, atol=tolerance / 50)
    same(state, want[1], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("sizes", [{"length": 0}, {"batch": 0}, {"depth": 0}, {"width": 0}])
def test_empty_inputs(sizes):
    arrays = inputs(**{"length": 20, **sizes})
    answers, state = mx.fast.gated_delta_update(*map(mx.array, arrays))
    same(answers, np.zeros(arrays[2].shape))
    same(state, arrays[5])


def cost(length, per_feature, differentiated=False, **sizes):
    arrays = list(map(mx.array, inputs(length, per_feature, **sizes)))
    mx.eval(arrays)
    loss = lambda *arrays: sum(result.sum() for result in mx.fast.gated_delta_update(*arrays))
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    pool.reset_stats()
    mx.eval((mx.grad(loss, range(6)) if differentiated else mx.fast.gated_delta_update)(*arrays))
    return pool.stats()["kernels"], mx.get_peak_memory() - before


@pytest.mark.parametrize("per_feature", [False, True])
def test_a_token_is_one_kernel(per_feature, device):
    assert cost(1, per_feature, depth=128, width=128)[0] == 1


@pytest.mark.parametrize("per_feature", [False, True])
@pytest.mark.parametrize("differentiated", [False, True])
def test_a_chunk_costs_a_few_kernels_and_no_state_for_each_position(per_feature, differentiated):
    short, long = (cost(n, per_feature, differentiated, batch=1, depth=64, width=64) for n in (512, 1024))
    assert long[0] - short[0] <= 8 * (40 if differentiated else 8)
    assert long[1] < 2.2 * short[1]
    assert long[1] < 1024 * 4 * 64 * 64 * 4


def test_working_memory_is_bounded():
    sizes = {"batch": 1, "depth": 16, "width": 16}
    added_answers = (8192 - 4096) * 4 * 16 * 4
    # They exist twice while they are joined, and a slab has gaps.
    assert cost(8192, False, **sizes)[1] - cost(4096, False, **sizes)[1] < 3 * added_answers
