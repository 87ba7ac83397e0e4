//! A queue of jobs that run in order, on a thread of its own or on the thread that waits for them.

pub(crate) mod batch;
pub(crate) mod command;
pub(crate) mod exchange;
mod job;
mod scratch;
mod sequence;
mod slots;
pub(crate) mod timeline;
pub(crate) mod wiring;

use std::collections::VecDeque;
use std::fmt;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use unipool_ir::Result;

use self::job::{Job, Work};
use self::timeline::{Timeline, call_wait_hook};
use crate::{Backend, Event, HostKernels, profile};

/// The thread that is ending the process. Work of others would still be running when it has.
static EXITING: std::sync::OnceLock<std::thread::ThreadId> = std::sync::OnceLock::new();

/// A stream's thread ends after this long without work, so that unused streams cost next to nothing.
const IDLE_LIFETIME: Duration = Duration::from_secs(5);
/// A GPU is started on its work at least once in this many steps.
const FLUSH_EVERY: u64 = 64;
/// What a GPU has been handed cannot be taken back, so an exit would have to wait for all of it.
const MAX_BACKLOG: u64 = 8 * FLUSH_EVERY;
const POLL_EVERY: Duration = Duration::from_millis(20);

static STREAMS: Mutex<Vec<&'static Stream>> = Mutex::new(Vec::new());

/// Jobs in order on one processor. Streams belong to the process, and last as long.
pub struct Stream {
    index: usize,
    pub(crate) gpu: Option<&'static dyn Backend>,
    /// Also a GPU stream's fallback.
    pub(crate) host_kernels: HostKernels,
    pub(crate) timeline: Timeline,
    /// Apart from the inbox, so that filling a batch does not contend with running the one before.
    staging: Mutex<Staging>,
    inbox: Mutex<Inbox>,
    work_arrived: Condvar,
}

/// The jobs that have not been started. Locked after the inbox.
#[derive(Default)]
struct Staging {
    jobs: VecDeque<Job>,
    enqueued: u64,
}

#[derive(Default)]
struct Inbox {
    jobs: VecDeque<Job>,
    /// The steps that have run since the GPU was last started on its work.
    unflushed: u64,
    /// Whether some thread is running this stream's jobs.
    claimed: bool,
    has_worker: bool,
}

impl Stream {
    /// A stream on `gpu`, or on the CPU. `index` is what users call it.
    pub fn new(
        index: usize,
        gpu: Option<&'static dyn Backend>,
        host_kernels: HostKernels,
    ) -> Result<&'static Self> {
        crate::fork::watch();
        let timeline = Timeline::new(gpu.map(|gpu| gpu.queue()).transpose()?);
        let (staging, inbox, work_arrived) = Default::default();
        let stream = Self { index, gpu, host_kernels, timeline, staging, inbox, work_arrived };
        let stream = Box::leak(Box::new(stream));
        STREAMS.lock().push(stream);
        Ok(stream)
    }

    /// Every stream so far.
    pub fn all() -> Vec<&'static Self> {
        STREAMS.lock().clone()
    }

    /// What users call it.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Whether it runs on the GPU.
    pub fn is_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    /// The end of everything that has been put on it.
    pub fn end(&'static self) -> Event {
        Event { stream: self, job: self.staging.lock().enqueued }
    }

    /// Fails the jobs that have not begun, and waits for the rest: what an exiting process must do
    /// before the libraries under it shut down. From then on only the calling thread's jobs run.
    pub fn abandon(&'static self) -> Result<()> {
        EXITING.get_or_init(|| std::thread::current().id());
        self.admit().jobs.iter_mut().for_each(Job::cancel);
        self.start();
        self.end().wait()
    }

    pub(crate) fn issued(&'static self) -> Event {
        Event { stream: self, job: self.timeline.issued() }
    }

    /// Adds a job without starting it. `connect` tells it and its buffers of each other.
    fn enqueue(&'static self, steps: u64, work: Work, connect: impl FnOnce(&mut Job)) {
        let mut staging = self.staging.lock();
        let event = Event { stream: self, job: staging.enqueued + 1 };
        staging.enqueued += steps;
        let outlasts_exit = EXITING.get().is_some_and(|&thread| thread == std::thread::current().id());
        let mut job = Job {
            event,
            first: event.job,
            last: staging.enqueued,
            work,
            after: Default::default(),
            ends_batch: false,
            outlasts_exit,
        };
        connect(&mut job);
        if EXITING.get().is_some() && !outlasts_exit {
            job.cancel();
        }
        staging.jobs.push_back(job);
    }

    /// The inbox, with the staged jobs moved into it.
    fn admit(&self) -> MutexGuard<'_, Inbox> {
        let mut inbox = self.inbox.lock();
        let staged = &mut self.staging.lock().jobs;
        staged.back_mut().into_iter().for_each(|last| last.ends_batch = true);
        if inbox.jobs.is_empty() {
            std::mem::swap(&mut inbox.jobs, staged);
        } else {
            inbox.jobs.append(staged);
        }
        inbox
    }

    /// Has the stream's thread run what is queued.
    pub(crate) fn start(&'static self) {
        let mut inbox = self.admit();
        if inbox.jobs.is_empty() {
            return;
        }
        if inbox.has_worker {
            self.work_arrived.notify_one();
            return;
        }
        let thread = std::thread::Builder::new().name(format!("unipool-stream-{}", self.index));
        inbox.has_worker = thread.stack_size(8 << 20).spawn(|| self.serve()).is_ok();
        if !inbox.has_worker {
            // With no thread to be had, the work is merely not in the background.
            self.drain(&mut inbox, |_| true);
        }
    }

    /// Runs queued jobs here while they are short, which saves two thread switches, and leaves the
    /// rest to the stream's thread.
    pub(crate) fn assist(&'static self) -> Result<()> {
        let (mut outcome, mut polled) = (Ok(()), Instant::now());
        let mut inbox = self.admit();
        let last = inbox.jobs.back().map_or(0, |job| job.last);
        while outcome.is_ok() {
            let mut due = false;
            self.drain(&mut inbox, |job| {
                due = polled.elapsed() > POLL_EVERY;
                !due && job.event.job <= last && self.timeline.backlog() < MAX_BACKLOG && job.is_short()
            });
            if !due {
                break;
            }
            outcome = MutexGuard::unlocked(&mut inbox, || {
                // The hook may run code that waits for this very stream.
                self.start();
                call_wait_hook()
            });
            polled = Instant::now();
        }
        drop(inbox);
        self.start();
        outcome
    }

    fn serve(&'static self) {
        let mut inbox = self.inbox.lock();
        loop {
            self.drain(&mut inbox, |_| true);
            let has_work = |inbox: &Inbox| !inbox.claimed && !inbox.jobs.is_empty();
            MutexGuard::unlocked(&mut inbox, || exchange::linger(|| has_work(&self.inbox.lock())));
            if has_work(&inbox) {
                continue;
            }
            if self.work_arrived.wait_for(&mut inbox, IDLE_LIFETIME).timed_out() && inbox.jobs.is_empty() {
                inbox.has_worker = false;
                inbox.jobs.shrink_to_fit();
                return;
            }
        }
    }

    /// Runs steps for as long as `accept` takes them, unless another thread is doing that.
    fn drain(&'static self, inbox: &mut MutexGuard<'_, Inbox>, mut accept: impl FnMut(&Job) -> bool) {
        if std::mem::replace(&mut inbox.claimed, true) {
            return;
        }
        let outer_lane = profile::LANE.replace(Some(self));
        let mut unflushed = inbox.unflushed;
        while let Some(mut job) = inbox.jobs.pop_front_if(|job| accept(job)) {
            let unfinished = MutexGuard::unlocked(inbox, || {
                self.step(&mut job, &mut unflushed);
                while !job.is_over() && accept(&job) {
                    self.step(&mut job, &mut unflushed);
                }
                (!job.is_over()).then_some(job)
            });
            if let Some(job) = unfinished {
                inbox.jobs.push_front(job);
                break;
            }
        }
        profile::LANE.set(outer_lane);
        inbox.unflushed = unflushed;
        inbox.claimed = false;
    }

    fn step(&'static self, job: &mut Job, unflushed: &mut u64) {
        let number = job.event.job;
        if self.timeline.backlog() >= MAX_BACKLOG {
            // A lost device fails the job itself.
            _ = Event { stream: self, job: number - MAX_BACKLOG }.block();
        }
        job.step();
        self.timeline.mark_issued(number);
        // Counted from the start of a batch, so that a batch which repeats is cut in the same places.
        *unflushed += 1;
        if *unflushed == FLUSH_EVERY || job.ends_batch && job.is_over() {
            *unflushed = 0;
            // A lost device is reported to whoever waits.
            _ = self.timeline.flush();
        }
        self.timeline.wake_sleepers();
    }
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} stream {}", if self.is_gpu() { "gpu" } else { "cpu" }, self.index)
    }
}
