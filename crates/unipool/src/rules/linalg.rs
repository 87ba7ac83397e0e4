//! Solvers and triangular factorisations. One that reads a single triangle depends on that alone.

use unipool_ir::{Linalg, Result};

use super::{Batched, Call, Derivatives, Rules, for_each_wanted, or_zeros, spectral, sum_of_terms};
use crate::Array;
use crate::linalg::{Triangle, adjoint, apply, inv, record, sides, solve_triangular, times};
use crate::ops::{
    add, argsort, expand_dims, eye, multiply, narrow, negative, pad, select, subtract, sum, take_along_axis,
    tril, triu,
};

impl Rules for Linalg {
    fn jvp(&self, call: &Call, tangents: &[Option<Array>]) -> Result<Derivatives> {
        let (a, out) = (&call.inputs[0], call.output());
        let Some(da) = &tangents[0] else {
            return Ok(vec![Some(resolve(*self, a, &call.tangent_or_zeros(tangents, 1)?)?)]);
        };
        let tangent = match *self {
            Self::Inverse => negative(times(&times(out, da)?, out)?)?,
            Self::Solve | Self::SolveTriangular { .. } => {
                let moved = sum_of_terms(tangents, |side, tangent| match side {
                    0 => negative(times(&read_part(*self, tangent)?, out)?).map(Some),
                    _ => Ok(Some(tangent.clone())),
                })?;
                return moved.iter().flatten().map(|moved| resolve(*self, a, moved).map(Some)).collect();
            }
            Self::Determinant => sum(&multiply(adjoint(&adjugate(a)?)?, da)?, [-2, -1], false)?,
            Self::Adjugate => {
                let inverse = inv(a)?;
                let growth = sum(&multiply(adjoint(&inverse)?, da)?, [-2, -1], true)?;
                subtract(multiply(growth, out)?, times(&times(out, da)?, &inverse)?)?
            }
            Self::PseudoInverse { .. } => {
                let turned = adjoint(da)?;
                let outside = subtract(&turned, times(&times(&turned, a)?, out)?)?;
                let inside = times(&times(&turned, &adjoint(out)?)?, out)?;
                let first = subtract(times(&gram(out)?, &outside)?, times(&times(out, da)?, out)?)?;
                add(first, subtract(&inside, times(&times(out, a)?, &inside)?)?)?
            }
            Self::Cholesky => {
                let half = solve_triangular(out, &spectral::mirrored(da)?, Triangle::Lower)?;
                times(out, &lower_half(&solve_triangular(out, &adjoint(&half)?, Triangle::Lower)?)?)?
            }
            Self::Lu => {
                let (lower, upper) = square_factors(out)?;
                let ordered = take_along_axis(da, &expand_dims(&call.outputs[2], -1)?, Some(-2))?;
                let inner =
                    over(&solve_triangular(&lower, &ordered, Triangle::Lower)?, &upper, Triangle::Upper)?;
                let tangent = add(times(&lower, &tril(&inner, -1)?)?, times(&triu(&inner, 0)?, &upper)?)?;
                return Ok(vec![Some(tangent), None, None]);
            }
            Self::Qr => {
                let (q, r) = (out, &call.outputs[1]);
                let scaled = over(&leading(da, q)?, &leading(r, q)?, Triangle::Upper)?;
                let inner = times(&adjoint(q)?, &scaled)?;
                let turn = skew(&tril(&inner, -1)?)?;
                let dq = add(times(q, &subtract(&turn, inner)?)?, scaled)?;
                return Ok(vec![
                    Some(dq),
                    Some(triu(&subtract(times(&adjoint(q)?, da)?, times(&turn, r)?)?, 0)?),
                ]);
            }
            Self::Svd { .. } | Self::Eigh { .. } | Self::Eig { .. } => return spectral::jvp(*self, call, da),
        };
        Ok(vec![Some(tangent)])
    }

    fn vjp(&self, call: &Call, cotangents: &[Option<Array>], wanted: &[bool]) -> Result<Derivatives> {
        let (a, out) = (&call.inputs[0], call.output());
        let given = |output: usize| or_zeros(cotangents[output].clone(), &call.outputs[output]);
        let g = &given(0)?;
        let pulled = match *self {
            Self::Inverse => negative(times(&times(&adjoint(out)?, g)?, &adjoint(out)?)?)?,
            Self::Solve | Self::SolveTriangular { .. } => {
                let transposed = if let Self::SolveTriangular { upper } = *self {
                    Self::SolveTriangular { upper: !upper }
                } else {
                    *self
                };
                let pulled = resolve(transposed, &adjoint(a)?, g)?;
                return for_each_wanted(cotangents, wanted, |side, _| match side {
                    0 => read_part(*self, &negative(times(&pulled, &adjoint(out)?)?)?).map(Some),
                    _ => Ok(Some(pulled.clone())),
                });
            }
            Self::Determinant => multiply(expand_dims(g, [-2, -1])?, adjoint(&adjugate(a)?)?)?,
            Self::Adjugate => {
                let inverse = adjoint(&inv(a)?)?;
                let growth = sum(&multiply(g, out)?, [-2, -1], true)?;
                subtract(multiply(growth, &inverse)?, times(&times(&adjoint(out)?, g)?, &inverse)?)?
            }
            Self::PseudoInverse { .. } => {
                let inner = times(out, &adjoint(g)?)?;
                let outside = times(&subtract(adjoint(g)?, times(a, &inner)?)?, &gram(out)?)?;
                let inside = subtract(subtract(&inner, adjoint(&inner)?)?, times(&inner, &times(out, a)?)?)?;
                add(outside, times(&adjoint(out)?, &inside)?)?
            }
            Self::Cholesky => {
                let upper = adjoint(out)?;
                let half = solve_triangular(&upper, &lower_half(&times(&upper, g)?)?, Triangle::Upper)?;
                spectral::folded(&over(&half, out, Triangle::Lower)?)?
            }
            Self::Lu => {
                let (lower, upper) = square_factors(out)?;
                let (lower, upper) = (adjoint(&lower)?, adjoint(&upper)?);
                let inner = add(tril(&times(&lower, g)?, -1)?, triu(&times(g, &upper)?, 0)?)?;
                let ordered =
                    over(&solve_triangular(&lower, &inner, Triangle::Upper)?, &upper, Triangle::Lower)?;
                take_along_axis(&ordered, &expand_dims(&argsort(&call.outputs[2], Some(-1))?, -1)?, Some(-2))?
            }
            Self::Qr => {
                let (q, r, gr) = (out, &call.outputs[1], triu(&given(1)?, 0)?);
                let along = times(&adjoint(q)?, g)?;
                let turn = tril(&skew(&subtract(&along, times(&gr, &adjoint(r)?)?)?)?, -1)?;
                let scaled = add(g, times(q, &subtract(turn, along)?)?)?;
                let first = over(&scaled, &adjoint(&leading(r, q)?)?, Triangle::Lower)?;
                add(times(q, &gr)?, extended(&first, sides(a))?)?
            }
            Self::Svd { .. } | Self::Eigh { .. } | Self::Eig { .. } => {
                spectral::vjp(*self, call, cotangents)?
            }
        };
        Ok(vec![Some(pulled)])
    }

    fn vmap(&self, inputs: &[Batched], size: usize) -> Result<Vec<Array>> {
        let inputs = inputs.iter().map(|input| input.spread(size)).collect::<Result<Vec<_>>>()?;
        record(*self, &inputs.iter().collect::<Vec<_>>())
    }
}

fn resolve(op: Linalg, a: &Array, b: &Array) -> Result<Array> {
    apply("solve", op, &[a, b]).map(|[x]| x)
}

fn adjugate(a: &Array) -> Result<Array> {
    apply("det", Linalg::Adjugate, &[a]).map(|[adjugate]| adjugate)
}

/// The part of a matrix that a solver reads.
fn read_part(op: Linalg, a: &Array) -> Result<Array> {
    match op {
        Linalg::SolveTriangular { upper: true } => triu(a, 0),
        Linalg::SolveTriangular { upper: false } => tril(a, 0),
        _ => Ok(a.clone()),
    }
}

/// `b × a⁻¹` for a triangular `a`.
fn over(b: &Array, a: &Array, triangle: Triangle) -> Result<Array> {
    let transposed = if triangle == Triangle::Upper { Triangle::Lower } else { Triangle::Upper };
    adjoint(&solve_triangular(&adjoint(a)?, &adjoint(b)?, transposed)?)
}

fn gram(a: &Array) -> Result<Array> {
    times(a, &adjoint(a)?)
}

fn skew(a: &Array) -> Result<Array> {
    subtract(a, adjoint(a)?)
}

/// The lower triangle, with half the diagonal.
fn lower_half(a: &Array) -> Result<Array> {
    select(spectral::on_diagonal(a)?, multiply(a, 0.5)?, tril(a, 0)?)
}

/// As many of the first columns as `like` has.
fn leading(a: &Array, like: &Array) -> Result<Array> {
    narrow(a, a.ndim() - 1, 0, sides(like).1)
}

/// `a` among zeros, as matrices of this size.
fn extended(a: &Array, (rows, columns): (usize, usize)) -> Result<Array> {
    let mut widths = vec![(0, 0); a.ndim() - 2];
    widths.extend([(0, rows - sides(a).0), (0, columns - sides(a).1)]);
    pad(a, &widths, 0)
}

/// `L` and `U` from the one matrix that holds both, made square with parts of the identity.
fn square_factors(factors: &Array) -> Result<(Array, Array)> {
    let ((rows, columns), last, dtype) = (sides(factors), factors.ndim() - 1, factors.dtype());
    let steps = rows.min(columns);
    let lower = extended(&tril(&narrow(factors, last, 0, steps)?, -1)?, (rows, rows))?;
    let upper = extended(&triu(&narrow(factors, last - 1, 0, steps)?, 0)?, (columns, columns))?;
    let rest = subtract(
        eye(columns, columns, 0, dtype)?,
        extended(&eye(steps, steps, 0, dtype)?, (columns, columns))?,
    )?;
    Ok((add(lower, eye(rows, rows, 0, dtype)?)?, add(upper, rest)?))
}
