//! Scans. The transpose of a running sum is the running sum the other way.

use unipool_ir::{BinaryOp, Primitive, ReduceOp, Result, Routine};

use super::{Batched, Call, Derivatives, Rules, for_each_wanted, sum_of_terms};
use crate::Array;
use crate::ops::{
    add, astype, broadcast_to, conjugate, divide, equal, exp, greater, index_dtype, iota, isnan, isneginf,
    log, logical_and, logical_or, multiply, negative, not_equal, scatter_along_axis, select, subtract,
    take_along_axis, zeros_like,
};

#[derive(Clone, Copy)]
pub(super) struct Scan {
    pub(super) op: BinaryOp,
    pub(super) axis: usize,
    pub(super) reverse: bool,
    pub(super) inclusive: bool,
}

impl Scan {
    fn run(self, op: BinaryOp, x: &Array) -> Result<Array> {
        let Self { axis, reverse, inclusive, .. } = self;
        Array::apply(Primitive::Routine(Routine::Scan { op, axis, reverse, inclusive }), &[x])
    }

    fn transposed(self) -> Self {
        Self { reverse: !self.reverse, ..self }
    }

    fn including_own(self) -> Self {
        Self { inclusive: true, ..self }
    }

    /// The input and the result, before that was narrowed: in 16 bits it has lost what derivatives need.
    fn widened(self, x: &Array, y: &Array) -> Result<(Array, Array)> {
        let wide = astype(x, x.dtype().widened())?;
        let result = if x.dtype().is_half() { self.run(self.op, &wide)? } else { y.clone() };
        Ok((wide, result))
    }

    /// Two pairs `(p, q)` such that the derivative of running product `j` by a factor `i` within it is the
    /// sum of `p[i] * q[j]`. The second serves the first zero, which cannot be divided out.
    fn product_factors(self, x: &Array, y: &Array) -> Result<[(Array, Array); 2]> {
        let (x, y) = &self.widened(x, y)?;
        let is_zero = equal(x, 0)?;
        let zeros_so_far =
            self.including_own().run(BinaryOp::Add, &astype(&is_zero, index_dtype(x.shape()[self.axis]))?)?;
        let first_zero = logical_and(&is_zero, equal(zeros_so_far, 1)?)?;
        let inverse = select(&is_zero, 0, divide(1, select(&is_zero, 1, x)?)?)?;
        let without_it = self.run(BinaryOp::Multiply, &select(&first_zero, 1, x)?)?;
        Ok([(inverse, y.clone()), (astype(first_zero, x.dtype())?, without_it)])
    }

    /// The index of the element that each running extreme is, the latest at a tie, and whether there is one.
    fn holders(self, x: &Array) -> Result<(Array, Array)> {
        let length = x.shape()[self.axis];
        let dtype = index_dtype(length);
        let latest = if self.reverse { ReduceOp::Min } else { ReduceOp::Max };
        let nobody = Array::constant(latest.identity(dtype))?;
        let leads = logical_or(equal(x, self.including_own().run(self.op, x)?)?, isnan(x)?)?;
        let holders = self.run(
            latest.combine(),
            &select(leads, iota(length, x.ndim() - 1 - self.axis, dtype)?, &nobody)?,
        )?;
        let exists = not_equal(&holders, nobody)?;
        Ok((select(&exists, holders, 0)?, exists))
    }

    /// `exp(outer[j]) * Σ d[i] * exp(inner[i])` over the running range, kept in logarithms so that
    /// nothing overflows.
    fn softly_weighted(self, d: &Array, inner: &Array, outer: &Array) -> Result<Array> {
        let side = |d: &Array| {
            let positive = greater(d, 0)?;
            let terms = select(&positive, add(log(select(&positive, d, 1)?)?, inner)?, f64::NEG_INFINITY)?;
            let total = self.run(BinaryOp::LogAddExp, &terms)?;
            exp(select(isneginf(&total)?, &total, add(&total, outer)?)?)
        };
        let d = astype(d, d.dtype().widened())?;
        subtract(side(&d)?, side(&negative(&d)?)?)
    }

    /// `-y`, but zero weight for an empty sum.
    fn log_normaliser(self, x: &Array, y: &Array) -> Result<Array> {
        let (_, y) = self.widened(x, y)?;
        select(isneginf(&y)?, &y, negative(&y)?)
    }
}

impl Rules for Scan {
    fn jvp(&self, call: &Call, tangents: &[Option<Array>]) -> Result<Derivatives> {
        let (x, y) = (&call.inputs[0], call.output());
        sum_of_terms(tangents, |_, tangent| {
            match self.op {
                BinaryOp::Add => self.run(BinaryOp::Add, tangent),
                BinaryOp::Multiply => {
                    let term = |(p, q): (Array, Array)| {
                        multiply(self.run(BinaryOp::Add, &multiply(tangent, p)?)?, q)
                    };
                    let [regular, at_zero] = self.product_factors(x, y)?.map(term);
                    add(regular?, at_zero?)
                }
                BinaryOp::LogAddExp => self.softly_weighted(tangent, x, &self.log_normaliser(x, y)?),
                _ => {
                    let (holders, exists) = self.holders(x)?;
                    select(exists, take_along_axis(tangent, &holders, Some(self.axis as isize))?, 0)
                }
            }
            .map(Some)
        })
    }

    fn vjp(&self, call: &Call, cotangents: &[Option<Array>], wanted: &[bool]) -> Result<Derivatives> {
        let (x, y, back) = (&call.inputs[0], call.output(), self.transposed());
        for_each_wanted(cotangents, wanted, |_, cotangent| {
            match self.op {
                BinaryOp::Add => back.run(BinaryOp::Add, cotangent),
                BinaryOp::Multiply => {
                    let term = |(p, q): (Array, Array)| {
                        multiply(
                            back.run(BinaryOp::Add, &multiply(cotangent, conjugate(q)?)?)?,
                            conjugate(p)?,
                        )
                    };
                    let [regular, at_zero] = self.product_factors(x, y)?.map(term);
                    add(regular?, at_zero?)
                }
                BinaryOp::LogAddExp => back.softly_weighted(cotangent, &self.log_normaliser(x, y)?, x),
                _ => {
                    let (holders, exists) = self.holders(x)?;
                    let passed = broadcast_to(&select(exists, cotangent, 0)?, x.shape())?;
                    scatter_along_axis(
                        &zeros_like(x)?,
                        &holders,
                        &passed,
                        self.axis as isize,
                        Some(ReduceOp::Sum),
                    )
                }
            }
            .map(Some)
        })
    }

    fn vmap(&self, inputs: &[Batched], _size: usize) -> Result<Vec<Array>> {
        Ok(vec![Self { axis: self.axis + 1, ..*self }.run(self.op, &inputs[0].array)?])
    }
}
