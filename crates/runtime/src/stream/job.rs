//! Runs one job: waits for its inputs, gathers its memory and calls the back end.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use unipool_ir::{Dtype, Error, Kernel, Layout, Program, Result, error};

use crate::memory::block::{Block, Kind};
use crate::memory::buffer::Storage;
use crate::memory::residency::{Checks, add_checks};
use crate::profile::{self, Activity};
use crate::{
    Backend, Buffer, Event, Launch, Memory, Operand, Queue, Scratch, Stream, Tensor, counters, pool,
};

/// A result carries at most this many unsettled index checks; beyond that the oldest is waited for.
const MAX_CHECKS: usize = 64;

type Filler = Box<dyn FnOnce(&mut [u8]) -> Result<()> + Send>;
type Blocks = SmallVec<[Arc<Block>; 8]>;

pub(crate) enum Work {
    /// With its name, if a profile is being recorded.
    Launch(Kernel, Option<String>),
    Fill(Filler),
    Join,
    Fetch,
    Call(Box<dyn FnOnce() + Send>),
    Exchange(&'static str, crate::Exchange),
    Invalid,
    Cancelled,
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

pub(crate) struct Job {
    pub(crate) event: Event,
    pub(crate) work: Work,
    // Within the job, since memory that one thread allocates and another frees is slow for both.
    pub(crate) inputs: SmallVec<[Argument; 4]>,
    pub(crate) outputs: SmallVec<[Argument; 1]>,
    /// The writes of its inputs on other streams.
    pub(crate) after: SmallVec<[Event; 1]>,
    pub(crate) ends_batch: bool,
}

impl Job {
    /// Whether it ends within a moment, so that a thread which must stay interruptible can run it.
    pub(crate) fn is_short(&self) -> bool {
        let Work::Launch(kernel, _) = &self.work else {
            return matches!(self.work, Work::Join) && self.after.is_empty();
        };
        let on_gpu = || self.event.stream.gpu.is_some_and(|gpu| self.is_supported(gpu, kernel));
        let small = match kernel {
            Kernel::Fused(fused) => {
                fused.shape.iter().product::<usize>() <= (1 << 28) / fused.program.instructions.len()
            }
            _ => self.arguments().all(|argument| argument.layout.size() <= 1 << 18),
        };
        self.after.iter().all(|event| event.is_done()) && (small || on_gpu())
    }

    pub(crate) fn cancel(&mut self) {
        self.work = Work::Cancelled;
    }

    /// A failure becomes the permanent state of the outputs, and of nothing else.
    pub(crate) fn run(mut self) {
        let work = std::mem::replace(&mut self.work, Work::Cancelled);
        let outcome =
            catch_unwind(AssertUnwindSafe(|| self.perform(work))).unwrap_or_else(|panic| Err(bug(&*panic)));
        if let Err(error) = outcome {
            for output in &self.outputs {
                let mut contents = output.storage.contents.lock();
                (contents.host, contents.device) = (None, None);
                contents.failure.get_or_insert_with(|| error.clone());
            }
        }
    }

    fn arguments(&self) -> impl Iterator<Item = &Argument> {
        self.inputs.iter().chain(&self.outputs)
    }

    fn is_supported(&self, gpu: &dyn Backend, kernel: &Kernel) -> bool {
        let operands: SmallVec<[_; 8]> =
            self.arguments().map(|argument| (argument.dtype, &argument.layout)).collect();
        gpu.supports(kernel, &operands)
    }

    fn perform(&mut self, work: Work) -> Result<()> {
        let stream = self.event.stream;
        for event in self.after.iter().filter(|event| !event.is_done()) {
            let _span = profile::span(Activity::Wait, 0, || format!("{:?}", event.stream));
            stream.timeline.flush()?;
            event.block()?;
        }
        match work {
            Work::Launch(kernel, name) => match &kernel {
                Kernel::Fused(fused) if self.outputs.len() > 1 => {
                    self.launch_apart(&kernel, &fused.program, name)
                }
                _ => self.launch(&kernel, name),
            },
            Work::Fill(fill) => {
                let storage = &self.outputs[0].storage;
                let block = storage.write_on_host()?;
                storage.contents.lock().staged = true;
                let _span = profile::span(Activity::Kernel, storage.bytes, || "load".to_owned());
                // SAFETY: the block has room for the bytes, and no one reads a buffer before its job ends.
                fill(unsafe { std::slice::from_raw_parts_mut(block.host_address().as_ptr(), storage.bytes) })
            }
            Work::Join => {
                self.outputs.iter().for_each(|output| inherit(output, &self.inputs));
                Ok(())
            }
            Work::Fetch => match stream.gpu {
                Some(gpu) => {
                    self.inputs[0].storage.read_on_gpu(gpu, self.event, &mut Checks::new()).map(drop)
                }
                None => self.inputs[0].storage.read_on_host().map(drop),
            },
            Work::Call(function) => {
                stream.issued().block()?;
                function();
                Ok(())
            }
            Work::Exchange(name, exchange) => {
                super::exchange::run(exchange, name, self.event, self.inputs.first(), &self.outputs[0])
            }
            Work::Invalid => Err(bug(&"an operand of a kernel is empty or out of bounds")),
            Work::Cancelled => {
                Err(error!(Runtime, "[eval] The work was abandoned as the process is exiting."))
            }
        }
    }

    fn launch(&self, kernel: &Kernel, name: Option<String>) -> Result<()> {
        match self.event.stream.gpu {
            Some(gpu) if self.is_supported(gpu, kernel) => self.launch_on_gpu(gpu, kernel, name),
            _ => self.launch_on_host(kernel, name),
        }
    }

    /// Launches a kernel with several outputs, of which each fails only with the inputs that it depends on.
    /// Sharing a kernel must not show.
    fn launch_apart(&mut self, kernel: &Kernel, program: &Program, name: Option<String>) -> Result<()> {
        let mut failed = Vec::new();
        while let Err(error) = self.launch(kernel, name.clone()) {
            let is_failed = |input: &Argument| input.storage.contents.lock().health().is_err();
            let place = self.inputs.iter().position(is_failed).ok_or(error)?;
            let Argument { dtype, layout, .. } = &self.inputs[place];
            let anything = Buffer::filled(dtype.size(), |_| Ok(()))?.0.clone();
            let layout = Layout::contiguous(&[]).broadcast(&layout.shape);
            let stand_in = Argument { storage: anything, dtype: *dtype, layout };
            failed.push((place, std::mem::replace(&mut self.inputs[place], stand_in)));
        }
        if failed.is_empty() && self.outputs[0].storage.contents.lock().checks.is_empty() {
            return Ok(());
        }
        failed.into_iter().rev().for_each(|(place, input)| self.inputs[place] = input);
        for (output, store) in self.outputs.iter().zip(&program.stores) {
            output.storage.contents.lock().checks.clear();
            inherit(output, program.loads_behind(store.value).map(|place| &self.inputs[place]));
        }
        Ok(())
    }

    fn launch_on_host(&self, kernel: &Kernel, name: Option<String>) -> Result<()> {
        let stream = self.event.stream;
        let inputs = self.inputs.iter().map(|input| input.storage.read_on_host());
        let outputs = self.outputs.iter().map(|output| output.storage.write_on_host());
        let blocks = inputs.chain(outputs).collect::<Result<Blocks>>()?;
        let operands = self.operands(blocks.iter().map(|block| block.memory()));
        let (inputs, outputs) = operands.split_at(self.inputs.len());
        counters::KERNELS.fetch_add(1, Relaxed);
        if stream.is_gpu() {
            counters::CPU_FALLBACKS.fetch_add(1, Relaxed);
        }
        let _span = name.and_then(|name| profile::span(Activity::Kernel, self.traffic(), || name));
        // SAFETY: `Batch::launch` checked the bounds, the inputs are written, and the blocks outlive the call.
        unsafe { (stream.host_kernels)(Launch::new(kernel, inputs, outputs), &Loans::new(None)) }
    }

    fn launch_on_gpu(&self, gpu: &dyn Backend, kernel: &Kernel, name: Option<String>) -> Result<()> {
        let (stream, mut checks, mut blocks) = (self.event.stream, Checks::new(), Blocks::new());
        for input in &self.inputs {
            blocks.push(input.storage.read_on_gpu(gpu, self.event, &mut checks)?);
        }
        for output in &self.outputs {
            blocks.push(output.storage.write_on_gpu(gpu, self.event, &mut checks)?);
        }
        if checks.len() >= MAX_CHECKS {
            checks
                .iter()
                .map(|check| check.event)
                .min_by_key(|event| event.job)
                .map_or(Ok(()), Event::block)?;
        }
        let operands = self.operands(blocks.iter().filter_map(|block| block.gpu_memory(gpu)));
        let (inputs, outputs) = operands.split_at(self.inputs.len());
        counters::KERNELS.fetch_add(1, Relaxed);
        let scratch = Loans::new(Some(self.event));
        let span = name.and_then(|name| profile::span(Activity::Kernel, self.traffic(), || name));
        // SAFETY: `Batch::launch` checked the bounds, the inputs are written earlier in the queue or
        // done, and the pool keeps every block that is marked with this job until that is done.
        let verdict = unsafe { stream.queue().launch(Launch::new(kernel, inputs, outputs), &scratch) }?;
        if span.is_some() {
            self.event.block_on_queued()?;
        }
        checks.extend(verdict.map(|verdict| stream.timeline.expect_verdict(self.event, verdict)));
        if !checks.is_empty() {
            self.outputs.iter().for_each(|output| output.storage.contents.lock().checks = checks.clone());
        }
        Ok(())
    }

    fn operands<'a>(&self, memories: impl Iterator<Item = &'a dyn Memory>) -> SmallVec<[Operand<'a>; 6]> {
        let operand = |(argument, memory): (&Argument, _)| Operand {
            memory,
            dtype: argument.dtype,
            layout: argument.layout.clone(),
        };
        self.arguments().zip(memories).map(operand).collect()
    }

    /// The bytes that it reads and writes, counting a broadcast element once.
    fn traffic(&self) -> usize {
        let elements =
            |layout: &Layout| layout.axes().filter(|axis| axis.1 != 0).map(|axis| axis.0).product::<usize>();
        self.arguments().map(|argument| elements(&argument.layout) * argument.dtype.size()).sum()
    }
}

impl Stream {
    pub(crate) fn queue(&self) -> MutexGuard<'_, Box<dyn Queue>> {
        self.timeline.queue.as_ref().expect("only GPU streams are asked for their queue").lock()
    }
}

/// Hands on the failures of `inputs`, known or yet to show.
fn inherit<'a>(output: &Argument, inputs: impl IntoIterator<Item = &'a Argument>) {
    for input in inputs {
        let mut source = input.storage.contents.lock();
        let (failure, checks) = (source.health().err(), source.checks.clone());
        drop(source);
        let mut heir = output.storage.contents.lock();
        heir.failure = heir.failure.take().or(failure);
        add_checks(&mut heir.checks, &checks);
    }
}

fn bug(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    error!(Runtime, "[eval] Internal error, please report it: {}", text.unwrap_or("a kernel panicked"))
}

/// The scratch memory of one launch.
struct Loans {
    /// The job, if it runs on the GPU.
    gpu_job: Option<Event>,
    blocks: Mutex<Vec<Arc<Block>>>,
}

impl Loans {
    fn new(gpu_job: Option<Event>) -> Self {
        Self { gpu_job, blocks: Mutex::default() }
    }
}

impl Scratch for Loans {
    fn allocate(&self, bytes: usize) -> Result<&dyn Memory> {
        let block = match self.gpu_job {
            Some(job) => {
                let block = pool::allocate_in_launch(bytes, job.stream)?;
                block.mark_used(job);
                block
            }
            None => pool::allocate(Kind::Host, bytes, None)?,
        };
        let memory: *const dyn Memory = block.memory();
        self.blocks.lock().push(block);
        // SAFETY: the memory is boxed, and its block stays in `self.blocks` for as long as `self` lives.
        Ok(unsafe { &*memory })
    }
}
