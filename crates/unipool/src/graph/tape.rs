//! A graph laid out flat, each node after its inputs. Evaluation and every transform start here.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use unipool_ir::small_copy;

use super::{GraphLock, Node, Op};
use crate::Array;

/// A graph that outgrows this is most likely a model's, and gets room for that at once.
const SMALL: usize = 64;
const LARGE: usize = 8192;

/// One node of a [`Tape`].
pub(crate) struct Step {
    pub(crate) array: Array,
    /// The steps that it reads; none if it is a leaf.
    pub(crate) inputs: SmallVec<[usize; 4]>,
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

/// A node whose inputs are being visited.
struct Frame {
    array: Array,
    /// Where its inputs start on the stack of those still to be visited, and on that of those which have been.
    unvisited: usize,
    visited: usize,
}

impl Tape {
    /// Walks depth first, with a stack on the heap, and stops where `is_leaf` says so. That is also
    /// told whether the node has been scheduled. Nodes that have a turn are visited first.
    pub(crate) fn record<'a>(
        lock: &GraphLock,
        roots: impl IntoIterator<Item = &'a Array>,
        is_leaf: impl Fn(&Node, bool) -> bool,
    ) -> Self {
        let roots: Vec<&Array> = roots.into_iter().collect();
        let tape = Self::walk(lock, &roots, &is_leaf);
        let has_turn =
            |step: &&Step| !step.is_leaf && step.node().turn.is_some() && step.node().joint.is_none();
        let mut first: Vec<Array> =
            tape.steps.iter().filter(has_turn).map(|step| step.array.clone()).collect();
        if first.is_empty() {
            return tape;
        }
        first.sort_unstable_by_key(|array| array.0.turn);
        drop(tape);
        let mut tape = Self::walk(lock, &first.iter().chain(roots).collect::<Vec<_>>(), &is_leaf);
        tape.roots.drain(..first.len());
        tape
    }

    fn walk(lock: &GraphLock, roots: &[&Array], is_leaf: &impl Fn(&Node, bool) -> bool) -> Self {
        let mut walk = Walk::begin(lock);
        let mut frames: Vec<Frame> = Vec::new();
        let mut unvisited: Vec<Array> = roots.iter().rev().map(|&root| root.clone()).collect();
        loop {
            if let Some(frame) = frames.pop_if(|frame| frame.unvisited == unvisited.len()) {
                let inputs = small_copy(&walk.visited[frame.visited..]);
                walk.visited.truncate(frame.visited);
                walk.finish(Step { array: frame.array, inputs, is_leaf: false });
                continue;
            }
            let Some(array) = unvisited.pop() else { return Self { steps: walk.steps, roots: walk.visited } };
            if let Some(index) = walk.place_of(&array) {
                walk.visited.push(index);
                continue;
            }
            let (scheduled, first) = (array.0.tensor.get().is_some(), unvisited.len());
            let stops = is_leaf(&array.0, scheduled);
            if !stops {
                if let Op::Choice(choice) = &array.0.op {
                    choice.settle(&array.0);
                }
                let inputs = array.0.inputs.lock();
                inputs.iter().for_each(Array::prefetch);
                inputs.iter().rev().for_each(|input| unvisited.push(input.clone()));
            }
            // A scheduled node that has let go of its inputs is just a value.
            if stops || scheduled && unvisited.len() == first {
                walk.finish(Step { array, inputs: SmallVec::new(), is_leaf: true });
            } else {
                frames.push(Frame { array, unvisited: first, visited: walk.visited.len() });
            }
        }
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

/// From the roots down, so that each node goes in its turn rather than in a cascade at the end.
impl Drop for Tape {
    fn drop(&mut self) {
        const AHEAD: usize = 8;
        while let Some(step) = self.steps.pop() {
            if let Some(later) = self.steps.get(self.steps.len().wrapping_sub(AHEAD)) {
                later.array.prefetch();
            }
            drop(step);
        }
    }
}

/// The steps of all walks are numbered on from one. A node keeps its latest number, so a walk needs no table.
static NEXT_VISIT: AtomicU64 = AtomicU64::new(1);

struct Walk {
    steps: Vec<Step>,
    /// The number of its first step.
    first: u64,
    /// The steps of the roots so far, and then of the inputs so far of each open frame.
    visited: Vec<usize>,
}

impl Walk {
    fn begin(_lock: &GraphLock) -> Self {
        Self { steps: Vec::new(), first: NEXT_VISIT.load(Relaxed), visited: Vec::new() }
    }

    #[inline]
    fn place_of(&self, array: &Array) -> Option<usize> {
        array.0.visit.load(Relaxed).checked_sub(self.first).map(|place| place as usize)
    }

    #[inline]
    fn push(&mut self, step: Step) {
        let number = self.first + self.steps.len() as u64;
        step.node().visit.store(number, Relaxed);
        NEXT_VISIT.store(number + 1, Relaxed);
        self.steps.push(step);
    }

    #[inline]
    fn finish(&mut self, step: Step) {
        if let Some(&Op::Output(output)) = step.op() {
            return self.visited.push(step.inputs[0] + 1 + output);
        }
        let index = self.steps.len();
        let outputs = step.node().joint.as_ref().map_or(0, |joint| joint.specs.len());
        if index == SMALL {
            self.steps.reserve(LARGE);
        }
        self.push(step);
        self.visited.push(index);
        for output in 0..outputs {
            let array = self.steps[index].array.joint_output(output);
            self.push(Step { array, inputs: small_copy(&[index]), is_leaf: false });
        }
    }
}
