//! Devices and streams.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use unipool::{Device, Stream, StreamScope, bridge};

use crate::arguments::argument;
use crate::error::{Outcome, raise, type_name};
use crate::interpreter::waiting;

/// A kind of processor. `auto` leaves the choice between the two to the planner.
#[pyclass(module = "unipool.core", frozen, eq, hash, from_py_object, rename_all = "lowercase")]
#[derive(Clone, Copy, PartialEq, Hash)]
enum DeviceType {
    Cpu,
    Gpu,
    Auto,
}

#[pymethods]
impl DeviceType {
    /// What `unipool.core` calls it.
    #[getter]
    fn name(&self) -> &'static str {
        ["cpu", "gpu", "auto"][*self as usize]
    }

    /// Its number.
    #[getter]
    fn value(&self) -> usize {
        *self as usize
    }

    fn __reduce__<'py>(slf: &Bound<'py, Self>) -> PyResult<impl IntoPyObject<'py>> {
        Ok((slf.py().import("builtins")?.getattr("getattr")?, (slf.as_any().get_type(), slf.get().name())))
    }
}

/// A processor. It says who runs an operation, never where an array lives.
#[pyclass(name = "Device", module = "unipool.core", frozen)]
#[derive(Clone, Copy, PartialEq)]
pub struct PyDevice {
    /// Its kind.
    #[pyo3(get, name = "type")]
    kind: DeviceType,
    index: usize,
}

argument!(PyDevice, |object| match (object.cast::<DeviceType>(), object.cast::<PyDevice>()) {
    (Ok(kind), _) => Ok(Self { kind: *kind.get(), index: 0 }),
    (_, Ok(device)) => Ok(*device.get()),
    _ => raise!(PyTypeError, "expected a device, not {}", type_name(object)),
});

impl From<Device> for PyDevice {
    fn from(device: Device) -> Self {
        let kind = match device {
            Device::Cpu => DeviceType::Cpu,
            Device::Gpu => DeviceType::Gpu,
            _ => DeviceType::Auto,
        };
        Self { kind, index: 0 }
    }
}

impl PyDevice {
    fn device(self) -> Outcome<Device> {
        if self.index != 0 {
            raise!(PyValueError, "[device] There is no {}: a process has one of each kind.", self.__repr__());
        }
        Ok([Device::Cpu, Device::Gpu, Device::Auto][self.kind as usize])
    }
}

#[pymethods]
impl PyDevice {
    #[new]
    #[pyo3(signature = (r#type, index = 0))]
    fn new(r#type: DeviceType, index: usize) -> Self {
        Self { kind: r#type, index }
    }

    fn __repr__(&self) -> String {
        format!("Device({}, {})", self.kind.name(), self.index)
    }

    fn __eq__(&self, other: Self) -> bool {
        *self == other
    }

    fn __hash__(&self, py: Python<'_>) -> PyResult<isize> {
        self.kind.into_pyobject(py)?.as_any().hash()
    }

    fn __getnewargs__(&self) -> (DeviceType, usize) {
        (self.kind, self.index)
    }
}

/// A sequence of operations on one device. Work on different streams overlaps; any thread can use any.
#[pyclass(name = "Stream", module = "unipool.core", frozen, eq, hash)]
#[derive(PartialEq, Hash)]
struct PyStream(Stream);

#[pymethods]
impl PyStream {
    /// The device that runs it.
    #[getter]
    fn device(&self) -> PyDevice {
        self.0.device().into()
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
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
    static LOCAL_STREAMS: RefCell<HashMap<usize, Stream>> = RefCell::default();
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
        return Ok(Self(stream.get().0));
    }
    if let Ok(local) = object.cast::<ThreadLocalStream>() {
        let ThreadLocalStream { device, index } = *local.get();
        let known = LOCAL_STREAMS.with_borrow(|streams| streams.get(&index).copied());
        let stream = known.map_or_else(|| unipool::new_stream(device), Ok)?;
        LOCAL_STREAMS.with_borrow_mut(|streams| streams.insert(index, stream));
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

/// The device that runs operations unless told otherwise: at first the GPU, if there is one.
#[pyfunction]
fn default_device() -> Outcome<PyDevice> {
    Ok(unipool::default_device()?.into())
}

/// Sets the default device.
#[pyfunction]
fn set_default_device(device: PyDevice) -> Outcome<()> {
    Ok(unipool::set_default_device(device.device()?)?)
}

/// Whether this machine has the device.
#[pyfunction]
fn is_available(device: PyDevice) -> bool {
    device.device().is_ok_and(Device::is_available)
}

/// How many devices of that kind this process can use: one or none.
#[pyfunction]
fn device_count(device_type: PyDevice) -> usize {
    is_available(device_type).into()
}

/// Facts about a device, or the default one: at least `device_name` and `architecture`, if it is there.
#[pyfunction(signature = (d = None))]
fn device_info(py: Python<'_>, d: Option<PyDevice>) -> Outcome<Bound<'_, PyDict>> {
    let (info, device) = (PyDict::new(py), d.map_or_else(default_device, Ok)?);
    if !is_available(device) {
        return Ok(info);
    }
    let mut memory = bridge::host_memory_size();
    if device.kind != DeviceType::Cpu && Device::Gpu.is_available() {
        let gpu = unipool::gpu_info()?;
        memory = gpu.memory.unwrap_or(memory);
        info.set_item("device_name", gpu.name)?;
        info.set_item("architecture", gpu.architecture)?;
        info.set_item("api", gpu.api)?;
        info.set_item("unified_memory", gpu.unified)?;
    } else {
        let processors = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let name = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        info.set_item("device_name", name.map_or("CPU", |(_, name)| name))?;
        info.set_item("architecture", std::env::consts::ARCH.replace("aarch64", "arm64"))?;
    }
    info.set_item("memory_size", memory)?;
    info.set_item("total_memory", memory)?;
    Ok(info)
}

/// This thread's default stream on the device.
#[pyfunction]
fn default_stream(device: PyDevice) -> Outcome<PyStream> {
    Ok(PyStream(unipool::default_stream(device.device()?)?))
}

/// Makes the stream this thread's default on its device, which does not become the default device.
#[pyfunction]
fn set_default_stream(stream: StreamArgument) {
    unipool::set_default_stream(stream.0);
}

/// A new stream on the device.
#[pyfunction]
fn new_stream(device: PyDevice) -> Outcome<PyStream> {
    Ok(PyStream(unipool::new_stream(device.device()?)?))
}

/// A name for one new stream in each thread that uses it.
#[pyfunction]
fn new_thread_local_stream(device: PyDevice) -> Outcome<ThreadLocalStream> {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    let device = unipool::default_stream(device.device()?)?.device();
    Ok(ThreadLocalStream { device, index: COUNT.fetch_add(1, Relaxed) })
}

/// Waits for this thread's thread-local streams and forgets them. Other streams belong to the process.
#[pyfunction]
fn clear_streams(py: Python<'_>) -> Outcome<()> {
    let streams = LOCAL_STREAMS.take();
    waiting(py, || streams.into_values().try_for_each(unipool::synchronize))
}

/// Waits for the work that has been started on a stream, or on the current one.
#[pyfunction(signature = (stream = None))]
fn synchronize(py: Python<'_>, stream: Option<StreamArgument>) -> Outcome<()> {
    waiting(py, || unipool::synchronize(stream.map_or_else(Stream::current, |stream| Ok(stream.0))?))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add!(module, classes: DeviceType, PyDevice, PyStream, ThreadLocalStream, StreamContext);
    crate::add!(module, functions: default_device, set_default_device, is_available, device_count, device_info);
    crate::add!(module, functions: stream, default_stream, set_default_stream, new_stream, new_thread_local_stream);
    crate::add!(module, functions: clear_streams, synchronize);
    for name in ["cpu", "gpu", "auto"] {
        module.add(name, module.py().get_type::<DeviceType>().getattr(name)?)?;
    }
    Ok(())
}
