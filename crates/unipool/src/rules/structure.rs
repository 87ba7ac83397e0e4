//! Primitives that only move elements. They are linear, so each is its own jvp.

use unipool_ir::{AxisSet, Dtype, Primitive, ReduceOp, Result, Shape, Slice, View};

use super::{Batched, Call, Derivatives, Rules, apply_to, for_each_wanted, shifted, sum_of_terms};
use crate::Array;
use crate::ops::{
    add, astype, expand_set, index_dtype, inverse_order, iota, multiply, narrow, permute, reshape_to,
    scatter, squeeze_set, take_slice, update_slice, view_as, zeros, zeros_like,
};

fn prepend<T: Copy>(first: T, rest: &[T]) -> smallvec::SmallVec<[T; 4]> {
    [first].into_iter().chain(rest.iter().copied()).collect()
}

fn batched_slice(slice: &Slice, size: usize) -> Slice {
    Slice {
        start: prepend(0, &slice.start),
        step: prepend(1, &slice.step),
        shape: prepend(size, &slice.shape),
    }
}

impl Rules for View {
    fn jvp(&self, _call: &Call, tangents: &[Option<Array>]) -> Result<Derivatives> {
        let is_constant = matches!(self, View::StopGradient | View::Bitcast(_));
        sum_of_terms(tangents, |_, tangent| {
            (!is_constant).then(|| view_as(tangent, self.clone())).transpose()
        })
    }

    fn vjp(&self, call: &Call, cotangents: &[Option<Array>], wanted: &[bool]) -> Result<Derivatives> {
        let x = &call.inputs[0];
        for_each_wanted(cotangents, wanted, |_, cotangent| {
            match self {
                View::StopGradient | View::Bitcast(_) => return Ok(None),
                View::Reshape(_) | View::Flatten(..) => reshape_to(cotangent, x.shape()),
                &View::Squeeze(axes) => expand_set(cotangent, axes),
                &View::ExpandDims(axes) => squeeze_set(cotangent, axes),
                View::Broadcast(_) => Ok(cotangent.clone()),
                View::Transpose(order) => permute(cotangent, inverse_order(order)),
                View::Slice(slice) => update_slice(&zeros_like(x)?, slice.clone(), cotangent),
                View::Strided { shape, strides, offset } => {
                    let places = strided_places(shape, strides, *offset, index_dtype(x.size()))?;
                    let flat = zeros(&[x.size()], x.dtype())?;
                    reshape_to(
                        &scatter(&flat, AxisSet::all(1), &[places], cotangent, Some(ReduceOp::Sum))?,
                        x.shape(),
                    )
                }
            }
            .map(Some)
        })
    }

    fn vmap(&self, inputs: &[Batched], size: usize) -> Result<Vec<Array>> {
        let mut x = inputs[0].array.clone();
        let view = match self {
            View::StopGradient | View::Bitcast(_) => self.clone(),
            View::Reshape(shape) => View::Reshape(prepend(size, shape)),
            View::Flatten(start, end) => View::Flatten(start + 1, end + 1),
            &View::Squeeze(axes) => View::Squeeze(shifted(axes)),
            &View::ExpandDims(axes) => return Ok(vec![expand_set(&x, shifted(axes))?]),
            View::Broadcast(shape) => {
                x = inputs[0].aligned(shape.len())?;
                View::Broadcast(prepend(size, shape))
            }
            View::Transpose(order) => {
                View::Transpose(prepend(0, &order.iter().map(|axis| axis + 1).collect::<Shape>()))
            }
            View::Slice(slice) => View::Slice(batched_slice(slice, size)),
            View::Strided { shape, strides, offset } => {
                let member = inputs[0].shape().iter().product::<usize>() as isize;
                View::Strided {
                    shape: prepend(size, shape),
                    strides: prepend(member, strides),
                    offset: *offset,
                }
            }
        };
        Ok(vec![view_as(&x, view)?])
    }
}

/// The element that each index of a strided view reads.
fn strided_places(shape: &[usize], strides: &[isize], offset: usize, dtype: Dtype) -> Result<Array> {
    let start = astype(if shape.contains(&0) { 0 } else { offset }, dtype)?;
    shape.iter().zip(strides).enumerate().try_fold(start, |places, (axis, (&length, &stride))| {
        let stride = if length > 1 && !shape.contains(&0) { stride } else { 0 };
        add(places, multiply(iota(length, shape.len() - 1 - axis, dtype)?, stride)?)
    })
}

/// A primitive whose value is that of its first input.
pub(super) struct Identity<'a>(pub(super) &'a Primitive);

impl Rules for Identity<'_> {
    fn jvp(&self, _call: &Call, tangents: &[Option<Array>]) -> Result<Derivatives> {
        Ok(vec![tangents[0].clone()])
    }

    fn vjp(&self, _call: &Call, cotangents: &[Option<Array>], _wanted: &[bool]) -> Result<Derivatives> {
        Ok(cotangents.to_vec())
    }

    fn vmap(&self, inputs: &[Batched], size: usize) -> Result<Vec<Array>> {
        let mut arrays: Vec<Array> = inputs.iter().map(|input| input.array.clone()).collect();
        arrays[0] = inputs[0].spread(size)?;
        apply_to(self.0.clone(), &arrays)
    }
}

pub(super) struct Concatenate(pub(super) usize);

impl Rules for Concatenate {
    fn jvp(&self, call: &Call, tangents: &[Option<Array>]) -> Result<Derivatives> {
        let parts = (0..tangents.len())
            .map(|input| call.tangent_or_zeros(tangents, input))
            .collect::<Result<Vec<_>>>()?;
        Ok(vec![apply_to(Primitive::Concatenate(self.0), &parts)?.pop()])
    }

    fn vjp(&self, call: &Call, cotangents: &[Option<Array>], wanted: &[bool]) -> Result<Derivatives> {
        let lengths = call.inputs.iter().map(|input| input.shape()[self.0]);
        let parts: Vec<_> =
            lengths.scan(0, |end, length| Some((std::mem::replace(end, *end + length), length))).collect();
        for_each_wanted(cotangents, wanted, |input, cotangent| {
            narrow(cotangent, self.0, parts[input].0, parts[input].1).map(Some)
        })
    }

    fn vmap(&self, inputs: &[Batched], size: usize) -> Result<Vec<Array>> {
        let parts = inputs.iter().map(|input| input.spread(size)).collect::<Result<Vec<_>>>()?;
        apply_to(Primitive::Concatenate(self.0 + 1), &parts)
    }
}

pub(super) struct SliceUpdate<'a>(pub(super) &'a Slice);

impl Rules for SliceUpdate<'_> {
    fn jvp(&self, call: &Call, tangents: &[Option<Array>]) -> Result<Derivatives> {
        let [target, update] = [0, 1].map(|input| call.tangent_or_zeros(tangents, input));
        Ok(vec![Some(update_slice(&target?, self.0.clone(), &update?)?)])
    }

    fn vjp(&self, _call: &Call, cotangents: &[Option<Array>], wanted: &[bool]) -> Result<Derivatives> {
        for_each_wanted(cotangents, wanted, |input, cotangent| match input {
            0 => update_slice(cotangent, self.0.clone(), &zeros(&[], cotangent.dtype())?).map(Some),
            _ => take_slice(cotangent, self.0.clone()).map(Some),
        })
    }

    fn vmap(&self, inputs: &[Batched], size: usize) -> Result<Vec<Array>> {
        let update = inputs[1].aligned(self.0.shape.len())?;
        Ok(vec![update_slice(&inputs[0].spread(size)?, batched_slice(self.0, size), &update)?])
    }
}
