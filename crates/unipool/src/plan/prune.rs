//! The part of a tape that must be computed, with edges leading past nodes that do nothing.

use smallvec::SmallVec;
use unipool_ir::{Primitive, Result, Spec, View, error};

use super::{Norm, Shortcut};
use crate::graph::{Op, Tape};

/// What the planner can do with a step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// Its value is there already, or comes with that of a joint node.
    Given,
    /// It needs no memory to be read, so every kernel that uses it makes its own.
    Generator,
    Elementwise,
    Reduction,
    /// It runs by itself.
    Alone,
}

pub(super) struct Graph<'a> {
    pub(super) tape: &'a Tape,
    pub(super) wanted: &'a [bool],
    pub(super) roles: Vec<Role>,
    /// What each needed step reads.
    pub(super) inputs: Vec<SmallVec<[usize; 2]>>,
    /// How many needed steps read each step.
    pub(super) consumers: Vec<u32>,
}

impl<'a> Graph<'a> {
    pub(super) fn new(tape: &'a Tape, wanted: &'a [bool]) -> Result<Self> {
        let count = tape.steps.len();
        let (roles, inputs) = (vec![Role::Given; count], vec![SmallVec::new(); count]);
        let mut graph = Self { tape, wanted, roles, inputs, consumers: vec![0; count] };
        for index in (0..count).rev() {
            if graph.is_needed(index) {
                graph.link(index)?;
            }
        }
        Ok(graph)
    }

    pub(super) fn is_needed(&self, index: usize) -> bool {
        self.wanted[index] || self.consumers[index] > 0
    }

    pub(super) fn spec(&self, index: usize) -> &'a Spec {
        &self.tape.steps[index].node().spec
    }

    pub(super) fn primitive(&self, index: usize) -> Option<&'a Primitive> {
        let step = &self.tape.steps[index];
        step.node().primitive().filter(|_| !step.is_leaf)
    }

    pub(super) fn norm(&self, index: usize) -> Option<&'a Norm> {
        if let Op::Shortcut(Shortcut::Norm(norm)) = self.tape.steps[index].op()? { Some(norm) } else { None }
    }

    fn link(&mut self, index: usize) -> Result<()> {
        let step = &self.tape.steps[index];
        let alias = self.alias(index);
        let role = match step.op() {
            None => return Ok(()),
            Some(Op::Placeholder(transform)) => {
                return Err(placeholder_error(transform, step.node().live_trace().is_none()));
            }
            Some(Op::Output(_)) if alias.is_none() => Role::Given,
            Some(Op::Primitive(primitive)) if self.spec(index).size() > 0 => match primitive {
                Primitive::Fill(..) | Primitive::Iota(..) => Role::Generator,
                Primitive::Unary(_) | Primitive::Binary(_) | Primitive::Select | Primitive::Cast(_) => {
                    Role::Elementwise
                }
                Primitive::Reduce { .. } => Role::Reduction,
                _ => Role::Alone,
            },
            Some(Op::Shortcut(Shortcut::Norm(_))) => Role::Reduction,
            Some(_) => Role::Alone,
        };
        let broadcasts = matches!(role, Role::Elementwise | Role::Reduction);
        let direct = alias.as_ref().map_or(&step.inputs[..], std::slice::from_ref);
        let source = |&input: &usize| {
            let source = self.source(input, broadcasts);
            // Converting as it is read costs less than a kernel for a small operand, such as a bias.
            let is_small_cast = role == Role::Elementwise
                && matches!(self.primitive(source), Some(Primitive::Cast(_)))
                && self.spec(source).size() < self.spec(index).size()
                && self.tape.steps[self.tape.steps[source].inputs[0]].is_leaf;
            if is_small_cast { self.tape.steps[source].inputs[0] } else { source }
        };
        let inputs: SmallVec<_> = direct.iter().map(source).collect();
        inputs.iter().for_each(|&input| self.consumers[input] += 1);
        (self.roles[index], self.inputs[index]) = (role, inputs);
        Ok(())
    }

    /// The step whose value this one merely hands on.
    pub(super) fn alias(&self, index: usize) -> Option<usize> {
        let step = &self.tape.steps[index];
        match step.op()? {
            Op::Argument | Op::Primitive(Primitive::View(View::StopGradient)) => Some(step.inputs[0]),
            Op::Output(output) => {
                let joint = &self.tape.steps[step.inputs[0]];
                let first_result = joint.inputs.len().checked_sub(self.tape.outputs(step.inputs[0]).len())?;
                matches!(joint.node().op, Op::Custom(_)).then(|| joint.inputs[first_result + output])
            }
            _ => None,
        }
    }

    /// Where the value of `index` really comes from, for a reader that `broadcasts` by itself or not.
    fn source(&self, mut index: usize, broadcasts: bool) -> usize {
        loop {
            let repeats =
                broadcasts && matches!(self.primitive(index), Some(Primitive::View(View::Broadcast(_))));
            match if repeats { Some(self.tape.steps[index].inputs[0]) } else { self.alias(index) } {
                Some(earlier) => index = earlier,
                None => return index,
            }
        }
    }
}

/// As in MLX, a placeholder that has outlived its trace is a runtime error.
fn placeholder_error(transform: &str, leaked: bool) -> unipool_ir::Error {
    let message = format!(
        "[eval] This array has no value: it depends on a placeholder of `{transform}`, which runs a function \
         once on stand-ins for its arguments. Such a function cannot evaluate them (by printing, item, \
         tolist, a mask index, nonzero or unique without a size), and what it makes from them must leave \
         through its results or captured outputs, not through a side effect."
    );
    if leaked { error!(Runtime, "{message}") } else { error!(Value, "{message}") }
}
