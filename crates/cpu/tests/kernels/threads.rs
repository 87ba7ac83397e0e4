//! The thread pool under several callers, nesting and failure.

use std::hint::black_box;
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use unipool_cpu::{copy_bytes, parallel_each, parallel_for};
use unipool_ir::error;

#[test]
fn many_callers_each_get_every_index_once() {
    std::thread::scope(|scope| {
        for _ in 0..12 {
            scope.spawn(|| {
                for count in 0..60 {
                    let hits: Vec<_> = (0..count * 3).map(|_| AtomicUsize::new(0)).collect();
                    let hit = |index: usize| {
                        hits[index].fetch_add(1, Relaxed);
                        Ok(())
                    };
                    parallel_for(count, |outer| parallel_for(3, |inner| hit(3 * outer + inner))).unwrap();
                    assert!(hits.iter().all(|hits| hits.load(Relaxed) == 1));
                }
            });
        }
    });
}

/// Loops so short that the worker arrives just as the caller leaves.
#[test]
fn a_loop_ends_after_its_last_task() {
    let finished = AtomicUsize::new(0);
    for round in 1..=300_000 {
        let finish = |_| {
            (0..round % 11).for_each(|step| _ = black_box(step));
            finished.fetch_add(1, Relaxed);
            Ok(())
        };
        parallel_for(2, finish).unwrap();
        assert_eq!(finished.load(Relaxed), 2 * round);
    }
}

#[test]
fn a_stalled_loop_holds_up_no_other() {
    let (gate, entered) = (std::sync::RwLock::new(()), Barrier::new(2));
    let closed = gate.write().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            parallel_for(64, |index| {
                if index == 0 {
                    entered.wait();
                }
                drop(gate.read());
                Ok(())
            })
        });
        entered.wait();
        let mut numbers = [0; 100];
        let write = |(index, number): (usize, &mut usize)| {
            *number = index;
            Ok(())
        };
        parallel_each(numbers.iter_mut().enumerate(), write).unwrap();
        drop(closed);
        assert_eq!(numbers.iter().sum::<usize>(), 4950);
    });
}

#[test]
fn errors_and_panics_reach_the_caller() {
    let failed = parallel_for(100, |index| if index == 99 { Err(error!(Index, "late")) } else { Ok(()) });
    assert_eq!(failed.unwrap_err().to_string(), "late");
    assert!(
        std::panic::catch_unwind(|| parallel_for(100, |index| if index == 99 { panic!() } else { Ok(()) }))
            .is_err()
    );
    parallel_for(100, |_| Ok(())).unwrap();
}

#[test]
fn large_copies_keep_every_byte() {
    let from: Vec<u8> = (0..3_000_001u32).map(|index| (index % 251) as u8).collect();
    let mut to = vec![0; from.len()];
    copy_bytes(&from, &mut to);
    assert!(from == to);
}
