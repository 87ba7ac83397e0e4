//! Linear systems and inverses. Evaluating one fails if a matrix that must be regular is singular.

use unipool_ir::{Dtype, Linalg, Result, Tuple, broadcast_shapes, ensure};

use super::{Triangle, adjoint, apply, check, sides, svdvals, times};
use crate::Array;
use crate::ops::{
    astype, broadcast_to, expand_dims, eye, greater, multiply, narrow, square, squeeze, subtract, sum,
};

/// The inverse.
pub fn inv(a: &Array) -> Result<Array> {
    apply("inv", Linalg::Inverse, &[a]).map(|[inverse]| inverse)
}

fn invert_triangle(name: &str, a: &Array, triangle: Triangle) -> Result<Array> {
    let op = Linalg::SolveTriangular { upper: triangle == Triangle::Upper };
    check(name, op, a)?;
    solve_by(name, op, a, &eye(sides(a).0, sides(a).0, 0, a.dtype())?)
}

/// The inverse of one triangle.
pub fn tri_inv(a: &Array, triangle: Triangle) -> Result<Array> {
    invert_triangle("tri_inv", a, triangle)
}

/// The inverse of the matrix whose [`cholesky`](super::cholesky) factor is given.
pub fn cholesky_inv(factor: &Array, triangle: Triangle) -> Result<Array> {
    let inverse = triangle.as_lower(&invert_triangle("cholesky_inv", factor, triangle)?)?;
    times(&adjoint(&inverse)?, &inverse)
}

/// Both sides of a system in one dtype, with a vector `b` as a column.
fn system(name: &str, op: Linalg, a: &Array, b: &Array) -> Result<(Array, Array)> {
    let dtype = a.dtype().promote(b.dtype());
    let a = astype(a, dtype)?;
    check(name, op, &a)?;
    let columns = astype(if b.ndim() == 1 { expand_dims(b, 1)? } else { b.clone() }, dtype)?;
    ensure!(
        b.ndim() > 0 && sides(&columns).0 == sides(&a).0,
        "[linalg.{name}] Shapes {} and {} differ in their number of rows.",
        Tuple(a.shape()),
        Tuple(b.shape())
    );
    Ok((a, columns))
}

fn solve_by(name: &str, op: Linalg, a: &Array, b: &Array) -> Result<Array> {
    let (a, columns) = system(name, op, a, b)?;
    let [(batch, square), (other, side)] = [&a, &columns].map(|x| x.shape().split_at(x.ndim() - 2));
    let batch = broadcast_shapes(name, batch, other)?;
    let spread = |x: &Array, matrix: &[usize]| broadcast_to(x, &[&batch, matrix].concat());
    let [x] = apply(name, op, &[&spread(&a, square)?, &spread(&columns, side)?])?;
    if b.ndim() == 1 { squeeze(&x, -1) } else { Ok(x) }
}

/// The `x` with `a × x = b`, where `b` is one vector or has matrices; batches broadcast.
pub fn solve(a: &Array, b: &Array) -> Result<Array> {
    solve_by("solve", Linalg::Solve, a, b)
}

/// [`solve`] with one triangle of `a`.
pub fn solve_triangular(a: &Array, b: &Array, triangle: Triangle) -> Result<Array> {
    solve_by("solve_triangular", Linalg::SolveTriangular { upper: triangle == Triangle::Upper }, a, b)
}

/// The size of rounding errors in singular values, relative to the largest. It grows with the matrix,
/// but not so far that a long `float32` matrix would be all error.
fn noise(a: &Array) -> f64 {
    let (rows, columns) = sides(a);
    rows.max(columns).min(1000) as f64 * a.dtype().float_limits().map_or(0.0, |limits| limits.1)
}

fn pseudo_inverse(name: &str, a: &Array, cutoff: f64) -> Result<Array> {
    let (rows, columns) = sides(a);
    if rows < columns {
        return adjoint(&pseudo_inverse(name, &adjoint(a)?, cutoff)?);
    }
    apply(name, Linalg::PseudoInverse { cutoff: cutoff.into() }, &[a]).map(|[inverse]| inverse)
}

/// The Moore-Penrose inverse. Singular values within rounding of zero count as zero.
pub fn pinv(a: &Array) -> Result<Array> {
    check("pinv", Linalg::Qr, a)?;
    pseudo_inverse("pinv", a, 10.0 * noise(a))
}

/// The results of [`lstsq`]. Like any array, each is computed only if it is used.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LeastSquares {
    /// The shortest of the `x` that bring `a × x` nearest to `b`.
    pub solution: Array,
    /// The squared distance that remains, for each column of `b`.
    pub residuals: Array,
    /// The number of singular values above the cutoff, as `int32`.
    pub rank: Array,
    /// The singular values of `a`.
    pub singular_values: Array,
}

/// Solves `a × x = b` by least squares. Singular values up to `cutoff` times the largest count as zero;
/// by default, those within rounding of it.
pub fn lstsq(a: &Array, b: &Array, cutoff: Option<f64>) -> Result<LeastSquares> {
    let (a, columns) = system("lstsq", Linalg::Qr, a, b)?;
    let cutoff = cutoff.unwrap_or_else(|| noise(&a));
    ensure!(cutoff >= 0.0, "[linalg.lstsq] The cutoff must be zero or more, not {cutoff}.");
    let x = times(&pseudo_inverse("lstsq", &a, cutoff)?, &columns)?;
    let values = svdvals(&a)?;
    let largest = narrow(&values, a.ndim() - 2, 0, values.shape()[a.ndim() - 2].min(1))?;
    Ok(LeastSquares {
        residuals: sum(&square(subtract(times(&a, &x)?, columns)?)?, -2, false)?,
        solution: if b.ndim() == 1 { squeeze(&x, -1)? } else { x },
        rank: astype(sum(&greater(&values, multiply(largest, cutoff)?)?, -1, false)?, Dtype::I32)?,
        singular_values: values,
    })
}
