//! Convolutions and pooling.

use pyo3::prelude::*;
use unipool::ops::{self, ConvOptions, ConvolveMode, Pooling, Window};

use crate::arguments::{Arr, Count, Dims, Ints, argument, items};
use crate::declare::operations;
use crate::error::raise;

/// One integer for all of `N` spatial axes, or one for each.
struct Each<const N: usize>([isize; N]);

macro_rules! each {
    ($($count:literal),*) => {$(
        argument!(Each<$count>, |object| match object.len() {
            Err(_) => Ok(Self([object.extract()?; $count])),
            Ok(_) => match object.extract::<Ints>()?[..].try_into() {
                Ok(each) => Ok(Self(each)),
                Err(_) => raise!(PyTypeError, "expected an integer or {} of them, not {object}", $count),
            },
        });
    )*};
}

each!(1, 2, 3);

/// The padding before each axis, and perhaps a different one after it.
struct Padding(Ints, Option<Ints>);

argument!(Padding, |object| {
    if !object.get_item(0).is_ok_and(|first| first.len().is_ok()) {
        return Ok(Self(object.extract()?, None));
    }
    match <[Ints; 2]>::try_from(items::<_, Vec<Ints>>(object, |side| side.extract())?) {
        Ok([before, after]) => Ok(Self(before, Some(after))),
        Err(_) => raise!(PyTypeError, "expected the padding before and after, not {object}"),
    }
});

fn options<'a, const N: usize>(
    stride: &'a Each<N>,
    padding: &'a Each<N>,
    dilation: &'a Each<N>,
    groups: Count,
) -> ConvOptions<'a> {
    ConvOptions {
        stride: &stride.0,
        padding: &padding.0,
        dilation: &dilation.0,
        groups: groups.0,
        ..Default::default()
    }
}

fn one() -> Ints {
    Ints::of([1])
}

fn pooling(average: bool) -> Pooling {
    if average { Pooling::Average } else { Pooling::Max }
}

operations! {
    /// The maximum or the mean of windows over the spatial axes of `x [N, ..., C]`.
    fn _window_pool(x: Arr, average: bool, sizes: Dims, strides: Dims, padding: Dims, *) => {
        let window = |((&size, &stride), &padding)| Window { size, stride, padding };
        let windows: Vec<Window> = sizes.iter().zip(strides.iter()).zip(padding.iter()).map(window).collect();
        ops::pool(&x, pooling(average), &windows)
    };
    /// The same over as many windows as `lengths` asks for.
    fn _adaptive_pool(x: Arr, average: bool, lengths: Dims, *) => ops::adaptive_pool(&x, pooling(average), &lengths);
    /// Correlates `input` `(N, L, C)` with the filters `weight` `(O, K, C // groups)`.
    fn conv1d(
        input: Arr, weight: Arr, /, stride: Each<1> = (Each([1; _]), "1"), padding: Each<1> = (Each([0; _]), "0"),
        dilation: Each<1> = (Each([1; _]), "1"), groups: Count = (Count(1), "1"), *
    ) => ops::conv(&input, &weight, options(&stride, &padding, &dilation, groups));
    /// Correlates `input` `(N, H, W, C)` with the filters `weight` `(O, KH, KW, C // groups)`.
    fn conv2d(
        input: Arr, weight: Arr, /, stride: Each<2> = (Each([1; _]), "1"), padding: Each<2> = (Each([0; _]), "0"),
        dilation: Each<2> = (Each([1; _]), "1"), groups: Count = (Count(1), "1"), *
    ) => ops::conv(&input, &weight, options(&stride, &padding, &dilation, groups));
    /// Correlates `input` `(N, D, H, W, C)` with the filters `weight` `(O, KD, KH, KW, C // groups)`.
    fn conv3d(
        input: Arr, weight: Arr, /, stride: Each<3> = (Each([1; _]), "1"), padding: Each<3> = (Each([0; _]), "0"),
        dilation: Each<3> = (Each([1; _]), "1"), groups: Count = (Count(1), "1"), *
    ) => ops::conv(&input, &weight, options(&stride, &padding, &dilation, groups));

    /// The transpose of `conv1d`, which scales up. `output_padding` lengthens the result at its far end.
    fn conv_transpose1d(
        input: Arr, weight: Arr, /, stride: Each<1> = (Each([1; _]), "1"), padding: Each<1> = (Each([0; _]), "0"),
        dilation: Each<1> = (Each([1; _]), "1"), output_padding: Each<1> = (Each([0; _]), "0"),
        groups: Count = (Count(1), "1"), *
    ) => ops::conv_transpose(&input, &weight, options(&stride, &padding, &dilation, groups), &output_padding.0);
    /// The transpose of `conv2d`, which scales up. `output_padding` lengthens the result at its far end.
    fn conv_transpose2d(
        input: Arr, weight: Arr, /, stride: Each<2> = (Each([1; _]), "1"), padding: Each<2> = (Each([0; _]), "0"),
        dilation: Each<2> = (Each([1; _]), "1"), output_padding: Each<2> = (Each([0; _]), "0"),
        groups: Count = (Count(1), "1"), *
    ) => ops::conv_transpose(&input, &weight, options(&stride, &padding, &dilation, groups), &output_padding.0);
    /// The transpose of `conv3d`, which scales up. `output_padding` lengthens the result at its far end.
    fn conv_transpose3d(
        input: Arr, weight: Arr, /, stride: Each<3> = (Each([1; _]), "1"), padding: Each<3> = (Each([0; _]), "0"),
        dilation: Each<3> = (Each([1; _]), "1"), output_padding: Each<3> = (Each([0; _]), "0"),
        groups: Count = (Count(1), "1"), *
    ) => ops::conv_transpose(&input, &weight, options(&stride, &padding, &dilation, groups), &output_padding.0);

    /// Correlates over one to three spatial axes, or with `flip` convolves.
    ///
    /// `padding` may be a pair of lists, for before and after. `input_dilation` spreads the input among zeros.
    fn conv_general(
        input: Arr, weight: Arr, /, stride: Ints = (one(), "1"), padding: Padding = (Padding(Ints::of([0]), None), "0"),
        kernel_dilation: Ints = (one(), "1"), input_dilation: Ints = (one(), "1"), groups: Count = (Count(1), "1"),
        flip: bool = false, *
    ) => ops::conv(&input, &weight, ConvOptions {
        stride: &stride,
        padding: &padding.0,
        padding_after: padding.1.as_deref(),
        dilation: &kernel_dilation,
        input_dilation: &input_dilation,
        groups: groups.0,
        flip,
    });
    /// The convolution of two vectors. `mode` is "full", "same" or "valid", as in NumPy.
    fn convolve(a: Arr, v: Arr, /, mode: &str = "full", *) => ops::convolve(&a, &v, match mode {
        "full" => ConvolveMode::Full,
        "same" => ConvolveMode::Same,
        "valid" => ConvolveMode::Valid,
        _ => raise!(PyValueError, "[convolve] The mode is full, same or valid, not {mode:?}."),
    });
}
