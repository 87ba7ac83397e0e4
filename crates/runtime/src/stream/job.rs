//! What a stream runs: the commands of a plan, or one piece of other work.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::MutexGuard;
use smallvec::SmallVec;
use unipool_ir::{Dtype, Error, Layout, Result, error};

use super::FLUSH_EVERY;
use super::sequence::Sequence;
use crate::memory::buffer::Storage;
use crate::memory::residency::Origin;
use crate::profile::{self, Activity};
use crate::{Event, Exchange, Queue, Stream, Tensor};

/// The results of so many first steps can be had at once. They are often inputs that the program reads back.
const PROMPT_STEPS: u64 = 3;

type Filler = Box<dyn FnOnce(&mut [u8]) -> Result<()> + Send>;

pub(crate) enum Work {
    Sequence(Sequence),
    Fill(Filler, Arc<Storage>),
    Fetch(Arc<Storage>),
    Call(Box<dyn FnOnce() + Send>),
    Exchange(Box<(&'static str, Exchange, Option<Argument>, Argument)>),
    /// Fails what other work would have written.
    Cancelled(Option<Arc<Storage>>),
}

/// A tensor that keeps its bytes alive without owning them.
pub(crate) struct Argument {
    pub(crate) storage: Arc<Storage>,
    pub(crate) dtype: Dtype,
    pub(crate) layout: Layout,
}

impl From<&Tensor> for Argument {
    fn from(tensor: &Tensor) -> Self {
        Self { storage: tensor.buffer.0.clone(), dtype: tensor.dtype, layout: tensor.layout.clone() }
    }
}

/// Work of one or more steps, each with a number on its stream's timeline.
pub(crate) struct Job {
    /// The next step.
    pub(crate) event: Event,
    pub(crate) first: u64,
    pub(crate) last: u64,
    pub(crate) work: Work,
    /// The writes of its inputs on other streams, each with the step that needs it, the earliest step last.
    pub(crate) after: SmallVec<[(u64, Event); 1]>,
    pub(crate) ends_batch: bool,
    /// Whether the thread that is ending the process queued it, and so still wants it.
    pub(crate) outlasts_exit: bool,
}

impl Job {
    pub(crate) fn is_over(&self) -> bool {
        self.event.job > self.last
    }

    /// The first step from `step` on after which a GPU is asked what it has refused. Only then can others trust
    /// what the steps so far have written.
    pub(crate) fn pause_after(&self, step: u64) -> u64 {
        let count = step - self.first + 1;
        let regular =
            if count <= PROMPT_STEPS { step } else { self.first + count.next_multiple_of(FLUSH_EVERY) - 1 };
        let later = self.after.partition_point(|&(waiter, _)| waiter > step);
        regular.min(self.after[..later].last().map_or(self.last, |&(waiter, _)| waiter - 1))
    }

    /// Whether its next step ends within a moment, so that a thread which must stay interruptible can run it.
    pub(crate) fn is_short(&self) -> bool {
        let mut awaited = self.after.iter().rev().take_while(|(step, _)| *step == self.event.job);
        matches!(&self.work, Work::Sequence(sequence) if sequence.is_short())
            && awaited.all(|(_, event)| event.is_done())
    }

    /// Drops other work at once, since its peers may be waiting for it. A sequence fails step by step.
    pub(crate) fn cancel(&mut self) {
        if !matches!(self.work, Work::Sequence(_)) {
            self.work = Work::Cancelled(self.output());
        }
    }

    /// Runs the next step. A failure becomes the permanent state of the outputs, and of nothing else.
    pub(crate) fn step(&mut self) {
        let event = self.event;
        let ready = self.wait_for_inputs().and_then(|()| match super::EXITING.get() {
            Some(_) if !self.outlasts_exit => Err(abandoned()),
            _ if event.stream.has_lost_gpu() => Err(crate::fork::lost_gpu()),
            _ => Ok(()),
        });
        self.event.job += 1;
        let pauses = self.pause_after(event.job) == event.job;
        if let Work::Sequence(sequence) = &mut self.work {
            sequence.step(event, ready.err());
            if pauses {
                sequence.confirm(event);
            }
            return;
        }
        let output = self.output();
        let work = std::mem::replace(&mut self.work, Work::Cancelled(None));
        let perform = || ready.and_then(|()| work.perform(event));
        if let Err(error) = catch_unwind(AssertUnwindSafe(perform)).unwrap_or_else(|panic| Err(bug(&*panic)))
        {
            output.iter().for_each(|output| output.fail(&error));
        }
    }

    fn wait_for_inputs(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        while let Some(&(_, event)) = self.after.last().filter(|(step, _)| *step == self.event.job) {
            self.after.pop();
            if !event.is_done() {
                let _span = profile::span(Activity::Wait, 0, || format!("{:?}", event.stream));
                outcome =
                    outcome.and_then(|()| self.event.stream.timeline.flush()).and_then(|()| event.block());
            }
        }
        outcome
    }

    fn output(&self) -> Option<Arc<Storage>> {
        match &self.work {
            Work::Fill(_, output) | Work::Cancelled(Some(output)) => Some(output.clone()),
            Work::Exchange(exchange) => Some(exchange.3.storage.clone()),
            _ => None,
        }
    }
}

impl Work {
    fn perform(self, event: Event) -> Result<()> {
        match self {
            Self::Sequence(_) => unreachable!("a sequence runs a command at a time"),
            Self::Fill(fill, storage) => {
                let block = storage.write_on_host(Origin::Loaded)?;
                storage.contents.lock().staged = true;
                let _span = profile::span(Activity::Kernel, storage.bytes, || "load".to_owned());
                // SAFETY: the block has room for the bytes, and no one reads a buffer before its job ends.
                fill(unsafe { std::slice::from_raw_parts_mut(block.host_address().as_ptr(), storage.bytes) })
            }
            Self::Fetch(storage) => match event.stream.gpu {
                Some(gpu) => storage.read_on_gpu(gpu, event).map(drop),
                None => storage.read_on_host().map(drop),
            },
            Self::Call(function) => {
                event.stream.issued().block()?;
                function();
                Ok(())
            }
            Self::Exchange(trade) => {
                let (name, exchange, input, output) = *trade;
                super::exchange::run(exchange, name, event, input.as_ref(), &output)
            }
            Self::Cancelled(_) => Err(abandoned()),
        }
    }
}

impl Stream {
    pub(crate) fn queue(&self) -> MutexGuard<'_, Box<dyn Queue>> {
        self.timeline.queue.as_ref().expect("only GPU streams are asked for their queue").lock()
    }
}

fn abandoned() -> Error {
    error!(Runtime, "[eval] The work was abandoned as the process is exiting.")
}

pub(super) fn bug(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    error!(Runtime, "[eval] Internal error, please report it: {}", text.unwrap_or("a kernel panicked"))
}
