//! Where bytes live. A buffer has up to two copies, each a block from the pool.

pub(crate) mod access;
pub(crate) mod block;
pub(crate) mod buffer;
pub(crate) mod capacity;
pub(crate) mod health;
pub(crate) mod host;
pub mod pool;
pub(crate) mod residency;
