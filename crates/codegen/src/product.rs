//! The sizes and batches of matrix products and convolutions, and products as fused kernels.

use unipool_ir::{AxisSet, BinaryOp, Conv, ConvRole, Expr, Fused, Layout, ProgramBuilder, ReduceOp, Walk};
use unipool_runtime::Operand;

/// A batch of products `[m, k] × [k, n]` with a contiguous result.
#[derive(Clone, Debug)]
pub struct Product {
    /// The rows of the left matrix and the result.
    pub m: usize,
    /// The columns of the right matrix and the result.
    pub n: usize,
    /// The terms of each sum.
    pub k: usize,
    /// The steps from row to row and from column to column, on the left and on the right.
    pub strides: [[isize; 2]; 2],
    /// The batch axes, with the strides of the left and the right.
    pub batch: Walk,
}

impl Product {
    /// The product of two layouts with the same batch axes.
    pub fn new(left: &Layout, right: &Layout) -> Self {
        let rank = left.shape.len() - 2;
        let batch = Walk::new(&left.shape, 0..rank, &[&left.strides, &right.strides]);
        let strides = [left, right].map(|side| [side.strides[rank], side.strides[rank + 1]]);
        let (m, k, n) = (left.shape[rank], left.shape[rank + 1], right.shape[rank + 1]);
        Self { m, n, k, strides, batch }
    }

    /// Where the matrices of the left (0) or the right (1) start, from offset zero.
    pub fn batch_of(&self, side: usize) -> Layout {
        Layout { shape: self.batch.shape.clone(), strides: self.batch.strides[side].clone(), offset: 0 }
    }
}

/// A convolution as a product `[m, k] × [k, n]` for each group.
///
/// | role | `m` | `n` | `k` |
/// |---|---|---|---|
/// | output | output pixels | filters | taps, channels |
/// | input | input pixels | channels | taps, filters |
/// | weight | filters | taps, channels | output pixels |
#[allow(missing_docs, reason = "see the table")]
pub struct ConvProduct {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// The channels of the input in one group.
    pub channels: usize,
    /// The channels of the output in one group.
    pub filters: usize,
    /// The step in the result from group to group.
    pub batch_step: usize,
    /// The step in the result from row to row.
    pub row_step: usize,
    /// The input, window, output, stride, dilation and padding of exactly three axes.
    pub axes: [[usize; 6]; 3],
}

impl ConvProduct {
    /// From the shapes of a launch's two inputs and its output.
    pub fn new(conv: &Conv, shapes: [&[usize]; 3]) -> Self {
        let [input, _, output] = by_part(conv.role, shapes);
        let split = |shape: &[usize]| {
            let (pixels, last) = shape.split_at(shape.len() - 1);
            (pixels.iter().product::<usize>(), last[0] / conv.groups)
        };
        let ((input_pixels, channels), (output_pixels, filters)) = (split(input), split(output));
        let taps: usize = conv.axes.iter().map(|axis| axis.window).product();
        let (m, n, k) = match conv.role {
            ConvRole::Output => (output_pixels, filters, taps * channels),
            ConvRole::Input => (input_pixels, channels, taps * filters),
            ConvRole::Weight => (filters, taps * channels, output_pixels),
        };
        let (batch_step, row_step) =
            if conv.role == ConvRole::Weight { (m * n, n) } else { (n, n * conv.groups) };
        let mut axes = [[1, 1, 1, 1, 1, 0]; 3];
        for (numbers, axis) in axes.iter_mut().rev().zip(conv.axes.iter().rev()) {
            *numbers = [axis.input, axis.window, axis.output, axis.stride, axis.dilation, axis.padding];
        }
        Self { m, n, k, channels, filters, batch_step, row_step, axes }
    }
}

/// Reorders a convolution's two inputs and its result into input, weight and output.
pub fn by_part<T>(role: ConvRole, [a, b, result]: [T; 3]) -> [T; 3] {
    match role {
        ConvRole::Output => [a, b, result],
        ConvRole::Input => [result, b, a],
        ConvRole::Weight => [a, result, b],
    }
}

/// A matrix product as a fused kernel with its two inputs and its output. That is the fastest way
/// where one side is a vector, as each element of the other is used once, and a way for any other.
pub fn product_as_reduction<'a>(
    left: &Operand<'a>,
    right: &Operand<'a>,
    output: &Operand<'a>,
) -> (Fused, [Operand<'a>; 3]) {
    let (rank, dtype) = (output.layout.shape.len(), output.dtype);
    let mut shape = output.layout.shape.clone();
    shape.push(left.layout.shape[rank - 1]);
    // The points are `[.., m, n, k]`; each operand lacks one of those axes.
    let spread = |operand: &Operand<'a>, lacking: usize| {
        let mut layout = Layout { shape: shape.clone(), ..operand.layout.clone() };
        layout.strides.insert(lacking, 0);
        Operand { layout, ..*operand }
    };
    let mut operands = [spread(left, rank - 1), spread(right, rank - 2), spread(output, rank)];
    operands[1].layout.strides.swap(rank - 1, rank);

    let mut builder = ProgramBuilder::default();
    let [a, b] = [0, 1].map(|input| {
        let loaded = builder.load(input, dtype, false);
        builder.cast(loaded, dtype.widened())
    });
    let term = builder.push(Expr::Binary(BinaryOp::Multiply, a, b), dtype.widened());
    let total = builder.push(Expr::Reduce(ReduceOp::Sum, term), dtype.widened());
    let result = builder.cast(total, dtype);
    builder.store(result, true);
    (builder.finish(&shape, AxisSet::EMPTY.with(rank)), operands)
}

/// A matrix product as a map with its inputs and its output, if it has few terms and few rows or columns, as a batch of
/// rotations does. Tiles would be all but empty, and a reduction would spend its time joining lanes.
pub fn product_as_map<'a>(
    left: &Operand<'a>,
    right: &Operand<'a>,
    output: &Operand<'a>,
) -> Option<(Fused, Vec<Operand<'a>>)> {
    const MOST_TERMS: usize = 8;
    const MOST_SIDE: usize = 16;
    let (shape, dtype) = (&output.layout.shape, output.dtype);
    let (rows, columns) = (shape.len() - 2, shape.len() - 1);
    let terms = left.layout.shape[columns];
    if terms > MOST_TERMS || shape[rows].min(shape[columns]) > MOST_SIDE {
        return None;
    }
    // Each term has two inputs: a column of the left side and a row of the right.
    let (mut builder, mut inputs, mut total) = (ProgramBuilder::default(), Vec::new(), None);
    for term in 0..terms {
        let [a, b] = [(left, columns), (right, rows)].map(|(side, axis)| {
            let mut layout = Layout { shape: shape.clone(), ..side.layout.clone() };
            let step = std::mem::take(&mut layout.strides[axis]);
            layout.offset = layout.offset.wrapping_add_signed(term as isize * step);
            let loaded = builder.load(inputs.len(), dtype, false);
            inputs.push(Operand { layout, ..*side });
            builder.cast(loaded, dtype.widened())
        });
        let product = builder.push(Expr::Binary(BinaryOp::Multiply, a, b), dtype.widened());
        let add = |total| builder.push(Expr::Binary(BinaryOp::Add, total, product), dtype.widened());
        total = Some(total.map_or(product, add));
    }
    let result = builder.cast(total?, dtype);
    builder.store(result, false);
    Some((builder.finish(shape, AxisSet::EMPTY), inputs))
}
