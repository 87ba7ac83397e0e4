//! Primitives that rearrange an array by changing its layout alone.

use serde::{Deserialize, Serialize};

use crate::{
    AxisSet, Dtype, Layout, MAX_RANK, Result, Shape, Spec, Strides, Tuple, broadcasts_to, ensure, small_copy,
    small_from_fn,
};

/// A box of evenly spaced elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Slice {
    /// The first index along each axis.
    pub start: Shape,
    /// The step along each axis.
    pub step: Strides,
    /// The number of elements along each axis.
    pub shape: Shape,
}

impl Slice {
    /// All of an array of that shape.
    #[inline]
    pub fn whole(shape: &[usize]) -> Self {
        let rank = shape.len();
        Self { start: small_from_fn(rank, |_| 0), step: small_from_fn(rank, |_| 1), shape: small_copy(shape) }
    }

    /// Whether it is all of an array of that shape, in order.
    #[inline]
    pub fn is_whole(&self, shape: &[usize]) -> bool {
        self.shape.iter().eq(shape)
            && self.start.iter().all(|&start| start == 0)
            && self.step.iter().all(|&step| step == 1)
    }

    pub(crate) fn validate(&self, of: &[usize]) -> Result<()> {
        let inside = |axis: usize| {
            let (first, step, count) = (self.start[axis] as i128, self.step[axis] as i128, self.shape[axis]);
            let indices = 0..of[axis] as i128;
            let last = || first + (count as i128 - 1) * step;
            count == 0
                || count <= of[axis] && step != 0 && indices.contains(&first) && indices.contains(&last())
        };
        let ranks = [self.start.len(), self.step.len(), self.shape.len()];
        ensure!(
            ranks == [of.len(); 3] && (0..of.len()).all(inside),
            "[slice] {} elements from {} in steps of {} do not lie within shape {}.",
            Tuple(&self.shape),
            Tuple(&self.start),
            Tuple(&self.step),
            Tuple(of)
        );
        Ok(())
    }

    /// The part of `layout` that it covers.
    pub fn apply(&self, layout: &Layout) -> Layout {
        if self.shape.contains(&0) {
            return Layout::contiguous(&self.shape);
        }
        let mut result = Layout { shape: Shape::from_slice(&self.shape), ..layout.clone() };
        for (axis, stride) in result.strides.iter_mut().enumerate() {
            result.offset = result.offset.wrapping_add_signed(self.start[axis] as isize * *stride);
            *stride *= if self.shape[axis] == 1 { 1 } else { self.step[axis] };
        }
        result
    }
}

/// A new way to look at the same bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum View {
    /// The array as it is, but a constant to differentiation.
    StopGradient,
    /// The elements in row-major order under a new shape.
    Reshape(Shape),
    /// Merges the axes from the first up to, but not including, the second.
    Flatten(usize, usize),
    /// Removes axes of length one.
    Squeeze(AxisSet),
    /// Inserts axes of length one, named by their place in the result.
    ExpandDims(AxisSet),
    /// Repeats the array to fill a shape.
    Broadcast(Shape),
    /// Lists the input's axes in their new order.
    Transpose(Shape),
    /// Takes a part.
    Slice(Slice),
    /// Any layout over the elements in row-major order.
    Strided {
        /// The shape of the result.
        shape: Shape,
        /// Its strides.
        strides: Strides,
        /// Its first element.
        offset: usize,
    },
    /// The same bytes as another dtype; the last axis grows or shrinks to fit.
    Bitcast(Dtype),
}

impl View {
    pub(crate) fn infer(&self, input: &Spec) -> Result<Spec> {
        let (from, rank) = (Tuple(&input.shape), input.shape.len());
        let shape = match self {
            Self::StopGradient => input.shape.clone(),
            Self::Reshape(shape) => {
                let spec = Spec::new(shape, input.dtype);
                spec.validate("reshape")?;
                ensure!(
                    spec.size() == input.size(),
                    "[reshape] An array of size {} does not fit shape {}.",
                    input.size(),
                    Tuple(shape)
                );
                return Ok(spec);
            }
            &Self::Flatten(start, end) => {
                ensure!(start <= end && end <= rank, "[flatten] Shape {from} has no axes {start} to {end}.");
                let mut shape = input.shape.clone();
                let merged = shape.drain(start..end).product();
                shape.insert(start, merged);
                shape
            }
            Self::Squeeze(axes) => {
                for axis in axes.iter() {
                    ensure!(
                        input.shape.get(axis) == Some(&1),
                        "[squeeze] Axis {axis} of shape {from} does not have length 1."
                    );
                }
                axes.remove(&input.shape)
            }
            Self::ExpandDims(axes) => {
                ensure!(axes.fits(rank + axes.len()), "[expand_dims] An axis is beyond shape {from}.");
                axes.insert(&input.shape, 1)
            }
            Self::Broadcast(shape) => {
                check_broadcast(&input.shape, shape)?;
                small_copy(shape)
            }
            Self::Transpose(order) => {
                let named: AxisSet = order.iter().map(|&axis| axis.min(MAX_RANK)).collect();
                ensure!(
                    order.len() == rank && named == AxisSet::all(rank),
                    "[transpose] Axes {} are not an ordering of the {rank} axes of shape {from}.",
                    Tuple(order)
                );
                small_from_fn(rank, |axis| input.shape[order[axis]])
            }
            Self::Slice(slice) => {
                slice.validate(&input.shape)?;
                small_copy(&slice.shape)
            }
            Self::Strided { shape, strides, offset } => {
                check_strided(shape, strides, *offset, input.size())?;
                shape.clone()
            }
            &Self::Bitcast(dtype) => return bitcast(input, dtype),
        };
        Ok(Spec { shape, dtype: input.dtype })
    }

    /// The layout of `output` over an input of `dtype`, or `None` if that must be made contiguous first.
    pub fn apply(&self, input: &Layout, dtype: Dtype, output: &Spec) -> Option<Layout> {
        match self {
            _ if output.size() == 0 => Some(Layout::contiguous(&output.shape)),
            Self::StopGradient => Some(input.clone()),
            Self::Reshape(_) | Self::Flatten(..) | Self::Squeeze(_) | Self::ExpandDims(_) => {
                input.reshape(&output.shape)
            }
            Self::Broadcast(shape) => Some(input.broadcast(shape)),
            Self::Transpose(order) => Some(input.pick(order.iter().copied())),
            Self::Slice(slice) => Some(slice.apply(input)),
            Self::Strided { shape, strides, offset } => input.is_contiguous().then(|| Layout {
                shape: shape.clone(),
                strides: shape.iter().zip(strides).map(|(&n, &s)| if n == 1 { 0 } else { s }).collect(),
                offset: input.offset + offset,
            }),
            Self::Bitcast(to) if to.size() == dtype.size() => Some(input.clone()),
            Self::Bitcast(to) => {
                let start = input.offset * dtype.size();
                (input.is_contiguous() && start.is_multiple_of(to.size()))
                    .then(|| Layout { offset: start / to.size(), ..Layout::contiguous(&output.shape) })
            }
        }
    }
}

pub(crate) fn check_broadcast(from: &[usize], to: &[usize]) -> Result<()> {
    ensure!(
        broadcasts_to(from, to),
        "[broadcast_to] Shape {} cannot be broadcast to {}.",
        Tuple(from),
        Tuple(to)
    );
    Ok(())
}

fn check_strided(shape: &[usize], strides: &[isize], offset: usize, size: usize) -> Result<()> {
    Spec::new(shape, Dtype::U8).validate("as_strided")?;
    ensure!(
        shape.len() == strides.len(),
        "[as_strided] Shape {} and strides {} differ in length.",
        Tuple(shape),
        Tuple(strides)
    );
    let (mut first, mut last) = (offset as i128, offset as i128);
    for (&length, &stride) in shape.iter().zip(strides) {
        let reach = (length as i128 - 1) * stride as i128;
        *(if reach < 0 { &mut first } else { &mut last }) += reach;
    }
    ensure!(
        shape.contains(&0) || first >= 0 && last < size as i128,
        "[as_strided] The view reaches elements {first} to {last}, out of bounds for size {size}."
    );
    Ok(())
}

fn bitcast(input: &Spec, dtype: Dtype) -> Result<Spec> {
    let mut shape = input.shape.clone();
    if dtype.size() != input.dtype.size() {
        let bytes = shape.pop().map(|length| length * input.dtype.size());
        ensure!(
            bytes.is_some_and(|bytes| bytes.is_multiple_of(dtype.size())),
            "[view] The last axis of a {} array of shape {} holds no whole number of {dtype}.",
            input.dtype,
            Tuple(&input.shape)
        );
        shape.extend(bytes.map(|bytes| bytes / dtype.size()));
    }
    Ok(Spec { shape, dtype })
}
