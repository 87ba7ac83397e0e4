//! Decodes a tile of quantized keys or values to `f32`.

use unipool_ir::{Dtype, Format};
use unipool_runtime::Operand;

use super::element;
use crate::math::half;
use crate::memory::{Grid, prefetch};
use crate::simd::vectorized;

/// The keys in a tile, which stays in the L1 cache.
pub(super) const KEYS: usize = 32;

/// Writes `count` lines from `first` on. `parts` are the codes, the scales and the biases.
///
/// # Safety
/// The lines must lie within the parts, and `to` have room for their values.
pub(super) unsafe fn decode(
    format: Format,
    parts: [&Operand<'_>; 3],
    first: [usize; 3],
    count: usize,
    to: Grid,
) {
    let [words, scales, biases] = parts.map(|part| element(part, first));
    let (dtype, groups, size) = (parts[1].dtype, parts[1].layout.shape[3], format.group_size());
    let bytes = size * format.bits() / 8;
    // SAFETY: the lines and their groups are the caller's, and a prefetch may have any address.
    vectorized(
        #[inline(always)]
        || unsafe {
            for line in 0..count {
                let (codes, ahead) = (words.from(line, 0, 4).start, words.from(line + KEYS, 0, 4).start);
                for group in 0..groups {
                    let (scale, bias) =
                        (factor(scales, dtype, line, group), factor(biases, dtype, line, group));
                    prefetch(ahead.ptr::<u8>().wrapping_add(group * bytes));
                    let codes = codes.slice::<u8>(group * bytes, bytes);
                    let values = to.from(line, 0, 4).start.slice_mut::<f32>(group * size, size);
                    match format.bits() {
                        2 => decode_group::<2>(codes, scale, bias, values),
                        4 => decode_group::<4>(codes, scale, bias, values),
                        _ => decode_group::<8>(codes, scale, bias, values),
                    }
                }
            }
        },
    );
}

/// # Safety
/// The line and the group must lie within `factors`.
#[inline(always)]
unsafe fn factor(factors: Grid, dtype: Dtype, line: usize, group: usize) -> f32 {
    // SAFETY: the element exists, and has this dtype.
    unsafe {
        match dtype {
            Dtype::BF16 => half::from_bf16(*factors.at(line, group)),
            Dtype::F16 => half::from_f16(*factors.at(line, group)),
            _ => *factors.at::<f32>(line, group),
        }
    }
}

/// Plain loops of constant length, which become one vector or two for each turn.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant indices are what keeps arrays in registers")]
fn decode_group<const BITS: usize>(codes: &[u8], scale: f32, bias: f32, values: &mut [f32]) {
    if BITS == 8 {
        for (codes, values) in codes.as_chunks::<16>().0.iter().zip(values.as_chunks_mut::<16>().0) {
            let codes = *codes;
            for place in 0..16 {
                values[place] = f32::from(codes[place]) * scale + bias;
            }
            // Keeps the compiler from vectorising across turns, which takes gathers.
            std::hint::black_box(());
        }
        return;
    }
    for (word, values) in codes.as_chunks::<4>().0.iter().zip(values.chunks_exact_mut(32 / BITS)) {
        let word = u32::from_le_bytes(*word);
        for place in 0..32 / BITS {
            values[place] = ((word >> (place * BITS)) & ((1 << BITS) - 1)) as i32 as f32 * scale + bias;
        }
        std::hint::black_box(());
    }
}
