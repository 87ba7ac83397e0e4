//! The backward pass of flash attention. A block of rows passes over its keys twice: first for the weights, which it
//! keeps, and then for the four products that give the cotangents. So it computes nothing twice.
//!
//! A task sums the cotangents of one group's keys and values over its blocks. If there are few groups, each is
//! dealt out to several tasks, by size alone, whose sums are added in order.

use unipool_ir::{Attention, Dtype, ReduceOp, Result};
use unipool_runtime::{Launch, Operand, Scratch};

use super::many::{self, KEYS};
use super::{Block, Partial, Problem, ROWS, element};
use crate::loops;
use crate::math::single;
use crate::memory::{Address, Converter, Grid, Workspace, copy_grid};
use crate::simd::{Floats, NATIVE, Vector, amx, multiversion};
use crate::threads::{share, share_ranges};

/// The tasks that few groups are dealt out to. Each has sums for all keys.
const TASKS: usize = 16;
/// The most lines of those sums for each row of queries, which keeps their memory in proportion.
const SUMS_A_ROW: usize = 4;

/// # Safety
/// As for [`crate::run`].
pub(crate) unsafe fn gradient(settings: &Attention, launch: Launch<'_>, scratch: &dyn Scratch) -> Result<()> {
    let ([q, k, v, result, cotangent, rest @ ..], outputs) = (launch.inputs, launch.outputs) else {
        unreachable!("shape inference wants five inputs")
    };
    let problem = Problem::new(settings, [q, k, v], rest, None, result);
    let &Problem { sharing, depth, width, .. } = &problem;
    let ([batches, groups, keys], queries) = ([0, 1, 2].map(|axis| k.layout.shape[axis]), q.layout.shape[2]);
    let (lines, blocks) = (batches * groups, (sharing * queries).div_ceil(ROWS));
    let hands = (TASKS / lines).min(blocks / 2).min(SUMS_A_ROW * sharing * queries / keys.max(1)).max(1);
    let bytes = Sums::bytes(&problem);
    let stored = if hands > 1 { Address::lent(scratch, lines * hands, bytes)? } else { Address::NULL };
    let sums_of = |task: usize| Sums::at(stored.step(task as isize, bytes), &problem);
    let all_rows = lines * sharing * queries;
    let sink_terms = if settings.sinks { Address::lent(scratch, all_rows, 4)? } else { Address::NULL };
    let cycles = all_rows.saturating_mul(keys * (3 * depth + 2 * width)) / 32;
    share(lines * hands, cycles, &|tasks| {
        let worker = Worker::new(&problem, cotangent, &outputs[0], sink_terms)?;
        let mut own = (hands == 1).then(|| Workspace::new(bytes)).transpose()?;
        for task in tasks {
            let sums = own.as_mut().map_or_else(|| sums_of(task), |own| Sums::at(own.address(), &problem));
            let (batch, group) = (task / hands / groups, task / hands % groups);
            // SAFETY: the caller's promise, and each task has its own sums and rows.
            unsafe {
                sums.0[0].start.ptr::<u8>().write_bytes(0, bytes);
                for first in (task % hands..blocks).step_by(hands).map(|block| block * ROWS) {
                    worker
                        .run(Block { batch, group, first, rows: ROWS.min(sharing * queries - first) }, sums);
                }
                if hands == 1 {
                    sums.write(&outputs[1..], batch, group, 0..keys);
                }
            }
        }
        Ok(())
    })?;
    let (add, bands) = (loops::accumulate(ReduceOp::Sum, Dtype::F32), keys.div_ceil(KEYS));
    share_ranges(if hands > 1 { lines * bands } else { 0 }, hands * KEYS * (depth + width) / 4, &|tasks| {
        for (line, first) in tasks.map(|task| (task / bands, task % bands * KEYS)) {
            let (total, count) = (sums_of(line * hands), KEYS.min(keys - first));
            // SAFETY: all hands are done, and each band of keys goes to one thread.
            unsafe {
                for other in (1..hands).map(|hand| sums_of(line * hands + hand)) {
                    for (to, from) in total.0.into_iter().zip(other.0) {
                        add(
                            to.from(first, 0, 4).start,
                            from.from(first, 0, 4).start,
                            count,
                            to.down as usize,
                        );
                    }
                }
                total.write(&outputs[1..], line / groups, line % groups, first..first + count);
            }
        }
        Ok(())
    })?;
    if let Some(sinks) = outputs.get(3) {
        let heads = groups * sharing;
        // SAFETY: every row has written its term, and the output has an element for each head.
        let (terms, totals) =
            unsafe { (sink_terms.slice(0, all_rows), Address::of(sinks).slice_mut(0, heads)) };
        for (head, total) in totals.iter_mut().enumerate() {
            *total =
                terms[head..].iter().step_by(heads).map(|&term: &f32| f64::from(term)).sum::<f64>() as f32;
        }
    }
    Ok(())
}

/// The cotangents of a group's keys and of its values, in `f32`, with the padding of whole matrix tiles.
#[derive(Clone, Copy)]
struct Sums([Grid; 2]);

impl Sums {
    fn dimensions(problem: &Problem<'_>) -> (usize, [usize; 2]) {
        (
            problem.k.layout.shape[2] + amx::BAND,
            [problem.depth, problem.width].map(|n| n.next_multiple_of(16)),
        )
    }

    fn bytes(problem: &Problem<'_>) -> usize {
        let (lines, [depth, width]) = Self::dimensions(problem);
        4 * lines * (depth + width)
    }

    fn at(start: Address, problem: &Problem<'_>) -> Self {
        let (lines, [depth, width]) = Self::dimensions(problem);
        Self([Grid::rows(start, depth), Grid::rows(start.step(lines as isize, 4 * depth), width)])
    }

    /// # Safety
    /// `outputs` must start with those for the keys and values, and these of their keys be this thread's alone.
    unsafe fn write(self, outputs: &[Operand<'_>], batch: usize, group: usize, keys: std::ops::Range<usize>) {
        for (sums, output) in self.0.into_iter().zip(outputs) {
            let to = Grid { down: output.layout.strides[1], ..element(output, [batch, keys.start, group]) };
            let (narrow, features) = (Converter::new(Dtype::F32, output.dtype), output.layout.shape[3]);
            // SAFETY: the caller's promise.
            unsafe { narrow.copy(sums.from(keys.start, 0, 4), to, keys.len(), features) };
        }
    }
}

struct Worker<'a> {
    problem: &'a Problem<'a>,
    cotangent: &'a Operand<'a>,
    /// For the cotangent of the queries.
    output: &'a Operand<'a>,
    /// What each row adds to the cotangent of its sink, by batch, query and head.
    sink_terms: Address,
    /// Its scores are the cotangents of a tile's, and its sums those of the queries.
    forward: many::Worker<'a>,
    /// The block's cotangents, with a column for each row.
    cotangents: Grid,
    /// Its queries and its cotangents, with a line for each row.
    lines: [Address; 2],
    /// Its peaks and totals.
    state: Partial,
    /// For each tile of keys, its weights, and then a line of the peaks that they are relative to.
    weights: Grid,
    _memory: Workspace,
}

impl<'a> Worker<'a> {
    fn new(
        problem: &'a Problem<'a>,
        cotangent: &'a Operand<'a>,
        output: &'a Operand<'a>,
        sink_terms: Address,
    ) -> Result<Self> {
        let features = problem.depth.max(problem.width).next_multiple_of(32);
        let tiles = problem.k.layout.shape[2].div_ceil(KEYS);
        let mut memory = Workspace::new(4 * ROWS * (3 * features + 2 + tiles * (KEYS + 1)))?;
        let all = Grid::rows(memory.address(), ROWS);
        let [cotangents, first, second, state, weights] =
            [0, features, 2 * features, 3 * features, 3 * features + 2].map(|line| all.from(line, 0, 4));
        Ok(Self {
            problem,
            cotangent,
            output,
            sink_terms,
            forward: many::Worker::new(problem)?,
            cotangents,
            lines: [first.start, second.start],
            state: Partial::at(state.start, 0),
            weights,
            _memory: memory,
        })
    }

    /// Writes the cotangents of the block's queries, and adds its share to `sums`.
    ///
    /// # Safety
    /// The block must lie within the launch, and it and `sums` be this thread's alone.
    unsafe fn run(&self, block: Block, sums: Sums) {
        let (Self { problem, forward, state, .. }, rows) = (self, block.rows);
        let (depth, width, lanes) = (problem.depth, problem.width, rows.next_multiple_of(16));
        let keys = problem.visible(block, 0).start..problem.visible(block, rows - 1).end;
        let tiles = keys.clone().step_by(KEYS).enumerate().map(|(tile, first)| {
            (first, KEYS.min(keys.end - first), self.weights.from(tile * (KEYS + 1), 0, 4))
        });
        let query = |row| element(problem.q, problem.place(block, row));
        let cotangent = |row| problem.by_position(self.cotangent, block, row);
        let pull = multiversion!(V => |tile: &Tile<'_>| pull::<V>(tile));
        // SAFETY: the caller's promise; the buffers hold the rows of a block, and the weights of all keys.
        unsafe {
            problem.start(block, *state, true);
            forward.as_columns(query, rows, depth, forward.queries);
            for (first, count, weights) in tiles.clone() {
                forward.weigh(block, first..first + count, weights, *state, 0);
                *weights.at::<f32>(KEYS, 0).cast::<[f32; ROWS]>() = *state.peaks.ptr();
            }
            let totals = self.totals(block);
            forward.as_columns(cotangent, rows, width, self.cotangents);
            forward.as_lines(query, rows, depth, self.lines[0]);
            forward.as_lines(cotangent, rows, width, self.lines[1]);
            forward.clear_sums(depth);
            for (first, count, weights) in tiles {
                let ([k, v], scores) = (problem.keys_and_values(block, first), forward.scores);
                forward.score(v, self.cotangents, scores, [count, lanes, width]);
                pull(&Tile {
                    weights,
                    scores,
                    count,
                    lanes,
                    scale: problem.settings.scale.get(),
                    totals: &totals,
                });
                forward.scatter(weights, self.lines[1], sums.0[1].from(first, 0, 4), [count, rows, width]);
                forward.scatter(scores, self.lines[0], sums.0[0].from(first, 0, 4), [count, rows, depth]);
                forward.gather(k, [count, lanes, depth]);
            }
            let (lines, narrow) =
                (Grid::rows(self.lines[0], depth), Converter::new(Dtype::F32, problem.dtype));
            copy_grid(forward.sums.transposed(), lines, rows, depth, 4);
            for row in 0..rows {
                narrow.copy(lines.from(row, 0, 4), problem.by_position(self.output, block, row), 1, depth);
            }
        }
    }

    /// Also gives the sinks their terms.
    ///
    /// # Safety
    /// As for [`Worker::run`], once the block has seen all its keys. It overwrites the lines.
    unsafe fn totals(&self, block: Block) -> Totals {
        let (problem, width) = (self.problem, self.problem.width);
        let widen = Converter::new(problem.dtype, Dtype::F32);
        let dot = multiversion!(V => |a: Address, b: Address, count: usize, to: &mut f32| *to = dot::<V>(a, b, count));
        // SAFETY: the caller's promise, and there is a sink for each head.
        unsafe {
            let mut totals =
                Totals { peaks: *self.state.peaks.ptr(), shares: [0.0; ROWS], means: [0.0; ROWS] };
            for row in 0..block.rows {
                for (operand, to) in [problem.output, self.cotangent].into_iter().zip(self.lines) {
                    widen.copy(problem.by_position(operand, block, row), Grid::rows(to, width), 1, width);
                }
                dot(self.lines[0], self.lines[1], width, &mut totals.means[row]);
                let total = *self.state.totals.ptr::<f32>().add(row);
                totals.shares[row] = if total == 0.0 { 0.0 } else { total.recip() };
                if let Some(sinks) = problem.sinks {
                    let ([batch, head, query], shape) = (problem.place(block, row), &problem.q.layout.shape);
                    let weight = single::exp(*Address::of(sinks).ptr::<f32>().add(head) - totals.peaks[row]);
                    *self.sink_terms.ptr::<f32>().add((batch * shape[2] + query) * shape[1] + head) =
                        -weight * totals.shares[row] * totals.means[row];
                }
            }
            totals
        }
    }
}

/// What is known of each row once it has seen all keys.
struct Totals {
    peaks: [f32; ROWS],
    /// One over the sum of its weights.
    shares: [f32; ROWS],
    /// The weighted mean of its weights' cotangents, which is its result times its cotangent.
    means: [f32; ROWS],
}

/// `count` keys, each a line of [`ROWS`] with `lanes` in use.
struct Tile<'a> {
    weights: Grid,
    /// The cotangents of the weights.
    scores: Grid,
    count: usize,
    lanes: usize,
    scale: f32,
    totals: &'a Totals,
}

/// Makes the weights those of the whole softmax, and their cotangents those of the products.
///
/// # Safety
/// The processor must have the level of `V`, and the tile's grids must be in bounds.
#[inline(always)]
unsafe fn pull<V: Floats>(&Tile { weights, scores, count, lanes, scale, totals }: &Tile<'_>) {
    for lane in (0..lanes).step_by(V::LANES) {
        // SAFETY: the caller's promise.
        unsafe {
            let peak = V::load::<NATIVE>(Address::new(&totals.peaks), lane);
            let shrink = V::load::<NATIVE>(weights.start, KEYS * ROWS + lane).sub(peak).softmax_weight();
            let factor = shrink.mul(V::load::<NATIVE>(Address::new(&totals.shares), lane));
            let (mean, scale) = (V::load::<NATIVE>(Address::new(&totals.means), lane), V::splat(scale));
            for at in (0..count).map(|key| key * ROWS + lane) {
                let weight = V::load::<NATIVE>(weights.start, at).mul(factor);
                // x86 is slow on products that underflow.
                let weight = weight.if_below(V::splat(1e-30), V::zero(), weight);
                weight.store(weights.start, at);
                V::load::<NATIVE>(scores.start, at).sub(mean).mul(scale).mul(weight).store(scores.start, at);
            }
        }
    }
}

/// # Safety
/// The processor must have the level of `V`, and both must hold `count` of `f32`.
#[inline(always)]
unsafe fn dot<V: Vector<Lane = f32>>(a: Address, b: Address, count: usize) -> f32 {
    // SAFETY: the caller's promise.
    unsafe {
        let mut sum = V::zero();
        for at in (0..count).step_by(V::LANES) {
            let part = V::LANES.min(count - at);
            sum = V::load_part::<NATIVE>(a, at, part).mul_add(V::load_part::<NATIVE>(b, at, part), sum);
        }
        V::sum_each([sum; 4])[0]
    }
}
