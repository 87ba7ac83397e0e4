//! Writes the signature and the entry point around a user's source.

use unipool_ir::{CustomKernel, Dtype, InternedCode, KernelSource, Language, TemplateValue};

use super::{Parameter, metal};

/// The bytes of stack that each thread of a [`Program`] with fibers has. The odd part spreads them over the cache.
pub const FIBER_STACK: usize = (128 << 10) + 4096 + 320;

/// What CUDA kernels get unless their header includes NVIDIA's own file: a machine with only a driver has none.
const STAND_INS: [(&str, &str); 3] = [
    ("cuda_fp16.h", "UNIPOOL_NARROW_FLOAT(__half, __half2float, __float2half, \"f16\")\n"),
    ("cuda_bf16.h", "UNIPOOL_NARROW_FLOAT(__nv_bfloat16, __bfloat162float, __float2bfloat16, \"bf16\")\n"),
    ("cooperative_groups.h", "UNIPOOL_COOPERATIVE_GROUPS\n"),
];

/// Where a program runs, which decides its entry point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Target {
    /// `void entry(const u64* parameters, u32 first_group, u32 end_group, char* stacks)`, in C++17.
    Host,
    /// A kernel with its parameters as one structure. A Metal kernel takes a grid and blocks of one axis, and waits
    /// for the kernel before it by itself (PDL).
    Cuda {
        /// The most threads of a block, which bounds the registers of each.
        threads: usize,
        /// A bit for each of the first 64 inputs and outputs that starts at a multiple of 16 bytes.
        aligned: u64,
    },
    /// A Metal kernel with a buffer for each parameter.
    Apple,
}

/// A whole program.
pub struct Program {
    /// Its source.
    pub text: String,
    /// The name of its entry point.
    pub entry: String,
    /// What that is passed.
    pub parameters: Vec<Parameter>,
    /// Whether, on the host, it needs a stack for each thread of a group.
    pub has_fibers: bool,
}

/// How the body sees an input.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Passing {
    Pointer,
    /// The one element of an array without axes.
    Element,
    Number,
}

/// A user's source with all that a call adds to its text. It holds no size.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Instance {
    code: InternedCode,
    template: Vec<(String, TemplateValue)>,
    inputs: Vec<(Dtype, Passing)>,
    outputs: Vec<Dtype>,
}

/// A parameter in C++.
struct Declared {
    parameter: Parameter,
    name: String,
    /// Its type in the body.
    in_body: String,
    /// Its type among the packed arguments, and how the body's value follows from that.
    packed: String,
    unpacked: String,
}

impl Instance {
    /// That of a kernel with source.
    pub fn new(kernel: &CustomKernel) -> Self {
        let is_metal = kernel.code.is_metal();
        let inputs = kernel.inputs.iter().map(|input| match input.number() {
            Some(number) => (number.dtype(), Passing::Number),
            None if is_metal && input.shape().is_empty() => (input.dtype(), Passing::Element),
            None => (input.dtype(), Passing::Pointer),
        });
        let outputs = kernel.outputs.iter().map(|output| output.dtype).collect();
        Self { code: kernel.code, template: kernel.template.clone(), inputs: inputs.collect(), outputs }
    }

    /// What the user wrote.
    pub fn source(&self) -> &'static KernelSource {
        self.code.source().expect("compiled kernels have no instances")
    }

    /// The program for `target`, which must be CUDA if the source is.
    pub fn program(&self, target: Target) -> Program {
        let declared = self.declare(target);
        let mut parameters: Vec<Parameter> = declared.iter().map(|declared| declared.parameter).collect();
        // Its own name may be that of a function in the header, or no name in C++.
        let entry = format!(
            "custom_{}",
            self.source().name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_")
        );
        let (text, has_fibers) = match (self.source().language, target) {
            (Language::Cuda, _) => (self.cuda_text(&entry, &declared), false),
            (_, Target::Apple) => (self.apple_text(&entry, &declared), false),
            _ => {
                parameters.insert(0, Parameter::Geometry);
                self.translated_text(&entry, &declared, target)
            }
        };
        Program { text, entry, parameters, has_fibers }
    }

    fn type_name(&self, dtype: Dtype) -> &'static str {
        let is_cuda = self.source().language == Language::Cuda;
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
            Dtype::F16 if is_cuda => "__half",
            Dtype::F16 => "float16_t",
            Dtype::BF16 if is_cuda => "__nv_bfloat16",
            Dtype::BF16 => "bfloat16_t",
            Dtype::F32 => "float",
            Dtype::F64 => "double",
            Dtype::C64 => "complex64_t",
        }
    }

    fn declare(&self, target: Target) -> Vec<Declared> {
        let (code, mut all) = (self.source(), Vec::new());
        let (device, constant) = if target == Target::Apple { ("device ", "constant ") } else { ("", "") };
        let value_of = |element: &str| match target {
            Target::Apple => format!("const constant {element}&"),
            _ => format!("const {element}"),
        };
        let pointer = |parameter, name: &String, place: usize, pointer: String| {
            let is_aligned =
                matches!(target, Target::Cuda { aligned, .. } if place < 64 && aligned >> place & 1 == 1);
            let unpacked = match is_aligned {
                true => format!("({pointer})__builtin_assume_aligned(packed.{name}, 16)"),
                false => format!("packed.{name}"),
            };
            Declared { parameter, name: name.clone(), in_body: pointer.clone(), packed: pointer, unpacked }
        };
        let value = |parameter, name: &String, element: &str| {
            let (in_body, unpacked) = (value_of(element), format!("packed.{name}"));
            Declared { parameter, name: name.clone(), in_body, packed: element.to_owned(), unpacked }
        };
        for (input, (name, &(dtype, passing))) in code.inputs.iter().zip(&self.inputs).enumerate() {
            let (parameter, element) = (Parameter::Input(input), self.type_name(dtype));
            all.push(match passing {
                Passing::Pointer => pointer(parameter, name, input, format!("const {device}{element}*")),
                Passing::Number => value(parameter, name, element),
                Passing::Element => Declared {
                    packed: format!("const {element}*"),
                    unpacked: format!("*packed.{name}"),
                    ..value(parameter, name, element)
                },
            });
            let per_axis = [
                (Parameter::Shape(input), "shape", "Shape", "int"),
                (Parameter::Strides(input), "strides", "Strides", "int64_t"),
            ];
            for (parameter, suffix, whole, element) in per_axis {
                all.extend(code.describes(name, suffix).map(|name| match code.language {
                    Language::Cuda => value(parameter, &name, whole),
                    Language::Metal { .. } => Declared {
                        in_body: format!("const {constant}{element}*"),
                        unpacked: format!("packed.{name}.data()"),
                        ..value(parameter, &name, &format!("array<{element}, {}>", CustomKernel::MAX_RANK))
                    },
                }));
            }
            all.extend(code.describes(name, "ndim").map(|name| value(Parameter::Rank(input), &name, "int")));
        }
        for (output, (name, &dtype)) in code.outputs.iter().zip(&self.outputs).enumerate() {
            let element = match code.language {
                Language::Metal { atomic_outputs: true, .. } => format!("atomic<{}>", self.type_name(dtype)),
                _ => self.type_name(dtype).to_owned(),
            };
            let place = self.inputs.len() + output;
            all.push(pointer(Parameter::Output(output), name, place, format!("{device}{element}*")));
        }
        all
    }

    /// The parameters and the arguments of the body's template. It always is one, so that `if constexpr` discards
    /// what it should.
    fn template(&self) -> (String, String) {
        let (mut formal, mut actual) = (vec!["int".to_owned()], vec!["0".to_owned()]);
        for (name, value) in &self.template {
            let (kind, value) = value.in_cpp(|dtype| self.type_name(dtype));
            formal.push(format!("{kind} {name}"));
            actual.push(value);
        }
        (formal.join(", "), actual.join(", "))
    }

    fn cuda_text(&self, entry: &str, declared: &[Declared]) -> String {
        let (KernelSource { header, source, .. }, (formal, actual)) = (self.source(), self.template());
        let stand_ins = STAND_INS.iter().filter(|(file, _)| !header.contains(file)).map(|(_, text)| *text);
        format!(
            "{library}{stand_ins}#line 1 \"header\"\n{header}\n#line 1 \"signature\"\n\
             template <{formal}> __device__ __forceinline__ void unipool_body({signature}) {{\n\
             #line 1 \"source\"\n{source}\n}}\n#line 1 \"entry\"\n{packed}\
             extern \"C\" __global__ void {entry}(const unipool_packed packed) {{\n    \
                 unipool_body<{actual}>({passed});\n}}\n",
            library = include_str!("library/cuda_kernel.cuh"),
            stand_ins = stand_ins.collect::<String>(),
            signature = list(declared.iter().map(Declared::in_signature)),
            packed = packed_structure(declared, false),
            passed = list(declared.iter().map(|declared| declared.unpacked.clone())),
        )
    }

    fn apple_text(&self, entry: &str, declared: &[Declared]) -> String {
        let (code, (formal, actual)) = (self.source(), self.template());
        let buffers = declared.iter().enumerate();
        let buffers =
            buffers.map(|(index, declared)| format!("\n    {} [[buffer({index})]]", declared.in_signature()));
        let attributes =
            metal::attributes(code).map(|(kind, name)| format!("\n    {kind} {name} [[{name}]]"));
        format!(
            "{library}{helpers}#line 1 \"header\"\n{header}\n#line 1 \"signature\"\n\
             template <{formal}> [[kernel]] void unipool_body({signature}) {{{{\n\
             #line 1 \"source\"\n{source}\n}}}}\n#line 1 \"entry\"\n\
             template [[host_name(\"{entry}\")]] [[kernel]] decltype(unipool_body<{actual}>) unipool_body<{actual}>;\n",
            library = include_str!("library/apple.metal"),
            helpers = metal::HELPERS,
            header = metal::resolve_includes(&code.header),
            signature = buffers.chain(attributes).collect::<Vec<_>>().join(","),
            source = code.source,
        )
    }

    /// The entry point comes first, where the user's macros cannot reach it.
    fn translated_text(&self, entry: &str, declared: &[Declared], target: Target) -> (String, bool) {
        let (code, (formal, actual)) = (self.source(), self.template());
        let is_narrow =
            |value: &TemplateValue| matches!(value, TemplateValue::Type(dtype) if dtype.is_half());
        let has_narrow_floats = self.template.iter().any(|(_, value)| is_narrow(value))
            || self.inputs.iter().map(|input| &input.0).chain(&self.outputs).any(|dtype| dtype.is_half());
        let metal::Translation { library, header, source, waits } =
            metal::translate(code, target, has_narrow_floats);
        let attributes = || metal::attributes(code);
        let signature = declared.iter().map(Declared::in_signature);
        let signature = list(signature.chain(attributes().map(|(kind, name)| format!("{kind} {name}"))));
        let passed = declared.iter().map(|declared| declared.unpacked.clone());
        let passed = list(passed.chain(attributes().map(|(_, name)| format!("thread.{name}()"))));
        let body = format!("[&](const detail::Thread& thread) {{ unipool_body<{actual}>({passed}); }}");
        let (inline, entry_point) = match target {
            Target::Cuda { threads, .. } => (
                "__forceinline__",
                format!(
                    "extern \"C\" __global__ void __launch_bounds__({threads}) {entry}(const UNIPOOL_GRID_CONSTANT unipool_packed packed) {{\n    \
                     target::pdl_sync();\n    \
                     detail::run_thread(detail::Threadgroup(packed.unipool_geometry, blockIdx.x), threadIdx.x, {body});\n}}"
                ),
            ),
            _ => (
                "inline",
                format!(
                    "extern \"C\" __attribute__((visibility(\"default\")))\n\
                 void {entry}(const unipool_packed* given, uint first, uint end, char* stacks) {{\n    \
                     const unipool_packed packed = *given;\n    \
                     for (uint group = first; group < end; ++group) {{\n        \
                         target::run_threadgroup(detail::Threadgroup(packed.unipool_geometry, group), stacks, {body});\n    \
                     }}\n}}"
                ),
            ),
        };
        let function = format!("template <{formal}> static {inline} void unipool_body({signature})");
        let text = format!(
            "#define UNIPOOL_STACK {FIBER_STACK}\n{library}namespace unipool {{\n\
             #line 1 \"entry\"\n{function};\n{packed}{entry_point}\n\
             #line 1 \"header\"\n{header}\n#line 1 \"signature\"\n{function} {{{{\n\
             #line 1 \"source\"\n{source}\n}}}}\n}}\n",
            packed = packed_structure(declared, true),
        );
        (text, waits && target == Target::Host)
    }
}

impl Declared {
    fn in_signature(&self) -> String {
        format!("{} {}", self.in_body, self.name)
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

/// What [`Arguments::pack`](super::Arguments::pack) writes.
fn packed_structure(declared: &[Declared], has_geometry: bool) -> String {
    let geometry = has_geometry.then_some((Parameter::Geometry, "detail::Geometry", "unipool_geometry"));
    let fields = declared.iter().map(|declared| (declared.parameter, &*declared.packed, &*declared.name));
    let (mut text, mut bytes) = (String::from("struct unipool_packed {\n"), 0);
    for (parameter, kind, name) in geometry.into_iter().chain(fields) {
        text += &format!("    alignas(8) {kind} {name};\n");
        bytes += 8 * parameter.words();
    }
    text + &format!(
        "}};\nstatic_assert(sizeof(unipool_packed) == {bytes}, \"the host packs so many bytes\");\n"
    )
}
