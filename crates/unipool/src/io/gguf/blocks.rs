//! ggml's quantized types, each a run of fixed-size blocks.

use unipool_ir::f16;

/// The weights in a block of an [`Affine`] type.
pub(super) const GROUP: usize = 32;

fn half(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

/// The types that are `scale * q + bias` over a group, as MLX's quantization is, and so stay packed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Affine {
    Q4_0 = 2,
    Q4_1 = 3,
    Q8_0 = 8,
}

impl Affine {
    pub(super) fn from_code(code: u32) -> Option<Self> {
        [Self::Q4_0, Self::Q4_1, Self::Q8_0].into_iter().find(|&kind| kind as u32 == code)
    }

    pub(super) fn packed_bytes(self) -> usize {
        if self == Self::Q8_0 { GROUP } else { GROUP / 2 }
    }

    pub(super) fn block_bytes(self) -> usize {
        self.packed_bytes() + if self == Self::Q4_1 { 4 } else { 2 }
    }

    /// The bias that goes with `scale`, for the types that store none.
    pub(super) fn implied_bias(self, scale: f32) -> f16 {
        f16::from_f32(scale * if self == Self::Q8_0 { -128.0 } else { -8.0 })
    }

    pub(super) fn bias(self, block: &[u8]) -> f16 {
        if self == Self::Q4_1 { f16::from_f32(half(block, 2)) } else { self.implied_bias(half(block, 0)) }
    }

    /// MLX packs neighbours into a byte, where ggml packs weight `i` with weight `i + 16`.
    pub(super) fn unpack(self, block: &[u8], packed: &mut [u8]) {
        let stored = &block[block.len() - packed.len()..];
        let weight = |i: usize| stored[i % 16] >> (i / 16 * 4) & 15;
        for (i, byte) in packed.iter_mut().enumerate() {
            *byte =
                if self == Self::Q8_0 { stored[i] ^ 0x80 } else { weight(2 * i) | weight(2 * i + 1) << 4 };
        }
    }

    /// The inverse of [`Affine::unpack`].
    pub(super) fn pack(self, packed: &[u8]) -> impl Iterator<Item = u8> {
        let weight = |i: usize| packed[i / 2] >> (i % 2 * 4) & 15;
        (0..packed.len())
            .map(move |i| if self == Self::Q8_0 { packed[i] ^ 0x80 } else { weight(i) | weight(i + 16) << 4 })
    }
}

/// A type that is expanded to `float16`.
#[derive(Clone, Copy)]
pub(super) struct Expanded {
    pub(super) weights: usize,
    pub(super) block_bytes: usize,
    /// One weight of a block, by its number.
    pub(super) weight: fn(&[u8], usize) -> f32,
}

impl Expanded {
    pub(super) fn from_code(code: u32) -> Option<Self> {
        let (weights, block_bytes, weight): (_, _, fn(&[u8], usize) -> f32) = match code {
            6 => (32, 22, |block, i| half(block, 0) * (five_bits(&block[2..], i) - 16.0)),
            7 => (32, 24, |block, i| half(block, 0) * five_bits(&block[4..], i) + half(block, 2)),
            10 => (256, 84, q2_k),
            11 => (256, 110, q3_k),
            12 => (256, 144, |block, i| with_six_bit_scales(block, i, nibble(&block[16..], i))),
            13 => (256, 176, |block, i| {
                with_six_bit_scales(block, i, nibble(&block[48..], i) | bit(&block[16..], i) << 4)
            }),
            14 => (256, 210, q6_k),
            _ => return None,
        };
        Some(Self { weights, block_bytes, weight })
    }
}

/// Four bytes of high bits, then sixteen of nibbles.
fn five_bits(bytes: &[u8], i: usize) -> f32 {
    f32::from(bytes[4 + i % 16] >> (i / 16 * 4) & 15 | (bytes[i / 8] >> (i % 8) & 1) << 4)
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
