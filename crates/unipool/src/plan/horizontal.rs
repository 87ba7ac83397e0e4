//! Horizontal fusion: independent kernels with one program become one launch.
//!
//! Only *tails* are moved, which no product or other routine waits for: an optimizer's updates, the norms that
//! clip gradients, running statistics. They are put off for as long as that holds little memory, and then run
//! level by level.

use rustc_hash::FxHashMap;
use unipool_ir::{Horizontal, Primitive, Program, Routine};

use super::guard::Question;
use super::prune::Graph;
use super::task::{FusedWork, Task, Work};
use crate::graph::Op;

/// Fewer kernels are not worth compiling their program a second time.
pub(super) const MIN_MEMBERS: usize = 3;
/// The most large intermediates that are kept for tails while other kernels run.
const MAX_HELD: usize = 32;

pub(super) fn merge_tails(graph: &Graph, tasks: Vec<Task>) -> Vec<Task> {
    let is_tail = tails(graph, &tasks);
    let mut counts = FxHashMap::<&Program, usize>::default();
    let candidates = tasks.iter().zip(&is_tail).filter(|(_, is_tail)| **is_tail);
    candidates
        .filter_map(|(task, _)| member(task))
        .for_each(|work| *counts.entry(&work.program).or_default() += 1);
    if counts.values().all(|&count| count < MIN_MEMBERS) {
        return tasks;
    }
    let mut last_readers = vec![0; graph.flat.len()];
    for (place, task) in tasks.iter().enumerate().filter(|&(place, _)| is_tail[place]) {
        task.inputs.iter().for_each(|&input| last_readers[input] = place);
    }
    let (levels, done) = (vec![0; graph.flat.len()], Vec::with_capacity(tasks.len()));
    let mut queue = Queue { graph, last_readers, levels, waiting: Vec::new(), held: 0, done };
    for (place, task) in tasks.into_iter().enumerate() {
        let level = task.inputs.iter().map(|&input| queue.levels[input]).max().unwrap_or(0);
        match is_tail[place].then(|| queue.held_by(&task, place, level)).flatten() {
            Some(held) => {
                task.outputs.iter().for_each(|&output| queue.levels[output] = level + 1);
                queue.held += held;
                queue.waiting.push((level, task));
            }
            None => {
                if level > 0 || queue.held >= MAX_HELD {
                    queue.flush();
                }
                queue.done.push(task);
            }
        }
    }
    queue.flush();
    queue.done
}

/// The work of a task that can share a launch.
pub(super) fn member(task: &Task) -> Option<&FusedWork> {
    task.fused().filter(|work| task.parts.is_empty() && work.rotation.is_none())
}

/// Whether each task is a tail. One that reads the target of an update is not: the update would have to copy.
pub(super) fn tails(graph: &Graph, tasks: &[Task]) -> Vec<bool> {
    let flat = graph.flat;
    let root = |mut step: usize| {
        while flat.view(step).is_some() {
            step = flat.operands(step)[0];
        }
        step
    };
    let (mut is_awaited, mut is_updated) = (vec![false; flat.len()], vec![false; flat.len()]);
    let mut is_tail = vec![false; tasks.len()];
    for (place, task) in tasks.iter().enumerate().rev() {
        let only_moves =
            |step| matches!(flat.primitive(step), Some(Primitive::View(_) | Primitive::Concatenate(_)));
        is_tail[place] = (member(task).is_some() || task.step().is_some_and(only_moves))
            && !task.outputs.iter().any(|&output| is_awaited[output])
            && !task.inputs.iter().any(|&input| is_updated[root(input)]);
        if is_tail[place] {
            continue;
        }
        task.inputs.iter().for_each(|&input| is_awaited[input] = true);
        for &step in &task.members {
            let targets = match flat.op(step) {
                Some(Op::Call(_)) => flat.operands(step),
                Some(Op::Primitive(
                    Primitive::SliceUpdate(_) | Primitive::Routine(Routine::Scatter { .. }),
                )) => &flat.operands(step)[..1],
                _ => &[],
            };
            targets.iter().for_each(|&target| is_updated[root(target)] = true);
        }
    }
    is_tail
}

struct Queue<'a> {
    graph: &'a Graph<'a>,
    /// The last tail to read each step.
    last_readers: Vec<usize>,
    /// For the result of a waiting task, one more than its level; else zero.
    levels: Vec<usize>,
    /// Each with its level: the longest chain of waiting tasks that it follows.
    waiting: Vec<(usize, Task)>,
    /// The large intermediates that only these keep alive.
    held: usize,
    done: Vec<Task>,
}

impl Queue<'_> {
    /// How many large intermediates a tail would keep alive by waiting, unless it should not wait.
    fn held_by(&self, task: &Task, place: usize, level: usize) -> Option<usize> {
        let (graph, flat) = (self.graph, self.graph.flat);
        let is_large_intermediate =
            |step: usize| !flat.is_leaf(step) && !graph.is_shown[step] && graph.ask(Question::IsLarge(step));
        // A whole level's results exist together.
        if task.outputs.iter().any(|&output| is_large_intermediate(output)) {
            return None;
        }
        let Some(work) = member(task) else { return (level > 0).then_some(0) };
        let frees = |&&input: &&usize| self.last_readers[input] == place && is_large_intermediate(input);
        match task.inputs.iter().filter(frees).count() {
            0 => Some(0),
            held => (work.reduced.is_empty() && !graph.ask(Question::IsHuge(work.space))).then_some(held),
        }
    }

    fn flush(&mut self) {
        let mut sets: Vec<(usize, Vec<Task>)> = Vec::new();
        let mut open = FxHashMap::default();
        for (level, task) in self.waiting.drain(..) {
            task.outputs.iter().for_each(|&output| self.levels[output] = 0);
            let key = member(&task)
                .map(|work| (level, task.stream.map(|stream| stream.index()), work.program.clone()));
            let known = key.as_ref().and_then(|key| open.get(key)).copied();
            match known.filter(|&set: &usize| sets[set].1.len() < Horizontal::MAX_MEMBERS) {
                Some(set) => sets[set].1.push(task),
                None => {
                    open.extend(key.map(|key| (key, sets.len())));
                    sets.push((level, vec![task]));
                }
            }
        }
        self.held = 0;
        sets.sort_by_key(|set| set.0);
        for (_, parts) in sets {
            if parts.len() < MIN_MEMBERS {
                self.done.extend(parts);
            } else {
                let outputs = parts.iter().flat_map(|part| &part.outputs).copied().collect();
                self.done.push(Task::merged(parts, outputs, Work::Horizontal));
            }
        }
    }
}
