"""Fusion and placement, seen through the counters, `explain` and `profile`."""

import contextlib
import io
import json

import numpy as np
import pytest

import unipool
import unipool.core as mx
from support import isolated, python, resident_memory, same
from unipool import pool


def evaluated(*shape):
    x = mx.random.normal(shape)
    mx.eval(x)
    return x


def cost(*arrays):
    """The kernels and the bytes that evaluating takes."""
    pool.reset_stats()
    mx.eval(*arrays)
    stats = pool.stats()
    assert stats["cpu_fallbacks"] == 0
    return stats["kernels"], stats["allocated_bytes"]


def gelu(x, xp=mx):
    return 0.5 * x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def layer_norm(x, xp=mx):
    centred = x - x.mean(axis=-1, keepdims=True)
    return centred / xp.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5) * x[0]


def softmax(x, xp=mx):
    weights = xp.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def strided(x, xp=mx):
    return x.T * x[::-1] + x[:, :1] * xp.exp(x)


def around_a_reduction(x, xp=mx):
    return xp.sqrt((x * x).sum(axis=-1)) * x[1]


@pytest.mark.parametrize("function", [gelu, layer_norm, softmax, strided, around_a_reduction])
def test_a_chain_is_one_kernel_and_allocates_only_its_result(function, device):
    x = evaluated(256, 256)
    y = function(x)
    assert cost(y) == (1, y.nbytes)
    same(y, function(np.array(x, np.float64), np), rtol=1e-4, atol=1e-5)


def test_an_intermediate_that_is_held_is_a_second_output(device):
    x = evaluated(1024)
    held = x * 2
    result = mx.exp(held) + 1
    assert cost(result) == (1, 2 * x.nbytes)
    assert cost(held) == (0, 0)
    same(held, np.array(x) * 2)


def test_results_with_a_common_part_share_a_kernel(device):
    def both(x):
        common = mx.exp(x)
        return common + 1, common.sum()

    assert cost(*both(evaluated(1024)))[0] == 1


def test_an_activation_keeps_only_its_input_for_the_backward_pass(device):
    x, weight = evaluated(256, 256), evaluated(256, 256)
    long, short = (mx.grad(lambda w, f=f: (f(x @ w) @ w).sum())(weight) for f in (gelu, mx.sin))
    assert cost(long) == cost(short)


def test_an_elementwise_result_takes_over_an_input_that_was_dropped(device):
    x = mx.ones((256, 256))
    mx.eval(x)
    x = mx.exp(x) + 1
    assert cost(x) == (1, 0)
    same(x, np.full((256, 256), np.e + 1), rtol=1e-6)


@pytest.mark.parametrize("other", [lambda x: x.T, lambda x: x[::-1], lambda x: x[0]])
def test_an_input_that_is_also_read_elsewhere_is_not_taken_over(other, device):
    values = np.arange(256 * 256, dtype=np.float32).reshape(256, 256)
    x = mx.array(values)
    x = x + other(x)
    same(x, values + other(values))


def gradients(terms, w):
    total = mx.zeros_like(w)
    for term in range(terms):
        total = total + mx.grad(lambda w, term=term: mx.tanh(w[:8] * term @ w).sum())(w) / terms
    return total


def new_term_first(terms, w):
    mean = mx.zeros_like(w)
    for term in range(terms):
        mean = 0.1 * (w[:, :8] * term @ w[:8]) + 0.9 * mean
    return mean


def along_a_recurrence(terms, w):
    state, total, answers = w, mx.zeros(256), []
    for _ in range(terms // 4):
        state = mx.tanh(state * 0.5 + w[:, :8] @ state[:8])
        total = total + state @ w[0]
        answers.append(w[1] @ state)
    return mx.stack(answers) if terms % 2 else total


def answers_of_a_recurrence(terms, w):
    return along_a_recurrence(terms + 1, w)


@pytest.mark.parametrize(
    "accumulate", [gradients, new_term_first, along_a_recurrence, answers_of_a_recurrence]
)
def test_the_peak_of_an_accumulation_is_a_few_terms(accumulate, device):
    def peak(terms):
        total = accumulate(terms, w)
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(total)
        return mx.get_peak_memory() - before

    # A few terms show what the products need as workspace.
    w = evaluated(256, 256)
    assert peak(200) < peak(4) + 4 * w.nbytes


def test_index_arithmetic_launches_nothing_of_its_own(device):
    x = evaluated(5, 7)
    masked = mx.where(mx.arange(2, 7)[:, None] >= mx.arange(0, 14, 2)[None], x, mx.zeros(7)[None])
    assert cost(masked) == (1, 192)
    same(masked, np.where(np.arange(2, 7)[:, None] >= np.arange(0, 14, 2), np.array(x), 0))


def test_a_gather_reads_an_arange_without_a_kernel_for_it(device):
    x, columns = evaluated(5, 7), mx.array([[3], [0], [6], [2], [1]])
    picked = mx.take_along_axis(x, columns, axis=1)
    assert cost(picked)[0] == 1
    same(picked, np.take_along_axis(np.array(x), np.array(columns), axis=1))


def test_an_arange_that_is_shown_has_bytes_of_its_own():
    np.asarray(mx.arange(6).reshape(2, 3))[:] = 5
    assert mx.arange(10, 16)[mx.arange(6)].tolist() == [10, 11, 12, 13, 14, 15]


def test_explain_counts_only_the_bytes_that_are_touched(device):
    table, row = mx.zeros((1000, 250)), evaluated(250)
    mx.eval(table)
    assert explained(table[mx.array([3, 4])]).startswith("1 kernel, moving 4.0 kB")
    table[5] = row
    assert explained(table).startswith("1 kernel, moving 2.0 kB")


def test_changing_sizes_and_scalars_compile_nothing_new(gpu):
    def step(n):
        x = mx.array(np.ones((3, n), np.float32))
        mx.eval(softmax(x[:, 1:] * (1 / n)) + n)

    for n in range(130, 140):
        step(n)
    pool.reset_stats()
    for n in range(140, 250):
        step(n)
    assert pool.stats()["compilations"] == 0


@pytest.mark.slow
@pytest.mark.usefixtures("exact_memory")
@isolated
def test_memory_is_flat_over_many_steps(device):
    def held(steps):
        for step in steps:
            mx.eval((mx.ones(1 + step % 997) * step).sum())
        return resident_memory(), mx.get_active_memory()

    (early, active), (late, later_active) = held(range(20_000)), held(range(20_000, 100_000))
    assert later_active == active and late - early < 2**24


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.int32], ids=str)
@pytest.mark.parametrize(
    "left, right",
    [
        ((2, 1, 3, 4, 16, 32), (2, 9, 3, 1, 32, 1)),
        ((40, 32), (9, 32, 1)),
        ((9, 3, 1, 32), (3, 32, 40)),
        ((4, 3, 2, 2, 32), (1, 3, 1, 32, 33)),
        ((3, 9, 1, 1100), (3, 1, 1100, 1)),
        ((9, 3, 2, 1), (3, 1, 1100)),
    ],
    ids=str,
)
def test_thin_products_that_share_a_matrix_are_stacked(left, right, dtype, device):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-1, 2, shape) for shape in (left, right))
    same(mx.array(a, dtype) @ mx.array(b, dtype), a @ b)
    same(mx.array(a.T.copy(), dtype).T @ mx.array(b.T.copy(), dtype).T, a @ b)


def test_products_stacked_across_a_batch_axis_are_copied_into_order(device):
    states, columns = evaluated(1, 3, 64, 64), evaluated(100, 3, 64, 1)
    assert "copy for matmul" in explained(states @ columns)
    assert "copy" not in explained(states[:, :1] @ columns[:, :1])


def test_a_narrowed_total_is_stored_narrow(device):
    x, weights = evaluated(64, 8, 512), mx.ones((512, 512), mx.bfloat16)
    rows = mx.ones((64, 512), mx.bfloat16)
    mx.eval(weights, rows)
    total = x.sum(1).astype(mx.bfloat16)
    result = total + (rows @ weights) @ weights
    del total
    assert "writes 131.1 kB" not in explained(result)


def test_explain_lists_kernels_without_running_them(device):
    x = evaluated(100, 100)
    y = mx.exp(x @ x) + 1
    pool.reset_stats()
    lines = explained(y).splitlines()
    assert lines[0] == "2 kernels, moving 200.0 kB"
    assert "matmul" in lines[1] and "exp+add" in lines[2] and "reads 40.0 kB, writes 40.0 kB" in lines[2]
    assert f"on {'cpu' if device == mx.cpu else 'gpu'} stream" in lines[1]
    assert pool.stats()["kernels"] == 0


def explained(*arrays):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        unipool.explain(*arrays)
    return text.getvalue()


def test_a_profile_has_a_track_for_each_stream(device, tmp_path, capsys):
    path, other = tmp_path / 'a "trace".json', mx.new_stream(mx.cpu)
    with unipool.profile(path):
        x = mx.array(np.ones((64, 64), np.float32))
        mx.eval(mx.exp(x @ x, stream=other))
    events = json.loads(path.read_text())["traceEvents"]
    tracks = {event["name"]: event["tid"] for event in events if event["ph"] == "X"}
    assert len({tracks["matmul"], tracks["exp"], tracks["copy: snapshot"]}) == 3
    assert {event["tid"] for event in events if event["ph"] == "M"} == set(tracks.values())
    summary = capsys.readouterr().out
    assert "matmul" in summary and "of bandwidth" in summary and "copy: snapshot of 16.4 kB" in summary


def test_names_stay_text_in_dot():
    x, file = mx.array(1.0), io.StringIO()
    mx.export_to_dot(file, mx.exp(x), **{'x"]; evil [label="\\N&': x})
    assert r'[label="x\"]; evil [label=\"\\N&amp;\nfloat32 ()"];' in file.getvalue()
    assert 'op1 [label="exp", shape=rectangle];\n  array0 -> op1;' in file.getvalue()


def test_without_a_gpu_the_automatic_device_is_the_cpu():
    code = "import unipool; y = mx.exp(mx.zeros(2), stream=mx.auto); unipool.explain(y); print(y)"
    output = python(code, UNIPOOL_GPU="none")
    assert "on cpu stream" in output and output.endswith("array([1, 1], dtype=float32)")


RATES = {
    "cpu": {
        "bandwidth": 2e10,
        "elementwise": 1e10,
        "matmul": [1e11, 1e11],
        "launch": 1e-6,
        "round_trip": 2e-6,
    },
    "gpu": {
        "bandwidth": 3e12,
        "elementwise": 1e13,
        "matmul": [4e14, 8e14],
        "launch": 5e-6,
        "round_trip": 3e-5,
    },
}


def test_the_cost_of_a_launch_is_measured_on_separate_kernels(gpu, tmp_path):
    code = """
        from unipool import pool
        mx.default_stream(mx.auto)
        print(pool.stats()["kernels"])
    """
    # Each processor runs a chain of 256 at least twice.
    assert int(python(code, UNIPOOL_CACHE_DIR=str(tmp_path))) >= 4 * 256


def test_placement_follows_size_intensity_residence_and_explicit_streams(gpu, tmp_path):
    python("mx.default_stream(mx.auto)", UNIPOOL_CACHE_DIR=str(tmp_path))
    measured = list(tmp_path.glob("rates-*.json"))
    assert len(measured) == 2
    for path in measured:
        path.write_text(json.dumps({**RATES["cpu" if "-cpu-" in path.name else "gpu"], "transfer": 1e10}))
    code = """
        import contextlib, io, re, numpy as np, unipool

        def places(*arrays):
            with contextlib.redirect_stdout(io.StringIO()) as text:
                unipool.explain(*arrays)
            print(*re.findall(r"on (.pu) stream", text.getvalue()))

        tiny, fresh = mx.array([1.0, 2.0]), mx.array(np.ones((1024, 1024), np.float32))
        resident = mx.ones((1024, 1024), stream=mx.gpu)
        mx.eval(resident)
        mx.set_default_device(mx.auto)
        places(mx.exp(tiny))
        places(fresh.sum())
        places(resident.sum())
        places(fresh @ fresh, mx.exp(tiny))
        places(mx.exp(tiny, stream=mx.gpu), mx.matmul(fresh, fresh, stream=mx.cpu))
        print(((fresh @ fresh)[0, 0] + mx.exp(tiny * 0)).tolist())
    """
    lines = python(code, UNIPOOL_CACHE_DIR=str(tmp_path)).splitlines()
    assert lines == ["cpu", "cpu", "gpu", "gpu cpu", "gpu cpu", "[1025.0, 1025.0]"]
