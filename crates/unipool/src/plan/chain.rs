//! Fusion across views: a map, a rotation and a write into a slice of another array become one kernel.
//!
//! The groups of [`fuse`](super::fuse) share one shape. Here values need only keep their row-major order, and
//! whether strides can express that shows when the task is lowered.

use std::ops::Range;

use smallvec::SmallVec;
use unipool_ir::{AxisSet, Expr, Primitive, Value};

use super::emit::Writer;
use super::guard::Question;
use super::prune::Graph;
use super::task::{Access, Extent, FusedWork, Steps, Task, Work};
use super::{Rotation, limits};

/// The views of views that are followed to their readers.
const MAX_VIEWS: usize = 8;

/// Places in the list of tasks.
pub(super) type Places = SmallVec<[usize; 8]>;

/// A list of tasks that is being merged, with who makes and who reads each step.
pub(super) struct Links<'a> {
    pub(super) graph: &'a Graph<'a>,
    pub(super) tasks: &'a [Task],
    pub(super) producers: Vec<Option<usize>>,
    pub(super) readers: Vec<SmallVec<[u32; 4]>>,
    /// Where each task has been moved to.
    pub(super) moved: Vec<Option<usize>>,
}

/// Tasks that follow each other, each the only reader of the one before.
#[derive(Default)]
pub(super) struct Chain<'a> {
    pub(super) places: Places,
    pub(super) map: Option<&'a FusedWork>,
    rotation: Option<usize>,
    update: Option<usize>,
    /// The results of its last task.
    pub(super) outputs: Steps,
}

impl<'a> Links<'a> {
    pub(super) fn new(graph: &'a Graph<'a>, tasks: &'a [Task]) -> Self {
        let mut producers = vec![None; graph.flat.len()];
        let mut readers: Vec<SmallVec<[u32; 4]>> = (0..graph.flat.len()).map(|_| SmallVec::new()).collect();
        for (place, task) in tasks.iter().enumerate() {
            task.outputs.iter().for_each(|&output| producers[output] = Some(place));
            for &input in &task.inputs {
                if readers[input].last() != Some(&(place as u32)) {
                    readers[input].push(place as u32);
                }
            }
        }
        Self { graph, tasks, producers, readers, moved: vec![None; tasks.len()] }
    }

    /// The one task that reads `step`, perhaps through views: those, that task, and what it reads.
    pub(super) fn next(&self, mut step: usize) -> Option<(Places, usize, usize)> {
        let stream = self.tasks[self.producers[step]?].stream;
        let mut views = Places::new();
        loop {
            let &[place] = &self.readers[step][..] else { return None };
            let (place, task) = (place as usize, &self.tasks[place as usize]);
            if self.graph.flat.wanted[step] || self.moved[place].is_some() || task.stream != stream {
                return None;
            }
            match task.step().filter(|&view| self.graph.keeps_order(view)) {
                Some(view) => step = view,
                None => return Some((views, place, step)),
            }
            views.push(place);
        }
    }

    /// Whether a task in these `places` may read `step` or a view of it. An update that overtook it would have to copy.
    fn is_read_between(&self, step: usize, places: Range<usize>, depth: usize) -> bool {
        self.readers[step].iter().map(|&reader| reader as usize).any(|reader| {
            match self.tasks[reader].step().filter(|&view| self.graph.flat.view(view).is_some()) {
                _ if places.contains(&self.moved[reader].unwrap_or(reader)) => true,
                Some(view) => depth == 0 || self.is_read_between(view, places.clone(), depth - 1),
                None => false,
            }
        })
    }

    /// The work of a task that is a group of steps, if it does not depend on the index of a point.
    pub(super) fn group(&self, place: usize) -> Option<&'a FusedWork> {
        let task = &self.tasks[place];
        task.fused().filter(|work| work.rotation.is_none() && work.counters.is_empty())
    }

    /// Adds the rotation, if that `may_rotate`, and the slice update that follow `chain`, as far as `accept`
    /// takes their other inputs. `runs_at` is where the chain will run, if that is before its end.
    pub(super) fn extend(
        &self,
        chain: &mut Chain,
        may_rotate: impl Fn(usize) -> bool,
        runs_at: Option<usize>,
        mut accept: impl FnMut(&[usize]) -> bool,
    ) {
        let flat = self.graph.flat;
        while let (&[tip], None) = (&chain.outputs[..], chain.update)
            && let Some((views, place, read)) = self.next(tip)
            && let &[step] = &self.tasks[place].members[..]
        {
            match (flat.operands(step), flat.primitive(step)) {
                ([x, others @ ..], _) if flat.rotation(step).is_some() && chain.rotation.is_none() => {
                    if *x != read || others.contains(&read) || !may_rotate(step) || !accept(others) {
                        return;
                    }
                    chain.rotation = Some(step);
                }
                (&[target, _], Some(Primitive::SliceUpdate(_)))
                    if target != read
                        && runs_at
                            .is_none_or(|early| !self.is_read_between(target, early..place, MAX_VIEWS))
                        && self.graph.ask(Question::FillsSlice(step))
                        && accept(&[target]) =>
                {
                    chain.update = Some(step);
                }
                _ => return,
            }
            chain.places.extend(views.into_iter().chain([place]));
            chain.outputs[0] = step;
        }
    }
}

impl Chain<'_> {
    /// One kernel for all of it. The values of some steps are `given`, for both features of a pair if it rotates.
    /// Without a map there is one, from which the chain starts.
    pub(super) fn compose(
        &self,
        graph: &Graph,
        writer: &mut Writer,
        given: &[(usize, [Value; 2])],
    ) -> FusedWork {
        let flat = graph.flat;
        let extents = if self.rotates() { [Extent::Half(0), Extent::Half(1)] } else { [Extent::Point; 2] };
        let mut results: SmallVec<[(usize, [Value; 2]); 2]> = match self.map {
            Some(map) => {
                map.stores.iter().map(|store| store.step).zip(inline(writer, map, extents, given)).collect()
            }
            None => SmallVec::from_slice(given),
        };
        let mut space = self.map.map_or(results[0].0, |map| map.space);
        if let Some(rotation) = self.rotation {
            results[0] = (rotation, Rotation::emit(flat, rotation, writer, results[0].1));
            space = rotation;
        } else if let Some(update) = self.update {
            space = flat.operands(update)[1];
        }
        for (step, values) in results {
            for side in 0..1 + usize::from(self.rotates()) {
                writer.store(Access { step, over: space, extent: extents[side] }, values[side]);
            }
        }
        let reduces = self.map.is_some_and(|map| !map.reduced.is_empty());
        let mut work =
            writer.finish(space, if reduces { AxisSet::EMPTY.with(2) } else { AxisSet::EMPTY }, self.update);
        work.rotation = self.rotation;
        work
    }

    pub(super) fn rotates(&self) -> bool {
        self.rotation.is_some()
    }
}

/// Writes the program of `map` for each of the two extents, sharing what they have in common. A reduction runs
/// over both.
fn inline(
    writer: &mut Writer,
    map: &FusedWork,
    extents: [Extent; 2],
    given: &[(usize, [Value; 2])],
) -> SmallVec<[[Value; 2]; 2]> {
    let program = &map.program;
    let mut values = SmallVec::<[[Value; 2]; 32]>::new();
    for instruction in &program.instructions {
        let dtype = instruction.dtype;
        values.push(match instruction.expr {
            Expr::Load(input) => match given.iter().find(|(step, _)| *step == map.loads[input].step) {
                Some(&(_, values)) => values,
                None => extents.map(|extent| writer.load(Access { extent, ..map.loads[input] }, dtype)),
            },
            Expr::Constant(constant) => [writer.constant(map.constants[constant], dtype); 2],
            Expr::Reduce(op, value) => {
                let both = writer.binary(op.combine(), values[value][0], values[value][1], dtype);
                [writer.builder.push(Expr::Reduce(op, both), dtype); 2]
            }
            expr => match [0, 1].map(|side| expr.map_operands(|operand| values[operand][side])) {
                [first, second] if first == second => [writer.builder.push(first, dtype); 2],
                sides => sides.map(|expr| writer.builder.push(expr, dtype)),
            },
        });
    }
    program.stores.iter().map(|store| values[store.value]).collect()
}

/// Merges each group or rotation with the chain that follows it, in the place of that chain's end.
pub(super) fn merge_chains(graph: &Graph, tasks: Vec<Task>, writer: &mut Writer) -> Vec<Task> {
    let flat = graph.flat;
    let can_end = |task: &Task| {
        let step = task.members[0];
        flat.rotation(step).is_some() || matches!(flat.primitive(step), Some(Primitive::SliceUpdate(_)))
    };
    if !tasks.iter().any(can_end) {
        return tasks;
    }
    let mut links = Links::new(graph, &tasks);
    let mut merges = Vec::new();
    for place in 0..tasks.len() {
        let Some((chain, work)) =
            links.moved[place].is_none().then(|| chain_from(&links, place, writer)).flatten()
        else {
            continue;
        };
        chain.places.iter().for_each(|&part| links.moved[part] = chain.places.last().copied());
        merges.push((chain.places, chain.outputs, work));
    }
    let mut tasks: Vec<Option<Task>> = tasks.into_iter().map(Some).collect();
    for (places, outputs, work) in merges {
        let parts = places.iter().filter_map(|&place| tasks[place].take()).collect();
        tasks[places[places.len() - 1]] = Some(Task::merged(parts, outputs, Work::Fused(Box::new(work))));
    }
    tasks.into_iter().flatten().collect()
}

fn chain_from<'a>(links: &Links<'a>, place: usize, writer: &mut Writer) -> Option<(Chain<'a>, FusedWork)> {
    let (graph, task) = (links.graph, &links.tasks[place]);
    let work = task.fused().filter(|work| !matches!(work.stores[0].extent, Extent::Row { .. }))?;
    let limits = limits(task.stream);
    let is_simple = work.counters.is_empty() && work.loads.iter().all(|load| load.extent == Extent::Point);
    let may_rotate = |rotation: usize| {
        let last = || AxisSet::EMPTY.with(graph.rank(work.space) - 1);
        is_simple
            && 2 * work.loads.len() + 4 <= limits.operands
            && 2 * work.program.instructions.len() + Rotation::INSTRUCTIONS <= limits.instructions
            && (work.reduced.is_empty()
                || work.reduced == last() && graph.ask(Question::SameColumns(work.space, rotation)))
    };
    let mut chain = Chain {
        places: Places::from_slice(&[place]),
        map: Some(work),
        outputs: task.outputs.clone(),
        ..Chain::default()
    };
    links.extend(&mut chain, may_rotate, None, |_| true);
    if chain.rotates() {
        let work = chain.compose(graph, writer, &[]);
        return Some((chain, work));
    }
    let part = graph.flat.operands(chain.update?)[1];
    // Strides can always express the splitting of an axis, but not always a merging.
    let is_finer = is_simple && work.reduced.is_empty() && graph.rank(part) > graph.rank(work.space);
    let work =
        FusedWork { update: chain.update, space: if is_finer { part } else { work.space }, ..work.clone() };
    Some((chain, work))
}
