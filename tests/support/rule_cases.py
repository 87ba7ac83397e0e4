"""Functions that between them use every differentiable primitive, with inputs at which they are smooth."""

import numpy as np

import unipool.core as mx

CASES = {}
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape)


def within(low, high, *shape):
    return rng.uniform(low, high, shape)


def case(name, function, *inputs):
    CASES[name] = function, [np.asarray(x, np.float64) for x in inputs]


def ints(values):
    return mx.array(values, mx.int32)


def assigned(target, index, value):
    target = target * 1
    target[index] = value
    return target


for name in "abs negative sign floor ceil round exp expm1 sin cos arctan sinh cosh tanh arcsinh".split():
    case(name, getattr(mx, name), normal(2, 3))
for name in "erf sigmoid square degrees".split():
    case(name, getattr(mx, name), normal(2, 3))
for name in "sqrt rsqrt log log2 log10 log1p arccosh reciprocal".split():
    case(name, getattr(mx, name), within(1.2, 3, 2, 3))
for name in "arcsin arccos arctanh erfinv tan".split():
    case(name, getattr(mx, name), within(-0.8, 0.8, 2, 3))
for name in "add subtract multiply divide remainder power maximum minimum arctan2 logaddexp".split():
    case(name, getattr(mx, name), within(0.5, 3, 2, 1, 3), within(0.5, 3, 4, 1))
case("power of zero", lambda x: x ** mx.arange(3).astype(x.dtype), [0.0, 0.0, 0.0])
case("zero to a power", lambda p: mx.zeros(2, p.dtype) ** p, [1.5, 2.0])
case("where", lambda a, b: mx.where(a > 0, a * b, b), normal(2, 3), normal(3))
case("truncating cast", lambda x: x.astype(mx.int32).astype(x.dtype) * x, [1.5, -2.5])
case("clip", lambda x: mx.clip(x, -0.5, 0.5), normal(2, 3))

for name in "sum prod max min mean var std logsumexp median".split():
    reduce = getattr(mx, name)
    case(name, lambda x, f=reduce: f(x), normal(2, 3))
    case(f"{name} of some axes", lambda x, f=reduce: f(x, axis=(0, 2)), normal(2, 3, 2))
    case(f"{name} keeping axes", lambda x, f=reduce: f(x, axis=1, keepdims=True), normal(2, 3, 2))
case("prod with zeros", lambda x: mx.prod(x, axis=1), [[2, 0, 3], [0, 0, 3], [1, 2, 3]])
case("max at a tie", lambda x: mx.max(x, axis=1), [[2, 2, 1], [0, 1, 3]])
case("min at a tie", lambda x: mx.min(x), [1, 1, 2])
case("var with ddof", lambda x: mx.var(x, axis=1, ddof=1), normal(2, 4))
case("softmax", lambda x: mx.softmax(x, axis=0), normal(3, 2))

for reverse in (False, True):
    for inclusive in (False, True):
        order = {"axis": 1, "reverse": reverse, "inclusive": inclusive}
        for name in "cumsum cumprod cummax cummin logcumsumexp".split():
            # An exclusive extreme starts at infinity, where differences mean nothing.
            scan = lambda x, name=name, order=order: mx.clip(getattr(mx, name)(x, **order), -99, 99)
            case(f"{name} {reverse=} {inclusive=}", scan, normal(2, 4))
        zeros = [[2, 0, 3, 4], [0, 2, 0, 3], [2, 3, 4, 0]]
        case(f"cumprod with zeros {reverse=} {inclusive=}", lambda x, o=order: mx.cumprod(x, **o), zeros)

case("sort", lambda x: mx.sort(x, axis=0), normal(4, 2))
case("partition", lambda x: mx.partition(x, 1, axis=1)[:, 1], normal(2, 5))
case("topk", lambda x: mx.sort(mx.topk(x, 2)), normal(2, 5))
case("argsort", lambda x: x * mx.argsort(x) + mx.argmax(x), normal(2, 3))
case("searchsorted", lambda x, v: v * mx.searchsorted(mx.sort(x), v), normal(5), normal(2, 2))

case("reshape", lambda x: x.T.reshape(2, 3).flatten()[None].squeeze(0), normal(2, 3))
case("transpose", lambda x: x.transpose(1, 2, 0), normal(2, 3, 4))
case("broadcast", lambda x: mx.broadcast_to(x, (2, 3, 4)), normal(3, 1))
case("slice", lambda x: x[::-1, 1::2], normal(3, 4))
case("overlapping strides", lambda x: mx.as_strided(x, (3, 3), (1, -1), 2), normal(2, 3))
case("diagonal", lambda x: mx.diagonal(x, 1) + mx.trace(x), normal(3, 4))
case("diag and triangles", lambda v, m: mx.diag(v, -1) + mx.tril(m) * mx.triu(m, -1), normal(2), normal(3, 3))
case("contiguous", lambda x: mx.contiguous(x.T), normal(2, 3))
case("depends", lambda a, b: mx.depends([a], [b])[0] * 2, normal(2), normal(3))
case("concatenate", lambda a, b: mx.concatenate([a, b, a], axis=1), normal(2, 1), normal(2, 3))
case("split", lambda x: mx.split(x, 2)[1], normal(4))
case("pad", lambda x, v: mx.pad(x, [(1, 0), (2, 1)], constant_values=v), normal(2, 2), 0.5)
case("pad by reflection", lambda x: mx.pad(x, 3, mode="reflect"), normal(3))
case("repeat, tile and roll", lambda x: mx.roll(mx.tile(mx.repeat(x, 2, 0), (1, 2)), 1), normal(2, 2))
case("slice assignment", lambda x, v: assigned(x, np.s_[1:, ::2], v), normal(3, 4), normal(2))
case("mask assignment", lambda x, v: assigned(x, mx.array([True, False, True]), v), normal(3), normal(2))
case("dynamic slice", lambda x: mx.slice(x, ints([1]), (1,), (2, 2)), normal(3, 4))
case("dynamic update", lambda x, v: mx.slice_update(x, v, ints([1, 2]), (0, 1)), normal(3, 4), normal(2, 2))

case("take", lambda x: mx.take(x, ints([[2, 0], [2, -1]]), axis=1), normal(2, 3))
case("separated indices", lambda x: x[ints([0, 1, 1]), :, ints([[2], [0]])], normal(2, 2, 3))
case("computed indices", lambda x, y: x[mx.argsort(y)], normal(3, 2), normal(3))
case("computed places", lambda x, y: x.at[mx.argsort(y)].add(y), normal(3), normal(3))
case("take_along_axis", lambda x: mx.take_along_axis(x, ints([[2, 2], [0, 1]]), 1), normal(2, 3))
case(
    "put_along_axis", lambda x, v: mx.put_along_axis(x, ints([[2, 2], [0, 1]]), v, 1), normal(2, 3), normal(2)
)
case("duplicate assignment", lambda x, v: assigned(x, ints([1, 1, 0, -2]), v), normal(3, 2), normal(4, 2))
for name in "add subtract multiply divide maximum minimum".split():
    update = lambda x, v, name=name: getattr(x.at[ints([1, 1, 0])], name)(v)
    case(f"at.{name}", update, normal(3, 2), normal(3, 2))
case(
    "at.multiply with zeros", lambda x, v: x.at[ints([0, 0, 1, 1, 2])].multiply(v), [2, 3, 0], [0, 4, 0, 0, 5]
)
case("at.maximum at ties", lambda x, v: x.at[ints([0, 1, 1])].maximum(v), [2, 1], [2, 3, 3])

case("matmul", mx.matmul, normal(2, 3), normal(3, 4))
case("matmul with a shared weight", mx.matmul, normal(2, 2, 3), normal(3, 4))
case("broadcast matmul", mx.matmul, normal(2, 1, 2, 3), normal(3, 3, 2))
case("vector products", lambda v, m: v @ m @ v, normal(3), normal(3, 3))
case("addmm", lambda c, a, b: mx.addmm(c, a, b, 2.0, 0.5), normal(4), normal(2, 3), normal(3, 4))
case("einsum", lambda a, b: mx.einsum("iij,jk->ki", a, b), normal(2, 2, 3), normal(3, 2))
case("kron", mx.kron, normal(2, 2), normal(3))
case("hadamard", mx.hadamard_transform, normal(2, 24))
case(
    "gather_mm",
    lambda a, b: mx.gather_mm(a, b, ints([1, 0, 1]), ints([2, -1, 0])),
    normal(2, 2, 3),
    normal(4, 3, 2),
)
case(
    "segmented_mm",
    lambda a, b: mx.segmented_mm(a, b, ints([[0, 3], [2, 5], [4, 4]])),
    normal(2, 5),
    normal(5, 3),
)
case("block_masked_mm", lambda a, b, m: mx.block_masked_mm(a, b, 32, m), normal(2, 3), normal(3, 2), [[0.5]])
