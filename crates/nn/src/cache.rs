//! The keys and values of the positions that a model has seen.

use unipool::{Array, Result, ops, s};

use crate::error::ensure;

/// The least that a cache grows by, in positions.
const STEP: usize = 256;

/// One attention layer's keys and values. It keeps room to spare, and new positions are written in place unless
/// a clone, or the result of an earlier [`KvCache::append`], is still held.
#[derive(Clone, Debug, Default)]
pub struct KvCache {
    stores: Option<[Array; 2]>,
    length: usize,
}

impl KvCache {
    /// The number of positions in it.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Whether it has no positions.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Forgets all positions from `length` on.
    pub fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
    }

    /// The arrays that hold it, spare room included. Evaluating them computes a prompt without its logits.
    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.stores.iter().flatten()
    }

    /// Adds `keys` and `values`, both `[batch, heads, positions, features]`, and gives views of all so far.
    pub fn append(&mut self, keys: &Array, values: &Array) -> Result<(Array, Array)> {
        let paired = keys.ndim() == 4 && values.ndim() == 4 && keys.shape()[..3] == values.shape()[..3];
        ensure!(paired, "[KvCache] The keys {keys:?} and values {values:?} do not fit together.");
        let end = self.length + keys.shape()[2];
        let written = |which: usize, new: &Array| {
            let store = self.with_room(self.stores.as_ref().map(|stores| &stores[which]), new, end)?;
            store.assign(s![.., .., self.length..end], new)
        };
        let stores = [written(0, keys)?, written(1, values)?];
        let all = (stores[0].index(s![.., .., ..end])?, stores[1].index(s![.., .., ..end])?);
        (self.stores, self.length) = (Some(stores), end);
        Ok(all)
    }

    fn with_room(&self, store: Option<&Array>, new: &Array, end: usize) -> Result<Array> {
        let shape = |positions: usize| [new.shape()[0], new.shape()[1], positions, new.shape()[3]];
        let Some(store) = store else { return ops::zeros(&shape(end.next_multiple_of(STEP)), new.dtype()) };
        let capacity = store.shape()[2];
        let fits = store.shape() == shape(capacity) && store.dtype() == new.dtype();
        ensure!(fits, "[KvCache] {new:?} cannot be added to {store:?}.");
        if end <= capacity {
            return Ok(store.clone());
        }
        // Growing in proportion keeps the copying linear in the length.
        let more = end.max(capacity + capacity / 8).next_multiple_of(STEP) - capacity;
        ops::concatenate(&[store.clone(), ops::zeros(&shape(more), new.dtype())?], 2)
    }
}
