//! The device as the runtime sees it.

use parking_lot::Mutex;
use unipool_codegen::{CHAIN, WORKGROUP};
use unipool_ir::UnaryOp::{Cos, Digamma, ErfInv, Erfc, I0, I1, Lgamma, Sin, Tan};
use unipool_ir::{
    AxisSet, BinaryOp, Dtype, Expr, Fused, Instruction, Kernel, Layout, Program, Result, error,
};
use unipool_runtime::{Backend, Foreign, GpuInfo, Memory, Queue, Visibility};

use crate::device::Device;
use crate::memory::{Allocation, Placement};
use crate::operand::can_bind;
use crate::queue::Recorder;
use crate::{routines, transfer};

/// Private memory of up to this size is one that the CPU can read by itself. A copy by the device would wait
/// for all its work, so reading a model's token would wait for the next.
const MAX_DIRECT_READ: usize = 256;

pub(crate) struct Gpu {
    device: &'static Device,
    downloads: Mutex<Recorder>,
}

impl Gpu {
    pub(crate) fn new(device: &'static Device) -> Self {
        Self { device, downloads: Mutex::new(Recorder::new(device)) }
    }

    fn supports_fused(&self, fused: &Fused, operands: &[(Dtype, &Layout)]) -> bool {
        let (device, steps) = (self.device, &fused.program.instructions);
        let is_long = |axes: &AxisSet| axes.select(&fused.shape).iter().product::<usize>() > 1 << 31;
        let known = |step: &Instruction| match step.expr {
            Expr::Counter(_) if fused.counters.iter().any(is_long) => false,
            expr => device.has(step.dtype) && has_function(expr, step.dtype),
        };
        let moves_bits =
            matches!(steps[..], [only] if matches!(only.expr, Expr::Load(_) | Expr::Constant(_)));
        let totals = steps.iter().filter(|step| matches!(step.expr, Expr::Reduce(..))).count();
        let row = fused.reduced.iter().map(|axis| fused.shape[axis]).product();
        let is_cut = window(device, fused, operands.iter().copied()) == device.profile.page;
        let spans = || operands.iter().map(|(dtype, layout)| (layout.span().len(), dtype.size()));
        (moves_bits || steps.iter().all(known))
            && operands.len() + totals <= device.bindings()
            && (is_cut || can_bind(device, spans()))
            && (!fused.program.revisits_rows() || row <= 1 << 30)
            && (!device.profile.software || turns(&fused.program, row) < 60_000)
    }
}

/// The bytes of an operand that one dispatch of `fused` may reach: one binding's, unless it revisits
/// rows that are too long for that.
pub(crate) fn window<'a>(
    device: &Device,
    fused: &Fused,
    mut operands: impl Iterator<Item = (Dtype, &'a Layout)>,
) -> usize {
    let page = device.profile.page;
    let too_long = |(dtype, layout): (Dtype, &Layout)| {
        let reach = |axis: usize| (layout.shape[axis] - 1) * layout.strides[axis].unsigned_abs();
        fused.reduced.iter().map(reach).sum::<usize>() * dtype.size() >= page / 4
    };
    if fused.program.revisits_rows() && operands.any(too_long) { usize::MAX } else { page }
}

/// Whether the shaders' library can compute `expr`, whose result has `dtype`.
pub(crate) fn has_function(expr: Expr, dtype: Dtype) -> bool {
    dtype != Dtype::F64 || !matches!(expr, Expr::Unary(Erfc | Lgamma | Digamma | I0 | I1, _))
}

/// A bound on the turns that one thread takes through all its loops, for rows of this length.
fn turns(program: &Program, row: usize) -> usize {
    let own_loop = |step: &Instruction| match step.expr {
        Expr::Binary(BinaryOp::Power, ..) if step.dtype.is_integer() => 8 * step.dtype.size(),
        Expr::Binary(BinaryOp::Remainder, ..) if step.dtype == Dtype::F64 => 190,
        Expr::Binary(BinaryOp::Remainder, ..) if step.dtype.is_float() => 32,
        Expr::Binary(BinaryOp::Power, ..) | Expr::Unary(Sin | Cos | Tan | ErfInv, _)
            if step.dtype == Dtype::F64 =>
        {
            8
        }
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
        &self.device.info
    }

    fn supports(&self, kernel: &Kernel, operands: &[(Dtype, &Layout)]) -> bool {
        // An import may start up to 64 KiB into its buffer, and a part of a slab up to 16 MiB.
        let reach = self.device.largest_buffer() - (1 << 16) - (1 << 24);
        operands.iter().all(|(dtype, layout)| layout.span().end * dtype.size() <= reach)
            && match kernel {
                Kernel::Fused(fused) => self.supports_fused(fused, operands),
                Kernel::Horizontal(horizontal) => {
                    let stores = horizontal.members.len() * horizontal.program().stores.len();
                    let (inputs, outputs) = operands.split_at(operands.len() - stores);
                    let mut members = horizontal.split(inputs, outputs);
                    members.all(|(fused, inputs, outputs)| {
                        self.supports_fused(fused, &[inputs, outputs].concat())
                    })
                }
                Kernel::Routine(routine) => routines::supports(self.device, routine, operands),
                Kernel::Linear(linear) => routines::linear::supports(self.device, linear, operands),
            }
    }

    fn allocate(&self, bytes: usize, visibility: Visibility) -> Result<Box<dyn Memory>> {
        let place = |placement| Allocation::new(self.device, bytes, placement);
        Ok(Box::new(match visibility {
            Visibility::Shared => place(Placement::Shared),
            // An integrated GPU may call only a small part of the memory its own.
            Visibility::Private if self.device.info.unified => {
                place(Placement::Private).or_else(|_| place(Placement::Shared))
            }
            Visibility::Private if bytes > MAX_DIRECT_READ => place(Placement::Private),
            // The aperture is small on most cards.
            Visibility::Private => place(Placement::Aperture).or_else(|_| place(Placement::Private)),
        }?))
    }

    unsafe fn import(&self, memory: Foreign, bytes: usize) -> Result<Box<dyn Memory>> {
        match memory {
            // SAFETY: the caller keeps the bytes valid.
            Foreign::Host(start) => Ok(Box::new(unsafe { Allocation::imported(self.device, start, bytes) }?)),
            Foreign::Cuda(_) => Err(error!(Value, "[wgpu] CUDA memory needs the CUDA back end.")),
        }
    }

    fn download(&self, from: &dyn Memory, to: &mut [u8]) -> Result<()> {
        match from.host_address() {
            // SAFETY: the allocation holds that many bytes, and their writer has finished.
            Some(start) => unsafe { start.as_ptr().copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) },
            None => transfer::download(&mut self.downloads.lock(), Allocation::of(from), to)?,
        }
        Ok(())
    }

    fn set_wired_limit(&self, bytes: usize) -> usize {
        self.device.wired.as_ref().map_or(0, |wired| wired.lock().set_limit(bytes))
    }

    fn queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(Recorder::new(self.device)))
    }
}
