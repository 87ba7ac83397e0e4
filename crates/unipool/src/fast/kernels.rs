//! Users' own kernels. Nothing checks what they read and write, so a faulty one can lose the GPU or the process.

use std::sync::Arc;

use smallvec::SmallVec;
use unipool_codegen::custom::{Instance, Target};
use unipool_ir::{
    CustomCode, CustomInput, CustomKernel, Dtype, InternedCode, KernelSource, Language, MathMode, Primitive,
    Result, Routine, Scalar, Shape, Spec, TemplateValue, ensure, error,
};

use crate::graph::Trace;
use crate::ops::{full, zeros};
use crate::{Array, Device, Stream};

/// A kernel from CUDA C++, compiled when it first runs.
///
/// `source` is the body of a function, in which each input and output is a pointer by its name. If it mentions
/// `x_shape`, `x_strides` or `x_ndim` for an input `x`, it gets those too, and `elem_to_loc(i, x_shape,
/// x_strides, x_ndim)` finds the element that is `i`-th in row-major order.
#[derive(Clone, Debug, Default)]
pub struct CudaKernel {
    /// What profiles and errors call it.
    pub name: String,
    /// The names of the inputs.
    pub inputs: Vec<String>,
    /// The names of the outputs.
    pub outputs: Vec<String>,
    /// The body.
    pub source: String,
    /// What goes before the function.
    pub header: String,
}

/// How a CUDA kernel is run.
#[derive(Clone, Debug, Default)]
pub struct CudaLaunch {
    /// The shape and dtype of each output.
    pub outputs: Vec<(Shape, Dtype)>,
    /// The threads in all. Each axis is rounded up to whole blocks.
    pub grid: [usize; 3],
    /// The most threads in a block.
    pub block: [usize; 3],
    /// The bytes of dynamic shared memory.
    pub shared_memory: usize,
    /// What the outputs hold when it starts; else anything.
    pub initial: Option<f64>,
    /// Whether inputs are passed with the strides that they have, rather than in row-major order.
    pub strided: bool,
}

/// What a [`MetalKernel`] is made of.
///
/// `source` is the body of a function, as for a [`CudaKernel`], but an input without axes is a value. It may name
/// Metal's attributes of a thread, such as `thread_position_in_grid`.
#[derive(Clone, Debug, Default)]
pub struct MetalSource {
    /// What profiles and errors call it.
    pub name: String,
    /// The names of the inputs.
    pub inputs: Vec<String>,
    /// The names of the outputs.
    pub outputs: Vec<String>,
    /// The body.
    pub source: String,
    /// What goes before the function.
    pub header: String,
    /// Whether the outputs are arrays of `atomic<T>`.
    pub atomic_outputs: bool,
    /// How freely the compiler may treat floats.
    pub math_mode: MathMode,
}

/// How a Metal kernel is run.
#[derive(Clone, Debug, Default)]
pub struct MetalLaunch {
    /// The shape and dtype of each output.
    pub outputs: Vec<(Shape, Dtype)>,
    /// The threads in all, exactly: the last threadgroup along an axis may be smaller.
    pub grid: [usize; 3],
    /// The most threads in a threadgroup, up to 1,024 in all.
    pub threadgroup: [usize; 3],
    /// What the outputs hold when it starts; else anything.
    pub initial: Option<f64>,
    /// Whether inputs are passed with the strides that they have, rather than in row-major order.
    pub strided: bool,
}

/// A kernel in the Metal Shading Language, for any device. It is compiled when it first runs: by Apple's compiler,
/// by NVRTC, or for the CPU by the system's C++ compiler.
///
/// ```
/// use unipool::fast::{MetalKernel, MetalLaunch, MetalSource};
/// use unipool::{Array, Dtype};
///
/// let double = MetalKernel::new(MetalSource {
///     name: "double".into(),
///     inputs: vec!["x".into()],
///     outputs: vec!["y".into()],
///     source: "uint i = thread_position_in_grid.x; y[i] = 2 * x[i];".into(),
///     ..MetalSource::default()
/// })?;
/// let x = Array::from_slice(&[1, 2, 3], &[3])?;
/// let outputs = vec![(x.shape().into(), Dtype::I32)];
/// let launch = MetalLaunch { outputs, grid: [3, 1, 1], threadgroup: [2, 1, 1], ..MetalLaunch::default() };
/// // SAFETY: there is a thread for each element, which touches no other.
/// let y = unsafe { double.call(&[x], &[], &launch) }?;
/// assert_eq!(y[0].to_vec::<i32>()?, [2, 4, 6]);
/// # Ok::<(), unipool::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct MetalKernel(InternedCode);

fn check_name(op: &str, name: &str) -> Result<()> {
    let is_word = name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    let starts_well = name.chars().next().is_some_and(|first| !first.is_ascii_digit());
    ensure!(is_word && starts_well, "[{op}] {name:?} is not a name in C++.");
    Ok(())
}

fn intern(code: KernelSource) -> Result<InternedCode> {
    let op = code.language.op();
    ensure!(!code.outputs.is_empty(), "[{op}] {} needs at least one output.", code.name);
    ensure!(!code.source.contains('\0') && !code.header.contains('\0'), "[{op}] The source holds a NUL.");
    code.inputs.iter().chain(&code.outputs).try_for_each(|name| check_name(op, name))?;
    Ok(InternedCode::new(CustomCode::Source(code)))
}

impl CudaKernel {
    /// Refuses names that C++ would not take, and a kernel without outputs.
    pub fn validate(&self) -> Result<()> {
        self.code().map(drop)
    }

    /// Records a run on the current stream, which must be on a CUDA GPU.
    ///
    /// # Safety
    /// As for [`MetalKernel::call`]: the GPU can reach memory of this process.
    #[allow(unsafe_code, reason = "it only passes the duty on to its caller")]
    pub unsafe fn launch(
        &self,
        inputs: &[Array],
        template: &[(String, TemplateValue)],
        launch: &CudaLaunch,
    ) -> Result<Vec<Array>> {
        Call::new(self.code()?, inputs, template, launch)?.record()
    }

    /// [`CudaKernel::launch`], with the same duties.
    #[deprecated(note = "it lets safe code run any code: use the `unsafe` `CudaKernel::launch`")]
    pub fn call(
        &self,
        inputs: &[Array],
        template: &[(String, TemplateValue)],
        launch: &CudaLaunch,
    ) -> Result<Vec<Array>> {
        Call::new(self.code()?, inputs, template, launch)?.record()
    }

    /// The whole program that [`CudaKernel::launch`] would compile.
    pub fn program(
        &self,
        inputs: &[Array],
        template: &[(String, TemplateValue)],
        launch: &CudaLaunch,
    ) -> Result<String> {
        let target = Target::Cuda { threads: CustomKernel::MAX_THREADS, aligned: 0 };
        Call::new(self.code()?, inputs, template, launch)?.program(target)
    }

    fn code(&self) -> Result<InternedCode> {
        let Self { name, inputs, outputs, source, header } = self.clone();
        check_name("cuda_kernel", &name)?;
        intern(KernelSource { name, language: Language::Cuda, inputs, outputs, header, source })
    }
}

impl MetalKernel {
    /// Refuses only names that C++ would not take, and a kernel without outputs. It needs no compiler.
    pub fn new(code: MetalSource) -> Result<Self> {
        let MetalSource { name, inputs, outputs, source, header, atomic_outputs, math_mode } = code;
        let language = Language::Metal { atomic_outputs, math_mode };
        intern(KernelSource { name, language, inputs, outputs, header, source }).map(Self)
    }

    /// Records a run on the current stream. A compiler's error is the failure of its results.
    ///
    /// # Safety
    /// The source may run as native code in this process. On this grid it must stay within its inputs, its outputs
    /// and its own variables, write to no input, and be free of C++'s other undefined behaviour. Every element of
    /// an output that is read must have been written, by the kernel or through [`MetalLaunch::initial`].
    #[allow(unsafe_code, reason = "it only passes the duty on to its caller")]
    pub unsafe fn call(
        &self,
        inputs: &[Array],
        template: &[(String, TemplateValue)],
        launch: &MetalLaunch,
    ) -> Result<Vec<Array>> {
        Call::new(self.0, inputs, template, &launch.general())?.record()
    }

    /// The whole program of such a call, in Metal's language.
    pub fn program(
        &self,
        inputs: &[Array],
        template: &[(String, TemplateValue)],
        launch: &MetalLaunch,
    ) -> Result<String> {
        Call::new(self.0, inputs, template, &launch.general())?.program(Target::Apple)
    }
}

impl MetalLaunch {
    fn general(&self) -> CudaLaunch {
        let Self { outputs, grid, threadgroup, initial, strided } = self.clone();
        CudaLaunch { outputs, grid, block: threadgroup, shared_memory: 0, initial, strided }
    }
}

/// Records a run of the kernel `name` in `image`, which is PTX or a cubin. It is passed a pointer for each input
/// and output, and then the scalars.
///
/// # Safety
/// As for [`CudaKernel::launch`], and the kernel must take just those arguments.
#[allow(unsafe_code, deprecated, reason = "it only passes the duty on to its caller")]
pub unsafe fn launch_precompiled_cuda_kernel(
    name: &str,
    image: &[u8],
    inputs: &[Array],
    scalars: &[Scalar],
    launch: &CudaLaunch,
) -> Result<Vec<Array>> {
    precompiled_cuda_kernel(name, image, inputs, scalars, launch)
}

/// [`launch_precompiled_cuda_kernel`], with the same duties.
#[deprecated(note = "it lets safe code run any code: use the `unsafe` `launch_precompiled_cuda_kernel`")]
pub fn precompiled_cuda_kernel(
    name: &str,
    image: &[u8],
    inputs: &[Array],
    scalars: &[Scalar],
    launch: &CudaLaunch,
) -> Result<Vec<Array>> {
    ensure!(!name.contains('\0'), "[precompiled_cuda_kernel] The name holds a NUL.");
    let code = InternedCode::new(CustomCode::Image { name: name.to_owned(), image: image.to_vec() });
    let mut call = Call::new(code, inputs, &[], launch)?;
    call.kernel.inputs.extend(scalars.iter().copied().map(CustomInput::Number));
    call.record()
}

/// A run that is yet to be recorded. No operand of a launch is empty, so one element stands in for such a one.
struct Call<'a> {
    op: &'static str,
    kernel: CustomKernel,
    arrays: SmallVec<[Array; 8]>,
    launch: &'a CudaLaunch,
}

impl<'a> Call<'a> {
    fn new(
        code: InternedCode,
        inputs: &[Array],
        template: &[(String, TemplateValue)],
        launch: &'a CudaLaunch,
    ) -> Result<Self> {
        let op = code.source().map_or("precompiled_cuda_kernel", |source| source.language.op());
        template.iter().try_for_each(|(name, _)| check_name(op, name))?;
        let mut arrays = SmallVec::new();
        let describe = |input: &Array| match input.0.primitive() {
            Some(Primitive::Fill(value, shape)) if shape.is_empty() && code.is_metal() => {
                Ok(CustomInput::Number(*value))
            }
            _ => {
                arrays.push(if input.size() == 0 { zeros(&[1], input.dtype())? } else { input.clone() });
                Ok(CustomInput::Array(input.spec().clone()))
            }
        };
        let inputs = inputs.iter().map(describe).collect::<Result<_>>()?;
        let output = |(shape, dtype): &(Shape, Dtype)| {
            let spec = Spec::new(shape, *dtype);
            spec.validate(op).map(|()| if spec.size() == 0 { Spec::new(&[1], *dtype) } else { spec })
        };
        // As in Metal, a grid without threads runs nothing.
        let grid = if code.is_metal() { launch.grid.map(|threads| threads.max(1)) } else { launch.grid };
        let kernel = CustomKernel {
            code,
            template: template.to_vec(),
            inputs,
            outputs: launch.outputs.iter().map(output).collect::<Result<_>>()?,
            grid,
            group: [0, 1, 2].map(|axis| launch.block[axis].min(grid[axis])),
            shared_memory: launch.shared_memory,
            initial: launch.initial.map(Scalar::from),
            contiguous: !launch.strided,
        };
        Ok(Self { op, kernel, arrays, launch })
    }

    fn program(self, target: Target) -> Result<String> {
        let instance = Instance::new(&self.kernel);
        let specs: Vec<&Spec> = self.arrays.iter().map(Array::spec).collect();
        Primitive::Routine(Routine::Custom(Arc::new(self.kernel))).infer(&specs)?;
        Ok(instance.program(target).text)
    }

    fn record(self) -> Result<Vec<Array>> {
        let Self { op, kernel, arrays, launch } = self;
        let is_metal = kernel.code.is_metal();
        Trace::note_fixed_shape();
        let mut results =
            crate::rules::apply_to(Primitive::Routine(Routine::Custom(Arc::new(kernel))), &arrays)?;
        if !is_metal && (Stream::current()?.device() != Device::Gpu || crate::gpu_info()?.api != "cuda") {
            return Err(error!(Runtime, "[{op}] It runs only on a stream of a CUDA GPU."));
        }
        for (result, (shape, dtype)) in results.iter_mut().zip(&launch.outputs) {
            if shape.contains(&0) || launch.grid.contains(&0) {
                let initial = Array::constant(Scalar::from_f64(launch.initial.unwrap_or_default(), *dtype))?;
                *result = full(shape, &initial, *dtype)?;
            }
        }
        Ok(results)
    }
}

/// Compiles the kernel behind `result`, an unevaluated result of a Metal kernel, for NVIDIA's GPUs of `capability`.
/// It needs NVRTC but no GPU, so any machine can check a kernel.
#[cfg(feature = "cuda")]
pub fn compile_for_cuda(result: &Array, capability: i32) -> Result<Vec<u8>> {
    for array in [result.clone()].into_iter().chain(result.inputs()) {
        if let Some(Primitive::Routine(Routine::Custom(kernel))) = array.0.primitive() {
            return unipool_cuda::compile_custom(kernel, capability);
        }
    }
    Err(error!(Value, "[metal_kernel] {result:?} is no unevaluated result of a kernel."))
}
