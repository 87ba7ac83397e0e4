//! Records a stream's dispatches, and submits them together at its next fence.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use unipool_ir::{Horizontal, Kernel, Result, Routine, ensure};
use unipool_runtime::{Fence, Launch, Memory, Operand, Queue, Scratch, Verdict};

use crate::commands::{Commands, Group, Readers};
use crate::device::Device;
use crate::memory::Allocation;
use crate::operand::{Binding, Bound, Use};
use crate::pipeline::{ARGUMENT_BYTES, Pipeline, Source};
use crate::replay::{self, Notes};
use crate::submissions::Fate;
use crate::transfer::Staging;
use crate::{horizontal, routines};

/// The cache of bind groups starts afresh when they hold so many buffers. Most of its entries are stale by then.
const MAX_CACHED_BUFFERS: usize = 1 << 16;
/// A bind group counts for at least so many, as it takes memory itself.
const LEAST_GROUP_BUFFERS: usize = 8;
/// The most dispatches that run side by side, which bounds the search for a conflict.
const MAX_UNORDERED: usize = 16;
/// Waking from a sleep takes longer than many kernels, so a wait spins until its submission is this old.
const SPIN: Duration = Duration::from_millis(3);

pub(crate) type Words = SmallVec<[u32; 64]>;

/// The members, and the allocation and first byte of each buffer.
type GroupKey = (usize, SmallVec<[(u64, usize); 6]>);

pub(crate) struct Recorder {
    pub device: &'static Device,
    pub staging: Staging,
    /// Present while a launch is recorded for its replays.
    pub notes: Option<Notes>,
    open: Option<Commands>,
    /// With their numbers, oldest first.
    submitted: VecDeque<(u64, Commands)>,
    last: u64,
    /// Of the submissions since the latest launch began, on a device that aborts them.
    fates: SmallVec<[Fate; 2]>,
    groups: FxHashMap<GroupKey, Group>,
    cached_buffers: usize,
    /// What the dispatches since the last barrier use.
    unordered: Vec<Use>,
    unordered_dispatches: usize,
}

impl Recorder {
    pub(crate) fn new(device: &'static Device) -> Self {
        let (staging, open, submitted, last, fates, groups, cached_buffers, unordered, unordered_dispatches) =
            Default::default();
        Self {
            device,
            staging,
            notes: None,
            open,
            submitted,
            last,
            fates,
            groups,
            cached_buffers,
            unordered,
            unordered_dispatches,
        }
    }

    fn replay_or_lower(&mut self, launch: Launch, scratch: &dyn Scratch) -> Result<Option<Verdict>> {
        // A user's kernel does not pass through `dispatch`.
        match launch.memo.filter(|_| !matches!(launch.kernel, Kernel::Routine(Routine::Custom(_)))) {
            Some(memo) => replay::launch(self, (&launch, memo), scratch, |recorder, scratch| {
                recorder.lower(launch, scratch)
            }),
            None => self.lower(launch, scratch),
        }
    }

    /// Ends the submission once its operands add up to the `most` bytes.
    fn weigh(&mut self, bytes: usize, most: usize) -> Result<()> {
        let Some(commands) = &mut self.open else { return Ok(()) };
        commands.bytes += bytes;
        if commands.bytes >= most { self.flush().map(drop) } else { Ok(()) }
    }

    /// Spreads the members over submissions of about the `most` bytes.
    fn in_portions(
        &mut self,
        kernel: &Horizontal,
        launch: Launch,
        most: usize,
        scratch: &dyn Scratch,
    ) -> Result<()> {
        let mut members = kernel.split(launch.inputs, launch.outputs).peekable();
        while members.peek().is_some() {
            let mut total = 0;
            let portion = std::iter::from_fn(|| {
                let (fused, inputs, outputs) = members.next_if(|_| total < most)?;
                total += bytes(inputs) + bytes(outputs);
                Some((fused, inputs, outputs))
            });
            horizontal::launch(self, portion, scratch)?;
            self.weigh(total, most)?;
        }
        Ok(())
    }

    fn lower(&mut self, launch: Launch, scratch: &dyn Scratch) -> Result<Option<Verdict>> {
        let Launch { inputs, outputs, .. } = launch;
        match launch.kernel {
            Kernel::Fused(fused) => self.fused(fused, inputs, outputs, scratch).map(|()| None),
            Kernel::Horizontal(kernel) => {
                horizontal::launch(self, kernel.split(inputs, outputs), scratch).map(|()| None)
            }
            #[cfg(target_vendor = "apple")]
            Kernel::Routine(Routine::Custom(kernel)) => {
                let arguments = unipool_codegen::custom::Arguments { kernel, inputs, outputs };
                crate::custom::launch(self, arguments, scratch).map(|()| None)
            }
            Kernel::Routine(routine) => routines::launch(self, routine, inputs, outputs, scratch),
            Kernel::Linear(linear) => routines::linear::launch(self, linear, inputs, outputs).map(|()| None),
        }
    }

    /// Adds a dispatch of `groups` by `parts` workgroups. A few more groups than that may run.
    /// `bound` has the operands of each member in turn.
    pub(crate) fn record(
        &mut self,
        source: &Source,
        bound: &[Bound<&Allocation>],
        arguments: &[u32],
        size: [usize; 2],
    ) -> Result<()> {
        let (device, bindings) = (self.device, source.bindings());
        let buffers: usize = bindings.iter().map(|binding| binding.buffers()).sum();
        ensure!(
            size_of_val(arguments) <= ARGUMENT_BYTES && buffers <= device.bindings(),
            "[wgpu] A kernel has more operands and axes than {} can take.",
            device.info.name
        );
        #[cfg(test)]
        if let Some(sources) = &device.posed {
            sources.lock().push(source.clone());
            return Ok(());
        }
        let pipeline = device.pipeline(source)?;
        self.notes.iter_mut().for_each(|notes| notes.dispatch(pipeline, (bindings, bound), arguments, size));
        self.dispatch(pipeline, (bindings, bound), arguments, size)
    }

    /// The same, for operands and arguments that the pipeline was made for.
    pub(crate) fn dispatch(
        &mut self,
        pipeline: &Pipeline,
        (bindings, bound): (&[Binding], &[Bound<&Allocation>]),
        arguments: &[u32],
        [groups, parts]: [usize; 2],
    ) -> Result<()> {
        let device = self.device;
        let operands = || bindings.iter().cycle().zip(bound);
        let pages = || operands().flat_map(|(binding, bound)| bound.pages(binding, device));
        self.commands(if pipeline.immediate { 0 } else { size_of_val(arguments) })?;
        self.order(pipeline.members, operands().map(|(binding, bound)| bound.used_by(binding)));

        let commands = self.open.as_mut().expect("it has just been opened");
        if self.cached_buffers >= MAX_CACHED_BUFFERS {
            commands.retired.extend(self.groups.drain().map(|(_, group)| group));
            self.cached_buffers = 0;
        }
        let key = (pipeline.members, pages().map(|(memory, bytes)| (memory.id, bytes.start)).collect());
        let group = match self.groups.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                self.cached_buffers += entry.key().1.len().max(LEAST_GROUP_BUFFERS);
                // SAFETY: pages start aligned and lie within their buffers, and the shader declares as many.
                entry.insert(unsafe { Group::new(device, pipeline.operands, pipeline.members, pages()) }?)
            }
        };
        let layers = groups.div_ceil(device.limits.max_compute_workgroups_per_dimension as usize);
        let grid = [groups.div_ceil(layers), parts, layers].map(|count| count as u32);
        // SAFETY: the source describes these operands and arguments, and the launch's memory outlives it.
        unsafe { commands.dispatch(pipeline, group, arguments, grid) }
    }

    /// Puts a barrier before a command with these uses, if one conflicts with a command since the last.
    /// It counts as one dispatch for each of its `members`.
    pub(crate) fn order(&mut self, members: usize, uses: impl Iterator<Item = Use> + Clone) {
        let conflicts = |new: Use| self.unordered.iter().any(|old| old.conflicts_with(&new));
        let is_full = self.unordered_dispatches + members > MAX_UNORDERED.max(members);
        if is_full || uses.clone().any(conflicts) {
            self.open.iter_mut().for_each(|commands| commands.barrier(Readers::Device));
            self.unordered.clear();
            self.unordered_dispatches = 0;
        }
        self.unordered.extend(uses);
        self.unordered_dispatches += members;
    }

    /// The commands that are being recorded, with room for so many bytes in their arena.
    pub(crate) fn commands(&mut self, room: usize) -> Result<&mut Commands> {
        if self.open.as_ref().is_some_and(|commands| !commands.has_room(room)) {
            self.flush()?;
        }
        let (device, open) = (self.device, &mut self.open);
        if let Some(commands) = open {
            return Ok(commands);
        }
        device.ensure_not_lost()?;
        let has_ended =
            |(number, _): &mut (u64, _)| device.wait(*number, Some(Duration::ZERO)).unwrap_or(false);
        let spare = self.submitted.pop_front_if(has_ended).map(|(_, commands)| commands);
        let mut commands = spare.map_or_else(|| Commands::new(device), Ok)?;
        // SAFETY: it is new or has ended, and is in `self.open` for just as long as it is recording.
        unsafe { commands.begin() }?;
        // The runtime has waited for whatever these commands need of other queues.
        if !device.has_ended(self.last) {
            commands.barrier(Readers::Device);
        }
        Ok(open.insert(commands))
    }

    /// Submits what has been recorded, and gives the number of this queue's last submission.
    pub(crate) fn flush(&mut self) -> Result<u64> {
        if let Some(mut commands) = self.open.take() {
            self.unordered.clear();
            self.unordered_dispatches = 0;
            // SAFETY: the commands are kept until they have ended.
            self.last = unsafe { commands.submit() }?;
            if self.device.profile.submission_bytes.is_some() && !commands.transfers {
                self.fates.push(commands.fate.clone());
            }
            self.submitted.push_back((self.last, commands));
        }
        self.device.ensure_not_lost().map(|()| self.last)
    }

    /// Returns once none of this queue's work is in flight. It cannot fail: a lost device runs nothing more.
    pub(crate) fn drain(&mut self) {
        _ = self.flush().and_then(|last| self.device.wait(last, None));
    }
}

fn bytes(operands: &[Operand]) -> usize {
    operands.iter().map(|operand| operand.layout.span().len() * operand.dtype.size()).sum()
}

#[cfg(test)]
impl Recorder {
    pub(crate) fn cached_groups(&self) -> usize {
        self.groups.len()
    }

    pub(crate) fn dispatches_since_barrier(&self) -> usize {
        self.unordered_dispatches
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.drain();
    }
}

impl Queue for Recorder {
    fn upload(&mut self, from: &[u8], to: &dyn Memory) -> Result<()> {
        crate::transfer::upload(self, from, Allocation::of(to))
    }

    unsafe fn launch(&mut self, launch: Launch<'_>, scratch: &dyn Scratch) -> Result<Option<Verdict>> {
        let Some(most) = self.device.profile.submission_bytes else {
            return self.replay_or_lower(launch, scratch);
        };
        // It may flush on its way, and so lie in several submissions.
        self.fates.clear();
        let indices = match launch.kernel {
            Kernel::Horizontal(kernel) if bytes(launch.inputs) + bytes(launch.outputs) > most => {
                self.in_portions(kernel, launch, most, scratch).map(|()| None)?
            }
            _ => {
                let indices = self.replay_or_lower(launch, scratch)?;
                self.weigh(bytes(launch.inputs) + bytes(launch.outputs), most).map(|()| indices)?
            }
        };
        let mut fates = std::mem::take(&mut self.fates);
        fates.extend(self.open.as_ref().map(|commands| commands.fate.clone()));
        Ok(Some(Box::new(move || {
            let aborted = fates.iter().find_map(|fate| fate.get().cloned());
            aborted.map_or(Ok(()), Err).and(indices.map_or(Ok(()), |verdict| verdict()))
        })))
    }

    fn fence(&mut self) -> Result<Arc<dyn Fence>> {
        Ok(Arc::new(Submitted { number: self.flush()?, device: self.device, at: Instant::now() }))
    }
}

struct Submitted {
    number: u64,
    device: &'static Device,
    at: Instant,
}

impl Fence for Submitted {
    fn wait(&self, timeout: Duration) -> Result<bool> {
        let (device, began) = (self.device, Instant::now());
        // Spinning would take a core from a software device, and power from an integrated one.
        while !device.info.unified && self.at.elapsed() < SPIN && began.elapsed() < timeout {
            if device.wait(self.number, Some(Duration::ZERO))? {
                return Ok(true);
            }
            std::hint::spin_loop();
        }
        device.wait(self.number, Some(timeout.saturating_sub(began.elapsed())))
    }
}
