//! Reductions: each element has a weight in its result, which serves jvp and vjp.

use unipool_ir::{AxisSet, ReduceOp, Reduction, Result};

use super::{Batched, Call, Derivatives, Rules, for_each_wanted, shifted, sum_of_terms};
use crate::Array;
use crate::ops::{
    ScanOrder, astype, broadcast_to, conjugate, count, cummax, cumprod, divide, equal, expand_set, flatten,
    fold, inverse_order, isnan, logical_or, maximum, multiply, permute, reduce, reshape_to, select,
    zero_beats_overflow,
};

pub(super) struct Reduce {
    pub(super) reduction: Reduction,
    pub(super) axes: AxisSet,
    pub(super) keepdims: bool,
}

impl Reduce {
    fn with_kept_axes(&self, result: &Array) -> Result<Array> {
        expand_set(result, if self.keepdims { AxisSet::EMPTY } else { self.axes })
    }

    /// Where the extremes are, and how many each result has: tied elements share it equally.
    fn extremes(&self, call: &Call) -> Result<(Array, Array)> {
        let x = &call.inputs[0];
        let hits = logical_or(equal(x, self.with_kept_axes(call.output())?)?, isnan(x)?)?;
        let ties = fold(&astype(&hits, x.dtype().inexact().widened())?, ReduceOp::Sum, self.axes, true)?;
        Ok((hits, ties))
    }

    /// For each element, the product of all the others, found without dividing by what may be zero.
    fn cofactors(&self, x: &Array) -> Result<Array> {
        let order: Vec<usize> =
            (0..x.ndim()).filter(|&axis| !self.axes.contains(axis)).chain(self.axes.iter()).collect();
        let moved = permute(&astype(x, x.dtype().widened())?, order.iter().copied())?;
        let rows = flatten(&moved, -(self.axes.len() as isize), -1)?;
        let both_ways = [false, true].map(|reverse| ScanOrder { reverse, inclusive: false });
        let [before, after] = both_ways.map(|order| cumprod(&rows, Some(-1), order));
        let of_others = |kinds: &Array| {
            let [before, after] = both_ways.map(|order| cummax(kinds, Some(-1), order));
            maximum(before?, after?)
        };
        let products = zero_beats_overflow(multiply(before?, after?)?, &rows, of_others)?;
        permute(&reshape_to(&products, moved.shape())?, inverse_order(&order))
    }
}

impl Rules for Reduce {
    fn jvp(&self, call: &Call, tangents: &[Option<Array>]) -> Result<Derivatives> {
        sum_of_terms(tangents, |_, tangent| {
            let weighted = match self.reduction {
                Reduction::Fold(ReduceOp::Sum) | Reduction::Mean => {
                    return reduce(tangent, self.reduction, self.axes, self.keepdims).map(Some);
                }
                Reduction::Fold(ReduceOp::Prod) => multiply(tangent, self.cofactors(&call.inputs[0])?)?,
                Reduction::Fold(ReduceOp::Max | ReduceOp::Min) => {
                    let (hits, ties) = self.extremes(call)?;
                    select(hits, divide(tangent, ties)?, 0)?
                }
            };
            fold(&weighted, ReduceOp::Sum, self.axes, self.keepdims).map(Some)
        })
    }

    fn vjp(&self, call: &Call, cotangents: &[Option<Array>], wanted: &[bool]) -> Result<Derivatives> {
        for_each_wanted(cotangents, wanted, |_, cotangent| {
            let (x, cotangent) = (&call.inputs[0], self.with_kept_axes(cotangent)?);
            match self.reduction {
                Reduction::Fold(ReduceOp::Sum) => broadcast_to(&cotangent, x.shape()),
                Reduction::Mean => {
                    let share = divide(astype(cotangent, x.dtype().widened())?, count(x, self.axes))?;
                    broadcast_to(&astype(share, x.dtype())?, x.shape())
                }
                Reduction::Fold(ReduceOp::Prod) => multiply(cotangent, conjugate(self.cofactors(x)?)?),
                Reduction::Fold(ReduceOp::Max | ReduceOp::Min) => {
                    let (hits, ties) = self.extremes(call)?;
                    select(hits, divide(cotangent, ties)?, 0)
                }
            }
            .map(Some)
        })
    }

    fn vmap(&self, inputs: &[Batched], _size: usize) -> Result<Vec<Array>> {
        Ok(vec![reduce(&inputs[0].array, self.reduction, shifted(self.axes), self.keepdims)?])
    }
}
