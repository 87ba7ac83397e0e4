//! Runs the runtime's streams and the CPU's thread pool under loom, which tries their interleavings and the
//! reorderings that the memory model allows, and fails on a data race or a deadlock.
//!
//! Their source files are compiled here as they are, around a `sync` module that is loom's.

// This is the runtime's `lib.rs`, of which the models use only a part.
#![allow(dead_code, unused_imports)]

#[path = "../../../runtime/src/backend.rs"]
mod backend;
#[path = "../../../runtime/src/counters.rs"]
mod counters;
#[path = "../../../runtime/src/fork.rs"]
mod fork;
#[path = "../../../runtime/src/gpu.rs"]
mod gpu;
#[path = "../../../runtime/src/memory/mod.rs"]
mod memory;
#[path = "../../../runtime/src/prefetch.rs"]
mod prefetch;
#[path = "../../../runtime/src/profile.rs"]
mod profile;
#[path = "../../../runtime/src/stream/mod.rs"]
mod stream;

use self::backend::*;
use self::counters::*;
use self::fork::*;
use self::gpu::*;
use self::memory::access::*;
use self::memory::buffer::*;
use self::memory::capacity::*;
use self::memory::pool;
use self::prefetch::*;
use self::stream::Stream;
use self::stream::batch::*;
use self::stream::command::*;
use self::stream::exchange::*;
use self::stream::timeline::*;
use self::stream::wiring::*;

mod loops;
mod streams;
mod sync;
mod system;
