//! When a norm or a rotary embedding is recorded as one node, and the kernel that it gives.
//!
//! Their compositions are more than half the nodes of a decoded token. A shortcut gives the same kernel,
//! operation for operation, so no result depends on which form was recorded.

use unipool_ir::{AxisSet, BinaryOp, Dtype, Expr, Reduction, Result, Spec, UnaryOp, Value};

use super::emit::Writer;
use super::flat::Flat;
use super::guard::allows_revisits;
use super::task::{Access, Constant, Extent, FusedWork};
use crate::graph::Op;
pub(crate) use crate::graph::{Norm, Rotation, Shortcut};
use crate::{Array, Device, Stream};

impl Shortcut {
    /// Records it, with a result of the first input's shape, unless the composition is needed: by a
    /// transform, by the automatic device's cost model, or for rows too long for one kernel.
    pub(crate) fn record(self, dtype: Dtype, inputs: &[&Array]) -> Result<Option<Array>> {
        let (stream, shape) = (Stream::current()?, inputs[0].shape());
        let fits = stream.device() != Device::Auto
            && inputs.iter().all(|input| !input.is_traced() && input.size() > 0)
            && allows_revisits(shape, AxisSet::EMPTY.with(shape.len() - 1));
        Ok(fits.then(|| Array::record(Op::Shortcut(self), Spec::new(shape, dtype), Some(stream), inputs)))
    }
}

impl Norm {
    /// The most that it adds to a kernel, apart from its loads.
    pub(super) const INSTRUCTIONS: usize = 16;

    pub(super) fn emit(flat: &Flat, index: usize, writer: &mut Writer, inputs: &[Value]) -> Value {
        let (norm, result) = (flat.norm(index).expect("it is a norm"), flat.spec(index));
        let (wide, last) = (result.dtype.widened(), AxisSet::EMPTY.with(result.shape.len() - 1));
        let mut x = writer.builder.cast(inputs[0], wide);
        if norm.centred {
            let mean = writer.reduce(Reduction::Mean, x, wide, index, last);
            x = writer.binary(BinaryOp::Subtract, x, mean, wide);
        }
        let square = writer.binary(BinaryOp::Multiply, x, x, wide);
        let variance = writer.reduce(Reduction::Mean, square, wide, index, last);
        let eps = writer.constant(Constant::Of(index), wide);
        let padded = writer.binary(BinaryOp::Add, variance, eps, wide);
        let factor = writer.builder.push(Expr::Unary(UnaryOp::Rsqrt, padded), wide);
        x = writer.binary(BinaryOp::Multiply, x, factor, wide);
        if norm.weighted {
            x = writer.binary(BinaryOp::Multiply, x, inputs[1], wide);
        }
        if norm.biased {
            x = writer.binary(BinaryOp::Add, x, inputs[inputs.len() - 1], wide);
        }
        writer.builder.cast(x, result.dtype)
    }
}

impl Rotation {
    /// The most that it adds to a kernel.
    pub(super) const INSTRUCTIONS: usize = 27;

    /// The rotation at `index` as a kernel by itself.
    pub(super) fn work(flat: &Flat, index: usize, writer: &mut Writer) -> FusedWork {
        let dtype = flat.spec(index).dtype;
        let access = |step, half| Access { step, over: index, extent: Extent::Half(half) };
        let pair = [0, 1].map(|half| writer.load(access(flat.operands(index)[0], half), dtype));
        let turned = Self::emit(flat, index, writer, pair);
        [0, 1].into_iter().for_each(|half| writer.store(access(index, half), turned[half]));
        FusedWork { rotation: Some(index), ..writer.finish(index, AxisSet::EMPTY, None) }
    }

    /// Turns the two features of a pair.
    pub(super) fn emit(flat: &Flat, index: usize, writer: &mut Writer, pair: [Value; 2]) -> [Value; 2] {
        let (rotation, dtype) = (flat.rotation(index).expect("it is a rotation"), flat.spec(index).dtype);
        let access =
            |operand: usize, extent| Access { step: flat.operands(index)[operand], over: index, extent };
        let mut rate = writer.load(access(1, Extent::Pair), Dtype::F32);
        if rotation.periods {
            let one = writer.constant(Constant::Literal(1f32.into()), Dtype::F32);
            rate = writer.binary(BinaryOp::Divide, one, rate, Dtype::F32);
        }
        let mut position = writer.constant(Constant::Of(index), Dtype::F32);
        if let Some(&offsets) = flat.operands(index).get(2) {
            let offset = writer.load(access(2, Extent::Example), flat.spec(offsets).dtype);
            position = writer.binary(BinaryOp::Multiply, offset, position, Dtype::F32);
        }
        let angle = writer.binary(BinaryOp::Multiply, position, rate, Dtype::F32);
        let [cos, sin] =
            [UnaryOp::Cos, UnaryOp::Sin].map(|op| writer.builder.push(Expr::Unary(op, angle), Dtype::F32));
        let minus_sin = writer.builder.push(Expr::Unary(UnaryOp::Negative, sin), Dtype::F32);
        let wide = dtype.widened();
        let [first, second] = pair.map(|feature| writer.builder.cast(feature, wide));
        [(first, second, minus_sin), (second, first, sin)].map(|(own, other, sin)| {
            let along = writer.binary(BinaryOp::Multiply, own, cos, wide);
            let across = writer.binary(BinaryOp::Multiply, other, sin, wide);
            let turned = writer.binary(BinaryOp::Add, along, across, wide);
            writer.builder.cast(turned, dtype)
        })
    }
}
