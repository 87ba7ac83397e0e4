//! Starts and ends MPI. One thread must do both, and either may block, so it is a thread of our own.

use std::ffi::{c_int, c_void};
use std::io;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use unipool_ir::{Result, error};
use unipool_runtime::call_wait_hook;

use super::Session;
use super::library::Mpi;
use super::mailbox::MAILBOX;
use crate::backend::exit;
use crate::environment::TIMEOUT;
use crate::watch::TICK;

/// Dropping the first has MPI's thread end it; the second closes when that is done.
static ENDING: Mutex<Option<(Sender<()>, Reports)>> = Mutex::new(None);

type Reports = Receiver<io::Result<Session>>;

pub(super) fn begin(mpi: &'static Mpi, timeout: Duration) -> Result<Session> {
    let ((report, reports), (end, ended)) = (channel(), channel::<()>());
    let live = move || {
        let mut is_ours = false;
        let session = start(mpi, &mut is_ours);
        _ = report.send(session);
        _ = ended.recv();
        finish(mpi, is_ours);
    };
    let failed = |cause: io::Error| error!(Runtime, "[distributed] {} did not start: {cause}.", mpi.file);
    std::thread::Builder::new().name("unipool-mpi".into()).stack_size(8 << 20).spawn(live).map_err(failed)?;
    let began = Instant::now();
    let session = loop {
        match reports.recv_timeout(TICK) {
            Ok(session) => break session.map_err(failed)?,
            Err(RecvTimeoutError::Timeout) if began.elapsed() < timeout => call_wait_hook()?,
            Err(_) => {
                return Err(error!(
                    Runtime,
                    "[distributed] Timed out: not all ranks called init within {} s ({TIMEOUT}). MPI does not say which.",
                    timeout.as_secs_f64()
                ));
            }
        }
    };
    *ENDING.lock() = Some((end, reports));
    end_at_exit();
    Ok(session)
}

fn start(mpi: &'static Mpi, is_ours: &mut bool) -> io::Result<Session> {
    let (mut running, mut threads, mut all, mut rank, mut size) = (0, 0, 0, 0, 0);
    // SAFETY: each call writes one value of its type, and MPI may be started without arguments.
    unsafe {
        mpi.call(|calls| (calls.MPI_Initialized)(&mut running))?;
        match running {
            0 => mpi.call(|calls| (calls.MPI_Init_thread)(0, 0, mpi.serialized, &mut threads))?,
            _ => mpi.call(|calls| (calls.MPI_Query_thread)(&mut threads))?,
        }
        *is_ours = running == 0;
        mpi.call(|calls| (calls.MPI_Comm_size)(mpi.everyone, &mut size))?;
        if size == 1 {
            // A lone rank sends nothing, so any level of thread support will do.
            return Ok(Session { mpi, all: mpi.everyone, rank: 0, size: 1 });
        }
        if threads < mpi.serialized {
            return Err(io::Error::other("streams need MPI_THREAD_SERIALIZED, and it offers less"));
        }
        mpi.call(|calls| (calls.MPI_Comm_dup)(mpi.everyone, &mut all))?;
        mpi.call(|calls| (calls.MPI_Comm_set_errhandler)(all, mpi.errors_return))?;
        mpi.call(|calls| (calls.MPI_Comm_rank)(all, &mut rank))?;
    }
    Ok(Session { mpi, all, rank: rank as usize, size: size as usize })
}

fn finish(mpi: &Mpi, is_ours: bool) {
    let mut is_over = 0;
    // SAFETY: it writes one flag, and may be called at any time.
    if mpi.call(|calls| unsafe { (calls.MPI_Finalized)(&mut is_over) }).is_err() || is_over != 0 {
        return;
    }
    MAILBOX.get().inspect(|mailbox| mailbox.close());
    *mpi.usable.lock() = false;
    if is_ours {
        // SAFETY: this thread started MPI, and no other can call it any more.
        unsafe { (mpi.functions.MPI_Finalize)() };
    }
}

/// Ending MPI waits for all ranks. One that has failed has mpirun stop the rest instead, and return its status.
fn abort(status: c_int) {
    let (Some(mpi), mut is_over) = (Mpi::get().ok().filter(|_| !unipool_runtime::is_forked()), 0) else {
        return;
    };
    // Its last words are still on their way.
    std::thread::sleep(10 * TICK);
    // SAFETY: the first call writes one flag, and the second is made only while MPI runs.
    _ = mpi.call(|calls| unsafe {
        (calls.MPI_Finalized)(&mut is_over);
        if is_over == 0 { (calls.MPI_Abort)(mpi.everyone, status) } else { 0 }
    });
}

fn end_at_exit() {
    extern "C" fn exiting_with(status: c_int, _: *mut c_void) {
        if status == 0 { exiting() } else { abort(status) }
    }
    extern "C" fn exiting() {
        crate::leave();
        if let Some((end, ended)) = ENDING.lock().take().filter(|_| !unipool_runtime::is_forked()) {
            drop(end);
            _ = ended.recv();
        }
    }
    exit::register(exiting_with, exiting);
}
