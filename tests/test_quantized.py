"""Quantization: the same bits as MLX, and products that agree with the decoded weights."""

import numpy as np
import pytest

import unipool.core as mx
from support import peak_memory, same, to_numpy
from unipool import pool

AFFINE = [
    {"bits": bits, "group_size": size} for bits, size in zip([1, 2, 3, 4, 4, 4, 5, 6, 8], [32, 64, 128] * 3)
]
FORMATS = AFFINE + [{"mode": mode} for mode in ("mxfp4", "mxfp8", "nvfp4")]
each_format = pytest.mark.parametrize(
    "format", FORMATS, ids=lambda format: "-".join(map(str, format.values()))
)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def decoded(parts, format):
    return np.array(mx.dequantize(*parts, **format, dtype=mx.float32), np.float64)


@each_format
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_quantize_gives_the_bits_of_mlx(format, dtype, mlx):
    w = normal(6, 256) * np.array([0, 1, 1e-3, 300, 1, 0], np.float32)[:, None]
    w[4:] += 9
    ours, theirs = (xp.quantize(xp.array(w).astype(getattr(xp, dtype)), **format) for xp in (mx, mlx.core))
    assert [str(part.dtype) for part in ours] == [str(part.dtype) for part in theirs]
    for got, want in zip(ours, theirs):
        same(got, want)
    if dtype == "float32":
        same(mx.dequantize(*ours, **format), mlx.core.dequantize(*theirs, **format))


@each_format
@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-4), ("bfloat16", 2e-2)])
def test_products_agree_with_the_decoded_weights(format, dtype, tolerance, device):
    for width, depth in [(37, 384), (6, 2048)]:
        parts = mx.quantize(mx.array(normal(width, depth) / depth**0.5).astype(getattr(mx, dtype)), **format)
        for shape, transpose in [
            ((depth,), True),
            ((2, 3, depth), True),
            ((20, depth), True),
            ((2, width), False),
        ]:
            x = mx.array(normal(*shape)).astype(getattr(mx, dtype))
            got, w = mx.quantized_matmul(x, *parts, transpose=transpose, **format), decoded(parts, format)
            assert got.dtype == x.dtype
            same(got, to_numpy(x) @ (w.T if transpose else w), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("format", [None, *FORMATS], ids=str)
@pytest.mark.parametrize("dtype, tolerance", [("float16", 2e-3), ("bfloat16", 1e-2)])
def test_products_on_tensor_cores_for_any_number_of_rows(format, dtype, tolerance, cuda):
    for width, depth in [(2131, 384), (50, 4224)]:
        w = mx.array(normal(width, depth) / depth**0.5).astype(getattr(mx, dtype))
        if format:
            parts = mx.quantize(w, **format)
            w = mx.dequantize(*parts, **format, dtype=w.dtype)
        for rows in (1, 7, 13, 25, 40, 70, 140, 220):
            x = mx.array(normal(rows, depth)).astype(w.dtype)
            got = mx.quantized_matmul(x, *parts, **format) if format else x @ w.T
            same(got, to_numpy(x).astype(float) @ to_numpy(w).T, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("width", [6500, 13000, 29000])
@pytest.mark.parametrize("format", [{"bits": 4}, {"bits": 8}], ids=str)
def test_products_whose_tiles_fill_a_large_gpu(format, width, cuda):
    parts = mx.quantize(mx.array(normal(width, 448) / 21).astype(mx.float16), **format)
    values = decoded(parts, format).T
    for rows in (129, 200, 256, 330):
        x = mx.array(normal(rows, 448)).astype(mx.float16)
        same(mx.quantized_matmul(x, *parts, **format), to_numpy(x) @ values, rtol=2e-3, atol=2e-3)


def test_a_product_reads_misaligned_operands(device):
    parts, x = mx.quantize(mx.array(normal(9, 96)), 32, 3), mx.array(normal(97))[1:]
    parts = [part[1:] for part in parts]
    want = np.array(x) @ decoded(parts, {"group_size": 32, "bits": 3}).T
    same(mx.quantized_matmul(x, *parts, group_size=32, bits=3), want, atol=1e-4)


@each_format
def test_decoding_a_token_never_expands_the_weights(format, device):
    parts, x = mx.quantize(mx.array(normal(256, 256)), **format), mx.array(normal(1, 256))
    mx.eval(parts, mx.quantized_matmul(x, *parts, **format))
    pool.reset_stats()
    mx.eval(mx.quantized_matmul(x, *parts, **format))
    assert [pool.stats()[key] for key in ("kernels", "cpu_fallbacks", "allocated_bytes")] == [1, 0, 1024]


@pytest.mark.parametrize("rows", [2, 20])
def test_gradients_reach_the_input_scales_and_biases(rows, device):
    (packed, *grid), x = mx.quantize(mx.array(normal(8, 128))), mx.array(normal(rows, 128))
    fused = lambda x, *grid: mx.quantized_matmul(x, packed, *grid).sin().sum()
    plain = lambda x, *grid: (x @ mx.dequantize(packed, *grid).T).sin().sum()
    for got, want in zip(*(mx.grad(loss, (0, 1, 2))(x, *grid) for loss in (fused, plain))):
        same(got, want, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("chosen", [[[4, 1]], [[0, 1], [4, 4], [2, 3], [1, 0]]])
def test_gather_qmm_agrees_with_gather_mm(chosen, device):
    parts, x = mx.quantize(mx.array(normal(5, 16, 64))), mx.array(normal(len(chosen), 1, 1, 64))
    want = mx.gather_mm(x, mx.dequantize(*parts).swapaxes(-1, -2), rhs_indices=mx.array(chosen))
    same(mx.gather_qmm(x, *parts, rhs_indices=mx.array(chosen)), want, atol=1e-4)


@pytest.mark.parametrize("format", [{"bits": 4}, {"bits": 6, "group_size": 32}, {"mode": "mxfp4"}], ids=str)
def test_decoding_reads_the_chosen_experts_in_place(format, device):
    parts = mx.quantize(mx.array(normal(6, 403, 256) / 16).astype(mx.bfloat16), **format)
    x, chosen = mx.array(normal(2, 1, 3, 256)).astype(mx.bfloat16), mx.array([[4, 1], [-1, 4]])
    want = to_numpy(x) @ decoded(parts, format)[np.array(chosen)].swapaxes(-1, -2)
    got = mx.gather_qmm(x, *parts, rhs_indices=chosen, **format)
    pool.reset_stats()
    mx.eval(got)
    if device == mx.cpu or mx.cuda.is_available():
        assert pool.stats()["allocated_bytes"] < parts[0].nbytes / 6
    same(got, want, rtol=2e-2, atol=2e-2)
    with pytest.raises(IndexError, match="6"):
        mx.eval(mx.gather_qmm(x, *parts, rhs_indices=mx.array([[0, 6], [1, 1]]), **format))


@pytest.mark.parametrize("order", [np.sort, np.asarray], ids=["sorted", "unsorted"])
@pytest.mark.parametrize("format", [{"bits": 4}, {"bits": 3, "group_size": 32}, {"mode": "mxfp4"}], ids=str)
def test_a_prompt_reads_unevenly_loaded_experts_in_place(format, order, device):
    parts = mx.quantize(mx.array(normal(9, 70, 256) / 16), **format)
    chosen = order(np.random.default_rng(0).choice([1, 2, 7, -1], 150, p=[0.6, 0.3, 0.09, 0.01]))
    # Made on the device, since a card's copy of the host's bytes counts as allocated.
    x, weights = -mx.array(normal(150, 1, 256)), decoded(parts, format)[chosen]
    mx.eval(x)
    product = lambda x: mx.gather_qmm(x, *parts, rhs_indices=mx.array(chosen), **format)
    got = product(x)
    pool.reset_stats()
    mx.eval(got)
    if device == mx.cpu or not mx.cuda.is_available():
        assert pool.stats()["allocated_bytes"] < 9 * 70 * 256
    same(got, to_numpy(x) @ weights.swapaxes(-1, -2), rtol=2e-3, atol=2e-3)
    back = lambda y: mx.gather_qmm(y, *parts, rhs_indices=mx.array(chosen), transpose=False, **format)
    gradients = [mx.vjp(product, [x], [got])[1][0], back(got), mx.vjp(back, [got], [x])[1][0]]
    for gradient, want in zip(gradients, [to_numpy(got) @ weights] * 2 + [got]):
        pool.reset_stats()
        mx.eval(gradient)
        if device == mx.cpu or not mx.cuda.is_available():
            assert pool.stats()["allocated_bytes"] < 9 * 70 * 256 * 4
        same(gradient, want, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("bits", [4, None])
def test_experts_unsort_their_tokens_by_themselves(bits, device):
    parts = mx.quantize(mx.array(normal(3, 2048, 64) / 8).astype(mx.float16))
    w, x = mx.dequantize(*parts).swapaxes(1, 2), mx.array(normal(520, 1, 64)).astype(mx.float16)
    chosen, order = mx.array(np.arange(520) // 200), mx.array(np.arange(520) * 7 % 520 - 9)
    mx.eval(parts, w, x, chosen, order)

    def product():
        return (
            mx.gather_qmm(x, *parts, rhs_indices=chosen) if bits else mx.gather_mm(x, w, rhs_indices=chosen)
        )

    held, got = product(), product()[order]
    assert peak_memory(lambda: got) < 1.5 * got.nbytes
    # One that the program holds is not computed twice.
    both = [held, held[order]]
    pool.reset_stats()
    mx.eval(both)
    assert pool.stats()["kernels"] == 2
    same(got, to_numpy(held)[np.array(order)], rtol=1e-3, atol=1e-3)
    with pytest.raises(IndexError, match="520"):
        mx.eval(product()[order + 10])


@pytest.mark.parametrize("bits", [4, None])
def test_experts_pick_sorted_tokens_and_their_gradient_needs_no_scatter(bits, device):
    w, tokens = (
        mx.array(normal(4, 64, 128) / 8).astype(mx.float16),
        mx.array(normal(20, 1, 128)).astype(mx.float16),
    )
    parts = mx.quantize(w)
    w = mx.dequantize(*parts).swapaxes(1, 2)
    order, chosen = mx.array(np.arange(60) * 7 % 20 - 5), mx.array(np.arange(60) // 15)
    mx.eval(parts, w, tokens, order, chosen)

    def product(x):
        return (
            mx.gather_qmm(x, *parts, rhs_indices=chosen) if bits else mx.gather_mm(x, w, rhs_indices=chosen)
        )

    def kernels(result):
        pool.reset_stats()
        mx.eval(result)
        return pool.stats()["kernels"]

    x, matrices = tokens[order], to_numpy(w)[np.array(chosen)].astype(float)
    mx.eval(x)
    got = product(tokens[order])
    assert kernels(got) == 1
    same(got, to_numpy(x) @ matrices, rtol=3e-3, atol=3e-3)
    gradient = mx.vjp(product, [x], [got])[1][0]
    assert kernels(gradient) == 1
    same(gradient, to_numpy(got) @ matrices.swapaxes(1, 2), rtol=3e-3, atol=3e-3)
    with pytest.raises(IndexError, match="20"):
        mx.eval(product(tokens[order + 6]))


@pytest.mark.parametrize("transpose", [True, False])
def test_gather_qmm_differentiates_as_the_product_with_decoded_weights(transpose, device):
    packed, *grid = mx.quantize(mx.array(normal(3, 64, 64) / 8))
    x, chosen = mx.array(normal(20, 1, 1, 64)), mx.array(np.arange(40).reshape(20, 2) ** 2 % 3)

    def fused(x, *grid):
        return mx.gather_qmm(x, packed, *grid, rhs_indices=chosen, transpose=transpose).sin().sum()

    def plain(x, *grid):
        values = mx.dequantize(packed, *grid)
        return mx.gather_mm(x, values.swapaxes(1, 2) if transpose else values, rhs_indices=chosen).sin().sum()

    def derivatives(loss):
        second = mx.grad(lambda x: mx.grad(loss)(x, *grid).square().sum())(x)
        return [mx.grad(loss)(x, *grid), second, *mx.grad(loss, (0, 1, 2))(x, *grid)]

    for got, want in zip(derivatives(fused), derivatives(plain)):
        same(got, want, rtol=1e-3, atol=2e-2)


@pytest.mark.parametrize(
    "format, dtype, height, width, depth",
    [
        ({"bits": 4}, mx.bfloat16, 1, 136, 320),
        ({"bits": 8, "group_size": 128}, mx.float16, 3, 67, 256),
        ({"bits": 2, "group_size": 32}, mx.float16, 1, 264, 96),
        ({"bits": 5, "group_size": 32}, mx.float16, 2, 8, 160),
        ({"mode": "mxfp4"}, mx.bfloat16, 1, 130, 224),
        ({"mode": "nvfp4"}, mx.bfloat16, 1, 40, 80),
    ],
    ids=str,
)
def test_grouped_products_of_16_bit_rows(format, dtype, height, width, depth, device):
    parts = mx.quantize(mx.array(normal(37, width, depth) / depth**0.5).astype(dtype), **format)
    random = np.random.default_rng(1)
    # A run as sorting leaves it, and then experts in any order, of which most get no row.
    chosen = np.concatenate([np.full(200, 35), random.choice([0, 3, 35, -1], 131, p=[0.5, 0.3, 0.19, 0.01])])
    rows, x = random.integers(0, 50, len(chosen)), mx.array(normal(50, height, depth)).astype(dtype)
    product = lambda chosen: mx.gather_qmm(
        x, *parts, lhs_indices=mx.array(rows), rhs_indices=mx.array(chosen), **format
    )
    got, tolerance = product(chosen), 2e-2 if dtype == mx.bfloat16 else 3e-3
    mx.eval(parts, x)
    pool.reset_stats()
    mx.eval(got)
    assert pool.stats()["allocated_bytes"] < 2 * got.nbytes + 37 * width * depth + 2**15
    want = to_numpy(x)[rows] @ decoded(parts, format)[chosen].swapaxes(-1, -2)
    same(got, want, rtol=tolerance, atol=tolerance)
    with pytest.raises(IndexError, match="37"):
        mx.eval(product(np.where(chosen == 3, 37, chosen)))


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("format", [None, *FORMATS], ids=str)
@pytest.mark.parametrize(
    "dtype, tolerance", [(mx.float16, 2e-3), (mx.bfloat16, 1e-2), (mx.float32, 1e-5)], ids=str
)
def test_grouped_gemm_for_every_format_and_load(format, dtype, tolerance, transpose, cuda):
    w = mx.array(normal(9, 200, 384) / 16).astype(dtype)
    if format:
        parts = mx.quantize(w, **format)
        w = mx.dequantize(*parts, **format, dtype=dtype)
    w = w.swapaxes(1, 2) if transpose else w
    for loads in [(1, 0, 30, 0, 3), (17, 0, 33, 1, 9), (0, 150, 64, 97, 300)]:
        chosen = np.random.default_rng(0).permutation(np.repeat(np.arange(4, 9), loads))
        x, indices = mx.array(normal(len(chosen), 1, w.shape[1])).astype(dtype), mx.array(chosen)
        mx.eval(x, w)
        if format:
            got = mx.gather_qmm(x, *parts, rhs_indices=indices, transpose=transpose, **format)
        else:
            got = mx.gather_mm(x, w, rhs_indices=indices)
        pool.reset_stats()
        mx.eval(got)
        assert pool.stats()["kernels"] == 1
        want = np.stack([to_numpy(x)[:, 0].astype(float) @ matrix for matrix in to_numpy(w)])
        same(got[:, 0], want[chosen, np.arange(len(chosen))], rtol=tolerance, atol=tolerance)


def test_grouped_gemm_of_very_many_rows(cuda):
    parts = mx.quantize(mx.array(normal(7, 8, 64) / 8).astype(mx.float16))
    chosen, x = (
        np.random.default_rng(0).integers(0, 7, 70_001),
        mx.array(normal(70_001, 1, 64)).astype(mx.float16),
    )
    got = mx.gather_qmm(x, *parts, rhs_indices=mx.array(chosen))
    same(got, to_numpy(x) @ decoded(parts, {})[chosen].swapaxes(1, 2), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("mode", ["nvfp4", "mxfp8"])
def test_qqmm_quantizes_both_sides(mode, device):
    x, w = mx.array(normal(3, 64)), mx.array(normal(8, 64))
    left, right = (decoded(mx.quantize(side, mode=mode), {"mode": mode}) for side in (x, w))
    same(mx.qqmm(x, w, mode=mode), left @ right.T, atol=1e-4)
    same(mx.qqmm(x, *mx.quantize(w, mode=mode), mode=mode), left @ right.T, atol=1e-4)
    same(mx.grad(lambda x: mx.qqmm(x, w, mode=mode).sum())(x), np.tile(right.sum(0), (3, 1)), atol=1e-4)


def test_a_global_scale_extends_the_range_of_nvfp4():
    w = mx.array(normal(4, 64) * 1e6)
    options = {"mode": "nvfp4", "global_scale": mx.abs(w).max()}
    same(mx.dequantize(*mx.quantize(w, **options), **options, dtype=mx.float32), w, atol=6e5)


@pytest.mark.parametrize("dtype, tolerance", [(mx.float32, 1e-5), (mx.float16, 2**-9), (mx.bfloat16, 2**-6)])
@pytest.mark.parametrize("indices", [None, [2, 0, 2], [[1], [2]]], ids=str)
def test_each_expert_may_have_its_own_global_scale(device, dtype, tolerance, indices):
    w, x = mx.array(normal(3, 8, 256) * np.float32([1, 30, 0.01])[:, None, None]), mx.array(normal(3, 2, 256))
    x, peaks = x.astype(dtype), mx.abs(w).max((1, 2))
    parts = [mx.quantize(each, mode="nvfp4", global_scale=peak) for each, peak in zip(w, peaks)]
    values = [
        to_numpy(mx.dequantize(*part, mode="nvfp4", global_scale=peak, dtype=mx.float32))
        for part, peak in zip(parts, peaks)
    ]
    chosen = np.stack(values)[indices or slice(None)]
    want = to_numpy(x) @ chosen.swapaxes(-1, -2)
    stacks, options = map(mx.stack, zip(*parts)), {"mode": "nvfp4", "global_scale": peaks}
    got = mx.gather_qmm(x, *stacks, rhs_indices=indices and mx.array(indices), **options)
    assert got.dtype == dtype
    size = abs(want).max((-2, -1), keepdims=True)
    same(to_numpy(got) / size, want / size, atol=tolerance)


def test_global_scales_that_are_not_one_for_each_expert_are_refused():
    parts = mx.quantize(mx.ones((3, 8, 32)), mode="nvfp4")
    with pytest.raises(ValueError, match=r"has shape \(3\), not \(2\)"):
        mx.gather_qmm(mx.ones((1, 32)), *parts, mode="nvfp4", global_scale=mx.ones(2))


def test_fp8_matches_mlx(device, mlx):
    values = np.concatenate(
        [normal(500) * scale for scale in (1e-3, 1, 300)] + [np.float32([np.inf, np.nan, -0.0])]
    )
    same(mx.to_fp8(mx.array(values)), mlx.core.to_fp8(mlx.core.array(values)))
    same(*(xp.from_fp8(xp.arange(256).astype(xp.uint8)) for xp in (mx, mlx.core)))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda w, parts: mx.quantize(w[:, :48]), "whole groups"),
        (lambda w, parts: mx.quantize(w, bits=7), "bits"),
        (lambda w, parts: mx.quantize(w, mode="other"), "mode"),
        (lambda w, parts: mx.dequantize(*parts, bits=8), "do not fit"),
        (lambda w, parts: mx.dequantize(*parts[:2]), "biases"),
        (lambda w, parts: mx.quantized_matmul(w[:, :32], *parts), "last axis"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call(mx.ones((4, 64)), mx.quantize(mx.ones((4, 64))))


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("rows", [(2, 5, 1), (1,), (3, 1, 4), (5, 70)], ids=str)
def test_a_stack_of_weights_takes_rows_for_each_matrix(rows, transpose, device):
    parts = mx.quantize(mx.random.normal((5, 128, 128)).astype(mx.float16))
    x, values = (mx.random.normal((*rows, 128)) / 11).astype(mx.float16), mx.dequantize(*parts)
    mx.eval(x, parts, values)
    pool.reset_stats()
    mx.eval(got := mx.quantized_matmul(x, *parts, transpose=transpose))
    if rows[-1] == 1 and (transpose or device == mx.cpu):
        assert pool.stats()["allocated_bytes"] < values.nbytes
    weights = np.array(values, np.float64)
    same(got, np.array(x, np.float64) @ (weights.swapaxes(1, 2) if transpose else weights), 2e-3, 4e-3)


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("dtype, tolerance", [(mx.float16, 4e-3), (mx.float32, 2e-5)], ids=str)
@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("lines", [slice(0, 200), slice(3, 203), slice(0, 400, 2)], ids=str)
def test_a_sliced_stack_is_read_in_place(lines, rows, dtype, tolerance, transpose, device):
    whole = mx.quantize(mx.array(normal(2, 3, 1, 403, 256)).astype(dtype), bits=8)
    parts = [part[..., lines, :] for part in whole]
    x = mx.array(normal(2, 3, 2, rows, 256 if transpose else 200) / 16).astype(dtype)
    values = decoded(parts, {"bits": 8})
    mx.eval(x, parts)
    pool.reset_stats()
    mx.eval(got := mx.quantized_matmul(x, *parts, transpose=transpose, bits=8))
    if lines.step is None and (transpose or rows > 1):
        assert pool.stats()["allocated_bytes"] < got.nbytes + parts[0].nbytes / 2
    same(got, to_numpy(x) @ (values.swapaxes(-1, -2) if transpose else values), tolerance, tolerance)
