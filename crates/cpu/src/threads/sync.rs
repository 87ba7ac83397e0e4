//! What the pool synchronises with. `crates/loom` puts a model checker in the place of this module.

use std::cell::Cell;
pub(super) use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::thread;
pub(super) use std::thread::{Thread, current, park, sleep};
use std::time::{Duration, Instant};

/// How long a wait keeps its core to itself: about the gap between two kernels of a plan. Yielding is a system
/// call, which takes microseconds in a sandbox, and a thread that is inside one arrives late for the next kernel.
const SPIN: Duration = Duration::from_micros(25);

/// A yield that takes this long has let another thread run.
const CROWDED: Duration = Duration::from_micros(100);

/// The waits that do not spin after one such yield.
const POLITE_WAITS: u32 = 256;

/// Starts a thread, and says whether the system had one to give.
pub(super) fn spawn(name: String, work: impl FnOnce() + Send + 'static) -> bool {
    thread::Builder::new().name(name).spawn(work).is_ok()
}

/// Busy waiting that soon offers the core to other threads, and at once if they have lately wanted it.
#[derive(Default)]
pub(super) struct Backoff {
    spins: u32,
    /// When the wait began, and for how long it may spin.
    began: Option<(Instant, Duration)>,
}

impl Backoff {
    /// Waits a moment; false once `limit` has passed.
    pub(super) fn pause(&mut self, limit: Duration) -> bool {
        thread_local! {
            static POLITE: Cell<u32> = const { Cell::new(0) };
        }
        self.spins = self.spins.wrapping_add(1);
        if !self.spins.is_multiple_of(64) {
            std::hint::spin_loop();
            return true;
        }
        let now = Instant::now();
        let (began, spin) = *self.began.get_or_insert_with(|| {
            let polite = POLITE.replace(POLITE.get().saturating_sub(1));
            (now, if polite > 0 { Duration::ZERO } else { SPIN })
        });
        if now - began < spin {
            return true;
        }
        thread::yield_now();
        if now.elapsed() > CROWDED {
            POLITE.set(POLITE_WAITS);
        }
        began.elapsed() < limit
    }
}
