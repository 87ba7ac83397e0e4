//! A traced function, cut loose from every value, that can be recorded again on any inputs.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use unipool_ir::{Primitive, Result, Routine, Spec, View, error};

use super::{InOrder, Node, Op, Step, Tape, TraceScope};
use crate::{Array, Stream};

/// A graph whose leaves are all placeholders, so that it keeps no memory alive.
pub(crate) struct Template {
    pub(crate) tape: Tape,
    /// The spec of each parameter, and its step if any result depends on it.
    pub(crate) parameters: Vec<(Spec, Option<usize>)>,
    /// The parameter that each leaf is.
    pub(crate) parameter_at: FxHashMap<usize, usize>,
    /// Whether it holds a collective.
    pub(crate) communicates: bool,
    /// Whether it holds a loop or a branch, and so cannot be one plan.
    pub(crate) has_control: bool,
}

impl Array {
    /// Records a primitive of a trace on inputs that may have other lengths.
    pub(crate) fn apply_again(primitive: &Primitive, inputs: &[&Array]) -> Result<Vec<Array>> {
        let fitted = match (primitive, inputs) {
            (Primitive::Routine(Routine::Conv(conv)), [first, _]) => {
                Primitive::Routine(Routine::Conv(conv.fitted_to(first.shape())))
            }
            _ => primitive.clone(),
        };
        Array::apply_many(fitted, inputs)
    }
}

impl Step {
    /// Records its op again, on other inputs.
    pub(crate) fn reapply(&self, inputs: &[&Array]) -> Result<Vec<Array>> {
        let node = self.node();
        let _scopes = (node.stream.map(Stream::enter), node.turn.map(|_| InOrder::begin()));
        match &node.op {
            Op::Primitive(primitive) => Array::apply_again(primitive, inputs),
            Op::Custom(_) => {
                let results = node.joint.as_ref().map_or(0, |joint| joint.specs.len());
                let specs =
                    inputs[inputs.len() - results..].iter().map(|result| result.spec().clone()).collect();
                Ok(Array::record_joint(node.op.clone(), specs, None, inputs))
            }
            Op::Control(control) => control.apply(inputs),
            Op::Deferred(_) => {
                let specs = node.joint.iter().flat_map(|joint| joint.specs.clone()).collect();
                Ok(Array::record_joint(node.op.clone(), specs, None, inputs))
            }
            Op::Argument | Op::Copy | Op::Choice(_) => Ok(vec![inputs[0].clone()]),
            Op::Placeholder(transform) => {
                Err(error!(Value, "[{transform}] A placeholder has left its function through a side effect."))
            }
            op => unreachable!("{} is always a leaf of a trace", op.name()),
        }
    }
}

impl Tape {
    /// The part of the graph behind `results` that `scope` has traced.
    pub(crate) fn of_trace(scope: &TraceScope, results: &[Array]) -> Self {
        Self::record(&super::lock(), results, |node, _| !scope.covers(node) || scope.owns(node))
    }

    /// Gives every step a value, and returns those of the roots: `leaf` has them for the leaves, and
    /// `apply` makes an op's results from its inputs.
    pub(crate) fn interpret<T: Clone>(
        &self,
        mut leaf: impl FnMut(usize) -> Result<T>,
        mut apply: impl FnMut(usize, &[&T]) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let mut values: Vec<Option<T>> = vec![None; self.steps.len()];
        for (index, step) in self.steps.iter().enumerate() {
            match step.op() {
                None => values[index] = Some(leaf(index)?),
                Some(Op::Output(_)) => {}
                Some(_) => {
                    let inputs: SmallVec<[&T; 3]> =
                        step.inputs.iter().flat_map(|&input| &values[input]).collect();
                    let results = apply(index, &inputs)?;
                    drop(inputs);
                    self.outputs(index)
                        .zip(results)
                        .for_each(|(output, result)| values[output] = Some(result));
                }
            }
        }
        Ok(self.roots.iter().flat_map(|&root| values[root].clone()).collect())
    }
}

impl Template {
    /// The function from `arguments` to `results` that `scope` has traced, with common subexpressions
    /// merged. Whatever else it read is returned too, and makes up its last parameters.
    pub(crate) fn capture(
        scope: &TraceScope,
        arguments: &[Array],
        results: &[Array],
    ) -> Result<(Self, Vec<Array>)> {
        let is_generated =
            |node: &Node| matches!(node.primitive(), Some(Primitive::Fill(..) | Primitive::Iota(..)));
        let is_leaf = |node: &Node, scheduled: bool| {
            scope.owns(node) || !scope.covers(node) && (scheduled || !is_generated(node))
        };
        let tape = Tape::record(&super::lock(), results, is_leaf);
        let mut places: FxHashMap<usize, usize> = arguments.iter().map(Array::id).zip(0..).collect();
        let leaves = tape.steps.iter().filter(|step| step.is_leaf).map(|step| &step.array);
        let captured: Vec<Array> = leaves.filter(|leaf| !places.contains_key(&leaf.id())).cloned().collect();
        places.extend(captured.iter().map(Array::id).zip(arguments.len()..));
        let specs: Vec<Spec> = arguments.iter().chain(&captured).map(|array| array.spec().clone()).collect();
        let template = Self::build(specs, |parameters| {
            let mut known = FxHashMap::<_, Vec<Array>>::default();
            let leaf = |index: usize| Ok(parameters[places[&tape.steps[index].array.id()]].clone());
            tape.interpret(leaf, |index, inputs| {
                let step = &tape.steps[index];
                let mergeable = step.node().primitive().filter(|_| !step.node().op.is_collective());
                let Some(primitive) = mergeable else { return step.reapply(inputs) };
                let key = (
                    primitive,
                    step.node().stream.map(Stream::index),
                    inputs.iter().map(|input| input.id()).collect::<Vec<_>>(),
                );
                match known.get(&key) {
                    Some(results) => Ok(results.clone()),
                    None => step.reapply(inputs).inspect(|results| _ = known.insert(key, results.clone())),
                }
            })
        })?;
        Ok((template, captured))
    }

    /// Traces `function`, which must read nothing but its parameters.
    pub(crate) fn build(
        specs: Vec<Spec>,
        function: impl FnOnce(&[Array]) -> Result<Vec<Array>>,
    ) -> Result<Self> {
        let scope = TraceScope::begin();
        let placeholders: Vec<Array> =
            specs.iter().map(|spec| scope.placeholder("compile", spec.clone())).collect();
        let results = function(&placeholders)?;
        let mut tape = Tape::record(&super::lock(), &results, |node, _| scope.owns(node));
        tape.steps.shrink_to_fit();
        let parameters: Vec<_> = specs.into_iter().zip(tape.find_leaves(&placeholders)).collect();
        let parameter_at = parameters
            .iter()
            .zip(0..)
            .filter_map(|((_, step), parameter)| Some(((*step)?, parameter)))
            .collect();
        let communicates = tape.steps.iter().any(|step| step.node().op.is_collective());
        let has_control = tape.steps.iter().any(|step| matches!(step.op(), Some(Op::Control(_))));
        Ok(Self { tape, parameters, parameter_at, communicates, has_control })
    }

    /// Each parameter that some result depends on, with its step.
    pub(crate) fn used_parameters(&self) -> impl Iterator<Item = (usize, usize)> {
        self.parameters.iter().enumerate().filter_map(|(parameter, (_, step))| Some((parameter, (*step)?)))
    }

    /// Records the function on `arguments`, inferring every shape anew.
    pub(crate) fn instantiate(&self, arguments: &[Array]) -> Result<Vec<Array>> {
        let argument = |leaf| Ok(arguments[self.parameter_at[&leaf]].clone());
        self.tape.interpret(argument, |index, inputs| self.tape.steps[index].reapply(inputs))
    }

    /// Whether no op has a length built into it. A fill or a range may be a constant, and tells the trace if not.
    pub(crate) fn is_shape_generic(&self) -> bool {
        self.tape.steps.iter().filter_map(|step| step.node().primitive()).all(|primitive| match primitive {
            Primitive::Routine(Routine::Conv(conv)) => !conv.padding_after.is_empty(),
            Primitive::View(
                View::Reshape(_) | View::Broadcast(_) | View::Slice(_) | View::Strided { .. },
            )
            | Primitive::Routine(Routine::Partition { .. } | Routine::Fft(_) | Routine::Custom(_))
            | Primitive::SliceUpdate(_) => false,
            _ => true,
        })
    }
}
