//! Graphs, plans and profiles as text. `unipool._inspect` gives the last two their public form.

use parking_lot::Mutex;
use pyo3::prelude::*;
use unipool::inspect::{self, Profiler};

use crate::error::{Outcome, guard, raise};
use crate::files::{NamedArrays, Sink};
use crate::interpreter::waiting;
use crate::tree;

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
    crate::add!(module, functions: _to_dot, _explain);
    crate::add!(module, classes: PyProfiler);
    Ok(())
}
