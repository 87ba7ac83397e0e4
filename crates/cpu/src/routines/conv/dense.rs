//! Convolutions that mix channels, on the patch kernel of matrix products.

use unipool_ir::Result;
use unipool_runtime::Scratch;

use super::{Pass, Weights};
use crate::memory::{Address, Converter, Grid, Workspace};
use crate::routines::matmul::{HEIGHT, Kernels, Patch, pack_panels};
use crate::threads::{share, share_ranges};

/// The pixels of one task.
const PIXELS: usize = 16 * HEIGHT;
/// The most terms that a patch sums at once; a panel that deep fits an L2 cache.
const TERMS: usize = 1024;

/// # Safety
/// The pass and the weights must be in bounds.
pub(super) unsafe fn run(pass: &Pass, weights: &Weights, scratch: &dyn Scratch) -> Result<()> {
    let (kernels, size) = (Kernels::new(pass.dtype), pass.dtype.size());
    let (terms, across) = (pass.taps.len() * pass.depth, pass.width.div_ceil(kernels.width));
    let (panels, pitch) =
        (pass.groups * across, kernels.width.min(pass.width.next_multiple_of(kernels.lanes)));
    let packed = Grid::rows(Address::lent(scratch, panels * terms.max(1) * pitch, size)?, pitch);
    let columns = |panel: usize| {
        (panel / across, panel % across * pitch, pitch.min(pass.width - panel % across * pitch))
    };
    let widen = Converter::new(weights.dtype, pass.dtype);
    share_ranges(panels * pass.taps.len(), pass.depth * pitch, &|tasks| {
        for task in tasks {
            let ((group, left, width), tap) =
                (columns(task / pass.taps.len()), pass.taps[task % pass.taps.len()].1);
            let (from, to) = (weights.matrix(group, tap), packed.from(task * pass.depth, 0, size));
            // SAFETY: these lines of the panel are this thread's.
            unsafe {
                if width < pitch {
                    to.start.ptr::<u8>().write_bytes(0, pass.depth * pitch * size);
                }
                widen.copy(from.from(0, left, weights.dtype.size()), to, pass.depth, width);
            }
        }
        Ok(())
    })?;

    // Taps that follow each other in the source are one longer segment.
    let follows = |pair: &[(isize, usize)]| pair[1].0 == pair[0].0 + pass.depth as isize;
    let joined = 1 + pass.taps.windows(2).take_while(|pair| follows(pair)).count();
    let even = pass.taps.chunks(joined).all(|taps| taps.len() == joined && taps.windows(2).all(follows));
    let joined = if even { joined } else { 1 };
    let (segments, length): (Vec<isize>, _) =
        (pass.taps.iter().step_by(joined).map(|tap| tap.0).collect(), joined * pass.depth);
    let (together, piece) = ((TERMS / length).max(1), length.div_ceil(length.div_ceil(TERMS)));

    let pixels = pass.sources.size();
    let blocks = pixels.div_ceil(PIXELS);
    // The larger of signal and weights is read once.
    let pixels_outermost = panels * terms * pitch * size <= 1 << 19;
    share(blocks * panels, (pixels * panels).saturating_mul(terms.max(16) * pitch) / 32, &|tasks| {
        let mut offsets = [0; PIXELS];
        for task in tasks {
            let (block, panel) = if pixels_outermost {
                (task / panels, task % panels)
            } else {
                (task % blocks, task / blocks)
            };
            let ((group, left, width), first) = (columns(panel), block * PIXELS);
            let offsets = &mut offsets[..PIXELS.min(pixels - first)];
            pass.locate(first, offsets);
            let source = pass.source.step((group * pass.depth) as isize, size);
            let target = pass.target.step((group * pass.width + left) as isize, size);
            // With no taps, one empty chunk still writes the zeros.
            for segment in (0..segments.len().max(1)).step_by(together) {
                for term in (0..length).step_by(piece) {
                    let source = source.step(term as isize, size);
                    for run in pass.targets.runs(first..first + offsets.len()) {
                        let out = Grid {
                            start: target.step(run.offset, size),
                            down: pass.targets.stride,
                            across: 1,
                        };
                        for (index, rows) in offsets[run.skipped..][..run.length].chunks(HEIGHT).enumerate() {
                            let patch = Patch {
                                a: std::array::from_fn(|row| {
                                    source.step(rows[row.min(rows.len() - 1)], size)
                                }),
                                a_step: 1,
                                segments: &segments[segment..segments.len().min(segment + together)],
                                depth: piece.min(length - term),
                                b: packed.from(panel * terms + segment * length + term, 0, size),
                                out: out.from(index * HEIGHT, 0, size),
                                height: rows.len(),
                                width,
                                accumulate: segment + term > 0,
                            };
                            // SAFETY: the pass is in bounds, and these results are this thread's.
                            unsafe { (kernels.patch)(&patch) };
                        }
                    }
                }
            }
        }
        Ok(())
    })
}

/// Sums source times target over each `span` of pixels, into that span's lines of `partials`.
///
/// # Safety
/// The pass must be in bounds with a contiguous target, and `partials` large enough.
pub(super) unsafe fn sum_pixels(pass: &Pass, span: usize, partials: Grid) -> Result<()> {
    const BAND: usize = 48 * HEIGHT;
    const CHUNK: usize = 256;
    let (kernels, size) = (Kernels::new(pass.dtype), pass.dtype.size());
    let (lines, pixels) = (pass.taps.len() * pass.depth, pass.sources.size());
    let (bands, across) = (lines.div_ceil(BAND), pass.width.div_ceil(kernels.width));
    let (panels, copy) = (pass.groups * across, Converter::new(pass.dtype, pass.dtype));
    let cycles = (pixels * panels).saturating_mul(lines * kernels.width) / 32;
    share(pixels.div_ceil(span) * panels * bands, cycles, &|tasks| {
        let mut memory = Workspace::new(CHUNK * kernels.width * size)?;
        for task in tasks {
            let (top, panel, index) = (task % bands * BAND, task / bands % panels, task / bands / panels);
            let (group, left) = (panel / across, panel % across * kernels.width);
            let (column, width) = (group * pass.width + left, kernels.width.min(pass.width - left));
            let row = |line: usize| {
                pass.taps[line / pass.depth].0 + (group * pass.depth + line % pass.depth) as isize
            };
            let rows: Vec<isize> = (top..lines.min(top + BAND)).map(row).collect();
            let (start, end) = (index * span, pixels.min((index + 1) * span));
            for first in (start..end).step_by(CHUNK) {
                let count = CHUNK.min(end - first);
                let gradient = Grid::rows(pass.target, pass.groups * pass.width).from(first, column, size);
                // SAFETY: these pixels are in bounds, and the workspace holds one panel of them.
                let b = unsafe { pack_panels(kernels, copy, gradient, memory.address(), count, width) };
                // Each run of evenly spaced pixels is a segment; those of one length go together.
                let runs: Vec<_> = pass.sources.runs(first..first + count).collect();
                for runs in runs.chunk_by(|a, b| a.length == b.length) {
                    let segments: Vec<isize> = runs.iter().map(|run| run.offset).collect();
                    for (band, rows) in rows.chunks(HEIGHT).enumerate() {
                        let patch = Patch {
                            a: std::array::from_fn(|row| {
                                pass.source.step(rows[row.min(rows.len() - 1)], size)
                            }),
                            a_step: pass.sources.stride,
                            segments: &segments,
                            depth: runs[0].length,
                            b: b.from(runs[0].skipped, 0, size),
                            out: partials.from(index * lines + top + band * HEIGHT, column, size),
                            height: rows.len(),
                            width,
                            accumulate: first + runs[0].skipped > start,
                        };
                        // SAFETY: the pass is in bounds, and these sums are this thread's.
                        unsafe { (kernels.patch)(&patch) };
                    }
                }
            }
        }
        Ok(())
    })
}
