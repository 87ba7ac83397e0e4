//! Fused kernels: a scalar program run at every point of an index space.
//!
//! Copies, casts, fills, elementwise chains, reductions and whole softmaxes are all of this one
//! form. The space has kept axes and reduced axes; a *row* is the points that differ only in the
//! reduced ones. Without reduced axes the kernel is a plain map.

use std::sync::{Arc, OnceLock};

use smallvec::SmallVec;

use crate::{
    AxisSet, BinaryOp, Dtype, Horizontal, Layout, Linear, ReduceOp, Routine, Scalar, Shape, Strides, UnaryOp,
    small_copy,
};

/// The result of an instruction: its index in [`Program::instructions`].
pub type Value = usize;

type Constants = SmallVec<[Scalar; 2]>;

/// For each [`Expr::Counter`], the axes whose row-major index it is.
pub type Counters = SmallVec<[AxisSet; 2]>;

/// What an instruction computes from earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Expr {
    /// The element of this input of the launch.
    Load(usize),
    /// This entry of [`Fused::constants`]. It is an argument, so that a new value compiles nothing.
    Constant(usize),
    /// The number that this entry of [`Fused::counters`] gives the point, as a 32- or 64-bit integer.
    Counter(usize),
    /// A function of one value.
    Unary(UnaryOp, Value),
    /// A function of two values of one dtype.
    Binary(BinaryOp, Value, Value),
    /// A `bool`, the value if true and the value if false.
    Select(Value, Value, Value),
    /// Converts to the instruction's dtype. Integers wrap; floats become integers by truncating and
    /// saturating, NaN as 0; anything nonzero is true; a complex number gives its real part. The way
    /// to and from a 16-bit float leads through `float32`.
    Cast(Value),
    /// From the two words of a key, a counter and the constant number `n` of that counter's values, all `uint32`: that
    /// one of the key's `n` random words. The key is the same all along the counter's axes.
    ///
    /// With `half = ceil(n / 2)`, Threefry-2x32 (20 rounds) of `(i, i + half)` gives words `i` and `i + half`. For
    /// odd `n` the last pair is `(half - 1, 0)` and gives one word.
    Random([Value; 4]),
    /// Folds the value over the row. The dtype stays, and is never a 16-bit float.
    Reduce(ReduceOp, Value),
}

impl Expr {
    /// The values that it reads.
    pub fn operands(self) -> impl Iterator<Item = Value> {
        let (values, count) = match self {
            Self::Load(_) | Self::Constant(_) | Self::Counter(_) => ([0; 4], 0),
            Self::Unary(_, a) | Self::Cast(a) | Self::Reduce(_, a) => ([a, 0, 0, 0], 1),
            Self::Binary(_, a, b) => ([a, b, 0, 0], 2),
            Self::Select(condition, a, b) => ([condition, a, b, 0], 3),
            Self::Random(values) => (values, 4),
        };
        values.into_iter().take(count)
    }

    /// The same of other values.
    pub fn map_operands(self, other: impl Fn(Value) -> Value) -> Self {
        match self {
            Self::Load(_) | Self::Constant(_) | Self::Counter(_) => self,
            Self::Unary(op, a) => Self::Unary(op, other(a)),
            Self::Cast(a) => Self::Cast(other(a)),
            Self::Reduce(op, a) => Self::Reduce(op, other(a)),
            Self::Binary(op, a, b) => Self::Binary(op, other(a), other(b)),
            Self::Select(condition, a, b) => Self::Select(other(condition), other(a), other(b)),
            Self::Random(values) => Self::Random(values.map(other)),
        }
    }
}

/// One step of a [`Program`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Instruction {
    /// What it computes.
    pub expr: Expr,
    /// The type of the result, to which it is rounded before any use.
    pub dtype: Dtype,
    /// Whether it is the same all along a row: a constant, a reduction, a load of an input that has
    /// no reduced axes, or a function of such values. In a plain map: whether it is constant.
    pub per_row: bool,
    /// How many passes over the row must have ended before it can be computed.
    pub stage: u8,
}

/// Writes a value to the output of the launch with the same index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Store {
    /// What to write; it has the output's dtype, unless it is summed.
    pub value: Value,
    /// Whether the output has one element a row rather than one a point.
    pub per_row: bool,
    /// Whether it has one element for each place along a row instead: the sum of the `float32` value over all rows,
    /// rounded to the output's dtype. Only a program that revisits rows of one axis has such a store, and only on a
    /// back end whose limits allow it.
    pub per_column: bool,
}

/// The code of a fused kernel. It holds no size, stride or constant, so it can key a kernel cache.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Program {
    /// The steps, each after its operands.
    pub instructions: Vec<Instruction>,
    /// One store for each output.
    pub stores: Vec<Store>,
}

impl Program {
    /// The number of passes over a row that end in reductions; zero for a plain map.
    pub fn stages(&self) -> u8 {
        self.instructions.iter().map(|instruction| instruction.stage).max().unwrap_or(0)
    }

    /// For each store, the union of the bits that `of_input` gives the inputs behind it.
    pub fn dependencies(&self, of_input: impl Fn(usize) -> u64) -> SmallVec<[u64; 8]> {
        let mut behind = SmallVec::<[u64; 64]>::with_capacity(self.instructions.len());
        for instruction in &self.instructions {
            behind.push(match instruction.expr {
                Expr::Load(input) => of_input(input),
                expr => expr.operands().fold(0, |bits, operand| bits | behind[operand]),
            });
        }
        self.stores.iter().map(|store| behind[store.value]).collect()
    }

    /// Whether it has a store [`Store::per_column`].
    pub fn sums_columns(&self) -> bool {
        self.stores.iter().any(|store| store.per_column)
    }

    /// Whether work at every point of a row follows a reduction, as in a softmax.
    ///
    /// The planner makes such programs only where the reduced axes are the last ones, and where one
    /// thread or block a row is a sound way to run them. Any other reduction may have any axes and
    /// sizes, so back ends split its rows.
    pub fn revisits_rows(&self) -> bool {
        let late = |value: Value| self.instructions[value].stage > 0;
        self.stages() > 1
            || self.instructions.iter().any(|instruction| instruction.stage > 0 && !instruction.per_row)
            || self.stores.iter().any(|store| !store.per_row && late(store.value))
    }
}

/// A [`Program`] with its index space and arguments.
///
/// Every operand of the launch has the layout of [`Fused::shape`], with stride zero where it is
/// broadcast. Outputs may be strided. In a plain map that is a launch by itself, an output may be the very
/// elements of some inputs, in the same places and of the same size; otherwise it overlaps no input.
#[derive(Clone, Debug)]
pub struct Fused {
    /// The code.
    pub program: Arc<Program>,
    /// The index space.
    pub shape: Shape,
    /// The axes that reductions fold; empty exactly when there is none.
    pub reduced: AxisSet,
    /// The values of [`Expr::Constant`].
    pub constants: Constants,
    /// What its counters count.
    pub counters: Counters,
}

impl Fused {
    /// The step of each counter on each axis.
    pub fn counter_strides(&self) -> impl Iterator<Item = Strides> {
        self.counters.iter().map(|axes| {
            let strides = Layout::contiguous(&axes.select(&self.shape)).strides;
            let others: AxisSet = (0..self.shape.len()).filter(|&axis| !axes.contains(axis)).collect();
            others.insert(&strides, 0)
        })
    }

    /// Copies its one input to its one output, converting the elements.
    pub fn copy(shape: &[usize], from: Dtype, to: Dtype) -> Self {
        const DTYPES: usize = Dtype::ALL.len();
        // A decoding step writes to its caches at new places, and so asks for these again and again.
        static COPIES: [[OnceLock<Box<Fused>>; DTYPES]; DTYPES] =
            [const { [const { OnceLock::new() }; DTYPES] }; DTYPES];
        let copy = COPIES[from as usize][to as usize].get_or_init(|| {
            let mut builder = ProgramBuilder::default();
            let loaded = builder.load(0, from, false);
            let value = builder.cast(loaded, to);
            builder.store(value, false);
            Box::new(builder.finish(&[], AxisSet::EMPTY))
        });
        Self { shape: small_copy(shape), ..Self::clone(copy) }
    }

    /// Writes `value` to every element of its one output.
    pub fn fill(shape: &[usize], value: Scalar) -> Self {
        let mut builder = ProgramBuilder::default();
        let value = builder.constant(value);
        builder.store(value, false);
        builder.finish(shape, AxisSet::EMPTY)
    }
}

/// What a back end is asked to run.
#[derive(Clone, Debug)]
pub enum Kernel {
    /// Generated code.
    Fused(Fused),
    /// The same generated code on several sets of operands.
    Horizontal(Horizontal),
    /// A hand-written kernel or a vendor's.
    Routine(Routine),
    /// Products with a generated prologue and epilogues.
    Linear(Box<Linear>),
}

/// Assembles a [`Fused`] kernel, working out the stage of each instruction.
#[derive(Default)]
pub struct ProgramBuilder {
    instructions: SmallVec<[Instruction; 24]>,
    stores: SmallVec<[Store; 2]>,
    constants: Constants,
    counters: Counters,
}

impl ProgramBuilder {
    /// Appends an instruction whose operands are earlier values.
    pub fn push(&mut self, expr: Expr, dtype: Dtype) -> Value {
        let (mut per_row, mut stage) = (true, 0);
        for operand in expr.operands().map(|value| &self.instructions[value]) {
            per_row &= operand.per_row;
            stage = stage.max(operand.stage);
        }
        if matches!(expr, Expr::Reduce(..)) {
            (per_row, stage) = (true, stage + 1);
        }
        self.append(Instruction { expr, dtype, per_row, stage })
    }

    /// Reads an input; `per_row` says that it has no reduced axes.
    pub fn load(&mut self, input: usize, dtype: Dtype, per_row: bool) -> Value {
        self.append(Instruction { expr: Expr::Load(input), dtype, per_row, stage: 0 })
    }

    /// Adds a scalar argument.
    pub fn constant(&mut self, value: Scalar) -> Value {
        self.constants.push(value);
        self.push(Expr::Constant(self.constants.len() - 1), value.dtype())
    }

    /// The row-major index of each point within `axes`.
    pub fn counter(&mut self, axes: AxisSet, dtype: Dtype) -> Value {
        self.counters.push(axes);
        let expr = Expr::Counter(self.counters.len() - 1);
        self.append(Instruction { expr, dtype, per_row: false, stage: 0 })
    }

    /// Converts a value, unless it has that dtype.
    pub fn cast(&mut self, value: Value, dtype: Dtype) -> Value {
        if self.instructions[value].dtype == dtype {
            return value;
        }
        self.push(Expr::Cast(value), dtype)
    }

    /// Adds an output.
    pub fn store(&mut self, value: Value, per_row: bool) {
        self.stores.push(Store { value, per_row, per_column: false });
    }

    /// Adds an output with the sum of each column.
    pub fn store_column_sums(&mut self, value: Value) {
        self.stores.push(Store { value, per_row: false, per_column: true });
    }

    /// The kernel that runs the program over `shape`.
    pub fn finish(&self, shape: &[usize], reduced: AxisSet) -> Fused {
        let (constants, counters) =
            (SmallVec::from_slice(&self.constants), SmallVec::from_slice(&self.counters));
        let program =
            Arc::new(Program { instructions: self.instructions.to_vec(), stores: self.stores.to_vec() });
        Fused { program, shape: Shape::from_slice(shape), reduced, constants, counters }
    }

    /// Takes the program out, with its counters, and starts on another. `known` has the programs so
    /// far: a model's layers write the same few over and over.
    pub fn take(&mut self, known: &mut Vec<Arc<Program>>) -> (Arc<Program>, Counters) {
        const SEARCHED: usize = 24;
        let is_same = |program: &&Arc<Program>| {
            program.instructions[..] == self.instructions[..] && program.stores[..] == self.stores[..]
        };
        let program = known.iter().rev().take(SEARCHED).find(is_same).cloned().unwrap_or_else(|| {
            known.push(Arc::new(Program {
                instructions: self.instructions.to_vec(),
                stores: self.stores.to_vec(),
            }));
            known[known.len() - 1].clone()
        });
        self.instructions.clear();
        self.stores.clear();
        self.constants.clear();
        (program, std::mem::take(&mut self.counters))
    }

    fn append(&mut self, instruction: Instruction) -> Value {
        self.instructions.push(instruction);
        self.instructions.len() - 1
    }
}
