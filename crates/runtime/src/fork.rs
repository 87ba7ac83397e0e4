//! Threads and GPU contexts do not survive `fork`.
//!
//! A child leaves the streams that it inherits as they were, so work in flight never ends there, and gives each a
//! successor for new work. It never touches a GPU that its parent had opened.

use std::any::Any;
use std::cell::RefCell;
use std::sync::Once;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};

use unipool_ir::{Error, Result, error};

use crate::{Batch, Stream, pool};

/// How long a fork waits for the streams to pause. A step that takes longer is inside a kernel or a wait, where it
/// holds no lock that a child needs.
const PATIENCE: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_micros(100);

static GENERATION: AtomicU32 = AtomicU32::new(0);
static USES_GPU: AtomicBool = AtomicBool::new(false);
static LOST_GPU: AtomicBool = AtomicBool::new(false);
static FORKING: AtomicBool = AtomicBool::new(false);
static PAUSED: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The process-wide locks, held across the fork so that the child inherits nothing mid-change.
    static HELD: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
}

/// How many forks lie between this process and the first that used the pool.
#[inline]
pub fn fork_generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Whether this process was forked from one that had used the pool.
pub fn is_forked() -> bool {
    fork_generation() > 0
}

/// Fails in a process that [`is_forked`], which cannot trade with others.
pub fn ensure_not_forked() -> Result<()> {
    if is_forked() {
        return Err(error!(
            Runtime,
            "[distributed] This process is a fork of one that had already used unipool, so it cannot be part of \
             a job. Start children with the 'spawn' method, or fork before the first array is used."
        ));
    }
    Ok(())
}

/// Says whether this process has opened a GPU, or is opening one.
pub fn set_uses_gpu(uses: bool) {
    watch();
    USES_GPU.store(uses, SeqCst);
}

/// Whether this process was forked from one that had opened the GPU.
#[inline]
pub fn has_lost_gpu() -> bool {
    LOST_GPU.load(Relaxed)
}

/// Fails in a process that [`has_lost_gpu`].
pub fn ensure_gpu_not_lost() -> Result<()> {
    if has_lost_gpu() { Err(lost_gpu()) } else { Ok(()) }
}

pub(crate) fn lost_gpu() -> Error {
    error!(
        Runtime,
        "[gpu] This process is a fork of one that had opened the GPU, so it can use neither that nor arrays that \
         only the GPU holds. Start children with the 'spawn' method."
    )
}

pub(crate) fn lost_work() -> Error {
    error!(
        Runtime,
        "[eval] This array was still being computed when the process was forked, and the threads did not come \
         along. Evaluate it before the fork."
    )
}

/// Called between the steps of a stream, where no lock is held.
#[inline]
pub(crate) fn pause_for_fork() {
    if FORKING.load(Relaxed) {
        PAUSED.fetch_add(1, SeqCst);
        while FORKING.load(SeqCst) {
            std::thread::sleep(NAP);
        }
        PAUSED.fetch_sub(1, SeqCst);
    }
}

/// Called before anything is started that a child could not use.
pub(crate) fn watch() {
    extern "C" fn before() {
        let turn = Batch::turn();
        let (streams, began) = (Stream::all(), Instant::now());
        FORKING.store(true, SeqCst);
        while streams.iter().filter(|stream| stream.is_running()).count() > PAUSED.load(SeqCst)
            && began.elapsed() < PATIENCE
        {
            std::thread::sleep(NAP);
        }
        HELD.set(Some(Box::new((pool::lock(), Stream::registry(), turn))));
    }
    extern "C" fn in_parent() {
        FORKING.store(false, SeqCst);
        HELD.take();
    }
    extern "C" fn in_child() {
        GENERATION.fetch_add(1, Relaxed);
        LOST_GPU.store(USES_GPU.load(SeqCst), Relaxed);
        PAUSED.store(0, SeqCst);
        in_parent();
        Stream::registry().clear();
        pool::lock().forget_lost_blocks();
    }
    static REGISTER: Once = Once::new();
    // SAFETY: the handlers are plain functions that live as long as the process.
    REGISTER.call_once(|| _ = unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) });
}
