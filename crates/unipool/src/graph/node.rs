//! One array in the graph, and the ways to make one.

use std::num::NonZeroU64;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;
use unipool_ir::{Dtype, Primitive, Result, Spec};
use unipool_runtime::{Tensor, prefetch_shared};

use super::aliasing::{Membership, Slot};
use super::choice::Choice;
use super::order::next_turn;
use super::{Composition, Control, CustomRules, Function, Idiom, InOrder, Shortcut, Trace};
use crate::deferred::Deferred;
use crate::{Array, Stream};

/// Writes an array's bytes, in row-major order.
pub(crate) type Source = Arc<dyn Fn(&mut [u8]) -> Result<()> + Send + Sync>;

/// How a node's value comes about.
#[derive(Clone)]
pub(crate) enum Op {
    Primitive(Primitive),
    /// It was given.
    Data,
    /// It stands for an argument of the named transform, and has no value.
    Placeholder(&'static str),
    /// Its input, marked as an argument of a differentiated function.
    Argument,
    /// Its input, in another alias set.
    Copy,
    /// One of its two inputs, which have the same value.
    Choice(Choice),
    Load(Source),
    /// One result of its input, which is a joint node.
    Output(usize),
    /// A function's arguments and then its results, of which it hands on the results, under rules of
    /// the user's for transforms.
    Custom(Arc<CustomRules>),
    /// A loop or a branch, which hands on its last inputs once it has run.
    Control(Arc<Control>),
    /// A compiled function, or a composition.
    Call(Arc<Function>),
    /// A composition as one node, which is cheaper to record and to plan. Like a call, it is made only where
    /// no transform is looking, so it needs no rules.
    Shortcut(Shortcut),
    /// Its first input, which is an idiom of the others.
    Known(Idiom),
    /// An operation on placeholders that a shapeless export stores whole. Nothing else sees one.
    Deferred(Arc<Deferred>),
}

impl Op {
    #[inline]
    pub(crate) fn is_collective(&self) -> bool {
        match self {
            Self::Primitive(primitive) => matches!(primitive, Primitive::Collective(_)),
            Self::Control(control) => control.communicates(),
            _ => false,
        }
    }

    /// Whether its result can be the bytes of an input that is still in use.
    pub(crate) fn may_share_bytes(&self) -> bool {
        match self {
            Self::Primitive(primitive) => {
                matches!(primitive, Primitive::View(_) | Primitive::Contiguous { .. } | Primitive::Depends)
            }
            _ => true,
        }
    }

    pub(crate) fn name(&self) -> String {
        match self {
            Self::Primitive(primitive) => return primitive.name(),
            Self::Data => "data",
            Self::Placeholder(_) => "placeholder",
            Self::Argument => "argument",
            Self::Copy | Self::Choice(_) => "copy",
            Self::Load(_) => "load",
            Self::Output(_) => "output",
            Self::Custom(_) => "custom_function",
            Self::Control(control) => control.kind.name(),
            Self::Call(function) => function.composition.map_or("compiled", Composition::name),
            Self::Known(Idiom::Softmax) => "softmax",
            Self::Known(Idiom::Decoded(_)) => "dequantize",
            Self::Known(Idiom::Scores(_)) => "quantized_matmul",
            Self::Shortcut(shortcut) => shortcut.name(),
            Self::Deferred(_) => "deferred",
        }
        .to_owned()
    }
}

/// The order of the fields keeps down the cache lines that an evaluation reads: a leaf needs none after its tensor.
#[repr(C)]
pub(crate) struct Node {
    pub(crate) spec: Spec,
    /// Where the latest walk to reach it has put it; see [`Tape`](super::Tape).
    pub(super) visit: AtomicU64,
    /// `None` where nothing runs.
    pub(crate) stream: Option<Stream>,
    /// The innermost transform whose arguments it depends on.
    pub(crate) trace: Option<Arc<Trace>>,
    /// Present if the op has several results. The node then is no array itself: each result is a node
    /// of its own, so that holding one does not keep the others' memory.
    pub(crate) joint: Option<Box<Joint>>,
    /// Its place among the nodes that run in the order of their recording.
    pub(crate) turn: Option<NonZeroU64>,
    pub(super) membership: Membership,
    /// Set when it is scheduled, under the lock of the graph.
    pub(crate) tensor: Slot,
    /// Dropped once the node is scheduled, unless a transform still needs them.
    pub(crate) inputs: Mutex<SmallVec<[Array; 4]>>,
    pub(crate) op: Op,
}

pub(crate) struct Joint {
    pub(crate) specs: Vec<Spec>,
    outputs: Mutex<Vec<Weak<Node>>>,
}

impl Node {
    // Inlined, so that a node is built where it will stay.
    #[inline(always)]
    fn new(op: Op, spec: Spec, stream: Option<Stream>, inputs: &[&Array]) -> Self {
        let (trace, turn) = trace_and_turn(&op, inputs);
        Self {
            membership: Membership::of(&op, inputs),
            op,
            spec,
            visit: AtomicU64::new(0),
            stream,
            trace,
            joint: None,
            turn,
            inputs: Mutex::new(handles(inputs)),
            tensor: Slot::default(),
        }
    }

    #[inline]
    pub(crate) fn live_trace(&self) -> Option<&Arc<Trace>> {
        self.trace.as_ref()?.live()
    }

    /// Whether it is a loop or a branch that has yet to run.
    #[inline]
    pub(crate) fn awaits_host(&self) -> bool {
        matches!(&self.op, Op::Control(control) if !control.results.is_empty() && self.inputs.lock().len() == control.inputs)
    }

    #[inline]
    pub(crate) fn primitive(&self) -> Option<&Primitive> {
        if let Op::Primitive(primitive) = &self.op { Some(primitive) } else { None }
    }
}

fn trace_and_turn(op: &Op, inputs: &[&Array]) -> (Option<Arc<Trace>>, Option<NonZeroU64>) {
    let mut trace: Option<&Arc<Trace>> = None;
    for live in inputs.iter().filter_map(|input| input.0.live_trace()) {
        if trace.is_none_or(|known| known.id() < live.id()) {
            trace = Some(live);
        }
    }
    if !op.is_collective() {
        let staging = Trace::staging().filter(|_| matches!(op, Op::Primitive(_) | Op::Control(_)));
        let is_inner = |staging: &Arc<Trace>| trace.is_none_or(|known| known.id() < staging.id());
        return (staging.filter(is_inner).or_else(|| trace.cloned()), next_turn());
    }
    // A collective reads other processes, so it is no constant of any transform, and it keeps its turn.
    let _in_order = InOrder::begin();
    (Trace::innermost().or(trace.cloned()), next_turn())
}

#[inline(always)]
fn handles(arrays: &[&Array]) -> SmallVec<[Array; 4]> {
    if arrays.len() > 4 {
        return SmallVec::from_vec(arrays.iter().copied().cloned().collect());
    }
    let mut handles = SmallVec::new();
    for &array in arrays {
        handles.push(array.clone());
    }
    handles
}

/// Calls `work` with the arrays' specs.
#[inline(always)]
fn with_specs<T>(arrays: &[&Array], work: impl FnOnce(&[&Spec]) -> T) -> T {
    let (few, many): ([&Spec; 4], Vec<&Spec>);
    work(match arrays.len() {
        0 => &[],
        count @ 1..=4 => {
            let spec = |index: usize| arrays[index.min(count - 1)].spec();
            few = [spec(0), spec(1), spec(2), spec(3)];
            &few[..count]
        }
        _ => {
            many = arrays.iter().map(|array| array.spec()).collect();
            &many
        }
    })
}

impl Drop for Node {
    /// Unlinks the nodes that only this one holds with a loop, since a chain can outgrow any stack.
    fn drop(&mut self) {
        let orphans = self.inputs.get_mut();
        while let Some(Array(mut input)) = orphans.pop() {
            let mut adopt = |node: &mut Node| {
                while let Some(orphan) = node.inputs.get_mut().pop() {
                    orphans.push(orphan);
                }
            };
            // Nodes are large, so one is moved only if others may still reach it.
            if Arc::strong_count(&input) == 1
                && let Some(node) = Arc::get_mut(&mut input)
            {
                adopt(node);
            } else if let Some(node) = &mut Arc::into_inner(input) {
                adopt(node);
            }
        }
    }
}

impl Array {
    /// Records a primitive with one result on the current stream.
    pub(crate) fn apply(primitive: Primitive, inputs: &[&Array]) -> Result<Self> {
        let spec = with_specs(inputs, |specs| primitive.infer_one(specs))?;
        Self::inferred(primitive, spec, inputs)
    }

    /// [`Array::apply`] where the caller knows that inference would give `spec`.
    #[inline(always)]
    pub(crate) fn inferred(primitive: Primitive, spec: Spec, inputs: &[&Array]) -> Result<Self> {
        debug_assert!(with_specs(inputs, |specs| primitive.infer_one(specs)).is_ok_and(|own| own == spec));
        let stream = Stream::current()?;
        Ok(Self::record(Op::Primitive(primitive), spec, Some(stream), inputs))
    }

    /// Records a primitive with any number of results on the current stream.
    pub(crate) fn apply_many(primitive: Primitive, inputs: &[&Array]) -> Result<Vec<Self>> {
        let mut specs = with_specs(inputs, |specs| primitive.infer(specs))?;
        let op = Op::Primitive(primitive);
        let stream = Some(Stream::current()?);
        Ok(match specs.len() {
            1 => vec![Self::record(op, specs.swap_remove(0), stream, inputs)],
            _ => Self::record_joint(op, specs.into_vec(), stream, inputs),
        })
    }

    /// Asks for the memory of its node, up to the start of the op.
    #[inline(always)]
    pub(crate) fn prefetch(&self) {
        prefetch_shared(&self.0, std::mem::offset_of!(Node, op) + size_of::<usize>());
    }

    /// Whether a running transform may come to look at how it was made.
    #[inline]
    pub(crate) fn is_traced(&self) -> bool {
        self.0.live_trace().is_some()
    }

    #[inline(always)]
    pub(crate) fn record(op: Op, spec: Spec, stream: Option<Stream>, inputs: &[&Array]) -> Self {
        Self(Arc::new(Node::new(op, spec, stream, inputs)))
    }

    pub(crate) fn record_joint(
        op: Op,
        specs: Vec<Spec>,
        stream: Option<Stream>,
        inputs: &[&Array],
    ) -> Vec<Self> {
        let count = specs.len();
        let mut node = Node::new(op, Spec::new(&[], Dtype::Bool), stream, inputs);
        node.joint =
            Some(Box::new(Joint { specs, outputs: Mutex::new((0..count).map(|_| Weak::new()).collect()) }));
        let joint = Self(Arc::new(node));
        (0..count).map(|index| joint.joint_output(index)).collect()
    }

    /// An argument of the transform `trace`: a placeholder, or a stand-in for its one input.
    pub(crate) fn traced(op: Op, spec: Spec, inputs: &[&Array], trace: &Arc<Trace>) -> Self {
        let mut node = Node::new(op, spec, None, inputs);
        node.trace = Some(trace.clone());
        Self(Arc::new(node))
    }

    /// An array over a buffer that no other array has.
    #[inline]
    pub(crate) fn from_tensor(tensor: Tensor) -> Self {
        let array = Self::data(&tensor, Membership::of_data());
        array.occupy(tensor);
        array
    }

    /// A node that is about to be given `tensor`.
    #[inline]
    pub(super) fn data(tensor: &Tensor, membership: Membership) -> Self {
        Self(Arc::new(Node {
            op: Op::Data,
            spec: Spec::new(&tensor.layout.shape, tensor.dtype),
            visit: AtomicU64::new(0),
            stream: None,
            trace: None,
            joint: None,
            turn: next_turn(),
            inputs: Mutex::default(),
            tensor: Slot::default(),
            membership,
        }))
    }

    /// A result of this joint node: the one that is still held, or a new one.
    pub(super) fn joint_output(&self, index: usize) -> Self {
        let joint = self.0.joint.as_ref().expect("only joint nodes have outputs");
        let known = &mut joint.outputs.lock()[index];
        known.upgrade().map(Self).unwrap_or_else(|| {
            let output = Self::record(Op::Output(index), joint.specs[index].clone(), None, &[self]);
            *known = Arc::downgrade(&output.0);
            output
        })
    }

    /// Whether each result of this joint node is held, or may yet be asked for by a transform.
    pub(crate) fn needed_outputs(&self) -> Vec<bool> {
        let joint = self.0.joint.as_ref().expect("only joint nodes have outputs");
        joint.outputs.lock().iter().map(|output| self.is_traced() || output.strong_count() > 0).collect()
    }

    /// What it is computed from, unless it has let go of that.
    pub(crate) fn inputs(&self) -> SmallVec<[Self; 4]> {
        // A plan gives away the memory behind nodes that nobody holds, so none may gain a holder meanwhile.
        let _lock = super::lock();
        self.0.inputs.lock().clone()
    }

    /// Its value, if it has been scheduled.
    pub(crate) fn tensor(&self) -> Option<Tensor> {
        self.0.tensor.get().cloned()
    }
}
