//! Grouped GEMM `x × w`, whose sums run across the quantized lines, as in the experts' backward pass.
//!
//! A thread decodes a strip of a matrix's columns into its cache, and multiplies that as a dense product does.

use unipool_ir::{Format, Result};
use unipool_runtime::Launch;

use super::decode::{UNIT, bits};
use super::grouped::{Groups, pieces};
use super::kernels::{BAND, PITCH};
use super::matrix::{Matrix, Storage};
use crate::math::number::with_type;
use crate::memory::{Address, Grid, Workspace, collect, copy_grid};
use crate::routines::matmul::{Multiplier, Product};
use crate::threads::{share, team_size};

/// The most rows that share one decoding.
const PANEL: usize = 256;
/// The columns of a narrow strip, and half those of a wide one: whole groups in every format.
const STRIP: usize = 128;

/// # Safety
/// As for [`crate::run`].
pub(crate) unsafe fn multiply_untransposed(format: Format, launch: Launch<'_>) -> Result<()> {
    let ([x, left, right, parts @ ..], output) = (launch.inputs, &launch.outputs[0]) else {
        unreachable!("checked by shape inference")
    };
    let (dtype, size, depth) = (x.dtype, x.dtype.size(), x.layout.shape[2]);
    let (stack, width) = (Matrix::of(parts), output.layout.shape[output.layout.shape.len() - 1]);
    let apart = parts[0].layout.lines_apart().unwrap_or(0);
    // SAFETY: these are the launch's operands.
    let Groups { places, offsets, groups } =
        unsafe { Groups::new(x, [left, right], parts[0].layout.shape[0])? };
    let cut =
        groups.iter().flat_map(|(matrix, rows)| pieces(PANEL, rows.clone()).map(|rows| (*matrix, rows)));
    let panels = collect(groups.len() + places.len() / PANEL, cut)?;
    let height = panels.iter().map(|(_, rows)| rows.len()).max().unwrap_or(0);
    let cycles = (width * depth).saturating_mul(places.len() + 16 * panels.len()) / 32;
    // A wide strip must fit the L2 cache, and leave enough tasks.
    let is_wide = depth <= 1024 && panels.len() * width >= 8 * STRIP * team_size(cycles);
    let strip = if is_wide { 2 * STRIP } else { STRIP };
    let (x, out, across) = (Address::of(x), Grid::rows(Address::of(output), width), width.div_ceil(strip));
    let order = decoded_order(&Storage::new(dtype, Some(format), strip));

    share(panels.len() * across, cycles, &|tasks| {
        let mut multiplier = Multiplier::new(dtype, dtype)?;
        let mut memory = Workspace::new((height * depth + (depth + height) * strip) * size)?;
        let b = Grid::rows(memory.address(), strip);
        let sums = b.from(depth, 0, size);
        let a = Grid::rows(sums.from(height, 0, size).start, depth);
        let mut held = None;
        for task in tasks {
            let ((matrix, rows), left) = (&panels[task / across], task % across * strip);
            let storage = Storage::new(dtype, Some(format), strip.min(width - left));
            // SAFETY: the indices were checked, the buffers hold a panel and a strip, and no other task writes there.
            unsafe {
                if held.replace(task / across) != Some(task / across) {
                    for (row, &offset) in offsets[rows.clone()].iter().enumerate() {
                        copy_grid(Grid::rows(x.step(offset, size), 0), a.from(row, 0, size), 1, depth, size);
                    }
                }
                decode(&storage, stack.lines(matrix * apart, 1).terms(&storage, left), depth, b)?;
                multiplier.run(
                    Product { a, b, out: sums, height: rows.len(), width: storage.depth, depth },
                    rows.len(),
                );
                for (row, &place) in places[rows.clone()].iter().enumerate() {
                    with_type!(size, { 2 => u16, 4 => u32 }, T => {
                        let to = out.at::<T>(place, left);
                        for (column, &sum) in sums.from(row, 0, size).start.slice::<T>(0, storage.depth).iter().enumerate() {
                            *to.add(column - column % UNIT + order[column % UNIT]) = sum;
                        }
                    });
                }
            }
        }
        Ok(())
    })
}

/// Which weight of a unit is decoded to each place. None leaves its group.
fn decoded_order(storage: &Storage) -> [usize; UNIT] {
    let mut order = [0f32; UNIT];
    // SAFETY: there is room for the one unit.
    unsafe {
        (storage.kernels.arrange)(
            &[std::array::from_fn(|place| place as f32)],
            Address::new(order.as_mut_ptr()),
            1,
        )
    };
    order.map(|place| place as usize)
}

/// Writes the values of `count` lines to `to`, in the rows' dtype.
///
/// # Safety
/// Both must be in bounds, and the lines no longer than a wide strip.
unsafe fn decode(storage: &Storage, matrix: Matrix, count: usize, to: Grid) -> Result<()> {
    let mut memory = Workspace::new(4 * BAND * (PITCH + 2 * storage.groups))?;
    let band = Grid::rows(memory.address(), PITCH);
    let scales = [0, 1].map(|part| band.from(BAND, part * BAND * storage.groups, 4).start);
    let bytes = storage.depth * bits(storage.kind) / 8;
    for first in (0..count).step_by(BAND) {
        let lines = BAND.min(count - first);
        matrix.lines(first + 2 * BAND, 1).prefetch_lines(BAND, bytes);
        // SAFETY: the caller's promise, and the buffers hold a band.
        unsafe {
            (storage.kernels.decode)(&storage.lines(matrix.lines(first, 1), lines, scales), band.start);
            storage.narrow.copy(band, to.from(first, 0, storage.dtype.size()), lines, storage.depth);
        }
    }
    Ok(())
}
