//! Blocked Householder QR, with LAPACK's signs.
//!
//! `faer`'s own drops any column whose remainder is below `16 × rows × ε` of its norm. In `f32` that
//! is an error of 0.2% at a thousand rows, and every column at a million.

use std::ops::Range;

use faer::linalg::matmul::matmul;
use faer::reborrow::{Reborrow, ReborrowMut};
use faer::{Accum, Conj, MatMut, MatRef, Par};

use crate::matrix::{Float, Matrix, product, subtract_multiple, write};
use crate::{Input, Outcome};

const BLOCK: usize = 64;
const LEAF: usize = 8;

/// A factorisation. The reflections of some columns together are `1 - V T Vᵀ`.
pub(crate) struct Qr<T> {
    /// `R`, with leftovers below its diagonal.
    pub upper: Matrix<T>,
    /// `V`, with its ones and zeros written out.
    vectors: Matrix<T>,
    /// The `T` of each block, side by side.
    factors: Matrix<T>,
    par: Par,
}

/// `target -= v × t × vᵀ × target`.
fn reflect<T: Float>(v: MatRef<'_, T>, t: MatRef<'_, T>, mut target: MatMut<'_, T>, par: Par) -> Outcome {
    if target.ncols() > 0 {
        let weights = product(t, product(v.transpose(), target.rb(), par)?.view(), par)?;
        matmul(target.rb_mut(), Accum::Add, v, weights.view(), T::narrow(-1.0), par);
    }
    Ok(())
}

pub(crate) fn dot<T: Float>(a: &[T], b: &[T]) -> T {
    let (a, b) = (faer::RowRef::from_slice(a), faer::ColRef::from_slice(b));
    faer::linalg::matmul::dot::inner_prod(a, Conj::No, b, Conj::No)
}

/// Finds the reflection `1 - scale × v × vᵀ` that leaves only the head of `column`, and puts the new head there.
/// It returns the scale, unless there is nothing to do. The rest of the column is left with any values.
fn reflection<T: Float>(column: &mut [T], v: &mut [T]) -> Option<T> {
    let tail_length = |column: &[T]| faer::ColRef::from_slice(&column[1..]).norm_l2();
    let (mut rest, one, tiny) = (tail_length(column), T::narrow(1.0), T::min_positive_value() / T::epsilon());
    v[0] = one;
    // The length of subnormal numbers is inexact, and sums of huge ones overflow.
    let factor = match column[0].abs().max(rest) {
        size if size < tiny => tiny.recip(),
        size if size > tiny.recip() => T::epsilon(),
        _ => one,
    };
    if factor != one {
        column.iter_mut().for_each(|x| *x *= factor);
        rest = tail_length(column);
    }
    let head = column[0];
    let diagonal = if rest == T::default() { head } else { -head.hypot(rest).copysign(head) };
    column[0] = diagonal / factor;
    (rest != T::default()).then(|| {
        v[1..].iter_mut().zip(&column[1..]).for_each(|(v, &x)| *v = x / (head - diagonal));
        (diagonal - head) / diagonal
    })
}

/// The `V` and `T` of some columns within one block.
fn reflections<'a, T: Float>(
    vectors: &'a Matrix<T>,
    factors: &'a Matrix<T>,
    columns: Range<usize>,
) -> (MatRef<'a, T>, MatRef<'a, T>) {
    let (first, count) = (columns.start, columns.len());
    (vectors.view().get(first.., columns), factors.view().submatrix(first % BLOCK, first, count, count))
}

impl<T: Float> Qr<T> {
    pub fn new(a: MatRef<'_, T>, par: Par) -> Outcome<Self> {
        let steps = a.nrows().min(a.ncols());
        let (vectors, factors) = (Matrix::zeros(a.nrows(), steps)?, Matrix::zeros(BLOCK.min(steps), steps)?);
        let mut qr = Self { upper: Matrix::copy_of(a)?, vectors, factors, par };
        for block in qr.blocks() {
            qr.panel(block.clone())?;
            qr.update(block, a.ncols())?;
        }
        Ok(qr)
    }

    fn blocks(&self) -> impl DoubleEndedIterator<Item = Range<usize>> + use<T> {
        let steps = self.vectors.columns;
        (0..steps).step_by(BLOCK).map(move |first| first..steps.min(first + BLOCK))
    }

    /// Applies the reflections of `columns` to those after them, up to `end`.
    fn update(&mut self, columns: Range<usize>, end: usize) -> Outcome {
        let (v, t) = reflections(&self.vectors, &self.factors, columns.clone());
        reflect(v, t.transpose(), self.upper.view_mut().get_mut(columns.start.., columns.end..end), self.par)
    }

    fn panel(&mut self, columns: Range<usize>) -> Outcome {
        if columns.len() <= LEAF {
            columns.clone().for_each(|column| self.eliminate(column, columns.clone()));
            return Ok(());
        }
        let middle = columns.start + (columns.len() / 2).next_multiple_of(LEAF);
        let (left, right) = (columns.start..middle, middle..columns.end);
        self.panel(left.clone())?;
        self.update(left.clone(), columns.end)?;
        self.panel(right.clone())?;
        let [(v_left, t_left), (v_right, t_right)] =
            [&left, &right].map(|half| reflections(&self.vectors, &self.factors, half.clone()));
        let overlap = product(v_left.get(left.len().., ..).transpose(), v_right, self.par)?;
        let corner = product(product(t_left, overlap.view(), Par::Seq)?.view(), t_right, Par::Seq)?;
        for (j, column) in right.enumerate() {
            left.clone().zip(corner.column(j)).for_each(|(row, &x)| self.factors[(row % BLOCK, column)] = -x);
        }
        Ok(())
    }

    /// Finds the reflection of one column of a leaf, and applies it to the rest of the leaf.
    fn eliminate(&mut self, step: usize, leaf: Range<usize>) {
        let (column, v) =
            (&mut self.upper.column_mut(step)[step..], &mut self.vectors.column_mut(step)[step..]);
        let Some(scale) = reflection(column, v) else { return };
        let v = &self.vectors.column(step)[step..];
        for later in step + 1..leaf.end {
            let column = &mut self.upper.column_mut(later)[step..];
            subtract_multiple(column, scale * dot(v, column), v);
        }
        for earlier in leaf.start..step {
            let overlap = scale * dot(v, &self.vectors.column(earlier)[step..]);
            let (rows, (known, new)) = (leaf.start % BLOCK..step % BLOCK, self.factors.pair(earlier, step));
            subtract_multiple(&mut new[rows.clone()], overlap, &known[rows]);
        }
        self.factors[(step % BLOCK, step)] = scale;
    }

    /// Multiplies `target` by the full `Q`. With `triangular`, it is zero below its diagonal.
    pub fn apply(&self, target: &mut Matrix<T>, triangular: bool) -> Outcome {
        self.blocks().rev().try_for_each(|block| {
            let (v, t) = reflections(&self.vectors, &self.factors, block.clone());
            let first = if triangular { block.start } else { 0 };
            reflect(v, t, target.view_mut().get_mut(block.start.., first..), self.par)
        })
    }

    pub fn r(&self, row: usize, column: usize) -> T {
        if row <= column { self.upper[(row, column)] } else { T::default() }
    }
}

pub(crate) fn factor<T: Float>(a: Input<'_, T>, q: &mut [T], r: &mut [T]) -> Outcome {
    let qr = Qr::new(a.view(), a.par())?;
    let mut thin = Matrix::zeros(a.rows(), qr.vectors.columns)?;
    (0..thin.columns).for_each(|step| thin[(step, step)] = T::narrow(1.0));
    qr.apply(&mut thin, true)?;
    write(q, thin.columns, |row, column| thin[(row, column)]);
    write(r, a.columns, |row, column| qr.r(row, column));
    Ok(())
}
