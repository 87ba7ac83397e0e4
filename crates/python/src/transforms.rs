//! The function transforms, for Python callables. `unipool.core._transforms` gives them their public form.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyTuple};
use unipool::Array;
use unipool::bridge::TraceCache;
use unipool::transforms::{self, CustomRules};

use crate::arguments::{Arr, Arrays, Many, Out, as_array};
use crate::error::{Failure, Outcome, guard, raise, type_name};
use crate::tree::{self, Structure};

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
        Arrays::one_or_many(&function.call1(PyTuple::new(function.py(), arrays.iter().cloned().map(Out))?)?)
    })
}

/// Calls `function` while `stand_ins` have the places of the arrays in `tree`.
fn with_stand_ins<T>(
    tree: &Object<'_>,
    stand_ins: &[Array],
    undo_writes: bool,
    function: impl FnOnce() -> Outcome<T>,
) -> Outcome<T> {
    let mut originals = Vec::with_capacity(stand_ins.len());
    tree::replace(tree, &mut |object, _| {
        originals.push(object.clone());
        Ok(None)
    })?;
    tree::fill(tree, stand_ins)?;
    let outcome = function();
    if undo_writes && tree::arrays_in(tree)?.len() == originals.len() {
        let mut originals = originals.into_iter();
        tree::replace(tree, &mut |_, _| Ok(originals.next()))?;
    } else {
        let originals: HashMap<usize, _> = stand_ins.iter().map(Array::id).zip(originals).collect();
        tree::replace(tree, &mut |_, array| Ok(originals.get(&array.id()).cloned()))?;
    }
    outcome
}

/// What `function()` returns, and the gradients of its loss by the trees in `inputs`, which it reads.
#[pyfunction]
fn _value_and_grad<'py>(
    function: &Object<'py>,
    inputs: &Bound<'py, PyList>,
) -> Outcome<(Object<'py>, Object<'py>)> {
    let py = function.py();
    let (primals, structure) = Structure::of(inputs)?;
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
            let result = with_stand_ins(inputs, marked, false, || Ok(function.call0()?))?;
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
    Ok((value.into_inner(), structure.with(py, &gradients)?))
}

/// The outputs of `fun(*primals)`, and the products of `cotangents`, one an output, with its Jacobian.
#[pyfunction]
fn vjp(fun: &Object<'_>, primals: Arrays, cotangents: Arrays) -> Outcome<(List, List)> {
    let (outputs, products) =
        guard(|| Ok(transforms::vjp(|x: &Vec<Array>| call_flat(fun, x), &primals.0, &cotangents.0)?))?;
    Ok((Out(outputs), Out(products)))
}

/// The outputs of `fun(*primals)`, and the products of its Jacobian with `tangents`, one a primal.
#[pyfunction]
fn jvp(fun: &Object<'_>, primals: Arrays, tangents: Arrays) -> Outcome<(List, List)> {
    let (outputs, products) =
        guard(|| Ok(transforms::jvp(|x: &Vec<Array>| call_flat(fun, x), &primals.0, &tangents.0)?))?;
    Ok((Out(outputs), Out(products)))
}

/// Maps `function`, which takes a list of arrays and returns one with the axis of the batch in each.
#[pyfunction]
fn _vmap(function: &Object<'_>, arrays: Arrays, in_axes: Many<Option<isize>>) -> Outcome<List> {
    let out_axes = RefCell::new(Vec::new());
    let one = |members: &Vec<Array>| {
        callback(|| {
            let (outputs, axes): (Arrays, Vec<Option<isize>>) =
                function.call1((list(members),))?.extract()?;
            out_axes.replace(axes);
            Ok(outputs.0)
        })
    };
    guard(|| Ok(Out(transforms::vmap_axes(one, &arrays.0, &in_axes.0, |output| out_axes.borrow()[output])?)))
}

/// `function(*arrays)`, whose intermediates are computed again for a gradient.
#[pyfunction]
fn _checkpoint(function: &Object<'_>, arrays: Arrays) -> Outcome<List> {
    guard(|| Ok(Out(transforms::checkpoint(|x: &Vec<Array>| call_flat(function, x))(&arrays.0)?)))
}

fn call_rule<T>(rule: &Py<PyAny>, arguments: impl for<'py> PyCallArgs<'py>) -> unipool::Result<T>
where
    T: for<'py> FromPyObjectOwned<'py>,
{
    Python::attach(|py| {
        callback(|| rule.call1(py, arguments)?.extract::<T>(py).map_err(|e| Failure::Python(e.into())))
    })
}

/// The `outputs`, marked as following from `primals` by rules on lists of arrays.
#[pyfunction]
fn _with_rules(
    primals: Arrays,
    outputs: Arrays,
    vjp: Option<Py<PyAny>>,
    jvp: Option<Py<PyAny>>,
    vmap: Option<Py<PyAny>>,
) -> Outcome<List> {
    let mut rules = CustomRules::default();
    if let Some(rule) = vjp {
        rules = rules.vjp(move |primals, cotangents, outputs| {
            Ok(call_rule::<Arrays>(&rule, (list(primals), list(cotangents), list(outputs)))?.0)
        });
    }
    if let Some(rule) = jvp {
        rules = rules.jvp(move |primals, tangents| {
            let tangents: Vec<Option<Out>> =
                tangents.iter().map(|tangent| tangent.clone().map(Out)).collect();
            Ok(call_rule::<Arrays>(&rule, (list(primals), tangents))?.0)
        });
    }
    if let Some(rule) = vmap {
        rules = rules.vmap(move |inputs| {
            let (arrays, axes): (Vec<Array>, Vec<Option<isize>>) = inputs.iter().cloned().unzip();
            let Many::<(Arr, Option<isize>)>(outputs) = call_rule(&rule, (Out(arrays), axes))?;
            Ok(outputs.into_iter().map(|(array, axis)| (array.0, axis)).collect())
        });
    }
    guard(|| Ok(Out(transforms::custom_function(|_: &Vec<Array>| Ok(outputs.to_vec()), rules)(&primals.0)?)))
}

/// What a trace remembers apart from its graph.
struct Note {
    result: Structure,
    /// How many of the arrays are the result's; the rest are captured outputs.
    returned: usize,
    /// Keeps alive what the key names by its address.
    _arguments: Structure,
}

/// The traces of one compiled function.
#[pyclass(name = "_Traces", frozen)]
struct Traces(TraceCache<Vec<u8>, Arc<Note>>);

#[pymethods]
impl Traces {
    #[new]
    fn new(shapeless: bool) -> Self {
        Self(TraceCache::new(shapeless))
    }

    /// `fun(*args, **kwargs)`, which also reads the tree `inputs` and writes the tree `outputs`.
    fn call<'py>(
        &self,
        fun: &Object<'py>,
        inputs: &Object<'py>,
        outputs: &Object<'py>,
        args: Bound<'py, PyTuple>,
        kwargs: Bound<'py, PyDict>,
    ) -> Outcome<Object<'py>> {
        let py = fun.py();
        if !transforms::is_compile_enabled() {
            return Ok(fun.call(args, Some(&kwargs))?);
        }
        let (mut arrays, arguments) = Structure::of((args, kwargs).into_pyobject(py)?.as_any())?;
        if let Some(other) = arguments.constants().find(|constant| !tree::is_plain_value(constant.bind(py))) {
            let allowed = "trees of arrays, numbers, strings, dtypes and None";
            raise!(
                PyValueError,
                "[compile] Arguments must be {allowed}, not a {}.",
                type_name(other.bind(py))
            );
        }
        let (key, given) = (arguments.describe(py)?, arrays.len());
        arrays.extend(tree::arrays_in(inputs)?);
        let trace = |placeholders: &[Array]| {
            let (args, kwargs): (Bound<'_, PyTuple>, Bound<'_, PyDict>) =
                arguments.with(py, placeholders)?.extract()?;
            with_stand_ins(inputs, &placeholders[given..], true, || {
                let (mut results, result) = Structure::of(&fun.call(args, Some(&kwargs))?)?;
                let returned = results.len();
                results.extend(tree::arrays_in(outputs)?);
                Ok((results, Arc::new(Note { result, returned, _arguments: arguments })))
            })
        };
        let (results, note) =
            guard(|| Ok(self.0.call(key, &arrays, |placeholders| callback(|| trace(placeholders)))?))?;
        let (written, places) = (&results[note.returned..], tree::arrays_in(outputs)?.len());
        if written.len() != places {
            raise!(
                PyValueError,
                "[compile] `outputs` had {} arrays when traced, but now has {places}.",
                written.len()
            );
        }
        tree::fill(outputs, written)?;
        Ok(note.result.with(py, &results)?)
    }
}

/// Makes compiled functions run as they are written, as `MLX_DISABLE_COMPILE=1` does.
#[pyfunction]
fn disable_compile() {
    transforms::set_compile_enabled(false);
}

/// Undoes `disable_compile`.
#[pyfunction]
fn enable_compile() {
    transforms::set_compile_enabled(true);
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add!(module, functions: vjp, jvp, disable_compile, enable_compile);
    crate::add!(module, functions: tree::_flatten, _value_and_grad, _vmap, _checkpoint, _with_rules);
    crate::add!(module, classes: Traces);
    Ok(())
}
