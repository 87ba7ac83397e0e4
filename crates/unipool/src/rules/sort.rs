//! Operations that treat each line of the last axis by itself: sorts, searches and random bits.

use unipool_ir::{Primitive, Result, Routine};

use super::{Batched, Call, Derivatives, Rules, apply_to, for_each_wanted, sum_of_terms};
use crate::Array;
use crate::ops::{scatter_along_axis, take_along_axis, zeros_like};

pub(super) struct RowWise<'a>(pub(super) &'a Primitive);

impl RowWise<'_> {
    /// Where each element of the result came from, if it is a rearrangement of the input.
    fn origins(&self, call: &Call) -> Result<Option<Array>> {
        let Primitive::Routine(routine) = self.0 else { return Ok(None) };
        let routine = match *routine {
            Routine::Sort { indices: false } => Routine::Sort { indices: true },
            Routine::Partition { kth, indices: false } => Routine::Partition { kth, indices: true },
            _ => return Ok(None),
        };
        Ok(apply_to(Primitive::Routine(routine), call.inputs)?.pop())
    }
}

impl Rules for RowWise<'_> {
    fn jvp(&self, call: &Call, tangents: &[Option<Array>]) -> Result<Derivatives> {
        sum_of_terms(tangents, |_, tangent| {
            self.origins(call)?.map(|origins| take_along_axis(tangent, &origins, Some(-1))).transpose()
        })
    }

    fn vjp(&self, call: &Call, cotangents: &[Option<Array>], wanted: &[bool]) -> Result<Derivatives> {
        for_each_wanted(cotangents, wanted, |_, cotangent| {
            let put_back =
                |origins| scatter_along_axis(&zeros_like(cotangent)?, &origins, cotangent, -1, None);
            self.origins(call)?.map(put_back).transpose()
        })
    }

    fn vmap(&self, inputs: &[Batched], size: usize) -> Result<Vec<Array>> {
        let inputs = inputs.iter().map(|input| input.spread(size)).collect::<Result<Vec<_>>>()?;
        apply_to(self.0.clone(), &inputs)
    }
}
