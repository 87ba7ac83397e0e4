//! The shapes of the blocks that multiply with `mma`. `tiles.cuh` says what the terms mean.

use unipool_ir::Dtype;

use super::{NARROW, TILE, WIDE};
use crate::routines::linear::tiling::Hardware;
use crate::source::Module;

/// The shared memory that a kernel declares for itself.
const STATIC_SHARED: usize = 1 << 10;

#[derive(Clone, Copy)]
pub(crate) struct Tiles {
    /// The queries, or keys, that a block holds.
    pub rows: usize,
    keys: usize,
    /// The queries that the dK/dV pass takes at a time.
    step: usize,
    resident: bool,
    /// Whether the cotangents of keys and values have blocks of their own.
    pub apart: bool,
    /// The bytes of dynamic shared memory.
    pub shared: usize,
}

/// The bytes of a line in shared memory, if there is a kernel for it.
fn pitch(on: Hardware, dtype: Dtype, [depth, width]: [usize; 2]) -> Option<usize> {
    let features = depth.max(width).next_multiple_of(16);
    (on.capability >= 80 && features <= WIDE).then(|| features * dtype.size() + 16)
}

impl Tiles {
    pub(crate) fn forward(on: Hardware, dtype: Dtype, features: [usize; 2]) -> Option<Self> {
        let (pitch, resident) = (pitch(on, dtype, features)?, dtype == Dtype::F32);
        let tiles = |[rows, keys]: [usize; 2]| {
            let shared = (2 * keys + if resident { rows } else { 0 }) * pitch;
            Self { rows, keys, step: 0, resident, apart: false, shared }
        };
        let shapes: &[_] = match features[0].max(features[1]) {
            _ if !resident => &[[TILE, TILE]],
            ..=64 => &[[128, 64]],
            _ => &[[64, 32], [32, 32]],
        };
        shapes.iter().copied().map(tiles).find(|tiles| tiles.shared + STATIC_SHARED <= on.shared_memory)
    }

    pub(crate) fn backward(on: Hardware, dtype: Dtype, [depth, width]: [usize; 2]) -> Option<Self> {
        let (pitch, features) = (pitch(on, dtype, [depth, width])?, depth.max(width));
        let resident = dtype == Dtype::F32 || features > NARROW;
        // What fits the registers beside the sums.
        let [keys, step] = match (resident, features) {
            (false, ..=64) => [TILE, 64],
            (false, _) | (true, ..=64) => [TILE, 32],
            (true, _) => [32, 16],
        };
        let tiles = |rows: usize| {
            let shared = ((2 * keys).max(4 * step) + if resident { 2 * rows } else { 0 }) * pitch;
            Self { rows, keys, step, resident, apart: depth + width > 2 * NARROW, shared }
        };
        let is_whole = depth.is_multiple_of(16) && width.is_multiple_of(16);
        [TILE, TILE / 2]
            .map(tiles)
            .into_iter()
            .find(|tiles| is_whole && tiles.shared + STATIC_SHARED <= on.shared_memory)
    }

    pub(crate) fn threads(self) -> usize {
        2 * self.rows
    }

    /// Unless it is `exact`, `float32` is rounded to TF32.
    pub(crate) fn module(self, module: Module, exact: bool) -> Module {
        module
            .with("ROWS", self.rows)
            .with("KEYS", self.keys)
            .with("STEP", self.step)
            .with("RESIDENT", self.resident)
            .with("APART", self.apart)
            .with("EXACT", exact)
    }
}
