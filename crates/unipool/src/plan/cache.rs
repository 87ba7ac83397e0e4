//! The plans of recent evaluations, by the structure of their graphs.

use std::hash::Hasher;

use parking_lot::Mutex;
use unipool_ir::Result;

use super::executable::{Executable, Request};
use super::signature::{Signature, Words};
use super::{Lane, Plan};

/// The least recently used plans go beyond this many, or this many steps in all.
const MAX_PLANS: usize = 256;
const MAX_STEPS: usize = 1 << 18;

/// The most recently used comes last. Whoever locks this holds the lock of the graph.
static CACHE: Mutex<Vec<(u64, Box<Entry>)>> = Mutex::new(Vec::new());

struct Entry {
    structure: Words,
    plan: Plan,
    /// Kept from the second use on, since many graphs never have one.
    executable: Option<Executable>,
}

/// Calls `run` with an executable for `request`.
pub(super) fn with_executable<T>(
    request: &Request,
    lanes: &[Option<Lane>],
    run: impl FnOnce(&Executable) -> T,
) -> Result<T> {
    let Signature { structure, parameters } = Signature::new(request.flat, lanes);
    let hash = structure.finish();
    let mut cache = CACHE.lock();
    let serves = |(known, entry): &(u64, Box<Entry>)| {
        *known == hash
            && entry.structure == structure
            && entry.plan.guards.iter().all(|guard| guard.holds(request.flat))
    };
    if let Some(place) = cache.iter().rposition(serves) {
        cache[place..].rotate_left(1);
        let (_, entry) = cache.last_mut().expect("it has just been found");
        let executable = match entry.executable.take() {
            Some(earlier) => earlier.update(&entry.plan, request, parameters),
            None => Executable::new(&entry.plan, request, parameters),
        };
        return Ok(run(entry.executable.insert(executable)));
    }
    let plan = Plan::new(request.flat, lanes)?;
    unipool_runtime::count_plan();
    let outcome = run(&Executable::new(&plan, request, parameters));
    if plan.uses.len() <= MAX_STEPS {
        cache.push((hash, Box::new(Entry { structure, plan, executable: None })));
        let mut room = MAX_STEPS;
        let fits = |(_, entry): &&(u64, Box<Entry>)| {
            room.checked_sub(entry.plan.uses.len()).inspect(|&left| room = left).is_some()
        };
        let evicted = cache.len() - cache.iter().rev().take(MAX_PLANS).take_while(fits).count();
        cache.drain(..evicted);
    }
    Ok(outcome)
}
