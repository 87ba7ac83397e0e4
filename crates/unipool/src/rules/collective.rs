//! Operations among processes.
//!
//! As in MLX, a result that all members get counts once, and they are expected to do the same with it. So a
//! sum hands its cotangent back as it is, and a gather hands back this member's part. Where members get
//! different results, their losses add up, and cotangents travel the opposite way.

use unipool_ir::{Collective, CollectiveOp, ReduceOp, Result};

use super::{Batched, Call, Derivatives, Rules, for_each_wanted, sum_of_terms};
use crate::Array;
use crate::distributed::{Group, all_gather, all_sum, recv_like, send};
use crate::ops::{
    add, astype, depends, divide, equal, expand_dims, maximum, multiply, narrow, reshape_to, select,
    swapaxes, zeros_like,
};

/// This member's share in a maximum or minimum: nothing, all, or a part where several tie.
fn share(call: &Call, group: Group) -> Result<Array> {
    let x = &call.inputs[0];
    let reaches = astype(equal(x, call.output())?, unipool_ir::Dtype::I32)?;
    astype(divide(&reaches, maximum(all_sum(&reaches, group)?, 1)?)?, x.dtype())
}

impl Rules for Collective {
    fn jvp(&self, call: &Call, tangents: &[Option<Array>]) -> Result<Derivatives> {
        let group = Group::of(self);
        sum_of_terms(tangents, |_, tangent| {
            match self.op {
                CollectiveOp::Reduce(ReduceOp::Max | ReduceOp::Min) => {
                    all_sum(&multiply(tangent, share(call, group)?)?, group)
                }
                _ => group.apply(self.op.clone(), &[tangent]),
            }
            .map(Some)
        })
    }

    fn vjp(&self, call: &Call, cotangents: &[Option<Array>], wanted: &[bool]) -> Result<Derivatives> {
        let group = Group::of(self);
        for_each_wanted(cotangents, wanted, |_, cotangent| {
            let x = &call.inputs[0];
            // The other end is past its half of the forward pass only if this end has run its own.
            let after_forward = |array: Array| Ok(depends(&[array], call.outputs)?.remove(0));
            match self.op {
                CollectiveOp::Reduce(ReduceOp::Sum) => Ok(cotangent.clone()),
                CollectiveOp::Reduce(_) => multiply(cotangent, share(call, group)?),
                CollectiveOp::Gather => {
                    let rows = cotangent.shape()[0] / self.size;
                    reshape_to(&narrow(cotangent, 0, group.rank() * rows, rows)?, x.shape())
                }
                CollectiveOp::SumScatter => all_gather(cotangent, group),
                CollectiveOp::Send(to) => after_forward(add(cotangent, recv_like(cotangent, to, group)?)?),
                // Zeros that are not to be had before the cotangent has been sent.
                CollectiveOp::Receive(from, _) => {
                    after_forward(select(false, send(cotangent, from, group)?, zeros_like(x)?)?)
                }
            }
            .map(Some)
        })
    }

    fn vmap(&self, inputs: &[Batched], _size: usize) -> Result<Vec<Array>> {
        let (x, apply) = (&inputs[0].array, |x: &Array| Group::of(self).apply(self.op.clone(), &[x]));
        Ok(vec![match self.op {
            CollectiveOp::Gather | CollectiveOp::SumScatter => {
                let rows_first = if x.ndim() == 1 { expand_dims(x, 0)? } else { swapaxes(x, 0, 1)? };
                swapaxes(&apply(&rows_first)?, 0, 1)?
            }
            _ => apply(x)?,
        }])
    }
}
