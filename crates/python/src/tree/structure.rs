//! A tree without its arrays, which can take others and can be a key of `compile`'s cache.

use std::hash::{Hash, Hasher};

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use pyo3::{PyTraverseError, PyVisit};
use unipool::Array;

use super::{Object, deeper, make_tuple, subclass};
use crate::arguments::{Arrays, as_array};
use crate::dtype::PyDtype;
use crate::error::raise;
use crate::results::{Out, Returned};

/// One node of a tree. Its children follow it.
enum Node {
    Array,
    Constant(Py<PyAny>),
    List(usize),
    Tuple(usize, Option<Py<PyAny>>),
    Dict(Vec<Py<PyAny>>),
}

/// A tree without its arrays.
#[pyclass(name = "_Structure", frozen)]
pub struct Structure(Vec<Node>);

impl Structure {
    /// Takes a tree apart.
    pub fn of(tree: &Object<'_>) -> PyResult<(Vec<Array>, Self)> {
        let (mut arrays, mut structure) = (Vec::new(), Self(Vec::new()));
        structure.record(tree, 0, &mut arrays)?;
        Ok((arrays, structure))
    }

    fn record(&mut self, node: &Object<'_>, depth: usize, arrays: &mut Vec<Array>) -> PyResult<()> {
        let (recorded, children): (Node, Vec<Object<'_>>) = if let Some(array) = as_array(node) {
            arrays.push(array);
            self.0.push(Node::Array);
            return Ok(());
        } else if let Ok(tuple) = node.cast::<PyTuple>() {
            (Node::Tuple(tuple.len(), subclass(tuple).map(Bound::unbind)), tuple.iter().collect())
        } else if let Ok(list) = node.cast::<PyList>() {
            (Node::List(list.len()), list.iter().collect())
        } else if let Ok(dict) = node.cast::<PyDict>() {
            let (keys, values) = dict.iter().map(|(key, value)| (key.unbind(), value)).unzip();
            (Node::Dict(keys), values)
        } else {
            (Node::Constant(node.clone().unbind()), Vec::new())
        };
        self.0.push(recorded);
        children.iter().try_for_each(|child| self.record(child, deeper(depth, self.0.len())?, arrays))
    }

    /// The tree with `arrays`, of which there must be enough, for its own. Dicts become plain ones.
    pub fn with<'py>(&self, py: Python<'py>, arrays: &[Array]) -> PyResult<Object<'py>> {
        fn build<'py>(
            py: Python<'py>,
            nodes: &mut std::slice::Iter<Node>,
            arrays: &mut std::slice::Iter<Array>,
        ) -> PyResult<Object<'py>> {
            let node = nodes.next().expect("a container's children follow it");
            let mut children =
                |count| (0..count).map(|_| build(py, nodes, arrays)).collect::<PyResult<Vec<_>>>();
            match node {
                Node::Constant(object) => Ok(object.bind(py).clone()),
                Node::List(count) => Ok(PyList::new(py, children(*count)?)?.into_any()),
                Node::Tuple(count, class) => {
                    make_tuple(py, class.as_ref().map(|class| class.bind(py)), children(*count)?)
                }
                Node::Dict(keys) => Ok(keys.iter().zip(children(keys.len())?).into_py_dict(py)?.into_any()),
                Node::Array => match arrays.next() {
                    Some(array) => array.clone().into_python(py),
                    None => raise!(PyValueError, "there are too few arrays for the tree"),
                },
            }
        }
        build(py, &mut self.0.iter(), &mut arrays.iter())
    }

    /// The leaves that are not arrays.
    pub fn constants(&self) -> impl Iterator<Item = &Py<PyAny>> {
        self.0.iter().filter_map(|node| if let Node::Constant(object) = node { Some(object) } else { None })
    }

    /// Every Python object that it holds.
    pub fn objects(&self) -> impl Iterator<Item = &Py<PyAny>> {
        self.0.iter().flat_map(|node| match node {
            Node::Array | Node::List(_) => &[],
            Node::Constant(object) => std::slice::from_ref(object),
            Node::Tuple(_, class) => class.as_slice(),
            Node::Dict(keys) => &keys[..],
        })
    }

    /// Bytes that are equal for two structures only if those are, in their types too. An object other than
    /// a plain value is told by its address, so the description is valid while this structure lives.
    pub fn describe(&self, py: Python<'_>) -> PyResult<Vec<u8>> {
        let mut text = Description(Vec::with_capacity(16 * self.0.len()));
        for node in &self.0 {
            match node {
                Node::Array => b'a'.hash(&mut text),
                Node::Constant(object) => text.value(object.bind(py), 0)?,
                Node::List(count) => (b'[', count).hash(&mut text),
                Node::Tuple(count, class) => (b'(', count, class.as_ref().map(Py::as_ptr)).hash(&mut text),
                Node::Dict(keys) => {
                    (b'{', keys.len()).hash(&mut text);
                    keys.iter().try_for_each(|key| text.value(key.bind(py), 0))?;
                }
            }
        }
        Ok(text.0)
    }
}

/// Whether an object cannot change, so that a trace may have it built in.
pub fn is_plain_value(object: &Object<'_>) -> bool {
    object.is_none()
        || object.is_instance_of::<PyInt>()
        || object.is_instance_of::<PyFloat>()
        || object.is_instance_of::<PyString>()
        || object.is_instance_of::<PyDtype>()
}

/// Keeps all that it is fed, where a hash could collide.
struct Description(Vec<u8>);

impl Description {
    fn value(&mut self, object: &Object<'_>, depth: usize) -> PyResult<()> {
        (b'v', object.get_type_ptr()).hash(self);
        if let Ok(text) = object.cast::<PyString>() {
            text.to_str().map_err(|_| object.as_ptr()).hash(self);
        } else if let Ok(float) = object.cast::<PyFloat>() {
            float.value().to_bits().hash(self);
        } else if object.is_instance_of::<PyInt>() && !object.is_instance_of::<PyBool>() {
            object.extract::<i128>().map_err(|_| object.as_ptr()).hash(self);
        } else if let Ok(tuple) = object.cast::<PyTuple>() {
            tuple.len().hash(self);
            tuple.iter().try_for_each(|item| self.value(&item, deeper(depth, 0)?))?;
        } else {
            object.as_ptr().hash(self);
        }
        Ok(())
    }
}

impl Hasher for Description {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        self.0.len() as u64
    }
}

#[pymethods]
impl Structure {
    /// The tree with these arrays.
    fn __call__<'py>(&self, py: Python<'py>, arrays: Arrays) -> PyResult<Object<'py>> {
        self.with(py, &arrays)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.objects().try_for_each(|object| visit.call(object))
    }
}

/// The arrays of a tree, and a function that makes such a tree from others.
#[pyfunction]
pub fn _flatten(tree: &Object<'_>) -> PyResult<(Out<Vec<Array>>, Structure)> {
    Structure::of(tree).map(|(arrays, structure)| (Out(arrays), structure))
}
