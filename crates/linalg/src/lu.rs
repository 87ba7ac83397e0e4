//! LU factorisation with partial pivoting, and what follows from it.

use faer::dyn_stack::MemStack;
use faer::linalg::lu::partial_pivoting::{factor as pivoting, inverse as inversion};
use faer::linalg::triangular_solve as triangular;
use faer::perm::PermRef;
use faer::{MatMut, MatRef, Par};

use crate::matrix::{Float, Matrix, listed, stack, subtract_multiple, write};
use crate::{Failure, Input, Outcome};

/// The size up to which plain loops beat `faer`'s blocked ones.
const SMALL: usize = 24;

struct Lu<T> {
    factors: Matrix<T>,
    /// The row of the input that each row comes from.
    order: Vec<usize>,
    swaps: usize,
}

impl<T: Float> Lu<T> {
    fn new(a: Input<'_, T>) -> Outcome<Self> {
        let (rows, par) = (a.rows(), a.par());
        let start =
            || Ok(Self { factors: Matrix::copy_of(a.view())?, order: listed(rows, |row| row)?, swaps: 0 });
        if rows.min(a.columns) > SMALL {
            let mut lu: Self = start()?;
            let mut memory =
                stack(pivoting::lu_in_place_scratch::<usize, T>(rows, a.columns, par, Default::default()))?;
            let (inverse, memory) = (&mut listed(rows, |_| 0)?, MemStack::new(&mut memory));
            let (info, _) = pivoting::lu_in_place(
                lu.factors.view_mut(),
                &mut lu.order,
                inverse,
                par,
                memory,
                Default::default(),
            );
            lu.swaps = info.transposition_count;
            // `faer` multiplies by the reciprocal of each pivot, even of zero.
            if lu.pivots().all(|pivot| pivot.is_normal()) || a.elements.iter().any(|x| !x.is_finite()) {
                return Ok(lu);
            }
        }
        start().map(Self::eliminate)
    }

    fn eliminate(mut self) -> Self {
        let (a, zero) = (&mut self.factors, T::default());
        for step in 0..a.rows.min(a.columns) {
            let column = a.column(step);
            // NaN is taken too, or a zero above it would hide it.
            let beats =
                |row: usize, best: usize| column[row].abs() > column[best].abs() || column[row].is_nan();
            let larger = |best: usize, row: usize| if beats(row, best) { row } else { best };
            let best = (step..a.rows).fold(step, larger);
            if best != step {
                (0..a.columns).for_each(|column| a.column_mut(column).swap(step, best));
                self.order.swap(step, best);
                self.swaps += 1;
            }
            let pivot = a[(step, step)];
            if pivot != zero {
                a.column_mut(step)[step + 1..].iter_mut().for_each(|x| *x /= pivot);
                for later in step + 1..a.columns {
                    let (multipliers, column) = a.pair(step, later);
                    let factor = column[step];
                    subtract_multiple(&mut column[step + 1..], factor, &multipliers[step + 1..]);
                }
            }
        }
        self
    }

    fn pivots(&self) -> impl Iterator<Item = T> {
        (0..self.factors.rows.min(self.factors.columns)).map(|step| self.factors[(step, step)])
    }

    fn regular(self) -> Outcome<Self> {
        if self.pivots().any(|pivot| pivot == T::default()) { Err(Failure::Singular) } else { Ok(self) }
    }

    fn determinant(&self) -> f64 {
        let sign = if self.swaps.is_multiple_of(2) { 1.0 } else { -1.0 };
        let pivots = || self.pivots().map(Into::<f64>::into);
        let product = pivots().fold(sign, |product, pivot| product * pivot);
        if product.is_normal() {
            return product;
        }
        // It may have overflowed or vanished only on the way.
        let magnitude = pivots().map(|pivot| pivot.abs().ln()).sum::<f64>().exp();
        if magnitude == 0.0 {
            0.0
        } else {
            pivots().fold(sign, |sign, pivot| sign * pivot.signum()) * magnitude
        }
    }

    /// Solves in place, for a right side whose rows are in the order of the factors.
    fn substitute(&self, x: &mut [T], par: Par) {
        substitute(self.factors.view(), Triangle::UnitLower, x, par);
        substitute(self.factors.view(), Triangle::Upper, x, par);
    }

    fn invert(&self, out: &mut [T], par: Par) -> Outcome {
        let size = self.order.len();
        if size <= SMALL || has_tiny_pivot(self.factors.view()) {
            write(out, size, |row, column| T::narrow(f64::from(u8::from(self.order[row] == column))));
            self.substitute(out, par);
            return Ok(());
        }
        let mut places = vec![0; size];
        self.order.iter().enumerate().for_each(|(place, &row)| places[row] = place);
        let (order, factors) = (PermRef::new_checked(&self.order, &places, size), self.factors.view());
        let mut memory = stack(inversion::inverse_scratch::<usize, T>(size, par))?;
        let out = MatMut::from_row_major_slice_mut(out, size, size);
        inversion::inverse(out, factors, factors, order, par, MemStack::new(&mut memory));
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Triangle {
    Lower,
    UnitLower,
    Upper,
}

/// `faer` multiplies by the reciprocal of each pivot, which for these overflows.
fn has_tiny_pivot<T: Float>(a: MatRef<'_, T>) -> bool {
    (0..a.nrows()).any(|step| a[(step, step)].is_subnormal())
}

fn substitute<T: Float>(a: MatRef<'_, T>, triangle: Triangle, x: &mut [T], par: Par) {
    let (size, width) = (a.nrows(), x.len() / a.nrows());
    if (size > SMALL || width > 4 * SMALL) && !has_tiny_pivot(a) {
        let x = MatMut::from_row_major_slice_mut(x, size, width);
        return match triangle {
            Triangle::Lower => triangular::solve_lower_triangular_in_place(a, x, par),
            Triangle::UnitLower => triangular::solve_unit_lower_triangular_in_place(a, x, par),
            Triangle::Upper => triangular::solve_upper_triangular_in_place(a, x, par),
        };
    }
    for turn in 0..size {
        let row = if triangle == Triangle::Upper { size - 1 - turn } else { turn };
        let (above, rest) = x.split_at_mut(row * width);
        let (own, below) = rest.split_at_mut(width);
        let (known, first) = if triangle == Triangle::Upper { (below, row + 1) } else { (above, 0) };
        for index in 0..turn {
            subtract_multiple(own, a[(row, first + index)], &known[index * width..][..width]);
        }
        if triangle != Triangle::UnitLower {
            let pivot = a[(row, row)];
            own.iter_mut().for_each(|x| *x /= pivot);
        }
    }
}

pub(crate) fn factor<T: Float>(
    a: Input<'_, T>,
    factors: &mut [T],
    pivots: &mut [u32],
    order: &mut [u32],
) -> Outcome {
    let lu = Lu::new(a)?;
    write(factors, a.columns, |row, column| lu.factors[(row, column)]);
    // Replays the swaps that bring the rows into their order.
    let mut places = listed(order.len(), |row| row as u32)?;
    order.copy_from_slice(&places);
    for (step, pivot) in pivots.iter_mut().enumerate() {
        *pivot = places[lu.order[step]];
        places[order[step] as usize] = *pivot;
        order.swap(step, *pivot as usize);
    }
    Ok(())
}

pub(crate) fn solve<T: Float>(a: Input<'_, T>, b: &[T], x: &mut [T]) -> Outcome {
    let (lu, width) = (Lu::new(a)?.regular()?, b.len() / a.columns);
    for (to, &row) in x.chunks_exact_mut(width).zip(&lu.order) {
        to.copy_from_slice(&b[row * width..][..width]);
    }
    lu.substitute(x, a.par());
    Ok(())
}

pub(crate) fn solve_triangular<T: Float>(a: Input<'_, T>, upper: bool, b: &[T], x: &mut [T]) -> Outcome {
    if a.elements.iter().step_by(a.columns + 1).any(|&pivot| pivot == T::default()) {
        return Err(Failure::Singular);
    }
    x.copy_from_slice(b);
    substitute(a.view(), if upper { Triangle::Upper } else { Triangle::Lower }, x, a.par());
    Ok(())
}

pub(crate) fn inverse<T: Float>(a: Input<'_, T>, out: &mut [T]) -> Outcome {
    Lu::new(a)?.regular()?.invert(out, a.par())
}

pub(crate) fn determinant<T: Float>(a: Input<'_, T>) -> Outcome<T> {
    Ok(T::narrow(Lu::new(a)?.determinant()))
}

/// The errors of determinant and inverse cancel in their product, however near to singular the
/// matrix is. So zero pivots are nudged, in double precision, which has the range for that.
pub(crate) fn adjugate<T: Float>(a: Input<'_, T>, out: &mut [T]) -> Outcome {
    let mut wide = Matrix::<f64>::zeros(a.elements.len(), 1)?;
    let wide = wide.column_mut(0);
    wide.iter_mut().zip(a.elements).for_each(|(wide, &x)| *wide = x.into());
    let largest = wide.iter().fold(0.0, |largest: f64, x| largest.max(x.abs()));
    let mut lu = Lu::new(Input { elements: wide, columns: a.columns, threads: a.threads })?;
    for step in 0..a.columns {
        if lu.factors[(step, step)] == 0.0 {
            lu.factors[(step, step)] = 2f64.powi(-160) * if largest > 0.0 { largest } else { 1.0 };
        }
    }
    lu.invert(wide, a.par())?;
    let determinant = lu.determinant();
    for (out, &x) in out.iter_mut().zip(&*wide) {
        *out = T::narrow(if determinant == 0.0 { 0.0 } else { determinant * x });
    }
    Ok(())
}
