//! Replays the dispatches of a launch from its memo, which spares scheduling them and looking their shaders up.
//!
//! A memo leaves the memory of the operands open. So a recording names memory by its *slot*: the operands, then the
//! scratch, then the report. It serves if the offsets are as they were, and the same slots share their memory.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use unipool_ir::Result;
use unipool_runtime::{Launch, Memo, Memory, Scratch, Verdict};

use crate::memory::Allocation;
use crate::operand::{Binding, Bound};
use crate::pipeline::Pipeline;
use crate::queue::Recorder;
use crate::routines::{Report, Spares};

/// What a recorder notes of a launch.
#[derive(Default)]
pub(crate) struct Notes {
    steps: Vec<Step>,
    /// Its memory, and whether the indices are signed.
    report: Option<(Place, bool)>,
}

struct Step {
    pipeline: &'static Pipeline,
    bindings: SmallVec<[Binding; 8]>,
    /// In notes each memory is an id, and in a recording a slot.
    bound: SmallVec<[Bound<u64>; 8]>,
    arguments: Vec<u32>,
    size: [usize; 2],
}

impl Notes {
    pub(crate) fn dispatch(
        &mut self,
        pipeline: &'static Pipeline,
        (bindings, bound): (&[Binding], &[Bound<&Allocation>]),
        arguments: &[u32],
        size: [usize; 2],
    ) {
        let bound = bound.iter().map(|bound| bound.moved_to(bound.memory.id)).collect();
        self.steps.push(Step {
            pipeline,
            bindings: bindings.into(),
            bound,
            arguments: arguments.into(),
            size,
        });
    }

    pub(crate) fn report(&mut self, report: &Report, signed: bool) {
        self.report = Some((Place::of(report.memory(), 0), signed));
    }
}

#[derive(Clone, Copy)]
struct Place {
    id: u64,
    /// That of the allocation, and the offset of the layout in it.
    start: [usize; 2],
}

impl Place {
    fn of(memory: &Allocation, offset: usize) -> Self {
        Self { id: memory.id, start: [memory.start, offset] }
    }
}

struct Recording {
    /// For each slot its start, and the first slot with the same memory.
    slots: Vec<([usize; 2], usize)>,
    /// The bytes of each piece of scratch.
    scratch: Vec<usize>,
    /// Present if it checks indices.
    signed: Option<bool>,
    spares: Arc<Spares>,
    steps: Vec<Step>,
}

/// Scratch that notes what it lends.
struct Noted<'a>(&'a dyn Scratch, Mutex<Vec<(usize, Place)>>);

impl Scratch for Noted<'_> {
    fn allocate(&self, bytes: usize) -> Result<&dyn Memory> {
        let memory = self.0.allocate(bytes)?;
        self.1.lock().push((bytes, Place::of(Allocation::of(memory), 0)));
        Ok(memory)
    }
}

fn operands<'a>(launch: &Launch<'a>) -> impl Iterator<Item = (&'a Allocation, usize)> {
    let all = launch.inputs.iter().chain(launch.outputs);
    all.map(|operand| (Allocation::of(operand.memory), operand.layout.offset))
}

/// Records the dispatches that `memo` has for these operands, or else those of `lower`, and keeps them.
pub(crate) fn launch(
    recorder: &mut Recorder,
    (launch, memo): (&Launch, &Memo),
    scratch: &dyn Scratch,
    lower: impl FnOnce(&mut Recorder, &dyn Scratch) -> Result<Option<Verdict>>,
) -> Result<Option<Verdict>> {
    let mut memo = memo.lock();
    let known = memo.as_ref().and_then(|kept| kept.downcast_ref::<Recording>());
    let own: SmallVec<[_; 16]> = operands(launch).collect();
    if let Some(recording) = known.filter(|recording| recording.suits(&own)) {
        let report = recording.signed.map(|_| Report::new(recording.spares.clone())).transpose()?;
        let mut memories: SmallVec<[_; 16]> = SmallVec::from_slice(&own);
        for &bytes in &recording.scratch {
            memories.push((Allocation::of(scratch.allocate(bytes)?), 0));
        }
        memories.extend(report.as_ref().map(|report| (report.memory(), 0)));
        if memories.len() == own.len() || recording.suits(&memories) {
            // What was recorded before a failure must not write to the report once another launch has it.
            recording.replay(recorder, &memories).inspect_err(|_| recorder.drain())?;
            drop(memories);
            return Ok(report.zip(recording.signed).map(|(report, signed)| report.verdict(signed)));
        }
    }
    let noted = Noted(scratch, Mutex::default());
    recorder.notes = Some(Notes::default());
    let outcome = lower(recorder, &noted);
    let notes = recorder.notes.take().filter(|_| outcome.is_ok());
    *memo = notes.map(|notes| {
        Box::new(Recording::new(launch, noted.1.into_inner(), notes, Spares::new(recorder.device))) as _
    });
    outcome
}

impl Recording {
    fn new(
        launch: &Launch,
        scratch: Vec<(usize, Place)>,
        Notes { mut steps, report }: Notes,
        spares: Arc<Spares>,
    ) -> Self {
        let own = operands(launch).map(|(memory, offset)| Place::of(memory, offset));
        let places = own.chain(scratch.iter().map(|&(_, place)| place)).chain(report.map(|(place, _)| place));
        let mut firsts = FxHashMap::default();
        let slots =
            places.enumerate().map(|(slot, place)| (place.start, *firsts.entry(place.id).or_insert(slot)));
        let slots = slots.collect();
        for bound in steps.iter_mut().flat_map(|step| &mut step.bound) {
            bound.memory = firsts[&bound.memory] as u64;
        }
        let scratch = scratch.into_iter().map(|(bytes, _)| bytes).collect();
        Self { slots, scratch, signed: report.map(|(_, signed)| signed), spares, steps }
    }

    /// Whether the first slots may be these memories, with these offsets.
    fn suits(&self, memories: &[(&Allocation, usize)]) -> bool {
        let mut distinct = SmallVec::<[u64; 16]>::new();
        for (slot, (&(memory, offset), &(start, first))) in memories.iter().zip(&self.slots).enumerate() {
            if start != [memory.start, offset] || memory.id != memories[first].0.id {
                return false;
            }
            distinct.extend((first == slot).then_some(memory.id));
        }
        distinct.sort_unstable();
        distinct.is_sorted_by(|a, b| a < b)
    }

    fn replay(&self, recorder: &mut Recorder, memories: &[(&Allocation, usize)]) -> Result<()> {
        self.steps.iter().try_for_each(|step| {
            let bound: SmallVec<[_; 8]> =
                step.bound.iter().map(|bound| bound.moved_to(memories[bound.memory as usize].0)).collect();
            recorder.dispatch(step.pipeline, (&step.bindings, &bound), &step.arguments, step.size)
        })
    }
}
