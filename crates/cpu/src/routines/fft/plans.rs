//! Keeps the latest plans, since making one costs many transforms.

use std::any::Any;
use std::sync::{Mutex, PoisonError};

use unipool_ir::{Complex32, Result};

use crate::memory::room_for;

const MOST_PLANS: usize = 16;
/// A plan is about as large as its signal, so older ones go once their lengths pass this.
const MOST_POINTS: usize = 1 << 24;

struct Entry {
    length: usize,
    inverse: bool,
    plan: Box<dyn Any + Send>,
}

/// The plan of type `P` for a length and direction.
pub(super) fn plan<P: Any + Clone + Send>(
    length: usize,
    inverse: bool,
    make: impl FnOnce() -> P,
) -> Result<P> {
    static PLANS: Mutex<Vec<Entry>> = Mutex::new(Vec::new());
    let plans = || PLANS.lock().unwrap_or_else(PoisonError::into_inner);
    let fits = |entry: &&Entry| (entry.length, entry.inverse) == (length, inverse);
    if let Some(known) = plans().iter().filter(fits).find_map(|entry| entry.plan.downcast_ref().cloned()) {
        return Ok(known);
    }
    // `rustfft` would abort for want of memory, so first ask for as much. Large factors take longer transforms.
    let copies = if without_factors(length, &[2, 3, 5, 7, 11]) == 1 { 2 } else { 12 };
    std::hint::black_box(room_for::<Complex32>(length.saturating_mul(copies))?);
    let (made, mut points) = (make(), length);
    let mut plans = plans();
    plans.truncate(MOST_PLANS - 1);
    plans.retain(|entry| {
        points += entry.length;
        entry.length == length || points <= MOST_POINTS
    });
    plans.insert(0, Entry { length, inverse, plan: Box::new(made.clone()) });
    Ok(made)
}

/// What is left of `length` once these are divided out.
pub(super) fn without_factors(mut length: usize, factors: &[usize]) -> usize {
    for &factor in factors {
        while length.is_multiple_of(factor) {
            length /= factor;
        }
    }
    length
}
