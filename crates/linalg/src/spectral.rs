//! Singular values and eigenvalues. Matrices are scaled to about one first, so nothing overflows.

use faer::dyn_stack::MemStack;
use faer::linalg::evd::{self, ComputeEigenvectors};
use faer::linalg::svd::{self, ComputeSvdVectors, SvdParams};
use faer::{Auto, MatRef, Par};
use num_complex::{Complex32, Complex64};

use crate::matrix::{Float, Matrix, Scalar, stack, write};
use crate::qr::Qr;
use crate::{Failure, Input, Outcome, bisection};

/// A power of two near the largest element, or `None` if any is not finite.
fn magnitude<'a, T: Scalar<Real: Float>>(elements: impl IntoIterator<Item = &'a T>) -> Option<f64> {
    let (mut largest, mut finite) = (0f64, true);
    for element in elements {
        finite &= T::is_finite_impl(element);
        largest = largest.max(T::abs1_impl(element).into());
    }
    let limit = if size_of::<T::Real>() == 4 { 120.0 } else { 1000.0 };
    finite.then(|| largest.log2().round().clamp(-limit, limit).exp2())
}

fn scaled<T: Scalar<Real: Float>>(a: MatRef<'_, T>, magnitude: f64) -> Outcome<Matrix<T>> {
    let factor = T::Real::narrow(magnitude.recip());
    Matrix::mapped(a, |x| T::mul_real_impl(&x, &factor))
}

fn unscale<T: Scalar<Real: Float>>(out: &mut [T::Real], values: &Matrix<T>, magnitude: f64) {
    for (out, value) in out.iter_mut().zip(values.column(0)) {
        *out = T::Real::narrow(T::real_part_impl(value).into() * magnitude);
    }
}

fn undefined<'a, V: Scalar, T: Scalar>(
    values: &mut [V],
    vectors: impl IntoIterator<Item = &'a mut [T]>,
) -> Outcome {
    values.fill(V::nan_impl());
    vectors.into_iter().for_each(|vectors| vectors.fill(T::nan_impl()));
    Ok(())
}

fn wanted<T>(vectors: &Option<T>) -> ComputeEigenvectors {
    if vectors.is_some() { ComputeEigenvectors::Yes } else { ComputeEigenvectors::No }
}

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
        return Ok((bisection::singular_values(tall, par)?, None));
    }
    // Never through `faer`'s QR: see that module.
    let params = SvdParams { qr_ratio_threshold: f64::INFINITY, ..<SvdParams as Auto<T>>::auto() };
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
        return decompose(a, widths, par);
    }
    let (qr, mut square) = (Qr::new(a, par)?, Matrix::zeros(size, size)?);
    (0..size).for_each(|j| (0..=j).for_each(|i| square[(i, j)] = qr.r(i, j)));
    let (values, vectors) = decompose(square.view(), widths.map(|_| [size; 2]), par)?;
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

pub(crate) fn svd(
    a: Input<'_, Complex32>,
    values: &mut [f32],
    vectors: Option<[&mut [Complex32]; 2]>,
) -> Outcome {
    svd_by(decompose, a, values, vectors)
}

pub(crate) fn svd_real<T: Float>(
    a: Input<'_, T>,
    values: &mut [T],
    vectors: Option<[&mut [T]; 2]>,
) -> Outcome {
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

pub(crate) fn eigh<T: Scalar<Real: Float>>(
    a: Input<'_, T>,
    values: &mut [T::Real],
    vectors: Option<&mut [T]>,
) -> Outcome {
    let (size, par) = (a.columns, a.par());
    let lower = a.elements.chunks(size).enumerate().flat_map(|(row, elements)| &elements[..=row]);
    let Some(magnitude) = magnitude(lower) else { return undefined(values, vectors) };
    let (mut matrix, mut found) = (scaled(a.view(), magnitude)?, Matrix::zeros(size, 1)?);
    for step in 0..size {
        matrix[(step, step)] = T::from_real_impl(&T::real_part_impl(&matrix[(step, step)]));
    }
    if vectors.is_none() && size >= bisection::LEAST_SIZE {
        unscale(values, &bisection::eigenvalues(matrix, par)?, magnitude);
        return Ok(());
    }
    let mut basis = vectors.as_ref().map(|_| Matrix::zeros(size, size)).transpose()?;
    let mut memory =
        stack(evd::self_adjoint_evd_scratch::<T>(size, wanted(&basis), par, Default::default()))?;
    let (diagonal, u) = (found.view_mut().col_mut(0).as_diagonal_mut(), basis.as_mut().map(Matrix::view_mut));
    evd::self_adjoint_evd(matrix.view(), diagonal, u, par, MemStack::new(&mut memory), Default::default())
        .map_err(|_| Failure::Diverged)?;
    unscale(values, &found, magnitude);
    if let Some((out, basis)) = vectors.zip(basis) {
        write(out, size, |i, j| basis[(i, j)]);
    }
    Ok(())
}

/// Writes an eigenvector with length one and its largest element real.
fn write_vector(out: &mut [Complex32], column: usize, size: usize, element: impl Fn(usize) -> Complex64) {
    let largest =
        (0..size).map(&element).fold(Complex64::ZERO, |a, b| if b.norm() > a.norm() { b } else { a });
    let length = (0..size).map(|row| element(row).fdiv(largest).norm_sqr()).sum::<f64>().sqrt();
    for row in 0..size {
        let unit = element(row).fdiv(largest) / length;
        out[row * size + column] = Complex32::new(unit.re as f32, unit.im as f32);
    }
}

/// In double precision whatever the input's, since the time goes into scalar code either way.
pub(crate) fn eig_real<T: Float>(
    a: Input<'_, T>,
    values: &mut [Complex32],
    mut vectors: Option<&mut [Complex32]>,
) -> Outcome {
    let (size, par) = (a.columns, a.par());
    let Some(magnitude) = magnitude(a.elements) else { return undefined(values, vectors) };
    let matrix = Matrix::<f64>::mapped(a.view(), |x| x.into() / magnitude)?;
    let mut parts = [Matrix::zeros(size, 1)?, Matrix::zeros(size, 1)?];
    let mut basis = vectors.as_ref().map(|_| Matrix::zeros(size, size)).transpose()?;
    let mut memory = stack(evd::evd_scratch::<f64>(
        size,
        ComputeEigenvectors::No,
        wanted(&basis),
        par,
        Default::default(),
    ))?;
    let [re, im] = parts.each_mut().map(|part| part.view_mut().col_mut(0).as_diagonal_mut());
    let u = basis.as_mut().map(Matrix::view_mut);
    evd::evd_real(matrix.view(), re, im, None, u, par, MemStack::new(&mut memory), Default::default())
        .map_err(|_| Failure::Diverged)?;
    let mut first = 0;
    while first < size {
        // A conjugate pair shares two columns: a real and an imaginary part.
        let [re, im] = parts.each_ref().map(|part| part[(first, 0)] * magnitude);
        let signs: &[f64] = if im == 0.0 { &[0.0] } else { &[1.0, -1.0] };
        for (column, sign) in (first..).zip(signs) {
            values[column] = Complex32::new(re as f32, (sign * im.abs()) as f32);
            if let Some((out, u)) = vectors.as_deref_mut().zip(basis.as_ref()) {
                let imaginary = |row| sign * im.signum() * u[(row, first + signs.len() - 1)];
                write_vector(out, column, size, |row| Complex64::new(u[(row, first)], imaginary(row)));
            }
        }
        first += signs.len();
    }
    Ok(())
}

pub(crate) fn eig_complex(
    a: Input<'_, Complex32>,
    values: &mut [Complex32],
    vectors: Option<&mut [Complex32]>,
) -> Outcome {
    let (size, par) = (a.columns, a.par());
    let Some(magnitude) = magnitude(a.elements) else { return undefined(values, vectors) };
    let mut basis = vectors.as_ref().map(|_| Matrix::zeros(size, size)).transpose()?;
    let mut memory = stack(evd::evd_scratch::<Complex32>(
        size,
        ComputeEigenvectors::No,
        wanted(&basis),
        par,
        Default::default(),
    ))?;
    let (diagonal, u) =
        (faer::ColMut::from_slice_mut(values).as_diagonal_mut(), basis.as_mut().map(Matrix::view_mut));
    evd::evd_cplx(
        scaled(a.view(), magnitude)?.view(),
        diagonal,
        None,
        u,
        par,
        MemStack::new(&mut memory),
        Default::default(),
    )
    .map_err(|_| Failure::Diverged)?;
    values.iter_mut().for_each(|value| *value *= magnitude as f32);
    if let Some((out, u)) = vectors.zip(basis) {
        for column in 0..size {
            write_vector(out, column, size, |row| {
                Complex64::new(u[(row, column)].re.into(), u[(row, column)].im.into())
            });
        }
    }
    Ok(())
}
