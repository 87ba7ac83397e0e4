//! Convolutions of `[batch, ..spatial, channels]`, and their transposes.

use unipool::ops::{self, ConvOptions};
use unipool::{Array, Dtype, Result};

use super::{add_bias, initial};
use crate::Module;

/// A random weight and a bias of zeros.
fn parameters(inputs: usize, outputs: usize, window: &[usize]) -> Result<(Array, Option<Array>)> {
    let terms = window.iter().fold(inputs, |terms, &length| terms.saturating_mul(length));
    let weight = initial(&[&[outputs], window, &[inputs]].concat(), terms)?;
    Ok((weight, Some(ops::zeros(&[outputs], Dtype::F32)?)))
}

macro_rules! layer {
    ($(#[$doc:meta])* $name:ident, $axes:literal, $operation:ident $(, $(#[$extra_doc:meta])* $extra:ident)?) => {
        $(#[$doc])*
        ///
        /// Its settings have an entry for each spatial axis.
        #[derive(Clone, Debug, Module)]
        pub struct $name {
            /// `[outputs, ..window, inputs / groups]`.
            pub weight: Array,
            /// `[outputs]`.
            pub bias: Option<Array>,
            /// The step between windows.
            pub stride: [isize; $axes],
            /// The zeros on each side of the input; a transpose crops as much from its result.
            pub padding: [isize; $axes],
            /// The step within a window.
            pub dilation: [isize; $axes],
            /// The number of groups of channels that do not mix.
            pub groups: usize,
            $($(#[$extra_doc])* pub $extra: [isize; $axes],)?
        }

        impl $name {
            /// With random weights, a bias, steps of one and no padding. For others, write such as
            /// `Conv2d { padding: [1, 1], ..Conv2d::new(3, 16, [3, 3])? }`. With `groups`, pass the `inputs` of one.
            pub fn new(inputs: usize, outputs: usize, window: [usize; $axes]) -> Result<Self> {
                let (weight, bias) = parameters(inputs, outputs, &window)?;
                let (stride, padding, dilation) = ([1; $axes], [0; $axes], [1; $axes]);
                Ok(Self { weight, bias, stride, padding, dilation, groups: 1, $($extra: [0; $axes])? })
            }

            /// From `[batch, ..spatial, inputs]` to `[batch, ..spatial, outputs]`.
            pub fn forward(&self, x: &Array) -> Result<Array> {
                let Self { stride, padding, dilation, groups, .. } = self;
                let options = ConvOptions { stride, padding, dilation, groups: *groups, ..Default::default() };
                add_bias(x.$operation(&self.weight, options $(, &self.$extra)?)?, self.bias.as_ref())
            }
        }
    };
}

macro_rules! layers {
    ($($plain:ident, $transposed:ident: $axes:literal, $input:literal;)*) => {$(
        layer! {
            #[doc = concat!("A convolution of `", $input, "`.")]
            $plain, $axes, conv
        }
        layer! {
            #[doc = concat!("The transpose of a [`", stringify!($plain), "`], whose stride scales up.")]
            $transposed, $axes, conv_transpose,
            /// What lengthens the result at its far end.
            output_padding
        }
    )*};
}

layers! {
    Conv1d, ConvTranspose1d: 1, "[batch, length, channels]";
    Conv2d, ConvTranspose2d: 2, "[batch, height, width, channels]";
    Conv3d, ConvTranspose3d: 3, "[batch, depth, height, width, channels]";
}
