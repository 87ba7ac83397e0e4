//! The quantized types of ggml that stay packed. Each is a run of fixed-size blocks.

use unipool_ir::f16;

/// The weights in a block of an [`Affine`] type.
pub(super) const GROUP: usize = 32;

pub(super) fn half(block: &[u8], at: usize) -> f32 {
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
