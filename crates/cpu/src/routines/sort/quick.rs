//! Quicksort and quickselect of signed keys, which move between two buffers at each split.

use std::marker::PhantomData;
use std::sync::Mutex;

use unipool_ir::Result;

use crate::memory::Address;
use crate::threads::{parallel_for, threads};

pub(super) trait Key: bytemuck::Pod + Ord + Into<i64> + Send + Sync {
    /// The vector kernels for this processor, if there are any.
    fn kernels() -> Option<Kernels<Self>>;
    fn successor(self) -> Option<Self>;
}

/// Each takes `from`, `to` and the number of keys.
#[derive(Clone, Copy)]
pub(super) struct Kernels<K> {
    /// The most keys that `leaf` takes.
    pub leaf_size: usize,
    /// Sorts; the two buffers may be the same.
    pub leaf: unsafe fn(*const K, *mut K, usize),
    /// Puts the keys below a pivot first, and returns their number.
    pub split: unsafe fn(*const K, *mut K, usize, K) -> usize,
}

macro_rules! keys {
    ($($key:ty => $kernels:ident),*) => {$(
        impl Key for $key {
            fn kernels() -> Option<Kernels<Self>> {
                #[cfg(target_arch = "x86_64")]
                return super::x86::$kernels();
                #[cfg(not(target_arch = "x86_64"))]
                None
            }

            fn successor(self) -> Option<Self> {
                self.checked_add(1)
            }
        }
    )*};
}

keys!(i32 => kernels_32, i64 => kernels_64);

/// Keys that belong together, and the buffer that they are in.
#[derive(Clone, Copy)]
struct Piece {
    start: usize,
    length: usize,
    buffer: usize,
    /// The splits left before bad pivots are given up on.
    budget: u32,
}

/// Orders the keys in its first buffer, using the second.
pub(super) struct Sorter<K> {
    buffers: [Address; 2],
    kernels: Option<Kernels<K>>,
    _keys: PhantomData<K>,
}

impl<K: Key> Sorter<K> {
    /// # Safety
    /// Both buffers must be this sorter's alone, and hold as many keys as it is ever asked to order.
    pub unsafe fn new(buffers: [Address; 2]) -> Self {
        Self { buffers, kernels: K::kernels(), _keys: PhantomData }
    }

    /// Sorts `length` keys, or only puts the `kth` in its place. With `shared`, it uses all cores.
    pub fn order(&self, length: usize, kth: Option<usize>, shared: bool) -> Result<()> {
        let whole = Piece { start: 0, length, buffer: 0, budget: 2 * length.ilog2() + 4 };
        if kth.is_some() || !shared {
            self.finish(whole, kth);
            return Ok(());
        }
        let mut pieces = vec![whole];
        while !pieces.is_empty() {
            let next = Mutex::new(Vec::new());
            parallel_for(pieces.len(), |index| {
                let piece = pieces[index];
                if piece.length <= (length / (4 * threads())).max(4096) || piece.budget == 0 {
                    self.finish(piece, None);
                } else {
                    let halves = self.split(piece);
                    drop(next.lock().map(|mut next| next.extend(halves)));
                }
                Ok(())
            })?;
            pieces = next.into_inner().unwrap_or_default();
        }
        Ok(())
    }

    fn keys(&self, buffer: usize, piece: Piece) -> *mut K {
        self.buffers[buffer].ptr::<K>().wrapping_add(piece.start)
    }

    /// The keys of a piece, moved to the first buffer.
    #[allow(clippy::mut_from_ref, reason = "pieces do not overlap")]
    fn settle(&self, piece: Piece) -> &mut [K] {
        // SAFETY: the piece is in bounds in both buffers, and one thread works on it.
        unsafe {
            if piece.buffer == 1 {
                self.keys(0, piece).copy_from_nonoverlapping(self.keys(1, piece), piece.length);
            }
            std::slice::from_raw_parts_mut(self.keys(0, piece), piece.length)
        }
    }

    fn finish(&self, piece: Piece, kth: Option<usize>) {
        let rank = kth.map(|kth| kth.wrapping_sub(piece.start));
        match (self.kernels, rank) {
            _ if piece.length <= 1 || rank.is_some_and(|rank| rank >= piece.length) => {
                _ = self.settle(piece);
            }
            // SAFETY: the piece is in bounds and short enough, and one thread works on it.
            (Some(kernels), _) if piece.length <= kernels.leaf_size => unsafe {
                (kernels.leaf)(self.keys(piece.buffer, piece), self.keys(0, piece), piece.length);
            },
            (Some(_), _) if piece.budget > 0 => {
                self.split(piece).into_iter().for_each(|half| self.finish(half, kth))
            }
            (_, Some(rank)) => drop(self.settle(piece).select_nth_unstable(rank)),
            (_, None) => self.settle(piece).sort_unstable(),
        }
    }

    /// Cuts a long piece in two. Keys that turn out to be all equal are settled and left out.
    fn split(&self, piece: Piece) -> [Piece; 2] {
        const SAMPLES: usize = 15;
        let Piece { start, length, buffer, budget } = piece;
        let part = |skip, length, buffer| Piece { start: start + skip, length, buffer, budget: budget - 1 };
        let Some(kernels) = self.kernels else {
            self.settle(piece).select_nth_unstable(length / 2);
            return [part(0, length / 2, 0), part(length / 2, length - length / 2, 0)];
        };
        let (from, to) = (self.keys(buffer, piece), self.keys(1 - buffer, piece));
        // SAFETY: the piece is in bounds in both buffers and longer than a leaf.
        unsafe {
            let mut samples: [K; SAMPLES] = std::array::from_fn(|i| *from.add(length / SAMPLES * i + i % 2));
            let place = samples.as_mut_ptr();
            (kernels.leaf)(place, place, SAMPLES);
            let pivot = samples[SAMPLES / 2];
            let below = (kernels.split)(from, to, length, pivot);
            if below > 0 {
                return [part(0, below, 1 - buffer), part(below, length - below, 1 - buffer)];
            }
            let equal = pivot.successor().map_or(length, |next| (kernels.split)(to, from, length, next));
            self.settle(part(0, equal, buffer));
            [part(0, 0, 0), part(equal, length - equal, buffer)]
        }
    }
}
