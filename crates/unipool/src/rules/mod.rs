//! How each primitive differentiates and vectorises, by family.
//!
//! Rules are written with the public operations, so transforms nest. They need not mind broadcasting
//! or dtypes: the transform fits each derivative to the array that it belongs to. On complex numbers a
//! vjp is the adjoint of the jvp, so it conjugates its factors.

mod attention;
mod collective;
mod composite;
mod conv;
mod elementwise;
mod experts;
mod fft;
mod indexing;
mod linalg;
mod matmul;
mod reduce;
mod scan;
mod sort;
mod spectral;
mod structure;

use unipool_ir::{AxisSet, Primitive, Result, Routine, error};

use self::composite::Composite;
use crate::ops::{add, broadcast_to, expand_set, zeros_like};
use crate::{Array, fast, quantized};

/// A derivative for each of some arrays; `None` is zero.
pub(crate) type Derivatives = Vec<Option<Array>>;

/// One application of a primitive.
pub(crate) struct Call<'a> {
    pub(crate) inputs: &'a [Array],
    pub(crate) outputs: &'a [Array],
}

/// A value under `vmap`.
#[derive(Clone)]
pub(crate) struct Batched {
    pub(crate) array: Array,
    /// Whether its first axis is the batch. If not, it is the same throughout the batch.
    pub(crate) is_batched: bool,
}

/// The three rules of a primitive. Each is called only if some derivative is given or some input is
/// batched.
pub(crate) trait Rules {
    /// The tangent of each output, from those of the inputs.
    fn jvp(&self, call: &Call, tangents: &[Option<Array>]) -> Result<Derivatives>;

    /// The cotangent of each `wanted` input, from those of the outputs. The list may stop early.
    fn vjp(&self, call: &Call, cotangents: &[Option<Array>], wanted: &[bool]) -> Result<Derivatives>;

    /// The outputs for a batch of `size`, each with the batch as its first axis.
    fn vmap(&self, inputs: &[Batched], size: usize) -> Result<Vec<Array>>;
}

/// Calls `work` with the rules of `primitive`.
pub(crate) fn with_rules<T>(primitive: &Primitive, work: impl FnOnce(&dyn Rules) -> Result<T>) -> Result<T> {
    match primitive {
        Primitive::Unary(_) | Primitive::Binary(_) | Primitive::Select | Primitive::Cast(_) => {
            work(&elementwise::Elementwise(primitive))
        }
        &Primitive::Reduce { reduction, axes, keepdims } => {
            work(&reduce::Reduce { reduction, axes, keepdims })
        }
        Primitive::View(view) => work(view),
        Primitive::Collective(collective) => work(collective),
        Primitive::Contiguous { .. } | Primitive::Stored(_) | Primitive::Depends => {
            work(&structure::Identity(primitive))
        }
        &Primitive::Concatenate(axis) => work(&structure::Concatenate(axis)),
        Primitive::SliceUpdate(slice) => work(&structure::SliceUpdate(slice)),
        Primitive::Routine(routine) => match *routine {
            Routine::Matmul { .. }
            | Routine::MixedMatmul { .. }
            | Routine::GatherMatmul { .. }
            | Routine::SegmentedMatmul { .. } => work(&matmul::Product(routine)),
            Routine::Attention(ref settings) => work(settings),
            Routine::AttentionGradient(ref settings) => {
                work(&Composite(&|inputs| fast::gradient_in_bands(settings, inputs)))
            }
            Routine::QuantizedMatmul(format) => {
                work(&Composite(&|inputs| Ok(vec![quantized::decode_and_multiply(format, inputs)?])))
            }
            Routine::GatherQuantizedMatmul(format) => work(&experts::Experts { format, transpose: true }),
            Routine::GatherQuantizedMatmulUntransposed(format) => {
                work(&experts::Experts { format, transpose: false })
            }
            Routine::Custom(_) | Routine::QuantizedAttention(..) | Routine::RandomBits(_) => {
                Err(no_rules(primitive))
            }
            Routine::Gather(axes) => work(&indexing::Gather(axes)),
            Routine::Scatter { axes, combine } => work(&indexing::Scatter { axes, combine }),
            Routine::Scan { op, axis, reverse, inclusive } => {
                work(&scan::Scan { op, axis, reverse, inclusive })
            }
            Routine::Sort { .. }
            | Routine::Partition { .. }
            | Routine::SearchSorted { .. }
            | Routine::SequentialSum => work(&sort::RowWise(primitive)),
            Routine::Conv(ref conv) => work(conv),
            Routine::Fft(ref fft) => work(fft),
            Routine::Linalg(ref linalg) => work(linalg),
        },
        Primitive::Random(_) => work(&sort::RowWise(primitive)),
        Primitive::Fill(..) | Primitive::Iota(..) => Err(no_rules(primitive)),
    }
}

fn no_rules(primitive: &Primitive) -> unipool_ir::Error {
    error!(Value, "[{}] This operation cannot be transformed.", primitive.name())
}

impl Call<'_> {
    /// The first output.
    pub(crate) fn output(&self) -> &Array {
        &self.outputs[0]
    }

    /// The tangent of an input, with zeros spelled out.
    pub(crate) fn tangent_or_zeros(&self, tangents: &[Option<Array>], input: usize) -> Result<Array> {
        or_zeros(tangents[input].clone(), &self.inputs[input])
    }

    /// The cotangents of all outputs, with zeros spelled out.
    pub(crate) fn cotangents_or_zeros(&self, cotangents: &[Option<Array>]) -> Result<Vec<Array>> {
        cotangents.iter().cloned().zip(self.outputs).map(|(given, output)| or_zeros(given, output)).collect()
    }
}

/// The derivative that belongs to `array`, with zeros spelled out.
pub(crate) fn or_zeros(derivative: Option<Array>, array: &Array) -> Result<Array> {
    derivative.map_or_else(|| zeros_like(array), Ok)
}

/// The jvp of an op with one output, from what the tangent of each input adds to it.
pub(crate) fn sum_of_terms(
    tangents: &[Option<Array>],
    mut term: impl FnMut(usize, &Array) -> Result<Option<Array>>,
) -> Result<Derivatives> {
    let mut total = None;
    for (input, tangent) in tangents.iter().enumerate() {
        if let Some(term) = tangent.as_ref().map(|tangent| term(input, tangent)).transpose()?.flatten() {
            total = Some(accumulate(total, term)?);
        }
    }
    Ok(vec![total])
}

/// The vjp of an op with one output, from what its cotangent gives each input.
pub(crate) fn for_each_wanted(
    cotangents: &[Option<Array>],
    wanted: &[bool],
    mut pull: impl FnMut(usize, &Array) -> Result<Option<Array>>,
) -> Result<Derivatives> {
    let Some(cotangent) = &cotangents[0] else { return Ok(Vec::new()) };
    wanted
        .iter()
        .enumerate()
        .map(|(input, &wanted)| if wanted { pull(input, cotangent) } else { Ok(None) })
        .collect()
}

pub(crate) fn accumulate(total: Option<Array>, term: Array) -> Result<Array> {
    match total {
        Some(total) => add(total, term),
        None => Ok(term),
    }
}

/// The same axes of an array that has gained a batch axis in front.
pub(crate) fn shifted(axes: AxisSet) -> AxisSet {
    axes.iter().map(|axis| axis + 1).collect()
}

impl Batched {
    /// The shape of one member of the batch.
    pub(crate) fn shape(&self) -> &[usize] {
        &self.array.shape()[usize::from(self.is_batched)..]
    }

    /// The array, such that it broadcasts against a batch of arrays of `rank`.
    pub(crate) fn aligned(&self, rank: usize) -> Result<Array> {
        let missing = if self.is_batched { rank - self.shape().len() } else { 0 };
        expand_set(&self.array, (1..=missing).collect())
    }

    /// The array with a batch axis of `size`, repeated along it if it had none.
    pub(crate) fn spread(&self, size: usize) -> Result<Array> {
        broadcast_to(&self.array, &[&[size], self.shape()].concat())
    }
}

/// The inputs, such that they broadcast against each other batch by batch.
pub(crate) fn align_all(inputs: &[Batched]) -> Result<Vec<Array>> {
    let rank = inputs.iter().map(|input| input.shape().len()).max().unwrap_or(0);
    inputs.iter().map(|input| input.aligned(rank)).collect()
}

pub(crate) fn apply_to(primitive: Primitive, inputs: &[Array]) -> Result<Vec<Array>> {
    Array::apply_many(primitive, &inputs.iter().collect::<Vec<_>>())
}
