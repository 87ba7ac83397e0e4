//! Keeps the kernels of a launch that is replayed, so that it need not be lowered again.
//!
//! A plan's intermediates come back to the same few addresses, and then so do its kernels' arguments.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use unipool_ir::Result;
use unipool_runtime::{Launch, Memo, Memory, Scratch, Verdict};

use crate::graph::Run;
use crate::launcher::Launcher;
use crate::memory::address;

/// A loop that evaluates one step ahead takes turns between two sets of buffers.
const KEPT: usize = 2;

#[derive(Default)]
struct Recording {
    /// All that the kernels depend on and that a memo leaves open. Empty if there are none.
    key: Vec<u64>,
    kernels: Run,
}

/// The newest first.
#[derive(Default)]
struct Recordings([Recording; KEPT]);

/// Notes whether a launch takes scratch memory, which its replays would not own.
struct Watched<'a> {
    scratch: &'a dyn Scratch,
    used: AtomicBool,
}

impl Scratch for Watched<'_> {
    fn allocate(&self, bytes: usize) -> Result<&dyn Memory> {
        self.used.store(true, Relaxed);
        self.scratch.allocate(bytes)
    }
}

/// Starts the kernels that `memo` has for these operands, or else those of `lower`, and keeps them.
pub(crate) fn launch(
    on: Launcher,
    launch: Launch,
    memo: &Memo,
    lower: impl FnOnce(Launcher) -> Result<Option<Verdict>>,
) -> Result<Option<Verdict>> {
    let key = || launch.inputs.iter().chain(launch.outputs).map(address).chain([launch.settled]);
    let mut memo = memo.lock();
    let Some(Recordings(recordings)) =
        memo.get_or_insert_with(|| Box::<Recordings>::default()).downcast_mut()
    else {
        return lower(on);
    };
    if let Some(known) = recordings.iter().find(|known| known.key.iter().copied().eq(key())) {
        let mut sequence = on.sequence.borrow_mut();
        // SAFETY: these are the kernels that lowering would give, and they name only the operands' memory.
        let push = |(function, grid, words)| unsafe { sequence.push(function, grid, words) };
        return known.kernels.kernels().try_for_each(push).map(|()| None);
    }
    recordings.rotate_right(1);
    let newest = &mut recordings[0];
    newest.key.clear();
    newest.kernels.clear();
    on.sequence.borrow_mut().copy = Some(std::mem::take(&mut newest.kernels));
    let scratch = Watched { scratch: on.scratch, used: AtomicBool::new(false) };
    let outcome = lower(Launcher { scratch: &scratch, ..on });
    if let Some(kernels) = on.sequence.borrow_mut().copy.take() {
        newest.kernels = kernels;
        if matches!(outcome, Ok(None)) && !scratch.used.into_inner() {
            newest.key.extend(key());
        }
    }
    outcome
}
