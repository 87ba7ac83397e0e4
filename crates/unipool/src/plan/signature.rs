//! A graph as two lists of words: the structure that a plan depends on, and the parameters that it does not.

use std::hash::{Hash, Hasher};
use std::mem::discriminant;

use unipool_ir::{Primitive, Routine, View};

use super::flat::Flat;
use super::{Norm, Rotation, Shortcut, StreamRef};
use crate::graph::Op;

/// How many steps ahead a node is asked for.
const AHEAD: usize = 8;

/// Takes down what is hashed into it. Derived hashes are prefix-free, so equal words mean equal values.
#[derive(Default, PartialEq, Eq, Hash)]
pub(super) struct Words(Vec<u64>);

impl Hasher for Words {
    fn finish(&self) -> u64 {
        let mut hasher = rustc_hash::FxHasher::default();
        self.0.hash(&mut hasher);
        hasher.finish()
    }

    fn write(&mut self, bytes: &[u8]) {
        let (words, rest) = bytes.as_chunks();
        self.0.extend(words.iter().map(|&word| u64::from_ne_bytes(word)));
        self.0.extend(rest.iter().map(|&byte| u64::from(byte)));
    }

    fn write_u32(&mut self, word: u32) {
        self.0.push(word.into());
    }

    fn write_u64(&mut self, word: u64) {
        self.0.push(word);
    }

    fn write_usize(&mut self, word: usize) {
        self.0.push(word as u64);
    }
}

/// Lengths, bounds, scalars and the settings of routines.
#[derive(Default)]
pub(super) struct Parameters {
    words: Words,
    /// Where each step's words start, and the last one's end.
    bounds: Vec<usize>,
}

impl Parameters {
    /// For each step, whether it differs from that of another graph of the same structure.
    pub(super) fn changes(&self, other: &Self) -> Vec<bool> {
        self.steps().zip(other.steps()).map(|(own, other)| !own.iter().eq(other)).collect()
    }

    fn steps(&self) -> impl Iterator<Item = &[u64]> {
        self.bounds.windows(2).map(|bounds| &self.words.0[bounds[0]..bounds[1]])
    }
}

pub(super) struct Signature {
    /// Ops, dtypes, ranks, which axes have length one, streams, edges and what is wanted. A plan may ask
    /// anything else only through a [`Guard`](super::guard::Guard).
    pub(super) structure: Words,
    pub(super) parameters: Parameters,
}

impl Signature {
    pub(super) fn new(flat: &Flat, streams: &[Option<StreamRef>]) -> Self {
        let mut structure = Words(Vec::with_capacity(6 * flat.len()));
        let mut words = Words(Vec::with_capacity(4 * flat.len()));
        let mut bounds = Vec::with_capacity(flat.len() + 1);
        flat.pinned.hash(&mut structure);
        flat.roots.hash(&mut structure);
        for (index, stream) in streams.iter().enumerate() {
            flat.prefetch(index + AHEAD);
            let (spec, operands) = (flat.spec(index), flat.operands(index));
            let (mut long_axes, mut is_empty) = (0, false);
            for (axis, &length) in spec.shape.iter().enumerate() {
                long_axes |= u64::from(length > 1) << axis;
                is_empty |= length == 0;
            }
            let flags = u64::from(flat.is_leaf(index))
                | u64::from(flat.wanted[index]) << 1
                | u64::from(is_empty) << 2;
            let form =
                (spec.dtype as u64) << 8 | (spec.shape.len() as u64) << 16 | (operands.len() as u64) << 24;
            structure.0.extend([flags | form, long_axes]);
            bounds.push(words.0.len());
            // The lengths of a leaf come with its layout.
            if let Some(op) = flat.op(index) {
                words.0.extend(spec.shape.iter().map(|&length| length as u64));
                stream.map_or(usize::MAX, |stream| stream.index()).hash(&mut structure);
                structure.0.extend(operands.iter().map(|&operand| operand as u64));
                describe(op, &mut structure, &mut words);
            }
        }
        bounds.push(words.0.len());
        Self { structure, parameters: Parameters { words, bounds } }
    }
}

fn describe(op: &Op, structure: &mut Words, parameters: &mut Words) {
    discriminant(op).hash(structure);
    match op {
        Op::Primitive(primitive) => describe_primitive(primitive, structure, parameters),
        Op::Call(function) => {
            function.planned().map(|planned| planned.plan.id).hash(structure);
            function.id.hash(parameters);
        }
        Op::Output(output) => output.hash(structure),
        &Op::Shortcut(Shortcut::Norm(Norm { centred, weighted, biased, eps })) => {
            (0, centred, weighted, biased).hash(structure);
            eps.to_bits().hash(parameters);
        }
        &Op::Shortcut(Shortcut::Rotation(Rotation { traditional, periods, factor })) => {
            (1, traditional, periods).hash(structure);
            factor.to_bits().hash(parameters);
        }
        Op::Data
        | Op::Placeholder(_)
        | Op::Argument
        | Op::Copy
        | Op::Choice(_)
        | Op::Load(_)
        | Op::Custom(_)
        | Op::Control(_)
        | Op::Known(_)
        | Op::Deferred(_) => {}
    }
}

fn describe_primitive(primitive: &Primitive, structure: &mut Words, parameters: &mut Words) {
    discriminant(primitive).hash(structure);
    match primitive {
        Primitive::Unary(op) => op.hash(structure),
        Primitive::Binary(op) => op.hash(structure),
        Primitive::Reduce { reduction, axes, keepdims } => (reduction, axes, keepdims).hash(structure),
        Primitive::Fill(value, _) => value.hash(parameters),
        Primitive::View(view) => {
            discriminant(view).hash(structure);
            match view {
                View::Transpose(order) => order.hash(structure),
                View::Slice(_) | View::Strided { .. } => view.hash(parameters),
                // The spec of the result says it all.
                _ => {}
            }
        }
        Primitive::Routine(routine @ Routine::QuantizedMatmul(_)) => routine.hash(structure),
        Primitive::Routine(routine) => {
            discriminant(routine).hash(structure);
            routine.hash(parameters);
        }
        Primitive::Iota(..)
        | Primitive::Random(_)
        | Primitive::Select
        | Primitive::Cast(_)
        | Primitive::Depends => {}
        Primitive::Contiguous { .. }
        | Primitive::Stored(_)
        | Primitive::Concatenate(_)
        | Primitive::SliceUpdate(_)
        | Primitive::Collective(_) => primitive.hash(parameters),
    }
}
