//! Adds up what the backward pass hands to each step of a tape.

use unipool_ir::{AxisSet, Dtype, Primitive, ReduceOp, Result, Routine, Slice, View};

use crate::Array;
use crate::graph::{Step, Tape, Trace};
use crate::ops::{
    add, astype, broadcast_to, fold, scatter, squeeze_set, take_slice, update_slice, zeros_like,
};
use crate::rules::{Derivatives, accumulate};

/// A 16-bit total stalls after a few hundred terms, as that of a recurrent layer's weight would. One with more
/// terms than this is kept in the wide type, at twice the memory.
const NARROW_TERMS: u32 = 8;

pub(super) struct Cotangents<'a> {
    tape: &'a Tape,
    /// Whether a gradient can pass from each step to an argument.
    active: Vec<bool>,
    /// How many readers hand each step a whole cotangent.
    terms: Vec<u32>,
    totals: Derivatives,
}

/// The part of its input that `step` takes, if it is a slice.
pub(super) fn slice_of(step: &Step) -> Option<&Slice> {
    if let Primitive::View(View::Slice(slice)) = step.node().primitive()? { Some(slice) } else { None }
}

impl<'a> Cotangents<'a> {
    pub(super) fn new(tape: &'a Tape, arguments: impl Iterator<Item = usize>) -> Self {
        let count = tape.steps.len();
        let (mut active, mut terms) = (vec![false; count], vec![0; count]);
        arguments.for_each(|step| active[step] = true);
        for (index, step) in tape.steps.iter().enumerate().filter(|(_, step)| !step.is_leaf) {
            let is_constant = step.node().primitive() == Some(&Primitive::View(View::StopGradient))
                || step.array.dtype() == Dtype::Bool && step.node().joint.is_none();
            active[index] = !is_constant && step.inputs.iter().any(|&input| active[input]);
            if active[index] && slice_of(step).is_none() {
                step.inputs.iter().for_each(|&input| terms[input] += 1);
            }
        }
        Self { tape, active, terms, totals: vec![None; count] }
    }

    pub(super) fn is_active(&self, step: usize) -> bool {
        self.active[step]
    }

    pub(super) fn add(&mut self, step: usize, cotangent: Option<Array>) -> Result<()> {
        if let Some(cotangent) = cotangent.filter(|_| self.active[step]) {
            let mut term = fit(&cotangent, &self.tape.steps[step].array)?;
            if self.terms[step] > NARROW_TERMS {
                term = astype(&term, term.dtype().widened())?;
            }
            self.totals[step] = Some(accumulate(self.totals[step].take(), term)?);
        }
        Ok(())
    }

    /// Adds the cotangent of a slice in place. An array of its own for each would make a loop over the positions
    /// of a sequence quadratic.
    pub(super) fn add_to_slice(&mut self, step: usize, slice: &Slice, part: &Array) -> Result<()> {
        let (total, part) = match self.totals[step].take() {
            Some(total) => (total.clone(), add(take_slice(&total, slice.clone())?, part)?),
            None => (zeros_like(&self.tape.steps[step].array)?, part.clone()),
        };
        self.totals[step] = Some(update_slice(&total, slice.clone(), &part)?);
        Ok(())
    }

    /// Adds the cotangent of a gather in place, for the same reason. False if there is no total to add it to.
    pub(super) fn add_to_gathered(&mut self, gather: &Step, part: &Array) -> Result<bool> {
        let Some(&Primitive::Routine(Routine::Gather(axes))) = gather.node().primitive() else {
            return Ok(false);
        };
        let Some(total) = self.totals[gather.inputs[0]].take() else { return Ok(false) };
        let indices: Vec<Array> =
            gather.inputs[1..].iter().map(|&index| self.tape.steps[index].array.clone()).collect();
        let part = astype(part, total.dtype())?;
        self.totals[gather.inputs[0]] = Some(scatter(&total, axes, &indices, &part, Some(ReduceOp::Sum))?);
        Ok(true)
    }

    /// The total of a step, once all its readers have been visited.
    pub(super) fn take(&mut self, step: usize) -> Result<Option<Array>> {
        let dtype = self.tape.steps[step].array.dtype();
        self.totals[step].take().map(|total| astype(total, dtype)).transpose()
    }
}

/// Undoes the broadcasting of `input`.
fn fit(cotangent: &Array, input: &Array) -> Result<Array> {
    Trace::note_fixed_shape();
    let leading = cotangent.ndim().saturating_sub(input.ndim());
    let lengths = cotangent.shape().iter().enumerate().rev().zip(input.shape().iter().rev());
    let stretched: AxisSet =
        lengths.filter(|((_, long), own)| **own == 1 && **long != 1).map(|((axis, _), _)| axis).collect();
    let summed = match stretched.is_empty() {
        true => fold(cotangent, ReduceOp::Sum, AxisSet::all(leading), false)?,
        false => {
            let all = (0..leading).chain(stretched.iter()).collect();
            squeeze_set(&fold(cotangent, ReduceOp::Sum, all, true)?, AxisSet::all(leading))?
        }
    };
    broadcast_to(&astype(summed, input.dtype())?, input.shape())
}
