//! One thread's part of a product: packing, conversion and cache blocking around the kernels.

use unipool_ir::{Dtype, ReduceOp, Result};
use unipool_linalg::{MatMut, MatRef};

use super::kernels::{Dots, HEIGHT, Kernels, Patch};
use crate::loops;
use crate::memory::{Address, Ahead, Converter, Grid, Workspace, copy_grid};
use crate::simd::amx::{self, Tiles};

/// The bytes of one row of `a` that a patch sums before adding to the result.
const DEPTH_BYTES: usize = 2048;
/// The most columns in a block: with the depth, half an L2 cache of packed `b`.
pub(super) const BLOCK_WIDTH: usize = 256;
/// The most rows in a block.
pub(super) const BLOCK_HEIGHT: usize = 192 * HEIGHT;
/// The rows of `a` that are packed at a time, when it cannot be read in place.
const BAND: usize = 8 * HEIGHT;
/// The most rows for which `b` is read once, in place, instead of being packed.
pub(super) const FEW_ROWS: usize = 2 * HEIGHT;
/// The same for a `b` of `float32` with contiguous lines, of which all rows pass over a few while those are cached.
const SOME_ROWS: usize = 8 * HEIGHT;
/// The most columns in a block of few rows.
pub(super) const THIN_WIDTH: usize = 2048;
const THIN_DEPTH: usize = 8192;
/// The room for the packed `b` of a block.
const B_BYTES: usize = BLOCK_WIDTH * DEPTH_BYTES;

/// The dtype that products of `dtype` are summed in.
pub(super) fn compute_type(dtype: Dtype) -> Dtype {
    match dtype {
        _ if dtype.is_inexact() => dtype.widened(),
        _ if dtype.size() == 8 => Dtype::U64,
        _ => Dtype::U32,
    }
}

/// `out = a × b`, where `a` has `height` rows and `b` has `width` columns.
#[derive(Clone, Copy)]
pub(crate) struct Product {
    pub a: Grid,
    pub b: Grid,
    pub out: Grid,
    pub height: usize,
    pub width: usize,
    pub depth: usize,
}

impl Product {
    /// The same product, seen as `outᵀ = bᵀ × aᵀ`.
    pub fn transposed(self) -> Self {
        let Self { a, b, out, height, width, depth } = self;
        Self {
            a: b.transposed(),
            b: a.transposed(),
            out: out.transposed(),
            height: width,
            width: height,
            depth,
        }
    }
}

/// Multiplies blocks of one dtype on one thread.
pub(crate) struct Multiplier {
    dtype: Dtype,
    /// The bytes of an input's element, and of one in the compute type.
    narrow: usize,
    wide: usize,
    widen: Converter,
    finish: Converter,
    /// For `b` in the compute type.
    packed: Kernels,
    /// For `b` as it is stored, if there are such.
    in_place: Option<Kernels>,
    /// For `a`, `b` and the result.
    buffers: [Address; 3],
    _memory: Workspace,
}

impl Multiplier {
    /// Takes inputs of `dtype`, and gives results of that or its [`compute_type`].
    pub fn new(dtype: Dtype, result: Dtype) -> Result<Self> {
        const A_BYTES: usize = FEW_ROWS * THIN_DEPTH * 8;
        let compute = compute_type(dtype);
        let mut memory = Workspace::new(A_BYTES + B_BYTES + BLOCK_HEIGHT * BLOCK_WIDTH * 8)?;
        let (widen, packed) = (Converter::new(dtype, compute), Kernels::new(compute));
        let unconverted = (!widen.is_needed()).then_some(packed);
        Ok(Self {
            dtype,
            narrow: dtype.size(),
            wide: compute.size(),
            widen,
            finish: Converter::new(compute, result),
            packed,
            in_place: if dtype.is_half() { Some(Kernels::new(dtype)) } else { unconverted },
            buffers: [0, A_BYTES, A_BYTES + B_BYTES].map(|bytes| memory.address().step(1, bytes)),
            _memory: memory,
        })
    }

    /// Computes a block of a product with `all_rows` rows. The order of its sums depends on that
    /// number and the depth, and not on how the product was cut into blocks.
    ///
    /// # Safety
    /// The matrices must be in bounds, and the result this thread's alone. The block must be within
    /// [`BLOCK_HEIGHT`] by [`BLOCK_WIDTH`], or [`FEW_ROWS`] by [`THIN_WIDTH`].
    pub unsafe fn run(&mut self, product: Product, all_rows: usize) {
        let Product { a, b, out, height, width, depth } = product;
        if self.dtype == Dtype::BF16 && all_rows > FEW_ROWS && depth >= 16 && amx::is_available() {
            // SAFETY: the caller's promise.
            return unsafe { self.by_tiles(product) };
        }
        let staged = self.finish.is_needed() || (out.across != 1 && width > 1);
        let sums = if staged { Grid::rows(self.buffers[2], width.next_multiple_of(16)) } else { out };
        let product = Product { out: sums, ..product };
        // SAFETY: the caller's promise, and the buffers are sized for such blocks.
        unsafe {
            match self.in_place.filter(|_| all_rows <= FEW_ROWS) {
                _ if depth == 0 => {
                    let zero = Grid { start: Address::new(&0u64), down: 0, across: 0 };
                    copy_grid(zero, sums, height, width, self.wide);
                }
                _ if self.dtype == Dtype::C64 => self.complex(product),
                Some(kernels) if b.down == 1 && depth >= 2 * kernels.lanes => self.by_dots(kernels, product),
                Some(kernels) if b.across == 1 => self.by_lines(kernels, product),
                _ if self.dtype == Dtype::F32 && all_rows <= SOME_ROWS && a.across == 1 && b.across == 1 => {
                    self.by_lines(self.packed, product);
                }
                _ => {
                    for left in (0..width).step_by(BLOCK_WIDTH) {
                        let (b, out) = (b.from(0, left, self.narrow), sums.from(0, left, self.wide));
                        self.by_panels(Product { b, out, width: BLOCK_WIDTH.min(width - left), ..product });
                    }
                }
            }
            if staged {
                self.finish.copy(sums, out, height, width);
            }
        }
    }

    /// Rows of `a` in the compute type, and contiguous if `dense`.
    ///
    /// # Safety
    /// `a` must be in bounds, and no larger than a band or a few rows.
    unsafe fn rows_of(&self, a: Grid, height: usize, depth: usize, dense: bool) -> Grid {
        if !self.widen.is_needed() && (a.across == 1 || !dense && a.across < 4 * BAND as isize) {
            return a;
        }
        let by_columns = !dense && a.across != 1;
        let (a, lines, columns) =
            if by_columns { (a.transposed(), depth, height) } else { (a, height, depth) };
        let packed = Grid::rows(self.buffers[0], columns.next_multiple_of(16));
        // SAFETY: the buffer holds a band, or few rows.
        unsafe { self.widen.copy(a, packed, lines, columns) };
        if by_columns { packed.transposed() } else { packed }
    }

    /// Few rows, and contiguous columns in `b`.
    ///
    /// # Safety
    /// As for [`Multiplier::run`].
    unsafe fn by_dots(&self, kernels: Kernels, product: Product) {
        let Product { a, b, out, height, width, .. } = product;
        for first in (0..product.depth).step_by(THIN_DEPTH) {
            let depth = THIN_DEPTH.min(product.depth - first);
            let b = b.from(first, 0, self.narrow).transposed();
            // SAFETY: these terms are in bounds.
            unsafe {
                let a = self.rows_of(a.from(0, first, self.narrow), height, depth, true);
                (kernels.dots)(&Dots { a, b, out, height, width, depth, accumulate: first > 0 });
            }
        }
    }

    /// Few rows, and contiguous lines in `b`, which are read a few at a time from end to end.
    ///
    /// # Safety
    /// As for [`Multiplier::run`].
    unsafe fn by_lines(&self, kernels: Kernels, product: Product) {
        let Product { a, b, out, height, width, .. } = product;
        let step = if b.down.unsigned_abs() * self.narrow <= 1024 {
            128
        } else if height > FEW_ROWS {
            64
        } else {
            16
        };
        let (whole, rest) = (width - width % kernels.width, width % kernels.width);
        for first in (0..product.depth).step_by(step) {
            let (depth, b) = (step.min(product.depth - first), b.from(first, 0, self.narrow));
            // SAFETY: these terms are in bounds; only whole patches of `b` are read in place.
            unsafe {
                let a = self.rows_of(a.from(0, first, self.narrow), height, depth, false);
                let part = Product { a, b, out, height, width: whole, depth };
                sweep(kernels, part, kernels.width * self.narrow, self.wide, first > 0);
                if rest > 0 {
                    let b = self.pack(b.from(0, whole, self.narrow), depth, rest);
                    let part = Product { b, out: out.from(0, whole, self.wide), width: rest, ..part };
                    sweep(self.packed, part, 0, self.wide, first > 0);
                }
            }
        }
    }

    /// Packs `b` once for many rows of `a`.
    ///
    /// # Safety
    /// As for [`Multiplier::run`].
    unsafe fn by_panels(&self, product: Product) {
        let Product { a, b, out, height, width, .. } = product;
        let step = product.depth.div_ceil(product.depth.div_ceil(DEPTH_BYTES / self.wide));
        for first in (0..product.depth).step_by(step) {
            let depth = step.min(product.depth - first);
            // SAFETY: these terms and rows are in bounds.
            unsafe {
                let b = self.pack(b.from(first, 0, self.narrow), depth, width);
                let band = if a.across == 1 { HEIGHT } else { BAND };
                for top in (0..height).step_by(band) {
                    let height = band.min(height - top);
                    let a = self.rows_of(a.from(top, first, self.narrow), height, depth, false);
                    let part = Product { a, b, out: out.from(top, 0, self.wide), height, width, depth };
                    sweep(self.packed, part, depth * b.down as usize * self.wide, self.wide, first > 0);
                }
            }
        }
    }

    /// As [`Multiplier::by_panels`], on matrix tiles.
    ///
    /// # Safety
    /// As for [`Multiplier::run`].
    unsafe fn by_tiles(&self, product: Product) {
        let (Product { a, b, out, height, width, .. }, [band, panels, sums]) = (product, self.buffers);
        let (tiles, step) =
            (Tiles::new(), product.depth.div_ceil(product.depth.div_ceil(amx::DEPTH)).next_multiple_of(32));
        // Odd numbers of cache lines, so that rows do not compete for the same cache sets.
        let (band, sums) = (Grid::rows(band, step | 32), Grid::rows(sums, width.next_multiple_of(16) | 16));
        for first in (0..product.depth).step_by(step) {
            let depth = step.min(product.depth - first);
            let (panel_bytes, accumulate) = (amx::packed_bytes(depth, 16), first > 0);
            // SAFETY: these terms and rows are in bounds, and the buffers hold a block with its padding.
            unsafe {
                amx::pack(b.from(first, 0, 2), depth, width, panels);
                for top in (0..height).step_by(amx::BAND) {
                    let (rows, next) = (amx::BAND.min(height - top), a.from(top + amx::BAND, first, 2).start);
                    let lines = if a.across == 1 { amx::BAND } else { 0 };
                    let ahead = Ahead { start: next, pitch: 2 * a.down, lines, pace: 64 };
                    let sums = if depth == product.depth { sums } else { sums.from(top, 0, 4) };
                    let a = amx::band(a.from(top, first, 2), rows, depth, width, band);
                    tiles.multiply(&amx::Sweep {
                        a,
                        b: panels,
                        panel_bytes,
                        out: sums,
                        width,
                        depth,
                        accumulate,
                        ahead,
                    });
                    if first + depth == product.depth {
                        self.finish.copy(sums, out.from(top, 0, self.finish.to), rows, width);
                    }
                }
            }
        }
    }

    /// With few rows or columns `faer` keeps one running total, so it is given a long sum in parts.
    ///
    /// # Safety
    /// As for [`Multiplier::run`].
    unsafe fn complex(&self, product: Product) {
        let (Product { a, b, out, height, width, depth }, size) = (product, self.wide);
        let step = if height * width * size <= B_BYTES { depth.isqrt().max(1024) } else { depth };
        let (part, add) = (Grid::rows(self.buffers[1], width), loops::accumulate(ReduceOp::Sum, self.dtype));
        for first in (0..depth).step_by(step) {
            let (a, b, depth) = (a.from(0, first, size), b.from(first, 0, size), step.min(depth - first));
            // SAFETY: these terms are in bounds, the buffer holds a part, and lines of the result are contiguous.
            unsafe {
                by_library(Product { a, b, out: if first == 0 { out } else { part }, depth, ..product });
                for row in (0..height).filter(|_| first > 0) {
                    add(out.from(row, 0, size).start, part.from(row, 0, size).start, 1, width);
                }
            }
        }
    }

    /// # Safety
    /// `b` must be in bounds, and no larger than a block.
    unsafe fn pack(&self, b: Grid, depth: usize, width: usize) -> Grid {
        // SAFETY: the buffer holds the panels of a block.
        unsafe { pack_panels(self.packed, self.widen, b, self.buffers[1], depth, width) }
    }
}

/// Runs the patches of a product whose panels of `b` are `panel_bytes` apart. The elements of `a` and the
/// result have `wide` bytes.
///
/// # Safety
/// As for each [`Patch`].
#[inline]
pub(crate) unsafe fn sweep(
    kernels: Kernels,
    product: Product,
    panel_bytes: usize,
    wide: usize,
    accumulate: bool,
) {
    let Product { a, b, out, height, width, depth } = product;
    for top in (0..height).step_by(HEIGHT) {
        let rows = std::array::from_fn(|row| a.from((top + row).min(height - 1), 0, wide).start);
        for (panel, left) in (0..width).step_by(kernels.width).enumerate() {
            let patch = Patch {
                a: rows,
                segments: &[0],
                a_step: a.across,
                depth,
                b: Grid { start: b.start.step(panel as isize, panel_bytes), ..b },
                out: out.from(top, left, wide),
                height: HEIGHT.min(height - top),
                width: kernels.width.min(width - left),
                accumulate,
            };
            // SAFETY: the caller's promise.
            unsafe { (kernels.patch)(&patch) };
        }
    }
}

/// Lays `b` out as panels, one patch wide, that follow each other; returns the first.
///
/// # Safety
/// `b` must be in bounds, and `to` hold `depth` lines of `width` rounded up to whole patches.
pub(crate) unsafe fn pack_panels(
    kernels: Kernels,
    widen: Converter,
    b: Grid,
    to: Address,
    depth: usize,
    width: usize,
) -> Grid {
    let pitch = kernels.width.min(width.next_multiple_of(kernels.lanes));
    let panel = |left: usize| Grid::rows(to.step((left * depth) as isize, widen.to), pitch);
    // Few lines at a time if they are contiguous, so that each is read from end to end.
    let step = if b.across == 1 && width > pitch { 8 } else { depth };
    // SAFETY: the caller's promise.
    unsafe {
        if !width.is_multiple_of(kernels.lanes) {
            // Stale bits in the unused lanes could be subnormal numbers, which are slow.
            panel(width - width % kernels.width).start.ptr::<u8>().write_bytes(0, depth * pitch * widen.to);
        }
        for first in (0..depth).step_by(step) {
            for left in (0..width).step_by(kernels.width) {
                let (from, to) = (b.from(first, left, widen.from), panel(left).from(first, 0, widen.to));
                widen.copy(from, to, step.min(depth - first), kernels.width.min(width - left));
            }
        }
    }
    panel(0)
}

/// # Safety
/// The matrices must be of `complex64` and in bounds, and the result this thread's alone, with contiguous lines.
unsafe fn by_library(Product { a, b, out, height, width, depth }: Product) {
    // SAFETY: the caller's promise.
    let (a, b, out) = unsafe {
        (
            MatRef::from_raw_parts(a.start.ptr(), height, depth, a.down, a.across),
            MatRef::from_raw_parts(b.start.ptr(), depth, width, b.down, b.across),
            MatMut::from_raw_parts_mut(out.start.ptr(), height, width, out.down, out.across),
        )
    };
    unipool_linalg::multiply_complex(a, b, out);
}
