//! Jobs that trade bytes with other processes, straight from and into the pool.

use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use unipool_ir::Result;

use super::job::Argument;
use crate::memory::block::Block;
use crate::memory::health::Pending;
use crate::memory::residency::Origin;
use crate::profile::{self, Activity};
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

/// The end of a state, which each sign of it puts off.
struct Deadline(AtomicU64);

impl Deadline {
    fn clock(ahead: Duration) -> u64 {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        (START.elapsed() + ahead).as_micros() as u64
    }

    fn extend(&self, time: Duration) {
        self.0.store(Self::clock(time), Relaxed);
    }

    fn is_ahead(&self) -> bool {
        let end = self.0.load(Relaxed);
        end > 0 && Self::clock(Duration::ZERO) < end
    }
}

/// An exchange has just been queued or run, so another is likely to follow.
static TRADING: Deadline = Deadline(AtomicU64::new(0));
/// More threads want to run than there are cores.
static CROWDED: Deadline = Deadline(AtomicU64::new(0));
const RECENT: Duration = Duration::from_micros(300);

/// Lets other threads run without going to sleep, and says whether it did. On a crowded machine it does not:
/// there a thread that yields waits for a whole time slice, and one that sleeps is back sooner.
pub fn give_way() -> bool {
    if CROWDED.is_ahead() {
        return false;
    }
    let began = Instant::now();
    std::thread::yield_now();
    if began.elapsed() > Duration::from_millis(1) {
        CROWDED.extend(Duration::from_millis(50));
    }
    true
}

/// Keeps a thread that is about to sleep awake until `is_ready`, for a moment after an exchange. Waking the
/// stream's thread and then the caller's takes several times as long as a small exchange itself.
pub(crate) fn linger(is_ready: impl Fn() -> bool) {
    while TRADING.is_ahead() && !is_ready() && give_way() {}
}

/// Makes `event` the latest exchange, and returns the one that it must wait for. All processes then see
/// exchanges in the order of their queueing, whatever the streams.
pub(crate) fn take_turn(event: Event) -> Option<Event> {
    static LATEST: Mutex<Option<Event>> = Mutex::new(None);
    TRADING.extend(RECENT);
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
    let verdict = exchange(transit)?;
    TRADING.extend(RECENT);
    if let Some(verdict) = verdict {
        if span.is_some() {
            job.block_on_queued()?;
        }
        let check = job.stream.timeline.expect_verdict(job, verdict);
        output.storage.contents.lock().health.pending.join(&Pending(Some(check)), job);
    }
    Ok(())
}

fn gather(job: Event, input: Option<&Argument>, output: &Argument) -> Result<Transit> {
    if let Some(input) = input {
        // What has left cannot be called back, so a kernel that may yet fail is waited for.
        let Pending(check) = input.storage.contents.lock().health.pending.clone();
        check.iter().try_for_each(|check| check.event.block())?;
        input.storage.contents.lock().health.status()?;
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
            (None, true) => storage.write_on_host(Origin::Computed),
            (Some(gpu), false) => storage.read_on_gpu(gpu, job).map(|read| read.0),
            (Some(gpu), true) => storage.write_on_gpu(gpu, job),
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
