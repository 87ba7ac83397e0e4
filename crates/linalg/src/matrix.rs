//! Working matrices and memory whose allocation can fail, and the element types.

use faer::dyn_stack::{MemBuffer, StackReq};
use faer::traits::{ComplexField, RealField};
use faer::{Accum, MatMut, MatRef, Par};

use crate::{Failure, Outcome};

/// An element of a matrix.
pub(crate) trait Scalar: ComplexField + Copy + Default + 'static {}

impl<T: ComplexField + Copy + Default + 'static> Scalar for T {}

/// A real one.
pub(crate) trait Float: Scalar + RealField + num_traits::Float + Into<f64> {
    fn narrow(value: f64) -> Self {
        Self::from_f64_impl(value)
    }
}

impl Float for f32 {}
impl Float for f64 {}

/// A matrix stored column by column, which is what `faer` is fastest on.
pub(crate) struct Matrix<T> {
    elements: Vec<T>,
    pub rows: usize,
    pub columns: usize,
    stride: usize,
}

impl<T: Scalar> Matrix<T> {
    pub fn zeros(rows: usize, columns: usize) -> Outcome<Self> {
        // An odd number of cache lines, so that columns do not compete for the same cache sets.
        let stride = if rows < 64 { rows } else { (rows.div_ceil(16) | 1) * 16 };
        let elements = listed(stride.saturating_mul(columns), |_| T::default())?;
        Ok(Self { elements, rows, columns, stride })
    }

    pub fn mapped<S: Copy>(from: MatRef<'_, S>, function: impl Fn(S) -> T) -> Outcome<Self> {
        let mut matrix = Self::zeros(from.nrows(), from.ncols())?;
        by_blocks(from.nrows(), from.ncols(), |i, j| matrix[(i, j)] = function(from[(i, j)]));
        Ok(matrix)
    }

    pub fn copy_of(from: MatRef<'_, T>) -> Outcome<Self> {
        Self::mapped(from, |element| element)
    }

    pub fn view(&self) -> MatRef<'_, T> {
        MatRef::from_column_major_slice_with_stride(&self.elements, self.rows, self.columns, self.stride)
    }

    pub fn view_mut(&mut self) -> MatMut<'_, T> {
        MatMut::from_column_major_slice_with_stride_mut(
            &mut self.elements,
            self.rows,
            self.columns,
            self.stride,
        )
    }

    pub fn column(&self, column: usize) -> &[T] {
        &self.elements[column * self.stride..][..self.rows]
    }

    pub fn column_mut(&mut self, column: usize) -> &mut [T] {
        &mut self.elements[column * self.stride..][..self.rows]
    }

    /// A column and a later one.
    pub fn pair(&mut self, first: usize, later: usize) -> (&[T], &mut [T]) {
        let (before, after) = self.elements.split_at_mut(later * self.stride);
        (&before[first * self.stride..][..self.rows], &mut after[..self.rows])
    }
}

impl<T> std::ops::Index<(usize, usize)> for Matrix<T> {
    type Output = T;

    fn index(&self, (row, column): (usize, usize)) -> &T {
        &self.elements[column * self.stride + row]
    }
}

impl<T> std::ops::IndexMut<(usize, usize)> for Matrix<T> {
    fn index_mut(&mut self, (row, column): (usize, usize)) -> &mut T {
        &mut self.elements[column * self.stride + row]
    }
}

/// Visits every place in an order that suits the cache whichever way a matrix is stored.
fn by_blocks(rows: usize, columns: usize, mut visit: impl FnMut(usize, usize)) {
    const SIDE: usize = 8;
    for left in (0..columns).step_by(SIDE) {
        for row in 0..rows {
            (left..columns.min(left + SIDE)).for_each(|column| visit(row, column));
        }
    }
}

/// Fills a row-major result.
pub(crate) fn write<T>(out: &mut [T], columns: usize, element: impl Fn(usize, usize) -> T) {
    by_blocks(columns, out.len() / columns, |j, i| out[i * columns + j] = element(i, j));
}

/// `target -= factor × source`.
pub(crate) fn subtract_multiple<T: Scalar>(target: &mut [T], factor: T, source: &[T]) {
    target.iter_mut().zip(source).for_each(|(target, &source)| *target -= factor * source);
}

pub(crate) fn stack(size: StackReq) -> Outcome<MemBuffer> {
    MemBuffer::try_new(size).map_err(|_| Failure::Memory)
}

/// A list of the `element` at each of `count` places.
pub(crate) fn listed<T>(count: usize, element: impl FnMut(usize) -> T) -> Outcome<Vec<T>> {
    let mut list = Vec::new();
    list.try_reserve_exact(count).map_err(|_| Failure::Memory)?;
    list.extend((0..count).map(element));
    Ok(list)
}

pub(crate) fn product<T: Scalar>(a: MatRef<'_, T>, b: MatRef<'_, T>, par: Par) -> Outcome<Matrix<T>> {
    let mut out = Matrix::zeros(a.nrows(), b.ncols())?;
    faer::linalg::matmul::matmul(out.view_mut(), Accum::Replace, a, b, T::one_impl(), par);
    Ok(out)
}

/// Numbers between -1 and 1 with no pattern, the same on every run.
pub(crate) fn scattered() -> impl Iterator<Item = f64> {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(next(&1), next).map(|state| state.cast_signed() as f64 / i64::MAX as f64)
}
