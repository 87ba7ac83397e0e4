//! The tiles of a GEMM: their size, and whether cooperative matrices multiply them.

use unipool_codegen::WORKGROUP;
use unipool_ir::Dtype;

use super::call::Call;
use super::gemv::Chunk;
use super::tiles::Products;
use crate::device::Device;
use crate::matrices::{Factors, cells_in, sum_cells};

#[derive(Clone, Copy)]
pub(super) struct Tiling {
    /// The rows and the columns of a tile.
    pub lines: [usize; 2],
    /// The terms that it takes at a time.
    pub step: usize,
    /// The workgroups that fill the device.
    enough: usize,
    teams: Option<Teams>,
}

/// The subgroups that share a tile.
#[derive(Clone, Copy)]
struct Teams {
    factors: Factors,
    /// How many divide its rows, and its columns.
    grid: [usize; 2],
    /// The cells of workgroup memory that there are.
    room: usize,
}

impl Tiling {
    pub(super) fn new(device: &Device, dtype: Dtype, products: &Products) -> Self {
        // Tiles take so many registers that a quarter of the threads fill the device.
        let enough = device.machine.resident / WORKGROUP / 4;
        let fitted = |least: usize, most: usize| {
            [products.m, products.n].map(|count| count.next_power_of_two().clamp(least, most))
        };
        let sizes = [products.batches, products.m, products.n, products.k];
        let Some(factors) = device.profile.factors(dtype, products.tf32, &sizes) else {
            let small = Self { lines: [64; 2], step: 32, enough, teams: None };
            let large = Self { lines: fitted(64, 128), step: 16, ..small };
            let is_large = dtype.size() <= 4 && large.lines != small.lines;
            return if is_large && large.count(products) >= enough.max(8) { large } else { small };
        };
        let teams = Teams { factors, grid: [2, 2], room: cells_in(device.profile.workgroup_bytes) };
        let [rows, columns] = fitted(32, 2 * factors.most_sums().isqrt());
        let mut tiling = Self { lines: [rows, columns.max(64)], step: 32, enough, teams: Some(teams) };
        if rows > 64 && !tiling.fills(products) {
            tiling.lines[0] = 64;
        }
        if tiling.lines != [128; 2] {
            tiling.enough *= 2;
        }
        // Fewer barriers gain more than a second stage.
        let longer = Self { step: 64, ..tiling };
        let fits = longer.stage_cells(factors, products).iter().sum::<usize>() <= teams.room;
        if fits && factors.cell_terms() == 8 && products.k > 32 {
            tiling = longer;
        }
        tiling
    }

    /// The tiles of all products.
    pub(super) fn count(&self, products: &Products) -> usize {
        products.batches * products.m.div_ceil(self.lines[0]) * products.n.div_ceil(self.lines[1])
    }

    /// Whether the tiles keep most of the device busy, if not full.
    fn fills(&self, products: &Products) -> bool {
        3 * self.count(products) >= self.enough
    }

    /// The parts of split-K that would fill the device.
    pub(super) fn parts(&self, products: &Products) -> usize {
        if self.teams.is_some() && self.fills(products) { 1 } else { self.enough / self.count(products) }
    }

    /// The cells that a step of each side takes.
    fn stage_cells(&self, factors: Factors, products: &Products) -> [usize; 2] {
        [0, 1].map(|side| match products.along_terms[side] {
            true => factors.cells(self.lines[side], self.step),
            false => factors.cells(self.step, self.lines[side]),
        })
    }

    /// Adds the code and the constants of such tiles.
    pub(super) fn declare<'a>(&self, call: Call<'a>, device: &Device, products: &Products) -> Call<'a> {
        let (&Self { lines: [rows, columns], step, .. }, along_terms) = (self, products.along_terms);
        let call =
            (call.tiled().constants(&[("LEFT_LINES", rows), ("RIGHT_LINES", columns), ("STEP", step)]))
                .constants(&[
                    ("LEFT_ALONG_TERMS", along_terms[0].into()),
                    ("RIGHT_ALONG_TERMS", along_terms[1].into()),
                ]);
        let Some(Teams { factors, grid: [ranks, abreast], room }) = self.teams else {
            // The terms of a loop's turn. A software device would take seconds to compile more.
            let together = if device.profile.software { 4 } else { 16 };
            return call.constants(&[("DOWN", rows / 64), ("ACROSS", columns / 64), ("TOGETHER", together)]);
        };
        let ([m, n, k], teams) = (factors.shape(), ranks * abreast);
        let [left, right] = self.stage_cells(factors, products);
        let stages = if 2 * (left + right) <= room { 2 } else { 1 };
        let right_piece = products.format.map_or(8, |format| Chunk::new(Dtype::F32, Some(format)).terms);
        let pieces = |lines: usize, piece: usize| (lines * step / piece).div_ceil(factors.threads(teams));
        let cells = (stages * (left + right)).max(sum_cells(ranks * m, columns));
        call.cooperating(factors, teams, cells).constants(&[
            ("ABREAST", abreast),
            ("DOWN", rows / ranks / m),
            ("ACROSS", columns / abreast / n),
            ("SLICES", step / k),
            ("STAGES", stages),
            ("STAGE_CELLS", left + right),
            ("LEFT_START", 0),
            ("RIGHT_START", left),
            ("LEFT_PIECE", 8),
            ("RIGHT_PIECE", right_piece),
            ("LEFT_PIECES", pieces(rows, 8)),
            ("RIGHT_PIECES", pieces(columns, right_piece)),
        ])
    }
}
