//! What the generated part of a [`Linear`] shader depends on, and the arguments that it takes.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use unipool_ir::{Fused, Linear, Operands, Program};

/// A prologue or an epilogue. Operands are numbered as the shader binds them.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Part {
    pub program: Arc<Program>,
    /// The matrix of each tap.
    pub taps: SmallVec<[usize; 2]>,
    pub inputs: Range<usize>,
    pub outputs: Range<usize>,
    /// Its own among those of the shader.
    pub constants: Range<usize>,
}

/// It holds no size, stride or constant.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Programs {
    pub(super) prologue: Option<Part>,
    /// The operands of each matrix: one if it is not quantized.
    pub(super) matrices: SmallVec<[Range<usize>; 4]>,
    pub(super) epilogues: SmallVec<[Part; 3]>,
}

impl Programs {
    /// For a launch with so many inputs.
    pub(super) fn new(linear: &Linear, all_inputs: usize) -> Self {
        let mut constants = 0..0;
        let mut part = |fused: &Fused, taps, Operands { inputs, outputs }| {
            constants = constants.end..constants.end + fused.constants.len();
            let outputs = all_inputs + outputs.start..all_inputs + outputs.end;
            Part { program: fused.program.clone(), taps, inputs, outputs, constants: constants.clone() }
        };
        let prologue =
            linear.prologue.as_ref().map(|fused| part(fused, SmallVec::new(), linear.prologue_operands()));
        let epilogues = (linear.operands())
            .map(|(branch, own)| {
                part(&branch.epilogue, branch.taps.iter().map(|tap| tap.matrix).collect(), own)
            })
            .collect();
        Self {
            prologue,
            matrices: (0..linear.matrices).map(|matrix| linear.matrix(matrix)).collect(),
            epilogues,
        }
    }

    /// Visits the arguments in order.
    pub(crate) fn arguments(&self, mut visit: impl FnMut(Argument)) {
        use Argument::*;
        for part in self.prologue.iter().chain(&self.epilogues) {
            let axes = if part.taps.is_empty() { 2 } else { 3 };
            for operand in part.inputs.clone().chain(part.outputs.clone()) {
                (0..axes).for_each(|axis| visit(Stride(operand, axis)));
            }
            part.constants
                .clone()
                .flat_map(|index| [Constant(index, 0), Constant(index, 1)])
                .for_each(&mut visit);
        }
        self.matrices.iter().filter(|parts| parts.len() == 1).for_each(|parts| visit(Stride(parts.start, 0)));
        for (branch, part) in self.epilogues.iter().enumerate() {
            [FirstUnit(branch), Points(branch), Inner(branch)].into_iter().for_each(&mut visit);
            for tap in 0..part.taps.len() {
                [FirstLine(branch, tap), Step(branch, tap, 0), Step(branch, tap, 1)]
                    .into_iter()
                    .for_each(&mut visit);
            }
        }
    }
}

/// A word of the arguments. It prints as its name in the shader.
#[derive(Clone, Copy)]
pub(crate) enum Argument {
    /// Of an operand, along an axis.
    Stride(usize, usize),
    /// The low or the high word of one.
    Constant(usize, usize),
    /// Of a branch.
    FirstUnit(usize),
    /// Of a row of a branch.
    Points(usize),
    /// The length of a branch's inner axis.
    Inner(usize),
    /// Of a branch's tap.
    FirstLine(usize, usize),
    /// Of a branch's tap, along an axis.
    Step(usize, usize, usize),
}

impl Argument {
    /// Its declaration.
    pub(crate) fn field(self) -> String {
        format!("{self}: {}", if matches!(self, Self::Constant(..)) { "u32" } else { "i32" })
    }
}

impl fmt::Display for Argument {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Stride(operand, axis) => write!(f, "stride{operand}_{axis}"),
            Self::Constant(index, word) => write!(f, "constant{index}_{}", ["low", "high"][word]),
            Self::FirstUnit(branch) => write!(f, "first_unit{branch}"),
            Self::Points(branch) => write!(f, "points{branch}"),
            Self::Inner(branch) => write!(f, "inner{branch}"),
            Self::FirstLine(branch, tap) => write!(f, "first_line{branch}_{tap}"),
            Self::Step(branch, tap, axis) => write!(f, "step{branch}_{tap}_{axis}"),
        }
    }
}
