//! Which copies of a buffer exist, and the storage modes' rules for making and dropping them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use unipool_ir::{Error, Result, StorageMode};

use super::block::{Block, Kind};
use super::buffer::Storage;
use super::health::{Health, Pending};
use super::pool::{self, Side};
use crate::{Backend, CopyCause, Event, Visibility, count_copy, gpu};

#[derive(Default)]
pub(crate) struct Contents {
    /// The copy that the CPU can address. The GPU may be able to as well.
    pub(crate) host: Option<Arc<Block>>,
    /// The copy that only the GPU can address.
    pub(crate) device: Option<Arc<Block>>,
    /// The job that last wrote the bytes on the GPU, or uploaded them.
    pub(crate) gpu_write: Option<Event>,
    /// The host copy exists only to be uploaded, unless the CPU reads it first.
    pub(crate) staged: bool,
    /// Outside code can write the only copy, so a second would go stale.
    pub(crate) aliases: usize,
    /// Adopted memory that must not be written.
    pub(crate) read_only: bool,
    /// See [`Buffer::constant`](crate::Buffer::constant).
    pub(crate) constant: bool,
    pub(crate) health: Health,
    last_use: u64,
}

impl Contents {
    pub(crate) fn on_host(block: Arc<Block>) -> Self {
        Self { host: Some(block), ..Self::default() }
    }

    pub(crate) fn involves_gpu(&self) -> bool {
        self.host.iter().chain(&self.device).any(|block| block.involves_gpu())
    }

    fn touch(&mut self) {
        static CLOCK: AtomicU64 = AtomicU64::new(0);
        if self.host.is_some() && self.device.is_some() {
            self.last_use = CLOCK.fetch_add(1, Relaxed);
        }
    }
}

/// Where the bytes come from that the CPU writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// A kernel of its own.
    Computed,
    /// A file or another library, as weights do.
    Loaded,
}

/// A block for bytes that the CPU writes.
pub(crate) fn allocate_on_host(mode: StorageMode, bytes: usize, origin: Origin) -> Result<Arc<Block>> {
    let reader = gpu().filter(|_| mode == StorageMode::Shared && !crate::has_lost_gpu());
    // Large blocks want huge pages, and an import costs little beside them.
    if reader.is_some() && bytes < 2 << 20 {
        return pool::allocate(Kind::Shared, bytes, None);
    }
    // But weights stay, and AMD's driver walks every imported page at each submission. The GPU may have less
    // memory than the system.
    let stays = origin == Origin::Loaded && reader.is_some_and(|gpu| gpu.info().unified);
    let shared = stays.then(|| pool::allocate(Kind::Shared, bytes, None).ok()).flatten();
    shared.map_or_else(|| pool::allocate(Kind::Host, bytes, None), Ok)
}

/// The kind of block for bytes that the GPU writes.
pub(crate) fn gpu_kind(mode: StorageMode) -> Kind {
    if mode == StorageMode::Shared { Kind::Shared } else { Kind::Private }
}

impl Storage {
    pub(crate) fn fail(&self, error: &Error) {
        let mut contents = self.contents.lock();
        (contents.host, contents.device) = (None, None);
        contents.health.fail(error);
    }

    /// Gives its blocks to the new `heir` in the place of a copy, if the other streams are through with them. It
    /// waits for that about as long as the copy would take, so that a stalled reader holds up nobody.
    pub(crate) fn hand_over(&self, heir: &Self, job: Event) -> bool {
        let bytes_per_nanosecond = if job.stream.is_gpu() { 256 } else { 4 };
        let deadline = Instant::now() + Duration::from_nanos(self.bytes as u64 / bytes_per_nanosecond);
        let is_free = (self.bytes, self.mode()) == (heir.bytes, heir.mode())
            && self.uses().iter().all(|last| last.stream == job.stream || last.is_done_by(deadline));
        if is_free {
            let contents = std::mem::take(&mut *self.contents.lock());
            *heir.contents.lock() = contents;
        }
        is_free
    }

    /// The bytes for the CPU to read. Their writer has been issued, and is waited for.
    pub(crate) fn read_on_host(self: &Arc<Self>) -> Result<Arc<Block>> {
        let mut contents = self.contents.lock();
        contents.gpu_write.map_or(Ok(()), Event::block_on_queued)?;
        contents.health.status()?;
        contents.staged = false;
        contents.touch();
        if let Some(block) = &contents.host {
            return Ok(block.clone());
        }
        let block = pool::allocate(Kind::Host, self.bytes, None)?;
        if let Some((device, gpu)) = contents.device.as_ref().zip(gpu()) {
            crate::ensure_gpu_not_lost()?;
            // SAFETY: the block is new, so nothing else refers to it, and has room for the bytes.
            let bytes = unsafe { std::slice::from_raw_parts_mut(block.host_address().as_ptr(), self.bytes) };
            count_copy(CopyCause::Download, self.bytes, || gpu.download(device.memory(), bytes))?;
            if self.mode() != StorageMode::Private && contents.aliases == 0 {
                contents.host = Some(block.clone());
                self.note_mirrored(&mut contents);
            }
        }
        Ok(block)
    }

    /// The only copy from now on, for the CPU to write, in part if some was written before.
    pub(crate) fn write_on_host(self: &Arc<Self>, origin: Origin) -> Result<Arc<Block>> {
        let mut contents = self.contents.lock();
        let block = if contents.host.is_none() && contents.device.is_none() {
            contents.health.status()?;
            allocate_on_host(self.mode(), self.bytes, origin)?
        } else {
            drop(contents);
            let block = self.read_on_host()?;
            block.settle()?;
            contents = self.contents.lock();
            block
        };
        (contents.host, contents.device, contents.gpu_write) = (Some(block.clone()), None, None);
        Ok(block)
    }

    /// The bytes for the GPU job `job` to read, any verdict that is out on them, and whether their writer is
    /// known to have ended.
    pub(crate) fn read_on_gpu(
        self: &Arc<Self>,
        gpu: &dyn Backend,
        job: Event,
    ) -> Result<(Arc<Block>, Pending, bool)> {
        let mut contents = self.contents.lock();
        let block = self.bring_to_gpu(&mut contents, gpu, job)?;
        block.mark_used(job);
        let settled = contents.aliases == 0 && contents.gpu_write.is_none_or(Event::is_done);
        Ok((block, contents.health.pending.clone(), settled))
    }

    /// The only copy from now on, for the GPU job `job` to write, in part if some was written before.
    pub(crate) fn write_on_gpu(self: &Arc<Self>, gpu: &dyn Backend, job: Event) -> Result<Arc<Block>> {
        let mut contents = self.contents.lock();
        let block = if contents.host.is_none() && contents.device.is_none() {
            contents.health.status()?;
            pool::allocate(gpu_kind(self.mode()), self.bytes, Some(job.stream))?
        } else {
            self.bring_to_gpu(&mut contents, gpu, job)?
        };
        block.mark_used(job);
        let copy = Some(block.clone());
        (contents.host, contents.device) =
            if block.kind == Kind::Private { (None, copy) } else { (copy, None) };
        contents.gpu_write = Some(job);
        Ok(block)
    }

    fn bring_to_gpu(
        self: &Arc<Self>,
        contents: &mut Contents,
        gpu: &dyn Backend,
        job: Event,
    ) -> Result<Arc<Block>> {
        contents
            .gpu_write
            .filter(|write| write.stream != job.stream)
            .map_or(Ok(()), Event::block_on_queued)?;
        contents.health.status()?;
        contents.touch();
        if let Some(block) = &contents.device {
            return Ok(block.clone());
        }
        let host = contents.host.clone().expect("a buffer is written before it is read");
        let in_place =
            host.kind == Kind::Shared || self.mode() == StorageMode::Shared || contents.aliases > 0;
        if in_place && host.gpu_memory(gpu).is_some() {
            return Ok(host);
        }
        // SAFETY: the block holds that many bytes, and their writer has finished.
        let bytes = unsafe { std::slice::from_raw_parts(host.host_address().as_ptr(), self.bytes) };
        if contents.constant {
            let block =
                Block::uncounted(gpu.allocate(self.bytes, Visibility::Private)?, Kind::Private, self.bytes);
            job.stream.queue().upload(bytes, block.memory())?;
            contents.gpu_write = Some(job);
            return Ok(contents.device.insert(block).clone());
        }
        let block = pool::allocate(Kind::Private, self.bytes, Some(job.stream))?;
        block.mark_used(job);
        count_copy(CopyCause::Upload, self.bytes, || job.stream.queue().upload(bytes, block.memory()))?;
        if contents.aliases == 0 {
            (contents.device, contents.gpu_write) = (Some(block.clone()), Some(job));
            if contents.staged || self.mode() == StorageMode::Private {
                contents.host = None;
            } else {
                self.note_mirrored(contents);
            }
        }
        Ok(block)
    }

    fn note_mirrored(self: &Arc<Self>, contents: &mut Contents) {
        contents.touch();
        let mut mirrored = MIRRORED.lock();
        if mirrored.len() == mirrored.capacity() {
            mirrored.retain(|storage| storage.strong_count() > 0);
            mirrored.sort_unstable_by_key(|storage| storage.as_ptr());
            mirrored.dedup_by_key(|storage| storage.as_ptr());
            let room = mirrored.len();
            mirrored.reserve(room);
        }
        mirrored.push(Arc::downgrade(self));
    }
}

/// The buffers that have had two copies.
static MIRRORED: Mutex<Vec<Weak<Storage>>> = Mutex::new(Vec::new());

/// Frees about `bytes` on one side by dropping second copies, least recently used first.
pub(crate) fn drop_mirrors(side: Side, mut bytes: usize) {
    let storages: Vec<_> = MIRRORED.lock().iter().filter_map(Weak::upgrade).collect();
    // A buffer that is locked is in use, perhaps by the caller.
    let mut mirrored: Vec<_> = storages.iter().filter_map(|storage| storage.contents.try_lock()).collect();
    mirrored.retain(|contents| contents.host.is_some() && contents.device.is_some());
    mirrored.sort_unstable_by_key(|contents| contents.last_use);
    for contents in &mut mirrored {
        if bytes == 0 {
            break;
        }
        let copy = if side == Side::of(Kind::Private) { &mut contents.device } else { &mut contents.host };
        bytes = bytes.saturating_sub(copy.take().map_or(0, |block| block.capacity));
    }
}
