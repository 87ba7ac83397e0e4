//! Attention on Hopper, whose 16-bit kernels fetch their tiles through TMA.

use unipool_ir::{Dtype, Layout, Result};
use unipool_runtime::Operand;

use super::{HOPPER_TILE, NARROW, Problem, TILE, WIDE};
use crate::arguments::{AttentionWithMaps, TensorMap};
use crate::driver::Address;
use crate::library::functions;
use crate::memory::address;
use crate::source::{File, Module};

functions! {
    struct Tma in ["libcuda.so.1"], after [];
    fn cuTensorMapEncodeTiled(*mut TensorMap, i32, u32, Address, *const u64, *const u64, *const u32, *const u32, i32, i32, i32, i32) -> i32;
}

// What `cuTensorMapEncodeTiled` is asked for. Any 16-bit float moves as an integer, and zeros lie out of bounds.
const UINT16: i32 = 1;
const INTERLEAVE_NONE: i32 = 0;
const SWIZZLE_128B: i32 = 3;
const L2_PROMOTION_128B: i32 = 2;
const OOB_FILL_NONE: i32 = 0;

/// The warpgroups of a block that multiply, beside one that fetches; and the blocks on a multiprocessor.
#[derive(Clone, Copy)]
pub(crate) struct Warpgroups {
    pub consumers: usize,
    pub blocks: usize,
}

impl Warpgroups {
    /// The queries, or keys, that a block holds.
    pub(super) fn rows(self) -> usize {
        TILE * self.consumers
    }

    pub(super) fn threads(self) -> usize {
        128 * (self.consumers + 1)
    }

    pub(crate) fn module(self, module: Module) -> Module {
        module.with("CONSUMERS", self.consumers).with("BLOCKS", self.blocks)
    }
}

impl Problem<'_> {
    /// Heads of one panel leave room for several `blocks`, which hide each other's start and end.
    pub(super) fn warpgroups(&self, blocks: usize) -> Warpgroups {
        if self.features.iter().all(|&features| features <= 64) {
            Warpgroups { consumers: 1, blocks }
        } else {
            Warpgroups { consumers: 2, blocks: 1 }
        }
    }

    /// The tensor maps for tiles of so many lines of these operands, if Hopper's kernels suit them and the problem.
    pub(super) fn tensor_maps<const N: usize>(
        &self,
        tiles: [(&Operand, usize); N],
    ) -> Option<[TensorMap; N]> {
        let suits = self.on.device.capability == 90 && self.queries > TILE && self.fits(8, WIDE);
        let maps = suits.then(|| tiles.map(tensor_map))?;
        maps.iter().all(Option::is_some).then(|| maps.map(|map| map.expect("all are there")))
    }

    /// Whether it ran: TMA does not take every layout.
    pub(super) fn on_hopper(&self, output: &Operand) -> Result<bool> {
        let (on, [depth, width]) = (self.on, self.features.map(|features| features.div_ceil(64)));
        let keys = if self.fits(8, NARROW) { HOPPER_TILE } else { HOPPER_TILE / 2 };
        let ([q, k, v], groups) = (&self.main, self.warpgroups(2));
        let Some([q, k, v]) = self.tensor_maps([(q, groups.rows()), (k, keys), (v, keys)]) else {
            return Ok(false);
        };
        // One tile of queries and two each of keys and values, in panels of 64 features, and room to align them.
        let shared = 128 * (groups.rows() * depth + 2 * keys * (depth + width)) + 1024;
        let arguments = AttentionWithMaps { q, k, v, p: self.arguments(Some(output), None) };
        let module = groups.module(self.module(File::AttentionHopper));
        let blocks = [self.bands(groups.rows()), 1];
        on.grid(&module, c"attend_hopper", blocks, groups.threads(), shared, &arguments).map(|()| true)
    }

    /// Whether it ran. The features are multiples of 16, and aligned.
    pub(super) fn on_hopper_in_tf32(&self, output: &Operand) -> Result<bool> {
        let (on, [depth, width]) = (self.on, self.features);
        let is_tf32 = output.dtype == Dtype::F32 && !self.is_exact();
        if on.device.capability != 90 || !is_tf32 || self.queries <= TILE || depth.max(width) > NARROW {
            return Ok(false);
        }
        let floats = (HOPPER_TILE + TILE) * depth.next_multiple_of(32) + TILE * width.next_multiple_of(64);
        let module = self.module(File::AttentionHopperTf32);
        let arguments = self.arguments(Some(output), None);
        let shared = floats * size_of::<f32>();
        on.grid(&module, c"attend_hopper", [self.bands(HOPPER_TILE), 1], 2 * HOPPER_TILE, shared, &arguments)
            .map(|()| true)
    }
}

/// What Hopper's TMA needs to fetch swizzled tiles of so many lines, if it can.
fn tensor_map((operand, lines): (&Operand, usize)) -> Option<TensorMap> {
    let Layout { shape, strides, .. } = &operand.layout;
    let step = |axis: usize| match shape[axis] {
        1 => Some(16),
        _ => u64::try_from(2 * strides[axis]).ok().filter(|&bytes| bytes > 0),
    };
    let (lengths, steps) = ([3, 2, 1, 0].map(|axis| shape[axis] as u64), [step(2)?, step(1)?, step(0)?]);
    let api = Tma::get().ok()?;
    let tile = [64, lines as u32, 1, 1];
    let mut map = TensorMap { words: [0; 16] };
    // SAFETY: the lists are as long as four axes need.
    let status = unsafe {
        (api.cuTensorMapEncodeTiled)(
            &mut map,
            UINT16,
            4,
            address(operand),
            lengths.as_ptr(),
            steps.as_ptr(),
            tile.as_ptr(),
            [1; 4].as_ptr(),
            INTERLEAVE_NONE,
            SWIZZLE_128B,
            L2_PROMOTION_128B,
            OOB_FILL_NONE,
        )
    };
    (status == 0).then_some(map)
}
