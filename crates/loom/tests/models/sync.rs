//! What `sync.rs` gives the runtime and the thread pool, made of loom's types.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering;
use std::time::Duration;

pub(crate) use loom::sync::Mutex as Bed;
pub(crate) use loom::sync::atomic::AtomicPtr;

pub(crate) use crate::system::{Thread, current, park, park_for, spawn};

/// Loom takes `SeqCst` for `AcqRel` except in fences, so one follows each such write.
macro_rules! atomics {
    ($($name:ident: $type:ty),*) => {$(
        #[derive(Default)]
        pub(crate) struct $name(loom::sync::atomic::$name);

        impl $name {
            pub(crate) fn new(value: $type) -> Self {
                Self(loom::sync::atomic::$name::new(value))
            }

            pub(crate) fn store(&self, value: $type, order: Ordering) {
                self.0.store(value, order);
                fence_if_sequential(order);
            }

            pub(crate) fn swap(&self, value: $type, order: Ordering) -> $type {
                let old = self.0.swap(value, order);
                fence_if_sequential(order);
                old
            }
        }

        impl Deref for $name {
            type Target = loom::sync::atomic::$name;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }
    )*};
}

atomics!(AtomicBool: bool, AtomicU64: u64, AtomicUsize: usize);

fn fence_if_sequential(order: Ordering) {
    if order == Ordering::SeqCst {
        loom::sync::atomic::fence(order);
    }
}

/// With the interface of `parking_lot`.
#[derive(Default)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

pub(crate) struct MutexGuard<'a, T> {
    mutex: &'a Mutex<T>,
    guard: Option<loom::sync::MutexGuard<'a, T>>,
}

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard { mutex: self, guard: self.0.lock().ok() }
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok().map(|guard| MutexGuard { mutex: self, guard: Some(guard) })
    }
}

impl<T> MutexGuard<'_, T> {
    pub(crate) fn unlocked<R>(this: &mut Self, work: impl FnOnce() -> R) -> R {
        this.guard = None;
        let result = work();
        *this = this.mutex.lock();
        result
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.guard.as_ref().expect("it is locked")
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.guard.as_mut().expect("it is locked")
    }
}

/// Its waits never time out, so a lost wake-up is a deadlock rather than a delay.
#[derive(Default)]
pub(crate) struct Condvar(loom::sync::Condvar);

type InBed<'a> = loom::sync::MutexGuard<'a, ()>;

impl Condvar {
    pub(crate) fn wait_timeout<'a>(&self, bed: InBed<'a>, limit: Duration) -> InBed<'a> {
        if limit.is_zero() { bed } else { self.0.wait(bed).expect("nothing panics in bed") }
    }

    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }
}

/// A clock that stands still, since each run of a model must repeat exactly.
pub(crate) struct Instant;

impl Instant {
    pub(crate) fn now() -> Self {
        Self
    }

    pub(crate) fn elapsed(&self) -> Duration {
        Duration::ZERO
    }
}

/// Busy waiting that gives up at once.
#[derive(Default)]
pub(crate) struct Backoff;

impl Backoff {
    pub(crate) fn pause(&mut self, _limit: Duration) -> bool {
        false
    }
}

pub(crate) fn sleep(_time: Duration) {
    loom::thread::yield_now();
}
