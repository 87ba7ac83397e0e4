//! Streams that come back for reuse.
//!
//! Nodes, plans and events refer to a stream without counting, so none is ever freed. A program that starts a thread
//! for each request reuses those of ended threads instead, with their plans and their GPU's resources.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use unipool_ir::Result;

use super::{Device, Stream, gpu, new_stream, next_index};

fn spares() -> MutexGuard<'static, Vec<Stream>> {
    static SPARES: Mutex<Vec<Stream>> = Mutex::new(Vec::new());
    SPARES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A stream that no other lease has while this one lives. It still works afterwards, but may be shared.
pub struct StreamLease(Stream);

impl StreamLease {
    /// An idle stream with a new index.
    pub fn new(device: Device) -> Result<Self> {
        if device == Device::Gpu {
            gpu::open()?;
        }
        let is_idle = |spare: &Stream| {
            spare.runtime_stream().is_none_or(|stream| stream.end().is_done_by(Instant::now()))
        };
        let spare = spares().extract_if(.., |spare| spare.device() == device && is_idle(spare)).next();
        let spare = spare.inspect(|spare| spare.0.index.store(next_index(), Relaxed));
        spare.map_or_else(|| new_stream(device), Ok).map(Self)
    }

    /// The stream.
    pub fn stream(&self) -> Stream {
        self.0
    }
}

impl Drop for StreamLease {
    fn drop(&mut self) {
        spares().push(self.0);
    }
}
