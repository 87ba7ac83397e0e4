//! Products with prologues and epilogues, as the planner makes them of a decoder layer.

use smallvec::smallvec;
use unipool_ir::{
    AxisSet, BinaryOp, Branch, Dtype, Expr, Format, Fused, Linear, Mode, ProgramBuilder, ReduceOp, Scalar,
    Tap, UnaryOp, Value,
};

/// Plain weights, and a format of each width and mode.
pub(super) fn formats() -> impl Iterator<Item = Option<Format>> {
    let affine = [(1, 128), (2, 32), (3, 64), (4, 64), (5, 32), (6, 128), (8, 64)];
    let affine = affine.map(|(bits, group)| Format::new(Mode::Affine, Some(group), Some(bits)));
    let floats = [Mode::Mxfp4, Mode::Mxfp8, Mode::Nvfp4].map(|mode| Format::new(mode, None, None));
    [None].into_iter().chain(affine.into_iter().chain(floats).map(|format| Some(format.unwrap())))
}

/// What the products of a layer have in common. Only those of one row get prologues.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub dtype: Dtype,
    pub format: Option<Format>,
    pub rows: usize,
    pub depth: usize,
}

fn binary(builder: &mut ProgramBuilder, op: BinaryOp, [a, b]: [Value; 2], dtype: Dtype) -> Value {
    builder.push(Expr::Binary(op, a, b), dtype)
}

fn tap(matrix: usize, first: usize, steps: [usize; 2]) -> Tap {
    Tap { matrix, first, steps }
}

impl Shape {
    /// A norm, and queries, keys and values, of which the first two are rotated.
    pub(super) fn attention_input(
        self,
        [heads, groups]: [usize; 2],
        features: usize,
        position: f64,
    ) -> Linear {
        let rotated = |matrix, heads| Branch {
            taps: smallvec![tap(matrix, 0, [features, 1]), tap(matrix, features / 2, [features, 1])],
            epilogue: self.rope(position).finish(&[self.rows, heads, features / 2], AxisSet::EMPTY),
        };
        let values = Branch {
            taps: smallvec![tap(2, 0, [features, 1])],
            epilogue: Fused::copy(&[self.rows, groups, features], self.dtype, self.dtype),
        };
        self.linear(Some(self.norm()), 3, [rotated(0, heads), rotated(1, groups), values])
    }

    /// A norm, and `silu(gate) * up`.
    pub(super) fn gated(self, width: usize) -> Linear {
        let mut builder = ProgramBuilder::default();
        let [gate, up] = [0, 1].map(|input| builder.load(input, self.dtype, false));
        let opening = builder.push(Expr::Unary(UnaryOp::Sigmoid, gate), self.dtype);
        let silu = binary(&mut builder, BinaryOp::Multiply, [gate, opening], self.dtype);
        let result = binary(&mut builder, BinaryOp::Multiply, [silu, up], self.dtype);
        builder.store(result, false);
        let epilogue = builder.finish(&[self.rows, 1, width], AxisSet::EMPTY);
        self.linear(
            Some(self.norm()),
            2,
            [Branch { taps: smallvec![tap(0, 0, [0, 1]), tap(1, 0, [0, 1])], epilogue }],
        )
    }

    /// The product plus an input.
    pub(super) fn residual(self, width: usize) -> Linear {
        let mut builder = ProgramBuilder::default();
        let terms = [0, 1].map(|input| builder.load(input, self.dtype, false));
        let sum = binary(&mut builder, BinaryOp::Add, terms, self.dtype);
        builder.store(sum, false);
        let epilogue = builder.finish(&[self.rows, 1, width], AxisSet::EMPTY);
        self.linear(None, 1, [Branch { taps: smallvec![tap(0, 0, [0, 1])], epilogue }])
    }

    /// Two norms around a residual that is stored too, and taps that alternate, with operands of other dtypes.
    pub(super) fn mixed(self, width: usize) -> Linear {
        let mut before = ProgramBuilder::default();
        let [x, first, residual, second] = [0, 1, 2, 3].map(|input| before.load(input, self.dtype, false));
        let gain = before.load(4, self.dtype, true);
        let (normed, factor) = self.normed(&mut before, x, first);
        let sum = binary(&mut before, BinaryOp::Add, [normed, residual], self.dtype);
        let (normed, _) = self.normed(&mut before, sum, second);
        let scaled = binary(&mut before, BinaryOp::Multiply, [normed, gain], self.dtype);
        before.store(scaled, false);
        before.store(sum, false);
        before.store(factor, true);

        let mut after = ProgramBuilder::default();
        let [even, odd] = [0, 1].map(|input| after.load(input, self.dtype, false));
        let mask = after.load(2, Dtype::Bool, false);
        let chosen = after.push(Expr::Select(mask, even, odd), self.dtype);
        let wide = after.cast(chosen, Dtype::F64);
        after.store(wide, false);
        let epilogue = after.finish(&[self.rows, 3, width], AxisSet::EMPTY);
        let taps = smallvec![tap(0, 0, [2 * width, 2]), tap(0, 1, [2 * width, 2])];
        let prologue = before.finish(&[self.rows, self.depth], AxisSet::EMPTY.with(1));
        self.linear(Some(prologue), 1, [Branch { taps, epilogue }])
    }

    pub(super) fn linear<const N: usize>(
        self,
        prologue: Option<Fused>,
        matrices: usize,
        branches: [Branch; N],
    ) -> Linear {
        let Self { dtype, format, rows, depth } = self;
        let prologue = prologue.filter(|_| rows == 1);
        Linear { rows, depth, dtype, format, prologue, matrices, branches: branches.into_iter().collect() }
    }

    pub(super) fn norm(self) -> Fused {
        let mut builder = ProgramBuilder::default();
        let [x, weight] = [0, 1].map(|input| builder.load(input, self.dtype, false));
        let (result, _) = self.normed(&mut builder, x, weight);
        builder.store(result, false);
        builder.finish(&[self.rows, self.depth], AxisSet::EMPTY.with(1))
    }

    /// The RMS norm, and the factor of the row.
    fn normed(self, builder: &mut ProgramBuilder, x: Value, weight: Value) -> (Value, Value) {
        let wide = builder.cast(x, Dtype::F32);
        let square = binary(builder, BinaryOp::Multiply, [wide, wide], Dtype::F32);
        let total = builder.push(Expr::Reduce(ReduceOp::Sum, square), Dtype::F32);
        let length = builder.constant(Scalar::from_f64(self.depth as f64, Dtype::F32));
        let mean = binary(builder, BinaryOp::Divide, [total, length], Dtype::F32);
        let factor = builder.push(Expr::Unary(UnaryOp::Rsqrt, mean), Dtype::F32);
        let unit = binary(builder, BinaryOp::Multiply, [wide, factor], Dtype::F32);
        let unit = builder.cast(unit, self.dtype);
        (binary(builder, BinaryOp::Multiply, [unit, weight], self.dtype), factor)
    }

    fn rope(self, position: f64) -> ProgramBuilder {
        let mut builder = ProgramBuilder::default();
        let pair = [0, 1].map(|input| builder.load(input, self.dtype, false));
        let [a, b] = pair.map(|value| builder.cast(value, Dtype::F32));
        let frequency = builder.load(2, Dtype::F32, false);
        let position = builder.constant(Scalar::from_f64(position, Dtype::F32));
        let angle = binary(&mut builder, BinaryOp::Multiply, [position, frequency], Dtype::F32);
        let [cos, sin] =
            [UnaryOp::Cos, UnaryOp::Sin].map(|op| builder.push(Expr::Unary(op, angle), Dtype::F32));
        for (op, factors) in
            [(BinaryOp::Subtract, [[a, cos], [b, sin]]), (BinaryOp::Add, [[a, sin], [b, cos]])]
        {
            let terms = factors.map(|factors| binary(&mut builder, BinaryOp::Multiply, factors, Dtype::F32));
            let sum = binary(&mut builder, op, terms, Dtype::F32);
            let sum = builder.cast(sum, self.dtype);
            builder.store(sum, false);
        }
        builder
    }
}
