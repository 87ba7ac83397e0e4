//! Writes whole programs in CUDA C++: generated kernels, and hand-written ones with their parameters.

use std::fmt::Write;

use unipool_codegen::{Dialect, Strategy, Variant, WORKGROUP, emit, function_name};
use unipool_ir::{BinaryOp, Dtype, Scalar, UnaryOp};

const PRELUDE: &str = include_str!("kernels/prelude.cuh");

/// The type of a stored element.
pub(crate) fn element_type(dtype: Dtype) -> &'static str {
    ["flag", "u8", "u16", "u32", "u64", "i8", "i16", "i32", "i64", "f16", "f32", "f64", "bf16", "c64"]
        [dtype as usize]
}

fn start(wide: bool) -> String {
    format!("typedef {} I;\n{PRELUDE}", if wide { "long long" } else { "int" })
}

/// A hand-written file of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum File {
    AttentionGradient,
    AttentionGroups,
    AttentionHopper,
    AttentionRows,
    AttentionTiles,
    Conv,
    Depthwise,
    Fft,
    Gather,
    Matmul,
    MatmulTensor,
    Quantized,
    Random,
    Scan,
    Scatter,
    Search,
    Sort,
    Thin,
}

macro_rules! texts {
    ($($name:literal),+) => { &[$(include_str!(concat!("kernels/", $name))),+] };
}

impl File {
    /// The headers that it builds on, and its own text.
    fn texts(self) -> &'static [&'static str] {
        match self {
            Self::AttentionGradient => texts!(
                "attention.cuh",
                "tensor.cuh",
                "softmax.cuh",
                "attention_band.cuh",
                "attention_tiles.cuh",
                "attention_gradient.cu"
            ),
            Self::AttentionGroups => texts!(
                "attention.cuh",
                "tensor.cuh",
                "softmax.cuh",
                "attention_splits.cuh",
                "attention_groups.cu"
            ),
            Self::AttentionHopper => texts!(
                "attention.cuh",
                "tensor.cuh",
                "softmax.cuh",
                "attention_band.cuh",
                "attention_hopper.cu"
            ),
            Self::AttentionRows => texts!("attention.cuh", "attention_splits.cuh", "attention_rows.cu"),
            Self::AttentionTiles => texts!(
                "attention.cuh",
                "tensor.cuh",
                "softmax.cuh",
                "attention_band.cuh",
                "attention_tiles.cuh",
                "attention_tiles.cu"
            ),
            Self::Conv => texts!("tiles.cuh", "conv.cu"),
            Self::Depthwise => texts!("tiles.cuh", "depthwise.cu"),
            Self::Fft => texts!("fft.cu"),
            Self::Gather => texts!("index.cuh", "gather.cu"),
            Self::Matmul => texts!("tiles.cuh", "matmul.cu"),
            Self::MatmulTensor => texts!("tiles.cuh", "matmul.cu", "matmul_tensor.cu"),
            Self::Quantized => texts!("packed.cuh", "quantized.cu"),
            Self::Random => texts!("random.cu"),
            Self::Scan => texts!("scan.cu"),
            Self::Scatter => texts!("index.cuh", "scatter.cu"),
            Self::Search => texts!("order.cuh", "search.cu"),
            Self::Sort => texts!("order.cuh", "sort.cu"),
            Self::Thin => texts!("tensor.cuh", "packed.cuh", "thin.cu"),
        }
    }
}

/// The value of a macro.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Setting {
    Number(usize),
    Text(&'static str),
    Operation(BinaryOp),
}

impl From<usize> for Setting {
    fn from(number: usize) -> Self {
        Self::Number(number)
    }
}

impl From<bool> for Setting {
    fn from(truth: bool) -> Self {
        Self::Number(truth.into())
    }
}

impl From<&'static str> for Setting {
    fn from(text: &'static str) -> Self {
        Self::Text(text)
    }
}

/// A file with its parameters, which are macros.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Module {
    file: File,
    wide: bool,
    macros: Vec<(&'static str, Setting)>,
}

impl Module {
    /// With 32-bit indices, unless one of `sizes` is too large for them.
    pub(crate) fn new(file: File, sizes: impl IntoIterator<Item = usize>) -> Self {
        Self { file, wide: sizes.into_iter().any(|size| size > 1 << 30), macros: Vec::with_capacity(8) }
    }

    pub(crate) fn is_wide(&self) -> bool {
        self.wide
    }

    pub(crate) fn with(mut self, name: &'static str, value: impl Into<Setting>) -> Self {
        self.macros.push((name, value.into()));
        self
    }

    /// With `T` as the type of these elements.
    pub(crate) fn of(self, dtype: Dtype) -> Self {
        self.with("T", element_type(dtype))
    }

    /// With `COMBINE` as this operation.
    pub(crate) fn combining(self, op: BinaryOp) -> Self {
        self.with("COMBINE", Setting::Operation(op))
    }

    /// Whether its kernels call `follow`. In a file either all do, or none.
    pub(crate) fn follows(&self) -> bool {
        self.file.texts().last().is_some_and(|text| text.contains("follow();"))
    }

    pub(crate) fn text(&self) -> String {
        let mut text = start(self.wide);
        for (name, value) in &self.macros {
            _ = match *value {
                Setting::Number(number) => writeln!(text, "#define {name} {number}"),
                Setting::Text(word) => writeln!(text, "#define {name} {word}"),
                Setting::Operation(op) => writeln!(text, "#define {name} op_{}", function_name(op)),
            };
        }
        text + &self.file.texts().concat()
    }
}

/// The kernel `fused` of a variant. It takes each operand's address, each constant's bits, and then
/// the variant's arguments.
pub(crate) fn generated(variant: &Variant) -> String {
    let dialect = Cuda(variant);
    let body = emit(variant, &dialect);
    let mut text = start(variant.wide) + "struct Arguments {\n";
    for (index, &(dtype, _)) in variant.operands().iter().enumerate() {
        _ = write!(text, "{}* m{index}; ", element_type(dtype));
    }
    (0..variant.constants).for_each(|index| _ = write!(text, "u64 constant{index}; "));
    variant.arguments(|argument| _ = write!(text, "I {argument}; "));
    let by_rows = matches!(variant.strategy, Strategy::Rows | Strategy::HeldRows);
    let threads = if by_rows && variant.program.revisits_rows() { 1024 } else { WORKGROUP };
    _ = writeln!(
        text,
        "\n}};\nextern \"C\" __global__ void __launch_bounds__({threads}) fused(const Arguments p) {{"
    );
    for (name, dtype, length) in &body.shared {
        _ = writeln!(text, "__shared__ {} {name}[{length}];", dialect.type_name(Some(*dtype)));
    }
    text + "const I thread = threadIdx.x, group = blockIdx.x, part = blockIdx.y;\nfollow();\n"
        + &body.text
        + "}\n"
}

struct Cuda<'a>(&'a Variant);

/// Rounds a value that was computed in a wider type.
fn fitted(dtype: Option<Dtype>, value: String) -> String {
    match dtype {
        Some(dtype) if dtype.is_half() => format!("fit<{}>({value})", element_type(dtype)),
        _ => value,
    }
}

impl Dialect for Cuda<'_> {
    fn type_name(&self, dtype: Option<Dtype>) -> &'static str {
        dtype.map_or("I", |dtype| if dtype == Dtype::Bool { "bool" } else { element_type(dtype.widened()) })
    }

    fn declare(&self, name: &str, type_name: &str, value: &str) -> String {
        format!("{type_name} {name} = {value};")
    }

    fn literal(&self, value: Scalar) -> String {
        format!("from_bits<{}>({:#x}ull)", element_type(value.dtype()), value.bits())
    }

    fn constant(&self, index: usize, dtype: Dtype) -> String {
        format!("from_bits<{}>(p.constant{index})", element_type(dtype))
    }

    fn unary(&self, op: UnaryOp, dtype: Dtype, a: &str) -> String {
        fitted(op.dtype(dtype), format!("op_{}({a})", function_name(op)))
    }

    fn binary(&self, op: BinaryOp, dtype: Dtype, a: &str, b: &str) -> String {
        fitted(op.dtype(dtype), format!("op_{}({a}, {b})", function_name(op)))
    }

    fn cast(&self, from: Dtype, to: Dtype, a: &str) -> String {
        match (from, to) {
            _ if from == to => a.to_owned(),
            (_, Dtype::Bool) => format!("is_nonzero({a})"),
            (Dtype::C64, _) => self.cast(Dtype::F32, to, &format!("{a}.re")),
            (_, Dtype::C64) => format!("op_complex(f32({a}), 0)"),
            _ if from.is_float() && to.is_integer() => format!("saturate_to<{}>({a})", element_type(to)),
            _ => fitted(Some(to), format!("{}({a})", self.type_name(Some(to)))),
        }
    }

    fn select(&self, condition: &str, yes: &str, no: &str) -> String {
        format!("({condition} ? {yes} : {no})")
    }

    fn quotient(&self, index: &str, length: &str) -> String {
        format!("quotient({index}, {length}, {length}_magic, {length}_shift)")
    }

    fn load(&self, operand: usize, at: &str, width: usize, name: &str) -> (String, Vec<String>) {
        let element = element_type(self.0.tracks[operand].0);
        let statement = format!("const auto {name} = load_pack<{width}, {element}>(p.m{operand} + {at});");
        (statement, (0..width).map(|point| format!("decode({name}.items[{point}])")).collect())
    }

    fn store(&self, operand: usize, at: &str, values: &[String]) -> String {
        let element = element_type(self.0.tracks[operand].0);
        let items: Vec<_> = values.iter().map(|value| format!("encode<{element}>({value})")).collect();
        format!("store_pack<{}, {element}>(p.m{operand} + {at}, {{{{{}}}}});", values.len(), items.join(", "))
    }

    fn barrier(&self) -> &'static str {
        "__syncthreads();"
    }

    fn fold_lanes(&self, op: BinaryOp, dtype: Dtype, value: &str) -> Option<String> {
        let join = self.binary(op, dtype, "a", "b");
        Some(format!("fold_lanes({value}, p.lanes, [](auto a, auto b) {{ return {join}; }})"))
    }
}
