"""Python threads that share arrays and compiled functions."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import unipool.core as mx
from support import same
from unipool import nn, optimizers

PLACES = np.arange(400).reshape(4, 100)


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def together(*calls):
    start = threading.Barrier(len(calls))
    with ThreadPoolExecutor(len(calls)) as threads:
        return list(threads.map(lambda call: (start.wait(), call())[1], calls))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (lambda row, column: mx.array(PLACES == PLACES[row, column]), 1),
        (lambda row, column: (row, mx.arange(100) == column), 1),
        (lambda row, column: (np.array([row]), np.array([column])), 1),
        (lambda row, column: (row, slice(column, column + 1)), np.ones(1, np.int32)),
        (lambda row, column: (row, slice(mx.array(column) + 0, column + 1)), [1]),
    ],
    ids=["mask", "mask of a row", "NumPy's indices", "NumPy's value", "lazy bound"],
)
def test_no_assignment_is_lost(key, value):
    x = mx.zeros(PLACES.shape, mx.int32)

    def fill(row):
        for column in range(100):
            x[key(row, column)] = value

    together(*(partial(fill, row) for row in range(4)))
    same(x, np.ones(PLACES.shape))


@pytest.mark.parametrize("functions", [1, 3])
def test_threads_that_trace_with_one_state_take_turns(functions):
    model, optimizer = nn.Linear(2, 2), optimizers.SGD(0.5)
    optimizer.init(model.trainable_parameters())
    bias, state = model.bias, [model.state, optimizer.state]

    def step(x):
        time.sleep(0.005)
        optimizer.update(model, nn.value_and_grad(model, lambda: model(x).mean(0).sum())()[1])
        time.sleep(0.005)

    steps = [mx.compile(step, inputs=list(state), outputs=state) for _ in range(functions)]

    def train(thread):
        for rows in (thread + 1, thread + 1, 5):
            steps[thread % functions](mx.ones((rows, 2)))

    together(*(partial(train, thread) for thread in range(3)))
    assert optimizer.step.item() == 9
    same(model.bias, bias - 4.5, atol=1e-5)


def test_threads_trace_with_separate_states_at_once():
    both = threading.Barrier(2)

    def call(value):
        state = [mx.array(value), mx.random.state]
        return mx.compile(lambda x: (both.wait(60), x + state[0])[1], inputs=state)(mx.array(1)).item()

    assert together(partial(call, 1), partial(call, 2)) == [2, 3]


def test_traces_that_need_each_others_state_do_not_deadlock():
    states, both = [[mx.array(1)], [mx.array(2)]], threading.Barrier(2)

    def call(own, other):
        inner = mx.compile(lambda x: x + other[0], inputs=other)
        try:
            return mx.compile(lambda x: (both.wait(60), inner(x))[1], inputs=own)(mx.array(0)).item()
        except RuntimeError as error:
            return "each other's state" in str(error) and "refused"

    assert together(partial(call, *states), partial(call, *states[::-1])) in ([2, "refused"], ["refused", 1])
    assert [state[0].item() for state in states] == [1, 2]
