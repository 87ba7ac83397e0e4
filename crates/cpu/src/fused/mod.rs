//! Fused kernels, interpreted one vector loop at a time over tiles that fit the L1 cache.
//!
//! The index space is seen as a matrix of lines and columns, and a tile is a rectangle of it.
//! [`tiling`] chooses that view, [`compile`] turns the program into steps on one tile, and
//! [`machine`] runs them. A row that fits a tile, or that the program revisits, is finished within
//! one tile. Any other reduction keeps totals from tile to tile; if it is long, fixed spans of it
//! give partial totals, which a second pass folds.

mod cache;
mod compile;
mod machine;
mod tiling;

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use unipool_ir::{Expr, Fused, Horizontal, Result, Scalar, Strides, Value};
use unipool_runtime::{Launch, Scratch};

use self::compile::Code;
pub(crate) use self::machine::{Machine, Tile};
use self::tiling::{Method, Tiling};
use crate::memo::memoized;
use crate::memory::Address;
use crate::threads::{share, team_size};

/// The element at index zero of each input, then of each output, then of any partial totals.
pub(crate) type Starts = SmallVec<[Address; 16]>;

/// An operand.
#[derive(Clone)]
struct Source {
    /// Its place in the [`Starts`]. A counter has no memory: the offsets themselves are its elements.
    start: Option<usize>,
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
    /// Calls `visit` with the first pass of `fused`, whose inputs and then outputs have these strides.
    fn with<'s, R>(
        fused: &Fused,
        strides: impl Iterator<Item = &'s [isize]>,
        visit: impl FnOnce(&Problem<'_>) -> R,
    ) -> R {
        let operand = |(index, strides)| Source { start: Some(index), strides: Strides::from_slice(strides) };
        let mut sources = SmallVec::<[Source; 8]>::new();
        sources.extend(strides.enumerate().map(operand));
        let loads = sources.len() - fused.program.stores.len();
        sources.extend(fused.counter_strides().map(|strides| Source { start: None, strides }));
        let (inputs, rest) = sources.split_at(loads);
        let (outputs, counters) = rest.split_at(fused.program.stores.len());
        visit(&Problem { fused, shape: &fused.shape, inputs, outputs, counters, partials: &[] })
    }

    /// The reductions, in the order of their totals.
    fn reductions(&self) -> impl Iterator<Item = Value> {
        let instructions = &self.fused.program.instructions;
        (0..instructions.len()).filter(|&value| matches!(instructions[value].expr, Expr::Reduce(..)))
    }
}

/// # Safety
/// As for [`crate::run`].
pub(crate) unsafe fn run(fused: &Fused, launch: Launch<'_>, scratch: &dyn Scratch) -> Result<()> {
    let operands = || launch.inputs.iter().chain(launch.outputs);
    let compile = || Compiled::new(fused, operands().map(|operand| &operand.layout.strides[..]));
    let mut starts: Starts = operands().map(Address::of).collect();
    // SAFETY: these are the launch's operands, whose strides are the same for every launch with its memo.
    memoized(launch.memo, compile, |compiled| unsafe { compiled.run(&mut starts, &fused.constants, scratch) })
}

/// Threads share each large member, and then take whole small ones.
///
/// # Safety
/// As for [`crate::run`].
pub(crate) unsafe fn run_horizontal(
    kernel: &Horizontal,
    launch: Launch<'_>,
    scratch: &dyn Scratch,
) -> Result<()> {
    let members =
        || kernel.split(launch.inputs, launch.outputs).map(|(fused, a, b)| (fused, a.iter().chain(b)));
    let compile = || -> Vec<_> {
        members()
            .map(|(fused, operands)| Compiled::new(fused, operands.map(|o| &o.layout.strides[..])))
            .collect()
    };
    let starts: Vec<Starts> = members().map(|(_, operands)| operands.map(Address::of).collect()).collect();
    memoized(launch.memo, compile, |compiled| {
        // SAFETY: these are the member's operands, with the strides of its code, and no other touches its outputs.
        let run = |at: usize| unsafe {
            compiled[at].run(&mut starts[at].clone(), &kernel.members[at].constants, scratch)
        };
        let (small, large): (Vec<_>, Vec<_>) =
            (0..compiled.len()).partition(|&at| team_size(compiled[at].cycles) == 1);
        large.into_iter().try_for_each(run)?;
        let cycles = small.iter().map(|&at| compiled[at].cycles).fold(0, usize::saturating_add);
        share(small.len(), cycles, &|tasks| tasks.try_for_each(|task| run(small[task])))
    })
}

/// A kernel, compiled for the strides of its operands but not for their addresses or its constants.
pub(crate) struct Compiled {
    tiling: Tiling,
    code: Code,
    /// The spans of a row.
    spans: usize,
    /// The tiles or spans in all, and in one task.
    units: usize,
    batch: usize,
    cycles: usize,
    /// With several spans: the bytes of one partial total of each reduction, and the pass that folds them.
    second: Option<Box<(SmallVec<[usize; 2]>, Compiled)>>,
}

impl Compiled {
    /// For inputs and then outputs with these strides.
    pub fn new<'s>(fused: &Fused, strides: impl Iterator<Item = &'s [isize]> + Clone) -> Arc<Self> {
        Self::with_tiles(fused, strides, None)
    }

    /// With a `size`, a plain map whose caller picks the tiles, of up to `[lines, columns]`. Lines are then the
    /// first axis, and columns all others.
    pub fn with_tiles<'s>(
        fused: &Fused,
        strides: impl Iterator<Item = &'s [isize]> + Clone,
        size: Option<[usize; 2]>,
    ) -> Arc<Self> {
        let first_pass = |problem: &Problem<'_>| {
            let tiling =
                size.map_or_else(|| Tiling::new(problem), |size| Tiling::by_rows(&fused.shape, size));
            Self::pass(problem, tiling, problem.inputs.len() + problem.outputs.len())
        };
        cache::get(fused, strides.clone(), size, || Problem::with(fused, strides, first_pass))
    }

    /// Its partial totals follow `known` other starts.
    fn pass(problem: &Problem<'_>, tiling: Tiling, known: usize) -> Self {
        let (kept, along) = tiling.kept_and_along();
        let is_whole = tiling.method == Method::Whole;
        let spans = if is_whole { 1 } else { along.count().div_ceil(Tiling::SPAN).max(1) };
        let first_reduced = problem.fused.reduced.iter().next().unwrap_or(0);
        let partial = |(index, _)| Source {
            start: Some(known + index),
            strides: tiling.partial_strides(problem.shape, first_reduced, spans),
        };
        let partials: SmallVec<[Source; 2]> =
            problem.reductions().take_while(|_| spans > 1).enumerate().map(partial).collect();
        let code = Code::new(problem, &tiling, &partials, (first_reduced, spans));
        let second = (spans > 1).then(|| {
            let mut shape = problem.fused.reduced.collapse(problem.shape);
            shape[first_reduced] = spans;
            let size = |value: Value| problem.fused.program.instructions[value].dtype.size();
            let folding = Problem { shape: &shape, partials: &partials, ..*problem };
            Box::new((
                problem.reductions().map(size).collect(),
                Self::pass(&folding, Tiling::new(&folding), known + partials.len()),
            ))
        });
        let cycles = kept.total.saturating_mul(along.total).saturating_mul(code.cost) / 16;
        let units = kept.count() * if is_whole { along.count() } else { spans };
        let batch = (units * 4096 / cycles.max(1)).min(units).max(1);
        let batch = if kept.alternates || along.alternates { batch.next_multiple_of(2) } else { batch };
        Self { tiling, code, spans, units, batch, cycles, second }
    }

    /// One thread's interpreter of it.
    pub fn machine(&self, starts: &[Address], constants: &[Scalar]) -> Result<Machine<'_>> {
        Machine::new(&self.code, starts, constants)
    }

    /// # Safety
    /// The operands at `starts` must be in bounds over the shape, and overlap only as [`Fused`] allows.
    pub unsafe fn run(&self, starts: &mut Starts, constants: &[Scalar], scratch: &dyn Scratch) -> Result<()> {
        let &Self { spans, units, batch, .. } = self;
        if units == 0 {
            return Ok(());
        }
        for &size in self.second.iter().flat_map(|second| &second.0) {
            starts.push(Address::lent(scratch, spans * self.tiling.kept_and_along().0.total, size)?);
        }
        share(units.div_ceil(batch), self.cycles, &|tasks| {
            let mut machine = self.machine(starts, constants)?;
            for unit in tasks.flat_map(|task| task * batch..units.min((task + 1) * batch)) {
                // SAFETY: tiles lie within the shape, and no two units write the same element.
                unsafe { run_unit(&mut machine, &self.tiling, unit, spans) };
            }
            Ok(())
        })?;
        // SAFETY: the partial totals are written, and the operands that are left ignore reduced axes.
        self.second.as_ref().map_or(Ok(()), |second| unsafe { second.1.run(starts, constants, scratch) })
    }
}

/// Runs one tile, or one span of the tiles of a reduction.
///
/// # Safety
/// The machine's operands must be in bounds over the tiling, and the unit must be one of it and this thread's alone.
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
