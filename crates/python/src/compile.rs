//! `compile`, for Python callables: what tells one trace from another, and the state that a function captures.

use std::collections::HashMap;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit};
use smallvec::SmallVec;
use unipool::bridge::{Kept, TraceCache, keep_while_traced, kept_by_trace};
use unipool::{Array, Error, transforms};

use crate::arguments::as_array;
use crate::callback::call;
use crate::error::{Outcome, guard, raise, type_name};
use crate::results::Out;
use crate::tree::{self, Claim, Place, Structure, Writes};

type Object<'py> = Bound<'py, PyAny>;

/// What tells one trace from another, apart from the shapes and dtypes of the arrays.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    /// There are only positional arrays, and no captured ones: most calls.
    Arrays,
    /// A description of the arguments, and where the captured inputs are.
    Trees(Vec<u8>, Vec<Place>),
}

/// What a trace remembers apart from its graph.
struct Note {
    result: Structure,
    /// Where the captured outputs go, whose arrays follow the result's.
    output_places: Vec<Place>,
    /// Keeps alive what the key names by its address.
    arguments: Option<Structure>,
    /// The custom rules in its graph, which refers to them weakly.
    rules: Vec<Py<PyAny>>,
}

/// `fun` with its traces. It also reads the tree `inputs` and writes the tree `outputs`.
#[pyclass(name = "_Compiled", frozen, subclass)]
struct Compiled {
    fun: Py<PyAny>,
    inputs: Py<PyAny>,
    outputs: Py<PyAny>,
    traces: TraceCache<Key, Arc<Note>>,
}

#[pymethods]
impl Compiled {
    #[new]
    fn new(fun: Py<PyAny>, inputs: Py<PyAny>, outputs: Py<PyAny>, shapeless: bool) -> Self {
        Self { fun, inputs, outputs, traces: TraceCache::new(shapeless) }
    }

    #[pyo3(signature = (*args, **kwargs))]
    fn __call__<'py>(
        &self,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> Outcome<Object<'py>> {
        let py = args.py();
        if !transforms::is_compile_enabled() {
            return Ok(call(self.fun.bind(py), args.clone(), kwargs)?);
        }
        if kwargs.is_none_or(|kwargs| kwargs.is_empty())
            && self.inputs.is_none(py)
            && let Some(arrays) = only_arrays(args)
        {
            self.state(py).map_or(Ok(()), Claim::wait_for_others)?;
            return self.replay(py, Key::Arrays, &arrays, |placeholders| {
                self.trace(PyTuple::new(py, placeholders.iter().cloned().map(Out))?, None, None)
            });
        }
        let kwargs = kwargs.cloned().unwrap_or_else(|| PyDict::new(py));
        let (mut arrays, arguments) = Structure::of((args, kwargs).into_pyobject(py)?.as_any())?;
        if let Some(other) = arguments.constants().find(|constant| !tree::is_plain_value(constant.bind(py))) {
            let allowed = "trees of arrays, numbers, strings, dtypes and None";
            raise!(
                PyValueError,
                "[compile] Arguments must be {allowed}, not a {}.",
                type_name(other.bind(py))
            );
        }
        let inputs = self.inputs.bind(py);
        let description = arguments.describe(py)?;
        self.state(py).map_or(Ok(()), Claim::wait_for_others)?;
        let (captured, input_places) = tree::arrays_and_places(inputs)?;
        let given = arrays.len();
        arrays.extend(captured);
        self.replay(py, Key::Trees(description, input_places), &arrays, |placeholders| {
            let (args, kwargs): (Bound<'_, PyTuple>, Bound<'_, PyDict>) =
                arguments.with(py, placeholders)?.extract()?;
            tree::with_stand_ins(inputs, &placeholders[given..], Writes::Undone, || {
                self.trace(args, Some(&kwargs), Some(arguments))
            })
        })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let mut notes = self.traces.notes();
        notes.sort_unstable_by_key(Arc::as_ptr);
        notes.dedup_by_key(|note| Arc::as_ptr(note));
        let noted = notes.iter().flat_map(|note| {
            note.arguments.iter().chain([&note.result]).flat_map(Structure::objects).chain(&note.rules)
        });
        noted.chain([&self.fun, &self.inputs, &self.outputs]).try_for_each(|object| visit.call(object))
    }
}

type Traced = Outcome<(Vec<Array>, Arc<Note>)>;

impl Compiled {
    /// The trees that it reads and writes, if there are any.
    #[inline]
    fn state<'a, 'py>(&'a self, py: Python<'py>) -> Option<[&'a Object<'py>; 2]> {
        Some([self.inputs.bind(py), self.outputs.bind(py)])
            .filter(|trees| !trees.iter().all(|tree| tree.is_none()))
    }

    /// The result for `arrays` from the trace that fits, which `trace` makes if there is none.
    fn replay<'py>(
        &self,
        py: Python<'py>,
        key: Key,
        arrays: &[Array],
        trace: impl FnOnce(&[Array]) -> Traced,
    ) -> Outcome<Object<'py>> {
        // Until the outputs are written back, the state holds what a trace has left there.
        let mut _claim = None;
        let run = |placeholders: &[Array]| {
            _claim = self.state(py).map(Claim::new).transpose().map_err(Error::external)?;
            Ok(trace(placeholders)?)
        };
        let (results, note) = guard(|| Ok(self.traces.call(key, arrays, run)?))?;
        if !note.rules.is_empty() {
            keep_while_traced(&results, note.rules.iter().map(|rule| Arc::new(rule.clone_ref(py)) as Kept));
        }
        if !self.outputs.is_none(py) {
            let written = &results[results.len() - note.output_places.len()..];
            write_back(self.outputs.bind(py), &note.output_places, written)?;
        }
        Ok(note.result.with(py, &results)?)
    }

    fn trace<'py>(
        &self,
        args: Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
        arguments: Option<Structure>,
    ) -> Traced {
        let py = args.py();
        let (mut results, result) = Structure::of(&call(self.fun.bind(py), args, kwargs)?)?;
        let (written, output_places) = tree::arrays_and_places(self.outputs.bind(py))?;
        results.extend(written);
        let rules = kept_by_trace()
            .iter()
            .filter_map(|rule| Some(rule.downcast_ref::<Py<PyAny>>()?.clone_ref(py)))
            .collect();
        Ok((results, Arc::new(Note { result, output_places, arguments, rules })))
    }
}

#[inline]
fn only_arrays(args: &Bound<'_, PyTuple>) -> Option<SmallVec<[Array; 8]>> {
    let mut arrays = SmallVec::new();
    for argument in args.iter_borrowed() {
        arrays.push(as_array(&argument)?);
    }
    Some(arrays)
}

/// Puts `arrays` at their `places` in the tree `outputs`, whose dicts may have changed their order.
fn write_back(outputs: &Object<'_>, places: &[Place], arrays: &[Array]) -> Outcome<()> {
    let (_, present) = tree::arrays_and_places(outputs)?;
    if present == places {
        return tree::fill(outputs, arrays);
    }
    let by_place: HashMap<_, _> = places.iter().zip(arrays).collect();
    match present.iter().map(|place| by_place.get(place).copied().cloned()).collect::<Option<Vec<_>>>() {
        Some(ordered) if ordered.len() == arrays.len() => tree::fill(outputs, &ordered),
        _ => raise!(
            PyValueError,
            "[compile] `outputs` had {} arrays when traced, but now has {}, or has them under other keys.",
            places.len(),
            present.len()
        ),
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
    crate::add!(module, functions: disable_compile, enable_compile);
    crate::add!(module, classes: Compiled);
    Ok(())
}
