//! Grouped GEMM, for a mixture of experts with several rows for each.

use unipool_codegen::temporary;
use unipool_ir::{Dtype, Layout, Linear, Result};
use unipool_runtime::Operand;

use super::aligned;
use super::tiling::{Hardware, chunk, with_format};
use crate::arguments::Arguments;
use crate::launcher::Launcher;
use crate::routines::IndexPairs;
use crate::source::File;

/// The rows of a tile, the lines of a block and its threads, as the kernel has them.
const TILE: usize = 128;
/// Each has a count in the shared memory of the block that sorts.
const MOST_MATRICES: usize = 8192;
/// The kernels count rows and blocks in 32 bits.
const MOST_ROWS: usize = 1 << 28;
/// Two stages of rows, with their padding.
const SHARED: usize = 2 * TILE * 320;

/// Whether `products` like `product`, with matrices from `stack`, can be grouped, and share enough for that to pay.
pub(crate) fn suits(on: Hardware, product: &Linear, products: usize, stack: &Layout) -> bool {
    let (rows, matrices) = (products.saturating_mul(product.rows), stack.shape[0]);
    on.has_tensor_cores(product.dtype)
        && on.shared_memory >= SHARED + (4 << 10)
        && matrices <= MOST_MATRICES
        && (32.max(2 * matrices)..MOST_ROWS).contains(&rows)
        && (rows / TILE + matrices).saturating_mul(stack.shape[1].div_ceil(TILE)).max(product.depth)
            < MOST_ROWS
}

/// `parts` are those of a stack of quantized matrices.
pub(crate) fn multiply(
    on: Launcher,
    product: &Linear,
    (x, parts): (&Operand, &[Operand]),
    indices: &IndexPairs,
    output: &Operand,
) -> Result<()> {
    let (products, matrices, width) = (indices.count(), parts[0].layout.shape[0], parts[0].layout.shape[1]);
    let most_tiles = products * product.rows / TILE + matrices.min(products);
    let members = temporary(on.scratch, Dtype::I32, &[products, 2])?;
    let tiles = temporary(on.scratch, Dtype::I32, &[most_tiles, 3])?;
    let (x, codes) = (aligned(on, x)?, aligned(on, &parts[0])?);
    let arguments = Arguments::default()
        .arrays([
            Some(&codes),
            parts.get(1),
            parts.get(2),
            Some(&x),
            Some(output),
            Some(&members),
            Some(&tiles),
        ])
        .sizes([products, product.rows, product.depth / chunk(product), width, most_tiles]);
    let arguments = indices.arguments(arguments);
    let module = indices.module(with_format(File::GroupedGemm, product, true));
    let sorters = products.next_multiple_of(32).min(1024);
    on.start(on.device.hand_written(&module, c"group_rows")?, [1, 1], sorters, 4 * matrices, &arguments)?;
    let blocks = most_tiles * width.div_ceil(TILE);
    on.start(on.device.hand_written(&module, c"grouped_gemm")?, [blocks, 1], TILE, SHARED, &arguments)
}
