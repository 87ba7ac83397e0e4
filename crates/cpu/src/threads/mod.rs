//! Loops that share their indices among the worker threads.

mod pool;
mod sync;

use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{LazyLock, Once};
use std::thread;

use unipool_ir::Result;

pub(crate) use self::pool::Tasks;
use self::pool::{Pool, Work};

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
    match team_size(cycles).min(count) {
        0 | 1 => Tasks::alone(count, work),
        team => pool().share(count, team, work),
    }
}

/// This process's pool. The child of a fork has none of the workers, nor the owners of any posted loops, and
/// starts another.
fn pool() -> &'static Pool {
    static POOL: AtomicPtr<Pool> = AtomicPtr::new(null_mut());
    static WATCH: Once = Once::new();
    extern "C" fn in_child() {
        POOL.store(null_mut(), Relaxed);
    }
    loop {
        // SAFETY: it is null or points to a pool that is never freed.
        if let Some(pool) = unsafe { POOL.load(Acquire).as_ref() } {
            return pool;
        }
        // SAFETY: the handler is a plain function that lives as long as the process.
        WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        _ = POOL.compare_exchange(null_mut(), Box::leak(Box::new(Pool::new(threads()))), AcqRel, Acquire);
    }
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
