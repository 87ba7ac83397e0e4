//! The process's settings: TF32, and how arrays print.

use pyo3::prelude::*;

/// Whether float32 matrix products and convolutions use TF32 where the hardware has it.
#[pyfunction]
fn tf32() -> bool {
    unipool::tf32()
}

/// Sets `tf32` for operations recorded from now on. It starts as `MLX_ENABLE_TF32`, or on.
#[pyfunction]
fn set_tf32(enabled: bool) {
    unipool::set_tf32(enabled);
}

#[pyfunction]
fn _print_precision() -> Option<usize> {
    unipool::print_precision()
}

#[pyfunction]
fn _set_print_precision(decimals: Option<usize>) {
    unipool::set_print_precision(decimals);
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add!(module, functions: tf32, set_tf32, _print_precision, _set_print_precision);
    Ok(())
}
