//! Cholesky factorisation, also of matrices that are only semi-definite.

use faer::dyn_stack::MemStack;
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};

use crate::matrix::{Float, Matrix, stack, subtract_multiple, write};
use crate::{Failure, Input, Outcome};

pub(crate) fn factor<T: Float>(a: Input<'_, T>, out: &mut [T]) -> Outcome {
    let (size, par) = (a.columns, a.par());
    let mut lower = Matrix::copy_of(a.view())?;
    let mut memory = stack(cholesky_in_place_scratch::<T>(size, par, Default::default()))?;
    let memory = MemStack::new(&mut memory);
    if cholesky_in_place(lower.view_mut(), Default::default(), par, memory, Default::default()).is_ok() {
        write(out, size, |row, column| if column <= row { lower[(row, column)] } else { T::default() });
    } else if (0..size).any(|row| a.elements[row * size..][..=row].iter().any(|x| !x.is_finite())) {
        write(out, size, |row, column| if column <= row { T::nan() } else { T::default() });
    } else {
        let lower = semi_definite(a)?;
        write(out, size, |row, column| T::narrow(if column <= row { lower[(row, column)] } else { 0.0 }));
    }
    Ok(())
}

/// Gives a column of zeros wherever what is left of the matrix is zero but for rounding.
fn semi_definite<T: Float>(a: Input<'_, T>) -> Outcome<Matrix<f64>> {
    let (size, epsilon): (_, f64) = (a.columns, T::epsilon().into());
    let mut lower = Matrix::<f64>::mapped(a.view(), Into::into)?;
    let diagonal: Vec<f64> = (0..size).map(|step| lower[(step, step)].abs()).collect();
    for step in 0..size {
        let pivot = lower[(step, step)];
        let column = &mut lower.column_mut(step)[step..];
        if pivot <= epsilon * diagonal[step] {
            let noise = |other: f64| epsilon.sqrt() * (diagonal[step] * other).sqrt();
            if column.iter().zip(&diagonal[step..]).any(|(x, &other)| x.abs() > noise(other)) {
                return Err(Failure::Indefinite);
            }
            column.fill(0.0);
            continue;
        }
        column.iter_mut().for_each(|x| *x /= pivot.sqrt());
        for later in step + 1..size {
            let (done, column) = lower.pair(step, later);
            subtract_multiple(&mut column[later..], done[later], &done[later..]);
        }
    }
    Ok(lower)
}
