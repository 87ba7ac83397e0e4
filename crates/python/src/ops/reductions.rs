//! Reductions, scans, sorting and counting. Without an `axis` they take all elements.

use pyo3::prelude::*;
use unipool::ops::{self, ScanOrder};
use unipool::{Array, Dtype};

use crate::arguments::{Arr, Count, Ints, Type, Value};
use crate::array::convert;
use crate::declare::operations;
use crate::error::{Outcome, raise};
use crate::interpreter::waiting;
use crate::results::{OneOrTuple, Tuple};

fn cast(a: &Array, dtype: Option<Type>) -> unipool::Result<Array> {
    ops::astype(a, dtype.map_or(a.dtype(), |dtype| dtype.0))
}

fn counted(
    a: &Array,
    bins: &Bound<'_, PyAny>,
    range: Option<(f64, f64)>,
    density: bool,
    weights: Option<&Array>,
) -> Outcome<(Array, Array)> {
    let edges = match bins.len() {
        Ok(_) => convert(bins, None, None)?,
        Err(_) => {
            let Count(count) = bins.extract()?;
            waiting(bins.py(), || ops::histogram_edges(a, count, range))?
        }
    };
    let mut counts = ops::histogram(a, &edges, weights)?;
    if density {
        let widths = ops::diff(&ops::astype(&edges, edges.dtype().promote(Dtype::F32))?, 1, 0)?;
        counts = ops::divide(ops::divide(&counts, ops::sum(&counts, .., false)?)?, widths)?;
    }
    Ok((counts, edges))
}

operations! {
    /// The sum. Small integers and bool are added in 32 bits, and 16-bit floats in float32.
    fn sum(a: Arr, /, axis: Option<Ints> = None, keepdims: bool = false, *) => ops::sum(&a, axis, keepdims);
    /// The product.
    fn prod(a: Arr, /, axis: Option<Ints> = None, keepdims: bool = false, *) => ops::prod(&a, axis, keepdims);
    /// The mean.
    fn mean(a: Arr, /, axis: Option<Ints> = None, keepdims: bool = false, *) => ops::mean(&a, axis, keepdims);
    /// The greatest element, or NaN if there is one.
    fn max(a: Arr, /, axis: Option<Ints> = None, keepdims: bool = false, *) => ops::max(&a, axis, keepdims);
    /// The least element, or NaN if there is one.
    fn min(a: Arr, /, axis: Option<Ints> = None, keepdims: bool = false, *) => ops::min(&a, axis, keepdims);
    /// Whether every element is nonzero.
    fn all(a: Arr, /, axis: Option<Ints> = None, keepdims: bool = false, *) => ops::all(&a, axis, keepdims);
    /// Whether any element is nonzero.
    fn any(a: Arr, /, axis: Option<Ints> = None, keepdims: bool = false, *) => ops::any(&a, axis, keepdims);
    /// `log(sum(exp(a)))`, without overflow.
    fn logsumexp(a: Arr, /, axis: Option<Ints> = None, keepdims: bool = false, *) => ops::logsumexp(&a, axis, keepdims);
    /// The middle element, or the mean of the two middle ones.
    fn median(a: Arr, /, axis: Option<Ints> = None, keepdims: bool = false, *) => ops::median(&a, axis, keepdims);
    /// The sum of squared deviations over the count less `ddof`, which is also called `correction`.
    fn var(a: Arr, /, axis: Option<Ints> = None, keepdims: bool = false, ddof: f64 = 0.0, *, correction: Option<f64> = None)
        => ops::var(&a, axis, keepdims, correction.unwrap_or(ddof));
    /// The square root of `var`.
    fn std(a: Arr, /, axis: Option<Ints> = None, keepdims: bool = false, ddof: f64 = 0.0, *, correction: Option<f64> = None)
        => ops::std(&a, axis, keepdims, correction.unwrap_or(ddof));
    /// The index of the first greatest element, or of the first NaN.
    fn argmax(a: Arr, /, axis: Option<isize> = None, keepdims: bool = false, *) => ops::argmax(&a, axis, keepdims);
    /// The index of the first least element, or of the first NaN.
    fn argmin(a: Arr, /, axis: Option<isize> = None, keepdims: bool = false, *) => ops::argmin(&a, axis, keepdims);
    /// `min` and `max`.
    fn minmax(a: Arr, /, axis: Option<Ints> = None, keepdims: bool = false, *) -> (Array, Array)
        => ops::minmax(&a, axis, keepdims);
    /// How many elements are nonzero.
    fn count_nonzero(a: Arr, /, axis: Option<Ints> = None, *, keepdims: bool = false)
        => ops::count_nonzero(&a, axis, keepdims);
    /// `exp(a)`, scaled to sum to one. It is computed in at least float32, whatever `precise` says.
    fn softmax(a: Arr, /, axis: Option<Ints> = None, *, precise: bool = false) => {
        _ = precise;
        ops::softmax(&a, axis)
    };
    /// The sum of a `diagonal`.
    fn trace(a: Arr, /, offset: isize = 0, axis1: isize = 0, axis2: isize = 1, dtype: Option<Type> = None, *)
        => ops::trace(&cast(&a, dtype)?, offset, axis1, axis2);

    /// The running sum. Unless `inclusive`, an element does not count toward its own result.
    fn cumsum(a: Arr, /, axis: Option<isize> = None, *, reverse: bool = false, inclusive: bool = true, dtype: Option<Type> = None)
        => ops::cumsum(&cast(&a, dtype)?, axis, ScanOrder { reverse, inclusive });
    /// The running product. Unless `inclusive`, an element does not count toward its own result.
    fn cumprod(a: Arr, /, axis: Option<isize> = None, *, reverse: bool = false, inclusive: bool = true, dtype: Option<Type> = None)
        => ops::cumprod(&cast(&a, dtype)?, axis, ScanOrder { reverse, inclusive });
    /// The running maximum; see `cumsum`.
    fn cummax(a: Arr, /, axis: Option<isize> = None, *, reverse: bool = false, inclusive: bool = true)
        => ops::cummax(&a, axis, ScanOrder { reverse, inclusive });
    /// The running minimum; see `cumsum`.
    fn cummin(a: Arr, /, axis: Option<isize> = None, *, reverse: bool = false, inclusive: bool = true)
        => ops::cummin(&a, axis, ScanOrder { reverse, inclusive });
    /// The running `logsumexp`; see `cumsum`.
    fn logcumsumexp(a: Arr, /, axis: Option<isize> = None, *, reverse: bool = false, inclusive: bool = true)
        => ops::logcumsumexp(&a, axis, ScanOrder { reverse, inclusive });
    /// The differences between neighbours along `axis`, taken `n` times.
    fn diff(a: Arr, /, n: Count = (Count(1), "1"), axis: isize = -1, *) => ops::diff(&a, n.0, axis);

    /// The elements in ascending order, with NaN last.
    fn sort(a: Arr, /, axis: Option<isize> = Some(-1), *) => ops::sort(&a, axis);
    /// The uint32 indices that sort `axis`. Equal elements keep their order.
    fn argsort(a: Arr, /, axis: Option<isize> = Some(-1), *) => ops::argsort(&a, axis);
    /// The elements with the `kth` in its sorted place, none greater before it and none less after it.
    fn partition(a: Arr, /, kth: isize, axis: Option<isize> = Some(-1), *) => ops::partition(&a, kth, axis);
    /// The uint32 indices that `partition` the axis.
    fn argpartition(a: Arr, /, kth: isize, axis: Option<isize> = Some(-1), *) => ops::argpartition(&a, kth, axis);
    /// The `k` greatest elements, in any order.
    fn topk(a: Arr, /, k: Count, axis: Option<isize> = Some(-1), *) => ops::topk(&a, k.0, axis);
    /// Where to insert each of `values` in an ascending vector: on the "left" of its equals, or the "right".
    fn searchsorted(sorted_sequence: Arr, values: Value, /, side: &str = "left", *) => match side {
        "left" | "right" => {
            let is_double = sorted_sequence.dtype() == unipool::Dtype::F64;
            let values = if is_double { values.beside(&Value::Array(Array::clone(&sorted_sequence))) } else { values.array() };
            ops::searchsorted(&sorted_sequence, &values?, side == "right")
        }
        _ => raise!(PyValueError, "[searchsorted] The side must be 'left' or 'right', not {side:?}."),
    };

    /// The distinct values, ascending; on request also their first indices, the inverse, and their counts.
    ///
    /// Without a `size` this evaluates `a`. With one, the result is cut or padded with `fill_value`.
    fn unique(
        py, a: Arr, /, size: Option<Count> = None, return_index: bool = false, return_inverse: bool = false,
        return_counts: bool = false, fill_value: Option<Value> = None, *
    ) -> OneOrTuple => {
        let fill = fill_value.map(|fill| ops::astype(fill, a.dtype())).transpose()?;
        waiting(py, || ops::unique(&a, size.map(|size| size.0), fill.as_ref())).map(|found| {
            let extras = [(return_index, found.index), (return_inverse, found.inverse), (return_counts, found.counts)];
            let wanted = extras.into_iter().filter_map(|(wanted, extra)| wanted.then_some(extra));
            OneOrTuple([found.values].into_iter().chain(wanted).collect())
        })
    };
    /// For each axis, the indices of the nonzero elements. This evaluates `a`.
    fn nonzero(py, a: Arr, /, *) -> Tuple => waiting(py, || ops::nonzero(&a)).map(Tuple);
    /// How often each integer from zero up occurs in a vector, or the sum of its `weights`. This evaluates `x`.
    fn bincount(py, x: Arr, /, weights: Option<Arr> = None, minlength: Count = (Count(0), "0"), *)
        => waiting(py, || ops::bincount(&x, weights.as_deref(), minlength.0));
    /// The count or weight in each bin, and the bins' edges, as in NumPy.
    ///
    /// `bins` is a number of bins, by default 10, or their edges. A number with no `range` evaluates `a`.
    fn histogram(
        py, a: Arr, /, bins: Option<Bound<'_, PyAny>> = None, range: Option<(f64, f64)> = None,
        density: bool = false, weights: Option<Arr> = None, *
    ) -> (Array, Array) => {
        let ten = 10u8.into_pyobject(py)?.into_any();
        counted(&a, bins.as_ref().unwrap_or(&ten), range, density, weights.as_deref())
    };
}
