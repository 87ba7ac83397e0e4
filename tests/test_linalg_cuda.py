"""Factorisations on CUDA, in each way: a warp or a block a matrix, batched cuBLAS, and a call for each."""

import numpy as np
import pytest

import unipool.core as mx
from support import same
from test_linalg import SMOOTH, assert_near, awkward, random, wide
from unipool import pool
from unipool.core import linalg

REAL = pytest.mark.parametrize("dtype", [mx.float32, mx.float64], ids=str)
SQUARE = [(1, 1), (5, 1, 1), (300, 3, 3), (70, 32, 32), (33, 33), (9, 40, 40), (2, 130, 130), (2, 3, 5, 5)]
OBLONG = [
    (40, 7, 3),
    (40, 3, 7),
    (9, 50, 34),
    (9, 34, 50),
    (20, 300, 70),
    (20, 70, 300),
    (2, 300, 4),
    (60, 1),
    (1, 60),
]


def on_both(function, *arrays):
    """The results on the GPU, which may leave nothing to the CPU, beside those on the CPU."""
    mx.eval(arrays)
    pool.reset_stats()
    mx.eval(ours := function(*arrays))
    assert pool.stats()["cpu_fallbacks"] == pool.stats()["download_bytes"] == 0
    with mx.stream(mx.cpu):
        return zip(ours, function(*arrays), strict=True)


def regular(shape, dtype):
    """Matrices that are far from singular, and whose rows must be swapped."""
    return mx.flip(random(*shape, dtype=dtype) + (4 + shape[-1]) * mx.eye(*shape[-2:]), -2)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


@REAL
@pytest.mark.parametrize("shape", SQUARE, ids=str)
def test_solvers_agree_with_the_cpu(cuda, shape, dtype):
    def results(a, b):
        upright = mx.flip(a, -2)
        return [
            linalg.inv(a),
            linalg.det(a / (4 + shape[-1])),
            *linalg.slogdet(a),
            linalg.cholesky(a @ adjoint(a)),
            linalg.cholesky(upright, upper=True),
            *(linalg.solve(a, side) for side in (b, b[..., :1])),
            *(
                linalg.solve_triangular(upright, side, upper=up)
                for side in (b, b[..., :1])
                for up in (False, True)
            ),
        ]

    for ours, theirs in on_both(results, regular(shape, dtype), random(*shape[:-1], 3, dtype=dtype)):
        assert_near(*wide(ours, theirs), dtype)


@REAL
@pytest.mark.parametrize("shape", SQUARE + OBLONG, ids=str)
def test_lu_and_qr_agree_with_the_cpu(cuda, shape, dtype):
    def results(a):
        return [*linalg.lu(a), *linalg.lu_factor(a), *linalg.qr(a), *linalg.qr(mx.triu(a))]

    for ours, theirs in on_both(results, regular(shape, dtype)):
        assert_near(*wide(ours, theirs), dtype)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float64, mx.complex64], ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 1), (3, 3), (16, 16), (7, 3), (3, 7), (32, 32), (40, 40), (34, 50), (151, 99)], ids=str
)
def test_spectra_of_batches(cuda, shape, dtype):
    zeros, graded = mx.zeros(shape, dtype), mx.array(np.logspace(0, -30, shape[1]), dtype)
    matrices = [
        *awkward(*shape, dtype),
        zeros,
        zeros + 1,
        zeros + mx.eye(*shape),
        random(*shape, dtype=dtype) * graded,
    ]
    a, steps = mx.stack(matrices), min(shape)
    for full in (True, False):
        for matrix, u, values, vh in zip(*wide(a, *linalg.svd(a, full_matrices=full))):
            assert_near(values, np.linalg.svd(matrix, compute_uv=False), dtype)
            assert_near(u[:, :steps] * values @ vh[:steps], matrix, dtype)
            for basis in (u, vh.T):
                assert_near(adjoint(basis) @ basis, np.eye(basis.shape[1]), dtype)
    for matrix, values in zip(*wide(a, linalg.svd(a, compute_uv=False))):
        assert_near(values, np.linalg.svd(matrix, compute_uv=False), dtype)
    a = a[:, :steps, :steps]
    for matrix, alone, values, vectors in zip(*wide(a, linalg.eigvalsh(a), *linalg.eigh(a))):
        below = np.tril(matrix, -1)
        assert_near(
            vectors * values @ adjoint(vectors),
            below + adjoint(below) + np.diag(matrix.diagonal().real),
            dtype,
        )
        assert_near(adjoint(vectors) @ vectors, np.eye(steps), dtype)
        assert_near(alone, values, dtype)
    assert pool.stats()["cpu_fallbacks"] == 0


@REAL
@pytest.mark.parametrize(
    "shape", [(30, 30), (6, 30, 30), (50, 34), (6, 50, 34), (20, 256, 256), (300, 300)], ids=str
)
def test_equal_columns_leave_the_bases_orthonormal(cuda, shape, dtype):
    # What is left of such columns shrinks at each reflection, until its squares underflow.
    ones, others = mx.ones(shape, dtype), random(*shape, dtype=dtype)
    for a in (ones, ones * 0.7, mx.where(mx.arange(shape[-1]) < shape[-1] - 5, ones, others)):
        matrix, q, r, u, values, vh = wide(a, *linalg.qr(a), *linalg.svd(a, full_matrices=False))
        square, spectrum, vectors = wide(adjoint(a) @ a, *linalg.eigh(adjoint(a) @ a))
        assert_near(q @ r, matrix, dtype)
        # Rounding errors go with the largest of the spectrum, which here is hundreds of times the elements.
        for left, middle, right, whole in [
            (u, values, vh, matrix),
            (vectors, spectrum, adjoint(vectors), square),
        ]:
            error = np.abs(left * middle[..., None, :] @ right - whole).max()
            assert error <= 32 * mx.finfo(dtype).eps * middle.max()
        assert_near(wide(linalg.svd(a, compute_uv=False))[0], values, dtype)
        assert_near(wide(linalg.eigvalsh(adjoint(a) @ a))[0], spectrum, dtype)
        for basis in (q, u, vh, vectors):
            assert_near(adjoint(basis) @ basis, np.eye(shape[-1]), dtype)


def test_batches_beyond_the_limits_of_a_grid(cuda):
    a = regular((70_000, 2, 2), mx.float32)

    def results(a):
        return [
            linalg.inv(a),
            linalg.cholesky(a @ adjoint(a)),
            *linalg.qr(a),
            linalg.eigh(a)[0],
            linalg.svd(a)[1],
        ]

    for ours, theirs in on_both(results, a):
        assert_near(*wide(ours, theirs), mx.float32)


@REAL
def test_small_matrices_are_singular_where_they_are_on_the_cpu(cuda, dtype):
    a = random(500, 6, 6, dtype=dtype)
    a[:, 4] = a[:, 1]
    for ours, theirs in on_both(lambda a: [*linalg.lu_factor(a), linalg.det(a)], a):
        same(ours, theirs)


@pytest.mark.parametrize(("count", "side"), [(3000, 4), (20, 40), (4, 200)])
def test_the_first_matrix_that_fails_is_named(cuda, count, side):
    a = mx.tile(mx.eye(side), (count, 1, 1))
    a[count - 2 :, -1, -1] = 0
    for result in (linalg.inv(a), linalg.solve(a, mx.ones(side)), linalg.tri_inv(a)):
        with pytest.raises(RuntimeError, match=f"Matrix {count - 2} of the batch is singular"):
            mx.eval(result)
    same(linalg.cholesky(a), a)
    a[count - 2 :, -1, -1] = -1
    with pytest.raises(RuntimeError, match=f"Matrix {count - 2} of the batch is not positive semi-definite"):
        mx.eval(linalg.cholesky(a))
    same(linalg.inv(a), a)


@REAL
@pytest.mark.parametrize("shape", [(2000, 5, 2), (9, 40, 7), (1100, 3)], ids=str)
def test_semi_definite_matrices_have_the_factors_that_the_cpu_finds(cuda, shape, dtype):
    rank = shape[-1]
    root = mx.tril(mx.round(random(*shape, dtype=dtype)), -1) + 2 * mx.eye(shape[-2], rank)
    for ours, theirs in on_both(lambda a: [linalg.cholesky(a)], root @ adjoint(root)):
        same(ours, theirs)
        same(ours[..., :rank], root)


@pytest.mark.parametrize("side", [3, 40, 200])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_stays_in_its_matrix(cuda, side, bad):
    a = mx.tile(mx.eye(side), (3, 1, 1))
    a[1, 1:, 0] = bad
    results = [
        linalg.cholesky(a),
        linalg.inv(a),
        linalg.lu_factor(a)[0],
        *linalg.qr(a),
        *linalg.eigh(a),
        *linalg.svd(a),
    ]
    finite = [mx.isfinite(result).reshape(3, -1).all(1).tolist() for result in results]
    assert finite == [[True, False, True]] * len(results)
    assert (linalg.lu_factor(a)[1] < side).all()


@pytest.mark.parametrize(
    "name", [name for name in SMOOTH if not name.startswith(("second", "det", "pinv", "lstsq"))]
)
def test_gradients_stay_on_the_gpu(cuda, name):
    function, shapes = SMOOTH[name]

    def loss(*arrays):
        results = function(*arrays)
        return sum(
            mx.sin(each).sum() for each in (results if isinstance(results, tuple | list) else [results])
        )

    arrays = [random(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    arrays[0] = arrays[0] + 5 * mx.eye(*shapes[0][-2:])
    for ours, theirs in on_both(lambda *arrays: [mx.compile(mx.grad(loss))(*arrays)], *arrays):
        same(ours, theirs, atol=1e-9)


def test_what_has_no_routine_falls_to_the_cpu(cuda):
    same(linalg.pinv(2 * mx.eye(3)), np.eye(3) / 2, atol=1e-6)
    assert pool.stats()["cpu_fallbacks"] == 1
