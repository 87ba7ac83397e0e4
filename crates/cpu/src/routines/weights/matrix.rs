//! How weights are stored, and where.

use unipool_ir::{Dtype, Format, Mode};
use unipool_runtime::Operand;

use super::decode::{self, Kind, UNIT};
use super::kernels::{Kernels, Lines};
use crate::loops;
use crate::memory::{Address, Converter, Grid, prefetch};

/// What the matrices of a launch have in common.
pub(super) struct Storage {
    /// That of the rows and the result.
    pub dtype: Dtype,
    pub format: Option<Format>,
    pub kind: Kind,
    /// The weights in a line.
    pub depth: usize,
    /// The scales of a line.
    pub groups: usize,
    pub kernels: Kernels,
    /// From `dtype` to `float32`, and back.
    pub widen: Converter,
    pub narrow: Converter,
}

impl Storage {
    pub fn new(dtype: Dtype, format: Option<Format>, depth: usize) -> Self {
        let kind = match (format.map(|format| (format.mode(), format.bits())), dtype) {
            (Some((Mode::Affine, bits)), _) => bits as Kind,
            (Some((_, 4)), _) => decode::FP4,
            (Some(_), _) => decode::FP8,
            (None, Dtype::BF16) => decode::BF16,
            (None, Dtype::F16) => decode::F16,
            (None, _) => decode::F32,
        };
        Self {
            dtype,
            format,
            kind,
            depth,
            groups: format.map_or(0, |format| depth / format.group_size()),
            kernels: Kernels::new(kind, format.map_or(UNIT, |format| format.group_size())),
            widen: Converter::new(dtype, Dtype::F32),
            narrow: Converter::new(Dtype::F32, dtype),
        }
    }

    /// The first `count` lines of `matrix`, with their scales and biases widened into `buffers`.
    ///
    /// # Safety
    /// The matrix must have these lines, and each buffer room for all their groups.
    pub unsafe fn lines(&self, matrix: Matrix, count: usize, buffers: [Address; 2]) -> Lines {
        let [weights, parts @ ..] = matrix.0;
        let [scales, biases] = buffers.map(|buffer| Grid::rows(buffer, self.groups));
        let group_size = self.format.map_or(UNIT, |format| format.group_size());
        let lines = Lines {
            start: weights.start,
            pitch: weights.down,
            count,
            depth: self.depth,
            group_size,
            scales,
            biases,
        };
        let Some(mode) = self.format.map(|format| format.mode()) else { return lines };
        let (size, used) = if mode == Mode::Affine { (self.dtype.size(), 2) } else { (1, 1) };
        for (from, to) in parts.into_iter().zip([scales, biases]).take(used) {
            let is_dense = from.down == (self.groups * size) as isize;
            let (runs, length) = if is_dense { (1, count * self.groups) } else { (count, self.groups) };
            for run in 0..runs {
                // SAFETY: the caller's promise.
                unsafe {
                    self.widen_scales(mode, from.from(run, 0, 1).start, to.from(run, 0, 4).start, length)
                };
            }
            // The thread's next block most likely follows.
            let next = from.from(count, 0, 1).start.ptr::<u8>();
            (0..(length * size).min(2048)).step_by(64).for_each(|byte| prefetch(next.wrapping_add(byte)));
        }
        lines
    }

    /// # Safety
    /// Both must hold `count` elements, and not overlap.
    unsafe fn widen_scales(&self, mode: Mode, from: Address, to: Address, count: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            let each = |value: fn(u8) -> f32| {
                let pairs = to.slice_mut(0, count).iter_mut().zip(from.slice(0, count));
                pairs.for_each(|(to, &byte)| *to = value(byte))
            };
            match (mode, self.dtype) {
                (Mode::Affine, Dtype::F32) => to.ptr::<f32>().copy_from_nonoverlapping(from.ptr(), count),
                (Mode::Affine, _) => loops::cast(self.dtype, Dtype::F32)(to, from, from, from, count),
                (Mode::Nvfp4, _) => each(decode::e4m3),
                _ => each(|exponent| f32::from_bits((u32::from(exponent) << 23).max(1 << 22))),
            }
        }
    }
}

/// Lines of weights, then those of their scales and biases if they have any, all counted in bytes.
#[derive(Clone, Copy)]
pub(super) struct Matrix([Grid; 3]);

impl Matrix {
    pub fn plain(start: Address, pitch: isize) -> Self {
        let missing = Grid::rows(Address::NULL, 0);
        Self([Grid { start, down: pitch, across: 1 }, missing, missing])
    }

    /// The matrix of these parts, or all those of a contiguous stack as one.
    pub fn of(parts: &[Operand<'_>]) -> Self {
        let mut matrix = Self::plain(Address::NULL, 0);
        for (grid, part) in matrix.0.iter_mut().zip(parts) {
            let mut axes = part.layout.axes().rev();
            let ((length, _), (lines, stride)) =
                axes.next().zip(axes.next()).expect("matrices have two axes");
            let pitch = if lines == 1 { length as isize } else { stride };
            *grid = Grid { start: Address::of(part), down: pitch * part.dtype.size() as isize, across: 1 };
        }
        matrix
    }

    /// Its lines from `first` on, `step` apart.
    pub fn lines(self, first: usize, step: isize) -> Self {
        Self(self.0.map(|part| Grid { down: part.down * step, ..part.from(first, 0, 1) }))
    }

    /// Its quantized lines from term `first` on, which starts a group.
    pub fn terms(self, storage: &Storage, first: usize) -> Self {
        let Some(format) = storage.format else { unreachable!("only quantized lines are cut") };
        let scale_size = if format.mode() == Mode::Affine { storage.dtype.size() } else { 1 };
        let [weights, scales, biases] = self.0;
        let of_groups = |part: Grid| part.from(0, first / format.group_size(), scale_size);
        Self([weights.from(0, first * format.bits() / 8, 1), of_groups(scales), of_groups(biases)])
    }

    /// Asks for the first `bytes` of so many lines, and for their first scales and biases.
    pub fn prefetch_lines(self, count: usize, bytes: usize) {
        for line in 0..count {
            (0..bytes).step_by(64).for_each(|byte| prefetch(self.0[0].at::<u8>(line, byte)));
            self.0[1..].iter().for_each(|part| prefetch(part.at::<u8>(line, 0)));
        }
    }

    /// Asks for its first weights. The kernels ask for those that follow the lines they work on.
    pub fn prefetch(self) {
        (0..2048).step_by(64).for_each(|byte| prefetch(self.0[0].start.ptr::<u8>().wrapping_add(byte)));
    }
}
