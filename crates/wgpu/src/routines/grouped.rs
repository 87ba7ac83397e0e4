//! Grouped GEMM: gathered products of which many share a matrix, as the tokens of an expert do.
//!
//! The rows are sorted by their matrix on the device, and each tile gathers rows of one group. Quantized weights
//! are decoded on their way into a tile.

use unipool_codegen::temporary;
use unipool_ir::{Dtype, Format, Layout, Mode, Result};
use unipool_runtime::{Operand, Scratch};

use super::call::{Along, Call};
use super::gemv::{AFFINE, FEW, MINIFLOAT};
use super::index::resolve_both;
use super::order::{can_sort, ranked};
use super::report::Report;
use super::tiles::{self, Products};
use super::tiling::Tiling;
use crate::device::Device;
use crate::queue::Recorder;

const GROUPED: &str = include_str!("../shaders/product/grouped.wgsl");

/// Up to this many rows for each matrix, a GEMV for each pair costs less than tiles that are mostly empty.
pub(super) const FEW_ROWS: usize = 8;

/// Whether to group the quantized products of the stacks `x` and `packed` at so many `pairs` of indices.
pub(super) fn pays(x: &Layout, packed: &Layout, pairs: usize) -> bool {
    x.shape[1] > FEW || pairs * x.shape[1] > FEW_ROWS * packed.shape[0]
}

/// Whether it reaches these operands, the first of which is `x` and the last the result.
pub(super) fn can_multiply(device: &Device, operands: &[(Dtype, &Layout)], matrices: usize) -> bool {
    let ((dtype, x), (_, output)) = (operands[0], operands[operands.len() - 1]);
    let rows = output.size() / output.shape[output.shape.len() - 1];
    // The table takes one binding, and a stand-in for biases as many as the scales.
    let (scales_dtype, scales) = operands[operands.len() - 2];
    let more = 1 + (scales.span().len() * scales_dtype.size()).div_ceil(device.profile.page);
    dtype != Dtype::C64
        && x.shape[2].max(output.size() / rows) <= 1 << 27
        && 4 * (2 * rows + matrices + 1) <= device.profile.page
        && can_sort(device, rows)
        && tiles::can_multiply(device, operands, x.shape[2], more)
}

/// The right side of the products.
#[derive(Clone, Copy)]
pub(super) struct Stack<'a, 'b> {
    /// One operand `[B, K, N]`, or the parts of a format.
    pub parts: &'b [Operand<'a>],
    pub format: Option<Format>,
    /// Whether its contiguous lines are columns.
    pub along_terms: bool,
    pub tf32: bool,
}

pub(super) fn multiply<'a>(
    recorder: &mut Recorder,
    x: &Operand<'a>,
    Stack { parts: weights, format, along_terms, tf32 }: Stack<'a, '_>,
    indices: [&Operand; 2],
    output: &Operand<'a>,
    report: &Report,
    scratch: &'a dyn Scratch,
) -> Result<()> {
    let (stack, groups) = (&weights[0], weights[0].layout.shape[0]);
    let (each, k, n) =
        (x.layout.shape[1], x.layout.shape[2], output.layout.shape[output.layout.shape.len() - 1]);
    let rows = output.layout.size() / n;
    let [left, right] =
        resolve_both(recorder, [&x.layout, &Layout::contiguous(&[groups])], indices, report, scratch)?;
    let [keys, positions] = ranked(recorder, &right, scratch)?;
    let table = temporary(scratch, Dtype::I32, &[2 * rows + groups + 1])?;
    let call = Call::new(recorder, &[include_str!("../shaders/product/groups.wgsl")], Dtype::I32);
    (call.writes(&table).reads(&left).reads(&keys).reads(&positions))
        .with(&[
            ("rows", rows),
            ("groups", groups),
            ("each", each),
            ("left_row", x.layout.strides[1] as usize),
        ])
        .each(recorder, rows.max(groups + 1))?;

    let code: &[_] = match format.map(|format| format.mode()) {
        None => &[GROUPED],
        Some(Mode::Affine) => &[GROUPED, AFFINE],
        Some(_) => &[GROUPED, MINIFLOAT],
    };
    // Tiles are chosen as if all groups had one size.
    let (batches, m) = (groups, rows.div_ceil(groups));
    let typical = Products {
        batches,
        m,
        n,
        k,
        batch_step: 0,
        row_step: n,
        along_terms: [true, along_terms],
        format,
        tf32,
    };
    let tiling = Tiling::new(recorder.device, x.dtype, &typical);
    let products = Products { batches: rows / tiling.lines[0] + groups, m: tiling.lines[0], ..typical };
    let [matrix, down, across] = [0, 1, 2].map(|axis| stack.layout.strides[axis] as usize);
    tiles::multiply_in(tiling, recorder, code, products, output, scratch, |call| {
        let length = call.run_length();
        let call = (call.reads_runs(x, Along::last(x, length)))
            .with(&[("rows", rows), ("groups", groups), ("left_column", x.layout.strides[2] as usize)])
            .with(&[("right_matrix", format.and_then(|_| stack.layout.lines_apart()).unwrap_or(matrix))])
            .with(&[("right_row", down), ("right_column", across)]);
        let call = match format {
            Some(format) => tiles::reads_quantized(call, format, weights),
            None => {
                call.reads_runs(stack, Along { axis: if along_terms { 1 } else { 2 }, length, regular: true })
            }
        };
        call.reads(&table)
    })
}
