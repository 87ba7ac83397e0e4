//! Puts jobs on streams.

use smallvec::SmallVec;
use unipool_ir::{Kernel, Result};

use super::job::Work;
use crate::{Residence, Stream, Tensor, profile};

/// The jobs of one evaluation. They start when it is dropped, or with [`Batch::assist`].
///
/// Batches that share buffers must be filled one at a time. Then every job comes after those that it
/// waits for in one global order, and streams cannot deadlock.
#[derive(Default)]
pub struct Batch {
    streams: SmallVec<[&'static Stream; 2]>,
}

impl Batch {
    /// Queues a kernel.
    ///
    /// The operands must be as the kernel describes them, and an output must be either new or
    /// [donated](crate::Buffer::can_donate). The planner sees to that; bounds are checked here once more.
    pub fn launch(
        &mut self,
        stream: &'static Stream,
        kernel: Kernel,
        inputs: &[Tensor],
        outputs: &[Tensor],
        name: impl FnOnce() -> String,
    ) {
        let name = profile::is_recording().then(name);
        let sound = |tensor: &Tensor| tensor.is_in_bounds() && tensor.layout.size() > 0;
        let work =
            if inputs.iter().chain(outputs).all(sound) { Work::Launch(kernel, name) } else { Work::Invalid };
        self.push(stream, work, inputs, outputs);
    }

    /// Queues the writing of a new buffer by `fill`, in host memory. The host copy is dropped if the
    /// GPU is the first to read it.
    pub fn fill(
        &mut self,
        stream: &'static Stream,
        output: &Tensor,
        fill: impl FnOnce(&mut [u8]) -> Result<()> + Send + 'static,
    ) {
        self.push(stream, Work::Fill(Box::new(fill)), &[], std::slice::from_ref(output));
    }

    /// Queues a job that only waits for `inputs`, and hands their failure on to `outputs`.
    pub fn join(&mut self, stream: &'static Stream, inputs: &[Tensor], outputs: &[Tensor]) {
        self.push(stream, Work::Join, inputs, outputs);
    }

    /// Queues a job that brings `input` within reach of the stream's processor.
    pub fn fetch(&mut self, stream: &'static Stream, input: &Tensor) {
        self.push(stream, Work::Fetch, std::slice::from_ref(input), &[]);
    }

    /// Queues a call, which the stream's later jobs wait for.
    pub fn call(&mut self, stream: &'static Stream, function: impl FnOnce() + Send + 'static) {
        self.push(stream, Work::Call(Box::new(function)), &[], &[]);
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
        let inputs = input.map_or(&[][..], std::slice::from_ref);
        self.push(stream, Work::Exchange(name, exchange), inputs, std::slice::from_ref(output));
    }

    /// Starts the jobs, and runs short ones on this thread, which is about to wait for them anyway.
    pub fn assist(mut self) -> Result<()> {
        let last = self.streams.pop();
        drop(self);
        last.map_or(Ok(()), Stream::assist)
    }

    fn push(&mut self, stream: &'static Stream, work: Work, inputs: &[Tensor], outputs: &[Tensor]) {
        if self.streams.last() != Some(&stream) {
            self.streams.retain(|known| *known != stream);
            self.streams.push(stream);
        }
        let gpu = stream.is_gpu() && !matches!(work, Work::Fill(_));
        stream.enqueue(work, |job| {
            if matches!(job.work, Work::Exchange(..)) {
                job.after.extend(super::exchange::take_turn(job.event));
            }
            for input in inputs {
                let mut schedule = input.buffer.0.schedule.lock();
                schedule.note_use(stream);
                if let Some(write) =
                    schedule.last_write.filter(|write| write.stream != stream && !write.is_done())
                {
                    job.after.push(write);
                }
            }
            for output in outputs {
                let mut schedule = output.buffer.0.schedule.lock();
                schedule.note_use(stream);
                schedule.last_write = Some(job.event);
                schedule.residence = Residence { host: !gpu, gpu, reads: 0 };
            }
            inputs.iter().for_each(|input| job.inputs.push(input.into()));
            outputs.iter().for_each(|output| job.outputs.push(output.into()));
        });
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.streams.iter().for_each(|stream| stream.start());
    }
}
