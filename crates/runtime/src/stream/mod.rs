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
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{OnceLock, PoisonError};
use std::time::Duration;

use unipool_ir::Result;

use self::job::{Job, Work};
use self::timeline::{Timeline, call_wait_hook};
use crate::sync::{self, Instant, Mutex, MutexGuard, Thread};
use crate::{Backend, Event, HostKernels, fork, profile};

/// The thread that is ending the process. Work of others would still be running when it has.
static EXITING: OnceLock<std::thread::ThreadId> = OnceLock::new();
/// Whether a stream has ever been refused a thread.
pub(crate) static LACKS_THREADS: AtomicBool = AtomicBool::new(false);

/// A stream's thread ends after this long without work, so that unused streams cost next to nothing.
const IDLE_LIFETIME: Duration = Duration::from_secs(5);
/// A GPU is started on its work at least once in this many steps.
const FLUSH_EVERY: u64 = 64;
/// What a GPU has been handed cannot be taken back, so an exit would have to wait for all of it.
const MAX_BACKLOG: u64 = 8 * FLUSH_EVERY;
const POLL_EVERY: Duration = Duration::from_millis(20);

// The standard mutex, because it can be released in the child of a fork.
static STREAMS: std::sync::Mutex<Vec<&'static Stream>> = std::sync::Mutex::new(Vec::new());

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
    /// The [`fork_generation`](crate::fork_generation) of the process that made it.
    generation: u32,
    /// The stream that takes its jobs in the child of a fork.
    successor: OnceLock<&'static Self>,
    /// The first of the streams that it is a successor to. Plans know only that one.
    original: Option<&'static Self>,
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
    worker: Option<Thread>,
}

impl Stream {
    /// A stream on `gpu`, or on the CPU. `index` is what users call it.
    pub fn new(
        index: usize,
        gpu: Option<&'static dyn Backend>,
        host_kernels: HostKernels,
    ) -> Result<&'static Self> {
        fork::watch();
        let timeline = Timeline::new(gpu.map(|gpu| gpu.queue()).transpose()?);
        Ok(Self { gpu, timeline, ..Self::on_cpu(index, host_kernels) }.register())
    }

    fn on_cpu(index: usize, host_kernels: HostKernels) -> Self {
        let (timeline, staging, inbox, successor) = Default::default();
        let generation = fork::fork_generation();
        Self {
            index,
            gpu: None,
            host_kernels,
            timeline,
            staging,
            inbox,
            generation,
            successor,
            original: None,
        }
    }

    fn register(self) -> &'static Self {
        let stream = Box::leak(Box::new(self));
        Self::registry().push(stream);
        stream
    }

    pub(crate) fn registry() -> std::sync::MutexGuard<'static, Vec<&'static Self>> {
        STREAMS.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Every stream that this process has made.
    pub fn all() -> Vec<&'static Self> {
        Self::registry().clone()
    }

    /// Whether it was made before a fork, and so runs nothing in this process.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.generation != fork::fork_generation()
    }

    /// The stream that takes its jobs in this process.
    pub(crate) fn living(&'static self) -> &'static Self {
        let mut stream = self;
        while stream.is_inherited() {
            stream = stream.successor.get_or_init(|| {
                Self { original: Some(self.original()), ..Self::on_cpu(self.index, self.host_kernels) }
                    .register()
            });
        }
        stream
    }

    pub(crate) fn original(&'static self) -> &'static Self {
        self.original.unwrap_or(self)
    }

    /// Whether it is the successor to a GPU's stream, and so can only fail its jobs.
    fn has_lost_gpu(&self) -> bool {
        self.original.is_some_and(Self::is_gpu)
    }

    pub(crate) fn is_running(&self) -> bool {
        self.inbox.lock().claimed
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
        let stream = self.living();
        Event { stream, job: stream.staging.lock().enqueued }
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
        self.start_or_run(u64::MAX);
    }

    /// Sees to it that the step `awaited` will be run, once threads are short: the caller may be running another
    /// stream's jobs, before it has started this one's. It takes no later step, which might need the caller's own.
    fn stand_in(&'static self, awaited: u64) {
        if LACKS_THREADS.load(Relaxed) && self.timeline.issued() < awaited {
            self.start_or_run(awaited);
        }
    }

    /// With no thread to be had, the steps up to `last` are merely not in the background.
    fn start_or_run(&'static self, last: u64) {
        let mut inbox = self.admit();
        if inbox.jobs.is_empty() {
            return;
        }
        if let Some(worker) = inbox.worker.clone() {
            drop(inbox);
            return worker.unpark();
        }
        inbox.worker = sync::spawn(format!("unipool-stream-{}", self.index), || self.serve());
        if inbox.worker.is_none() {
            LACKS_THREADS.store(true, Relaxed);
            self.drain(&mut inbox, |job| job.event.job <= last);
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
            if MutexGuard::unlocked(&mut inbox, || sync::park_for(IDLE_LIFETIME)) && inbox.jobs.is_empty() {
                inbox.worker = None;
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
        let outer_stream = profile::STREAM.replace(Some(self));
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
        profile::STREAM.set(outer_stream);
        inbox.unflushed = unflushed;
        inbox.claimed = false;
    }

    fn step(&'static self, job: &mut Job, unflushed: &mut u64) {
        fork::pause_for_fork();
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
