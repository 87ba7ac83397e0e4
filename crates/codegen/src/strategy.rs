//! Chooses how the threads of a GPU share the points of a task.
//!
//! The choice depends only on layouts and the machine, so a sum is always taken in the same order.

use smallvec::{SmallVec, smallvec};
use unipool_ir::{Expr, Program};

use crate::dispatch::NARROW;
use crate::task::{ALONG, ROWS, Task, Track, distance};
use crate::{Access, Dispatch, Machine, Strategy, Variant, WORKGROUP, Window};

/// The side of a tile.
pub(crate) const TILE: usize = 32;
/// Up to this many points the launch is all the cost, so one plain kernel serves every layout.
const SMALL: usize = 1 << 15;
/// The threads that run in lockstep, and whose loads should be neighbours.
const WARP: usize = 32;
/// The bytes of the widest load.
const PACK_BYTES: usize = 16;
/// The points of a held row that each thread keeps.
const HELD: usize = 16;
/// The most copies of instructions that unrolling may make, which bounds the time to compile.
const CODE: usize = 640;
/// The most steps that one thread adds to one total, where rows can be split.
pub const CHAIN: usize = 1024;

/// The parts to split each row into: enough to fill the machine and to keep sums accurate.
pub(crate) fn parts(task: &Task, machine: &Machine) -> usize {
    let length = task.size(ALONG);
    if length <= 1 || task.program.revisits_rows() {
        return 1;
    }
    let (lanes, waves) = if in_columns(task) { (column_lanes(task, machine), 8) } else { (WORKGROUP, 4) };
    let steps = length / lanes;
    let to_fill =
        if task.points() > SMALL { waves * machine.resident / (task.size(ROWS) * lanes) } else { 1 };
    to_fill.min(steps / 32).max(steps.div_ceil(CHAIN * machine.unroll)).clamp(1, usize::from(u16::MAX))
}

/// The dispatch that runs `task`. The parts of one row are neighbours in its per-row outputs.
pub(crate) fn dispatch<'a>(mut task: Task<'a>, parts: usize, machine: &Machine) -> Dispatch<'a> {
    let windows = windows(&task, parts, machine);
    let far = |track| task.span(track).len() > NARROW;
    let wide = machine.window.is_none()
        && (task.size(ROWS) * parts > NARROW || task.size(ALONG) > NARROW || task.tracks.iter().any(far));
    // A norm is on the critical path of a decoded token, however few its rows.
    let large = task.points() > SMALL || task.size(ALONG) >= 512 && task.program.revisits_rows();
    let mut access: SmallVec<[_; 8]> = smallvec![Access::Single; task.tracks.len()];
    let mut strategy = match task.program.stages() {
        0 if large && tile(&mut task, &mut access) => Strategy::Tiles,
        0 => Strategy::Map,
        _ if in_columns(&task) => Strategy::Columns,
        _ => Strategy::Rows,
    };
    let column_lanes = column_lanes(&task, machine);
    let width = match strategy {
        Strategy::Map | Strategy::Columns if large => pack(&mut task, ROWS, &mut access),
        Strategy::Rows if large => pack(&mut task, ALONG, &mut access),
        _ => 1,
    };

    let (rows, length, code) = (task.size(ROWS), task.size(ALONG), task.program.instructions.len());
    let mut unroll = machine.unroll.min(CODE / (code * width)).max(1);
    let lanes = match strategy {
        Strategy::Map | Strategy::Tiles => 1,
        Strategy::Columns => column_lanes,
        _ if !task.program.revisits_rows() => {
            let to_fill = (4 * machine.resident / rows).max(length * width / (CHAIN * unroll));
            (length / unroll).min(to_fill.max(WARP)).next_power_of_two().min(WORKGROUP)
        }
        _ if large
            && machine.unroll > 1
            && length * width <= HELD * machine.threads
            && holds(&task.program) =>
        {
            (strategy, unroll) = (Strategy::HeldRows, HELD / width);
            let lanes = length.div_ceil(unroll);
            let whole_warps = lanes > WARP && machine.threads > WORKGROUP;
            if whole_warps { lanes.next_multiple_of(WARP) } else { lanes.next_power_of_two() }
        }
        _ => {
            // A few short rows are bound by latency, so each point gets a thread.
            unroll = if large { unroll } else { 1 };
            length.div_ceil(unroll).next_power_of_two().min(machine.threads)
        }
    };
    let slots = (WORKGROUP / lanes).max(1);
    let groups = match strategy {
        Strategy::Tiles => {
            unroll = TILE * TILE / WORKGROUP;
            rows
        }
        Strategy::Map => {
            unroll = if large { (unroll * 2 / width).clamp(1, unroll) } else { 1 };
            rows.div_ceil(slots * unroll)
        }
        _ => rows.div_ceil(slots),
    };
    let variant = Variant {
        program: task.program.clone(),
        strategy,
        width,
        unroll,
        wide,
        ranks: [task.shape[ROWS].len(), task.shape[ALONG].len()],
        tracks: task.tracks.iter().map(|track| track.dtype).zip(access).collect(),
        inputs: task.inputs,
        constants: task.constants.len(),
    };
    Dispatch { variant, windows, groups, parts, lanes, slots, task }
}

fn windows<'a>(task: &Task<'a>, parts: usize, machine: &Machine) -> SmallVec<[Window<'a>; 8]> {
    let window = |(index, track): (usize, &Track<'a>)| {
        let (memory, span, size) = (track.memory?, task.span(track), track.dtype.size());
        let per_row = index >= task.inputs && task.program.stores[index - task.inputs].per_row;
        let end = span.end + if per_row { parts - 1 } else { 0 };
        Some(Window { memory, bytes: span.start * size / machine.alignment * machine.alignment..end * size })
    };
    task.tracks.iter().enumerate().filter_map(window).collect()
}

/// Whether the largest input runs from row to row rather than along one.
fn in_columns(task: &Task) -> bool {
    let largest = task.tracks[..task.inputs].iter().max_by_key(|track| task.span(track).len());
    let across = |track: &Track| distance(track.innermost(ROWS)) < distance(track.innermost(ALONG));
    largest.is_some_and(across) && !task.program.revisits_rows()
}

fn column_lanes(task: &Task, machine: &Machine) -> usize {
    let rows = task.size(ROWS);
    let room = WORKGROUP / rows.next_power_of_two().min(WARP);
    room.min(8 * machine.resident / rows).min(task.size(ALONG) / machine.unroll).next_power_of_two()
}

/// Counts the innermost axis of `walk` in packs, if every operand allows it, and gives their width.
fn pack(task: &mut Task, walk: usize, access: &mut [Access]) -> usize {
    let inner = task.shape[walk].len() - 1;
    // The few results of a reduction are written one by one, wherever they lie.
    let scattered = |index: usize| {
        let store = index.checked_sub(task.inputs).and_then(|output| task.program.stores.get(output));
        store.is_some_and(|store| store.per_row) && task.program.stages() > 0
    };
    let moves = |index: usize| task.tracks[index].innermost(walk) != 0 && !scattered(index);
    let moving =
        || task.operands().iter().enumerate().filter(|&(index, _)| moves(index)).map(|(_, track)| track);
    let Some(size) = moving().map(|track| track.dtype.size()).max() else { return 1 };
    let width = PACK_BYTES / size.max(2);
    let aligned = |track: &Track| {
        let others = track.strides[walk][..inner].iter().chain(&track.strides[1 - walk]);
        let mut steps = others.map(|stride| stride.unsigned_abs()).chain([track.offset]);
        track.innermost(walk) == 1 && steps.all(|step| step.is_multiple_of(width))
    };
    if !task.shape[walk][inner].is_multiple_of(width) || !moving().all(aligned) {
        return 1;
    }
    for (index, access) in access.iter_mut().enumerate() {
        *access = if moves(index) { Access::Packed } else { Access::Single };
    }
    task.shape[walk][inner] /= width;
    task.tracks.iter_mut().for_each(|track| track.strides[walk][inner] *= width as isize);
    width
}

/// Rewrites a map with transposed inputs: its rows become tiles, and the walk along a row has the
/// two tiled axes at their full lengths.
fn tile(task: &mut Task, access: &mut [Access]) -> bool {
    /// Three tiles of the widest dtype fit the workgroup memory of every device.
    const MOST_STAGED: usize = 3;
    let inner = task.shape[ROWS].len() - 1;
    let long = |axis: usize| task.shape[ROWS][axis] >= TILE / 2;
    let runs_on =
        |track: &Track, axis: usize| track.strides[ROWS][axis] == 1 && track.innermost(ROWS).abs() > 1;
    let inputs = &task.tracks[..task.inputs];
    let transposed =
        |&axis: &usize| long(axis) && long(inner) && inputs.iter().any(|track| runs_on(track, axis));
    let Some(outer) = (0..inner).find(transposed) else { return false };
    let staged = inputs.iter().zip(access).filter(|(track, _)| runs_on(track, outer));
    staged.take(MOST_STAGED).for_each(|(_, access)| *access = Access::Staged);

    fn regroup<T: Copy>(walks: &mut [SmallVec<[T; 4]>; 2], outer: usize, in_tiles: impl Fn(T) -> T) {
        let [rows, along] = walks;
        *along = smallvec![rows.remove(outer), rows.remove(rows.len() - 1)];
        rows.extend(along.iter().copied().map(in_tiles));
    }
    regroup(&mut task.shape, outer, |length| length.div_ceil(TILE));
    task.tracks
        .iter_mut()
        .for_each(|track| regroup(&mut track.strides, outer, |stride| stride * TILE as isize));
    true
}

/// Whether so little outlives each pass that a thread can keep it for [`HELD`] points.
fn holds(program: &Program) -> bool {
    let mut last_use: SmallVec<[u8; 64]> = program.instructions.iter().map(|step| step.stage).collect();
    for step in program.instructions.iter().filter(|step| !matches!(step.expr, Expr::Reduce(..))) {
        step.expr.operands().for_each(|value| last_use[value] = last_use[value].max(step.stage));
    }
    let words_kept = |stage: u8| {
        let values = program.instructions.iter().zip(&last_use);
        let kept = values.filter(|&(step, &last)| !step.per_row && step.stage < stage && stage <= last);
        kept.map(|(step, _)| step.dtype.size().div_ceil(4)).sum::<usize>()
    };
    program.instructions.len() * HELD <= 2 * CODE
        && (1..=program.stages()).all(|stage| words_kept(stage) <= 2)
}
