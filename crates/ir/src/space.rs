//! The index space of a kernel, with as few axes as its operands' strides allow.

use smallvec::{SmallVec, smallvec};

use crate::{AxisSet, Fused, Layout, Shape, Strides};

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

/// The points of a [`Fused`] launch. Operands are numbered inputs, then outputs, then counters.
///
/// An operand's element at a point is its layout's offset plus its steps along both walks. A counter
/// is such a sum too, from offset zero, with no memory behind it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Space {
    /// From row to row; for a plain map, from point to point.
    pub rows: Walk,
    /// Along one row.
    pub along: Walk,
}

impl Space {
    /// The space of `fused`, given the layouts of its inputs and then its outputs.
    pub fn new<'a>(fused: &Fused, layouts: impl IntoIterator<Item = &'a Layout>) -> Self {
        let rank = fused.shape.len();
        let unit = |&axis: &usize| (0..rank).map(|other| isize::from(other == axis)).collect::<Strides>();
        let counters: SmallVec<[Strides; 2]> = fused.counters.iter().map(unit).collect();
        let mut operands: SmallVec<[&[isize]; 8]> = layouts.into_iter().map(|l| &l.strides[..]).collect();
        operands.extend(counters.iter().map(|strides| &strides[..]));
        let kept: AxisSet = (0..rank).filter(|&axis| !fused.reduced.contains(axis)).collect();
        Self {
            rows: Walk::new(&fused.shape, kept.iter(), &operands),
            along: Walk::new(&fused.shape, fused.reduced.iter(), &operands),
        }
    }
}
