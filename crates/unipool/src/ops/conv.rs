//! Convolutions over one to three spatial axes, with channels last.

use unipool_ir::{Conv, ConvAxis, ConvRole, Dtype, Primitive, Result, Routine, Slice, Tuple, ensure};

use super::{
    astype, complex_from_parts, flatten, flip, imag, narrow, pad, real, reshape, signed, swapaxes,
    take_slice, zeros,
};
use crate::{Array, tf32};

/// The geometry of a convolution. Each list has one entry for each spatial axis, or one for all of them,
/// or none for the default.
///
/// ```
/// use unipool::{Dtype, ops};
///
/// let (images, filters) = (ops::ones(&[1, 8, 8, 3], Dtype::F32)?, ops::ones(&[16, 3, 3, 3], Dtype::F32)?);
/// let options = ops::ConvOptions { stride: &[2], padding: &[1], ..Default::default() };
/// assert_eq!(ops::conv(&images, &filters, options)?.shape(), [1, 4, 4, 16]);
/// # Ok::<(), unipool::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ConvOptions<'a> {
    /// The step between windows; 1 by default.
    pub stride: &'a [isize],
    /// The zeros before the input; a negative number crops it.
    pub padding: &'a [isize],
    /// The same after the input, if that differs.
    pub padding_after: Option<&'a [isize]>,
    /// The step within a window; 1 by default.
    pub dilation: &'a [isize],
    /// The step at which the input is spread among zeros; 1 by default.
    pub input_dilation: &'a [isize],
    /// The number of groups of channels that do not mix.
    pub groups: usize,
    /// Whether the window is reversed, as in mathematics. If not, it is a correlation.
    pub flip: bool,
}

impl Default for ConvOptions<'_> {
    fn default() -> Self {
        Self {
            stride: &[],
            padding: &[],
            padding_after: None,
            dilation: &[],
            input_dilation: &[],
            groups: 1,
            flip: false,
        }
    }
}

/// The setting of each spatial axis. It fits 32 bits, so that no arithmetic on it overflows.
fn per_axis(name: &str, given: &[isize], default: isize, rank: usize) -> Result<Vec<i128>> {
    ensure!(
        given.len() <= 1 || given.len() == rank,
        "[conv] The {name} {} does not suit {rank} spatial axes.",
        Tuple(given)
    );
    ensure!(
        given.iter().all(|&n| i32::try_from(n).is_ok()),
        "[conv] The {name} {} is too large.",
        Tuple(given)
    );
    ensure!(
        default == 0 || given.iter().all(|&n| n > 0),
        "[conv] The {name} {} must be positive.",
        Tuple(given)
    );
    Ok((0..rank).map(|axis| *given.get(axis).or(given.first()).unwrap_or(&default) as i128).collect())
}

/// The number of spatial axes.
fn spatial_rank(input: &Array, weight: &Array) -> Result<usize> {
    ensure!(
        (3..=5).contains(&input.ndim()) && weight.ndim() == input.ndim(),
        "[conv] Input {} and weight {} must both have a first axis, one to three spatial axes, and channels.",
        Tuple(input.shape()),
        Tuple(weight.shape())
    );
    Ok(input.ndim() - 2)
}

/// Records one role of a convolution, or zeros if it has nothing to sum.
pub(crate) fn apply_conv(conv: Conv, a: &Array, b: &Array) -> Result<Array> {
    let result = Array::apply(Primitive::Routine(Routine::Conv(conv)), &[a, b])?;
    if a.size() == 0 || b.size() == 0 { zeros(result.shape(), result.dtype()) } else { Ok(result) }
}

/// Slides the filters `weight [O, ..window, C / groups]` over `input [N, ..spatial, C]`, giving
/// `[N, ..spatial, O]`.
pub fn conv(input: &Array, weight: &Array, options: ConvOptions<'_>) -> Result<Array> {
    let (rank, groups) = (spatial_rank(input, weight)?, options.groups);
    ensure!(
        input.dtype().is_float(),
        "[conv] The input must be of a real float dtype, not {}.",
        input.dtype()
    );
    let (filters, channels) = (weight.shape()[0], input.shape()[rank + 1]);
    ensure!(
        groups > 0
            && filters.is_multiple_of(groups)
            && weight.shape()[rank + 1].checked_mul(groups) == Some(channels),
        "[conv] The channels of input {} and weight {} do not fit {groups} groups.",
        Tuple(input.shape()),
        Tuple(weight.shape())
    );
    if weight.dtype() == Dtype::C64 {
        return complex_from_parts(
            conv(input, &real(weight)?, options)?,
            conv(input, &imag(weight)?, options)?,
        );
    }
    let stride = per_axis("stride", options.stride, 1, rank)?;
    let dilation = per_axis("dilation", options.dilation, 1, rank)?;
    let spread = per_axis("input dilation", options.input_dilation, 1, rank)?;
    let before = per_axis("padding", options.padding, 0, rank)?;
    let after = per_axis("padding", options.padding_after.unwrap_or(options.padding), 0, rank)?;
    let mut axes = Vec::new();
    for axis in 0..rank {
        let [length, window] = [input, weight].map(|array| array.shape()[axis + 1] as i128);
        let padded = ((length - 1) * spread[axis] + 1).max(0) + before[axis] + after[axis];
        let reach = (window - 1) * dilation[axis] + 1;
        ensure!(
            window > 0 && reach <= padded && padded < 1 << 31,
            "[conv] A window that spans {reach} elements does not fit a padded axis of {padded}."
        );
        let (output, stride, dilation) = ((padded - reach) / stride[axis] + 1, stride[axis], dilation[axis]);
        let [input, window, output, stride, dilation] =
            [length, window, output, stride, dilation].map(|n| n as usize);
        axes.push(ConvAxis {
            input,
            window,
            output,
            stride,
            dilation,
            padding: before[axis].max(0) as usize,
        });
    }
    let dtype = input.dtype().promote(weight.dtype());
    let (mut input, mut weight) = (astype(input, dtype)?, astype(weight, dtype)?);
    let is_spread = spread.iter().any(|&step| step > 1);
    if options.flip != is_spread {
        weight = flip(&weight, signed(1..=rank))?;
    }
    let conv = |role, axes, padding_after| Conv { role, axes, groups, tf32: tf32(), padding_after };
    if !is_spread {
        for (place, axis) in axes.iter_mut().enumerate() {
            let cropped = ((-before[place]).max(0) as usize).min(axis.input);
            if before[place] < 0 {
                axis.input -= cropped;
                input = narrow(&input, place + 1, cropped, axis.input)?;
            }
        }
        return apply_conv(
            conv(ConvRole::Output, axes, after.iter().map(|&n| n as i64).collect()),
            &input,
            &weight,
        );
    }

    // Spreading the input is what the gradient of a strided convolution does, with no zeros to multiply.
    let (mut zeros_before, mut kept) = (vec![(0, 0); rank + 2], Slice::whole(input.shape()));
    kept.shape[rank + 1] = filters;
    for (place, axis) in axes.iter_mut().enumerate() {
        let padding = ((axis.window - 1) * axis.dilation) as i128 - before[place];
        let length = (axis.output - 1) * axis.stride + 1;
        let unreached = ((-padding).max(0) as usize).min(length);
        zeros_before[place + 1].0 = unreached;
        (kept.shape[place + 1], kept.step[place + 1]) = (axis.output, axis.stride as isize);
        let (stride, padding) = (spread[place] as usize, padding.max(0) as usize);
        *axis = ConvAxis { input: length - unreached, output: axis.input, stride, padding, ..*axis };
    }
    // Not `unflatten`, which would bind a shapeless trace even if the weight is one of its constants.
    let by_group = reshape(
        &weight,
        &signed([groups, filters / groups].into_iter().chain(weight.shape()[1..].iter().copied())),
    )?;
    let turned = flatten(&swapaxes(&by_group, 1, -1)?, 0, 1)?;
    let padding_after = axes.iter().map(ConvAxis::tight_padding).collect();
    let spread_out = apply_conv(conv(ConvRole::Input, axes, padding_after), &input, &turned)?;
    if stride.iter().all(|&step| step == 1) && zeros_before.iter().all(|&(zeros, _)| zeros == 0) {
        return Ok(spread_out);
    }
    take_slice(&pad(&spread_out, &zeros_before, 0)?, kept)
}

/// The transpose of a convolution with this stride, padding, dilation and groups, which scales up.
/// `weight` is `[O, ..window, C / groups]`, and `output_padding` lengthens the result at its far end.
pub fn conv_transpose(
    input: &Array,
    weight: &Array,
    options: ConvOptions<'_>,
    output_padding: &[isize],
) -> Result<Array> {
    let rank = spatial_rank(input, weight)?;
    let dilation = per_axis("dilation", options.dilation, 1, rank)?;
    let margins = |padding: &[isize], extra: &[isize]| -> Result<Vec<isize>> {
        let (padding, extra) =
            (per_axis("padding", padding, 0, rank)?, per_axis("output padding", extra, 0, rank)?);
        let margin = |axis: usize| {
            (weight.shape()[axis + 1] as i128 - 1) * dilation[axis] - padding[axis] + extra[axis]
        };
        Ok((0..rank).map(|axis| margin(axis).try_into().unwrap_or(isize::MAX)).collect())
    };
    per_axis("stride", options.stride, 1, rank)?;
    let after = margins(options.padding_after.unwrap_or(options.padding), output_padding)?;
    let transposed = ConvOptions {
        stride: options.input_dilation,
        input_dilation: options.stride,
        padding: &margins(options.padding, &[])?,
        padding_after: Some(&after),
        flip: !options.flip,
        ..options
    };
    conv(input, weight, transposed)
}

/// Which part of the result [`convolve`] gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConvolveMode {
    /// Wherever the two overlap at all.
    Full,
    /// The middle, as long as the longer one.
    Same,
    /// Wherever they overlap completely.
    Valid,
}

/// The convolution of two vectors.
pub fn convolve(a: &Array, b: &Array, mode: ConvolveMode) -> Result<Array> {
    ensure!(
        [a, b].iter().all(|side| side.ndim() == 1 && side.size() > 0),
        "[convolve] It takes two vectors that are not empty, not shapes {} and {}.",
        Tuple(a.shape()),
        Tuple(b.shape())
    );
    let (long, short) = if a.size() < b.size() { (b, a) } else { (a, b) };
    let overhang = short.size() as isize - 1;
    let (before, after) = match mode {
        ConvolveMode::Full => (overhang, overhang),
        ConvolveMode::Same => (overhang - overhang / 2, overhang / 2),
        ConvolveMode::Valid => (0, 0),
    };
    let options =
        ConvOptions { padding: &[before], padding_after: Some(&[after]), flip: true, ..Default::default() };
    flatten(&conv(&reshape(long, &[1, -1, 1])?, &reshape(short, &[1, -1, 1])?, options)?, 0, -1)
}
