//! Switches that an environment variable sets at first, and a call later.

use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Whether the variable is set to anything but `0`; `default` if it is unset or empty.
pub(crate) fn environment_flag(name: &str, default: bool) -> AtomicBool {
    AtomicBool::new(
        std::env::var_os(name).filter(|value| !value.is_empty()).map_or(default, |value| value != "0"),
    )
}

static TF32: LazyLock<AtomicBool> = LazyLock::new(|| environment_flag("MLX_ENABLE_TF32", true));

/// Whether `float32` matrix products and convolutions use TF32 where the hardware has it.
pub fn tf32() -> bool {
    TF32.load(Relaxed)
}

/// Sets [`tf32`] for operations recorded from now on. It starts as `MLX_ENABLE_TF32`, or on.
pub fn set_tf32(enabled: bool) {
    TF32.store(enabled, Relaxed);
}
