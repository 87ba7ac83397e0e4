//! Merges the products of one array of a few rows with the work before and after them.
//!
//! In a decoded token that makes one kernel of a norm, the products for queries, keys and values, their biases,
//! RoPE and the writes to the cache; and another of a norm, two products and the gate between them.

use std::sync::Arc;

use smallvec::SmallVec;
use unipool_ir::{AxisSet, Dtype, Linear, Primitive, Routine};

use super::chain::{Chain, Links, Places};
use super::emit::Writer;
use super::guard::Question;
use super::limits;
use super::prune::Graph;
use super::task::{BranchWork, Columns, Extent, FusedWork, LinearWork, Steps, Task, Work};

/// The most tasks that are moved up to make an input in time, such as the transposes of weights.
const MAX_HOISTED: usize = 24;
/// The readers of some rows that are looked at for siblings, which keeps planning linear in the graph.
const MAX_SEARCHED: usize = 32;

/// Products that will run in one place, that of their prologue or else of the first of them.
struct Cluster {
    place: usize,
    parts: Places,
    hoisted: Places,
    outputs: Steps,
    work: Arc<LinearWork>,
    /// With the steps that it stores.
    prologue: Option<(Box<FusedWork>, Steps)>,
}

pub(super) fn merge_products(graph: &Graph, tasks: Vec<Task>, writer: &mut Writer) -> Vec<Task> {
    let products: Vec<usize> = (0..tasks.len()).filter(|&place| has_few_rows(graph, &tasks[place])).collect();
    if products.is_empty() {
        return tasks;
    }
    let mut links = Links::new(graph, &tasks);
    let mut clusters = Vec::new();
    for &place in &products {
        let Some(cluster) =
            links.moved[place].is_none().then(|| Cluster::new(&links, place, &products, writer)).flatten()
        else {
            continue;
        };
        let prologue = cluster.prologue.as_ref().map(|_| &cluster.place);
        cluster
            .parts
            .iter()
            .chain(&cluster.hoisted)
            .chain(prologue)
            .for_each(|&part| links.moved[part] = Some(cluster.place));
        clusters.push(cluster);
    }
    clusters.sort_unstable_by_key(|cluster| cluster.place);
    let mut merged = Vec::with_capacity(tasks.len());
    let mut tasks: Vec<Option<Task>> = tasks.into_iter().map(Some).collect();
    let mut done = 0;
    for cluster in clusters {
        merged.extend(tasks[done..cluster.place].iter_mut().filter_map(Option::take));
        done = cluster.place;
        merged.extend(cluster.hoisted.iter().filter_map(|&place| tasks[place].take()));
        merged.push(cluster.into_task(&mut tasks));
    }
    merged.extend(tasks.into_iter().flatten());
    merged
}

fn has_few_rows(graph: &Graph, task: &Task) -> bool {
    let Some(step) = task.step() else { return false };
    let has_one_matrix = match graph.flat.primitive(step) {
        Some(Primitive::Routine(Routine::Matmul { .. })) => graph.rank(task.inputs[1]) == 2,
        Some(Primitive::Routine(Routine::QuantizedMatmul(_))) => true,
        _ => return false,
    };
    let spec = graph.flat.spec(step);
    has_one_matrix
        && (spec.dtype == Dtype::F32 || spec.dtype.is_half())
        && !spec.shape.contains(&0)
        && graph.ask(Question::HasFewRows { step, most: limits(task.stream).linear_rows })
}

/// A cluster being put together.
struct Builder<'a> {
    links: &'a Links<'a>,
    place: usize,
    hoisted: Places,
}

impl Cluster {
    /// The cluster that starts with the product at `first`, unless that would have nothing to do but multiply.
    fn new(links: &Links, first: usize, candidates: &[usize], writer: &mut Writer) -> Option<Self> {
        let (flat, leader) = (links.graph.flat, &links.tasks[first]);
        let rows = leader.inputs[0];
        let mut builder = Builder { links, place: first, hoisted: Places::new() };
        let mut prologue = links.producers[rows].filter(|&place| can_be_prologue(links, place, leader));
        if let Some(place) = prologue {
            builder.place = place;
            if !builder.accept(&leader.inputs[1..]) {
                (builder.place, prologue) = (first, None);
            }
        }
        let format = |task: &Task| match flat.primitive(task.members[0]) {
            Some(Primitive::Routine(Routine::QuantizedMatmul(format))) => Some(format),
            _ => None,
        };
        let (mut products, mut parts, mut sources) =
            (Steps::new(), Places::new(), SmallVec::<[Columns; 4]>::new());
        let later =
            &links.readers[rows][links.readers[rows].partition_point(|&place| (place as usize) < first)..];
        for place in later.iter().take(MAX_SEARCHED).map(|&place| place as usize) {
            let task = &links.tasks[place];
            if sources.len() == Linear::MAX_BRANCHES {
                break;
            }
            let is_sibling = candidates.binary_search(&place).is_ok()
                && links.moved[place].is_none()
                && (task.inputs[0], task.stream, format(task)) == (rows, leader.stream, format(leader));
            if is_sibling && builder.accept(&task.inputs[1..]) {
                let slices = column_slices(links, task, Linear::MAX_BRANCHES - sources.len());
                let steps = if slices.is_empty() { &[place][..] } else { &slices };
                sources.extend(
                    steps.iter().map(|&place| Columns {
                        matrix: products.len(),
                        step: links.tasks[place].members[0],
                    }),
                );
                products.push(task.members[0]);
                parts.extend(slices.into_iter().chain([place]));
            }
        }
        let is_plain = parts.len() == 1;
        let is_read_apart = flat.wanted[rows] || links.readers[rows].len() > products.len();
        let (mut branches, mut outputs, known) =
            (Vec::with_capacity(sources.len()), Steps::new(), parts.len());
        while !sources.is_empty() {
            let (branch, chain) = builder.branch(&mut sources, writer);
            branches.push(branch);
            parts.extend(chain.places);
            outputs.extend(chain.outputs);
        }
        if products.is_empty() || is_plain && parts.len() == known && prologue.is_none() {
            return None;
        }
        parts.sort_unstable();
        let prologue =
            prologue.and_then(|place| links.group(place)).map(|work| as_prologue(work, rows, is_read_apart));
        let work = Arc::new(LinearWork { rows, products, branches });
        Some(Self { place: builder.place, parts, hoisted: builder.hoisted, outputs, work, prologue })
    }

    fn into_task(self, tasks: &mut [Option<Task>]) -> Task {
        let mut take = |place: usize| tasks[place].take().expect("a task is in one cluster");
        let mut parts: Vec<Task> = self.parts.iter().map(|&place| take(place)).collect();
        let Some((prologue, mut outputs)) = self.prologue else {
            return Task::merged(parts, self.outputs, Work::Linear(self.work, None));
        };
        outputs.extend_from_slice(&self.outputs);
        let rest = match parts.len() {
            1 => parts.remove(0),
            _ => Task::merged(parts, self.outputs, Work::Linear(self.work.clone(), None)),
        };
        let parts = vec![take(self.place), rest];
        Task::merged(parts, outputs, Work::Linear(self.work, Some(prologue)))
    }
}

impl<'a> Builder<'a> {
    /// Whether these steps can be had before the cluster runs, if need be by moving cheap tasks up.
    fn accept(&mut self, steps: &[usize]) -> bool {
        let known = self.hoisted.len();
        let is_ready = steps.iter().all(|&step| self.hoist(step, MAX_HOISTED));
        self.hoisted.truncate(if is_ready { usize::MAX } else { known });
        is_ready
    }

    fn hoist(&mut self, step: usize, depth: usize) -> bool {
        let links = self.links;
        let Some(place) = links.producers[step] else { return true };
        if links.moved[place].unwrap_or(place) < self.place || self.hoisted.contains(&place) {
            return true;
        }
        let task = &links.tasks[place];
        let is_cheap = match task.work {
            Work::Step => links.graph.flat.view(task.members[0]).is_some(),
            // Weights that are computed would otherwise all be held at once.
            _ => !task.outputs.iter().any(|&output| links.graph.ask(Question::IsLarge(output))),
        };
        let can_move = is_cheap && place != self.place && links.moved[place].is_none() && depth > 0;
        let moves = can_move
            && task.inputs.iter().all(|&input| self.hoist(input, depth - 1))
            && self.hoisted.len() < MAX_HOISTED;
        self.hoisted.extend(moves.then_some(place));
        moves
    }

    /// The branch of the first of `sources`, and of any other that the same map reads. It takes those out.
    fn branch(
        &mut self,
        sources: &mut SmallVec<[Columns; 4]>,
        writer: &mut Writer,
    ) -> (BranchWork, Chain<'a>) {
        let (links, graph) = (self.links, self.links.graph);
        let mut own = SmallVec::<[Columns; 2]>::from_slice(&[sources.remove(0)]);
        let mut chain = Chain::default();
        chain.outputs.push(own[0].step);
        let mut reads = Steps::from_slice(&[own[0].step]);
        if let Some((mut views, place, read)) = links.next(own[0].step)
            && let Some(map) = links.group(place).filter(|map| map.reduced.is_empty())
        {
            let mut taps = Steps::from_slice(&[read]);
            let meets = |(other, source): (usize, &Columns)| {
                Some((other, links.next(source.step).filter(|next| next.1 == place)?))
            };
            let partner = sources.iter().enumerate().find_map(meets);
            taps.extend(partner.as_ref().map(|(_, next)| next.2));
            let others: Steps =
                links.tasks[place].inputs.iter().copied().filter(|input| !taps.contains(input)).collect();
            if taps.iter().all(|&tap| graph.same_shape(tap, map.space)) && self.accept(&others) {
                if let Some((other, (more_views, ..))) = partner {
                    own.push(sources.remove(other));
                    views.extend(more_views);
                }
                views.push(place);
                (chain.places, chain.map, chain.outputs, reads) =
                    (views, Some(map), links.tasks[place].outputs.clone(), taps);
            }
        }
        links.extend(&mut chain, |_| own.len() == 1, Some(self.place), |steps| self.accept(steps));
        let dtype = graph.flat.spec(own[0].step).dtype;
        let tap = |&read: &usize| {
            let first = writer.tap(dtype);
            (read, [first, if chain.rotates() { writer.tap(dtype) } else { first }])
        };
        let given: SmallVec<[_; 2]> = reads.iter().map(tap).collect();
        (BranchWork { sources: own, epilogue: chain.compose(graph, writer, &given) }, chain)
    }
}

fn can_be_prologue(links: &Links, place: usize, product: &Task) -> bool {
    let rows = product.inputs[0];
    let fits = |work: &FusedWork| {
        let last = AxisSet::EMPTY.with(links.graph.rank(rows) - 1);
        work.stores.iter().any(|store| (store.step, store.extent) == (rows, Extent::Point))
            && [AxisSet::EMPTY, last].contains(&work.reduced)
    };
    links.moved[place].is_none()
        && links.tasks[place].stream == product.stream
        && links.group(place).is_some_and(fits)
}

/// `work` with a first store of `rows` that goes to no memory, and the steps that it does store.
fn as_prologue(work: &FusedWork, rows: usize, keeps_rows: bool) -> (Box<FusedWork>, Steps) {
    let mut work = Box::new(work.clone());
    let own = work.stores.iter().position(|store| store.step == rows).expect("it makes the rows");
    let stores = &mut Arc::make_mut(&mut work.program).stores;
    stores.insert(0, stores[own]);
    if !keeps_rows {
        stores.remove(own + 1);
        work.stores.remove(own);
    }
    let outputs = work.stores.iter().map(|store| store.step).collect();
    (work, outputs)
}

/// The slices of its columns that are all that reads a product of joined weights, if there is room for them
/// and some lead on to more work.
fn column_slices(links: &Links, product: &Task, room: usize) -> Places {
    let (graph, step) = (links.graph, product.members[0]);
    let readers: Places = links.readers[step].iter().map(|&place| place as usize).collect();
    let slice = |&place: &usize| {
        let task = &links.tasks[place];
        task.step().filter(|&slice| {
            links.moved[place].is_none()
                && task.stream == product.stream
                && matches!(graph.flat.view(slice), Some(unipool_ir::View::Slice(_)))
                && !graph.flat.spec(slice).shape.contains(&0)
                && graph.ask(Question::TakesColumns(slice))
        })
    };
    let slices: Option<Steps> = (readers.len() <= room && !graph.flat.wanted[step])
        .then(|| readers.iter().map(slice).collect())
        .flatten();
    let leads_on =
        |&slice: &usize| links.next(slice).is_some_and(|(_, place, _)| links.tasks[place].fused().is_some());
    if slices.is_some_and(|slices| slices.iter().any(leads_on)) { readers } else { Places::new() }
}
