//! Reduces a matrix that is not wide to two diagonals with the same singular values.
//!
//! Both ways give the sizes of their elements, taking turns from the top left.
#![allow(clippy::needless_range_loop, reason = "constant indices are what keeps arrays in registers")]

use faer::dyn_stack::MemStack;
use faer::linalg::svd::bidiag::{bidiag_in_place, bidiag_in_place_scratch};
use faer::traits::pulp::{Arch, Simd, WithSimd};
use faer::{MatRef, Par};

use crate::Outcome;
use crate::matrix::{Float, Matrix, Scalar, listed, stack, subtract_multiple, write};
use crate::qr::dot;

const LANES: usize = 8;

pub(crate) fn by_library<T: Scalar<Real: Float>>(mut a: Matrix<T>, par: Par) -> Outcome<Vec<T::Real>> {
    let size = a.columns;
    let mut memory = stack(bidiag_in_place_scratch::<T>(a.rows, size, par, Default::default()))?;
    let (mut left, mut right) = (Matrix::zeros(1, size)?, Matrix::zeros(1, size - 1)?);
    let memory = MemStack::new(&mut memory);
    bidiag_in_place(a.view_mut(), left.view_mut(), right.view_mut(), par, memory, Default::default());
    listed(2 * size - 1, |place| T::abs_impl(&a[(place / 2, place.div_ceil(2))]))
}

/// Whether [`in_one_pass`], which has one thread, is the way for so many elements.
pub(crate) fn suits(elements: usize, par: Par) -> bool {
    par.degree() <= 2 || elements <= 1 << 19
}

/// For a real matrix with elements of about one. Each step goes over the columns once: it applies the two
/// reflections of the step before, and takes the products that its own two need.
pub(crate) fn in_one_pass<T: Float>(a: MatRef<'_, T>) -> Outcome<Vec<T>> {
    let ((rows, columns), zero) = (a.shape(), T::default());
    // Columns are aligned and padded with zeros to whole vectors. Four more of them hold the step's vectors.
    let pitch = rows.next_multiple_of(2 * LANES) | (2 * LANES);
    let mut memory = listed(pitch * (columns + 4) + 16, |_| zero)?;
    let start = memory.as_ptr().align_offset(64).min(16);
    let (matrix, vectors) = memory[start..][..pitch * (columns + 4)].split_at_mut(pitch * columns);
    write(matrix, pitch, |column, row| if row < rows { a[(row, column)] } else { zero });
    let mut vectors = vectors.chunks_mut(pitch);
    // The matrix has yet to lose `old_u × yᵀ + z × vᵀ`.
    let [mut old_u, mut u, mut z, mut sums] = [(); 4].map(|()| vectors.next().expect("there are four"));
    let (mut y, mut v, mut diagonals) = (vec![zero; columns], vec![zero; columns], Vec::new());
    for step in 0..columns {
        let (column, later) = matrix[step * pitch..].split_at_mut(pitch);
        subtract_multiple(column, y[step], old_u);
        subtract_multiple(column, v[step], z);
        u[..step].fill(zero);
        u[step..].copy_from_slice(&column[step..]);
        let left = Reflection::new(&mut u[step..]);
        diagonals.push(left.length);
        if later.is_empty() {
            break;
        }
        let (y, v) = (&mut y[step + 1..], &mut v[step + 1..]);
        let (next, others) = later.split_at_mut(pitch);
        let vectors = [&*old_u, &*z, &*u];
        // The first column counts once in `matrix × v`, whatever its element in the row turns out to be.
        let mut sweep = |columns: &mut [T], y: &mut [T], v: &mut [T]| {
            sums.fill(zero);
            Arch::new().dispatch(Sweep { columns, step, rows, scale: left.scale, vectors, sums, y, v });
        };
        sweep(next, &mut y[..1], &mut v[..1]);
        sweep(others, &mut y[1..], &mut v[1..]);
        let right = Reflection::new(v);
        diagonals.push(right.length);
        let overlap = dot(y, v);
        for ((sum, &next), &u) in sums.iter_mut().zip(&*next).zip(&*u) {
            *sum = right.scale * (next + *sum * right.normaliser - u * overlap);
        }
        sums[..=step].fill(zero);
        (old_u, u, z, sums) = (u, old_u, sums, z);
    }
    Ok(diagonals)
}

/// `1 - scale × v × vᵀ`, which leaves only the head of some vector.
struct Reflection<T> {
    /// That of the vector.
    length: T,
    scale: T,
    /// What its tail is multiplied by in `v`.
    normaliser: T,
}

impl<T: Float> Reflection<T> {
    /// Turns `x` into `v`. A tail far below rounding error is taken for zero, so that no product underflows.
    fn new(x: &mut [T]) -> Self {
        let (head, rest) = (x[0], dot(&x[1..], &x[1..]).sqrt());
        let length = head.hypot(rest);
        let (scale, normaliser) = if rest < T::epsilon().powi(2) {
            Default::default()
        } else {
            ((length + head.abs()) / length, (head + length.copysign(head)).recip())
        };
        x.iter_mut().for_each(|x| *x *= normaliser);
        x[0] = T::narrow(1.0);
        Self { length, scale, normaliser }
    }
}

/// Brings `columns` up to date from row `step` on. For each, its `y` becomes its product with `scale × u`, its
/// `v` what that reflection leaves in row `step`, and `sums` gains the column times that.
struct Sweep<'a, T> {
    columns: &'a mut [T],
    step: usize,
    rows: usize,
    scale: T,
    /// `old_u`, `z` and `u`.
    vectors: [&'a [T]; 3],
    sums: &'a mut [T],
    y: &'a mut [T],
    v: &'a mut [T],
}

impl<T: Float> WithSimd for Sweep<'_, T> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, _: S) {
        let count = self.y.len();
        for first in (0..count - count % 4).step_by(4) {
            self.side_by_side::<S, 4>(first);
        }
        for column in count - count % 4..count {
            self.side_by_side::<S, 1>(column);
        }
    }
}

impl<T: Float> Sweep<'_, T> {
    #[inline(always)]
    fn side_by_side<S: Simd, const COUNT: usize>(&mut self, first: usize) {
        // Every instruction set with vectors here has the fused operation, which elsewhere would be a call.
        let mul_add = |a: T, b: T, c: T| if size_of::<S::f32s>() > 4 { a.mul_add(b, c) } else { a * b + c };
        let (pitch, used) = (self.sums.len(), self.step / LANES..self.rows.div_ceil(LANES));
        let [old_u, z, u] = self.vectors.map(|vector| &vector.as_chunks::<LANES>().0[used.clone()]);
        let mut columns = self.columns[first * pitch..].chunks_exact_mut(pitch);
        let columns: [_; COUNT] = std::array::from_fn(|_| {
            &mut columns.next().expect("there are so many").as_chunks_mut::<LANES>().0[used.clone()]
        });
        let owed: [_; COUNT] = std::array::from_fn(|i| (-self.y[first + i], -self.v[first + i]));
        let mut products = [[T::default(); LANES]; COUNT];
        for at in 0..used.len() {
            let (old_u, z, u) = (old_u[at], z[at], u[at]);
            for i in 0..COUNT {
                let mut part = columns[i][at];
                for lane in 0..LANES {
                    part[lane] = mul_add(z[lane], owed[i].1, mul_add(old_u[lane], owed[i].0, part[lane]));
                    products[i][lane] = mul_add(part[lane], u[lane], products[i][lane]);
                }
                columns[i][at] = part;
            }
        }
        // Hidden from the optimiser, which would else shape the loop above after the sums across lanes.
        let (products, mut heads) = (std::hint::black_box(products), [T::default(); COUNT]);
        for i in 0..COUNT {
            self.y[first + i] = self.scale * products[i].into_iter().fold(T::default(), |sum, x| sum + x);
            heads[i] = columns[i][0][self.step % LANES] - self.y[first + i];
            self.v[first + i] = heads[i];
        }
        for (at, sums) in self.sums.as_chunks_mut::<LANES>().0[used].iter_mut().enumerate() {
            let mut total = *sums;
            for i in 0..COUNT {
                let part = columns[i][at];
                for lane in 0..LANES {
                    total[lane] = mul_add(part[lane], heads[i], total[lane]);
                }
            }
            *sums = total;
        }
    }
}
