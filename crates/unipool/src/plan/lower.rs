//! Writes the scalar program of a group of steps.

use smallvec::SmallVec;
use unipool_ir::{BinaryOp, Dtype, Expr, Primitive, ProgramBuilder, ReduceOp, Reduction, Scalar, Value};

use super::fuse::Group;
use super::prune::Graph;
use super::{Extent, FusedWork};

/// Whether a kernel that reads `index` with `extent` computes it on the spot rather than loading it.
pub(super) fn is_generated(graph: &Graph, index: usize, extent: Extent) -> bool {
    match graph.primitive(index) {
        Some(Primitive::Fill(..)) => true,
        Some(Primitive::Iota(..)) => extent == Extent::Point,
        _ => false,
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

pub(super) struct Lowering<'a> {
    graph: &'a Graph<'a>,
    /// By step; all `Outside` between groups.
    marks: Vec<Mark>,
}

struct Emitter {
    builder: ProgramBuilder,
    loads: SmallVec<[(usize, Extent, Value); 8]>,
}

impl<'a> Lowering<'a> {
    pub(super) fn new(graph: &'a Graph<'a>) -> Self {
        Self { graph, marks: vec![Mark::Outside; graph.roles.len()] }
    }

    /// The steps that the kernel loads, and the kernel.
    pub(super) fn lower(&mut self, group: &Group) -> (SmallVec<[usize; 4]>, FusedWork) {
        let members = self.needed_members(group);
        let reduces = members
            .iter()
            .any(|&(index, extent)| extent != Extent::Point || self.graph.norm(index).is_some());
        let mut emitter = Emitter { builder: ProgramBuilder::default(), loads: SmallVec::new() };
        let mut outputs = SmallVec::new();
        for &(index, extent) in &members {
            let value = self.emit(&mut emitter, group, index, extent);
            self.marks[index] = Mark::Emitted(value);
            if group.outputs.contains(&index) {
                emitter.builder.store(value, extent != Extent::Point);
                outputs.push((index, extent));
            }
        }
        group.members.iter().for_each(|&(index, _)| self.marks[index] = Mark::Outside);
        let reduced = if reduces { group.domain.reduced } else { Default::default() };
        let kernel = emitter.builder.finish(group.domain.shape, reduced);
        let (steps, inputs) = emitter.loads.iter().map(|&(index, extent, _)| (index, extent)).unzip();
        (
            steps,
            FusedWork { kernel, inputs, outputs, members: members.iter().map(|member| member.0).collect() },
        )
    }

    fn needed_members(&mut self, group: &Group) -> SmallVec<[(usize, Extent); 8]> {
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
        group.members.iter().copied().filter(|&(index, _)| self.marks[index] == Mark::Needed).collect()
    }

    fn emit(&self, emitter: &mut Emitter, group: &Group, index: usize, extent: Extent) -> Value {
        let dtype = self.graph.spec(index).dtype;
        if let Some(norm) = self.graph.norm(index) {
            let inputs = self.graph.inputs[index].iter();
            let inputs: SmallVec<[Value; 3]> =
                inputs.map(|&input| self.operand(emitter, group, input, extent)).collect();
            return norm.emit(&mut emitter.builder, &inputs, self.graph.spec(index));
        }
        let mut input = |place: usize, extent| {
            let value = self.operand(emitter, group, self.graph.inputs[index][place], extent);
            // The edge may lead past a cast.
            emitter.builder.cast(value, self.graph.spec(self.graph.tape.steps[index].inputs[place]).dtype)
        };
        let expr = match self.graph.primitive(index) {
            Some(&Primitive::Unary(op)) => Expr::Unary(op, input(0, extent)),
            Some(&Primitive::Binary(op)) => Expr::Binary(op, input(0, extent), input(1, extent)),
            Some(Primitive::Select) => Expr::Select(input(0, extent), input(1, extent), input(2, extent)),
            Some(Primitive::Cast(_)) => {
                let value = input(0, extent);
                return emitter.builder.cast(value, dtype);
            }
            Some(&Primitive::Reduce { reduction, axes, .. }) => {
                let value = input(0, Extent::Point);
                let count = axes.select(group.domain.shape).iter().product();
                return reduce(&mut emitter.builder, reduction, value, dtype, count);
            }
            _ => return self.operand(emitter, group, index, extent),
        };
        emitter.builder.push(expr, dtype)
    }

    fn operand(&self, emitter: &mut Emitter, group: &Group, index: usize, extent: Extent) -> Value {
        if let Mark::Emitted(value) = self.marks[index] {
            return value;
        }
        let Emitter { builder, loads } = emitter;
        match self.graph.primitive(index).filter(|_| is_generated(self.graph, index, extent)) {
            Some(&Primitive::Fill(value, _)) => builder.constant(value),
            Some(&Primitive::Iota(1, dtype)) => builder.constant(Scalar::from_i128(0, dtype)),
            Some(&Primitive::Iota(_, dtype)) => builder.counter(group.domain.shape.len() - 1, dtype),
            _ => loads
                .iter()
                .find(|load| (load.0, load.1) == (index, extent))
                .map(|load| load.2)
                .unwrap_or_else(|| {
                    let value =
                        builder.load(loads.len(), self.graph.spec(index).dtype, extent != Extent::Point);
                    loads.push((index, extent, value));
                    value
                }),
        }
    }
}

/// Folds in the wide type, and divides a mean before narrowing it.
pub(super) fn reduce(
    builder: &mut ProgramBuilder,
    reduction: Reduction,
    value: Value,
    dtype: Dtype,
    count: usize,
) -> Value {
    let wide = dtype.widened();
    let value = builder.cast(value, wide);
    let folded = match reduction {
        Reduction::Fold(op) => builder.push(Expr::Reduce(op, value), wide),
        Reduction::Mean => {
            let sum = builder.push(Expr::Reduce(ReduceOp::Sum, value), wide);
            let count = builder.constant(Scalar::from_i128(count as i128, wide));
            builder.push(Expr::Binary(BinaryOp::Divide, sum, count), wide)
        }
    };
    builder.cast(folded, dtype)
}
