//! The CPU back end of unipool: vectorised kernels on a pool of threads.
//!
//! No result depends on timing, and only those of large factorisations on the number of threads.
//!
//! This crate is an implementation detail of `unipool` and makes no promise of stability.

mod amx;
mod attention;
mod conv;
mod convert;
mod fft;
mod floats;
mod fused;
mod gather_quantized;
mod index;
mod linalg;
mod loops;
mod math;
mod matmul;
mod memory;
mod number;
mod random;
mod scan;
mod simd;
mod sort;
mod strided;
mod threads;
mod transpose;
mod vector;
mod weights;

use unipool_ir::{Kernel, Result, Routine, error};
use unipool_runtime::{Launch, Scratch};

pub use memory::copy_bytes;
pub use simd::simd_name;
pub use threads::{parallel_each, parallel_for, threads};

/// Runs a launch to its end. Any number of threads may call this at once.
///
/// # Safety
/// The launch must keep the promises of [`Operand`](unipool_runtime::Operand), [`Launch`] and its
/// kernel, in host memory.
pub unsafe fn run(launch: Launch<'_>, scratch: &dyn Scratch) -> Result<()> {
    // SAFETY: each of these asks for the caller's promise and no more.
    unsafe {
        let routine = match launch.kernel {
            Kernel::Fused(fused) => return fused::run(fused, launch, scratch),
            Kernel::Routine(routine) => routine,
        };
        match *routine {
            Routine::Matmul { .. } => matmul::matmul(launch, scratch),
            Routine::GatherMatmul { .. } => matmul::gather_matmul(launch, scratch),
            Routine::SegmentedMatmul { .. } => matmul::segmented_matmul(launch, scratch),
            Routine::Gather(axes) => index::gather(axes, launch),
            Routine::Scatter { axes, combine } => index::scatter(axes, combine, launch, scratch),
            Routine::Scan { op, axis, reverse, inclusive } => {
                scan::scan(op, axis, [reverse, inclusive], launch, scratch)
            }
            Routine::Sort { indices } => sort::sort(None, indices, launch, scratch),
            Routine::Partition { kth, indices } => sort::sort(Some(kth), indices, launch, scratch),
            Routine::SearchSorted { right } => sort::search_sorted(right, launch),
            Routine::Conv(ref conv) => conv::convolve(conv, launch, scratch),
            Routine::Fft(ref fft) => fft::transform(fft, launch, scratch),
            Routine::Attention(ref settings) => attention::attend(settings, launch, scratch),
            Routine::QuantizedMatmul(format) => weights::multiply_quantized(format, launch, scratch),
            Routine::GatherQuantizedMatmul(format) => gather_quantized::multiply(format, launch, scratch),
            Routine::AttentionGradient(_) | Routine::Custom(_) => {
                Err(error!(Runtime, "[eval] This kernel runs only on a GPU."))
            }
            Routine::RandomBits(words) => random::bits(words, launch),
            Routine::Linalg(op) => linalg::run(op, launch),
        }
    }
}
