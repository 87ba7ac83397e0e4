"""Loops and branches in the graph, against the Python loops and branches that they stand for."""

import collections

import numpy as np
import pytest

import unipool.core as mx
from support import peak_memory, python, same
from unipool import pool
from unipool.utils import tree_flatten, tree_map


def unrolled_scan(f, carry, xs, length=None, reverse=False):
    count, ys = length or len(tree_flatten(xs)[0][1]), {}
    for step in reversed(range(count)) if reverse else range(count):
        carry, ys[step] = f(carry, tree_map(lambda x: x[step], xs))  # noqa: B023
    return carry, tree_map(lambda *each: mx.stack(each), *(ys[step] for step in range(count)))


def unrolled_while(cond, body, carry):
    while cond(carry):
        carry = body(carry)
    return carry


def unrolled_cond(pred, if_true, if_false, *operands):
    return (if_true if pred else if_false)(*operands)


def agree(got, want):
    got, want = dict(tree_flatten(got)), dict(tree_flatten(want))
    assert got.keys() == want.keys()
    for place, array in got.items():
        assert array.dtype == want[place].dtype
        same(array, want[place], 2e-4, 2e-5)


def normal(*shape):
    return mx.array(np.random.default_rng(shape).standard_normal(shape) / 2)


def recurrence(scan, reverse=False):
    """A carry with an integer, scanned trees, a captured weight, and an array that is only passed on."""

    def run(h, w, xs):
        def step(carry, x):
            h = mx.tanh(carry["h"] @ w + x[0]) * mx.cos(w.sum() + x[1])
            return {"n": carry["n"] + 1, "h": h}, (h * carry["n"], x[0])

        return scan(step, {"h": h, "n": mx.array(0)}, (xs, xs[:, 0]), reverse=reverse)

    return run


def total(function):
    return lambda *x: sum((leaf.astype(mx.float32) ** 2).mean() for _, leaf in tree_flatten(function(*x)))


def transforms_of(function, count):
    """The function under each transform, and under two."""
    scalar, every = total(function), tuple(range(count))
    leaves = lambda *x: [leaf.astype(mx.float32) for _, leaf in sorted(tree_flatten(function(*x)))]
    return {
        "plain": function,
        "jvp": lambda *x: mx.jvp(leaves, x, [each + 1 for each in x])[1],
        "grad": mx.value_and_grad(scalar, every),
        "grad of the last": mx.grad(scalar, count - 1),
        "grad of grad": mx.grad(total(mx.grad(scalar, every)), every),
        "jvp of grad": lambda *x: mx.jvp(mx.grad(scalar), x, x)[1],
        "checkpoint": mx.grad(mx.checkpoint(scalar), every),
    }


TRANSFORMS = list(transforms_of(abs, 1))


def looped_vmap(function, in_axes):
    def run(*x):
        member = lambda index: [each if axis is None else each[index] for each, axis in zip(x, in_axes)]
        return tree_map(lambda *each: mx.stack(each), *(function(*member(index)) for index in range(3)))

    return run


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("length, reverse", [(3, False), (71, True)])
def test_scan_under_transforms(name, length, reverse):
    operands = normal(4), normal(4, 4), normal(length, 4)
    got, want = (transforms_of(recurrence(scan, reverse), 3)[name] for scan in (mx.scan, unrolled_scan))
    agree(got(*operands), want(*operands))
    agree(mx.compile(got)(*operands), want(*operands))


@pytest.mark.parametrize("in_axes", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)], ids=str)
def test_scan_under_vmap(in_axes):
    shapes = [(4,), (4, 4), (5, 4)]
    operands = [normal(*(shape if axis is None else (3, *shape))) for shape, axis in zip(shapes, in_axes)]
    for name in ("plain", "grad"):
        got, want = (transforms_of(recurrence(scan), 3)[name] for scan in (mx.scan, unrolled_scan))
        agree(mx.vmap(got, in_axes)(*operands), looped_vmap(want, in_axes)(*operands))
    through = lambda vmap, scan: mx.grad(total(vmap(recurrence(scan), in_axes)), (0, 1, 2))(*operands)
    agree(through(mx.vmap, mx.scan), through(looped_vmap, unrolled_scan))


def newton(while_loop):
    def root(a, start):
        step = lambda carry: (carry[0] + 1, (carry[1] + a / carry[1]) / 2)
        return while_loop(lambda carry: abs(carry[1] ** 2 - a) > 1e-3 * a, step, (mx.array(0), start))

    return root


def test_while_loop_under_transforms():
    operands = mx.array(90.0), mx.array(1.0)
    for name in ("plain", "jvp"):
        got, want = (transforms_of(newton(loop), 2)[name] for loop in (mx.while_loop, unrolled_while))
        agree(got(*operands), want(*operands))
        agree(mx.compile(got)(*operands), want(*operands))
    batch = mx.array([1.0, 5, 4000]), operands[1]
    agree(
        mx.vmap(newton(mx.while_loop), (0, None))(*batch),
        looped_vmap(newton(unrolled_while), (0, None))(*batch),
    )
    with pytest.raises(ValueError, match="only forward-mode"):
        mx.grad(lambda a: newton(mx.while_loop)(a, operands[1])[1])(operands[0])
    assert mx.grad(lambda a: a * newton(mx.while_loop)(a, operands[1])[0])(operands[0]).item() == 6


def guarded(cond):
    return lambda x, w: cond(
        x.sum() > 0, lambda y: (mx.sqrt(x.sum()) * y, w @ y), lambda y: (y**3, -y), mx.sin(x)
    )


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("sign", [1, -1])
def test_cond_differentiates_only_the_branch_that_is_taken(name, sign):
    operands = sign * abs(normal(4)), normal(4, 4)
    got, want = (transforms_of(guarded(cond), 2)[name] for cond in (mx.cond, unrolled_cond))
    agree(got(*operands), want(*operands))
    agree(mx.compile(got)(*operands), want(*operands))


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0)], ids=str)
def test_cond_under_vmap(in_axes):
    x, w = mx.array([[1.0], [-1], [2]]) * abs(normal(3, 4)), normal(3, 4, 4)
    operands = [each[0] if axis is None else each for each, axis in zip([x, w], in_axes)]
    agree(
        mx.vmap(guarded(mx.cond), in_axes)(*operands), looped_vmap(guarded(unrolled_cond), in_axes)(*operands)
    )


def nested(scan, while_loop, cond):
    def collatz(n):
        step = lambda c: (c[0] + 1, cond(c[1] % 2 == 0, lambda: c[1] // 2, lambda: 3 * c[1] + 1))
        return while_loop(lambda c: c[1] > 1, step, (mx.array(0), n))[0]

    def run(x, rows):
        inner = lambda c, row: scan(lambda c, n: (c * 0.9 + x * collatz(n), c), c, row)
        return scan(inner, x, rows)

    return run


def test_they_nest_and_can_be_exported(device, tmp_path):
    operands = mx.array(0.5), mx.array([[1, 6, 3], [8, 2, 5]])
    functions = nested(mx.scan, mx.while_loop, mx.cond), nested(unrolled_scan, unrolled_while, unrolled_cond)
    got, want = (lambda *x, f=f: [*f(*x), mx.grad(total(f))(*x)] for f in functions)
    agree(got(*operands), want(*operands))
    mx.export_function(path := str(tmp_path / "f"), got, *map(mx.ones_like, operands))
    agree(mx.import_function(path)(*operands), want(*operands))


def test_a_long_scan_is_traced_and_planned_as_a_short_one_is(device):
    traces, plans = [], []
    for length in (700, 7000):
        pool.reset_stats()
        last, sums = mx.scan(lambda c, x: traces.append(1) or (c + x, c), 0, mx.arange(length))
        same(sums, np.cumsum(np.arange(length)) - np.arange(length))
        plans.append(pool.stats()["plans"])
        assert pool.stats()["allocated_bytes"] < 100 * last.nbytes * length
    assert len(traces) == 2 and max(plans) < 12


def test_loops_update_in_place_and_keep_no_history_unless_it_is_needed():
    mx.eval(big := mx.zeros((64, 4096)))

    def fill(carry):
        carry[1][carry[0]] = 1
        return carry[0] + 1, carry[1]

    pool.reset_stats()
    assert mx.while_loop(lambda carry: carry[0] < 64, fill, (0, big))[1].min().item() == 1
    assert pool.stats()["allocated_bytes"] < 4 * big.nbytes and big.max().item() == 0
    assert peak_memory(lambda: mx.scan(lambda c, _: (c + 1, c), big, length=50)[0]) < 5 * big.nbytes


def test_trees_numbers_and_empty_loops():
    State = collections.namedtuple("State", "total name")
    last, ys = mx.scan(lambda c, x: (State(c.total + x, "a"), None), State(0, "a"), np.ones(3, np.float32))
    assert (type(last), last.total.dtype, last.total.item(), ys) == (State, mx.float32, 3, None)
    last, ys = mx.scan(lambda c, _: (c + 1, {"y": [c, 1.5]}), mx.ones(2), length=0)
    assert (last.tolist(), ys["y"][0].shape, ys["y"][1].shape) == ([1, 1], (0, 2), (0,))
    assert mx.scan(lambda _, x: (None, x * 2), None, mx.arange(3))[1].tolist() == [0, 2, 4]
    assert mx.while_loop(lambda x: False, lambda x: x + 1, 7).item() == 7
    assert mx.cond(mx.array([0]), lambda: mx.ones((), mx.float16), lambda: 2).dtype == mx.float16


def test_each_step_draws_new_random_numbers():
    def draws():
        mx.random.seed(3)
        walk = mx.scan(lambda c, _: (c, mx.random.uniform()), 0, length=100)[1]
        tries = mx.while_loop(lambda c: c[1] < 0.95, lambda c: (c[0] + 1, mx.random.uniform()), (0, 0.0))
        return [*walk.tolist(), tries[1].item(), mx.random.uniform().item()]

    assert len(set(draws())) == 102 and draws() == draws()
    noisy = lambda x: mx.scan(lambda c, _: (c * mx.random.uniform(), None), x, length=5)[0]
    value, slope = mx.value_and_grad(noisy)(mx.array(1.0))
    same(slope, value, 1e-6)
    mx.eval(mx.vmap(noisy)(mx.ones(2)), mx.random.uniform())


def test_a_bad_index_fails_only_what_depends_on_it():
    x, far = mx.arange(3), mx.array(9)
    assert mx.cond(far < 3, lambda: x[far], lambda: -1).item() == -1
    (count, _), picked = mx.scan(lambda c, i: ((c[0] + 1, c[1]), x[i]), (0, 0), mx.arange(5))
    stuck = mx.while_loop(lambda i: x[i] >= 0, lambda i: i + 1, 0)
    for failing in (picked, stuck, mx.cond(x[far] > 0, lambda: x, lambda: -x)):
        with pytest.raises(IndexError):
            mx.eval(failing, other := x + 1)
        assert other.tolist() == [1, 2, 3]
    assert count.item() == 5


def test_a_result_can_be_read_while_a_gradient_is_taken():
    def loss(x):
        last = mx.scan(lambda c, _: (c * x, None), x, length=3)[0]
        return mx.cond(last.item() > 1, lambda: last * 2, lambda: last)

    assert mx.grad(lambda x: (y := loss(x)) * (y.item() > 0))(mx.array(2.0)).item() == 64


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: mx.scan(lambda c, x: ({"a": [0, x]}, None), {"a": [0, mx.ones(2)]}, mx.ones((3, 4))),
         r"carry\['a'\]\[1\] is first float32 \(2,\) and then float32 \(4,\)"),
        (lambda: mx.while_loop(lambda c: c < 3, lambda c: c + 0.5, mx.array(0)), "first int32 .* float32"),
        (lambda: mx.while_loop(lambda c: True, lambda c: c[:1], (0, 1)), "tuple of 2 and then a tuple of 1"),
        (lambda: mx.while_loop(lambda c: c < 3, lambda c: c, mx.ones(2)), "one element"),
        (lambda: mx.while_loop(lambda c: mx.random.uniform() < 0.5, lambda c: c, 0), "with a key"),
        (lambda: mx.cond(True, lambda: (1, mx.ones(2)), lambda: (1, mx.ones(3))), r"result\[1\]"),
        (lambda: mx.scan(lambda c, x: (c, x), 0, [mx.ones(2), mx.ones(3)]), "length 2"),
        (lambda: mx.scan(lambda c, x: (c, x), 0, mx.ones(2), length=3), "length 3"),
        (lambda: mx.scan(lambda c, x: (c, x), 0), "needs a length"),
        (lambda: mx.scan(lambda c, x: c, 0, length=1), "a carry and a result"),
        (lambda: mx.scan(lambda c, x: (c.item(), x), 0, length=1), "placeholder of `scan`"),
    ],
)  # fmt: skip
def test_misuse_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
    mx.eval(mx.random.uniform())


def test_ctrl_c_ends_an_endless_loop():
    code = """
        import signal
        signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        long = mx.scan(lambda c, _: (-c, None), 1, length=2**50)[0]
        for endless in (mx.while_loop(lambda x: x >= 0, abs, 1), long):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
            try:
                endless.item()
            except KeyboardInterrupt:
                print(mx.ones(2).sum().item())
    """
    assert python(code, UNIPOOL_GPU="none").split() == ["2.0", "2.0"]
