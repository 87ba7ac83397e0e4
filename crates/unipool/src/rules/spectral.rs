//! Derivatives of eigenvalues, singular values and their vectors.
//!
//! A vector has no derivative where its value is repeated, and gets one that is not finite there.
//! Complex vectors are free in their phase, and the extra columns of a full SVD in their basis, so
//! their derivatives are right for whatever does not depend on that choice.

use unipool_ir::{Dtype, Linalg, Result};

use super::{Call, Derivatives, accumulate, or_zeros};
use crate::Array;
use crate::linalg::{adjoint, inv, record, sides, times};
use crate::ops::{
    add, complex_from_parts, concatenate, conjugate, diagonal, divide, expand_dims, eye, imag, multiply,
    narrow, negative, real, reciprocal, select, square, subtract, sum, tril, zeros_like,
};

pub(super) fn on_diagonal(a: &Array) -> Result<Array> {
    eye(sides(a).0, sides(a).1, 0, Dtype::Bool)
}

/// The Hermitian matrix with the lower triangle of `a`.
pub(super) fn mirrored(a: &Array) -> Result<Array> {
    let below = tril(a, -1)?;
    select(on_diagonal(a)?, real(a)?, add(adjoint(&below)?, below)?)
}

/// The adjoint of [`mirrored`].
pub(super) fn folded(a: &Array) -> Result<Array> {
    select(on_diagonal(a)?, real(a)?, tril(&hermitian(a)?, -1)?)
}

fn hermitian(a: &Array) -> Result<Array> {
    add(a, adjoint(a)?)
}

fn row(values: &Array) -> Result<Array> {
    expand_dims(values, -2)
}

fn diagonal_matrix(values: &Array) -> Result<Array> {
    let size = values.shape()[values.ndim() - 1];
    select(eye(size, size, 0, Dtype::Bool)?, row(values)?, 0)
}

/// `1 / (values[j] - values[i])`, and zero on the diagonal.
fn inverse_gaps(values: &Array) -> Result<Array> {
    let gaps = subtract(row(values)?, expand_dims(values, -1)?)?;
    let own = on_diagonal(&gaps)?;
    select(&own, 0, reciprocal(select(&own, 1, gaps)?)?)
}

/// `a` without its part in the span of the orthonormal columns of `basis`, divided by `values`.
fn outside(a: &Array, basis: &Array, values: &Array) -> Result<Array> {
    if sides(basis).0 == sides(basis).1 {
        return zeros_like(a);
    }
    divide(subtract(a, times(basis, &times(&adjoint(basis)?, a)?)?)?, row(values)?)
}

/// The first `count` columns, and the rest.
fn split(a: &Array, count: usize) -> Result<(Array, Array)> {
    Ok((narrow(a, a.ndim() - 1, 0, count)?, narrow(a, a.ndim() - 1, count, sides(a).1 - count)?))
}

/// The imaginary diagonal of `a` over `values`: how fast complex singular vectors turn in phase.
fn phase(a: &Array, values: &Array) -> Result<Array> {
    if a.dtype() != Dtype::C64 {
        return zeros_like(a);
    }
    diagonal_matrix(&complex_from_parts(0.0, divide(imag(diagonal(a, 0, -2, -1)?)?, values)?)?)
}

/// Through the real matrix `[[re, -im], [im, re]]`.
fn complex_inverse(a: &Array) -> Result<Array> {
    let (re, im, size) = (real(a)?, imag(a)?, sides(a).0);
    let halves = [concatenate(&[re.clone(), negative(&im)?], -1)?, concatenate(&[im, re], -1)?];
    let left = split(&inv(&concatenate(&halves, -2)?)?, size)?.0;
    complex_from_parts(narrow(&left, a.ndim() - 2, 0, size)?, narrow(&left, a.ndim() - 2, size, size)?)
}

/// `change` without the part that would lengthen each column of `vectors`.
fn keeping_lengths(change: &Array, vectors: &Array) -> Result<Array> {
    subtract(change, multiply(vectors, real(sum(&multiply(conjugate(vectors)?, change)?, -2, true)?)?)?)
}

/// The values and vectors, which are computed now if the call did without them.
fn decomposition(op: Linalg, call: &Call) -> Result<Vec<Array>> {
    let complete = match op {
        _ if call.outputs.len() > 1 => return Ok(call.outputs.to_vec()),
        Linalg::Svd { .. } => Linalg::Svd { vectors: true, full: false },
        Linalg::Eigh { .. } => Linalg::Eigh { vectors: true },
        _ => Linalg::Eig { vectors: true },
    };
    record(complete, &[&call.inputs[0]])
}

pub(super) fn jvp(op: Linalg, call: &Call, da: &Array) -> Result<Derivatives> {
    let parts = decomposition(op, call)?;
    let (values, vectors) = (&parts[0], &parts[1]);
    let tangents = if let [_, u, vh] = &parts[..] {
        svd_jvp(values, u, &adjoint(vh)?, da)?
    } else if let Linalg::Eigh { .. } = op {
        let inner = times(&adjoint(vectors)?, &times(&mirrored(da)?, vectors)?)?;
        vec![real(diagonal(&inner, 0, -2, -1)?)?, times(vectors, &multiply(inverse_gaps(values)?, inner)?)?]
    } else {
        let inner = times(&complex_inverse(vectors)?, &times(da, vectors)?)?;
        let change = times(vectors, &multiply(inverse_gaps(values)?, &inner)?)?;
        vec![diagonal(&inner, 0, -2, -1)?, keeping_lengths(&change, vectors)?]
    };
    Ok(tangents.into_iter().take(call.outputs.len()).map(Some).collect())
}

fn svd_jvp(values: &Array, u: &Array, v: &Array, da: &Array) -> Result<Vec<Array>> {
    let count = values.shape()[values.ndim() - 1];
    let ((u, more_u), (v, more_v)) = (split(u, count)?, split(v, count)?);
    let (image, gaps) = (times(da, &v)?, inverse_gaps(&square(values)?)?);
    let inner = times(&adjoint(&u)?, &image)?;
    let turn = |inner: &Array| multiply(&gaps, hermitian(&multiply(inner, row(values)?)?)?);
    let du = add(times(&u, &add(turn(&inner)?, phase(&inner, values)?)?)?, outside(&image, &u, values)?)?;
    let dv = add(times(&v, &turn(&adjoint(&inner)?)?)?, outside(&times(&adjoint(da)?, &u)?, &v, values)?)?;
    // Extra columns move just enough to stay orthogonal to the others.
    let completed = |change: Array, basis: &Array, more: &Array| {
        let rest = negative(times(basis, &times(&adjoint(&change)?, more)?)?)?;
        concatenate(&[change, rest], -1)
    };
    Ok(vec![
        real(diagonal(&inner, 0, -2, -1)?)?,
        completed(du, &u, &more_u)?,
        adjoint(&completed(dv, &v, &more_v)?)?,
    ])
}

pub(super) fn vjp(op: Linalg, call: &Call, cotangents: &[Option<Array>]) -> Result<Array> {
    let parts = decomposition(op, call)?;
    let (values, vectors, given) =
        (&parts[0], &parts[1], |output| cotangents.get(output).and_then(Option::as_ref));
    let mut inner = diagonal_matrix(&or_zeros(given(0).cloned(), values)?)?;
    if let [_, u, vh] = &parts[..] {
        return svd_vjp(
            values,
            [u, &adjoint(vh)?],
            inner,
            [given(1).cloned(), given(2).map(adjoint).transpose()?],
        );
    }
    let is_hermitian = matches!(op, Linalg::Eigh { .. });
    if let Some(g) = given(1) {
        let g = if is_hermitian { g.clone() } else { keeping_lengths(g, vectors)? };
        inner = add(inner, multiply(conjugate(inverse_gaps(values)?)?, times(&adjoint(vectors)?, &g)?)?)?;
    }
    let right = times(&inner, &adjoint(vectors)?)?;
    if is_hermitian {
        folded(&times(vectors, &right)?)
    } else {
        times(&adjoint(&complex_inverse(vectors)?)?, &right)
    }
}

fn svd_vjp(
    values: &Array,
    [u, v]: [&Array; 2],
    mut inner: Array,
    [gu, gv]: [Option<Array>; 2],
) -> Result<Array> {
    let count = values.shape()[values.ndim() - 1];
    let ((u, more_u), (v, more_v)) = (split(u, count)?, split(v, count)?);
    // What the cotangent of one side gives within the span of its vectors, and outside it.
    let side = |g: &Array, basis: &Array, more: &Array| -> Result<[Array; 3]> {
        let (g, more_g) = split(g, count)?;
        let g = subtract(g, times(more, &times(&adjoint(&more_g)?, basis)?)?)?;
        let along = times(&adjoint(basis)?, &g)?;
        let turn = hermitian(&multiply(inverse_gaps(&square(values)?)?, &along)?)?;
        Ok([multiply(turn, row(values)?)?, outside(&g, basis, values)?, along])
    };
    let mut total = None;
    if let Some(g) = gu {
        let [turn, beyond, along] = side(&g, &u, &more_u)?;
        inner = add(inner, add(turn, phase(&along, values)?)?)?;
        total = Some(times(&beyond, &adjoint(&v)?)?);
    }
    if let Some(g) = gv {
        let [turn, beyond, _] = side(&g, &v, &more_v)?;
        inner = add(inner, adjoint(&turn)?)?;
        total = Some(accumulate(total, times(&u, &adjoint(&beyond)?)?)?);
    }
    accumulate(total, times(&u, &times(&inner, &adjoint(&v)?)?)?)
}
