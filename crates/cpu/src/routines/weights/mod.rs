//! GEMV and skinny GEMM: products `x × wᵀ` with a layer's weights, plain or quantized, read as they are stored.
//!
//! Only `x` is rearranged ([`rows`]). With one row, weights go from memory to registers and no further. With more,
//! a band of lines is decoded into the L1 cache, and all rows pass over it while the next band arrives. Threads
//! share the result in [`block`]s: of one product here, of several with epilogues in [`linear`], and of those
//! that indices choose in [`grouped`].

mod block;
mod decode;
mod grouped;
mod kernels;
pub(crate) mod linear;
mod matrix;
#[cfg(target_arch = "x86_64")]
mod nibbles;
mod rows;
mod untransposed;
#[cfg(target_arch = "x86_64")]
mod x86;

use unipool_ir::{Dtype, Format, Result};
use unipool_runtime::{Launch, Scratch};

use self::block::{Blocks, Worker};
pub(crate) use self::grouped::{multiply_gathered, multiply_gathered_quantized};
use self::matrix::{Matrix, Storage};
use self::rows::{Rows, Source};
pub(crate) use self::untransposed::multiply_untransposed;
use crate::memory::{Address, Grid, Temporary};
use crate::routines::matmul::Product;
use crate::simd::amx;
use crate::threads::share;

/// The most terms that are summed in one running total of each lane, where the weights are not quantized.
const MOST_TERMS: usize = 1 << 15;

/// Whether these kernels beat packing the weights, which are not quantized.
fn beats_packing(dtype: Dtype, [height, width, depth]: [usize; 3]) -> bool {
    let most_rows = match dtype {
        Dtype::BF16 if amx::is_available() => width.max(256),
        Dtype::BF16 | Dtype::F16 | Dtype::F32 => 192,
        _ => 0,
    };
    height <= most_rows && width >= 32 && (256..=MOST_TERMS).contains(&depth)
}

/// Whether [`multiply`] takes this product, and is the best way to it.
pub(crate) fn suits(dtype: Dtype, Product { b, height, width, depth, .. }: Product) -> bool {
    b.down == 1 && beats_packing(dtype, [height, width, depth])
}

/// # Safety
/// The product must be one that [`suits`], its matrices in bounds, and its result overlap nothing.
pub(crate) unsafe fn multiply(dtype: Dtype, product: Product, scratch: &dyn Scratch) -> Result<()> {
    let Product { a, b, out, height, width, depth } = product;
    let matrix = Matrix::plain(b.start, b.across * dtype.size() as isize);
    // SAFETY: the caller's promise.
    unsafe { in_blocks(&Storage::new(dtype, None, depth), a, matrix, out, [height, width], scratch) }
}

/// # Safety
/// As for [`crate::run`].
pub(crate) unsafe fn multiply_quantized(
    format: Format,
    launch: Launch<'_>,
    scratch: &dyn Scratch,
) -> Result<()> {
    let ([x, parts @ ..], output) = (launch.inputs, &launch.outputs[0]) else {
        unreachable!("checked by shape inference")
    };
    let (height, depth, width) = (x.layout.shape[0], x.layout.shape[1], parts[0].layout.shape[0]);
    let storage = Storage::new(x.dtype, Some(format), depth);
    let (x, out) = (Grid::rows(Address::of(x), depth), Grid::rows(Address::of(output), width));
    // SAFETY: the operands are contiguous.
    unsafe { in_blocks(&storage, x, Matrix::of(parts), out, [height, width], scratch) }
}

/// # Safety
/// `x` must have `height` rows, the matrix `width` lines, and `out` both; `out` must overlap nothing.
unsafe fn in_blocks(
    storage: &Storage,
    x: Grid,
    matrix: Matrix,
    out: Grid,
    [height, width]: [usize; 2],
    scratch: &dyn Scratch,
) -> Result<()> {
    let blocks = Blocks::new(storage, height, width);
    let memory = Temporary::new(Rows::bytes(storage, blocks.method, height), scratch)?;
    let rows = Rows { start: memory.start, height, method: blocks.method };
    // SAFETY: that memory holds all rows.
    unsafe { rows.fill_on_all_cores(storage, Source::all(x))? };
    let across = width.div_ceil(blocks.width);
    share(height.div_ceil(blocks.height) * across, blocks.cycles, &|tasks| {
        let worker = Worker::new(storage, &blocks)?;
        for (turn, task) in tasks.enumerate() {
            let (top, left) = (task / across * blocks.height, task % across * blocks.width);
            let rows = rows.part(storage, top, blocks.height);
            let (lines, count) = (matrix.lines(left, 1), blocks.width.min(width - left));
            if turn == 0 {
                lines.prefetch();
            }
            // SAFETY: the block lies within the product, and no other task writes there.
            unsafe {
                let sums = worker.multiply(rows, lines, count);
                storage.narrow.copy(sums, out.from(top, left, storage.dtype.size()), rows.height, count);
            }
        }
        Ok(())
    })
}
