//! Discrete Fourier transforms, in single precision.
//!
//! A length that differs from the array's crops it or pads it with zeros at the end.
//!
//! ```
//! use unipool::fft::{self, Scaling};
//!
//! let signal = unipool::Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[4])?;
//! let spectrum = fft::rfft(&signal, None, -1, Scaling::Backward)?;
//! assert_eq!(spectrum.shape(), [3]);
//! assert_eq!(fft::irfft(&spectrum, None, -1, Scaling::Backward)?.to_vec::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
//! # Ok::<(), unipool::Error>(())
//! ```

mod short_time;

pub use short_time::{Frames, istft, stft};
use unipool_ir::{Dtype, Fft, Primitive, Result, Routine, Shape, Tuple, ensure};

use crate::Array;
use crate::ops::{
    Axes, astype, divide, index_dtype, inverse_order, iota, less, multiply, narrow, pad, permute,
    resolve_axis, resolve_set, roll, select, subtract,
};

/// Which direction divides by the number of points.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Scaling {
    /// The inverse transform.
    #[default]
    Backward,
    /// Both, by its square root.
    Ortho,
    /// The forward transform.
    Forward,
}

/// The axes in the order given.
fn ordered_axes(op: &str, axes: Option<&[isize]>, rank: usize) -> Result<Vec<usize>> {
    let one = |&axis: &isize| resolve_axis(op, axis, rank);
    axes.map_or_else(|| Ok((0..rank).collect()), |axes| axes.iter().map(one).collect())
}

/// Crops `axis` to `length`, or pads its end with zeros.
fn resized(a: &Array, axis: usize, length: usize) -> Result<Array> {
    let mut widths = vec![(0, 0); a.ndim()];
    widths[axis].1 = length.saturating_sub(a.shape()[axis]);
    pad(&narrow(a, axis, 0, length.min(a.shape()[axis]))?, &widths, 0)
}

fn transform(
    op: &str,
    a: &Array,
    lengths: Option<&[usize]>,
    listed: Option<&[isize]>,
    scaling: Scaling,
    [real, inverse]: [bool; 2],
) -> Result<Array> {
    let axes = ordered_axes(op, listed, a.ndim())?;
    let set = resolve_set(op, listed, a.ndim())?;
    ensure!(a.ndim() > 0, "[{op}] The array needs at least one axis.");
    ensure!(
        lengths.is_none_or(|lengths| listed.is_some() && lengths.len() == axes.len()),
        "[{op}] Each length must come with the axis that it is for."
    );
    let Some(&last) = axes.last() else { return Ok(a.clone()) };
    let natural = |&axis: &usize| match a.shape()[axis] {
        terms if real && inverse && axis == last => 2 * terms.saturating_sub(1),
        length => length,
    };
    let lengths: Shape = lengths.map_or_else(|| axes.iter().map(natural).collect(), Shape::from_slice);
    ensure!(!lengths.contains(&0), "[{op}] A transform cannot have the lengths {}.", Tuple(&lengths));

    let mut input = astype(a, if real && !inverse { Dtype::F32 } else { Dtype::C64 })?;
    for (&axis, &length) in axes.iter().zip(&lengths) {
        input = resized(&input, axis, if real && inverse && axis == last { length / 2 + 1 } else { length })?;
    }
    let order: Vec<usize> = (0..a.ndim()).filter(|&axis| !set.contains(axis)).chain(axes).collect();
    let points: f64 = lengths.iter().map(|&length| length as f64).product();
    let routine = Routine::Fft(Fft { lengths, inverse, real });
    let result = Array::apply(Primitive::Routine(routine), &[&permute(&input, order.iter().copied())?])?;
    let scaled = match (scaling, inverse) {
        (Scaling::Ortho, _) => multiply(result, points.sqrt().recip())?,
        (Scaling::Backward, true) | (Scaling::Forward, false) => multiply(result, points.recip())?,
        _ => result,
    };
    permute(&scaled, inverse_order(&order))
}

macro_rules! transforms {
    ($($(#[$doc:meta])+ $one:ident, $many:ident: $real:literal, $inverse:literal;)*) => {$(
        $(#[$doc])+
        pub fn $one(a: &Array, length: Option<usize>, axis: isize, scaling: Scaling) -> Result<Array> {
            let lengths = length.as_ref().map(std::slice::from_ref);
            transform(stringify!($one), a, lengths, Some(&[axis]), scaling, [$real, $inverse])
        }

        #[doc = concat!("[`", stringify!($one), "`] along the last of `axes`, and complex transforms along the others.")]
        pub fn $many(a: &Array, lengths: Option<&[usize]>, axes: impl Axes, scaling: Scaling) -> Result<Array> {
            transform(stringify!($many), a, lengths, axes.listed(), scaling, [$real, $inverse])
        }
    )*};
}

transforms! {
    /// The transform along one axis.
    fft, fftn: false, false;
    /// The inverse of [`fft()`].
    ifft, ifftn: false, true;
    /// The first `length / 2 + 1` terms of the transform of the real part.
    rfft, rfftn: true, false;
    /// The inverse of [`rfft`]; `length` is that of the result, and even by default.
    irfft, irfftn: true, true;
}

/// The frequencies of the first `terms`; those after the first `positive` are negative.
fn frequencies(op: &str, length: usize, [terms, positive]: [usize; 2], spacing: f64) -> Result<Array> {
    ensure!(
        length > 0 && spacing != 0.0,
        "[{op}] The length {length} and the spacing {spacing} must not be zero."
    );
    let term = iota(terms, 0, index_dtype(length))?;
    let cycles = select(less(&term, positive)?, &term, subtract(&term, length)?)?;
    divide(astype(cycles, Dtype::F32)?, length as f64 * spacing)
}

/// The frequency of each term of [`fft()`], for samples that are `spacing` apart.
pub fn fftfreq(length: usize, spacing: f64) -> Result<Array> {
    frequencies("fftfreq", length, [length, length.div_ceil(2)], spacing)
}

/// The frequency of each term of [`rfft`].
pub fn rfftfreq(length: usize, spacing: f64) -> Result<Array> {
    frequencies("rfftfreq", length, [length / 2 + 1; 2], spacing)
}

fn shift(op: &str, a: &Array, axes: Option<&[isize]>, direction: isize) -> Result<Array> {
    let roll_one =
        |a: Array, axis: usize| roll(&a, direction * (a.shape()[axis] / 2) as isize, Some(axis as isize));
    ordered_axes(op, axes, a.ndim())?.into_iter().try_fold(a.clone(), roll_one)
}

/// Moves frequency zero to the middle of `axes`.
pub fn fftshift(a: &Array, axes: impl Axes) -> Result<Array> {
    shift("fftshift", a, axes.listed(), 1)
}

/// The inverse of [`fftshift`].
pub fn ifftshift(a: &Array, axes: impl Axes) -> Result<Array> {
    shift("ifftshift", a, axes.listed(), -1)
}
