//! Runs users' Metal kernels on a Mac. It goes to Metal itself, since wgpu dispatches only whole threadgroups.

use std::ptr::NonNull;
use std::sync::{Arc, LazyLock};

use objc2::available;
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
use objc2_foundation::NSString;
use objc2_metal::{
    MTLCommandBuffer, MTLCommandEncoder, MTLCompileOptions, MTLComputeCommandEncoder,
    MTLComputePipelineState, MTLDevice, MTLLibrary, MTLMathMode, MTLSize,
};
use unipool_codegen::KernelCache;
use unipool_codegen::custom::{Arguments, Instance, Parameter, Target, compile_error};
use unipool_ir::{Fused, Language, MathMode, Result, ensure, error};
use unipool_runtime::{Scratch, count_compilation};

use crate::device::Device;
use crate::memory::Allocation;
use crate::queue::Recorder;

struct Pipeline {
    state: Retained<ProtocolObject<dyn MTLComputePipelineState>>,
    /// Each has the buffer of its place.
    parameters: Vec<Parameter>,
}

pub(crate) fn launch(recorder: &mut Recorder, arguments: Arguments, scratch: &dyn Scratch) -> Result<()> {
    // A process has one GPU, and Metal keeps what it compiles on disk by itself.
    static PIPELINES: LazyLock<KernelCache<Instance, Arc<Pipeline>>> = LazyLock::new(KernelCache::default);
    let (kernel, instance) = (arguments.kernel, Instance::new(arguments.kernel));
    let pipeline = PIPELINES
        .get(&instance, || autoreleasepool(|_| compile(recorder.device, &instance)).map(Arc::new))?;
    let most = pipeline.state.maxTotalThreadsPerThreadgroup();
    ensure!(
        kernel.group.iter().product::<usize>() <= most,
        "[metal_kernel] A threadgroup of {:?} has at most {most} threads here, not {:?}.",
        kernel.code,
        kernel.group
    );
    for (output, value) in arguments.outputs.iter().zip(kernel.initial.iter().cycle()) {
        let fill = Fused::fill(&output.layout.shape, value.cast(output.dtype));
        recorder.fused(&fill, &[], std::slice::from_ref(output), scratch)?;
    }
    let commands = recorder.commands(0)?;
    autoreleasepool(|_| {
        // Metal orders this encoder among the others by the buffers that they share.
        let encoder =
            commands.between_passes().raw_command_buffer().and_then(|buffer| buffer.computeCommandEncoder());
        let encoder =
            encoder.ok_or_else(|| error!(Runtime, "[metal_kernel] Metal refused to record a kernel."))?;
        encoder.setComputePipelineState(&pipeline.state);
        for (index, &parameter) in pipeline.parameters.iter().enumerate() {
            if let Some(operand) = arguments.operand(parameter) {
                let memory = Allocation::of(operand.memory);
                let offset = memory.start + operand.layout.offset * operand.dtype.size();
                // SAFETY: the operand lies in the buffer, which outlives the launch.
                unsafe { encoder.setBuffer_offset_atIndex(Some(memory.buffer.raw_handle()), offset, index) };
            } else {
                let words = arguments.pack(&[parameter], |_| 0);
                // SAFETY: Metal copies that many bytes of the words before it returns.
                unsafe {
                    encoder.setBytes_length_atIndex(
                        NonNull::from(&words[..]).cast(),
                        size_of_val(&words[..]),
                        index,
                    )
                };
            }
        }
        let size = |[width, height, depth]: [usize; 3]| MTLSize { width, height, depth };
        encoder.dispatchThreads_threadsPerThreadgroup(size(kernel.grid), size(kernel.group));
        encoder.endEncoding();
        Ok(())
    })
}

fn compile(device: &Device, instance: &Instance) -> Result<Pipeline> {
    count_compilation();
    let (code, program, device) =
        (instance.source(), instance.program(Target::Apple), device.raw.raw_device());
    let mode = match code.language {
        Language::Metal { math_mode: MathMode::Fast, .. } => MTLMathMode::Fast,
        Language::Metal { math_mode: MathMode::Relaxed, .. } => MTLMathMode::Relaxed,
        _ => MTLMathMode::Safe,
    };
    let options = MTLCompileOptions::new();
    if available!(macos = 15.0) {
        options.setMathMode(mode);
    } else {
        #[allow(deprecated, reason = "older systems have only this")]
        options.setFastMathEnabled(mode == MTLMathMode::Fast);
    }
    let library =
        device.newLibraryWithSource_options_error(&NSString::from_str(&program.text), Some(&options));
    let library = library.map_err(|cause| compile_error(code, &cause.to_string()))?;
    let function = library.newFunctionWithName(&NSString::from_str(&program.entry));
    let function = function.ok_or_else(|| compile_error(code, "It has no entry point."))?;
    let state = device.newComputePipelineStateWithFunction_error(&function);
    Ok(Pipeline {
        state: state.map_err(|cause| compile_error(code, &cause.to_string()))?,
        parameters: program.parameters,
    })
}
