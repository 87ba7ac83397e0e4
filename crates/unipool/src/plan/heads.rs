//! Horizontal fusion of *heads*: small kernels that need nothing but leaves.
//!
//! Each layer of a model has a few, such as the next offset of its cache, or the exponential of a decay. Alone, each would
//! make a product wait for a launch. Those of one program run together instead, before all else.

use rustc_hash::FxHashMap;
use unipool_ir::{Horizontal, Primitive, Program};

use super::guard::Question;
use super::horizontal::{MIN_MEMBERS, member, tails};
use super::prune::Graph;
use super::task::{Task, Work};

/// The most that are moved, which bounds the memory of their results.
const MAX_HEADS: usize = 4 * Horizontal::MAX_MEMBERS;

pub(super) fn merge_heads(graph: &Graph, tasks: Vec<Task>) -> Vec<Task> {
    let flat = graph.flat;
    let is_fused_of_leaves = |task: &&Task| {
        member(task).is_some()
            && task.inputs.iter().all(|&input| flat.is_leaf(input) || flat.view(input).is_some())
    };
    // A leaf may still be on its way from a rank that waits for this one.
    let communicates = |step| matches!(flat.primitive(step), Some(Primitive::Collective(_)));
    if flat.pinned > 0
        || tasks.iter().filter(is_fused_of_leaves).nth(MIN_MEMBERS - 1).is_none()
        || (0..flat.len()).any(communicates)
    {
        return tasks;
    }
    let is_tail = tails(graph, &tasks);
    // Of leaves and their views: the task that makes each, if any.
    let mut ready: Vec<Option<Option<usize>>> =
        (0..flat.len()).map(|step| flat.is_leaf(step).then_some(None)).collect();
    let (mut sets, mut open, mut count) =
        (Vec::<Vec<usize>>::new(), FxHashMap::<(_, &Program), usize>::default(), 0);
    for (place, task) in tasks.iter().enumerate() {
        if is_tail[place] || !task.inputs.iter().all(|&input| ready[input].is_some()) {
            continue;
        }
        if let Some(view) = task.step().filter(|&step| is_free_view(graph, step)) {
            ready[view] = Some(Some(place));
        } else if let Some(work) = member(task)
            && count < MAX_HEADS
            && !task.outputs.iter().chain([&work.space]).any(|&step| graph.ask(Question::IsLarge(step)))
        {
            let set =
                open.entry((task.stream.map(|stream| stream.index()), &work.program)).or_insert(sets.len());
            if sets.get(*set).is_none_or(|set| set.len() == Horizontal::MAX_MEMBERS) {
                *set = sets.len();
                sets.push(Vec::new());
            }
            sets[*set].push(place);
            count += 1;
        }
    }
    sets.retain(|set| set.len() >= MIN_MEMBERS);
    if sets.is_empty() {
        return tasks;
    }
    let mut views = Vec::new();
    for &input in sets.iter().flatten().flat_map(|&place| &tasks[place].inputs) {
        let source = |&place: &usize| ready[tasks[place].inputs[0]].flatten();
        views.extend(std::iter::successors(ready[input].flatten(), source));
    }
    views.sort_unstable();
    let mut tasks: Vec<Option<Task>> = tasks.into_iter().map(Some).collect();
    let mut merged: Vec<Task> = views.into_iter().filter_map(|place| tasks[place].take()).collect();
    for set in sets {
        let parts: Vec<Task> = set.into_iter().filter_map(|place| tasks[place].take()).collect();
        let outputs = parts.iter().flat_map(|part| &part.outputs).copied().collect();
        merged.push(Task::merged(parts, outputs, Work::Horizontal));
    }
    merged.extend(tasks.into_iter().flatten());
    merged
}

/// Whether it is a view that takes little memory even if its strides need a copy.
fn is_free_view(graph: &Graph, step: usize) -> bool {
    graph.flat.view(step).is_some() && !graph.ask(Question::IsLarge(graph.flat.operands(step)[0]))
}
