//! The members of the classes in `unipool._enums`, which are Python's own enums, as Rust values.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// One such class, with the value that each of its members stands for.
pub struct Enum<T: 'static> {
    class: &'static str,
    values: &'static [(&'static str, T)],
    /// In the order of `values`.
    members: PyOnceLock<Vec<Py<PyAny>>>,
}

impl<T: Copy + PartialEq> Enum<T> {
    pub const fn new(class: &'static str, values: &'static [(&'static str, T)]) -> Self {
        Self { class, values, members: PyOnceLock::new() }
    }

    fn class<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.import("unipool._enums")?.getattr(self.class)
    }

    fn members(&self, py: Python<'_>) -> PyResult<&Vec<Py<PyAny>>> {
        self.members.get_or_try_init(py, || {
            let class = self.class(py)?;
            self.values.iter().map(|(name, _)| Ok(class.getattr(name)?.unbind())).collect()
        })
    }

    /// What `object` stands for, if it is a member.
    pub fn value_of(&self, object: &Bound<'_, PyAny>) -> PyResult<Option<T>> {
        let place = self.members(object.py())?.iter().position(|member| object.is(member));
        Ok(place.map(|place| self.values[place].1))
    }

    /// The member that stands for `value`.
    pub fn member<'py>(&self, py: Python<'py>, value: T) -> PyResult<Bound<'py, PyAny>> {
        let place = self.values.iter().position(|(_, known)| *known == value);
        Ok(self.members(py)?[place.expect("every value has a member")].bind(py).clone())
    }

    /// Adds the class and its members to `module`.
    pub fn register(&self, module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add(self.class, self.class(module.py())?)?;
        self.values.iter().try_for_each(|&(name, value)| module.add(name, self.member(module.py(), value)?))
    }
}
