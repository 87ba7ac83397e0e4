"""The plan cache: what is planned again, what it keeps alive, and that a replay never shows in a result."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unipool.core as mx
from support import is_software, python, same, to_numpy
from unipool import pool


def plans():
    return pool.stats()["plans"]


def views_of(number, x):
    """A graph that no other number has, and that launches nothing."""
    for digit in f"{number:b}":
        x = x[None] if digit == "1" else x[::-1]
    return x


def forget_plans():
    x = mx.array([1, 2])
    for number in range(1, 258):
        mx.eval(views_of(number, x))


def test_lengths_offsets_and_scalars_are_not_planned_again(device):
    source = np.arange(64 * 300, dtype=np.float32).reshape(64, 300) / 4096
    x = mx.array(source)
    for n in range(3, 200):
        if n == 4:
            before = plans()
        y = mx.softmax(x[:, n // 2 : n] * (1 / n) + mx.arange(n - n // 2), axis=-1)[n % 64] @ x.T[n // 2 : n]
        scores = source[n % 64, n // 2 : n] / n + np.arange(n - n // 2)
        weights = np.exp(scores - scores.max())
        same(y, weights / weights.sum() @ source.T[n // 2 : n], rtol=1e-4)
    # Slices that start at the first row, or have one, are other graphs.
    assert plans() - before <= 2


@pytest.mark.parametrize("steps", [3, 60], ids=["inlined", "planned apart"])
def test_a_compiled_function_is_replayed(steps, device):
    def function(x):
        for step in range(steps):
            x = mx.sin(x) + step
        return x

    compiled, x = mx.compile(function), mx.array([0.5, 1.5])
    want = function(function(x * 2)).tolist()
    mx.eval(compiled(compiled(x * 3)))
    before = plans()
    got = compiled(compiled(x * 2)).tolist()
    assert (got, plans()) == (want, before)


@pytest.mark.parametrize("shapeless", [False, True])
def test_a_long_compiled_function_is_not_planned_again_for_other_lengths(shapeless):
    compiled = mx.compile(lambda x: long_mixed(x, x * 2), shapeless=shapeless)
    for length in [3, 4, 5, 4, 6]:
        x = mx.array(np.arange(length, dtype=np.float32))
        before = plans()
        got = compiled(x).tolist()
        assert length == 3 or plans() == before
        assert got == long_mixed(x, x * 2).tolist()


def test_long_functions_that_differ_in_one_edge_keep_their_own_memory_plans():
    def function(reads_argument):
        def body(x):
            y = mx.exp(x).reshape(2, 2)
            z = (x if reads_argument else y).reshape(1, 4)
            for _ in range(70):
                z = z.reshape(4, 1) if z.shape[0] == 1 else z.reshape(1, 4)
            return mx.cumsum(y, 0), mx.cumsum(z, 1)

        return mx.compile(body)

    functions = function(False), function(True)
    for which in [0, 0, 0, 1, 1, 0]:
        results = functions[which](mx.array([0.0] * 4))
        mx.eval(results)
        assert results[1].tolist() == [[0] * 4 if which else [1, 2, 3, 4]]


def test_a_small_compiled_function_fuses_with_its_neighbours(device):
    gate, x = mx.compile(lambda a, b: mx.sigmoid(a) * b), mx.array([0.5, 1.5])
    pool.reset_stats()
    mx.eval(gate(x + 1, x * 2).sum())
    assert pool.stats()["kernels"] == 1


def test_a_merged_task_that_falls_apart_in_a_replay_leaves_later_memory_alone(device):
    w, big = mx.array(np.eye(64, dtype=np.float32) + 1), mx.array(np.arange(5000.0, 0, -1, dtype=np.float32))
    for factor in range(2, 7):
        a, b = mx.array([[1.0] * 64]), mx.array([[2.0] * 64])
        p = a * factor
        q = p + b
        del a, b
        # The weights are not transposed, so the product cannot take its prologue in.
        results = p, q, q @ w, mx.sort(big)
        mx.eval(results)
        assert (results[2][0, 0].item(), results[3][-1].item()) == (65 * (factor + 2), 5000)


def test_the_cache_keeps_no_array_alive(device):
    def run():
        x = mx.array(np.ones((256, 256), np.float32))
        mx.eval(mx.exp(x @ x).sum(axis=0))

    mx.synchronize()
    before = mx.get_active_memory()
    for _ in range(3):
        run()
    assert mx.get_active_memory() == before


@pytest.mark.usefixtures("exact_memory")
def test_memory_is_flat_over_graphs_that_never_repeat():
    code = """
        from support import resident_memory
        from unipool import pool

        def resident_after(numbers):
            for number in numbers:
                x = mx.array([1.0, 2.0])
                for digit in f"{number:b}":
                    x = mx.sin(x) if digit == "1" else x[::-1] + 1
                mx.eval(x)
            return resident_memory()

        early, late = resident_after(range(16384, 18384)), resident_after(range(18384, 28384))
        print(pool.stats()["plans"], late - early < 2**21)
    """
    assert python(code, UNIPOOL_GPU="none") == "12000 True"


def mixed(a, b):
    return mx.tanh(a) * b + 1, a - b


def long_mixed(a, b):
    for _ in range(20):
        a, b = mixed(a, b * 0.5)
    return a + b


COMPILED = mx.compile(mixed, shapeless=True), mx.compile(long_mixed)


def updated(a, b, at):
    a = mx.array(a)
    a[at % a.shape[0]] = b[0] * 2
    return a


def rotated(a, offset):
    return mx.fast.rope(a[:, None, :], 8, traditional=offset < 0, base=100.0, scale=1.0, offset=abs(offset))[
        :, 0
    ]


# From two arrays of `[rows, 8]`, a matrix `[8, 8]` and a small positive number, another such array.
OPERATIONS = [
    lambda a, b, w, k: a + b,
    lambda a, b, w, k: mx.sin(a) * (k / 4),
    lambda a, b, w, k: mx.where(a > b, a, b * k),
    lambda a, b, w, k: a - b.mean(axis=0),
    lambda a, b, w, k: mx.softmax(a, axis=-1),
    lambda a, b, w, k: mx.fast.rms_norm(a, 1 + w[0], 0.1 * k),
    lambda a, b, w, k: a @ w.T,
    lambda a, b, w, k: mx.sigmoid(a @ w.T) * (a @ w[::-1].T) + b,
    lambda a, b, w, k: a @ w,
    lambda a, b, w, k: a[::-1],
    lambda a, b, w, k: a.T.reshape(a.shape),
    lambda a, b, w, k: mx.roll(a, k, axis=1),
    lambda a, b, w, k: mx.broadcast_to(a[k % a.shape[0]], a.shape),
    lambda a, b, w, k: a[(mx.arange(a.shape[0]) * k) % a.shape[0]],
    lambda a, b, w, k: a + mx.arange(k, k + a.shape[0])[:, None] * 0.125,
    lambda a, b, w, k: mx.cumsum(a, axis=0) * 0.25,
    lambda a, b, w, k: mx.contiguous(a),
    lambda a, b, w, k: a.at[mx.array([k % a.shape[0]])].add(b[:1]),
    lambda a, b, w, k: updated(a, b, k),
    lambda a, b, w, k: rotated(a, k),
    lambda a, b, w, k: rotated(a @ w.T + b, -k),
    lambda a, b, w, k: COMPILED[0](a, b)[0],
    lambda a, b, w, k: COMPILED[1](a, b),
]


def leaf(values, form):
    """An evaluated array of these values, with contiguous, transposed, gapped or reversed strides."""
    match form:
        case 0:
            x = mx.array(values)
        case 1:
            x = mx.array(np.ascontiguousarray(values.T)).T
        case 2:
            x = mx.array(np.repeat(values, 2, axis=0))[1::2]
        case _:
            x = mx.array(values[::-1].copy())[::-1]
    mx.eval(x)
    return x


def run_program(seed, variant, streams, eager=False):
    """`seed` chooses the operations; `variant` the lengths, scalars, strides, aliases and what is held."""
    structure, choice = random.Random(seed), random.Random(variant)
    # Most variants change only what a plan is replayed for, and some everything.
    rare = random.Random(variant if variant % 3 == 0 else seed)
    rows = choice.choice([2, 3, 5, 8, 8, 9]) if variant % 7 else 1
    data = np.random.default_rng(variant).normal(size=(3, rows + 8, 8)).astype(np.float32)
    arrays = [leaf(data[place, :rows], choice.choice([0, 0, 0, 1, 2, 3])) for place in range(2)]
    if choice.random() < 0.3:
        arrays[1] = arrays[0][::-1] if choice.random() < 0.5 else arrays[0].reshape(-1).reshape(rows, 8)
        mx.eval(arrays[1])
    weights = leaf(data[2, :8] / 3, choice.choice([0, 0, 1, 2]))
    held = [x for x in arrays if choice.random() < 0.3]
    for _ in range(structure.randint(2, 12)):
        operation, operands = structure.choice(OPERATIONS), [structure.choice(arrays[-3:]) for _ in range(2)]
        with mx.stream(streams[rare.random() < 0.1]):
            arrays.append(operation(*operands, weights, choice.randint(1, 6)))
        if rare.random() < 0.15:
            held.append(arrays[-1])
        if eager:
            mx.eval(arrays[-1])
    results = arrays[-2:]
    del arrays, operands
    mx.eval(results)
    return [to_numpy(x) for x in results + held]


@pytest.mark.parametrize("block", range(4))
def test_random_programs_give_the_same_bits_cold_and_from_the_cache(block, device):
    streams = [mx.default_stream(device), mx.new_stream(mx.cpu)]
    count = 2 if is_software(device) else 25
    for seed in range(block * count, (block + 1) * count):
        variants = range(seed * 8 + 1, seed * 8 + 9)
        cold = {}
        for variant in variants:
            forget_plans()
            cold[variant] = run_program(seed, variant, streams)
        for got, want in zip(cold[variants[0]], run_program(seed, variants[0], streams, True), strict=True):
            np.testing.assert_allclose(got, want, rtol=2e-3, atol=2e-3, err_msg=f"{seed=}")

        def check(variant, seed=seed, cold=cold):
            for got, want in zip(run_program(seed, variant, streams), cold[variant], strict=True):
                assert got.tobytes() == want.tobytes(), f"{seed=} {variant=}"

        for variant in [*variants, *variants]:
            check(variant)
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(check, [*variants, *variants]))


def failures(*arrays):
    with pytest.raises((IndexError, MemoryError)):
        mx.eval(*arrays)

    def failure(x):
        try:
            mx.eval(x)
        except (IndexError, MemoryError) as error:
            return type(error)

    return [failure(x) for x in arrays]


@pytest.mark.parametrize("cause", ["index", "leaf", "allocation"])
def test_a_failure_in_a_replay_reaches_only_what_depends_on_it(cause, device):
    table, w = mx.array(np.ones((4, 64), np.float32)), mx.array(np.ones((32, 64), np.float32))

    def program(fails):
        picked = table[mx.array([9 if fails and cause != "allocation" else 1])]
        if cause == "allocation":
            picked = picked * mx.cumsum(mx.ones(2**44 if fails else 4))[:1]
        if cause == "leaf":
            mx.async_eval(picked)
        normed, clean = mx.fast.rms_norm(table[:1], None, 0.0), table[2:3] * 2
        # Results that share a kernel with a failed one: in a map, and as branches of one product.
        return clean + picked, clean + 1, normed @ w.T + picked[:, :32], normed @ w[:16].T + 1, normed

    error = MemoryError if cause == "allocation" else IndexError
    forget_plans()
    for fails in [True, False, False, True, False, True]:
        results = program(fails)
        if fails:
            assert failures(*results) == [error, None, error, None, None]
        else:
            mx.eval(results)
            assert [results[0][0, 0].item(), results[2][0, 0].item()] == [3, 65]
        assert [results[place][0, 0].item() for place in (1, 3, 4)] == [3, 65, 1]


def test_one_bad_index_among_hundreds_fails_the_sum_and_no_other_term(device):
    table = mx.array([1.0, 2.0, 3.0])
    for bad in [None, 0, 150, 299]:
        terms = [table[mx.array([7 if place == bad else 1])] for place in range(300)]
        total = terms[0]
        for term in terms[1:]:
            total = mx.cumsum(total + term)
        if bad is None:
            assert total.item() == 600
        else:
            assert failures(total, terms[bad], terms[bad - 1]) == [IndexError, IndexError, None]


def test_the_first_results_of_a_long_job_carry_their_failures(device):
    table = mx.array([1.0, 2.0])
    first, bad = table[mx.array([1])], table[mx.array([2])]
    total = first
    for _ in range(200):
        total = mx.cumsum(total)
    mx.async_eval(first, bad, total)
    assert (first.item(), failures(bad), total.item()) == (2, [IndexError], 2)


def test_an_interrupt_ends_the_wait_for_a_replay():
    code = """
        import os, signal, threading

        def chain(x):
            for _ in range(20_000):
                x = mx.tanh(x @ x)
            return x

        for _ in range(2):
            mx.eval(chain(mx.zeros((2, 2))))
        y = chain(mx.zeros((500, 500)))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            mx.eval(y)
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert python(code, UNIPOOL_GPU="none") == "interrupted"
