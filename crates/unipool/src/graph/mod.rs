//! The lazy graph: its nodes, the traces that transforms leave on them, and the one way to walk it.

pub(crate) mod aliasing;
mod choice;
mod composition;
mod control;
mod custom;
mod function;
mod idiom;
mod node;
mod order;
mod shortcut;
mod support;
mod tape;
mod template;
mod trace;

use std::sync::MutexGuard;

pub(crate) use composition::{Composition, Results};
pub(crate) use control::{Body, Control, Kind};
pub use custom::{CustomRules, Mapped};
pub(crate) use function::{Function, Memo};
pub(crate) use idiom::Idiom;
pub(crate) use node::{Node, Op, Source};
pub(crate) use order::InOrder;
pub(crate) use shortcut::{Norm, Rotation, Shortcut};
pub(crate) use support::has_kernel;
pub(crate) use tape::{Step, Tape};
pub(crate) use template::Template;
pub use trace::{Kept, keep_while_traced, kept_by_trace};
pub(crate) use trace::{Trace, TraceScope};
use unipool_ir::{Result, ensure};

/// The most rounds of an operation that records nodes for each. A broadcast array can be long at no cost, and
/// running out of memory for nodes would abort the process.
const MAX_ROUNDS: usize = 1 << 18;

/// Refuses an operation that would record nodes for each of too many `what`.
pub(crate) fn check_rounds(op: &str, rounds: usize, what: &str) -> Result<()> {
    ensure!(rounds <= MAX_ROUNDS, "[{op}] {rounds} {what} are too many: the limit is {MAX_ROUNDS}.");
    Ok(())
}

/// Proof that no other thread is walking or scheduling a graph. Building nodes needs no lock.
pub(crate) struct GraphLock(#[expect(dead_code, reason = "held for its drop")] MutexGuard<'static, ()>);

pub(crate) fn lock() -> GraphLock {
    GraphLock(unipool_runtime::Batch::turn())
}
