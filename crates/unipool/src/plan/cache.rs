//! The plans of recent evaluations, by the structure of their graphs.

use std::hash::Hasher;
use std::sync::Arc;

use parking_lot::Mutex;
use unipool_ir::Result;

use super::executable::{Executable, Request};
use super::flat::Flat;
use super::signature::{Signature, Words};
use super::{Plan, StreamRef};

/// The least recently used plans go beyond this many, or this many steps in all.
const MAX_PLANS: usize = 256;
const MAX_STEPS: usize = 1 << 18;
/// Plans that have been used once get only this many steps, beyond the latest few: a program whose graphs never
/// repeat should not drag a large cache through the processor's.
const MAX_UNPROVEN_STEPS: usize = 1 << 14;
const MIN_UNPROVEN: usize = 8;

/// The most recently used comes last.
static CACHE: Mutex<Vec<Item>> = Mutex::new(Vec::new());

/// What a search and an eviction look at comes apart from the rest.
struct Item {
    hash: u64,
    steps: usize,
    is_proven: bool,
    entry: Box<Entry>,
}

struct Entry {
    structure: Words,
    plan: Arc<Plan>,
    /// Kept from the second use on, since many graphs never have one.
    executable: Option<Executable>,
}

/// Calls `run` with an executable for `request`.
pub(super) fn with_executable<T>(
    request: &Request,
    streams: &[Option<StreamRef>],
    run: impl FnOnce(&Executable) -> T,
) -> Result<T> {
    let Signature { structure, parameters } = Signature::new(request.flat, streams);
    let mut cache = CACHE.lock();
    let Item { is_proven, entry, .. } = find_or_make(&mut cache, structure, request.flat, streams)?;
    let executable = match entry.executable.take() {
        Some(earlier) => earlier.update(&entry.plan, request, parameters),
        None => Executable::new(&entry.plan, request, parameters),
    };
    let outcome = run(&executable);
    if *is_proven {
        entry.executable = Some(executable);
    } else {
        evict(&mut cache);
    }
    Ok(outcome)
}

/// A plan that its callers will lower as a part of theirs.
pub(super) fn plan(flat: &Flat, streams: &[Option<StreamRef>]) -> Result<Arc<Plan>> {
    let mut cache = CACHE.lock();
    let plan =
        find_or_make(&mut cache, Signature::new(flat, streams).structure, flat, streams)?.entry.plan.clone();
    evict(&mut cache);
    Ok(plan)
}

fn find_or_make<'a>(
    cache: &'a mut Vec<Item>,
    structure: Words,
    flat: &Flat,
    streams: &[Option<StreamRef>],
) -> Result<&'a mut Item> {
    let hash = structure.finish();
    let serves = |Item { hash: known, entry, .. }: &Item| {
        *known == hash
            && entry.structure == structure
            && entry.plan.guards.iter().all(|guard| guard.holds(flat))
    };
    if let Some(place) = cache.iter().rposition(serves) {
        cache[place].is_proven = true;
        cache[place..].rotate_left(1);
    } else {
        let entry =
            Box::new(Entry { structure, plan: Arc::new(Plan::new(flat, streams)?), executable: None });
        unipool_runtime::count_plan();
        cache.push(Item { hash, steps: flat.len(), is_proven: false, entry });
    }
    Ok(cache.last_mut().expect("it has just been put there"))
}

fn evict(cache: &mut Vec<Item>) {
    let (mut plans, mut steps, mut unproven, mut unproven_steps) = (0, 0, 0, 0);
    for place in (0..cache.len()).rev() {
        let item = &cache[place];
        if !item.is_proven {
            unproven += 1;
            unproven_steps += item.steps;
        }
        let is_surplus = !item.is_proven && unproven > MIN_UNPROVEN && unproven_steps > MAX_UNPROVEN_STEPS;
        if is_surplus || plans == MAX_PLANS || steps + item.steps > MAX_STEPS {
            cache.remove(place);
        } else {
            plans += 1;
            steps += item.steps;
        }
    }
}
