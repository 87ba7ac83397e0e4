//! The functions of `unipool.core.fast` that take users' own kernels.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict};
use unipool::fast::{self, CudaLaunch, MathMode, MetalLaunch, MetalSource, TemplateValue};
use unipool::{Array, Dtype, Number, Scalar, Shape};

use crate::arguments::{Arr, Count, Dims, Many, Type, Value, argument, as_number};
use crate::declare::operations;
use crate::error::{Outcome, guard, raise, type_name};
use crate::interpreter::waiting;
use crate::results::Out;
use crate::stream::StreamArgument;

struct Template(TemplateValue);

argument!(Template, |object| Ok(Self(match (object.cast::<PyBool>(), object.extract::<Type>()) {
    (Ok(truth), _) => TemplateValue::Bool(truth.is_true()),
    (_, Ok(dtype)) => TemplateValue::Type(dtype.0),
    _ => TemplateValue::Int(object.extract()?),
})));

/// A `bool`, an `int` or a `float` of C++.
struct KernelScalar(Scalar);

argument!(KernelScalar, |object| Ok(Self(match as_number(object)? {
    Some(Number::Bool(truth)) => truth.into(),
    Some(Number::Int(_)) => object.extract::<i32>()?.into(),
    Some(Number::Float(float)) => (float as f32).into(),
    _ => raise!(PyValueError, "expected a bool, an int or a float, not {}", type_name(object)),
})));

fn arrays(values: &[Value]) -> unipool::Result<Vec<Array>> {
    values.iter().map(Value::array).collect()
}

fn outputs(op: &str, Many(shapes): Many<Dims>, Many(dtypes): Many<Type>) -> Outcome<Vec<(Shape, Dtype)>> {
    if shapes.len() != dtypes.len() {
        raise!(PyValueError, "[{op}] There are {} output shapes but {} dtypes.", shapes.len(), dtypes.len());
    }
    Ok(shapes.into_iter().zip(dtypes).map(|(shape, dtype)| (shape.0, dtype.0)).collect())
}

fn counts(axes: [Count; 3]) -> [usize; 3] {
    axes.map(|count| count.0)
}

enum Code {
    Cuda { kernel: fast::CudaKernel, shared_memory: usize },
    Metal(fast::MetalKernel),
}

/// A kernel in Metal's language or in CUDA C++.
#[pyclass(name = "_Kernel", module = "unipool.core.fast", frozen)]
struct Kernel {
    code: Code,
    strided: bool,
}

#[pymethods]
impl Kernel {
    #[pyo3(signature = (
        *, inputs, output_shapes, output_dtypes, grid, threadgroup, template = None, init_value = None,
        verbose = false, stream = None
    ))]
    #[allow(clippy::too_many_arguments, reason = "it takes what MLX's does")]
    fn __call__(
        &self,
        py: Python<'_>,
        inputs: Many<Value>,
        output_shapes: Many<Dims>,
        output_dtypes: Many<Type>,
        grid: [Count; 3],
        threadgroup: [Count; 3],
        template: Option<Many<(String, Template)>>,
        init_value: Option<f64>,
        verbose: bool,
        stream: Option<StreamArgument>,
    ) -> Outcome<Out<Vec<Array>>> {
        guard(|| {
            let _scope = stream.map(|stream| stream.0.enter());
            let inputs = arrays(&inputs.0)?;
            let template: Vec<_> =
                template.into_iter().flat_map(|pairs| pairs.0).map(|(name, value)| (name, value.0)).collect();
            let (grid, threadgroup) = (counts(grid), counts(threadgroup));
            let (initial, strided) = (init_value, self.strided);
            let show = |program: &dyn Fn() -> unipool::Result<String>| -> Outcome<()> {
                if verbose {
                    py.import("builtins")?.call_method1("print", (program()?,))?;
                }
                Ok(())
            };
            Ok(Out(match self.code {
                Code::Cuda { ref kernel, shared_memory } => {
                    let outputs = outputs("cuda_kernel", output_shapes, output_dtypes)?;
                    let launch =
                        CudaLaunch { outputs, grid, block: threadgroup, shared_memory, initial, strided };
                    show(&|| kernel.program(&inputs, &template, &launch))?;
                    // SAFETY: the source is the Python caller's to get right, as its documentation says.
                    unsafe { kernel.launch(&inputs, &template, &launch) }?
                }
                Code::Metal(ref kernel) => {
                    let outputs = outputs("metal_kernel", output_shapes, output_dtypes)?;
                    let launch = MetalLaunch { outputs, grid, threadgroup, initial, strided };
                    show(&|| kernel.program(&inputs, &template, &launch))?;
                    // SAFETY: the source is the Python caller's to get right, as its documentation says.
                    unsafe { kernel.call(&inputs, &template, &launch) }?
                }
            }))
        })
    }
}

/// The one setting among `compile_options`.
struct CompileOptions(MathMode);

argument!(CompileOptions, |object| {
    let mut math_mode = MathMode::Safe;
    for (key, value) in object.cast::<PyDict>().map_err(PyErr::from)?.iter() {
        math_mode = match (&*key.str()?.to_cow()?, &*value.str()?.to_cow()?) {
            ("math_mode", "safe") => MathMode::Safe,
            ("math_mode", "relaxed") => MathMode::Relaxed,
            ("math_mode", "fast") => MathMode::Fast,
            (key, value) => {
                raise!(PyValueError, "expected a math_mode of safe, relaxed or fast, not {key}={value}")
            }
        };
    }
    Ok(Self(math_mode))
});

/// Makes a kernel from `source`, the body of a function in Metal's language. It runs on any device.
///
/// Call it with `inputs`, `output_shapes`, `output_dtypes`, `grid` (in threads) and `threadgroup`, and if wanted
/// `template` (pairs of a name and a dtype, int or bool), `init_value`, `verbose` and `stream`. Each input and
/// output is a pointer, but an input without axes is a value. A source that mentions `x_shape`, `x_strides` or
/// `x_ndim` for an input `x`, or an attribute such as `thread_position_in_grid`, gets those too. Nothing checks
/// what the kernel reads and writes.
#[pyfunction]
#[pyo3(signature = (
    name, input_names, output_names, source, header = "", ensure_row_contiguous = true, atomic_outputs = false,
    compile_options = None
))]
#[allow(clippy::too_many_arguments, reason = "it takes what MLX's does")]
fn metal_kernel(
    name: String,
    input_names: Many<String>,
    output_names: Many<String>,
    source: String,
    header: &str,
    ensure_row_contiguous: bool,
    atomic_outputs: bool,
    compile_options: Option<CompileOptions>,
) -> Outcome<Kernel> {
    let kernel = fast::MetalKernel::new(MetalSource {
        name,
        inputs: input_names.0,
        outputs: output_names.0,
        source,
        header: header.into(),
        atomic_outputs,
        math_mode: compile_options.map(|options| options.0).unwrap_or_default(),
    })?;
    Ok(Kernel { code: Code::Metal(kernel), strided: !ensure_row_contiguous })
}

/// Compiles the Metal kernel behind an unevaluated `result` with NVRTC, which needs no GPU, and gives the image.
#[pyfunction]
fn _compile_for_cuda(py: Python<'_>, result: Arr, capability: i32) -> Outcome<Vec<u8>> {
    waiting(py, || unipool::bridge::compile_for_cuda(&result.0, capability))
}

/// Makes a kernel from `source`, the body of a CUDA function in which each input and output is a pointer.
///
/// Call it with `inputs`, `output_shapes`, `output_dtypes`, `grid` (in threads) and `threadgroup`, and if wanted
/// `template` (pairs of a name and a dtype, int or bool), `init_value`, `verbose` and `stream`. A source that
/// mentions `x_shape`, `x_strides` or `x_ndim` for an input `x` gets those too. Nothing checks what the kernel
/// reads and writes.
#[pyfunction]
#[pyo3(signature = (name, input_names, output_names, source, header = "", ensure_row_contiguous = true, shared_memory = 0))]
fn cuda_kernel(
    name: String,
    input_names: Many<String>,
    output_names: Many<String>,
    source: String,
    header: &str,
    ensure_row_contiguous: bool,
    shared_memory: usize,
) -> Outcome<Kernel> {
    let kernel = fast::CudaKernel {
        name,
        inputs: input_names.0,
        outputs: output_names.0,
        source,
        header: header.into(),
    };
    kernel.validate()?;
    Ok(Kernel { code: Code::Cuda { kernel, shared_memory }, strided: !ensure_row_contiguous })
}

pub fn register_all(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add!(module, functions: metal_kernel, cuda_kernel, _compile_for_cuda);
    register(module)
}

operations! {
    /// Runs the kernel `name` of some PTX or a cubin, on a `grid` that is counted in threads.
    ///
    /// It is passed a pointer for each input and output, and then the `scalars` as bool, int or float. Nothing
    /// checks what it reads and writes.
    fn precompiled_cuda_kernel(
        *, name: String, compiled_source: &[u8], inputs: Many<Value>, output_shapes: Many<Dims>, output_dtypes: Many<Type>,
        scalars: Many<KernelScalar>, grid: [Count; 3], threadgroup: [Count; 3], shared_memory: usize = 0,
        init_value: Option<f64> = None, ensure_row_contiguous: bool = false
    ) -> Vec<Array> => {
        let outputs = outputs("precompiled_cuda_kernel", output_shapes, output_dtypes)?;
        let (grid, block, strided) = (counts(grid), counts(threadgroup), !ensure_row_contiguous);
        let launch = CudaLaunch { outputs, grid, block, shared_memory, initial: init_value, strided };
        let scalars: Vec<Scalar> = scalars.0.iter().map(|scalar| scalar.0).collect();
        let inputs = arrays(&inputs.0)?;
        // SAFETY: the image is the Python caller's to get right, as its documentation says.
        unsafe { fast::launch_precompiled_cuda_kernel(&name, compiled_source, &inputs, &scalars, &launch) }
    };
}
