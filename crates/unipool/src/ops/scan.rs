//! Running sums and their kin.

use unipool_ir::{BinaryOp, Dtype, Primitive, Result, Routine};

use super::{astype, flatten, resolve_axis};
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
    scan(
        "cumprod",
        if a.dtype() == Dtype::Bool { BinaryOp::Minimum } else { BinaryOp::Multiply },
        a,
        axis,
        order,
    )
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
    if a.dtype() == Dtype::C64 {
        let a = if axis.is_some() { a.clone() } else { flatten(a, 0, -1)? };
        let peak = super::stop_gradient(&super::max(&super::real(&a)?, axis, true)?)?;
        return super::add(
            super::log(cumsum(&super::exp(super::subtract(&a, &peak)?)?, axis, order)?)?,
            peak,
        );
    }
    scan("logcumsumexp", BinaryOp::LogAddExp, &astype(a, a.dtype().inexact())?, axis, order)
}
