//! Weights in a few bits each, stored as in MLX's checkpoints.
//!
//! The last axis is cut into groups that share a scale.
//!
//! ```
//! use unipool::quantized::{Format, Mode, quantize, quantized_matmul};
//! use unipool::{Dtype, ops};
//!
//! let weights = quantize(&ops::ones(&[8, 64], Dtype::F32)?, Format::new(Mode::Affine, None, Some(4))?, None)?;
//! assert_eq!(weights.packed.shape(), [8, 8]);
//! let y = quantized_matmul(&ops::ones(&[64], Dtype::F32)?, &weights, true)?;
//! assert_eq!(y.to_vec::<f32>()?, [64.0; 8]);
//! # Ok::<(), unipool::Error>(())
//! ```

mod codec;
mod minifloat;
mod packing;
mod product;

pub use codec::quantize;
pub use minifloat::{from_fp8, to_fp8};
pub(crate) use product::{decode_and_gather, decode_and_multiply, gathered_routine};
pub use product::{gather_qmm, quantized_matmul, round_trip};
use unipool_ir::{Dtype, Result, Tuple, ensure};
pub use unipool_ir::{Format, Mode};

use crate::Array;

/// A quantized array.
#[derive(Clone, Debug)]
pub struct Quantized {
    /// How it is stored.
    pub format: Format,
    /// The codes.
    pub packed: Array,
    /// One for each group: floats if affine, else bytes.
    pub scales: Array,
    /// One for each group, if affine.
    pub biases: Option<Array>,
    /// For nvfp4, optionally: the greatest magnitude, which the scales are relative to. [`gather_qmm`] also takes
    /// one for each matrix.
    pub global_scale: Option<Array>,
}

impl Quantized {
    /// Checks that the parts fit together, and gives the dtype of the values.
    fn validate(&self, op: &str) -> Result<Dtype> {
        let (Self { format, packed, scales, biases, .. }, affine) =
            (self, self.format.mode() == Mode::Affine);
        ensure!(
            packed.dtype() == Dtype::U32 && packed.ndim() >= 2,
            "[{op}] The weights must be a matrix of uint32, not {packed:?}."
        );
        let (rows, words) = packed.shape().split_at(packed.ndim() - 1);
        let fits = scales.shape().strip_prefix(rows).is_some_and(|groups| {
            groups.len() == 1
                && groups[0].checked_mul(format.group_size() * format.bits() / 32) == Some(words[0])
        });
        let shapes = (Tuple(packed.shape()), Tuple(scales.shape()));
        ensure!(
            fits,
            "[{op}] Weights of shape {} and scales of shape {} do not fit {} bits in groups of {}.",
            shapes.0,
            shapes.1,
            format.bits(),
            format.group_size()
        );
        let has_biases = biases.as_ref().map(|biases| biases.shape() == scales.shape());
        ensure!(
            has_biases == affine.then_some(true),
            "[{op}] Affine weights, and only those, have biases of the scales' shape."
        );
        check_global_scale(op, format.mode(), self.global_scale.as_ref(), &[])?;
        let dtype = biases.as_ref().map_or(scales.dtype(), |biases| biases.dtype().promote(scales.dtype()));
        ensure!(
            if affine { dtype.is_float() } else { dtype == Dtype::U8 },
            "[{op}] The mode {} cannot have scales of {dtype}.",
            format.mode()
        );
        Ok(if affine { dtype } else { Dtype::BF16 })
    }
}

/// `stack` is the shape of the matrices that may each have their own.
fn check_global_scale(op: &str, mode: Mode, scale: Option<&Array>, stack: &[usize]) -> Result<()> {
    let Some(scale) = scale else { return Ok(()) };
    ensure!(
        mode == Mode::Nvfp4 && scale.dtype() == Dtype::F32,
        "[{op}] A global scale is a float32, and only for nvfp4."
    );
    ensure!(
        scale.size() == 1 || scale.shape() == stack,
        "[{op}] A global scale is one number or has shape {}, not {}.",
        Tuple(stack),
        Tuple(scale.shape())
    );
    Ok(())
}
