//! Products `x × wᵀ` with the weights of a layer, plain or quantized, which are read as they are stored.
//!
//! Only `x` is rearranged, and only once. With one row, weights go from memory to registers and no further. With
//! more, a band of lines is decoded into the L1 cache, and all rows pass over it while the next band arrives.

mod decode;
mod gathered;
mod kernels;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

use unipool_ir::{Dtype, Format, Mode, Result};
use unipool_runtime::{Launch, Scratch};

use self::decode::{Kind, UNIT};
pub(crate) use self::gathered::multiply_gathered;
use self::kernels::{BAND, DEPTH, Kernels, Lines, PITCH, Pass, ROWS};
use crate::loops;
use crate::memory::{Address, Ahead, Converter, Grid, Workspace, prefetch};
use crate::routines::matmul::Product;
use crate::simd::amx::{self, Tiles};
use crate::threads::{memory_bound, share, share_ranges, team_size};

/// The scales and biases of quantized weights, with a line for each column of the result.
#[derive(Clone, Copy)]
struct Groups {
    format: Format,
    parts: [Option<Address>; 2],
}

/// A product whose `b` has contiguous columns, with `b.across` counted in bytes.
struct Job {
    product: Product,
    dtype: Dtype,
    kind: Kind,
    groups: Option<Groups>,
    kernels: Kernels,
    tiled: bool,
}

/// Whether [`multiply`] takes this product, and beats packing `b`.
pub(crate) fn suits(dtype: Dtype, Product { b, height, width, depth, .. }: Product) -> bool {
    let most_rows = match dtype {
        Dtype::BF16 if amx::is_available() => width.max(256),
        Dtype::BF16 | Dtype::F16 | Dtype::F32 => 192,
        _ => 0,
    };
    b.down == 1 && height <= most_rows && width >= 32 && (256..=1 << 15).contains(&depth)
}

/// # Safety
/// The product must be one that [`suits`], its matrices in bounds, and its result overlap nothing.
pub(crate) unsafe fn multiply(dtype: Dtype, mut product: Product, scratch: &dyn Scratch) -> Result<()> {
    let kind = match dtype {
        Dtype::BF16 => decode::BF16,
        Dtype::F16 => decode::F16,
        _ => decode::F32,
    };
    product.b.across *= dtype.size() as isize;
    // SAFETY: the caller's promise.
    unsafe { Job::new(product, dtype, kind, None).run(scratch) }
}

/// # Safety
/// As for [`crate::run`].
pub(crate) unsafe fn multiply_quantized(
    format: Format,
    launch: Launch<'_>,
    scratch: &dyn Scratch,
) -> Result<()> {
    let ([x, packed, parts @ ..], output) = (launch.inputs, &launch.outputs[0]) else {
        unreachable!("checked by shape inference")
    };
    let (height, depth, width) = (x.layout.shape[0], x.layout.shape[1], packed.layout.shape[0]);
    let (a, out) = (Grid::rows(Address::of(x), depth), Grid::rows(Address::of(output), width));
    let b = Grid::rows(Address::of(packed), 4 * packed.layout.shape[1]).transposed();
    let kind = match (format.mode(), format.bits()) {
        (Mode::Affine, bits) => bits as Kind,
        (_, 4) => decode::FP4,
        _ => decode::FP8,
    };
    let groups = Groups { format, parts: [0, 1].map(|part| parts.get(part).map(Address::of)) };
    // SAFETY: the operands are contiguous.
    unsafe { Job::new(Product { a, b, out, height, width, depth }, x.dtype, kind, Some(groups)).run(scratch) }
}

impl Job {
    fn new(product: Product, dtype: Dtype, kind: Kind, groups: Option<Groups>) -> Self {
        // Quantized weights must first be stored as `bfloat16`, which takes more rows to repay.
        let fewest_rows = if groups.is_some() { 5 } else { 3 };
        let tiled = dtype == Dtype::BF16 && product.height >= fewest_rows && amx::is_available();
        let kernels = Kernels::new(kind, groups.map_or(UNIT, |groups| groups.format.group_size()));
        Self { product, dtype, kind, groups, kernels, tiled }
    }

    fn groups_per_line(&self) -> usize {
        self.groups.map_or(0, |groups| self.product.depth / groups.format.group_size())
    }

    unsafe fn run(&self, scratch: &dyn Scratch) -> Result<()> {
        let Product { height, width, depth, .. } = self.product;
        let pitch = depth.next_multiple_of(UNIT);
        let bytes = if self.tiled {
            amx::packed_bytes(depth, height)
        } else {
            height.next_multiple_of(ROWS) * pitch * 4
        };
        let mut own = (bytes <= 1 << 20).then(|| Workspace::new(bytes)).transpose()?;
        let rows = own.as_mut().map_or_else(|| Address::lent(scratch, bytes, 1), |own| Ok(own.address()))?;
        let rows = Grid::rows(rows, pitch);
        // SAFETY: that memory holds all rows.
        unsafe { if self.tiled { self.pack_rows(rows.start) } else { self.arrange_rows(rows) }? };

        // A core reads about four bytes a cycle.
        let (size, arithmetic) = (width * depth, if self.tiled { height / 8 + 4 } else { height });
        let cycles = memory_bound(size * (decode::bits(self.kind) + 1) / 32)
            .saturating_add(size.saturating_mul(arithmetic) / 32);
        // The rows of a block stay in the L2 cache.
        let (most_rows, row_unit, column_unit) = if self.tiled {
            (((1 << 19) / depth).clamp(96, 256), 32, amx::BAND)
        } else {
            (((160 << 10) / depth).clamp(36, 132), ROWS, BAND)
        };
        let block_height = height.div_ceil(height.div_ceil(most_rows)).next_multiple_of(row_unit).min(height);
        let down = height.div_ceil(block_height);
        // Blocks are wide enough to repay bringing the rows into the cache, and narrow enough to share evenly.
        let widest = if height == 1 { (1 << 16) / depth } else { 128 };
        let block_width =
            (width * down / (4 * team_size(cycles))).min(widest).max(1).next_multiple_of(column_unit);
        let across = width.div_ceil(block_width);
        let sums_bytes = block_height.next_multiple_of(32) * block_width * 4;
        let scales_bytes = block_width * self.groups_per_line() * 4;
        share(down * across, cycles, &|tasks| {
            const BAND_BYTES: usize = amx::BAND * PITCH * 4;
            let mut memory = Workspace::new(BAND_BYTES + sums_bytes + 2 * scales_bytes)?;
            let (band, tiles) = (memory.address(), self.tiled.then(Tiles::new));
            let (sums, scales) = (band.step(1, BAND_BYTES), band.step(1, BAND_BYTES + sums_bytes));
            let narrow = Converter::new(Dtype::F32, self.dtype);
            for (turn, task) in tasks.enumerate() {
                let (top, left) = (task / across * block_height, task % across * block_width);
                let (height, width) = (block_height.min(height - top), block_width.min(width - left));
                if turn == 0 {
                    // Later blocks are asked for by the ones before them.
                    let start = self.product.b.from(0, left, 1).start.ptr::<u8>();
                    (0..2048).step_by(64).for_each(|byte| prefetch(start.wrapping_add(byte)));
                }
                // SAFETY: the block lies within the product and the buffers, and no other task writes there.
                unsafe {
                    let lines = self.lines(left..left + width, [scales, scales.step(1, scales_bytes)]);
                    let mut sums = Grid::rows(sums, block_width);
                    if let Some(tiles) = &tiles {
                        sums = Grid::rows(sums.start, height.next_multiple_of(16)).transposed();
                        let rows = rows.start.step(1, amx::packed_bytes(depth, top));
                        self.by_tiles(tiles, &lines, rows, height, band, sums.transposed());
                    } else if self.product.height == 1 {
                        (self.kernels.with_row)(&lines, rows.start, sums.start);
                    } else {
                        self.by_bands(&lines, rows.from(top, 0, 4), height, band, sums);
                    }
                    narrow.copy(sums, self.product.out.from(top, left, self.dtype.size()), height, width);
                }
            }
            Ok(())
        })
    }

    /// Writes one row of `x` as `f32` in the order of decoded weights: whole units, `step` units apart.
    unsafe fn arrange_row(&self, row: usize, to: Address, step: usize) {
        const PIECE: usize = 32 * UNIT;
        let (Product { a, depth, .. }, widen) = (self.product, Converter::new(self.dtype, Dtype::F32));
        let mut buffer = std::mem::MaybeUninit::<[f32; PIECE]>::uninit();
        let plain = Address::new(buffer.as_mut_ptr());
        for first in (0..depth).step_by(PIECE) {
            let count = PIECE.min(depth - first);
            // SAFETY: the caller's promise, and the buffer holds a piece.
            unsafe {
                widen.copy(a.from(row, first, self.dtype.size()), Grid::rows(plain, PIECE), 1, count);
                plain.ptr::<f32>().add(count).write_bytes(0, count.next_multiple_of(UNIT) - count);
                (self.kernels.arrange)(
                    plain.slice(0, count.div_ceil(UNIT)),
                    to.step(first as isize, 4 * step),
                    step,
                );
            }
        }
    }

    /// Lays the rows of `x` out for a [`Pass`], or the only one by itself.
    unsafe fn arrange_rows(&self, to: Grid) -> Result<()> {
        let step = if self.product.height == 1 { 1 } else { ROWS };
        share_ranges(self.product.height, self.product.depth / 2, &|rows| {
            for row in rows {
                // SAFETY: the caller's promise, and each row goes to one thread.
                unsafe { self.arrange_row(row, to.from(row - row % ROWS, row % ROWS * UNIT, 4).start, step) };
            }
            Ok(())
        })
    }

    /// Lays the rows of `x` out as the right side of a product of tiles.
    unsafe fn pack_rows(&self, to: Address) -> Result<()> {
        let Product { a, height, depth, .. } = self.product;
        share_ranges(height.div_ceil(16), 16 * depth, &|panels| {
            let padded = depth.next_multiple_of(UNIT);
            let mut memory = Workspace::new((16 * 2 + 4) * padded)?;
            let (arranged, wide) = (Grid::rows(memory.address(), padded), memory.address().step(32, padded));
            for top in panels.map(|panel| 16 * panel) {
                let (mut rows, count) = (a.from(top, 0, 2), 16.min(height - top));
                // SAFETY: the caller's promise, and the buffers hold a panel and a row.
                unsafe {
                    if self.groups.is_some() {
                        for row in 0..count {
                            self.arrange_row(top + row, wide, 1);
                            amx::narrow(wide, arranged.from(row, 0, 2).start, padded);
                        }
                        rows = arranged;
                    }
                    amx::pack(rows.transposed(), depth, count, to.step(1, amx::packed_bytes(depth, top)));
                }
            }
            Ok(())
        })
    }

    /// The lines for these columns of the result, with their scales and biases widened into `buffers`.
    unsafe fn lines(&self, columns: Range<usize>, buffers: [Address; 2]) -> Lines {
        let (Product { b, depth, .. }, per_line) = (self.product, self.groups_per_line());
        let [scales, biases] = buffers.map(|buffer| Grid::rows(buffer, per_line));
        let (start, pitch, count) = (b.from(0, columns.start, 1).start, b.across, columns.len());
        let lines = Lines { start, pitch, count, depth, group_size: UNIT, scales, biases };
        let Some(Groups { format, parts }) = self.groups else { return lines };
        let (count, size) =
            (count * per_line, if format.mode() == Mode::Affine { self.dtype.size() } else { 1 });
        for (part, to) in parts.into_iter().flatten().zip(buffers) {
            let from = part.step((columns.start * per_line) as isize, size);
            // SAFETY: the parts and the buffers have a line for each column.
            unsafe {
                let each = |value: fn(u8) -> f32| {
                    to.slice_mut(0, count)
                        .iter_mut()
                        .zip(from.slice(0, count))
                        .for_each(|(to, &byte)| *to = value(byte))
                };
                match (format.mode(), self.dtype) {
                    (Mode::Affine, Dtype::F32) => to.ptr::<f32>().copy_from_nonoverlapping(from.ptr(), count),
                    (Mode::Affine, _) => loops::cast(self.dtype, Dtype::F32)(to, from, from, from, count),
                    (Mode::Nvfp4, _) => each(decode::e4m3),
                    _ => each(|exponent| f32::from_bits((u32::from(exponent) << 23).max(1 << 22))),
                }
            }
            // The thread's next block most likely follows.
            (0..(count * size).min(2048))
                .step_by(64)
                .for_each(|byte| prefetch(from.ptr::<u8>().wrapping_add(count * size + byte)));
        }
        Lines { group_size: format.group_size(), ..lines }
    }

    /// Calls `visit` with each band of `size` lines and up to `most` terms, its first line and term, and the
    /// memory of the band after it.
    #[inline(always)]
    fn each_band(
        &self,
        all: &Lines,
        size: usize,
        most: usize,
        mut visit: impl FnMut(&Lines, usize, usize, Ahead),
    ) {
        let (bits, step) =
            (decode::bits(self.kind), all.depth.div_ceil(all.depth.div_ceil(most)).next_multiple_of(128));
        let start = |line: usize, term: usize| {
            all.start.step(line as isize * all.pitch + (term * bits / 8) as isize, 1)
        };
        for term in (0..all.depth).step_by(step) {
            let (depth, group) = (step.min(all.depth - term), term / all.group_size);
            for line in (0..all.count).step_by(size) {
                let [scales, biases] = [all.scales, all.biases].map(|part| part.from(line, group, 4));
                let band = Lines {
                    start: start(line, term),
                    count: size.min(all.count - line),
                    depth,
                    scales,
                    biases,
                    ..*all
                };
                let next = match () {
                    () if line + size < all.count => start(line + size, term),
                    () if term + step < all.depth => start(0, term + step),
                    () => start(line + size, 0),
                };
                visit(
                    &band,
                    line,
                    term,
                    Ahead { start: next, pitch: all.pitch, lines: size, pace: UNIT * bits / 8 },
                );
            }
        }
    }

    unsafe fn by_bands(&self, lines: &Lines, rows: Grid, height: usize, band: Address, sums: Grid) {
        let pass = kernels::pass_kernel();
        // SAFETY: the caller's promise. Lines that a last band lacks are zeroed, and their sums not used.
        self.each_band(lines, BAND, DEPTH, |lines, left, term, ahead| unsafe {
            band.ptr::<f32>().add(lines.count * PITCH).write_bytes(0, (BAND - lines.count) * PITCH);
            (self.kernels.decode)(lines, band);
            let (rows, out, depth) =
                (rows.from(0, ROWS * term, 4), sums.from(0, left, 4), lines.depth.next_multiple_of(UNIT));
            pass(&Pass { rows, height, band, depth, out, accumulate: term > 0, ahead });
        });
    }

    /// Computes the transposed block, since the left side of a product of tiles is read as it is stored.
    unsafe fn by_tiles(
        &self,
        tiles: &Tiles,
        lines: &Lines,
        rows: Address,
        height: usize,
        band: Address,
        sums: Grid,
    ) {
        let (wide, panel_bytes) =
            (band.step(amx::BAND as isize, 2 * PITCH), amx::packed_bytes(lines.depth, 16));
        // SAFETY: the caller's promise; the buffer holds a narrow band and, after it, four wide lines.
        self.each_band(lines, amx::BAND, amx::DEPTH, |lines, left, term, ahead| unsafe {
            let padded = lines.depth.next_multiple_of(UNIT);
            let narrow = Grid::rows(band, padded | 32);
            let a = if self.groups.is_none() {
                let stored = Grid { start: lines.start, down: lines.pitch / 2, across: 1 };
                amx::band(stored, lines.count, lines.depth, height, narrow)
            } else {
                narrow
                    .at::<u16>(lines.count, 0)
                    .write_bytes(0, (amx::BAND - lines.count) * narrow.down as usize);
                for first in (0..lines.count).step_by(4) {
                    let four = lines.part(first, 4.min(lines.count - first));
                    (self.kernels.decode)(&four, wide);
                    for line in 0..four.count {
                        amx::narrow(
                            wide.step(line as isize, 4 * PITCH),
                            narrow.from(first + line, 0, 2).start,
                            padded,
                        );
                    }
                }
                narrow
            };
            let (b, out, depth) = (rows.step(term as isize, 32), sums.from(left, 0, 4), lines.depth);
            tiles.multiply(&amx::Sweep {
                a,
                b,
                panel_bytes,
                out,
                width: height,
                depth,
                accumulate: term > 0,
                ahead,
            });
        });
    }
}
