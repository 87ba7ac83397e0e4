//! The quantized types of ggml that no kernel reads, and that are expanded to 16-bit floats.

use unipool_ir::Dtype;

use super::blocks::half;
use super::codebooks::{IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};

#[derive(Clone, Copy)]
pub(super) struct Expanded {
    pub(super) weights: usize,
    pub(super) block_bytes: usize,
    pub(super) dtype: Dtype,
    /// One weight of a block, by its number.
    pub(super) weight: fn(&[u8], usize) -> f32,
}

impl Expanded {
    pub(super) fn named(name: &str) -> Option<Self> {
        let (weights, block_bytes, weight): (_, _, fn(&[u8], usize) -> f32) = match name {
            "Q5_0" => (32, 22, |block, i| half(block, 0) * (five_bits(&block[2..], i) - 16.0)),
            "Q5_1" => (32, 24, |block, i| half(block, 0) * five_bits(&block[4..], i) + half(block, 2)),
            "Q2_K" => (256, 84, q2_k),
            "Q3_K" => (256, 110, q3_k),
            "Q4_K" => (256, 144, |block, i| with_six_bit_scales(block, i, nibble(&block[16..], i))),
            "Q5_K" => (256, 176, |block, i| {
                with_six_bit_scales(block, i, nibble(&block[48..], i) | bit(&block[16..], i) << 4)
            }),
            "Q6_K" => (256, 210, q6_k),
            "IQ1_S" => (256, 50, iq1_s),
            "IQ1_M" => (256, 56, iq1_m),
            "IQ2_XXS" => (256, 66, iq2_xxs),
            "IQ2_XS" => (256, 74, iq2_xs),
            "IQ2_S" => (256, 82, iq2_s),
            "IQ3_XXS" => (256, 98, iq3_xxs),
            "IQ3_S" => (256, 110, iq3_s),
            "IQ4_NL" => (32, 18, |block, i| half(block, 0) * IQ4_LEVELS[split_nibble(&block[2..], 32, i)]),
            "IQ4_XS" => (256, 136, iq4_xs),
            "TQ1_0" => (256, 54, tq1_0),
            "TQ2_0" => (256, 66, |block, i| half(block, 64) * (f32::from(two_bits(block, i)) - 1.0)),
            "MXFP4" => (32, 17, mxfp4),
            "NVFP4" => (64, 36, nvfp4),
            _ => return None,
        };
        // The products of small floats are exact in `bfloat16`, and may lie beyond the range of `float16`.
        let dtype = if name.ends_with("FP4") { Dtype::BF16 } else { Dtype::F16 };
        Some(Self { weights, block_bytes, dtype, weight })
    }
}

/// `width` bits, at most nine, from bit `start` of a little-endian stream.
fn bits(bytes: &[u8], start: usize, width: usize) -> usize {
    let pair = u16::from_le_bytes([bytes[start / 8], bytes[(start + width - 1) / 8]]);
    usize::from(pair) >> (start % 8) & ((1 << width) - 1)
}

/// Of each `run` of weights, the first half is in the low nibbles and the second in the high ones.
fn split_nibble(bytes: &[u8], run: usize, i: usize) -> usize {
    let length = run / 2;
    usize::from(bytes[i / run * length + i % length] >> (i % run / length * 4) & 15)
}

/// Four bytes of high bits, then sixteen of nibbles.
fn five_bits(bytes: &[u8], i: usize) -> f32 {
    f32::from((split_nibble(&bytes[4..], 32, i) | bits(bytes, i, 1) << 4) as u8)
}

// In the K types, each run of 32 bytes holds several runs of 32 weights, one in each field of its bytes.

fn bit(bytes: &[u8], i: usize) -> u8 {
    bytes[i % 32] >> (i / 32) & 1
}

fn two_bits(bytes: &[u8], i: usize) -> u8 {
    bytes[i / 128 * 32 + i % 32] >> (i % 128 / 32 * 2) & 3
}

fn nibble(bytes: &[u8], i: usize) -> u8 {
    bytes[i / 64 * 32 + i % 32] >> (i % 64 / 32 * 4) & 15
}

fn q2_k(block: &[u8], i: usize) -> f32 {
    let (scale, least) = (block[i / 16] & 15, block[i / 16] >> 4);
    half(block, 80) * f32::from(scale) * f32::from(two_bits(&block[16..], i))
        - half(block, 82) * f32::from(least)
}

fn q3_k(block: &[u8], i: usize) -> f32 {
    let (scales, group) = (&block[96..108], i / 16);
    let scale =
        scales[group % 8] >> (group / 8 * 4) & 15 | (scales[8 + group % 4] >> (group / 4 * 2) & 3) << 4;
    half(block, 108)
        * (f32::from(scale) - 32.0)
        * (f32::from(two_bits(&block[32..], i) | bit(block, i) << 2) - 4.0)
}

fn with_six_bit_scales(block: &[u8], i: usize, quantized: u8) -> f32 {
    let (bytes, group) = (&block[4..16], i / 32);
    let (scale, least) = match group.checked_sub(4) {
        None => (bytes[group] & 63, bytes[group + 4] & 63),
        Some(low) => {
            (bytes[group + 4] & 15 | bytes[low] >> 6 << 4, bytes[group + 4] >> 4 | bytes[group] >> 6 << 4)
        }
    };
    half(block, 0) * f32::from(scale) * f32::from(quantized) - half(block, 2) * f32::from(least)
}

fn q6_k(block: &[u8], i: usize) -> f32 {
    let low = block[i / 128 * 64 + i % 64] >> (i % 128 / 64 * 4) & 15;
    let quantized = f32::from(low | two_bits(&block[128..], i) << 4) - 32.0;
    half(block, 208) * f32::from(block[192 + i / 16] as i8) * quantized
}

// In IQ1 to IQ3, each run of eight or four weights is a vector of a codebook, times a scale and signs.

fn sign(bit: usize) -> f32 {
    if bit == 0 { 1.0 } else { -1.0 }
}

/// Eight signs are stored as seven, since an even number of them is negative.
fn even_sign(bytes: &[u8], start: usize, i: usize) -> f32 {
    let seven = bits(bytes, start, 7);
    sign((seven | (seven.count_ones() as usize & 1) << 7) >> (i % 8) & 1)
}

/// Scales are odd numbers.
fn odd(number: usize) -> f32 {
    (2 * number + 1) as f32
}

fn iq1_s(block: &[u8], i: usize) -> f32 {
    let group = &block[34 + i / 32 * 2..];
    let vector = usize::from(block[2 + i / 8]) | bits(group, i / 8 % 4 * 3, 3) << 8;
    half(block, 0) * odd(bits(group, 12, 3)) * (IQ1_S.get(vector, i % 8) + sign(bits(group, 15, 1)) / 8.0)
}

fn iq1_m(block: &[u8], i: usize) -> f32 {
    let (high, scales) = (bits(&block[32..], i / 8 * 4, 4), &block[48..]);
    // The block's own scale is spread over the top nibbles of the four words of scales.
    let whole = [scales[1] >> 4 | scales[3] & 0xf0, scales[5] >> 4 | scales[7] & 0xf0];
    let scale = half(&whole, 0) * odd(bits(scales, i / 64 * 16 + i / 16 % 4 * 3, 3));
    scale * (IQ1_S.get(usize::from(block[i / 8]) | (high & 7) << 8, i % 8) + sign(high >> 3) / 8.0)
}

fn iq2_xxs(block: &[u8], i: usize) -> f32 {
    let (group, run) = (&block[2 + i / 32 * 8..], i / 8 % 4);
    let scale = half(block, 0) * odd(bits(group, 60, 4)) / 8.0;
    scale * IQ2_XXS.get(group[run].into(), i % 8) * even_sign(group, 32 + run * 7, i)
}

fn iq2_xs(block: &[u8], i: usize) -> f32 {
    let run = &block[2 + i / 8 * 2..];
    let scale = half(block, 0) * odd(bits(&block[66..], i / 16 * 4, 4)) / 8.0;
    scale * IQ2_XS.get(bits(run, 0, 9), i % 8) * even_sign(run, 9, i)
}

fn iq2_s(block: &[u8], i: usize) -> f32 {
    let vector = usize::from(block[2 + i / 8]) | bits(&block[66..], i / 8 * 2, 2) << 8;
    let scale = half(block, 0) * odd(bits(&block[74..], i / 16 * 4, 4)) / 8.0;
    scale * IQ2_S.get(vector, i % 8) * sign(bits(&block[34..], i, 1))
}

fn iq3_xxs(block: &[u8], i: usize) -> f32 {
    let group = &block[66 + i / 32 * 4..];
    let scale = half(block, 0) * odd(bits(group, 28, 4)) / 4.0;
    scale * IQ3_XXS.get(block[2 + i / 4].into(), i % 4) * even_sign(group, i / 8 % 4 * 7, i)
}

fn iq3_s(block: &[u8], i: usize) -> f32 {
    let vector = usize::from(block[2 + i / 4]) | bits(&block[66..], i / 4, 1) << 8;
    let scale = half(block, 0) * odd(bits(&block[106..], i / 32 * 4, 4));
    scale * IQ3_S.get(vector, i % 4) * sign(bits(&block[74..], i, 1))
}

const IQ4_LEVELS: [f32; 16] = [
    -127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0, 89.0, 113.0,
];

fn iq4_xs(block: &[u8], i: usize) -> f32 {
    let scale = bits(&block[4..], i / 32 * 4, 4) | bits(&block[2..], i / 32 * 2, 2) << 4;
    half(block, 0) * (scale as f32 - 32.0) * IQ4_LEVELS[split_nibble(&block[8..], 32, i)]
}

/// A byte is a fraction whose first digits in base three are weights, of runs of 32, 16 and 4 bytes.
fn tq1_0(block: &[u8], i: usize) -> f32 {
    let (byte, digit) = match i {
        ..160 => (i % 32, i / 32),
        160..240 => (32 + i % 16, (i - 160) / 16),
        _ => (48 + i % 4, (i - 240) / 4),
    };
    let fraction = u16::from(block[byte].wrapping_mul(3u8.pow(digit as u32)));
    half(block, 52) * (f32::from((fraction * 3) >> 8) - 1.0)
}

fn e2m1(code: usize) -> f32 {
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0][code & 7] * sign(code >> 3)
}

fn mxfp4(block: &[u8], i: usize) -> f32 {
    let scale = f64::from_bits((u64::from(block[0]) + 1023 - 127) << 52);
    (scale * f64::from(e2m1(split_nibble(&block[1..], 32, i)))) as f32
}

/// The scales are E4M3 floats without a sign, whose NaN counts as zero.
fn nvfp4(block: &[u8], i: usize) -> f32 {
    let code = u32::from(block[i / 16]);
    let units = match code >> 3 & 15 {
        _ if code == 0x7f => 0,
        0 => code & 7,
        exponent => (8 | code & 7) << (exponent - 1),
    };
    units as f32 / 512.0 * e2m1(split_nibble(&block[4..], 16, i))
}
