//! Streams, and the `with` blocks that choose one.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use unipool::bridge::StreamLease;
use unipool::{Device, Stream, StreamScope};

use crate::arguments::argument;
use crate::device::PyDevice;
use crate::error::{Outcome, raise, type_name};
use crate::interpreter::waiting;

/// A sequence of operations on one device. Work on different streams overlaps; any thread can use any.
#[pyclass(name = "Stream", module = "unipool.core", frozen, eq, hash)]
struct PyStream {
    stream: Stream,
    /// Its index at the time. A stream that is reused is another one to the program.
    index: usize,
    _lease: Option<Arc<StreamLease>>,
}

impl PartialEq for PyStream {
    fn eq(&self, other: &Self) -> bool {
        self.index == other.index
    }
}

impl Hash for PyStream {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.index.hash(state);
    }
}

#[pymethods]
impl PyStream {
    /// The device that runs it.
    #[getter]
    fn device(&self) -> PyDevice {
        self.stream.device().into()
    }

    fn __repr__(&self) -> String {
        format!("Stream({}, {})", self.stream.device(), self.index)
    }
}

/// Stands for a different stream in each thread.
#[pyclass(module = "unipool.core", frozen, eq, hash)]
#[derive(PartialEq, Hash)]
struct ThreadLocalStream {
    device: Device,
    index: usize,
}

thread_local! {
    static LOCAL_STREAMS: RefCell<HashMap<usize, StreamLease>> = RefCell::default();
    /// The streams that this thread has made. Its lazy arrays may need them after their objects have gone.
    static OWN_STREAMS: RefCell<Vec<Arc<StreamLease>>> = RefCell::default();
    /// The `with` blocks that this thread is in.
    static SCOPES: RefCell<Scopes> = RefCell::default();
}

#[derive(Default)]
struct Scopes(Vec<StreamScope>);

impl Drop for Scopes {
    fn drop(&mut self) {
        // The thread is ending, and what they would restore may be gone already.
        self.0.drain(..).for_each(std::mem::forget);
    }
}

#[pymethods]
impl ThreadLocalStream {
    /// The device that runs it.
    #[getter]
    fn device(&self) -> PyDevice {
        self.device.into()
    }

    fn __repr__(&self) -> String {
        format!("ThreadLocalStream({}, {})", self.device, self.index)
    }
}

/// A stream, or a device for this thread's default stream on it.
#[derive(Clone, Copy)]
pub struct StreamArgument(pub Stream);

argument!(StreamArgument, |object| {
    if let Ok(stream) = object.cast::<PyStream>() {
        return Ok(Self(stream.get().stream));
    }
    if let Ok(local) = object.cast::<ThreadLocalStream>() {
        let ThreadLocalStream { device, index } = *local.get();
        if let Some(known) = LOCAL_STREAMS.with_borrow(|streams| streams.get(&index).map(StreamLease::stream))
        {
            return Ok(Self(known));
        }
        let lease = StreamLease::new(device)?;
        let stream = lease.stream();
        LOCAL_STREAMS.with_borrow_mut(|streams| streams.insert(index, lease));
        return Ok(Self(stream));
    }
    match object.extract::<PyDevice>() {
        Ok(device) => Ok(Self(unipool::default_stream(device.device()?)?)),
        Err(_) => raise!(PyTypeError, "expected a stream or a device, not {}", type_name(object)),
    }
});

/// A context manager that makes a stream, and its device, this thread's default.
#[pyclass(module = "unipool.core", frozen)]
struct StreamContext(Py<PyAny>);

#[pymethods]
impl StreamContext {
    #[new]
    fn new(s: Bound<'_, PyAny>) -> Outcome<Self> {
        s.extract::<StreamArgument>()?;
        Ok(Self(s.unbind()))
    }

    fn __enter__(&self, py: Python<'_>) -> Outcome<()> {
        let scope = self.0.extract::<StreamArgument>(py)?.0.enter();
        SCOPES.with_borrow_mut(|scopes| scopes.0.push(scope));
        Ok(())
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        drop(SCOPES.with_borrow_mut(|scopes| scopes.0.pop()));
    }
}

/// `with stream(s):` records operations on `s`, a stream or a device.
#[pyfunction]
fn stream(s: Bound<'_, PyAny>) -> Outcome<StreamContext> {
    StreamContext::new(s)
}

/// This thread's default stream on the device.
#[pyfunction]
fn default_stream(device: PyDevice) -> Outcome<PyStream> {
    let stream = unipool::default_stream(device.device()?)?;
    Ok(PyStream { stream, index: stream.index(), _lease: None })
}

/// Makes the stream this thread's default on its device, which does not become the default device.
#[pyfunction]
fn set_default_stream(stream: StreamArgument) {
    unipool::set_default_stream(stream.0);
}

/// A new stream on the device.
#[pyfunction]
fn new_stream(device: PyDevice) -> Outcome<PyStream> {
    let lease = Arc::new(StreamLease::new(device.device()?)?);
    OWN_STREAMS.with_borrow_mut(|streams| streams.push(lease.clone()));
    Ok(PyStream { stream: lease.stream(), index: lease.stream().index(), _lease: Some(lease) })
}

/// A name for one new stream in each thread that uses it.
#[pyfunction]
fn new_thread_local_stream(device: PyDevice) -> Outcome<ThreadLocalStream> {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let device = unipool::default_stream(device.device()?)?.device();
    Ok(ThreadLocalStream { device, index: COUNT.fetch_add(1, Relaxed) })
}

/// Waits for this thread's thread-local streams and forgets them, as its end does. They are then reused, and so
/// is each stream that it made and that the program no longer holds.
#[pyfunction]
fn clear_streams(py: Python<'_>) -> Outcome<()> {
    let streams = LOCAL_STREAMS.take();
    OWN_STREAMS.take();
    waiting(py, || streams.values().map(StreamLease::stream).try_for_each(unipool::synchronize))
}

/// Waits for the work that has been started on a stream, or on the current one.
#[pyfunction(signature = (stream = None))]
fn synchronize(py: Python<'_>, stream: Option<StreamArgument>) -> Outcome<()> {
    waiting(py, || unipool::synchronize(stream.map_or_else(Stream::current, |stream| Ok(stream.0))?))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add!(module, classes: PyStream, ThreadLocalStream, StreamContext);
    crate::add!(module, functions: stream, default_stream, set_default_stream, new_stream, new_thread_local_stream);
    crate::add!(module, functions: clear_streams, synchronize);
    Ok(())
}
