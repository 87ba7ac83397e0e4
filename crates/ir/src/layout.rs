//! Where an array's elements lie in its buffer.

use std::ops::Range;

use smallvec::SmallVec;

use crate::{Shape, small_copy, small_from_fn};

/// The step of each axis, in elements. Zero repeats an element; a negative step runs backwards.
pub type Strides = SmallVec<[isize; 4]>;

/// Maps an index to the element `offset + Σ index[i] * strides[i]` of a buffer.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The length of each axis.
    pub shape: Shape,
    /// The step of each axis, in elements.
    pub strides: Strides,
    /// Where index zero lies, in elements.
    pub offset: usize,
}

/// How the matrices in the last two axes of a layout are stored, as BLAS wants to know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixOrder {
    /// Whether columns are contiguous rather than rows.
    pub transposed: bool,
    /// The step between the contiguous lines, at least their length.
    pub leading: usize,
}

// A derived clone would collect the small vectors.
impl Clone for Layout {
    #[inline]
    fn clone(&self) -> Self {
        Self { shape: small_copy(&self.shape), strides: small_copy(&self.strides), offset: self.offset }
    }
}

impl Layout {
    /// The row-major layout of `shape`.
    #[inline]
    pub fn contiguous(shape: &[usize]) -> Self {
        let mut strides: Strides = small_from_fn(shape.len(), |_| 0);
        let mut step = 1;
        for (stride, &length) in strides.iter_mut().zip(shape).rev() {
            *stride = step;
            step *= length.max(1) as isize;
        }
        Self { shape: small_copy(shape), strides, offset: 0 }
    }

    /// The number of elements.
    #[inline]
    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }

    /// The length and stride of each axis.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + ExactSizeIterator + Clone + '_ {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// Whether the elements follow each other in row-major order, from `offset` on.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.size() == 0 || is_packed(self.axes().rev())
    }

    /// Whether the elements follow each other in column-major order, from `offset` on.
    pub fn is_column_major(&self) -> bool {
        self.size() == 0 || is_packed(self.axes())
    }

    /// Whether some order of the axes makes it contiguous: no gaps, no element twice.
    pub fn is_dense(&self) -> bool {
        let mut axes: SmallVec<[_; 4]> = self.axes().collect();
        axes.sort_unstable_by_key(|&(_, stride)| stride);
        is_packed(axes.into_iter())
    }

    /// The elements of the buffer between the first and last that it touches.
    #[inline]
    pub fn span(&self) -> Range<usize> {
        let (mut below, mut above) = (0, 0);
        for (length, stride) in self.axes() {
            if length == 0 {
                return 0..0;
            }
            let reach = (length as isize - 1) * stride;
            (below, above) = (below + reach.min(0), above + reach.max(0));
        }
        self.offset.wrapping_add_signed(below)..self.offset.wrapping_add_signed(above) + 1
    }

    /// Where the element that is `position`-th in row-major order lies.
    pub fn locate(&self, mut position: usize) -> usize {
        self.axes().rev().fold(self.offset, |at, (length, stride)| {
            let index = position % length;
            position /= length;
            at.wrapping_add_signed(index as isize * stride)
        })
    }

    /// The same elements repeated to fill `shape`, which its own shape must broadcast to.
    #[inline]
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let mut strides: Strides = small_from_fn(shape.len(), |_| 0);
        for (stride, (length, own)) in strides.iter_mut().rev().zip(self.axes().rev()) {
            *stride = if length == 1 { 0 } else { own };
        }
        Self { shape: small_copy(shape), strides, offset: self.offset }
    }

    /// The listed axes, in that order; the others stay at index zero.
    pub fn pick(&self, axes: impl IntoIterator<Item = usize>) -> Self {
        let mut picked = Self { shape: Shape::new(), strides: Strides::new(), offset: self.offset };
        for axis in axes {
            picked.shape.push(self.shape[axis]);
            picked.strides.push(self.strides[axis]);
        }
        picked
    }

    /// The same elements, in row-major order, under a `shape` of equal size, if strides can say that.
    pub fn reshape(&self, shape: &[usize]) -> Option<Self> {
        let mut result = Self { offset: self.offset, ..Self::contiguous(shape) };
        if self.is_contiguous() {
            return Some(result);
        }
        let mut source = self.axes().rev().filter(|&(length, _)| length != 1);
        // The run of evenly spaced source elements that new axes are being cut from.
        let (mut left, mut step) = (1, 1);
        for (stride, &length) in result.strides.iter_mut().zip(shape).rev() {
            while left % length != 0 {
                let (next_length, next_stride) = source.next()?;
                if left == 1 {
                    step = next_stride;
                } else if next_stride != step * left as isize {
                    return None;
                }
                left *= next_length;
            }
            *stride = step;
            step *= length as isize;
            left /= length;
        }
        Some(result)
    }

    /// A contiguous layout that is not empty, with all but its last axis as one.
    pub fn as_matrix(&self) -> Self {
        let columns = self.shape.last().copied().unwrap_or(1);
        Self { offset: self.offset, ..Self::contiguous(&[self.size() / columns, columns]) }
    }

    /// The lines from one matrix of a stack to the next, if each is contiguous, as in the first lines of a larger stack.
    pub fn lines_apart(&self) -> Option<usize> {
        let &[count, lines, length] = &self.shape[..] else { return None };
        let stride = if count > 1 { usize::try_from(self.strides[0]).ok()? } else { lines * length };
        let is_regular = is_packed(self.axes().skip(1).rev()) && stride.is_multiple_of(length);
        stride.checked_div(length).filter(|&apart| is_regular && apart >= lines)
    }

    /// How the last two axes are stored, if BLAS can read them as they are.
    pub fn matrix_order(&self) -> Option<MatrixOrder> {
        let mut axes = self.axes().rev();
        let (columns, rows) = (axes.next()?, axes.next()?);
        let order = |line: (usize, isize), across: (usize, isize), transposed| {
            let leading = if across.0 == 1 { line.0 } else { usize::try_from(across.1).ok()? };
            ((line.0 == 1 || line.1 == 1) && leading >= line.0).then_some(MatrixOrder { transposed, leading })
        };
        order(columns, rows, false).or_else(|| order(rows, columns, true))
    }
}

fn is_packed(innermost_first: impl Iterator<Item = (usize, isize)>) -> bool {
    let mut step = 1;
    innermost_first.filter(|&(length, _)| length != 1).all(|(length, stride)| {
        let packed = stride == step;
        step *= length as isize;
        packed
    })
}
