//! Products that read weights as they are stored: GEMV, and skinny, tiled and grouped GEMM.
//!
//! A plain product is run as a [`Linear`] whose one epilogue stores it.

pub(crate) mod grouped;
pub(crate) mod tile;
pub(crate) mod tiling;

use smallvec::{SmallVec, smallvec};
use unipool_codegen::temporary;
use unipool_ir::{Branch, Dtype, Format, Fused, Layout, Linear, Result, Tap, error};
use unipool_runtime::{Launch, Operand};

use self::tiling::{Hardware, Tiling, chunk, with_format};
use super::IndexPairs;
use crate::arguments::{self, Dequantize, Divisor, Line, Packed, Track};
use crate::launcher::Launcher;
use crate::memory::address;
use crate::source::{Epilogue, File, LinearCode, Module, Prologue};

/// Up to this many, a skinny GEMM multiplies rows as fast as plain weights are read.
const MOST_DENSE_ROWS: usize = 16;
/// Without tensor cores weights are read again for each row. Up to this many in all, that beats a call of cuBLASLt.
pub(super) const SMALL: usize = 1 << 21;
/// With so many operands and constants, the arguments fit the 4 KiB that every driver takes.
const MOST_ARGUMENTS: usize = 64;

pub(crate) fn supports(on: Hardware, linear: &Linear, operands: &[(Dtype, &Layout)]) -> bool {
    let constants: usize = programs(linear).map(|fused| fused.constants.len()).sum();
    let is_worth_it = linear.format.is_some() || {
        let is_aligned = |matrix| {
            let (dtype, layout) = operands[linear.matrix(matrix).start];
            [layout.offset, layout.strides[0] as usize]
                .iter()
                .all(|step| (step * dtype.size()).is_multiple_of(16))
        };
        let most_rows = match on.has_tensor_cores(linear.dtype) {
            true => MOST_DENSE_ROWS,
            false => (SMALL / (linear.depth * tiling::lines(linear)).max(1)).max(2),
        };
        // A block takes whole lines, so a few very long ones would leave the GPU idle.
        linear.rows <= most_rows
            && linear.depth <= 16 * tiling::lines(linear).max(256)
            && (0..linear.matrices).all(is_aligned)
    };
    is_worth_it && operands.len().max(constants) <= MOST_ARGUMENTS && Tiling::new(on, linear, None).is_some()
}

/// `x [rows, depth]` times the transpose of a matrix of `width` lines, and no more.
pub(crate) fn plain(dtype: Dtype, format: Option<Format>, [rows, depth, width]: [usize; 3]) -> Linear {
    let tap = Tap { matrix: 0, first: 0, steps: [0, 1] };
    let branch = Branch { taps: smallvec![tap], epilogue: Fused::copy(&[rows, 1, width], dtype, dtype) };
    Linear { rows, depth, dtype, format, prologue: None, matrices: 1, branches: smallvec![branch] }
}

/// The operands of a product, as for a [`Linear`]; but rows of `x` may be any multiple of 16 bytes apart.
#[derive(Clone, Copy)]
pub(crate) struct Operands<'a> {
    pub inputs: &'a [Operand<'a>],
    pub outputs: &'a [Operand<'a>],
    pub settled: u64,
    /// With these, `x` and the matrix are stacks, and the rows of the outputs are those of all the products.
    pub gathered: Option<&'a IndexPairs<'a>>,
}

impl<'a> From<Launch<'a>> for Operands<'a> {
    fn from(Launch { inputs, outputs, settled, .. }: Launch<'a>) -> Self {
        Self { inputs, outputs, settled, gathered: None }
    }
}

/// Runs a [`plain`] product into a contiguous output.
pub(super) fn multiply(on: Launcher, linear: &Linear, operands: Operands) -> Result<()> {
    let output = &operands.outputs[0];
    let width = linear.branches[0].epilogue.shape[2];
    let layout = Layout {
        offset: output.layout.offset,
        ..Layout::contiguous(&[output.layout.size() / width, 1, width])
    };
    launch(on, linear, Operands { outputs: &[Operand { layout, ..*output }], ..operands })
}

pub(crate) fn launch(on: Launcher, linear: &Linear, operands: Operands) -> Result<()> {
    let Operands { inputs, outputs, gathered, .. } = operands;
    let products = gathered.map(IndexPairs::count);
    let tiling = Tiling::new(Hardware::of(on.device), linear, products)
        .ok_or_else(|| error!(Runtime, "[cuda] There is no kernel for this product."))?;
    let mut weights = linear.matrix(0).start..linear.matrix(linear.matrices).start;
    let mut settled = weights.all(|input| input < 64 && operands.settled >> input & 1 == 1);

    let mut matrices = SmallVec::<[Operand; 3]>::new();
    for matrix in 0..linear.matrices {
        let codes = &inputs[linear.matrix(matrix).start];
        settled &= address(codes).is_multiple_of(16);
        matrices.push(aligned(on, codes)?);
    }
    let mut blocks = 0;
    let branch = |branch: &Branch| {
        let tap = |tap: Tap| {
            tap_argument(linear, tap, &matrices[tap.matrix], &inputs[linear.matrix(tap.matrix)][1..])
        };
        let shape = &branch.epilogue.shape;
        let first_block = blocks;
        blocks += tiling::blocks(branch, tiling.slots);
        arguments::Branch {
            taps: [0, branch.taps.len() - 1].map(|at| tap(branch.taps[at])),
            tap_count: branch.taps.len(),
            first_block,
            points: shape[1] * shape[2],
            inner: Divisor::new(shape[2]),
        }
    };
    let branches = linear.branches.iter().map(branch).collect();

    let own = linear.prologue_operands();
    let of_prologue = || {
        let tracks = inputs[own.inputs.clone()].iter().chain(&outputs[own.outputs.clone()]);
        tracks.filter(|_| linear.prologue.is_some())
    };
    let of_epilogues =
        linear.operands().flat_map(|(_, own)| inputs[own.inputs].iter().chain(&outputs[own.outputs]));
    let track = |operand: &Operand| {
        let strides = match operand.layout.strides[..] {
            [row, inner] => [row, 0, inner],
            [row, outer, inner] => [row, outer, inner],
            _ => unreachable!("a prologue has two axes, and an epilogue three"),
        };
        Track { data: address(operand), strides }
    };
    let constants = programs(linear).flat_map(|fused| &fused.constants).map(|constant| constant.bits());
    let x = linear.prologue.is_none().then(|| aligned(on, &inputs[0])).transpose()?;
    let arguments = Packed::new(&arguments::Linear {
        branches,
        x: x.as_ref().map_or(0, address),
        height: linear.rows,
        chunks: linear.depth / chunk(linear),
        x_stride: x.as_ref().map_or(0, line_stride),
        slots: tiling.slots,
        split: tiling.split,
        ahead: tiling.ahead,
        settled,
        indices: gathered.map(IndexPairs::argument),
        matrix_step: gathered
            .map(|_| matrices[0].layout.lines_apart().unwrap_or(0) * linear.depth / chunk(linear)),
        tracks: of_prologue().chain(of_epilogues).map(track).collect(),
        // The kernel has room for one more, since an array cannot be empty.
        constants: constants.chain([0]).collect(),
    });

    let mut groups = (0..linear.matrices).flat_map(|matrix| &inputs[linear.matrix(matrix)][1..]);
    let mut module = tiling.module.with("SKEWED", groups.any(is_skewed));
    if let Some(indices) = gathered {
        module = indices.module(module);
    }
    let packed =
        of_prologue().enumerate().map(|(track, operand)| u64::from(is_packed(operand)) << track).sum();
    let function = on.device.linear(&code(linear, module, packed), tiling.kernel, &arguments)?;
    let blocks = [blocks * tiling.stacked, tiling.layers];
    on.start(function, blocks, tiling.threads, tiling.shared, &arguments.words)
}

fn programs(linear: &Linear) -> impl Iterator<Item = &Fused> {
    linear.prologue.iter().chain(linear.branches.iter().map(|branch| &branch.epilogue))
}

/// The code of a product, with a bit of `packed` for each track of the prologue that [`is_packed`].
pub(crate) fn code(linear: &Linear, module: Module, packed: u64) -> LinearCode {
    let own = linear
        .operands()
        .map(|(_, own)| own)
        .chain(linear.prologue.as_ref().map(|_| linear.prologue_operands()));
    let epilogue = |Branch { taps, epilogue }: &Branch| Epilogue {
        program: epilogue.program.clone(),
        constants: epilogue.constants.len(),
        taps: taps.len(),
    };
    let prologue =
        |fused: &Fused| Prologue { program: fused.program.clone(), constants: fused.constants.len(), packed };
    LinearCode {
        module: module
            .with("BRANCHES", linear.branches.len())
            .with("TRACKS", own.map(|own| own.inputs.len() + own.outputs.len()).sum::<usize>())
            .with("CONSTANTS", programs(linear).map(|fused| fused.constants.len()).sum::<usize>() + 1),
        prologue: linear.prologue.as_ref().map(prologue),
        epilogues: linear.branches.iter().map(epilogue).collect(),
    }
}

/// Whether each row of an operand of a prologue is contiguous, and starts at a multiple of 16 bytes.
fn is_packed(operand: &Operand) -> bool {
    let Layout { shape, strides, .. } = &operand.layout;
    strides[1] == 1
        && address(operand).is_multiple_of(16)
        && (shape[0] == 1 || (strides[0].unsigned_abs() * operand.dtype.size()).is_multiple_of(16))
}

/// Whether any line of contiguous scales or biases starts within a word.
fn is_skewed(groups: &Operand) -> bool {
    let line = groups.layout.shape[groups.layout.shape.len() - 1] * groups.dtype.size();
    !(address(groups) | line as u64).is_multiple_of(4)
}

/// The elements from one line of a matrix, or of a stack of them, to the next.
fn line_stride(matrix: &Operand) -> usize {
    let Layout { shape, strides, .. } = &matrix.layout;
    if shape.len() == 2 && shape[0] > 1 { strides[0] as usize } else { shape[shape.len() - 1] }
}

/// The start of the matrix with these `codes`, or floats, and any scales and biases.
fn first_line(codes: &Operand, groups: &[Operand]) -> Line {
    let [scales, biases] = [0, 1].map(|part| groups.get(part).map_or(0, address));
    Line { words: address(codes), scales, biases }
}

/// A tap of such a matrix.
fn tap_argument(linear: &Linear, tap: Tap, codes: &Operand, groups: &[Operand]) -> arguments::Tap {
    let stride = line_stride(codes);
    let chunks = if linear.format.is_some() { linear.depth } else { stride } / chunk(linear);
    let first =
        |part: &Operand, stride: usize| address(part) + (tap.first * stride * part.dtype.size()) as u64;
    let of_groups = |part: usize| {
        groups.get(part).map_or(0, |part| first(part, part.layout.shape[part.layout.shape.len() - 1]))
    };
    arguments::Tap {
        first: Line { words: first(codes, stride), scales: of_groups(0), biases: of_groups(1) },
        steps: tap.steps.map(|step| step * chunks),
    }
}

/// An operand, or a contiguous copy if its address is not a multiple of 16.
fn aligned<'a>(on: Launcher<'a>, operand: &Operand<'a>) -> Result<Operand<'a>> {
    if address(operand).is_multiple_of(16) {
        return Ok(operand.clone());
    }
    let copy = temporary(on.scratch, operand.dtype, &operand.layout.shape)?;
    on.copy(operand, &copy).map(|()| copy)
}

/// The values of the contiguous `parts` of a quantized matrix, in a 16-bit float.
pub(super) fn dequantize<'a>(
    on: Launcher<'a>,
    linear: &Linear,
    parts: &[Operand<'a>],
) -> Result<Operand<'a>> {
    let values = temporary(on.scratch, linear.dtype, &[parts[0].layout.shape[0], linear.depth])?;
    let chunks = values.layout.size() / chunk(linear);
    let codes = aligned(on, &parts[0])?;
    let arguments = Dequantize { weights: first_line(&codes, &parts[1..]), out: address(&values), chunks };
    on.threads(&with_format(File::Dequantize, linear, true), c"dequantize", chunks, &arguments)
        .map(|()| values)
}
