//! The operations that have kernels of their own.

mod attention;
mod conv;
mod custom;
mod fft;
mod index;
mod linalg;
mod matmul;
mod scan;
mod sort;
mod weights;

use unipool_ir::{Result, Routine, error};
use unipool_runtime::{Launch, Scratch};

pub(crate) use self::weights::linear;

/// # Safety
/// As for [`crate::run`].
pub(crate) unsafe fn run(routine: &Routine, launch: Launch<'_>, scratch: &dyn Scratch) -> Result<()> {
    // SAFETY: each of these asks for the caller's promise and no more.
    unsafe {
        match *routine {
            Routine::Matmul { .. } => matmul::matmul(launch, scratch),
            Routine::GatherMatmul { .. } => matmul::gather_matmul(launch, scratch),
            Routine::SegmentedMatmul { .. } => matmul::segmented_matmul(launch, scratch),
            Routine::Gather(axes) => index::gather(axes, launch),
            Routine::Scatter { axes, combine } => index::scatter(axes, combine, launch, scratch),
            Routine::Scan { op, axis, reverse, inclusive } => {
                scan::scan(op, axis, [reverse, inclusive], launch, scratch)
            }
            Routine::SequentialSum => {
                scan::sequential_sum(launch);
                Ok(())
            }
            Routine::Sort { indices } => sort::sort(None, indices, launch, scratch),
            Routine::Partition { kth, indices } => sort::sort(Some(kth), indices, launch, scratch),
            Routine::SearchSorted { right } => sort::search_sorted(right, launch),
            Routine::Conv(ref conv) => conv::convolve(conv, launch, scratch),
            Routine::Fft(ref fft) => fft::transform(fft, launch, scratch),
            Routine::Attention(ref settings) => attention::attend(settings, None, launch, scratch),
            Routine::QuantizedAttention(ref settings, format) => {
                attention::attend(settings, Some(format), launch, scratch)
            }
            Routine::QuantizedMatmul(format) => weights::multiply_quantized(format, launch, scratch),
            Routine::GatherQuantizedMatmul(format) => weights::multiply_gathered_quantized(format, launch),
            Routine::GatherQuantizedMatmulUntransposed(format) => {
                weights::multiply_untransposed(format, launch)
            }
            Routine::Custom(ref kernel) => custom::run(kernel, launch, scratch),
            Routine::AttentionGradient(ref settings) => attention::gradient(settings, launch, scratch),
            Routine::MixedMatmul { .. } => Err(error!(Runtime, "[eval] This kernel runs only on a GPU.")),
            Routine::RandomBits(_) => unreachable!("shape inference refuses it"),
            Routine::Linalg(op) => linalg::run(op, launch),
        }
    }
}
