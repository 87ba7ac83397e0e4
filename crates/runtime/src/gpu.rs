//! The process's one GPU, and the storage mode that follows from it.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use unipool_ir::StorageMode;

use crate::Backend;

static GPU: OnceLock<Arc<dyn Backend>> = OnceLock::new();
/// The mode that was set, as a number; beyond the modes if none was.
static CHOSEN_MODE: AtomicU8 = AtomicU8::new(u8::MAX);

/// Makes `backend` the process's GPU, unless it has one, and returns that GPU.
pub fn install_gpu(backend: Arc<dyn Backend>) -> &'static dyn Backend {
    crate::set_uses_gpu(true);
    &**GPU.get_or_init(|| backend)
}

/// The GPU, if one has been opened.
pub fn gpu() -> Option<&'static dyn Backend> {
    GPU.get().map(|backend| &**backend)
}

/// The mode of new buffers: the one that was set, else managed beside a discrete GPU, else shared.
pub fn default_storage_mode() -> StorageMode {
    chosen_mode().unwrap_or_else(natural_mode)
}

/// Sets the mode of new buffers; `None` leaves it to the hardware.
pub fn set_default_storage_mode(mode: Option<StorageMode>) {
    CHOSEN_MODE.store(mode.map_or(u8::MAX, |mode| mode as u8), Relaxed);
}

#[inline]
pub(crate) fn chosen_mode() -> Option<StorageMode> {
    let modes = [StorageMode::Shared, StorageMode::Managed, StorageMode::Private];
    modes.into_iter().find(|&mode| mode as u8 == CHOSEN_MODE.load(Relaxed))
}

pub(crate) fn natural_mode() -> StorageMode {
    if gpu().is_some_and(|gpu| !gpu.info().unified) { StorageMode::Managed } else { StorageMode::Shared }
}
