//! Trees of Python objects: lists, tuples and dicts around leaves.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use unipool::Array;

use crate::arguments::as_array;
use crate::error::raise;

/// Deeper than any real tree, and shallow enough for a small thread's stack.
const MAX_DEPTH: usize = 200;

/// The depth inside a container at `depth`.
pub fn deeper(depth: usize) -> PyResult<usize> {
    if depth >= MAX_DEPTH {
        raise!(PyRecursionError, "a tree is nested more than {MAX_DEPTH} deep, or has a cycle");
    }
    Ok(depth + 1)
}

/// The arrays among the leaves, in order.
pub fn arrays_in(tree: &Bound<'_, PyAny>) -> PyResult<Vec<Array>> {
    fn collect(node: &Bound<'_, PyAny>, depth: usize, arrays: &mut Vec<Array>) -> PyResult<()> {
        if let Some(array) = as_array(node) {
            arrays.push(array);
        } else if let Ok(tuple) = node.cast::<PyTuple>() {
            tuple.iter().try_for_each(|child| collect(&child, deeper(depth)?, arrays))?;
        } else if let Ok(list) = node.cast::<PyList>() {
            list.iter().try_for_each(|child| collect(&child, deeper(depth)?, arrays))?;
        } else if let Ok(dict) = node.cast::<PyDict>() {
            dict.iter().try_for_each(|(_, child)| collect(&child, deeper(depth)?, arrays))?;
        }
        Ok(())
    }
    let mut arrays = Vec::new();
    collect(tree, 0, &mut arrays)?;
    Ok(arrays)
}
