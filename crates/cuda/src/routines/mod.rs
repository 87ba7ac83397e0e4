//! The routines, on hand-written kernels and NVIDIA's libraries.

pub(crate) mod attention;
mod conv;
mod cublas;
mod cudnn;
pub(crate) mod custom;
mod fft;
mod index;
mod linalg;
pub(crate) mod linear;
mod low_rank;
mod matmul;
mod order;
mod quantized;
mod scan;
mod scatter;
mod small_gemm;

use unipool_codegen::custom::Arguments;
use unipool_ir::{Dtype, Layout, Result, Routine, error};
use unipool_runtime::{Launch, Operand, Verdict};

use self::index::IndexPairs;
use crate::device::Device;
use crate::driver::Handle;
use crate::launcher::Launcher;
use crate::report::Report;

/// A queue's handles and plans in NVIDIA's libraries, each made when first needed.
#[derive(Default)]
pub(crate) struct Vendors {
    cublas: cublas::State,
    cudnn: cudnn::State,
    cufft: fft::Plans,
    cusolver: linalg::State,
}

/// An object of one of NVIDIA's libraries, destroyed when dropped.
struct Owned {
    handle: Handle,
    destroy: unsafe extern "C" fn(Handle) -> i32,
}

impl Owned {
    /// # Safety
    /// `destroy` must be the way to end what `create` makes.
    unsafe fn new(
        create: impl FnOnce(*mut Handle) -> i32,
        destroy: unsafe extern "C" fn(Handle) -> i32,
    ) -> Option<Self> {
        let mut handle = 0;
        (create(&mut handle) == 0).then(|| Self { handle, destroy })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: see `new`.
        unsafe { (self.destroy)(self.handle) };
    }
}

/// For calls that may be refused, in which case a kernel of our own does the work.
fn accepted(status: i32) -> Option<()> {
    (status == 0).then_some(())
}

/// Whether TF32 would make so many multiplications faster. Fewer take as long as their launch, and keep their digits.
fn gains_from_tf32(multiplications: usize) -> bool {
    multiplications >= 1 << 24
}

pub(crate) fn supports(device: &Device, routine: &Routine, operands: &[(Dtype, &Layout)]) -> bool {
    match routine {
        Routine::Attention(_) => attention::supports(device, operands),
        Routine::QuantizedAttention(..) => attention::supports_packed(device, operands),
        &Routine::MixedMatmul { tf32, .. } => low_rank::supports(device, tf32, operands),
        Routine::Fft(_) => fft::is_available(),
        Routine::AttentionGradient(_) => attention::supports_gradient(device, operands),
        &Routine::QuantizedMatmul(format) => quantized::supports(device, format, operands),
        &Routine::GatherQuantizedMatmul(format) => quantized::supports_gathered(device, format, operands),
        &Routine::GatherQuantizedMatmulUntransposed(format) => {
            quantized::supports_untransposed(format, operands)
        }
        Routine::SequentialSum => false,
        &Routine::Linalg(op) => linalg::supports(op, operands),
        _ => true,
    }
}

pub(crate) fn launch(on: Launcher, routine: &Routine, launch: Launch) -> Result<Option<Verdict>> {
    let Launch { inputs, outputs, .. } = launch;
    let output = &outputs[0];
    let checked = |index: &Operand, run: &dyn Fn(&Report) -> Result<()>| {
        let report = Report::new(on.device)?;
        run(&report).map(|()| Some(report.verdict(index.dtype.is_signed())))
    };
    // For a product, whose first input has the terms along its last axis.
    let in_tf32 = |allowed: bool| {
        allowed
            && gains_from_tf32(
                output.layout.size().saturating_mul(inputs[0].layout.shape[inputs[0].layout.shape.len() - 1]),
            )
    };
    match (routine, inputs) {
        (&Routine::Gather(axes), [source, indices @ ..]) => {
            return checked(&indices[0], &|report| index::gather(on, axes, source, indices, output, report));
        }
        (&Routine::Scatter { axes, combine }, [updates, indices @ ..]) => {
            return checked(&indices[0], &|report| {
                scatter::scatter(on, axes, combine, updates, indices, output, report)
            });
        }
        (&Routine::GatherMatmul { tf32 }, [a, b, left, right]) => {
            return checked(left, &|report| {
                matmul::gathered(on, in_tf32(tf32), [a, b], [left, right], output, report)
            });
        }
        (&Routine::SegmentedMatmul { tf32 }, [a, b, segments]) => {
            return checked(segments, &|report| {
                matmul::segmented(on, in_tf32(tf32), [a, b], segments, output, report)
            });
        }
        (&Routine::GatherQuantizedMatmul(format), [_, left, ..]) => {
            return checked(left, &|report| quantized::gathered(on, format, launch, report));
        }
        (&Routine::GatherQuantizedMatmulUntransposed(format), [_, left, ..]) => {
            return checked(left, &|report| quantized::untransposed(on, format, launch, report));
        }
        (&Routine::Linalg(op), _) => return linalg::launch(on, op, launch),
        (Routine::AttentionGradient(settings), _) => attention::gradient(on, settings, inputs, outputs),
        (Routine::Custom(kernel), _) => custom::run(on, Arguments { kernel, inputs, outputs }),
        (&Routine::Matmul { tf32 }, _) => matmul::multiply(on, in_tf32(tf32), launch),
        (Routine::MixedMatmul { .. }, [a, b]) => low_rank::multiply(on, a, b, output),
        (Routine::Conv(conv), [a, b]) => conv::convolve(on, conv, a, b, output),
        (&Routine::QuantizedAttention(ref settings, format), _) => {
            attention::attend_packed(on, settings, format, inputs, output)
        }
        (Routine::Attention(settings), _) => attention::attend(on, settings, inputs, output),
        (&Routine::QuantizedMatmul(format), _) => quantized::multiply(on, format, launch),
        (Routine::Fft(fft), [input]) => fft::transform(on, fft, input, output),
        (&Routine::Scan { op, axis, reverse, inclusive }, [input]) => {
            scan::scan(on, scan::Scan { op, reverse, inclusive }, axis, input, output)
        }
        (&(Routine::Sort { indices } | Routine::Partition { indices, .. }), [input]) => {
            order::sort(on, indices, input, output)
        }
        (&Routine::SearchSorted { right }, [rows, values]) => order::search(on, right, rows, values, output),
        _ => Err(error!(Runtime, "[cuda] There is no kernel for {}.", unipool_ir::variant_name(routine))),
    }?;
    Ok(None)
}
