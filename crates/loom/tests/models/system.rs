//! The threads of a model: how many can be had, how they sleep, and how they end.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use loom::sync::{Condvar, Mutex};
use loom::thread::JoinHandle;

#[derive(Clone, Copy)]
pub(crate) struct System {
    /// How many threads can be started.
    pub(crate) threads: usize,
    /// Whether a stream's idle thread ends at once, rather than never.
    pub(crate) impatient: bool,
    /// The most times that a thread which could go on is stopped. `LOOM_MAX_PREEMPTIONS` overrides it.
    pub(crate) preemptions: usize,
}

struct Run {
    system: System,
    started: Vec<(Thread, JoinHandle<()>)>,
}

// Loom's threads are coroutines on one real thread, so they all see this.
thread_local! {
    static RUN: RefCell<Option<Run>> = const { RefCell::new(None) };
}

loom::thread_local! {
    static CURRENT: RefCell<Option<Thread>> = RefCell::new(None);
}

impl System {
    /// Runs `program` in every way that loom finds, and ends the threads that it leaves asleep.
    pub(crate) fn check(self, program: impl Fn() + Send + Sync + 'static) {
        // The code under test has process-wide state.
        static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound.get_or_insert(self.preemptions);
        builder.max_branches = 10_000;
        builder.check(move || {
            crate::stream::LACKS_THREADS.store(false, Relaxed);
            crate::Stream::registry().clear();
            RUN.set(Some(Run { system: self, started: Vec::new() }));
            program();
            while let Some((thread, handle)) = with_run(|run| run.started.pop()) {
                thread.wake(|state| state.is_dismissed = true);
                handle.join().expect("no thread panics");
            }
        });
    }
}

fn with_run<T>(visit: impl FnOnce(&mut Run) -> T) -> T {
    RUN.with_borrow_mut(|run| visit(run.as_mut().expect("a model is running")))
}

/// Loom's own `unpark` would also wake a thread that waits for a lock.
#[derive(Clone, Default)]
pub(crate) struct Thread(Arc<(Mutex<Sleep>, Condvar)>);

#[derive(Default)]
struct Sleep {
    has_token: bool,
    is_dismissed: bool,
}

/// What a thread unwinds with when its model is over.
struct Dismissal;

impl Thread {
    pub(crate) fn unpark(&self) {
        self.wake(|state| state.has_token = true);
    }

    fn wake(&self, change: impl FnOnce(&mut Sleep)) {
        change(&mut self.0.0.lock().unwrap());
        self.0.1.notify_one();
    }

    /// False if it was dismissed instead of unparked.
    fn sleep(&self) -> bool {
        let mut state = self.0.0.lock().unwrap();
        while !state.has_token && !state.is_dismissed {
            state = self.0.1.wait(state).unwrap();
        }
        std::mem::take(&mut state.has_token)
    }
}

pub(crate) fn spawn(_name: String, work: impl FnOnce() + Send + 'static) -> Option<Thread> {
    with_run(|run| run.system.threads.checked_sub(1).map(|left| run.system.threads = left))?;
    let thread = Thread::default();
    let own = thread.clone();
    let handle = loom::thread::Builder::new().stack_size(1 << 15).spawn(move || {
        CURRENT.with(|current| current.replace(Some(own)));
        match catch_unwind(AssertUnwindSafe(work)) {
            Err(panic) if !panic.is::<Dismissal>() => resume_unwind(panic),
            _ => {}
        }
    });
    let started = (thread.clone(), handle.ok()?);
    with_run(|run| run.started.push(started));
    Some(thread)
}

pub(crate) fn current() -> Thread {
    CURRENT.with(|current| current.borrow().clone()).expect("only workers ask")
}

pub(crate) fn park() {
    if !current().sleep() {
        resume_unwind(Box::new(Dismissal));
    }
}

pub(crate) fn park_for(_limit: Duration) -> bool {
    with_run(|run| run.system.impatient) || !current().sleep()
}
