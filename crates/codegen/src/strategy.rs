//! Chooses how the threads of a GPU share the points of a task.
//!
//! The choice depends only on layouts and the machine, so a sum is always taken in the same order.

use smallvec::{SmallVec, smallvec};
use unipool_ir::{Expr, Layout, Program, Value};

use crate::dispatch::NARROW;
use crate::held::Held;
use crate::task::{ALONG, ROWS, Task, Track, distance};
use crate::{Access, Dispatch, Machine, Strategy, Variant, WORKGROUP, Window};

/// The side of a tile.
pub(crate) const TILE: usize = 32;
/// Up to this many points the launch is all the cost, so one plain kernel serves every layout.
const SMALL: usize = 1 << 15;
/// The threads that run in lockstep, and whose loads should be neighbours.
pub(crate) const WARP: usize = 32;
/// The bytes of the widest load.
const PACK_BYTES: usize = 16;
/// The most copies of instructions that unrolling may make, which bounds the time to compile.
pub(crate) const CODE: usize = 640;
/// The most steps that one thread adds to one total, where rows can be split.
pub const CHAIN: usize = 1024;

/// The parts to split each row into: enough to fill the machine and to keep sums accurate.
pub(crate) fn parts(task: &Task, machine: &Machine) -> usize {
    let length = task.size(ALONG);
    if length <= 1 || task.program.revisits_rows() {
        return 1;
    }
    let is_large = task.points() > SMALL;
    // The threads that one part of every row takes, how often to fill the machine, and the fewest steps worth a part.
    let (lanes, threads, waves, fewest) = if in_columns(task) {
        let packs = task.size(ROWS) / if is_large { pack_width(task, ROWS) } else { 1 };
        let lanes = column_lanes(packs, length, machine);
        (lanes, packs * lanes, 1, 8)
    } else {
        (WORKGROUP, task.size(ROWS) * WORKGROUP, 4, 32)
    };
    let steps = length / lanes;
    let to_fill = if is_large { waves * machine.resident / threads } else { 1 };
    to_fill.min(steps / fewest).max(steps.div_ceil(CHAIN * machine.unroll)).clamp(1, usize::from(u16::MAX))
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
    let width = match strategy {
        Strategy::Map | Strategy::Columns if large => pack(&mut task, ROWS, &mut access),
        Strategy::Rows if large => pack(&mut task, ALONG, &mut access),
        _ => 1,
    };

    let (rows, length, code) = (task.size(ROWS), task.size(ALONG), code_size(&task.program));
    let mut unroll = machine.unroll.min(CODE / (code * width)).max(1);
    // Short rows that leave the machine idle are bound by latency, so each pack gets a thread.
    let is_idle = length <= WARP && rows * length * width <= machine.resident;
    let may_hold = task.program.sums_columns()
        || large && !is_idle && machine.unroll > 1 && task.program.revisits_rows();
    let held = may_hold.then(|| Held::choose(&task, width, machine)).flatten();
    let mut threads = WORKGROUP;
    let lanes = match (strategy, held) {
        (Strategy::Map | Strategy::Tiles, _) => 1,
        (Strategy::Columns, _) => column_lanes(rows, length, machine),
        (_, Some(held)) => {
            strategy = if task.program.sums_columns() { Strategy::SummedRows } else { Strategy::HeldRows };
            (unroll, threads) = (held.points / width, held.threads);
            held.lanes
        }
        _ if !task.program.revisits_rows() => {
            let to_fill = (4 * machine.resident / rows).max(length * width / (CHAIN * unroll));
            (length / unroll).min(to_fill.max(WARP)).next_power_of_two().min(WORKGROUP)
        }
        _ => {
            // A few short rows are bound by latency, so each point gets a thread.
            (unroll, threads) = (if large && !is_idle { unroll } else { 1 }, machine.threads);
            // Many rows share multiprocessors, so that one is loaded while another is in its second pass. Very long
            // ones would push each other out of the cache.
            let overlaps = rows * threads >= machine.resident && length * width <= 1 << 16;
            let most = if overlaps { threads.min(2 * WORKGROUP) } else { threads };
            length.div_ceil(unroll).next_power_of_two().min(most)
        }
    };
    let slots = (WORKGROUP / lanes).max(1);
    let groups = match strategy {
        Strategy::Tiles => {
            unroll = TILE * TILE / WORKGROUP;
            rows
        }
        Strategy::Map if large && draws_in_order(&task, width) => {
            (strategy, unroll) = (Strategy::Halves, 2);
            rows.div_ceil(slots * unroll)
        }
        Strategy::Map => {
            unroll = if large { (unroll * 2 / width).clamp(1, unroll) } else { 1 };
            rows.div_ceil(slots * unroll)
        }
        Strategy::SummedRows => (threads / (lanes * slots) * machine.cores.unwrap_or(1))
            .clamp(rows.div_ceil(slots * CHAIN), rows.div_ceil(slots)),
        _ => rows.div_ceil(slots),
    };
    let is_whole = strategy == Strategy::SummedRows && length == lanes * unroll && rows.is_multiple_of(slots);
    let variant = Variant {
        program: task.program.clone(),
        strategy,
        width,
        unroll,
        threads,
        whole_lanes: is_whole.then_some(lanes),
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

/// Whether a map in packs of `width` has random words, and takes all those of each key in their order, in two halves.
fn draws_in_order(task: &Task, width: usize) -> bool {
    let steps = &task.program.instructions;
    let in_order = |[.., counter, words]: [Value; 4]| {
        let (Expr::Counter(counter), Expr::Constant(words)) = (steps[counter].expr, steps[words].expr) else {
            return false;
        };
        let strides =
            Layout::contiguous(&task.shape[ROWS]).strides.into_iter().map(|step| step * width as isize);
        task.constants[words].bits() == (task.size(ROWS) * width) as u64
            && strides.eq(task.tracks[task.operands().len() + counter].strides[ROWS].iter().copied())
    };
    let draws =
        || steps.iter().filter_map(|step| if let Expr::Random(of) = step.expr { Some(of) } else { None });
    draws().next().is_some() && task.size(ROWS).is_multiple_of(2) && draws().all(in_order)
}

/// Whether the largest input runs from row to row rather than along one.
fn in_columns(task: &Task) -> bool {
    let largest = task.tracks[..task.inputs].iter().max_by_key(|track| task.span(track).len());
    let across = |track: &Track| distance(track.innermost(ROWS)) < distance(track.innermost(ALONG));
    largest.is_some_and(across) && !task.program.revisits_rows()
}

/// For so many `packs` of rows, each of this `length`.
fn column_lanes(packs: usize, length: usize, machine: &Machine) -> usize {
    // Few short rows are bound by latency, so more lanes share them, and fewer slots.
    let slots = if length <= CHAIN && packs * length <= machine.resident { 4 } else { WARP / 2 };
    let room = WORKGROUP / packs.next_power_of_two().min(slots);
    room.min(2 * machine.resident / packs).min(length / machine.unroll).next_power_of_two()
}

/// Whether a track takes a new element at each point of a pack. The few results of a reduction are written one by
/// one, wherever they lie.
fn moves(task: &Task, track: usize, walk: usize) -> bool {
    let store = track.checked_sub(task.inputs).and_then(|output| task.program.stores.get(output));
    let is_scattered = store.is_some_and(|store| store.per_row) && task.program.stages() > 0;
    task.tracks[track].innermost(walk) != 0 && !is_scattered
}

/// The points of the innermost axis of `walk` that every operand can move together.
fn pack_width(task: &Task, walk: usize) -> usize {
    let inner = task.shape[walk].len() - 1;
    let moving = || {
        task.operands()
            .iter()
            .enumerate()
            .filter(|&(index, _)| moves(task, index, walk))
            .map(|(_, track)| track)
    };
    let Some(size) = moving().map(|track| track.dtype.size()).max() else { return 1 };
    let width = PACK_BYTES / size.max(2);
    let aligned = |track: &Track| {
        let others = track.strides[walk][..inner].iter().chain(&track.strides[1 - walk]);
        let mut steps = others.map(|stride| stride.unsigned_abs()).chain([track.offset]);
        track.innermost(walk) == 1 && steps.all(|step| step.is_multiple_of(width))
    };
    let counts_up = task.tracks[task.operands().len()..].iter().all(|counter| counter.innermost(walk) <= 1);
    if task.shape[walk][inner].is_multiple_of(width) && counts_up && moving().all(aligned) {
        width
    } else {
        1
    }
}

/// Counts the innermost axis of `walk` in packs, and gives their width.
fn pack(task: &mut Task, walk: usize, access: &mut [Access]) -> usize {
    let (inner, width) = (task.shape[walk].len() - 1, pack_width(task, walk));
    if width == 1 {
        return 1;
    }
    for (index, access) in access.iter_mut().enumerate() {
        *access = if moves(task, index, walk) { Access::Packed } else { Access::Single };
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

/// In plain instructions.
fn code_size(program: &Program) -> usize {
    program.instructions.iter().map(|step| if let Expr::Random(_) = step.expr { 16 } else { 1 }).sum()
}
