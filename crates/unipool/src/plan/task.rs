//! The parts of a plan. Numbers that are not explained are steps.

use std::sync::Arc;

use smallvec::SmallVec;
use unipool_ir::{AxisSet, Counters, Dtype, Program, Scalar};

use super::StreamRef;

pub(super) type Steps = SmallVec<[usize; 4]>;

pub(super) struct Task {
    pub(super) stream: Option<StreamRef>,
    /// Once for each part that reads it.
    pub(super) inputs: Steps,
    pub(super) outputs: Steps,
    /// What it computes, its outputs among them.
    pub(super) members: Steps,
    /// Other steps whose lengths or scalars it takes.
    pub(super) watched: Steps,
    pub(super) work: Work,
    /// The tasks that it has replaced. They run in its place if the layouts or the back end do not allow it.
    pub(super) parts: Vec<Task>,
}

pub(super) enum Work {
    /// Its one member by itself.
    Step,
    /// Its one member, a slice of an array that is about to be updated, with [bytes of its own](super::detach).
    Detach,
    /// Its one member, an `arange` whose bytes no array will show, as a view of a table.
    Iota,
    Fused(Box<FusedWork>),
    /// Its parts, which are fused and have one program.
    Horizontal,
    /// With any prologue.
    Linear(Arc<LinearWork>, Option<Box<FusedWork>>),
}

#[derive(Clone)]
pub(super) struct FusedWork {
    pub(super) program: Arc<Program>,
    pub(super) reduced: AxisSet,
    pub(super) counters: Counters,
    pub(super) constants: SmallVec<[Constant; 2]>,
    /// The step whose shape the kernel runs over.
    pub(super) space: usize,
    /// The rotation that it ends with. It then runs over `[batch, lines, pairs]` of that.
    pub(super) rotation: Option<usize>,
    pub(super) loads: SmallVec<[Access; 4]>,
    pub(super) stores: SmallVec<[Access; 2]>,
    /// The slice update whose new part the stores are, and which they write in place.
    pub(super) update: Option<usize>,
}

/// Where a scalar argument of a kernel comes from.
#[derive(Clone, Copy)]
pub(super) enum Constant {
    Literal(Scalar),
    /// The value of a fill, the epsilon of a norm or the factor of a rotation.
    Of(usize),
    /// The number of elements along some axes of a step.
    Count(usize, AxisSet, Dtype),
}

/// How a value lines up with a kernel's space.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Access {
    pub(super) step: usize,
    /// The step to whose shape it is broadcast. That has as many elements as the space's.
    pub(super) over: usize,
    pub(super) extent: Extent,
}

/// Which part of a kernel's space an array covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Extent {
    /// All of it.
    Point,
    /// One element a row, with the reduced axes either at length one or gone.
    Row { keepdims: bool },
    /// One element for each place along a row: the sum over all rows.
    Column,
    /// This word of the random key for the leading axes.
    Key(usize),
    /// In a rotation: the first or the second feature of each pair.
    Half(usize),
    /// In a rotation: the rate or period of each pair.
    Pair,
    /// In a rotation: the offset of each example.
    Example,
}

/// Products of one array of rows, as a [`Linear`](unipool_ir::Linear).
pub(super) struct LinearWork {
    pub(super) rows: usize,
    pub(super) products: Steps,
    pub(super) branches: Vec<BranchWork>,
}

pub(super) struct BranchWork {
    /// With a rotation there is one, which gives both features of each pair.
    pub(super) sources: SmallVec<[Columns; 2]>,
    /// Its loads leave out the taps.
    pub(super) epilogue: FusedWork,
}

/// The columns of a product that a branch reads.
#[derive(Clone, Copy)]
pub(super) struct Columns {
    /// A place among the products.
    pub(super) matrix: usize,
    /// The product itself, or a slice of it.
    pub(super) step: usize,
}

impl Task {
    /// One task in place of `parts`, of whose results it has only `outputs`.
    pub(super) fn merged(parts: Vec<Self>, outputs: Steps, work: Work) -> Self {
        let (mut inputs, mut members, mut watched) = (Steps::new(), Steps::new(), Steps::new());
        members.reserve_exact(parts.iter().map(|part| part.members.len()).sum());
        let mut made = SmallVec::<[usize; 32]>::new();
        for part in &parts {
            inputs.extend(part.inputs.iter().copied().filter(|input| !made.contains(input)));
            made.extend_from_slice(&part.outputs);
            members.extend_from_slice(&part.members);
            watched.extend_from_slice(&part.watched);
        }
        Self { stream: parts[0].stream, inputs, outputs, members, watched, work, parts }
    }

    pub(super) fn fused(&self) -> Option<&FusedWork> {
        if let Work::Fused(work) = &self.work { Some(work) } else { None }
    }

    /// The step that it runs by itself.
    pub(super) fn step(&self) -> Option<usize> {
        matches!(self.work, Work::Step).then(|| self.members[0])
    }
}

/// For each task, the steps that its lowering depends on. A replay goes through all of these, so they lie together.
pub(super) struct Concerns {
    steps: Vec<u32>,
    /// Where each task's inputs start, and then its other steps; and where the last one's end.
    bounds: Vec<usize>,
}

impl Concerns {
    pub(super) fn new(tasks: &[Task]) -> Self {
        let (mut steps, mut bounds) = (Vec::new(), vec![0]);
        for task in tasks {
            steps.extend(task.inputs.iter().map(|&step| step as u32));
            bounds.push(steps.len());
            steps.extend(task.members.iter().chain(&task.watched).map(|&step| step as u32));
            bounds.push(steps.len());
        }
        Self { steps, bounds }
    }

    /// Whether an input of `task` has `moved` to another layout, or its own lengths or scalars have `changed`.
    pub(super) fn any(&self, task: usize, moved: &[bool], changed: &[bool]) -> bool {
        let any = |list: usize, marks: &[bool]| {
            self.steps[self.bounds[list]..self.bounds[list + 1]].iter().any(|&step| marks[step as usize])
        };
        any(2 * task, moved) || any(2 * task + 1, changed)
    }
}
