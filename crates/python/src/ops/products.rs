//! Matrix products and their kin.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use unipool::ops::{self, BlockMasks};
use unipool::{Array, bridge};

use crate::arguments::{Arr, Arrays, Count, Ints, Value, argument, items};
use crate::declare::operations;
use crate::error::{Outcome, guard, raise};

/// What `tensordot` sums over: the last and first so many axes, or those listed for each operand.
enum Contracted {
    Count(usize),
    Listed([Ints; 2]),
}

argument!(Contracted, |object| {
    if object.len().is_err() {
        return Ok(Self::Count(object.extract::<Count>()?.0));
    }
    match items::<_, Vec<Ints>>(object, |axes| axes.extract())?.try_into() {
        Ok(pair) => Ok(Self::Listed(pair)),
        Err(_) => raise!(PyValueError, "[tensordot] The axes must be a count or two lists, not {object}."),
    }
});

fn contract(a: &Array, b: &Array, axes: Contracted) -> unipool::Result<Array> {
    match axes {
        Contracted::Listed([of_a, of_b]) => ops::tensordot(a, b, &of_a, &of_b),
        Contracted::Count(count) => {
            bridge::ensure!(
                count <= a.ndim().min(b.ndim()),
                "[tensordot] An operand has fewer than {count} axes."
            );
            let count = count as isize;
            ops::tensordot(a, b, &Vec::from_iter(-count..0), &Vec::from_iter(0..count))
        }
    }
}

operations! {
    /// The matrix product over the last two axes; the others broadcast. A vector is a row or a column.
    fn matmul(a: Arr, b: Arr, /, *) => ops::matmul(&a, &b);
    /// `alpha * (a @ b) + beta * c`.
    fn addmm(c: Arr, a: Arr, b: Arr, /, alpha: f64 = 1.0, beta: f64 = 1.0, *) => ops::addmm(&c, &a, &b, alpha, beta);
    /// Sums products over the last `axes` axes of `a` and the first of `b`, or over two lists of axes.
    fn tensordot(a: Arr, b: Arr, /, axes: Contracted = (Contracted::Count(2), "2"), *) => contract(&a, &b, axes);
    /// Sums products over the last axis of both.
    fn inner(a: Arr, b: Arr, /, *) => ops::inner(&a, &b);
    /// The product of each element of `a` with each of `b`, as a matrix.
    fn outer(a: Arr, b: Arr, /, *) => ops::outer(&a, &b);
    /// The dot products of the vectors along `axis`, with `a` conjugated.
    fn vecdot(a: Arr, b: Arr, /, axis: isize = -1, *) => ops::vecdot(&a, &b, axis);
    /// The sum of products that `subscripts` describes in NumPy's notation, such as "bij,bjk->bik".
    fn einsum(subscripts: &str, *operands) => ops::einsum(subscripts, &operands.extract::<Arrays>()?);
    /// The Kronecker product.
    fn kron(a: Value, b: Value, *) => ops::kron(&a.array()?, &b.array()?);
    /// Products of the matrices that the indices pick from the flattened batches of `a` and `b`.
    ///
    /// `sorted_indices` is a hint, and changes no result.
    fn gather_mm(a: Arr, b: Arr, /, lhs_indices: Option<Arr> = None, rhs_indices: Option<Arr> = None, *, sorted_indices: bool = false) => {
        _ = sorted_indices;
        ops::gather_mm(&a, &b, lhs_indices.as_deref(), rhs_indices.as_deref())
    };
    /// For each `(start, end)` of `segments`, `a[:, start:end] @ b[start:end]`.
    fn segmented_mm(a: Arr, b: Arr, /, segments: Arr, *) => ops::segmented_mm(&a, &b, &segments);
    /// A matrix product whose operands and result are multiplied by masks with one value a block.
    fn block_masked_mm(
        a: Arr, b: Arr, /, block_size: Count = (Count(64), "64"),
        mask_out: Option<Arr> = None, mask_lhs: Option<Arr> = None, mask_rhs: Option<Arr> = None, *
    ) => {
        let [output, left, right] = [&mask_out, &mask_lhs, &mask_rhs].map(Option::as_deref);
        ops::block_masked_mm(&a, &b, block_size.0, BlockMasks { output, left, right })
    };
    /// The Walsh-Hadamard transform of the last axis, times `scale`: by default what makes it orthonormal.
    fn hadamard_transform(a: Arr, scale: Option<f64> = None, *) => ops::hadamard_transform(&a, scale);
}

/// The order in which `einsum` would contract its operands, and a summary of the cost.
#[pyfunction(signature = (subscripts, *operands))]
fn einsum_path<'py>(
    py: Python<'py>,
    subscripts: &str,
    operands: Arrays,
) -> Outcome<(Vec<Bound<'py, PyTuple>>, String)> {
    let path = guard(|| Ok(ops::einsum_path(subscripts, &operands)?))?;
    let summary =
        format!("{subscripts}: {} operations, instead of {}\n", path.operations, path.naive_operations);
    Ok((path.steps.into_iter().map(|step| PyTuple::new(py, step)).collect::<PyResult<_>>()?, summary))
}

pub fn register_all(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add!(module, functions: einsum_path);
    register(module)
}
