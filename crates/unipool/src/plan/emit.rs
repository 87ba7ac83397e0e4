//! Writes the scalar program of a group of steps.

use std::mem::take;
use std::sync::Arc;

use smallvec::SmallVec;
use unipool_ir::{
    AxisSet, BinaryOp, Dtype, Expr, Primitive, Program, ProgramBuilder, ReduceOp, Reduction, Scalar, Value,
};

use super::Norm;
use super::fuse::Group;
use super::prune::{Graph, Role};
use super::task::{Access, Constant, Extent, FusedWork, Steps, Task, Work};

/// Writes the programs of a plan, one at a time, and notes what their arguments stand for.
#[derive(Default)]
pub(super) struct Writer {
    pub(super) builder: ProgramBuilder,
    programs: Vec<Arc<Program>>,
    constants: SmallVec<[Constant; 2]>,
    /// How many inputs come before the loads from memory.
    taps: usize,
    loads: SmallVec<[Access; 4]>,
    loaded: SmallVec<[Value; 8]>,
    stores: SmallVec<[Access; 2]>,
}

impl Writer {
    pub(super) fn constant(&mut self, source: Constant, dtype: Dtype) -> Value {
        self.constants.push(source);
        self.builder.constant(Scalar::from_i128(0, dtype))
    }

    pub(super) fn binary(&mut self, op: BinaryOp, a: Value, b: Value, dtype: Dtype) -> Value {
        let [a, b] = [a, b].map(|value| self.builder.cast(value, dtype));
        self.builder.push(Expr::Binary(op, a, b), dtype)
    }

    /// The element of a product. Taps come before all loads.
    pub(super) fn tap(&mut self, dtype: Dtype) -> Value {
        self.taps += 1;
        self.builder.load(self.taps - 1, dtype, false)
    }

    pub(super) fn load(&mut self, access: Access, dtype: Dtype) -> Value {
        if let Some(known) = self.loads.iter().position(|known| *known == access) {
            return self.loaded[known];
        }
        let per_row = matches!(access.extent, Extent::Row { .. });
        let value = self.builder.load(self.taps + self.loads.len(), dtype, per_row);
        self.loads.push(access);
        self.loaded.push(value);
        value
    }

    pub(super) fn store(&mut self, access: Access, value: Value) {
        match access.extent {
            Extent::Column => self.builder.store_column_sums(value),
            extent => self.builder.store(value, matches!(extent, Extent::Row { .. })),
        }
        self.stores.push(access);
    }

    /// Folds the `axes` of `space` in the wide type, and divides a mean before narrowing it.
    pub(super) fn reduce(
        &mut self,
        reduction: Reduction,
        value: Value,
        dtype: Dtype,
        space: usize,
        axes: AxisSet,
    ) -> Value {
        let wide = dtype.widened();
        let value = self.builder.cast(value, wide);
        let folded = match reduction {
            Reduction::Fold(op) => self.builder.push(Expr::Reduce(op, value), wide),
            Reduction::Mean => {
                let sum = self.builder.push(Expr::Reduce(ReduceOp::Sum, value), wide);
                let count = self.constant(Constant::Count(space, axes, wide), wide);
                self.binary(BinaryOp::Divide, sum, count, wide)
            }
        };
        self.builder.cast(folded, dtype)
    }

    pub(super) fn finish(&mut self, space: usize, reduced: AxisSet, update: Option<usize>) -> FusedWork {
        let (program, counters) = self.builder.take(&mut self.programs);
        self.taps = 0;
        self.loaded.clear();
        let (constants, loads, stores) =
            (take(&mut self.constants), take(&mut self.loads), take(&mut self.stores));
        FusedWork { program, reduced, counters, constants, space, rotation: None, loads, stores, update }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Mark {
    Outside,
    /// A member that no output depends on, as far as is known.
    Dead,
    Needed,
    Emitted(Value),
}

pub(super) struct Emitter<'a> {
    graph: &'a Graph<'a>,
    /// By step; all `Outside` between groups.
    marks: Vec<Mark>,
    pub(super) writer: &'a mut Writer,
    space: usize,
}

impl<'a> Emitter<'a> {
    pub(super) fn new(graph: &'a Graph<'a>, writer: &'a mut Writer) -> Self {
        Self { graph, marks: vec![Mark::Outside; graph.roles.len()], writer, space: 0 }
    }

    pub(super) fn task(&mut self, group: &Group) -> Task {
        self.space = group.domain.space;
        self.mark_needed(group);
        let (mut members, mut reduces) = (Steps::with_capacity(group.members.len()), false);
        for &(index, extent) in &group.members {
            if self.marks[index] == Mark::Dead {
                continue;
            }
            reduces |= extent != Extent::Point || self.graph.flat.norm(index).is_some();
            let value = self.member(index, extent);
            self.marks[index] = Mark::Emitted(value);
            members.push(index);
            if group.outputs.contains(&index) {
                self.writer.store(Access { step: index, over: self.space, extent }, value);
            }
        }
        group.members.iter().for_each(|&(index, _)| self.marks[index] = Mark::Outside);
        let reduced = if reduces { group.domain.reduced } else { AxisSet::EMPTY };
        let work = self.writer.finish(self.space, reduced, None);
        let scalars = work.constants.iter().filter_map(|constant| match *constant {
            Constant::Of(step) => Some(step),
            _ => None,
        });
        Task {
            stream: group.stream,
            inputs: work.loads.iter().map(|load| load.step).collect(),
            outputs: work.stores.iter().map(|store| store.step).collect(),
            members,
            watched: scalars.chain([self.space]).collect(),
            work: Work::Fused(Box::new(work)),
            parts: Vec::new(),
        }
    }

    fn mark_needed(&mut self, group: &Group) {
        group.members.iter().for_each(|&(index, _)| self.marks[index] = Mark::Dead);
        group.outputs.iter().for_each(|&index| self.marks[index] = Mark::Needed);
        for &(index, _) in group.members.iter().rev() {
            if self.marks[index] == Mark::Needed {
                for &input in &self.graph.inputs[index] {
                    if self.marks[input] == Mark::Dead {
                        self.marks[input] = Mark::Needed;
                    }
                }
            }
        }
    }

    fn member(&mut self, index: usize, extent: Extent) -> Value {
        let (graph, flat) = (self.graph, self.graph.flat);
        if let Some(keys) = flat.keys(index) {
            return self.random(index, keys);
        }
        let reads =
            if let Some(Primitive::Reduce { .. }) = flat.primitive(index) { Extent::Point } else { extent };
        let mut operands = SmallVec::<[Value; 3]>::new();
        for (place, &operand) in flat.operands(index).iter().enumerate() {
            let source = graph.past_broadcasts(operand);
            operands.push(match self.marks[source] {
                _ if graph.formulas[index].operands >> place & 1 == 1 => {
                    self.formula(source, &graph.inputs[index], reads, None)
                }
                Mark::Emitted(value) => value,
                _ => self.load(source, reads),
            });
        }
        match flat.norm(index) {
            Some(_) => Norm::emit(flat, index, self.writer, &operands),
            None => self.apply(index, &operands, None),
        }
    }

    fn random(&mut self, index: usize, keys: usize) -> Value {
        let axes = (self.graph.rank(keys) - 1..self.graph.rank(index)).collect();
        let [first, second] = [0, 1].map(|word| self.load(keys, Extent::Key(word)));
        let words = self.writer.constant(Constant::Count(self.space, axes, Dtype::U32), Dtype::U32);
        let counter = self.writer.builder.counter(axes, Dtype::U32);
        self.writer.builder.push(Expr::Random([first, second, counter, words]), Dtype::U32)
    }

    fn load(&mut self, step: usize, extent: Extent) -> Value {
        self.writer.load(Access { step, over: self.space, extent }, self.graph.flat.spec(step).dtype)
    }

    /// `axis`, counted from the last, is where a view has put the one long axis.
    fn formula(&mut self, index: usize, loaded: &[usize], extent: Extent, axis: Option<usize>) -> Value {
        let (graph, flat) = (self.graph, self.graph.flat);
        let index = graph.past_broadcasts(index);
        if loaded.contains(&index) && graph.roles[index] != Role::Elementwise {
            return self.load(index, extent);
        }
        if flat.view(index).is_some() {
            let own = flat.long_axes(index).iter().next().map(|long| graph.rank(index) - 1 - long);
            return self.formula(flat.operands(index)[0], &[], extent, axis.or(own));
        }
        let operands: SmallVec<[Value; 3]> =
            flat.operands(index).iter().map(|&operand| self.formula(operand, loaded, extent, axis)).collect();
        self.apply(index, &operands, axis)
    }

    fn apply(&mut self, index: usize, operands: &[Value], axis: Option<usize>) -> Value {
        let (flat, writer) = (self.graph.flat, &mut *self.writer);
        let dtype = flat.spec(index).dtype;
        let expr = match flat.primitive(index) {
            Some(&Primitive::Unary(op)) => Expr::Unary(op, operands[0]),
            Some(&Primitive::Binary(op)) => Expr::Binary(op, operands[0], operands[1]),
            Some(Primitive::Select) => Expr::Select(operands[0], operands[1], operands[2]),
            Some(Primitive::Cast(_)) => return writer.builder.cast(operands[0], dtype),
            Some(&Primitive::Reduce { reduction, axes, .. }) => {
                return writer.reduce(reduction, operands[0], dtype, self.space, axes);
            }
            Some(Primitive::Fill(..)) => return writer.constant(Constant::Of(index), dtype),
            Some(Primitive::Iota(..)) if flat.long_axes(index).is_empty() => {
                return writer.constant(Constant::Literal(Scalar::from_i128(0, dtype)), dtype);
            }
            Some(Primitive::Iota(..)) => {
                let axis = self.graph.rank(self.space) - 1 - axis.unwrap_or(0);
                return writer.builder.counter(AxisSet::EMPTY.with(axis), dtype);
            }
            _ => unreachable!("only these fuse"),
        };
        writer.builder.push(expr, dtype)
    }
}
