//! The way of several operands through an index space, on as few axes as their strides allow.

use smallvec::{SmallVec, smallvec};

use crate::{Shape, Strides};

/// Axes that several operands are stepped through together, outermost first.
///
/// It has no axis of length one, so a walk over one point has no axes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Walk {
    /// The length of each axis.
    pub shape: Shape,
    /// Each operand's strides.
    pub strides: SmallVec<[Strides; 4]>,
}

impl Walk {
    /// Walks `axes` of `shape` in row-major order, merging those that every operand crosses evenly.
    pub fn new(shape: &[usize], axes: impl IntoIterator<Item = usize>, operands: &[&[isize]]) -> Self {
        let mut walk = Self { shape: Shape::new(), strides: smallvec![Strides::new(); operands.len()] };
        for axis in axes.into_iter().filter(|&axis| shape[axis] != 1) {
            let length = shape[axis];
            let continues = |(merged, own): (&Strides, &&[isize])| {
                merged.last().is_some_and(|&outer| Some(outer) == own[axis].checked_mul(length as isize))
            };
            let merges = walk.strides.iter().zip(operands).all(continues);
            let outer = if merges { walk.shape.pop().unwrap_or(1) } else { 1 };
            walk.shape.push(outer * length);
            for (merged, own) in walk.strides.iter_mut().zip(operands) {
                merged.truncate(walk.shape.len() - 1);
                merged.push(own[axis]);
            }
        }
        walk
    }

    /// The number of points.
    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }
}
