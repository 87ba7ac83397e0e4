//! The memory pool, streams and back-end interface of unipool.
//!
//! This crate is an implementation detail of `unipool` and makes no promise of stability.

mod backend;

pub use backend::{
    Backend, Fence, Foreign, GpuInfo, HostKernels, Launch, Limits, Memory, Operand, Queue, Scratch, Verdict,
    Visibility,
};
