//! The CPU's thread pool.

use loom::cell::UnsafeCell;
use loom::sync::Notify;
use unipool_ir::error;

use self::pool::Pool;
use crate::system::System;

#[path = "../../../cpu/src/threads/pool.rs"]
mod pool;

mod sync {
    pub(super) use crate::sync::*;

    pub(super) fn spawn(name: String, work: impl FnOnce() + Send + 'static) -> bool {
        crate::sync::spawn(name, work).is_some()
    }
}

fn pool(threads: usize) -> &'static Pool {
    Box::leak(Box::new(Pool::new(threads)))
}

/// Memory that only the pool orders the use of.
#[derive(Default)]
struct Plain(UnsafeCell<usize>);

// SAFETY: loom fails the model before two accesses can race.
unsafe impl Sync for Plain {}

impl Plain {
    fn get(&self) -> usize {
        // SAFETY: loom checks the access.
        self.0.with(|value| unsafe { *value })
    }

    fn add(&self, more: usize) {
        // SAFETY: loom checks the access.
        self.0.with_mut(|value| unsafe { *value += more });
    }
}

/// Each task runs once, and no thread is inside the loop when its caller goes on.
fn count_once(pool: &'static Pool, team: usize) {
    let (frame, hits) = (Plain::default(), [(); 3].map(|()| Plain::default()));
    frame.add(1);
    let counted = pool.share(hits.len(), team, &|tasks| {
        tasks.for_each(|task| hits[task].add(1));
        assert_eq!(frame.get(), 1);
        Ok(())
    });
    frame.add(1);
    assert!(counted.is_ok() && hits.iter().all(|hits| hits.get() == 1));
}

#[test]
fn one_loop_after_another() {
    System { threads: 1, impatient: false, preemptions: 2 }.check(|| {
        let pool = pool(2);
        (0..2).for_each(|_| count_once(pool, 2));
    });
}

#[test]
fn a_team_of_three() {
    System { threads: 2, impatient: false, preemptions: 2 }.check(|| count_once(pool(3), 3));
}

#[test]
fn two_callers_share_a_worker() {
    System { threads: 1, impatient: false, preemptions: 1 }.check(|| {
        let pool = pool(2);
        let other = loom::thread::spawn(move || count_once(pool, 2));
        count_once(pool, 2);
        other.join().unwrap();
    });
}

/// The caller's task waits for the worker's, which fails.
#[test]
fn a_worker_that_falls_asleep_is_woken_and_heard() {
    System { threads: 1, impatient: false, preemptions: 2 }.check(|| {
        let pool = pool(2);
        count_once(pool, 2);
        let arrival = Notify::new();
        let outcome = pool.share(2, 2, &|tasks| match tasks.next() {
            Some(0) => {
                arrival.wait();
                tasks.next().map_or(Ok(()), |_| Err(error!(Index, "late")))
            }
            Some(_) => {
                arrival.notify();
                Err(error!(Index, "late"))
            }
            None => Ok(()),
        });
        assert_eq!(outcome.unwrap_err().to_string(), "late");
    });
}
