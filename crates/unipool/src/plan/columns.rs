//! Fusion of sums over the rows of an array with a kernel that works along those rows.
//!
//! The backward pass of a norm has both: the gradient of its input takes sums along each row, and those of its weight,
//! its bias and the bias before it are sums of columns. One kernel reads their operands once.

use smallvec::SmallVec;
use unipool_ir::{AxisSet, Dtype, Expr, Program, ReduceOp, Value};

use super::emit::Writer;
use super::guard::Question;
use super::limits;
use super::prune::Graph;
use super::task::{Access, Extent, FusedWork, Steps, Task, Work};

/// A thread keeps each in registers, for all of its columns.
const MAX_SUMS: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Map,
    /// It revisits rows, which are the last axis.
    Rows,
    /// Its results are sums over all other axes, with no more work than rounding them.
    Columns,
}

/// Tasks of one shape with no routine between them.
#[derive(Default)]
struct Cluster {
    members: SmallVec<[(usize, Kind); 4]>,
    /// The other tasks among those that must follow them.
    followers: SmallVec<[usize; 4]>,
    /// What the members make at each point or for each row.
    made: Steps,
    /// What is there only after the kernel: the sums, and the results of the followers.
    late: Steps,
}

pub(super) fn merge_column_sums(graph: &Graph, tasks: Vec<Task>, writer: &mut Writer) -> Vec<Task> {
    let kinds: Vec<_> = tasks.iter().map(|task| kind(graph, task)).collect();
    if !kinds.contains(&Some(Kind::Rows)) || !kinds.contains(&Some(Kind::Columns)) {
        return tasks;
    }
    let mut clusters = vec![Cluster::default()];
    for (place, task) in tasks.iter().enumerate() {
        let cluster = clusters.last_mut().expect("there is always one");
        let can_move = task.fused().map_or_else(
            || task.step().is_some_and(|step| graph.flat.view(step).is_some()),
            |work| work.update.is_none(),
        );
        match kinds[place] {
            Some(kind) if cluster.accepts(graph, &tasks, place, kind) => cluster.add(task, place, kind),
            Some(kind)
                if !(cluster.has(Kind::Rows) && cluster.is_read_by(task))
                    && graph.ask(Question::IsLarge(work_of(task).space)) =>
            {
                let mut next = Cluster::default();
                next.add(task, place, kind);
                clusters.push(next);
            }
            _ if can_move && cluster.is_read_by(task) => {
                cluster.followers.push(place);
                cluster.late.extend_from_slice(&task.outputs);
            }
            _ if can_move || cluster.members.is_empty() => {}
            _ => clusters.push(Cluster::default()),
        }
    }
    let mut uses = vec![0; graph.flat.len()];
    tasks.iter().flat_map(|task| &task.inputs).for_each(|&input| uses[input] += 1);
    // Each merged task takes the place of its last part, and its followers come after it.
    let mut places: Vec<Vec<Task>> = tasks.into_iter().map(|task| vec![task]).collect();
    for cluster in clusters.iter().filter(|cluster| cluster.has(Kind::Rows) && cluster.has(Kind::Columns)) {
        let parts: Vec<Task> = cluster.members.iter().map(|&(place, _)| places[place].remove(0)).collect();
        parts.iter().flat_map(|part| &part.inputs).for_each(|&input| uses[input] -= 1);
        let work = cluster.compose(&parts, writer, |step| uses[step] > 0 || graph.flat.wanted[step]);
        parts.iter().flat_map(|part| &part.inputs).for_each(|&input| uses[input] += 1);
        let (outputs, end) = (work.stores.iter().map(|store| store.step).collect(), cluster.end());
        let mut moved = vec![Task::merged(parts, outputs, Work::Fused(Box::new(work)))];
        moved.extend(
            cluster.followers.iter().filter(|&&place| place < end).map(|&place| places[place].remove(0)),
        );
        places[end] = moved;
    }
    places.into_iter().flatten().collect()
}

fn work_of(task: &Task) -> &FusedWork {
    task.fused().expect("only fused tasks have a kind")
}

fn kind(graph: &Graph, task: &Task) -> Option<Kind> {
    let is_plain = |work: &&FusedWork| work.rotation.is_none() && work.counters.is_empty();
    let work = task.fused().filter(is_plain).filter(|_| task.parts.is_empty())?;
    let last = graph.rank(work.space).checked_sub(1).filter(|&last| last > 0)?;
    let (program, most) = (&*work.program, limits(task.stream).summed_columns);
    let kind = if most == 0 {
        return None;
    } else if work.reduced.is_empty() {
        Kind::Map
    } else if program.revisits_rows() {
        (work.reduced == AxisSet::EMPTY.with(last)).then_some(Kind::Rows)?
    } else {
        let mut totals = program.stores.iter().filter(|store| store.per_row);
        let are_sums = totals.all(|store| term(program, store.value).is_some());
        (are_sums && work.reduced == AxisSet::all(last)).then_some(Kind::Columns)?
    };
    (kind != Kind::Rows || graph.ask(Question::HasFewColumns { step: work.space, most })).then_some(kind)
}

/// What `total` is the `float32` sum of, perhaps rounded.
fn term(program: &Program, total: Value) -> Option<Value> {
    let step = |value: Value| (program.instructions[value].expr, program.instructions[value].dtype);
    let wide = match step(total) {
        (Expr::Cast(wide), dtype) if dtype.is_half() => wide,
        _ => total,
    };
    if let (Expr::Reduce(ReduceOp::Sum, term), Dtype::F32) = step(wide) { Some(term) } else { None }
}

impl Cluster {
    fn has(&self, kind: Kind) -> bool {
        self.members.iter().any(|member| member.1 == kind)
    }

    fn end(&self) -> usize {
        self.members[self.members.len() - 1].0
    }

    fn is_read_by(&self, task: &Task) -> bool {
        task.inputs.iter().any(|input| self.made.contains(input) || self.late.contains(input))
    }

    /// Whether the task at `place` shares an array with it, and they fit one kernel.
    fn accepts(&self, graph: &Graph, tasks: &[Task], place: usize, kind: Kind) -> bool {
        let (task, members) = (&tasks[place], || self.members.iter().map(|&(member, _)| &tasks[member]));
        let Some(first) = members().next() else { return false };
        let (space, limits) = (work_of(first).space, limits(task.stream));
        let is_shared = |input: &usize| {
            self.made.contains(input)
                || members().any(|member| member.inputs.contains(input)) && graph.same_shape(*input, space)
        };
        let all = || self.members.iter().copied().chain([(place, kind)]);
        let total = |size: fn(&FusedWork, Kind) -> usize| -> usize {
            all().map(|(place, kind)| size(work_of(&tasks[place]), kind)).sum()
        };
        let sums = |work: &FusedWork, kind| {
            work.program.stores.iter().filter(|store| kind == Kind::Columns && store.per_row).count()
        };
        task.stream == first.stream
            && !task.inputs.iter().any(|input| self.late.contains(input))
            && task.inputs.iter().any(is_shared)
            && total(sums) <= MAX_SUMS
            && total(|work, _| work.loads.len() + work.stores.len()) <= 2 * limits.operands
            && total(|work, _| work.program.instructions.len()) <= limits.instructions
            && graph.same_shape(work_of(task).space, space)
    }

    fn add(&mut self, task: &Task, place: usize, kind: Kind) {
        self.members.push((place, kind));
        for store in &work_of(task).stores {
            let lines_up = match store.extent {
                Extent::Row { keepdims } => keepdims && kind == Kind::Rows,
                _ => true,
            };
            if lines_up { &mut self.made } else { &mut self.late }.push(store.step);
        }
    }

    /// One kernel for the members, which stores only what `is_kept`.
    fn compose(&self, parts: &[Task], writer: &mut Writer, is_kept: impl Fn(usize) -> bool) -> FusedWork {
        let works = || parts.iter().map(work_of).zip(self.members.iter().map(|member| member.1));
        let (rows, _) = works().find(|work| work.1 == Kind::Rows).expect("only such clusters are merged");
        let mut made = SmallVec::<[(usize, Value); 4]>::new();
        for (work, kind) in works() {
            let (program, mut values) = (&*work.program, Vec::new());
            for instruction in &program.instructions {
                let dtype = instruction.dtype;
                values.push(match instruction.expr {
                    Expr::Load(input) => {
                        let Access { step, extent, .. } = work.loads[input];
                        // What is the same along a row is loaded once for it.
                        let by_row =
                            Access { step, over: rows.space, extent: Extent::Row { keepdims: true } };
                        let is_row = |load: &Access| (load.step, load.extent) == (step, by_row.extent);
                        let is_by_row = extent == Extent::Point
                            && works().any(|work| work.1 == Kind::Rows && work.0.loads.iter().any(is_row));
                        match made.iter().find(|made| made.0 == step) {
                            Some(&(_, value)) => value,
                            None => writer
                                .load(if is_by_row { by_row } else { Access { extent, ..by_row } }, dtype),
                        }
                    }
                    Expr::Constant(constant) => writer.constant(work.constants[constant], dtype),
                    // Sums of columns are left to their stores.
                    _ if kind == Kind::Columns && instruction.stage > 0 => Value::MAX,
                    expr => writer.builder.push(expr.map_operands(|operand| values[operand]), dtype),
                });
            }
            for (store, access) in program.stores.iter().zip(&work.stores) {
                let access = Access { over: rows.space, ..*access };
                if kind == Kind::Columns && store.per_row {
                    let term = term(program, store.value).expect("that is what makes the kind");
                    writer.store(Access { extent: Extent::Column, ..access }, values[term]);
                    continue;
                }
                made.push((access.step, values[store.value]));
                if is_kept(access.step) {
                    writer.store(access, values[store.value]);
                }
            }
        }
        writer.finish(rows.space, rows.reduced, None)
    }
}
