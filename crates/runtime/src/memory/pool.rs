//! Hands out blocks, caches freed ones within a bound, and keeps the accounts.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;
use unipool_ir::{ErrorKind, Result, error};

use super::block::{Allocation, Block, Kind};
use super::capacity::host_ceiling;
use super::host::HostMemory;
use super::residency;
use crate::{Backend, GpuInfo, Memory, Stream, Visibility, counters, fork, gpu, host_memory_size};

/// Unless a limit is set, the cache grows only while it holds less than this many times the most that arrays have
/// held, plus some slack. Sizes that keep growing would otherwise leave a block of every class behind.
const CACHED_PEAKS: usize = 3;
const CACHE_SLACK: usize = 64 << 20;

/// The two memories that can fill up. With unified memory there is only the host's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Host,
    Device,
}

impl Side {
    pub(crate) fn of(kind: Kind) -> Self {
        let discrete = kind == Kind::Private && gpu().is_some_and(|gpu| !gpu.info().unified);
        if discrete { Self::Device } else { Self::Host }
    }

    /// What the pool may take before it gives up spare blocks, leaving a little for others.
    fn budget(self) -> usize {
        self.budget_beside(gpu().map(Backend::info))
    }

    fn budget_beside(self, gpu: Option<&GpuInfo>) -> usize {
        let size = match self {
            Self::Host => Some(host_memory_size()),
            Self::Device => gpu.and_then(|gpu| gpu.memory),
        };
        let working_set =
            gpu.filter(|gpu| gpu.unified == (self == Self::Host)).and_then(|gpu| gpu.working_set);
        size.into_iter().chain(working_set).min().map_or(usize::MAX, |size| size / 20 * 19)
    }
}

#[derive(Default)]
pub(crate) struct Pool {
    /// Freed blocks by kind, capacity and [`preference`], each with the time of its release.
    cache: FxHashMap<(Kind, usize), BTreeMap<u64, (u64, Allocation)>>,
    /// Blocks to free once the GPU is done with them.
    retiring: Vec<Allocation>,
    clock: u64,
    active: [usize; 2],
    cached: [usize; 2],
    peak: usize,
    /// The peak since the cache was cleared.
    demand: usize,
    cache_limit: Option<usize>,
    memory_limit: Option<usize>,
}

// The standard mutex, because it can be released in the child of a fork.
static POOL: LazyLock<Mutex<Pool>> = LazyLock::new(Mutex::default);

pub(crate) fn lock() -> MutexGuard<'static, Pool> {
    POOL.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Pool {
    fn discrete_memory() -> Option<usize> {
        gpu().map(|gpu| gpu.info()).filter(|info| !info.unified)?.memory
    }

    fn cache_limit(&self) -> usize {
        self.cache_limit
            .unwrap_or_else(|| (host_memory_size() / 4).max(Self::discrete_memory().unwrap_or(0) / 2))
    }

    fn memory_limit(&self) -> usize {
        let device = || Self::discrete_memory().map_or(0, |_| Side::Device.budget());
        self.memory_limit.unwrap_or_else(|| Side::Host.budget() + device())
    }

    fn held(&self, side: Side) -> usize {
        self.active[side as usize] + self.cached[side as usize]
    }

    fn activate(&mut self, kind: Kind, capacity: usize) {
        self.active[Side::of(kind) as usize] += capacity;
        let active = self.active.iter().sum();
        (self.peak, self.demand) = (self.peak.max(active), self.demand.max(active));
        counters::ALLOCATED.fetch_add(capacity as u64, Relaxed);
    }

    fn reuse(&mut self, kind: Kind, capacity: usize, behind: Option<&Stream>) -> Option<Allocation> {
        let bin = self.cache.get_mut(&(kind, capacity))?;
        // The least preferred is likeliest to be out of flight.
        let mut ends = bin.last_key_value().into_iter().chain(bin.first_key_value());
        let place = *ends.find(|(_, (_, allocation))| allocation.is_free(behind))?.0;
        let (_, allocation) = bin.remove(&place)?;
        self.cached[Side::of(kind) as usize] -= capacity;
        self.activate(kind, capacity);
        Some(allocation)
    }

    /// Retires cached blocks, oldest first, until `bytes` have gone. Returns how many are still wanted.
    fn shed(&mut self, mut bytes: usize, side: Option<Side>) -> usize {
        while bytes > 0 {
            let bins =
                self.cache.iter_mut().filter(|((kind, _), _)| side.is_none_or(|s| s == Side::of(*kind)));
            let oldest = bins
                .filter_map(|(_, bin)| Some((bin.first_key_value()?.1.0, bin)))
                .min_by_key(|(time, _)| *time);
            let Some((_, (_, allocation))) = oldest.and_then(|(_, bin)| bin.pop_first()) else { break };
            self.cached[Side::of(allocation.kind) as usize] -= allocation.capacity;
            bytes = bytes.saturating_sub(allocation.capacity);
            self.retiring.push(allocation);
        }
        bytes
    }

    fn shed_to_limit(&mut self) {
        self.shed(self.cached.iter().sum::<usize>().saturating_sub(self.cache_limit()), None);
    }

    /// Makes room for `bytes` more out of the cache. Returns how many bytes are still lacking.
    fn make_room(&mut self, side: Side, bytes: usize) -> usize {
        if self.cache_limit.is_none() {
            let useful = self.demand.saturating_mul(CACHED_PEAKS).saturating_add(CACHE_SLACK);
            self.shed(self.cached.iter().sum::<usize>().saturating_sub(useful), None);
        }
        let on_side = self.held(side) + bytes;
        let lacking = self.shed(on_side.saturating_sub(side.budget()), Some(side));
        let in_all = self.active.iter().chain(&self.cached).sum::<usize>() + bytes;
        lacking.max(self.shed(in_all.saturating_sub(self.memory_limit()), None))
    }

    /// In the child of a fork, drops the spare blocks that only the parent's GPU could free.
    pub(crate) fn forget_lost_blocks(&mut self) {
        if fork::has_lost_gpu() {
            self.shed(usize::MAX, None);
            self.retiring.extract_if(.., |allocation| allocation.involves_gpu()).for_each(std::mem::forget);
        }
    }
}

/// Frees the retired blocks that are out of flight, outside the lock since that can be slow.
fn sweep(mut pool: MutexGuard<'_, Pool>) {
    if !pool.retiring.is_empty() {
        let free: Vec<_> = pool.retiring.extract_if(.., |allocation| allocation.is_free(None)).collect();
        drop(pool);
        drop(free);
    }
}

/// Called when a GPU stream has made progress.
pub(crate) fn free_retired() {
    sweep(lock());
}

/// The greatest is reused first. On the host that is the latest, which is likeliest to be in a cache. A GPU's own blocks
/// keep one order, so that each turn of a loop gets the same addresses, and its CUDA graphs need no patches.
fn preference(allocation: &mut Allocation, time: u64) -> u64 {
    if allocation.kind == Kind::Private { !*allocation.first_release.get_or_insert(time) } else { time }
}

pub(crate) fn release(mut allocation: Allocation) {
    let mut pool = lock();
    let (side, capacity) = (Side::of(allocation.kind) as usize, allocation.capacity);
    if !allocation.is_adopted() {
        pool.active[side] -= capacity;
    }
    if fork::has_lost_gpu() && allocation.involves_gpu() {
        std::mem::forget(allocation);
    } else if allocation.is_adopted() {
        pool.retiring.push(allocation);
    } else {
        pool.cached[side] += capacity;
        pool.clock += 1;
        let time = pool.clock;
        let place = preference(&mut allocation, time);
        pool.cache.entry((allocation.kind, capacity)).or_default().insert(place, (time, allocation));
        pool.shed_to_limit();
    }
    sweep(pool);
}

/// Sixteen sizes to each doubling, so that arrays which grow step by step still find cached blocks.
fn size_class(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of((bytes.next_power_of_two() / 32).max(64))
}

/// A block of at least `bytes`, with any contents, for the CPU or for work on the GPU stream `behind`.
pub(crate) fn allocate(kind: Kind, bytes: usize, behind: Option<&Stream>) -> Result<Arc<Block>> {
    allocate_or_wait(kind, bytes, behind, || {
        // Only issued work is waited for, so two streams that are both short cannot deadlock.
        for stream in Stream::all().into_iter().filter(|stream| stream.is_gpu()) {
            // A lost device shows in the allocation that follows.
            _ = stream.issued().block();
        }
    })
}

/// Private memory for a launch that holds its stream's queue, and so cannot wait for the GPU.
pub(crate) fn allocate_in_launch(bytes: usize, stream: &Stream) -> Result<Arc<Block>> {
    allocate_or_wait(Kind::Private, bytes, Some(stream), || ())
}

fn allocate_or_wait(
    kind: Kind,
    bytes: usize,
    behind: Option<&Stream>,
    wait_for_gpu: fn(),
) -> Result<Arc<Block>> {
    let (capacity, side) = (size_class(bytes), Side::of(kind));
    let mut pool = lock();
    if let Some(allocation) = pool.reuse(kind, capacity, behind) {
        return Ok(Block::new(allocation));
    }
    let lacking = pool.make_room(side, capacity);
    sweep(pool);
    fork::watch();
    if lacking > 0 && capacity <= side.budget() {
        residency::drop_mirrors(side, lacking);
    }
    let memory = obtain(kind, capacity).or_else(|error| {
        if error.kind() != ErrorKind::Memory || capacity > side.budget() {
            return Err(error);
        }
        residency::drop_mirrors(side, capacity);
        lock().shed(usize::MAX, None);
        wait_for_gpu();
        free_retired();
        obtain(kind, capacity)
    })?;
    lock().activate(kind, capacity);
    Ok(Block::new(Allocation::new(memory, kind, capacity, None)))
}

fn obtain(kind: Kind, bytes: usize) -> Result<Box<dyn Memory>> {
    let backend = || gpu().expect("GPU memory is asked for only once the GPU is open");
    let exhausted = || error!(Memory, "[pool] Out of host memory: cannot allocate {bytes} bytes.");
    if Side::of(kind) == Side::Host && lock().held(Side::Host).saturating_add(bytes) > host_ceiling() {
        return Err(exhausted());
    }
    match kind {
        Kind::Host => Ok(Box::new(HostMemory::allocate(bytes).ok_or_else(exhausted)?)),
        Kind::Shared => backend().allocate(bytes, Visibility::Shared),
        Kind::Private => backend().allocate(bytes, Visibility::Private),
    }
}

/// The bytes that arrays hold now, in all memories. Adopted memory does not count.
pub fn active_memory() -> usize {
    lock().active.iter().sum()
}

/// The most that [`active_memory`] has been.
pub fn peak_memory() -> usize {
    lock().peak
}

/// Sets [`peak_memory`] to zero.
pub fn reset_peak_memory() {
    lock().peak = 0;
}

/// The bytes that were freed and are kept for reuse.
pub fn cache_memory() -> usize {
    lock().cached.iter().sum()
}

/// Gives the cached bytes back to the system.
pub fn clear_cache() {
    let mut pool = lock();
    pool.demand = 0;
    pool.shed(usize::MAX, None);
    sweep(pool);
}

/// Bounds [`cache_memory`], and returns the bound before.
pub fn set_cache_limit(bytes: usize) -> usize {
    let mut pool = lock();
    let before = pool.cache_limit();
    pool.cache_limit = Some(bytes);
    pool.shed_to_limit();
    sweep(pool);
    before
}

/// The size above which the pool gives up cached blocks and second copies. Arrays may exceed it.
pub fn memory_limit() -> usize {
    lock().memory_limit()
}

/// Sets [`memory_limit`], and returns the limit before.
pub fn set_memory_limit(bytes: usize) -> usize {
    let mut pool = lock();
    let before = pool.memory_limit();
    pool.memory_limit = Some(bytes);
    before
}

#[test]
fn the_budget_is_within_the_working_set_of_the_side_that_the_gpu_uses() {
    let gpu = |unified, working_set| GpuInfo {
        name: String::new(),
        api: "metal",
        architecture: String::new(),
        unified,
        memory: Some(4000),
        working_set,
        largest_buffer: None,
        uuid: None,
        pci_bus_id: None,
        limits: crate::Limits {
            operands: 1,
            instructions: 1,
            linear_rows: 1,
            summed_columns: 0,
            subpixel_channels: 0,
        },
    };
    let host = Side::Host.budget_beside(None);
    assert_eq!(Side::Host.budget_beside(Some(&gpu(true, Some(2000)))), 1900);
    // An integrated GPU through Vulkan calls only a small part of the memory its own.
    assert_eq!(Side::Host.budget_beside(Some(&gpu(true, None))), host);
    let discrete = gpu(false, Some(2000));
    assert_eq!([Side::Host, Side::Device].map(|side| side.budget_beside(Some(&discrete))), [host, 1900]);
}
