//! How large the blocks of a result are, and how one thread computes one.

use unipool_ir::{Dtype, Result};

use super::decode::{self, UNIT};
use super::kernels::{self, BAND, DEPTH, Kernels, Lines, PITCH, Pass, ROWS};
use super::matrix::{Matrix, Storage};
use super::rows::{Method, Rows};
use crate::memory::{Address, Ahead, Grid, Workspace};
use crate::routines::matmul::{self, Product, sweep};
use crate::simd::amx::{self, Tiles};
use crate::threads::{memory_bound, team_size};

/// The weights in a block of one row. A small one has its overhead, and all threads wait for the last large one.
const GEMV_BLOCK: [usize; 2] = [1 << 14, 1 << 17];
/// The most columns in a block of several rows.
pub(super) const WIDEST: usize = 128;

/// The blocks that threads share. No sum depends on their size.
pub(super) struct Blocks {
    pub method: Method,
    pub height: usize,
    pub width: usize,
    /// The work in all of them.
    pub cycles: usize,
}

impl Blocks {
    /// For a result of `height` by `width`.
    pub fn new(storage: &Storage, height: usize, width: usize) -> Self {
        let (method, cycles) = (Method::of_product(storage, height), Self::cycles(storage, height, width));
        let block_height = if method == Method::Lanes { height } else { Self::rows(storage, height) };
        let all_columns = width * height.div_ceil(block_height);
        Self::sharing(storage, method, block_height, all_columns, cycles)
    }

    /// Blocks of up to `height` rows for so many columns in all: wide enough to repay bringing the rows into the
    /// cache, and narrow enough to share evenly.
    pub fn sharing(storage: &Storage, method: Method, height: usize, columns: usize, cycles: usize) -> Self {
        let each = columns / team_size(cycles);
        let width = if method == Method::Gemv {
            let [least, most] = GEMV_BLOCK.map(|weights| weights / storage.depth.max(WIDEST));
            (each / 32).clamp(least, most)
        } else {
            (each / 4).min(WIDEST)
        };
        Self { method, height, width: Self::whole_bands(method, width), cycles }
    }

    /// A width of at least so many columns that wastes no work.
    pub fn whole_bands(method: Method, columns: usize) -> usize {
        columns.max(1).next_multiple_of(if method == Method::Tiles { amx::BAND } else { BAND })
    }

    /// How many of `height` rows go into a block. They stay in the L2 cache.
    pub fn rows(storage: &Storage, height: usize) -> usize {
        let (most, unit) = match Method::of(storage, height) {
            Method::Tiles => (((1 << 19) / storage.depth).clamp(96, 256), 32),
            _ => (((160 << 10) / storage.depth).clamp(36, 132), ROWS),
        };
        height.div_ceil(height.div_ceil(most)).next_multiple_of(unit).min(height)
    }

    /// The work in a result of `height` by `width`. A core reads about four bytes a cycle.
    pub fn cycles(storage: &Storage, height: usize, width: usize) -> usize {
        let weights = width * storage.depth;
        let arithmetic = if Method::of(storage, height) == Method::Tiles { height / 8 + 4 } else { height };
        let reading = memory_bound(weights * (decode::bits(storage.kind) + 1) / 32);
        reading.saturating_add(weights.saturating_mul(arithmetic) / 32)
    }
}

/// One thread's buffers.
pub(super) struct Worker<'a> {
    storage: &'a Storage,
    band: Address,
    sums: Grid,
    scales: [Address; 2],
    tiles: Option<Tiles>,
    _memory: Workspace,
}

impl<'a> Worker<'a> {
    pub fn new(storage: &'a Storage, blocks: &Blocks) -> Result<Self> {
        const BAND_BYTES: usize = amx::BAND * PITCH * 4;
        let sums_bytes = blocks.height.next_multiple_of(32) * blocks.width * 4;
        let scales_bytes = blocks.width * storage.groups * 4;
        let mut memory = Workspace::new(BAND_BYTES + sums_bytes + 2 * scales_bytes)?;
        let band = memory.address();
        let sums = Grid::rows(band.step(1, BAND_BYTES), blocks.width);
        let scales = [0, scales_bytes].map(|bytes| sums.start.step(1, sums_bytes + bytes));
        let tiles = (blocks.method == Method::Tiles).then(Tiles::new);
        Ok(Self { storage, band, sums, scales, tiles, _memory: memory })
    }

    /// The `float32` products of `rows` with the first `count` lines of `matrix`. They last until the next call.
    ///
    /// # Safety
    /// The rows must be filled and the lines in bounds, and neither be more than in one of its blocks.
    pub unsafe fn multiply(&self, rows: Rows, matrix: Matrix, count: usize) -> Grid {
        // SAFETY: the caller's promise, and the buffers are sized for a block.
        unsafe {
            let lines = self.storage.lines(matrix, count, self.scales);
            match rows.method {
                Method::Gemv => {
                    let Kernels { with_row, one_row, .. } = self.storage.kernels;
                    one_row.map_or(with_row, |kernel| kernel.multiply)(&lines, rows.start, self.sums.start);
                }
                Method::Bands => self.by_bands(&lines, rows, self.sums),
                Method::Lanes => return self.by_lanes(&lines, rows),
                Method::Tiles => {
                    let turned = Grid::rows(self.sums.start, rows.height.next_multiple_of(16));
                    self.by_tiles(&lines, rows, turned);
                    return turned.transposed();
                }
            }
        }
        self.sums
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
        let (bits, step) = (
            decode::bits(self.storage.kind),
            all.depth.div_ceil(all.depth.div_ceil(most)).next_multiple_of(128),
        );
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

    /// # Safety
    /// As for [`Worker::multiply`].
    unsafe fn by_bands(&self, lines: &Lines, Rows { start, height, .. }: Rows, sums: Grid) {
        let (pass, band) = (kernels::pass_kernel(), self.band);
        let rows = Grid::rows(start, lines.depth.next_multiple_of(UNIT));
        // SAFETY: the caller's promise. Lines that a last band lacks are zeroed, and their sums not used.
        self.each_band(lines, BAND, DEPTH, |lines, left, term, ahead| unsafe {
            band.ptr::<f32>().add(lines.count * PITCH).write_bytes(0, (BAND - lines.count) * PITCH);
            (self.storage.kernels.decode)(lines, band);
            let (rows, out, depth) =
                (rows.from(0, ROWS * term, 4), sums.from(0, left, 4), lines.depth.next_multiple_of(UNIT));
            pass(&Pass { rows, height, band, depth, out, accumulate: term > 0, ahead });
        });
    }

    /// # Safety
    /// As for [`Worker::multiply`].
    unsafe fn by_lanes(&self, &Lines { start, pitch, count, depth, .. }: &Lines, rows: Rows) -> Grid {
        let (kernels, width) = (matmul::Kernels::new(Dtype::F32), rows.height.next_multiple_of(16));
        let a = Grid { start, down: pitch / 4, across: 1 };
        let [b, out] = [rows.start, self.sums.start].map(|start| Grid::rows(start, width));
        // SAFETY: the caller's promise.
        unsafe {
            sweep(kernels, Product { a, b, out, height: count, width, depth }, 4 * kernels.width, 4, false)
        };
        out.transposed()
    }

    /// Computes the transposed block, since the left side of a product of tiles is read as it is stored.
    ///
    /// # Safety
    /// As for [`Worker::multiply`].
    unsafe fn by_tiles(&self, lines: &Lines, Rows { start: rows, height, .. }: Rows, sums: Grid) {
        let (tiles, band) = (self.tiles.as_ref().expect("its blocks are tiled"), self.band);
        let (wide, panel_bytes) =
            (band.step(amx::BAND as isize, 2 * PITCH), amx::packed_bytes(lines.depth, 16));
        // SAFETY: the caller's promise; the buffer holds a narrow band and, after it, four wide lines.
        self.each_band(lines, amx::BAND, amx::DEPTH, |lines, left, term, ahead| unsafe {
            let padded = lines.depth.next_multiple_of(UNIT);
            let narrow = Grid::rows(band, padded | 32);
            let a = if self.storage.format.is_none() {
                let stored = Grid { start: lines.start, down: lines.pitch / 2, across: 1 };
                amx::band(stored, lines.count, lines.depth, height, narrow)
            } else {
                narrow
                    .at::<u16>(lines.count, 0)
                    .write_bytes(0, (amx::BAND - lines.count) * narrow.down as usize);
                for first in (0..lines.count).step_by(4) {
                    let four = lines.part(first, 4.min(lines.count - first));
                    (self.storage.kernels.decode)(&four, wide);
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
