//! Attention: a block of queries passes over the keys in tiles, with a softmax that is rescaled as it goes.

use unipool_ir::{Attention, Dtype, Result};
use unipool_runtime::{Launch, Operand};

use crate::math::{half, single};
use crate::matmul::{Converter, Multiplier, Product};
use crate::memory::Address;
use crate::simd::vectorized;
use crate::strided::Grid;
use crate::threads::share;

const ROWS: usize = 96;
const KEYS: usize = 256;
const LANES: usize = 16;

/// Some rows of the result: queries of one head or, when there is only one query, the heads of a group.
#[derive(Clone, Copy)]
struct Block {
    batch: usize,
    group: usize,
    head: usize,
    query: usize,
    rows: usize,
    /// The axis of the queries that its rows run along.
    axis: usize,
}

impl Block {
    /// Its rows in an operand `[B, H, L, ..]`.
    fn within(self, operand: &Operand<'_>) -> Grid {
        let strides = &operand.layout.strides;
        let offset = [self.batch, self.head, self.query]
            .iter()
            .zip(strides)
            .map(|(&index, stride)| index as isize * stride)
            .sum();
        Grid {
            start: Address::of(operand).step(offset, operand.dtype.size()),
            down: strides[self.axis],
            across: strides[3],
        }
    }

    /// The head and the query of a row.
    fn place(self, row: usize) -> (usize, usize) {
        if self.axis == 1 { (self.head + row, self.query) } else { (self.head, self.query + row) }
    }
}

/// # Safety
/// As for [`crate::run`].
pub(crate) unsafe fn attend(settings: &Attention, launch: Launch<'_>) -> Result<()> {
    let (q, v) = (&launch.inputs[0].layout.shape, &launch.inputs[2].layout.shape);
    let (batches, heads, queries, groups) = (q[0], q[1], q[2], v[1]);
    let (sharing, dtype) = (heads / groups, launch.outputs[0].dtype);
    // Lines are cut into blocks: the heads of each group, or the queries of each head.
    let (axis, lines, length) = if queries == 1 { (1, groups, sharing) } else { (2, heads, queries) };
    let pieces = length.div_ceil(ROWS);
    let block = |task: usize| {
        let (batch, line, first) = (task / pieces / lines, task / pieces % lines, task % pieces * ROWS);
        let (head, query) = if axis == 1 { (line * sharing + first, 0) } else { (line, first) };
        Block { batch, group: head / sharing, head, query, rows: ROWS.min(length - first), axis }
    };
    let cycles = (batches * heads * queries).saturating_mul(v[2] * (q[3] + v[3] + 64)) / 16;
    share(batches * lines * pieces, cycles, &|tasks| {
        let rows = ROWS.min(length);
        let mut worker = Worker {
            settings,
            launch,
            multiplier: Multiplier::new(dtype, Dtype::F32)?,
            scores: vec![0.0; rows * KEYS],
            weights: vec![0; if dtype.is_half() { rows * KEYS } else { 0 }],
            tile_sums: vec![0.0; rows * v[3]],
            sums: vec![0.0; rows * v[3]],
        };
        // SAFETY: the caller's promise, and each block is other rows of the result.
        tasks.for_each(|task| unsafe { worker.run(block(task)) });
        Ok(())
    })
}

struct Worker<'a> {
    settings: &'a Attention,
    launch: Launch<'a>,
    multiplier: Multiplier,
    scores: Vec<f32>,
    /// The scores' exponentials in a 16-bit dtype.
    weights: Vec<u16>,
    tile_sums: Vec<f32>,
    sums: Vec<f32>,
}

impl Worker<'_> {
    /// The keys that a query sees, by position.
    fn visible(&self, query: usize) -> std::ops::Range<usize> {
        let (queries, keys) = (self.launch.inputs[0].layout.shape[2], self.launch.inputs[1].layout.shape[2]);
        let own = (query + keys) as i64 - queries as i64;
        let start = self.settings.before.map_or(0, |before| own - i64::from(before));
        let end = self.settings.after.map_or(keys as i64, |after| own + i64::from(after) + 1);
        start.clamp(0, keys as i64) as usize..end.clamp(0, keys as i64) as usize
    }

    /// # Safety
    /// The block must lie within the launch, and be this thread's alone.
    unsafe fn run(&mut self, block: Block) {
        let [q, k, v, rest @ ..] = self.launch.inputs else {
            unreachable!("shape inference wants three inputs")
        };
        let ([mask, sinks], output) = (self.settings.extras(rest), &self.launch.outputs[0]);
        let (rows, dtype, depth, width) = (block.rows, q.dtype, q.layout.shape[3], v.layout.shape[3]);
        let of_group = Block { head: block.group, query: 0, axis: 2, ..block };
        let [queries, keys, values] =
            [block.within(q), of_group.within(k), of_group.within(v)].map(|grid| Grid { across: 1, ..grid });
        let mut softmaxes = [Softmax::default(); ROWS];
        for (row, softmax) in softmaxes[..rows].iter_mut().enumerate() {
            sinks.inspect(|sinks| {
                // SAFETY: there is a sink for each head.
                softmax.start_with(unsafe { Address::of(sinks).slice(block.place(row).0, 1)[0] })
            });
        }
        self.sums.fill(0.0);
        let range = self.visible(block.query).start..self.visible(block.place(rows - 1).1).end;
        for first in range.clone().step_by(KEYS) {
            let count = KEYS.min(range.end - first);
            let scores = Grid::rows(Address::new(self.scores.as_mut_ptr()), KEYS);
            let b = keys.from(first, 0, dtype.size()).transposed();
            // SAFETY: the tile lies within the keys and the buffer, and within the multiplier's limits.
            unsafe {
                self.multiplier
                    .run(Product { a: queries, b, out: scores, height: rows, width: count, depth }, rows)
            };
            for (row, softmax) in softmaxes[..rows].iter_mut().enumerate() {
                let seen = self.visible(block.place(row).1);
                let [start, end] = [seen.start, seen.end].map(|key| key.clamp(first, first + count) - first);
                let line = &mut self.scores[row * KEYS..][..count.next_multiple_of(LANES)];
                let (scale, sums) =
                    (self.settings.scale.get::<f32>(), &mut self.sums[row * width..][..width]);
                let mask =
                    mask.map(|mask| (block.within(mask).from(row, first, mask.dtype.size()), mask.dtype));
                vectorized(
                    #[inline(always)]
                    || {
                        line.iter_mut().for_each(|score| *score *= scale);
                        // SAFETY: the mask has an element for each of these keys.
                        mask.inspect(|&(mask, dtype)| unsafe { apply_mask(&mut line[..count], mask, dtype) });
                        line[..start].fill(f32::NEG_INFINITY);
                        line[end.max(start)..].fill(f32::NEG_INFINITY);
                        softmax.absorb(line, sums);
                    },
                );
            }
            let tile_sums = Grid::rows(Address::new(self.tile_sums.as_mut_ptr()), width);
            let mut weights = Grid::rows(Address::new(self.scores.as_mut_ptr()), KEYS);
            // SAFETY: as above; the buffers have a row for each of the block's.
            unsafe {
                if dtype.is_half() {
                    let narrow = Grid::rows(Address::new(self.weights.as_mut_ptr()), KEYS);
                    Converter::new(Dtype::F32, dtype).copy(weights, narrow, rows, count);
                    weights = narrow;
                }
                let b = values.from(first, 0, dtype.size());
                self.multiplier
                    .run(Product { a: weights, b, out: tile_sums, height: rows, width, depth: count }, rows);
            }
            self.sums.iter_mut().zip(&self.tile_sums[..rows * width]).for_each(|(sum, part)| *sum += part);
        }
        for (sums, softmax) in self.sums.chunks_mut(width).zip(&softmaxes[..rows]) {
            let share = if softmax.total == 0.0 { 0.0 } else { softmax.total.recip() };
            sums.iter_mut().for_each(|sum| *sum *= share);
        }
        let by_head = Operand { layout: output.layout.pick([0, 2, 1, 3]), ..output.clone() };
        let sums = Grid::rows(Address::new(self.sums.as_ptr()), width);
        // SAFETY: the caller's promise.
        unsafe { Converter::new(Dtype::F32, dtype).copy(sums, block.within(&by_head), rows, width) };
    }
}

/// # Safety
/// The first line of `mask` must be as long as `scores`.
#[inline(always)]
unsafe fn apply_mask(scores: &mut [f32], mask: Grid, dtype: Dtype) {
    let each = scores.iter_mut().enumerate();
    // SAFETY: the caller's promise.
    unsafe {
        match dtype {
            Dtype::Bool => each.for_each(|(key, score)| {
                *score = if *mask.at::<u8>(0, key) == 0 { f32::NEG_INFINITY } else { *score }
            }),
            Dtype::BF16 => each.for_each(|(key, score)| *score += half::from_bf16(*mask.at(0, key))),
            Dtype::F16 => each.for_each(|(key, score)| *score += half::from_f16(*mask.at(0, key))),
            _ => each.for_each(|(key, score)| *score += *mask.at::<f32>(0, key)),
        }
    }
}

/// One row's greatest score so far, and the sum of its exponentials relative to that.
#[derive(Clone, Copy)]
struct Softmax {
    peak: f32,
    total: f32,
}

impl Default for Softmax {
    fn default() -> Self {
        // Finite, so that a score of minus infinity gives zero and not NaN.
        Self { peak: f32::MIN, total: 0.0 }
    }
}

impl Softmax {
    fn start_with(&mut self, score: f32) {
        self.peak = self.peak.max(score);
        self.total = single::exp(score - self.peak);
    }

    /// Turns whole vectors of scores into weights, and rescales the row's earlier `sums` to match.
    #[inline(always)]
    fn absorb(&mut self, scores: &mut [f32], sums: &mut [f32]) {
        let (mut peaks, mut totals) = ([self.peak; LANES], [0.0; LANES]);
        for vector in scores.as_chunks::<LANES>().0 {
            peaks
                .iter_mut()
                .zip(vector)
                .for_each(|(peak, &score)| *peak = if score > *peak { score } else { *peak });
        }
        let peak = peaks.into_iter().fold(self.peak, f32::max);
        scores.iter_mut().for_each(|score| *score = single::exp(*score - peak));
        for vector in scores.as_chunks::<LANES>().0 {
            totals.iter_mut().zip(vector).for_each(|(total, weight)| *total += weight);
        }
        let shrink = single::exp(self.peak - peak);
        sums.iter_mut().for_each(|sum| *sum *= shrink);
        *self = Self { peak, total: self.total * shrink + totals.iter().sum::<f32>() };
    }
}
