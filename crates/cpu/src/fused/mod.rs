//! Fused kernels, interpreted one vector loop at a time over tiles that fit the L1 cache.
//!
//! The index space is seen as a matrix of lines and columns, and a tile is a rectangle of it.
//! [`tiling`] chooses that view, [`compile`] turns the program into steps on one tile, and
//! [`machine`] runs them. A row that fits a tile, or that the program revisits, is finished within
//! one tile. Any other reduction keeps totals from tile to tile; if it is long, fixed spans of it
//! give partial totals, which a second pass folds.

mod compile;
mod machine;
mod tiling;

use std::ops::Range;

use smallvec::SmallVec;
use unipool_ir::{Expr, Fused, Result, Strides, Value};
use unipool_runtime::{Launch, Operand, Scratch};

use self::compile::Code;
use self::machine::{Machine, Tile};
use self::tiling::{Method, Tiling};
use crate::memory::Address;
use crate::threads::share;

/// An operand. A counter has no memory: the offsets themselves are its elements.
#[derive(Clone)]
struct Source {
    start: Address,
    strides: Strides,
}

/// A launch, or the second pass of one.
struct Problem<'a> {
    fused: &'a Fused,
    shape: &'a [usize],
    inputs: &'a [Source],
    outputs: &'a [Source],
    counters: &'a [Source],
    /// In a second pass, what each reduction folds instead of its operand.
    partials: &'a [Source],
}

impl Problem<'_> {
    /// The reductions, in the order of their totals.
    fn reductions(&self) -> impl Iterator<Item = Value> {
        let instructions = &self.fused.program.instructions;
        (0..instructions.len()).filter(|&value| matches!(instructions[value].expr, Expr::Reduce(..)))
    }
}

/// # Safety
/// As for [`crate::run`].
pub(crate) unsafe fn run(fused: &Fused, launch: Launch<'_>, scratch: &dyn Scratch) -> Result<()> {
    let source = |operand: &Operand<'_>| Source {
        start: Address::of(operand),
        strides: Strides::from_slice(&operand.layout.strides),
    };
    let counter = |&axis: &usize| Source {
        start: Address::NULL,
        strides: (0..fused.shape.len()).map(|other| isize::from(other == axis)).collect(),
    };
    let mut sources = SmallVec::<[Source; 8]>::new();
    sources.extend(launch.inputs.iter().chain(launch.outputs).map(source));
    sources.extend(fused.counters.iter().map(counter));
    let (inputs, rest) = sources.split_at(launch.inputs.len());
    let (outputs, counters) = rest.split_at(launch.outputs.len());
    let problem = Problem { fused, shape: &fused.shape, inputs, outputs, counters, partials: &[] };
    // SAFETY: the sources are the launch's operands.
    unsafe { solve(&problem, scratch) }
}

/// # Safety
/// Every source but the counters must be in bounds over the shape, and outputs overlap nothing.
unsafe fn solve(problem: &Problem<'_>, scratch: &dyn Scratch) -> Result<()> {
    let tiling = Tiling::new(problem);
    let (kept, along) = tiling.kept_and_along();
    if kept.total == 0 {
        return Ok(());
    }
    let spans = if tiling.method == Method::Whole { 1 } else { along.count().div_ceil(Tiling::SPAN).max(1) };
    let mut partials = SmallVec::<[Source; 2]>::new();
    let first_reduced = problem.fused.reduced.iter().next().unwrap_or(0);
    for value in problem.reductions().take_while(|_| spans > 1) {
        let size = problem.fused.program.instructions[value].dtype.size();
        let strides = tiling.partial_strides(problem.shape, first_reduced, spans);
        partials.push(Source { start: Address::lent(scratch, spans * kept.total, size)?, strides });
    }
    let code = Code::new(problem, &tiling, &partials, (first_reduced, spans));

    let cycles = kept.total.saturating_mul(along.total).saturating_mul(code.cost) / 16;
    let units = kept.count() * if tiling.method == Method::Whole { along.count() } else { spans };
    let batch = (units * 4096 / cycles.max(1)).clamp(1, units);
    share(units.div_ceil(batch), cycles, &|tasks| {
        let mut machine = Machine::new(&code)?;
        for unit in tasks.flat_map(|task| task * batch..units.min((task + 1) * batch)) {
            // SAFETY: tiles lie within the shape, and no two units write the same element.
            unsafe { run_unit(&mut machine, &tiling, unit, spans) };
        }
        Ok(())
    })?;
    if spans == 1 {
        return Ok(());
    }
    let mut shape = problem.fused.reduced.collapse(problem.shape);
    shape[first_reduced] = spans;
    // SAFETY: the partial totals have this shape, and the operands that are left ignore reduced axes.
    unsafe { solve(&Problem { shape: &shape, partials: &partials, ..*problem }, scratch) }
}

/// Runs one tile, or one span of the tiles of a reduction.
unsafe fn run_unit(machine: &mut Machine<'_>, tiling: &Tiling, unit: usize, spans: usize) {
    let (kept, along) = tiling.kept_and_along();
    let tile = |kept: Range<usize>, along: Range<usize>| match tiling.method {
        Method::Down => Tile { lines: along, columns: kept },
        _ => Tile { lines: kept, columns: along },
    };
    let (block, span) = match tiling.method {
        Method::Whole => (unit / along.count(), unit % along.count()),
        Method::Across => (unit / spans, unit % spans),
        Method::Down => (unit % kept.count(), unit / kept.count()),
    };
    let rows = kept.piece(block);
    // SAFETY: the caller's promise.
    unsafe {
        if tiling.method == Method::Whole {
            return machine.run_body(&tile(rows, along.piece(span)));
        }
        let copies = if tiling.method == Method::Down { along.step } else { 1 };
        machine.clear_totals(copies * rows.len());
        for piece in span * Tiling::SPAN..along.count().min((span + 1) * Tiling::SPAN) {
            machine.run_body(&tile(rows.clone(), along.piece(piece)));
        }
        machine.merge_totals(copies, rows.len());
        machine.run_finish(&Tile { lines: rows, columns: span..span + 1 });
    }
}
