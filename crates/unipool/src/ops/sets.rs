//! Finding and counting values. Where the result's shape depends on them, the input is evaluated.

use unipool_ir::{AxisSet, Dtype, ReduceOp, Result, Tuple, ensure};

use super::{
    ScanOrder, argsort, astype, concatenate, count_nonzero, cumsum, equal, flatten, floor_divide, full,
    greater_equal, index_dtype, iota, less, linspace, max, minimum, minmax, narrow, not_equal, ones,
    remainder, reshape_to, scatter, searchsorted, select, subtract, take, zeros,
};
use crate::{Array, Number};

/// `length` zeros with `updates` put at `places`. One further place takes what is to be dropped.
fn collect(length: usize, places: &Array, updates: &Array, combine: Option<ReduceOp>) -> Result<Array> {
    let slots = zeros(&[length.saturating_add(1)], updates.dtype())?;
    narrow(&scatter(&slots, AxisSet::all(1), std::slice::from_ref(places), updates, combine)?, 0, 0, length)
}

/// For each axis, the indices of the nonzero elements, in row-major order. This evaluates `a`.
pub fn nonzero(a: &Array) -> Result<Vec<Array>> {
    ensure!(a.ndim() > 0, "[nonzero] The array must have at least one axis.");
    let (mask, dtype) = (flatten(&astype(a, Dtype::Bool)?, 0, -1)?, index_dtype(a.size()));
    let total = count_nonzero(&mask, .., false)?.item::<u64>()? as usize;
    let ranks = cumsum(&astype(&mask, dtype)?, None, ScanOrder { inclusive: false, ..ScanOrder::default() })?;
    let mut positions = collect(total, &select(mask, ranks, total)?, &iota(a.size(), 0, dtype)?, None)?;
    let mut indices = Vec::new();
    for &length in a.shape()[1..].iter().rev() {
        indices.push(remainder(&positions, length)?);
        positions = floor_divide(positions, length)?;
    }
    indices.push(positions);
    indices.reverse();
    Ok(indices)
}

/// What [`unique`] finds. Whatever goes unused is never computed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Unique {
    /// The distinct values, ascending. Each NaN counts as distinct.
    pub values: Array,
    /// Where each first occurs in the flattened input.
    pub index: Array,
    /// For each element of the input, the place of its value.
    pub inverse: Array,
    /// How often each occurs.
    pub counts: Array,
}

/// The distinct values of `a`.
///
/// Without a `size` this evaluates `a` to count them. With one, the result is cut to that length or
/// padded with `fill`, by default the least value.
pub fn unique(a: &Array, size: Option<usize>, fill: Option<&Array>) -> Result<Unique> {
    ensure!(fill.is_none_or(|fill| fill.size() == 1), "[unique] The fill value must be one element.");
    let fill = fill.map(|fill| astype(reshape_to(fill, &[])?, a.dtype())).transpose()?;
    let (flat, length) = (flatten(a, 0, -1)?, a.size());
    if length == 0 {
        let size = size.unwrap_or(0);
        ensure!(size == 0 || fill.is_some(), "[unique] An empty array needs a fill value to pad with.");
        let values = fill.map_or(Ok(flat), |fill| full(&[size], fill, a.dtype()))?;
        let (index, counts) = (zeros(&[size], Dtype::U32)?, zeros(&[size], Dtype::I32)?);
        return Ok(Unique { values, index, inverse: zeros(a.shape(), Dtype::U32)?, counts });
    }
    let order = argsort(&flat, None)?;
    let sorted = take(&flat, &order, None)?;
    let changes = not_equal(narrow(&sorted, 0, 1, length - 1)?, narrow(&sorted, 0, 0, length - 1)?)?;
    let starts = concatenate(&[ones(&[1], Dtype::Bool)?, changes], 0)?;
    let ranks = subtract(cumsum(&astype(&starts, Dtype::U32)?, None, ScanOrder::default())?, 1)?;
    let size = match size {
        Some(size) => size,
        None => count_nonzero(&starts, .., false)?.item::<u64>()? as usize,
    };
    let places = minimum(&ranks, size)?;
    let counts = collect(size, &places, &ones(&[], Dtype::I32)?, Some(ReduceOp::Sum))?;
    let firsts = collect(size, &select(starts, &places, size)?, &iota(length, 0, Dtype::U32)?, None)?;
    let values = take(&sorted, &firsts, None)?;
    let inverse = collect(length, &order, &minimum(ranks, size.saturating_sub(1))?, None)?;
    Ok(Unique {
        values: fill.map_or_else(|| Ok(values.clone()), |fill| select(&counts, &values, fill))?,
        index: take(&order, &firsts, None)?,
        inverse: reshape_to(&inverse, a.shape())?,
        counts,
    })
}

fn tally(op: &str, a: &Array, places: &Array, weights: Option<&Array>, bins: usize) -> Result<Array> {
    let weights = match weights {
        Some(weights) => {
            ensure!(weights.shape() == a.shape(), "[{op}] The weights must have shape {}.", Tuple(a.shape()));
            flatten(&super::reduce::summable(weights)?, 0, -1)?
        }
        None => ones(&[], index_dtype(a.size()))?,
    };
    collect(bins, places, &weights, Some(ReduceOp::Sum))
}

/// How often each of the integers from zero up occurs in a vector, or the sum of their `weights`.
/// This evaluates `a`, to find the greatest.
pub fn bincount(a: &Array, weights: Option<&Array>, min_length: usize) -> Result<Array> {
    ensure!(a.ndim() == 1 && !a.dtype().is_inexact(), "[bincount] It needs a vector of integers, not {a:?}.");
    let mut bins = min_length;
    if a.size() > 0 {
        let (least, greatest) = minmax(a, .., false)?;
        crate::eval([&least, &greatest])?;
        ensure!(least.item::<f64>()? >= 0.0, "[bincount] Negative values cannot be counted.");
        bins = bins.max((greatest.item::<u64>()? as usize).saturating_add(1));
    }
    tally("bincount", a, &super::reduce::summable(a)?, weights, bins)
}

/// The `bins + 1` evenly spaced edges of a histogram over `range`. Without one this evaluates `a`, and
/// takes its extremes.
pub fn histogram_edges(a: &Array, bins: usize, range: Option<(f64, f64)>) -> Result<Array> {
    ensure!(bins > 0, "[histogram] At least one bin is needed.");
    let (low, high) = match range {
        Some(range) => range,
        None if a.size() == 0 => (0.0, 1.0),
        None => (super::min(a, .., false)?.item()?, max(a, .., false)?.item()?),
    };
    ensure!(
        low.is_finite() && high.is_finite() && low <= high,
        "[histogram] {low} to {high} is no finite range."
    );
    let margin = if low == high { 0.5 } else { 0.0 };
    linspace(low - margin, high + margin, bins.saturating_add(1), true, a.dtype().inexact().widened())
}

/// How many elements, or how much weight, falls between each pair of ascending `edges`. A bin includes
/// its lower edge, and the last one its upper edge too.
pub fn histogram(a: &Array, edges: &Array, weights: Option<&Array>) -> Result<Array> {
    ensure!(
        edges.ndim() == 1 && edges.size() >= 2,
        "[histogram] The edges must be a vector of at least two."
    );
    ensure!(a.dtype() != Dtype::C64, "[histogram] Complex numbers are not supported.");
    let (flat, bins) = (flatten(a, 0, -1)?, edges.size() - 1);
    let above = searchsorted(edges, &flat, true)?;
    let places = select(equal(&flat, narrow(edges, 0, bins, 1)?)?, bins - 1, subtract(&above, 1)?)?;
    let inside = super::logical_and(greater_equal(&above, 1)?, less(&places, bins)?)?;
    tally("histogram", a, &select(inside, places, Number::from(bins))?, weights, bins)
}
