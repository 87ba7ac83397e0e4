//! The bytes of an array, which exist as a promise from the moment their job is queued.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU64, AtomicUsize};

use smallvec::SmallVec;
use unipool_ir::{Dtype, Layout, Result, Spec, StorageMode};

use super::residency::Contents;
use crate::sync::Mutex;
use crate::{Event, Stream, gpu, has_lost_gpu, prefetch_shared};

/// A logical owner of bytes in the pool. Jobs keep the bytes alive too, but are not owners, so work
/// in flight does not stand in the way of an update in place.
pub struct Buffer(pub(crate) Arc<Storage>);

#[repr(C)]
pub(crate) struct Storage {
    // The planner's fields come first, so that few cache lines go back and forth between it and a stream.
    pub(crate) bytes: usize,
    /// `None` follows the hardware, which may not have been looked at yet.
    chosen_mode: Option<StorageMode>,
    pub(crate) adopted: bool,
    owners: AtomicUsize,
    home: AtomicU64,
    /// What has been queued. Apart from `contents`, whose lock is held for a whole transfer.
    pub(crate) schedule: Mutex<Schedule>,
    pub(crate) contents: Mutex<Contents>,
}

#[derive(Default)]
pub(crate) struct Schedule {
    pub(crate) last_write: Option<Event>,
    donation: Donation,
    /// Where its bytes will be once the queued jobs have run.
    pub(crate) residence: Residence,
    /// The last use by each stream. Those that are over may be missing.
    uses: SmallVec<[Event; 1]>,
}

/// Which streams may overwrite some bytes that nothing will read again. Only its own order protects a stream's
/// earlier readers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Donation {
    /// No stream has used them.
    #[default]
    Anywhere,
    /// Only this one has.
    On(&'static Stream),
    /// Several have, so they can only be [handed over](crate::Command::handing_over).
    Several,
    /// Something else can see them.
    Nowhere,
}

impl Donation {
    /// Whether `stream` may.
    pub fn allows(self, stream: &'static Stream) -> bool {
        self == Self::Anywhere || self == Self::On(stream)
    }

    /// What holds once `stream` has used them.
    pub fn after_use(self, stream: &'static Stream) -> Self {
        match self {
            _ if self.allows(stream) => Self::On(stream),
            Self::Nowhere => Self::Nowhere,
            _ => Self::Several,
        }
    }
}

/// Which processors can read a buffer without a transfer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Residence {
    /// The CPU can.
    pub host: bool,
    /// The GPU can.
    pub gpu: bool,
    /// How many jobs have used it since it was written: a hint of how many more will.
    pub reads: u32,
}

impl Schedule {
    /// Notes a job that uses the bytes up to its step `until`.
    pub(crate) fn note_use(&mut self, until: Event) {
        let stream = until.stream;
        if let Some(earlier) = self.uses.iter_mut().find(|earlier| earlier.stream == stream) {
            *earlier = until;
        } else {
            self.uses.retain(|other| !other.is_done());
            self.uses.push(until);
        }
        self.residence.reads = self.residence.reads.saturating_add(1);
        self.donation = self.donation.after_use(stream.original());
        *(if stream.is_gpu() { &mut self.residence.gpu } else { &mut self.residence.host }) = true;
    }
}

impl Storage {
    pub(crate) fn mode(&self) -> StorageMode {
        self.chosen_mode.unwrap_or_else(gpu::natural_mode)
    }

    /// The end of the queued work on it, on each stream. Work that a fork left behind does not count.
    pub(crate) fn uses(&self) -> SmallVec<[Event; 1]> {
        self.schedule.lock().uses.iter().copied().filter(|last| !last.stream.is_inherited()).collect()
    }
}

impl Buffer {
    /// Room for `bytes`, which the first job to write it takes from the pool.
    pub fn new(bytes: usize, mode: Option<StorageMode>) -> Self {
        Self::with_contents(bytes, mode, false, Contents::default())
    }

    pub(crate) fn with_contents(
        bytes: usize,
        mode: Option<StorageMode>,
        adopted: bool,
        contents: Contents,
    ) -> Self {
        let residence = Residence { host: contents.host.is_some(), gpu: contents.device.is_some(), reads: 0 };
        Self(Arc::new(Storage {
            bytes,
            chosen_mode: mode.or_else(gpu::chosen_mode),
            adopted,
            owners: AtomicUsize::new(1),
            home: AtomicU64::new(0),
            schedule: Mutex::new(Schedule { residence, ..Schedule::default() }),
            contents: Mutex::new(contents),
        }))
    }

    /// Says that a job is about to be queued on it.
    #[inline]
    pub fn prefetch(&self) {
        prefetch_shared(&self.0, std::mem::offset_of!(Storage, contents));
    }

    /// Its size.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.0.bytes
    }

    /// A number that no other living buffer has.
    #[inline]
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    /// How many owners it has.
    #[inline]
    pub fn owners(&self) -> usize {
        self.0.owners.load(Acquire)
    }

    /// Where its owners note which of them may lend it. It starts at zero.
    #[inline]
    pub fn home(&self) -> &AtomicU64 {
        &self.0.home
    }

    /// Its storage mode.
    pub fn mode(&self) -> StorageMode {
        self.0.mode()
    }

    /// Whether someone else allocated it, at an address that may be aligned only for its own dtype.
    #[inline]
    pub fn is_adopted(&self) -> bool {
        self.0.adopted
    }

    /// Whether outside code can write its bytes now.
    pub fn is_aliased(&self) -> bool {
        self.0.contents.lock().aliases > 0
    }

    /// Where its bytes will be once the work queued so far has run. This does not depend on timing.
    pub fn residence(&self) -> Residence {
        self.0.schedule.lock().residence
    }

    /// Which streams may overwrite it, if its only owners are the caller's `known` ones.
    pub fn donation(&self, known: usize) -> Donation {
        if self.0.adopted || self.0.owners.load(Acquire) != known {
            return Donation::Nowhere;
        }
        // The GPU's mappings may be shared with the parent of a fork.
        if has_lost_gpu() && self.0.contents.lock().involves_gpu() {
            return Donation::Nowhere;
        }
        self.0.schedule.lock().donation
    }

    /// Its storage mode, if that is not the one that new buffers get.
    #[inline]
    pub fn unusual_mode(&self) -> Option<StorageMode> {
        (self.0.chosen_mode != gpu::chosen_mode()).then(|| self.mode())
    }

    /// Waits until its job has ended, well or not. An error means that the wait was cut short.
    pub fn settle(&self) -> Result<()> {
        let last_write = self.0.schedule.lock().last_write;
        last_write.map_or(Ok(()), Event::wait)
    }

    /// Waits until the work that has been queued so far, on any stream, is through with it.
    pub fn wait_for_readers(&self) -> Result<()> {
        self.0.uses().into_iter().try_for_each(Event::wait)
    }

    /// Waits until it is written, and returns the error if that failed.
    pub fn wait(&self) -> Result<()> {
        self.settle()?;
        self.0.contents.lock().health.status()
    }
}

impl Clone for Buffer {
    #[inline]
    fn clone(&self) -> Self {
        self.0.owners.fetch_add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        self.0.owners.fetch_sub(1, AcqRel);
    }
}

/// Elements in a buffer: the value of an array that has been scheduled.
#[derive(Clone)]
pub struct Tensor {
    /// The bytes.
    pub buffer: Buffer,
    /// The type of the elements.
    pub dtype: Dtype,
    /// Where they lie.
    pub layout: Layout,
}

impl Tensor {
    /// A contiguous tensor in a new buffer, for a job to write.
    pub fn new(spec: &Spec, mode: Option<StorageMode>) -> Self {
        Self {
            buffer: Buffer::new(spec.bytes(), mode),
            dtype: spec.dtype,
            layout: Layout::contiguous(&spec.shape),
        }
    }

    /// Other elements of the same buffer.
    #[inline]
    pub fn with_layout(&self, layout: Layout) -> Self {
        Self { buffer: self.buffer.clone(), dtype: self.dtype, layout }
    }

    /// Whether every element lies within the buffer.
    pub fn is_in_bounds(&self) -> bool {
        let span = self.layout.span();
        let end = span.end.checked_mul(self.dtype.size());
        span.start <= span.end && end.is_some_and(|end| end <= self.buffer.bytes())
    }
}
