//! Starts generated and hand-written kernels.

use std::cell::RefCell;
use std::ffi::CStr;

use unipool_codegen::{WORKGROUP, schedule, temporary};
use unipool_ir::{Fused, Layout, Result, Scalar};
use unipool_runtime::{Operand, Scratch};

use crate::arguments::{Argument, Arguments, Packed};
use crate::device::Device;
use crate::driver::{Address, Handle};
use crate::graph::{Function, Grid};
use crate::memory::Allocation;
use crate::routines::Vendors;
use crate::sequence::Sequence;
use crate::source::Module;

/// What a routine needs to run: a stream, whose context is current, and scratch memory.
#[derive(Clone, Copy)]
pub(crate) struct Launcher<'a> {
    pub device: &'static Device,
    pub vendors: &'a Vendors,
    pub scratch: &'a dyn Scratch,
    pub sequence: &'a RefCell<Sequence>,
}

impl<'a> Launcher<'a> {
    /// The stream, for another library's work to follow the kernels so far.
    pub(crate) fn stream(self) -> Handle {
        self.sequence.borrow_mut().flushed().handle
    }

    /// Scratch memory for a library.
    pub(crate) fn workspace(self, bytes: usize) -> Result<Address> {
        Ok(Allocation::of(self.scratch.allocate(bytes.max(1))?).address)
    }

    pub(crate) fn fused(self, fused: &Fused, inputs: &[Operand], outputs: &[Operand]) -> Result<()> {
        let device = self.device;
        schedule(fused, inputs, outputs, &device.machine, self.scratch, &mut |dispatch| {
            let arguments = Arguments::of_dispatch(&dispatch);
            let function = device.generated(&dispatch.variant)?;
            self.start(function, [dispatch.groups, dispatch.parts], dispatch.threads(), 0, &arguments)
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

    /// The operand, or a copy if it is not contiguous.
    pub(crate) fn contiguous(self, operand: &Operand<'a>) -> Result<Operand<'a>> {
        if operand.layout.is_contiguous() { Ok(operand.clone()) } else { self.padded(operand, 1) }
    }

    /// A contiguous copy, with zeros added to make its last axis a multiple of `step`.
    pub(crate) fn padded(self, operand: &Operand, step: usize) -> Result<Operand<'a>> {
        let (mut shape, last) = (operand.layout.shape.clone(), operand.layout.shape.len() - 1);
        let length = shape[last];
        shape[last] = length.next_multiple_of(step);
        let whole = temporary(self.scratch, operand.dtype, &shape)?;
        let part = |offset, length| {
            let mut layout = Layout { offset, ..whole.layout.clone() };
            layout.shape[last] = length;
            Operand { layout, ..whole }
        };
        if shape[last] > length {
            self.clear(&part(length, shape[last] - length))?;
        }
        self.copy(operand, &part(0, length)).map(|()| whole)
    }

    /// Runs a hand-written kernel on a grid of blocks, each with `shared` bytes of dynamic shared memory.
    pub(crate) fn grid(
        self,
        module: &Module,
        name: &'static CStr,
        blocks: [usize; 2],
        threads: usize,
        shared: usize,
        arguments: &impl Argument,
    ) -> Result<()> {
        let packed = Packed::new(arguments);
        self.start(self.device.hand_written(module, name, &packed)?, blocks, threads, shared, &packed.words)
    }

    /// Runs a hand-written kernel on `blocks` of `threads`.
    pub(crate) fn blocks(
        self,
        module: &Module,
        name: &'static CStr,
        blocks: usize,
        threads: usize,
        arguments: &impl Argument,
    ) -> Result<()> {
        self.grid(module, name, [blocks, 1], threads, 0, arguments)
    }

    /// Runs a hand-written kernel on at least `threads`, in blocks of [`WORKGROUP`].
    pub(crate) fn threads(
        self,
        module: &Module,
        name: &'static CStr,
        threads: usize,
        arguments: &impl Argument,
    ) -> Result<()> {
        self.blocks(module, name, threads.div_ceil(WORKGROUP), WORKGROUP, arguments)
    }

    /// Runs a kernel on a grid of blocks, each with `shared` bytes of dynamic shared memory.
    pub(crate) fn start(
        self,
        function: Function,
        blocks: [usize; 2],
        threads: usize,
        shared: usize,
        arguments: &Arguments,
    ) -> Result<()> {
        let grid = Grid::new(blocks, threads, shared)?;
        // SAFETY: the arguments are laid out as the kernel declares them, and the caller of
        // `Queue::launch` vouches for the memory that they name.
        unsafe { self.sequence.borrow_mut().push(function, grid, arguments.as_words()) }
    }
}
