//! What a plan has asked about lengths. It serves any graph of its structure that gives the same answers.
//!
//! Numbering lengths by their first appearance would be simpler, but a growing cache would then miss each time
//! that its length met another in the model.

use unipool_ir::{AxisSet, Primitive};

use super::flat::Flat;

/// The bytes from which it is worth a kernel to be rid of an array sooner.
const LARGE: usize = 64 << 10;

/// The bytes from which a launch costs nothing beside its kernel.
const HUGE: usize = 8 << 20;

/// The numbers are steps, unless they are named.
#[derive(Clone, Copy)]
pub(super) enum Question {
    SameShape(usize, usize),
    SameSize(usize, usize),
    SameColumns(usize, usize),
    IsSmaller(usize, usize),
    IsLarge(usize),
    IsHuge(usize),
    /// Of two fills.
    SameValue(usize, usize),
    AllowsRevisits(usize, AxisSet),
    HasFewRows {
        step: usize,
        most: usize,
    },
    HasFewColumns {
        step: usize,
        most: usize,
    },
    /// Whether a slice takes neighbouring columns of every row.
    TakesColumns(usize),
    /// Whether the new part of a slice update has an element for each place.
    FillsSlice(usize),
}

pub(super) struct Guard {
    pub(super) question: Question,
    pub(super) answer: bool,
}

impl Guard {
    pub(super) fn holds(&self, flat: &Flat) -> bool {
        self.question.answer(flat) == self.answer
    }
}

impl Question {
    pub(super) fn answer(self, flat: &Flat) -> bool {
        let shape = |step: usize| &flat.spec(step).shape[..];
        let leading = |step: usize| shape(step).split_last().map_or(&[][..], |(_, leading)| leading);
        match self {
            Self::SameShape(a, b) => shape(a).iter().eq(shape(b)),
            Self::SameSize(a, b) => flat.spec(a).size() == flat.spec(b).size(),
            Self::SameColumns(a, b) => shape(a).last() == shape(b).last(),
            Self::IsSmaller(a, b) => flat.spec(a).bytes() < flat.spec(b).bytes(),
            Self::IsLarge(step) => flat.spec(step).bytes() >= LARGE,
            Self::IsHuge(step) => flat.spec(step).bytes() >= HUGE,
            Self::SameValue(a, b) => flat.primitive(a) == flat.primitive(b),
            Self::AllowsRevisits(step, reduced) => allows_revisits(shape(step), reduced),
            Self::HasFewRows { step, most } => leading(step).iter().product::<usize>() <= most,
            Self::HasFewColumns { step, most } => shape(step).last().is_some_and(|&columns| columns <= most),
            Self::TakesColumns(step) => {
                matches!(flat.view(step), Some(unipool_ir::View::Slice(slice)) if slice.step.iter().all(|&step| step == 1))
                    && leading(step) == leading(flat.operands(step)[0])
            }
            Self::FillsSlice(step) => {
                let given = flat.spec(flat.operands(step)[1]).size();
                matches!(flat.primitive(step), Some(Primitive::SliceUpdate(slice)) if given == slice.shape.iter().product::<usize>())
            }
        }
    }
}

/// Whether one thread or block a row, passing over it several times, is a good way to run a kernel.
pub(super) fn allows_revisits(shape: &[usize], reduced: AxisSet) -> bool {
    let kept = shape.len() - reduced.len();
    let [rows, length] = [&shape[..kept], &shape[kept..]].map(|axes| axes.iter().product::<usize>());
    reduced.iter().all(|axis| axis >= kept) && (length <= 1 << 15 || rows >= 64 && length <= 1 << 20)
}
