//! The operations of `unipool.core`, by family.

mod conv;
mod creation;
mod elementwise;
mod products;
mod quantized;
mod rearrange;
mod reductions;
mod views;

use pyo3::prelude::*;

/// Other names for functions, most of them the array API's.
const ALIASES: &[(&str, &str)] = &[
    ("acos", "arccos"),
    ("acosh", "arccosh"),
    ("asin", "arcsin"),
    ("asinh", "arcsinh"),
    ("atan", "arctan"),
    ("atan2", "arctan2"),
    ("atanh", "arctanh"),
    ("bitwise_left_shift", "left_shift"),
    ("bitwise_right_shift", "right_shift"),
    ("concat", "concatenate"),
    ("conj", "conjugate"),
    ("cumulative_prod", "cumprod"),
    ("cumulative_sum", "cumsum"),
    ("empty", "zeros"),
    ("empty_like", "zeros_like"),
    ("new_thread_unsafe_stream", "new_stream"),
    ("permute_dims", "transpose"),
    ("pow", "power"),
];

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    conv::register(module)?;
    creation::register(module)?;
    elementwise::register(module)?;
    products::register_all(module)?;
    quantized::register(module)?;
    rearrange::register_all(module)?;
    reductions::register(module)?;
    views::register(module)?;
    ALIASES.iter().try_for_each(|(alias, name)| module.add(alias, module.getattr(name)?))
}
