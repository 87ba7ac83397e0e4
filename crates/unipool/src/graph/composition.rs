//! Records a composition as one node.
//!
//! A decoding loop is bound by the host, whose time goes with the nodes that it records, walks and drops. Every layer
//! asks for the same softmax or routing again, so their nodes are recorded once, and each use is a call. Evaluation
//! inlines all but the longest, so that they fuse with their neighbours.

use std::cell::RefCell;
use std::hash::BuildHasher;
use std::sync::Arc;

use hashbrown::HashTable;
use rustc_hash::FxBuildHasher;
use smallvec::{SmallVec, smallvec};
use unipool_ir::{AxisSet, Dtype, Format, ReduceOp, Result};

use super::order::next_turn;
use super::{Function, Template, Trace};
use crate::{Array, Device, Stream};

/// The most that a thread remembers.
const CAPACITY: usize = 128;

/// A composition, with all that its nodes depend on apart from the specs of its inputs and the stream.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Composition {
    Softmax(AxisSet),
    LogSumExp {
        axes: AxisSet,
        keepdims: bool,
    },
    FirstExtreme {
        op: ReduceOp,
        axis: usize,
        keepdims: bool,
    },
    TakeAlongAxis(usize),
    Quantize(Format),
    Dequantize(Format, Dtype),
    /// With whether each side has indices.
    GatherQmm {
        format: Format,
        transpose: bool,
        indexed: [bool; 2],
    },
}

pub(crate) type Results = SmallVec<[Array; 3]>;

struct Known {
    hash: u64,
    composition: Composition,
    stream: Stream,
    function: Arc<Function>,
}

thread_local! {
    static KNOWN: RefCell<HashTable<Known>> = const { RefCell::new(HashTable::new()) };
}

impl Composition {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Softmax(_) => "softmax",
            Self::LogSumExp { .. } => "logsumexp",
            Self::FirstExtreme { op: ReduceOp::Max, .. } => "argmax",
            Self::FirstExtreme { .. } => "argmin",
            Self::TakeAlongAxis(_) => "take_along_axis",
            Self::Quantize(_) => "quantize",
            Self::Dequantize(..) => "dequantize",
            Self::GatherQmm { .. } => "gather_qmm",
        }
    }

    /// The results of `compose`, which must read no array but those that it is given, and return no view of them.
    pub(crate) fn record(
        self,
        inputs: &[&Array],
        compose: impl Fn(&[&Array]) -> Result<Results>,
    ) -> Result<Results> {
        // Transforms need to see the operations, and those take short cuts around empty arrays.
        let is_plain = |input: &&Array| !input.is_traced() && input.size() > 0;
        if !inputs.iter().all(is_plain) || Trace::innermost().is_some() || next_turn().is_some() {
            return compose(inputs);
        }
        let stream = Stream::current()?;
        let specs = || inputs.iter().map(|input| input.spec());
        let hash = specs()
            .flat_map(|spec| &spec.shape)
            .fold(FxBuildHasher.hash_one(self), |hash, &length| FxBuildHasher.hash_one((hash, length)));
        let matches = |known: &Known| {
            let parameters = known.function.template.parameters.iter().map(|(spec, _)| spec);
            (known.composition, known.stream) == (self, stream) && parameters.eq(specs())
        };
        if let Some(function) = KNOWN.with_borrow(|known| Some(known.find(hash, matches)?.function.clone())) {
            return Ok(function.call(inputs));
        }
        let trace = |parameters: &[Array]| Ok(compose(&parameters.iter().collect::<Vec<_>>())?.into_vec());
        let template = Template::build(specs().cloned().collect(), trace)?;
        // Quantizing has dozens of steps and little to fuse with. The automatic device must see each, to place it.
        let stands_alone = matches!(self, Self::Quantize(_)) && stream.device() != Device::Auto;
        let function = Arc::new(Function::of(self, template, stands_alone));
        KNOWN.with_borrow_mut(|known| {
            if known.len() == CAPACITY {
                known.clear();
            }
            let entry = Known { hash, composition: self, stream, function: function.clone() };
            known.insert_unique(hash, entry, |known| known.hash);
        });
        Ok(function.call(inputs))
    }

    /// [`Composition::record`] for one result.
    pub(crate) fn record_one(
        self,
        inputs: &[&Array],
        compose: impl Fn(&[&Array]) -> Result<Array>,
    ) -> Result<Array> {
        Ok(self.record(inputs, |inputs| Ok(smallvec![compose(inputs)?]))?.swap_remove(0))
    }
}
