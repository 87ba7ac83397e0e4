//! Which steps of an evaluation keep their values.

use std::sync::Arc;

use unipool_ir::{Primitive, View};

use crate::graph::{Op, Step, Tape};

/// The roots, and the steps that something outside the tape holds and may ask for later.
pub(super) fn wanted_steps(tape: &Tape) -> Vec<usize> {
    let mut known_references = vec![1; tape.steps.len()];
    tape.steps.iter().flat_map(|step| &step.inputs).for_each(|&input| known_references[input] += 1);
    tape.roots.iter().for_each(|&root| known_references[root] = 0);
    let is_held = |&index: &usize| {
        let step = &tape.steps[index];
        // A backward pass may ask for it, and a collective must not run twice.
        let may_return = step.node().op.is_collective() && step.node().live_trace().is_some();
        (may_return || Arc::strong_count(&step.array.0) > known_references[index])
            && step.node().joint.is_none()
    };
    let mut wanted: Vec<usize> = (0..tape.steps.len()).filter(is_held).collect();
    // A kernel works these out as cheaply as it loads them, so they are kept only if they take memory anyway.
    let is_generated = |&index: &usize| {
        known_references[index] > 0
            && matches!(
                tape.steps[index].op(),
                Some(Op::Primitive(Primitive::Fill(..) | Primitive::Iota(..)))
            )
    };
    if wanted.iter().any(is_generated) {
        let stored = stored_steps(tape, wanted.iter().copied().filter(|index| !is_generated(index)));
        wanted.retain(|&index| stored[index]);
    }
    wanted
}

/// Whether each step is one of `kept`, or read from memory.
fn stored_steps(tape: &Tape, kept: impl Iterator<Item = usize>) -> Vec<bool> {
    let mut stored = vec![false; tape.steps.len()];
    kept.for_each(|index| stored[index] = true);
    for (index, step) in tape.steps.iter().enumerate().rev() {
        for &input in loaded_inputs(step, stored[index]) {
            stored[input] = true;
        }
    }
    stored
}

/// The inputs that must be in memory for a step, and that it leaves as they are.
fn loaded_inputs(step: &Step, is_stored: bool) -> &[usize] {
    use Primitive::{Binary, Cast, Reduce, Select, SliceUpdate, Unary};
    match step.op() {
        Some(Op::Primitive(Unary(_) | Binary(_) | Select | Cast(_) | Reduce { .. }) | Op::Copy) => &[],
        Some(Op::Primitive(SliceUpdate(_))) => &step.inputs[1..],
        Some(
            Op::Argument
            | Op::Primitive(Primitive::View(
                View::Broadcast(_)
                | View::ExpandDims(_)
                | View::Squeeze(_)
                | View::Reshape(_)
                | View::Flatten(..),
            )),
        ) if !is_stored => &[],
        _ => &step.inputs,
    }
}
