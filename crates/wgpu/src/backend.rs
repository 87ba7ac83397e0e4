//! The device as the runtime sees it.

use std::sync::Arc;

use unipool_codegen::{CHAIN, WORKGROUP};
use unipool_ir::{BinaryOp, Dtype, Expr, Fused, Instruction, Kernel, Layout, Program, Result, error};
use unipool_runtime::{Backend, Foreign, GpuInfo, Memory, Queue, Visibility};

use crate::device::Device;
use crate::memory::Allocation;
use crate::queue::Recorder;
use crate::{routines, wgsl};

/// The bytes that cross to or from private memory at a time.
pub(crate) const TRANSFER: usize = 32 << 20;

pub(crate) struct Gpu(pub Arc<Device>);

impl Gpu {
    fn supports_fused(&self, fused: &Fused, operands: &[(Dtype, &Layout)]) -> bool {
        let (device, steps) = (&self.0, &fused.program.instructions);
        let known = |step: &Instruction| match step.expr {
            Expr::Counter(_) if fused.counters.iter().any(|&axis| fused.shape[axis] > 1 << 31) => false,
            _ => {
                device.has(step.dtype) && step.expr.operands().all(|a| wgsl::knows(step.expr, steps[a].dtype))
            }
        };
        let moves_bits =
            matches!(steps[..], [only] if matches!(only.expr, Expr::Load(_) | Expr::Constant(_)));
        let totals = steps.iter().filter(|step| matches!(step.expr, Expr::Reduce(..))).count();
        let row_fits = |(dtype, layout): &(Dtype, &Layout)| {
            let span = layout.pick(fused.reduced.iter()).span().len();
            span * dtype.size() <= device.machine.window.unwrap_or(usize::MAX) / 4
        };
        let row = fused.reduced.select(&fused.shape).iter().product();
        (moves_bits || steps.iter().all(known))
            && operands.len() + totals <= device.bindings()
            && (!fused.program.revisits_rows() || (operands.iter().all(row_fits) && row <= 1 << 30))
            && (!device.software || turns(&fused.program, row) < 60_000)
    }
}

/// A bound on the turns that one thread takes through all its loops, for rows of this length.
fn turns(program: &Program, row: usize) -> usize {
    let own_loop = |step: &Instruction| match step.expr {
        Expr::Binary(BinaryOp::Power, ..) if step.dtype.is_integer() => 8 * step.dtype.size(),
        Expr::Binary(BinaryOp::Remainder, ..) if step.dtype.is_float() => 32,
        _ => 0,
    };
    let steps = if program.revisits_rows() {
        row.div_ceil(WORKGROUP) * (usize::from(program.stages()) + 1)
    } else {
        row.min(CHAIN)
    };
    steps * (1 + program.instructions.iter().map(own_loop).sum::<usize>())
}

impl Backend for Gpu {
    fn info(&self) -> &GpuInfo {
        &self.0.info
    }

    fn supports(&self, kernel: &Kernel, operands: &[(Dtype, &Layout)]) -> bool {
        // The pool rounds sizes up by as much as a sixteenth.
        let largest = self.0.limits.max_buffer_size / 17 * 16;
        operands.iter().all(|(dtype, layout)| (layout.span().end * dtype.size()) as u64 <= largest)
            && match kernel {
                Kernel::Fused(fused) => self.supports_fused(fused, operands),
                Kernel::Routine(routine) => routines::supports(&self.0, routine, operands),
            }
    }

    fn allocate(&self, bytes: usize, visibility: Visibility) -> Result<Box<dyn Memory>> {
        // wgpu clears its own buffers first, which is a waste where shared ones are as fast.
        let shared = visibility == Visibility::Shared || self.0.info.unified;
        Ok(Box::new(if shared {
            Allocation::shared(&self.0, bytes)
        } else {
            Allocation::private(&self.0, bytes)
        }?))
    }

    unsafe fn import(&self, memory: Foreign, bytes: usize) -> Result<Box<dyn Memory>> {
        match memory {
            // SAFETY: the caller keeps the bytes valid.
            Foreign::Host(start) => Ok(Box::new(unsafe { Allocation::imported(&self.0, start, bytes) }?)),
            Foreign::Cuda(_) => Err(error!(Value, "[wgpu] CUDA memory needs the CUDA back end.")),
        }
    }

    fn download(&self, from: &dyn Memory, to: &mut [u8]) -> Result<()> {
        let (device, from) = (&*self.0, Allocation::of(from));
        let copy_out = |shared: &Allocation, to: &mut [u8]| {
            let start = shared.host_address().expect("shared memory has an address");
            // SAFETY: the allocation holds that many bytes, and their writer has finished.
            to.copy_from_slice(unsafe { std::slice::from_raw_parts(start.as_ptr(), to.len()) });
        };
        if from.host_address().is_some() {
            copy_out(from, to);
            return Ok(());
        }
        let staging = Allocation::shared(device, to.len().min(TRANSFER).next_multiple_of(64))?;
        for (index, piece) in to.chunks_mut(TRANSFER).enumerate() {
            let submission = device.checked(|| {
                let mut encoder = device.raw.create_command_encoder(&Default::default());
                let (at, bytes) = ((index * TRANSFER) as u64, piece.len().next_multiple_of(4) as u64);
                encoder.copy_buffer_to_buffer(&from.buffer, at, &staging.buffer, staging.start as u64, bytes);
                crate::queue::submit(device, encoder, [&staging.buffer])
            })??;
            device.wait(&submission, None)?;
            copy_out(&staging, piece);
        }
        Ok(())
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(Recorder::new(self.0.clone())?))
    }
}
