//! Evaluation: plans the graph behind some arrays, queues it and, if asked, waits.

use std::sync::Arc;

use unipool_ir::{Primitive, Result};
use unipool_runtime::{Batch, Buffer, Residence, Tensor, ensure_not_forked};

use super::Plan;
use crate::Array;
use crate::graph::{self, Tape};

/// Computes the arrays and waits for them. If some fail, the rest are still computed, and the first
/// error is returned.
pub fn eval<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> Result<()> {
    schedule(&arrays.into_iter().collect::<Vec<_>>())?.wait()
}

/// Starts computing the arrays, and returns without waiting.
pub fn async_eval<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> Result<()> {
    schedule(&arrays.into_iter().collect::<Vec<_>>()).map(drop)
}

/// Queued work, which goes on in the background if this is dropped.
pub struct Pending {
    batch: Batch,
    results: Vec<Buffer>,
}

impl Pending {
    /// Waits for the results.
    pub fn wait(self) -> Result<()> {
        self.batch.assist()?;
        self.results.iter().try_for_each(Buffer::settle)?;
        self.results.iter().try_for_each(Buffer::wait)
    }
}

/// Plans the arrays and queues their jobs.
pub fn schedule(arrays: &[&Array]) -> Result<Pending> {
    let buffers =
        || arrays.iter().map(|array| Some(array.0.state.lock().tensor.as_ref()?.buffer.clone())).collect();
    let mut batch = Batch::default();
    if let Some(results) = buffers() {
        return Ok(Pending { batch, results });
    }
    ensure_not_forked()?;
    let lock = graph::lock();
    let tape = Tape::record(&lock, arrays.iter().copied(), |_, scheduled| scheduled);
    let wanted = wanted_steps(&tape);
    let plan = Plan::new(&tape, &wanted, &|leaf| leaf_residence(&tape, leaf))?;
    let mut values = leaf_values(&tape, &wanted);
    plan.run(&tape, &mut values, &mut batch);
    let unlinked = commit(&tape, values);
    drop(lock);
    // Before any job starts, so that each intermediate is freed by its last reader.
    drop((unlinked, tape));
    Ok(Pending { batch, results: buffers().unwrap_or_default() })
}

/// The roots, and the steps that something outside the tape holds and may ask for later.
pub(super) fn wanted_steps(tape: &Tape) -> Vec<bool> {
    let mut known_references = vec![1; tape.steps.len()];
    tape.steps.iter().flat_map(|step| &step.inputs).for_each(|&input| known_references[input] += 1);
    let is_held = |(step, known): (&graph::Step, usize)| {
        // These are as cheap to make again as to load.
        let generated = matches!(step.node().primitive(), Some(Primitive::Fill(..) | Primitive::Iota(..)));
        // A backward pass may ask for it, and a collective must not run twice.
        let may_return = step.node().op.is_collective() && step.node().live_trace().is_some();
        (may_return || Arc::strong_count(&step.array.0) > known)
            && step.node().joint.is_none()
            && (step.is_leaf || !generated)
    };
    let mut wanted: Vec<bool> = tape.steps.iter().zip(known_references).map(is_held).collect();
    tape.roots.iter().for_each(|&root| wanted[root] = true);
    wanted
}

pub(super) fn leaf_residence(tape: &Tape, leaf: usize) -> Residence {
    tape.steps[leaf].array.tensor().map(|tensor| tensor.buffer.residence()).unwrap_or_default()
}

/// A leaf that is about to be unreachable gives up its tensor, so that its bytes can be reused in place.
fn leaf_values(tape: &Tape, wanted: &[bool]) -> Vec<Option<Tensor>> {
    let stays_linked = tape.steps.iter().any(|step| step.node().live_trace().is_some());
    let value = |(step, &wanted): (&graph::Step, &bool)| {
        let tensor = &mut step.is_leaf.then(|| step.node().state.lock())?.tensor;
        if wanted || stays_linked { tensor.clone() } else { tensor.take() }
    };
    tape.steps.iter().zip(wanted).map(value).collect()
}

/// Gives the wanted nodes their tensors. Returns the inputs that they let go of.
fn commit(tape: &Tape, values: Vec<Option<Tensor>>) -> Vec<Array> {
    let mut unlinked = Vec::new();
    for (step, value) in
        tape.steps.iter().zip(values).filter(|(step, value)| !step.is_leaf && value.is_some())
    {
        let mut state = step.node().state.lock();
        state.tensor.get_or_insert(value.expect("filtered above"));
        match step.node().live_trace() {
            Some(trace) => trace.retain(&step.array.0),
            None => unlinked.extend(state.inputs.drain(..)),
        }
    }
    unlinked
}
