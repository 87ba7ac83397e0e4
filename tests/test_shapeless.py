"""A shapeless trace gives what the function gives, whatever shapes it was first called with."""

import numpy as np
import pytest

import unipool.core as mx
from support import same
from table import ROWS
from table.rows import INDICES, INPUTS, evaluate, expressions, lines, values
from unipool import nn

# What the table leaves to other tests.
MORE = lines("""
    fast.rms_norm(x, v, 1e-5), fast.layer_norm(x, None, v, 1e-5)
    fast.cross_entropy(a, (c[:, 0] > 0).astype(int32))
    fast.rope(x, 4, traditional=False, base=100.0, scale=1.0, offset=1)
    fast.rope(x[None], 2, traditional=True, base=9.0, scale=1.0, offset=array(2))
    fast.scaled_dot_product_attention(x[None], x[None], x[None], scale=1.0, mask="causal")
    fft.fft(a), fft.rfft(a), fft.irfft(a), fft.fft2(x), fft.ifftn(x), fft.fftshift(a), fft.ifftshift(v)
    fft.fft(a, 4)
    linalg.norm(a), linalg.norm(a, 1), linalg.norm(a, 2), linalg.norm(a, "nuc"), linalg.norm(v, 3)
    linalg.norm(x, axis=1)
    linalg.inv(q), linalg.pinv(a), linalg.solve(q, v), linalg.det(q), linalg.slogdet(q), linalg.qr(a)
    linalg.lu(a)
    linalg.svd(a), linalg.eigh(q), linalg.cross(a.T, b.T), linalg.tri_inv(q), linalg.lu_factor(q)
    linalg.lstsq(a, c)
    linalg.solve_triangular(q, v), linalg.cholesky_inv(q), linalg.cholesky(q @ q.T), linalg.eigvalsh(q)
    random.categorical(a, key=random.key(0)), random.categorical(a, num_samples=2, key=random.key(0))
    random.permutation(a, key=random.key(0)), random.bernoulli(u, key=random.key(0))
    array_equal(a, b), array_equal(a, a), array_equal(a, c), allclose(a, c), unique(a, size=3)
    hadamard_transform(a)
    conv1d(x, x[:, :2]), conv1d(x, ones((2, 2, 4)), 2, 1), conv_transpose1d(x, ones((2, 3, 4)), 2, 1)
    convolve(w, v)
    conv_general(x, ones((2, 1, 4)), padding=-1), conv_general(x, ones((2, 2, 4)), 2, 3, input_dilation=2)
    conv_transpose1d(x, x), conv_transpose1d(x, ones((2, 1, 4)), 3, 1), addmm(v, a, q), addmm(c, a, q)
    quantize(tiles), dequantize(*quantize(tiles)), quantized_matmul(tiles, *quantize(tiles[0]))
    grad(lambda e: e.mean())(a), grad(lambda e: e.max())(a), grad(lambda e: (e * e.sum(0)).sum())(a)
    grad(prod)(a)
    vjp(add, [a, b], [a])[1], vjp(multiply, [a, c], [a])[1], jvp(add, [a, c], [a, c])[1], vmap(add)(a, c)
    vmap(sum)(x)
    vjp(conv1d, [x, x], [conv1d(x, x)])[1], grad(lambda e: (e @ e.T).sum())(a), vjp(sort, [a], [a])[1]
""")
# Each changes some lengths, of all arrays or of the first alone.
CHANGES = [
    ({3: 5}, None),
    ({4: 6, 64: 128}, None),
    ({3: 1, 2: 3}, None),
    ({4: 1, 7: 3}, None),
    ({3: 1}, 1),
    ({1: 4}, None),
]


def inputs(names, dtype, lengths=None, count=None):
    arrays = []
    for place, name in enumerate(names):
        known = values(name, dtype) if name in INPUTS else INDICES[name]
        changes = lengths if lengths and (count is None or place < count) else {}
        resized = np.resize(known, [changes.get(length, length) for length in known.shape])
        arrays.append(mx.array(resized, getattr(mx, dtype) if name in INPUTS else None))
    return arrays


def outcome(function, arrays):
    try:
        results = function(*arrays)
        mx.eval(results)
        return results
    except (ValueError, IndexError, RuntimeError):
        return None


def through_compile(function, first, then):
    compiled = mx.compile(lambda *arrays: function(*arrays), shapeless=True)
    compiled(*first)
    return zip(compiled(*then), function(*then), strict=True)


@pytest.fixture
def through_a_file(tmp_path):
    """Like `through_compile`, but with no results if the imported function refuses the shapes."""

    def call(function, first, then):
        arrays = lambda *given: [result for result in function(*given) if isinstance(result, mx.array)]
        mx.export_function(path := str(tmp_path / "f"), arrays, *first, shapeless=True)
        try:
            return zip(mx.import_function(path)(*then), arrays(*then), strict=True)
        except ValueError as refusal:
            assert "No trace takes" in str(refusal)
            return []

    return call


def check(code, names, dtype, call=through_compile):
    """The number of comparisons that it made."""
    function = lambda *arrays: evaluate(code, mx, dtype, zip(names, arrays))
    usual, compared = inputs(names, dtype), 0
    if outcome(mx.compile(function), usual) is None:
        return 0
    for changed in (inputs(names, dtype, *change) for change in CHANGES):
        if [each.shape for each in changed] == [each.shape for each in usual]:
            continue
        if outcome(function, changed) is None:
            continue
        for first, then in [(usual, changed), (changed, usual)]:
            for got, want in call(function, first, then):
                if isinstance(got, mx.array):
                    shapes = [each.shape for each in first], [each.shape for each in then]
                    assert (got.dtype, got.shape) == (want.dtype, want.shape), (code, *shapes)
                    assert mx.allclose(got, want, 1e-4, 1e-5, equal_nan=True).item(), (code, *shapes)
                    compared += 1
    return compared


@pytest.mark.parametrize("exported, least", [(False, 2000), (True, 1000)])
def test_every_row_of_the_table(exported, least, through_a_file):
    compared, call = 0, through_a_file if exported else through_compile
    for row in ROWS:
        dtype = "float32" if "float32" in row.dtypes else row.dtypes[0]
        # A number that Python reads from a shape stays as it was.
        members = [
            member
            for member in expressions(row.code)
            if not {"shape", "len"} & set(member[0].replace(".", " ").replace("(", " ").split())
        ]
        compared += sum(check(code, names, dtype, call) for code, names in members)
    assert compared > least


@pytest.mark.parametrize("line", MORE)
def test_other_operations(line, through_a_file):
    for code, names in expressions(line):
        assert check(code, names, "float32") > 0, code
        check(code, names, "float32", through_a_file)


# What an export stores whole.
DEFERRED = lines("""
    argmax(a), argmin(a, 1, True), array_equal(a, b), array_equal(a, a), broadcast_arrays(a, v)
    zeros_like(a), ones_like(a, dtype=int8), full_like(a, v), hadamard_transform(tiles, 0.1)
    topk(a, 1), partition(a, 0).max(-1), argpartition(a, -1).sum(-1), slice_update(a, a, array([0]), [0])
    take_along_axis(a, argsort(a), 1), put_along_axis(a, argmax(a, 1, True), 0, 1)
    fast.cross_entropy(a, argmin(a, 1)), fast.rope(x, 2, traditional=False, base=9.0, scale=0.5, offset=0)
    fast.rope(x, 2, traditional=True, base=None, scale=1.0, offset=argmax(v), freqs=array([3.0]))
    fast.scaled_dot_product_attention(*[expand_dims(x, 0)] * 3, scale=0.3, mask="causal")
    fast.scaled_dot_product_attention(*[expand_dims(x, 0)] * 3, scale=0.3, mask=x @ x.swapaxes(1, 2) > 0)
    fast.scaled_dot_product_attention(*[expand_dims(x, 0)] * 3, scale=0.3, sinks=x.sum((1, 2)))
    quantize(tiles), dequantize(*quantize(tiles, mode="nvfp4"), mode="nvfp4", dtype=float32)
    quantized_matmul(tiles, *quantize(tiles.sum(0))), gather_mm(x, x.swapaxes(1, 2), None, array([1, 0]))
    gather_qmm(tiles, *quantize(tiles), array([0]), array([0, 0])), unflatten(tiles, -1, (2, -1))
""")


@pytest.mark.parametrize("line", DEFERRED)
def test_an_export_takes_other_shapes(line, through_a_file):
    for code, names in expressions(line):
        assert check(code, names, "float32", through_a_file) == check(code, names, "float32") > 0, code


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.rope = nn.Embedding(96, 64), nn.RMSNorm(64), nn.RoPE(32)
        self.projections = [nn.Linear(64, 64) for _ in range(3)]

    def __call__(self, tokens, offset, keys, values):
        x = self.embed(tokens)
        q, k, v = (mx.unflatten(each(self.norm(x)), -1, (2, 32)).swapaxes(1, 2) for each in self.projections)
        keys, values = mx.concatenate([keys, self.rope(k, offset)], 2), mx.concatenate([values, v], 2)
        mixed = mx.fast.scaled_dot_product_attention(
            self.rope(q, offset), keys, values, scale=0.2, mask="causal"
        )
        logits = self.embed.as_linear(x + nn.silu(mixed.swapaxes(1, 2).flatten(2)))
        return logits, nn.losses.cross_entropy(logits, tokens), keys, values


@pytest.mark.parametrize("quantized", [False, True])
def test_an_exported_decoder_takes_any_batch_prompt_and_cache(quantized, device, tmp_path):
    model = Decoder()
    if quantized:
        nn.quantize(model)

    def arguments(batch, length, cached):
        keys, values = mx.random.normal((2, batch, 2, cached, 32))
        return mx.random.randint(0, 96, (batch, length)), mx.array(cached), keys, values

    mx.export_function(path := str(tmp_path / "f"), model, *arguments(1, 1, 3), shapeless=True)
    imported = mx.import_function(path)
    for given in (arguments(1, 1, 4), arguments(3, 9, 1), arguments(2, 1, 70)):
        for got, want in zip(imported(*given), model(*given), strict=True):
            same(got, want, 1e-4, 1e-5)
        slopes = [mx.grad(lambda v, f=f, given=given: f(*given[:3], v)[1].sum()) for f in (imported, model)]
        same(*(slope(given[3]) for slope in slopes), 1e-4, 1e-5)


@pytest.mark.parametrize(
    "operation", [mx.argmax, lambda x: mx.conv1d(x, x).squeeze(), lambda x: x + mx.argmax(mx.array([0, 1]))]
)
def test_each_example_of_an_exporter_keeps_its_own_trace(operation, tmp_path):
    function, examples = lambda x: operation(x) + x.size, [mx.ones((1, 3, 1)), mx.ones((1, 5, 1))]
    with mx.exporter(path := str(tmp_path / "f"), function, shapeless=True) as trace:
        trace(examples[0]), trace(examples[1])
        with pytest.raises(RuntimeError, match="already"):
            trace(examples[1])
    for x in examples:
        same(mx.import_function(path)(x)[0], function(x))


@pytest.mark.parametrize(
    "function", [lambda x: x[:4].sum(), lambda x: mx.roll(x, 3), lambda x: mx.array_equal(x, mx.arange(3))]
)
@pytest.mark.parametrize("shapeless", [False, True])
def test_an_inner_trace_that_is_cached_still_binds_the_outer_one(function, shapeless):
    inner = mx.compile(function, shapeless=shapeless)
    inner(mx.arange(3))
    outer = mx.compile(lambda x: inner(x), shapeless=True)
    outer(mx.arange(3))
    same(outer(mx.arange(9)), function(mx.arange(9)))


def test_an_imported_function_of_fixed_shapes_binds_an_outer_trace(tmp_path):
    with mx.exporter(path := str(tmp_path / "f"), lambda x: x[:4].sum()) as trace:
        trace(mx.arange(3)), trace(mx.arange(9))
    imported = mx.import_function(path)
    imported(mx.arange(3))
    outer = mx.compile(lambda x: imported(x)[0], shapeless=True)
    assert [outer(mx.arange(length)).item() for length in (3, 9)] == [3, 6]


LAYERS = {
    "1d": (lambda: nn.Conv1d(4, 6, 5, stride=2, padding=1, dilation=2, groups=2), 1),
    "2d": (lambda: nn.Conv2d(4, 3, (3, 2), stride=(1, 3), padding=(2, 0)), 2),
    "3d": (lambda: nn.Conv3d(4, 2, 2), 3),
    "transposed": (lambda: nn.ConvTranspose2d(4, 3, 3, stride=2, padding=1, output_padding=1), 2),
    "net": (lambda: nn.Sequential(nn.Conv1d(4, 8, 3), nn.ReLU(), nn.LayerNorm(8), nn.Linear(8, 2)), 1),
}


@pytest.mark.parametrize("make, rank", LAYERS.values(), ids=LAYERS)
def test_convolutions_take_other_lengths(make, rank, tmp_path):
    layer, traces = make(), []
    mx.eval(layer.parameters())
    signal = lambda batch, length: mx.random.normal((batch, *range(length, length + rank), 4))
    mx.export_function(path := str(tmp_path / "f"), layer, signal(1, 12), shapeless=True)
    imported = mx.import_function(path)
    compiled = mx.compile(lambda x: traces.append(1) or layer(x), shapeless=True)
    for x in (signal(1, 12), signal(3, 7), signal(2, 13), signal(2, 14)):
        same(imported(x)[0], layer(x), 1e-5, 1e-6)
        same(compiled(x), layer(x), 1e-5, 1e-6)
    assert len(traces) == 1


def test_a_signal_that_is_too_short_for_an_exported_convolution_is_refused(tmp_path):
    mx.export_function(path := str(tmp_path / "f"), nn.Conv1d(1, 1, 5), mx.ones((1, 9, 1)), shapeless=True)
    with pytest.raises(ValueError, match="windows do not fit"):
        mx.import_function(path)(mx.ones((1, 4, 1)))


@pytest.mark.parametrize(
    "function",
    [lambda x: x.reshape(x.shape[0], -1), lambda x: nn.RoPE(2)(x, offset=x.shape[1])],
    ids=["reshape", "rope"],
)
@pytest.mark.parametrize("shapeless", [False, True])
def test_an_imported_function_says_why_it_is_not_shapeless(function, shapeless, tmp_path):
    mx.export_function(path := str(tmp_path / "f"), function, mx.ones((2, 2, 2)), shapeless=shapeless)
    with pytest.raises(ValueError, match="No trace takes") as refusal:
        mx.import_function(path)(mx.ones((3, 3, 2)))
    assert ("lengths built in" in str(refusal.value)) == shapeless
