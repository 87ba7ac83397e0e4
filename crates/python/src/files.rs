//! Files of arrays and of functions, and reports. `unipool.core._files` gives them their public form.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyDict, PyList, PyString, PyTuple};
use unipool::inspect::{self, Profiler};
use unipool::io::{self, GgufValue, Input, Named, Output};
use unipool::transforms::{Exporter, ImportedFunction};
use unipool::{Array, Error};

use crate::arguments::{Arr, Arrays, Out, Tuple, argument, as_array};
use crate::error::{Outcome, guard, raise, type_name};
use crate::interpreter::waiting;
use crate::tree;

type Dict<'py> = Bound<'py, PyDict>;

/// A path, or an object with a `write` method for bytes.
enum Sink {
    Path(PathBuf),
    Object(Py<PyAny>),
}

argument!(Sink, |object| match object.extract() {
    Ok(path) => Ok(Self::Path(path)),
    Err(_) if object.hasattr("write")? => Ok(Self::Object(object.clone().unbind())),
    Err(_) => raise!(PyValueError, "expected a path or a binary file, not {}", type_name(object)),
});

struct Writer<'a>(&'a Py<PyAny>);

impl Write for Writer<'_> {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let piece = &bytes[..bytes.len().min(16 << 20)];
        let written =
            Python::attach(|py| self.0.call_method1(py, "write", (PyBytes::new(py, piece),))?.extract(py));
        let written: Option<usize> =
            written.map_err(|error| std::io::Error::other(Error::external(error)))?;
        Ok(written.map_or(piece.len(), |count| count.min(piece.len())))
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Sink {
    fn receive(
        &self,
        py: Python<'_>,
        save: impl FnOnce(Output) -> unipool::Result<()> + Send,
    ) -> Outcome<()> {
        waiting(py, || match self {
            Self::Path(path) => save(path.into()),
            Self::Object(object) => save(Output::Writer(&mut Writer(object))),
        })
    }
}

/// A dict from names to arrays.
struct NamedArrays(Named<Array>);

argument!(NamedArrays, |object| {
    let entry = |(name, value): (Bound<'_, PyAny>, Bound<'_, PyAny>)| {
        Ok((name.extract()?, value.extract::<Arr>()?.0))
    };
    object.cast::<PyDict>().map_err(PyErr::from)?.iter().map(entry).collect::<Outcome<_>>().map(Self)
});

fn dict(py: Python<'_>, arrays: Named<Array>) -> PyResult<Dict<'_>> {
    arrays.into_iter().map(|(name, array)| (name, Out(array))).into_py_dict(py)
}

/// The array or arrays in a path or in bytes, and the metadata if the format has any.
#[pyfunction]
fn _load<'py>(
    source: &Bound<'py, PyAny>,
    format: &str,
    mmap: bool,
) -> Outcome<(Bound<'py, PyAny>, Option<Dict<'py>>)> {
    let py = source.py();
    let input = match source.cast::<PyBytes>() {
        Ok(bytes) => Input::Bytes(bytes.as_bytes().to_vec()),
        Err(_) if mmap => Input::Mapped(source.extract()?),
        Err(_) => Input::Path(source.extract()?),
    };
    let (arrays, metadata) = match format {
        "npy" => return Ok((Out(waiting(py, || io::load_npy(input))?).into_pyobject(py)?, None)),
        "npz" => (waiting(py, || io::load_npz(input))?, None),
        "safetensors" => {
            let (arrays, metadata) = waiting(py, || io::load_safetensors(input))?;
            (arrays, Some(metadata.into_py_dict(py)?))
        }
        "gguf" => {
            let ((arrays, values), metadata) = (waiting(py, || io::load_gguf(input))?, PyDict::new(py));
            for (name, value) in values {
                match value {
                    GgufValue::Array(array) => metadata.set_item(name, Out(array))?,
                    GgufValue::String(text) => metadata.set_item(name, text)?,
                    GgufValue::Strings(texts) => metadata.set_item(name, texts)?,
                    other => {
                        raise!(PyValueError, "[load] The value of {name:?} has no Python form: {other:?}")
                    }
                }
            }
            (arrays, Some(metadata))
        }
        _ => raise!(PyValueError, "[load] The format must be npy, npz, safetensors or gguf, not {format:?}."),
    };
    Ok((dict(py, arrays)?.into_any(), metadata))
}

#[pyfunction]
fn _save_npy(py: Python<'_>, file: Sink, array: Arr) -> Outcome<()> {
    file.receive(py, |output| io::save_npy(output, &array))
}

#[pyfunction]
fn _save_npz(py: Python<'_>, file: Sink, arrays: NamedArrays, compressed: bool) -> Outcome<()> {
    file.receive(py, |output| io::save_npz(output, &arrays.0, compressed))
}

#[pyfunction]
fn _save_safetensors(file: Sink, arrays: NamedArrays, metadata: &Bound<'_, PyAny>) -> Outcome<()> {
    let Ok(texts) = metadata.extract::<BTreeMap<String, String>>() else {
        raise!(PyValueError, "[save_safetensors] The metadata must be a dict from strings to strings.");
    };
    file.receive(metadata.py(), |output| io::save_safetensors(output, &arrays.0, &texts))
}

#[pyfunction]
fn _save_gguf(file: Sink, arrays: NamedArrays, metadata: &Dict<'_>) -> Outcome<()> {
    let mut values = Vec::new();
    for (name, value) in metadata {
        let value = match as_array(&value) {
            Some(array) if array.size() == 0 => {
                raise!(PyRuntimeError, "[save_gguf] The array {name} is empty.")
            }
            Some(array) => GgufValue::Array(array),
            None if value.is_instance_of::<PyString>() => GgufValue::String(value.extract()?),
            None if value.is_instance_of::<PyList>() => GgufValue::Strings(value.extract()?),
            None => {
                raise!(PyValueError, "[save_gguf] {name} must be an array, a string or a list of strings.")
            }
        };
        values.push((name.extract()?, value));
    }
    file.receive(metadata.py(), |output| io::save_gguf(output, &arrays.0, &values))
}

/// The traces of a function that is being exported.
#[pyclass(name = "_Exporter")]
struct PyExporter(Exporter);

#[pymethods]
impl PyExporter {
    #[new]
    fn new(shapeless: bool, metadata: Option<String>) -> Self {
        Self(Exporter::new(shapeless, metadata))
    }

    fn trace(&mut self, fun: &Bound<'_, PyAny>, args: Arrays, kwargs: NamedArrays) -> Outcome<()> {
        let py = fun.py();
        let call = |args: &[Array], kwargs: &[(String, Array)]| {
            let result = fun
                .call(PyTuple::new(py, args.iter().cloned().map(Out))?, Some(&dict(py, kwargs.to_vec())?))?;
            Arrays::one_or_many(&result).or_else(|_| -> Outcome<_> {
                raise!(
                    PyValueError,
                    "[export_function] The function must return an array, or a list or tuple of them."
                )
            })
        };
        guard(|| Ok(self.0.trace(|args, kwargs| Ok(call(args, kwargs)?), &args, &kwargs.0)?))
    }

    fn save(&mut self, py: Python<'_>, file: Sink) -> Outcome<()> {
        file.receive(py, |output| self.0.save(output))
    }
}

/// A function that was read from a file.
#[pyclass(name = "_Imported", frozen)]
struct Imported(ImportedFunction);

#[pymethods]
impl Imported {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> Outcome<Self> {
        waiting(py, || ImportedFunction::load(path)).map(Self)
    }

    fn metadata(&self) -> &str {
        self.0.metadata().unwrap_or_default()
    }

    fn call(&self, args: Arrays, kwargs: NamedArrays) -> Outcome<Out<Tuple>> {
        guard(|| Ok(Out(Tuple(self.0.call(&args, &kwargs.0)?))))
    }
}

#[pyfunction]
fn _to_dot(outputs: &Bound<'_, PyAny>, names: NamedArrays) -> Outcome<String> {
    guard(|| Ok(inspect::to_dot(&tree::arrays_in(outputs)?, &names.0)))
}

#[pyfunction]
fn _explain(trees: &Bound<'_, PyAny>) -> Outcome<String> {
    let arrays = tree::arrays_in(trees)?;
    waiting(trees.py(), || inspect::explain(&arrays))
}

/// A recording that is under way.
#[pyclass(name = "_Profiler", frozen)]
struct PyProfiler(Mutex<Option<Profiler>>);

#[pymethods]
impl PyProfiler {
    #[new]
    fn new(py: Python<'_>) -> Outcome<Self> {
        Ok(Self(Mutex::new(Some(waiting(py, Profiler::start)?))))
    }

    /// Stops, writes the trace, and returns the summary.
    fn finish(&self, py: Python<'_>, file: Option<Sink>) -> Outcome<String> {
        let Some(profiler) = self.0.lock().take() else {
            raise!(PyRuntimeError, "[profile] It has ended already.")
        };
        let profile = waiting(py, || profiler.finish())?;
        file.map(|file| file.receive(py, |output| profile.save_trace(output))).transpose()?;
        waiting(py, || profile.summary())
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add!(module, functions: _load, _save_npy, _save_npz, _save_safetensors, _save_gguf, _to_dot, _explain);
    crate::add!(module, classes: PyExporter, Imported, PyProfiler);
    Ok(())
}
