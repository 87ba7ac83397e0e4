//! The structures of `prelude.cuh`, and those of the kernels at the top of `kernels/` that need no file of their own.

use super::declare::{List, structs};
use crate::driver::Address;

structs! {
    struct Divisor { value: usize, magic: u64, shift: u64 }
    struct WalkAxis { length: Divisor, strides: List<isize, 4> }
    struct Walk { axes: List<WalkAxis, 2> }
    struct Report { words: Address }

    struct IndexArray { data: Address, length: usize, stride: isize }
    struct Indexing {
        indices: List<IndexArray, 2>, positions: Walk, within: Walk, slice_size: Divisor, count: usize, report: Report,
    }
    struct Gather { indexing: Indexing, source: Address, out: Address }
    struct Scatter {
        indexing: Indexing, updates: Address, target: Address, owners: Address, totals: Address, phase: usize,
    }

    struct ScatterWide {
        indexing: Indexing, updates: Address, target: Address, tallies: Address, records: Address,
        links: Address, named: Address, crowded: Address, totals: Address,
    }

    struct Hermitian { spectrum: Address, rows: usize, columns: usize, length: usize, ends: usize, count: usize }
    struct Scan {
        input: Address, out: Address, totals: Address, before: Address,
        size: usize, inner: usize, chunk: usize, chunks: usize, count: usize,
        reverse: bool, inclusive: bool, identity: u64,
    }
    struct Search { rows: Address, values: Address, out: Address, size: usize, each: usize, count: usize, right: bool }
    struct Sort {
        input: Address, runs: Address, merged: Address, positions: Address, values: Address,
        rows: usize, size: usize, run: usize,
    }
}

impl Divisor {
    pub(crate) fn new(value: usize) -> Self {
        let unipool_codegen::Divisor { magic, shift } = unipool_codegen::Divisor::new(value);
        Self { value, magic: magic.into(), shift: shift.into() }
    }
}

impl Walk {
    /// With [`rank`] axes.
    pub(crate) fn new(walk: &unipool_ir::Walk) -> Self {
        let axis = |axis: usize| WalkAxis {
            length: Divisor::new(walk.shape.get(axis).copied().unwrap_or(1)),
            strides: walk.strides.iter().map(|strides| strides.get(axis).copied().unwrap_or(0)).collect(),
        };
        Self { axes: (0..rank(walk)).map(axis).collect() }
    }
}

/// The axes of a walk in a kernel, which cannot have none.
pub(crate) fn rank(walk: &unipool_ir::Walk) -> usize {
    walk.shape.len().max(1)
}
