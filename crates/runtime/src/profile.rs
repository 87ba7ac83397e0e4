//! Records when kernels, waits and copies happen.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::Stream;

/// What a span of time was spent on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// Running a kernel.
    Kernel,
    /// Waiting for another stream.
    Wait,
    /// Copying between memories.
    Copy,
}

/// One span of time.
#[derive(Clone, Debug)]
pub struct Record {
    /// What it was spent on.
    pub activity: Activity,
    /// The kernel, the awaited stream or the cause of the copy.
    pub name: String,
    /// The stream, or `None` for a thread of the program.
    pub stream: Option<&'static Stream>,
    /// When it began.
    pub start: Instant,
    /// How long it took.
    pub duration: Duration,
    /// The bytes read and written.
    pub bytes: usize,
}

static RECORDING: AtomicBool = AtomicBool::new(false);
static RECORDS: Mutex<Vec<Record>> = Mutex::new(Vec::new());

thread_local! {
    /// The stream whose job this thread is running.
    pub(crate) static STREAM: Cell<Option<&'static Stream>> = const { Cell::new(None) };
}

/// Starts recording; false if that had begun already. Meanwhile each GPU kernel is waited for.
pub fn start() -> bool {
    let mut records = RECORDS.lock();
    let started = !RECORDING.swap(true, Relaxed);
    if started {
        records.clear();
    }
    started
}

/// Stops recording.
pub fn stop() -> Vec<Record> {
    RECORDING.store(false, Relaxed);
    std::mem::take(&mut RECORDS.lock())
}

/// Whether a recording is under way.
pub fn is_recording() -> bool {
    RECORDING.load(Relaxed)
}

/// Records the time until it is dropped.
pub(crate) struct Span(Record);

pub(crate) fn span(activity: Activity, bytes: usize, name: impl FnOnce() -> String) -> Option<Span> {
    is_recording().then(|| {
        let (name, stream) = (name(), STREAM.get());
        Span(Record { activity, name, stream, start: Instant::now(), duration: Duration::ZERO, bytes })
    })
}

impl Drop for Span {
    fn drop(&mut self) {
        self.0.duration = self.0.start.elapsed();
        RECORDS.lock().push(self.0.clone());
    }
}
