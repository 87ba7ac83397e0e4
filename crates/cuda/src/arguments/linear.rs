//! The structures of `kernels/linear/`.

use super::declare::{List, structs};
use super::{Divisor, IndexPairs};
use crate::driver::Address;

structs! {
    struct Line { words: Address, scales: Address, biases: Address }
    struct Tap { first: Line, steps: [usize; 2] }
    struct Branch { taps: [Tap; 2], tap_count: usize, first_block: usize, points: usize, inner: Divisor }
    struct Track { data: Address, strides: [isize; 3] }
    struct Linear {
        branches: List<Branch, 4>,
        x: Address, height: usize, chunks: usize, x_stride: usize,
        slots: usize, split: usize, ahead: usize, settled: bool,
        indices: Option<IndexPairs> where INDEX,
        matrix_step: Option<usize> where INDEX,
        tracks: List<Track, 16>,
        constants: List<u64, 16>,
    }
    struct GroupedGemm {
        weights: Line, x: Address, out: Address, members: Address, tiles: Address,
        products: usize, height: usize, depth: usize, width: usize, matrix_step: usize, indices: IndexPairs,
    }
    struct Dequantize { weights: Line, out: Address, chunks: usize }
}
