//! Finding the elements of strided operands.

use std::ops::Range;

use smallvec::SmallVec;
use unipool_ir::Layout;

use super::Address;

/// Some axes of one operand, counted through in row-major order and merged where strides allow.
#[derive(Clone, Debug)]
pub(crate) struct Axes {
    /// The length and stride of all but the innermost, outermost first.
    outer: SmallVec<[(usize, isize); 2]>,
    /// The length of the innermost.
    pub run: usize,
    /// Its stride.
    pub stride: isize,
}

impl Axes {
    pub fn new(axes: impl IntoIterator<Item = (usize, isize)>) -> Self {
        let mut merged = Self { outer: SmallVec::new(), run: 1, stride: 0 };
        for (length, stride) in axes.into_iter().filter(|&(length, _)| length != 1) {
            if merged.run != 1 && Some(merged.stride) != stride.checked_mul(length as isize) {
                merged.outer.push((merged.run, merged.stride));
                merged.run = 1;
            }
            merged.run *= length;
            merged.stride = stride;
        }
        merged
    }

    /// A range of the axes of `layout`.
    pub fn of(layout: &Layout, axes: Range<usize>) -> Self {
        Self::new(axes.map(|axis| (layout.shape[axis], layout.strides[axis])))
    }

    /// The number of positions.
    pub fn size(&self) -> usize {
        self.outer.iter().fold(self.run, |size, (length, _)| size * length)
    }

    /// Whether every position is the same element.
    pub fn is_still(&self) -> bool {
        self.stride == 0 && self.outer.is_empty()
    }

    /// The offset of `position`, and how many positions from there on are evenly spaced.
    #[inline]
    pub fn run_at(&self, position: usize) -> (isize, usize) {
        if self.outer.is_empty() {
            return (position as isize * self.stride, self.run - position);
        }
        let (mut rest, within) = (position / self.run, position % self.run);
        let mut offset = within as isize * self.stride;
        for &(length, stride) in self.outer[1..].iter().rev() {
            offset += (rest % length) as isize * stride;
            rest /= length;
        }
        (offset + rest as isize * self.outer[0].1, self.run - within)
    }

    /// The offset of `position`.
    #[inline]
    pub fn locate(&self, position: usize) -> isize {
        self.run_at(position).0
    }

    /// The offset of each position from `first` on, counted up without a division. It wraps around.
    pub fn offsets(&self, first: usize) -> impl Iterator<Item = isize> + '_ {
        let axes = || [(self.run, self.stride)].into_iter().chain(self.outer.iter().rev().copied());
        let digit = |rest: &mut usize, (length, stride): (usize, isize)| {
            Some((std::mem::replace(rest, *rest / length) % length, length, stride))
        };
        let mut digits: SmallVec<[(usize, usize, isize); 24]> = axes().scan(first, digit).collect();
        let mut next: isize = digits.iter().map(|&(index, _, stride)| index as isize * stride).sum();
        std::iter::repeat_with(move || {
            let offset = next;
            for (index, length, stride) in &mut digits {
                (*index, next) = (*index + 1, next + *stride);
                if index < length {
                    break;
                }
                (*index, next) = (0, next - *length as isize * *stride);
            }
            offset
        })
    }

    /// Cuts `positions` into evenly spaced runs.
    #[inline]
    pub fn runs(&self, positions: Range<usize>) -> impl Iterator<Item = Run> + '_ {
        let mut done = 0;
        std::iter::from_fn(move || {
            let left = positions.len() - done;
            (left > 0).then(|| {
                let (offset, available) = self.run_at(positions.start + done);
                let run = Run { skipped: done, length: left.min(available), offset };
                done += run.length;
                run
            })
        })
    }
}

/// Positions whose elements are [`Axes::stride`] apart.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    /// The positions in earlier runs.
    pub skipped: usize,
    pub length: usize,
    /// Where the first element lies.
    pub offset: isize,
}

/// The elements of a matrix, with strides in elements.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grid {
    pub start: Address,
    /// From one line to the next.
    pub down: isize,
    /// From one column to the next.
    pub across: isize,
}

impl Grid {
    /// Lines of adjacent elements, `pitch` apart.
    pub fn rows(start: Address, pitch: usize) -> Self {
        Self { start, down: pitch as isize, across: 1 }
    }

    pub fn transposed(self) -> Self {
        Self { start: self.start, down: self.across, across: self.down }
    }

    /// The part from this line and column on, for elements of `size` bytes.
    #[inline(always)]
    pub fn from(self, line: usize, column: usize, size: usize) -> Self {
        let start = self.start.step(line as isize * self.down + column as isize * self.across, size);
        Self { start, ..self }
    }

    #[inline(always)]
    pub fn at<T>(self, line: usize, column: usize) -> *mut T {
        self.from(line, column, size_of::<T>()).start.ptr()
    }
}
