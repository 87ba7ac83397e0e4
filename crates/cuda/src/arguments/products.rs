//! The structures of the kernels for products and convolutions.

use super::declare::structs;
use super::{Divisor, Report, Walk};
use crate::driver::Address;

structs! {
    struct IndexSide { data: Address, length: usize }
    struct IndexPairs { sides: [IndexSide; 2], walk: Walk, report: Report }

    /// `Result` in `tiles.cuh`.
    struct TiledResult { out: Address, m: usize, n: usize, k: usize, batch_step: usize, row_step: usize }
    struct Matrix { data: Address, row_step: isize, column_step: isize }
    struct Gathered { indices: IndexPairs, matrix_steps: [isize; 2] }
    struct Segments { bounds: Address, report: Report }
    struct Matmul {
        result: TiledResult,
        sides: [Matrix; 2],
        stack: usize,
        gathered: Option<Gathered> where INDEX,
        segments: Option<Segments> where SEGMENTS,
        batches: Option<Walk> where BATCH_RANK,
    }
    struct SmallGemm {
        output: Address, a: Address, b: Address,
        rows: usize, columns: usize, depth: usize, a_pitch: usize, b_pitch: usize,
    }

    struct Thin { data: Address, strides: [isize; 2] }
    struct Expand { output: Address, a: Thin, b: Thin, rows: usize, columns: usize, rank: usize }
    struct Project {
        output: Address, x: Address, thin: Thin,
        rows: usize, depth: usize, rank: usize, pitch: isize, output_strides: [isize; 2], depth_of_part: usize,
    }

    struct ConvAxis { input: Divisor, window: Divisor, output: Divisor, stride: Divisor, dilation: usize, padding: usize }
    struct Conv {
        result: TiledResult, a: Address, b: Address,
        channels: Divisor, filters: Divisor, groups: usize, taps: usize, axes: [ConvAxis; 3],
    }
    struct DepthwiseAxis { written: Divisor, stride: Divisor, read: usize, window: usize, dilation: usize, padding: usize }
    struct Depthwise {
        image: Address, weight: Address, out: Address,
        packs: Divisor, count: usize, line_length: usize, axes: [DepthwiseAxis; 3],
    }
}
