//! Files of arrays. `unipool.core._files` gives them their public form.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyDict, PyList, PyString, PyTuple};
use unipool::io::{self, GgufValue, Input, Named, Output};
use unipool::{Array, Error};

use crate::arguments::{Arr, argument, as_array, entries};
use crate::callback::call;
use crate::error::{Outcome, raise, type_name};
use crate::interpreter::waiting;
use crate::results::Out;
use crate::tree::deeper;

type Dict<'py> = Bound<'py, PyDict>;

/// A path, or an object with a `write` method for bytes.
pub enum Sink {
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
        let written = Python::attach(|py| {
            call(&self.0.bind(py).getattr("write")?, (PyBytes::new(py, piece),), None)?.extract()
        });
        let written: Option<usize> =
            written.map_err(|error| std::io::Error::other(Error::external(error)))?;
        Ok(written.map_or(piece.len(), |count| count.min(piece.len())))
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Sink {
    /// Lets `save` write to it, while other Python threads go on.
    pub fn receive(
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
pub struct NamedArrays(pub Named<Array>);

argument!(NamedArrays, |object| {
    let entry = |(name, value): (Bound<'_, PyAny>, Bound<'_, PyAny>)| {
        Ok((name.extract()?, value.extract::<Arr>()?.0))
    };
    entries(object.cast().map_err(PyErr::from)?).into_iter().map(entry).collect::<Outcome<_>>().map(Self)
});

pub fn dict(py: Python<'_>, arrays: Named<Array>) -> PyResult<Dict<'_>> {
    arrays.into_iter().map(|(name, array)| (name, Out(array))).into_py_dict(py)
}

/// The array or arrays in a path or in bytes, the metadata if the format has any, and what was left out.
#[pyfunction]
fn _load<'py>(
    source: &Bound<'py, PyAny>,
    format: &str,
    mmap: bool,
    shards: bool,
) -> Outcome<(Bound<'py, PyAny>, Option<Dict<'py>>, Named<String>)> {
    let py = source.py();
    let input = match source.cast::<PyBytes>() {
        Ok(bytes) => {
            let (bytes, mut copy) = (bytes.as_bytes(), Vec::new());
            if copy.try_reserve_exact(bytes.len()).is_err() {
                raise!(PyMemoryError, "[load] Cannot allocate {} bytes.", bytes.len());
            }
            copy.extend_from_slice(bytes);
            Input::Bytes(copy)
        }
        Err(_) if mmap => Input::Mapped(source.extract()?),
        Err(_) => Input::Path(source.extract()?),
    };
    let (arrays, metadata) = match format {
        "npy" => return Ok((Out(waiting(py, || io::load_npy(input))?).into_pyobject(py)?, None, Vec::new())),
        "npz" => {
            let (arrays, others) = waiting(py, || io::load_npz_numbers(input))?;
            return Ok((dict(py, arrays)?.into_any(), None, others));
        }
        "safetensors" => {
            let (arrays, metadata) = waiting(py, || io::load_safetensors(input))?;
            (arrays, metadata.into_py_dict(py)?)
        }
        "gguf" => {
            let load = || if shards { io::load_gguf(input) } else { io::load_gguf_shard(input) };
            let ((arrays, values), metadata) = (waiting(py, load)?, PyDict::new(py));
            for (name, value) in values {
                metadata.set_item(name, from_gguf(py, value)?)?;
            }
            (arrays, metadata)
        }
        _ => raise!(PyValueError, "[load] The format must be npy, npz, safetensors or gguf, not {format:?}."),
    };
    Ok((dict(py, arrays)?.into_any(), Some(metadata), Vec::new()))
}

fn from_gguf(py: Python<'_>, value: GgufValue) -> PyResult<Bound<'_, PyAny>> {
    match value {
        GgufValue::Array(array) => Out(array).into_bound_py_any(py),
        GgufValue::String(text) => text.into_bound_py_any(py),
        GgufValue::Strings(texts) => texts.into_bound_py_any(py),
        GgufValue::List(items) => items
            .into_iter()
            .map(|item| from_gguf(py, item))
            .collect::<PyResult<Vec<_>>>()?
            .into_bound_py_any(py),
        _ => raise!(PyValueError, "[load] A value of the metadata has no Python form."),
    }
}

fn to_gguf(name: &str, value: &Bound<'_, PyAny>, depth: usize, visited: &mut usize) -> Outcome<GgufValue> {
    *visited += 1;
    Ok(match as_array(value) {
        Some(array) if array.size() == 0 && depth == 0 => {
            raise!(PyRuntimeError, "[save_gguf] The metadata {name:?} is an empty array.")
        }
        Some(array) => GgufValue::Array(array),
        None if value.is_instance_of::<PyString>() => GgufValue::String(value.extract()?),
        None if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() => {
            match value.extract() {
                Ok(texts) => GgufValue::Strings(texts),
                Err(_) => {
                    let depth = deeper(depth, *visited)?;
                    let items = value.try_iter()?.map(|item| to_gguf(name, &item?, depth, visited));
                    GgufValue::List(items.collect::<Outcome<_>>()?)
                }
            }
        }
        None => raise!(
            PyValueError,
            "[save_gguf] The metadata {name:?} must be made of arrays, strings and lists, not {}.",
            type_name(value)
        ),
    })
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
    for (name, value) in entries(metadata) {
        let Ok(name) = name.extract::<String>() else {
            raise!(
                PyValueError,
                "[save_gguf] The metadata's keys must be strings, not {}.",
                type_name(&name)
            );
        };
        let value = to_gguf(&name, &value, 0, &mut 0)?;
        values.push((name, value));
    }
    file.receive(metadata.py(), |output| io::save_gguf(output, &arrays.0, &values))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add!(module, functions: _load, _save_npy, _save_npz, _save_safetensors, _save_gguf);
    Ok(())
}
