//! Moves bytes to and from private memory, through staging buffers that take turns.

use std::collections::VecDeque;

use unipool_ir::Result;
use unipool_runtime::Memory;

use crate::commands::ARENA_BYTES;
use crate::memory::{Allocation, Placement};
use crate::operand::Use;
use crate::queue::Recorder;

/// The bytes that cross at a time.
const PIECE: usize = 8 << 20;
/// The CPU fills or empties one piece while the others are on their way.
const PIECES: usize = 3;

/// Shared buffers, each with the last submission that uses it, oldest first.
#[derive(Default)]
pub(crate) struct Staging(VecDeque<(u64, Allocation)>);

/// A staging buffer that no work uses.
fn take_staging(recorder: &mut Recorder) -> Result<Allocation> {
    let (device, staging) = (recorder.device, &mut recorder.staging.0);
    let timeout = (staging.len() < PIECES).then_some(std::time::Duration::ZERO);
    match staging.front() {
        Some(&(last_use, _)) if device.wait(last_use, timeout)? => {
            Ok(staging.pop_front().expect("it is there").1)
        }
        _ => Allocation::new(device, PIECE, Placement::Shared),
    }
}

fn address(memory: &Allocation) -> *mut u8 {
    memory.host_address().expect("shared memory has an address").as_ptr()
}

/// Submits one copy, after all the recorder's work.
///
/// # Safety
/// Both allocations must hold the bytes, and outlive the submission.
unsafe fn submit_copy(
    recorder: &mut Recorder,
    from: (&Allocation, usize),
    to: (&Allocation, usize),
    bytes: usize,
) -> Result<u64> {
    recorder.order(1, [Use::whole(from.0, false), Use::whole(to.0, true)].into_iter());
    // SAFETY: the caller's.
    unsafe { recorder.commands(0)?.copy(from, to, bytes) };
    recorder.flush()
}

/// Copies `from` to the start of `to`, after the recorder's work so far.
pub(crate) fn upload(recorder: &mut Recorder, from: &[u8], to: &Allocation) -> Result<()> {
    if from.len() <= ARENA_BYTES / 4 {
        recorder.commands(from.len())?;
        recorder.order(1, [Use::whole(to, true)].into_iter());
        // SAFETY: the runtime's memory holds the bytes in whole words, and outlives the work on it.
        return unsafe { recorder.commands(0)?.write(from, to) };
    }
    if to.is_oversized() {
        recorder.device.wait(recorder.flush()?, None)?;
        // SAFETY: it holds the bytes, and all work on it has ended.
        unsafe { address(to).copy_from_nonoverlapping(from.as_ptr(), from.len()) };
        return Ok(());
    }
    for (index, piece) in from.chunks(PIECE).enumerate() {
        let staging = take_staging(recorder)?;
        // SAFETY: the staging buffer is idle, holds a piece, and is kept with the number of its submission.
        let number = unsafe {
            address(&staging).copy_from_nonoverlapping(piece.as_ptr(), piece.len());
            submit_copy(recorder, (&staging, 0), (to, index * PIECE), piece.len())
        }?;
        recorder.staging.0.push_back((number, staging));
    }
    Ok(())
}

/// Copies the start of `from`, whose writer has finished. The recorder has no other work.
pub(crate) fn download(recorder: &mut Recorder, from: &Allocation, to: &mut [u8]) -> Result<()> {
    let (device, mut pieces) = (recorder.device, to.chunks_mut(PIECE).enumerate());
    let mut on_their_way = VecDeque::new();
    loop {
        while on_their_way.len() < PIECES
            && let Some((index, piece)) = pieces.next()
        {
            let submitted = take_staging(recorder).and_then(|staging| {
                // SAFETY: both hold the piece, and every submission is waited for before this returns.
                let number =
                    unsafe { submit_copy(recorder, (from, index * PIECE), (&staging, 0), piece.len()) }?;
                Ok((number, staging, piece))
            });
            on_their_way.push_back(submitted.inspect_err(|_| recorder.drain())?);
        }
        let Some((number, staging, piece)) = on_their_way.pop_front() else { return Ok(()) };
        device.wait(number, None)?;
        // SAFETY: the copy into the staging buffer has ended.
        unsafe { address(&staging).copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len()) };
        recorder.staging.0.push_back((number, staging));
    }
}
