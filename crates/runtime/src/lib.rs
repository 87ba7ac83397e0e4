//! The memory pool, streams and back-end interface of unipool.
//!
//! A [`Buffer`] is the bytes of an array, wherever they are. A [`Batch`] puts jobs on [`Stream`]s;
//! when a job's turn comes it waits for its inputs' [`Event`]s, brings their bytes within reach of
//! its processor, takes its outputs from the [`pool`] and calls the [`Backend`].
//!
//! This crate is an implementation detail of `unipool` and makes no promise of stability.

mod access;
mod backend;
mod batch;
mod block;
mod buffer;
mod counters;
mod exchange;
mod fork;
mod gpu;
mod host;
mod job;
pub mod pool;
pub mod profile;
mod residency;
mod stream;
mod timeline;

pub use access::{Export, ForeignMemory, HostBytes};
pub use backend::{
    Backend, Fence, Foreign, GpuInfo, HostKernels, Launch, Limits, Memory, Operand, Queue, Scratch, Verdict,
    Visibility,
};
pub use batch::Batch;
pub use buffer::{Buffer, Residence, Tensor};
pub use counters::{CopyCause, Stats, count_compilation, count_copy, reset_stats, stats};
pub use exchange::{Exchange, Transit, give_way};
pub use fork::{ensure_not_forked, is_forked};
pub use gpu::{default_storage_mode, gpu, install_gpu, set_default_storage_mode};
pub use host::{host_memory_size, map_file};
pub use stream::Stream;
pub use timeline::{Event, call_wait_hook, set_wait_hook};
