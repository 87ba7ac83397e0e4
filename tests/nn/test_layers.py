"""Layers, losses and initialisers against real MLX: the same seed gives the same weights and results."""

import re

import numpy as np
import pytest

import unipool.core as mx
import unipool.nn as nn
from support import same
from unipool.utils import tree_flatten

ACTIVATIONS = """CELU(.7) ELU(.7) GELU() GELU('tanh') GELU('fast') GLU() SELU() HardShrink() Hardswish()
HardTanh() LeakyReLU(.2) LogSigmoid() LogSoftmax() Mish() PReLU(4) ReLU() ReLU2() ReLU6() Sigmoid() SiLU()
Softmax() Softmin() Softplus() Softshrink() Softsign() Step(.1) Tanh() Identity(1,a=2)""".split()

# A layer, and its inputs: the shapes of random arrays, or expressions.
LAYERS = [
    *[(layer, [(3, 4)]) for layer in ACTIVATIONS],
    ("Linear(4, 3)", [(2, 5, 4)]),
    ("Linear(4, 3, bias=False)", [(4,)]),
    ("Bilinear(4, 5, 3)", [(2, 6, 4), (2, 6, 5)]),
    ("Embedding(5, 4)", ["mx.array([[0, 4, 4]])"]),
    ("Sequential(nn.Linear(4, 3), mx.exp, nn.Linear(3, 2))", [(2, 4)]),
    ("Conv1d(4, 6, 3, 2, 1, 2, groups=2)", [(2, 9, 4)]),
    ("Conv2d(4, 6, (3, 2), 2, (1, 0), groups=2)", [(2, 6, 5, 4)]),
    ("Conv3d(2, 3, 2, dilation=2, bias=False)", [(1, 4, 4, 4, 2)]),
    ("ConvTranspose1d(4, 6, 3, 2, 1, output_padding=1)", [(2, 5, 4)]),
    ("ConvTranspose2d(2, 3, 2, (2, 1))", [(2, 3, 3, 2)]),
    ("ConvTranspose3d(2, 3, 2)", [(1, 2, 2, 2, 2)]),
    ("Dropout(.3)", [(4, 5)]),
    ("Dropout(.3).eval()", [(4, 5)]),
    ("Dropout2d(.5)", [(2, 3, 3, 6)]),
    ("Dropout3d(.5)", [(2, 2, 2, 6)]),
    ("LayerNorm(4)", [(3, 4)]),
    ("LayerNorm(4, bias=False)", [(3, 4)]),
    ("RMSNorm(4, .1)", [(3, 4)]),
    ("InstanceNorm(4, affine=True)", [(2, 3, 3, 4)]),
    ("GroupNorm(2, 6)", [(2, 3, 6)]),
    ("GroupNorm(2, 6, pytorch_compatible=True)", [(2, 3, 2, 6)]),
    ("BatchNorm(4)", [(3, 2, 4)]),
    ("BatchNorm(4).eval()", [(3, 4)]),
    ("BatchNorm(4, affine=False, track_running_stats=False).eval()", [(3, 4)]),
    ("MaxPool1d(3, 2, 1)", [(2, 8, 3)]),
    ("MaxPool2d(2)", [(2, 5, 4, 3)]),
    ("MaxPool3d((2, 1, 2), 1)", [(1, 3, 3, 3, 2)]),
    ("AvgPool1d(2, padding=1)", [(2, 5, 3)]),
    ("AvgPool2d((3, 2), (1, 2), (1, 0))", [(2, 5, 4, 3)]),
    ("AvgPool3d(2)", [(1, 4, 4, 5, 2)]),
    ("RoPE(4, True, 100, .5)", [(2, 3, 6), "2"]),
    ("RoPE(8, partial_rotary_factor=.5)", [(2, 3, 8)]),
    ("RoPE(8, True, partial_rotary_factor=.7)", [(2, 3, 8)]),
    ("RoPE(4, freqs=mx.array([1., 3]))", [(2, 3, 4)]),
    ("SinusoidalPositionalEncoding(6)", [(2, 3)]),
    ("SinusoidalPositionalEncoding(4, .1, 2, 3., True, True)", [(3,)]),
    ("ALiBi()", [(2, 6, 3, 5), "2", (3, 5)]),
    ("RNN(4, 3, nonlinearity=lambda x: x / 2)", [(2, 5, 4), (2, 3)]),
    ("GRU(4, 3)", [(2, 5, 4)]),
    ("GRU(4, 3, False)", [(5, 4), (3,)]),
    ("LSTM(4, 3)", [(2, 5, 4)]),
    ("LSTM(4, 3, False)", [(5, 4), (3,), (3,)]),
    ("MultiHeadAttention(8, 2, 3, 4, 5, 8, 6, True)", [(2, 3, 3), (2, 4, 4), (2, 4, 5), (3, 4)]),
    *[
        (f"Transformer(8, 2, 1, 1, 6, .2, {option})", [(2, 4, 8), (2, 3, 8), "None", "'causal'", (3, 4)])
        for option in ("norm_first=True", "norm_first=False")
    ],
    ("TransformerEncoder(2, 8, 2, checkpoint=True)", [(1, 3, 8), "None"]),
    *[
        (f"Upsample({factor}, {options})", [(2, 5, 7, 2)])
        for factor in (2, (1.3, 0.7), 0.4)
        for options in (
            "'nearest'",
            "'linear'",
            "'cubic', True",
            "'linear', False, True",
            "'cubic', False, True",
        )
    ],
    ("QuantizedLinear(64, 3)", [(2, 64)]),
    ("Linear(64, 3).to_quantized(32, 8)", [(2, 64)]),
    ("Embedding(5, 64).to_quantized(mode='mxfp4')", ["mx.array([0, 4])"]),
    ("layers.distributed.shard_linear(nn.Linear(4, 6), 'all-to-sharded', segments=3)", [(2, 4)]),
    ("layers.distributed.shard_linear(nn.QuantizedLinear(64, 6), 'sharded-to-all')", [(2, 64)]),
    ("FullyShardedModule(nn.Linear(4, 2))", [(2, 4)]),
]

CLASSES, SIGNS = "mx.array([0, 2, 1])", "mx.array([1, -1, 1])"
FUNCTIONS = [
    ("losses.cross_entropy", [(3, 4), CLASSES], {}),
    ("losses.cross_entropy", [(4, 3), CLASSES, (3,)], dict(axis=0, label_smoothing=0.2, reduction="sum")),
    ("losses.cross_entropy", [(2, 4), "mx.full((2, 4), .25)"], dict(reduction="mean")),
    ("losses.binary_cross_entropy", [(3,), "mx.array([0, 1, 1])", (3,)], {}),
    ("losses.binary_cross_entropy", ["mx.array([0, .3, 1])", "mx.array([1, 1, 0])"], dict(with_logits=False)),
    ("losses.nll_loss", [(3, 4), CLASSES], {}),
    ("losses.gaussian_nll_loss", [(3,), (3,), (3,)], dict(full=True, eps=0.1)),
    ("losses.triplet_loss", [(3, 4)] * 3, dict(p=3, margin=2.0)),
    ("losses.margin_ranking_loss", [(3,), (3,), SIGNS], dict(margin=0.5)),
    ("losses.hinge_loss", [(3,), SIGNS], {}),
    ("losses.smooth_l1_loss", [(9,), (9,)], dict(beta=1.5)),
    ("losses.huber_loss", [(9,), (9,)], dict(delta=1.5)),
    *[
        (f"losses.{name}_loss", [(3, 4)] * 2, {})
        for name in ("l1", "mse", "kl_div", "log_cosh", "cosine_similarity")
    ],
    ("init.constant(3, mx.float16)", [(2, 3)], {}),
    ("init.normal(1, 2)", [(2, 3)], {}),
    ("init.uniform(1, 2)", [(2, 3)], {}),
    ("init.identity()", [(3, 3)], {}),
    ("init.glorot_normal()", [(2, 3, 4)], dict(gain=2)),
    ("init.glorot_uniform()", [(2, 3)], {}),
    ("init.he_normal()", [(2, 3, 4)], dict(mode="fan_out")),
    ("init.he_uniform()", [(2, 3, 4)], dict(gain=2)),
    ("MultiHeadAttention.create_additive_causal_mask", ["3", "mx.float16"], {}),
]


def build(core, package, expression, inputs):
    core.random.seed(1)
    names = {"mx": core, "nn": package}
    generator = np.random.default_rng(0)
    made = [eval(x, names) if isinstance(x, str) else core.array(generator.normal(size=x)) for x in inputs]
    return eval(f"nn.{expression}", names), made


def assert_trees_agree(ours, theirs):
    ours, theirs = dict(tree_flatten(ours)), dict(tree_flatten(theirs))
    assert ours.keys() == theirs.keys()
    for path, value in ours.items():
        assert str(value.dtype) == str(theirs[path].dtype), path
        same(value, theirs[path], rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(("expression", "inputs"), LAYERS, ids=[layer for layer, _ in LAYERS])
def test_layer(mlx, expression, inputs):
    def run(core, package):
        layer, arguments = build(core, package, expression, inputs)
        results = {"output": layer(*arguments), "parameters": layer.parameters()}
        if tree_flatten(layer.trainable_parameters()):
            loss = lambda: sum(core.sin(y).sum() for _, y in tree_flatten(layer(*arguments)))
            results["gradients"] = package.value_and_grad(layer, loss)()
        return re.sub("<function.*>", "", repr(layer)), results

    (our_text, ours), (their_text, theirs) = run(mx, nn), run(mlx.core, mlx.nn)
    assert our_text == their_text
    assert_trees_agree(ours, theirs)


@pytest.mark.parametrize(("expression", "inputs", "options"), FUNCTIONS, ids=[case[0] for case in FUNCTIONS])
def test_function(mlx, expression, inputs, options):
    def run(core, package):
        function, arguments = build(core, package, expression, inputs)
        return function(*arguments, **options)

    assert_trees_agree(run(mx, nn), run(mlx.core, mlx.nn))


def test_a_checkpointed_module_can_be_used_twice():
    layer, x = nn.Linear(3, 3), mx.ones(3)
    slopes = lambda f: nn.value_and_grad(layer, lambda: (f(f(x)) * layer(x)).sum())()
    assert_trees_agree(slopes(nn.utils.checkpoint(layer)), slopes(layer))


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)])
def test_orthogonal_and_sparse_initializers(shape):
    q = nn.init.orthogonal(2.0)(mx.zeros(shape))
    same(q @ q.T if shape[0] < shape[1] else q.T @ q, 4 * np.eye(3), atol=1e-5)
    zeros = (nn.init.sparse(0.5)(mx.zeros(shape)) == 0).sum(axis=1)
    same(zeros, [(shape[1] + 1) // 2] * shape[0])


@pytest.mark.parametrize("activation", [nn.elu, nn.celu, nn.selu, nn.softplus, nn.mish, nn.silu, nn.gelu])
def test_gradients_stay_finite_for_large_inputs(activation):
    assert mx.isfinite(mx.grad(lambda x: activation(x).sum())(mx.array([-200.0, 0, 200]))).all()


@pytest.mark.parametrize(
    "expression",
    """Dropout(1) Dropout2d()(mx.ones((2,2))) GELU('x') GroupNorm(3,4) LayerNorm(4,0)
    BatchNorm(1)(mx.ones((1,1))) RNN(1,1,nonlinearity=3)
    InstanceNorm(2)(mx.ones((2,2))) Conv1d(3,4,1,groups=2) MaxPool2d((1,2,3)) MaxPool1d(0)
    MultiHeadAttention(5,2) RoPE(8,freqs=mx.ones(1)) SinusoidalPositionalEncoding(5) Upsample(2,'x')
    Upsample((2,2))(mx.ones((2,2,2))) losses.mse_loss(mx.ones(2),mx.ones(1)) init.identity()(mx.ones((2,3)))
    losses.cross_entropy(mx.ones((2,3)),mx.array([1])) losses.l1_loss(mx.ones(1),mx.ones(1),'x')""".split(),
)
def test_bad_arguments(expression):
    with pytest.raises(ValueError):
        eval(f"nn.{expression}")
