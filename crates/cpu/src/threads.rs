//! The worker threads, and loops that share their indices among them.
//!
//! A caller posts its loop on a board and starts on it at once; workers join if they are free. So a
//! loop never waits for a worker to arrive, loops of different streams cannot block each other, and
//! a forked child, which has no workers, still gets its answers. Nothing here takes a lock.
//!
//! Where two threads each write a flag and then read the other's, the write is a `swap`. A `SeqCst` store
//! should do as well, but QEMU, emulating ARM on x86, lets the read overtake it.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{LazyLock, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use smallvec::SmallVec;
use unipool_ir::Result;

/// How long a worker looks for more work before it sleeps: longer than the gap between two kernels.
const LINGER: Duration = Duration::from_micros(200);

/// How long a wait keeps its core to itself: about the gap between two kernels of a plan. Yielding is a system
/// call, which takes microseconds in a sandbox, and a thread that is inside one arrives late for the next kernel.
const SPIN: Duration = Duration::from_micros(25);

/// A yield that takes this long has let another thread run.
const CROWDED: Duration = Duration::from_micros(100);

/// The waits that do not spin after one such yield.
const POLITE_WAITS: u32 = 256;

/// The least work, in rough processor cycles, that repays a second thread.
const WORTH_SHARING: usize = 40_000;

/// The number of threads that work on one kernel: `UNIPOOL_THREADS`, or else one for each core.
pub fn threads() -> usize {
    static COUNT: LazyLock<usize> = LazyLock::new(|| {
        let asked = std::env::var("UNIPOOL_THREADS").ok().and_then(|text| text.parse::<usize>().ok());
        asked.or_else(|| thread::available_parallelism().ok().map(usize::from)).unwrap_or(1).clamp(1, 1024)
    });
    *COUNT
}

/// Calls `task` with each index below `count`, on all cores, and returns one of the errors if any.
pub fn parallel_for(count: usize, task: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    share(count, usize::MAX, &|tasks| tasks.try_for_each(&task))
}

/// Calls `task` with each item, on all cores: `parallel_each(bytes.chunks_mut(size), ..)`.
pub fn parallel_each<T: Send>(
    items: impl IntoIterator<Item = T>,
    task: impl Fn(T) -> Result<()> + Sync,
) -> Result<()> {
    let items: Vec<_> = items.into_iter().map(|item| std::sync::Mutex::new(Some(item))).collect();
    parallel_for(items.len(), |index| {
        let item = items[index].lock().ok().and_then(|mut item| item.take());
        item.map_or(Ok(()), &task)
    })
}

/// Runs `work` on as many threads as `cycles` of work in `count` tasks deserve. Each call draws
/// indices from its iterator, so it can set up its buffers once for all of them.
pub(crate) fn share(count: usize, cycles: usize, work: &Work<'_>) -> Result<()> {
    let team = team_size(cycles).min(count).max(1);
    if team == 1 {
        return work(&mut Tasks { ranges: &[Range { next: 0.into(), end: count }], current: 0, left: 1 });
    }
    let bound = |member: usize| count / team * member + count % team * member / team;
    let ranges = (0..team).map(|member| Range { next: bound(member).into(), end: bound(member + 1) });
    let job = Job { work, ranges: ranges.collect(), error: OnceLock::new(), panic: Default::default() };
    let posted = (0..BOARD.len()).find_map(|slot| Notice::post(slot, &job));
    if posted.is_some() {
        wake_children(0, team);
    }
    job.join(0);
    if let Some(notice) = posted {
        notice.withdraw();
    }
    if let Ok(Some(panic)) = job.panic.into_inner() {
        resume_unwind(panic);
    }
    job.error.into_inner().map_or(Ok(()), Err)
}

/// Splits `0..count` into pieces of some microseconds each, given the `cycles` of one item.
pub(crate) fn share_ranges(
    count: usize,
    cycles: usize,
    work: &(dyn Fn(std::ops::Range<usize>) -> Result<()> + Sync),
) -> Result<()> {
    let piece = (WORTH_SHARING / 2 / cycles.max(1)).max(count / (64 * threads())).max(1);
    share(count.div_ceil(piece), count.saturating_mul(cycles), &|tasks| {
        tasks.try_for_each(|task| work(task * piece..count.min((task + 1) * piece)))
    })
}

/// What to claim for `cycles` of waiting for memory. Threads repay those sooner, since each core brings its own
/// bandwidth and has nothing in its cache to lose.
pub(crate) fn memory_bound(cycles: usize) -> usize {
    cycles.saturating_mul(4)
}

/// How many threads that much work deserves.
pub(crate) fn team_size(cycles: usize) -> usize {
    (cycles / (WORTH_SHARING / 2)).clamp(1, threads())
}

type Work<'a> = dyn Fn(&mut Tasks<'_>) -> Result<()> + Sync + 'a;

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
#[repr(align(128))]
struct Slot {
    notice: AtomicU64,
    job: AtomicPtr<()>,
}

const SLOTS: usize = 8;

static BOARD: [Slot; SLOTS] =
    [const { Slot { notice: AtomicU64::new(0), job: AtomicPtr::new(std::ptr::null_mut()) } }; SLOTS];

/// What a slot says. From the low bits up: two flags, the slot's index, the size of the team, and a count of
/// the slot's jobs, so that no two jobs have the same.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Notice(u64);

impl Notice {
    const OWNED: u64 = 1;
    const OPEN: u64 = 2;

    fn post(index: usize, job: &Job<'_>) -> Option<Self> {
        let (slot, claim) = (&BOARD[index], |last| (last & Self::OWNED == 0).then_some(last | Self::OWNED));
        let count = (slot.notice.fetch_update(Acquire, Relaxed, claim).ok()? >> 16) + 1;
        let notice =
            count << 16 | (job.ranges.len() as u64) << 5 | (index as u64) << 2 | Self::OPEN | Self::OWNED;
        slot.job.store(std::ptr::from_ref(job).cast_mut().cast(), Relaxed);
        slot.notice.swap(notice, SeqCst);
        Some(Self(notice))
    }

    fn index(self) -> usize {
        (self.0 >> 2) as usize % SLOTS
    }

    fn team(self) -> usize {
        usize::from(self.0 as u16 >> 5)
    }

    /// Frees the slot once the last worker has left it.
    fn withdraw(self) {
        let (slot, mut backoff) = (&BOARD[self.index()], Backoff::default());
        slot.notice.swap(self.0 & !Self::OPEN, SeqCst);
        while WORKERS[..self.team() - 1].iter().any(|worker| worker.inside.0.load(SeqCst) == self.0) {
            if !backoff.pause(5 * LINGER) {
                thread::sleep(LINGER / 4);
            }
        }
        slot.notice.store(self.0 & !(Self::OPEN | Self::OWNED), Release);
    }

    fn visit(self, member: usize) {
        let (slot, inside) = (&BOARD[self.index()], &WORKERS[member - 1].inside.0);
        inside.swap(self.0, SeqCst);
        if slot.notice.load(SeqCst) == self.0 {
            // SAFETY: the owner set the pointer before opening. It closes before it looks who is inside, and
            // this worker said so before it saw the slot open, so the job stays until the worker has left.
            unsafe { &*slot.job.load(Relaxed).cast::<Job<'_>>() }.join(member);
        }
        inside.store(0, Release);
    }
}

/// Busy waiting that soon offers the core to other threads, and at once if they have lately wanted it.
#[derive(Default)]
struct Backoff {
    spins: u32,
    /// When the wait began, and for how long it may spin.
    began: Option<(Instant, Duration)>,
}

impl Backoff {
    /// Waits a moment; false once `limit` has passed.
    fn pause(&mut self, limit: Duration) -> bool {
        thread_local! {
            static POLITE: Cell<u32> = const { Cell::new(0) };
        }
        self.spins = self.spins.wrapping_add(1);
        if !self.spins.is_multiple_of(64) {
            std::hint::spin_loop();
            return true;
        }
        let now = Instant::now();
        let (began, spin) = *self.began.get_or_insert_with(|| {
            let polite = POLITE.replace(POLITE.get().saturating_sub(1));
            (now, if polite > 0 { Duration::ZERO } else { SPIN })
        });
        if now - began < spin {
            return true;
        }
        thread::yield_now();
        if now.elapsed() > CROWDED {
            POLITE.set(POLITE_WAITS);
        }
        began.elapsed() < limit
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

static WORKERS: LazyLock<Vec<Worker>> = LazyLock::new(|| (1..threads()).map(|_| Worker::default()).collect());

/// Rouses a team. Each member wakes two more, so the caller pays for two at most.
fn wake_children(parent: usize, team: usize) {
    for member in 2 * parent + 1..team.min(2 * parent + 3) {
        let worker = &WORKERS[member - 1];
        if !worker.started.load(Relaxed) && !worker.started.swap(true, Relaxed) {
            // Without the thread, loops only run slower.
            drop(thread::Builder::new().name(format!("unipool-cpu-{member}")).spawn(move || serve(member)));
        } else if worker.asleep.load(SeqCst) && worker.asleep.swap(false, SeqCst) {
            worker.thread.get().inspect(|thread| thread.unpark());
        }
    }
}

fn serve(member: usize) {
    let worker = &WORKERS[member - 1];
    worker.thread.get_or_init(thread::current);
    let (mut backoff, mut visited) = (Backoff::default(), [Notice(0); SLOTS]);
    // Workers start at different slots, which spreads them over the streams that are busy.
    let wanted = |visited: &[Notice; SLOTS]| {
        let notices = (0..SLOTS).map(|turn| Notice(BOARD[(member + turn) % SLOTS].notice.load(SeqCst)));
        notices
            .filter(|notice| notice.0 & Notice::OPEN != 0 && member < notice.team())
            .find(|notice| *notice != visited[notice.index()])
    };
    loop {
        if let Some(notice) = wanted(&visited) {
            wake_children(member, notice.team());
            notice.visit(member);
            (visited[notice.index()], backoff) = (notice, Backoff::default());
        } else if !backoff.pause(LINGER) {
            worker.asleep.swap(true, SeqCst);
            if wanted(&visited).is_none() {
                thread::park();
            }
            worker.asleep.store(false, SeqCst);
            backoff = Backoff::default();
        }
    }
}
