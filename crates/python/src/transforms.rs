//! Gradients, `vmap`, checkpoints and custom rules, for Python callables.
//! `unipool.core._transforms` gives them their public form.

use std::cell::RefCell;
use std::collections::HashSet;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple, PyWeakrefReference};
use unipool::Array;
use unipool::bridge::{Kept, keep_while_traced};
use unipool::transforms::{self, CustomRules};

use crate::arguments::{Arr, Arrays, Many, as_array};
use crate::callback::call;
use crate::error::{Failure, Outcome, guard, raise, type_name};
use crate::results::{Out, Returned};
use crate::tree::{self, Structure, Writes};

type Object<'py> = Bound<'py, PyAny>;
type List = Out<Vec<Array>>;

/// Runs Python code on behalf of the library.
fn callback<T>(work: impl FnOnce() -> Outcome<T>) -> unipool::Result<T> {
    Ok(work()?)
}

fn list(arrays: &[Array]) -> List {
    Out(arrays.to_vec())
}

/// Calls a function of some arrays that returns one or several.
fn call_flat(function: &Object<'_>, arrays: &[Array]) -> unipool::Result<Vec<Array>> {
    callback(|| {
        Arrays::one_or_many(&call(
            function,
            PyTuple::new(function.py(), arrays.iter().cloned().map(Out))?,
            None,
        )?)
    })
}

/// The stand-ins that gradients under way have put in their callers' trees, with the thread of each gradient.
static LOANS: Mutex<Vec<(ThreadId, HashSet<usize>)>> = Mutex::new(Vec::new());

/// One entry of [`LOANS`].
struct Loan;

impl Loan {
    fn of(stand_ins: &[Array]) -> Self {
        LOANS.lock().push((thread::current().id(), stand_ins.iter().map(Array::id).collect()));
        Self
    }

    fn is_another_threads(arrays: &[Array]) -> bool {
        let (own, loans) = (thread::current().id(), LOANS.lock());
        loans
            .iter()
            .any(|(thread, ids)| *thread != own && arrays.iter().any(|array| ids.contains(&array.id())))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let (own, mut loans) = (thread::current().id(), LOANS.lock());
        if let Some(last) = loans.iter().rposition(|(thread, _)| *thread == own) {
            loans.remove(last);
        }
    }
}

/// What `function()` returns, and the gradients of its loss by the trees in `inputs`, which it reads.
///
/// If another thread is taking a gradient by the same trees, `unshare()` first replaces them with copies.
#[pyfunction]
fn _value_and_grad<'py>(
    function: &Object<'py>,
    inputs: &Bound<'py, PyList>,
    unshare: &Object<'py>,
) -> Outcome<(Object<'py>, Object<'py>)> {
    let py = function.py();
    let (mut primals, mut structure) = Structure::of(inputs)?;
    if Loan::is_another_threads(&primals) {
        call(unshare, (), None)?;
        (primals, structure) = Structure::of(inputs)?;
    }
    if let Some(constant) = structure.constants().next() {
        raise!(
            PyValueError,
            "[grad] Gradients are taken by arrays, not by a {}.",
            type_name(constant.bind(py))
        );
    }
    let value = RefCell::new(py.None().into_bound(py));
    let loss = |marked: &Vec<Array>| {
        callback(|| {
            let _loan = Loan::of(marked);
            let result =
                tree::with_stand_ins(inputs, marked, Writes::Kept, || Ok(call(function, (), None)?))?;
            let first = result.cast::<PyTuple>().ok().and_then(|tuple| tuple.get_item(0).ok());
            let Some(loss) = as_array(first.as_ref().unwrap_or(&result)) else {
                let given = type_name(&result);
                raise!(
                    PyValueError,
                    "[grad] The function must return an array, or a tuple that starts with one, not this {given}."
                );
            };
            value.replace(result);
            Ok(loss)
        })
    };
    let (_, gradients) = guard(|| Ok(transforms::value_and_grad(loss)(&primals)?))?;
    Ok((value.into_inner(), structure.with(py, &gradients.unaliased())?))
}

/// The outputs of `fun(*primals)`, and the products of `cotangents`, one an output, with its Jacobian.
#[pyfunction]
fn vjp(fun: &Object<'_>, primals: Arrays, cotangents: Arrays) -> Outcome<(List, List)> {
    let (outputs, products) =
        guard(|| Ok(transforms::vjp(|x: &Vec<Array>| call_flat(fun, x), &primals.0, &cotangents.0)?))?;
    Ok((Out(outputs), Out(products.unaliased())))
}

/// The outputs of `fun(*primals)`, and the products of its Jacobian with `tangents`, one a primal.
#[pyfunction]
fn jvp(fun: &Object<'_>, primals: Arrays, tangents: Arrays) -> Outcome<(List, List)> {
    let (outputs, products) =
        guard(|| Ok(transforms::jvp(|x: &Vec<Array>| call_flat(fun, x), &primals.0, &tangents.0)?))?;
    Ok((Out(outputs), Out(products.unaliased())))
}

/// Maps `function`, which takes a list of arrays and returns one with the axis of the batch in each.
#[pyfunction]
fn _vmap(function: &Object<'_>, arrays: Arrays, in_axes: Many<Option<isize>>) -> Outcome<List> {
    let out_axes = RefCell::new(Vec::new());
    let one = |members: &Vec<Array>| {
        callback(|| {
            let (outputs, axes): (Arrays, Vec<Option<isize>>) =
                call(function, (list(members),), None)?.extract()?;
            out_axes.replace(axes);
            Ok(outputs.0)
        })
    };
    let out_axis = |output: usize| out_axes.borrow()[output];
    guard(|| Ok(Out(transforms::vmap_axes(one, &arrays.0, &in_axes.0, out_axis)?.unaliased())))
}

/// `function(*arrays)`, whose intermediates are computed again for a gradient.
#[pyfunction]
fn _checkpoint(function: &Object<'_>, arrays: Arrays) -> Outcome<List> {
    guard(|| Ok(Out(transforms::checkpoint(|x: &Vec<Array>| call_flat(function, x))(&arrays.0)?)))
}

fn call_rule<T>(
    rule: &Py<PyWeakrefReference>,
    arguments: impl for<'py> IntoPyObject<'py, Output = Bound<'py, PyTuple>, Error = PyErr>,
) -> unipool::Result<T>
where
    T: for<'py> FromPyObjectOwned<'py>,
{
    Python::attach(|py| {
        callback(|| {
            let Some(rule) = rule.bind(py).upgrade() else {
                raise!(PyRuntimeError, "[custom_function] A rule is needed after its transform has ended.");
            };
            call(&rule, arguments, None)?.extract::<T>().map_err(|e| Failure::Python(e.into()))
        })
    })
}

/// The `outputs`, marked as following from `primals` by rules on lists of arrays.
#[pyfunction]
fn _with_rules(
    py: Python<'_>,
    primals: Arrays,
    outputs: Arrays,
    vjp: Option<Py<PyAny>>,
    jvp: Option<Py<PyAny>>,
    vmap: Option<Py<PyAny>>,
) -> Outcome<List> {
    let given = [vjp, jvp, vmap];
    let [vjp, jvp, vmap] = given.each_ref().map(|rule| {
        rule.as_ref().map(|rule| PyWeakrefReference::new(rule.bind(py)).map(Bound::unbind)).transpose()
    });
    let mut rules = CustomRules::default();
    if let Some(rule) = vjp? {
        rules = rules.vjp(move |primals, cotangents, outputs| {
            Ok(call_rule::<Arrays>(&rule, (list(primals), list(cotangents), list(outputs)))?.0)
        });
    }
    if let Some(rule) = jvp? {
        rules = rules.jvp(move |primals, tangents| {
            let tangents: Vec<Option<Out>> =
                tangents.iter().map(|tangent| tangent.clone().map(Out)).collect();
            Ok(call_rule::<Arrays>(&rule, (list(primals), tangents))?.0)
        });
    }
    if let Some(rule) = vmap? {
        rules = rules.vmap(move |inputs| {
            let (arrays, axes): (Vec<Array>, Vec<Option<isize>>) = inputs.iter().cloned().unzip();
            let Many::<(Arr, Option<isize>)>(outputs) = call_rule(&rule, (Out(arrays), axes))?;
            Ok(outputs.into_iter().map(|(array, axis)| (array.0, axis)).collect())
        });
    }
    let marked =
        guard(|| Ok(transforms::custom_function(|_: &Vec<Array>| Ok(outputs.to_vec()), rules)(&primals.0)?))?;
    keep_while_traced(&marked, given.into_iter().flatten().map(|rule| Arc::new(rule) as Kept));
    Ok(Out(marked))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add!(module, functions: vjp, jvp);
    crate::add!(module, functions: tree::_flatten, _value_and_grad, _vmap, _checkpoint, _with_rules);
    Ok(())
}
