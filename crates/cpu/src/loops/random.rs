//! Random bits from the Threefry-2x32 generator.

use std::array::from_fn;
use std::cell::Cell;

use super::{Loop, pairwise};
use crate::memory::Address;
use crate::simd::multiversion;

/// Each round waits for the last, so a loop draws from this many places at once to keep the core busy.
const CHAINS: usize = 4;

#[inline(always)]
fn threefry<const N: usize>(keys: [u64; N], mut states: [[u32; 2]; N]) -> [[u32; 2]; N] {
    macro_rules! rounds {
        ($($injection:literal: $($rotation:literal)*;)*) => {$(
            $(for [a, b] in &mut states {
                *a = a.wrapping_add(*b);
                *b = b.rotate_left($rotation) ^ *a;
            })*
            for ([a, b], key) in states.iter_mut().zip(keys) {
                let [low, high] = [key as u32, (key >> 32) as u32];
                let schedule = [low, high, low ^ high ^ 0x1bd1_1bda];
                *a = a.wrapping_add(schedule[$injection % 3]);
                *b = b.wrapping_add(schedule[($injection + 1) % 3].wrapping_add($injection));
            }
        )*};
    }
    rounds!(0: ; 1: 13 15 26 6; 2: 17 29 16 24; 3: 13 15 26 6; 4: 17 29 16 24; 5: 13 15 26 6;);
    states
}

/// The word at each index, of so many `words` from each key, and its twin: the word half of them later, or else itself.
#[inline(always)]
fn words_at<const N: usize>(keys: [u64; N], indices: [u32; N], words: u32) -> [[u32; 2]; N] {
    let half = words.div_ceil(2);
    let counters = from_fn(|at| {
        let first = if indices[at] < half { indices[at] } else { indices[at].wrapping_sub(half) };
        let second = first.wrapping_add(half);
        [first, if second < words { second } else { 0 }]
    });
    let pairs = threefry(keys, counters);
    from_fn(|at| [if indices[at] < half { pairs[at][0] } else { pairs[at][1] }, pairs[at][1]])
}

/// Hands `keep` each place, with the word at its index and that word's twin.
#[inline(always)]
fn draw(key: impl Fn(usize) -> u64, indices: &[u32], words: u32, mut keep: impl FnMut(usize, [u32; 2])) {
    // Whole vectors.
    let length = indices.len() / CHAINS / 16 * 16;
    // SAFETY: all places are below the length.
    let index = |place: usize| unsafe { *indices.get_unchecked(place) };
    for first in 0..length {
        let places: [usize; CHAINS] = from_fn(|chain| chain * length + first);
        let drawn: [_; CHAINS] =
            words_at(from_fn(|at| key(places[at])), from_fn(|at| index(places[at])), words);
        for chain in 0..CHAINS {
            keep(places[chain], drawn[chain]);
        }
    }
    for place in CHAINS * length..indices.len() {
        keep(place, words_at([key(place)], [index(place)], words)[0]);
    }
}

/// The twins of the words that a thread drew last. Tiles take turns between the halves, so that the next needs these.
#[derive(Default)]
struct Twins {
    /// The key and its number of words.
    source: (u64, u32),
    indices: Vec<u32>,
    words: Vec<u32>,
}

thread_local! {
    static TWINS: Cell<Twins> = Cell::default();
}

#[inline(always)]
fn draw_or_recall(out: &mut [u32], key: u64, indices: &[u32], words: u32) {
    assert_eq!(out.len(), indices.len());
    let mut twins = TWINS.take();
    if twins.source == (key, words) && twins.indices.starts_with(indices) {
        out.copy_from_slice(&twins.words[..out.len()]);
    } else {
        let half = words.div_ceil(2);
        twins.source = (key, words);
        twins.indices.clear();
        twins.indices.extend(indices.iter().map(|&index| if index < half { index + half } else { index }));
        twins.words.resize(out.len(), 0);
        let places = [out.as_mut_ptr(), twins.words.as_mut_ptr()];
        // SAFETY: both have an element for each index.
        draw(
            |_| key,
            indices,
            words,
            |place, [own, twin]| unsafe { (*places[0].add(place), *places[1].add(place)) = (own, twin) },
        );
    }
    TWINS.set(twins);
}

/// Makes one element of the two words of a key.
pub(crate) fn join_key() -> Loop {
    pairwise!(|first: u32, second: u32| u64::from(first) | u64::from(second) << 32)
}

/// [`Expr::Random`](unipool_ir::Expr::Random), from joined keys, or `one_key`, counters and the one number of words.
pub(crate) fn random(one_key: bool) -> Loop {
    if one_key {
        return multiversion!(|out: Address, key: Address, counters: Address, words: Address, n: usize| {
            let (key, words) = (key.ptr::<u64>().read(), words.ptr::<u32>().read());
            draw_or_recall(out.slice_mut(0, n), key, counters.slice(0, n), words);
        });
    }
    multiversion!(|out: Address, keys: Address, counters: Address, words: Address, n: usize| {
        let (keys, out, words) = (keys.ptr::<u64>(), out.ptr::<u32>(), words.ptr::<u32>().read());
        draw(|place| *keys.add(place), counters.slice(0, n), words, |place, [own, _]| *out.add(place) = own);
    })
}
