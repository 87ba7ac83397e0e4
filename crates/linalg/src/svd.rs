//! Singular values and vectors, and the pseudo-inverse.

use faer::dyn_stack::MemStack;
use faer::linalg::svd::{self, ComputeSvdVectors, SvdParams};
use faer::{Auto, MatRef, Par};
use num_complex::Complex32;

use crate::matrix::{Float, Matrix, Scalar, product, scattered, stack, write};
use crate::qr::Qr;
use crate::scaling::{magnitude, scaled, undefined, unscale};
use crate::{Failure, Input, Outcome, bidiagonal, bisection};

/// The singular values as a column, and `U` and `V` if their `widths` are given.
type Decomposition<T> = (Matrix<T>, Option<[Matrix<T>; 2]>);

fn decompose<T: Scalar<Real: Float>>(
    a: MatRef<'_, T>,
    widths: Option<[usize; 2]>,
    par: Par,
) -> Outcome<Decomposition<T>> {
    let (rows, columns) = a.shape();
    if widths.is_none() && rows.min(columns) >= bisection::LEAST_SIZE {
        let tall = Matrix::copy_of(if rows < columns { a.transpose() } else { a })?;
        return Ok((bisection::singular_values(&bidiagonal::by_library(tall, par)?)?, None));
    }
    // Never through `faer`'s QR: see that module.
    let params = SvdParams { qr_ratio_threshold: f64::INFINITY, ..<SvdParams as Auto<T>>::auto() };
    // Its divide and conquer can go wrong unnoticed, if singular values differ by many orders of magnitude.
    match iterate(a, widths, par, params) {
        Ok(found) if rows.min(columns) < params.recursion_threshold || holds(a, &found)? => Ok(found),
        Err(Failure::Memory) => Err(Failure::Memory),
        _ => iterate(a, widths, par, SvdParams { recursion_threshold: usize::MAX, ..params }),
    }
}

/// Whether the values descend and, on one test vector, `U` and `V` are orthonormal and `a × V` is `U × S`.
fn holds<T: Scalar<Real: Float>>(a: MatRef<'_, T>, (values, vectors): &Decomposition<T>) -> Outcome<bool> {
    let Some([u, v]) = vectors else { return Ok(true) };
    let (count, times) = (values.rows, |a: MatRef<'_, T>, x: &Matrix<T>| product(a, x.view(), Par::Seq));
    let (u, v) = (u.view().subcols(0, count), v.view().subcols(0, count));
    let (mut x, mut stretched) = (Matrix::zeros(count, 1)?, Matrix::zeros(count, 1)?);
    for (row, number) in (0..count).zip(scattered()) {
        x[(row, 0)] = T::from_f64_impl(number.signum());
        stretched[(row, 0)] = x[(row, 0)] * values[(row, 0)];
    }
    let tolerance = 4.0 * count as f64 * <T::Real as num_traits::Float>::epsilon().into();
    let agree = |left: &Matrix<T>, right: &Matrix<T>, scale: f64| {
        let gaps = left.column(0).iter().zip(right.column(0)).map(|(&l, &r)| T::abs2_impl(&(l - r)).into());
        gaps.sum::<f64>().sqrt() <= tolerance * scale
    };
    let is_orthonormal = |basis: MatRef<'_, T>| {
        // `x` is real, so it is also what the conjugate of `basisᴴ × basis × x` should be.
        let conjugate = Matrix::mapped(times(basis, &x)?.view(), |element| T::conj_impl(&element))?;
        Ok(agree(&times(basis.transpose(), &conjugate)?, &x, 1.0))
    };
    let largest = T::real_part_impl(&values[(0, 0)]).into();
    Ok(values.column(0).iter().map(T::real_part_impl).is_sorted_by(|a, b| a >= b)
        && is_orthonormal(u)?
        && is_orthonormal(v)?
        && agree(&times(a, &times(v, &x)?)?, &times(u, &stretched)?, largest))
}

fn iterate<T: Scalar<Real: Float>>(
    a: MatRef<'_, T>,
    widths: Option<[usize; 2]>,
    par: Par,
    params: SvdParams,
) -> Outcome<Decomposition<T>> {
    let (rows, columns) = a.shape();
    let mut values = Matrix::zeros(rows.min(columns), 1)?;
    let (mut vectors, which) = match widths {
        None => (None, ComputeSvdVectors::No),
        Some([left, right]) => {
            let which = if left == right { ComputeSvdVectors::Thin } else { ComputeSvdVectors::Full };
            (Some([Matrix::zeros(rows, left)?, Matrix::zeros(columns, right)?]), which)
        }
    };
    let mut memory = stack(svd::svd_scratch::<T>(rows, columns, which, which, par, params.into()))?;
    let (u, v) = vectors.as_mut().map(|[u, v]| (u.view_mut(), v.view_mut())).unzip();
    let diagonal = values.view_mut().col_mut(0).as_diagonal_mut();
    svd::svd(a, diagonal, u, v, par, MemStack::new(&mut memory), params.into())
        .map_err(|_| Failure::Diverged)?;
    Ok((values, vectors))
}

/// The same for a real matrix that is not long.
fn decompose_squarish<T: Float>(
    a: MatRef<'_, T>,
    widths: Option<[usize; 2]>,
    par: Par,
) -> Outcome<Decomposition<T>> {
    let (rows, columns) = a.shape();
    if widths.is_some()
        || rows.min(columns) < bisection::LEAST_SIZE
        || !bidiagonal::suits(rows * columns, par)
    {
        return decompose(a, widths, par);
    }
    let diagonals = bidiagonal::in_one_pass(if rows < columns { a.transpose() } else { a })?;
    Ok((bisection::singular_values(&diagonals)?, None))
}

/// Reduces a long matrix to a square one first.
fn decompose_real<T: Float>(
    a: MatRef<'_, T>,
    widths: Option<[usize; 2]>,
    par: Par,
) -> Outcome<Decomposition<T>> {
    let (rows, size) = a.shape();
    if size >= 2 * rows {
        let (values, vectors) = decompose_real(a.transpose(), widths.map(|[u, v]| [v, u]), par)?;
        return Ok((values, vectors.map(|[u, v]| [v, u])));
    } else if rows < 2 * size {
        return decompose_squarish(a, widths, par);
    }
    let (qr, mut square) = (Qr::new(a, par)?, Matrix::zeros(size, size)?);
    (0..size).for_each(|j| (0..=j).for_each(|i| square[(i, j)] = qr.r(i, j)));
    let (values, vectors) = decompose_squarish(square.view(), widths.map(|_| [size; 2]), par)?;
    let Some(([small, v], [width, _])) = vectors.zip(widths) else { return Ok((values, None)) };
    let mut u = Matrix::zeros(rows, width)?;
    (0..size).for_each(|j| u.column_mut(j)[..size].copy_from_slice(small.column(j)));
    (size..width).for_each(|j| u[(j, j)] = T::narrow(1.0));
    qr.apply(&mut u, false)?;
    Ok((values, Some([u, v])))
}

fn svd_by<T: Scalar<Real: Float>>(
    method: impl Fn(MatRef<'_, T>, Option<[usize; 2]>, Par) -> Outcome<Decomposition<T>>,
    a: Input<'_, T>,
    values: &mut [T::Real],
    vectors: Option<[&mut [T]; 2]>,
) -> Outcome {
    let Some(magnitude) = magnitude(a.elements) else {
        return undefined(values, vectors.into_iter().flatten());
    };
    let widths = vectors.as_ref().map(|[u, vh]| [u.len() / a.rows(), vh.len() / a.columns]);
    let (found, factors) = method(scaled(a.view(), magnitude)?.view(), widths, a.par())?;
    unscale(values, &found, magnitude);
    if let Some(([left, right], [u, v])) = vectors.zip(factors) {
        write(left, u.columns, |i, j| u[(i, j)]);
        write(right, v.rows, |i, j| T::conj_impl(&v[(j, i)]));
    }
    Ok(())
}

pub(crate) fn complex(
    a: Input<'_, Complex32>,
    values: &mut [f32],
    vectors: Option<[&mut [Complex32]; 2]>,
) -> Outcome {
    svd_by(decompose, a, values, vectors)
}

pub(crate) fn real<T: Float>(a: Input<'_, T>, values: &mut [T], vectors: Option<[&mut [T]; 2]>) -> Outcome {
    svd_by(decompose_real, a, values, vectors)
}

pub(crate) fn pseudo_inverse<T: Float>(a: Input<'_, T>, cutoff: f64, out: &mut [T]) -> Outcome {
    let Some(magnitude) = magnitude(a.elements) else { return undefined::<T, T>(out, None) };
    let count = a.rows().min(a.columns);
    let (values, vectors) = decompose_real(scaled(a.view(), magnitude)?.view(), Some([count; 2]), a.par())?;
    let [u, mut v] = vectors.expect("they were asked for");
    for (column, &value) in values.column(0).iter().enumerate() {
        let kept = value.into() > cutoff * values[(0, 0)].into();
        let factor = T::narrow(if kept { (value.into() * magnitude).recip() } else { 0.0 });
        v.column_mut(column).iter_mut().for_each(|x| *x *= factor);
    }
    let out = faer::MatMut::from_row_major_slice_mut(out, a.columns, a.rows());
    faer::linalg::matmul::matmul(
        out,
        faer::Accum::Replace,
        v.view(),
        u.view().transpose(),
        T::narrow(1.0),
        a.par(),
    );
    Ok(())
}
