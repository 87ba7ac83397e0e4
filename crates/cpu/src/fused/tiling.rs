//! Chooses which axes are lines and which columns, and the size of a tile.
//!
//! The choice depends on the launch alone, never on the number of threads.

use std::cmp::Reverse;
use std::ops::Range;

use smallvec::{SmallVec, smallvec};
use unipool_ir::{Expr, Strides};

use super::{Problem, Source};
use crate::memory::Axes;

pub(super) type AxisList = SmallVec<[usize; 8]>;

/// Fewer evenly spaced elements than this cost less to copy than to find.
pub(super) const SHORT_RUN: usize = 32;

/// How tiles relate to the rows of a reduction.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Method {
    /// Each tile stands alone: there is no reduction, or its lines are whole rows.
    Whole,
    /// A row is one long line.
    Across,
    /// A row is a column.
    Down,
}

/// The lines or the columns, and how tiles cut them.
pub(super) struct Cut {
    /// The axes that they run through, outermost first.
    pub axes: AxisList,
    pub total: usize,
    /// How many a tile takes.
    pub step: usize,
    /// Whether its pieces come in turn from its two halves.
    pub alternates: bool,
}

impl Cut {
    fn new(axes: AxisList, shape: &[usize], step: usize) -> Self {
        let total = size(&axes, shape);
        Self { axes, total, step: step.min(total).max(1), alternates: false }
    }

    pub fn count(&self) -> usize {
        if !self.alternates {
            return self.total.div_ceil(self.step);
        }
        self.total.div_ceil(2).div_ceil(self.step) + (self.total / 2).div_ceil(self.step)
    }

    pub fn piece(&self, index: usize) -> Range<usize> {
        let half = self.total.div_ceil(2);
        let (part, index) = match (self.alternates, index % 2) {
            (false, _) => (0..self.total, index),
            (true, 0) => (0..half, index / 2),
            (true, _) => (half..self.total, index / 2),
        };
        part.start + index * self.step..part.end.min(part.start + (index + 1) * self.step)
    }
}

pub(super) struct Tiling {
    pub method: Method,
    pub lines: Cut,
    pub columns: Cut,
}

fn size(axes: &[usize], shape: &[usize]) -> usize {
    axes.iter().map(|&axis| shape[axis]).product()
}

/// How `source` moves along some axes.
pub(super) fn walk(source: &Source, axes: &[usize], shape: &[usize]) -> Axes {
    Axes::new(axes.iter().map(|&axis| (shape[axis], source.strides[axis])))
}

impl Tiling {
    /// The most tiles that add to one running total.
    pub const SPAN: usize = 64;

    pub fn new(problem: &Problem<'_>) -> Self {
        let Problem { fused, shape, .. } = *problem;
        let mut axes: AxisList = (0..shape.len()).filter(|&axis| shape[axis] != 1).collect();
        // Memory is walked in the order of the largest operand.
        let reach = |source: &&Source| {
            axes.iter().filter(|&&axis| source.strides[axis] != 0).map(|&axis| shape[axis]).product::<usize>()
        };
        let read = if problem.partials.is_empty() { problem.inputs } else { problem.partials };
        if axes.len() > 1
            && let Some(lead) = read.iter().rev().chain(problem.outputs).max_by_key(reach)
        {
            axes.sort_by_key(|&axis| Reverse(lead.strides[axis].unsigned_abs().wrapping_sub(1)));
        }
        let (area, long_area) = tile_areas(problem);
        if fused.reduced.is_empty() {
            let mut tiling = Self::for_map(problem, axes, area, long_area);
            // Threefry gives two words at once, which are half of the array apart.
            let cut = if tiling.lines.total == 1 { &mut tiling.columns } else { &mut tiling.lines };
            let draws = fused.program.instructions.iter().any(|step| matches!(step.expr, Expr::Random(_)));
            cut.alternates = draws && cut.count() > 1;
            return tiling;
        }
        let ends_kept = axes.last().is_some_and(|&axis| !fused.reduced.contains(axis));
        let (along, kept): (AxisList, AxisList) =
            axes.iter().copied().partition(|&a| fused.reduced.contains(a));
        let length = size(&along, shape);
        let revisits = length > 0 && fused.program.revisits_rows();
        let (method, lines, columns, width) = if ends_kept && !revisits {
            let run = size(&kept[joint_run(problem, &kept)..], shape);
            // Short rows, as in pooling, fill a tile only with several runs.
            let runs = area / (run * length).max(1);
            let width = if runs >= 4 { run * runs } else { run };
            (Method::Down, along, kept, width.min(area))
        } else if revisits || (1..=2 * area).contains(&length) {
            (Method::Whole, kept, along, length)
        } else {
            (Method::Across, kept, along, long_area)
        };
        let columns = Cut::new(columns, shape, width);
        Self { method, lines: Cut::new(lines, shape, area / columns.step), columns }
    }

    /// For a map whose lines are its first axis.
    pub fn by_rows(shape: &[usize], [height, width]: [usize; 2]) -> Self {
        let lines = Cut::new(smallvec![0], shape, height);
        Self { method: Method::Whole, lines, columns: Cut::new((1..shape.len()).collect(), shape, width) }
    }

    fn for_map(problem: &Problem<'_>, mut lines: AxisList, mut area: usize, long_area: usize) -> Self {
        let (shape, walked) = (problem.shape, lines.clone());
        let mut columns: AxisList = lines.drain(joint_run(problem, &lines)..).collect();
        let mut width = if lines.is_empty() { long_area } else { area };
        // An input that is contiguous along another axis is read in tiles that are tall along that one.
        let turned = problem.inputs.iter().find_map(|input| {
            let leaps = columns.last().is_some_and(|&axis| input.strides[axis].unsigned_abs() > 1);
            lines.iter().position(|&axis| leaps && input.strides[axis] == 1)
        });
        if let Some(place) = turned {
            lines[place..].rotate_left(1);
            area = 8192;
            width = area / lines.last().map_or(1, |&axis| shape[axis].min(64));
        }
        // With many short axes, each side of a tile takes several: the columns those that are innermost for the
        // lead, and the lines those that are for the operand that has another order.
        let is_shuffled = |source: &&Source| {
            lines.iter().chain(&columns).all(|&axis| source.strides[axis] != 0)
                && walk(source, &lines, shape).run < SHORT_RUN.min(size(&lines, shape))
        };
        if size(&columns, shape) < SHORT_RUN
            && let Some(shuffled) = problem.inputs.iter().chain(problem.outputs).find(is_shuffled)
        {
            lines = walked[..lines.len()].into();
            while let Some(&axis) = lines.last()
                && size(&columns, shape) < 2 * SHORT_RUN
                && size(&columns, shape) * shape[axis] <= 8 * SHORT_RUN
            {
                lines.pop();
                columns.insert(0, axis);
            }
            lines.sort_by_key(|&axis| Reverse(shuffled.strides[axis].unsigned_abs()));
        }
        let columns = Cut::new(columns, shape, width);
        Self { method: Method::Whole, lines: Cut::new(lines, shape, area / columns.step), columns }
    }

    /// The cut that goes from row to row and the one that goes along a row.
    pub fn kept_and_along(&self) -> (&Cut, &Cut) {
        if self.method == Method::Down { (&self.columns, &self.lines) } else { (&self.lines, &self.columns) }
    }

    /// The layout of the partial totals, whose spans take the place of `axis`.
    pub fn partial_strides(&self, shape: &[usize], axis: usize, spans: usize) -> Strides {
        let mut strides: Strides = smallvec![0; shape.len()];
        let mut step = if self.method == Method::Down { 1 } else { spans };
        for &kept in self.kept_and_along().0.axes.iter().rev() {
            strides[kept] = step as isize;
            step *= shape[kept];
        }
        strides[axis] = if self.method == Method::Down { step as isize } else { 1 };
        strides
    }
}

/// Where the last axes begin that every operand crosses evenly.
fn joint_run(problem: &Problem<'_>, axes: &[usize]) -> usize {
    let merges = |outer: usize, inner: usize| {
        let mut sources = problem.inputs.iter().chain(problem.outputs).chain(problem.counters);
        let length = problem.shape[inner] as isize;
        sources.all(|source| Some(source.strides[outer]) == source.strides[inner].checked_mul(length))
    };
    (1..axes.len()).rev().find(|&place| !merges(axes[place - 1], axes[place])).unwrap_or(0)
}

/// The elements in a tile: few if several intermediate values must share the cache. The second is for
/// a tile of one long line, which is mostly worked on in place.
fn tile_areas(problem: &Problem<'_>) -> (usize, usize) {
    let instructions = &problem.fused.program.instructions;
    let widest = instructions.iter().map(|i| i.dtype.widened().size()).max().unwrap_or(1);
    let computed = instructions.iter().filter(|i| !i.per_row && !matches!(i.expr, Expr::Load(_))).count();
    let has_halves = instructions.iter().any(|instruction| instruction.dtype.is_half());
    let area = (if computed <= 1 { 8192 } else { 4096 }) / widest;
    let streams = computed + problem.reductions().count() <= 1 && !has_halves;
    (area, if streams { 4 * area } else { area })
}
