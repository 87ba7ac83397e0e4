//! Runs users' Metal kernels, as native code from the system's C++ compiler. The cores share the threadgroups.

mod compile;
mod stacks;

use std::ptr::null_mut;

use unipool_codegen::custom::{Arguments, Instance};
use unipool_ir::{CustomKernel, Fused, Kernel, Result, error};
use unipool_runtime::{Launch, Operand, Scratch};

use crate::memo::memoized;
use crate::memory::Address;
use crate::threads::share_ranges;

/// Nothing tells how long a thread runs. These guesses, in cycles, err towards sharing.
const THREAD_CYCLES: usize = 50;
const FIBER_CYCLES: usize = 500;
const ELEMENT_CYCLES: usize = 10;

/// # Safety
/// As for [`crate::run`]; and the kernel must keep to its operands, for which its author answers.
pub(super) unsafe fn run(kernel: &CustomKernel, launch: Launch<'_>, scratch: &dyn Scratch) -> Result<()> {
    if !kernel.code.is_metal() {
        return Err(error!(Runtime, "[cuda_kernel] {:?} runs only on a stream of a CUDA GPU.", kernel.code));
    }
    let Launch { inputs, outputs, memo, .. } = launch;
    let find = || compile::compiled(&Instance::new(kernel));
    // A failure may be mended by the next time.
    let compiled = memoized(memo, || find().ok(), |known| known.map_or_else(find, Ok))?;
    for (output, value) in outputs.iter().zip(kernel.initial.iter().cycle()) {
        let fill = Kernel::Fused(Fused::fill(&output.layout.shape, value.cast(output.dtype)));
        // SAFETY: the output is one of the launch's, and the fill has its shape and dtype.
        unsafe { crate::run(Launch::new(&fill, &[], std::slice::from_ref(output)), scratch) }?;
    }
    let address = |operand: &Operand| Address::of(operand).ptr::<u8>().expose_provenance() as u64;
    let words = Arguments { kernel, inputs, outputs }.pack(&compiled.parameters, address);
    let groups: usize = kernel.groups().iter().product();
    let threads: usize = kernel.group.iter().product();
    let elements =
        inputs.iter().chain(outputs).map(|operand| operand.layout.size()).fold(0, usize::saturating_add);
    let thread_cycles = if compiled.has_fibers { FIBER_CYCLES } else { THREAD_CYCLES };
    let cycles = (elements / groups).saturating_mul(ELEMENT_CYCLES).saturating_add(threads * thread_cycles);
    share_ranges(groups, cycles, &|range| {
        // SAFETY: the words are the program's parameters, the groups are of its grid, and it gets stacks for all
        // threads of a group if it has fibers.
        let run = |stacks| unsafe {
            (compiled.entry)(words.as_ptr(), range.start as u32, range.end as u32, stacks)
        };
        if compiled.has_fibers {
            return stacks::lend(threads, run);
        }
        run(null_mut());
        Ok(())
    })
}
