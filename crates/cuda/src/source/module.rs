//! Hand-written kernels with their parameters.

use std::ffi::CStr;
use std::fmt::Write;

use unipool_ir::{BinaryOp, Dtype, variant_name};

use super::{element_type, start};
use crate::arguments::{self, Argument, CType};

/// A hand-written file of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum File {
    AttentionGradient,
    AttentionGradientHopper,
    AttentionGroups,
    AttentionHopper,
    AttentionHopperTf32,
    AttentionMask,
    AttentionRows,
    AttentionTiles,
    Conv,
    Depthwise,
    Dequantize,
    Fft,
    Gather,
    GatheredLowRank,
    Gemm,
    Gemv,
    GroupedGemm,
    GroupedSimt,
    GroupedSkinny,
    Jacobi,
    LowRank,
    Linalg,
    /// The part of that which complex numbers have.
    LinalgComplex,
    Matmul,
    MatmulTensor,
    Scan,
    Scatter,
    ScatterWide,
    Search,
    SegmentedLowRank,
    SkinnyGemm,
    SmallGemm,
    Sort,
}

macro_rules! texts {
    ($($name:literal),+) => { &[$(include_str!(concat!("../kernels/", $name))),+] };
}

macro_rules! kernels {
    ($($($kernel:ident)|+: $structure:ident),+) => {
        &[$($((stringify!($kernel), arguments::$structure::TYPE)),+),+]
    };
}

impl File {
    /// Its kernels, and the structure that each takes.
    fn kernels(self) -> &'static [(&'static str, &'static CType)] {
        match self {
            Self::AttentionGradient => kernels!(dq_pass | dkdv_pass: Backward),
            Self::AttentionGradientHopper => kernels!(dq_pass | dkdv_pass: BackwardWithMaps),
            Self::AttentionGroups => kernels!(attend_groups | join_splits: Attention),
            Self::AttentionHopper => kernels!(attend_hopper: AttentionWithMaps),
            Self::AttentionHopperTf32 => kernels!(attend_hopper: Attention),
            Self::AttentionMask => kernels!(pack_mask: PackMask),
            Self::AttentionRows => kernels!(attend_rows | join_splits: Attention),
            Self::AttentionTiles => kernels!(attend_tiles: Attention),
            Self::Conv => kernels!(convolve: Conv),
            Self::Depthwise => kernels!(depthwise: Depthwise),
            Self::Fft => kernels!(make_hermitian: Hermitian),
            Self::Gather => kernels!(gather | gather_across: Gather),
            Self::LowRank => kernels!(expand: Expand, project: Project),
            Self::GatheredLowRank => kernels!(contract: Matmul, expand: Matmul),
            Self::SegmentedLowRank => kernels!(sum_segments: Matmul),
            Self::Matmul | Self::MatmulTensor => kernels!(multiply: Matmul),
            Self::Scan => kernels!(scan_rows | scan_columns: Scan),
            Self::Scatter => kernels!(scatter: Scatter),
            Self::ScatterWide => {
                kernels!(clear_lists | link_updates | join_lists | join_crowds | finish_crowds: ScatterWide)
            }
            Self::Search => kernels!(search_sorted: Search),
            Self::SmallGemm => kernels!(multiply: SmallGemm),
            Self::Sort => kernels!(sort_runs | rank_rows | merge_runs: Sort),
            Self::Dequantize => kernels!(dequantize: Dequantize),
            Self::Gemm => kernels!(gemm: Linear),
            Self::Gemv => kernels!(gemv: Linear),
            Self::SkinnyGemm => kernels!(skinny_gemm: Linear),
            Self::GroupedGemm | Self::GroupedSimt => kernels!(group_rows | grouped_gemm: GroupedGemm),
            Self::GroupedSkinny => kernels!(grouped_gemm: GroupedGemm),
            Self::Jacobi => kernels!(jacobi: Jacobi),
            Self::LinalgComplex => {
                kernels!(convert: Convert, addresses: Addresses, probe: Probe, first_failure: FirstFailure)
            }
            Self::Linalg => kernels!(
                convert: Convert, addresses: Addresses, probe: Probe, first_failure: FirstFailure,
                small_lu: SmallLu, block_lu: BlockLu, row_order: RowOrder, zero_pivots: ZeroPivots,
                determinant: Determinant, permute_rows: PermuteRows, small_substitute: SmallSubstitute,
                semi_definite: SemiDefinite, form_q: FormQ
            ),
        }
    }

    /// The headers that it builds on, and its own text.
    fn texts(self) -> &'static [&'static str] {
        match self {
            Self::AttentionGradient => texts!(
                "attention/common.cuh",
                "tensor.cuh",
                "attention/softmax.cuh",
                "attention/band.cuh",
                "copy.cuh",
                "tf32.cuh",
                "attention/tiles.cuh",
                "attention/gradient.cuh",
                "attention/gradient.cu"
            ),
            Self::AttentionGradientHopper => texts!(
                "attention/common.cuh",
                "tensor.cuh",
                "attention/softmax.cuh",
                "attention/band.cuh",
                "attention/gradient.cuh",
                "wgmma.cuh",
                "attention/hopper.cuh",
                "attention/gradient_hopper.cu"
            ),
            Self::AttentionGroups => texts!(
                "attention/common.cuh",
                "tensor.cuh",
                "attention/softmax.cuh",
                "attention/splits.cuh",
                "attention/lines.cuh",
                "attention/groups.cu"
            ),
            Self::AttentionHopper => texts!(
                "attention/common.cuh",
                "tensor.cuh",
                "attention/softmax.cuh",
                "attention/band.cuh",
                "wgmma.cuh",
                "attention/hopper.cuh",
                "attention/hopper.cu"
            ),
            Self::AttentionHopperTf32 => texts!(
                "attention/common.cuh",
                "tensor.cuh",
                "attention/softmax.cuh",
                "attention/band.cuh",
                "tf32.cuh",
                "wgmma.cuh",
                "attention/hopper_tf32.cu"
            ),
            Self::AttentionMask => texts!("attention/mask.cu"),
            Self::AttentionRows => {
                texts!("attention/common.cuh", "attention/splits.cuh", "attention/rows.cu")
            }
            Self::AttentionTiles => texts!(
                "attention/common.cuh",
                "tensor.cuh",
                "attention/softmax.cuh",
                "attention/band.cuh",
                "copy.cuh",
                "tf32.cuh",
                "attention/tiles.cuh",
                "attention/tiles.cu"
            ),
            Self::Conv => texts!("tiles.cuh", "conv.cu"),
            Self::Depthwise => texts!("tiles.cuh", "depthwise.cu"),
            Self::Fft => texts!("fft.cu"),
            Self::Gather => texts!("index.cuh", "gather.cu"),
            Self::LowRank => texts!("tf32.cuh", "low_rank.cu"),
            Self::SmallGemm => texts!("tf32.cuh", "small_gemm.cu"),
            Self::Jacobi => texts!("linalg/matrices.cuh", "linalg/jacobi.cu"),
            Self::Linalg | Self::LinalgComplex => texts!("linalg/matrices.cuh", "linalg/linalg.cu"),
            Self::GatheredLowRank | Self::SegmentedLowRank => {
                texts!("tiles.cuh", "matmul.cu", "matmul_low_rank.cu")
            }
            Self::Matmul => texts!("tiles.cuh", "matmul.cu"),
            Self::MatmulTensor => texts!("tiles.cuh", "tf32.cuh", "matmul.cu", "matmul_tensor.cu"),
            Self::Scan => texts!("scan.cu"),
            Self::Scatter => texts!("index.cuh", "totals.cuh", "scatter.cu"),
            Self::ScatterWide => texts!("index.cuh", "totals.cuh", "scatter_wide.cu"),
            Self::Search => texts!("order.cuh", "search.cu"),
            Self::Sort => texts!("order.cuh", "sort.cu"),
            Self::Dequantize => texts!("tensor.cuh", "linear/weights.cuh", "linear/dequantize.cu"),
            Self::GroupedGemm => texts!(
                "tensor.cuh",
                "wgmma.cuh",
                "copy.cuh",
                "linear/weights.cuh",
                "linear/sides.cuh",
                "linear/mainloop.cuh",
                "linear/groups.cuh",
                "linear/grouped.cu"
            ),
            Self::GroupedSkinny => {
                texts!("tensor.cuh", "linear/weights.cuh", "linear/groups.cuh", "linear/grouped_skinny.cu")
            }
            Self::GroupedSimt => {
                texts!("tensor.cuh", "linear/weights.cuh", "linear/groups.cuh", "linear/grouped_simt.cu")
            }
            Self::Gemm => texts!(
                "tensor.cuh",
                "wgmma.cuh",
                "copy.cuh",
                "linear/weights.cuh",
                "linear/sides.cuh",
                "linear/mainloop.cuh",
                "linear/problem.cuh",
                "linear/gemm.cu"
            ),
            Self::Gemv => texts!(
                "tensor.cuh",
                "linear/weights.cuh",
                "linear/problem.cuh",
                "linear/prologue.cuh",
                "copy.cuh",
                "linear/pipeline.cuh",
                "linear/gemv.cu"
            ),
            Self::SkinnyGemm => {
                texts!("tensor.cuh", "linear/weights.cuh", "linear/problem.cuh", "linear/skinny.cu")
            }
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
        Self { file, wide: false, macros: Vec::with_capacity(16) }.reaching(sizes)
    }

    /// With 64-bit indices, if one of `sizes` needs them.
    pub(crate) fn reaching(mut self, sizes: impl IntoIterator<Item = usize>) -> Self {
        self.wide |= sizes.into_iter().any(|size| size > 1 << 30);
        self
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

    /// The structure that one of its kernels takes.
    pub(crate) fn parameter(&self, kernel: &CStr) -> Option<&'static CType> {
        self.file.kernels().iter().find(|(name, _)| name.as_bytes() == kernel.to_bytes()).map(|&(_, of)| of)
    }

    pub(crate) fn text(&self) -> String {
        self.text_around("")
    }

    /// Its text, with generated code between the headers and the kernels.
    pub(super) fn text_around(&self, generated: &str) -> String {
        let mut text = start(self.wide);
        for (name, value) in &self.macros {
            _ = match *value {
                Setting::Number(number) => writeln!(text, "#define {name} {number}"),
                Setting::Text(word) => writeln!(text, "#define {name} {word}"),
                Setting::Operation(op) => writeln!(text, "#define {name} op_{}", variant_name(op)),
            };
        }
        let (kernels, headers) = self.file.texts().split_last().expect("a file has its own text");
        text = text + &headers.concat() + generated + kernels;
        if cfg!(test) {
            let is_defined = |wanted: &str| self.macros.iter().any(|&(name, _)| name == wanted);
            text += &arguments::assertions(self.file.kernels(), &is_defined);
        }
        text
    }
}
