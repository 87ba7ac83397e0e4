//! Users' own CUDA kernels. Nothing checks what they read and write, so a faulty one can lose the GPU.

use std::fmt::Write;
use std::sync::Arc;

use unipool_ir::{
    CustomCode, CustomKernel, Dtype, Parameter, Primitive, Result, Routine, Scalar, Shape, Spec, ensure,
    error,
};

use crate::graph::Trace;
use crate::{Array, Device, Stream};

/// What kernels get unless their header includes NVIDIA's own file: a machine with only a driver has none.
const STAND_INS: [(&str, &str); 3] = [
    ("cuda_fp16.h", "UNIPOOL_NARROW_FLOAT(__half, __half2float, __float2half, \"f16\")\n"),
    ("cuda_bf16.h", "UNIPOOL_NARROW_FLOAT(__nv_bfloat16, __bfloat162float, __float2bfloat16, \"bf16\")\n"),
    ("cooperative_groups.h", "UNIPOOL_COOPERATIVE_GROUPS\n"),
];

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

/// The value of a template parameter of a [`CudaKernel`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum TemplateValue {
    /// The type of such elements.
    Type(Dtype),
    /// An `int`.
    Int(i32),
    /// A `bool`.
    Bool(bool),
}

/// How a user's kernel is run.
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

fn type_name(dtype: Dtype) -> &'static str {
    match dtype {
        Dtype::Bool => "bool",
        Dtype::U8 => "uint8_t",
        Dtype::U16 => "uint16_t",
        Dtype::U32 => "uint32_t",
        Dtype::U64 => "uint64_t",
        Dtype::I8 => "int8_t",
        Dtype::I16 => "int16_t",
        Dtype::I32 => "int32_t",
        Dtype::I64 => "int64_t",
        Dtype::F16 => "__half",
        Dtype::BF16 => "__nv_bfloat16",
        Dtype::F32 => "float",
        Dtype::F64 => "double",
        Dtype::C64 => "complex64_t",
    }
}

fn check_name(name: &str) -> Result<()> {
    let is_word = name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    let starts_well = name.chars().next().is_some_and(|first| !first.is_ascii_digit());
    ensure!(is_word && starts_well, "[cuda_kernel] {name:?} is not a name in C++.");
    Ok(())
}

impl CudaKernel {
    /// Refuses names that C++ would not take, and a kernel without outputs.
    pub fn validate(&self) -> Result<()> {
        ensure!(!self.outputs.is_empty(), "[cuda_kernel] {} needs at least one output.", self.name);
        ensure!(
            !self.source.contains('\0') && !self.header.contains('\0'),
            "[cuda_kernel] The source holds a NUL."
        );
        [&self.name]
            .into_iter()
            .chain(&self.inputs)
            .chain(&self.outputs)
            .try_for_each(|name| check_name(name))
    }

    /// Records a run on the current stream, which must be on a CUDA GPU.
    pub fn call(
        &self,
        inputs: &[Array],
        template: &[(String, TemplateValue)],
        launch: &CudaLaunch,
    ) -> Result<Vec<Array>> {
        let (text, parameters) = self.write(inputs, template, launch)?;
        record("cuda_kernel", CustomCode::Source(text.into()), self.entry(), parameters, inputs, launch)
    }

    /// The whole program that [`CudaKernel::call`] would compile.
    pub fn program(
        &self,
        inputs: &[Array],
        template: &[(String, TemplateValue)],
        launch: &CudaLaunch,
    ) -> Result<String> {
        Ok(self.write(inputs, template, launch)?.0)
    }

    /// Its own name may be that of a function in the header, or of one that CUDA has.
    fn entry(&self) -> String {
        format!("{}_kernel", self.name)
    }

    fn write(
        &self,
        inputs: &[Array],
        template: &[(String, TemplateValue)],
        launch: &CudaLaunch,
    ) -> Result<(String, Vec<Parameter>)> {
        self.validate()?;
        let (wanted, given) = ([self.inputs.len(), self.outputs.len()], [inputs.len(), launch.outputs.len()]);
        ensure!(
            wanted == given,
            "[cuda_kernel] {} has {wanted:?} inputs and outputs, not {given:?}.",
            self.name
        );
        let mut parameters: Vec<(String, String, Parameter)> = Vec::new();
        for (place, (name, input)) in self.inputs.iter().zip(inputs).enumerate() {
            parameters.push((
                format!("const {}*", type_name(input.dtype())),
                name.clone(),
                Parameter::Input(place),
            ));
            let extras = [
                ("Shape", "shape", Parameter::Shape(place)),
                ("Strides", "strides", Parameter::Strides(place)),
                ("int", "ndim", Parameter::Scalar((input.ndim() as i32).into())),
            ];
            for (type_name, suffix, parameter) in extras {
                let extra = format!("{name}_{suffix}");
                if self.source.contains(&extra) {
                    let fits = input.ndim() <= CustomKernel::MAX_RANK
                        && input.shape().iter().all(|&length| i32::try_from(length).is_ok());
                    ensure!(fits, "[cuda_kernel] {extra} cannot describe {input:?}.");
                    parameters.push((format!("const {type_name}"), extra, parameter));
                }
            }
        }
        for (place, (name, &(_, dtype))) in self.outputs.iter().zip(&launch.outputs).enumerate() {
            parameters.push((format!("{}*", type_name(dtype)), name.clone(), Parameter::Output(place)));
        }

        // The body is always a template, so that `if constexpr` discards what it should.
        let (mut formal, mut actual) = (String::from("int"), String::from("0"));
        for (name, value) in template {
            check_name(name)?;
            let (kind, value) = match *value {
                TemplateValue::Type(dtype) => ("typename", type_name(dtype).to_owned()),
                TemplateValue::Int(number) => ("int", number.to_string()),
                TemplateValue::Bool(truth) => ("bool", truth.to_string()),
            };
            _ = (write!(formal, ", {kind} {name}"), write!(actual, ", {value}"));
        }
        let list = |item: fn(&str, &str) -> String| {
            parameters.iter().map(|(type_name, name, _)| item(type_name, name)).collect::<Vec<_>>().join(", ")
        };
        let (declared, passed) =
            (list(|type_name, name| format!("{type_name} {name}")), list(|_, name| name.into()));
        let stand_ins: String =
            STAND_INS.iter().filter(|(file, _)| !self.header.contains(file)).map(|(_, text)| *text).collect();
        let (Self { header, source, .. }, entry) = (self, self.entry());
        let text = format!(
            "{}{stand_ins}#line 1 \"header\"\n{header}\n\
             template <{formal}> __device__ __forceinline__ void {entry}_body({declared}) {{\n\
             #line 1 \"source\"\n{source}\n}}\n\
             extern \"C\" __global__ void {entry}({declared}) {{ {entry}_body<{actual}>({passed}); }}\n",
            include_str!("cuda_kernel.cuh")
        );
        Ok((text, parameters.into_iter().map(|(.., parameter)| parameter).collect()))
    }
}

/// Records a run of the kernel `name` in `image`, which is PTX or a cubin. It is passed a pointer for each input
/// and output, and then the scalars.
pub fn precompiled_cuda_kernel(
    name: &str,
    image: &[u8],
    inputs: &[Array],
    scalars: &[Scalar],
    launch: &CudaLaunch,
) -> Result<Vec<Array>> {
    const OP: &str = "precompiled_cuda_kernel";
    ensure!(
        !name.contains('\0') && !launch.outputs.is_empty(),
        "[{OP}] It needs a name and at least one output."
    );
    let parameters = ((0..inputs.len()).map(Parameter::Input))
        .chain((0..launch.outputs.len()).map(Parameter::Output))
        .chain(scalars.iter().copied().map(Parameter::Scalar));
    record(OP, CustomCode::Image(image.into()), name.to_owned(), parameters.collect(), inputs, launch)
}

fn record(
    op: &str,
    code: CustomCode,
    entry: String,
    parameters: Vec<Parameter>,
    inputs: &[Array],
    launch: &CudaLaunch,
) -> Result<Vec<Array>> {
    let CudaLaunch { grid, block, shared_memory, .. } = *launch;
    let narrow = |number: usize| u32::try_from(number).ok().filter(|&number| number > 0);
    let axis = |axis: usize| {
        let threads = narrow(block[axis].min(grid[axis]))?;
        Some([narrow(grid[axis].div_ceil(threads as usize))?, threads])
    };
    let (Some(x), Some(y), Some(z), Ok(shared_memory)) =
        (axis(0), axis(1), axis(2), shared_memory.try_into())
    else {
        return Err(error!(
            Value,
            "[{op}] Cannot run {grid:?} threads in blocks of {block:?} with {shared_memory} shared bytes."
        ));
    };
    let outputs: Vec<Spec> = launch.outputs.iter().map(|(shape, dtype)| Spec::new(shape, *dtype)).collect();
    outputs.iter().try_for_each(|spec| spec.validate(op))?;
    let is_filled = outputs.iter().chain(inputs.iter().map(Array::spec)).all(|spec| spec.size() > 0);
    ensure!(is_filled || outputs.iter().all(|spec| spec.size() == 0), "[{op}] An input or output is empty.");
    if Stream::current()?.device() != Device::Gpu || crate::gpu_info()?.api != "cuda" {
        return Err(error!(Runtime, "[{op}] It runs only on a stream of a CUDA GPU."));
    }
    let [blocks, threads] = [0, 1].map(|part| [x[part], y[part], z[part]]);
    let (initial, contiguous) = (launch.initial.map(Scalar::from), !launch.strided);
    let kernel = CustomKernel {
        code,
        entry,
        parameters,
        outputs,
        blocks,
        threads,
        shared_memory,
        initial,
        contiguous,
    };
    Trace::note_fixed_shape();
    crate::rules::apply_to(Primitive::Routine(Routine::Custom(Arc::new(kernel))), inputs)
}
