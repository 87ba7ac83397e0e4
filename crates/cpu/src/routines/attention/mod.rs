//! Attention: a block of queries passes over the keys in tiles, with a softmax that is rescaled as it goes.
//!
//! The rows of a block are the queries of all heads that share their keys. If there are few blocks, the keys are
//! cut into spans, by size alone, whose results are merged.

mod few;
mod gradient;
mod many;
mod packed;

use std::ops::Range;

use unipool_ir::{Attention, Dtype, Format, Result};
use unipool_runtime::{Launch, Operand, Scratch};

pub(crate) use self::gradient::gradient;
use crate::math::{half, single};
use crate::memory::{Address, Converter, Grid, Workspace};
use crate::simd::vectorized;
use crate::threads::{memory_bound, share, share_ranges};

/// The most rows in a block.
const ROWS: usize = 64;

/// A launch, taken apart.
struct Problem<'a> {
    settings: &'a Attention,
    q: &'a Operand<'a>,
    k: &'a Operand<'a>,
    v: &'a Operand<'a>,
    /// If those are quantized: their format, and the scales and biases of each.
    packing: Option<(Format, &'a [Operand<'a>])>,
    mask: Option<&'a Operand<'a>>,
    sinks: Option<&'a Operand<'a>>,
    /// The result, which the backward pass only reads.
    output: &'a Operand<'a>,
    dtype: Dtype,
    /// The heads in a group.
    sharing: usize,
    /// The features of a key, and of a value.
    depth: usize,
    width: usize,
}

/// Some rows of one group, counted head by head within each query.
#[derive(Clone, Copy)]
struct Block {
    batch: usize,
    group: usize,
    first: usize,
    rows: usize,
}

/// What a block has made of some keys: for each row the greatest score, and relative to that the sum of the
/// weights and the weighted sum of the values.
#[derive(Clone, Copy)]
struct Partial {
    peaks: Address,
    totals: Address,
    sums: Grid,
}

impl Partial {
    fn bytes(rows: usize, width: usize) -> usize {
        4 * (2 * ROWS + rows * width.next_multiple_of(16))
    }

    fn at(start: Address, width: usize) -> Self {
        let sums = Grid::rows(start.step(8, ROWS), width.next_multiple_of(16));
        Self { peaks: start, totals: start.step(4, ROWS), sums }
    }
}

fn element(operand: &Operand<'_>, index: [usize; 3]) -> Grid {
    let strides = &operand.layout.strides;
    let offset = index.iter().zip(strides).map(|(&index, stride)| index as isize * stride).sum();
    Grid { start: Address::of(operand).step(offset, operand.dtype.size()), down: strides[2], across: 1 }
}

/// # Safety
/// As for [`crate::run`].
pub(crate) unsafe fn attend(
    settings: &Attention,
    format: Option<Format>,
    launch: Launch<'_>,
    scratch: &dyn Scratch,
) -> Result<()> {
    let (inputs, factors) = launch.inputs.split_at(launch.inputs.len() - format.map_or(0, |_| 4));
    let [q, k, v, rest @ ..] = inputs else { unreachable!("shape inference wants three inputs") };
    let problem =
        Problem::new(settings, [q, k, v], rest, format.map(|format| (format, factors)), &launch.outputs[0]);
    let &Problem { packing, sharing, depth, width, .. } = &problem;
    let ([batches, groups, keys], queries) = ([0, 1, 2].map(|axis| v.layout.shape[axis]), q.layout.shape[2]);
    let most = if packing.is_some() { few::ROWS } else { ROWS };
    let (rows, pieces) = (most.min(sharing * queries), (sharing * queries).div_ceil(most));
    let block = |index: usize| {
        // The last queries, which see the most keys, come first.
        let (line, first) = (index / pieces, (pieces - 1 - index % pieces) * most);
        Block { batch: line / groups, group: line % groups, first, rows: most.min(sharing * queries - first) }
    };
    let (blocks, is_few) = (batches * groups * pieces, few::suits(&problem, rows));
    let spans = (64 / blocks).min(keys / if is_few { 256 } else { 1024 }).max(1);
    let bytes = Partial::bytes(rows, width);
    let stored = if spans > 1 { Address::lent(scratch, blocks * spans, bytes)? } else { Address::NULL };
    let partial = |task: usize| Partial::at(stored.step(task as isize, bytes), width);
    let cycles = blocks.saturating_mul(keys * (depth + width) * (rows + memory_bound(16))) / 32;
    share(blocks * spans, cycles, &|tasks| {
        let mut own = Workspace::new(bytes)?;
        let mut few = is_few.then(|| few::Worker::new(&problem)).transpose()?;
        let many = (!is_few).then(|| many::Worker::new(&problem)).transpose()?;
        for task in tasks {
            let (block, span) = (block(task / spans), task % spans);
            let all = problem.visible(block, 0).start..problem.visible(block, block.rows - 1).end;
            let bound = |span: usize| all.start + all.len() * span / spans;
            let state = if spans > 1 { partial(task) } else { Partial::at(own.address(), width) };
            // SAFETY: the caller's promise, and each task has its own state and rows of the result.
            unsafe {
                problem.start(block, state, span == 0);
                few.iter_mut().for_each(|worker| worker.run(block, bound(span)..bound(span + 1), state));
                many.iter().for_each(|worker| worker.run(block, bound(span)..bound(span + 1), state));
                if spans == 1 {
                    problem.finish(block, state);
                }
            }
        }
        Ok(())
    })?;
    share_ranges(if spans > 1 { blocks } else { 0 }, spans * rows * width, &|indices| {
        for index in indices {
            // SAFETY: all spans are done, and each block goes to one thread.
            unsafe {
                let first = partial(index * spans);
                (1..spans)
                    .for_each(|span| merge(first, partial(index * spans + span), block(index).rows, width));
                problem.finish(block(index), first);
            }
        }
        Ok(())
    })
}

impl<'a> Problem<'a> {
    /// `rest` has any mask and sinks.
    fn new(
        settings: &'a Attention,
        [q, k, v]: [&'a Operand<'a>; 3],
        rest: &'a [Operand<'a>],
        packing: Option<(Format, &'a [Operand<'a>])>,
        output: &'a Operand<'a>,
    ) -> Self {
        let ([mask, sinks], sharing) = (settings.extras(rest), q.layout.shape[1] / k.layout.shape[1]);
        let (depth, width) = (q.layout.shape[3], output.layout.shape[3]);
        Self { settings, q, k, v, packing, mask, sinks, output, dtype: q.dtype, sharing, depth, width }
    }

    /// The batch, head and query of a row.
    fn place(&self, block: Block, row: usize) -> [usize; 3] {
        let row = block.first + row;
        [block.batch, block.group * self.sharing + row % self.sharing, row / self.sharing]
    }

    /// The line of a row in an operand that is stored as the result is.
    fn by_position(&self, operand: &Operand<'_>, block: Block, row: usize) -> Grid {
        let [batch, head, query] = self.place(block, row);
        element(operand, [batch, query, head])
    }

    /// The keys that a row sees, by position.
    fn visible(&self, block: Block, row: usize) -> Range<usize> {
        let (queries, keys) = (self.q.layout.shape[2], self.k.layout.shape[2]);
        let own = (self.place(block, row)[2] + keys) as i64 - queries as i64;
        let start = self.settings.before.map_or(0, |before| own - i64::from(before));
        let end = self.settings.after.map_or(keys as i64, |after| own + i64::from(after) + 1);
        start.clamp(0, keys as i64) as usize..end.clamp(0, keys as i64) as usize
    }

    /// The block's keys and values from position `first` on.
    fn keys_and_values(&self, block: Block, first: usize) -> [Grid; 2] {
        [self.k, self.v].map(|operand| element(operand, [block.batch, block.group, first]))
    }

    /// Copies the block's queries to the lines of `to`.
    ///
    /// # Safety
    /// The block must lie within the launch, and `to` must hold its rows in elements of `size` bytes, which the
    /// converter gives.
    unsafe fn copy_queries(&self, block: Block, converter: Converter, to: Grid, size: usize) {
        for row in 0..block.rows {
            // SAFETY: the caller's promise.
            unsafe {
                converter.copy(element(self.q, self.place(block, row)), to.from(row, 0, size), 1, self.depth)
            };
        }
    }

    /// Writes what `mask` adds to the scores of a row from key `first` on.
    ///
    /// # Safety
    /// `mask` must be the launch's, the row one of the block's, and the keys within the launch.
    unsafe fn read_mask(&self, mask: &Operand<'_>, block: Block, row: usize, first: usize, to: &mut [f32]) {
        let line = Grid { across: mask.layout.strides[3], ..element(mask, self.place(block, row)) };
        let (line, each) = (line.from(0, first, mask.dtype.size()), to.iter_mut().enumerate());
        // SAFETY: the mask has an element for each of these keys.
        vectorized(
            #[inline(always)]
            || unsafe {
                match mask.dtype {
                    Dtype::Bool => each.for_each(|(key, to)| {
                        *to = if *line.at::<u8>(0, key) == 0 { f32::NEG_INFINITY } else { 0.0 }
                    }),
                    Dtype::BF16 => each.for_each(|(key, to)| *to = half::from_bf16(*line.at(0, key))),
                    Dtype::F16 => each.for_each(|(key, to)| *to = half::from_f16(*line.at(0, key))),
                    _ => each.for_each(|(key, to)| *to = *line.at::<f32>(0, key)),
                }
            },
        );
    }

    /// Sets the peaks and totals of a block that has seen nothing, or only its sinks.
    ///
    /// # Safety
    /// The block must lie within the launch, and `state` must have its rows and be this thread's alone.
    unsafe fn start(&self, block: Block, state: Partial, with_sinks: bool) {
        // SAFETY: the caller's promise, and there is a sink for each head.
        unsafe {
            // Finite, so that a score of minus infinity gives zero and not NaN.
            *state.peaks.ptr() = [f32::MIN; ROWS];
            *state.totals.ptr() = [0.0f32; ROWS];
            let Some(sinks) = self.sinks.filter(|_| with_sinks) else { return };
            for row in 0..block.rows {
                let score = *Address::of(sinks).ptr::<f32>().add(self.place(block, row)[1]);
                *state.peaks.ptr::<f32>().add(row) = score.max(f32::MIN);
                *state.totals.ptr::<f32>().add(row) = single::exp(score - score.max(f32::MIN));
            }
        }
    }

    /// # Safety
    /// As for [`Problem::start`], and no other thread may write the block's results.
    unsafe fn finish(&self, block: Block, state: Partial) {
        let narrow = Converter::new(Dtype::F32, self.dtype);
        for row in 0..block.rows {
            let sums = state.sums.from(row, 0, 4);
            // SAFETY: the caller's promise.
            unsafe {
                let total = *state.totals.ptr::<f32>().add(row);
                let share = if total == 0.0 { 0.0 } else { total.recip() };
                let line = sums.start.slice_mut::<f32>(0, self.width);
                vectorized(
                    #[inline(always)]
                    || line.iter_mut().for_each(|sum| *sum *= share),
                );
                narrow.copy(sums, self.by_position(self.output, block, row), 1, self.width);
            }
        }
    }
}

/// Adds what `other` has seen to `state`.
///
/// # Safety
/// Both must have that many rows of that width, apart, and be this thread's alone.
unsafe fn merge(state: Partial, other: Partial, rows: usize, width: usize) {
    for row in 0..rows {
        // SAFETY: the caller's promise.
        unsafe {
            let [peak, total, other_peak, other_total] =
                [state.peaks, state.totals, other.peaks, other.totals].map(|line| line.ptr::<f32>().add(row));
            let greatest = (*peak).max(*other_peak);
            let (kept, added) = ((*peak - greatest).exp(), (*other_peak - greatest).exp());
            (*peak, *total) = (greatest, *total * kept + *other_total * added);
            let sums = state.sums.from(row, 0, 4).start.slice_mut::<f32>(0, width).iter_mut();
            sums.zip(other.sums.from(row, 0, 4).start.slice::<f32>(0, width))
                .for_each(|(sum, other)| *sum = *sum * kept + other * added);
        }
    }
}
