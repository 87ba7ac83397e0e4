//! Convolutions, which are linear in each input.

use unipool_ir::{Conv, ConvRole, Result};

use super::{Batched, Call, Derivatives, Rules, for_each_wanted, sum_of_terms};
use crate::Array;
use crate::ops::{apply_conv, flatten, moveaxis, signed, unflatten, zeros};

/// The arrays that a role is computed from, each named by the role that computes it.
fn operands(role: ConvRole) -> [ConvRole; 2] {
    match role {
        ConvRole::Output => [ConvRole::Input, ConvRole::Weight],
        ConvRole::Input => [ConvRole::Output, ConvRole::Weight],
        ConvRole::Weight => [ConvRole::Input, ConvRole::Output],
    }
}

impl Rules for Conv {
    fn jvp(&self, call: &Call, tangents: &[Option<Array>]) -> Result<Derivatives> {
        sum_of_terms(tangents, |side, tangent| {
            let (a, b) = if side == 0 { (tangent, &call.inputs[1]) } else { (&call.inputs[0], tangent) };
            apply_conv(self.clone(), a, b).map(Some)
        })
    }

    fn vjp(&self, call: &Call, cotangents: &[Option<Array>], wanted: &[bool]) -> Result<Derivatives> {
        for_each_wanted(cotangents, wanted, |side, cotangent| {
            let role = operands(self.role)[side];
            let [a, b] = operands(role)
                .map(|array| if array == self.role { cotangent } else { &call.inputs[1 - side] });
            apply_conv(Conv { role, padding_after: Vec::new(), ..self.clone() }, a, b).map(Some)
        })
    }

    fn vmap(&self, inputs: &[Batched], size: usize) -> Result<Vec<Array>> {
        if self.role != ConvRole::Weight && !inputs[1].is_batched {
            let result = apply_conv(self.clone(), &flatten(&inputs[0].array, 0, 1)?, &inputs[1].array)?;
            return Ok(vec![unflatten(&result, 0, &signed([size, inputs[0].shape()[0]]))?]);
        }
        // Each member becomes groups of its own.
        let merged = |side: usize| match (inputs[side].spread(size)?, operands(self.role)[side]) {
            (weight, ConvRole::Weight) => flatten(&weight, 0, 1),
            (signal, _) => flatten(&moveaxis(&signal, 0, -2)?, -2, -1),
        };
        if size == 0 {
            let [a, b] = [0, 1].map(|side| zeros(inputs[side].shape(), inputs[side].array.dtype()));
            return Ok(vec![
                Batched { array: apply_conv(self.clone(), &a?, &b?)?, is_batched: false }.spread(0)?,
            ]);
        }
        let result =
            apply_conv(Conv { groups: self.groups * size, ..self.clone() }, &merged(0)?, &merged(1)?)?;
        let axis = if self.role == ConvRole::Weight { 0 } else { result.ndim() - 1 };
        let split = unflatten(&result, axis as isize, &signed([size, result.shape()[axis] / size]))?;
        Ok(vec![moveaxis(&split, axis as isize, 0)?])
    }
}
