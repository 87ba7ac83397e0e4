//! What a kernel works out before it runs, kept for the replays of its launch.

use std::any::Any;

use unipool_runtime::Memo;

/// Calls `run` with what `memo` holds, which `prepare` makes the first time.
pub(crate) fn memoized<T: Any + Send, R>(
    memo: Option<&Memo>,
    prepare: impl FnOnce() -> T,
    run: impl FnOnce(&T) -> R,
) -> R {
    // Preparing again is quicker than waiting for another stream that replays the same launch.
    let Some(mut slot) = memo.and_then(Memo::try_lock) else { return run(&prepare()) };
    if let Some(known) = slot.as_ref().and_then(|known| known.downcast_ref()) {
        return run(known);
    }
    let prepared = Box::new(prepare());
    let result = run(&prepared);
    *slot = Some(prepared);
    result
}
