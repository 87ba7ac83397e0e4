//! Turns one fused launch into dispatches.
//!
//! Long rows are *split* into parts, whose totals a second kernel folds. Operands too large for one
//! binding are *cut* into pieces.

use std::sync::Arc;

use smallvec::smallvec;
use unipool_ir::{
    AxisSet, Dtype, Expr, Fused, Instruction, Layout, Program, ProgramBuilder, ReduceOp, Result, Store,
    Value, ensure,
};
use unipool_runtime::{Operand, Scratch};

use crate::dispatch::NARROW;
use crate::task::{ALONG, ROWS, Task, Track};
use crate::{Dispatch, Machine, Window, strategy};

/// Calls `run` with each dispatch of a fused launch, in order.
///
/// On a machine with windows, a row that the program revisits must fit in half of one.
pub fn schedule<'a>(
    fused: &'a Fused,
    inputs: &[Operand<'a>],
    outputs: &[Operand<'a>],
    machine: &Machine,
    scratch: &'a dyn Scratch,
    run: &mut dyn FnMut(Dispatch<'a>) -> Result<()>,
) -> Result<()> {
    let mut task = Task::new(fused, inputs, outputs, machine);
    if task.program.sums_columns() {
        return with_column_sums(task, machine, scratch, run);
    }
    while task.size(ROWS) > 0 {
        let parts = strategy::parts(&task, machine);
        if parts == 1 && next_cut(&task, ALONG, machine).is_none() {
            return cut(task, ROWS, machine, &mut |piece| run(strategy::dispatch(piece, 1, machine)));
        }
        ensure!(!task.program.revisits_rows(), "[gpu] A row of {} elements is too long.", task.size(ALONG));
        let mut stretches = Vec::new();
        cut(task.clone(), ALONG, machine, &mut |stretch| {
            stretches.push((strategy::parts(&stretch, machine), stretch));
            Ok(())
        })?;
        let all_parts = stretches.iter().map(|(parts, _)| parts).sum();
        let totals = allocate_totals(&task, all_parts, machine, scratch)?;
        let mut done = 0;
        for (parts, stretch) in stretches {
            let first = first_half(&stretch, &totals, done);
            cut(first, ROWS, machine, &mut |piece| run(strategy::dispatch(piece, parts, machine)))?;
            done += parts;
        }
        task = second_half(&task, &totals, all_parts);
    }
    Ok(())
}

/// Each workgroup leaves a line of totals for each sum of columns, and a second kernel adds up those lines.
fn with_column_sums<'a>(
    mut task: Task<'a>,
    machine: &Machine,
    scratch: &'a dyn Scratch,
    run: &mut dyn FnMut(Dispatch<'a>) -> Result<()>,
) -> Result<()> {
    let (columns, mut builder) = (task.size(ALONG), ProgramBuilder::default());
    let (mut totals, mut sums, mut places) = (Vec::new(), Vec::new(), Vec::new());
    for place in (0..task.program.stores.len()).filter(|&place| task.program.stores[place].per_column) {
        let track = &mut task.tracks[task.inputs + place];
        let line = builder.load(sums.len(), Dtype::F32, false);
        let sum = builder.push(Expr::Reduce(ReduceOp::Sum, line), Dtype::F32);
        let rounded = builder.cast(sum, track.dtype);
        builder.store(rounded, true);
        sums.push(Track { strides: [track.strides[ALONG].clone(), smallvec![0]], ..*track });
        (track.dtype, track.strides[ALONG]) = (Dtype::F32, smallvec![0]);
        places.push(task.inputs + place);
    }
    let (constants, mut first) = (task.constants, strategy::dispatch(task, 1, machine));
    let (lines, bytes) = (first.groups, first.groups * columns * size_of::<f32>());
    for place in places {
        let memory = scratch.allocate(bytes)?;
        let start = (machine.address)(memory);
        let track = &mut first.task.tracks[place];
        (track.memory, track.offset) = (Some(memory), start / size_of::<f32>());
        first.windows[place] = Window { memory, bytes: start..start + bytes };
        totals.push(Track { strides: [smallvec![1], smallvec![columns as isize]], ..*track });
    }
    run(first)?;
    let second = Task {
        program: builder.finish(&[], AxisSet::EMPTY).program,
        constants: &constants[..0],
        shape: [smallvec![columns], smallvec![lines]],
        inputs: totals.len(),
        tracks: totals.into_iter().chain(sums).collect(),
    };
    run(strategy::dispatch(second, 1, machine))
}

/// Visits pieces of `task` that differ only on the axes of `walk`, and that need no cut there.
fn cut<'a>(
    task: Task<'a>,
    walk: usize,
    machine: &Machine,
    visit: &mut dyn FnMut(Task<'a>) -> Result<()>,
) -> Result<()> {
    let Some(axis) = next_cut(&task, walk, machine) else { return visit(task) };
    let length = task.shape[walk][axis];
    // A round place keeps both pieces aligned for packs.
    let middle = if length >= 256 { (length / 2).next_multiple_of(64) } else { length / 2 };
    cut(task.narrowed(walk, axis, 0..middle), walk, machine, visit)?;
    cut(task.narrowed(walk, axis, middle..length), walk, machine, visit)
}

/// The axis of `walk` to halve, if that walk has too many points or takes over half a window.
fn next_cut(task: &Task, walk: usize, machine: &Machine) -> Option<usize> {
    let room = machine.window? / 2 - machine.alignment;
    let too_far = |track: &&Track| {
        task.reaches(track, walk).map(isize::unsigned_abs).sum::<usize>() * track.dtype.size() > room
    };
    let largest = |sizes: &mut dyn Iterator<Item = usize>| sizes.enumerate().max_by_key(|&(_, size)| size);
    let (axis, _) = match task.operands().iter().find(too_far) {
        Some(track) => largest(&mut task.reaches(track, walk).map(isize::unsigned_abs))?,
        None if task.size(walk) > NARROW => largest(&mut task.shape[walk].iter().copied())?,
        None => return None,
    };
    Some(axis)
}

/// For each reduction, a place for the totals of `parts` parts of every row.
fn allocate_totals<'a>(
    task: &Task<'a>,
    parts: usize,
    machine: &Machine,
    scratch: &'a dyn Scratch,
) -> Result<Vec<(Value, Track<'a>)>> {
    let mut rows = Layout::contiguous(&task.shape[ROWS]).strides;
    rows.iter_mut().for_each(|stride| *stride *= parts as isize);
    let instructions = task.program.instructions.iter().enumerate();
    (instructions.filter(|(_, step)| matches!(step.expr, Expr::Reduce(..))))
        .map(|(value, &Instruction { dtype, .. })| {
            let memory = scratch.allocate(task.size(ROWS) * parts * dtype.size())?;
            let offset = (machine.address)(memory) / dtype.size();
            Ok((value, Track { memory: Some(memory), dtype, offset, strides: [rows.clone(), smallvec![1]] }))
        })
        .collect()
}

/// The work at every point of `task`, which leaves its totals in the parts from `first` on.
fn first_half<'a>(task: &Task<'a>, totals: &[(Value, Track<'a>)], first: usize) -> Task<'a> {
    let totals = totals.iter().map(|(value, track)| {
        let strides = [track.strides[ROWS].clone(), smallvec![0; task.shape[ALONG].len()]];
        (
            Store { value: *value, per_row: true, per_column: false },
            Track { offset: track.offset + first, strides, ..*track },
        )
    });
    extract(task, stores(task, false).chain(totals).collect(), &[])
}

/// The fold of each row's totals, and the work that follows it.
fn second_half<'a>(task: &Task<'a>, totals: &[(Value, Track<'a>)], parts: usize) -> Task<'a> {
    let mut task = task.clone();
    task.shape[ALONG] = smallvec![parts];
    task.tracks.iter_mut().for_each(|track| track.strides[ALONG] = smallvec![0]);
    extract(&task, stores(&task, true).collect(), totals)
}

fn stores<'a>(task: &Task<'a>, per_row: bool) -> impl Iterator<Item = (Store, Track<'a>)> {
    let outputs = task.program.stores.iter().copied().zip(task.tracks[task.inputs..].iter().cloned());
    outputs.filter(move |(store, _)| store.per_row == per_row)
}

/// The part of `task` that `outputs` need. The reductions in `totals` fold those instead.
fn extract<'a>(task: &Task<'a>, outputs: Vec<(Store, Track<'a>)>, totals: &[(Value, Track<'a>)]) -> Task<'a> {
    let old = &task.program.instructions;
    let total = |value: Value| totals.iter().find(|(folded, _)| *folded == value).map(|(_, track)| track);
    let mut needed = vec![false; old.len()];
    outputs.iter().for_each(|(store, _)| needed[store.value] = true);
    for value in (0..old.len()).rev() {
        if needed[value] && total(value).is_none() {
            old[value].expr.operands().for_each(|operand| needed[operand] = true);
        }
    }

    let (mut instructions, mut inputs, mut counters) = (Vec::new(), Vec::new(), Vec::new());
    let mut renamed = vec![0; old.len()];
    let add = |tracks: &mut Vec<Track<'a>>, track: &Track<'a>| {
        tracks.push(track.clone());
        tracks.len() - 1
    };
    for (value, &step) in old.iter().enumerate().filter(|&(value, _)| needed[value]) {
        let expr = match (step.expr, total(value)) {
            (Expr::Reduce(op, _), Some(track)) => {
                let expr = Expr::Load(add(&mut inputs, track));
                instructions.push(Instruction { expr, dtype: step.dtype, per_row: false, stage: 0 });
                Expr::Reduce(op, instructions.len() - 1)
            }
            (Expr::Load(input), _) => Expr::Load(add(&mut inputs, &task.tracks[input])),
            (Expr::Counter(n), _) => {
                Expr::Counter(add(&mut counters, &task.tracks[task.operands().len() + n]))
            }
            (expr, _) => expr.map_operands(|operand| renamed[operand]),
        };
        renamed[value] = instructions.len();
        instructions.push(Instruction { expr, ..step });
    }
    let stores = outputs.iter().map(|(store, _)| Store { value: renamed[store.value], ..*store }).collect();
    Task {
        program: Arc::new(Program { instructions, stores }),
        constants: task.constants,
        shape: task.shape.clone(),
        inputs: inputs.len(),
        tracks: inputs
            .into_iter()
            .chain(outputs.into_iter().map(|(_, track)| track))
            .chain(counters)
            .collect(),
    }
}
