//! Random bits from the Threefry-2x32 generator.

use super::{Loop, pairwise};
use crate::memory::Address;
use crate::simd::multiversion;

#[inline(always)]
fn threefry(key: [u32; 2], counter: [u32; 2]) -> [u32; 2] {
    let keys = [key[0], key[1], key[0] ^ key[1] ^ 0x1bd1_1bda];
    let [mut a, mut b] = [counter[0].wrapping_add(keys[0]), counter[1].wrapping_add(keys[1])];
    macro_rules! rounds {
        ($($injection:literal: $($rotation:literal)*;)*) => {$(
            $(
                a = a.wrapping_add(b);
                b = b.rotate_left($rotation) ^ a;
            )*
            a = a.wrapping_add(keys[$injection % 3]);
            b = b.wrapping_add(keys[($injection + 1) % 3].wrapping_add($injection));
        )*};
    }
    rounds!(1: 13 15 26 6; 2: 17 29 16 24; 3: 13 15 26 6; 4: 17 29 16 24; 5: 13 15 26 6;);
    [a, b]
}

#[inline(always)]
fn word(key: u64, index: u32, words: u32) -> u32 {
    let half = words.div_ceil(2);
    let first = if index < half { index } else { index.wrapping_sub(half) };
    let second = first.wrapping_add(half);
    let [low, high] =
        threefry([key as u32, (key >> 32) as u32], [first, if second < words { second } else { 0 }]);
    if index < half { low } else { high }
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
            for (out, &index) in out.slice_mut::<u32>(0, n).iter_mut().zip(counters.slice(0, n)) {
                *out = word(key, index, words);
            }
        });
    }
    multiversion!(|out: Address, keys: Address, counters: Address, words: Address, n: usize| {
        let (places, words) = (keys.slice(0, n).iter().zip(counters.slice(0, n)), words.ptr::<u32>().read());
        for (out, (&key, &index)) in out.slice_mut::<u32>(0, n).iter_mut().zip(places) {
            *out = word(key, index, words);
        }
    })
}
