//! Kernels that users write. Exported files hold these types, so their names are part of that format.

use std::collections::HashSet;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::{LazyLock, Mutex, PoisonError};
use std::{fmt, ptr};

use serde::{Deserialize, Deserializer, Serialize};

use crate::{Dtype, Result, Scalar, Spec, Specs, ensure};

/// How freely a Metal kernel's compiler may treat floats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum MathMode {
    /// As IEEE 754 has it.
    #[default]
    Safe,
    /// It may fuse and reorder operations.
    Relaxed,
    /// It may also assume that nothing is infinite or NaN.
    Fast,
}

/// What a kernel is written in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Language {
    /// CUDA C++, whose grid is rounded up to whole blocks.
    Cuda,
    /// The Metal Shading Language, whose grid is exact.
    Metal {
        /// Whether the outputs are arrays of `atomic<T>`.
        atomic_outputs: bool,
        /// How floats are treated.
        math_mode: MathMode,
    },
}

impl Language {
    /// The function that makes such kernels.
    pub fn op(self) -> &'static str {
        if self == Self::Cuda { "cuda_kernel" } else { "metal_kernel" }
    }
}

/// A kernel as its user wrote it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KernelSource {
    /// What profiles and errors call it.
    pub name: String,
    /// Its language.
    pub language: Language,
    /// The names of the inputs.
    pub inputs: Vec<String>,
    /// The names of the outputs.
    pub outputs: Vec<String>,
    /// What goes before the function.
    pub header: String,
    /// The function's body.
    pub source: String,
}

impl KernelSource {
    /// The name of the `shape`, `strides` or `ndim` of an input, if the kernel asks for that.
    pub fn describes(&self, input: &str, suffix: &str) -> Option<String> {
        let name = format!("{input}_{suffix}");
        let is_taken = self.inputs.contains(&name) || self.outputs.contains(&name);
        (self.source.contains(&name) && !is_taken).then_some(name)
    }
}

/// The code of a [`CustomKernel`].
#[derive(Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CustomCode {
    /// The body of a function.
    Source(KernelSource),
    /// A kernel in PTX or a cubin, which takes the input arrays, the outputs and then the numbers.
    Image {
        /// Its name there.
        name: String,
        /// The module.
        image: Vec<u8>,
    },
}

impl CustomCode {
    /// What profiles and errors call it.
    pub fn name(&self) -> &str {
        let (Self::Source(KernelSource { name, .. }) | Self::Image { name, .. }) = self;
        name
    }

    /// Whether it runs without CUDA too.
    pub fn is_metal(&self) -> bool {
        matches!(self, Self::Source(code) if code.language != Language::Cuda)
    }
}

/// Code that is compared and hashed by its address, so that a call costs nothing for its length. Like what is
/// compiled from it, it lasts as long as the process.
#[derive(Clone, Copy, Eq, Serialize)]
#[serde(transparent)]
pub struct InternedCode(&'static CustomCode);

impl InternedCode {
    /// The one copy of `code`.
    pub fn new(code: CustomCode) -> Self {
        static KNOWN: LazyLock<Mutex<HashSet<&CustomCode>>> = LazyLock::new(Mutex::default);
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        Self(known.get(&code).copied().unwrap_or_else(|| {
            let code = &*Box::leak(Box::new(code));
            known.insert(code);
            code
        }))
    }

    /// What the user wrote, unless it came compiled.
    pub fn source(self) -> Option<&'static KernelSource> {
        if let CustomCode::Source(source) = self.0 { Some(source) } else { None }
    }
}

impl Deref for InternedCode {
    type Target = CustomCode;

    fn deref(&self) -> &CustomCode {
        self.0
    }
}

impl PartialEq for InternedCode {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.0, other.0)
    }
}

impl Hash for InternedCode {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        ptr::hash(self.0, hasher);
    }
}

impl fmt::Debug for InternedCode {
    fn fmt(&self, text: &mut fmt::Formatter) -> fmt::Result {
        text.write_str(self.name())
    }
}

impl<'de> Deserialize<'de> for InternedCode {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        CustomCode::deserialize(deserializer).map(Self::new)
    }
}

/// The value of a template parameter of a user's kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum TemplateValue {
    /// The type of such elements.
    Type(Dtype),
    /// An `int`.
    Int(i32),
    /// A `bool`.
    Bool(bool),
}

impl TemplateValue {
    /// The kind of its parameter and its value, in C++.
    #[doc(hidden)]
    pub fn in_cpp(self, type_name: impl FnOnce(Dtype) -> &'static str) -> (&'static str, String) {
        match self {
            Self::Type(dtype) => ("typename", type_name(dtype).to_owned()),
            Self::Int(number) => ("int", number.to_string()),
            Self::Bool(truth) => ("bool", truth.to_string()),
        }
    }
}

/// An input of a [`CustomKernel`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CustomInput {
    /// The launch's next input. If it is empty, one element stands in for it there.
    Array(Spec),
    /// A number that goes with the kernel's arguments.
    Number(Scalar),
}

impl CustomInput {
    /// Its lengths.
    pub fn shape(&self) -> &[usize] {
        if let Self::Array(spec) = self { &spec.shape } else { &[] }
    }

    /// The type of its elements.
    pub fn dtype(&self) -> Dtype {
        match self {
            Self::Array(spec) => spec.dtype,
            Self::Number(number) => number.dtype(),
        }
    }

    /// Its value, if it is no array.
    pub fn number(&self) -> Option<Scalar> {
        if let &Self::Number(number) = self { Some(number) } else { None }
    }
}

/// One run of a user's kernel. Nothing checks what it reads and writes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CustomKernel {
    /// The code.
    pub code: InternedCode,
    /// The names and values of its template parameters.
    pub template: Vec<(String, TemplateValue)>,
    /// What it is given.
    pub inputs: Vec<CustomInput>,
    /// Its results.
    pub outputs: Vec<Spec>,
    /// The threads in all.
    pub grid: [usize; 3],
    /// The threads of a block or threadgroup.
    pub group: [usize; 3],
    /// The bytes of dynamic shared memory.
    pub shared_memory: usize,
    /// What the outputs hold when it starts.
    pub initial: Option<Scalar>,
    /// Whether its inputs must be contiguous. If not, they have any strides.
    pub contiguous: bool,
}

impl CustomKernel {
    /// The most axes of an input whose shape or strides are passed.
    pub const MAX_RANK: usize = 10;
    /// The most threads of a Metal kernel's threadgroup.
    pub const MAX_THREADS: usize = 1024;

    /// The blocks or threadgroups along each axis.
    pub fn groups(&self) -> [usize; 3] {
        [0, 1, 2].map(|axis| self.grid[axis].div_ceil(self.group[axis]))
    }

    /// Checks all but the text, which is for a compiler to judge.
    pub(super) fn infer(&self, given: &[&Spec]) -> Result<Specs> {
        let (name, source) = (self.code.name(), self.code.source());
        let op = source.map_or("precompiled_cuda_kernel", |source| source.language.op());
        let arrays = self.inputs.iter().filter(|input| input.number().is_none());
        let fits = |(input, given): (&CustomInput, &&Spec)| {
            let shape = if input.shape().contains(&0) { &[1] } else { input.shape() };
            input.dtype() == given.dtype && shape == &given.shape[..]
        };
        ensure!(
            arrays.clone().count() == given.len() && arrays.zip(given).all(fits),
            "[{op}] {name} was recorded for the inputs {:?}, not {given:?}.",
            self.inputs
        );
        ensure!(
            !self.outputs.is_empty() && self.outputs.iter().all(|output| !output.shape.contains(&0)),
            "[{op}] {name} needs at least one output."
        );
        self.check_geometry(op)?;
        source.map_or(Ok(()), |source| self.check_signature(source))?;
        Ok(self.outputs.iter().cloned().collect())
    }

    fn check_geometry(&self, op: &str) -> Result<()> {
        let Self { grid, group, shared_memory, .. } = *self;
        let is_narrow = |&count: &usize| u32::try_from(count).is_ok();
        ensure!(
            !grid.contains(&0)
                && !group.contains(&0)
                && group.iter().chain(&self.groups()).chain([&shared_memory]).all(is_narrow),
            "[{op}] Cannot run {grid:?} threads in groups of {group:?} with {shared_memory} shared bytes."
        );
        if self.code.is_metal() {
            let volume = |sizes: [usize; 3]| sizes.into_iter().fold(1, usize::saturating_mul);
            ensure!(
                volume(group) <= Self::MAX_THREADS,
                "[{op}] A threadgroup has at most {} threads, not {group:?}.",
                Self::MAX_THREADS
            );
            ensure!(
                grid.iter().all(is_narrow) && i32::try_from(volume(self.groups())).is_ok(),
                "[{op}] A grid of {grid:?} threads in groups of {group:?} is too large."
            );
        }
        Ok(())
    }

    fn check_signature(&self, code: &KernelSource) -> Result<()> {
        let (op, name) = (code.language.op(), &code.name);
        let wanted = [code.inputs.len(), code.outputs.len()];
        let given = [self.inputs.len(), self.outputs.len()];
        ensure!(wanted == given, "[{op}] {name} has {wanted:?} inputs and outputs, not {given:?}.");
        for (name, input) in code.inputs.iter().zip(&self.inputs) {
            let shape = input.shape();
            let is_mentioned = |suffix| code.describes(name, suffix).is_some();
            ensure!(
                (shape.len() <= Self::MAX_RANK || !is_mentioned("shape") && !is_mentioned("strides"))
                    && (shape.iter().all(|&length| i32::try_from(length).is_ok()) || !is_mentioned("shape")),
                "[{op}] {name}_shape and {name}_strides cannot describe the shape {shape:?}."
            );
        }
        let dtypes =
            self.inputs.iter().map(CustomInput::dtype).chain(self.outputs.iter().map(|spec| spec.dtype));
        let mut types = dtypes.map(TemplateValue::Type).chain(self.template.iter().map(|(_, value)| *value));
        ensure!(
            code.language == Language::Cuda || types.all(|value| value != TemplateValue::Type(Dtype::F64)),
            "[{op}] {name} is given float64, which Metal's language does not have."
        );
        Ok(())
    }
}
