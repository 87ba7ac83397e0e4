//! Attention on Hopper, whose 16-bit kernels fetch their tiles through TMA.

use std::ffi::c_void;

use unipool_ir::{Dtype, Layout, Result};
use unipool_runtime::Operand;

use super::{HOPPER_TILE, NARROW, Problem, TILE, WIDE};
use crate::arguments::Arguments;
use crate::driver::Address;
use crate::library::functions;
use crate::memory::address;
use crate::source::File;

functions! {
    struct Tma in ["libcuda.so.1"], after [];
    fn cuTensorMapEncodeTiled(*mut c_void, i32, u32, Address, *const u64, *const u64, *const u32, *const u32, i32, i32, i32, i32) -> i32;
}

/// Two warpgroups that multiply, and one that fetches.
pub(super) const THREADS: usize = 384;

impl Problem<'_> {
    /// The tensor maps for tiles of so many lines of these operands, if Hopper's kernels suit them and the problem.
    pub(super) fn tensor_maps<'a>(
        &self,
        tiles: impl IntoIterator<Item = (&'a Operand<'a>, usize)>,
    ) -> Option<Arguments> {
        let suits = self.on.device.capability == 90 && self.queries > TILE && self.fits(8, WIDE);
        suits.then(|| tiles.into_iter().try_fold(Arguments::default(), with_tensor_map))?
    }

    /// Whether it ran: TMA does not take every layout.
    pub(super) fn on_hopper(&self, output: &Operand) -> Result<bool> {
        let (on, [depth, width]) = (self.on, self.features.map(|features| features.div_ceil(64)));
        let keys = if self.fits(8, NARROW) { HOPPER_TILE } else { HOPPER_TILE / 2 };
        let Some(maps) = self.tensor_maps(self.main.iter().zip([HOPPER_TILE, keys, keys])) else {
            return Ok(false);
        };
        // One tile of queries and two each of keys and values, in panels of 64 features, and room to align them.
        let shared = 128 * (HOPPER_TILE * depth + 2 * keys * (depth + width)) + 1024;
        // A structure with tensor maps is a multiple of their alignment long.
        let arguments = self.arguments(maps, Some(output), None).words([0; 8]);
        let function = on.device.hand_written(&self.module(File::AttentionHopper), c"attend_hopper")?;
        on.start(function, [self.bands(HOPPER_TILE), 1], THREADS, shared, &arguments).map(|()| true)
    }

    /// Whether it ran. The features are multiples of 16, and aligned.
    pub(super) fn on_hopper_in_tf32(&self, output: &Operand) -> Result<bool> {
        let (on, [depth, width]) = (self.on, self.features);
        let is_tf32 = output.dtype == Dtype::F32 && !self.is_exact();
        if on.device.capability != 90 || !is_tf32 || self.queries <= TILE || depth.max(width) > NARROW {
            return Ok(false);
        }
        let floats = (HOPPER_TILE + TILE) * depth.next_multiple_of(32) + TILE * width.next_multiple_of(64);
        let function = on.device.hand_written(&self.module(File::AttentionHopperTf32), c"attend_hopper")?;
        let arguments = self.arguments(Arguments::default(), Some(output), None);
        on.start(
            function,
            [self.bands(HOPPER_TILE), 1],
            2 * HOPPER_TILE,
            floats * size_of::<f32>(),
            &arguments,
        )
        .map(|()| true)
    }
}

/// Adds what Hopper's TMA needs to fetch swizzled tiles of so many lines, if it can.
fn with_tensor_map(arguments: Arguments, (operand, lines): (&Operand, usize)) -> Option<Arguments> {
    #[repr(align(64))]
    struct TensorMap([u64; 16]);
    let Layout { shape, strides, .. } = &operand.layout;
    let step = |axis: usize| match shape[axis] {
        1 => Some(16),
        _ => u64::try_from(2 * strides[axis]).ok().filter(|&bytes| bytes > 0),
    };
    let (lengths, steps) = ([3, 2, 1, 0].map(|axis| shape[axis] as u64), [step(2)?, step(1)?, step(0)?]);
    let (api, tile, mut map) = (Tma::get().ok()?, [64, lines as u32, 1, 1], TensorMap([0; 16]));
    // SAFETY: the lists are as long as four axes need. The numbers ask for 16-bit elements, no interleaving,
    // a swizzle and cache lines of 128 bytes, and zeros out of bounds.
    let status = unsafe {
        let (to, from) = ((&raw mut map).cast(), address(operand));
        (api.cuTensorMapEncodeTiled)(
            to,
            1,
            4,
            from,
            lengths.as_ptr(),
            steps.as_ptr(),
            tile.as_ptr(),
            [1; 4].as_ptr(),
            0,
            3,
            2,
            0,
        )
    };
    (status == 0).then(|| arguments.words(map.0))
}
