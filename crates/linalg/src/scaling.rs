//! Matrices are scaled to about one before their spectrum is sought, so that nothing overflows.

use faer::MatRef;

use crate::Outcome;
use crate::matrix::{Float, Matrix, Scalar};

/// A power of two near the largest element, or `None` if any is not finite.
pub(crate) fn magnitude<'a, T: Scalar<Real: Float>>(
    elements: impl IntoIterator<Item = &'a T>,
) -> Option<f64> {
    let (mut largest, mut finite) = (0f64, true);
    for element in elements {
        finite &= T::is_finite_impl(element);
        largest = largest.max(T::abs1_impl(element).into());
    }
    let limit = if size_of::<T::Real>() == 4 { 120.0 } else { 1000.0 };
    finite.then(|| largest.log2().round().clamp(-limit, limit).exp2())
}

pub(crate) fn scaled<T: Scalar<Real: Float>>(a: MatRef<'_, T>, magnitude: f64) -> Outcome<Matrix<T>> {
    let factor = T::Real::narrow(magnitude.recip());
    Matrix::mapped(a, |x| T::mul_real_impl(&x, &factor))
}

/// Writes a column of real `values` of the scaled matrix as those of the given one.
pub(crate) fn unscale<T: Scalar<Real: Float>>(out: &mut [T::Real], values: &Matrix<T>, magnitude: f64) {
    for (out, value) in out.iter_mut().zip(values.column(0)) {
        *out = T::Real::narrow(T::real_part_impl(value).into() * magnitude);
    }
}

/// The results for a matrix that is not finite.
pub(crate) fn undefined<'a, V: Scalar, T: Scalar>(
    values: &mut [V],
    vectors: impl IntoIterator<Item = &'a mut [T]>,
) -> Outcome {
    values.fill(V::nan_impl());
    vectors.into_iter().for_each(|vectors| vectors.fill(T::nan_impl()));
    Ok(())
}
