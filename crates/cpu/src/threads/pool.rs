//! The worker threads.
//!
//! A caller posts its loop on a board and starts on it at once; workers join if they are free. So a
//! loop never waits for a worker to arrive, and loops of different streams cannot block each other.
//! Nothing here takes a lock.
//!
//! Where two threads each write a flag and then read the other's, the write is a `swap`. A `SeqCst` store
//! should do as well, but QEMU, emulating ARM on x86, lets the read overtake it.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use smallvec::SmallVec;
use unipool_ir::Result;

use super::sync::{self, AtomicBool, AtomicPtr, AtomicU64, AtomicUsize, Backoff, Thread};

/// How long a worker looks for more work before it sleeps: longer than the gap between two kernels.
const LINGER: Duration = Duration::from_micros(200);

pub(super) type Work<'a> = dyn Fn(&mut Tasks<'_>) -> Result<()> + Sync + 'a;

/// One thread's share of the indices. Keeping to it keeps data in that core's cache between kernels.
#[repr(align(128))]
struct Range {
    next: AtomicUsize,
    end: usize,
}

/// The indices that one thread gets: its own share, then whatever is left of the others'.
pub(crate) struct Tasks<'a> {
    ranges: &'a [Range],
    current: usize,
    left: usize,
}

impl Tasks<'_> {
    /// Runs `work` with all `count` indices on this thread.
    #[inline]
    pub(super) fn alone(count: usize, work: &Work<'_>) -> Result<()> {
        work(&mut Tasks { ranges: &[Range { next: AtomicUsize::new(0), end: count }], current: 0, left: 1 })
    }
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        while self.left > 0 {
            let range = &self.ranges[self.current];
            // Most other shares are used up, and only looking lets all cores keep their cache line.
            let is_spent = self.left < self.ranges.len() && range.next.load(Relaxed) >= range.end;
            let index = if is_spent { range.end } else { range.next.fetch_add(1, Relaxed) };
            if index < range.end {
                return Some(index);
            }
            self.current = (self.current + 1) % self.ranges.len();
            self.left -= 1;
        }
        None
    }
}

struct Job<'a> {
    work: &'a Work<'a>,
    ranges: SmallVec<[Range; 16]>,
    error: OnceLock<unipool_ir::Error>,
    panic: std::sync::Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job<'_> {
    fn join(&self, member: usize) {
        let left = self.ranges.len();
        let mut tasks = Tasks { ranges: &self.ranges, current: member, left };
        match catch_unwind(AssertUnwindSafe(|| (self.work)(&mut tasks))) {
            Ok(Ok(())) => return,
            Ok(Err(error)) => drop(self.error.set(error)),
            Err(panic) => drop(self.panic.lock().map(|mut slot| *slot = Some(panic))),
        }
        self.ranges.iter().for_each(|range| range.next.store(range.end, Relaxed));
    }
}

/// A place for one job. Only the job's owner writes to it, so workers never contend for its cache line.
#[derive(Default)]
#[repr(align(128))]
struct Slot {
    notice: AtomicU64,
    job: AtomicPtr<()>,
}

const SLOTS: usize = 8;

/// What a slot says. From the low bits up: two flags, the slot's index, the size of the team, and a count of
/// the slot's jobs, so that no two jobs have the same.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Notice(u64);

impl Notice {
    const OWNED: u64 = 1;
    const OPEN: u64 = 2;

    fn index(self) -> usize {
        (self.0 >> 2) as usize % SLOTS
    }

    fn team(self) -> usize {
        usize::from(self.0 as u16 >> 5)
    }
}

/// The notice of the job that a worker is in, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Inside(AtomicU64);

#[derive(Default)]
struct Worker {
    inside: Inside,
    started: AtomicBool,
    asleep: AtomicBool,
    thread: OnceLock<Thread>,
}

pub(super) struct Pool {
    board: [Slot; SLOTS],
    /// The members of a team from one on. The caller is member zero.
    workers: Vec<Worker>,
}

impl Pool {
    /// A pool for teams of up to `threads`. Each worker starts when it is first wanted.
    pub(super) fn new(threads: usize) -> Self {
        Self { board: Default::default(), workers: (1..threads).map(|_| Worker::default()).collect() }
    }

    /// Runs `work` on a `team` of threads that share `count` indices.
    pub(super) fn share(&'static self, count: usize, team: usize, work: &Work<'_>) -> Result<()> {
        let bound = |member: usize| count / team * member + count % team * member / team;
        let ranges =
            (0..team).map(|member| Range { next: AtomicUsize::new(bound(member)), end: bound(member + 1) });
        let job = Job { work, ranges: ranges.collect(), error: OnceLock::new(), panic: Default::default() };
        let posted = (0..SLOTS).find_map(|slot| self.post(slot, &job));
        if posted.is_some() {
            self.wake_children(0, team);
        }
        job.join(0);
        if let Some(notice) = posted {
            self.withdraw(notice);
        }
        if let Ok(Some(panic)) = job.panic.into_inner() {
            resume_unwind(panic);
        }
        job.error.into_inner().map_or(Ok(()), Err)
    }

    fn post(&self, index: usize, job: &Job<'_>) -> Option<Notice> {
        let (slot, claim) =
            (&self.board[index], |last| (last & Notice::OWNED == 0).then_some(last | Notice::OWNED));
        let count = (slot.notice.fetch_update(Acquire, Relaxed, claim).ok()? >> 16) + 1;
        let notice =
            count << 16 | (job.ranges.len() as u64) << 5 | (index as u64) << 2 | Notice::OPEN | Notice::OWNED;
        slot.job.store(std::ptr::from_ref(job).cast_mut().cast(), Relaxed);
        slot.notice.swap(notice, SeqCst);
        Some(Notice(notice))
    }

    /// Frees the slot once the last worker has left it.
    fn withdraw(&self, notice: Notice) {
        let (slot, mut backoff) = (&self.board[notice.index()], Backoff::default());
        slot.notice.swap(notice.0 & !Notice::OPEN, SeqCst);
        while self.workers[..notice.team() - 1].iter().any(|worker| worker.inside.0.load(SeqCst) == notice.0)
        {
            if !backoff.pause(5 * LINGER) {
                sync::sleep(LINGER / 4);
            }
        }
        slot.notice.store(notice.0 & !(Notice::OPEN | Notice::OWNED), Release);
    }

    fn visit(&self, notice: Notice, member: usize) {
        let (slot, inside) = (&self.board[notice.index()], &self.workers[member - 1].inside.0);
        inside.swap(notice.0, SeqCst);
        if slot.notice.load(SeqCst) == notice.0 {
            // SAFETY: the owner set the pointer before opening. It closes before it looks who is inside, and
            // this worker said so before it saw the slot open, so the job stays until the worker has left.
            unsafe { &*slot.job.load(Relaxed).cast::<Job<'_>>() }.join(member);
        }
        inside.store(0, Release);
    }

    /// Rouses a team. Each member wakes two more, so the caller pays for two at most.
    fn wake_children(&'static self, parent: usize, team: usize) {
        for member in 2 * parent + 1..team.min(2 * parent + 3) {
            let worker = &self.workers[member - 1];
            if !worker.started.load(Relaxed) && !worker.started.swap(true, Relaxed) {
                // Without the thread this loop only runs slower, and the next one asks again.
                if !sync::spawn(format!("unipool-cpu-{member}"), move || self.serve(member)) {
                    worker.started.store(false, Relaxed);
                }
            } else if worker.asleep.load(SeqCst) && worker.asleep.swap(false, SeqCst) {
                worker.thread.get().inspect(|thread| thread.unpark());
            }
        }
    }

    fn serve(&'static self, member: usize) {
        let worker = &self.workers[member - 1];
        worker.thread.get_or_init(sync::current);
        let (mut backoff, mut visited) = (Backoff::default(), [Notice(0); SLOTS]);
        // Workers start at different slots, which spreads them over the streams that are busy.
        let wanted = |visited: &[Notice; SLOTS]| {
            let notices =
                (0..SLOTS).map(|turn| Notice(self.board[(member + turn) % SLOTS].notice.load(SeqCst)));
            notices
                .filter(|notice| notice.0 & Notice::OPEN != 0 && member < notice.team())
                .find(|notice| *notice != visited[notice.index()])
        };
        loop {
            if let Some(notice) = wanted(&visited) {
                self.wake_children(member, notice.team());
                self.visit(notice, member);
                (visited[notice.index()], backoff) = (notice, Backoff::default());
            } else if !backoff.pause(LINGER) {
                worker.asleep.swap(true, SeqCst);
                if wanted(&visited).is_none() {
                    sync::park();
                }
                worker.asleep.store(false, SeqCst);
                backoff = Backoff::default();
            }
        }
    }
}
