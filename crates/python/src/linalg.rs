//! `unipool.core.linalg`.

use pyo3::prelude::*;
use unipool::Array;
use unipool::linalg::{self, Norm, Triangle};

use crate::arguments::{Arr, Ints, argument};
use crate::declare::operations;
use crate::error::{Outcome, raise};
use crate::results::{OneOrTuple, Tuple};

struct Order(Norm);

argument!(Order, |object| Ok(Self(match object.extract::<&str>() {
    Ok("fro" | "f") => Norm::Frobenius,
    Ok("nuc") => Norm::Nuclear,
    Ok(other) => raise!(PyValueError, "[linalg.norm] The named norms are fro and nuc, not {other:?}."),
    Err(_) => Norm::Order(object.extract()?),
})));

fn triangle(upper: bool) -> Triangle {
    if upper { Triangle::Upper } else { Triangle::Lower }
}

fn named_triangle(name: &str) -> Outcome<Triangle> {
    match name {
        "L" | "l" => Ok(Triangle::Lower),
        "U" | "u" => Ok(Triangle::Upper),
        _ => raise!(PyValueError, "[linalg.eigh] UPLO is L or U, not {name:?}."),
    }
}

operations! {
    /// The lower `L` with `L @ L.T == a`, or the upper `U` with `U.T @ U == a`, from that triangle of `a`.
    fn cholesky(a: Arr, upper: bool = false, *) => linalg::cholesky(&a, triangle(upper));
    /// The inverse of the matrix whose Cholesky factor is `a`.
    fn cholesky_inv(a: Arr, upper: bool = false, *) => linalg::cholesky_inv(&a, triangle(upper));
    /// The cross products of the vectors along `axis`, which has length 3, or 2 for a third part of zero.
    fn cross(a: Arr, b: Arr, axis: isize = -1, *) => linalg::cross(&a, &b, axis);
    /// The determinant of each matrix.
    fn det(a: Arr, *) => linalg::det(&a);
    /// The eigenvalues and, as columns, right eigenvectors of length one. Both are complex.
    fn eig(a: Arr, *) -> (Array, Array) => linalg::eig(&a);
    /// The ascending eigenvalues and the eigenvectors of the Hermitian matrix with triangle `UPLO` of `a`.
    fn eigh(a: Arr, UPLO: &str = "L", *) -> (Array, Array) => linalg::eigh(&a, named_triangle(UPLO)?);
    /// The eigenvalues of `eig` alone.
    fn eigvals(a: Arr, *) => linalg::eigvals(&a);
    /// The eigenvalues of `eigh` alone.
    fn eigvalsh(a: Arr, UPLO: &str = "L", *) => linalg::eigvalsh(&a, named_triangle(UPLO)?);
    /// The inverse of each matrix. Evaluating it raises if one is singular.
    fn inv(a: Arr, *) => linalg::inv(&a);
    /// The least-squares solution of `a @ x == b`, its squared residuals, and the rank and singular values of `a`.
    ///
    /// Singular values up to `rcond` times the largest count as zero; by default, those within rounding.
    fn lstsq(a: Arr, b: Arr, rcond: Option<f64> = None, *) -> Tuple => {
        linalg::lstsq(&a, &b, rcond).map(|fit| Tuple(vec![fit.solution, fit.residuals, fit.rank, fit.singular_values]))
    };
    /// Row numbers `p`, unit lower triangular `L` and upper triangular `U`, with `L[p] @ U == a`.
    fn lu(a: Arr, *) -> (Array, Array, Array) => linalg::lu(&a);
    /// `L` and `U` in one matrix, and the row that each step swapped its own with.
    fn lu_factor(a: Arr, *) -> (Array, Array) => linalg::lu_factor(&a);
    /// The norms of the vectors along one axis or the matrices along two, with NumPy's values of `ord`.
    fn norm(a: Arr, /, ord: Option<Order> = None, axis: Option<Ints> = None, keepdims: bool = false, *)
        => linalg::norm(&a, ord.map(|order| order.0), axis, keepdims);
    /// The Moore-Penrose inverse of each matrix.
    fn pinv(a: Arr, *) => linalg::pinv(&a);
    /// `Q` with orthonormal columns and upper triangular `R`, both as thin as can be, with `Q @ R == a`.
    fn qr(a: Arr, *) -> (Array, Array) => linalg::qr(&a);
    /// The sign of the determinant and the logarithm of its size.
    fn slogdet(a: Arr, *) -> (Array, Array) => linalg::slogdet(&a);
    /// The `x` with `a @ x == b`, where `b` is one vector or has matrices. Batches broadcast.
    fn solve(a: Arr, b: Arr, *) => linalg::solve(&a, &b);
    /// `solve` with one triangle of `a`.
    fn solve_triangular(a: Arr, b: Arr, *, upper: bool = false) => linalg::solve_triangular(&a, &b, triangle(upper));
    /// `U`, the descending singular values and `Vt`; without `compute_uv`, the values alone.
    ///
    /// `U` and `Vt` are square, unless `full_matrices` is false.
    fn svd(a: Arr, compute_uv: bool = true, *, full_matrices: bool = true) -> OneOrTuple => match compute_uv {
        true => linalg::svd(&a, full_matrices).map(|(u, values, vt)| OneOrTuple(vec![u, values, vt])),
        false => linalg::svdvals(&a).map(|values| OneOrTuple(vec![values])),
    };
    /// The inverse of one triangle of `a`.
    fn tri_inv(a: Arr, upper: bool = false, *) => linalg::tri_inv(&a, triangle(upper));
}
