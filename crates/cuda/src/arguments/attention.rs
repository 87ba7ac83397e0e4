//! The structures of `kernels/attention/`.

use unipool_runtime::Operand;

use super::declare::structs;
use crate::driver::Address;
use crate::memory::address;

structs! {
    struct Lines { data: Address, strides: [isize; 4] }
    struct Attention {
        q: Lines, k: Lines, v: Lines, mask: Lines, sinks: Address, out: Address, partial: Address,
        heads: usize, sharing: usize, queries: usize, keys: usize, before: usize, after: usize, splits: usize,
        scale_bits: u64,
        factors: Option<[[Lines; 2]; 2]> where BITS,
    }
    struct Backward {
        forward: Attention, result: Lines, cotangent: Lines, of_q: Address, of_k: Address, of_v: Address, rows: Address,
        splits: usize,
    }
    struct PackMask {
        mask: Address, strides: [isize; 4], out: Address,
        heads: usize, queries: usize, keys: usize, rows: usize, pitch: usize,
    }

    /// `CUtensorMap`, which is opaque.
    #[repr(C, align(64))]
    struct TensorMap { words: [u64; 16] }
    struct AttentionWithMaps { q: TensorMap, k: TensorMap, v: TensorMap, p: Attention }
    struct BackwardWithMaps { q: TensorMap, k: TensorMap, v: TensorMap, cotangent: TensorMap, b: Backward }
}

impl Lines {
    pub(crate) const NULL: Self = Self { data: 0, strides: [0; 4] };

    pub(crate) fn of(operand: &Operand) -> Self {
        Self { data: address(operand), strides: [0, 1, 2, 3].map(|axis| operand.layout.strides[axis]) }
    }
}
