//! Attention for many rows, as in prompts. It works on the transposed problem, with a lane for each row: so keys
//! and values of any size need no packing, and the softmax no sums across lanes.

use std::ops::Range;

use unipool_ir::{Dtype, Result};

use super::{Block, Partial, Problem, ROWS, element};
use crate::memory::{Address, Ahead, Converter, Grid, Workspace, copy_grid};
use crate::routines::matmul::{Kernels, Product, sweep};
use crate::simd::amx::{self, Tiles};
use crate::simd::{Floats, NATIVE, multiversion};

/// The keys in a tile: whole patches, and whole bands of matrix tiles.
pub(super) const KEYS: usize = 96;

pub(super) struct Worker<'a> {
    problem: &'a Problem<'a>,
    kernels: Kernels,
    tiles: Option<Tiles>,
    /// These have a column for each row of the block.
    pub queries: Grid,
    pub scores: Grid,
    pub sums: Grid,
    mask: Grid,
    /// Room for the queries, keys or values on their way.
    spare: Address,
    _memory: Workspace,
}

impl<'a> Worker<'a> {
    pub fn new(problem: &'a Problem<'a>) -> Result<Self> {
        let features = problem.depth.max(problem.width).next_multiple_of(32);
        let mut memory = Workspace::new(4 * (2 * ROWS * (features + KEYS) + KEYS * features.max(ROWS) * 2))?;
        let all = Grid::rows(memory.address(), ROWS);
        let [queries, scores, mask, sums, spare] =
            [0, features, features + KEYS, features + 2 * KEYS, 2 * (features + KEYS)]
                .map(|line| all.from(line, 0, 4));
        let tiles = (problem.dtype == Dtype::BF16 && amx::is_available()).then(Tiles::new);
        let kernels = Kernels::new(Dtype::F32);
        Ok(Self { problem, kernels, tiles, queries, scores, mask, sums, spare: spare.start, _memory: memory })
    }

    /// # Safety
    /// The block and the keys must lie within the launch, and `state` be started and this thread's alone.
    pub unsafe fn run(&self, block: Block, keys: Range<usize>, state: Partial) {
        let (problem, rows, width) = (self.problem, block.rows, self.problem.width);
        // SAFETY: the caller's promise; the buffers hold the rows of a block and the keys of a tile.
        unsafe {
            self.as_columns(
                |row| element(problem.q, problem.place(block, row)),
                rows,
                problem.depth,
                self.queries,
            );
            self.clear_sums(width);
            for first in keys.clone().step_by(KEYS) {
                let count = KEYS.min(keys.end - first);
                self.weigh(block, first..first + count, self.scores, state, width);
                self.gather(
                    problem.keys_and_values(block, first)[1],
                    [count, rows.next_multiple_of(16), width],
                );
            }
            copy_grid(self.sums.transposed(), state.sums, rows, width, 4);
        }
    }

    /// # Safety
    /// There may be no more features than a key or a value has.
    pub unsafe fn clear_sums(&self, features: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.sums.start.ptr::<f32>().write_bytes(0, features.next_multiple_of(32) * ROWS) };
    }

    /// Writes the weights of a tile of `keys`, and brings `state` and `width` lines of the sums up to date.
    ///
    /// # Safety
    /// As for [`Worker::run`], once the queries are loaded. `weights` must be like the scores.
    pub unsafe fn weigh(
        &self,
        block: Block,
        keys: Range<usize>,
        weights: Grid,
        state: Partial,
        width: usize,
    ) {
        let (problem, rows, lanes) = (self.problem, block.rows, block.rows.next_multiple_of(16));
        let (first, count) = (keys.start, keys.len());
        let absorb = multiversion!(V => |tile: &Tile, state: Partial| absorb::<V>(tile, state));
        let is_cut =
            first < problem.visible(block, rows - 1).start || keys.end > problem.visible(block, 0).end;
        let bounds = is_cut.then(|| {
            let mut bounds = [[0.0; ROWS]; 2];
            for (row, seen) in (0..rows).map(|row| (row, problem.visible(block, row))) {
                [bounds[0][row], bounds[1][row]] =
                    [seen.start, seen.end].map(|key| key.saturating_sub(first) as f32);
            }
            bounds
        });
        // SAFETY: the caller's promise.
        unsafe {
            self.score(
                problem.keys_and_values(block, first)[0],
                self.queries,
                weights,
                [count, lanes, problem.depth],
            );
            let mask = problem.mask.map(|mask| {
                for row in 0..lanes {
                    problem.read_mask(
                        mask,
                        block,
                        row.min(rows - 1),
                        first,
                        self.spare.slice_mut(row * KEYS, count),
                    );
                }
                copy_grid(Grid::rows(self.spare, KEYS).transposed(), self.mask, count, lanes, 4);
                self.mask.start
            });
            let (scores, sums, scale) = (weights.start, self.sums.start, problem.settings.scale.get());
            absorb(&Tile { scores, count, lanes, scale, mask, bounds, sums, width }, state);
        }
    }

    /// Copies the `line` of each row, in the dtype that is multiplied, to `to`.
    ///
    /// # Safety
    /// The lines must be in bounds, and `to` hold them.
    unsafe fn collect(&self, line: impl Fn(usize) -> Grid, rows: usize, features: usize, to: Grid) {
        let dtype = self.problem.dtype;
        let converter = Converter::new(dtype, if self.tiles.is_some() { dtype } else { Dtype::F32 });
        // SAFETY: the caller's promise.
        (0..rows)
            .for_each(|row| unsafe { converter.copy(line(row), to.from(row, 0, converter.to), 1, features) });
    }

    /// Makes the lines of some rows the right side of [`Worker::score`].
    ///
    /// # Safety
    /// They must be in bounds, and no larger than the queries of a block or their results. `to` must be like the
    /// queries.
    pub unsafe fn as_columns(&self, line: impl Fn(usize) -> Grid, rows: usize, features: usize, to: Grid) {
        let (lines, lanes) = (Grid::rows(self.spare, features), rows.next_multiple_of(16));
        // SAFETY: the caller's promise.
        unsafe {
            self.collect(line, rows, features, lines);
            if self.tiles.is_some() {
                return amx::pack(lines.transposed(), features, rows, to.start);
            }
            lines.at::<f32>(rows, 0).write_bytes(0, (lanes - rows) * features);
            copy_grid(lines.transposed(), to, features, lanes, 4);
        }
    }

    /// Makes them the right side of [`Worker::scatter`].
    ///
    /// # Safety
    /// As for [`Worker::as_columns`].
    pub unsafe fn as_lines(&self, line: impl Fn(usize) -> Grid, rows: usize, features: usize, to: Address) {
        let pitch = features.next_multiple_of(16);
        let lines = Grid::rows(if self.tiles.is_some() { self.spare } else { to }, pitch);
        // SAFETY: the caller's promise.
        unsafe {
            if pitch > features {
                // Stale bits in the unused lanes could be subnormal numbers, which are slow.
                lines.start.ptr::<f32>().write_bytes(0, rows * pitch);
            }
            self.collect(line, rows, features, lines);
            if self.tiles.is_some() {
                amx::pack(lines, rows, features, to);
            }
        }
    }

    /// `count` keys or values as `f32`.
    ///
    /// # Safety
    /// `stored` must be in bounds, and no larger than a tile of keys or values.
    unsafe fn widened(&self, stored: Grid, count: usize, features: usize) -> Grid {
        if self.problem.dtype == Dtype::F32 {
            return stored;
        }
        let wide = Grid::rows(self.spare, features);
        // SAFETY: the caller's promise.
        unsafe { Converter::new(self.problem.dtype, Dtype::F32).copy(stored, wide, count, features) };
        wide
    }

    /// Multiplies `count` keys or values of some `depth` with as many `lanes` of `columns`.
    ///
    /// # Safety
    /// As for [`Worker::widened`]. `columns` must be from [`Worker::as_columns`], and `out` like the scores.
    pub unsafe fn score(&self, keys: Grid, columns: Grid, out: Grid, [count, lanes, depth]: [usize; 3]) {
        let product = Product { a: keys, b: columns, out, height: count, width: lanes, depth };
        // SAFETY: the caller's promise.
        unsafe {
            match &self.tiles {
                Some(tiles) => self.on_tiles(tiles, product, false),
                None => {
                    let a = self.widened(keys, count, product.depth);
                    sweep(self.kernels, Product { a, ..product }, 4 * self.kernels.width, 4, false);
                }
            }
        }
    }

    /// Adds `count` values or keys with `height` features, times their scores, to the sums.
    ///
    /// # Safety
    /// As for [`Worker::widened`]. It overwrites the mask.
    pub unsafe fn gather(&self, values: Grid, [count, lanes, height]: [usize; 3]) {
        let a = values.transposed();
        let product = Product { a, b: self.scores, out: self.sums, height, width: lanes, depth: count };
        // SAFETY: the caller's promise; the mask has been used by now.
        unsafe {
            match &self.tiles {
                Some(tiles) => {
                    amx::narrow(self.scores.start, self.spare, count * ROWS);
                    amx::pack(Grid::rows(self.spare, ROWS), count, lanes, self.mask.start);
                    self.on_tiles(tiles, Product { b: self.mask, ..product }, true);
                }
                None => {
                    let a = self.widened(values, count, height).transposed();
                    sweep(self.kernels, Product { a, ..product }, 4 * self.kernels.width, 4, true);
                }
            }
        }
    }

    /// Adds the `lines` of some `rows`, times the `weights` of each of `count` keys, to that key's line of `out`.
    ///
    /// # Safety
    /// `weights` must be like the scores, `lines` from [`Worker::as_lines`], and `out` have the padding of whole
    /// matrix tiles. It overwrites the mask.
    pub unsafe fn scatter(&self, weights: Grid, lines: Address, out: Grid, [count, rows, width]: [usize; 3]) {
        let b = Grid::rows(lines, width.next_multiple_of(16));
        let product = Product { a: weights, b, out, height: count, width, depth: rows };
        // SAFETY: the caller's promise.
        unsafe {
            match &self.tiles {
                Some(tiles) => {
                    amx::narrow(weights.start, self.mask.start, count * ROWS);
                    self.on_tiles(tiles, Product { a: self.mask, ..product }, true);
                }
                None => sweep(self.kernels, product, 4 * self.kernels.width, 4, true),
            }
        }
    }

    /// Computes a product whose `b` is packed.
    ///
    /// # Safety
    /// The matrices must be in bounds, `b` and `out` with the padding of whole tiles.
    unsafe fn on_tiles(
        &self,
        tiles: &Tiles,
        Product { a, b, out, height, width, depth }: Product,
        accumulate: bool,
    ) {
        let (buffer, panel_bytes) =
            (Grid::rows(self.spare, depth.next_multiple_of(32)), amx::packed_bytes(depth, 16));
        for top in (0..height).step_by(amx::BAND) {
            // SAFETY: the caller's promise.
            unsafe {
                let (a, out) = (
                    amx::band(a.from(top, 0, 2), amx::BAND.min(height - top), depth, width, buffer),
                    out.from(top, 0, 4),
                );
                tiles.multiply(&amx::Sweep {
                    a,
                    b: b.start,
                    panel_bytes,
                    out,
                    width,
                    depth,
                    accumulate,
                    ahead: Ahead::NONE,
                });
            }
        }
    }
}

/// The scores of `count` keys, each a line of [`ROWS`] with `lanes` in use.
struct Tile {
    scores: Address,
    count: usize,
    lanes: usize,
    scale: f32,
    /// What is added to each.
    mask: Option<Address>,
    /// The first key that each row sees, and the first after that which it does not.
    bounds: Option<[[f32; ROWS]; 2]>,
    /// `width` lines like those of the scores.
    sums: Address,
    width: usize,
}

/// Turns the scores into weights, and rescales the earlier sums to match.
///
/// # Safety
/// The processor must have the level of `V`, the tile's grids must be in bounds, and `state` must have its rows and be
/// this thread's alone.
#[inline(always)]
unsafe fn absorb<V: Floats>(tile: &Tile, state: Partial) {
    let &Tile { scores, count, sums, mask, .. } = tile;
    for lane in (0..tile.lanes).step_by(V::LANES) {
        // SAFETY: the caller's promise.
        unsafe {
            let (hidden, old_peak) = (V::splat(f32::NEG_INFINITY), V::load::<NATIVE>(state.peaks, lane));
            // Two, so that one maximum does not wait for the last.
            let (mut peaks, mut scale) = ([old_peak; 2], V::splat(tile.scale));
            if mask.is_none() && tile.bounds.is_none() {
                for key in 0..count {
                    peaks = [peaks[1], V::load::<NATIVE>(scores, key * ROWS + lane).mul(scale).max(peaks[0])];
                }
            } else {
                let bounds = tile.bounds.as_ref().unwrap_or(&[[0.0; ROWS], [f32::MAX; ROWS]]);
                let start = V::load::<NATIVE>(Address::new(&bounds[0]), lane);
                let (end, mut position) = (V::load::<NATIVE>(Address::new(&bounds[1]), lane), V::zero());
                for at in (0..count).map(|key| key * ROWS + lane) {
                    let mut score = V::load::<NATIVE>(scores, at).mul(scale);
                    if let Some(mask) = mask {
                        let added = V::load::<NATIVE>(mask, at);
                        score = added.if_below(V::splat(f32::MIN), hidden, score.add(added));
                    }
                    score = position.if_below(start, hidden, position.if_below(end, score, hidden));
                    score.store(scores, at);
                    (peaks, position) = ([peaks[1], score.max(peaks[0])], position.add(V::splat(1.0)));
                }
                scale = V::splat(1.0);
            }
            let (peak, mut total) = (peaks[0].max(peaks[1]), V::zero());
            let shift = peak.mul(V::splat(-1.0));
            for at in (0..count).map(|key| key * ROWS + lane) {
                // Rounded as above, or a huge score could pass its peak by enough to overflow.
                let weight = V::load::<NATIVE>(scores, at).mul(scale).add(shift).softmax_weight();
                weight.store(scores, at);
                total = total.add(weight);
            }
            let shrink = old_peak.add(shift).softmax_weight();
            peak.store(state.peaks, lane);
            V::load::<NATIVE>(state.totals, lane).mul_add(shrink, total).store(state.totals, lane);
            for at in (0..tile.width).map(|feature| feature * ROWS + lane) {
                V::load::<NATIVE>(sums, at).mul(shrink).store(sums, at);
            }
        }
    }
}
