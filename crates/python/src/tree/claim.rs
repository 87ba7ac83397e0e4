//! Keeps other threads' compiled functions out of a state while a trace has its placeholders there.

use std::collections::HashSet;
use std::thread::{self, ThreadId};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};

use super::{Object, deeper};
use crate::error::raise;

struct Entry {
    thread: ThreadId,
    /// The addresses of the state's lists and dicts.
    containers: HashSet<usize>,
    /// The thread whose claim this one's is waiting for.
    awaits: Option<ThreadId>,
}

static CLAIMS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

/// This thread's sole use of some trees, until it is dropped.
pub struct Claim(());

impl Claim {
    /// Waits until no other thread has a claim on any part of `trees`, and makes one.
    pub fn new(trees: [&Object<'_>; 2]) -> PyResult<Self> {
        Self::wait_for_others(trees)?;
        let entry = Entry { thread: thread::current().id(), containers: containers(trees)?, awaits: None };
        CLAIMS.lock().push(entry);
        Ok(Self(()))
    }

    /// Waits until no other thread has a claim on any part of `trees`. That holds while the caller keeps the GIL.
    pub fn wait_for_others(trees: [&Object<'_>; 2]) -> PyResult<()> {
        let (py, own) = (trees[0].py(), || thread::current().id());
        let set_awaited = |awaited| {
            CLAIMS
                .lock()
                .iter_mut()
                .filter(|claim| claim.thread == own())
                .for_each(|claim| claim.awaits = awaited);
        };
        while CLAIMS.lock().iter().any(|claim| claim.thread != own()) {
            let (wanted, claims) = (containers(trees)?, CLAIMS.lock());
            let is_in_the_way =
                |claim: &&Entry| claim.thread != own() && !claim.containers.is_disjoint(&wanted);
            let Some(holder) = claims.iter().find(is_in_the_way).map(|claim| claim.thread) else { break };
            let awaited_by = |thread: &ThreadId| claims.iter().find(|claim| claim.thread == *thread)?.awaits;
            if std::iter::successors(Some(holder), awaited_by)
                .take(claims.len())
                .any(|thread| thread == own())
            {
                raise!(
                    PyRuntimeError,
                    "[compile] Two threads are tracing functions that need each other's state."
                );
            }
            drop(claims);
            set_awaited(Some(holder));
            py.detach(|| thread::sleep(Duration::from_millis(1)));
            set_awaited(None);
            py.check_signals()?;
        }
        Ok(())
    }

    /// For the child of a fork.
    pub fn forget_other_threads() {
        CLAIMS.lock().retain(|claim| claim.thread == thread::current().id());
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let (own, mut claims) = (thread::current().id(), CLAIMS.lock());
        if let Some(last) = claims.iter().rposition(|claim| claim.thread == own) {
            claims.remove(last);
        }
    }
}

fn containers(trees: [&Object<'_>; 2]) -> PyResult<HashSet<usize>> {
    fn visit(
        node: &Object<'_>,
        depth: usize,
        visited: &mut usize,
        found: &mut HashSet<usize>,
    ) -> PyResult<()> {
        *visited += 1;
        let children: Vec<Object<'_>> = if let Ok(tuple) = node.cast::<PyTuple>() {
            tuple.iter().collect()
        } else if let Ok(list) = node.cast::<PyList>() {
            found.insert(node.as_ptr().addr());
            list.iter().collect()
        } else if let Ok(dict) = node.cast::<PyDict>() {
            found.insert(node.as_ptr().addr());
            dict.iter().map(|(_, value)| value).collect()
        } else {
            return Ok(());
        };
        children.iter().try_for_each(|child| visit(child, deeper(depth, *visited)?, visited, found))
    }
    let mut found = HashSet::new();
    trees.into_iter().try_for_each(|tree| visit(tree, 0, &mut 0, &mut found))?;
    Ok(found)
}
