//! Grouped GEMM: products with the matrices that indices choose, as in a mixture of experts.
//!
//! The rows are sorted by their matrix, so that each is read once however the indices are ordered. All groups
//! share one parallel loop, and a thread gathers a block's rows for itself.

use std::ops::Range;

use unipool_ir::{Format, Result};
use unipool_runtime::{Launch, Operand};

use super::block::{Blocks, Worker};
use super::matrix::{Matrix, Storage};
use super::rows::{Method, Rows, Source};
use crate::memory::{Address, Grid, Workspace, collect, room_for};
use crate::routines::index;
use crate::threads::share;

/// The rows of all pairs, sorted by their matrix.
pub(super) struct Groups {
    /// For each, its row in the result and its offset in `x`.
    pub places: Vec<usize>,
    pub offsets: Vec<isize>,
    /// Each matrix that is chosen, with its rows.
    pub groups: Vec<(usize, Range<usize>)>,
}

impl Groups {
    /// # Safety
    /// They must be the operands of a gathered product with so many `matrices` on the right.
    pub unsafe fn new(x: &Operand<'_>, [left, right]: [&Operand<'_>; 2], matrices: usize) -> Result<Self> {
        let (each, strides) = (x.layout.shape[1], &x.layout.strides);
        // SAFETY: they are index inputs.
        let (left, right) = unsafe {
            (index::offsets(left, x.layout.shape[0], strides[0])?, index::offsets(right, matrices, 1)?)
        };
        let mut pairs = collect(right.len(), 0..)?;
        pairs.sort_unstable_by_key(|&pair: &usize| (right[pair], pair));
        let count = pairs.len() * each;
        let places = collect(count, pairs.iter().flat_map(|pair| pair * each..(pair + 1) * each))?;
        let offset = |row: &usize| left[row / each] + (row % each) as isize * strides[1];
        let offsets = collect(count, places.iter().map(offset))?;
        let mut end = 0;
        let group = |pairs: &[usize]| {
            end += pairs.len() * each;
            (right[pairs[0]] as usize, end - pairs.len() * each..end)
        };
        let groups =
            collect(pairs.len().min(matrices), pairs.chunk_by(|&a, &b| right[a] == right[b]).map(group))?;
        Ok(Self { places, offsets, groups })
    }
}

/// `rows` in pieces of `step`.
pub(super) fn pieces(step: usize, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    rows.clone().step_by(step).map(move |top| top..rows.end.min(top + step))
}

/// Rows that meet the same matrix, no more than a block has.
struct Panel {
    matrix: Matrix,
    rows: Range<usize>,
    method: Method,
}

/// For the operands of a [`GatherMatmul`](unipool_ir::Routine::GatherMatmul) whose `b` has contiguous columns.
///
/// # Safety
/// As for [`crate::run`].
pub(crate) unsafe fn multiply_gathered(launch: Launch<'_>) -> Result<()> {
    let [x, b, left, right] = launch.inputs else { unreachable!("checked by shape inference") };
    let (strides, size) = (&b.layout.strides, b.dtype.size());
    let matrix = |index: usize| {
        Matrix::plain(Address::of(b).step(index as isize * strides[0], size), strides[2] * size as isize)
    };
    let storage = Storage::new(x.dtype, None, x.layout.shape[2]);
    // SAFETY: these are the launch's operands and matrices.
    unsafe { multiply(&storage, x, [left, right], (b.layout.shape[0], &matrix), &launch.outputs[0]) }
}

/// # Safety
/// As for [`crate::run`].
pub(crate) unsafe fn multiply_gathered_quantized(format: Format, launch: Launch<'_>) -> Result<()> {
    let [x, left, right, parts @ ..] = launch.inputs else { unreachable!("checked by shape inference") };
    let (stack, shape) = (Matrix::of(parts), &parts[0].layout.shape);
    let apart = parts[0].layout.lines_apart().unwrap_or(0);
    let matrix = |index: usize| stack.lines(index * apart, 1);
    let storage = Storage::new(x.dtype, Some(format), x.layout.shape[2]);
    // SAFETY: these are the launch's operands and matrices.
    unsafe { multiply(&storage, x, [left, right], (shape[0], &matrix), &launch.outputs[0]) }
}

/// # Safety
/// They must be the operands of a gathered product, and `matrix` give each of its `matrices`.
unsafe fn multiply(
    storage: &Storage,
    x: &Operand<'_>,
    [left, right]: [&Operand<'_>; 2],
    (matrices, matrix): (usize, &dyn Fn(usize) -> Matrix),
    output: &Operand<'_>,
) -> Result<()> {
    let width = output.layout.shape[output.layout.shape.len() - 1];
    // SAFETY: the caller's promise.
    let Groups { places, offsets, groups } = unsafe { Groups::new(x, [left, right], matrices)? };
    let (mut panels, mut cycles) = (room_for(groups.len() + places.len() / 16)?, 0usize);
    for (index, rows) in groups {
        let (matrix, method) = (matrix(index), Method::of(storage, rows.len()));
        cycles = cycles.saturating_add(Blocks::cycles(storage, rows.len(), width));
        panels.extend(pieces(Blocks::rows(storage, rows.len()), rows).map(|rows| Panel {
            matrix,
            rows,
            method,
        }));
    }
    let (mut method, mut height, mut bytes) = (Method::Gemv, 1, 0);
    for panel in &panels {
        method = method.max(panel.method);
        height = height.max(panel.rows.len());
        bytes = bytes.max(Rows::bytes(storage, panel.method, panel.rows.len()));
    }
    let blocks = Blocks::sharing(storage, method, height, panels.len() * width, cycles);

    let x = Grid { start: Address::of(x), down: 0, across: x.layout.strides[2] };
    let (out, across) = (Grid::rows(Address::of(output), width), width.div_ceil(blocks.width));
    share(panels.len() * across, cycles, &|tasks| {
        let (worker, mut memory) = (Worker::new(storage, &blocks)?, Workspace::new(bytes)?);
        let mut held = None;
        for task in tasks {
            let (panel, left) = (&panels[task / across], task % across * blocks.width);
            let rows = Rows { start: memory.address(), height: panel.rows.len(), method: panel.method };
            let (lines, count) = (panel.matrix.lines(left, 1), blocks.width.min(width - left));
            // SAFETY: the indices were checked, the memory holds any panel, and no other task writes this block.
            unsafe {
                if held.replace(task / across) != Some(task / across) {
                    lines.prefetch();
                    let source = Source { x, gathered: Some(&offsets[panel.rows.clone()]) };
                    rows.fill(storage, source, 0..rows.height)?;
                }
                let mut sums = worker.multiply(rows, lines, count);
                for run in places[panel.rows.clone()].chunk_by(|a, b| a + 1 == *b) {
                    storage.narrow.copy(sums, out.from(run[0], left, storage.dtype.size()), run.len(), count);
                    sums = sums.from(run.len(), 0, 4);
                }
            }
        }
        Ok(())
    })
}
