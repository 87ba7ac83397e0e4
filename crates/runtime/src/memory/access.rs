//! How bytes get into buffers and out of them from outside the streams.

use std::any::Any;
use std::ops::{Deref, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use unipool_ir::{Result, StorageMode, ensure, error};

use super::block::{Allocation, Block, Kind};
use super::host::HostMemory;
use super::residency::{Contents, Origin, allocate_on_host};
use crate::sync::MutexGuard;
use crate::{Buffer, Foreign, default_storage_mode, gpu};

/// Memory of another library that arrays can use in place.
#[derive(Clone)]
pub struct ForeignMemory {
    start: Foreign,
    bytes: usize,
    writable: bool,
    owner: Arc<dyn Any + Send + Sync>,
}

// SAFETY: the address is valid on any thread for as long as the owner lives, which is `Send + Sync`.
unsafe impl Send for ForeignMemory {}
// SAFETY: as above.
unsafe impl Sync for ForeignMemory {}

impl ForeignMemory {
    /// Host memory. `owner` is dropped, on any thread, once no array or kernel uses it.
    ///
    /// # Safety
    /// The bytes must stay readable (and writable, if that is claimed) while `owner` lives, and must
    /// not be written while an evaluation reads them.
    pub unsafe fn host(
        start: NonNull<u8>,
        bytes: usize,
        writable: bool,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self { start: Foreign::Host(start), bytes, writable, owner }
    }

    /// Memory on the process's CUDA device.
    ///
    /// # Safety
    /// As for [`ForeignMemory::host`]; also, the work that writes it must have finished.
    pub unsafe fn cuda(address: u64, bytes: usize, owner: Arc<dyn Any + Send + Sync>) -> Self {
        Self { start: Foreign::Cuda(address), bytes, writable: true, owner }
    }

    /// Its address, as a number.
    pub fn address(&self) -> u64 {
        match self.start {
            Foreign::Host(start) => start.addr().get() as u64,
            Foreign::Cuda(address) => address,
        }
    }

    /// Whether it is on the CUDA device.
    pub fn is_cuda(&self) -> bool {
        matches!(self.start, Foreign::Cuda(_))
    }

    /// A part of it, or `None` if `range` reaches beyond it.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        (range.start <= range.end && range.end <= self.bytes).then(|| {
            let start = match self.start {
                // SAFETY: the offset lies within the memory.
                Foreign::Host(start) => Foreign::Host(unsafe { start.add(range.start) }),
                Foreign::Cuda(address) => Foreign::Cuda(address + range.start as u64),
            };
            Self { start, bytes: range.len(), ..self.clone() }
        })
    }
}

impl Buffer {
    /// A buffer in host memory, written here and now by `fill`.
    pub fn filled(bytes: usize, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<Self> {
        let block = allocate_on_host(default_storage_mode(), bytes, Origin::Loaded)?;
        // SAFETY: the block is new, so nothing else refers to it, and has room for the bytes.
        fill(unsafe { std::slice::from_raw_parts_mut(block.host_address().as_ptr(), bytes) })?;
        Ok(Self::with_contents(bytes, None, false, Contents::on_host(block)))
    }

    /// A buffer over foreign memory. With `volatile`, others may write it between evaluations, so
    /// it is never mirrored.
    pub fn adopt(memory: ForeignMemory, volatile: bool) -> Result<Self> {
        let ForeignMemory { start, bytes, writable, owner } = memory;
        let mut contents = Contents::default();
        (contents.aliases, contents.read_only) = (usize::from(volatile), !writable);
        let block = |memory, kind| Some(Block::new(Allocation::new(memory, kind, bytes, Some(owner))));
        let mode = match start {
            Foreign::Host(address) => {
                contents.host = block(Box::new(HostMemory::borrowed(address)), Kind::Host);
                if volatile { StorageMode::Shared } else { default_storage_mode() }
            }
            Foreign::Cuda(_) => {
                let gpu =
                    gpu().ok_or_else(|| error!(Value, "[from_dlpack] CUDA memory needs an open GPU."))?;
                // SAFETY: the block keeps the owner for longer than the import.
                contents.device = block(unsafe { gpu.import(start, bytes) }?, Kind::Private);
                StorageMode::Private
            }
        };
        // The host copy is not the pool's to drop, which private storage would do.
        let mode =
            if mode == StorageMode::Private && contents.host.is_some() { StorageMode::Managed } else { mode };
        Ok(Self::with_contents(bytes, Some(mode), true, contents))
    }

    /// A buffer over bytes that are part of the program. Like its kernels, they count neither as memory in use
    /// nor, when they go to the GPU, as a copy.
    pub fn constant(bytes: &'static [u8]) -> Self {
        let memory = Box::new(HostMemory::borrowed(NonNull::from(bytes).cast()));
        let mut contents = Contents::on_host(Block::uncounted(memory, Kind::Host, bytes.len()));
        (contents.read_only, contents.constant) = (true, true);
        Self::with_contents(bytes.len(), Some(StorageMode::Managed), true, contents)
    }

    /// Waits for its bytes, and lends them to the CPU.
    pub fn read(&self) -> Result<HostBytes> {
        self.wait()?;
        let block = self.0.read_on_host()?;
        self.0.schedule.lock().residence.host = true;
        Ok(HostBytes { block, buffer: self.clone() })
    }

    /// Waits for its bytes, and lets outside code use them in host memory. Where they cannot be there
    /// (private storage), it gets a copy. No work that was queued before will see what it writes.
    pub fn export_to_host(&self) -> Result<Export> {
        let HostBytes { block, buffer } = self.read()?;
        let is_own =
            |contents: &Contents| contents.host.as_ref().is_some_and(|host| Arc::ptr_eq(host, &block));
        let mut contents = self.0.contents.lock();
        if is_own(&contents) && !contents.read_only {
            MutexGuard::unlocked(&mut contents, || self.wait_for_readers())?;
        }
        let in_place = is_own(&contents);
        let writable = !(in_place && contents.read_only);
        if in_place && writable {
            contents.aliases += 1;
            contents.device = None;
        }
        let address = block.host_address().as_ptr().expose_provenance() as u64;
        Ok(Export { address, in_place, writable, _block: block, buffer })
    }

    /// Lets outside code use the bytes on the CUDA device, where a finished job has just read them.
    pub fn export_to_cuda(&self) -> Result<Export> {
        self.wait_for_readers()?;
        let mut contents = self.0.contents.lock();
        contents.health.status()?;
        ensure!(!contents.read_only, "[dlpack] Read-only memory cannot be shared with CUDA.");
        let block = contents.device.as_ref().or(contents.host.as_ref()).cloned();
        let address =
            block.as_ref().zip(gpu()).and_then(|(block, gpu)| block.gpu_memory(gpu)?.cuda_address());
        let (block, address) =
            block.zip(address).ok_or_else(|| error!(Value, "[dlpack] This array is not in CUDA's reach."))?;
        contents.aliases += 1;
        if block.kind == Kind::Private {
            contents.host = None;
        }
        Ok(Export { address, in_place: true, writable: true, _block: block, buffer: self.clone() })
    }
}

/// A buffer's bytes in host memory.
pub struct HostBytes {
    block: Arc<Block>,
    buffer: Buffer,
}

impl Deref for HostBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the block holds that many written bytes, and no job updates a buffer with an owner.
        unsafe { std::slice::from_raw_parts(self.block.host_address().as_ptr(), self.buffer.bytes()) }
    }
}

/// A buffer's bytes, lent to outside code until this is dropped.
pub struct Export {
    /// The address of the first byte.
    pub address: u64,
    /// Whether they are the array's own bytes rather than a copy.
    pub in_place: bool,
    /// Whether they may be written.
    pub writable: bool,
    _block: Arc<Block>,
    buffer: Buffer,
}

impl Drop for Export {
    fn drop(&mut self) {
        if self.in_place && self.writable {
            self.buffer.0.contents.lock().aliases -= 1;
        }
    }
}
