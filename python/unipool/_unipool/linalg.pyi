# Written by scripts/stubs.
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

from . import _Stream, array

def cholesky(a: array, upper: bool = False, *, stream: _Stream | None = None) -> array: 'The lower `L` with `L @ L.T == a`, or the upper `U` with `U.T @ U == a`, from that triangle of `a`.'
def cholesky_inv(a: array, upper: bool = False, *, stream: _Stream | None = None) -> array: 'The inverse of the matrix whose Cholesky factor is `a`.'
def cross(a: array, b: array, axis: int = -1, *, stream: _Stream | None = None) -> array: 'The cross products of the vectors along `axis`, which has length 3, or 2 for a third part of zero.'
def det(a: array, *, stream: _Stream | None = None) -> array: 'The determinant of each matrix.'
def eig(a: array, *, stream: _Stream | None = None) -> tuple[array, array]: 'The eigenvalues and, as columns, right eigenvectors of length one. Both are complex.'
def eigh(a: array, UPLO: str = 'L', *, stream: _Stream | None = None) -> tuple[array, array]: 'The ascending eigenvalues and the eigenvectors of the Hermitian matrix with triangle `UPLO` of `a`.'
def eigvals(a: array, *, stream: _Stream | None = None) -> array: 'The eigenvalues of `eig` alone.'
def eigvalsh(a: array, UPLO: str = 'L', *, stream: _Stream | None = None) -> array: 'The eigenvalues of `eigh` alone.'
def inv(a: array, *, stream: _Stream | None = None) -> array: 'The inverse of each matrix. Evaluating it raises if one is singular.'
def lstsq(a: array, b: array, rcond: float | None = None, *, stream: _Stream | None = None) -> tuple[array, ...]: 'The least-squares solution of `a @ x == b`, its squared residuals, and the rank and singular values of `a`. Singular values up to `rcond` times the largest count as zero; by default, those within rounding.'
def lu(a: array, *, stream: _Stream | None = None) -> tuple[array, array, array]: 'Row numbers `p`, unit lower triangular `L` and upper triangular `U`, with `L[p] @ U == a`.'
def lu_factor(a: array, *, stream: _Stream | None = None) -> tuple[array, array]: '`L` and `U` in one matrix, and the row that each step swapped its own with.'
def norm(a: array, /, ord: Any = None, axis: int | Sequence[int] | None = None, keepdims: bool = False, *, stream: _Stream | None = None) -> array: "The norms of the vectors along one axis or the matrices along two, with NumPy's values of `ord`."
def pinv(a: array, *, stream: _Stream | None = None) -> array: 'The Moore-Penrose inverse of each matrix.'
def qr(a: array, *, stream: _Stream | None = None) -> tuple[array, array]: '`Q` with orthonormal columns and upper triangular `R`, both as thin as can be, with `Q @ R == a`.'
def slogdet(a: array, *, stream: _Stream | None = None) -> tuple[array, array]: 'The sign of the determinant and the logarithm of its size.'
def solve(a: array, b: array, *, stream: _Stream | None = None) -> array: 'The `x` with `a @ x == b`, where `b` is one vector or has matrices. Batches broadcast.'
def solve_triangular(a: array, b: array, *, upper: bool = False, stream: _Stream | None = None) -> array: '`solve` with one triangle of `a`.'
def svd(a: array, compute_uv: bool = True, *, full_matrices: bool = True, stream: _Stream | None = None) -> Any: '`U`, the descending singular values and `Vt`; without `compute_uv`, the values alone. `U` and `Vt` are square, unless `full_matrices` is false.'
def tri_inv(a: array, upper: bool = False, *, stream: _Stream | None = None) -> array: 'The inverse of one triangle of `a`.'
