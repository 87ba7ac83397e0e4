//! Launches a stream's kernels.

use std::ffi::CStr;
use std::sync::Arc;

use smallvec::SmallVec;
use unipool_codegen::{Divisor, WORKGROUP, schedule};
use unipool_ir::{Fused, Kernel, Result, Scalar, Walk, ensure};
use unipool_runtime::{Fence, Launch, Memory, Operand, Queue, Scratch, Verdict};

use crate::device::Device;
use crate::driver::Handle;
use crate::event::Stream;
use crate::memory::{Allocation, address};
use crate::routines::{self, Vendors};
use crate::source::Module;
use crate::transfer::Staging;

/// The one argument of a kernel: a structure of 64-bit fields.
#[derive(Clone, Default)]
pub(crate) struct Arguments(SmallVec<[u64; 64]>);

impl Arguments {
    pub(crate) fn words(mut self, words: impl IntoIterator<Item = u64>) -> Self {
        self.0.extend(words);
        self
    }

    pub(crate) fn sizes(self, sizes: impl IntoIterator<Item = usize>) -> Self {
        self.words(sizes.into_iter().map(|size| size as u64))
    }

    /// The address of each operand's first element, or null.
    pub(crate) fn arrays<const N: usize>(self, operands: [Option<&Operand>; N]) -> Self {
        self.words(operands.map(|operand| operand.map_or(0, address)))
    }

    pub(crate) fn divisor(self, value: usize) -> Self {
        let Divisor { magic, shift } = Divisor::new(value);
        self.words([value as u64, magic.into(), shift.into()])
    }

    /// A walk of [`rank`] axes.
    pub(crate) fn walk(self, walk: &Walk) -> Self {
        (0..rank(walk)).fold(self, |arguments, axis| {
            let strides =
                walk.strides.iter().map(|strides| strides.get(axis).map_or(0, |&stride| stride as u64));
            arguments.divisor(walk.shape.get(axis).copied().unwrap_or(1)).words(strides)
        })
    }
}

/// The axes of a walk in a kernel, which cannot have none.
pub(crate) fn rank(walk: &Walk) -> usize {
    walk.shape.len().max(1)
}

/// What a routine needs to run: a stream, whose context is current, and scratch memory.
#[derive(Clone, Copy)]
pub(crate) struct Launcher<'a> {
    pub stream: &'a Stream,
    pub vendors: &'a Vendors,
    pub scratch: &'a dyn Scratch,
}

impl Launcher<'_> {
    pub(crate) fn fused(self, fused: &Fused, inputs: &[Operand], outputs: &[Operand]) -> Result<()> {
        let device = self.stream.device;
        schedule(fused, inputs, outputs, &device.machine, self.scratch, &mut |dispatch| {
            let mut arguments = Arguments::default()
                .sizes(dispatch.windows.iter().map(|window| window.bytes.start))
                .words(dispatch.constants().iter().map(|constant| constant.bits()));
            let mut half_full = false;
            dispatch.variant.arguments(|argument| {
                let value = dispatch.argument(argument) as u64;
                match arguments.0.last_mut() {
                    Some(word) if half_full => *word = *word & 0xffff_ffff | value << 32,
                    _ => arguments.0.push(value),
                }
                half_full = !half_full && !dispatch.variant.wide;
            });
            let function = device.generated(&dispatch.variant)?;
            self.start(function, [dispatch.groups, dispatch.parts], dispatch.threads(), &arguments)
        })
    }

    /// Copies the elements of one operand to another of its shape, converting them.
    pub(crate) fn copy(self, from: &Operand, to: &Operand) -> Result<()> {
        let copy = Fused::copy(&to.layout.shape, from.dtype, to.dtype);
        self.fused(&copy, std::slice::from_ref(from), std::slice::from_ref(to))
    }

    /// Fills an operand with zeros.
    pub(crate) fn clear(self, array: &Operand) -> Result<()> {
        let fill = Fused::fill(&array.layout.shape, Scalar::from_i128(0, array.dtype));
        self.fused(&fill, &[], std::slice::from_ref(array))
    }

    /// Runs a hand-written kernel on `blocks` of `threads`.
    pub(crate) fn blocks(
        self,
        module: &Module,
        name: &CStr,
        blocks: usize,
        threads: usize,
        arguments: &Arguments,
    ) -> Result<()> {
        self.start(self.stream.device.hand_written(module, name)?, [blocks, 1], threads, arguments)
    }

    /// Runs a hand-written kernel on at least `threads`, in blocks of [`WORKGROUP`].
    pub(crate) fn threads(
        self,
        module: &Module,
        name: &CStr,
        threads: usize,
        arguments: &Arguments,
    ) -> Result<()> {
        self.blocks(module, name, threads.div_ceil(WORKGROUP), WORKGROUP, arguments)
    }

    fn start(
        self,
        function: Handle,
        [x, y]: [usize; 2],
        threads: usize,
        arguments: &Arguments,
    ) -> Result<()> {
        ensure!(i32::try_from(x).is_ok(), "[cuda] A kernel cannot have {x} blocks.");
        let (driver, stream, only) = (self.stream.device.driver, self.stream.handle, arguments.0.as_ptr());
        // SAFETY: the arguments are laid out as the kernel declares them, and the caller of
        // `Queue::launch` vouches for the memory that they name.
        let status = unsafe {
            (driver.cuLaunchKernel)(
                function,
                x as u32,
                y as u32,
                1,
                threads as u32,
                1,
                1,
                0,
                stream,
                &only,
                std::ptr::null(),
            )
        };
        driver.check(status, "launch a kernel")
    }
}

pub(crate) struct StreamQueue {
    vendors: Vendors,
    staging: Staging,
    stream: Stream,
}

impl StreamQueue {
    pub(crate) fn new(device: &'static Device) -> Result<Self> {
        Ok(Self { vendors: Vendors::default(), staging: Staging::default(), stream: Stream::new(device)? })
    }
}

impl Queue for StreamQueue {
    fn upload(&mut self, from: &[u8], to: &dyn Memory) -> Result<()> {
        self.staging.upload(&self.stream, from, Allocation::of(to).address)
    }

    unsafe fn launch(&mut self, launch: Launch<'_>, scratch: &dyn Scratch) -> Result<Option<Verdict>> {
        let _context = self.stream.device.enter();
        let launcher = Launcher { stream: &self.stream, vendors: &self.vendors, scratch };
        match launch.kernel {
            Kernel::Fused(fused) => launcher.fused(fused, launch.inputs, launch.outputs).map(|()| None),
            Kernel::Routine(routine) => {
                routines::launch(launcher, routine, launch.inputs, &launch.outputs[0])
            }
        }
    }

    fn fence(&mut self) -> Result<Arc<dyn Fence>> {
        Ok(Arc::new(self.stream.mark()?))
    }

    fn cuda_stream(&self) -> Option<usize> {
        Some(self.stream.handle)
    }
}
