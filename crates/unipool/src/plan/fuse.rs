//! Decides which steps share a kernel.
//!
//! One pass goes through the steps in order. Each fusable step joins, and so merges, the *open* groups
//! that compute its inputs. A group is *closed*, and takes its place in the schedule, as soon as
//! anything outside it reads one of its members. Open groups thus never depend on each other, and
//! merging them cannot make a cycle. Only members that are wanted or read from outside are stored.

use smallvec::SmallVec;
use unipool_ir::{AxisSet, Primitive};
use unipool_runtime::Limits;

use super::prune::{Graph, Role};
use super::{Extent, Lane, Norm, Task, Work, lower};

const CPU_LIMITS: Limits = unipool_cpu::LIMITS;
/// The most steps that are computed a second time to save storing a value.
const MAX_RECOMPUTED: usize = 24;

/// The index space of a group.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Domain<'a> {
    pub(super) shape: &'a [usize],
    pub(super) reduced: AxisSet,
}

impl Domain<'_> {
    /// Whether one thread or block a row, passing over it several times, is a good way to run it.
    pub(super) fn allows_revisits(self) -> bool {
        let kept = self.shape.len() - self.reduced.len();
        let [rows, length] =
            [&self.shape[..kept], &self.shape[kept..]].map(|axes| axes.iter().product::<usize>());
        self.reduced.iter().all(|axis| axis >= kept) && (length <= 1 << 15 || rows >= 64 && length <= 1 << 20)
    }
}

pub(super) struct Group<'a> {
    pub(super) domain: Domain<'a>,
    /// In an order in which they can be computed.
    pub(super) members: SmallVec<[(usize, Extent); 2]>,
    pub(super) outputs: SmallVec<[usize; 2]>,
    lane: Option<Lane>,
    /// What it loads; a step may be loaded once for each extent.
    inputs: SmallVec<[(usize, Extent); 4]>,
    /// The members that may yet become outputs.
    live: SmallVec<[usize; 4]>,
    instructions: usize,
    open: bool,
}

enum Slot {
    Step(usize),
    Group(usize),
}

struct Fuser<'a> {
    graph: &'a Graph<'a>,
    lanes: &'a [Option<Lane>],
    groups: Vec<Group<'a>>,
    /// The latest group to compute each step.
    homes: Vec<Option<(usize, Extent)>>,
    stored: Vec<bool>,
    /// How many of each step's readers are still to come.
    unread: Vec<u32>,
    schedule: Vec<Slot>,
}

pub(super) fn make_tasks(graph: &Graph, lanes: &[Option<Lane>]) -> Vec<Task> {
    let count = lanes.len();
    let (homes, stored, unread) = (vec![None; count], vec![false; count], graph.consumers.clone());
    let mut fuser = Fuser { graph, lanes, groups: Vec::new(), homes, stored, unread, schedule: Vec::new() };
    (0..count).filter(|&index| graph.is_needed(index)).for_each(|index| fuser.visit(index));
    (0..fuser.groups.len()).for_each(|group| fuser.close(group));
    let mut lowering = lower::Lowering::new(graph);
    let task = |slot: &Slot| match *slot {
        Slot::Step(index) => Some(Task {
            lane: lanes[index],
            inputs: SmallVec::from_slice(&graph.inputs[index]),
            work: Work::Step(index),
        }),
        Slot::Group(group) => {
            let group = &fuser.groups[group];
            let (inputs, work) = (!group.outputs.is_empty()).then(|| lowering.lower(group))?;
            Some(Task { lane: group.lane, inputs, work: Work::Fused(Box::new(work)) })
        }
    };
    let mut tasks = Vec::with_capacity(fuser.schedule.len());
    tasks.extend(fuser.schedule.iter().filter_map(task));
    tasks
}

impl<'a> Fuser<'a> {
    fn visit(&mut self, index: usize) {
        let inputs = &self.graph.inputs[index];
        match self.graph.roles[index] {
            Role::Given => self.stored[index] = true,
            Role::Generator if self.graph.wanted[index] => self.store(index),
            Role::Generator => {}
            Role::Elementwise | Role::Reduction => {
                inputs.iter().for_each(|&input| self.recompute_if_cheaper(input, index));
                self.fuse(index);
            }
            Role::Alone => {
                for &input in inputs {
                    self.unread[input] -= 1;
                    self.store(input);
                }
                self.schedule.push(Slot::Step(index));
                self.stored[index] = true;
            }
        }
    }

    /// Has the value of `index` in memory before anything that is scheduled from now on.
    fn store(&mut self, index: usize) {
        if std::mem::replace(&mut self.stored[index], true) {
            return;
        }
        if self.graph.roles[index] == Role::Generator {
            let group = self.new_group(index, self.plain_domain(index));
            self.groups[group].members.push((index, Extent::Point));
            self.homes[index] = Some((group, Extent::Point));
        }
        if let Some((group, _)) = self.homes[index] {
            self.groups[group].outputs.push(index);
            self.close(group);
        }
    }

    fn close(&mut self, group: usize) {
        if std::mem::replace(&mut self.groups[group].open, false) {
            self.schedule.push(Slot::Group(group));
            for member in std::mem::take(&mut self.groups[group].live) {
                if self.graph.wanted[member] {
                    self.store(member);
                }
            }
        }
    }

    fn new_group(&mut self, index: usize, domain: Domain<'a>) -> usize {
        let (members, outputs, inputs, live) = Default::default();
        let lane = self.lanes[index];
        self.groups.push(Group { domain, members, outputs, lane, inputs, live, instructions: 0, open: true });
        self.groups.len() - 1
    }

    fn plain_domain(&self, index: usize) -> Domain<'a> {
        Domain { shape: &self.graph.spec(index).shape, reduced: AxisSet::EMPTY }
    }

    fn open_home(&self, index: usize) -> Option<(usize, Extent)> {
        self.homes[index].filter(|&(group, _)| self.groups[group].open)
    }

    /// The domain of the kernel that runs `index`, the extent of its result, and that of its inputs.
    fn position(&self, index: usize) -> (Domain<'a>, Extent, Extent) {
        if let Some(&Primitive::Reduce { axes, keepdims, .. }) = self.graph.primitive(index) {
            let shape = &self.graph.spec(self.graph.tape.steps[index].inputs[0]).shape;
            return (Domain { shape, reduced: axes }, Extent::Row { keepdims }, Extent::Point);
        }
        let shape = &self.graph.spec(index).shape[..];
        if self.graph.norm(index).is_some() {
            return (
                Domain { shape, reduced: AxisSet::EMPTY.with(shape.len() - 1) },
                Extent::Point,
                Extent::Point,
            );
        }
        for &input in &self.graph.inputs[index] {
            let Some((group, own)) = self.open_home(input) else { continue };
            let domain = self.groups[group].domain;
            let row = (own != Extent::Point && self.graph.spec(input).shape[..] == *shape).then_some(own);
            let point = (!domain.reduced.is_empty() && domain.shape == shape).then_some(Extent::Point);
            if let Some(extent) =
                row.into_iter().chain(point).find(|&e| self.can_join(index, group, domain, e))
            {
                return (domain, extent, extent);
            }
        }
        (self.plain_domain(index), Extent::Point, Extent::Point)
    }

    /// Whether `index`, which reads its inputs with `extent` in `domain`, can share a kernel with `group`.
    fn can_join(&self, index: usize, group: usize, domain: Domain, extent: Extent) -> bool {
        let own = self.groups[group].domain;
        let lines_up = |&input: &usize| match self.open_home(input) {
            Some((home, produced)) if home == group && produced != extent => {
                produced == Extent::Row { keepdims: true }
                    && extent == Extent::Point
                    && domain.allows_revisits()
            }
            _ => true,
        };
        self.groups[group].lane == self.lanes[index]
            && own.shape == domain.shape
            && (own.reduced.is_empty() || own.reduced == domain.reduced)
            && self.graph.inputs[index].iter().all(lines_up)
    }

    fn fuse(&mut self, index: usize) {
        let inputs = &self.graph.inputs[index];
        let (mut domain, mut extent, mut reads) = self.position(index);
        inputs.iter().for_each(|&input| self.unread[input] -= 1);
        let joined = self.groups_to_join(index, domain, reads);
        if joined.is_empty() && self.graph.roles[index] == Role::Elementwise {
            (domain, extent, reads) = (self.plain_domain(index), Extent::Point, Extent::Point);
        }
        let target = joined.first().copied().unwrap_or_else(|| self.new_group(index, domain));
        joined.iter().skip(1).for_each(|&other| self.merge(target, other));
        for &input in inputs {
            let inside = self.open_home(input).is_some_and(|(group, _)| group == target);
            if lower::is_generated(self.graph, input, reads) {
                self.groups[target].instructions += 1;
            } else if !inside && !self.groups[target].inputs.contains(&(input, reads)) {
                self.store(input);
                self.groups[target].inputs.push((input, reads));
                self.groups[target].instructions += 1;
            }
        }
        self.homes[index] = Some((target, extent));
        let group = &mut self.groups[target];
        group.domain = domain;
        group.members.push((index, extent));
        group.instructions += self.graph.norm(index).map_or(1, |_| Norm::INSTRUCTIONS);
        group.live.push(index);
        group.live.retain(|member| self.graph.wanted[*member] || self.unread[*member] > 0);
        // Closing early frees the group's inputs early.
        if group.live.iter().all(|&member| self.unread[member] == 0) {
            self.close(target);
        }
    }

    /// The open groups among the inputs of `index` that fit one kernel with it.
    fn groups_to_join(&self, index: usize, domain: Domain, reads: Extent) -> SmallVec<[usize; 3]> {
        let on_gpu = self.lanes[index].is_some_and(|lane| lane.is_gpu());
        let limits = unipool_runtime::gpu().filter(|_| on_gpu).map_or(CPU_LIMITS, |gpu| gpu.info().limits);
        let inputs = &self.graph.inputs[index];
        let (mut operands, mut instructions) =
            (inputs.len() + 1, inputs.len() + self.graph.norm(index).map_or(1, |_| Norm::INSTRUCTIONS));
        let mut joined = SmallVec::new();
        for (id, _) in inputs.iter().filter_map(|&input| self.open_home(input)) {
            let group = &self.groups[id];
            // The input that led here is counted already, and stays an operand only if it is still live.
            let live =
                group.live.iter().filter(|&&member| self.graph.wanted[member] || self.unread[member] > 0);
            let more_operands = operands + group.inputs.len() + live.count() - 1;
            let fits =
                more_operands <= limits.operands && instructions + group.instructions <= limits.instructions;
            if fits && !joined.contains(&id) && self.can_join(index, id, domain, reads) {
                (operands, instructions) = (more_operands, instructions + group.instructions);
                joined.push(id);
            }
        }
        joined
    }

    fn merge(&mut self, target: usize, other: usize) {
        let [group, absorbed] = self.groups.get_disjoint_mut([target, other]).expect("two groups");
        absorbed.open = false;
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

    /// If `value` was left unstored by a closed group, and follows cheaply from one array that is as
    /// large, computes it again for `reader`. This is what keeps an activation function's many
    /// intermediates out of memory between the forward and the backward pass.
    fn recompute_if_cheaper(&mut self, value: usize, reader: usize) {
        let spec = self.graph.spec(value);
        let is_lost = |index: usize| {
            self.graph.roles[index] == Role::Elementwise
                && !self.stored[index]
                && self.open_home(index).is_none()
                && self.lanes[index] == self.lanes[reader]
                && self.graph.spec(index).shape == spec.shape
        };
        if !is_lost(value) || self.position(reader).0.shape != &spec.shape[..] {
            return;
        }
        let (mut lost, mut large_source) = (vec![value], None);
        let mut next = 0;
        while let Some(&index) = lost.get(next) {
            next += 1;
            for &input in &self.graph.inputs[index] {
                let is_free = self.graph.roles[input] == Role::Generator || self.open_home(input).is_some();
                if is_lost(input) {
                    lost.extend((!lost.contains(&input)).then_some(input));
                } else if !is_free && self.graph.spec(input).size() == spec.size() {
                    let source = self.graph.spec(*large_source.get_or_insert(input));
                    if large_source != Some(input) || source.bytes() > spec.bytes().max(4 * spec.size()) {
                        return;
                    }
                }
            }
            if lost.len() > MAX_RECOMPUTED {
                return;
            }
        }
        lost.sort_unstable();
        lost.iter().flat_map(|&index| &self.graph.inputs[index]).for_each(|&input| self.unread[input] += 1);
        lost.into_iter().for_each(|index| self.fuse(index));
    }
}
