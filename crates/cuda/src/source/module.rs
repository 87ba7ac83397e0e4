//! Hand-written kernels with their parameters.

use std::fmt::Write;

use unipool_ir::{BinaryOp, Dtype, variant_name};

use super::{element_type, start};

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
    ($($name:literal),+) => { &[$(include_str!(concat!("../kernels/", $name))),+] };
}

impl File {
    /// The headers that it builds on, and its own text.
    fn texts(self) -> &'static [&'static str] {
        match self {
            Self::AttentionGradient => texts!(
                "attention/common.cuh",
                "tensor.cuh",
                "attention/softmax.cuh",
                "attention/band.cuh",
                "attention/tiles.cuh",
                "attention/gradient.cu"
            ),
            Self::AttentionGroups => texts!(
                "attention/common.cuh",
                "tensor.cuh",
                "attention/softmax.cuh",
                "attention/splits.cuh",
                "attention/groups.cu"
            ),
            Self::AttentionHopper => texts!(
                "attention/common.cuh",
                "tensor.cuh",
                "attention/softmax.cuh",
                "attention/band.cuh",
                "attention/hopper.cu"
            ),
            Self::AttentionRows => {
                texts!("attention/common.cuh", "attention/splits.cuh", "attention/rows.cu")
            }
            Self::AttentionTiles => texts!(
                "attention/common.cuh",
                "tensor.cuh",
                "attention/softmax.cuh",
                "attention/band.cuh",
                "attention/tiles.cuh",
                "attention/tiles.cu"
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
                Setting::Operation(op) => writeln!(text, "#define {name} op_{}", variant_name(op)),
            };
        }
        text + &self.file.texts().concat()
    }
}
