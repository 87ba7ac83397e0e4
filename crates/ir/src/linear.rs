//! Products with a layer's weights, together with the work before and after them.

use std::ops::Range;

use smallvec::SmallVec;

use crate::{Dtype, Expr, Format, Fused, Mode};

/// Rows `x [rows, depth]` times the transposes of one or more matrices of weights, with a prologue that
/// makes the rows and epilogues that consume the products. No product is stored as such.
///
/// The inputs of a launch are those of the prologue, or without one `x`, contiguous; then the parts of each
/// matrix; then what each epilogue loads from memory. The outputs are those of the prologue and then of each
/// epilogue. [`Linear::operands`] has their places. No output overlaps another operand.
///
/// A matrix is `[N, depth]` in `dtype` with contiguous lines, any positive number of elements apart; or, with
/// a format, the contiguous parts that [`Routine::QuantizedMatmul`](crate::Routine::QuantizedMatmul) takes.
#[derive(Clone, Debug)]
pub struct Linear {
    /// The rows of `x`.
    pub rows: usize,
    /// Their length.
    pub depth: usize,
    /// That of `x` and of the products: `float32` or a 16-bit float. Products are summed in `float32`.
    pub dtype: Dtype,
    /// How every matrix is quantized, if they are.
    pub format: Option<Format>,
    /// A kernel over `[rows, depth]` that reduces the last axis or none, and has no counters. Its first store
    /// is `x`, for which the launch has no output.
    pub prologue: Option<Fused>,
    /// The number of matrices.
    pub matrices: usize,
    /// At least one, and at most [`Linear::MAX_BRANCHES`].
    pub branches: SmallVec<[Branch; 3]>,
}

/// An epilogue with the products that it reads. Branches are independent of each other.
#[derive(Clone, Debug)]
pub struct Branch {
    /// One or two: a gate and what it gates, say, or the two features that RoPE rotates together.
    pub taps: SmallVec<[Tap; 2]>,
    /// A plain map over `[rows, outer, inner]`, without counters. Its first inputs are the taps, rounded to
    /// the products' dtype, for which the launch has no inputs.
    pub epilogue: Fused,
}

/// The element of a product at each point of an epilogue: at `[row, o, i]`, the dot product of that row of
/// `x` with line `first + o * steps[0] + i * steps[1]` of a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tap {
    /// Which matrix.
    pub matrix: usize,
    /// The line at the first point.
    pub first: usize,
    /// The lines from one point to the next, along the outer and the inner axis.
    pub steps: [usize; 2],
}

/// The places of a prologue's or an epilogue's operands among the inputs and the outputs of a launch.
#[derive(Clone, Debug)]
pub struct Operands {
    /// What it loads from memory.
    pub inputs: Range<usize>,
    /// What it stores there.
    pub outputs: Range<usize>,
}

impl Linear {
    /// The most branches.
    pub const MAX_BRANCHES: usize = 4;
    /// The most inputs of a launch.
    pub const MAX_INPUTS: usize = 64;
    /// The most taps of a branch.
    pub const MAX_TAPS: usize = 2;

    /// The inputs that make up one matrix.
    pub fn parts(&self) -> usize {
        self.format.map_or(1, |format| if format.mode() == Mode::Affine { 3 } else { 2 })
    }

    /// The operands of the prologue; without one, `x` alone.
    pub fn prologue_operands(&self) -> Operands {
        let (inputs, outputs) =
            self.prologue.as_ref().map_or((1, 0), |fused| (loads(fused), fused.program.stores.len() - 1));
        Operands { inputs: 0..inputs, outputs: 0..outputs }
    }

    /// The inputs that are the parts of a matrix.
    pub fn matrix(&self, matrix: usize) -> Range<usize> {
        let first = self.prologue_operands().inputs.end + matrix * self.parts();
        first..first + self.parts()
    }

    /// Each branch, with the operands of its epilogue.
    pub fn operands(&self) -> impl Iterator<Item = (&Branch, Operands)> {
        let mut next = (self.matrix(self.matrices).start, self.prologue_operands().outputs.end);
        self.branches.iter().map(move |branch| {
            let (input, output) = next;
            next.0 += loads(&branch.epilogue) - branch.taps.len();
            next.1 += branch.epilogue.program.stores.len();
            (branch, Operands { inputs: input..next.0, outputs: output..next.1 })
        })
    }

    /// For each output of a launch, a bit for each input that it depends on.
    pub fn dependencies(&self) -> SmallVec<[u64; 8]> {
        let prologue = self.prologue.as_ref().map(|fused| fused.program.dependencies(|input| 1 << input));
        let mut outputs = prologue.unwrap_or_else(|| SmallVec::from_slice(&[1]));
        let rows = outputs.remove(0);
        for (branch, own) in self.operands() {
            outputs.extend(branch.epilogue.program.dependencies(|load| match branch.taps.get(load) {
                Some(tap) => self.matrix(tap.matrix).fold(rows, |bits, part| bits | 1 << part),
                None => 1 << (own.inputs.start + load - branch.taps.len()),
            }));
        }
        outputs
    }
}

/// A program loads each of its inputs once.
fn loads(fused: &Fused) -> usize {
    fused.program.instructions.iter().filter(|step| matches!(step.expr, Expr::Load(_))).count()
}
