//! Several launches of one kernel as one.
//!
//! A short kernel spends longer waiting for the one before it than working. Launches that follow each other and
//! share no memory that either writes, such as a layer's products for queries, keys and values, can wait together.
//! The kernel takes a `Bundle` of its arguments, and each block finds its own by its number.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};
use unipool_ir::Result;
use unipool_runtime::Operand;

use crate::arguments::Arguments;
use crate::memory::Allocation;
use crate::sequence::{Function, Grid};

/// What the launches of a bundle have in common.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Kind {
    pub function: Function,
    /// The most launches that the kernel has arguments for.
    pub room: usize,
    pub threads: usize,
    /// The second axis of the grid. Launches lie side by side along the first.
    pub layers: usize,
}

/// One launch.
pub(crate) struct Member {
    pub blocks: usize,
    /// The bytes of dynamic shared memory.
    pub shared: usize,
    pub arguments: Arguments,
}

type Addresses = SmallVec<[Range<usize>; 8]>;

/// The memory that launches touch.
pub(crate) struct Footprint {
    reads: Addresses,
    writes: Addresses,
}

impl Footprint {
    pub(crate) fn new<'a, 'b: 'a>(
        inputs: impl IntoIterator<Item = &'a Operand<'b>>,
        outputs: impl IntoIterator<Item = &'a Operand<'b>>,
    ) -> Self {
        let addresses = |operand: &Operand| {
            let (start, span) = (Allocation::of(operand.memory).address as usize, operand.layout.span());
            start + span.start * operand.dtype.size()..start + span.end * operand.dtype.size()
        };
        Self {
            reads: inputs.into_iter().map(addresses).collect(),
            writes: outputs.into_iter().map(addresses).collect(),
        }
    }

    /// Whether it writes anything that `other` touches.
    fn disturbs(&self, other: &Self) -> bool {
        let mut touched = other.reads.iter().chain(&other.writes);
        touched.any(|theirs| self.writes.iter().any(|own| own.start < theirs.end && theirs.start < own.end))
    }
}

pub(crate) struct Bundle {
    kind: Kind,
    pub members: SmallVec<[Member; 3]>,
    footprint: Footprint,
}

impl Bundle {
    pub(crate) fn new(kind: Kind, first: Member, footprint: Footprint) -> Self {
        Self { kind, members: smallvec![first], footprint }
    }

    /// Whether the launches of `next` may run at the same time as its own, in one kernel.
    pub(crate) fn admits(&self, next: &Self) -> bool {
        self.kind == next.kind
            && self.members.len() + next.members.len() <= self.kind.room
            && !self.footprint.disturbs(&next.footprint)
            && !next.footprint.disturbs(&self.footprint)
    }

    pub(crate) fn absorb(&mut self, next: Self) {
        self.members.extend(next.members);
        self.footprint.reads.extend(next.footprint.reads);
        self.footprint.writes.extend(next.footprint.writes);
    }

    /// The one launch: the first block of each member, and then their arguments.
    pub(crate) fn launch(&self) -> Result<(Function, Grid, Arguments)> {
        let (Kind { function, room, threads, layers }, members) = (self.kind, &self.members);
        let start = |place: usize| members.iter().take(place).map(|member| member.blocks).sum::<usize>();
        let own = members.iter().flat_map(|member| member.arguments.as_words()).copied();
        let unused = std::iter::repeat_n(0, (room - members.len()) * members[0].arguments.as_words().len());
        let arguments = Arguments::default().sizes((0..room).map(start)).words(own).words(unused);
        let shared = members.iter().map(|member| member.shared).max().unwrap_or(0);
        Ok((function, Grid::new([start(room), layers], threads, shared)?, arguments))
    }
}
