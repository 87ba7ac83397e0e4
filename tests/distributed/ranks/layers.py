"""Sharded layers against whole ones, on each rank of a job. It imports `mlx`, as users' programs do."""

import copy

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.layers.distributed import shard_inplace, shard_linear
from mlx.utils import tree_flatten

import unipool

assert mx is unipool.core
world = mx.distributed.init(strict=True)
RANK, SIZE = world.rank(), world.size()
WIDE = 128 * SIZE
mx.random.seed(0)


def close(got, want):
    for (name, a), (_, b) in zip(tree_flatten([got]), tree_flatten([want]), strict=True):
        assert a.shape == b.shape and mx.allclose(a, b, rtol=1e-4, atol=1e-5).item(), (RANK, name, a, b)


def mine(array, axis=0):
    return mx.split(array, SIZE, axis)[RANK]


def network(first, second):
    return nn.Sequential(first, nn.GELU(), second)


def gradients(model, x):
    return nn.value_and_grad(model, lambda x: mx.square(model(x)).mean())(x)[1]


def check_tensor_parallel_layers():
    x = mx.random.normal((5, 64))
    for kind in (nn.Linear, nn.QuantizedLinear):
        up, down = kind(64, WIDE), kind(WIDE, 32)
        down.bias = mx.random.normal((32,))
        whole, parts = (
            network(up, down),
            network(shard_linear(up, "all-to-sharded"), shard_linear(down, "sharded-to-all")),
        )
        close(parts(x), whole(x))
        close(copy.deepcopy(parts)(x), whole(x))
        close(mx.grad(lambda x, m=parts: m(x).sum())(x), mx.grad(lambda x, m=whole: m(x).sum())(x))
        if kind is nn.Linear:
            got, (first, _, second) = gradients(parts, x)["layers"], gradients(whole, x)["layers"]
            close(got[0], {"weight": mine(first["weight"]), "bias": mine(first["bias"])})
            close(got[2], {"weight": mine(second["weight"], 1), "bias": second["bias"]})


def check_fused_matrices_are_divided_by_segment():
    x, fused = mx.random.normal((5, 64)), nn.Linear(64, 3 * WIDE)
    want = mx.concatenate([mine(part, 1) for part in mx.split(fused(x), 3, 1)], 1)
    close(shard_linear(fused, "all-to-sharded", segments=3)(x), want)
    shard_inplace(fused, "all-to-sharded", segments=[1 / 3, 2 / 3])
    close(fused(x), want)


def check_new_layers_that_give_all_ranks_one_result():
    # Ranks that draw different numbers must still add the same bias.
    mx.random.seed(RANK)
    for kind in (nn.ShardedToAllLinear, nn.QuantizedShardedToAllLinear):
        y = kind(WIDE, 8)(mx.random.normal((1, WIDE // SIZE)))
        close(mx.distributed.all_gather(y), mx.concatenate([y] * SIZE))
    mx.random.seed(0)


def check_average_gradients():
    x, model = mx.random.normal((4 * SIZE, 64)), network(nn.Linear(64, 16), nn.Linear(16, 8))
    for options in (
        {},
        {"all_reduce_size": 0},
        {"all_reduce_size": 100, "communication_stream": mx.new_stream(mx.cpu)},
    ):
        close(nn.average_gradients(gradients(model, mine(x)), **options), gradients(model, x))
    assert nn.average_gradients(mx.full(1, 2**15, mx.float16)).item() == 2**15
    mixed = nn.average_gradients([mx.full(2, 2.0 * RANK, dtype) for dtype in (mx.float16, mx.float32)])
    assert [(part.dtype, part.tolist()) for part in mixed] == [
        (mx.float16, [SIZE - 1] * 2),
        (mx.float32, [SIZE - 1] * 2),
    ]


def check_fully_shard():
    x, whole = (
        mx.random.normal((4 * SIZE, 64)),
        network(nn.Linear(64, 4 * SIZE), nn.Linear(4 * SIZE, 2 * SIZE)),
    )
    parts = copy.deepcopy(whole)
    parts.layers[0] = nn.fully_shard(parts.layers[0])
    parts = nn.fully_shard(parts)
    leaves = lambda tree: [leaf for _, leaf in tree_flatten(tree)]
    close(leaves(parts.parameters()), [mine(leaf) for leaf in leaves(whole.parameters())])
    close(parts(x), whole(x))
    got, want = gradients(parts, mine(x)), leaves(gradients(whole, x))
    close(leaves(got), [mine(leaf) for leaf in want])
    close(nn.utils.clip_grad_norm_sharded(got, 1.0)[1], mx.sqrt(sum(mx.square(leaf).sum() for leaf in want)))


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
print("passed", RANK)
