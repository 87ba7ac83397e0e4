//! Convolutions with one filter for each channel, vectorised across the channels.
#![allow(clippy::needless_range_loop, reason = "constant indices are what keeps arrays in registers")]

use unipool_ir::Result;
use unipool_runtime::Scratch;

use super::{Pass, Weights};
use crate::memory::{Address, Converter, Grid};
use crate::simd::{Vector, VectorKernel, dispatch};
use crate::threads::share_ranges;

/// The sums that are kept in registers.
const TOGETHER: usize = 8;
const PIXELS: usize = 64;

/// # Safety
/// The pass and the weights must be in bounds.
pub(super) unsafe fn run(pass: &Pass, weights: &Weights, scratch: &dyn Scratch) -> Result<()> {
    let (channels, size) = (pass.groups, pass.dtype.size());
    let packed = Grid::rows(Address::lent(scratch, pass.taps.len().max(1) * channels, size)?, channels);
    let widen = Converter::new(weights.dtype, pass.dtype);
    for (line, &(_, tap)) in pass.taps.iter().enumerate() {
        let from = Grid { across: weights.group_step as isize, ..weights.matrix(0, tap) };
        // SAFETY: each channel has this tap.
        unsafe { widen.copy(from, packed.from(line, 0, size), 1, channels) };
    }
    share_ranges(pass.sources.size(), (pass.taps.len() + 4) * channels.div_ceil(8), &|pixels| {
        let mut offsets = [0; TOGETHER];
        for run in pass.targets.runs(pixels.clone()) {
            for done in (0..run.length).step_by(TOGETHER) {
                let count = TOGETHER.min(run.length - done);
                pass.locate(pixels.start + run.skipped + done, &mut offsets[..count]);
                let target =
                    Grid { start: pass.target.step(run.offset, size), down: pass.targets.stride, across: 1 };
                let filter =
                    Filter { pass, weights: packed, offsets, target: target.from(done, 0, size), count };
                // SAFETY: the pass is in bounds, and these pixels are this thread's.
                unsafe { dispatch(pass.dtype, filter) };
            }
        }
        Ok(())
    })
}

/// Computes `count` pixels. Further offsets are stale but in bounds.
struct Filter<'a> {
    pass: &'a Pass,
    weights: Grid,
    offsets: [isize; TOGETHER],
    target: Grid,
    count: usize,
}

impl VectorKernel for Filter<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let (Self { pass, weights, offsets, target, count }, size) = (self, size_of::<V::Lane>());
        for channel in (0..pass.groups).step_by(V::LANES) {
            let lanes = V::LANES.min(pass.groups - channel);
            // SAFETY: the caller's promise.
            unsafe {
                let mut sums = [V::zero(); TOGETHER];
                for (line, &(tap, _)) in pass.taps.iter().enumerate() {
                    let weight = V::load_some(weights.from(line, 0, size).start, channel, lanes);
                    for i in 0..TOGETHER {
                        sums[i] = V::load_some(pass.source.step(tap + offsets[i], size), channel, lanes)
                            .mul_add(weight, sums[i]);
                    }
                }
                for i in 0..TOGETHER {
                    if i < count {
                        sums[i].store_some(target.from(i, 0, size).start, channel, lanes);
                    }
                }
            }
        }
    }
}

/// Sums source times target over each `span` of pixels, into that span's lines of `partials`.
///
/// # Safety
/// The pass must be in bounds with a contiguous target, and `partials` large enough.
pub(super) unsafe fn sum_pixels(pass: &Pass, span: usize, partials: Grid) -> Result<()> {
    const CHANNELS: usize = 128;
    let (pixels, size, blocks) = (pass.sources.size(), pass.dtype.size(), pass.groups.div_ceil(CHANNELS));
    let cycles = span.min(pixels) * pass.taps.len() * pass.groups.min(CHANNELS).div_ceil(8);
    share_ranges(pixels.div_ceil(span) * blocks, cycles, &|tasks| {
        let mut offsets = [0; PIXELS];
        for task in tasks {
            let (index, left) = (task / blocks, task % blocks * CHANNELS);
            let (start, end) = (index * span, pixels.min((index + 1) * span));
            for first in (start..end).step_by(PIXELS) {
                let offsets = &mut offsets[..PIXELS.min(end - first)];
                pass.locate(first, offsets);
                let correlate = Correlate {
                    pass,
                    offsets,
                    gradient: Grid::rows(pass.target, pass.groups).from(first, 0, size),
                    channels: left..pass.groups.min(left + CHANNELS),
                    sums: partials.from(index * pass.taps.len(), 0, size),
                    accumulate: first > start,
                };
                // SAFETY: the pass is in bounds, and these sums are this thread's.
                unsafe { dispatch(pass.dtype, correlate) };
            }
        }
        Ok(())
    })
}

/// Sums over some pixels, for every tap.
struct Correlate<'a> {
    pass: &'a Pass,
    offsets: &'a [isize],
    gradient: Grid,
    channels: std::ops::Range<usize>,
    sums: Grid,
    accumulate: bool,
}

impl VectorKernel for Correlate<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        const TAPS: usize = 5;
        let (Self { pass, offsets, gradient, channels, sums: out, accumulate }, size) =
            (self, size_of::<V::Lane>());
        for channel in channels.clone().step_by(V::LANES) {
            let lanes = V::LANES.min(channels.end - channel);
            for (chunk, taps) in pass.taps.chunks(TAPS).enumerate() {
                let sources: [_; TAPS] =
                    std::array::from_fn(|i| pass.source.step(taps[i.min(taps.len() - 1)].0, size));
                // SAFETY: the caller's promise.
                unsafe {
                    let mut sums = [V::zero(); TAPS];
                    for (pixel, &offset) in offsets.iter().enumerate() {
                        let factor = V::load_some(gradient.from(pixel, 0, size).start, channel, lanes);
                        for i in 0..TAPS {
                            sums[i] = V::load_some(sources[i].step(offset, size), channel, lanes)
                                .mul_add(factor, sums[i]);
                        }
                    }
                    for i in 0..TAPS {
                        if i < taps.len() {
                            let out = out.from(chunk * TAPS + i, 0, size).start;
                            let before =
                                if accumulate { V::load_some(out, channel, lanes) } else { V::zero() };
                            sums[i].add(before).store_some(out, channel, lanes);
                        }
                    }
                }
            }
        }
    }
}
