//! Convolution, as one form that is linear in each of three arrays.
//!
//! With input `x [N, ..spatial, C]`, weight `w [O, ..window, C / groups]` and output
//! `y [N, ..spatial, O]`, the form is `Σ y[n, p, o] · w[o, k, c] · x[n, p·stride + k·dilation - padding, c]`,
//! where `x` is zero outside its bounds. Its derivative by any one array is a [`ConvRole`], so
//! gradients of any order need nothing else.

use serde::{Deserialize, Serialize};

use crate::{Result, Spec, Tuple, bail, ensure};

/// One spatial axis of a convolution.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ConvAxis {
    /// Its length in the input.
    pub input: usize,
    /// Its length in the weight.
    pub window: usize,
    /// Its length in the output, which implies the padding at the far end.
    pub output: usize,
    /// The step between windows.
    pub stride: usize,
    /// The step within a window.
    pub dilation: usize,
    /// The zeros before the input.
    pub padding: usize,
}

/// Which of the three arrays a convolution computes from the other two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ConvRole {
    /// The output, from input and weight.
    Output,
    /// The input's gradient, from output and weight: a transposed convolution.
    Input,
    /// The weight's gradient, from input and output.
    Weight,
}

/// A convolution of real floats over one to three spatial axes, channels last.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Conv {
    /// What it computes.
    pub role: ConvRole,
    /// The spatial axes.
    pub axes: Vec<ConvAxis>,
    /// The number of independent groups of channels.
    pub groups: usize,
    /// Whether `float32` inputs may be rounded to TF32.
    pub tf32: bool,
    /// The zeros after the input on each axis, which say how it takes other lengths. Empty if it takes none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub padding_after: Vec<i64>,
}

impl ConvAxis {
    /// The length of input that one window spans.
    fn reach(&self) -> i128 {
        (self.window as i128 - 1).saturating_mul(self.dilation as i128) + 1
    }

    /// The padding after the input at which the last window ends exactly.
    pub fn tight_padding(&self) -> i64 {
        ((self.output as i128 - 1) * self.stride as i128 + self.reach() - (self.padding + self.input) as i128)
            as i64
    }
}

impl Conv {
    /// The same convolution for a first operand of `shape`. Inference refuses it if there is none.
    pub fn fitted_to(&self, shape: &[usize]) -> Self {
        let mut fitted = self.clone();
        let lengths = shape.iter().skip(1).zip(&self.padding_after);
        for (axis, (&length, &after)) in fitted.axes.iter_mut().zip(lengths) {
            let (stride, margin) =
                (axis.stride as i128, axis.padding as i128 + i128::from(after) - axis.reach());
            let refused_if_negative = |length: i128| length.try_into().unwrap_or(usize::MAX);
            match self.role {
                ConvRole::Output => {
                    let steps = (length as i128 + margin).div_euclid(stride.max(1));
                    (axis.input, axis.output) = (length, refused_if_negative(steps).saturating_add(1));
                }
                ConvRole::Input => {
                    let last =
                        (length as i128 - 1).saturating_mul(stride).saturating_sub(margin).saturating_sub(1);
                    (axis.input, axis.output) = (refused_if_negative(last).saturating_add(1), length);
                }
                ConvRole::Weight => {}
            }
        }
        fitted
    }

    pub(super) fn infer(&self, a: &Spec, b: &Spec) -> Result<Spec> {
        let sane = |axis: &ConvAxis| {
            let ConvAxis { input, window, output, stride, dilation, padding } = *axis;
            let small = [input, window, output, stride, dilation, padding].iter().all(|&n| n < 1 << 31);
            small && stride > 0 && dilation > 0
        };
        ensure!(
            (1..=3).contains(&self.axes.len()) && self.groups > 0 && self.axes.iter().all(sane),
            "[conv] The windows do not fit shapes {} and {}.",
            Tuple(&a.shape),
            Tuple(&b.shape)
        );
        let (&[a_first, .., a_last], &[b_first, .., b_last]) = (&a.shape[..], &b.shape[..]) else {
            bail!("[conv] Shapes {} and {} have too few axes.", Tuple(&a.shape), Tuple(&b.shape));
        };
        let (batch, channels, filters) = match self.role {
            ConvRole::Output => (a_first, a_last, b_first),
            ConvRole::Input => (a_first, b_last.saturating_mul(self.groups), a_last),
            ConvRole::Weight => (a_first, a_last, b_last),
        };
        let spec = |first: usize, length: fn(&ConvAxis) -> usize, last: usize| Spec {
            shape: [first].into_iter().chain(self.axes.iter().map(length)).chain([last]).collect(),
            dtype: a.dtype,
        };
        let input = spec(batch, |axis| axis.input, channels);
        let weight = spec(filters, |axis| axis.window, channels / self.groups);
        let output = spec(batch, |axis| axis.output, filters);
        let (first, second, result) = match self.role {
            ConvRole::Output => (input, weight, output),
            ConvRole::Input => (output, weight, input),
            ConvRole::Weight => (input, output, weight),
        };
        let grouped = channels.is_multiple_of(self.groups) && filters.is_multiple_of(self.groups);
        ensure!(
            a.dtype.is_float() && grouped && first == *a && second == *b,
            "[conv] {} {} and {} {} do not fit a convolution in {} groups.",
            a.dtype,
            Tuple(&a.shape),
            b.dtype,
            Tuple(&b.shape),
            self.groups
        );
        Ok(result)
    }
}
