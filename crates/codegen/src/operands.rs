//! Small ways to make and reshape operands, which the routines of both back ends need.

use std::ptr::NonNull;

use unipool_ir::{
    AxisSet, Dtype, Error, Expr, Fused, Layout, ProgramBuilder, ReduceOp, Result, Walk, index_error,
};
use unipool_runtime::{Memory, Operand, Scratch};

/// Stands in for memory where a launch is scheduled only to learn its variants.
pub struct Nowhere;

impl Memory for Nowhere {
    fn host_address(&self) -> Option<NonNull<u8>> {
        None
    }
}

impl Scratch for Nowhere {
    fn allocate(&self, _: usize) -> Result<&dyn Memory> {
        Ok(self)
    }
}

/// An uninitialised contiguous array that lasts for the launch.
pub fn temporary<'a>(scratch: &'a dyn Scratch, dtype: Dtype, shape: &[usize]) -> Result<Operand<'a>> {
    let layout = Layout::contiguous(shape);
    Ok(Operand { memory: scratch.allocate(layout.size() * dtype.size())?, dtype, layout })
}

/// The dtype as which elements of `dtype` are moved: every device has it, and it keeps all bits.
pub(crate) fn bits_dtype(dtype: Dtype) -> Dtype {
    match dtype.size() {
        1 => Dtype::U8,
        2 => Dtype::U16,
        4 => Dtype::U32,
        _ => Dtype::C64,
    }
}

/// The operand for a kernel that only moves it, which can then serve all dtypes of one size.
pub fn as_bits<'a>(operand: &Operand<'a>) -> Operand<'a> {
    Operand { dtype: bits_dtype(operand.dtype), ..operand.clone() }
}

/// The same elements in the same order, on as few axes as may be.
pub fn merged(layout: &Layout) -> Layout {
    let Walk { shape, mut strides } = Walk::new(&layout.shape, 0..layout.shape.len(), &[&layout.strides]);
    Layout { shape, strides: strides.remove(0), offset: layout.offset }
}

/// The failure of a kernel that reported the index with these bits.
pub fn reported_index(bits: u64, signed: bool, length: usize) -> Error {
    index_error(if signed { (bits as i64).into() } else { bits.into() }, length)
}

/// The kernel that sums the `float32` `terms` over `axes` into a contiguous `output`, and that output as it takes it.
pub fn sum_into<'a>(terms: &Operand, axes: AxisSet, output: &Operand<'a>) -> (Fused, Operand<'a>) {
    let (shape, mut builder) = (&terms.layout.shape, ProgramBuilder::default());
    let term = builder.load(0, Dtype::F32, false);
    let sum = builder.push(Expr::Reduce(ReduceOp::Sum, term), Dtype::F32);
    let rounded = builder.cast(sum, output.dtype);
    builder.store(rounded, true);
    let rows = Layout::contiguous(&axes.collapse(shape)).broadcast(shape);
    (
        builder.finish(shape, axes),
        Operand { layout: Layout { offset: output.layout.offset, ..rows }, ..*output },
    )
}

/// What each query adds to the cotangent of its head's sink: the last of its four `statistics`. They are to be summed
/// over the axes that it also gives.
pub fn sink_terms<'a>(statistics: &Operand<'a>, q: &Operand) -> (Operand<'a>, AxisSet) {
    let all = Layout::contiguous(&[&q.layout.shape[..3], &[4]].concat());
    let layout = Layout { offset: statistics.layout.offset + 3, ..all.pick(0..3) };
    (Operand { layout, ..*statistics }, AxisSet::EMPTY.with(0).with(2))
}
