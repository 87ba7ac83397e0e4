//! Norms and the cross product, for any dtype.

use unipool_ir::{AxisSet, Dtype, Result, Tuple, bail, ensure};

use super::svdvals;
use crate::Array;
use crate::ops::{
    Axes, abs, add, as_divisor, astype, concatenate, divide, expand_set, flat_at_zero, imag, max, min,
    multiply, narrow, not_equal, ones, permute, power, real, resolve_axis, resolve_set, signed, sqrt, square,
    squeeze_set, subtract, sum, zeros_like,
};

/// A kind of norm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Norm {
    /// The root of the sum of squares of a matrix.
    Frobenius,
    /// The sum of the singular values of a matrix.
    Nuclear,
    /// For a vector, `sum(|x|^p)^(1/p)`; the number of nonzero elements for 0, the largest size for
    /// infinity and the smallest for its negative. For a matrix, the largest column sum for 1, singular
    /// value for 2 and row sum for infinity, and the smallest for their negatives.
    Order(f64),
}

/// The norms of the vectors along one axis or the matrices along two. With no `kind` it is the root of
/// the sum of squares, which can also be taken over all axes. The result is real.
pub fn norm(a: &Array, kind: Option<Norm>, axes: impl Axes, keepdims: bool) -> Result<Array> {
    let listed = axes.listed().map_or_else(|| signed(0..a.ndim()), <[isize]>::to_vec);
    let set = resolve_set("linalg.norm", Some(&listed), a.ndim())?;
    let dtype = if a.dtype() == Dtype::C64 { Dtype::F32 } else { a.dtype().inexact() };
    let wide = astype(a, a.dtype().inexact().widened())?;
    let extreme = |a: &Array, order: f64, axis: isize| {
        if order > 0.0 { max(a, axis, true) } else { min(a, axis, true) }
    };
    let singular_values = |rows: isize, columns: isize| {
        let matrix = [rows, columns].map(|axis| axis.rem_euclid(a.ndim() as isize) as usize);
        svdvals(&permute(&wide, (0..a.ndim()).filter(|&axis| !set.contains(axis)).chain(matrix))?)
    };
    let restored = |values: Array| expand_set(&squeeze_set(&values, AxisSet::EMPTY.with(a.ndim() - 2))?, set);
    let kept = match (kind, &listed[..]) {
        (None, _) if listed.len() <= 2 || axes.listed().is_none() => euclidean(&wide, &listed)?,
        (Some(Norm::Order(2.0)), [_]) | (Some(Norm::Frobenius), [_, _]) => euclidean(&wide, &listed)?,
        (Some(Norm::Order(order)), &[axis]) => match order {
            0.0 => sum(&not_equal(a, 0)?, axis, true)?,
            1.0 => sum(&abs(&wide)?, axis, true)?,
            _ if order.is_infinite() => extreme(&abs(&wide)?, order, axis)?,
            _ => {
                let sizes = abs(&wide)?;
                let unit = if sizes.size() > 0 {
                    as_divisor(&extreme(&sizes, order, axis)?)?
                } else {
                    ones(&[], sizes.dtype())?
                };
                let raised = |x: &Array, exponent: f64| {
                    if exponent > 0.0 { flat_at_zero(x, |x| power(x, exponent)) } else { power(x, exponent) }
                };
                let total = sum(&raised(&divide(sizes, &unit)?, order)?, axis, true)?;
                multiply(raised(&total, order.recip())?, unit)?
            }
        },
        (Some(Norm::Nuclear), &[rows, columns]) => {
            restored(sum(&singular_values(rows, columns)?, -1, true)?)?
        }
        (Some(Norm::Order(order)), &[rows, columns]) => match order.abs() {
            1.0 => extreme(&sum(&abs(&wide)?, rows, true)?, order, columns)?,
            2.0 => restored(extreme(&singular_values(rows, columns)?, order, -1)?)?,
            f64::INFINITY => extreme(&sum(&abs(&wide)?, columns, true)?, order, rows)?,
            _ => bail!("[linalg.norm] Matrices have no norm of order {order}."),
        },
        _ => bail!("[linalg.norm] This norm cannot be taken over the axes {}.", Tuple(&listed)),
    };
    astype(if keepdims { kept } else { squeeze_set(&kept, set)? }, dtype)
}

fn euclidean(a: &Array, axes: &[isize]) -> Result<Array> {
    let squares =
        if a.dtype() == Dtype::C64 { add(square(real(a)?)?, square(imag(a)?)?)? } else { square(a)? };
    flat_at_zero(&sum(&squares, axes, true)?, |total| sqrt(total))
}

/// The cross products of the vectors along `axis`, which has length 3, or 2 for a third part of zero.
pub fn cross(a: &Array, b: &Array, axis: isize) -> Result<Array> {
    let parts = |side: &Array| -> Result<[Array; 3]> {
        let axis = resolve_axis("linalg.cross", axis, side.ndim())?;
        let (length, part) = (side.shape()[axis], |index| narrow(side, axis, index, 1));
        ensure!(matches!(length, 2 | 3), "[linalg.cross] Vectors must have length 2 or 3, not {length}.");
        Ok([part(0)?, part(1)?, if length == 3 { part(2)? } else { zeros_like(&part(0)?)? }])
    };
    let dtype = a.dtype().promote(b.dtype());
    let (left, right) = (parts(&astype(a, dtype.widened())?)?, parts(&astype(b, dtype.widened())?)?);
    ensure!(
        axis < 0 || a.ndim() == b.ndim(),
        "[linalg.cross] Axis {axis} of shapes {} and {} does not line up.",
        Tuple(a.shape()),
        Tuple(b.shape())
    );
    let minor = |i: usize, j: usize| subtract(multiply(&left[i], &right[j])?, multiply(&left[j], &right[i])?);
    astype(concatenate(&[minor(1, 2)?, minor(2, 0)?, minor(0, 1)?], axis)?, dtype)
}
