//! From values to codes and scales, and back.

use smallvec::SmallVec;
use unipool_ir::{Dtype, Result, Tuple, ensure};

use super::minifloat::{E2M1, E4M3, Minifloat, exponent_field};
use super::packing::{in_runs, pack, unpack};
use super::{Format, Mode, Quantized, check_global_scale};
use crate::Array;
use crate::deferred::Call;
use crate::graph::{Composition, Idiom, Trace};
use crate::ops::{
    self, add, astype, divide, equal, expand_dims, flatten, left_shift, maximum, minimum, multiply, negative,
    reshape_to, round, select, squeeze, subtract, view,
};

fn element(mode: Mode) -> Minifloat {
    if mode == Mode::Mxfp8 { E4M3 } else { E2M1 }
}

/// The byte of the scale for groups whose greatest magnitude is `peak`.
fn encode_scale(mode: Mode, peak: &Array, global: Option<&Array>) -> Result<Array> {
    let wanted = divide(peak, element(mode).greatest)?;
    let code = match (mode, global) {
        (Mode::Nvfp4, Some(global)) => E4M3.encode(&divide(wanted, global_factor(global)?)?)?,
        (Mode::Nvfp4, None) => E4M3.encode(&wanted)?,
        // Rounded up, so that nothing saturates.
        _ => minimum(
            exponent_field(&view(&add(view(&wanted, Dtype::I32)?, (1 << 23) - 1)?, Dtype::F32)?)?,
            254,
        )?,
    };
    astype(code, Dtype::U8)
}

fn decode_scale(mode: Mode, code: &Array, global: Option<&Array>) -> Result<Array> {
    match (mode, global) {
        (Mode::Nvfp4, Some(global)) => multiply(E4M3.decode(code)?, global_factor(global)?),
        (Mode::Nvfp4, None) => E4M3.decode(code),
        _ => view(&maximum(left_shift(astype(code, Dtype::I32)?, 23)?, 1 << 22)?, Dtype::F32),
    }
}

/// What makes the greatest scale times the greatest element come to `global`.
pub(super) fn global_factor(global: &Array) -> Result<Array> {
    let shape = if global.size() == 1 { &[] } else { global.shape() };
    divide(reshape_to(global, shape)?, E4M3.greatest * E2M1.greatest)
}

/// A grid from the extreme of greater magnitude toward the other, stretched so that zero lies on it. Two
/// points are just the extremes.
fn affine_grid(groups: &Array, steps: f64) -> Result<(Array, Array)> {
    let (least, greatest) = ops::minmax(groups, -1, true)?;
    let upward = ops::greater(ops::abs(&least)?, ops::abs(&greatest)?)?;
    let step = maximum(divide(subtract(&greatest, &least)?, steps)?, 1e-7)?;
    if steps == 1.0 {
        return Ok((step, least));
    }
    let (start, step) = (select(&upward, least, greatest)?, select(upward, &step, negative(&step)?)?);
    let to_zero = round(divide(&start, &step)?)?;
    Ok((select(&to_zero, divide(&start, &to_zero)?, step)?, select(to_zero, start, 0)?))
}

/// Quantizes `w`, whose last axis must be whole groups. `global_scale` is for nvfp4; see [`Quantized`].
pub fn quantize(w: &Array, format: Format, global_scale: Option<&Array>) -> Result<Quantized> {
    if Trace::defers() {
        let mut parts = Call::Quantize { format }.defer_many(&[Some(w), global_scale])?;
        let (packed, scales) = (parts.remove(0), parts.remove(0));
        return Ok(Quantized {
            format,
            packed,
            scales,
            biases: parts.pop(),
            global_scale: global_scale.cloned(),
        });
    }
    let group_size = format.group_size();
    ensure!(w.dtype().is_float() && w.ndim() >= 2, "[quantize] It needs a matrix of floats, not {w:?}.");
    let whole = w.shape()[w.ndim() - 1].is_multiple_of(group_size);
    ensure!(
        whole,
        "[quantize] The last axis of shape {} is not whole groups of {group_size}.",
        Tuple(w.shape())
    );
    check_global_scale("quantize", format.mode(), global_scale, &[])?;
    let inputs: SmallVec<[&Array; 2]> = [w].into_iter().chain(global_scale).collect();
    let mut parts = Composition::Quantize(format)
        .record(&inputs, |inputs| encode(inputs[0], format, inputs.get(1).copied()))?;
    let (packed, scales) = (parts.pop().expect("the codes come last"), squeeze(&parts[0], -1)?);
    let biases = parts.get(1).map(|biases| squeeze(biases, -1)).transpose()?;
    Ok(Quantized { format, packed, scales, biases, global_scale: global_scale.cloned() })
}

/// The scales and any biases, each with a last axis of length one, and the packed codes. In that order and shape,
/// one kernel makes the first two and the codes.
fn encode(w: &Array, format: Format, global_scale: Option<&Array>) -> Result<SmallVec<[Array; 3]>> {
    let (mode, group_size, bits) = (format.mode(), format.group_size(), format.bits());
    let groups = astype(in_runs(&ops::stop_gradient(w)?, group_size)?, Dtype::F32)?;
    let (codes, scales, biases) = if mode == Mode::Affine {
        let steps = f64::from((1 << bits) - 1);
        let (scales, biases) = affine_grid(&groups, steps)?;
        let codes =
            astype(minimum(round(divide(subtract(&groups, &biases)?, &scales)?)?, steps)?, Dtype::U32)?;
        (codes, astype(scales, w.dtype())?, Some(astype(biases, w.dtype())?))
    } else {
        let scales = encode_scale(mode, &ops::max(&ops::abs(&groups)?, -1, true)?, global_scale)?;
        let scale = decode_scale(mode, &scales, global_scale)?;
        (element(mode).encode(&select(equal(&scale, 0)?, 0, divide(groups, &scale)?)?)?, scales, None)
    };
    let packed = pack(&flatten(&codes, -2, -1)?, bits)?;
    Ok([scales].into_iter().chain(biases).chain([packed]).collect())
}

/// The values of packed codes and their scales, and of their biases or any global scale.
fn decode(format: Format, parts: &[&Array], dtype: Dtype) -> Result<Array> {
    let (mode, group_size, bits) = (format.mode(), format.group_size(), format.bits());
    let codes = unpack(&in_runs(parts[0], group_size * bits / 32)?, bits)?;
    let spread = |per_group: &Array| expand_dims(per_group, [-2, -1]);
    let values = if mode == Mode::Affine {
        let wide = parts[2].dtype().promote(parts[1].dtype()).widened();
        add(multiply(astype(codes, wide)?, spread(parts[1])?)?, spread(parts[2])?)?
    } else {
        multiply(
            element(mode).decode(&codes)?,
            spread(&decode_scale(mode, parts[1], parts.get(2).copied())?)?,
        )?
    };
    flatten(&astype(values, dtype)?, -3, -1)
}

impl Quantized {
    /// The values, by default in the dtype of the scales, or `bfloat16` if those are bytes.
    pub fn dequantize(&self, dtype: Option<Dtype>) -> Result<Array> {
        if Trace::defers() {
            return Call::Dequantize { format: self.format, dtype }.defer(&self.operands(&[]));
        }
        let own = self.validate("dequantize")?;
        let (format, dtype) = (self.format, dtype.unwrap_or(own));
        ensure!(dtype.is_float(), "[dequantize] The dtype must be a real float, not {dtype}.");
        let parts: SmallVec<[&Array; 3]> =
            [&self.packed, &self.scales].into_iter().chain(&self.biases).chain(&self.global_scale).collect();
        let values = Composition::Dequantize(format, dtype)
            .record_one(&parts, |parts| decode(format, parts, dtype))?;
        Ok(if self.biases.is_some() { values.known_as(Idiom::Decoded(format), &parts) } else { values })
    }
}
