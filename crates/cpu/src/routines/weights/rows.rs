//! The rows of `x`, laid out for the kernel that multiplies them.

use std::mem::MaybeUninit;
use std::ops::Range;

use unipool_ir::{Dtype, Result};

use super::decode::UNIT;
use super::kernels::{OneRow, ROWS};
use super::matrix::Storage;
use crate::memory::{Address, Grid, Workspace, copy_grid};
use crate::simd::amx;
use crate::threads::share_ranges;

/// The rows of a panel for the matrix tiles.
const PANEL: usize = 16;

/// Which kernel multiplies.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Method {
    /// One row.
    Gemv,
    /// Rows pass over bands of decoded lines.
    Bands,
    /// The same on AMX.
    Tiles,
    /// The transposed product, with a lane for each row, and weights of `float32` that are read in place.
    Lanes,
}

impl Method {
    /// For all rows of one matrix. With few terms, the sums across lanes would take [`Method::Bands`] a third longer.
    pub fn of_product(storage: &Storage, height: usize) -> Self {
        let fills_lanes = (17..=64).contains(&height) && 8 * height.next_multiple_of(PANEL) <= 9 * height;
        let is_plain = storage.dtype == Dtype::F32 && storage.format.is_none();
        if fills_lanes && is_plain && storage.depth <= 512 { Self::Lanes } else { Self::of(storage, height) }
    }

    pub fn of(storage: &Storage, height: usize) -> Self {
        // Quantized weights must first be stored as `bfloat16`, which takes more rows to repay.
        let fewest_tiled = if storage.format.is_some() { 5 } else { 3 };
        match height {
            1 => Self::Gemv,
            _ if storage.dtype == Dtype::BF16 && height >= fewest_tiled && amx::is_available() => Self::Tiles,
            _ => Self::Bands,
        }
    }
}

/// Rows as they are stored.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub x: Grid,
    /// The offset of each, if they are not simply the lines of `x`.
    pub gathered: Option<&'a [isize]>,
}

impl Source<'_> {
    pub fn all(x: Grid) -> Self {
        Self { x, gathered: None }
    }

    fn row(&self, row: usize, size: usize) -> Grid {
        let offset = self.gathered.map_or(row as isize * self.x.down, |offsets| offsets[row]);
        Grid { start: self.x.start.step(offset, size), ..self.x }
    }
}

/// Rows as their method wants them.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub start: Address,
    pub height: usize,
    pub method: Method,
}

impl Rows {
    pub fn bytes(storage: &Storage, method: Method, height: usize) -> usize {
        match method {
            Method::Tiles => amx::packed_bytes(storage.depth, height),
            Method::Gemv => height * (2 * storage.depth.next_multiple_of(UNIT) * 4 + OneRow::SPARE),
            Method::Lanes => height.next_multiple_of(PANEL) * storage.depth * 4,
            Method::Bands => height.next_multiple_of(ROWS) * storage.depth.next_multiple_of(UNIT) * 4,
        }
    }

    /// At most `most` of them from `top` on, which is where a block starts.
    pub fn part(self, storage: &Storage, top: usize, most: usize) -> Self {
        let start = self.start.step(1, Self::bytes(storage, self.method, top));
        Self { start, height: most.min(self.height - top), ..self }
    }

    /// # Safety
    /// They must have their [`Rows::bytes`] to themselves, and `source` as many rows.
    pub unsafe fn fill_on_all_cores(self, storage: &Storage, source: Source<'_>) -> Result<()> {
        let (unit, cycles) = if self.method >= Method::Tiles {
            (PANEL, PANEL * storage.depth)
        } else {
            (1, storage.depth / 2)
        };
        // SAFETY: the caller's promise, and each row or panel goes to one thread.
        share_ranges(self.height.div_ceil(unit), cycles, &|units| unsafe {
            self.fill(storage, source, units.start * unit..self.height.min(units.end * unit))
        })
    }

    /// # Safety
    /// As for [`Rows::fill_on_all_cores`]. For tiles, `rows` must start with a panel.
    pub unsafe fn fill(self, storage: &Storage, source: Source<'_>, rows: Range<usize>) -> Result<()> {
        if self.method == Method::Tiles {
            // SAFETY: the caller's promise.
            return unsafe { self.pack(storage, source, rows) };
        }
        if self.method == Method::Lanes {
            let (lanes, depth) = (Grid::rows(self.start, self.height.next_multiple_of(PANEL)), storage.depth);
            let (zero, end) = (Grid { start: Address::new(&0f32), down: 0, across: 0 }, rows.end);
            // SAFETY: the caller's promise; such rows are never gathered, and the last panel has unused lanes.
            unsafe {
                copy_grid(
                    source.row(rows.start, 4).transposed(),
                    lanes.from(0, rows.start, 4),
                    depth,
                    rows.len(),
                    4,
                );
                copy_grid(zero, lanes.from(0, end, 4), depth, end.next_multiple_of(PANEL) - end, 4);
            }
            return Ok(());
        }
        if let Some(kernel) = storage.kernels.one_row.filter(|_| self.method == Method::Gemv) {
            let (row, group_size) = (source.row(0, storage.dtype.size()), storage.depth / storage.groups);
            // SAFETY: the caller's promise, and the bytes of one row leave the room that it needs.
            unsafe {
                storage.widen.copy(row, Grid::rows(self.start, storage.depth), 1, storage.depth);
                (kernel.prepare)(self.start, storage.depth, group_size);
            }
            return Ok(());
        }
        let step = if self.method == Method::Gemv { 1 } else { ROWS };
        let all = Grid::rows(self.start, storage.depth.next_multiple_of(UNIT));
        for row in rows {
            let to = all.from(row - row % ROWS, row % ROWS * UNIT, 4).start;
            // SAFETY: the caller's promise.
            unsafe { arrange(storage, source.row(row, storage.dtype.size()), to, step) };
        }
        Ok(())
    }

    /// Lays rows out as the right side of a product of tiles.
    ///
    /// # Safety
    /// As for [`Rows::fill`].
    unsafe fn pack(self, storage: &Storage, source: Source<'_>, rows: Range<usize>) -> Result<()> {
        let (depth, padded) = (storage.depth, storage.depth.next_multiple_of(UNIT));
        let mut memory = Workspace::new((PANEL * 2 + 4) * padded)?;
        let staged = Grid::rows(memory.address(), padded);
        let wide = staged.from(PANEL, 0, 2).start;
        let in_place = storage.format.is_none() && source.gathered.is_none();
        for top in rows.clone().step_by(PANEL) {
            let count = PANEL.min(rows.end - top);
            // SAFETY: the caller's promise, and the buffers hold a panel and a row.
            unsafe {
                for row in (0..count).filter(|_| !in_place) {
                    let (from, to) = (source.row(top + row, 2), staged.from(row, 0, 2));
                    if storage.format.is_some() {
                        arrange(storage, from, wide, 1);
                        amx::narrow(wide, to.start, padded);
                    } else {
                        copy_grid(from, to, 1, depth, 2);
                    }
                }
                let panel = if in_place { source.row(top, 2) } else { staged };
                amx::pack(
                    panel.transposed(),
                    depth,
                    count,
                    self.start.step(1, amx::packed_bytes(depth, top)),
                );
            }
        }
        Ok(())
    }
}

/// Writes a row as `f32` in the order of decoded weights: whole units, `step` units apart.
///
/// # Safety
/// The row must be in bounds, and `to` have room for those units.
unsafe fn arrange(storage: &Storage, row: Grid, to: Address, step: usize) {
    const PIECE: usize = 32 * UNIT;
    let mut buffer = MaybeUninit::<[f32; PIECE]>::uninit();
    let plain = Address::new(buffer.as_mut_ptr());
    for first in (0..storage.depth).step_by(PIECE) {
        let count = PIECE.min(storage.depth - first);
        // SAFETY: the caller's promise, and the buffer holds a piece.
        unsafe {
            storage.widen.copy(row.from(0, first, storage.dtype.size()), Grid::rows(plain, PIECE), 1, count);
            plain.ptr::<f32>().add(count).write_bytes(0, count.next_multiple_of(UNIT) - count);
            let units = plain.slice(0, count.div_ceil(UNIT));
            (storage.kernels.arrange)(units, to.step(first as isize, 4 * step), step);
        }
    }
}
