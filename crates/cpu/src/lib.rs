//! The CPU back end of unipool: vectorised kernels on a pool of threads.
//!
//! `fused` interprets programs, and `routines` has a kernel for each fixed operation. Both are built from `loops`
//! over the scalar functions of `math`, and from `memory`, `simd` and `threads`.
//!
//! No result depends on timing, and only those of large factorisations on the number of threads.
//!
//! This crate is an implementation detail of `unipool` and makes no promise of stability.

mod fused;
mod loops;
mod math;
mod memo;
mod memory;
mod routines;
mod simd;
mod threads;

use unipool_ir::{Dtype, Kernel, Layout, Linear, Result};
use unipool_runtime::{Launch, Limits, Scratch};

pub use memory::copy_bytes;
pub use simd::simd_name;
pub use threads::{parallel_each, parallel_for, threads};

/// The bounds on fusion.
pub const LIMITS: Limits =
    Limits { operands: 16, instructions: 96, linear_rows: 256, summed_columns: 0, subpixel_channels: 16 };

/// Whether it runs `linear` as one kernel, on inputs and then outputs of these dtypes and layouts.
pub fn supports_linear(linear: &Linear, _operands: &[(Dtype, &Layout)]) -> bool {
    routines::linear::supports(linear)
}

/// Runs a launch to its end. Any number of threads may call this at once.
///
/// # Safety
/// The launch must keep the promises of [`Operand`](unipool_runtime::Operand), [`Launch`] and its
/// kernel, in host memory.
pub unsafe fn run(launch: Launch<'_>, scratch: &dyn Scratch) -> Result<()> {
    // SAFETY: each of these asks for the caller's promise and no more.
    unsafe {
        match launch.kernel {
            Kernel::Fused(fused) => fused::run(fused, launch, scratch),
            Kernel::Horizontal(horizontal) => fused::run_horizontal(horizontal, launch, scratch),
            Kernel::Routine(routine) => routines::run(routine, launch, scratch),
            Kernel::Linear(linear) => routines::linear::run(linear, launch, scratch),
        }
    }
}
