//! Products with quantized weights.

use std::borrow::Cow;

use smallvec::SmallVec;
use unipool_ir::{Dtype, Result, Routine, ensure};

use super::codec::global_factor;
use super::{Format, Quantized, check_global_scale, quantize};
use crate::deferred::Call;
use crate::fast::as_attention;
use crate::graph::{Composition, Idiom, Results, Trace};
use crate::ops::{
    self, astype, flatten, gather_mm, matmul, matrix_transpose, reshape_to, stacks_and_indices, take,
};
use crate::transforms::{Tree, checkpoint, straight_through};
use crate::{Arg, Array};

impl Tree for Quantized {
    fn map(&self, replace: &mut dyn FnMut(&Array) -> Array) -> Self {
        let (packed, scales) = (replace(&self.packed), replace(&self.scales));
        let (biases, global_scale) =
            (Tree::map(&self.biases, replace), Tree::map(&self.global_scale, replace));
        Self { format: self.format, packed, scales, biases, global_scale }
    }

    fn describe(&self, mut state: &mut dyn std::hash::Hasher) {
        std::hash::Hash::hash(&(self.format, self.biases.is_some(), self.global_scale.is_some()), &mut state);
    }
}

fn product_dtype(op: &str, x: &Array, w: &Quantized) -> Result<Dtype> {
    let own = w.validate(op)?;
    let dtype = if w.biases.is_some() { x.dtype().promote(own) } else { x.dtype() };
    ensure!(dtype.is_float(), "[{op}] Arrays of {dtype} are not supported.");
    Ok(dtype)
}

/// Runs `product` on the values of `w`. The backward pass decodes them again rather than keep them.
fn with_values(
    x: &Array,
    w: &Quantized,
    dtype: Dtype,
    transpose: bool,
    product: impl Fn(&Array, &Array) -> Result<Array>,
) -> Result<Array> {
    let decode_and_multiply = |(x, w): &(Array, Quantized)| {
        let values = w.dequantize(Some(dtype))?;
        product(x, &if transpose { matrix_transpose(&values)? } else { values })
    };
    let operands = (x.clone(), w.clone());
    if Trace::innermost().is_none() && !operands.leaves().iter().any(Array::is_traced) {
        decode_and_multiply(&operands)
    } else {
        checkpoint(decode_and_multiply)(&operands)
    }
}

impl Quantized {
    /// Its scales and biases as a kernel takes them, beside rows of `dtype`.
    #[inline]
    fn factors(&self, dtype: Dtype) -> Result<(Cow<'_, Array>, Option<Cow<'_, Array>>)> {
        Ok(match &self.biases {
            Some(biases) => (Arg::Array(&self.scales).cast(dtype)?, Some(Arg::Array(biases).cast(dtype)?)),
            None => (Cow::Borrowed(&self.scales), None),
        })
    }

    /// The transposed values of the packed weights and their [`Quantized::factors`].
    fn decoded(format: Format, parts: &[Array], dtype: Dtype) -> Result<Array> {
        let (packed, scales, biases) = (parts[0].clone(), parts[1].clone(), parts.get(2).cloned());
        matrix_transpose(
            &Self { format, packed, scales, biases, global_scale: None }.dequantize(Some(dtype))?,
        )
    }
}

/// `x @ wᵀ`, or without `transpose` `x @ w`. Gradients reach `x`, and affine scales and biases.
pub fn quantized_matmul(x: &Array, w: &Quantized, transpose: bool) -> Result<Array> {
    if Trace::defers() {
        return Call::QuantizedMatmul { format: w.format, transpose }.defer(&w.operands(&[Some(x)]));
    }
    let dtype = product_dtype("quantized_matmul", x, w)?;
    if transpose && w.global_scale.is_none() && w.packed.ndim() == 2 {
        let x = Arg::Array(x).cast(dtype)?;
        let (scales, biases) = w.factors(dtype)?;
        let inputs: &[&Array] = match &biases {
            Some(biases) => &[&x, &w.packed, &scales, biases],
            None => &[&x, &w.packed, &scales],
        };
        if let Some(product) = Array::try_kernel(Routine::QuantizedMatmul(w.format), inputs)? {
            return Ok(product);
        }
    }
    if !transpose && let Some(attention) = as_attention(x, w, dtype)? {
        return Ok(attention);
    }
    let product =
        by_stack(x, w, dtype, transpose)?.map_or_else(|| with_values(x, w, dtype, transpose, matmul), Ok)?;
    Ok(match &w.biases {
        // Only what may be attention's scores is worth a mark.
        Some(biases) if transpose && w.packed.ndim() >= 4 => {
            product.known_as(Idiom::Scores(w.format), &[x, &w.packed, &w.scales, biases])
        }
        _ => product,
    })
}

/// A few rows for each matrix of a stack, as in latent attention's projections or a cache, straight from the packed weights.
fn by_stack(x: &Array, w: &Quantized, dtype: Dtype, transpose: bool) -> Result<Option<Array>> {
    /// For more it pays to decode the weights once.
    const MOST_ROWS: usize = 64;
    let (&[ref stack @ .., _, _], &[ref batch @ .., height, _]) = (w.packed.shape(), x.shape()) else {
        return Ok(None);
    };
    let Ok(products) = ops::broadcast_shapes([batch, stack]) else { return Ok(None) };
    let rows = products.iter().fold(height, |rows, &length| rows.saturating_mul(length));
    if w.global_scale.is_some() || stack.is_empty() || rows > MOST_ROWS * stack.iter().product::<usize>() {
        return Ok(None);
    }
    gather_packed(x, w, [None; 2], dtype, transpose)
}

/// The composite form of [`Routine::QuantizedMatmul`].
pub(crate) fn decode_and_multiply(format: Format, inputs: &[Array]) -> Result<Array> {
    matmul(&inputs[0], &Quantized::decoded(format, &inputs[1..], inputs[0].dtype())?)
}

/// The routine of [`gather_qmm`].
pub(crate) fn gathered_routine(format: Format, transpose: bool) -> Routine {
    if transpose {
        Routine::GatherQuantizedMatmul(format)
    } else {
        Routine::GatherQuantizedMatmulUntransposed(format)
    }
}

/// Its composite form.
pub(crate) fn decode_and_gather(format: Format, transpose: bool, inputs: &[Array]) -> Result<Array> {
    let transposed = Quantized::decoded(format, &inputs[3..], inputs[0].dtype())?;
    let values = if transpose { transposed } else { matrix_transpose(&transposed)? };
    gather_mm(&inputs[0], &values, Some(&inputs[1]), Some(&inputs[2]))
}

/// [`gather_qmm`] straight from the packed weights, if the device has a kernel for that.
fn gather_packed(
    x: &Array,
    w: &Quantized,
    indices: [Option<&Array>; 2],
    dtype: Dtype,
    transpose: bool,
) -> Result<Option<Array>> {
    let (x, (scales, biases)) = (Arg::Array(x).cast(dtype)?, w.factors(dtype)?);
    let parts = [&*x, &w.packed, &scales].into_iter().chain(biases.as_deref());
    let inputs: SmallVec<[&Array; 6]> = parts.chain(indices.into_iter().flatten()).collect();
    let (format, indexed) = (w.format, indices.map(|side| side.is_some()));
    let compose = |inputs: &[&Array]| {
        let (operands, given) = inputs.split_at(3 + usize::from(biases.is_some()));
        let indices = [given.first().filter(|_| indexed[0]), given.last().filter(|_| indexed[1])];
        let ([x, packed], indices) =
            stacks_and_indices([operands[0], operands[1]], indices.map(Option::<&_>::copied))?;
        let mut inputs = [vec![x], indices].concat();
        for part in &operands[1..] {
            inputs
                .push(reshape_to(part, &[&packed.shape()[..2], &part.shape()[part.ndim() - 1..]].concat())?);
        }
        let product =
            Array::try_kernel(gathered_routine(format, transpose), &inputs.iter().collect::<Vec<_>>())?;
        Ok(product.into_iter().collect())
    };
    // A later reordering must see the routine itself.
    if indices[1].is_some_and(|right| {
        right.ndim() == 1
            && right.size().saturating_mul(w.packed.shape()[w.packed.ndim() - 2]) >= ops::LARGE_PRODUCT
    }) {
        return compose(&inputs).map(|mut results: Results| results.pop());
    }
    Ok(Composition::GatherQmm { format, transpose, indexed }.record(&inputs, compose)?.pop())
}

/// [`gather_mm`] with quantized weights, which `transpose` applies to.
pub fn gather_qmm(
    x: &Array,
    w: &Quantized,
    left: Option<&Array>,
    right: Option<&Array>,
    transpose: bool,
) -> Result<Array> {
    if Trace::defers() {
        return Call::GatherQmm { format: w.format, transpose }.defer(&w.operands(&[Some(x), left, right]));
    }
    if let Some([source, picked]) = ops::repeated_matrices(x)?.filter(|_| left.is_none()) {
        return gather_qmm(&source, w, Some(&picked), right, transpose);
    }
    if let Some(global) = &w.global_scale {
        return gather_and_scale(x, w, global, [left, right], transpose);
    }
    let dtype = product_dtype("gather_qmm", x, w)?;
    if x.ndim() >= 2
        && let Some(product) = gather_packed(x, w, [left, right], dtype, transpose)?
    {
        return Ok(product);
    }
    let matrices: usize = w.packed.shape()[..w.packed.ndim() - 2].iter().product();
    let Some(chosen) = right.filter(|right| right.size() < matrices && w.packed.ndim() > 2) else {
        return with_values(x, w, dtype, transpose, |x, values| gather_mm(x, values, left, right));
    };
    // Few of many experts: only those are decoded.
    let pick = |part: &Array| take(&flatten(part, 0, -3)?, chosen, Some(0));
    let few = Quantized {
        packed: pick(&w.packed)?,
        scales: pick(&w.scales)?,
        biases: w.biases.as_ref().map(pick).transpose()?,
        ..w.clone()
    };
    with_values(x, &few, dtype, transpose, |x, values| gather_mm(x, values, left, None))
}

/// A global scale is a factor of a whole matrix, so it can follow the kernels that read packed weights.
fn gather_and_scale(
    x: &Array,
    w: &Quantized,
    global: &Array,
    [left, right]: [Option<&Array>; 2],
    transpose: bool,
) -> Result<Array> {
    let stack = &w.packed.shape()[..w.packed.ndim().saturating_sub(2)];
    check_global_scale("gather_qmm", w.format.mode(), Some(global), stack)?;
    // Without it the weights reach 2,688, and their sums would overflow float16.
    let wide = astype(x, if x.dtype() == Dtype::F16 { Dtype::F32 } else { x.dtype() })?;
    let product = gather_qmm(&wide, &Quantized { global_scale: None, ..w.clone() }, left, right, transpose)?;
    let mut factors = global_factor(global)?;
    if factors.ndim() > 0 {
        if let Some(right) = right {
            factors = take(&factors, right, None)?;
        }
        factors = reshape_to(&factors, &[factors.shape(), &[1; 2][..x.ndim().min(2)]].concat())?;
    }
    astype(ops::multiply(product, factors)?, x.dtype())
}

/// The values that `x` has once it is quantized. Gradients pass through as if it were unchanged.
pub fn round_trip(x: &Array, format: Format, global_scale: Option<&Array>) -> Result<Array> {
    let values = quantize(&ops::atleast_2d(x)?, format, global_scale)?.dequantize(Some(x.dtype()))?;
    Ok(straight_through(x, ops::reshape_to(&values, x.shape())?))
}
