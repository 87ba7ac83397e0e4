//! The lazy graph: its nodes, the traces that transforms leave on them, and the one way to walk it.

mod node;
mod order;
mod tape;
mod template;
mod trace;

pub(crate) use node::{Node, Op, has_kernel};
pub(crate) use order::InOrder;
use parking_lot::{Mutex, MutexGuard};
pub(crate) use tape::{Step, Tape};
pub(crate) use template::Template;
pub(crate) use trace::{Trace, TraceScope};

/// Proof that no other thread is walking or scheduling a graph. Building nodes needs no lock.
pub(crate) struct GraphLock(
    #[expect(dead_code, reason = "held for its drop")] Option<MutexGuard<'static, ()>>,
);

pub(crate) fn lock() -> GraphLock {
    static GRAPH: Mutex<()> = Mutex::new(());
    // A fork schedules nothing, and the thread that held the lock did not come along.
    GraphLock((!unipool_runtime::is_forked()).then(|| GRAPH.lock()))
}
