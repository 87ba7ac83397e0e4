//! The functions of [`ops`] whose first operand is an array, as its methods.

use crate::ops::{self, Axes, ConvOptions, Index, PadMode, ScanOrder};
use crate::{Arg, Array, Dtype, Operand, Result};

/// Each line has the parameters after the array, the result, and the operations that have that signature.
macro_rules! methods {
    ($($parameters:tt -> $result:ty: $($name:ident)+;)*) => {
        impl Array {
            $($(methods!(@one $name $parameters $result);)+)*
        }
    };
    (@one $name:ident ($($parameter:ident: $type:ty),*) $result:ty) => {
        #[doc = concat!("[`ops::", stringify!($name), "`] of this array.")]
        #[inline]
        pub fn $name(&self, $($parameter: $type),*) -> Result<$result> {
            ops::$name(self, $($parameter),*)
        }
    };
}

// `ops::update` is left out: it would hide `Module::update`, which arrays have too.
methods! {
    () -> Array: negative abs sign square reciprocal floor ceil round trunc sqrt rsqrt exp expm1 log log2 log10
        log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh degrees radians sigmoid erf
        erfc erfinv lgamma digamma i0 i1 real imag conjugate bitwise_invert logical_not isnan isinf isposinf
        isneginf isfinite zeros_like ones_like matrix_transpose atleast_1d atleast_2d atleast_3d stop_gradient;
    (other: impl Operand) -> Array: add subtract multiply divide floor_divide remainder power maximum minimum
        arctan2 logaddexp hypot copysign nextafter xlogy bitwise_and bitwise_or bitwise_xor left_shift right_shift
        equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor;
    (other: impl Operand) -> (Array, Array): divmod;
    (if_true: impl Operand, if_false: impl Operand) -> Array: select;
    (least: Option<Arg>, greatest: Option<Arg>) -> Array: clip;
    (decimals: i32) -> Array: round_to;
    (nan: f64, posinf: Option<f64>, neginf: Option<f64>) -> Array: nan_to_num;
    (other: &Array, rtol: f64, atol: f64, equal_nan: bool) -> Array: isclose allclose;
    (other: &Array, equal_nan: bool) -> Array: array_equal;
    (dtype: Dtype) -> Array: astype view;
    (value: impl Operand) -> Array: full_like;

    (axes: impl Axes, keepdims: bool) -> Array: sum prod max min all any count_nonzero mean median logsumexp;
    (axes: impl Axes, keepdims: bool) -> (Array, Array): minmax;
    (axes: impl Axes, keepdims: bool, ddof: f64) -> Array: var std;
    (axis: Option<isize>, keepdims: bool) -> Array: argmax argmin;
    (axis: Option<isize>, order: ScanOrder) -> Array: cumsum cumprod cummax cummin logcumsumexp;
    (axis: Option<isize>) -> Array: sort argsort;
    (kth: isize, axis: Option<isize>) -> Array: partition argpartition;
    (count: usize, axis: Option<isize>) -> Array: topk repeat;
    (values: &Array, right: bool) -> Array: searchsorted;
    () -> Vec<Array>: nonzero;

    (other: &Array) -> Array: matmul inner outer kron;
    (other: &Array, axis: isize) -> Array: vecdot;
    (other: &Array, axes: &[isize], other_axes: &[isize]) -> Array: tensordot;
    (weight: &Array, options: ConvOptions<'_>) -> Array: conv;
    (weight: &Array, options: ConvOptions<'_>, output_padding: &[isize]) -> Array: conv_transpose;

    (axes: impl Axes) -> Array: softmax squeeze expand_dims transpose flip;
    (shape: &[isize]) -> Array: reshape;
    (shape: &[usize]) -> Array: broadcast_to;
    (start: isize, end: isize) -> Array: flatten;
    (axis: isize, lengths: &[isize]) -> Array: unflatten;
    (first: isize, second: isize) -> Array: swapaxes;
    (source: isize, destination: isize) -> Array: moveaxis;
    (offset: isize, row_axis: isize, column_axis: isize) -> Array: diagonal trace;
    (k: isize) -> Array: tril triu diag;
    (allow_column_major: bool) -> Array: contiguous;
    (parts: usize, axis: isize) -> Vec<Array>: split;
    (indices: &[isize], axis: isize) -> Vec<Array>: split_at;
    (axis: isize) -> Vec<Array>: unstack;
    (counts: &[usize]) -> Array: tile;
    (shift: isize, axis: Option<isize>) -> Array: roll;
    (order: usize, axis: isize) -> Array: diff;
    (widths: &[(usize, usize)], value: impl Operand) -> Array: pad;
    (widths: &[(usize, usize)], mode: PadMode) -> Array: pad_from;

    (items: &[Index]) -> Array: index;
    (items: &[Index], value: impl Operand) -> Array: assign;
    (indices: &Array, axis: Option<isize>) -> Array: take take_along_axis;
    (indices: &Array, values: impl Operand, axis: Option<isize>) -> Array: put_along_axis;
}
