//! The scratch memory of one launch.

use std::sync::Arc;

use parking_lot::Mutex;
use unipool_ir::Result;

use crate::memory::block::{Block, Kind};
use crate::{Event, Memory, Scratch, pool};

pub(super) struct Loans {
    /// The job, if it runs on the GPU.
    gpu_job: Option<Event>,
    blocks: Mutex<Vec<Arc<Block>>>,
}

impl Loans {
    pub(super) fn new(gpu_job: Option<Event>) -> Self {
        Self { gpu_job, blocks: Mutex::default() }
    }
}

impl Scratch for Loans {
    fn allocate(&self, bytes: usize) -> Result<&dyn Memory> {
        let block = match self.gpu_job {
            Some(job) => {
                let block = pool::allocate_in_launch(bytes, job.stream)?;
                block.mark_used(job);
                block
            }
            None => pool::allocate(Kind::Host, bytes, None)?,
        };
        let memory: *const dyn Memory = block.memory();
        self.blocks.lock().push(block);
        // SAFETY: the memory is boxed, and its block stays in `self.blocks` for as long as `self` lives.
        Ok(unsafe { &*memory })
    }
}
