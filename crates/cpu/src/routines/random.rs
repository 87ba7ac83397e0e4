//! Random bits from the Threefry-2x32 generator.

use unipool_ir::Result;
use unipool_runtime::Launch;

use crate::memory::Address;
use crate::simd::vectorized;
use crate::threads::share_ranges;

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

/// # Safety
/// As for [`crate::run`].
pub(crate) unsafe fn bits(words: usize, launch: Launch<'_>) -> Result<()> {
    let (keys, out) = (Address::of(&launch.inputs[0]), Address::of(&launch.outputs[0]));
    let (half, pairs) = (words.div_ceil(2), words / 2);
    share_ranges(launch.inputs[0].layout.size() / 2 * half, 4, &|counters| {
        for row in counters.start / half..counters.end.div_ceil(half) {
            let first = counters.start.saturating_sub(row * half);
            let end = half.min(counters.end - row * half);
            let count = end.min(pairs).saturating_sub(first);
            // SAFETY: each counter belongs to one thread, and owns its words in both halves of the row.
            unsafe {
                let key = keys.slice::<[u32; 2]>(row, 1)[0];
                let low = out.slice_mut(row * words + first, count);
                fill(key, first as u32, half as u32, low, out.slice_mut(row * words + half + first, count));
                if end > pairs {
                    out.slice_mut(row * words + pairs, 1)[0] = threefry(key, [pairs as u32, 0])[0];
                }
            }
        }
        Ok(())
    })
}

fn fill(key: [u32; 2], first: u32, half: u32, low: &mut [u32], high: &mut [u32]) {
    vectorized(
        #[inline(always)]
        move || {
            let mut counter = first;
            for (low, high) in low.iter_mut().zip(high) {
                [*low, *high] = threefry(key, [counter, counter.wrapping_add(half)]);
                counter = counter.wrapping_add(1);
            }
        },
    );
}
