//! The extension module behind `unipool.core`. It converts arguments and results, and has no array logic.
#![allow(
    unexpected_cfgs,
    reason = "`#[pymethods]` expands to a macro of `inventory`, which names systems that Rust may not know"
)]

mod arguments;
mod array;
mod callback;
mod compile;
mod control;
mod declare;
mod device;
mod distributed;
mod dtype;
mod entry;
mod enums;
mod error;
mod exchange;
mod export;
mod fast;
mod fft;
mod files;
mod inspect;
mod interpreter;
mod kernels;
mod linalg;
mod nn;
mod ops;
mod pool;
mod random;
mod results;
mod settings;
mod signals;
mod stream;
mod transforms;
mod tree;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;

/// Adds `classes` or `functions` to a module.
macro_rules! add {
    ($module:expr, classes: $($class:ty),+) => {
        $($module.add_class::<$class>()?;)+
    };
    ($module:expr, functions: $($function:path),+) => {
        $($module.add_function(wrap_pyfunction!($function, $module)?)?;)+
    };
}
pub(crate) use add;

/// Fills a module.
type Register = fn(&Bound<'_, PyModule>) -> PyResult<()>;

/// The modules inside `unipool.core`, with their docstrings.
const SUBMODULES: &[(&str, &str, Register)] = &[
    ("distributed", "Operations among the processes of a job.", distributed::register_all),
    ("fft", "Discrete Fourier transforms, in single precision.", fft::register),
    ("linalg", "Matrix factorisations, solvers and norms.", linalg::register),
    ("fast", "The building blocks of transformers.", fast::register_all),
    ("random", "Random numbers from Threefry-2x32, the same on every device.", random::register_all),
    ("_nn", "The formulas behind `unipool.nn` and `unipool.optimizers`.", nn::register),
    ("_pool", "What `unipool.pool` exports.", pool::register_pool),
];

/// Runs the `unipool` command, and returns its exit status.
#[pyfunction]
fn _run_command(py: Python<'_>, arguments: Vec<OsString>, executable: PathBuf, alias: PathBuf) -> i32 {
    py.detach(|| unipool_cli::run_in(Some(unipool_cli::Python { executable, alias }), arguments))
}

/// Checks a hostfile, and returns it as JSON with every field.
#[pyfunction]
fn _check_hostfile(path: PathBuf) -> PyResult<String> {
    unipool_cli::check_hostfile(&path).map_err(pyo3::exceptions::PyValueError::new_err)
}

/// Names folders in which to look for NVIDIA's libraries.
#[pyfunction]
fn _add_library_dirs(folders: Vec<PathBuf>) {
    unipool::bridge::cuda::add_library_dirs(folders);
}

/// The folder for what unipool can rebuild, if there is to be one.
#[pyfunction]
fn _cache_dir() -> Option<std::ffi::OsString> {
    unipool::bridge::cache_dir().map(Into::into)
}

/// Whether there is a GPU that itself runs Metal source. This opens it.
#[pyfunction]
fn _gpu_runs_metal(py: Python<'_>) -> bool {
    py.detach(unipool::bridge::gpu_runs_metal)
}

#[pymodule(gil_used = true)]
fn _unipool(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    interpreter::install(py)?;
    module.add("_version", env!("CARGO_PKG_VERSION"))?;
    module.add("_MAX_RANK", unipool::MAX_RANK)?;
    add!(module, functions: _run_command, _check_hostfile, _cache_dir, _add_library_dirs, _gpu_runs_metal);
    module.add("AxisError", error::axis_error(py)?)?;
    dtype::register(module)?;
    device::register(module)?;
    stream::register(module)?;
    settings::register(module)?;
    pool::register_core(module)?;
    ops::register(module)?;
    array::register(module)?;
    transforms::register(module)?;
    control::register(module)?;
    compile::register(module)?;
    entry::register(module)?;
    files::register(module)?;
    export::register(module)?;
    inspect::register(module)?;

    let machinery = py.import("importlib.machinery")?;
    for (name, doc, register) in SUBMODULES {
        let path = format!("unipool.core.{name}");
        let submodule = PyModule::new(py, &path)?;
        register(&submodule)?;
        submodule.setattr("__doc__", doc)?;
        submodule.setattr("__spec__", machinery.call_method1("ModuleSpec", (&path, py.None()))?)?;
        py.import("sys")?.getattr("modules")?.set_item(path, &submodule)?;
        module.add(name, submodule)?;
    }
    Ok(())
}

/// Graph nodes and jobs are small, short-lived and often freed by another thread, which glibc is slow at.
#[cfg(target_os = "linux")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
