//! A tape as the planner sees it: small compiled calls are inlined, and nodes that only hand a value on are gone.

use std::ops::Range;

use smallvec::SmallVec;
use unipool_ir::{AxisSet, Primitive, Spec, View};
use unipool_runtime::prefetch;

use super::{Norm, Rotation, Shortcut};
use crate::graph::{Function, Node, Op, Tape};

struct Step<'a> {
    node: &'a Node,
    is_leaf: bool,
    edges: Range<usize>,
}

pub(super) struct Flat<'a> {
    steps: Vec<Step<'a>>,
    edges: Vec<usize>,
    /// The step that has the value of each step of the tape. Joint nodes have none.
    pub(super) at: Vec<usize>,
    /// The steps whose values must outlast the plan.
    pub(super) wanted: Vec<bool>,
    pub(super) roots: Vec<usize>,
    /// How many of the first steps must keep their order, since some of those were recorded with a turn.
    pub(super) pinned: usize,
    /// The calls that are not inlined.
    pub(super) calls: Vec<usize>,
}

const NONE: usize = usize::MAX;
/// A function of up to this many steps is planned with its caller, so that it fuses with its neighbours.
const MAX_INLINED: usize = 64;
/// But not beyond this many steps in all, as in a loop that calls it thousands of times.
const MAX_INLINING: usize = 1 << 15;

impl<'a> Flat<'a> {
    /// `wanted` lists steps of the tape.
    pub(super) fn new(tape: &'a Tape, wanted: impl IntoIterator<Item = usize>) -> Self {
        let count = tape.steps.len();
        let (at, roots, pinned, calls) = Default::default();
        let steps = Vec::with_capacity(2 * count);
        let mut flat = Self {
            steps,
            edges: Vec::with_capacity(3 * count),
            at,
            wanted: Vec::new(),
            roots,
            pinned,
            calls,
        };
        let mut at = vec![NONE; count];
        flat.append(tape, &mut at);
        flat.wanted = vec![false; flat.len()];
        wanted.into_iter().for_each(|step| flat.wanted[at[step]] = true);
        Self { roots: tape.roots.iter().map(|&root| at[root]).collect(), at, ..flat }
    }

    /// Adds the steps of `tape` that have no place in `at` yet.
    fn append(&mut self, tape: &'a Tape, at: &mut [usize]) {
        for (index, step) in tape.steps.iter().enumerate() {
            match step.op() {
                _ if at[index] != NONE => {}
                Some(
                    Op::Argument
                    | Op::Copy
                    | Op::Choice(_)
                    | Op::Known(_)
                    | Op::Primitive(Primitive::View(View::StopGradient)),
                ) => {
                    at[index] = at[step.inputs[0]];
                }
                Some(Op::Custom(_) | Op::Control(_)) => {
                    let results = tape.outputs(index).rev().zip(step.inputs.iter().rev());
                    results.for_each(|(output, &result)| at[output] = at[result]);
                }
                Some(Op::Call(function)) if self.inlines(function) => {
                    let template = &*function.template;
                    let mut inner = SmallVec::<[usize; 64]>::from_elem(NONE, template.tape.steps.len());
                    let arguments = template.used_parameters().zip(&step.inputs);
                    arguments.for_each(|((_, leaf), &argument)| inner[leaf] = at[argument]);
                    self.append(&template.tape, &mut inner);
                    let results = tape.outputs(index).zip(&template.tape.roots);
                    results.for_each(|(output, &root)| at[output] = inner[root]);
                }
                op => {
                    if let Some(Op::Call(_)) = op {
                        self.calls.push(self.steps.len());
                    }
                    let first = self.edges.len();
                    self.edges.extend(step.inputs.iter().map(|&input| at[input]));
                    at[index] = self.steps.len();
                    self.steps.push(Step {
                        node: step.node(),
                        is_leaf: step.is_leaf,
                        edges: first..self.edges.len(),
                    });
                }
            }
            if !step.is_leaf && step.node().turn.is_some() {
                self.pinned = self.steps.len();
            }
        }
    }

    fn inlines(&self, function: &Function) -> bool {
        match function.composition {
            Some(_) => !function.stands_alone,
            None => function.template.tape.steps.len() <= MAX_INLINED && self.steps.len() <= MAX_INLINING,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.steps.len()
    }

    pub(super) fn node(&self, index: usize) -> &'a Node {
        self.steps[index].node
    }

    /// Asks for the spec and the op of a step, if there is one.
    #[inline]
    pub(super) fn prefetch(&self, index: usize) {
        if let Some(&Step { node, is_leaf, .. }) = self.steps.get(index) {
            prefetch(&node.spec);
            if !is_leaf {
                prefetch(&node.op);
            }
        }
    }

    pub(super) fn is_leaf(&self, index: usize) -> bool {
        self.steps[index].is_leaf
    }

    /// What a step was recorded on.
    pub(super) fn operands(&self, index: usize) -> &[usize] {
        &self.edges[self.steps[index].edges.clone()]
    }

    /// The steps that hold the results of the op at `index`.
    pub(super) fn outputs(&self, index: usize) -> Range<usize> {
        self.node(index)
            .joint
            .as_ref()
            .map_or(index..index + 1, |joint| index + 1..index + 1 + joint.specs.len())
    }

    pub(super) fn spec(&self, index: usize) -> &'a Spec {
        &self.node(index).spec
    }

    /// The axes that are longer than one.
    pub(super) fn long_axes(&self, index: usize) -> AxisSet {
        self.spec(index).shape.iter().enumerate().filter(|axis| *axis.1 > 1).map(|axis| axis.0).collect()
    }

    /// How it is computed, unless it is a leaf.
    pub(super) fn op(&self, index: usize) -> Option<&'a Op> {
        let step = &self.steps[index];
        (!step.is_leaf).then_some(&step.node.op)
    }

    pub(super) fn primitive(&self, index: usize) -> Option<&'a Primitive> {
        if let Op::Primitive(primitive) = self.op(index)? { Some(primitive) } else { None }
    }

    pub(super) fn view(&self, index: usize) -> Option<&'a View> {
        if let Primitive::View(view) = self.primitive(index)? { Some(view) } else { None }
    }

    /// The keys of a step that draws random words.
    pub(super) fn keys(&self, index: usize) -> Option<usize> {
        matches!(self.primitive(index), Some(Primitive::Random(_))).then(|| self.operands(index)[0])
    }

    pub(super) fn norm(&self, index: usize) -> Option<&'a Norm> {
        if let Op::Shortcut(Shortcut::Norm(norm)) = self.op(index)? { Some(norm) } else { None }
    }

    pub(super) fn rotation(&self, index: usize) -> Option<&'a Rotation> {
        if let Op::Shortcut(Shortcut::Rotation(rotation)) = self.op(index)? { Some(rotation) } else { None }
    }
}
