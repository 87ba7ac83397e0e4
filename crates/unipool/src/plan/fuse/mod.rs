//! Decides which steps share a kernel.
//!
//! One pass goes through the steps in order. Each fusable step joins, and so merges, the *open* groups
//! that compute its inputs. A group is *closed*, and takes its place in the schedule, as soon as
//! anything outside it reads one of its members. Open groups thus never depend on each other, and
//! merging them cannot make a cycle. Only members that are wanted or read from outside are stored.

mod recompute;

use smallvec::SmallVec;
use unipool_ir::{AxisSet, BinaryOp, Primitive};

use super::emit::{Emitter, Writer};
use super::guard::Question;
use super::prune::{Graph, Role};
use super::task::{Extent, Steps, Task, Work};
use super::{Norm, Rotation, StreamRef, limits};

/// The most large intermediates that wait for one kernel, such as the terms of a long sum; one less if huge.
const MAX_HELD: usize = 4;
/// What random words count as, so that a kernel has only a few of their generators.
const RANDOM_INSTRUCTIONS: usize = 16;

/// The index space of a group.
#[derive(Clone, Copy)]
pub(super) struct Domain {
    /// A step of its shape.
    pub(super) space: usize,
    pub(super) reduced: AxisSet,
}

impl Domain {
    fn plain(space: usize) -> Self {
        Self { space, reduced: AxisSet::EMPTY }
    }
}

pub(super) struct Group {
    pub(super) domain: Domain,
    /// In an order in which they can be computed.
    pub(super) members: SmallVec<[(usize, Extent); 2]>,
    pub(super) outputs: SmallVec<[usize; 2]>,
    pub(super) stream: Option<StreamRef>,
    /// What it loads; a step may be loaded once for each extent.
    inputs: SmallVec<[(usize, Extent); 4]>,
    /// The members that may yet become outputs.
    live: SmallVec<[usize; 4]>,
    instructions: usize,
    open: bool,
    /// The kernels in the schedule when it last grew.
    kernels_before: usize,
    /// Once it is closed: the most outputs that it may come to have, and the routines that run before it.
    most_outputs: usize,
    routines_before: usize,
}

enum Slot {
    Step(usize),
    Group(usize),
}

struct Fuser<'a> {
    graph: &'a Graph<'a>,
    streams: &'a [Option<StreamRef>],
    groups: Vec<Group>,
    /// The latest group to compute each step.
    homes: Vec<Option<(usize, Extent)>>,
    stored: Vec<bool>,
    /// Whether a step that runs by itself reads it, so that it will be stored in any case.
    feeds_routine: Vec<bool>,
    /// How many of each step's readers are still to come.
    unread: Vec<u32>,
    schedule: Vec<Slot>,
    /// How many steps in the schedule run by themselves and are not views.
    routines: usize,
    /// Those and the closed groups.
    kernels: usize,
    /// The groups with reductions that have grown since the last of those.
    reducing: Vec<usize>,
}

pub(super) fn make_tasks(
    graph: &Graph,
    streams: &[Option<StreamRef>],
    order: &[usize],
    writer: &mut Writer,
) -> Vec<Task> {
    let (flat, count) = (graph.flat, streams.len());
    let (homes, stored, unread) = (vec![None; count], vec![false; count], graph.consumers.clone());
    let mut feeds_routine = vec![false; count];
    for &index in order.iter().filter(|&&index| graph.roles[index] == Role::Alone) {
        graph.inputs[index].iter().for_each(|&input| feeds_routine[input] = true);
    }
    let mut fuser = Fuser {
        graph,
        streams,
        groups: Vec::with_capacity(order.len() / 2),
        homes,
        stored,
        feeds_routine,
        unread,
        schedule: Vec::with_capacity(order.len()),
        routines: 0,
        kernels: 0,
        reducing: Vec::new(),
    };
    order.iter().for_each(|&index| fuser.visit(index));
    (0..fuser.groups.len()).for_each(|group| fuser.close(group));
    let mut emitter = Emitter::new(graph, writer);
    let task = |slot: &Slot| match *slot {
        Slot::Step(index) => Some(Task {
            stream: streams[index],
            inputs: Steps::from_slice(&graph.inputs[index]),
            outputs: flat.outputs(index).collect(),
            members: Steps::from_slice(&[index]),
            watched: Steps::new(),
            work: flat
                .rotation(index)
                .map_or(Work::Step, |_| Work::Fused(Box::new(Rotation::work(flat, index, emitter.writer)))),
            parts: Vec::new(),
        }),
        Slot::Group(group) => {
            let group = &fuser.groups[group];
            let task = (!group.outputs.is_empty()).then(|| emitter.task(group))?;
            Some(match (&task.members[..], flat.primitive(task.members[0])) {
                (&[step], Some(Primitive::Iota(..))) if !graph.is_shown[step] => {
                    Task::merged(vec![task], Steps::from_slice(&[step]), Work::Iota)
                }
                _ => task,
            })
        }
    };
    let mut tasks = Vec::with_capacity(fuser.schedule.len());
    tasks.extend(fuser.schedule.iter().filter_map(task));
    tasks
}

impl Fuser<'_> {
    fn visit(&mut self, index: usize) {
        let inputs = &self.graph.inputs[index];
        match self.graph.roles[index] {
            Role::Given => {}
            Role::Elementwise if self.graph.flat.keys(index).is_some() => self.draw(index, inputs[0]),
            Role::Elementwise | Role::Reduction => {
                self.close_other_reductions(index);
                inputs.iter().for_each(|&input| self.recompute_if_cheaper(input, index));
                self.fuse(index);
            }
            Role::Alone => {
                for &input in inputs {
                    self.unread[input] -= 1;
                    self.store(input);
                }
                if self.graph.flat.view(index).is_none() {
                    self.close_finished_reductions();
                    self.routines += 1;
                    self.kernels += 1;
                }
                self.schedule.push(Slot::Step(index));
            }
        }
    }

    /// Starts a group with random words. Their keys come from memory, as two operands.
    fn draw(&mut self, index: usize, keys: usize) {
        self.store(keys);
        self.fuse(index);
        let (group, _) = self.homes[index].expect("it has been fused");
        self.groups[group].inputs.push((keys, Extent::Key(1)));
    }

    /// Runs the reductions of large arrays that have only rows left to give, such as a bias's gradient. Waiting for
    /// their readers would keep those arrays in memory, and let them leave the cache.
    fn close_finished_reductions(&mut self) {
        while let Some(id) = self.reducing.pop() {
            let group = &self.groups[id];
            let is_row = |&member: &usize| self.homes[member].is_some_and(|home| home.1 != Extent::Point);
            if group.open
                && group.live.iter().all(is_row)
                && self.graph.ask(Question::IsLarge(group.domain.space))
            {
                self.close(id);
            }
        }
    }

    /// Closes the reductions that `index` reads and cannot join, so that it may compute their terms again.
    fn close_other_reductions(&mut self, index: usize) {
        for &input in &self.graph.inputs[index] {
            if let Some((group, _)) = self.open_home(input)
                && !self.groups[group].domain.reduced.is_empty()
                && let (domain, _, reads) = self.position(index)
                && !self.can_join(index, group, domain, reads)
            {
                self.close(group);
            }
        }
    }

    /// Has the value of `index` in memory before anything that is scheduled from now on.
    fn store(&mut self, index: usize) {
        if let Some((group, _)) = self.homes[index]
            && !std::mem::replace(&mut self.stored[index], true)
        {
            self.groups[group].outputs.push(index);
            self.close(group);
        }
    }

    fn close(&mut self, group: usize) {
        if std::mem::replace(&mut self.groups[group].open, false) {
            self.schedule.push(Slot::Group(group));
            self.kernels += 1;
            self.groups[group].most_outputs = self.groups[group].live.len();
            self.groups[group].routines_before = self.routines;
            for member in std::mem::take(&mut self.groups[group].live) {
                if self.graph.flat.wanted[member] {
                    self.store(member);
                }
            }
        }
    }

    fn new_group(&mut self, index: usize, domain: Domain) -> usize {
        let (members, outputs, inputs, live, instructions, most_outputs, routines_before) =
            Default::default();
        let stream = self.streams[index];
        self.groups.push(Group {
            domain,
            members,
            outputs,
            stream,
            inputs,
            live,
            instructions,
            open: true,
            kernels_before: self.kernels,
            most_outputs,
            routines_before,
        });
        self.groups.len() - 1
    }

    fn open_home(&self, index: usize) -> Option<(usize, Extent)> {
        self.homes[index].filter(|&(group, _)| self.groups[group].open)
    }

    /// The domain of the kernel that runs `index`, the extent of its result, and that of its inputs.
    fn position(&self, index: usize) -> (Domain, Extent, Extent) {
        let graph = self.graph;
        if let Some(&Primitive::Reduce { axes, keepdims, .. }) = graph.flat.primitive(index) {
            let domain = Domain { space: graph.flat.operands(index)[0], reduced: axes };
            return (domain, Extent::Row { keepdims }, Extent::Point);
        }
        if graph.flat.norm(index).is_some() {
            let domain = Domain { space: index, reduced: AxisSet::EMPTY.with(graph.rank(index) - 1) };
            return (domain, Extent::Point, Extent::Point);
        }
        // A running total of whole sums, such as a global norm, would make each of their kernels wait for the last.
        let adds_scalars = |&step: &usize| {
            graph.rank(step) == 0 && graph.flat.primitive(step) == Some(&Primitive::Binary(BinaryOp::Add))
        };
        let is_total = adds_scalars(&index) && graph.inputs[index].iter().any(adds_scalars);
        for &input in graph.inputs[index].iter().filter(|_| !is_total) {
            let Some((group, own)) = self.open_home(input) else { continue };
            let domain = self.groups[group].domain;
            let is_row =
                own != Extent::Point && !graph.formulas[index].counts && graph.same_shape(input, index);
            let is_point = !domain.reduced.is_empty() && graph.same_shape(domain.space, index);
            let mut extents = is_row.then_some(own).into_iter().chain(is_point.then_some(Extent::Point));
            if let Some(extent) = extents.find(|&extent| self.can_join(index, group, domain, extent)) {
                return (domain, extent, extent);
            }
        }
        (Domain::plain(index), Extent::Point, Extent::Point)
    }

    /// Whether `index`, which reads its inputs with `extent` in `domain`, can share a kernel with `group`.
    fn can_join(&self, index: usize, group: usize, domain: Domain, extent: Extent) -> bool {
        let own = self.groups[group].domain;
        let lines_up = |&input: &usize| match self.open_home(input) {
            Some((home, produced)) if home == group && produced != extent => {
                produced == Extent::Row { keepdims: true }
                    && extent == Extent::Point
                    && self.graph.ask(Question::AllowsRevisits(domain.space, domain.reduced))
            }
            _ => true,
        };
        self.groups[group].stream == self.streams[index]
            && (own.reduced.is_empty() || own.reduced == domain.reduced)
            && self.graph.same_shape(own.space, domain.space)
            && self.graph.inputs[index].iter().all(lines_up)
    }

    fn fuse(&mut self, index: usize) {
        let inputs = &self.graph.inputs[index];
        let (mut domain, mut extent, mut reads) = self.position(index);
        inputs.iter().for_each(|&input| self.unread[input] -= 1);
        let joined = self.groups_to_join(index, domain, reads);
        if joined.is_empty() && self.graph.roles[index] == Role::Elementwise {
            (domain, extent, reads) = (Domain::plain(index), Extent::Point, Extent::Point);
        }
        let target = joined.first().copied().unwrap_or_else(|| self.new_group(index, domain));
        joined.iter().skip(1).for_each(|&other| self.merge(target, other, reads));
        for &input in inputs {
            let inside = self.open_home(input).is_some_and(|(group, _)| group == target);
            if !inside && !self.groups[target].inputs.contains(&(input, reads)) {
                self.store(input);
                self.groups[target].inputs.push((input, reads));
                self.groups[target].instructions += 1;
            }
        }
        self.homes[index] = Some((target, extent));
        let instructions = self.instructions(index);
        let group = &mut self.groups[target];
        (group.domain, group.kernels_before) = (domain, self.kernels);
        group.members.push((index, extent));
        group.instructions += instructions;
        group.live.push(index);
        group.live.retain(|member| self.graph.flat.wanted[*member] || self.unread[*member] > 0);
        if !domain.reduced.is_empty() && self.reducing.last() != Some(&target) {
            self.reducing.push(target);
        }
        // Closing early frees the group's inputs early.
        if group.live.iter().all(|&member| self.unread[member] == 0) {
            self.close(target);
        }
    }

    /// The open groups among the inputs of `index` that fit one kernel with it.
    fn groups_to_join(&self, index: usize, domain: Domain, reads: Extent) -> SmallVec<[usize; 3]> {
        let limits = limits(self.streams[index]);
        let inputs = &self.graph.inputs[index];
        let (mut operands, mut instructions) = (inputs.len() + 1, inputs.len() + self.instructions(index));
        let mut joined = SmallVec::new();
        let mut homes: SmallVec<[usize; 4]> =
            inputs.iter().filter_map(|&input| Some(self.open_home(input)?.0)).collect();
        if reads != Extent::Point {
            homes.sort_by_key(|&id| self.groups[id].domain.reduced.is_empty());
        }
        for id in homes {
            let group = &self.groups[id];
            let can_join = || match reads {
                Extent::Row { .. } if group.domain.reduced.is_empty() => {
                    !joined.is_empty() && self.can_be_rows(group, index)
                }
                _ => self.can_join(index, id, domain, reads),
            };
            // The input that led here is counted already, and stays an operand only if it is still live.
            let live = group
                .live
                .iter()
                .filter(|&&member| self.graph.flat.wanted[member] || self.unread[member] > 0);
            let more_operands = operands + group.inputs.len() + live.count() - 1;
            let fits =
                more_operands <= limits.operands && instructions + group.instructions <= limits.instructions;
            if fits && !joined.contains(&id) && can_join() && !self.holds_enough(group) {
                (operands, instructions) = (more_operands, instructions + group.instructions);
                joined.push(id);
            }
        }
        joined
    }

    /// Whether a plain `map` can be computed once a row, in the kernel where `index` is.
    fn can_be_rows(&self, map: &Group, index: usize) -> bool {
        map.stream == self.streams[index]
            && self.graph.same_shape(map.domain.space, index)
            && map.members.iter().all(|&(member, _)| !self.graph.formulas[member].counts)
    }

    /// What `index` adds to a program, apart from its loads.
    fn instructions(&self, index: usize) -> usize {
        let flat = self.graph.flat;
        let own =
            flat.norm(index).map(|_| Norm::INSTRUCTIONS).or(flat.keys(index).map(|_| RANDOM_INSTRUCTIONS));
        own.unwrap_or(1) + self.graph.formulas[index].steps
    }

    /// Whether running `group` now would free so much memory that it should not wait for more members. Waiting costs
    /// nothing while no other kernel runs.
    fn holds_enough(&self, group: &Group) -> bool {
        let (graph, flat) = (self.graph, self.graph.flat);
        let waits_only_for_it = |&&(mut input, _): &&(usize, Extent)| loop {
            if graph.consumers[input] > 1 || flat.wanted[input] || flat.is_leaf(input) {
                return false;
            }
            match flat.view(input) {
                Some(_) => input = flat.operands(input)[0],
                None => return true,
            }
        };
        let held = || group.inputs.iter().filter(waits_only_for_it);
        let holds = |most: usize, is_big: fn(usize) -> Question| {
            group.inputs.len() >= most
                && held().count() >= most
                && held().filter(|input| graph.ask(is_big(input.0))).count() >= most
        };
        self.kernels > group.kernels_before
            && (holds(MAX_HELD, Question::IsLarge) || holds(MAX_HELD - 1, Question::IsHuge))
    }

    /// If `other` is a plain map, all of it gets the `extent`.
    fn merge(&mut self, target: usize, other: usize, extent: Extent) {
        let [group, absorbed] = self.groups.get_disjoint_mut([target, other]).expect("two groups");
        absorbed.open = false;
        if absorbed.domain.reduced.is_empty() && extent != Extent::Point {
            absorbed.members.iter_mut().chain(&mut absorbed.inputs).for_each(|step| step.1 = extent);
        }
        for (member, extent) in absorbed.members.drain(..) {
            self.homes[member] = Some((target, extent));
            group.members.push((member, extent));
        }
        for input in absorbed.inputs.drain(..) {
            if !group.inputs.contains(&input) {
                group.inputs.push(input);
            }
        }
        group.live.append(&mut absorbed.live);
        group.instructions += absorbed.instructions;
    }
}
