"""What every back end must get right, run on each rank of a job. It prints "passed" and its rank.

It needs nothing but unipool, since it also runs in an emulated machine. Every rank can make every rank's
input, of small whole numbers, so each result has an exact local counterpart.
"""

import os
import sys

import unipool.core as mx

d = mx.distributed
world = d.init(strict=True, backend=sys.argv[1])
RANK, SIZE = world.rank(), world.size()
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE
ONLY_NEIGHBOURS = "MLX_JACCL_RING" in os.environ
# Beyond every size at which an algorithm changes.
LARGE = int(os.environ.get("LARGE", 1_500_007))
DTYPES = [getattr(mx, f"{kind}{bits}") for kind in ("uint", "int") for bits in (8, 16, 32, 64)]
DTYPES += [mx.bool_, mx.float16, mx.bfloat16, mx.float32, mx.float64, mx.complex64]
NAN = float("nan")


def equal(got, want):
    want = want if isinstance(want, mx.array) else mx.array(want, got.dtype)
    assert (got.shape, got.dtype) == (want.shape, want.dtype), (got.shape, got.dtype, want.shape, want.dtype)
    assert mx.array_equal(got, want, equal_nan=True).item(), (RANK, got, want)


def raises(kind, words, function, *arguments):
    try:
        function(*arguments)
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"{function} did not raise")


def of(rank, count, dtype=mx.float32):
    """The input of `rank`."""
    numbers = (mx.arange(count) * (2 * rank + 3) + rank) % 29
    if dtype == mx.complex64:
        return numbers % 3 + 1j * numbers
    return numbers % 3 == 0 if dtype == mx.bool_ else numbers.astype(dtype)


def compare(count, dtype, group=world, members=range(SIZE)):
    own, everyone = of(RANK, count, dtype), mx.stack([of(rank, count, dtype) for rank in members])
    total, share = everyone.sum(0).astype(dtype), count // len(members)
    equal(d.all_sum(own, group=group), total)
    equal(d.all_max(own, group=group), everyone.max(0))
    equal(d.all_min(own, group=group), everyone.min(0))
    equal(d.all_gather(own, group=group), everyone.flatten())
    start = group.rank() * share
    equal(d.sum_scatter(own[: share * len(members)], group=group), total[start : start + share])


def shift(x):
    """What the previous rank has for `x`. Rank 0 starts, so that no send needs a buffer."""
    if RANK == 0:
        sent, received = d.send(x, NEXT), d.recv_like(x, PREVIOUS)
    else:
        received, sent = d.recv_like(x, PREVIOUS), d.send(x, NEXT)
    mx.eval(sent, received)
    equal(sent, x)
    return received


def check_the_group():
    assert SIZE == int(sys.argv[2]) and d.is_available(sys.argv[1])
    assert (d.init().rank(), d.init().size()) == (RANK, SIZE)
    equal(d.all_gather(RANK), list(range(SIZE)))
    equal(d.all_sum(b"ab" if RANK == 0 else mx.zeros(2, mx.uint8)), list(b"ab"))


def check_every_dtype():
    for dtype in DTYPES:
        compare(37, dtype)
        equal(shift(of(RANK, 37, dtype)), of(PREVIOUS, 37, dtype))


def check_every_size():
    for count in (0, 1, SIZE, 4099, 40_001, LARGE):
        compare(count, mx.float32)
        equal(shift(of(RANK, count)), of(PREVIOUS, count))
    for dtype in (mx.int8, mx.bfloat16, mx.float64, mx.complex64):
        compare(LARGE // 10, dtype)


def check_shapes_and_layouts():
    matrix = lambda rank: of(rank, 12 * SIZE).reshape(2 * SIZE, 6)
    views = [lambda m: m.T, lambda m: m[1:, ::-2], lambda m: m[2:], lambda m: mx.broadcast_to(m[0], (3, 6))]
    for view in views:
        everyone = [view(matrix(rank)) for rank in range(SIZE)]
        equal(d.all_sum(everyone[RANK]), sum(everyone))
        equal(d.all_gather(everyone[RANK]), mx.concatenate(everyone))
        equal(shift(everyone[RANK]), everyone[PREVIOUS])
    equal(d.sum_scatter(matrix(RANK)), sum(map(matrix, range(SIZE)))[2 * RANK : 2 * RANK + 2])
    equal(d.all_sum(mx.array(1.5)), 1.5 * SIZE)


def check_edges_of_arithmetic():
    for dtype in (mx.float32, mx.float16):
        x = mx.array([NAN if RANK == 0 else 1, NAN if RANK == SIZE - 1 else 1, RANK], dtype)
        equal(d.all_max(x), [NAN, NAN, SIZE - 1])
        equal(d.all_min(x), [NAN, NAN, 0])
    equal(d.all_sum(mx.array([2**60 + 1])), mx.array([SIZE * (2**60 + 1)]))
    equal(d.all_sum(mx.array([200], mx.uint8)), [200 * SIZE % 256])
    for count in (1000, 100_000):
        total = d.all_sum(mx.random.normal((count,), key=mx.random.key(RANK)))
        equal(d.all_gather(total[None]), mx.stack([total] * SIZE))


def check_bad_arguments():
    raises(ValueError, "first axis", d.sum_scatter, mx.ones(SIZE + 1))
    raises(ValueError, "first axis", d.sum_scatter, mx.array(1))
    raises(ValueError, "itself", d.send, mx.ones(1), RANK)
    raises(ValueError, f"rank {SIZE}", d.recv, (1,), mx.int8, SIZE)
    raises(ValueError, "rank -1", d.recv_like, mx.ones(1), -1)
    raises(ValueError, "among processes", mx.export_function, "never-written", d.all_sum, mx.ones(1))


def check_laziness_and_order():
    if RANK == 0:
        d.all_sum(mx.ones(5))
    results = [d.all_sum(mx.array(scale)) for scale in (1, 10)]
    results.append(mx.compile(lambda x: d.all_sum(x))(mx.array(100)))
    results.append(d.all_sum(mx.array(1000)))
    mx.eval(results[:: 1 if RANK % 2 else -1])
    equal(mx.stack(results), [SIZE, 10 * SIZE, 100 * SIZE, 1000 * SIZE])


def check_streams():
    streams = [mx.new_stream(mx.cpu), mx.new_stream(mx.default_device()), mx.cpu]
    results = []
    for step in range(12):
        results.append(d.all_sum(of(step, 50_000) * 2, stream=streams[step * (RANK + 1) % 3]) + 1)
        mx.async_eval(results[-1])
    for step, result in enumerate(results):
        equal(result, of(step, 50_000) * 2 * SIZE + 1)


def check_compiled_functions_communicate_at_every_call():
    # Equal collectives on one rank, and a constant on another, must still meet their counterparts.
    @mx.compile
    def twice(x):
        first = x if RANK == 0 else mx.zeros(())
        return d.all_sum(first) + 10 * d.all_sum(first if RANK == 0 else mx.ones(()))

    receive = mx.compile(lambda: d.recv((), mx.float32, 0))
    nested = mx.compile(lambda x: x + receive())
    for value in (1.0, 2.0, 3.0):
        equal(twice(mx.array(value)), 11 * value + 10 * (SIZE - 1))
        if RANK == 0:
            mx.eval(d.send(mx.array(value), 1), d.send(mx.array(-value), 1))
        elif RANK == 1:
            equal(receive(), value)
            equal(nested(mx.array(5.0)), 5 - value)


def check_gradients():
    x, weights = of(RANK, 2 * SIZE), mx.arange(2.0 * SIZE * SIZE)
    slope = lambda f, w: mx.grad(lambda x: (f(x) * w).sum())(x)
    equal(slope(d.all_sum, weights[: x.size]), weights[: x.size])
    equal(slope(d.all_gather, weights), weights[RANK * x.size : (RANK + 1) * x.size])
    equal(slope(d.sum_scatter, weights[2 * RANK : 2 * RANK + 2]), weights[: x.size])
    # The last rank has the first maximum alone; the first two tie for the second.
    peaks = mx.array([float(RANK), float(RANK < 2)])
    shares = [float(RANK == SIZE - 1), 0.5 * (RANK < 2)]
    equal(mx.grad(lambda x: d.all_max(x).sum())(peaks), shares)
    equal(mx.grad(lambda x: -d.all_min(-x).sum())(peaks), shares)
    equal(mx.jvp(d.all_max, [peaks], [mx.full(2, RANK + 1.0)])[1][0], [SIZE, 1.5])
    for op in (d.all_sum, d.all_gather, d.sum_scatter):
        equal(mx.jvp(op, [x], [x + 1])[1][0], op(x + 1))


def check_gradients_flow_back_through_a_pipeline():
    def stage(scale):
        x = scale * (3.0 if RANK == 0 else d.recv_like(scale, PREVIOUS))
        # Evaluating here must not make the backward pass receive a second time.
        mx.eval(x)
        return x if RANK == SIZE - 1 else 0 * d.send(x, NEXT)

    equal(mx.grad(stage)(mx.array(2.0)), 3.0 * 2 ** (SIZE - 1))


def check_vmap():
    batch = of(RANK, 6 * SIZE).reshape(3, SIZE, 2)
    for op in (d.all_sum, d.all_max, d.all_gather, d.sum_scatter):
        equal(mx.vmap(op)(batch), mx.stack([op(member) for member in batch]))
    equal(mx.vmap(d.all_gather)(batch[:, 0, 0]), mx.stack([d.all_gather(x) for x in batch[:, 0, 0]]))


def check_split():
    pairs = world.split(RANK // 2)
    members = [rank for rank in range(SIZE) if rank // 2 == RANK // 2]
    assert (pairs.rank(), pairs.size()) == (RANK % 2, len(members))
    compare(40_001, mx.float32, pairs, members)
    backwards = world.split(0, SIZE - RANK)
    assert backwards.rank() == SIZE - 1 - RANK
    compare(40_001, mx.float32, backwards, range(SIZE)[::-1])
    if backwards.rank() == 0:
        mx.eval(d.send(mx.array(7), 1, group=backwards))
    elif backwards.rank() == 1:
        equal(d.recv((), mx.int32, 0, group=backwards), 7)
    assert pairs.split(RANK).size() == 1
    if not ONLY_NEIGHBOURS:
        compare(40_001, mx.int32, world.split(RANK % 2), range(RANK % 2, SIZE, 2))


def check_any_two_ranks_can_talk():
    for sender in range(SIZE * (not ONLY_NEIGHBOURS)):
        if RANK == sender:
            mx.eval([d.send(of(peer, 9) + sender, peer) for peer in range(SIZE) if peer != RANK])
        else:
            equal(d.recv((9,), mx.float32, sender), of(RANK, 9) + sender)


def check_operands_are_not_copied():
    import unipool

    x = of(RANK, 100_000 * SIZE)
    mx.eval(x)
    unipool.pool.reset_stats()
    mx.eval(d.all_sum(x), d.all_gather(x), d.sum_scatter(x))
    stats = unipool.pool.stats()
    assert stats["kernels"] == 0, stats
    # Only NCCL reads a discrete GPU's memory.
    assert stats["copied_bytes"] <= x.nbytes * (mx.cuda.is_available() and sys.argv[1] != "nccl"), stats


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
print("passed", RANK)
