//! What the CUDA and WGSL back ends of unipool share.
//!
//! This crate is an implementation detail of `unipool` and makes no promise of stability.
#![forbid(unsafe_code)]

mod cache;

pub use cache::{DiskCache, KernelCache, cache_dir};
