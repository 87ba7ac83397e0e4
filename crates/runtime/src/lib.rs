//! The memory pool, streams and back-end interface of unipool.
//!
//! A [`Buffer`] is the bytes of an array, wherever they are. A [`Batch`] puts jobs on [`Stream`]s.
//! Most are the [`Command`]s of a plan with their [`Wiring`]. When a command's turn comes it waits for its
//! inputs' [`Event`]s, brings their bytes within reach of its processor, takes its outputs from the [`pool`]
//! and calls the [`Backend`].
//!
//! This crate is an implementation detail of `unipool` and makes no promise of stability.

mod backend;
mod counters;
mod fork;
mod gpu;
mod memory;
mod prefetch;
pub mod profile;
mod stream;
mod sync;

pub use backend::{
    Backend, Fence, Foreign, GpuInfo, HostKernels, Launch, Limits, Memo, Memory, Operand, Queue, Scratch,
    Upcoming, Verdict, Visibility,
};
pub use counters::{CopyCause, Stats, count_compilation, count_copy, count_plan, reset_stats, stats};
pub use fork::{
    ensure_gpu_not_lost, ensure_not_forked, fork_generation, has_lost_gpu, is_forked, set_uses_gpu,
};
pub use gpu::{default_storage_mode, gpu, install_gpu, set_default_storage_mode};
pub use memory::access::{Export, ForeignMemory, HostBytes};
pub use memory::buffer::{Buffer, Donation, Residence, Tensor};
pub use memory::capacity::{host_ceiling, host_memory_size};
pub use memory::host::map_file;
pub use memory::pool;
pub use prefetch::{prefetch, prefetch_shared};
pub use stream::Stream;
pub use stream::batch::Batch;
pub use stream::command::{Command, Views};
pub use stream::exchange::{Exchange, Transit, give_way};
pub use stream::timeline::{Event, call_wait_hook, poll_wait_hook, set_wait_hook};
pub use stream::wiring::Wiring;
