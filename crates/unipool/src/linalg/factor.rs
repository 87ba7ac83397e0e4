//! Factorisations and determinants.

use unipool_ir::{Dtype, Linalg, Result, ensure};

use super::{Triangle, apply, check, sides};
use crate::Array;
use crate::ops::{
    abs, add, argsort, astype, diagonal, eye, iota, log, narrow, negative, not_equal, prod, select, sign,
    stop_gradient, sum, tril, triu,
};

/// The lower `L` with `L × Lᵀ = a`, or the upper `U` with `Uᵀ × U = a`, from that triangle of `a`.
/// Evaluating it fails unless `a` is positive semi-definite.
pub fn cholesky(a: &Array, triangle: Triangle) -> Result<Array> {
    check("cholesky", Linalg::Cholesky, a)?;
    let [lower] = apply("cholesky", Linalg::Cholesky, &[&triangle.as_lower(a)?])?;
    triangle.as_lower(&lower)
}

/// `Q` with orthonormal columns and upper triangular `R`, both as thin as can be, with `Q × R = a`.
pub fn qr(a: &Array) -> Result<(Array, Array)> {
    apply("qr", Linalg::Qr, &[a]).map(Into::into)
}

/// Row numbers `p`, unit lower triangular `L` and upper triangular `U`, with `L[p] × U = a`.
pub fn lu(a: &Array) -> Result<(Array, Array, Array)> {
    let [factors, _, order] = apply("lu", Linalg::Lu, &[a])?;
    let ((rows, columns), last) = (sides(a), a.ndim() - 1);
    let steps = rows.min(columns);
    let lower = add(tril(&narrow(&factors, last, 0, steps)?, -1)?, eye(rows, steps, 0, a.dtype())?)?;
    Ok((argsort(&order, Some(-1))?, lower, triu(&narrow(&factors, last - 1, 0, steps)?, 0)?))
}

/// `L` and `U` in one matrix, and the row that each step swapped its own with.
pub fn lu_factor(a: &Array) -> Result<(Array, Array)> {
    apply("lu_factor", Linalg::Lu, &[a]).map(|[factors, pivots, _]| (factors, pivots))
}

/// `U`, the singular values in descending order, and `Vᴴ`. With `full`, `U` and `V` are square. It takes
/// `complex64` too.
pub fn svd(a: &Array, full: bool) -> Result<(Array, Array, Array)> {
    apply("svd", Linalg::Svd { vectors: true, full }, &[a]).map(|[values, u, vh]| (u, values, vh))
}

/// The singular values alone.
pub fn svdvals(a: &Array) -> Result<Array> {
    apply("svd", Linalg::Svd { vectors: false, full: false }, &[a]).map(|[values]| values)
}

/// The ascending eigenvalues, and the eigenvectors as columns, of the symmetric or Hermitian matrix
/// that has this triangle. It takes `complex64` too.
pub fn eigh(a: &Array, triangle: Triangle) -> Result<(Array, Array)> {
    let op = Linalg::Eigh { vectors: true };
    check("eigh", op, a)?;
    apply("eigh", op, &[&triangle.as_lower(a)?]).map(Into::into)
}

/// The eigenvalues of [`eigh`] alone.
pub fn eigvalsh(a: &Array, triangle: Triangle) -> Result<Array> {
    let op = Linalg::Eigh { vectors: false };
    check("eigvalsh", op, a)?;
    apply("eigvalsh", op, &[&triangle.as_lower(a)?]).map(|[values]| values)
}

/// The eigenvalues, in no set order, and right eigenvectors of length one as columns, in `complex64`.
/// It takes `complex64` too.
pub fn eig(a: &Array) -> Result<(Array, Array)> {
    apply("eig", Linalg::Eig { vectors: true }, &[a]).map(Into::into)
}

/// The eigenvalues of [`eig`] alone.
pub fn eigvals(a: &Array) -> Result<Array> {
    apply("eigvals", Linalg::Eig { vectors: false }, &[a]).map(|[values]| values)
}

/// Real matrices in the dtype that they are factored in.
fn widened(name: &str, a: &Array) -> Result<Array> {
    ensure!(a.dtype() != Dtype::C64, "[linalg.{name}] Matrices of {} are not supported.", a.dtype());
    let wide = astype(a, a.dtype().inexact().widened())?;
    check(name, Linalg::Determinant, &wide).map(|()| wide)
}

/// The determinant of matrices of any real dtype.
pub fn det(a: &Array) -> Result<Array> {
    let [determinant] = apply("det", Linalg::Determinant, &[&widened("det", a)?])?;
    astype(determinant, a.dtype().inexact())
}

/// The sign of [`det`] and the logarithm of its size, which does not overflow.
pub fn slogdet(a: &Array) -> Result<(Array, Array)> {
    let [factors, pivots, _] = apply("slogdet", Linalg::Lu, &[&widened("slogdet", a)?])?;
    let diagonal = diagonal(&factors, 0, -2, -1)?;
    let (signs, swapped) =
        (sign(stop_gradient(&diagonal)?)?, not_equal(pivots, iota(sides(a).0, 0, Dtype::U32)?)?);
    let sign = add(prod(&select(swapped, negative(&signs)?, &signs)?, -1, false)?, 0)?;
    let dtype = a.dtype().inexact();
    Ok((astype(sign, dtype)?, astype(sum(&log(abs(diagonal)?)?, -1, false)?, dtype)?))
}
