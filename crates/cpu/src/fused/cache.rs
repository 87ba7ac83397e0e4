//! The kernels that a thread has compiled lately.
//!
//! A new launch is mostly an old one but for its constants and offsets, as when a position advances.

use std::cell::RefCell;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use unipool_ir::{AxisSet, Fused, Program};

use super::Compiled;

/// The cache starts afresh at this size.
const CAPACITY: usize = 256;

/// By the program's address, which its entry keeps from being reused, and all else that the code depends on.
type Cache = FxHashMap<Box<[usize]>, (Arc<Program>, Arc<Compiled>)>;

/// The code of `fused` for these strides and tiles, from `compile` if it is not known.
pub(super) fn get<'s>(
    fused: &Fused,
    strides: impl Iterator<Item = &'s [isize]>,
    tiles: Option<[usize; 2]>,
    compile: impl FnOnce() -> Compiled,
) -> Arc<Compiled> {
    thread_local! {
        static CACHE: RefCell<Cache> = RefCell::default();
    }
    let mut key = SmallVec::<[usize; 64]>::new();
    let bits = |axes: &AxisSet| axes.iter().fold(0, |bits, axis| bits | 1 << axis);
    key.extend_from_slice(&[Arc::as_ptr(&fused.program).addr(), fused.shape.len(), bits(&fused.reduced)]);
    key.extend_from_slice(&tiles.unwrap_or_default());
    key.extend_from_slice(&fused.shape);
    key.extend(fused.counters.iter().map(bits));
    strides.for_each(|strides| key.extend_from_slice(bytemuck::cast_slice(strides)));
    if let Ok(Some(known)) = CACHE.try_with(|cache| cache.borrow().get(&key[..]).map(|entry| entry.1.clone()))
    {
        return known;
    }
    let compiled = Arc::new(compile());
    _ = CACHE.try_with(|cache| {
        let mut cache = cache.borrow_mut();
        if cache.len() >= CAPACITY {
            cache.clear();
        }
        cache.insert(key[..].into(), (fused.program.clone(), compiled.clone()));
    });
    compiled
}
