//! Rows that stay in registers from pass to pass: how many of their points a thread keeps.

use smallvec::{SmallVec, smallvec};
use unipool_ir::{Expr, Program};

use crate::strategy::{CODE, WARP};
use crate::task::{ALONG, Task};
use crate::{Machine, WORKGROUP};

/// The longest rows of a kernel that sums their columns. The machine must have 512 threads in a workgroup, and no
/// windows.
pub const SUMMED_COLUMNS: usize = 512 * 16;

/// What a thread's indices, folds and work for the whole row cost, in points.
const OVERHEAD: usize = 12;

#[derive(Clone, Copy)]
pub(crate) struct Held {
    /// Those that each thread keeps.
    pub points: usize,
    pub lanes: usize,
    /// The most in a workgroup that leave each so many registers.
    pub threads: usize,
}

impl Held {
    /// For a `task` that revisits its rows, which are in packs of `width`.
    pub(crate) fn choose(task: &Task, width: usize, machine: &Machine) -> Option<Self> {
        let (program, length) = (&*task.program, task.size(ALONG) * width);
        let sums = program.stores.iter().filter(|store| store.per_column).count();
        let words = words_kept(program) + sums;
        let with = |points: usize| {
            let threads = match words * points {
                0..=32 if sums == 0 => machine.threads,
                0..=128 => 2 * WORKGROUP,
                _ => WORKGROUP,
            };
            let lanes = length.div_ceil(points);
            let whole_warps = lanes > WARP && machine.threads > WORKGROUP;
            Self {
                points,
                threads,
                lanes: if whole_warps { lanes.next_multiple_of(WARP) } else { lanes.next_power_of_two() },
            }
        };
        let fits = |held: &Self, most_words: usize, most_code: usize| {
            words * held.points <= most_words
                && program.instructions.len() * held.points <= most_code
                && held.lanes <= held.threads
        };
        // Few rows are bound by latency, and many by what each thread costs beside its points.
        if sums == 0 && (machine.cores.is_none() || task.points() * width < 8 * machine.resident) {
            return [16, 8].map(with).into_iter().find(|held| fits(held, 32, 2 * CODE));
        }
        let roomy = [8, 16, 24, 32].map(with).into_iter().filter(|held| {
            // Few warps hide each other's waits only if they share no barrier.
            let most_words = if sums == 0 {
                96
            } else if held.lanes > WARP {
                128
            } else {
                192
            };
            // A few lanes would read too little of each cache line at once.
            let may_have_more = held.lanes >= WARP / 2 && held.points <= machine.unroll * width;
            fits(held, most_words, 4 * CODE) && (held.points <= 16 || may_have_more)
        });
        let best = roomy.min_by_key(|held| held.lanes * (held.points + OVERHEAD));
        best.or((sums > 0).then(|| Self { threads: 2 * WORKGROUP, ..with(16) }))
    }
}

/// The most words for each point that outlive a pass.
fn words_kept(program: &Program) -> usize {
    let steps = &program.instructions;
    // The first pass that needs each value, in which it is computed, and the last.
    let mut passes: SmallVec<[(u8, u8); 64]> = smallvec![(u8::MAX, 0); steps.len()];
    let need = |(first, last): &mut (u8, u8), pass: u8| (*first, *last) = (pass.min(*first), pass.max(*last));
    program.stores.iter().for_each(|store| need(&mut passes[store.value], steps[store.value].stage));
    for (value, step) in steps.iter().enumerate().rev() {
        let pass = if let Expr::Reduce(..) = step.expr { step.stage - 1 } else { passes[value].0 };
        step.expr.operands().for_each(|operand| need(&mut passes[operand], pass));
    }
    let words_kept = |pass: u8| {
        let values = steps.iter().zip(&passes);
        let kept = values.filter(|&(step, &(first, last))| !step.per_row && first < pass && pass <= last);
        kept.map(|(step, _)| step.dtype.size().div_ceil(4)).sum::<usize>()
    };
    (1..=program.stages()).map(words_kept).max().unwrap_or(0)
}
