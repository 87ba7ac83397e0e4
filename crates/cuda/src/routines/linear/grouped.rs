//! Grouped GEMM, for a mixture of experts with several rows for each.

use unipool_codegen::temporary;
use unipool_ir::{Dtype, Linear, Result};
use unipool_runtime::Operand;

use super::tile::Tile;
use super::tiling::{Hardware, chunk, with_format};
use super::{aligned, first_line};
use crate::arguments::GroupedGemm;
use crate::launcher::Launcher;
use crate::memory::address;
use crate::routines::IndexPairs;
use crate::source::{File, Module};

/// Each has a block that reads all the indices.
const MOST_MATRICES: usize = 4096;
/// The kernels count rows and blocks in 32 bits.
const MOST_LENGTH: usize = 1 << 28;

/// The most rows that the blocks of a skinny GEMM look through, and the most of those for each matrix on average.
const MOST_SKINNY_ROWS: usize = 1024;
const SKINNY_SHARE: usize = 4;

/// So many `products` like `each`, with matrices from a stack.
pub(crate) struct Grouped {
    pub each: Linear,
    pub products: usize,
    /// The matrices in the stack of rows, and in that of weights.
    pub sources: usize,
    pub matrices: usize,
    /// Whether the matrices are stored `[depth, width]`, rather than `[width, depth]`.
    pub across: bool,
}

/// A kernel, and what one of its blocks takes.
pub(crate) struct Block {
    pub module: Module,
    rows: usize,
    lines: usize,
    threads: usize,
    shared: usize,
}

impl Grouped {
    fn rows(&self) -> usize {
        self.products.saturating_mul(self.each.rows)
    }

    fn width(&self) -> usize {
        self.each.branches[0].epilogue.shape[2]
    }

    pub(crate) fn block(&self, on: Hardware) -> Block {
        // Experts are unevenly loaded, so most need room for more than their share.
        let rows = 2 * self.rows().div_ceil(self.matrices);
        if on.has_tensor_cores(self.each.dtype) {
            let tile = Tile::grouped(on, &self.each, rows, self.across);
            let module = tile.module(File::GroupedGemm, &self.each);
            return Block {
                module,
                rows: tile.rows,
                lines: tile.lines(),
                threads: tile.threads(),
                shared: tile.ring,
            };
        }
        let rows = rows.clamp(16, 64).next_power_of_two();
        let module =
            with_format(File::GroupedSimt, &self.each, false).with("ROWS", rows).with("ACROSS", self.across);
        Block { module, rows, lines: 128, threads: 128, shared: 0 }
    }

    /// The kernel for a few rows of each matrix, if they are few.
    pub(crate) fn skinny(&self, on: Hardware) -> Option<Block> {
        let is_few = self.rows() <= MOST_SKINNY_ROWS.min(SKINNY_SHARE * self.matrices);
        if !is_few || self.across || self.each.format.is_none() || !on.has_tensor_cores(self.each.dtype) {
            return None;
        }
        // Each warp needs a few steps to repay the search for the rows.
        let split: usize = if self.each.depth >= 1536 { 4 } else { 2 };
        let module = with_format(File::GroupedSkinny, &self.each, true)
            .with("ROWS", MOST_SKINNY_ROWS)
            .with("BANDS", 2)
            .with("SPLIT", split)
            .with("RAGGED", !self.each.depth.is_multiple_of(4 * chunk(&self.each)));
        Some(Block { module, rows: MOST_SKINNY_ROWS, lines: 128 / split, threads: 128, shared: 0 })
    }

    /// Whether there is a kernel for them.
    pub(crate) fn is_possible(&self) -> bool {
        let (depth, width) = (self.each.depth, self.width());
        (self.each.dtype.is_half() || self.each.dtype == Dtype::F32)
            && (1..=MOST_MATRICES).contains(&self.matrices)
            && depth.is_multiple_of(8)
            && if self.across { width } else { depth }.is_multiple_of(chunk(&self.each))
            && self.rows().max(self.sources * self.each.rows).max(depth) < MOST_LENGTH
            && (self.rows() / 16 + self.matrices).saturating_mul(width.div_ceil(64)) < MOST_LENGTH
    }

    /// Whether they also share enough for that to be faster than a GEMV for each.
    pub(crate) fn pays(&self, on: Hardware) -> bool {
        let share = if on.has_tensor_cores(self.each.dtype) { 1 } else { 4 };
        self.is_possible() && self.rows() >= 32.max(share * self.matrices)
    }

    /// `x` is contiguous, and the `parts` of the stack have one `lines_apart`.
    pub(crate) fn multiply(
        &self,
        on: Launcher,
        (x, parts): (&Operand, &[Operand]),
        indices: &IndexPairs,
        output: &Operand,
    ) -> Result<()> {
        let (x, codes) = (aligned(on, x)?, aligned(on, &parts[0])?);
        let line = if self.across { self.width() } else { self.each.depth };
        let matrix_step = codes.layout.lines_apart().unwrap_or(0) * line / chunk(&self.each);
        let arguments = GroupedGemm {
            weights: first_line(&codes, &parts[1..]),
            x: address(&x),
            out: address(output),
            members: 0,
            tiles: 0,
            products: self.products,
            height: self.each.rows,
            depth: self.each.depth,
            width: self.width(),
            matrix_step,
            indices: indices.argument(),
        };
        let hardware = Hardware::of(on.device);
        if let Some(Block { module, lines, threads, .. }) = self.skinny(hardware) {
            let blocks = [self.width().div_ceil(lines), self.matrices];
            return on.grid(&indices.module(module), c"grouped_gemm", blocks, threads, 0, &arguments);
        }
        let block = self.block(hardware);
        let most_tiles = self.rows() / block.rows + self.matrices;
        let members = temporary(on.scratch, Dtype::I32, &[most_tiles, block.rows, 2])?;
        let tiles = temporary(on.scratch, Dtype::I32, &[most_tiles, 2])?;
        let arguments = GroupedGemm { members: address(&members), tiles: address(&tiles), ..arguments };
        let module = indices.module(block.module);
        let sorters = self.products.div_ceil(4).next_multiple_of(32).min(1024);
        on.blocks(&module, c"group_rows", self.matrices, sorters, &arguments)?;
        let blocks = most_tiles * self.width().div_ceil(block.lines);
        on.grid(&module, c"grouped_gemm", [blocks, 1], block.threads, block.shared, &arguments)
    }
}
