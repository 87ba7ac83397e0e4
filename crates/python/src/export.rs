//! Exported functions. `unipool.core._export` gives them their public form.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use unipool::transforms::{Exporter, ImportedFunction};
use unipool::{Array, Dtype, Error};
use unipool_ir::{Primitive, Spec};

use crate::arguments::{Arrays, Dims, Many, Type};
use crate::callback::call;
use crate::error::{Outcome, guard, raise};
use crate::files::{NamedArrays, Sink, dict};
use crate::interpreter::waiting;
use crate::results::{Out, Returned, Tuple};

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
        let traced = |args: &[Array], kwargs: &[(String, Array)]| {
            let args = PyTuple::new(py, args.iter().cloned().map(Out))?;
            let result = call(fun, args, Some(&dict(py, kwargs.to_vec())?))?;
            Arrays::one_or_many(&result).or_else(|_| -> Outcome<_> {
                raise!(
                    PyValueError,
                    "[export_function] The function must return an array, or a list or tuple of them."
                )
            })
        };
        guard(|| Ok(self.0.trace(|args, kwargs| Ok(traced(args, kwargs)?), &args, &kwargs.0)?))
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
    fn new(py: Python<'_>, path: PathBuf, allow_kernels: bool) -> Outcome<Self> {
        let load = || match allow_kernels {
            // SAFETY: the caller has said that it trusts the file.
            true => unsafe { ImportedFunction::load_with_kernels(path) },
            false => ImportedFunction::load(path),
        };
        waiting(py, load).map(Self)
    }

    fn metadata(&self) -> &str {
        self.0.metadata().unwrap_or_default()
    }

    fn call(&self, args: Arrays, kwargs: NamedArrays) -> Outcome<Out<Tuple>> {
        guard(|| Ok(Out(Tuple(self.0.call(&args, &kwargs.0)?).unaliased())))
    }
}

/// The shapes and dtypes that an operation, in the JSON of an exported file, gives for these inputs.
#[pyfunction]
fn _infer(operation: &str, inputs: Many<(Dims, Type)>) -> Outcome<Vec<(Vec<usize>, Out<Dtype>)>> {
    let primitive: Primitive = serde_json::from_str(operation).map_err(Error::external)?;
    let inputs: Vec<Spec> = inputs.0.iter().map(|(shape, dtype)| Spec::new(shape, dtype.0)).collect();
    let results = guard(|| Ok(primitive.infer(&Vec::from_iter(&inputs))?))?;
    Ok(results.iter().map(|spec| (spec.shape.to_vec(), Out(spec.dtype))).collect())
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add!(module, functions: _infer);
    crate::add!(module, classes: PyExporter, Imported);
    Ok(())
}
