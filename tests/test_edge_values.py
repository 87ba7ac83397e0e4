"""Values and gradients at zeros, at the ends of a dtype's range, and where many terms meet."""

import bisect
import operator
import struct

import numpy as np
import pytest

import unipool.core as mx
from support import isolated, same
from unipool import pool

INF = float("inf")


def slope(function, x):
    return mx.grad(lambda x: function(x).sum())(x)


def test_a_length_of_zero_has_slope_zero(device):
    for order in (None, 3, 0.5):
        same(slope(lambda x: mx.linalg.norm(x, order), mx.zeros(3)), [0, 0, 0])  # noqa: B023
    same(slope(lambda x: mx.linalg.norm(x, axis=1), mx.array([[0.0, 0], [3, 4]])), [[0, 0], [0.6, 0.8]], 1e-6)
    same(slope(lambda x: mx.linalg.norm(x, 0.5), mx.array([0.0, 4])), [0, 1], 1e-5)
    same(slope(mx.std, mx.ones(3)), [0, 0, 0])
    same(slope(lambda x: mx.arctan2(x, 0), mx.zeros(1)), [0])


def test_squares_and_powers_stay_in_range(device):
    x = mx.array([300.0], mx.float16)
    same(slope(lambda y: mx.arctan2(y, x), x), [1 / 600], 2e-3)
    same(slope(lambda y: 100 * mx.arctan(y), x), [100 / 90_001], 2e-3)
    same(slope(lambda y: mx.arctan2(y, 1e-30), mx.array([1e-30])), [5e29], 1e-5)
    same(mx.linalg.norm(mx.full(32, 1e10), 5), 2e10, 1e-5)
    same(mx.linalg.norm(mx.full(32, 1e10), -5), 5e9, 1e-5)
    same(mx.linalg.norm(mx.zeros((2, 0)), 3, axis=1), [0, 0])


def test_a_weight_that_is_used_many_times_gets_its_whole_gradient(device):
    uses = lambda w: mx.stack([w.sum() for _ in range(512)]).astype(mx.float32)
    gradient = slope(uses, mx.ones(3, mx.bfloat16))
    assert gradient.dtype == mx.bfloat16
    same(gradient, [512] * 3)


def test_the_gradient_of_a_loop_over_positions_is_made_in_place():
    x = mx.ones((200, 1000))
    mx.eval(x)
    gradient = mx.grad(lambda x: sum((x[t] * t).sum() for t in range(200)) + x[::-3].sum())(x)
    pool.reset_stats()
    mx.eval(gradient)
    assert pool.stats()["allocated_bytes"] < 6 * x.nbytes
    wanted = np.arange(200.0)[:, None] + np.zeros(1000)
    wanted[::-3] += 1
    same(gradient, wanted)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_floor_division_goes_with_its_remainder(device, dtype):
    a = np.array([1, -1, 6, 0.3, -7.5, 0, 2, -1, 1], dtype)
    b = np.array([0.1, 0.1, 0.2, -0.1, 2, 3, 0.5, INF, INF], dtype)
    quotient, rest = mx.divmod(mx.array(a), mx.array(b))
    same(quotient, a.astype(np.float64) // b)
    same(rest, a % b, 1e-3)


def test_integers_compare_exactly_with_numbers_beyond_their_dtype(device):
    greatest, one = mx.array([2**63 - 1], mx.int64), mx.array([1], mx.uint8)
    assert (greatest < 2**63).item() and not (greatest == 2**63).item() and (2**63 > greatest).item()
    assert (one > -1).item() and (one != 257).item() and not (one >= 256).item()


def test_uint64_compares_exactly_with_signed_integers(device):
    unsigned, signed = (
        [0, 5, 2**24 + 1, 2**62 + 1, 2**63, 2**64 - 1],
        [-(2**63), -1, 5, 2**24, 2**62, 2**63 - 1],
    )
    u, s = mx.array(unsigned, mx.uint64), mx.array(signed, mx.int64)
    for compare in (operator.eq, operator.ne, operator.lt, operator.ge):
        same(compare(u[:, None], s), [[compare(a, b) for b in signed] for a in unsigned])
        same(compare(s[:, None], u), [[compare(a, b) for b in unsigned] for a in signed])
    near = [[abs(a - b) <= 1 for b in signed] for a in unsigned]
    same(mx.isclose(u[:, None], s, rtol=0, atol=1), near)
    same(mx.isclose(u[:, None], s, rtol=0, atol=0), [[a == b for b in signed] for a in unsigned])
    same(mx.searchsorted(u, s), [bisect.bisect_left(unsigned, b) for b in signed])
    same(mx.searchsorted(s, u, side="right"), [bisect.bisect_right(signed, a) for a in unsigned])


def test_a_python_float_is_searched_for_with_all_its_digits():
    assert mx.searchsorted(mx.array([0.1, 0.2], mx.float64), 0.1).item() == 0


def test_large_integers_keep_their_differences_in_a_variance(device):
    for start, dtype in [(1_700_000_000, mx.int32), (-(2**62), mx.int64), (2**64 - 9, mx.uint64)]:
        same(mx.var(mx.array([start, start + 2, start + 4], dtype), ddof=1), 4)
    same(mx.std(mx.array([-(2**31), 2**31 - 1])), 2**31, 1e-6)


def test_dividing_at_an_index_keeps_every_digit(device):
    same(mx.array([2**30 + 3, -7, 7]).at[:2].divide(mx.array([1, 2])), [2**30 + 3, -3, 7])
    for dtype, start, divisors, wanted in [
        (mx.int8, 100, [20, 13], 0),
        (mx.int8, -128, [2, 64], -1),
        (mx.uint64, 2**63, [2**32 + 1, 2**32], 0),
        (mx.int64, 2**62 + 1, [-1, 1], -(2**62) - 1),
        (mx.float16, 2**15, [2**9, 2**9], 0.125),
    ]:
        assert (
            mx.array([start], dtype).at[mx.array([0, 0])].divide(mx.array(divisors, dtype)).item() == wanted
        )


def test_float16_results_that_fit_survive_steps_that_do_not(device):
    large, small = mx.full((2, 2), 512, mx.float16), mx.full((2, 2), 2**-10, mx.float16)
    for result, wanted in [
        (mx.addmm(large, large, large, alpha=2**-10), np.full((2, 2), 1024)),
        (mx.einsum("ij,jk,kl->il", large, large, small), np.full((2, 2), 1024)),
        (mx.einsum("ij,k->k", large * 64, small[0]), [128, 128]),
        (mx.linalg.cross(*mx.array([[512, 512, 0], [512, 513, 0]], mx.float16)), [0, 0, 512]),
    ]:
        assert result.dtype == mx.float16
        same(result, wanted)


def test_gradients_of_16_bit_products_and_scans(device):
    x = mx.array([512, 512, 2**-9, 2**-9], mx.float16)
    same(slope(lambda x: mx.prod(x) / 64, x), [2**-15, 2**-15, 8, 8])
    same(slope(lambda x: mx.cumprod(x)[-1] / 64, x), [2**-15, 2**-15, 8, 8])
    same(slope(lambda x: mx.logcumsumexp(x)[-1], mx.full(4, 1000, mx.bfloat16)), [0.25] * 4, 1e-2)


def test_a_gathered_product_checks_its_indices_in_the_gradient_too(device):
    def gradient(index):
        product = lambda b: mx.gather_mm(mx.ones((1, 1, 2)), b, rhs_indices=mx.array([index]))
        return slope(product, mx.ones((3, 2, 1)))[:, 0, 0]

    same(gradient(-1), [0, 0, 1])
    with pytest.raises(IndexError):
        gradient(4).tolist()


def test_ranges_at_the_ends_of_a_dtype(device):
    assert mx.arange(0, 3e-200, 1e-200, dtype=mx.float64).size == 3
    turned = mx.fast.rope(
        mx.ones((1, 1, 2, 2)), 2, traditional=False, base=1e4, scale=2**-31, offset=2**31 - 1
    )
    same(turned[0, 0], [[np.cos(1) - np.sin(1), np.cos(1) + np.sin(1)]] * 2, 1e-3)
    for pair, dtype in [([0, 2 - 2**32], mx.int64), ([-1, 2], mx.int32), ([2**32, 2], mx.int64)]:
        with pytest.raises(IndexError):
            mx.eval(mx.segmented_mm(mx.ones((1, 3)), mx.ones((3, 1)), mx.array([pair], dtype)))


@pytest.mark.parametrize("high", [3 * 2**30, mx.array(3 * 2**30, mx.uint32)], ids=["number", "array"])
def test_randint_favours_no_value_of_a_long_range(device, high):
    draws = np.array(mx.random.randint(0, high, (30_000,), mx.uint32, key=mx.random.key(0)))
    assert draws.max() < 3 * 2**30
    np.testing.assert_allclose(np.bincount(draws % 3), 10_000, rtol=0.03)


def test_early_terms_of_a_complex_scan_are_not_drowned_by_late_ones():
    z = np.array([0.5j, 1 + 3j, 200 - 1j, 2, 400 + 2j])
    same(mx.logcumsumexp(mx.array(z, mx.complex64)), np.log(np.cumsum(np.exp(z))), 1e-5)


@isolated
def test_printing_refuses_more_text_than_memory_holds():
    with pytest.raises(ValueError, match="limit"):
        repr(mx.broadcast_to(mx.array(0), (6,) * 15))


@isolated
def test_a_damaged_length_in_a_huge_file_is_refused(tmp_path):
    with open(path := tmp_path / "sparse.gguf", "wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**38))
        file.truncate(2**39)
    with pytest.raises(RuntimeError, match="limit"):
        mx.load(path)


@isolated
def test_a_long_broadcast_axis_does_not_become_as_many_nodes():
    long = mx.broadcast_to(mx.array(0.0), (1, 1, 2**40, 1))
    short, by_position = long[:, :, :1], long.swapaxes(1, 2)[:, : 2**24]
    for call in [
        lambda: mx.diff(long, 2**39, axis=2),
        lambda: mx.fast.scaled_dot_product_attention(long, short, short, scale=1.0),
        lambda: mx.fast.gated_delta_update(*[by_position] * 3, *[by_position[..., 0]] * 2),
    ]:
        with pytest.raises(ValueError, match="limit"):
            call()
    many = [mx.array(number) + 1 for number in range(30_000)]
    assert mx.depends(many, many)[-1].item() == 30_000


def test_float64_ties_round_to_even(device):
    values = np.array([7.5, 1.5, -1.5, 2.5, 0.49999999999999994, -0.5, 2.0**52 + 1, 2.0**52 - 0.5, -np.inf])
    got = np.array(mx.round(mx.array(values, dtype=mx.float64)))
    assert got.tobytes() == np.round(values).tobytes()


@pytest.mark.parametrize("offset", [0, 1000, -30000])
def test_cross_entropy_does_not_mind_an_offset_that_all_logits_share(device, offset):
    logits = mx.array([[8.0, 0, 0], [0, 0.5, 0]]) + offset
    want = [np.log1p(2 * np.exp(-8)), np.log(2 + np.exp(0.5))]
    same(mx.fast.cross_entropy(logits, mx.array([0, 2])), want, rtol=5e-4)


def test_impossible_states_have_slope_zero(device):
    x = mx.array([[-INF, -INF], [1.0, -INF], [1.0, 1.0]])
    total = lambda x: mx.logsumexp(mx.logsumexp(x, axis=1))
    same(mx.grad(total)(x), [[0, 0], [1 / 3, 0], [1 / 3, 1 / 3]], rtol=1e-6)
    same(mx.jvp(total, [x], [mx.ones_like(x)])[1][0], 1, rtol=1e-6)
    assert mx.compile(lambda x: mx.logsumexp(x, axis=1))(x)[0].item() == -INF


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.complex64], ids=str)
@pytest.mark.parametrize("place", [0, 2500, 4999])
def test_a_zero_beats_a_product_that_overflows(device, dtype, place):
    x = mx.full(5000, 100, dtype)
    x[place] = 0
    assert mx.prod(x).item() == 0 and mx.prod(mx.stack([x, x], 1), axis=0).tolist() == [0, 0]
    assert not mx.cumprod(x)[place:].any() and not mx.cumprod(x, reverse=True)[: place + 1].any()
    x[7] = INF
    assert mx.isnan(mx.prod(x)) and mx.isnan(mx.cumprod(x)[-1])


def test_the_gradient_of_a_product_in_which_a_zero_beats_an_overflow(device):
    x = mx.array([1e30, 1e30, 0, 2])
    same(mx.grad(mx.prod)(x), [0, 0, INF, 0])
    same(mx.vmap(mx.grad(mx.prod))(mx.stack([x, x * mx.array([1, 1, 1, 0])])), [[0, 0, INF, 0], [0] * 4])
