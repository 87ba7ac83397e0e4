//! The eigenvector of a known eigenvalue, by inverse iteration, which cannot overflow.

use num_complex::Complex64;

use crate::Outcome;
use crate::matrix::{Matrix, scattered, subtract_multiple};

/// A matrix with elements of about one, as `Q × H × Qᴴ`, where `H` is zero below its subdiagonal.
pub(crate) struct Hessenberg {
    h: Matrix<Complex64>,
    /// `Q` is the product of the reflections `1 - v × vᴴ`. Each `v` is a column of these.
    reflections: Matrix<Complex64>,
    /// The numbers that iterations start from. They go on, so that equal eigenvalues get different vectors.
    starts: Box<dyn Iterator<Item = f64>>,
}

fn length(x: &[Complex64]) -> f64 {
    x.iter().map(Complex64::norm_sqr).sum::<f64>().sqrt()
}

fn reflect(x: &mut [Complex64], v: &[Complex64]) {
    subtract_multiple(x, v.iter().zip(&*x).map(|(v, x)| v.conj() * x).sum(), v);
}

impl Hessenberg {
    pub fn new(mut h: Matrix<Complex64>) -> Outcome<Self> {
        let (size, mut reflections) = (h.rows, Matrix::zeros(h.rows, h.rows)?);
        for top in 1..size {
            let below = &h.column(top - 1)[top..];
            if length(&below[1..]) < f64::EPSILON.powi(2) {
                continue;
            }
            let v = &mut reflections.column_mut(top)[top..];
            v.copy_from_slice(below);
            v[0] += Complex64::from_polar(length(below), below[0].arg());
            let scale = std::f64::consts::SQRT_2 / length(v);
            v.iter_mut().for_each(|element| *element *= scale);
            (top - 1..size).for_each(|column| reflect(&mut h.column_mut(column)[top..], v));
            let mut image = vec![Complex64::ZERO; size];
            (top..).zip(&*v).for_each(|(column, v)| subtract_multiple(&mut image, -v, h.column(column)));
            (top..)
                .zip(&*v)
                .for_each(|(column, v)| subtract_multiple(h.column_mut(column), v.conj(), &image));
        }
        Ok(Self { h, reflections, starts: Box::new(scattered()) })
    }

    /// The upper factor of `H - value`, with pivoting, and with no pivot below rounding error.
    fn shifted_factor(&self, value: Complex64) -> Outcome<Matrix<Complex64>> {
        let (mut upper, mut steps) = (Matrix::copy_of(self.h.view())?, Vec::<(bool, Complex64)>::new());
        for step in 0..upper.columns {
            let column = upper.column_mut(step);
            column[step] -= value;
            for (row, &(swapped, multiplier)) in steps.iter().enumerate() {
                column.swap(row, row + usize::from(swapped));
                column[row + 1] -= multiplier * column[row];
            }
            let (own, next) = (column[step], column.get(step + 1).copied().unwrap_or_default());
            let swapped = next.norm() > own.norm();
            let (pivot, other) = if swapped { (next, own) } else { (own, next) };
            column[step] = if pivot.norm() < f64::EPSILON { f64::EPSILON.into() } else { pivot };
            steps.push((swapped, other / column[step]));
        }
        Ok(upper)
    }

    /// A vector of any length. Of a few starts it takes the one that grows most, which leaves the least residual.
    pub fn eigenvector(&mut self, value: Complex64) -> Outcome<Vec<Complex64>> {
        const LARGE: f64 = 1e100;
        let (upper, size) = (self.shifted_factor(value)?, self.h.rows);
        let mut best = (0.0, Vec::new());
        for _ in 0..3 {
            let (mut x, mut growth): (Vec<_>, _) =
                (self.starts.by_ref().take(size).map(Complex64::from).collect(), 1.0);
            for step in (0..size).rev() {
                x[step] /= upper[(step, step)];
                if x[step].l1_norm() > LARGE {
                    x.iter_mut().for_each(|element| *element /= LARGE);
                    growth *= LARGE;
                }
                let solved = x[step];
                subtract_multiple(&mut x[..step], solved, upper.column(step));
            }
            if best.1.is_empty() || growth * length(&x) > best.0 {
                best = (growth * length(&x), x);
            }
        }
        (1..size).rev().for_each(|top| reflect(&mut best.1[top..], &self.reflections.column(top)[top..]));
        Ok(best.1)
    }
}
