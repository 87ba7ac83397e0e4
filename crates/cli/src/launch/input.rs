//! The launcher's standard input, which every rank reads at its own pace, or not at all.
//!
//! It is read as fast as the fastest rank takes it. What the others have yet to take waits in a temporary
//! file, used as a ring.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::streams::{CHUNK, say};

/// How far a rank may fall behind the fastest.
pub(super) const BACKLOG: u64 = 4 << 30;
/// How long a rank that is that far behind may take nothing before it is left behind.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct SharedInput {
    capacity: u64,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    ring: Option<File>,
    /// How much has been put in the ring since it was last empty.
    end: u64,
    has_ended: bool,
    /// How much of that each rank has taken; `None` once it has gone or been left behind.
    taken: Vec<Option<u64>>,
}

/// What a rank gets next.
#[derive(Debug, PartialEq)]
pub(super) enum Next {
    Bytes(Vec<u8>),
    NothingYet,
    End,
    Lost,
}

impl SharedInput {
    pub(super) fn new(ranks: usize, capacity: u64) -> Self {
        let state = State { taken: vec![Some(0); ranks], ..State::default() };
        Self { capacity, state: Mutex::new(state), changed: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads `source` to its end, or until no rank is left.
    pub(super) fn fill(&self, mut source: impl Read, patience: Duration) {
        let mut chunk = vec![0; CHUNK];
        while let Some(room) = self.wait_for_room(patience) {
            let length = match source.read(&mut chunk[..room]) {
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => continue,
                outcome => outcome.unwrap_or(0),
            };
            let mut state = self.lock();
            state.has_ended = length == 0;
            let appended = self.append(&mut state, &chunk[..length]).or_else(|_| {
                // With the disk full, only the ranks that lag need lose anything.
                let end = std::mem::take(&mut state.end);
                state.taken.iter_mut().for_each(|taken| *taken = (*taken == Some(end)).then_some(0));
                state.ring = None;
                self.append(&mut state, &chunk[..length])
            });
            if let Err(cause) = appended {
                say(&format!("cannot keep its input in a temporary file: {cause}"));
                state.taken.fill(None);
            }
            self.changed.notify_all();
        }
    }

    /// How many bytes may follow in one piece, once a rank wants more; `None` if none ever will.
    fn wait_for_room(&self, patience: Duration) -> Option<usize> {
        let is_ahead_of_all = |state: &mut State| {
            let fastest = state.taken.iter().flatten().max();
            !state.has_ended && fastest.is_some_and(|&taken| taken < state.end)
        };
        let state = self.changed.wait_while(self.lock(), is_ahead_of_all).ok()?;
        let overwritten = state.end.checked_sub(self.capacity);
        let is_in_the_way = |state: &mut State| overwritten.is_some() && state.taken.contains(&overwritten);
        let (mut state, _) = self.changed.wait_timeout_while(state, patience, is_in_the_way).ok()?;
        state.taken.iter_mut().filter(|taken| **taken == overwritten).for_each(|taken| *taken = None);
        let slowest = *state.taken.iter().flatten().min().filter(|_| !state.has_ended)?;
        if slowest == state.end {
            // Starting over keeps the file small while all ranks keep up.
            state.end = 0;
            state.taken.iter_mut().flatten().for_each(|taken| *taken = 0);
            return Some(self.piece(0, self.capacity));
        }
        Some(self.piece(state.end, slowest + self.capacity))
    }

    /// The length of a chunk from `start` that passes neither `end` nor the end of the file.
    fn piece(&self, start: u64, end: u64) -> usize {
        (end - start).min(self.capacity - start % self.capacity).min(CHUNK as u64) as usize
    }

    fn append(&self, state: &mut State, bytes: &[u8]) -> io::Result<()> {
        if !bytes.is_empty() {
            let ring = state.ring.take().map_or_else(tempfile::tempfile, Ok)?;
            state.ring.insert(ring).write_all_at(bytes, state.end % self.capacity)?;
            state.end += bytes.len() as u64;
        }
        Ok(())
    }

    /// Waits up to `time` for the next part of the input of `rank`.
    pub(super) fn next(&self, rank: usize, time: Duration) -> Next {
        let is_idle = |state: &mut State| state.taken[rank] == Some(state.end) && !state.has_ended;
        let Ok((mut state, _)) = self.changed.wait_timeout_while(self.lock(), time, is_idle) else {
            return Next::Lost;
        };
        let Some(taken) = state.taken[rank] else { return Next::Lost };
        let mut bytes = vec![0; self.piece(taken, state.end)];
        let Some(ring) = state.ring.as_ref().filter(|_| !bytes.is_empty()) else {
            return if state.has_ended { Next::End } else { Next::NothingYet };
        };
        let is_read = ring.read_exact_at(&mut bytes, taken % self.capacity).is_ok();
        state.taken[rank] = is_read.then_some(taken + bytes.len() as u64);
        self.changed.notify_all();
        if is_read { Next::Bytes(bytes) } else { Next::Lost }
    }

    /// Keeps nothing more for `rank`.
    pub(super) fn leave(&self, rank: usize) {
        self.lock().taken[rank] = None;
        self.changed.notify_all();
    }
}
