"""Updates stay in place, and nothing that was queued before sees them."""

import math
import random

import numpy as np
import pytest

import unipool.core as mx
from support import same
from unipool import pool

ROWS, COLUMNS = 600, 512
WHOLE = 4 * ROWS * COLUMNS


def table():
    values = np.arange(ROWS * COLUMNS, dtype=np.float32).reshape(ROWS, COLUMNS) % 251
    return values, mx.array(values) + 0


def allocated(work):
    mx.synchronize()
    pool.reset_stats()
    work()
    return pool.stats()["allocated_bytes"]


def slow_zero():
    """A zero that takes some milliseconds."""
    return mx.sort(mx.random.normal((1 << 20,)))[0] * 0


def assign(x, i):
    x[i] = 2


def assign_computed(x, i):
    x[i : i + 1] = np.ones((1, COLUMNS), np.float32) * i


def scatter(x, i):
    x[np.array([i, i + 1])] = 3


@pytest.mark.parametrize("update", [assign, assign_computed, scatter])
def test_an_update_stays_in_place_after_other_streams_have_read(device, update):
    (want, x), others = table(), [mx.new_stream(mx.cpu), mx.new_stream(mx.cpu)]

    def fill():
        for i in range(12):
            update(x, i), update(want, i)
            mx.eval(x)
            assert mx.sum(x, stream=others[i % 2]).item() == pytest.approx(want.sum(dtype=np.float64))

    pool.set_default_storage_mode("shared")
    try:
        x = x + 0
        mx.eval(x)
        assert allocated(fill) < WHOLE
    finally:
        pool.set_default_storage_mode(None)
    same(x, want)


def test_an_update_does_not_overtake_a_reader_on_another_stream(device):
    want, x = table()
    mx.eval(x)
    with mx.stream(mx.new_stream(mx.cpu)):
        reading = x + slow_zero()
    mx.async_eval(reading)
    x[5] = -1
    mx.eval(x)
    same(reading, want)
    want[5] = -1
    same(x, want)


def test_a_failure_survives_an_update_on_another_stream(device):
    with mx.stream(mx.new_stream(mx.cpu)):
        x = table()[1][mx.array(np.arange(1, ROWS + 1))]
    mx.async_eval(x)
    x[0] = 1
    with pytest.raises(IndexError):
        mx.eval(x)


def shift(x, i):
    x[i] = x[i - 1]


def swap(x, i):
    row = x[i] if isinstance(x, mx.array) else x[i].copy()
    x[i] = x[i + 20]
    x[i + 20] = row


def overlap(x, i):
    x[i : i + 3, ::2] = x[i + 1 : i + 4, 1::2]


def scatter_own_rows(x, i):
    x[np.array([i + 1, i])] = x[i : i + 2] if isinstance(x, mx.array) else x[i : i + 2].copy()


def take_out(x, i):
    row = x[i] + 0
    x[i] = 0
    return row


def gather_out(x, i):
    rows = mx.array([i, i + 9]) if isinstance(x, mx.array) else [i, i + 9]
    taken = x[rows]
    x[rows] = 0
    return taken


def keep_the_row(x, i):
    row = x[i] if isinstance(x, mx.array) else x[i].copy()
    x[i] = 0
    return row


@pytest.mark.parametrize("eagerly", [False, True])
@pytest.mark.parametrize("step", [shift, swap, overlap, scatter_own_rows, take_out, gather_out, keep_the_row])
def test_an_update_stays_in_place_when_parts_of_the_old_array_are_read(step, eagerly):
    (want, x), results, wanted = table(), [], []
    mx.eval(x)

    def fill():
        for i in range(1, 12):
            results.append(step(x, i)), wanted.append(step(want, i))
            if eagerly:
                mx.eval(x, results)
        mx.eval(x, results)

    assert allocated(fill) < WHOLE
    same(x, want)
    for result, right in zip(results, wanted):
        assert result is None or np.array_equal(result, right)


def test_a_slice_of_an_array_that_is_held_stays_a_view_beside_an_update():
    _, x = table()
    mx.eval(x)
    row, changed = x[1], x.at[0].add(1)
    mx.eval(changed, row)
    np.asarray(x)[1] = -1
    assert row[0].item() == -1 and changed[1, 0].item() == COLUMNS % 251


@pytest.mark.parametrize("place", [lambda i: i, lambda i: mx.array(i)], ids=["integer", "array"])
@pytest.mark.parametrize("reads_back", [False, True])
def test_the_gradient_of_filling_rows_is_linear(place, reads_back):
    def filled(w):
        out, h = mx.zeros((ROWS, COLUMNS)), w
        for i in range(40):
            h = mx.tanh(out[place(i - 1)] * w + w if reads_back else h)
            out[place(i)] = h
        return mx.square(out).sum()

    def listed(w):
        rows, h = [], mx.zeros_like(w) if reads_back else w
        for _ in range(40):
            rows.append(h := mx.tanh(h * w + w if reads_back else h))
        return mx.square(mx.stack(rows)).sum()

    w = mx.linspace(-1, 1, COLUMNS)
    gradient = mx.grad(filled)(w)
    assert allocated(lambda: mx.eval(gradient)) < 6 * WHOLE
    same(gradient, mx.grad(listed)(w), rtol=1e-4, atol=1e-5)


def test_the_gradient_of_scattering_elements_is_linear():
    def filled(values):
        out = mx.zeros((ROWS, COLUMNS))
        for i in range(40):
            out[i, mx.array([3, 7, 3 - COLUMNS, 9])] = values * i
        return out.sum()

    gradient = mx.grad(filled)(mx.ones(4))
    assert allocated(lambda: mx.eval(gradient)) < 6 * WHOLE
    same(gradient, [0, 780, 780, 780])


@pytest.mark.parametrize("side", [3, 30], ids=["many updates", "few"])
@pytest.mark.parametrize("dtype", [mx.int32, mx.int64, mx.uint32], ids=str)
def test_only_the_last_update_of_a_place_gets_its_gradient(device, side, dtype):
    rows, columns = np.array([[0], [2], [0]]), np.array([1, 2, 1 if dtype == mx.uint32 else 1 - side, 0])

    def total(values):
        out = mx.zeros((side, side, 2))
        out[mx.array(rows, dtype), mx.array(columns, dtype)] = values
        return out.sum()

    same(mx.grad(total)(mx.ones((3, 4, 2))), np.einsum("i,j,k", [0, 1, 1], [0, 1, 1, 1], [1, 1]))


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_the_gradient_of_gathering_rows_is_linear(dtype):
    total = lambda x: sum(x[mx.array([i % 2, 5])].sum().astype(mx.float32) for i in range(300))
    gradient = mx.grad(total)(mx.ones((ROWS, COLUMNS), dtype))
    assert allocated(lambda: mx.eval(gradient)) < 6 * WHOLE
    same(gradient[:7, 0], [150, 150, 0, 0, 0, 300, 0])


@pytest.mark.parametrize("lend", [np.asarray, np.from_dlpack])
@pytest.mark.parametrize("elsewhere", [False, True])
def test_lending_waits_for_queued_readers(device, lend, elsewhere):
    x = mx.array([1.0, 2.0])
    with mx.stream(mx.cpu):
        delay = slow_zero()
    y = mx.add(delay, x[::-1], stream=mx.new_stream(device) if elsewhere else device)
    mx.async_eval(y)
    lend(x)[:] = 9
    assert y.tolist() == [2, 1]


def random_program(seed, shift, shape, streams):
    """Arrays beside their values in NumPy. Only the indices depend on `shift`, so the plans are replayed."""
    pick = random.Random(seed)
    values = (np.arange(math.prod(shape), dtype=np.float32) % 97).reshape(shape)
    tables, rows = [(mx.array(values), values)], []
    for _ in range(pick.randrange(3, 25)):
        (x, want), (i, j) = pick.choice(tables), ((pick.randrange(4) + shift) % shape[0] for _ in "ij")
        with mx.stream(pick.choice(streams if seed % 3 else streams[:1])):
            match pick.randrange(10):
                case 0:
                    x[i], want[i] = x[j], want[j]
                case 1:
                    x[i], want[i] = x[j] * 2 + 1, want[j] * 2 + 1
                case 2:
                    x[mx.array([i])], want[i] = x[j], want[j]
                case 3 if rows:
                    x[i], want[i] = rows.pop(pick.randrange(len(rows)))
                case 4:
                    rows.append((x[i], want[i].copy()))
                case 5:
                    rows.append((x[mx.array([i, j])][1], want[j].copy()))
                case 6:
                    rows.append((x.max(0), want.max(0)))
                case 7:
                    tables.append((x.at[:, i].add(1), want + (np.arange(shape[1]) == i)))
                case 8 if len(tables) > 1:
                    tables.pop(pick.randrange(len(tables)))
                case _:
                    pick.choice([mx.eval, mx.async_eval])(pick.choice(tables + rows)[0])
    return pick.sample(tables + rows, len(tables + rows))


@pytest.mark.parametrize("mode", ["shared", "managed", "private"])
def test_random_updates_and_reads_on_several_streams(device, mode):
    streams = [device, mx.new_stream(mx.cpu), mx.new_stream(device), mx.cpu]
    pool.set_default_storage_mode(mode)
    try:
        for seed in range(30):
            large = [(0, (ROWS, COLUMNS))] if seed % 5 == 0 else []
            for shift, shape in [(0, (6, 7)), (1, (6, 7)), (2, (6, 7)), (0, (2, 7)), *large]:
                pairs = random_program(seed, shift, shape, streams)
                mx.eval([x for x, _ in pairs])
                for x, want in pairs:
                    same(x, want)
    finally:
        pool.set_default_storage_mode(None)
