//! Running sums and their kin.

use unipool_ir::{BinaryOp, Dtype, Primitive, Result, Routine};

use super::{
    arctan2, astype, complex_from_parts, concatenate, cos, flatten, flip, imag, logaddexp, narrow, pad, real,
    resolve_axis, sin, zero_beats_overflow,
};
use crate::Array;

/// The direction of a scan, and whether an element counts toward its own result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScanOrder {
    /// Whether it runs from the last element to the first.
    pub reverse: bool,
    /// Whether each result includes the element in its place.
    pub inclusive: bool,
}

/// Forward and inclusive.
impl Default for ScanOrder {
    fn default() -> Self {
        Self { reverse: false, inclusive: true }
    }
}

fn scan(name: &str, op: BinaryOp, a: &Array, axis: Option<isize>, order: ScanOrder) -> Result<Array> {
    let Some(axis) = axis else { return scan(name, op, &flatten(a, 0, -1)?, Some(0), order) };
    let (axis, ScanOrder { reverse, inclusive }) = (resolve_axis(name, axis, a.ndim())?, order);
    Array::apply(Primitive::Routine(Routine::Scan { op, axis, reverse, inclusive }), &[a])
}

/// The running sum along `axis`, or of the flattened array. `bool` is counted in `int32`.
pub fn cumsum(a: &Array, axis: Option<isize>, order: ScanOrder) -> Result<Array> {
    let dtype = if a.dtype() == Dtype::Bool { Dtype::I32 } else { a.dtype() };
    scan("cumsum", BinaryOp::Add, &astype(a, dtype)?, axis, order)
}

/// The running product along `axis`, or of the flattened array.
pub fn cumprod(a: &Array, axis: Option<isize>, order: ScanOrder) -> Result<Array> {
    let op = if a.dtype() == Dtype::Bool { BinaryOp::Minimum } else { BinaryOp::Multiply };
    zero_beats_overflow(scan("cumprod", op, a, axis, order)?, a, |kinds| cummax(kinds, axis, order))
}

/// The running maximum along `axis`, or of the flattened array.
pub fn cummax(a: &Array, axis: Option<isize>, order: ScanOrder) -> Result<Array> {
    scan("cummax", BinaryOp::Maximum, a, axis, order)
}

/// The running minimum along `axis`, or of the flattened array.
pub fn cummin(a: &Array, axis: Option<isize>, order: ScanOrder) -> Result<Array> {
    scan("cummin", BinaryOp::Minimum, a, axis, order)
}

/// The running [`logsumexp`](super::logsumexp) along `axis`, or of the flattened array.
pub fn logcumsumexp(a: &Array, axis: Option<isize>, order: ScanOrder) -> Result<Array> {
    match axis {
        _ if a.dtype() != Dtype::C64 => {
            scan("logcumsumexp", BinaryOp::LogAddExp, &astype(a, a.dtype().inexact())?, axis, order)
        }
        None => logcumsumexp(&flatten(a, 0, -1)?, Some(0), order),
        Some(axis) if order.reverse => {
            flip(&logcumsumexp(&flip(a, axis)?, Some(axis), ScanOrder { reverse: false, ..order })?, axis)
        }
        Some(axis) => complex_logcumsumexp(a, resolve_axis("logcumsumexp", axis, a.ndim())?, order.inclusive),
    }
}

/// No kernel scans with a complex `logaddexp`, so each round doubles the stretch that a result covers.
fn complex_logcumsumexp(a: &Array, axis: usize, inclusive: bool) -> Result<Array> {
    let (length, mut sums) = (a.shape()[axis], a.clone());
    for stretch in (0..usize::BITS).map(|round| 1 << round).take_while(|&stretch| stretch < length) {
        let [earlier, later] = [0, stretch].map(|start| narrow(&sums, axis, start, length - stretch));
        sums = concatenate(&[narrow(&sums, axis, 0, stretch)?, logaddexp(earlier?, later?)?], axis as isize)?;
    }
    let angle = imag(&sums)?;
    let principal = complex_from_parts(real(sums)?, arctan2(sin(&angle)?, cos(angle)?)?)?;
    let mut widths = vec![(0, 0); a.ndim()];
    widths[axis].0 = usize::from(!inclusive);
    narrow(&pad(&principal, &widths, f64::NEG_INFINITY)?, axis, 0, length)
}
