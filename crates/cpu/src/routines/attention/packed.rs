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
                let [codes, ahead] = [line, line + KEYS].map(|line| words.from(line, 0, 4).start);
                for group in 0..groups {
                    let [scale, bias] = [scales, biases].map(|factors| match dtype {
                        Dtype::BF16 => half::from_bf16(*factors.at(line, group)),
                        Dtype::F16 => half::from_f16(*factors.at(line, group)),
                        _ => *factors.at::<f32>(line, group),
                    });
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

#[inline(always)]
fn decode_group<const BITS: usize>(codes: &[u8], scale: f32, bias: f32, values: &mut [f32]) {
    for (codes, values) in codes.chunks_exact(4 * BITS).zip(values.as_chunks_mut::<32>().0) {
        let unpacked: [u8; 32] = std::array::from_fn(|place| {
            (codes[place * BITS / 8] >> (place * BITS % 8)) & (u8::MAX >> (8 - BITS))
        });
        *values = unpacked.map(|code| f32::from(code) * scale + bias);
    }
}
