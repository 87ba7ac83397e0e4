//! Factorisations and solvers of one row-major matrix, built on `faer`.
//!
//! `faer` is generic and slow to compile, so every use of it is instantiated here, once, in a crate
//! that depends on nothing else of unipool.
//!
//! This crate is an implementation detail of `unipool` and makes no promise of stability.
#![forbid(unsafe_code)]

mod bidiagonal;
mod bisection;
mod cholesky;
mod eigen;
mod inverse_iteration;
mod lu;
mod matrix;
mod qr;
mod scaling;
mod svd;

use std::num::NonZeroUsize;

use faer::Par;
pub use faer::{MatMut, MatRef};
use num_complex::Complex32;

/// Why there is no result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// A pivot is exactly zero.
    Singular,
    /// The matrix is not positive semi-definite.
    Indefinite,
    /// An iteration did not converge.
    Diverged,
    /// Working memory could not be allocated.
    Memory,
}

/// The outcome of writing the results.
pub type Outcome<T = ()> = Result<T, Failure>;

/// A matrix to work on, which is not empty.
#[derive(Clone, Copy)]
pub struct Input<'a, T> {
    /// Its elements, row by row.
    pub elements: &'a [T],
    /// The length of a row.
    pub columns: usize,
    /// How many threads may work on it.
    pub threads: usize,
}

impl<'a, T> Input<'a, T> {
    fn rows(&self) -> usize {
        self.elements.len() / self.columns
    }

    fn view(&self) -> MatRef<'a, T> {
        MatRef::from_row_major_slice(self.elements, self.rows(), self.columns)
    }

    fn par(&self) -> Par {
        NonZeroUsize::new(self.threads).filter(|threads| threads.get() > 1).map_or(Par::Seq, Par::Rayon)
    }
}

/// What can be done with real matrices. Shapes are as `unipool_ir::Linalg` describes them.
pub trait Real: Sized {
    /// The factors in one matrix, the row swapped at each step, and the rows in their new order.
    fn lu(a: Input<'_, Self>, factors: &mut [Self], pivots: &mut [u32], order: &mut [u32]) -> Outcome;
    /// The `x` with `a × x = b`.
    fn solve(a: Input<'_, Self>, b: &[Self], x: &mut [Self]) -> Outcome;
    /// The same, from one triangle of `a`.
    fn solve_triangular(a: Input<'_, Self>, upper: bool, b: &[Self], x: &mut [Self]) -> Outcome;
    /// The inverse.
    fn inverse(a: Input<'_, Self>, inverse: &mut [Self]) -> Outcome;
    /// The Moore-Penrose inverse, without singular values up to `cutoff` times the largest.
    fn pseudo_inverse(a: Input<'_, Self>, cutoff: f64, inverse: &mut [Self]) -> Outcome;
    /// The determinant.
    fn determinant(a: Input<'_, Self>) -> Outcome<Self>;
    /// The determinant times the inverse, which singular matrices have too.
    fn adjugate(a: Input<'_, Self>, adjugate: &mut [Self]) -> Outcome;
    /// The lower factor, from the lower triangle; NaN if that is not finite.
    fn cholesky(a: Input<'_, Self>, factor: &mut [Self]) -> Outcome;
    /// The thin factors.
    fn qr(a: Input<'_, Self>, q: &mut [Self], r: &mut [Self]) -> Outcome;
}

/// What can be done with real and complex matrices. One that is not finite gives NaN throughout.
pub trait Spectral: Sized {
    /// The type of singular values.
    type Value;
    /// The singular values, descending, and perhaps `U` and `Vᴴ`, thin or full as their sizes say.
    fn svd(a: Input<'_, Self>, values: &mut [Self::Value], vectors: Option<[&mut [Self]; 2]>) -> Outcome;
    /// The eigenvalues, ascending, and perhaps eigenvectors, from the lower triangle.
    fn eigh(a: Input<'_, Self>, values: &mut [Self::Value], vectors: Option<&mut [Self]>) -> Outcome;
    /// The eigenvalues and perhaps right eigenvectors of any square matrix.
    fn eig(a: Input<'_, Self>, values: &mut [Complex32], vectors: Option<&mut [Complex32]>) -> Outcome;
}

/// Implements a trait by generic functions. They are never inlined, so they are compiled here.
macro_rules! instantiate {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? = $function:path;)*) => {$(
        #[inline(never)]
        fn $name(a: Input<'_, Self>, $($argument: $type),*) -> Outcome$(<$result>)? {
            $function(a, $($argument),*)
        }
    )*};
}

macro_rules! real {
    ($($type:ty),*) => {$(
        impl Real for $type {
            instantiate! {
                lu(factors: &mut [Self], pivots: &mut [u32], order: &mut [u32]) = lu::factor;
                solve(b: &[Self], x: &mut [Self]) = lu::solve;
                solve_triangular(upper: bool, b: &[Self], x: &mut [Self]) = lu::solve_triangular;
                inverse(inverse: &mut [Self]) = lu::inverse;
                pseudo_inverse(cutoff: f64, inverse: &mut [Self]) = svd::pseudo_inverse;
                determinant() -> Self = lu::determinant;
                adjugate(adjugate: &mut [Self]) = lu::adjugate;
                cholesky(factor: &mut [Self]) = cholesky::factor;
                qr(q: &mut [Self], r: &mut [Self]) = qr::factor;
            }
        }
    )*};
}

real!(f32, f64);

macro_rules! spectral {
    ($($type:ty, $value:ty, $svd:path, $eig:path;)*) => {$(
        impl Spectral for $type {
            type Value = $value;
            instantiate! {
                svd(values: &mut [$value], vectors: Option<[&mut [Self]; 2]>) = $svd;
                eigh(values: &mut [$value], vectors: Option<&mut [Self]>) = eigen::hermitian;
                eig(values: &mut [Complex32], vectors: Option<&mut [Complex32]>) = $eig;
            }
        }
    )*};
}

spectral! {
    f32, f32, svd::real, eigen::real;
    f64, f64, svd::real, eigen::real;
    Complex32, f32, svd::complex, eigen::complex;
}

/// `out = a × b`, on one thread.
#[inline(never)]
pub fn multiply_complex(a: MatRef<'_, Complex32>, b: MatRef<'_, Complex32>, out: MatMut<'_, Complex32>) {
    faer::linalg::matmul::matmul(out, faer::Accum::Replace, a, b, Complex32::ONE, Par::Seq);
}
