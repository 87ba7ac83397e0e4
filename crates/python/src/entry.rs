//! The descriptor through which a module's entries are read as attributes.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PySuper, PyType};

use crate::error::{raise, type_name};

/// The attribute `name` of the instances of `owner`, which are dicts: their entry, if they have one.
///
/// Python calls `__getattr__` only after it has raised an `AttributeError`, which takes longer than recording an
/// operation. This has no `__set__`, so an instance's own attributes still come first.
#[pyclass(name = "_Entry", module = "unipool._unipool", frozen)]
struct Entry {
    owner: Py<PyType>,
    name: Py<PyString>,
}

#[pymethods]
impl Entry {
    #[new]
    fn new(owner: Py<PyType>, name: Py<PyString>) -> Self {
        Self { owner, name }
    }

    fn __get__<'py>(
        slf: &Bound<'py, Self>,
        instance: &Bound<'py, PyAny>,
        class: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let owner = slf.get().owner.bind(slf.py());
        let name = slf.get().name.bind(slf.py());
        if class.is(owner)
            && let Ok(entries) = instance.cast::<PyDict>()
            && let Some(entry) = entries.get_item(name)?
        {
            return Ok(entry);
        }
        // Otherwise it is as if this were not here: a subclass may have more bases, or its own `__getattr__`.
        let subject = if instance.is_none() { class } else { instance };
        match PySuper::new(owner, subject)?.getattr_opt(name)? {
            Some(inherited) => Ok(inherited),
            // Programs expect to find in a class whatever `vars` and `dir` list.
            None if instance.is_none() => Ok(slf.clone().into_any()),
            None => raise!(PyAttributeError, "'{}' object has no attribute '{name}'", type_name(instance)),
        }
    }

    fn __getnewargs__(&self) -> (&Py<PyType>, &Py<PyString>) {
        (&self.owner, &self.name)
    }

    fn __traverse__(&self, visit: pyo3::PyVisit<'_>) -> Result<(), pyo3::PyTraverseError> {
        visit.call(&self.owner)
    }
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Entry>()
}
