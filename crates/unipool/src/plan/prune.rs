//! The steps that must be computed, with edges leading past those that a kernel works out on the spot.

use std::cell::RefCell;

use smallvec::SmallVec;
use unipool_ir::{BinaryOp, Primitive, Result, View, error};

use super::flat::Flat;
use super::guard::{Guard, Question};
use super::{Shortcut, StreamRef, scalars};
use crate::graph::Op;

/// The most steps of one operand that its reader works out for itself.
const MAX_FORMULA: usize = 12;

/// What the planner can do with a step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    /// Its value is there already, or comes with that of a joint node.
    Given,
    Elementwise,
    Reduction,
    /// It runs by itself.
    Alone,
}

/// The operands of a step that are formulas: index arithmetic, or a cheap function of one smaller array that
/// is in memory anyway. Working one out at every point costs less than a kernel for it.
#[derive(Clone, Copy, Default)]
pub(super) struct Formulas {
    /// A bit for each such operand.
    pub(super) operands: u8,
    pub(super) steps: usize,
    /// Whether any depends on the index of a point.
    pub(super) counts: bool,
}

/// Lengths must be asked about with [`Graph::ask`], never read from `flat`.
pub(super) struct Graph<'a> {
    pub(super) flat: &'a Flat<'a>,
    pub(super) roles: Vec<Role>,
    /// What each needed step reads.
    pub(super) inputs: Vec<SmallVec<[usize; 4]>>,
    pub(super) formulas: Vec<Formulas>,
    /// How many needed steps read each step.
    pub(super) consumers: Vec<u32>,
    /// Whether each step's bytes may end up in a result, as it or under a view.
    pub(super) is_shown: Vec<bool>,
    /// See [`scalars::originals`].
    originals: Vec<usize>,
    guards: RefCell<Vec<Guard>>,
}

impl<'a> Graph<'a> {
    pub(super) fn new(flat: &'a Flat<'a>, streams: &[Option<StreamRef>]) -> Result<Self> {
        let count = flat.len();
        let mut graph = Self {
            flat,
            roles: vec![Role::Given; count],
            inputs: (0..count).map(|_| SmallVec::new()).collect(),
            formulas: vec![Formulas::default(); count],
            consumers: vec![0; count],
            is_shown: flat.wanted.clone(),
            originals: Vec::new(),
            guards: RefCell::default(),
        };
        graph.originals = scalars::originals(&graph, streams);
        for index in (0..count).rev() {
            if graph.is_needed(index) {
                graph.link(index)?;
            }
        }
        Ok(graph)
    }

    pub(super) fn into_guards(self) -> Vec<Guard> {
        self.guards.into_inner()
    }

    pub(super) fn is_needed(&self, index: usize) -> bool {
        self.flat.wanted[index] || self.consumers[index] > 0
    }

    pub(super) fn ask(&self, question: Question) -> bool {
        let answer = question.answer(self.flat);
        self.guards.borrow_mut().push(Guard { question, answer });
        answer
    }

    pub(super) fn same_shape(&self, a: usize, b: usize) -> bool {
        a == b || self.rank(a) == self.rank(b) && self.ask(Question::SameShape(a, b))
    }

    pub(super) fn rank(&self, index: usize) -> usize {
        self.flat.spec(index).shape.len()
    }

    /// Whether it is a view with all the elements of its input, in the same row-major order.
    pub(super) fn keeps_order(&self, index: usize) -> bool {
        match self.flat.view(index) {
            Some(View::Reshape(_) | View::Flatten(..) | View::Squeeze(_) | View::ExpandDims(_)) => true,
            Some(View::Transpose(order)) => {
                self.flat.long_axes(index).iter().map(|axis| order[axis]).is_sorted()
            }
            _ => false,
        }
    }

    /// What a kernel, which broadcasts by itself, reads for `index`.
    pub(super) fn past_broadcasts(&self, mut index: usize) -> usize {
        while let Some(View::Broadcast(_)) = self.flat.view(index) {
            index = self.flat.operands(index)[0];
        }
        self.originals.get(index).copied().unwrap_or(index)
    }

    fn link(&mut self, index: usize) -> Result<()> {
        let flat = self.flat;
        let role = match flat.op(index) {
            None => return Ok(()),
            Some(Op::Placeholder(transform)) => {
                return Err(placeholder_error(transform, flat.node(index).live_trace().is_none()));
            }
            Some(Op::Output(_)) => Role::Given,
            Some(Op::Primitive(primitive)) if !flat.spec(index).shape.contains(&0) => match primitive {
                Primitive::Fill(..)
                | Primitive::Iota(..)
                | Primitive::Random(_)
                | Primitive::Unary(_)
                | Primitive::Binary(_)
                | Primitive::Select
                | Primitive::Cast(_) => Role::Elementwise,
                Primitive::Reduce { .. } => Role::Reduction,
                _ => Role::Alone,
            },
            Some(Op::Shortcut(Shortcut::Norm(_))) => Role::Reduction,
            Some(_) => Role::Alone,
        };
        let mut inputs = SmallVec::<[usize; 4]>::new();
        let counts = matches!(flat.primitive(index), Some(Primitive::Iota(..) | Primitive::Random(_)));
        let mut formulas = Formulas { counts, ..Formulas::default() };
        for (place, &operand) in flat.operands(index).iter().enumerate() {
            if !matches!(role, Role::Elementwise | Role::Reduction) || flat.keys(index).is_some() {
                inputs.push(operand);
                continue;
            }
            let source = self.past_broadcasts(operand);
            let space = if flat.norm(index).is_none() && role == Role::Reduction { operand } else { index };
            let mut formula = Formula::default();
            let is_formula = match flat.primitive(source) {
                Some(Primitive::Fill(..) | Primitive::Iota(..) | Primitive::View(_)) => {
                    self.is_formula(source, true, &mut formula)
                }
                // With the reader's shape it fuses as any step does, and is computed once however many read it.
                Some(primitive) if is_cheap(primitive) => {
                    !self.same_shape(source, space) && self.is_formula(source, false, &mut formula)
                }
                _ => false,
            };
            if is_formula {
                formulas.operands |= 1 << place;
                formulas.steps += formula.steps;
                formulas.counts |= formula.counts;
            }
            inputs.extend(if is_formula { formula.loaded } else { Some(source) });
        }
        let shows_inputs = self.is_shown[index] && flat.node(index).op.may_share_bytes();
        for &input in &inputs {
            self.consumers[input] += 1;
            self.is_shown[input] |= shows_inputs;
        }
        (self.roles[index], self.inputs[index], self.formulas[index]) = (role, inputs, formulas);
        Ok(())
    }

    /// Under a view, which can only move the one long axis, nothing may be loaded.
    fn is_formula(&self, index: usize, under_view: bool, formula: &mut Formula) -> bool {
        let flat = self.flat;
        let index = self.past_broadcasts(index);
        let (before, operands) = (*formula, flat.operands(index));
        formula.steps += 1;
        let is_line = |step: usize| flat.long_axes(step).len() <= 1;
        match flat.primitive(index) {
            _ if formula.steps > MAX_FORMULA => false,
            Some(Primitive::Fill(..)) => true,
            Some(Primitive::Iota(..)) => {
                formula.counts = true;
                true
            }
            Some(primitive) if is_cheap(primitive) => {
                operands.iter().all(|&operand| self.is_formula(operand, under_view, formula))
            }
            _ if self.keeps_order(index)
                && is_line(index)
                && is_line(operands[0])
                && self.is_formula(operands[0], true, formula) =>
            {
                true
            }
            None | Some(Primitive::View(_) | Primitive::Routine(_)) => {
                *formula = Formula { loaded: Some(index), ..before };
                !under_view && before.loaded.is_none()
            }
            _ => false,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Formula {
    steps: usize,
    loaded: Option<usize>,
    counts: bool,
}

fn is_cheap(primitive: &Primitive) -> bool {
    use BinaryOp::{Add, Less, LessEqual, Multiply, Subtract};
    matches!(primitive, Primitive::Cast(_) | Primitive::Binary(Add | Subtract | Multiply | Less | LessEqual))
}

/// As in MLX, a placeholder that has outlived its trace is a runtime error. Packages match on the first
/// sentence, and on "function transformations".
fn placeholder_error(transform: &str, leaked: bool) -> unipool_ir::Error {
    let message = format!(
        "[eval] Not allowed inside a graph transformation. This array has no value: it depends on a \
         placeholder of `{transform}`. Such function transformations run a function once on stand-ins for \
         its arguments. It cannot evaluate them (by printing, item, tolist, a mask index, nonzero or unique \
         without a size), and what it makes from them must leave through its results or captured outputs, \
         not through a side effect."
    );
    if leaked { error!(Runtime, "{message}") } else { error!(Value, "{message}") }
}
