//! Keeps an update in place when parts of its target are read afterwards, as in `x[i] = x[i - 1]` or in the
//! gradient of `x[i] = h`.
//!
//! Such a part is taken before the update, into memory of its own. Copying the whole target instead would make a
//! loop over its rows quadratic.

use unipool_ir::{Primitive, Routine, View};

use super::chain::Links;
use super::prune::Graph;
use super::task::{Task, Work};

pub(super) fn detach_parts(graph: &Graph, mut tasks: Vec<Task>) -> Vec<Task> {
    let flat = graph.flat;
    let primitive = |task: &Task| flat.primitive(task.step()?);
    let updates = |task: &Task| {
        matches!(
            primitive(task),
            Some(Primitive::SliceUpdate(_) | Primitive::Routine(Routine::Scatter { .. }))
        )
    };
    if !tasks.iter().any(|task| updates(task) && graph.consumers[task.inputs[0]] > 1) {
        return tasks;
    }
    let Links { producers, readers, .. } = Links::new(graph, &tasks);
    let ends = ends_of_reading(graph, &tasks);
    // The place of the update before which each task must run.
    let mut deadlines = vec![None; tasks.len()];
    let mut is_settled = vec![false; flat.len()];
    for (place, update) in tasks.iter().enumerate().rev().filter(|(_, task)| updates(task)) {
        let target = update.inputs[0];
        // Only the last update of an array can have its memory.
        if flat.wanted[target] || std::mem::replace(&mut is_settled[target], true) {
            continue;
        }
        // A slice that the program holds must share bytes with any array that it holds and that is behind it.
        let is_root = flat.is_leaf(target) || !flat.node(target).op.may_share_bytes();
        let can_detach = |reader: usize| {
            let task = &tasks[reader];
            match primitive(task) {
                Some(Primitive::View(View::Slice(_))) => {
                    (is_root || !graph.is_shown[task.members[0]])
                        && !flat.spec(task.members[0]).shape.contains(&0)
                }
                Some(Primitive::Routine(Routine::Gather(_))) => {
                    task.inputs.iter().all(|&input| producers[input] < Some(place))
                }
                _ => false,
            }
        };
        let readers = readers[target].iter().map(|&reader| reader as usize);
        let late = readers.filter(|&reader| reader != place && ends[reader] >= place);
        if late.clone().all(can_detach) {
            late.for_each(|reader| deadlines[reader] = Some(place));
        }
    }
    for (task, _) in tasks.iter_mut().zip(&deadlines).filter(|(_, deadline)| deadline.is_some()) {
        if flat.view(task.members[0]).is_some() {
            task.work = Work::Detach;
        }
    }
    let mut placed: Vec<(usize, Task)> = tasks.into_iter().enumerate().collect();
    placed.sort_by_key(|&(place, _)| {
        deadlines[place].filter(|&update| update < place).map_or((place, 1), |update| (update, 0))
    });
    placed.into_iter().map(|(_, task)| task).collect()
}

/// For each task the last place at which its inputs are read through it: its own, unless it is a view.
fn ends_of_reading(graph: &Graph, tasks: &[Task]) -> Vec<usize> {
    let flat = graph.flat;
    let mut of_steps: Vec<usize> =
        flat.wanted.iter().map(|&wanted| if wanted { usize::MAX } else { 0 }).collect();
    let mut ends = vec![0; tasks.len()];
    for (place, task) in tasks.iter().enumerate().rev() {
        ends[place] =
            task.step().filter(|&step| flat.view(step).is_some()).map_or(place, |view| of_steps[view]);
        task.inputs.iter().for_each(|&input| of_steps[input] = of_steps[input].max(ends[place]));
    }
    ends
}
