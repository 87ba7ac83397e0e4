//! Products with quantized weights.

use unipool_ir::{Dtype, Result, Routine, ensure};

use super::{Format, Quantized, quantize};
use crate::Array;
use crate::ops::{self, astype, flatten, gather_mm, matmul, matrix_transpose, reshape_to, take};
use crate::transforms::{CustomRules, Tree, checkpoint, custom_function};

/// Beyond this many rows it pays to decode the weights once, and multiply as usual.
const FEW_ROWS: usize = 8;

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
    checkpoint(|(x, w): &(Array, Quantized)| {
        let values = w.dequantize(Some(dtype))?;
        product(x, &if transpose { matrix_transpose(&values)? } else { values })
    })(&(x.clone(), w.clone()))
}

/// `x @ wᵀ`, or without `transpose` `x @ w`. Gradients reach `x`, and affine scales and biases.
pub fn quantized_matmul(x: &Array, w: &Quantized, transpose: bool) -> Result<Array> {
    let dtype = product_dtype("quantized_matmul", x, w)?;
    let (outer, inner) = x.shape().split_at(x.ndim().saturating_sub(1));
    let rows: usize = outer.iter().product();
    if transpose && rows <= FEW_ROWS && w.global_scale.is_none() {
        let x = astype(reshape_to(x, &[&[rows], inner].concat())?, dtype)?;
        let affine = w.biases.iter().flat_map(|biases| [&w.scales, biases]).map(|part| astype(part, dtype));
        let affine = affine.collect::<Result<Vec<_>>>()?;
        let inputs: Vec<&Array> = [&x, &w.packed]
            .into_iter()
            .chain(&affine)
            .chain(affine.is_empty().then_some(&w.scales))
            .collect();
        if let Some(product) = Array::try_kernel(Routine::QuantizedMatmul(w.format), &inputs)? {
            return reshape_to(&product, &[outer, &product.shape()[1..]].concat());
        }
    }
    with_values(x, w, dtype, transpose, matmul)
}

/// The composite form of [`Routine::QuantizedMatmul`].
pub(crate) fn decode_and_multiply(format: Format, inputs: &[Array]) -> Result<Array> {
    let (x, packed, scales, biases) =
        (&inputs[0], inputs[1].clone(), inputs[2].clone(), inputs.get(3).cloned());
    let values =
        Quantized { format, packed, scales, biases, global_scale: None }.dequantize(Some(x.dtype()))?;
    matmul(x, &matrix_transpose(&values)?)
}

/// [`gather_mm`] with quantized weights, which `transpose` applies to.
pub fn gather_qmm(
    x: &Array,
    w: &Quantized,
    left: Option<&Array>,
    right: Option<&Array>,
    transpose: bool,
) -> Result<Array> {
    let dtype = product_dtype("gather_qmm", x, w)?;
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

/// The values that `x` has once it is quantized. Gradients pass through as if it were unchanged.
pub fn round_trip(x: &Array, format: Format, global_scale: Option<&Array>) -> Result<Array> {
    let rules =
        CustomRules::default().vjp(|_, cotangents, _| Ok(cotangents.to_vec())).jvp(|primals, tangents| {
            Ok(vec![tangents[0].clone().map_or_else(|| ops::zeros_like(&primals[0]), Ok)?])
        });
    let there_and_back = |x: &Array| {
        let values = quantize(&ops::atleast_2d(x)?, format, global_scale)?.dequantize(Some(x.dtype()))?;
        ops::reshape_to(&values, x.shape())
    };
    custom_function(there_and_back, rules)(x)
}
