//! Runs users' own kernels.

use unipool_ir::{CustomKernel, Fused, Parameter, Result, ensure};
use unipool_runtime::Operand;

use crate::launcher::Launcher;
use crate::memory::address;

pub(super) fn run(
    on: Launcher,
    kernel: &CustomKernel,
    inputs: &[Operand],
    outputs: &[Operand],
) -> Result<()> {
    let (function, driver) = (on.device.custom(&kernel.code, &kernel.entry)?, on.device.driver);
    for (output, value) in outputs.iter().zip(kernel.initial.iter().cycle()) {
        on.fused(
            &Fused::fill(&output.layout.shape, value.cast(output.dtype)),
            &[],
            std::slice::from_ref(output),
        )?;
    }
    let value = |parameter: &Parameter| {
        let mut words = [0; CustomKernel::MAX_RANK];
        match *parameter {
            Parameter::Input(input) => words[0] = address(&inputs[input]),
            Parameter::Output(output) => words[0] = address(&outputs[output]),
            Parameter::Scalar(scalar) => words[0] = scalar.bits(),
            Parameter::Shape(input) => {
                let lengths = bytemuck::cast_slice_mut::<u64, u32>(&mut words).iter_mut();
                lengths.zip(&inputs[input].layout.shape).for_each(|(word, &length)| *word = length as u32);
            }
            Parameter::Strides(input) => {
                words
                    .iter_mut()
                    .zip(&inputs[input].layout.strides)
                    .for_each(|(word, &stride)| *word = stride as u64);
            }
        }
        words
    };
    let values: Vec<_> = kernel.parameters.iter().map(value).collect();
    let pointers: Vec<*const u64> = values.iter().map(|words| words.as_ptr()).collect();
    // The driver reads as many parameters as the kernel has.
    if let Some(sizes) = on.device.parameter_sizes(function) {
        let (name, given) = (&kernel.entry, values.len());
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
    let CustomKernel { blocks: [x, y, z], threads: [across, down, deep], shared_memory, .. } = *kernel;
    if shared_memory > 0 {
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
            shared_memory,
            stream,
            pointers.as_ptr(),
            none,
        )
    };
    driver.check(
        status,
        &format!("launch {} on {:?} blocks of {:?} threads", kernel.entry, kernel.blocks, kernel.threads),
    )
}
