//! Puts jobs on streams.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use smallvec::SmallVec;
use unipool_ir::Result;

use super::job::{Job, Work};
use super::sequence::Sequence;
use super::wiring::Home;
use crate::memory::buffer::Storage;
use crate::{Buffer, Command, Event, Residence, Stream, Tensor, Wiring};

/// The jobs of one evaluation. They start when it is dropped, or with [`Batch::assist`].
///
/// Batches that share buffers must be filled one at a time, each in its [`Batch::turn`]. Then every job comes after those that it
/// waits for in one global order, and streams cannot deadlock.
#[derive(Default)]
pub struct Batch {
    streams: SmallVec<[&'static Stream; 2]>,
}

impl Batch {
    /// The process-wide lock under which batches are filled. A fork waits for it.
    pub fn turn() -> MutexGuard<'static, ()> {
        // The standard mutex, because it can be released in the child of a fork.
        static TURN: Mutex<()> = Mutex::new(());
        TURN.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues commands that were made for `stream`, as one job, with a buffer for each slot that takes one.
    ///
    /// A buffer that they write must be new or [donated](crate::Buffer::donation).
    pub fn run<'a>(
        &mut self,
        stream: &'static Stream,
        commands: Vec<Arc<Command>>,
        wiring: &Arc<Wiring>,
        buffers: impl Iterator<Item = &'a Buffer> + Clone,
    ) {
        let steps = commands.len();
        let storages = buffers.clone().map(|buffer| buffer.0.clone()).collect();
        let work = Work::Sequence(Sequence::new(commands, wiring.clone(), storages));
        self.push(stream, steps, work, |job| {
            let slots = wiring.slots.iter().filter(|slot| slot.home == Home::Bound).zip(buffers);
            let Event { stream, job: first } = job.event;
            for (slot, buffer) in slots.clone() {
                job.uses(&buffer.0, first + slot.first_use as u64, first + slot.last_use as u64);
            }
            job.after.reverse();
            for (written, buffer) in slots.filter_map(|(slot, buffer)| Some((slot.last_write?, buffer))) {
                let step = first + written as u64;
                let step = if stream.is_gpu() { job.pause_after(step) } else { step };
                note_write(&buffer.0, Event { stream, job: step }, stream.is_gpu());
            }
        });
    }

    /// Queues the writing of a new buffer by `fill`, in host memory. The host copy is dropped if the
    /// GPU is the first to read it.
    pub fn fill(
        &mut self,
        stream: &'static Stream,
        output: &Buffer,
        fill: impl FnOnce(&mut [u8]) -> Result<()> + Send + 'static,
    ) {
        self.push(stream, 1, Work::Fill(Box::new(fill), output.0.clone()), |job| {
            output.0.schedule.lock().note_use(job.event);
            note_write(&output.0, job.event, false);
        });
    }

    /// Queues a job that brings `input` within reach of the stream's processor.
    pub fn fetch(&mut self, stream: &'static Stream, input: &Tensor) {
        let storage = &input.buffer.0;
        self.push(stream, 1, Work::Fetch(storage.clone()), |job| job.uses(storage, job.last, job.last));
    }

    /// Queues a call, which the stream's later jobs wait for.
    pub fn call(&mut self, stream: &'static Stream, function: impl FnOnce() + Send + 'static) {
        self.push(stream, 1, Work::Call(Box::new(function)), |_| ());
    }

    /// Queues a trade with other processes, after all earlier ones. The operands must be contiguous.
    pub fn exchange(
        &mut self,
        stream: &'static Stream,
        name: &'static str,
        input: Option<&Tensor>,
        output: &Tensor,
        exchange: crate::Exchange,
    ) {
        let work = Work::Exchange(Box::new((name, exchange, input.map(Into::into), output.into())));
        self.push(stream, 1, work, |job| {
            job.after.extend(super::exchange::take_turn(job.event).map(|earlier| (job.last, earlier)));
            input
                .into_iter()
                .chain([output])
                .for_each(|tensor| job.uses(&tensor.buffer.0, job.last, job.last));
            note_write(&output.buffer.0, job.event, stream.is_gpu());
        });
    }

    /// Starts the jobs, and runs short ones on this thread, which is about to wait for them anyway.
    pub fn assist(mut self) -> Result<()> {
        let last = self.streams.pop();
        drop(self);
        last.map_or(Ok(()), Stream::assist)
    }

    fn push(&mut self, stream: &'static Stream, steps: usize, work: Work, connect: impl FnOnce(&mut Job)) {
        let stream = stream.living();
        if self.streams.last() != Some(&stream) {
            self.streams.retain(|known| *known != stream);
            self.streams.push(stream);
        }
        stream.enqueue(steps as u64, work, connect);
    }
}

impl Job {
    /// Notes that the steps from `step` to `last` use `storage`, and has them wait for any other stream's write.
    fn uses(&mut self, storage: &Storage, step: u64, last: u64) {
        let stream = self.event.stream;
        let mut schedule = storage.schedule.lock();
        schedule.note_use(Event { stream, job: last });
        let write = schedule.last_write.filter(|write| write.stream != stream && !write.is_done());
        self.after.extend(write.map(|write| (step, write)));
    }
}

fn note_write(storage: &Storage, event: Event, gpu: bool) {
    let mut schedule = storage.schedule.lock();
    schedule.last_write = Some(event);
    schedule.residence = Residence { host: !gpu, gpu, reads: 0 };
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.streams.iter().for_each(|stream| stream.start());
    }
}
