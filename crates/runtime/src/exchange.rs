//! Jobs that trade bytes with other processes, straight from and into the pool.

use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use unipool_ir::Result;

use crate::block::Block;
use crate::job::Argument;
use crate::profile::{self, Activity};
use crate::residency::Checks;
use crate::{Event, Queue, Stream, Verdict};

/// The work of such a job. It is called even if the operands cannot be had, since other processes must
/// hear of that. Work that it leaves in a GPU's queue ends with a [`Verdict`].
pub type Exchange = Box<dyn FnOnce(Result<Transit>) -> Result<Option<Verdict>> + Send>;

/// The contiguous operands of an [`Exchange`], which stay valid while this lives and, on a GPU, until the
/// work that was queued meanwhile has ended. An operand that is empty or absent has a dangling address.
pub struct Transit {
    /// The first element of the input, as the stream's processor addresses it.
    pub input: usize,
    /// The first element of the output.
    pub output: usize,
    stream: &'static Stream,
    _blocks: Vec<Arc<Block>>,
}

impl Transit {
    /// The queue of the job's stream, which must be a GPU's. Others wait while it is held.
    pub fn queue(&self) -> MutexGuard<'_, Box<dyn Queue>> {
        self.stream.queue()
    }
}

/// Makes `event` the latest exchange, and returns the one that it must wait for. All processes then see
/// exchanges in the order of their queueing, whatever the streams.
pub(crate) fn take_turn(event: Event) -> Option<Event> {
    static LATEST: Mutex<Option<Event>> = Mutex::new(None);
    LATEST.lock().replace(event).filter(|earlier| earlier.stream != event.stream && !earlier.is_done())
}

pub(crate) fn run(
    exchange: Exchange,
    name: &'static str,
    job: Event,
    input: Option<&Argument>,
    output: &Argument,
) -> Result<()> {
    let transit = gather(job, input, output);
    let span = profile::span(Activity::Kernel, output.storage.bytes, || name.to_owned());
    if let Some(verdict) = exchange(transit)? {
        if span.is_some() {
            job.block_on_queued()?;
        }
        let check = job.stream.timeline.expect_verdict(job, verdict);
        output.storage.contents.lock().checks.push(check);
    }
    Ok(())
}

fn gather(job: Event, input: Option<&Argument>, output: &Argument) -> Result<Transit> {
    if let Some(input) = input {
        // What has left cannot be called back, so a kernel that may yet fail is waited for.
        let checks = input.storage.contents.lock().checks.clone();
        checks.iter().try_for_each(|check| check.event.block())?;
        input.storage.contents.lock().health()?;
    }
    let mut blocks = Vec::new();
    let mut locate = |argument: Option<&Argument>, writes: bool| -> Result<usize> {
        let Some(Argument { storage, dtype, layout }) =
            argument.filter(|argument| argument.layout.size() > 0)
        else {
            return Ok(NonNull::<u64>::dangling().addr().get());
        };
        let block = match (job.stream.gpu, writes) {
            (None, false) => storage.read_on_host(),
            (None, true) => storage.write_on_host(),
            (Some(gpu), false) => storage.read_on_gpu(gpu, job, &mut Checks::new()),
            (Some(gpu), true) => storage.write_on_gpu(gpu, job, &mut Checks::new()),
        }?;
        let start = match job.stream.gpu {
            None => block.host_address().as_ptr().expose_provenance(),
            Some(gpu) => {
                let address = block.gpu_memory(gpu).and_then(|memory| memory.cuda_address());
                address.expect("only CUDA streams are given exchanges") as usize
            }
        };
        blocks.push(block);
        Ok(start + layout.offset * dtype.size())
    };
    let (input, output) = (locate(input, false)?, locate(Some(output), true)?);
    Ok(Transit { input, output, stream: job.stream, _blocks: blocks })
}
