//! Operations in which the processes of a group take part.

use crate::{ReduceOp, Result, Spec, Tuple, bail, ensure};

/// What a group does with its members' arrays. Ranks count within the group.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum CollectiveOp {
    /// Every member gets the elementwise sum, maximum or minimum.
    Reduce(ReduceOp),
    /// Every member gets all the arrays, joined along the first axis.
    Gather,
    /// Every member gets its part of the sum, along the first axis.
    SumScatter,
    /// Sends the input to a rank, and hands it on.
    Send(usize),
    /// What a rank sends: an array of the given kind or, without one, like the input.
    Receive(usize, Option<Box<Spec>>),
}

/// A [`CollectiveOp`] in one group. Two of them are never merged, and they run in the order of their recording.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Collective {
    /// What is done.
    pub op: CollectiveOp,
    /// This process's number for the group.
    pub group: usize,
    /// How many members that has.
    pub size: usize,
}

impl CollectiveOp {
    /// What users call it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Reduce(ReduceOp::Sum) => "all_sum",
            Self::Reduce(ReduceOp::Prod) => "all_prod",
            Self::Reduce(ReduceOp::Max) => "all_max",
            Self::Reduce(ReduceOp::Min) => "all_min",
            Self::Gather => "all_gather",
            Self::SumScatter => "sum_scatter",
            Self::Send(_) => "send",
            Self::Receive(..) => "recv",
        }
    }
}

impl Collective {
    pub(crate) fn infer(&self, inputs: &[&Spec]) -> Result<Spec> {
        let (name, size) = (self.op.name(), self.size);
        let mut spec = match (&self.op, inputs) {
            (CollectiveOp::Receive(_, Some(spec)), []) => (**spec).clone(),
            (CollectiveOp::Receive(_, Some(_)) | CollectiveOp::Reduce(ReduceOp::Prod), _)
            | (_, [] | [_, _, ..]) => bail!("[{name}] It cannot take the inputs {inputs:?}."),
            (_, [input]) => (*input).clone(),
        };
        match (&self.op, spec.shape.first().copied()) {
            (CollectiveOp::Gather, None) => spec.shape.push(size),
            (CollectiveOp::Gather, Some(length)) => spec.shape[0] = length.saturating_mul(size),
            (CollectiveOp::SumScatter, length) => {
                ensure!(
                    length.is_some_and(|length| length.is_multiple_of(size)),
                    "[{name}] Shape {} has no first axis that divides among {size} processes.",
                    Tuple(&spec.shape)
                );
                spec.shape[0] /= size;
            }
            _ => {}
        }
        Ok(spec)
    }
}
