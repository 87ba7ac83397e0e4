//! Quantization.

use pyo3::prelude::*;
use unipool::quantized::{self, Format, Mode, Quantized};
use unipool::{Array, Dtype, Result, ops};

use crate::arguments::{Arr, Count, Type, argument};
use crate::declare::operations;

struct ModeName(Mode);

argument!(ModeName, |object| Ok(Self(object.extract::<&str>()?.parse()?)));

const AFFINE: ModeName = ModeName(Mode::Affine);
const NVFP4: ModeName = ModeName(Mode::Nvfp4);

fn format(mode: ModeName, group_size: Option<Count>, bits: Option<Count>) -> Result<Format> {
    Format::new(mode.0, group_size.map(|count| count.0), bits.map(|count| count.0))
}

fn weights(
    format: Format,
    packed: Arr,
    scales: Arr,
    biases: Option<Arr>,
    global_scale: Option<Arr>,
) -> Quantized {
    let [biases, global_scale] = [biases, global_scale].map(|part| part.map(|part| part.0));
    Quantized { format, packed: packed.0, scales: scales.0, biases, global_scale }
}

/// `x @ w.T` with both sides quantized, where `w` is so already if it has `scales`.
fn both_quantized(
    format: Format,
    (x, x_scale): (Arr, Option<Arr>),
    (w, scales, w_scale): (Arr, Option<Arr>, Option<Arr>),
    [left, right]: [Option<&Array>; 2],
) -> Result<Array> {
    let x = quantized::round_trip(&x, format, x_scale.as_deref())?;
    match scales {
        Some(scales) => {
            quantized::gather_qmm(&x, &weights(format, w, scales, None, w_scale), left, right, true)
        }
        None => {
            let w = quantized::round_trip(&w, format, w_scale.as_deref())?;
            ops::gather_mm(&x, &ops::matrix_transpose(&w)?, left, right)
        }
    }
}

operations! {
    /// The packed codes and the scales of `w`, and in the mode "affine" its biases.
    ///
    /// "affine" takes 1 to 6 or 8 bits (4) and groups of 32, 64 or 128 (64). "mxfp4" and "mxfp8" are
    /// floats in groups of 32, and "nvfp4" in groups of 16, whose scales may be relative to `global_scale`.
    fn quantize(
        w: Arr, /, group_size: Option<Count> = None, bits: Option<Count> = None, mode: ModeName = (AFFINE, "'affine'"),
        *, global_scale: Option<Arr> = None
    ) -> Vec<Array> => quantized::quantize(&w, format(mode, group_size, bits)?, global_scale.as_deref())
        .map(|parts| [parts.packed, parts.scales].into_iter().chain(parts.biases).collect::<Vec<_>>());
    /// The values of what `quantize` gave: in `dtype`, else in that of float scales, else bfloat16.
    fn dequantize(
        w: Arr, /, scales: Arr, biases: Option<Arr> = None, group_size: Option<Count> = None, bits: Option<Count> = None,
        mode: ModeName = (AFFINE, "'affine'"), global_scale: Option<Arr> = None, dtype: Option<Type> = None, *
    ) => weights(format(mode, group_size, bits)?, w, scales, biases, global_scale).dequantize(dtype.map(|dtype| dtype.0));
    /// `x @ w.T`, or without `transpose` `x @ w`, for weights that `quantize` gave.
    fn quantized_matmul(
        x: Arr, w: Arr, /, scales: Arr, biases: Option<Arr> = None, transpose: bool = true,
        group_size: Option<Count> = None, bits: Option<Count> = None, mode: ModeName = (AFFINE, "'affine'"), *
    ) => quantized::quantized_matmul(&x, &weights(format(mode, group_size, bits)?, w, scales, biases, None), transpose);
    /// `gather_mm` with quantized weights. Sorted indices need no announcing. `global_scale` is one number, or one
    /// for each matrix.
    fn gather_qmm(
        x: Arr, w: Arr, /, scales: Arr, biases: Option<Arr> = None, lhs_indices: Option<Arr> = None,
        rhs_indices: Option<Arr> = None, transpose: bool = true, group_size: Option<Count> = None,
        bits: Option<Count> = None, mode: ModeName = (AFFINE, "'affine'"), global_scale: Option<Arr> = None, *,
        sorted_indices: bool = false
    ) => {
        let _ = sorted_indices;
        let w = weights(format(mode, group_size, bits)?, w, scales, biases, global_scale);
        quantized::gather_qmm(&x, &w, lhs_indices.as_deref(), rhs_indices.as_deref(), transpose)
    };
    /// `x @ w.T` with both quantized on the way, unless `w` is already and comes with its `scales`.
    fn qqmm(
        x: Arr, w: Arr, scales: Option<Arr> = None, group_size: Option<Count> = None, bits: Option<Count> = None,
        mode: ModeName = (NVFP4, "'nvfp4'"), global_scale_x: Option<Arr> = None, global_scale_w: Option<Arr> = None, *
    ) => both_quantized(format(mode, group_size, bits)?, (x, global_scale_x), (w, scales, global_scale_w), [None, None]);
    /// `qqmm` of the matrices that the indices pick, as in `gather_mm`.
    fn gather_qqmm(
        x: Arr, w: Arr, /, scales: Option<Arr> = None, lhs_indices: Option<Arr> = None, rhs_indices: Option<Arr> = None,
        group_size: Option<Count> = None, bits: Option<Count> = None, mode: ModeName = (NVFP4, "'nvfp4'"),
        global_scale_x: Option<Arr> = None, global_scale_w: Option<Arr> = None, *, sorted_indices: bool = false
    ) => {
        let _ = sorted_indices;
        let indices = [lhs_indices.as_deref(), rhs_indices.as_deref()];
        both_quantized(format(mode, group_size, bits)?, (x, global_scale_x), (w, scales, global_scale_w), indices)
    };
    /// The bytes of `x` as 8-bit floats, E4M3. Magnitudes above 448 saturate.
    fn to_fp8(x: Arr, *) => quantized::to_fp8(&x);
    /// The values of the bytes that `to_fp8` gives.
    fn from_fp8(x: Arr, dtype: Type = (Type(Dtype::BF16), "None"), *) => quantized::from_fp8(&x, dtype.0);
}
