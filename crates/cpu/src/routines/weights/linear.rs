//! [`Linear`] kernels: the prologue, then all matrices and epilogues in one parallel loop.
//!
//! A task is a block of one branch's points. A thread collects the taps of neighbouring blocks, and interprets
//! the epilogue over them while they are in its cache.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use unipool_ir::{Branch, Dtype, Layout, Linear, Operands, Result};
use unipool_runtime::{Launch, Operand, Scratch};

use super::block::{Blocks, WIDEST, Worker};
use super::matrix::{Matrix, Storage};
use super::rows::{Rows, Source};
use super::{MOST_TERMS, beats_packing};
use crate::fused::{Compiled, Machine, Starts, Tile};
use crate::memo::memoized;
use crate::memory::{Address, Axes, Grid, Temporary, Workspace};
use crate::threads::{Tasks, share};

/// Up to this many rows no product is worth packing, whatever its size.
const FEW_ROWS: usize = 12;
/// The points that an epilogue is interpreted on at a time.
const TILE_AREA: usize = 1024;

fn points(branch: &Branch) -> usize {
    branch.epilogue.shape[1] * branch.epilogue.shape[2]
}

/// The lines that all taps read.
fn width(linear: &Linear) -> usize {
    linear.branches.iter().map(|branch| branch.taps.len() * points(branch)).sum()
}

pub(crate) fn supports(linear: &Linear) -> bool {
    let Linear { rows, depth, dtype, format, .. } = *linear;
    let is_few = rows <= FEW_ROWS && depth <= MOST_TERMS;
    matches!(dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16)
        && (rows > 0 && depth > 0 && linear.branches.iter().all(|branch| points(branch) > 0))
        && (format.is_some() || is_few || beats_packing(dtype, [rows, width(linear), depth]))
}

/// # Safety
/// As for [`crate::run`].
pub(crate) unsafe fn run(linear: &Linear, launch: Launch<'_>, scratch: &dyn Scratch) -> Result<()> {
    let prepare = || Prepared::new(linear, launch);
    // SAFETY: it was prepared for the same kernel and strides.
    memoized(launch.memo, prepare, |prepared| unsafe { prepared.run(linear, launch, scratch) })
}

/// All of a launch but its addresses.
struct Prepared {
    storage: Storage,
    blocks: Blocks,
    prologue: Option<(Arc<Compiled>, Operands)>,
    /// The parts of all matrices, among the inputs.
    parts: Range<usize>,
    epilogues: Vec<Epilogue>,
    /// The most points of a row whose taps a thread collects.
    tile_width: usize,
    /// The rows that an epilogue takes at a time.
    tile_height: usize,
}

struct Epilogue {
    code: Arc<Compiled>,
    operands: Operands,
    /// For each tap, its lines from the first on.
    lines: SmallVec<[Axes; 2]>,
    /// The points of a block.
    step: usize,
    /// Its tasks, among those for one block of rows.
    tasks: Range<usize>,
}

/// Points of one branch whose taps have been collected.
struct Pending {
    branch: usize,
    rows: Range<usize>,
    points: Range<usize>,
}

fn strides<'a>(operands: &'a [Operand<'_>]) -> impl Iterator<Item = &'a [isize]> + Clone {
    operands.iter().map(|operand| &operand.layout.strides[..])
}

impl Prepared {
    fn new(linear: &Linear, Launch { inputs, outputs, .. }: Launch<'_>) -> Self {
        let storage = Storage::new(linear.dtype, linear.format, linear.depth);
        let blocks = Blocks::new(&storage, linear.rows, width(linear));
        let prologue = linear.prologue.as_ref().map(|fused| {
            let (own, x) = (linear.prologue_operands(), Layout::contiguous(&fused.shape));
            let all = strides(&inputs[own.inputs.clone()]).chain([&x.strides[..]]);
            (Compiled::new(fused, all.chain(strides(&outputs[own.outputs.clone()]))), own)
        });
        let tile_width = blocks.width.max(WIDEST);
        let tile_height = (TILE_AREA / tile_width).clamp(1, blocks.height);
        let mut end = 0;
        let epilogue = |(branch, operands): (&Branch, Operands)| {
            let (outer, inner) = (branch.epilogue.shape[1], branch.epilogue.shape[2]);
            let collected = [tile_width as isize, inner as isize, 1];
            let all = (branch.taps.iter().map(|_| &collected[..]))
                .chain(strides(&inputs[operands.inputs.clone()]))
                .chain(strides(&outputs[operands.outputs.clone()]));
            let code = Compiled::with_tiles(&branch.epilogue, all, Some([tile_height, tile_width]));
            let walk =
                |steps: [usize; 2]| Axes::new([(outer, steps[0] as isize), (inner, steps[1] as isize)]);
            let step = Blocks::whole_bands(blocks.method, blocks.width / branch.taps.len());
            let tasks = end..end + points(branch).div_ceil(step);
            end = tasks.end;
            Epilogue {
                code,
                operands,
                lines: branch.taps.iter().map(|tap| walk(tap.steps)).collect(),
                step,
                tasks,
            }
        };
        let epilogues = linear.operands().map(epilogue).collect();
        let parts = linear.matrix(0).start..linear.matrix(linear.matrices).start;
        Self { storage, blocks, prologue, parts, epilogues, tile_width, tile_height }
    }

    /// # Safety
    /// As for [`crate::run`], with the kernel and strides that it was prepared for.
    unsafe fn run(&self, linear: &Linear, launch: Launch<'_>, scratch: &dyn Scratch) -> Result<()> {
        let (Self { storage, blocks, .. }, Launch { inputs, outputs, .. }) = (self, launch);
        let memory = Temporary::new(Rows::bytes(storage, blocks.method, linear.rows), scratch)?;
        let rows = Rows { start: memory.start, height: linear.rows, method: blocks.method };
        // SAFETY: `x` is contiguous, and that memory holds all its rows.
        let fill =
            |x: Address| unsafe { rows.fill_on_all_cores(storage, Source::all(Grid::rows(x, linear.depth))) };
        if let (Some((prologue, own)), Some(fused)) = (&self.prologue, &linear.prologue) {
            let x = Temporary::new(linear.rows * linear.depth * linear.dtype.size(), scratch)?;
            let mut starts: Starts = inputs[own.inputs.clone()].iter().map(Address::of).collect();
            starts.push(x.start);
            starts.extend(outputs[own.outputs.clone()].iter().map(Address::of));
            // SAFETY: these are the operands that it was compiled for.
            unsafe { prologue.run(&mut starts, &fused.constants, scratch)? };
            fill(x.start)?;
        } else {
            fill(Address::of(&inputs[0]))?;
        }
        let starts = |(branch, Epilogue { operands, .. }): (&Branch, &Epilogue)| {
            let own = inputs[operands.inputs.clone()].iter().chain(&outputs[operands.outputs.clone()]);
            branch.taps.iter().map(|_| Address::NULL).chain(own.map(Address::of)).collect()
        };
        let job = Job {
            linear,
            prepared: self,
            rows,
            matrices: inputs[self.parts.clone()].chunks(linear.parts()).map(Matrix::of).collect(),
            starts: linear.branches.iter().zip(&self.epilogues).map(starts).collect(),
        };
        // SAFETY: the rows are filled, and the rest is the launch's.
        share(linear.rows.div_ceil(blocks.height) * self.across(), blocks.cycles, &|tasks| unsafe {
            job.work(tasks)
        })
    }

    /// The tasks for one block of rows.
    fn across(&self) -> usize {
        self.epilogues[self.epilogues.len() - 1].tasks.end
    }
}

/// What the threads of a launch share.
struct Job<'a> {
    linear: &'a Linear,
    prepared: &'a Prepared,
    rows: Rows,
    matrices: SmallVec<[Matrix; 4]>,
    /// For each epilogue, with room for its taps.
    starts: SmallVec<[Starts; Linear::MAX_BRANCHES]>,
}

impl Job<'_> {
    /// One thread's part.
    ///
    /// # Safety
    /// The rows must be filled, the addresses those of the launch, and each task drawn only once.
    unsafe fn work(&self, tasks: &mut Tasks<'_>) -> Result<()> {
        let &Prepared { ref storage, ref blocks, ref epilogues, tile_width, .. } = self.prepared;
        let (size, across) = (storage.dtype.size(), self.prepared.across());
        let worker = Worker::new(storage, blocks)?;
        let tap_bytes = blocks.height * tile_width * size;
        let mut memory = Workspace::new(Linear::MAX_TAPS * tap_bytes)?;
        let taps =
            std::array::from_fn(|tap| Grid::rows(memory.address().step(tap as isize, tap_bytes), tile_width));
        let (mut machine, mut pending) = (None, None::<Pending>);
        for task in tasks {
            let (top, task) = (task / across * blocks.height, task % across);
            let index = epilogues.partition_point(|epilogue| epilogue.tasks.end <= task);
            let (branch, epilogue) = (&self.linear.branches[index], &epilogues[index]);
            let first = (task - epilogue.tasks.start) * epilogue.step;
            let block = first..points(branch).min(first + epilogue.step);
            let rows = self.rows.part(storage, top, blocks.height);

            let continues =
                |tile: &Pending| (tile.branch, tile.rows.start, tile.points.end) == (index, top, first);
            let is_cold = !pending.as_ref().is_some_and(continues);
            for (number, (tap, lines)) in branch.taps.iter().zip(&epilogue.lines).enumerate() {
                // A stream of prefetches runs ahead in each matrix, but not between two places in one.
                if is_cold || number > 0 && tap.matrix == branch.taps[0].matrix {
                    self.matrices[tap.matrix].lines(tap.first + lines.locate(first) as usize, 1).prefetch();
                }
            }
            if let Some(tile) = pending.take_if(|tile| is_cold || block.end - tile.points.start > tile_width)
            {
                // SAFETY: this thread has collected its taps.
                unsafe { self.finish(&mut machine, &tile, taps)? };
            }
            let fresh = Pending { branch: index, rows: top..top + rows.height, points: block.clone() };
            let tile = pending.get_or_insert(fresh);
            tile.points.end = block.end;
            for ((tap, lines), collected) in branch.taps.iter().zip(&epilogue.lines).zip(taps) {
                for run in lines.runs(block.clone()) {
                    let matrix =
                        self.matrices[tap.matrix].lines(tap.first + run.offset as usize, lines.stride);
                    let to = collected.from(0, first + run.skipped - tile.points.start, size);
                    // SAFETY: a tap's lines are within its matrix, and the tile has room for this block.
                    unsafe {
                        storage.narrow.copy(
                            worker.multiply(rows, matrix, run.length),
                            to,
                            rows.height,
                            run.length,
                        )
                    };
                }
            }
        }
        // SAFETY: this thread has collected its taps.
        pending.map_or(Ok(()), |tile| unsafe { self.finish(&mut machine, &tile, taps) })
    }

    /// Runs the epilogue of `tile`, on the machine of the last if that had the same branch.
    ///
    /// # Safety
    /// `taps` must hold its products, and no other thread have any of its points.
    unsafe fn finish<'a>(
        &'a self,
        machine: &mut Option<(usize, Machine<'a>)>,
        tile: &Pending,
        taps: [Grid; Linear::MAX_TAPS],
    ) -> Result<()> {
        let (epilogue, height) = (&self.prepared.epilogues[tile.branch], self.prepared.tile_height);
        machine.take_if(|(branch, _)| *branch != tile.branch);
        let (_, machine) = match machine {
            Some(known) => known,
            none => {
                let constants = &self.linear.branches[tile.branch].epilogue.constants;
                none.insert((tile.branch, epilogue.code.machine(&self.starts[tile.branch], constants)?))
            }
        };
        for (input, tap) in taps.into_iter().enumerate().take(epilogue.lines.len()) {
            // Where the first point would lie if the buffer held them all.
            let before = tile.rows.start as isize * tap.down + tile.points.start as isize;
            machine.move_input(input, tap.start.step(-before, self.linear.dtype.size()));
        }
        for top in tile.rows.clone().step_by(height) {
            let lines = top..tile.rows.end.min(top + height);
            // SAFETY: the caller's promise, and the code was compiled for tiles of this size.
            unsafe { machine.run_body(&Tile { lines, columns: tile.points.clone() }) };
        }
        Ok(())
    }
}
