//! One run of a generated kernel: which code, on how many threads, with which arguments.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use unipool_ir::{Dtype, Program, Scalar};
use unipool_runtime::Memory;

use crate::task::{ALONG, ROWS, Task};

/// The threads of a workgroup, unless one row takes more.
pub const WORKGROUP: usize = 256;

/// The most points or elements for 32-bit indices, with room for a loop to overshoot.
pub(crate) const NARROW: usize = 1 << 30;

/// What scheduling needs to know of a GPU and its language.
#[derive(Clone, Copy)]
pub struct Machine {
    /// The threads that it runs at once.
    pub resident: usize,
    /// Its multiprocessors, if its compiler is told of [`Variant::threads`] and gives fewer threads more registers.
    pub cores: Option<usize>,
    /// The most threads in a workgroup. Where that is [`WORKGROUP`], every workgroup has so many.
    pub threads: usize,
    /// The loads of one input that a thread should have in flight.
    pub unroll: usize,
    /// The most bytes of an operand that a dispatch can reach. With a bound, all indices are 32-bit.
    pub window: Option<usize>,
    /// What the start of a [`Window`] must be a multiple of; at least 16.
    pub alignment: usize,
    /// The number of a memory's first byte. Windows are counted in the same way.
    pub address: fn(&dyn Memory) -> usize,
}

/// How threads share the points. A workgroup has *slots*, each with rows of its own, and the *lanes*
/// of a slot share a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Strategy {
    /// No reductions: one lane a slot.
    Map,
    /// A map whose threads take packs half of all points apart, where one run of Threefry gives both random words.
    Halves,
    /// A map in square tiles, which transposed inputs enter through workgroup memory.
    Tiles,
    /// Neighbouring threads are lanes, and each pass over a row reads it again.
    Rows,
    /// Like `Rows`, but a row stays in registers from pass to pass.
    HeldRows,
    /// Like `HeldRows`, but a slot takes many rows in turn, and keeps the sums of their columns in registers too.
    SummedRows,
    /// Neighbouring threads are slots, because neighbouring elements are in different rows.
    Columns,
}

/// How an operand is reached from the neighbouring points that one thread takes together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// One element serves them all.
    Single,
    /// They have neighbouring elements, aligned to their joint size.
    Packed,
    /// Through a tile in workgroup memory.
    Staged,
}

/// All that the code of a generated kernel depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    /// What it computes.
    pub program: Arc<Program>,
    /// How threads share the points.
    pub strategy: Strategy,
    /// The neighbouring points that a thread takes together: a *pack*.
    pub width: usize,
    /// The packs that a thread loads before it uses any.
    pub unroll: usize,
    /// The most threads in a workgroup.
    pub threads: usize,
    /// The lanes of [`Strategy::SummedRows`], if no thread is ever past an end. The width of a norm seldom changes.
    pub whole_lanes: Option<usize>,
    /// Whether indices have 64 bits.
    pub wide: bool,
    /// The number of axes from row to row, and along a row.
    pub ranks: [usize; 2],
    /// The inputs, outputs and counters.
    pub tracks: SmallVec<[(Dtype, Access); 8]>,
    /// The number of inputs.
    pub inputs: usize,
    /// The number of constants.
    pub constants: usize,
}

impl Variant {
    /// The inputs and outputs.
    pub fn operands(&self) -> &[(Dtype, Access)] {
        &self.tracks[..self.inputs + self.program.stores.len()]
    }

    /// Visits the kernel's integer arguments in order.
    pub fn arguments(&self, mut visit: impl FnMut(Argument)) {
        use Argument::*;
        [Count(ROWS), Count(ALONG), Lanes, Slots, Chunk, RunMagic, RunShift].into_iter().for_each(&mut visit);
        (0..self.tracks.len()).map(Offset).for_each(&mut visit);
        for walk in
            if matches!(self.strategy, Strategy::Map | Strategy::Halves) { ROWS..=ROWS } else { ROWS..=ALONG }
        {
            for axis in 0..self.ranks[walk] {
                [Length(walk, axis), Magic(walk, axis), Shift(walk, axis)].into_iter().for_each(&mut visit);
                (0..self.tracks.len()).for_each(|track| visit(Stride(walk, axis, track)));
            }
        }
    }
}

/// An integer argument of a generated kernel. It prints as its name there.
#[derive(Clone, Copy, Debug)]
pub enum Argument {
    /// The packs of a walk.
    Count(usize),
    /// The threads that share a row.
    Lanes,
    /// The rows that a workgroup has at once.
    Slots,
    /// The packs in one part of a split row; with [`Strategy::SummedRows`], the rows that all slots have at once.
    Chunk,
    /// [`Divisor::magic`] of the lanes or the slots, whichever neighbouring threads run through.
    RunMagic,
    /// [`Divisor::shift`] of those.
    RunShift,
    /// Where a track starts in its window.
    Offset(usize),
    /// The length of an axis of a walk.
    Length(usize, usize),
    /// [`Divisor::magic`] of that length.
    Magic(usize, usize),
    /// [`Divisor::shift`] of that length.
    Shift(usize, usize),
    /// The step of a track on an axis of a walk.
    Stride(usize, usize, usize),
}

impl fmt::Display for Argument {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |walk: usize| ["row", "along"][walk];
        match *self {
            Self::Count(walk) => write!(f, "{}_count", name(walk)),
            Self::Lanes => write!(f, "lanes"),
            Self::Slots => write!(f, "slots"),
            Self::Chunk => write!(f, "chunk"),
            Self::RunMagic => write!(f, "run_magic"),
            Self::RunShift => write!(f, "run_shift"),
            Self::Offset(track) => write!(f, "offset{track}"),
            Self::Length(walk, axis) => write!(f, "{}{axis}", name(walk)),
            Self::Magic(walk, axis) => write!(f, "{}{axis}_magic", name(walk)),
            Self::Shift(walk, axis) => write!(f, "{}{axis}_shift", name(walk)),
            Self::Stride(walk, axis, track) => write!(f, "{}{axis}_stride{track}", name(walk)),
        }
    }
}

/// Division by a fixed number, of any `n` below 2³¹, as `(((n * magic) >> 32) + n) >> shift`.
#[derive(Clone, Copy, Debug)]
pub struct Divisor {
    /// The multiplier, less 2³².
    pub magic: u32,
    /// The final shift.
    pub shift: u32,
}

impl Divisor {
    /// The way to divide by `divisor`; meaningless from 2³¹ on.
    pub fn new(divisor: usize) -> Self {
        let divisor = divisor.clamp(1, 1 << 31) as u64;
        let power = divisor.next_power_of_two();
        Self { magic: (((power - divisor) << 32) / divisor + 1) as u32, shift: power.trailing_zeros() }
    }
}

/// The bytes of an operand that a dispatch may touch. The kernel indexes it from their start.
pub struct Window<'a> {
    /// The operand's memory.
    pub memory: &'a dyn Memory,
    /// The bytes, counted as [`Machine::address`] counts.
    pub bytes: Range<usize>,
}

/// One run of a generated kernel, on a grid of `groups` by `parts` workgroups.
pub struct Dispatch<'a> {
    /// Its code.
    pub variant: Variant,
    /// One for each input and output.
    pub windows: SmallVec<[Window<'a>; 8]>,
    /// The workgroups that the rows are shared among.
    pub groups: usize,
    /// The parts that each row is split into.
    pub parts: usize,
    pub(crate) lanes: usize,
    pub(crate) slots: usize,
    /// With its axes counted in packs or tiles.
    pub(crate) task: Task<'a>,
}

impl Dispatch<'_> {
    /// The threads of a workgroup.
    pub fn threads(&self) -> usize {
        self.lanes * self.slots
    }

    /// The constants, of which a kernel takes only the bits.
    pub fn constants(&self) -> &[Scalar] {
        self.task.constants
    }

    /// The value of an argument.
    pub fn argument(&self, argument: Argument) -> i64 {
        let task = &self.task;
        let run =
            || Divisor::new(if self.variant.strategy == Strategy::Columns { self.slots } else { self.lanes });
        let unsigned = match argument {
            Argument::Count(walk) => task.size(walk),
            Argument::Lanes => self.lanes,
            Argument::Slots => self.slots,
            Argument::Chunk if self.variant.strategy == Strategy::SummedRows => self.groups * self.slots,
            Argument::Chunk => {
                task.size(ALONG).div_ceil(self.parts).next_multiple_of(self.lanes * self.variant.unroll)
            }
            Argument::RunMagic => run().magic as usize,
            Argument::RunShift => run().shift as usize,
            Argument::Offset(index) => {
                let start = self.windows.get(index).map_or(0, |window| window.bytes.start);
                task.tracks[index].offset - start / task.tracks[index].dtype.size()
            }
            Argument::Length(walk, axis) => task.shape[walk][axis],
            Argument::Magic(walk, axis) => Divisor::new(task.shape[walk][axis]).magic as usize,
            Argument::Shift(walk, axis) => Divisor::new(task.shape[walk][axis]).shift as usize,
            Argument::Stride(walk, axis, track) => return task.tracks[track].strides[walk][axis] as i64,
        };
        unsigned as i64
    }
}
