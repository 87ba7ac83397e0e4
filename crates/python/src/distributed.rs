//! `unipool.core.distributed`.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use unipool::distributed::{self, Backend, SideChannel};
use unipool::{Array, Error};

use crate::arguments::{Dims, Type, argument, as_array};
use crate::array::from_python::convert;
use crate::callback::call;
use crate::declare::operations;
use crate::error::{Outcome, raise};
use crate::interpreter::waiting;

/// The processes that take part in a collective operation.
#[pyclass(module = "unipool.core.distributed", frozen, from_py_object, subclass)]
#[derive(Clone, Copy, Default)]
struct Group(distributed::Group);

#[pymethods]
impl Group {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// This process's number in the group.
    fn rank(&self) -> usize {
        self.0.rank()
    }

    /// The number of processes in the group.
    fn size(&self) -> usize {
        self.0.size()
    }

    /// The group of the processes that pass the same `color`, ordered by `key`; a negative one stands for
    /// the rank in this group. All members must call it.
    #[pyo3(signature = (color, key = -1), text_signature = "($self, color, key=-1)")]
    fn split(&self, py: Python<'_>, color: i64, key: i64) -> Outcome<Group> {
        waiting(py, || self.0.split(color, key.try_into().ok())).map(Self)
    }

    fn __repr__(&self) -> String {
        format!("{:?}", self.0)
    }

    fn __copy__(&self) -> Group {
        *self
    }

    fn __deepcopy__(&self, _memo: &Bound<'_, PyAny>) -> Group {
        *self
    }

    fn __reduce__<'py>(slf: &Bound<'py, Self>) -> Outcome<impl IntoPyObject<'py>> {
        if slf.get().size() > 1 {
            raise!(PyTypeError, "a group of several processes cannot be pickled");
        }
        Ok((slf.as_any().get_type(), pyo3::types::PyTuple::empty(slf.py())))
    }
}

/// Whether the library of `backend` can be loaded. `init(strict=True)` tells whether there is a job to join.
#[pyfunction]
#[pyo3(signature = (backend = "any"))]
fn is_available(backend: &str) -> Outcome<bool> {
    Ok(backend.parse::<Backend>()?.is_available())
}

/// The group of all processes, which the first call connects: through "ring", "mpi", "nccl" or "jaccl", or
/// with "any" through the one that the launcher has prepared.
///
/// A program that was started alone is a group of one, unless `strict` makes that an error. For "jaccl",
/// `all_gather_factory(rank, size)` may supply `f(src, n_bytes)`, which gathers the bytes that set up the links.
#[pyfunction]
#[pyo3(signature = (strict = false, backend = "any", *, all_gather_factory = None))]
fn init(
    py: Python<'_>,
    strict: bool,
    backend: &str,
    all_gather_factory: Option<Py<PyAny>>,
) -> Outcome<Group> {
    let backend = backend.parse()?;
    waiting(py, || match &all_gather_factory {
        Some(factory) => {
            distributed::init_with(strict, backend, &|rank, size| side_channel(factory, rank, size))
        }
        None => distributed::init(strict, backend),
    })
    .map(Group)
}

fn side_channel(factory: &Py<PyAny>, rank: usize, size: usize) -> unipool::Result<SideChannel<'static>> {
    let gather = Python::attach(|py| call(factory.bind(py), (rank, size), None).map(Bound::unbind))
        .map_err(Error::external)?;
    Ok(Box::new(move |bytes| {
        Python::attach(|py| call(gather.bind(py), (PyBytes::new(py, bytes), bytes.len()), None)?.extract())
            .map_err(Error::external)
    }))
}

fn or_world(py: Python<'_>, group: Option<Group>) -> Outcome<distributed::Group> {
    // It never changes once it is connected, so the interpreter's lock need not be let go again.
    static WORLD: OnceLock<Group> = OnceLock::new();
    if let Some(group) = group.or(WORLD.get().copied()) {
        return Ok(group.0);
    }
    let world = init(py, false, "any", None)?;
    Ok(if world.size() > 1 { WORLD.get_or_init(|| world).0 } else { world.0 })
}

/// Whatever an array can be made from: programs also share numbers and bytes.
struct Message(Array);

argument!(Message, |object| Ok(Self(
    as_array(object).map_or_else(|| convert(object, None, Some(true)), Ok)?
)));

struct Rank(usize);

argument!(Rank, |object| match usize::try_from(object.extract::<isize>()?) {
    Ok(rank) => Ok(Self(rank)),
    Err(_) => raise!(PyValueError, "there is no process of rank {object}"),
});

pub fn register_all(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add!(module, classes: Group);
    crate::add!(module, functions: is_available, init);
    register(module)
}

operations! {
    /// The sum of every process's `x`.
    fn all_sum(py, x: Message, *, group: Option<Group> = None) => distributed::all_sum(&x.0, or_world(py, group)?);
    /// The elementwise maximum of every process's `x`.
    fn all_max(py, x: Message, *, group: Option<Group> = None) => distributed::all_max(&x.0, or_world(py, group)?);
    /// The elementwise minimum of every process's `x`.
    fn all_min(py, x: Message, *, group: Option<Group> = None) => distributed::all_min(&x.0, or_world(py, group)?);
    /// Every process's `x`, joined along the first axis.
    fn all_gather(py, x: Message, *, group: Option<Group> = None) => distributed::all_gather(&x.0, or_world(py, group)?);
    /// This process's share, along the first axis, of the sum of every process's `x`.
    fn sum_scatter(py, x: Message, *, group: Option<Group> = None) => distributed::sum_scatter(&x.0, or_world(py, group)?);
    /// `x` itself, whose evaluation sends it to the process of rank `dst`.
    fn send(py, x: Message, dst: Rank, *, group: Option<Group> = None) => distributed::send(&x.0, dst.0, or_world(py, group)?);
    /// What the process of rank `src` sends.
    fn recv(py, shape: Dims, dtype: Type, src: Rank, *, group: Option<Group> = None)
        => distributed::recv(&shape, dtype.0, src.0, or_world(py, group)?);
    /// `recv` with the shape and dtype of `x`.
    fn recv_like(py, x: Message, src: Rank, *, group: Option<Group> = None)
        => distributed::recv_like(&x.0, src.0, or_world(py, group)?);
}
