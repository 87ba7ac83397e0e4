//! `compile`, for Python callables: what tells one trace from another, and the state that a function captures.

use std::collections::HashMap;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use unipool::bridge::TraceCache;
use unipool::{Array, transforms};

use crate::callback::call;
use crate::error::{Outcome, guard, raise, type_name};
use crate::tree::{self, Place, Structure, Writes};

type Object<'py> = Bound<'py, PyAny>;

/// A description of the arguments, and where the captured inputs are.
type Key = (Vec<u8>, Vec<Place>);

/// What a trace remembers apart from its graph.
struct Note {
    result: Structure,
    /// Where the captured outputs go, whose arrays follow the result's.
    output_places: Vec<Place>,
    /// Keeps alive what the key names by its address.
    _arguments: Structure,
}

/// The traces of one compiled function.
#[pyclass(name = "_Traces", frozen)]
struct Traces(TraceCache<Key, Arc<Note>>);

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
            return Ok(call(fun, args, Some(&kwargs))?);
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
        let ((captured, input_places), given) = (tree::arrays_and_places(inputs)?, arrays.len());
        let key = (arguments.describe(py)?, input_places);
        arrays.extend(captured);
        let trace = |placeholders: &[Array]| {
            let (args, kwargs): (Bound<'_, PyTuple>, Bound<'_, PyDict>) =
                arguments.with(py, placeholders)?.extract()?;
            tree::with_stand_ins(inputs, &placeholders[given..], Writes::Undone, || {
                let (mut results, result) = Structure::of(&call(fun, args, Some(&kwargs))?)?;
                let (written, output_places) = tree::arrays_and_places(outputs)?;
                results.extend(written);
                Ok((results, Arc::new(Note { result, output_places, _arguments: arguments })))
            })
        };
        let (results, note) =
            guard(|| Ok(self.0.call(key, &arrays, |placeholders| Ok(trace(placeholders)?))?))?;
        write_back(outputs, &note.output_places, &results[results.len() - note.output_places.len()..])?;
        Ok(note.result.with(py, &results)?)
    }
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
    crate::add!(module, classes: Traces);
    Ok(())
}
