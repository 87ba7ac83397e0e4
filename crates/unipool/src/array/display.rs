//! Prints arrays as MLX does.

use std::fmt;

use parking_lot::Mutex;
use unipool_ir::{Result, Scalar, ensure};

use crate::{Array, HostView, Number};

/// An axis longer than twice this shows only this many elements at each end.
const EDGE: usize = 3;
/// Only an array of nine axes or more can show so many.
const MOST_SHOWN: usize = 1 << 22;
const OPENING: &str = "array(";

static PRECISION: Mutex<Option<usize>> = Mutex::new(None);

/// The decimals that floats print with; `None` for six significant digits.
pub fn print_precision() -> Option<usize> {
    *PRECISION.lock()
}

/// Sets [`print_precision`].
pub fn set_print_precision(decimals: Option<usize>) {
    *PRECISION.lock() = decimals;
}

impl Array {
    /// Evaluates it, and gives the text that `Display` would, or the error that it failed with.
    pub fn try_to_string(&self) -> Result<String> {
        let shown = self.shape().iter().map(|length| length.clamp(&1, &(2 * EDGE))).product::<usize>();
        ensure!(
            shown <= MOST_SHOWN,
            "[print] {self:?} would show {shown} elements, and the limit is {MOST_SHOWN}."
        );
        let (view, mut text) = (self.read()?, OPENING.to_owned());
        write_block(&mut text, &view, self.shape(), 0, 0);
        Ok(format!("{text}, dtype={})", self.dtype()))
    }
}

/// Evaluates the array. One that failed prints as its error.
impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.try_to_string().unwrap_or_else(|error| format!("array(<failed: {error}>)")))
    }
}

/// Shows the dtype and shape, as in `float32[2, 3]`, and evaluates nothing.
impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.spec().fmt(f)
    }
}

/// Writes the part whose index along the first `axis` axes is the `block`-th in row-major order.
fn write_block(text: &mut String, view: &HostView, shape: &[usize], axis: usize, block: usize) {
    let Some(&length) = shape.get(axis) else { return *text += &element(view.get(block)) };
    let last_axis = axis + 1 == shape.len();
    let separator =
        if last_axis { ", ".to_owned() } else { format!(",\n{:1$}", "", OPENING.len() + axis + 1) };
    let hidden = EDGE..length.saturating_sub(EDGE).max(EDGE);
    text.push('[');
    for index in (0..hidden.start.min(length)).chain(hidden.end..length) {
        if index > 0 {
            *text += &separator;
        }
        if index == hidden.end && !hidden.is_empty() {
            *text += "...";
            *text += &separator;
        }
        write_block(text, view, shape, axis + 1, block * length + index);
    }
    text.push(']');
}

fn element(scalar: Scalar) -> String {
    match Number::from(scalar) {
        Number::Bool(value) => if value { "True" } else { "False" }.to_owned(),
        Number::Int(value) => value.to_string(),
        Number::Float(value) => float(value),
        Number::Complex(value) => {
            let sign = if value.im < 0.0 { '-' } else { '+' };
            format!("{}{sign}{}j", float(value.re.into()), float(value.im.abs().into()))
        }
    }
}

/// C's `%g`, or `%.Nf` once a precision is set.
fn float(value: f64) -> String {
    if !value.is_finite() {
        return value.to_string().to_lowercase();
    }
    if let Some(decimals) = print_precision() {
        return format!("{value:.*}", decimals.min(u16::MAX.into()));
    }
    let trim = |digits: &str| {
        if digits.contains('.') { digits.trim_end_matches('0').trim_end_matches('.') } else { digits }
            .to_owned()
    };
    let scientific = format!("{value:.5e}");
    let (mantissa, exponent) = scientific.split_once('e').unwrap_or_default();
    match exponent.parse::<i32>().unwrap_or_default() {
        exponent @ -4..6 => trim(&format!("{value:.*}", (5 - exponent) as usize)),
        exponent => format!("{}e{exponent:+03}", trim(mantissa)),
    }
}
