//! A graph laid out flat, each node after its inputs. Evaluation and every transform start here.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{GraphLock, Node, Op};
use crate::Array;

/// One node of a [`Tape`].
pub(crate) struct Step {
    pub(crate) array: Array,
    /// The steps that it reads; none if it is a leaf.
    pub(crate) inputs: SmallVec<[usize; 2]>,
    /// Whether the walk stopped here.
    pub(crate) is_leaf: bool,
}

impl Step {
    pub(crate) fn node(&self) -> &Node {
        &self.array.0
    }

    /// How it is computed, unless it is a leaf.
    pub(crate) fn op(&self) -> Option<&Op> {
        (!self.is_leaf).then_some(&self.node().op)
    }
}

/// The steps that some roots depend on. A joint node is followed at once by all its results.
#[derive(Default)]
pub(crate) struct Tape {
    pub(crate) steps: Vec<Step>,
    /// The step of each root.
    pub(crate) roots: Vec<usize>,
}

struct Frame {
    step: Step,
    /// The inputs not yet visited, last first.
    unvisited: SmallVec<[Array; 2]>,
    /// Whether another edge may lead here.
    shared: bool,
}

impl Tape {
    /// Walks depth first, with a stack on the heap, and stops where `is_leaf` says so. That is also
    /// told whether the node has been scheduled. Nodes that have a turn are visited first.
    pub(crate) fn record<'a>(
        _lock: &GraphLock,
        roots: impl IntoIterator<Item = &'a Array>,
        is_leaf: impl Fn(&Node, bool) -> bool,
    ) -> Self {
        let roots: Vec<&Array> = roots.into_iter().collect();
        let tape = Self::walk(&roots, &is_leaf);
        let has_turn =
            |step: &&Step| !step.is_leaf && step.node().turn.is_some() && step.node().joint.is_none();
        let mut first: Vec<Array> =
            tape.steps.iter().filter(has_turn).map(|step| step.array.clone()).collect();
        if first.is_empty() {
            return tape;
        }
        first.sort_unstable_by_key(|array| array.0.turn);
        drop(tape);
        let mut tape = Self::walk(&first.iter().chain(roots).collect::<Vec<_>>(), &is_leaf);
        tape.roots.drain(..first.len());
        tape
    }

    fn walk(roots: &[&Array], is_leaf: &dyn Fn(&Node, bool) -> bool) -> Self {
        thread_local! {
            /// The steps and shared nodes of the walk before. Loops walk the like of it again.
            static SIZES: Cell<[usize; 2]> = const { Cell::new([0; 2]) };
        }
        let [steps, shared] = SIZES.get().map(|size| size.min(1 << 14));
        let mut tape = Self { steps: Vec::with_capacity(steps), roots: Vec::new() };
        let mut visited = FxHashMap::<usize, usize>::with_capacity_and_hasher(shared, Default::default());
        let mut stack: Vec<Frame> = Vec::new();
        let open = |array: Array, shared: bool| {
            let state = array.0.state.lock();
            let scheduled = state.tensor.is_some();
            // A scheduled node that has let go of its inputs is just a value.
            let is_leaf = is_leaf(&array.0, scheduled) || scheduled && state.inputs.is_empty();
            let unvisited =
                if is_leaf { SmallVec::new() } else { state.inputs.iter().rev().cloned().collect() };
            drop(state);
            Frame { step: Step { array, inputs: SmallVec::new(), is_leaf }, unvisited, shared }
        };
        for &root in roots {
            if !visited.contains_key(&root.id()) {
                stack.push(open(root.clone(), true));
            }
            while let Some(frame) = stack.last_mut() {
                if let Some(input) = frame.unvisited.pop() {
                    // Two references are this edge and our clone of it, so the map can be skipped.
                    let shared = Arc::strong_count(&input.0) > 2 || matches!(input.0.op, Op::Output(_));
                    match shared.then(|| visited.get(&input.id())).flatten() {
                        Some(&index) => frame.step.inputs.push(index),
                        None => match open(input, shared) {
                            Frame { step, .. } if step.is_leaf => {
                                frame.step.inputs.push(tape.finish(step, shared, &mut visited));
                            }
                            inner => stack.push(inner),
                        },
                    }
                } else if let Some(Frame { step, shared, .. }) = stack.pop() {
                    let index = tape.finish(step, shared, &mut visited);
                    stack.last_mut().into_iter().for_each(|consumer| consumer.step.inputs.push(index));
                }
            }
            tape.roots.push(visited[&root.id()]);
        }
        SIZES.set([tape.steps.len(), visited.len()]);
        tape
    }

    fn finish(&mut self, step: Step, shared: bool, visited: &mut FxHashMap<usize, usize>) -> usize {
        if let Some(&Op::Output(output)) = step.op() {
            return step.inputs[0] + 1 + output;
        }
        let index = self.steps.len();
        if shared {
            visited.insert(step.array.id(), index);
        }
        let outputs = step.node().joint.as_ref().map_or(0, |joint| joint.specs.len());
        self.steps.push(step);
        for output in 0..outputs {
            let array = self.steps[index].array.joint_output(output);
            visited.insert(array.id(), self.steps.len());
            self.steps.push(Step { array, inputs: SmallVec::from_slice(&[index]), is_leaf: false });
        }
        index
    }

    /// The steps that hold the results of the op at `index`.
    pub(crate) fn outputs(&self, index: usize) -> Range<usize> {
        match &self.steps[index].node().joint {
            Some(joint) => index + 1..index + 1 + joint.specs.len(),
            None => index..index + 1,
        }
    }

    /// The leaf that each of `arrays` is, if any.
    pub(crate) fn find_leaves(&self, arrays: &[Array]) -> Vec<Option<usize>> {
        let leaves = self.steps.iter().enumerate().filter(|(_, step)| step.is_leaf);
        let steps: FxHashMap<usize, usize> = leaves.map(|(index, step)| (step.array.id(), index)).collect();
        arrays.iter().map(|array| steps.get(&array.id()).copied()).collect()
    }

    /// The steps that apply an op: neither leaves nor results of joint nodes.
    pub(crate) fn operations(&self) -> impl DoubleEndedIterator<Item = (usize, &Step)> {
        self.steps.iter().enumerate().filter(|(_, step)| !matches!(step.op(), None | Some(Op::Output(_))))
    }
}
