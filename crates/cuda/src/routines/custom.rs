//! Runs users' own kernels.

use unipool_codegen::custom::{Arguments, Instance, Parameter, Target};
use unipool_ir::{CustomCode, CustomKernel, Fused, Result, ensure, error};

use crate::compile::Compiler;
use crate::graph::Grid;
use crate::launcher::Launcher;
use crate::memory::address;

/// A block of up to so many threads may have all the registers that a thread can.
const UNCROWDED_THREADS: usize = 256;
/// The most blocks along each axis of a grid, and threads along each axis of a block.
const MOST_BLOCKS: [usize; 3] = [i32::MAX as usize, 65535, 65535];
const MOST_THREADS: [usize; 3] = [1024, 1024, 64];

pub(super) fn run(on: Launcher, arguments: Arguments) -> Result<()> {
    let (kernel, grid) = (arguments.kernel, grid(arguments.kernel)?);
    for (output, value) in arguments.outputs.iter().zip(kernel.initial.iter().cycle()) {
        on.fused(
            &Fused::fill(&output.layout.shape, value.cast(output.dtype)),
            &[],
            std::slice::from_ref(output),
        )?;
    }
    if let CustomCode::Image { image, .. } = &*kernel.code {
        return run_precompiled(on, image, grid, arguments);
    }
    let operands = (0..kernel.inputs.len())
        .map(Parameter::Input)
        .chain((0..kernel.outputs.len()).map(Parameter::Output));
    let is_aligned =
        |parameter| arguments.operand(parameter).is_none_or(|operand| address(operand).is_multiple_of(16));
    let aligned = operands.zip(0..64).map(|(parameter, bit)| u64::from(is_aligned(parameter)) << bit).sum();
    let (function, parameters) = on.device.custom(Instance::new(kernel), target(kernel, aligned))?;
    // SAFETY: the words are laid out as the program's one parameter, which it asserts of their number. What the
    // kernel does with them is its author's to get right.
    unsafe { on.sequence.borrow_mut().push(function, grid, &arguments.pack(&parameters, address)) }
}

/// Compiles a user's source for GPUs of `capability`, with or without one at hand, and gives the image.
pub fn compile_custom(kernel: &CustomKernel, capability: i32) -> Result<Vec<u8>> {
    let code =
        kernel.code.source().ok_or_else(|| error!(Value, "[cuda] {:?} is compiled already.", kernel.code))?;
    Compiler::new(capability)?.for_user(code, &Instance::new(kernel).program(target(kernel, u64::MAX)).text)
}

/// Only what a program's text depends on may tell targets apart, or it would be compiled again.
fn target(kernel: &CustomKernel, aligned: u64) -> Target {
    if !kernel.code.is_metal() {
        return Target::Cuda { threads: CustomKernel::MAX_THREADS, aligned: 0 };
    }
    let threads = kernel.group.iter().product::<usize>().next_power_of_two().max(UNCROWDED_THREADS);
    let unused = u64::MAX.unbounded_shl((kernel.inputs.len() + kernel.outputs.len()) as u32);
    Target::Cuda { threads, aligned: aligned & !unused }
}

/// A Metal kernel finds its own place from flat indices, since CUDA's other axes are short.
fn grid(kernel: &CustomKernel) -> Result<Grid> {
    let volume = |sizes: [usize; 3]| sizes.into_iter().fold(1, usize::saturating_mul);
    let laid_out = |sizes| if kernel.code.is_metal() { [volume(sizes), 1, 1] } else { sizes };
    let (blocks, threads) = (laid_out(kernel.groups()), laid_out(kernel.group));
    let fits = |axis: usize| blocks[axis] <= MOST_BLOCKS[axis] && threads[axis] <= MOST_THREADS[axis];
    if !(0..3).all(fits) || volume(threads) > CustomKernel::MAX_THREADS {
        return Err(error!(
            Runtime,
            "[cuda] Cannot launch {:?} on {blocks:?} blocks of {threads:?} threads.", kernel.code
        ));
    }
    let [blocks, threads] = [blocks, threads].map(|sizes| sizes.map(|size| size as u32));
    Ok(Grid { blocks, threads, shared: kernel.shared_memory as u32 })
}

/// Its parameters are its own rather than one structure, so it cannot join a run of kernels.
fn run_precompiled(on: Launcher, image: &[u8], grid: Grid, arguments: Arguments) -> Result<()> {
    let Arguments { kernel, inputs, outputs } = arguments;
    let (function, driver, name) =
        (on.device.precompiled(kernel.code, image)?, on.device.driver, kernel.code.name());
    let numbers = kernel.inputs.iter().filter_map(|input| Some(input.number()?.bits()));
    // The driver reads as many bytes as a parameter has.
    let padded = |word| std::array::from_fn(|index| if index == 0 { word } else { 0 });
    let values: Vec<[u64; 10]> =
        inputs.iter().chain(outputs).map(address).chain(numbers).map(padded).collect();
    let pointers: Vec<*const u64> = values.iter().map(|words| words.as_ptr()).collect();
    if let Some(sizes) = on.device.parameter_sizes(function) {
        let given = values.len();
        ensure!(
            sizes.len() == given,
            "[cuda] The kernel {name} has {} parameters, not {given}.",
            sizes.len()
        );
        ensure!(
            sizes.iter().all(|&size| size <= size_of_val(&values[0])),
            "[cuda] A parameter of {name} is too large."
        );
    }
    let Grid { blocks: [x, y, z], threads: [across, down, deep], shared } = grid;
    if shared > 0 {
        on.device.allow_shared_memory(function)?;
    }
    // SAFETY: there is a value for each parameter. What the kernel does with them is its author's to get right.
    let status = unsafe {
        let (stream, none) = (on.stream(), std::ptr::null());
        (driver.cuLaunchKernel)(
            function,
            x,
            y,
            z,
            across,
            down,
            deep,
            shared,
            stream,
            pointers.as_ptr(),
            none,
        )
    };
    driver.check(status, &format!("launch {name} on {:?} blocks of {:?} threads", grid.blocks, grid.threads))
}
