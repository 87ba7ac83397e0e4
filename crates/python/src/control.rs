//! Loops and branches over lists of arrays. `unipool.core._control` gives them trees.

use pyo3::prelude::*;
use unipool::Array;
use unipool::transforms::{self, ScanOptions};

use crate::arguments::{Arr, Arrays, Count};
use crate::callback::call;
use crate::error::{Outcome, guard};
use crate::results::{Out, Returned};

type Object<'py> = Bound<'py, PyAny>;
type List = Out<Vec<Array>>;

/// Calls a function of a list of arrays that returns another.
fn call_listed(function: &Object<'_>, arrays: Vec<Array>) -> unipool::Result<Vec<Array>> {
    let work = || -> Outcome<Arrays> { call(function, (Out(arrays),), None)?.extract() };
    Ok(work()?.0)
}

/// The last carry and the stacked results. `step` takes the carry and the entries, and gives the carry and results.
#[pyfunction]
fn _scan(
    step: &Object<'_>,
    init: Arrays,
    xs: Arrays,
    length: Option<Count>,
    reverse: bool,
) -> Outcome<(List, List)> {
    let function = |carry: &Vec<Array>, entries: &Vec<Array>| {
        let mut next = call_listed(step, [&carry[..], entries].concat())?;
        let results = next.split_off(carry.len().min(next.len()));
        Ok((next, results))
    };
    let options = ScanOptions { length: length.map(|length| length.0), reverse };
    guard(|| {
        let (carry, stacks) = transforms::scan(function, &init.0, &xs.0, options)?;
        Ok((Out(carry.unaliased()), Out(stacks.unaliased())))
    })
}

/// The last carry. `test` gives a list of one array.
#[pyfunction]
fn _while_loop(test: &Object<'_>, step: &Object<'_>, init: Arrays) -> Outcome<List> {
    let condition = |carry: &Vec<Array>| {
        let truth = call_listed(test, carry.clone())?.pop();
        truth.ok_or_else(|| unipool::bridge::error!(Value, "[while_loop] The condition gave no array."))
    };
    guard(|| {
        Ok(Out(
            transforms::while_loop(condition, |carry| call_listed(step, carry.clone()), &init.0)?.unaliased()
        ))
    })
}

/// The results of the branch that `predicate` chooses. Each takes an empty list.
#[pyfunction]
fn _cond(predicate: Arr, if_true: &Object<'_>, if_false: &Object<'_>) -> Outcome<List> {
    let [first, second] = [if_true, if_false].map(|branch| move |(): &()| call_listed(branch, Vec::new()));
    guard(|| Ok(Out(transforms::cond(&predicate, first, second, &())?.unaliased())))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add!(module, functions: _scan, _while_loop, _cond);
    Ok(())
}
