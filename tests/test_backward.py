"""What a backward pass keeps and launches, and that its short cuts give the gradients of float64."""

import numpy as np
import pytest

import unipool
import unipool.core as mx
from support import is_software, peak_memory, same
from support.calculus import check_derivatives
from unipool import nn, pool


@pytest.fixture
def tf32():
    """As by default outside the tests."""
    mx.set_tf32(True)
    yield
    mx.set_tf32(False)


def normal(*shapes, dtype=mx.float32):
    rng = np.random.default_rng(0)
    arrays = [mx.array(rng.standard_normal(shape), dtype) for shape in shapes]
    mx.eval(arrays)
    return arrays


def check_against_float64(function, arrays, tolerance):
    """The result and the gradients, each within `tolerance` of its largest element."""

    def both(arrays):
        cotangent = normal(function(*arrays).shape, dtype=mx.bfloat16)[0]
        results, gradients = mx.vjp(function, arrays, [cotangent])
        return [np.array(array.astype(mx.float64, stream=mx.cpu)) for array in results + gradients]

    got = both(arrays)
    with mx.stream(mx.cpu):
        wanted = both([array.astype(mx.float64) for array in arrays])
    for ours, exact in zip(got, wanted, strict=True):
        np.testing.assert_allclose(ours, exact, rtol=0, atol=tolerance * np.abs(exact).max())


SLICES = {
    "split": lambda x: [a * b for a, b in zip(mx.split(x, 3, 1), mx.split(x, 3, 1)[::-1])],
    "gaps": lambda x: [mx.sin(x[:, 1:2]), mx.cos(x[:, 3:5])],
    "overlap": lambda x: [mx.sin(x[:, :3]), mx.cos(x[:, 4:]), mx.exp(x[:, 2:5]), x[:, 5:]],
    "two axes": lambda x: [mx.sin(x[:2]), mx.cos(x[:, 3:]), x[2:] ** 2, x[3:]],
    "and the whole": lambda x: [x[1:2] * x, x[2:] * x[:2]],
    "and a gather": lambda x: [x[mx.array([1, 1])], x[1:2] ** 2, x[2:]],
    "reversed": lambda x: [mx.sin(x[::-1]) * x, x[::-1, ::-1] ** 2, x[::2]],
}


@pytest.mark.parametrize("function", SLICES.values(), ids=SLICES)
def test_the_cotangents_of_slices_add_up(function):
    check_derivatives(function, *normal((4, 6), dtype=mx.float64))


@pytest.mark.parametrize("transposed", [False, True])
def test_the_gradient_of_a_matrix_with_many_readers(transposed):
    def recur(h, w):
        for _ in range(70):
            h = mx.tanh(h @ (w.T if transposed else w) / 4 + 0.1) + h / 2
        return h * w.sum()

    check_derivatives(recur, *normal((2, 1, 12), (12, 12), dtype=mx.float64))


@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_take_a_few_kernels_a_step(layer, device):
    model, counts = layer(8, 32), []
    loss = lambda x: mx.square(model(x)[0]).sum()
    for (x,) in (normal((2, 20, 8)), normal((2, 40, 8))):
        mx.eval(model.parameters())
        pool.reset_stats()
        mx.eval(nn.value_and_grad(model, loss)(x))
        counts.append(pool.stats()["kernels"])
    is_wgpu = device == mx.gpu and mx.device_info()["api"] != "cuda"
    assert counts[1] - counts[0] <= 20 * (12 if is_wgpu else 9)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(64, 512, 2048), (2, 4, 4), (33, 132, 36), (127, 2052, 100), (7, 16, 1028)]
)
def test_the_small_products_of_a_state(rows, depth, columns, cuda, tf32):
    h, w = normal((rows, depth + 4), (columns, depth))
    check_against_float64(lambda h, w: h[:, 4:] @ w.T, [h, w], 2e-3)


def lora(x, a, b):
    return x + (0.5 * ((x @ a) @ b)).astype(x.dtype)


@pytest.mark.parametrize(
    ("rows", "width", "rank"), [((4, 128), 512, 8), ((1000,), 328, 3), ((67,), 4104, 32), ((515,), 515, 17)]
)
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_low_rank_products_beside_narrow_activations(rows, width, rank, dtype, device, tf32):
    (x,), (a, b) = normal((*rows, width), dtype=dtype), normal((width, rank), (rank, width))
    a, b = a / width**0.5, b / rank**0.5
    check_against_float64(lora, [x, a, b], 1e-2 if dtype == mx.bfloat16 else 3e-3)
    check_against_float64(
        lambda x, a, b: lora(x, a.T, b.T), [x, mx.contiguous(a.T), mx.contiguous(b.T)], 1e-2
    )
    same(x @ a, x.astype(mx.float32) @ a, atol=1e-2)


def test_low_rank_products_under_jvp_and_vmap():
    (x,), (a, b) = normal((512, 512), dtype=mx.bfloat16), normal((512, 4), (4, 512))
    tangent = mx.jvp(lambda b: lora(x, a, b), [b], [b])[1][0]
    same(tangent, (0.5 * (x @ a @ b)).astype(x.dtype), rtol=1e-2, atol=1e-3)
    mapped = mx.vmap(lambda b: lora(x, a, b))(mx.stack([b, 2 * b]))
    assert mapped.dtype == x.dtype
    same(mapped[1], lora(x, a, 2 * b), rtol=1e-2, atol=0.5)


@pytest.mark.parametrize("wrap", [lambda function: function, mx.compile], ids=["eager", "compiled"])
def test_adapters_around_a_gate_keep_four_narrow_arrays(wrap, device):
    if is_software(device):
        pytest.skip("slow on lavapipe")
    (x,) = normal((1024, 512), dtype=mx.bfloat16)

    def loss(layers, x):
        for gate, up, down in layers:
            x = lora(nn.silu(lora(x, *gate)) * lora(x, *up), *down)
        return x.astype(mx.float32).sum()

    def peak(depth):
        layers = [[normal((512, 4), (4, 512)) for _ in range(3)] for _ in range(depth)]
        return peak_memory(lambda: wrap(mx.grad(loss))(layers, x))

    assert peak(8) - peak(4) < 4 * 4.5 * x.nbytes


def batch_norm(x, weight, bias):
    layer = nn.BatchNorm(x.shape[-1])
    layer.weight, layer.bias = weight, bias
    return layer(x)


NORMS = {
    "batch": batch_norm,
    "layer": lambda x, weight, bias: mx.fast.layer_norm(x, weight, bias, 1e-5),
    "rms": lambda x, weight, bias: mx.fast.rms_norm(x + bias, weight, 1e-5),
}


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
@pytest.mark.parametrize("shape", [(5, 7), (8, 24, 24, 64), (130, 768), (33, 1001)])
def test_the_gradients_of_norms(norm, shape, device):
    x, weight, bias = normal(shape, shape[-1:], shape[-1:])
    check_against_float64(lambda *arrays: mx.tanh(norm(*arrays)) + arrays[0], [x + 3, weight, bias], 2e-5)


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_the_second_derivatives_of_norms(norm):
    gradient = mx.grad(lambda *arrays: mx.sin(norm(*arrays)).sum(), (0, 1, 2))
    check_derivatives(gradient, *normal((5, 4), (4,), (4,), dtype=mx.float64))


def residual_norm(x, before, weight, bias):
    """Its backward pass has a sum of three cotangents, sums along rows, and three sums of columns."""
    x = x + before
    normal = mx.fast.layer_norm(x, weight, bias, 1e-5)
    return x + normal + 0.5 * normal[::-1]


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize(
    "shape", [(3, 700, 768), (9001, 40), (77, 1001), (300, 4096), (5, 8192), (7, 6001), (6, 8200)], ids=str
)
def test_the_gradients_of_a_norm_and_of_the_bias_before_it(shape, dtype, device):
    if is_software(device):
        pytest.skip("slow on lavapipe")
    arrays = normal(shape, *[shape[-1:]] * 3, dtype=dtype)
    check_against_float64(residual_norm, arrays, 2e-5 if dtype == mx.float32 else 2e-2)


def test_the_backward_pass_of_a_norm_is_one_kernel(cuda):
    x, cotangent, *parameters = normal((512, 768), (512, 768), *[(768,)] * 3, dtype=mx.bfloat16)
    norm = lambda x, before, weight, bias: mx.fast.layer_norm(x + before, weight, bias, 1e-5)
    gradients = mx.vjp(norm, [x, *parameters], [cotangent])[1]
    pool.reset_stats()
    mx.eval(gradients)
    assert pool.stats()["kernels"] <= 2  # The other gives the forward pass's mean and variance.


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
@pytest.mark.parametrize(
    "shape",
    [
        (2, 9, 9, 70, 70, 32, 32),
        (1, 6, 2, 150, 333, 72, 40),
        (2, 8, 2, 130, 141, 64, 128),
        (2, 2, 1, 130, 30, 7, 100),
        (1, 1, 1, 1, 97, 256, 16),
    ],
    ids=str,
)
def test_the_gradients_of_attention(shape, dtype, device):
    if is_software(device):
        pytest.skip("slow on lavapipe")
    batch, heads, groups, queries, keys, depth, width = shape
    shapes = (batch, queries, heads, depth), (batch, groups, keys + 3, depth), (batch, groups, keys, width)
    *arrays, sinks, added = normal(*shapes, (heads,), (queries, keys), dtype=dtype)
    seen = normal((batch, 1, queries, keys))[0] > -0.5
    seen[0, 0, 0] = False
    tolerance = {mx.float32: 1e-5, mx.float16: 2e-3, mx.bfloat16: 1.5e-2}[dtype]
    for options in [
        {},
        {"mask": "causal"},
        {"mask": seen, "window_size": 20},
        {"mask": added, "scale": -0.1},
    ]:

        def attend(q, k, v, sinks=None, options=options):
            settings = {"scale": depth**-0.5, "sinks": sinks, **options}
            return mx.fast.scaled_dot_product_attention(q.swapaxes(1, 2), k[:, :, 3:], v, **settings)

        check_against_float64(attend, arrays, tolerance)
        check_against_float64(attend, [*arrays, sinks], 2 * tolerance)


@pytest.mark.parametrize("queries", [0, 9, 70])
def test_the_backward_pass_of_attention_with_sinks_is_fused(queries, device):
    arrays = normal((2, 4, queries, 32), (2, 2, 40, 32), (2, 2, 40, 32), (4,))
    arrays[3] = arrays[3] + mx.array([0, 4, -200, 200])
    attend = lambda *x: mx.fast.scaled_dot_product_attention(*x[:3], scale=0.2, mask="causal", sinks=x[3])
    [result], gradients = mx.vjp(attend, arrays, [mx.ones_like(arrays[0])])
    mx.eval(result)
    pool.reset_stats()
    mx.eval(gradients)
    assert not queries or pool.stats()["kernels"] <= 2
    if queries:
        check_against_float64(attend, arrays, 2e-5)
    else:
        assert not any(gradient.any() for gradient in gradients)


def test_the_backward_pass_of_attention_on_the_cpu_is_one_kernel():
    q, k, v, cotangent = normal(*[(1, 2, 1024, 32)] * 4)
    with mx.stream(mx.cpu):
        attend = lambda *x: mx.fast.scaled_dot_product_attention(*x, scale=0.2, mask="causal")
        gradients = mx.vjp(attend, [q, k, v], [cotangent])[1]
    pool.reset_stats()
    mx.eval(gradients)
    assert pool.stats()["kernels"] == 2


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
@pytest.mark.parametrize(("words", "width"), [(20, 24), (30, 131), (3000, 768), (40_000, 129)])
def test_the_gradient_of_a_tied_embedding(words, width, dtype, device):
    tokens = mx.array(np.random.default_rng(0).zipf(1.2, (3, 400)) % words)
    embed = lambda table: table[tokens] + table[:8].sum(0) / 64
    check_against_float64(embed, normal((words, width), dtype=dtype), 1e-5 if dtype == mx.float32 else 1e-2)


@pytest.mark.parametrize("activation", [nn.gelu, nn.gelu_approx, nn.silu, nn.relu])
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_the_gradients_of_an_activation_and_its_bias(activation, dtype, device):
    arrays = normal((3, 700, 96), (96,), dtype=dtype)
    check_against_float64(lambda x, bias: activation(x + bias), arrays, 1e-5 if dtype == mx.float32 else 2e-2)


@pytest.mark.parametrize("dtype, shift", [(np.uint32, 0), (np.int32, 2)])
def test_the_gradient_of_experts_sorts_no_rows_again(dtype, shift, device, capsys):
    """Negative indices count from the end, so they are not in the order of their experts."""
    rng = np.random.default_rng(0)
    chosen = (rng.integers(0, 5, 5000) - shift).astype(dtype)
    x, w, pulled = (
        rng.integers(-2, 3, shape).astype(np.float32) for shape in [(5000, 1, 24), (5, 24, 4), (5000, 1, 4)]
    )
    indices = mx.array(chosen)
    order = mx.argsort(indices)

    def product(w):
        return mx.gather_mm(mx.array(x)[order], w, rhs_indices=indices[order])[mx.argsort(order)]

    [got], [gradient] = mx.vjp(product, [mx.array(w)], [mx.array(pulled)])
    inverse = mx.argsort(order)
    for array, sorts in [(inverse, 1), (gradient, 3 if shift else 2)]:
        unipool.explain(array)
        assert capsys.readouterr().out.split().count("sort") == sorts
    same(inverse, np.argsort(np.argsort(chosen, stable=True)))
    same(got, x @ w[chosen])
    same(gradient, np.einsum("ne,nhd,nhc->edc", np.eye(5)[chosen], x, pulled))


def test_the_gradients_of_a_loss_in_chunks(device):
    x, w = normal((1000, 32), (2003, 32))
    targets = mx.array(np.arange(1000) * 7 % 2003)
    check_against_float64(lambda x, w: nn.losses.cross_entropy(x @ w.T, targets), [x / 4, w], 2e-5)


def test_the_gradient_of_quantized_products_keeps_no_decoded_weights(device):
    if is_software(device):
        pytest.skip("slow on lavapipe")
    x, w = normal((300, 1024), (1024, 1024))

    def peak(depth):
        layers = [mx.quantize(w / 32) for _ in range(depth)]
        mx.eval(layers)

        def loss(x):
            for parts in layers:
                x = mx.quantized_matmul(x, *parts)
            return x.square().sum()

        return peak_memory(lambda: mx.grad(loss)(x))

    assert peak(8) - peak(4) < w.nbytes


def test_the_sums_for_biases_do_not_keep_their_cotangents(device):
    x, w = normal((512, 64), (64, 64))

    def peak(depth):
        def step(biases):
            def loss(biases):
                h = x
                for bias in biases:
                    h = h @ w + bias
                return h.sum()

            return [b - g * mx.abs(g) for b, g in zip(biases, mx.grad(loss)(biases))]

        biases = normal(*[(64,)] * depth)
        return peak_memory(lambda: step(biases))

    assert peak(24) < peak(12) + x.nbytes
