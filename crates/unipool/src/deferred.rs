//! Operations that a shapeless export stores whole.
//!
//! Their primitives have lengths built in, or are chosen by lengths, so they are recorded only when the imported
//! function is called. Reshapes and slices are left out, since their arguments tend to come from the example's shape.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use unipool_ir::{Dtype, Format, Result, Scalar, bail};

use crate::fast::{self, AttentionOptions, Frequencies, Mask, Rope};
use crate::graph::{Op, Trace};
use crate::quantized::{self, Quantized};
use crate::{Array, ops};

/// A public operation with its arguments that are not arrays. Numbers are scalars, so that every bit is stored.
///
/// Exported functions store this by the names of its variants and fields, so those may be added to but not changed.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Call {
    Argmax { axis: Option<isize>, keepdims: bool },
    Argmin { axis: Option<isize>, keepdims: bool },
    ArrayEqual { equal_nan: bool },
    Attention { scale: Scalar, causal: bool, window: Option<usize> },
    BroadcastArrays,
    CrossEntropy,
    Dequantize { format: Format, dtype: Option<Dtype> },
    FullLike,
    GatherMm,
    GatherQmm { format: Format, transpose: bool },
    HadamardTransform { scale: Option<Scalar> },
    Partition { kth: isize, axis: Option<isize>, indices: bool },
    PutAlongAxis { axis: Option<isize> },
    Quantize { format: Format },
    QuantizedMatmul { format: Format, transpose: bool },
    Rope { dims: usize, traditional: bool, base: Option<Scalar>, scale: Scalar },
    SliceUpdate { axes: Vec<isize> },
    TakeAlongAxis { axis: Option<isize> },
    Topk { k: usize, axis: Option<isize> },
    Unflatten { axis: isize, lengths: Vec<isize> },
}

/// A call, and which of its optional arrays it has.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Deferred {
    call: Call,
    given: Vec<bool>,
}

impl Deferred {
    /// Records the operation on the arrays that it was given.
    pub(crate) fn expand(&self, inputs: &[Array]) -> Result<Vec<Array>> {
        let mut inputs = inputs.iter();
        let operands = self.given.iter().map(|&given| if given { inputs.next() } else { None });
        self.call.expand(&operands.collect::<Vec<_>>())
    }
}

impl Call {
    /// Stands in for the operation while [`Trace::defers`].
    #[cold]
    pub(crate) fn defer_many(self, operands: &[Option<&Array>]) -> Result<Vec<Array>> {
        let examples = Trace::aside(|| self.expand(operands))?;
        let inputs: Vec<&Array> = operands.iter().flatten().copied().collect();
        if !inputs.iter().any(|input| input.is_traced()) {
            return Ok(examples);
        }
        let deferred = Deferred { call: self, given: operands.iter().map(Option::is_some).collect() };
        let specs = examples.iter().map(|example| example.spec().clone()).collect();
        Ok(Array::record_joint(Op::Deferred(Arc::new(deferred)), specs, None, &inputs))
    }

    /// [`Call::defer_many`] for one result.
    #[cold]
    pub(crate) fn defer(self, operands: &[Option<&Array>]) -> Result<Array> {
        Ok(self.defer_many(operands)?.swap_remove(0))
    }

    fn expand(&self, operands: &[Option<&Array>]) -> Result<Vec<Array>> {
        let result = match (self, operands) {
            (&Self::Argmax { axis, keepdims }, &[Some(a)]) => ops::argmax(a, axis, keepdims),
            (&Self::Argmin { axis, keepdims }, &[Some(a)]) => ops::argmin(a, axis, keepdims),
            (&Self::ArrayEqual { equal_nan }, &[Some(a), Some(b)]) => ops::array_equal(a, b, equal_nan),
            (&Self::Attention { scale, causal, window }, &[Some(q), Some(k), Some(v), mask, sinks]) => {
                let mask = mask.map_or(if causal { Mask::Causal } else { Mask::None }, Mask::Array);
                let options = AttentionOptions { mask, window, sinks };
                fast::scaled_dot_product_attention(q, k, v, scale.to_f64(), options)
            }
            (Self::BroadcastArrays, arrays) => {
                return ops::broadcast_arrays(&Vec::from_iter(arrays.iter().flatten().copied().cloned()));
            }
            (Self::CrossEntropy, &[Some(logits), Some(targets)]) => fast::cross_entropy(logits, targets),
            (&Self::Dequantize { format, dtype }, w) => weights(format, w)?.dequantize(dtype),
            (Self::FullLike, &[Some(a), Some(value)]) => ops::full_like(a, value),
            (Self::GatherMm, &[Some(a), Some(b), left, right]) => ops::gather_mm(a, b, left, right),
            (&Self::GatherQmm { format, transpose }, &[Some(x), left, right, ref w @ ..]) => {
                quantized::gather_qmm(x, &weights(format, w)?, left, right, transpose)
            }
            (Self::HadamardTransform { scale }, &[Some(a)]) => {
                ops::hadamard_transform(a, scale.map(Scalar::to_f64))
            }
            (&Self::Partition { kth, axis, indices: false }, &[Some(a)]) => ops::partition(a, kth, axis),
            (&Self::Partition { kth, axis, indices: true }, &[Some(a)]) => ops::argpartition(a, kth, axis),
            (&Self::PutAlongAxis { axis }, &[Some(a), Some(indices), Some(values)]) => {
                ops::put_along_axis(a, indices, values, axis)
            }
            (&Self::Quantize { format }, &[Some(w), global_scale]) => {
                let w = quantized::quantize(w, checked(format)?, global_scale)?;
                return Ok([w.packed, w.scales].into_iter().chain(w.biases).collect());
            }
            (&Self::QuantizedMatmul { format, transpose }, &[Some(x), ref w @ ..]) => {
                quantized::quantized_matmul(x, &weights(format, w)?, transpose)
            }
            (&Self::Rope { dims, traditional, base, scale }, &[Some(x), periods, offset]) => {
                let base = base.map(|base| Frequencies::Base(base.to_f64()));
                let Some(frequencies) = base.or(periods.map(Frequencies::Periods)) else { bail!("{MISFIT}") };
                let settings = Rope { dims, traditional, frequencies, scale: scale.to_f64() };
                offset.map_or_else(|| fast::rope(x, settings, 0), |offset| fast::rope(x, settings, offset))
            }
            (Self::SliceUpdate { axes }, &[Some(a), Some(update), Some(starts)]) => {
                ops::slice_update(a, update, starts, axes)
            }
            (&Self::TakeAlongAxis { axis }, &[Some(a), Some(indices)]) => {
                ops::take_along_axis(a, indices, axis)
            }
            (&Self::Topk { k, axis }, &[Some(a)]) => ops::topk(a, k, axis),
            (Self::Unflatten { axis, lengths }, &[Some(a)]) => ops::unflatten(a, *axis, lengths),
            _ => bail!("{MISFIT}"),
        };
        Ok(vec![result?])
    }
}

const MISFIT: &str = "An operation does not have the inputs that it takes.";

/// A file may hold any numbers.
fn checked(format: Format) -> Result<Format> {
    Format::new(format.mode(), Some(format.group_size()), Some(format.bits()))
}

/// The reverse of [`Quantized::operands`].
fn weights(format: Format, operands: &[Option<&Array>]) -> Result<Quantized> {
    let &[Some(packed), Some(scales), biases, global_scale] = operands else { bail!("{MISFIT}") };
    Ok(Quantized {
        format: checked(format)?,
        packed: packed.clone(),
        scales: scales.clone(),
        biases: biases.cloned(),
        global_scale: global_scale.cloned(),
    })
}

impl Quantized {
    /// Its parts as the last operands of a call, after `first`.
    pub(crate) fn operands<'a>(&'a self, first: &[Option<&'a Array>]) -> Vec<Option<&'a Array>> {
        [first, &[Some(&self.packed), Some(&self.scales), self.biases.as_ref(), self.global_scale.as_ref()]]
            .concat()
    }
}
