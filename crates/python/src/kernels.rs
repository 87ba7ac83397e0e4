//! The functions of `unipool.core.fast` that take users' own GPU kernels.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyTuple};
use unipool::fast::{self, CudaLaunch, TemplateValue};
use unipool::{Array, Number, Scalar};

use crate::arguments::{Count, Dims, Many, Type, Value, argument, as_number};
use crate::declare::operations;
use crate::error::{Outcome, guard, raise, type_name};
use crate::results::Out;
use crate::stream::StreamArgument;

/// A kernel in Metal's language, which can be made but not yet run.
#[pyclass(name = "_MetalKernel", module = "unipool.core.fast", frozen)]
struct MetalKernel(String);

#[pymethods]
impl MetalKernel {
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn __call__(
        &self,
        _arguments: &Bound<'_, PyTuple>,
        _keywords: Option<&Bound<'_, PyDict>>,
    ) -> Outcome<()> {
        raise!(PyRuntimeError, "[metal_kernel] {:?} cannot run: unipool runs no Metal source.", self.0)
    }
}

/// Makes a kernel from Metal source, so that programs which define one can be imported. Calling it raises.
#[pyfunction]
#[pyo3(signature = (
    name, input_names, output_names, source, header = "", ensure_row_contiguous = true, atomic_outputs = false,
    compile_options = None
))]
#[allow(unused_variables, clippy::too_many_arguments, reason = "it takes what MLX's does")]
fn metal_kernel(
    name: String,
    input_names: Many<String>,
    output_names: Many<String>,
    source: &str,
    header: &str,
    ensure_row_contiguous: bool,
    atomic_outputs: bool,
    compile_options: Option<Bound<'_, PyAny>>,
) -> MetalKernel {
    MetalKernel(name)
}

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

fn launch(
    Many(shapes): Many<Dims>,
    Many(dtypes): Many<Type>,
    grid: [Count; 3],
    block: [Count; 3],
) -> Outcome<CudaLaunch> {
    if shapes.len() != dtypes.len() {
        raise!(
            PyValueError,
            "[cuda_kernel] There are {} output shapes but {} dtypes.",
            shapes.len(),
            dtypes.len()
        );
    }
    let outputs = shapes.into_iter().zip(dtypes).map(|(shape, dtype)| (shape.0, dtype.0)).collect();
    let [grid, block] = [grid, block].map(|axes| axes.map(|count| count.0));
    Ok(CudaLaunch { outputs, grid, block, ..CudaLaunch::default() })
}

/// A kernel in CUDA C++.
#[pyclass(name = "_CudaKernel", module = "unipool.core.fast", frozen)]
struct CudaKernel {
    kernel: fast::CudaKernel,
    strided: bool,
    shared_memory: usize,
}

#[pymethods]
impl CudaKernel {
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
            let (inputs, Self { kernel, strided, shared_memory }) = (arrays(&inputs.0)?, self);
            let template: Vec<_> =
                template.into_iter().flat_map(|pairs| pairs.0).map(|(name, value)| (name, value.0)).collect();
            let launch = CudaLaunch {
                shared_memory: *shared_memory,
                initial: init_value,
                strided: *strided,
                ..launch(output_shapes, output_dtypes, grid, threadgroup)?
            };
            if verbose {
                py.import("builtins")?
                    .call_method1("print", (kernel.program(&inputs, &template, &launch)?,))?;
            }
            Ok(Out(kernel.call(&inputs, &template, &launch)?))
        })
    }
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
) -> Outcome<CudaKernel> {
    let kernel = fast::CudaKernel {
        name,
        inputs: input_names.0,
        outputs: output_names.0,
        source,
        header: header.into(),
    };
    kernel.validate()?;
    Ok(CudaKernel { kernel, strided: !ensure_row_contiguous, shared_memory })
}

pub fn register_all(module: &Bound<'_, PyModule>) -> PyResult<()> {
    crate::add!(module, functions: metal_kernel, cuda_kernel);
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
        let launch = launch(output_shapes, output_dtypes, grid, threadgroup)?;
        let launch = CudaLaunch { shared_memory, initial: init_value, strided: !ensure_row_contiguous, ..launch };
        let scalars: Vec<Scalar> = scalars.0.iter().map(|scalar| scalar.0).collect();
        fast::precompiled_cuda_kernel(&name, compiled_source, &arrays(&inputs.0)?, &scalars, &launch)
    };
}
