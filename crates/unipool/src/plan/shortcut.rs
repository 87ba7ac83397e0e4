//! Norms and rotary embeddings as single nodes.
//!
//! Their compositions are more than half the nodes of a decoded token. A shortcut gives the same kernel,
//! operation for operation, so no result depends on which form was recorded.

use smallvec::SmallVec;
use unipool_ir::{
    AxisSet, BinaryOp, Dtype, Expr, Kernel, Layout, ProgramBuilder, Reduction, Result, Scalar, Spec, UnaryOp,
    Value,
};
use unipool_runtime::Tensor;

use super::fuse::Domain;
use super::lower::reduce;
use super::run::{Launcher, Tensors};
use crate::graph::Op;
use crate::{Array, Device, Stream};

#[derive(Clone, Copy)]
pub(crate) enum Shortcut {
    Norm(Norm),
    Rotation(Rotation),
}

/// A norm of the last axis, from `x`, any weight and any bias. It fuses with its neighbours.
#[derive(Clone, Copy)]
pub(crate) struct Norm {
    pub(crate) centred: bool,
    pub(crate) weighted: bool,
    pub(crate) biased: bool,
    pub(crate) eps: f64,
}

/// The rotation of `x [B, .., 1, D]`, from that, the rates and, unless it is given here, one position or `B`.
#[derive(Clone, Copy)]
pub(crate) struct Rotation {
    pub(crate) traditional: bool,
    /// Whether it has the period of each pair, rather than the signed rate of each feature.
    pub(crate) periods: bool,
    pub(crate) position: Option<f32>,
}

impl Shortcut {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Norm(Norm { centred: false, .. }) => "rms_norm",
            Self::Norm(_) => "layer_norm",
            Self::Rotation(_) => "rope",
        }
    }

    /// Records it, with a result of the first input's shape, unless the composition is needed: by a
    /// transform, by the automatic device's cost model, or for rows too long for one kernel.
    pub(crate) fn record(self, dtype: Dtype, inputs: &[&Array]) -> Result<Option<Array>> {
        let (stream, shape) = (Stream::current()?, inputs[0].shape());
        let fits = stream.device() != Device::Auto
            && inputs.iter().all(|input| !input.is_traced() && input.size() > 0)
            && Domain { shape, reduced: AxisSet::EMPTY.with(shape.len() - 1) }.allows_revisits();
        Ok(fits.then(|| Array::record(Op::Shortcut(self), Spec::new(shape, dtype), Some(stream), inputs)))
    }
}

impl Norm {
    /// The most that it adds to a kernel, apart from its loads.
    pub(super) const INSTRUCTIONS: usize = 16;

    pub(super) fn emit(&self, builder: &mut ProgramBuilder, inputs: &[Value], result: &Spec) -> Value {
        let (wide, length) = (result.dtype.widened(), result.shape[result.shape.len() - 1]);
        let binary = |builder: &mut ProgramBuilder, op, a, b| {
            let b = builder.cast(b, wide);
            builder.push(Expr::Binary(op, a, b), wide)
        };
        let mut x = builder.cast(inputs[0], wide);
        if self.centred {
            let mean = reduce(builder, Reduction::Mean, x, wide, length);
            x = binary(builder, BinaryOp::Subtract, x, mean);
        }
        let square = binary(builder, BinaryOp::Multiply, x, x);
        let variance = reduce(builder, Reduction::Mean, square, wide, length);
        let eps = builder.constant(Scalar::from_f64(self.eps, wide));
        let padded = binary(builder, BinaryOp::Add, variance, eps);
        let factor = builder.push(Expr::Unary(UnaryOp::Rsqrt, padded), wide);
        x = binary(builder, BinaryOp::Multiply, x, factor);
        if self.weighted {
            x = binary(builder, BinaryOp::Multiply, x, inputs[1]);
        }
        if self.biased {
            x = binary(builder, BinaryOp::Add, x, inputs[inputs.len() - 1]);
        }
        builder.cast(x, result.dtype)
    }
}

impl Launcher<'_> {
    pub(super) fn rotate(&mut self, rotation: &Rotation, inputs: Tensors, spec: &Spec) -> Tensor {
        let (batch, pairs) = (spec.shape[0], spec.shape[spec.shape.len() - 1] / 2);
        let (within, across) = if rotation.traditional { (3, 2) } else { (2, 3) };
        let mut shape = [batch, spec.size() / (batch * 2 * pairs), pairs, pairs];
        shape[within] = 2;

        let mut inputs = inputs.into_iter();
        let mut x = inputs.next().expect("a rotation has an input");
        match x.layout.reshape(&shape) {
            Some(layout) => x.layout = layout,
            None => x = self.copy(&x, None).with_layout(Layout::contiguous(&shape)),
        }
        let mut swapped = x.clone();
        let step = swapped.layout.strides[within];
        (swapped.layout.strides[within], swapped.layout.offset) =
            (-step, x.layout.offset.wrapping_add_signed(step));
        let mut operands: Tensors = SmallVec::new();
        operands.extend([x, swapped]);
        for (mut input, axis) in inputs.zip([rotation.periods.then_some(across), Some(0)]) {
            input.layout = match axis {
                // Periods and positions run along one axis.
                Some(axis) if input.layout.size() > 1 => {
                    let mut spread = input.layout.pick([]).broadcast(&shape);
                    spread.strides[axis] = input.layout.strides[0];
                    spread
                }
                Some(_) => input.layout.pick([]).broadcast(&shape),
                None => input.layout.broadcast(&shape),
            };
            operands.push(input);
        }

        let mut builder = ProgramBuilder::default();
        rotation.emit(&mut builder, spec.dtype, within);
        let kernel = Kernel::Fused(builder.finish(&shape, AxisSet::EMPTY));
        let output = Tensor::new(spec, None);
        let outputs = [output.with_layout(Layout::contiguous(&shape))];
        self.batch.launch(self.lane, kernel, &operands, &outputs, || "rope".to_owned());
        output
    }
}

impl Rotation {
    /// `x * cos + swapped * sin`. The axis `within` goes from the first of a pair to the second.
    fn emit(&self, builder: &mut ProgramBuilder, dtype: Dtype, within: usize) {
        let wide = dtype.widened();
        let mut rate = builder.load(2, Dtype::F32, false);
        if self.periods {
            let one = builder.constant(1f32.into());
            let forward = builder.push(Expr::Binary(BinaryOp::Divide, one, rate), Dtype::F32);
            let backward = builder.push(Expr::Unary(UnaryOp::Negative, forward), Dtype::F32);
            let place = builder.counter(within, Dtype::I32);
            let is_second = builder.cast(place, Dtype::Bool);
            rate = builder.push(Expr::Select(is_second, forward, backward), Dtype::F32);
        }
        let position = match self.position {
            Some(position) => builder.constant(position.into()),
            None => builder.load(3, Dtype::F32, false),
        };
        let angle = builder.push(Expr::Binary(BinaryOp::Multiply, position, rate), Dtype::F32);
        let [along, across] = [(0, UnaryOp::Cos), (1, UnaryOp::Sin)].map(|(input, op)| {
            let factors =
                [builder.load(input, dtype, false), builder.push(Expr::Unary(op, angle), Dtype::F32)];
            let [a, b] = factors.map(|factor| builder.cast(factor, wide));
            builder.push(Expr::Binary(BinaryOp::Multiply, a, b), wide)
        });
        let turned = builder.push(Expr::Binary(BinaryOp::Add, along, across), wide);
        let turned = builder.cast(turned, dtype);
        builder.store(turned, false);
    }
}
