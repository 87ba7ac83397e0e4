//! Evaluation: plans the graph behind some arrays, queues it and, if asked, waits.

use rustc_hash::FxHashMap;
use unipool_ir::Result;
use unipool_runtime::{Batch, Buffer, Donation, profile};

use super::executable::{Leaf, Leaves, Request};
use super::flat::Flat;
use super::lower::Region;
use super::place::{Placement, place};
use super::wanted::wanted_steps;
use super::{Function, cache, iota};
use crate::Array;
use crate::array::copy_together;
use crate::graph::{self, GraphLock, Op, Tape, aliasing};
use crate::transforms::control;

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
        self.settle()?.iter().try_for_each(Buffer::wait)
    }

    /// Waits until they have ended, well or not. An error means that the wait was cut short.
    pub(crate) fn settle(self) -> Result<Vec<Buffer>> {
        self.batch.assist()?;
        self.results.iter().try_for_each(Buffer::settle)?;
        Ok(self.results)
    }
}

/// Plans the arrays and queues their jobs.
pub fn schedule(arrays: &[&Array]) -> Result<Pending> {
    let buffers = || arrays.iter().map(|array| Some(array.0.tensor.get()?.buffer.clone())).collect();
    let mut batch = Batch::default();
    if let Some(results) = buffers() {
        return Ok(Pending { batch, results });
    }
    let (lock, tape) = record(arrays)?;
    let unlinked = Evaluation::new(&tape)?.queue(&lock, &mut batch)?;
    drop(lock);
    // Before any job starts, so that each intermediate is freed by its last reader.
    drop((unlinked, tape));
    Ok(Pending { batch, results: buffers().unwrap_or_default() })
}

/// The graph behind the arrays, once the loops and branches in it have run.
pub(super) fn record(arrays: &[&Array]) -> Result<(GraphLock, Tape)> {
    loop {
        let lock = graph::lock();
        let tape = Tape::record(&lock, arrays.iter().copied(), |_, scheduled| scheduled);
        let waiting: Vec<Array> = tape
            .steps
            .iter()
            .filter(|step| step.node().awaits_host())
            .map(|step| step.array.clone())
            .collect();
        if waiting.is_empty() {
            return Ok((lock, tape));
        }
        drop((lock, tape));
        control::run_all(waiting)?;
    }
}

/// The graph of one evaluation, with its leaves and its streams.
pub(super) struct Evaluation<'a> {
    tape: &'a Tape,
    /// The steps of the tape that get a tensor.
    results: Vec<usize>,
    pub(super) flat: Flat<'a>,
    pub(super) placement: Placement,
    leaves: Leaves<'a>,
}

impl<'a> Evaluation<'a> {
    pub(super) fn new(tape: &'a Tape) -> Result<Self> {
        let mut results = wanted_steps(tape);
        let mut flat = Flat::new(tape, results.iter().copied());
        Function::plan_callees(&flat)?;
        results.retain(|&step| !tape.steps[step].is_leaf);
        let leaves = leaves(&flat, tape.steps.iter().any(|step| step.node().live_trace().is_some()));
        // Whether a leaf is held decides only whether it can be overwritten, which is no matter for the plan.
        leaves.tensors.iter().for_each(|leaf| flat.wanted[leaf.step] = false);
        let residence =
            |leaf| flat.node(leaf).tensor.get().map(|tensor| tensor.buffer.residence()).unwrap_or_default();
        Ok(Self { tape, results, placement: place(&flat, &residence)?, flat, leaves })
    }

    pub(super) fn request(&self, named: bool) -> Request<'_> {
        Request { flat: &self.flat, reasons: &self.placement.reasons, leaves: &self.leaves, named }
    }

    /// Queues the jobs and gives the wanted nodes their tensors. Returns the inputs that they let go of.
    fn queue(self, lock: &GraphLock, batch: &mut Batch) -> Result<Vec<Array>> {
        let source = |step| match &self.flat.node(step).op {
            Op::Load(source) => source.clone(),
            _ => unreachable!("only a load reads a file"),
        };
        let mut exposed = Vec::new();
        let unlinked = cache::with_executable(
            &self.request(profile::is_recording()),
            &self.placement.streams,
            |executable| {
                let buffers = executable.jobs.queue(&executable.lowered, &self.leaves.buffers, source, batch);
                let leaves = self.leaves.regions.iter().zip(&self.leaves.buffers);
                let dying = leaves.filter(|(region, _)| region.donation != Donation::Nowhere);
                dying.for_each(|(_, buffer)| aliasing::vacate(buffer));
                let mut unlinked = Vec::new();
                for &step in &self.results {
                    let value =
                        executable.values[self.flat.at[step]].as_ref().expect("a wanted step has a value");
                    let array = &self.tape.steps[step].array;
                    if !array.occupy(buffers.tensor(value)) {
                        exposed.push(array.clone());
                    }
                    match array.0.live_trace() {
                        Some(trace) => trace.retain(&array.0),
                        None => unlinked.extend(array.0.inputs.lock().drain(..)),
                    }
                }
                unlinked
            },
        )?;
        move_out(lock, exposed, batch).map(|()| unlinked)
    }
}

/// Leaves that are about to be unreachable, unless the graph `stays_linked`, may be overwritten in place.
fn leaves<'a>(flat: &Flat<'a>, stays_linked: bool) -> Leaves<'a> {
    let steps = (0..flat.len()).filter(|&step| flat.is_leaf(step));
    let tensor = |step: usize| flat.node(step).tensor.get().expect("the leaves are scheduled");
    let count = steps.clone().inspect(|&step| tensor(step).buffer.prefetch()).count() + iota::TABLES.len();
    let mut leaves = Leaves {
        tensors: Vec::with_capacity(count),
        regions: Vec::with_capacity(count),
        buffers: Vec::with_capacity(count),
    };
    leaves.buffers.extend(iota::TABLES.iter());
    leaves.regions.extend(iota::TABLES.iter().map(|table| Region::of(table, Donation::Nowhere)));
    // For each buffer of such leaves: its region, and how many of them own it.
    let mut dying =
        FxHashMap::<usize, (usize, usize)>::with_capacity_and_hasher(count / 2, Default::default());
    for step in steps {
        let tensor = tensor(step);
        let mut region = leaves.regions.len();
        if !flat.wanted[step] && !stays_linked {
            let known = dying.entry(tensor.buffer.id()).or_insert((region, 0));
            known.1 += 1;
            region = known.0;
        }
        if region == leaves.regions.len() {
            leaves.regions.push(Region::of(&tensor.buffer, Donation::Nowhere));
            leaves.buffers.push(&tensor.buffer);
        }
        leaves.tensors.push(Leaf { step, region, tensor });
    }
    for (region, owners) in dying.into_values() {
        leaves.regions[region].donation = leaves.buffers[region].donation(owners);
    }
    leaves
}

/// Gives bytes of their own to results that would borrow some which outside code can write.
fn move_out(lock: &GraphLock, mut exposed: Vec<Array>, batch: &mut Batch) -> Result<()> {
    let place = |array: &Array| (array.value().buffer.id(), array.alias_set());
    exposed.sort_by_key(place);
    for members in exposed.chunk_by(|a, b| place(a) == place(b)) {
        let copies = copy_together(lock, members, batch)?;
        members.iter().zip(copies).for_each(|(member, copy)| member.move_to(lock, copy));
    }
    Ok(())
}
