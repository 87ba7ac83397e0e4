//! Scatters.

use unipool_codegen::{WORKGROUP, temporary};
use unipool_ir::{AxisSet, Dtype, ReduceOp, Result};
use unipool_runtime::Operand;

use super::index::Indexing;
use crate::arguments;
use crate::launcher::Launcher;
use crate::memory::address;
use crate::report::Report;
use crate::source::{File, Module, element_type};

/// From so many elements on, a slice is worth a list of its updates.
const WIDE: usize = 128;
/// The longest list that a thread follows.
const FEW: usize = 16;

/// As in `scatter.cu`.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Phase {
    Clear,
    Claim,
    Replace,
    Seed,
    Join,
    Finish,
    JoinInPlace,
}

/// What atomics join updates in; `None` is a pair of doubles.
fn total_dtype(op: ReduceOp, dtype: Dtype) -> Option<Dtype> {
    match dtype {
        Dtype::C64 => (op != ReduceOp::Sum).then_some(dtype),
        // So wide that the order of the atomics all but never shows in the rounded result.
        _ if dtype.is_float() && matches!(op, ReduceOp::Sum | ReduceOp::Prod) => Some(Dtype::F64),
        _ if dtype.is_float() || dtype.size() >= 4 => Some(dtype.widened()),
        _ => Some(Dtype::I32),
    }
}

fn joining(module: Module, op: ReduceOp, dtype: Dtype) -> Module {
    let total = total_dtype(op, dtype).map_or("c128", element_type);
    module.of(dtype).combining(op.combine()).with("TOTAL", total).with("IS_SUM", op == ReduceOp::Sum)
}

pub(super) fn scatter(
    on: Launcher,
    axes: AxisSet,
    combine: Option<ReduceOp>,
    updates: &Operand,
    indices: &[Operand],
    output: &Operand,
    report: &Report,
) -> Result<()> {
    let total = combine.and_then(|op| total_dtype(op, output.dtype));
    let (size, updated) = (output.layout.size(), updates.layout.size());
    if let Some(op) = combine
        && total != Some(output.dtype)
        && (WIDE * indices[0].layout.size()..=FEW * size).contains(&updated)
    {
        return into_wide_slices(
            on,
            Indexing::new(axes, output, indices, updates),
            op,
            [updates, output],
            report,
        );
    }
    // With many updates it is cheaper to widen the whole target than to find each slice's owner.
    let has_many = size <= 2 * updated;
    let widened = match total {
        Some(total) if total != output.dtype && has_many => {
            Some(temporary(on.scratch, total, &output.layout.shape)?)
        }
        _ => None,
    };
    let target = widened.as_ref().unwrap_or(output);
    let mut indexing = Indexing::new(axes, target, indices, updates);
    let (module, phases): (_, &[_]) = match combine {
        None => {
            let unit = indexing.widen(target, updates);
            (indexing.module(File::Scatter).with("T", unit), &[Phase::Replace])
        }
        Some(op) => (
            joining(indexing.module(File::Scatter), op, output.dtype),
            if total == Some(target.dtype) {
                &[Phase::JoinInPlace]
            } else {
                &[Phase::Seed, Phase::Join, Phase::Finish]
            },
        ),
    };

    let [positions, columns, slices] = indexing.sizes();
    let room = |wanted: bool, bytes: usize| {
        wanted.then(|| temporary(on.scratch, Dtype::U32, &[bytes / 4])).transpose()
    };
    let owner_bytes = if module.is_wide() { 8 } else { 4 };
    let owners = room(positions > 1 && phases != [Phase::JoinInPlace], slices * owner_bytes)?;
    let totals = room(phases.contains(&Phase::Seed), positions * columns * total.map_or(16, Dtype::size))?;
    let mut arguments = arguments::Scatter {
        indexing: indexing.argument(report),
        updates: address(updates),
        target: address(target),
        owners: owners.as_ref().map_or(0, address),
        totals: totals.as_ref().map_or(0, address),
        phase: 0,
    };
    widened.iter().try_for_each(|widened| on.copy(output, widened))?;
    let claims: &[_] = match &owners {
        // Clearing all in order beats clearing many at random.
        Some(owners) if slices <= 16 * positions => on.clear(owners).map(|()| &[Phase::Claim])?,
        Some(_) => &[Phase::Clear, Phase::Claim],
        None => &[],
    };
    for &phase in claims.iter().chain(phases) {
        let threads = if phase <= Phase::Claim { positions } else { positions * columns };
        arguments.phase = phase as usize;
        on.threads(&module, c"scatter", threads, &arguments)?;
    }
    widened.iter().try_for_each(|widened| on.copy(widened, output))
}

/// `scatter_wide.cu` says what the terms mean.
fn into_wide_slices(
    on: Launcher,
    mut indexing: Indexing,
    op: ReduceOp,
    [updates, target]: [&Operand; 2],
    report: &Report,
) -> Result<()> {
    let pack = indexing.in_packs(target, updates);
    let each = (8 / pack).max(2);
    let module = joining(indexing.module(File::ScatterWide), op, target.dtype);
    let module = module.with("PACK", pack).with("EACH", each).with("FEW", FEW);
    let [positions, units, slices] = indexing.sizes();
    let (named, crowded) = (positions.min(slices), (positions / (FEW + 1)).min(slices));
    let room = |bytes: usize| {
        temporary(on.scratch, Dtype::U32, &[bytes.div_ceil(4).max(1)]).map(|room| address(&room))
    };
    let count_bytes = if module.is_wide() { 8 } else { 4 };
    let arguments = arguments::ScatterWide {
        indexing: indexing.argument(report),
        updates: address(updates),
        target: address(target),
        tallies: room(2 * count_bytes)?,
        records: room(3 * slices * count_bytes)?,
        links: room(positions * count_bytes)?,
        named: room(named * count_bytes)?,
        crowded: room(crowded * count_bytes)?,
        totals: room(crowded * units * pack * total_dtype(op, target.dtype).map_or(16, Dtype::size))?,
    };
    let most_blocks = 4 * on.device.machine.resident / WORKGROUP;
    let run = |name, threads: usize| {
        on.blocks(&module, name, threads.div_ceil(WORKGROUP).min(most_blocks), WORKGROUP, &arguments)
    };
    run(c"clear_lists", positions)?;
    run(c"link_updates", positions)?;
    run(c"join_lists", named * units.div_ceil(each))?;
    if crowded > 0 {
        run(c"join_crowds", positions * units)?;
        run(c"finish_crowds", crowded * units)?;
    }
    Ok(())
}
